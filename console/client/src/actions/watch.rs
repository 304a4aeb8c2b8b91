//! Streams of the fleet's state and of its events.

use mcp_proto::{
    names::{ServiceName, or_empty},
    v1::{self, EventsRequest},
};
use tonic::Streaming;

use crate::{
    Client, FleetWatch, Result,
    model::fleet::{Event, Fleet},
};

pub struct EventWatch {
    client: Client,
    batches: Streaming<v1::EventBatch>,
}

impl EventWatch {
    /// Oldest first. `None` at the end, which a followed stream does not have.
    pub async fn next(&mut self) -> Result<Option<Vec<Event>>> {
        let batch = self.batches.message().await.map_err(|status| self.client.failed(status))?;
        Ok(batch.map(|batch| batch.events.into_iter().map(Event::from).collect()))
    }
}

impl Client {
    pub async fn watch_fleet(&self) -> Result<Box<dyn FleetWatch>> {
        self.backend().watch_fleet().await
    }

    /// The fleet as it is now.
    pub async fn fleet(&self) -> Result<Fleet> {
        let mut fleet = Fleet::default();
        fleet.apply(self.watch_fleet().await?.next().await?);
        Ok(fleet)
    }

    /// The last `tail` events with an id above `after`, and with `follow` each new one.
    pub async fn events(
        &self,
        service: Option<&ServiceName>,
        tail: u32,
        after: u64,
        follow: bool,
    ) -> Result<EventWatch> {
        let request = EventsRequest { follow, tail, service: or_empty(service), after };
        let batches = self.call(async move |mut master| master.events(request).await).await?;
        Ok(EventWatch { client: self.clone(), batches })
    }
}
