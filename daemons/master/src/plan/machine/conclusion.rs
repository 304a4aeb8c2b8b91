//! What a rollout leaves stored once its last task has ended. All of it is one commit.

use litemap::LiteMap;
use mcp_proto::{
    assignment::{Assignment, Trial},
    names::{NodeName, ServiceName},
    v1::{Effect, OperationKind},
};

use super::Transition;
use crate::{
    model::{
        fleet::Fleet,
        records::{Revision, ServiceRecord, Write},
        rollout::{NodeTask, Rollout, Stage, TaskState},
    },
    plan::generations,
};

struct Conclusion<'a> {
    fleet: &'a Fleet,
    service: &'a ServiceName,
    rollout: &'a Rollout,
    /// Above all that the operation has sent.
    generation: u64,
    placements: LiteMap<NodeName, Assignment>,
}

pub fn conclude(step: &mut Transition, service: &ServiceName, rollout: &mut Rollout) {
    let (fleet, stored) = (step.fleet, step.fleet.services.get(service));
    let placements = stored.map(|stored| stored.placements.clone()).unwrap_or_default();
    let generation = generations::next(fleet, service, step.now);
    let mut conclusion = Conclusion { fleet, service, rollout, generation, placements };
    conclusion.place_tasks();
    if rollout.has_succeeded() {
        conclusion.remove_dropped();
    } else {
        conclusion.put_move_back();
    }

    match (rollout.prevailing(), stored) {
        (Some(trial), _) => conclusion.promote(step, trial),
        (None, Some(stored)) if conclusion.placements != stored.placements => {
            let placements = conclusion.placements;
            let visited = stored.visited.iter().chain(placements.keys()).cloned().collect();
            step.writes.push(Write::Service(ServiceRecord { placements, visited, ..stored.clone() }));
        }
        // Removals need a record to be kept in.
        (None, None) if !conclusion.placements.is_empty() => {
            if let Some((_, trial)) = rollout.trials().next() {
                conclusion.promote(step, trial);
            }
        }
        (None, _) => {}
    }
    let error = failures(step, rollout).join("; ");
    step.decide(effect(rollout), error, String::new());
    rollout.stage = Stage::Finishing;
}

fn effect(rollout: &Rollout) -> Effect {
    let any = |state| rollout.forward().any(|task| task.state == state);
    let is_beyond_recall =
        |task: &NodeTask| task.takes_over && matches!(task.state, TaskState::Done | TaskState::Unconfirmed);
    let is_applied = match rollout.trials().next() {
        None if rollout.only_drops() => rollout.has_succeeded(),
        None => !rollout.forward().all(|task| task.state == TaskState::Outdated),
        Some(_) if rollout.deploys() => rollout.prevailing().is_some(),
        Some(_) => any(TaskState::Done),
    };
    if is_applied {
        Effect::Applied
    } else if rollout.forward().any(is_beyond_recall) {
        Effect::Unknown
    } else {
        Effect::Unchanged
    }
}

fn failures(step: &Transition, rollout: &Rollout) -> Vec<String> {
    let (kind, is_spread) = (step.operation.kind(), step.operation.nodes.len() > 1);
    let failure = |task: &NodeTask| {
        let NodeTask { node, error, .. } = task;
        let on =
            if is_spread && task.state != TaskState::Deferred { format!("{node}: ") } else { String::new() };
        Some(match task.state {
            TaskState::Pending | TaskState::Done => return None,
            _ if task.undoes => format!("{node} has yet to go back ({error})"),
            TaskState::Outdated => {
                format!("{node} has a change that the master had not seen, and keeps it; try again")
            }
            TaskState::Failed if step.abort.is_some() => step.abort.clone()?,
            TaskState::Failed | TaskState::Held => format!("{on}{error}"),
            TaskState::Deferred if rollout.error.is_some() => return None,
            TaskState::Unconfirmed if task.trial.is_some() && !rollout.holds() => {
                format!("{on}{error}; it is put back as it was when {node} answers")
            }
            TaskState::Unconfirmed | TaskState::Deferred => {
                format!("{on}{error}; the {kind} is stored, and is done when it can be")
            }
        })
    };
    rollout.error.iter().cloned().chain(rollout.tasks.iter().filter_map(failure)).collect()
}

impl Conclusion<'_> {
    /// `wanted`, numbered to replace `sent` or whatever the node had before that.
    fn outranking(&self, sent: &Assignment, wanted: Assignment) -> Assignment {
        Assignment { generation: self.generation, replaces: generations::after(sent), ..wanted }
    }

    fn nothing(&self) -> Assignment {
        Assignment::nothing(self.service.clone())
    }

    fn place_tasks(&mut self) {
        let is_kept = self.rollout.prevailing().is_some();
        for NodeTask { node, trial, state, undoes, takes_over, .. } in &self.rollout.tasks {
            let Some(Trial { assignment: tried, mode, .. }) = trial else { continue };
            let placed = match state {
                _ if *undoes => tried.clone(),
                TaskState::Pending | TaskState::Failed | TaskState::Outdated => continue,
                TaskState::Done | TaskState::Held | TaskState::Deferred if is_kept || !mode.deploys() => {
                    tried.clone()
                }
                TaskState::Deferred => continue,
                TaskState::Unconfirmed if is_kept => self.outranking(tried, tried.clone()),
                // What the master has no record of, it has no right to remove.
                _ if *takes_over => continue,
                TaskState::Done | TaskState::Held | TaskState::Unconfirmed => {
                    let before = self.fleet.placement(self.service, node).cloned();
                    self.outranking(tried, before.unwrap_or_else(|| self.nothing()))
                }
            };
            self.placements.insert(node.clone(), placed);
        }
    }

    fn remove_dropped(&mut self) {
        for node in &self.rollout.dropped {
            let removal = match self.rollout.movement.as_ref().filter(|it| it.source == *node) {
                Some(movement) => movement.release.clone(),
                None => {
                    let replica = self.fleet.placement(self.service, node).map(|it| it.replica);
                    let heir =
                        self.rollout.trials().find(|(_, trial)| Some(trial.assignment.replica) == replica);
                    let (generation, replaces) =
                        (self.generation, generations::known(self.fleet, self.service, node));
                    Assignment {
                        generation,
                        replaces,
                        moved_to: heir.map(|(heir, _)| heir.clone()),
                        ..self.nothing()
                    }
                }
            };
            self.placements.insert(node.clone(), removal);
        }
    }

    /// Clears the target of a move that failed, and starts its source again.
    fn put_move_back(&mut self) {
        let Rollout { movement: Some(movement), stage, .. } = self.rollout else { return };
        if *stage >= Stage::Copying {
            for (target, trial) in
                self.rollout.trials().filter(|(target, _)| !self.fleet.is_deployed_on(self.service, target))
            {
                let removal = Assignment {
                    sets_aside: true,
                    moved_to: Some(movement.source.clone()),
                    ..self.nothing()
                };
                self.placements.insert(target.clone(), self.outranking(&trial.assignment, removal));
            }
        }
        let source =
            self.placements.get(&movement.source).filter(|it| it.spec.is_some() && *stage >= Stage::Stopping);
        if let Some(source) = source.cloned() {
            let again =
                Assignment { stopped: movement.stopped.clone(), placed_at: self.generation, ..source };
            self.placements.insert(movement.source.clone(), self.outranking(&movement.release, again));
        }
    }

    /// Makes what was tried the service's definition.
    fn promote(self, step: &mut Transition, trial: &Trial) {
        let Self { fleet, service, rollout, mut placements, .. } = self;
        let Assignment { spec: Some(spec), images, .. } = trial.assignment.clone() else { return };
        let (stored, kind) = (fleet.services.get(service), step.operation.kind());
        let only_moves =
            matches!(kind, OperationKind::Failover | OperationKind::Migrate | OperationKind::Spread);
        let number = ServiceRecord::revision_for(stored, &spec, &images);
        let same = stored.filter(|it| only_moves || it.revision == number);
        let number = same.map_or(number, |it| it.revision);
        placements
            .iter_mut()
            .map(|(_, it)| it)
            .filter(|it| it.spec.as_ref() == Some(&spec))
            .for_each(|it| it.revision = number);

        let mut data_nodes = stored.map(|it| it.data_nodes.clone()).unwrap_or_default();
        if spec.keeps_data() {
            // Data that has moved is as old as it was.
            let moved = rollout.movement.as_ref().zip(rollout.tasks.first());
            let rank = |node: &NodeName| {
                let origin = moved
                    .filter(|(_, task)| task.node == *node)
                    .map_or(node, |(movement, _)| &movement.source);
                stored.map(|it| it.seniority(origin))
            };
            data_nodes =
                placements.iter().filter(|(_, it)| it.spec.is_some()).map(|(node, _)| node.clone()).collect();
            data_nodes.sort_by_key(rank);
        }
        let next = ServiceRecord {
            name: service.clone(),
            revision: number,
            spec: same.map_or(spec.clone(), |it| it.spec.clone()),
            images: same.map_or(images.clone(), |it| it.images.clone()),
            is_rolled_back: kind == OperationKind::Rollback
                || (only_moves && stored.is_some_and(|it| it.is_rolled_back)),
            data_nodes,
            visited: stored
                .into_iter()
                .flat_map(|it| &it.visited)
                .chain(placements.keys())
                .cloned()
                .collect(),
            placements,
            unreadable: None,
        };
        if same.is_none() {
            let (author, restores, origin) =
                (step.operation.caller.clone(), rollout.restores, rollout.origin.clone());
            step.writes.push(Write::Revision(Revision {
                number,
                spec,
                images,
                author,
                created_at: step.now,
                restores,
                origin,
            }));
        }
        step.writes.push(Write::Service(next));
    }
}
