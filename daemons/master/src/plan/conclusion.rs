//! What an operation leaves stored once its last task has ended. All of it is one commit.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mcp_proto::{
    assignment::{Assignment, Trial, same_images},
    names::NodeName,
    v1::{Operation, OperationKind, Outcome, Step},
};

use crate::model::{
    fleet::Fleet,
    records::{OperationRecord, Revision, ServiceRecord, Write},
    rollout::{NodeTask, Rollout, Stage, TaskState},
    view,
};

type Placements = BTreeMap<NodeName, Assignment>;

impl Rollout {
    fn forward(&self) -> impl Iterator<Item = &NodeTask> {
        self.tasks.iter().filter(|task| !task.undoes)
    }

    fn has_succeeded(&self) -> bool {
        self.error.is_none()
            && self.forward().all(|task| matches!(task.state, TaskState::Done | TaskState::Deferred))
    }

    /// The trial that becomes the service's definition, if one does.
    pub fn prevailing(&self) -> Option<&Trial> {
        let may_have_run = |task: &&NodeTask| {
            matches!(task.state, TaskState::Done | TaskState::Held | TaskState::Unconfirmed)
        };
        let trial = self.forward().find(may_have_run)?.trial.as_ref().filter(|trial| trial.mode.deploys());
        trial.filter(|_| self.has_succeeded() || self.holds())
    }

    fn failures(&self, operation: &Operation) -> Vec<String> {
        let (kind, is_spread) = (operation.kind(), operation.node.contains(','));
        let failure = |task: &NodeTask| {
            let NodeTask { node, error, .. } = task;
            let on = if is_spread && !error.starts_with(node.as_str()) {
                format!("{node}: ")
            } else {
                String::new()
            };
            Some(match task.state {
                TaskState::Pending | TaskState::Done => return None,
                _ if task.undoes => format!("{node} has yet to go back ({error})"),
                TaskState::Failed | TaskState::Held => format!("{on}{error}"),
                TaskState::Unconfirmed if task.trial.is_some() && !self.holds() => {
                    format!("{on}{error}; it is put back as it was when {node} answers")
                }
                TaskState::Unconfirmed | TaskState::Deferred => {
                    format!("{on}{error}; the {kind} is stored, and is done when it can be")
                }
            })
        };
        self.error.iter().cloned().chain(self.tasks.iter().filter_map(failure)).collect()
    }
}

impl Fleet {
    /// The operation is stored too, still running, so that a restarted master gives no order again.
    pub fn conclude(&self, record: &OperationRecord, now: Timestamp) -> Vec<Write> {
        let mut record = record.clone();
        let stored = self.services.get(&record.service);
        let mut placements = stored.map(|stored| stored.placements.clone()).unwrap_or_default();
        self.place_tasks(&record, &mut placements);
        self.place_the_rest(&record, &mut placements);

        let mut writes = Vec::new();
        let first = record.rollout.trials().next().map(|(_, trial)| trial);
        match (record.rollout.prevailing(), stored) {
            (Some(trial), _) => writes.extend(promote(stored, &record, trial, placements, now)),
            (None, Some(stored)) if placements != stored.placements => {
                let visited = stored.visited.iter().chain(placements.keys()).cloned().collect();
                writes.push(Write::Service(ServiceRecord { placements, visited, ..stored.clone() }));
            }
            // Removals need a record to be kept in.
            (None, None) if !placements.is_empty() => {
                writes.extend(
                    first
                        .into_iter()
                        .flat_map(|trial| promote(None, &record, trial, placements.clone(), now)),
                );
            }
            (None, _) => {}
        }

        let (kind, error) = (record.operation.kind(), record.rollout.failures(&record.operation).join("; "));
        record.operation.record(Step::new(
            kind,
            None,
            if error.is_empty() { Outcome::Ok } else { Outcome::Failed },
            error,
        ));
        if record.rollout.has_succeeded() {
            record.rollout.movement.iter_mut().for_each(|movement| movement.stage = Stage::Committed);
        }
        writes.push(Write::Operation(Box::new(record)));
        writes
    }

    fn place_tasks(&self, record: &OperationRecord, placements: &mut Placements) {
        let (service, is_kept) = (&record.service, record.rollout.prevailing().is_some());
        for NodeTask { node, trial, state, undoes, takes_over, .. } in &record.rollout.tasks {
            let Some(Trial { assignment: tried, mode, .. }) = trial else { continue };
            let before = self.placement(service, node);
            let outranking = |it: Assignment| Assignment { generation: tried.generation + 1, ..it };
            let placed = match state {
                _ if *undoes => tried.clone(),
                TaskState::Pending | TaskState::Failed => continue,
                TaskState::Done | TaskState::Held | TaskState::Deferred if is_kept || !mode.deploys() => {
                    tried.clone()
                }
                TaskState::Deferred => continue,
                TaskState::Unconfirmed if is_kept => outranking(tried.clone()),
                // What the master has no record of, it has no right to remove.
                _ if *takes_over => continue,
                _ => outranking(before.cloned().unwrap_or_else(|| Assignment::nothing(service.clone()))),
            };
            placements.insert(node.clone(), placed);
        }
    }

    /// The nodes that lose their copies, and both ends of a move.
    fn place_the_rest(&self, record: &OperationRecord, placements: &mut Placements) {
        let OperationRecord { service, rollout, .. } = record;
        let mut remove = |node: &NodeName, after: u64, sets_aside: bool| {
            let known = placements.get(node).map_or(0, |it| it.generation);
            let reported = self.nodes.get(node).map_or(0, |node| node.generation_of(service));
            let generation = known.max(reported).max(after) + 1;
            placements.insert(
                node.clone(),
                Assignment { generation, sets_aside, ..Assignment::nothing(service.clone()) },
            );
        };
        if rollout.has_succeeded() {
            return rollout.dropped.iter().for_each(|node| remove(node, 0, rollout.movement.is_some()));
        }
        let Some(movement) = &rollout.movement else { return };
        if movement.stage >= Stage::Copying {
            let is_new = |target| self.placement(service, target).is_none_or(|it| it.spec.is_none());
            for (target, trial) in rollout.trials().filter(|(target, _)| is_new(target)) {
                remove(target, trial.assignment.generation, true);
            }
        }
        if let Some(source) = placements.get_mut(&movement.source).filter(|it| it.stopped != movement.stopped)
        {
            (source.generation, source.stopped) = (source.generation + 1, movement.stopped.clone());
        }
    }

    /// The operation, ended. It has failed if any of its steps has.
    pub fn finish(&self, record: &OperationRecord, now: Timestamp) -> OperationRecord {
        let mut record = record.clone();
        let operation = &mut record.operation;
        for unfinished in operation.steps.iter_mut().filter(|step| step.outcome() == Outcome::Running) {
            unfinished.set_outcome(Outcome::Unknown);
        }
        let failed =
            operation.steps.iter().filter(|step| step.is_overall() && step.outcome() == Outcome::Failed);
        operation.error =
            Vec::from_iter(failed.map(|step| step.detail.as_str()).filter(|it| !it.is_empty())).join("; ");
        operation.set_outcome(if operation.error.is_empty() { Outcome::Ok } else { Outcome::Failed });
        operation.finished_at = view::time(now);
        OperationRecord { rollout: Rollout::default(), ..record }
    }
}

/// Makes what was tried the service's definition.
fn promote(
    stored: Option<&ServiceRecord>,
    by: &OperationRecord,
    trial: &Trial,
    mut placements: Placements,
    now: Timestamp,
) -> Vec<Write> {
    let Assignment { spec: Some(spec), images, .. } = trial.assignment.clone() else { return Vec::new() };
    let kind = by.operation.kind();
    let only_moves = matches!(kind, OperationKind::Failover | OperationKind::Migrate);
    let same = stored.filter(|it| only_moves || (it.spec == spec && same_images(&it.images, &images)));
    let number = same.map_or(stored.map_or(0, |it| it.revision) + 1, |it| it.revision);
    placements.values_mut().filter(|it| it.spec.as_ref() == Some(&spec)).for_each(|it| it.revision = number);

    let mut data_nodes = stored.map(|it| it.data_nodes.clone()).unwrap_or_default();
    if spec.keeps_data() {
        // Data that has moved is as old as it was.
        let moved = by.rollout.movement.as_ref().zip(by.rollout.tasks.first());
        let rank = |node: &NodeName| {
            let origin =
                moved.filter(|(_, task)| task.node == *node).map_or(node, |(movement, _)| &movement.source);
            stored.map(|it| it.seniority(origin))
        };
        data_nodes =
            placements.iter().filter(|(_, it)| it.spec.is_some()).map(|(node, _)| node.clone()).collect();
        data_nodes.sort_by_key(rank);
    }
    let next = ServiceRecord {
        name: by.service.clone(),
        revision: number,
        spec: same.map_or(spec.clone(), |it| it.spec.clone()),
        images: same.map_or(images.clone(), |it| it.images.clone()),
        is_rolled_back: kind == OperationKind::Rollback
            || (only_moves && stored.is_some_and(|it| it.is_rolled_back)),
        data_nodes,
        visited: stored.into_iter().flat_map(|it| &it.visited).chain(placements.keys()).cloned().collect(),
        placements,
    };
    let (author, restores) = (by.operation.caller.clone(), by.rollout.restores);
    let revision = Revision { number, spec, images, author, created_at: now, restores };
    same.is_none().then_some(Write::Revision(revision)).into_iter().chain([Write::Service(next)]).collect()
}
