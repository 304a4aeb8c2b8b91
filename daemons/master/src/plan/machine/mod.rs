//! The state machine of every operation.
//!
//! [`next`] says what to ask of the nodes, and [`advance`] what to store once they have answered. Any call can be
//! made twice, so a restarted master goes on from what is stored. Each operation has one commit point, where
//! its `effect` leaves `Unchanged`. Before that, a failure or an abort puts things back; after it, it only goes
//! forward.

mod conclusion;
mod data;
mod drain;
mod rollout;

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    assignment::{Order, Pins, Trial},
    duration::Period,
    names::{NodeName, ServiceName},
    v1::{Effect, Operation, Outcome, Step},
};

use crate::model::{
    events,
    fleet::Fleet,
    operation::{OperationRecord, Subject, Work},
    records::Write,
    rollout::{Move, TaskState},
    view,
};

#[derive(Debug, Clone, PartialEq)]
pub enum Call {
    /// There is nothing to ask: advance at once.
    Proceed,
    /// It waits for another operation.
    Wait,
    /// See that the target can take the data, and give it the images.
    CheckMove {
        movement: Move,
        target: NodeName,
        trial: Box<Trial>,
    },
    /// Make the source's data, or the newest snapshot, the target's data folder.
    Copy {
        movement: Move,
        target: NodeName,
    },
    Apply {
        node: NodeName,
        order: Order,
        purpose: Purpose,
    },
    /// Take the service's schedules from a node that it is leaving, and wait for its runs there to end.
    AwaitRuns {
        node: NodeName,
    },
    /// Watch the new version's traffic for this long, and fail if it is clearly worse than the old one's.
    Verify(Period),
    /// Publish the service's names if it says so, and give each of these nodes, in order, what it is owed.
    Finish {
        publishes: bool,
        nodes: Vec<NodeName>,
    },
    /// Store a snapshot, unless this operation has stored one already.
    Archive {
        node: NodeName,
    },
    /// Try the newest snapshot in an isolated copy.
    Drill {
        node: NodeName,
    },
    Stage {
        node: NodeName,
        snapshot: String,
    },
    Swap {
        node: NodeName,
        folder: u64,
    },
    Discard {
        nodes: Vec<NodeName>,
    },
    Erase {
        node: NodeName,
    },
    /// Send every node the service's publication.
    Announce,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The operation's own order, which an abort cancels.
    Forward,
    Undo,
    StopSource,
    ReleaseSource,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    /// With what it achieved, for people.
    Done(String),
    /// Nothing has changed.
    Failed(Refusal),
    /// The node may or may not have done it.
    Unconfirmed(String),
    Applied(Ending),
    Staged(u64),
    /// With why the service did not start again, if it didn't.
    Swapped(Option<String>),
}

/// What came of an order.
#[derive(Debug, Clone, PartialEq)]
pub struct Ending {
    pub state: TaskState,
    pub error: String,
    pub last_lines: Vec<String>,
    /// What the node runs it with, if it kept it.
    pub images: Pins,
}

impl Ending {
    pub fn new(state: TaskState, error: impl Into<String>) -> Self {
        Self { state, error: error.into(), last_lines: Vec::new(), images: Pins::default() }
    }
}

/// One transition: the operation as it is changed, and what is stored with it.
struct Transition<'a> {
    fleet: &'a Fleet,
    now: Timestamp,
    abort: Option<String>,
    operation: Operation,
    writes: Vec<Write>,
}

impl Transition<'_> {
    /// Records the step that has the operation's own name. An empty `error` is success.
    fn decide(&mut self, effect: Effect, error: String, achieved: String) {
        let (outcome, detail) =
            if error.is_empty() { (Outcome::Ok, achieved) } else { (Outcome::Failed, error) };
        self.operation.set_effect(effect);
        self.operation.record(Step::new(self.operation.kind(), None, outcome, detail));
    }

    fn fail(&mut self, effect: Effect, error: String) -> Work {
        self.decide(effect, error, String::new());
        Work::Ended
    }

    /// It has failed if any step has that is not one component's or one node's share.
    fn end(&mut self) {
        let operation = &mut self.operation;
        for unfinished in operation.steps.iter_mut().filter(|step| step.outcome() == Outcome::Running) {
            unfinished.set_outcome(Outcome::Unknown);
        }
        let failed =
            operation.steps.iter().filter(|step| step.is_overall() && step.outcome() == Outcome::Failed);
        operation.error =
            Vec::from_iter(failed.map(|step| step.detail.as_str()).filter(|it| !it.is_empty())).join("; ");
        operation.set_outcome(if operation.error.is_empty() { Outcome::Ok } else { Outcome::Failed });
        operation.finished_at = view::time(self.now);
        self.writes.push(Write::Action(self.now, events::of_operation(operation)));
        self.writes.extend(drain::note_ended(self.fleet, operation));
    }

    /// The operation's own write comes first, so that a purge's removal takes it along.
    fn store(mut self, subject: &Subject, work: Work) -> Vec<Write> {
        if work == Work::Ended {
            self.end();
        }
        let record =
            OperationRecord { subject: subject.clone(), operation: self.operation, work, abort: self.abort };
        [Write::Operation(Box::new(record))].into_iter().chain(self.writes).collect()
    }
}

fn transition<'a>(fleet: &'a Fleet, record: &OperationRecord, now: Timestamp) -> Transition<'a> {
    Transition {
        fleet,
        now,
        abort: record.abort.clone(),
        operation: record.operation.clone(),
        writes: Vec::new(),
    }
}

pub fn next(fleet: &Fleet, record: &OperationRecord) -> Call {
    match (&record.work, &record.subject) {
        (Work::Rollout(rollout), Subject::Service(service)) => rollout::next(fleet, service, record, rollout),
        (Work::Snapshot(node), _) => Call::Archive { node: node.clone() },
        (Work::Drill(node), _) => Call::Drill { node: node.clone() },
        (Work::Restore(restore), _) => data::next_of_restore(restore, record.abort.is_some()),
        (Work::Purge(purge), _) => data::next_of_purge(purge),
        (Work::Drain(_), _) => drain::next(fleet, record),
        (Work::Rollout(_), Subject::Node(_)) | (Work::Ended, _) => Call::Proceed,
    }
}

/// What to store, given the answer to what [`next`] said. A call that only says to proceed has none.
pub fn advance(
    fleet: &Fleet,
    record: &OperationRecord,
    answer: Option<Answer>,
    now: Timestamp,
) -> Vec<Write> {
    let mut step = transition(fleet, record, now);
    let work = match (record.work.clone(), &record.subject) {
        (Work::Rollout(rollout), Subject::Service(service)) => {
            rollout::advance(&mut step, service, *rollout, answer)
        }
        (Work::Snapshot(_) | Work::Drill(_), _) => data::advance_snapshot(&mut step, answer),
        (Work::Restore(restore), _) => data::advance_restore(&mut step, restore, answer),
        (Work::Purge(purge), Subject::Service(service)) => {
            data::advance_purge(&mut step, service, purge, answer)
        }
        (Work::Drain(drain), _) => drain::advance(&mut step, drain),
        (Work::Rollout(_) | Work::Purge(_), Subject::Node(_)) | (Work::Ended, _) => {
            step.fail(Effect::Unknown, "the master cannot read how far it had got; see `mcp status`".into())
        }
    };
    step.store(&record.subject, work)
}

/// What to keep in memory alone, when the store has refused `writes`, which [`advance`] returned.
///
/// An operation that can still be put back is aborted, so that a full disk leaves no service stopped. If the
/// master dies before the store takes these, it is as if restored from a backup, and the nodes are right.
pub fn without_store(record: &OperationRecord, mut writes: Vec<Write>, why: &str) -> Vec<Write> {
    let Some(Write::Operation(next)) = writes.first_mut() else { return writes };
    let is_drain = matches!(record.work, Work::Drain(_));
    if record.abort.is_some() || !(record.is_revertible() || is_drain) {
        return writes;
    }
    let abort = Some(why.to_owned());
    if next.is_revertible() {
        next.abort = abort;
        return writes;
    }
    vec![Write::Operation(Box::new(OperationRecord { abort, ..record.clone() }))]
}

pub fn cancel(
    fleet: &Fleet,
    service: &ServiceName,
    by: &str,
    now: Timestamp,
) -> Result<(Operation, Vec<Write>), Refusal> {
    let idle = || match fleet.service_view(service) {
        Some(_) => Refusal::unmet(format!("{service} has no operation under way")),
        None => fleet.unknown_service(service),
    };
    let mut record = fleet.running_operation(service).cloned().ok_or_else(idle)?;
    if !record.is_revertible() {
        let kind = record.operation.kind();
        return Err(Refusal::unmet(format!(
            "the {kind} of {service} is past the point where it could be put back"
        )));
    }
    record.abort.get_or_insert_with(|| "it was cancelled".into());
    record.operation.cancelled_by = by.to_owned();
    record.operation.record(Step::new("cancel", None, Outcome::Ok, format!("asked for by {by}")));
    let done = format!("asked to cancel the {} of {service}", record.operation.kind());
    let action = events::of_action(by, &done, service.as_str(), "", now);
    Ok((record.operation.clone(), vec![Write::Operation(Box::new(record)), action]))
}

/// An operation as a restarted master takes it up. A snapshot or a restore that had changed nothing is given up:
/// done much later, it would not be the one that was asked for.
pub fn resumed(mut record: OperationRecord) -> OperationRecord {
    if matches!(record.work, Work::Snapshot(_) | Work::Drill(_) | Work::Restore(_)) && record.is_revertible()
    {
        record.abort.get_or_insert_with(|| "the master was restarted before it ended".into());
    }
    if let Work::Rollout(rollout) = &mut record.work {
        rollout.movement.iter_mut().for_each(|movement| movement.was_interrupted = true);
    }
    record
}

/// Ends an operation that a backup caught under way. It has ended since, and only the nodes know how.
pub fn abandon(record: &OperationRecord, now: Timestamp) -> Vec<Write> {
    let fleet = Fleet::default();
    let mut step = transition(&fleet, record, now);
    let work =
        step.fail(Effect::Unknown, "the master was restored from a backup that was made while it ran".into());
    step.store(&record.subject, work)
}
