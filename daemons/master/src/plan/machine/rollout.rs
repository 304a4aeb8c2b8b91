//! The steps of an operation that changes what nodes run.
//!
//! Its commit point is its conclusion, but a stop or an undeploy is committed when it begins. A move only reads its
//! source's data, so until then the service can run again where it was.

use mcp_proto::{
    assignment::{Assignment, Order, Precedence, TrialMode},
    duration::Period,
    names::{NodeName, ServiceName},
    v1::{Effect, OperationKind, Outcome, Step},
};
use std::sync::Arc;

use super::{Answer, Call, Ending, Purpose, Transition, conclusion};
use crate::{
    model::{
        fleet::Fleet,
        node::Link,
        operation::{OperationRecord, Work},
        records::Write,
        rollout::{Move, NodeTask, Rollout, Stage, TaskState},
    },
    plan::{data, generations, moves, schedules},
};

fn source_changed(movement: &Move) -> String {
    format!("it was changed on {} with --direct while it was being moved, so it stays there", movement.source)
}

/// Why a move must not go on: either of its nodes has an assignment that the move did not foresee.
fn conflict(fleet: &Fleet, service: &ServiceName, rollout: &Rollout) -> Option<String> {
    let (movement, (target, trial)) = rollout.movement.as_ref().zip(rollout.trials().next())?;
    let is_outdated = |order: &Assignment, node| {
        fleet
            .nodes
            .get(node)
            .is_some_and(|node| order.precedence(node.generation_of(service)) == Precedence::Outdated)
    };
    if is_outdated(&movement.release, &movement.source) {
        return Some(source_changed(movement));
    }
    is_outdated(&trial.assignment, target)
        .then(|| format!("it was changed on {target} with --direct while it was being moved"))
}

pub fn next(fleet: &Fleet, service: &ServiceName, record: &OperationRecord, rollout: &Rollout) -> Call {
    let is_halted = || rollout.error.is_none() && conflict(fleet, service, rollout).is_some();
    let moving = rollout.movement.clone().zip(rollout.trials().next());
    match (rollout.stage, moving) {
        (Stage::Finishing, _) => finishing(fleet, service, record, rollout),
        (Stage::Releasing, Some((Move { source, release, .. }, _))) => {
            Call::Apply { node: source, order: Order::Settled(release), purpose: Purpose::ReleaseSource }
        }
        _ if is_halted() => Call::Proceed,
        (Stage::Applying, None) if let Some(node) = left_with_runs(fleet, service, record, rollout) => {
            Call::AwaitRuns { node }
        }
        (Stage::Applying, _) => {
            let Some(task) = rollout.pending().map(|index| &rollout.tasks[index]) else {
                return verification(fleet, service, record, rollout).map_or(Call::Proceed, Call::Verify);
            };
            let order = task.trial.clone().map(Order::Trial);
            let order = order.or_else(|| fleet.placement(service, &task.node).cloned().map(Order::Settled));
            let purpose = if task.undoes { Purpose::Undo } else { Purpose::Forward };
            // Only its node knows whether a task has begun, so it is sent even after an abort, with a cancel.
            order.map_or(Call::Proceed, |order| Call::Apply { node: task.node.clone(), order, purpose })
        }
        _ if record.abort.is_some() => Call::Proceed,
        (Stage::Snapshotting, _) => {
            data::snapshot_source(fleet, service).map_or(Call::Proceed, |node| Call::Archive { node })
        }
        (Stage::Checking, Some((movement, (target, trial)))) => {
            Call::CheckMove { movement, target: target.clone(), trial: trial.clone().into() }
        }
        (Stage::Stopping, Some((Move { source, from_snapshot: false, .. }, _))) => {
            match fleet.placement(service, &source) {
                Some(stopped) => Call::Apply {
                    node: source,
                    order: Order::Settled(stopped.clone()),
                    purpose: Purpose::StopSource,
                },
                None => Call::Proceed,
            }
        }
        (Stage::Copying, Some((movement, (target, _)))) => Call::Copy { movement, target: target.clone() },
        (Stage::Checking | Stage::Stopping | Stage::Copying | Stage::Releasing, _) => Call::Proceed,
    }
}

/// A node that the service is about to leave. A move of data has waited for its source already.
fn left_with_runs(
    fleet: &Fleet,
    service: &ServiceName,
    record: &OperationRecord,
    rollout: &Rollout,
) -> Option<NodeName> {
    let has_begun =
        rollout.tasks.iter().any(|task| !matches!(task.state, TaskState::Pending | TaskState::Deferred));
    let is_busy =
        |name: &&NodeName| fleet.nodes.get(*name).is_some_and(|node| schedules::is_busy(node, service));
    rollout
        .dropped
        .iter()
        .find(is_busy)
        .filter(|_| !has_begun && rollout.error.is_none() && record.abort.is_none())
        .cloned()
}

/// Only a new revision in the old one's place is verified. On other nodes it has no traffic until it is committed.
fn verification(
    fleet: &Fleet,
    service: &ServiceName,
    record: &OperationRecord,
    rollout: &Rollout,
) -> Option<Period> {
    let (old, new) = rollout.trials().find_map(|(node, trial)| {
        Some((fleet.placement(service, node).filter(|it| it.spec.is_some())?, &trial.assignment))
    })?;
    let is_new =
        old.spec != new.spec || old.images != new.images || old.secrets_version != new.secrets_version;
    let is_due =
        record.operation.kind() == OperationKind::Deploy && rollout.has_succeeded() && record.abort.is_none();
    new.spec.as_ref()?.verify.filter(|_| is_due && is_new && rollout.movement.is_none())
}

/// Removals go first, so that a copy that is started again never runs beside one that was tried. A node that
/// gave no answer to its task is not waited for again.
fn finishing(fleet: &Fleet, service: &ServiceName, record: &OperationRecord, rollout: &Rollout) -> Call {
    let is_silent =
        |node: &&_| rollout.tasks.iter().any(|it| it.node == **node && it.state == TaskState::Unconfirmed);
    let involved = rollout.tasks.iter().map(|task| &task.node).chain(&rollout.dropped);
    // Any copy may be the next to hold its schedules.
    let copies = fleet
        .services
        .get(service)
        .filter(|it| it.spec.scheduled().next().is_some())
        .into_iter()
        .flat_map(|it| it.deployed());
    let answering = copies
        .map(|(node, _)| node)
        .filter(|node| fleet.nodes.get(*node).is_some_and(|it| it.link == Link::Up));
    let mut nodes = Vec::from_iter(involved.chain(answering).filter(|node| !is_silent(node)).cloned());
    nodes.sort_by_key(|node| (fleet.is_deployed_on(service, node), node.clone()));
    nodes.dedup();
    // An undeploy is stored whatever its node says, so its names go too.
    let is_undeploy = record.operation.kind() == OperationKind::Undeploy;
    let publishes = record.operation.effect() != Effect::Unchanged
        && (is_undeploy || rollout.only_drops() || rollout.prevailing().is_some());
    Call::Finish { publishes, nodes }
}

pub fn advance(
    step: &mut Transition,
    service: &ServiceName,
    mut rollout: Rollout,
    answer: Option<Answer>,
) -> Work {
    match (rollout.stage, answer) {
        (Stage::Finishing, _) => return Work::Ended,
        (Stage::Releasing, answer) => {
            if let (Some(Answer::Applied(ending)), Some(movement)) = (answer, &rollout.movement) {
                rollout.error = refusal_to_release(movement, ending);
            }
            conclusion::conclude(step, service, &mut rollout);
        }
        (Stage::Snapshotting, Some(Answer::Done(_))) if step.abort.is_none() => {
            rollout.stage = if rollout.movement.is_some() { Stage::Checking } else { Stage::Applying }
        }
        (Stage::Snapshotting, answer) => {
            let why = if let Some(Answer::Failed(refusal)) = answer {
                refusal.message
            } else {
                "no node that has its data answers".into()
            };
            rollout.error = step.abort.clone().or(Some(format!(
                "no snapshot could be taken first: {why}. To deploy without one, set [snapshot] before_deploy = false"
            )));
            conclusion::conclude(step, service, &mut rollout);
        }
        (Stage::Applying, Some(Answer::Applied(ending))) => after_task(step, service, &mut rollout, ending),
        (Stage::Applying, Some(Answer::Failed(verdict))) => {
            rollout.error = Some(verdict.message);
            go_back(step, service, &mut rollout);
        }
        (Stage::Applying, _) => after_tasks(step, service, &mut rollout),
        (Stage::Checking | Stage::Stopping | Stage::Copying, answer) => {
            prepare_move(step, service, &mut rollout, answer)
        }
    }
    Work::Rollout(Box::new(rollout))
}

/// A source that does not answer was stopped, and may be lost for good, so the move goes on without it. But if the
/// master has been away, someone may have started it again.
fn refusal_to_release(movement: &Move, Ending { state, error, .. }: Ending) -> Option<String> {
    match state {
        TaskState::Done => None,
        TaskState::Outdated => Some(source_changed(movement)),
        _ => movement.was_interrupted.then(|| {
            format!(
                "{error}; it may have run there while the master was down, so it stays on {}",
                movement.source
            )
        }),
    }
}

fn prepare_move(step: &mut Transition, service: &ServiceName, rollout: &mut Rollout, answer: Option<Answer>) {
    let failure = match (answer, &rollout.movement) {
        (Some(Answer::Failed(refusal)), _) => {
            step.operation.set_remedy(refusal.remedy);
            Some(refusal.message)
        }
        (Some(Answer::Unconfirmed(why)), _) => Some(why),
        (Some(Answer::Applied(Ending { state, error, .. })), Some(movement)) => match state {
            TaskState::Done => None,
            TaskState::Outdated => Some(source_changed(movement)),
            _ => Some(format!("cannot stop it on {}: {error}", movement.source)),
        },
        _ => None,
    };
    rollout.error = conflict(step.fleet, service, rollout).or(step.abort.clone()).or(failure);
    let Some(movement) = rollout.movement.clone().filter(|_| rollout.error.is_none()) else {
        return conclusion::conclude(step, service, rollout);
    };
    let source = step.fleet.nodes.get(&movement.source).filter(|_| !movement.from_snapshot);
    let Some(trial) = rollout.tasks.first_mut().and_then(|task| task.trial.as_mut()) else { return };
    rollout.stage = match rollout.stage {
        Stage::Checking => {
            let stop = source.and_then(|_| stop_source(step.fleet, &movement, &trial.assignment));
            step.writes.extend(stop);
            Stage::Stopping
        }
        Stage::Stopping => {
            if let Some(source) = source.filter(|_| step.operation.kind() == OperationKind::Migrate) {
                moves::keep_finished(trial, source, true);
            }
            Stage::Copying
        }
        _ => Stage::Applying,
    };
}

/// The stop is stored as the source's placement, so that no restart of anything starts it again meanwhile.
fn stop_source(fleet: &Fleet, movement: &Move, moved: &Assignment) -> Option<Write> {
    let mut record = fleet.services.get(&moved.service)?.clone();
    let placement = record.placements.get_mut(&movement.source)?;
    placement.stopped = placement.spec.as_ref()?.components.iter().map(|it| it.name.clone()).collect();
    placement.replaces = generations::known(fleet, &moved.service, &movement.source);
    (placement.generation, placement.replica) = (moved.generation, moved.replica);
    Some(Write::Service(record))
}

fn after_task(step: &mut Transition, service: &ServiceName, rollout: &mut Rollout, ending: Ending) {
    let Some(index) = rollout.pending() else { return };
    if let [_, _, ..] = rollout.tasks[..] {
        let NodeTask { node, undoes, .. } = &rollout.tasks[index];
        let name = if *undoes { "put back".into() } else { step.operation.kind().to_string() };
        let outcome = if ending.state == TaskState::Done { Outcome::Ok } else { Outcome::Failed };
        step.operation.record(Step { node: node.to_string(), ..Step::new(name, None, outcome, "") });
    }
    let task = &mut rollout.tasks[index];
    (task.state, task.error) = (ending.state, ending.error);
    let Some(trial) = task.trial.as_mut().filter(|_| !task.undoes) else { return };
    if matches!(ending.state, TaskState::Done | TaskState::Held) {
        trial.assignment.images = ending.images.clone();
    }
    if ending.state != TaskState::Done {
        step.operation.last_lines = ending.last_lines;
        rollout.tasks.truncate(index + 1);
        return go_back(step, service, rollout);
    }
    // Every copy runs what the first found its tags to name.
    let later = rollout.tasks[index + 1..].iter_mut().flat_map(|task| &mut task.trial);
    for trial in later.filter(|trial| matches!(trial.mode, TrialMode::Deploy | TrialMode::Pull)) {
        let found = ending.images.iter().filter(|(name, _)| trial.targets.contains(name.as_str()));
        Arc::make_mut(&mut trial.assignment.images)
            .extend(found.map(|(name, pin)| (name.clone(), pin.clone())));
        trial.mode = TrialMode::Exact;
    }
}

/// Adds a task for each node that has taken the new version, to give it what it ran before.
fn go_back(step: &Transition, service: &ServiceName, rollout: &mut Rollout) {
    let generation = generations::next(step.fleet, service, step.now);
    let undo = |task: &NodeTask| {
        let tried = task
            .trial
            .as_ref()
            .filter(|_| task.state == TaskState::Done && rollout.deploys() && !rollout.holds())?;
        let before = step.fleet.placement(service, &task.node).filter(|it| it.spec.is_some())?;
        let again =
            Assignment { generation, replaces: generations::after(&tried.assignment), ..before.clone() };
        let mut trial = again.tried(TrialMode::Exact);
        trial.targets.retain(|name| tried.targets.contains(name) || !tried.assignment.wants_running(name));
        Some(NodeTask { undoes: true, ..NodeTask::new(task.node.clone(), Some(trial)) })
    };
    let undoing = Vec::from_iter(rollout.tasks.iter().rev().filter_map(undo));
    rollout.tasks.extend(undoing);
}

fn after_tasks(step: &mut Transition, service: &ServiceName, rollout: &mut Rollout) {
    if rollout.error.is_none() {
        rollout.error = conflict(step.fleet, service, rollout);
    }
    if let Some(index) = rollout.pending() {
        // A removal that has been confirmed already has no placement left to send.
        let task = &mut rollout.tasks[index];
        if task.trial.is_none() {
            task.state = TaskState::Done;
        }
        return;
    }
    // What was running before the master knew of it has no placement to go back to.
    let can_go_back =
        rollout.deploys() && !rollout.holds() && !rollout.tasks.iter().any(|task| task.takes_over);
    if rollout.has_succeeded() && (can_go_back || rollout.only_drops()) && step.abort.is_some() {
        rollout.error = step.abort.clone();
        go_back(step, service, rollout);
    } else if rollout.has_succeeded() && rollout.movement.as_ref().is_some_and(|it| !it.from_snapshot) {
        rollout.stage = Stage::Releasing;
    } else {
        conclusion::conclude(step, service, rollout);
    }
}
