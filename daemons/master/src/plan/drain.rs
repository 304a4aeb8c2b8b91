//! Deciding to move every service off a node.

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    names::{NodeName, ServiceName},
    v1::{Effect, Operation, OperationKind, ServiceMove},
};

use super::{Intent, Relocation, Request, begin_on, intend, moves, new_operation, spread};
use crate::model::{
    events,
    fleet::Fleet,
    operation::{Drain, OperationRecord, Subject, Work},
    records::{NodeRecord, Write},
};

/// With those that the master has no record of, since the node is not empty while they run.
pub fn services_on(fleet: &Fleet, name: &NodeName) -> Result<Vec<ServiceName>, Refusal> {
    let node = fleet.node(name)?;
    let known = std::collections::BTreeSet::from_iter(node.placed.iter().chain(node.reports.keys()));
    Ok(known.into_iter().filter(|service| is_on(fleet, service, name)).cloned().collect())
}

pub(super) fn is_on(fleet: &Fleet, service: &ServiceName, node: &NodeName) -> bool {
    fleet.is_deployed_on(service, node) || fleet.unrecorded_copies(service).any(|other| other == node)
}

fn relocation(drain: &Drain) -> Relocation {
    Relocation {
        from: Some(drain.node.clone()),
        to: drain.to.clone(),
        force: drain.force,
        from_snapshot: false,
    }
}

pub(super) fn intend_move(
    fleet: &Fleet,
    drain: &Drain,
    service: &ServiceName,
    now: Timestamp,
) -> Result<Intent, Refusal> {
    intend(fleet, &Request::Migrate(relocation(drain)), &service.clone().into(), now)
}

/// As if the node were closed already, and the service idle.
pub fn foresee_move(
    fleet: &Fleet,
    drain: &Drain,
    service: &ServiceName,
    now: Timestamp,
) -> Result<Intent, Refusal> {
    super::takeover::check_all_recorded(fleet, service)?;
    match fleet.services.get(service).is_some_and(spread::is_spread) {
        true => spread::intend_removal(fleet, &drain.node, &service.clone().into()),
        false => moves::intend_migration(fleet, &relocation(drain), &service.clone().into(), now),
    }
}

/// Each service's target or refusal, as if it were the first to move and were idle.
pub fn preview(fleet: &Fleet, drain: &Drain, now: Timestamp) -> Result<Vec<ServiceMove>, Refusal> {
    let foresee = |service: ServiceName| {
        let intent = foresee_move(fleet, drain, &service, now);
        let planned = ServiceMove { service: service.to_string(), ..ServiceMove::default() };
        match intent {
            Ok(intent) => ServiceMove {
                node: intent.rollout.tasks.iter().map(|it| it.node.as_str()).collect(),
                ..planned
            },
            Err(refusal) => ServiceMove { error: refusal.message, ..planned },
        }
    };
    Ok(services_on(fleet, &drain.node)?.into_iter().map(foresee).collect())
}

/// Whether the node is given new services. Resuming also ends a drain, once its move under way has.
pub fn set_draining(
    fleet: &Fleet,
    name: &NodeName,
    is_draining: bool,
    by: &str,
    now: Timestamp,
) -> Result<Vec<Write>, Refusal> {
    let (record, mut writes) = (&fleet.node(name)?.record, Vec::new());
    if record.is_draining != is_draining {
        let done = format!("{} {name}", if is_draining { "began to drain" } else { "resumed" });
        writes.extend([
            Write::Node(NodeRecord { is_draining, ..record.clone() }),
            events::recorded(by, done, now),
        ]);
    }
    if let Some(drain) = fleet.running(&Subject::Node(name.clone())).filter(|_| !is_draining) {
        let abort = Some(format!("{by} resumed {name}"));
        writes.push(Write::Operation(Box::new(OperationRecord { abort, ..drain.clone() })));
    }
    Ok(writes)
}

/// Asked again while it runs, it returns the same operation.
pub fn begin(
    fleet: &Fleet,
    drain: Drain,
    closes_node: bool,
    caller: &str,
    now: Timestamp,
) -> Result<(Operation, Vec<Write>), Refusal> {
    let (node, subject) = (&drain.node, Subject::Node(drain.node.clone()));
    let closing = if closes_node { set_draining(fleet, node, true, caller, now)? } else { Vec::new() };
    drain.to.iter().try_for_each(|to| fleet.node(to).map(drop))?;
    if let Some(running) = fleet.running(&subject) {
        if running.work == Work::Drain(drain.clone()) && running.abort.is_none() {
            return Ok((running.operation.clone(), closing));
        }
        let caller = &running.operation.caller;
        return Err(Refusal::busy(format!(
            "{node} is busy with a drain by {caller}; try again when it ends"
        )));
    }
    let mut operation = new_operation(fleet, OperationKind::Drain, [node], caller, now);
    let services = services_on(fleet, node)?.into_iter();
    operation.moves =
        services.map(|it| ServiceMove { service: it.to_string(), ..ServiceMove::default() }).collect();
    if closes_node {
        operation.set_effect(Effect::Applied);
    }
    let (operation, writes) = begin_on(subject, operation, Work::Drain(drain));
    Ok((operation, closing.into_iter().chain(writes).collect()))
}
