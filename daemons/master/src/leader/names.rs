//! Keeping the zone up with what no operation changes: nodes' addresses, and which copies are healthy.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use tokio::time::sleep;
use tracing::warn;

use crate::{model::fleet::Fleet, operations::resync, plan::upkeep, state::Master};

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub async fn keep(master: &Master) -> Infallible {
    let mut addresses = 0;
    loop {
        sleep(LOOK_EVERY).await;
        if std::mem::replace(&mut addresses, master.read(Fleet::node_addresses_digest)) != addresses {
            master.resync_nodes();
        }
        let outdated = |fleet: &Fleet| {
            let replicated = fleet.publications.values().filter(|it| it.content.nodes.len() > 1);
            let specs = replicated.filter_map(|it| Some(&fleet.services.get(&it.service)?.spec));
            let mut with_ports =
                specs.filter(|spec| spec.routes().any(|(_, route)| route.mode.whole_port().is_some()));
            with_ports.find_map(|spec| upkeep::republication(fleet, &spec.name, Timestamp::now()))
        };
        if master.read(|fleet| outdated(fleet).is_some())
            && let Err(refusal) = resync::refresh(master, outdated).await
        {
            warn!(error = refusal.message, "cannot publish");
        }
    }
}
