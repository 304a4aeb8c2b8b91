//! Streaming the timeline to one client.

use mcp_chassis::stream::{Feed, internal};
use mcp_proto::{
    names::ServiceName,
    v1::{EventBatch, EventsRequest},
};
use tonic::Status;

use crate::state::Master;

const PAGE: u32 = 500;

pub async fn serve(master: &Master, request: EventsRequest, feed: &Feed<EventBatch>) -> Result<(), Status> {
    let service = ServiceName::optional(&request.service)?;
    let start = master.store.before_last_events(service.clone(), request.tail).await.map_err(internal)?;
    let (mut after, mut is_first) = (start.max(request.after), true);
    loop {
        let written = master.read(|fleet| fleet.events_written);
        let events = master.store.events(service.clone(), after, PAGE).await.map_err(internal)?;
        let is_caught_up = events.len() < PAGE as usize;
        after = events.last().map_or(after, |event| event.id);
        if std::mem::take(&mut is_first) || !events.is_empty() {
            feed.send(EventBatch { events }).await?;
        }
        if is_caught_up && !request.follow {
            return Ok(());
        } else if is_caught_up {
            master.wait_for(|fleet| (fleet.events_written != written).then_some(())).await;
        }
    }
}
