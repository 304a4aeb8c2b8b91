//! An operation's way across its nodes: one task after another, and back again if one fails. No I/O.

pub mod stored;

use std::collections::BTreeSet;

use mcp_proto::{
    assignment::{Assignment, Order, Pins, Trial, TrialMode},
    names::{ComponentName, NodeName, ServiceName},
    spec::OnFailure,
};

use super::{fleet::Fleet, records::OperationRecord};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rollout {
    pub tasks: Vec<NodeTask>,
    /// The nodes that lose their copies if it succeeds.
    pub dropped: Vec<NodeName>,
    /// For a rollback, the revision that it goes back to.
    pub restores: Option<u64>,
    pub is_cancelled: bool,
    /// Present if data moves with it.
    pub movement: Option<Move>,
    /// Why it failed before any task did.
    pub error: Option<String>,
}

/// One node's share.
#[derive(Debug, Clone, PartialEq)]
pub struct NodeTask {
    pub node: NodeName,
    /// `None`: the node is sent its stored placement.
    pub trial: Option<Trial>,
    pub state: TaskState,
    pub error: String,
    /// It puts back what an earlier task changed.
    pub undoes: bool,
    /// The node ran the service before, and the master had no record of that.
    pub takes_over: bool,
}

mcp_proto::keywords! {
    pub enum TaskState as "state of a task" {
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

/// What came of a task.
#[derive(Debug, Clone)]
pub struct Ending {
    pub state: TaskState,
    pub error: String,
    pub last_lines: Vec<String>,
    /// What the node runs it with, if it kept it.
    pub images: Pins,
}

impl Ending {
    pub fn new(state: TaskState, error: impl Into<String>) -> Self {
        Self { state, error: error.into(), last_lines: Vec::new(), images: Pins::new() }
    }
}

impl NodeTask {
    pub fn new(node: NodeName, trial: Option<Trial>) -> Self {
        Self {
            node,
            trial,
            state: TaskState::Pending,
            error: String::new(),
            undoes: false,
            takes_over: false,
        }
    }
}

impl Rollout {
    pub fn trials(&self) -> impl Iterator<Item = (&NodeName, &Trial)> {
        self.tasks.iter().filter_map(|task| Some((&task.node, task.trial.as_ref()?)))
    }

    pub fn pending(&self) -> Option<&NodeTask> {
        self.tasks.iter().find(|task| task.state == TaskState::Pending && self.error.is_none())
    }

    /// Whether the new version stays where it has got to when a task fails. A move leaves its source as it
    /// was, so it can always go back.
    pub fn holds(&self) -> bool {
        let holds = |trial: &Trial| {
            trial.mode.deploys()
                && trial.assignment.spec.as_ref().is_some_and(|it| it.on_failure == OnFailure::Hold)
        };
        self.dropped.is_empty() && self.trials().next().is_some_and(|(_, trial)| holds(trial))
    }
}

impl Fleet {
    /// `None` for a removal that has been confirmed already.
    pub fn order_of(&self, service: &ServiceName, task: &NodeTask) -> Option<Order> {
        task.trial
            .clone()
            .map(Order::Trial)
            .or_else(|| self.placement(service, &task.node).cloned().map(Order::Settled))
    }

    /// The operation once its pending task has ended so.
    pub fn after_task(&self, record: &OperationRecord, ending: &Ending) -> OperationRecord {
        let mut record = record.clone();
        let (holds, tasks) = (record.rollout.holds(), &mut record.rollout.tasks);
        let Some(index) = tasks.iter().position(|task| task.state == TaskState::Pending) else {
            return record;
        };
        let task = &mut tasks[index];
        (task.state, task.error) = (ending.state, ending.error.clone());
        let Some(trial) = task.trial.as_mut().filter(|_| !task.undoes) else { return record };
        if matches!(ending.state, TaskState::Done | TaskState::Held) {
            trial.assignment.images = ending.images.clone();
        }

        if ending.state == TaskState::Done {
            // Every copy runs what the first found its tags to name.
            let later = tasks[index + 1..].iter_mut().flat_map(|task| &mut task.trial);
            for trial in later.filter(|trial| matches!(trial.mode, TrialMode::Deploy | TrialMode::Pull)) {
                let found = ending.images.iter().filter(|(name, _)| trial.targets.contains(name.as_str()));
                trial.assignment.images.extend(found.map(|(name, pin)| (name.clone(), pin.clone())));
                trial.mode = TrialMode::Exact;
            }
            return record;
        }
        tasks.truncate(index + 1);
        let undo = |task: &NodeTask| {
            let tried = task.trial.as_ref().filter(|trial| trial.mode.deploys() && !holds)?;
            let before = self.placement(&record.service, &task.node).filter(|it| it.spec.is_some())?;
            let again = Assignment { generation: tried.assignment.generation + 1, ..before.clone() };
            let mut trial = again.tried(TrialMode::Exact);
            trial
                .targets
                .retain(|name| tried.targets.contains(name) || !tried.assignment.wants_running(name));
            Some(NodeTask { undoes: true, ..NodeTask::new(task.node.clone(), Some(trial)) })
        };
        let undoing: Vec<_> = tasks[..index].iter().rev().filter_map(undo).collect();
        tasks.extend(undoing);
        record.operation.last_lines = ending.last_lines.clone();
        record
    }
}
