//! Streaming the fleet to one client: a snapshot, then changes, and a new snapshot if it falls behind.

use std::{mem::take, sync::Arc, time::Duration};

use jiff::Timestamp;
use mcp_chassis::{stream::Feed, token::Caller};
use mcp_proto::{
    holder,
    v1::{AlertList, FleetUpdate, SnapshotStart},
};
use prost::Message;
use tonic::Status;

use super::shown;
use crate::{agents::pool, model::view, state::Master};

/// A client holds several times this while it decodes one.
const MESSAGE_BYTES: usize = 64 << 10;
const USAGES_PER_MESSAGE: usize = 4096;
const TRAFFIC_PER_MESSAGE: usize = 512;
/// Nodes that are up answer a restarted master sooner than this, so they are never shown as unknown.
const FIRST_LOOK: Duration = Duration::from_millis(500);

pub async fn fleet(master: &Master, caller: &Caller, feed: &Feed<FleetUpdate>) -> Result<(), Status> {
    let _ = tokio::time::timeout(FIRST_LOOK, pool::until_all_tried(master)).await;
    loop {
        let (snapshot, mut deltas) = master.subscribe(|fleet| FleetUpdate {
            snapshot_start: Some(SnapshotStart {
                now: view::time(Timestamp::now()),
                caller: caller.name.clone(),
                role: caller.role.to_string(),
                revoked_nodes: holder::of_nodes(master.trust.revocations()),
                services: Vec::new(),
            }),
            snapshot_end: true,
            nodes: fleet.node_infos(),
            services: fleet.service_views(),
            alerts: Some(AlertList { alerts: fleet.alerts.clone() }),
            masters: Some(fleet.master_list()),
            routes: fleet.nodes.values().map(|node| fleet.node_routes(node)).collect(),
            traffic: fleet.traffic.values().cloned().collect(),
            ..FleetUpdate::default()
        });
        send_in_parts(limited(master, caller, snapshot), feed).await?;
        while let Ok(Some(delta)) = deltas.recv().await {
            send_in_parts(limited(master, caller, Arc::unwrap_or_clone(delta)), feed).await?;
        }
    }
}

fn limited(master: &Master, caller: &Caller, mut update: FleetUpdate) -> FleetUpdate {
    caller.scope.limit(&mut update);
    if !update.services.is_empty() {
        let hidden = shown::hidden_from(master, &caller.scope);
        let operations = update.services.iter_mut().flat_map(|service| &mut service.operation);
        operations.for_each(|operation| shown::limit_operation(operation, caller, &hidden));
    }
    update
}

async fn send_in_parts(mut update: FleetUpdate, feed: &Feed<FleetUpdate>) -> Result<(), Status> {
    let (services, routes, snapshot_end) =
        (take(&mut update.services), take(&mut update.routes), take(&mut update.snapshot_end));
    let services = services.into_iter().map(|row| (row.encoded_len(), Some(row), None));
    while update.usages.len() > USAGES_PER_MESSAGE {
        let usages = update.usages.split_off(update.usages.len() - USAGES_PER_MESSAGE);
        feed.send(FleetUpdate { usages, ..FleetUpdate::default() }).await?;
    }
    while update.traffic.len() > TRAFFIC_PER_MESSAGE {
        let traffic = update.traffic.split_off(TRAFFIC_PER_MESSAGE);
        feed.send(std::mem::replace(&mut update, FleetUpdate { traffic, ..FleetUpdate::default() })).await?;
    }
    let mut bytes = 0;
    for (size, service, routes) in
        services.chain(routes.into_iter().map(|row| (row.encoded_len(), None, Some(row))))
    {
        if bytes > MESSAGE_BYTES {
            feed.send(take(&mut update)).await?;
            bytes = 0;
        }
        bytes += size;
        update.services.extend(service);
        update.routes.extend(routes);
    }
    feed.send(FleetUpdate { snapshot_end, ..update }).await
}
