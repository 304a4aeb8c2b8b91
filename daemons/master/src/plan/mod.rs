//! From a request to what will be done about it, and where. No I/O. A preview and a rollout are made from
//! the same [`Intent`].

pub mod conclusion;
mod diff;
mod moves;
mod placement;
mod preview;
#[cfg(test)]
mod properties;
pub mod routing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jiff::Timestamp;
use mcp_proto::{
    assignment::{Assignment, Change, Order, surviving_pins},
    names::{NodeName, ServiceName, Target, or_empty},
    spec::ServiceSpec,
    text::suggest,
    v1::{NodeAction, Operation, OperationKind, Outcome, Step, SubmitOperationRequest},
};
pub use moves::Relocation;
pub use placement::{Choice, reachable};
pub use preview::{Facts, ImageFacts};
use tonic::Status;

use crate::model::{
    fleet::Fleet,
    records::{OperationRecord, Revision, Write},
    rollout::{NodeTask, Rollout, TaskState},
    view,
};

#[derive(Debug, Clone)]
pub enum Request {
    /// With the node that it is for, if the caller says.
    Change(Change, Option<NodeName>),
    Migrate(Relocation),
    /// Replace the copy on this node.
    Failover(NodeName),
}

/// What an operation will do, checked against the fleet as it stands.
#[derive(Debug, Clone, PartialEq)]
pub struct Intent {
    pub kind: OperationKind,
    pub target: Target,
    /// Every node that was considered.
    pub choices: Vec<Choice>,
    pub rollout: Rollout,
    /// Placements that are stored at once, whatever their nodes say.
    settled: Vec<(NodeName, Assignment)>,
    warnings: Vec<String>,
}

impl Intent {
    fn new(kind: OperationKind, target: Target, choices: Vec<Choice>) -> Self {
        let dropped =
            choices.iter().filter(|it| it.action == NodeAction::Remove).map(|it| it.node.clone()).collect();
        let rollout = Rollout { dropped, ..Rollout::default() };
        Self { kind, target, choices, rollout, settled: Vec::new(), warnings: Vec::new() }
    }

    /// The whole of what will run.
    pub fn spec(&self) -> Option<&Arc<ServiceSpec>> {
        self.rollout.trials().next()?.1.assignment.spec.as_ref()
    }
}

impl Fleet {
    pub fn unknown_service(&self, name: &ServiceName) -> Status {
        let message = if self.node_of(name).is_some() {
            format!(
                "the master has no record of {name} and leaves it alone; deploy its definition to take it over"
            )
        } else if self.services.contains_key(name) {
            format!("{name} is not deployed; run `mcp deploy {name}`")
        } else {
            let deployed = self.services.values().filter(|record| record.deployed().next().is_some());
            let hint = suggest(name.as_str(), deployed.map(|record| record.name.as_str()), "see `mcp ps`");
            format!("no service named \"{name}\" is deployed; {hint}")
        };
        Status::not_found(message)
    }

    pub fn check_idle(&self, service: &ServiceName) -> Result<(), Status> {
        self.running_operation(service).map_or(Ok(()), |OperationRecord { operation, .. }| {
            let (kind, caller) = (operation.kind(), &operation.caller);
            Err(Status::aborted(format!(
                "{service} is busy with a {kind} by {caller}; try again when it ends"
            )))
        })
    }

    /// `revision` is the one that a rollback goes back to.
    pub fn interpret(
        &self,
        wire: SubmitOperationRequest,
        revision: Option<Revision>,
    ) -> Result<(Request, Target), Status> {
        let (kind, target) = (wire.kind(), Target::from_wire(&wire.service, &wire.component)?);
        let node = NodeName::optional(&wire.node)?;
        let spec = || {
            let spec = match wire.spec {
                Some(spec) => Arc::new(ServiceSpec::try_from(spec)?),
                None => self
                    .services
                    .get(&target.service)
                    .ok_or_else(|| self.unknown_service(&target.service))?
                    .spec
                    .clone(),
            };
            if spec.name != target.service {
                return Err(Status::invalid_argument(format!(
                    "the definition is of {}, not {target}",
                    spec.name
                )));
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
            _ => {
                return Err(Status::invalid_argument(format!(
                    "this master can't begin a {kind} from this request"
                )));
            }
        };
        Ok((Request::Change(change, None), target))
    }

    /// Checks everything.
    pub fn intend(&self, request: &Request, target: &Target, now: Timestamp) -> Result<Intent, Status> {
        self.check_idle(&target.service)?;
        match request {
            Request::Change(change, node) => self.intend_change(change, target, node.as_ref(), now),
            Request::Migrate(relocation) => self.intend_migration(relocation, target, now),
            Request::Failover(lost) => self.intend_failover(lost, target),
        }
    }

    /// The nodes that the change is for.
    fn destinations(
        &self,
        change: &Change,
        target: &Target,
        named: Option<&NodeName>,
    ) -> Result<Vec<Choice>, Status> {
        let service = &target.service;
        let record = self.services.get(service);
        let run_on = |node: &NodeName| Choice::run(node, "runs it");
        let deployed =
            Vec::from_iter(record.into_iter().flat_map(|it| it.deployed()).map(|(node, _)| run_on(node)));
        match (change.spec(), named) {
            (Some(_), Some(_)) if !deployed.is_empty() => Err(Status::already_exists(format!(
                "{service} is deployed already, so there is nothing to adopt"
            ))),
            (Some(_), Some(node)) => Ok(vec![run_on(node)]),
            // One component never moves by itself.
            (Some(_), None) if target.component.is_some() && !deployed.is_empty() => Ok(deployed),
            (Some(_), None) if target.component.is_some() && self.node_of(service).is_some() => {
                Err(self.unknown_service(service))
            }
            (Some(spec), None) => self.place(spec),
            (None, _) if !deployed.is_empty() => Ok(deployed),
            // Asking again for a removal that is still unconfirmed.
            (None, _) => record
                .filter(|record| *change == Change::Undeploy && !record.placements.is_empty())
                .map(|record| record.placements.keys().map(run_on).collect())
                .ok_or_else(|| self.unknown_service(service)),
        }
    }

    fn intend_change(
        &self,
        change: &Change,
        target: &Target,
        named: Option<&NodeName>,
        now: Timestamp,
    ) -> Result<Intent, Status> {
        let (service, record) = (&target.service, self.services.get(&target.service));
        let mut intent =
            Intent::new(change.kind(), target.clone(), self.destinations(change, target, named)?);
        let chosen = Vec::from_iter(
            intent.choices.iter().filter(|it| it.action == NodeAction::Run).map(|it| it.node.clone()),
        );
        let is_any_reachable =
            chosen.iter().any(|name| self.nodes.get(name).is_some_and(|it| reachable(it).is_ok()));
        for name in chosen {
            let node = self.nodes.get(&name).ok_or_else(|| self.unknown_node(&name))?;
            let present = self
                .placement(service, &name)
                .cloned()
                .unwrap_or_else(|| Assignment::nothing(service.clone()));
            let mut order = present.after(change, target)?;
            let next = order.assignment_mut();
            next.generation = present.generation.max(node.generation_of(service)) + 1;
            if let Some((_, spec)) = change.spec().zip(next.spec.as_ref()) {
                next.revision = record.map_or(1, |record| record.revision + u64::from(record.spec != *spec));
                let secrets = spec.secret_names().into_iter().filter_map(|name| self.secrets.get(name));
                next.secrets_version = secrets.map(|secret| secret.version).max().unwrap_or_default();
                if let (Change::Deploy { .. }, None, Some(record)) = (change, &present.spec, record) {
                    next.images = surviving_pins(&record.images, &record.spec, spec);
                }
            }

            let takes_over =
                named.is_some() || (node.runs(service) && self.placement(service, &name).is_none());
            let mut task = NodeTask { takes_over, ..NodeTask::new(name.clone(), None) };
            let refuse = |unfit| {
                Status::failed_precondition(format!("cannot {} {target}: {name} {unfit}", change.kind()))
            };
            match (reachable(node), change.spec().and(next.spec.as_ref())) {
                // A removal is stored whatever the node's state, so that it can't be forgotten.
                _ if *change == Change::Undeploy => {}
                // One lost copy must not keep the others from being changed.
                (Err(unfit), spec) if is_any_reachable => {
                    spec.map_or(Ok(()), |spec| self.has_room(node, spec)).map_err(refuse)?;
                    (task.state, task.error) = (TaskState::Deferred, format!("{name} {unfit}"))
                }
                (Err(unfit), _) => return Err(refuse(unfit)),
                (Ok(()), Some(spec)) => self.fits(node, spec).map_err(refuse)?,
                (Ok(()), None) => {}
            }
            match order {
                Order::Trial(trial) => task.trial = Some(trial),
                Order::Settled(assignment) => intent.settled.push((name, assignment)),
            }
            intent.rollout.tasks.push(task);
        }
        intent.rollout.tasks.sort_by_key(|task| task.state == TaskState::Deferred);

        if let Some(spec) = change.spec().and(intent.spec().cloned()) {
            self.check_names(&spec)?;
            self.check_secrets(&spec)?;
            self.account_for_data(&mut intent, &spec, now)?;
        }
        if let Change::Rollback { revision, .. } = change {
            intent.rollout.restores = Some(*revision);
        }
        Ok(intent)
    }

    /// The operation, with what must be stored before it is acknowledged.
    pub fn begin(&self, intent: Intent, caller: &str, now: Timestamp) -> (OperationRecord, Vec<Write>) {
        let Intent { kind, target, rollout, settled, warnings, .. } = intent;
        let nodes = Vec::from_iter(rollout.tasks.iter().map(|task| task.node.as_str())).join(", ");
        let mut operation = self.new_operation(kind, &target, nodes, caller, now);
        if !warnings.is_empty() {
            operation.record(Step::new("data", None, Outcome::Warning, warnings.join("; ")));
        }
        let mut writes = Vec::new();
        if let Some(mut record) = self.services.get(&target.service).filter(|_| !settled.is_empty()).cloned()
        {
            record.placements.extend(settled);
            writes.push(Write::Service(record));
        }
        let begun = OperationRecord { service: target.service, operation, rollout };
        writes.push(Write::Operation(Box::new(begun.clone())));
        (begun, writes)
    }

    pub fn new_operation(
        &self,
        kind: OperationKind,
        target: &Target,
        node: String,
        caller: &str,
        now: Timestamp,
    ) -> Operation {
        Operation {
            id: self.last_operation + 1,
            kind: kind.into(),
            service: target.service.to_string(),
            component: or_empty(target.component.as_ref()),
            node,
            caller: caller.to_owned(),
            started_at: view::time(now),
            outcome: Outcome::Running.into(),
            ..Operation::default()
        }
    }
}
