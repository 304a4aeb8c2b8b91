//! Streams of the fleet's state and of its events.

use mcp_proto::{
    dial::Address,
    names::{ServiceName, or_empty},
    v1::{self, EventsRequest, FleetUpdate, WatchFleetRequest},
};
use tonic::Streaming;

use crate::{
    Client, Result,
    backend::direct::DirectWatch,
    model::fleet::{Change, Event, Fleet},
};

pub struct FleetWatch(Source);

enum Source {
    Master { client: Client, address: Address, updates: Box<Streaming<FleetUpdate>> },
    Agents(DirectWatch),
}

impl FleetWatch {
    /// The first is a snapshot. A snapshot is returned only when whole, so nobody sees half a fleet.
    pub async fn next(&mut self) -> Result<Change> {
        let (client, address, updates) = match &mut self.0 {
            Source::Agents(agents) => return Ok(Change::Snapshot(Box::new(agents.next().await?))),
            Source::Master { client, address, updates } => (&*client, address, updates),
        };
        let mut receive = async || {
            updates.message().await.map_err(|status| client.failed(status))?.ok_or_else(|| client.hung_up())
        };
        let mut update = receive().await?;
        let Some(start) = update.snapshot_start.take() else { return Ok(Change::Rows(update.into())) };
        client.remember_nodes(&update.nodes);
        let fallback =
            Some(address.clone()).filter(|address| client.config().master.address.as_ref() != Some(address));
        let mut fleet = Fleet { fallback, ..Fleet::starting(&start) };
        loop {
            let is_last = update.snapshot_end;
            fleet.apply(Change::Rows(update.into()));
            if is_last {
                return Ok(Change::Snapshot(Box::new(fleet)));
            }
            update = receive().await?;
        }
    }
}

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
    pub async fn watch_fleet(&self) -> Result<FleetWatch> {
        if self.config().direct {
            return Ok(FleetWatch(Source::Agents(self.watch_directly()?)));
        }
        let (_, address) = self.link().await?;
        let updates = self.call(async |mut master| master.watch_fleet(WatchFleetRequest {}).await).await?;
        Ok(FleetWatch(Source::Master { client: self.clone(), address, updates: Box::new(updates) }))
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
