//! An operation's way across its nodes: one leg after another, and back again if one fails. No I/O.

mod conclusion;
mod stored;

use std::collections::BTreeSet;

use mcp_proto::{
    assignment::{Assignment, Order, Pins, Trial, TrialMode},
    names::{ComponentName, NodeName, ServiceName},
    spec::OnFailure,
};

use crate::{desired::OperationRecord, fleet::Fleet};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rollout {
    pub legs: Vec<Leg>,
    /// The nodes that lose their copies if it succeeds.
    pub dropped: Vec<NodeName>,
    /// For a rollback, the revision that it goes back to.
    pub restores: Option<u64>,
    pub is_cancelled: bool,
    /// Present if data moves with it.
    pub movement: Option<Move>,
    /// Why it failed before any leg did.
    pub error: Option<String>,
}

/// One node's share.
#[derive(Debug, Clone, PartialEq)]
pub struct Leg {
    pub node: NodeName,
    /// `None`: the node is sent its stored placement.
    pub trial: Option<Trial>,
    pub state: LegState,
    pub error: String,
    /// It puts back what an earlier leg changed.
    pub undoes: bool,
    /// The node ran the service before, and the master had no record of that.
    pub takes_over: bool,
}

mcp_proto::keywords! {
    pub enum LegState as "state of a leg" {
        Pending = "pending",
        Done = "done",
        /// The node has put things back as they were.
        Failed = "failed",
        /// It failed, and the node has kept it.
        Held = "held",
        /// The node may or may not have carried it out.
        Unconfirmed = "unconfirmed",
        /// The node is out of reach, and is told of the outcome when it answers.
        Deferred = "deferred",
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Move {
    pub source: NodeName,
    /// Data that the target has already is set aside.
    pub force: bool,
    /// The source is lost, and the data comes from the newest snapshot.
    pub from_snapshot: bool,
    pub stage: Stage,
    /// What was stopped on the source before it began.
    pub stopped: BTreeSet<ComponentName>,
}

mcp_proto::keywords! {
    /// Each is stored before its first effect.
    pub enum Stage as "stage of a move" {
        Checking = "checking",
        Stopping = "stopping",
        Copying = "copying",
        Starting = "starting",
        Committed = "committed",
    }
}

/// What came of a leg.
#[derive(Debug, Clone)]
pub struct Ending {
    pub state: LegState,
    pub error: String,
    pub last_lines: Vec<String>,
    /// What the node runs it with, if it kept it.
    pub images: Pins,
}

impl Ending {
    pub fn new(state: LegState, error: impl Into<String>) -> Self {
        Self { state, error: error.into(), last_lines: Vec::new(), images: Pins::new() }
    }
}

impl Leg {
    pub fn new(node: NodeName, trial: Option<Trial>) -> Self {
        Self { node, trial, state: LegState::Pending, error: String::new(), undoes: false, takes_over: false }
    }
}

impl Rollout {
    pub fn trials(&self) -> impl Iterator<Item = (&NodeName, &Trial)> {
        self.legs.iter().filter_map(|leg| Some((&leg.node, leg.trial.as_ref()?)))
    }

    pub fn pending(&self) -> Option<&Leg> {
        self.legs.iter().find(|leg| leg.state == LegState::Pending && self.error.is_none())
    }

    /// Whether the new version stays where it has got to when a leg fails. A move leaves its source as it
    /// was, so it can always go back.
    fn holds(&self) -> bool {
        let holds = |trial: &Trial| {
            trial.mode.deploys()
                && trial.assignment.spec.as_ref().is_some_and(|it| it.on_failure == OnFailure::Hold)
        };
        self.dropped.is_empty() && self.trials().next().is_some_and(|(_, trial)| holds(trial))
    }
}

impl Fleet {
    /// `None` for a removal that has been confirmed already.
    pub fn order_of(&self, service: &ServiceName, leg: &Leg) -> Option<Order> {
        leg.trial
            .clone()
            .map(Order::Trial)
            .or_else(|| self.placement(service, &leg.node).cloned().map(Order::Settled))
    }

    /// The operation once its pending leg has ended so.
    pub fn after_leg(&self, record: &OperationRecord, ending: &Ending) -> OperationRecord {
        let mut record = record.clone();
        let (holds, legs) = (record.rollout.holds(), &mut record.rollout.legs);
        let Some(index) = legs.iter().position(|leg| leg.state == LegState::Pending) else { return record };
        let leg = &mut legs[index];
        (leg.state, leg.error) = (ending.state, ending.error.clone());
        let Some(trial) = leg.trial.as_mut().filter(|_| !leg.undoes) else { return record };
        if matches!(ending.state, LegState::Done | LegState::Held) {
            trial.assignment.images = ending.images.clone();
        }

        if ending.state == LegState::Done {
            // Every copy runs what the first found its tags to name.
            let later = legs[index + 1..].iter_mut().flat_map(|leg| &mut leg.trial);
            for trial in later.filter(|trial| matches!(trial.mode, TrialMode::Deploy | TrialMode::Pull)) {
                let found = ending.images.iter().filter(|(name, _)| trial.targets.contains(name.as_str()));
                trial.assignment.images.extend(found.map(|(name, pin)| (name.clone(), pin.clone())));
                trial.mode = TrialMode::Exact;
            }
            return record;
        }
        legs.truncate(index + 1);
        let undo = |leg: &Leg| {
            let tried = leg.trial.as_ref().filter(|trial| trial.mode.deploys() && !holds)?;
            let before = self.placement(&record.service, &leg.node).filter(|it| it.spec.is_some())?;
            let again = Assignment { generation: tried.assignment.generation + 1, ..before.clone() };
            let mut trial = again.tried(TrialMode::Exact);
            trial
                .targets
                .retain(|name| tried.targets.contains(name) || !tried.assignment.wants_running(name));
            Some(Leg { undoes: true, ..Leg::new(leg.node.clone(), Some(trial)) })
        };
        let undoing: Vec<_> = legs[..index].iter().rev().filter_map(undo).collect();
        legs.extend(undoing);
        record.operation.last_lines = ending.last_lines.clone();
        record
    }
}
