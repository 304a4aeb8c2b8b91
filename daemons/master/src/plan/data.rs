//! Deciding the operations on a service's data: a snapshot, a restore and a purge.

use std::collections::BTreeSet;

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    names::{NodeName, ServiceName},
    v1::{Operation, OperationKind},
};

use super::{begin_on, check_idle, new_operation, reachable, takeover};
use crate::model::{
    fleet::Fleet,
    operation::{Purge, Restore, RestoreStage, Subject, Work},
    records::Write,
};

type Begun = Result<(Operation, Vec<Write>), Refusal>;

/// The nodes that the service is deployed on or, if there are none, that have its data. Never empty.
fn homes(fleet: &Fleet, service: &ServiceName) -> Result<Vec<NodeName>, Refusal> {
    let record = fleet.service(service)?;
    takeover::check_caught_up(fleet, service)?;
    takeover::check_all_recorded(fleet, service)?;
    let mut nodes = Vec::from_iter(record.deployed().map(|(node, _)| node.clone()));
    nodes.sort_by_key(|node| record.seniority(node));
    if nodes.is_empty() {
        nodes.extend(record.data_nodes.iter().filter(|node| fleet.nodes.contains_key(*node)).cloned());
    }
    if nodes.is_empty() { Err(fleet.unknown_service(service)) } else { Ok(nodes) }
}

fn check_reachable(fleet: &Fleet, name: &NodeName) -> Result<(), Refusal> {
    reachable(fleet.node(name)?).map_err(|unfit| Refusal::unmet(format!("{name} {unfit}")))
}

/// A file that is written while the data folder is being moved or replaced would be left behind.
pub fn check_settled(fleet: &Fleet, service: &ServiceName) -> Result<(), Refusal> {
    match fleet.running_operation(service).map(|record| &record.work) {
        Some(Work::Rollout(rollout)) if rollout.movement.is_none() => Ok(()),
        Some(Work::Snapshot(_)) | None => Ok(()),
        Some(_) => check_idle(fleet, service),
    }
}

/// The first of its homes that can be reached.
pub fn snapshot_source(fleet: &Fleet, service: &ServiceName) -> Result<NodeName, Refusal> {
    let checked = homes(fleet, service)?.into_iter().map(|node| check_reachable(fleet, &node).map(|()| node));
    checked.min_by_key(Result::is_err).unwrap_or_else(|| Err(fleet.unknown_service(service)))
}

pub fn begin_snapshot(fleet: &Fleet, service: &ServiceName, caller: &str, now: Timestamp) -> Begun {
    check_idle(fleet, service)?;
    let node = snapshot_source(fleet, service)?;
    let operation = new_operation(fleet, OperationKind::Snapshot, [&node], caller, now);
    Ok(begin_on(Subject::Service(service.clone()), operation, Work::Snapshot(node)))
}

pub fn begin_restore(
    fleet: &Fleet,
    service: &ServiceName,
    snapshot: String,
    caller: &str,
    now: Timestamp,
) -> Begun {
    check_idle(fleet, service)?;
    let unstaged = homes(fleet, service)?;
    unstaged.iter().try_for_each(|node| check_reachable(fleet, node))?;
    let operation = new_operation(fleet, OperationKind::Restore, &unstaged, caller, now);
    let restore = Restore {
        snapshot,
        stage: RestoreStage::Staging,
        unstaged,
        staged: Default::default(),
        swapped: Vec::new(),
    };
    Ok(begin_on(Subject::Service(service.clone()), operation, Work::Restore(restore)))
}

/// The nodes that may have something of a service that is deployed nowhere. They remember one that the master has forgotten.
pub fn check_dead(fleet: &Fleet, service: &ServiceName) -> Result<BTreeSet<NodeName>, Refusal> {
    check_idle(fleet, service)?;
    takeover::check_caught_up(fleet, service)?;
    let record = fleet.services.get(service);
    if let Some(node) = fleet.node_of(service) {
        return Err(Refusal::unmet(format!("{service} is deployed on {node}; undeploy it first")));
    }
    if let Some(node) = record.and_then(|it| it.placements.keys().next()) {
        let message =
            format!("{node} has yet to confirm the removal of {service}; wait for it, or remove the node");
        return Err(Refusal::unmet(message));
    }
    let visited = record.into_iter().flat_map(|it| &it.visited).filter(|it| fleet.nodes.contains_key(*it));
    // An order that it never took leaves a node with a report, and no generation.
    let remembering = fleet.nodes_concerned(service).filter(|node| node.generation_of(service) > 0);
    let nodes = BTreeSet::from_iter(visited.chain(remembering.map(|node| &node.record.name)).cloned());
    if nodes.is_empty() && record.is_none() { Err(fleet.unknown_service(service)) } else { Ok(nodes) }
}

pub fn begin_purge(
    fleet: &Fleet,
    service: &ServiceName,
    deletes_data: bool,
    caller: &str,
    now: Timestamp,
) -> Begun {
    let nodes = check_dead(fleet, service)?;
    let unerased = Vec::from_iter(nodes.iter().filter(|_| deletes_data).cloned());
    unerased.iter().try_for_each(|node| check_reachable(fleet, node))?;
    let operation = new_operation(fleet, OperationKind::Purge, &nodes, caller, now);
    let purge = Purge { deletes_data, unerased, is_forgotten: false };
    Ok(begin_on(Subject::Service(service.clone()), operation, Work::Purge(purge)))
}
