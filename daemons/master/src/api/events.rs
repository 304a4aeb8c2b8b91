//! Streaming the timeline, or the audit log, to one client.

use mcp_chassis::{
    scope::Scope,
    stream::{Feed, internal},
};
use mcp_proto::v1::{AuditBatch, AuditRequest, EventBatch, EventsRequest};
use tonic::Status;

use super::shown;
use crate::{state::Master, store::AuditFilter};

const PAGE: u32 = 500;

pub async fn serve(
    master: &Master,
    scope: &Scope,
    request: EventsRequest,
    feed: &Feed<EventBatch>,
) -> Result<(), Status> {
    let services = scope.narrow(&request.service)?;
    let start = master.database().before_last_events(&services, request.tail).await.map_err(internal)?;
    let (mut after, mut is_first) = (start.max(request.after), true);
    loop {
        let written = master.read(|fleet| fleet.events_written);
        let mut events = master.database().events(&services, after, PAGE).await.map_err(internal)?;
        let hidden = shown::hidden_from(master, scope);
        events.iter_mut().for_each(|event| hidden.hide_in(&mut event.text));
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

pub async fn audit(
    master: &Master,
    scope: &Scope,
    request: AuditRequest,
    feed: &Feed<AuditBatch>,
) -> Result<(), Status> {
    let bad = |_| Status::invalid_argument(format!("since: {:?} is not an RFC 3339 time", request.since));
    let since =
        if request.since.is_empty() { Default::default() } else { request.since.parse().map_err(bad)? };
    let filter = AuditFilter { services: scope.narrow(&request.service)?, user: request.user, since };
    let (mut after, hidden) = (0, shown::hidden_from(master, scope));
    if request.tail > 0 {
        after = master.database().before_last_audit(&filter, request.tail).await.map_err(internal)?;
    }
    loop {
        let mut records = master.database().audit(&filter, after, PAGE).await.map_err(internal)?;
        let Some(last) = records.last() else { return Ok(()) };
        after = last.id;
        records.iter_mut().for_each(|record| hidden.hide_in(&mut record.text));
        feed.send(AuditBatch { records }).await?;
    }
}
