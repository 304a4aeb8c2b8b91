//! The steps of a snapshot, a restore and a purge.
//!
//! A snapshot is committed when its file is in the repository, a restore when the first node swaps its folder, and a
//! purge when the first node has deleted data or the service is forgotten.

use mcp_proto::{
    names::{NodeName, ServiceName},
    publication::Publication,
    v1::Effect,
};

use super::{Answer, Call, Transition};
use crate::model::{
    operation::{Purge, Restore, RestoreStage, Work},
    records::Write,
};

fn cause(answer: Option<Answer>) -> String {
    match answer {
        Some(Answer::Failed(refusal)) => refusal.message,
        Some(Answer::Unconfirmed(why)) => why,
        _ => "the node gave no answer".into(),
    }
}

pub fn advance_snapshot(step: &mut Transition, answer: Option<Answer>) -> Work {
    match answer {
        Some(Answer::Done(id)) => step.decide(Effect::Applied, String::new(), id),
        failure => step.decide(
            Effect::Unchanged,
            step.abort.clone().unwrap_or_else(|| cause(failure)),
            String::new(),
        ),
    }
    Work::Ended
}

pub fn next_of_restore(restore: &Restore, is_aborted: bool) -> Call {
    match (restore.stage, restore.unstaged.first(), restore.staged.first_key_value()) {
        (RestoreStage::Staging, Some(node), _) if !is_aborted => {
            Call::Stage { node: node.clone(), snapshot: restore.snapshot.clone() }
        }
        (RestoreStage::Swapping, _, Some((node, folder))) => {
            Call::Swap { node: node.clone(), folder: *folder }
        }
        (RestoreStage::Discarding, unstaged, _) => {
            Call::Discard { nodes: restore.staged.keys().chain(unstaged).cloned().collect() }
        }
        (RestoreStage::Staging | RestoreStage::Swapping, ..) => Call::Proceed,
    }
}

pub fn advance_restore(step: &mut Transition, mut restore: Restore, answer: Option<Answer>) -> Work {
    let failure = match (restore.stage, answer) {
        (RestoreStage::Discarding, _) => return Work::Ended,
        (RestoreStage::Staging, _) if step.abort.is_some() => {
            step.abort.clone().map(|why| (Effect::Unchanged, why))
        }
        (RestoreStage::Staging, Some(Answer::Staged(folder))) if !restore.unstaged.is_empty() => {
            restore.staged.insert(restore.unstaged.remove(0), folder);
            None
        }
        (RestoreStage::Staging, None) => {
            restore.stage = RestoreStage::Swapping;
            None
        }
        (RestoreStage::Staging, failure) => Some((Effect::Unchanged, cause(failure))),
        (RestoreStage::Swapping, None) => {
            step.decide(Effect::Applied, String::new(), restore.snapshot);
            return Work::Ended;
        }
        (RestoreStage::Swapping, Some(answer)) => after_swap(step, &mut restore, answer),
    };
    if let Some((effect, why)) = failure {
        step.decide(effect, why, String::new());
        restore.stage = RestoreStage::Discarding;
    }
    Work::Restore(restore)
}

/// Returns the restore's effect and its error, if it can't go on.
fn after_swap(step: &mut Transition, restore: &mut Restore, answer: Answer) -> Option<(Effect, String)> {
    let (node, _) = restore.staged.pop_first()?;
    let (effect, why) = match answer {
        Answer::Swapped(trouble) => {
            step.operation.set_effect(Effect::Applied);
            if let Some(why) = trouble {
                let detail =
                    format!("the data was replaced on {node}, and then the service did not start: {why}");
                step.operation.record(mcp_proto::v1::Step::new(
                    "start",
                    None,
                    mcp_proto::v1::Outcome::Failed,
                    detail,
                ));
            }
            // The next deploy goes to where the data now is, of which one path is not enough.
            if let Some(record) = step
                .fleet
                .services
                .get(step.operation.service.as_str())
                .filter(|it| it.deployed().next().is_none())
            {
                let mut record = record.clone();
                if restore.path.is_empty() || record.data_nodes.is_empty() {
                    record.data_nodes = restore.swapped.iter().chain([&node]).cloned().collect();
                }
                record.visited.insert(node.clone());
                step.writes.push(Write::Service(record));
            }
            restore.swapped.push(node);
            return None;
        }
        Answer::Unconfirmed(why) => {
            (Effect::Unknown, format!("{why}; look on {node} to see whether its data was replaced"))
        }
        failure => (Effect::Unchanged, cause(Some(failure))),
    };
    let done = Vec::from_iter(restore.swapped.iter().map(NodeName::as_str)).join(", ");
    Some(if done.is_empty() {
        (effect, why)
    } else {
        (Effect::Applied, format!("it was restored only on {done}: {why}"))
    })
}

pub fn next_of_purge(purge: &Purge) -> Call {
    match purge.unerased.first() {
        Some(node) => Call::Erase { node: node.clone() },
        None if purge.is_forgotten => Call::Announce,
        None => Call::Proceed,
    }
}

/// A service whose data can't be deleted is not forgotten, so that it can be tried again.
pub fn advance_purge(
    step: &mut Transition,
    service: &ServiceName,
    mut purge: Purge,
    answer: Option<Answer>,
) -> Work {
    if !purge.unerased.is_empty() {
        if !matches!(answer, Some(Answer::Done(_))) {
            let is_partial = step.operation.effect() == Effect::Applied;
            return step.fail(if is_partial { Effect::Applied } else { Effect::Unknown }, cause(answer));
        }
        purge.unerased.remove(0);
    } else if !purge.is_forgotten {
        let publication = step.fleet.publication(service, Default::default(), step.now);
        step.writes.push(Write::Publication(Publication { is_purged: true, ..publication }));
        purge.is_forgotten = true;
    } else {
        // A node that did not answer is sent the publication when it does.
        let is_everywhere = matches!(answer, Some(Answer::Done(_)));
        step.writes.extend(is_everywhere.then(|| Write::PublicationRemoved(service.clone())));
        step.writes.push(Write::ServiceRemoved(service.clone()));
        step.decide(
            Effect::Applied,
            String::new(),
            if purge.deletes_data { "with its data" } else { "" }.into(),
        );
        return Work::Ended;
    }
    step.operation.set_effect(Effect::Applied);
    Work::Purge(purge)
}
