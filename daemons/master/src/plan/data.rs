//! Deciding the operations on a service's data: a snapshot, a drill, a restore and a purge.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    assignment::Pins,
    names::{NodeName, ServiceName},
    spec::{RuntimeKind, ServiceSpec},
    v1::{NodeAction, Operation, OperationKind},
};

use super::{begin_on, check_idle, new_operation, placement::place, reachable, takeover};
use crate::model::{
    fleet::Fleet,
    operation::{Purge, Restore, RestoreStage, Subject, Work},
    records::{Revision, ServiceRecord, Write},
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
        Some(Work::Snapshot(_) | Work::Drill(_)) | None => Ok(()),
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

pub fn begin_drill(fleet: &Fleet, service: &ServiceName, caller: &str, now: Timestamp) -> Begun {
    check_idle(fleet, service)?;
    let (record, node) = (fleet.service(service)?, snapshot_source(fleet, service)?);
    if record.deployed().next().is_none() {
        return Err(Refusal::unmet(format!("{service} is not deployed, and a drill runs what is")));
    }
    if record.spec.runtimes().contains(&RuntimeKind::Process) {
        return Err(Refusal::unmet(format!(
            "{service} has a host process, which can't be isolated for a drill"
        )));
    }
    let operation = new_operation(fleet, OperationKind::Drill, [&node], caller, now);
    Ok(begin_on(Subject::Service(service.clone()), operation, Work::Drill(node)))
}

/// What to restore, and where.
#[derive(Default)]
pub struct Wish {
    pub snapshot: String,
    /// Empty: all of it.
    pub path: String,
    pub node: Option<NodeName>,
    /// For a service that the master has no record of.
    pub spec: Option<Arc<ServiceSpec>>,
}

/// The nodes to restore on, and the record of a service that had none.
fn destinations(
    fleet: &Fleet,
    service: &ServiceName,
    wish: &Wish,
    caller: &str,
    now: Timestamp,
) -> Result<(Vec<NodeName>, Vec<Write>), Refusal> {
    if let Some(home) = fleet
        .node_of(service)
        .filter(|_| fleet.services.get(service).is_none_or(|it| it.deployed().next().is_some()))
    {
        let homes = homes(fleet, service)?;
        return match &wish.node {
            Some(node) if homes != [node.clone()] => Err(Refusal::unmet(format!(
                "{service} is deployed on {home}; to restore it on {node} alone, undeploy it first"
            ))),
            _ => Ok((homes, Vec::new())),
        };
    }
    let mut writes = Vec::new();
    let spec = match (fleet.services.contains_key(service), &wish.spec) {
        (true, _) => fleet.service(service)?.spec.clone(),
        (false, Some(spec)) => spec.clone(),
        (false, None) => {
            return Err(Refusal::unmet(format!(
                "the master has no record of {service}; write its definition, and restore again. That does not deploy it"
            )));
        }
    };
    if !fleet.services.contains_key(service) {
        let (images, author, origin) = (Pins::default(), caller.to_owned(), String::new());
        writes.push(Write::Revision(Revision {
            number: 1,
            spec: spec.clone(),
            images,
            author,
            created_at: now,
            restores: None,
            origin,
        }));
        let (images, data_nodes, visited, placements) = Default::default();
        let (name, spec) = (service.clone(), spec.clone());
        writes.push(Write::Service(ServiceRecord {
            name,
            revision: 1,
            spec,
            images,
            is_rolled_back: false,
            data_nodes,
            visited,
            placements,
            unreadable: None,
        }));
    }
    takeover::check_caught_up(fleet, service)?;
    let nodes = match (&wish.node, homes(fleet, service)) {
        (Some(node), _) => vec![node.clone()],
        (None, Ok(homes)) => homes,
        (None, Err(_)) => place(fleet, &spec)?
            .into_iter()
            .filter(|it| it.action == NodeAction::Run)
            .map(|it| it.node)
            .collect(),
    };
    Ok((nodes, writes))
}

pub fn begin_restore(
    fleet: &Fleet,
    service: &ServiceName,
    wish: Wish,
    caller: &str,
    now: Timestamp,
) -> Begun {
    check_idle(fleet, service)?;
    let (unstaged, records) = destinations(fleet, service, &wish, caller, now)?;
    unstaged.iter().try_for_each(|node| check_reachable(fleet, node))?;
    let operation = new_operation(fleet, OperationKind::Restore, &unstaged, caller, now);
    let (Wish { snapshot, path, .. }, stage) = (wish, RestoreStage::Staging);
    let restore =
        Restore { snapshot, path, stage, unstaged, staged: Default::default(), swapped: Vec::new() };
    let (operation, mut writes) =
        begin_on(Subject::Service(service.clone()), operation, Work::Restore(restore));
    writes.extend(records);
    Ok((operation, writes))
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
