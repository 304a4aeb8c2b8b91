//! Streaming the fleet to one client: a snapshot, then changes, and a new snapshot if it falls behind.

use std::{collections::BTreeSet, mem::take, sync::Arc, time::Duration};

use jiff::Timestamp;
use mcp_chassis::{stream::Feed, token::Caller};
use mcp_proto::{
    holder,
    names::ServiceName,
    v1::{AlertList, FleetUpdate, SnapshotStart},
};
use prost::Message;
use tonic::Status;

use super::shown;
use crate::{
    agents::pool,
    model::{fleet::Fleet, view},
    state::{Deltas, Master},
};

/// A client holds several times this while it decodes one.
const MESSAGE_BYTES: usize = 64 << 10;
const SERVICES_PER_READ: usize = 100;
const USAGES_PER_MESSAGE: usize = 4096;
const TRAFFIC_PER_MESSAGE: usize = 512;
/// Nodes that are up answer a restarted master sooner than this, so they are never shown as unknown.
const FIRST_LOOK: Duration = Duration::from_millis(500);

pub async fn fleet(master: &Master, caller: &Caller, feed: &Feed<FleetUpdate>) -> Result<(), Status> {
    let _ = tokio::time::timeout(FIRST_LOOK, pool::until_all_tried(master)).await;
    loop {
        let (mut deltas, is_of_one_instant) = send_snapshot(master, caller, feed).await?;
        if !is_of_one_instant {
            let Some(waiting) = master.read(|fleet| take_waiting(fleet, &mut deltas)) else { continue };
            for delta in waiting {
                send_in_parts(limited(master, caller, delta), feed).await?;
            }
        }
        while let Ok(Some(delta)) = deltas.recv().await {
            send_in_parts(limited(master, caller, Arc::unwrap_or_clone(delta)), feed).await?;
        }
    }
}

/// A large fleet's services are read as the client takes them. All at once, they would take half as much memory
/// again as the master has, for each client.
async fn send_snapshot(
    master: &Master,
    caller: &Caller,
    feed: &Feed<FleetUpdate>,
) -> Result<(Deltas, bool), Status> {
    let views = |fleet: &Fleet, names: &[ServiceName]| {
        Vec::from_iter(names.iter().filter_map(|name| fleet.service_view(name)))
    };
    let ((first, later), deltas) = master.subscribe(|fleet| {
        let mut names = Vec::from_iter(fleet.service_names().into_iter().cloned());
        let later = names.split_off(names.len().min(SERVICES_PER_READ));
        let first = FleetUpdate {
            snapshot_start: Some(SnapshotStart {
                now: view::time(Timestamp::now()),
                caller: caller.name.clone(),
                role: caller.role.to_string(),
                revoked_nodes: holder::of_nodes(master.trust.revocations()),
                services: Vec::new(),
            }),
            snapshot_end: later.is_empty(),
            nodes: fleet.node_infos(),
            services: views(fleet, &names),
            alerts: Some(AlertList { alerts: fleet.alerts.clone() }),
            masters: Some(fleet.master_list()),
            routes: fleet.nodes.values().map(|node| fleet.node_routes(node)).collect(),
            traffic: fleet.traffic.values().cloned().collect(),
            ..FleetUpdate::default()
        };
        (first, later)
    });
    send_in_parts(limited(master, caller, first), feed).await?;
    let mut parts = later.chunks(SERVICES_PER_READ);
    while let Some(names) = parts.next() {
        let (services, snapshot_end) = (master.read(|fleet| views(fleet, names)), parts.len() == 0);
        let part = FleetUpdate { services, snapshot_end, ..FleetUpdate::default() };
        send_in_parts(limited(master, caller, part), feed).await?;
    }
    Ok((deltas, later.is_empty()))
}

/// The changes that came during a snapshot, which may have had newer rows. Their services are read again, so that
/// none goes back in time. `None`: there must be another snapshot.
fn take_waiting(fleet: &Fleet, deltas: &mut Deltas) -> Option<Vec<FleetUpdate>> {
    let (mut waiting, mut changed) = (Vec::new(), BTreeSet::new());
    for _ in 0..deltas.len() {
        let mut delta = Arc::unwrap_or_clone(deltas.try_recv().ok()??);
        let names = take(&mut delta.services).into_iter().map(|row| row.name);
        changed.extend(names.chain(take(&mut delta.removed_services)).filter_map(|name| name.parse().ok()));
        waiting.push(delta);
    }
    if let Some(last) = waiting.last_mut() {
        fleet.add_rows(&changed, last);
    }
    Some(waiting)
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

#[cfg(test)]
#[test]
fn a_change_that_waited_for_a_snapshot_does_not_take_a_row_back() {
    use mcp_proto::v1::ComponentState::{Failed, Restarting, Running};

    let (mut fleet, (sender, mut deltas)) =
        (crate::testing::fleet(&["oak"]), tokio::sync::broadcast::channel(4));
    for state in [Running, Restarting, Failed] {
        fleet.hear("oak", "wiki", 1, state);
        let touched = fleet.take_touched();
        sender.send(Some(Arc::new(fleet.delta(&touched)))).unwrap();
    }
    let rows = take_waiting(&fleet, &mut deltas).unwrap().into_iter().flat_map(|delta| delta.services);
    assert_eq!(Vec::from_iter(rows.map(|row| row.placements[0].components[0].state())), [Failed]);

    (0..5).for_each(|_| drop(sender.send(Some(Arc::default()))));
    assert!(take_waiting(&fleet, &mut deltas).is_none());
}
