//! The steps of a drain. It begins one migration at a time, so that at most one service is down, and one that
//! can't move holds up no other.

use mcp_proto::{
    names::ServiceName,
    v1::{Effect, Operation, Outcome, ServiceMove},
};

use super::{Call, Transition};
use crate::{
    model::{
        fleet::Fleet,
        operation::{Drain, OperationRecord, Work},
        records::Write,
    },
    plan,
};

fn is_waiting(planned: &ServiceMove) -> bool {
    planned.outcome() == Outcome::Unknown
}

/// The first that has yet to move, and is not busy.
fn turn(fleet: &Fleet, moves: &[ServiceMove]) -> Option<(usize, ServiceName)> {
    let waiting = moves.iter().enumerate().filter(|(_, it)| is_waiting(it));
    let mut named = waiting.filter_map(|(index, it)| Some((index, it.service.parse().ok()?)));
    named.find(|(_, service)| fleet.running_operation(service).is_none())
}

pub fn next(fleet: &Fleet, record: &OperationRecord) -> Call {
    let moves = &record.operation.moves;
    let is_moving = moves.iter().any(|it| it.outcome() == Outcome::Running);
    let are_all_busy = record.abort.is_none() && moves.iter().any(is_waiting) && turn(fleet, moves).is_none();
    if is_moving || are_all_busy { Call::Wait } else { Call::Proceed }
}

pub fn advance(step: &mut Transition, drain: Drain) -> Work {
    let Transition { fleet, now, abort, operation, writes } = step;
    if let Some(why) = abort {
        for left in operation.moves.iter_mut().filter(|it| is_waiting(it)) {
            (left.outcome, left.error) = (Outcome::Failed.into(), why.clone());
        }
    }
    if let Some((index, service)) = turn(fleet, &operation.moves) {
        let planned = &mut operation.moves[index];
        match plan::drain::intend_move(fleet, &drain, &service, *now) {
            // It has left by its turn.
            _ if !plan::drain::is_on(fleet, &service, &drain.node) => planned.set_outcome(Outcome::Ok),
            Ok(intent) => {
                let (begun, stored) = plan::begin(fleet, intent, &operation.caller, *now);
                (planned.operation, planned.node, planned.outcome) =
                    (begun.id, begun.node, Outcome::Running.into());
                writes.extend(stored);
            }
            Err(refusal) => (planned.outcome, planned.error) = (Outcome::Failed.into(), refusal.message),
        }
    }
    if operation.moves.iter().any(|it| matches!(it.outcome(), Outcome::Unknown | Outcome::Running)) {
        return Work::Drain(drain);
    }
    let stuck =
        operation.moves.iter().filter(|it| it.outcome() == Outcome::Failed).map(|it| it.service.as_str());
    let stuck = Vec::from_iter(stuck).join(", ");
    let error = if stuck.is_empty() { stuck } else { format!("these could not be moved: {stuck}") };
    let effect = if error.is_empty() { Effect::Applied } else { operation.effect() };
    step.decide(effect, error, String::new());
    Work::Ended
}

/// Tells the drain that began this migration how it ended, in the same commit.
pub fn note_ended(fleet: &Fleet, ended: &Operation) -> Option<Write> {
    let is_it = |planned: &ServiceMove| planned.operation == ended.id;
    let mut drain = fleet.running_operations().find(|it| it.operation.moves.iter().any(is_it))?.clone();
    let planned = drain.operation.moves.iter_mut().find(|it| is_it(it))?;
    (planned.outcome, planned.error) = (ended.outcome, ended.error.clone());
    if ended.effect() == Effect::Applied {
        drain.operation.set_effect(Effect::Applied);
    } else {
        planned.node.clear();
    }
    Some(Write::Operation(Box::new(drain)))
}
