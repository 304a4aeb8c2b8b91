//! The decisions in an operation: what begins it, and what each ending leaves stored. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use mcp_proto::{
    assignment::{Assignment, Change, Order},
    names::{NodeName, ServiceName, Target, or_empty},
    spec::ServiceSpec,
    text::suggest,
    v1::{Operation, OperationKind, Outcome, Step, SubmitOperationRequest},
};
use tonic::Status;

use crate::{
    desired::{OperationRecord, ServiceRecord, Write},
    fleet::Fleet,
    placement::reachable,
    view,
};

/// What came of sending an order to its node.
#[derive(Debug, Clone)]
pub enum Ending {
    Done,
    /// The node said so, and has put things back as they were.
    Failed {
        error: String,
        last_lines: Vec<String>,
    },
    /// The node may or may not have carried it out.
    Unconfirmed {
        why: String,
    },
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

    pub fn interpret(&self, request: SubmitOperationRequest) -> Result<(Change, Target), Status> {
        let target = Target::from_wire(&request.service, &request.component)?;
        let change = match request.kind() {
            OperationKind::Deploy => {
                let spec = match request.spec {
                    Some(spec) => Arc::new(ServiceSpec::try_from(spec)?),
                    None => match self.services.get(&target.service) {
                        Some(record) => record.spec.clone(),
                        None => return Err(self.unknown_service(&target.service)),
                    },
                };
                if spec.name != target.service {
                    return Err(Status::invalid_argument(format!(
                        "the definition is of {}, not {target}",
                        spec.name
                    )));
                }
                Change::Deploy { spec, pull: request.pull }
            }
            OperationKind::Undeploy => Change::Undeploy,
            OperationKind::Stop => Change::Stop,
            OperationKind::Start => Change::Start,
            OperationKind::Restart => Change::Restart,
            _ => {
                return Err(Status::invalid_argument("this master knows no such operation"));
            }
        };
        Ok((change, target))
    }

    /// The node that the change is for.
    pub fn destination(&self, change: &Change, target: &Target) -> Result<NodeName, Status> {
        let service = &target.service;
        let record = self.services.get(service);
        let deployed = record.and_then(|record| record.deployed().next()).map(|(node, _)| node);
        match (change, deployed) {
            // One component never moves by itself.
            (Change::Deploy { .. }, Some(node)) if target.component.is_some() => Ok(node.clone()),
            (Change::Deploy { .. }, None)
                if target.component.is_some() && self.node_of(service).is_some() =>
            {
                Err(self.unknown_service(service))
            }
            (Change::Deploy { spec, .. }, _) => {
                let node = self.place(spec)?;
                let has_data =
                    deployed.is_none() || record.is_some_and(|it| it.data_node.as_ref() == deployed);
                match self.node_of(service).filter(|present| **present != node && has_data) {
                    Some(present) => Err(Status::failed_precondition(format!(
                        "{service} would move to {node} and leave its data on {present}; set node = \"{present}\", \
                         or undeploy it first to start it empty there"
                    ))),
                    None => Ok(node),
                }
            }
            (_, Some(node)) => Ok(node.clone()),
            // Asking again for a removal that is still unconfirmed.
            (Change::Undeploy, None) => {
                let removing = record.and_then(|record| record.placements.keys().next());
                removing.cloned().ok_or_else(|| self.unknown_service(service))
            }
            (Change::Stop | Change::Start | Change::Restart, None) => Err(self.unknown_service(service)),
        }
    }

    pub fn check_idle(&self, service: &ServiceName) -> Result<(), Status> {
        self.running_operation(service).map_or(Ok(()), |OperationRecord { operation, .. }| {
            let (kind, caller) = (operation.kind(), &operation.caller);
            Err(Status::aborted(format!(
                "{service} is busy with a {kind} by {caller}; try again when it ends"
            )))
        })
    }

    /// Checks everything, and returns the operation with what must be stored before it is acknowledged.
    pub fn begin(
        &self,
        change: &Change,
        target: &Target,
        caller: &str,
        now: Timestamp,
    ) -> Result<(OperationRecord, Vec<Write>), Status> {
        let service = &target.service;
        self.check_idle(service)?;
        let name = self.destination(change, target)?;
        let node = self.nodes.get(&name).ok_or_else(|| Status::not_found(format!("{name} is not a node")))?;
        let present =
            self.placement(service, &name).cloned().unwrap_or_else(|| Assignment::nothing(service.clone()));
        let mut order = present.after(change, target)?;

        let refuse =
            |unfit| Status::failed_precondition(format!("cannot {} {target}: {name} {unfit}", change.kind()));
        match (change, &order.assignment().spec) {
            // A removal is stored whatever the node's state, so that it can't be forgotten.
            (Change::Undeploy, _) => {}
            (Change::Deploy { .. }, Some(spec)) => {
                self.fits(node, spec).map_err(refuse)?;
                self.check_names(spec)?;
            }
            _ => reachable(node).map_err(refuse)?,
        }

        let record = self.services.get(service);
        let next = order.assignment_mut();
        next.generation = present.generation.max(node.generation_of(service)) + 1;
        if let (Change::Deploy { .. }, Some(spec)) = (change, &next.spec) {
            next.revision = record.map_or(1, |record| record.revision + u64::from(record.spec != *spec));
        }

        let mut operation = Operation {
            id: self.last_operation + 1,
            kind: change.kind().into(),
            service: service.to_string(),
            component: or_empty(target.component.as_ref()),
            node: name.to_string(),
            caller: caller.to_owned(),
            started_at: view::time(now),
            outcome: Outcome::Running.into(),
            ..Operation::default()
        };
        if let Some(data) = record.and_then(|record| record.data_node.as_ref()).filter(|data| **data != name)
        {
            operation.record(Step::new(
                "data",
                None,
                Outcome::Warning,
                format!("its earlier data stays on {data}"),
            ));
        }

        let mut writes = Vec::new();
        let trial = match order {
            Order::Trial(trial) => Some(trial),
            Order::Settled(assignment) => {
                writes.extend(record.map(|record| placed(record, &name, assignment)));
                None
            }
        };
        let begun = OperationRecord { service: service.clone(), node: name, operation, trial };
        writes.push(Write::Operation(Box::new(begun.clone())));
        Ok((begun, writes))
    }

    /// What to store now that the node's part of the operation has ended. The operation itself is
    /// stored with it, still running, so that a restarted master does not give the order again.
    pub fn conclude(&self, begun: &OperationRecord, ending: &Ending, now: Timestamp) -> Vec<Write> {
        let mut record = self.operations.get(&begun.service).unwrap_or(begun).clone();
        let node = &record.node;
        let stored = self.services.get(&record.service);
        let mut writes = Vec::new();
        let error = match (ending, record.trial.take().map(|trial| trial.assignment)) {
            (Ending::Done, tried) => {
                writes.extend(tried.into_iter().flat_map(|tried| promote(stored, &record, tried, now)));
                None
            }
            (Ending::Failed { error, last_lines }, _) => {
                record.operation.last_lines = last_lines.clone();
                Some(error.clone())
            }
            (Ending::Unconfirmed { why }, None) => {
                let kind = record.operation.kind();
                Some(format!("{why}; the {kind} is stored, and is done when it can be"))
            }
            (Ending::Unconfirmed { why }, Some(tried)) => {
                writes.extend(self.overrule(&record, tried, now));
                Some(format!("{why}; it is put back as it was when {node} answers"))
            }
        };
        let outcome = if error.is_some() { Outcome::Failed } else { Outcome::Ok };
        let step = Step::new(record.operation.kind(), None, outcome, error.unwrap_or_default());
        record.operation.record(step);
        writes.push(Write::Operation(Box::new(record)));
        writes
    }

    /// Restates what was there before, under a generation that outranks the trial's.
    fn overrule(&self, record: &OperationRecord, tried: Assignment, now: Timestamp) -> Vec<Write> {
        let (service, node) = (&record.service, &record.node);
        let before = self.placement(service, node).cloned();
        // What the master has no record of, it has no right to remove.
        if before.is_none() && self.nodes.get(node).is_some_and(|node| node.runs(service)) {
            return Vec::new();
        }
        let before = before.unwrap_or_else(|| Assignment::nothing(service.clone()));
        let restated = Assignment { generation: tried.generation + 1, ..before };
        match (self.services.get(service), tried.spec) {
            (Some(stored), _) => vec![placed(stored, node, restated)],
            (None, Some(spec)) => {
                let placements = BTreeMap::from([(node.clone(), restated)]);
                let (name, revision) = (service.clone(), tried.revision);
                let first = ServiceRecord { name, revision, spec, data_node: None, placements };
                vec![revision_of(&first, record, now), Write::Service(first)]
            }
            (None, None) => Vec::new(),
        }
    }

    /// The operation, ended. It has failed if any of its steps has.
    pub fn finish(&self, begun: &OperationRecord, now: Timestamp) -> OperationRecord {
        let mut record = self.operations.get(&begun.service).unwrap_or(begun).clone();
        let operation = &mut record.operation;
        for unfinished in operation.steps.iter_mut().filter(|step| step.outcome() == Outcome::Running) {
            unfinished.set_outcome(Outcome::Unknown);
        }
        let failed = operation
            .steps
            .iter()
            .filter(|step| step.component.is_empty() && step.outcome() == Outcome::Failed);
        operation.error = failed.map(|step| step.detail.as_str()).collect::<Vec<_>>().join("; ");
        operation.set_outcome(if operation.error.is_empty() { Outcome::Ok } else { Outcome::Failed });
        operation.finished_at = view::time(now);
        OperationRecord { trial: None, ..record }
    }
}

fn placed(record: &ServiceRecord, node: &NodeName, assignment: Assignment) -> Write {
    let mut next = record.clone();
    next.placements.insert(node.clone(), assignment);
    Write::Service(next)
}

fn revision_of(service: &ServiceRecord, by: &OperationRecord, created_at: Timestamp) -> Write {
    let author = by.operation.caller.clone();
    Write::Revision { spec: service.spec.clone(), number: service.revision, author, created_at }
}

/// Makes a trial that succeeded the service's placement, and removes the service from anywhere else.
fn promote(
    stored: Option<&ServiceRecord>,
    by: &OperationRecord,
    tried: Assignment,
    now: Timestamp,
) -> Vec<Write> {
    let Some(spec) = tried.spec.clone() else { return Vec::new() };
    let mut placements = stored.map(|stored| stored.placements.clone()).unwrap_or_default();
    for elsewhere in placements.values_mut().filter(|assignment| assignment.spec.is_some()) {
        *elsewhere =
            Assignment { generation: elsewhere.generation + 1, ..Assignment::nothing(by.service.clone()) };
    }
    let next = ServiceRecord {
        name: by.service.clone(),
        revision: tried.revision,
        data_node: if spec.keeps_data() {
            Some(by.node.clone())
        } else {
            stored.and_then(|it| it.data_node.clone())
        },
        spec,
        placements: placements.into_iter().chain([(by.node.clone(), tried)]).collect(),
    };
    let is_new = stored.is_none_or(|stored| stored.revision != next.revision);
    is_new.then(|| revision_of(&next, by, now)).into_iter().chain([Write::Service(next)]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{NOW, fleet, pinned, spec};

    fn refusal(fleet: &Fleet, change: Change, target: &str) -> String {
        fleet.begin(&change, &target.parse().unwrap(), "ada", NOW).unwrap_err().message().to_owned()
    }

    fn deploy(spec: ServiceSpec) -> Change {
        Change::Deploy { spec: spec.into(), pull: false }
    }

    #[test]
    fn only_a_changed_definition_is_a_new_revision() {
        let mut fleet = fleet(&["oak"]);
        let revisions = ["", "", "env = ['A=1']"].map(|keys| {
            fleet.deploy(spec("wiki", keys));
            fleet.services["wiki"].revision
        });
        assert_eq!(revisions, [1, 1, 2]);
    }

    #[test]
    fn a_service_has_one_operation_at_a_time() {
        let mut fleet = fleet(&["oak"]);
        fleet.begin_deploy(spec("wiki", ""));
        assert!(refusal(&fleet, deploy(spec("wiki", "")), "wiki").contains("busy with a deploy by ada"));
    }

    #[test]
    fn a_failed_first_deploy_leaves_no_service() {
        let mut fleet = fleet(&["oak"]);
        let begun = fleet.begin_deploy(spec("wiki", ""));
        let ended = fleet.end(&begun, Ending::Failed { error: "no image".into(), last_lines: Vec::new() });
        assert_eq!((ended.outcome(), ended.error.as_str()), (Outcome::Failed, "no image"));
        assert!(fleet.services.is_empty() && fleet.service_views().is_empty());
    }

    #[test]
    fn an_unconfirmed_deploy_is_outranked_by_what_ran_before() {
        let mut fleet = fleet(&["oak"]);
        fleet.deploy(spec("wiki", ""));
        let begun = fleet.begin_deploy(spec("wiki", "env = ['A=1']"));
        assert_eq!(
            fleet.end(&begun, Ending::Unconfirmed { why: "cut off".into() }).outcome(),
            Outcome::Failed
        );
        let restated = &fleet.services["wiki"].placements["oak"];
        assert_eq!((restated.generation, restated.spec.as_deref()), (3, Some(&spec("wiki", ""))));
    }

    #[test]
    fn a_new_pin_moves_a_service_only_if_it_has_no_data() {
        let mut fleet = fleet(&["ash", "elm"]);
        fleet.deploy(pinned(spec("db", "volumes = ['d:/d']"), "ash"));
        let moved = deploy(pinned(spec("db", "volumes = ['d:/d']"), "elm"));
        assert!(refusal(&fleet, moved, "db").contains("leave its data on ash"));

        fleet.deploy(pinned(spec("web", ""), "ash"));
        fleet.deploy(pinned(spec("web", ""), "elm"));
        let placements = &fleet.services["web"].placements;
        assert!(placements["ash"].spec.is_none() && placements["elm"].spec.is_some());
    }

    #[test]
    fn with_its_node_down_a_stop_is_refused_and_an_undeploy_is_kept() {
        let mut fleet = fleet(&["oak"]);
        fleet.deploy(spec("wiki", ""));
        fleet.lose("oak");
        assert!(refusal(&fleet, Change::Stop, "wiki").contains("oak is unreachable"));
        let begun = fleet.start(Change::Undeploy, "wiki");
        fleet.end(&begun, Ending::Unconfirmed { why: "cut off".into() });
        assert!(fleet.service_views()[0].placements[0].removing);
    }
}
