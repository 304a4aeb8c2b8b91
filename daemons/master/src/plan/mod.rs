//! The master's decisions, as functions of the fleet and the time. No I/O.
//!
//! A request becomes an [`Intent`], from which both the operator's preview and the operation are made.
//! [`machine`] then takes the operation from step to step, and [`upkeep`] says what a node is owed between operations.

mod change;
pub mod confinement;
pub mod data;
pub mod diff;
pub mod drain;
mod generations;
pub mod labels;
pub mod loss;
pub mod machine;
mod moves;
pub mod peers;
mod placement;
mod ports;
mod preview;
#[cfg(test)]
mod properties;
pub mod schedules;
pub mod spread;
mod takeover;
#[cfg(test)]
mod tests;
pub mod upkeep;
pub mod verdict;

use std::sync::Arc;

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    assignment::{Assignment, Change},
    names::{NodeName, ServiceName, Target, or_empty},
    spec::ServiceSpec,
    v1::{Effect, NodeAction, Operation, OperationKind, Outcome, Step, SubmitOperationRequest},
};
pub use moves::{Relocation, stranded_copies};
use placement::Choice;
pub use placement::reachable;
pub use preview::{Facts, ImageFacts, Preview};
pub use takeover::take_over;

use crate::model::{
    fleet::Fleet,
    operation::{OperationRecord, Subject, Work},
    records::{Revision, Write},
    rollout::Rollout,
    view,
};

#[derive(Debug, Clone)]
pub enum Request {
    /// With the node that it is for, if the caller says.
    Change(Change, Option<NodeName>),
    Migrate(Relocation),
    /// Replace the copy on this node.
    Failover(NodeName),
    /// Add or remove the copy on this node, of a service that is on all.
    Spread(NodeName),
}

/// What an operation will do, checked against the fleet as it stands.
#[derive(Debug, Clone, PartialEq)]
pub struct Intent {
    pub kind: OperationKind,
    pub target: Target,
    /// Every node that was considered.
    choices: Vec<Choice>,
    pub rollout: Rollout,
    /// Placements that are stored at once, whatever their nodes say.
    settled: Vec<(NodeName, Assignment)>,
    warnings: Vec<String>,
    pub request_id: String,
}

impl Intent {
    fn new(kind: OperationKind, target: Target, choices: Vec<Choice>) -> Self {
        let dropped = choices.iter().filter(|it| it.action == NodeAction::Remove).map(|it| it.node.clone());
        let rollout = Rollout::dropping(dropped.collect());
        Self {
            kind,
            target,
            choices,
            rollout,
            settled: Vec::new(),
            warnings: Vec::new(),
            request_id: String::new(),
        }
    }

    /// The whole of what will run.
    pub fn spec(&self) -> Option<&Arc<ServiceSpec>> {
        self.rollout.trials().next()?.1.assignment.spec.as_ref()
    }
}

pub fn check_idle(fleet: &Fleet, service: &ServiceName) -> Result<(), Refusal> {
    fleet.running_operation(service).map_or(Ok(()), |OperationRecord { operation, .. }| {
        let (kind, caller) = (operation.kind(), &operation.caller);
        Err(Refusal::busy(format!("{service} is busy with a {kind} by {caller}; try again when it ends")))
    })
}

/// `revision` is the one that a rollback goes back to.
pub fn interpret(
    fleet: &Fleet,
    wire: SubmitOperationRequest,
    revision: Option<Revision>,
) -> Result<(Request, Target), Refusal> {
    let (kind, target) = (wire.kind(), Target::from_wire(&wire.service, &wire.component)?);
    let node = NodeName::optional(&wire.node)?;
    let spec = || {
        let spec = match wire.spec {
            Some(spec) => Arc::new(ServiceSpec::try_from(spec)?),
            None => fleet.service(&target.service)?.spec.clone(),
        };
        if spec.name != target.service {
            return Err(Refusal::invalid(format!("the definition is of {}, not {target}", spec.name)));
        }
        Ok(spec)
    };
    let change = match (kind, revision) {
        (OperationKind::Deploy, _) => Change::Deploy { spec: spec()?, pull: wire.pull },
        (OperationKind::Undeploy, _) => Change::Undeploy,
        (OperationKind::Stop, _) => Change::Stop,
        (OperationKind::Start, _) => Change::Start,
        (OperationKind::Restart, _) => Change::Restart,
        (OperationKind::Rollback, Some(Revision { spec, images, number, .. })) => {
            Change::Rollback { spec, images, revision: number }
        }
        (OperationKind::Adopt, _) if node.is_some() => {
            return Ok((Request::Change(Change::adoption(spec()?, wire.containers)?, node), target));
        }
        (OperationKind::Migrate, _) if target.component.is_none() => {
            let (from, force, from_snapshot) =
                (NodeName::optional(&wire.from_node)?, wire.force, wire.from_snapshot);
            return Ok((Request::Migrate(Relocation { from, to: node, force, from_snapshot }), target));
        }
        _ => return Err(Refusal::invalid(format!("this master can't begin a {kind} from this request"))),
    };
    Ok((Request::Change(change, None), target))
}

/// Checks everything.
pub fn intend(fleet: &Fleet, request: &Request, target: &Target, now: Timestamp) -> Result<Intent, Refusal> {
    let service = &target.service;
    check_idle(fleet, service)?;
    takeover::check_caught_up(fleet, service)?;
    match request {
        Request::Change(change, node) => {
            if change.spec().is_none() {
                takeover::check_all_recorded(fleet, service)?;
            }
            if !matches!(change, Change::Deploy { .. } | Change::Undeploy) {
                upkeep::check_no_loss(fleet, service)?;
            }
            let mut intent = change::intend(fleet, change, target, node.as_ref(), now)?;
            let losses = upkeep::losses(fleet, service).filter(|_| change.spec().is_some());
            intent.warnings.extend(losses.map(|node| {
                format!("{node} has lost its data, so it starts empty; `mcp snapshot restore {service}` brings that back")
            }));
            Ok(intent)
        }
        Request::Migrate(relocation) => {
            takeover::check_all_recorded(fleet, service)?;
            moves::intend_migration(fleet, relocation, target, now)
        }
        Request::Failover(lost) => moves::intend_failover(fleet, lost, target, now),
        Request::Spread(node) => spread::intend(fleet, node, target, now),
    }
}

/// The operation, with what must be stored before it is acknowledged.
pub fn begin(fleet: &Fleet, intent: Intent, caller: &str, now: Timestamp) -> (Operation, Vec<Write>) {
    let Intent { kind, target, rollout, settled, warnings, request_id, .. } = intent;
    let mut operation = new_operation(fleet, kind, rollout.tasks.iter().map(|task| &task.node), caller, now);
    operation.request_id = request_id;
    operation.component = or_empty(target.component.as_ref());
    operation.change = describe_change(fleet, kind, &target.service, &rollout);
    if !warnings.is_empty() {
        operation.record(Step::new("data", None, Outcome::Warning, warnings.join("; ")));
    }
    let mut stored = None;
    // A stop or an undeploy is committed by being stored.
    if let Some(mut record) = fleet.services.get(&target.service).filter(|_| !settled.is_empty()).cloned() {
        record.placements.extend(settled);
        operation.set_effect(Effect::Applied);
        stored = Some(Write::Service(record));
    }
    let (operation, mut writes) =
        begin_on(Subject::Service(target.service), operation, Work::Rollout(Box::new(rollout)));
    writes.extend(stored);
    (operation, writes)
}

fn describe_change(fleet: &Fleet, kind: OperationKind, service: &ServiceName, rollout: &Rollout) -> String {
    if kind == OperationKind::Spread {
        let arrivals = rollout.trials().map(|(node, _)| format!("to {node}"));
        return arrivals.chain(rollout.dropped.iter().map(|node| format!("away from {node}"))).collect();
    }
    let spec = rollout
        .trials()
        .next()
        .filter(|_| rollout.deploys())
        .and_then(|(_, it)| it.assignment.spec.as_deref());
    let running = fleet.services.get(service).filter(|it| it.deployed().next().is_some()).map(|it| &*it.spec);
    let arrivals = rollout.trials().map(|(node, _)| node).filter(|node| !fleet.is_deployed_on(service, node));
    let moves = rollout.dropped.iter().zip(arrivals).map(|(from, to)| format!("{from} → {to}"));
    let parts = spec.map(|spec| diff::in_brief(running, spec)).into_iter().chain(moves);
    Vec::from_iter(parts.filter(|part| !part.is_empty())).join(", ")
}

fn begin_on(subject: Subject, mut operation: Operation, work: Work) -> (Operation, Vec<Write>) {
    if let Subject::Service(service) = &subject {
        operation.service = service.to_string();
    }
    let record = OperationRecord { subject, operation: operation.clone(), work, abort: None };
    (operation, vec![Write::Operation(Box::new(record))])
}

fn new_operation<'a>(
    fleet: &Fleet,
    kind: OperationKind,
    nodes: impl IntoIterator<Item = &'a NodeName>,
    caller: &str,
    now: Timestamp,
) -> Operation {
    let nodes = Vec::from_iter(nodes.into_iter().map(ToString::to_string));
    Operation {
        id: fleet.last_operation + 1,
        kind: kind.into(),
        node: nodes.join(", "),
        nodes,
        caller: caller.to_owned(),
        started_at: view::time(now),
        outcome: Outcome::Running.into(),
        effect: Effect::Unchanged.into(),
        ..Operation::default()
    }
}
