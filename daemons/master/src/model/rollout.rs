//! An operation's way across its nodes: one task after another, and back again if one fails.

use std::collections::BTreeSet;

use mcp_proto::{
    assignment::{Assignment, Trial},
    names::{ComponentName, NodeName},
    spec::OnFailure,
};

#[derive(Debug, Clone, PartialEq)]
pub struct Rollout {
    pub stage: Stage,
    pub tasks: Vec<NodeTask>,
    /// The nodes that lose their copies if it succeeds.
    pub dropped: Vec<NodeName>,
    /// For a rollback, the revision that it goes back to.
    pub restores: Option<u64>,
    /// Names the file that its definition came from.
    pub origin: String,
    /// Present if data moves with it.
    pub movement: Option<Move>,
    /// Why it failed, if no task's failure is the cause.
    pub error: Option<String>,
}

mcp_proto::keywords! {
    /// Each is stored before its first effect, and can be done twice. Most are only a move's.
    pub enum Stage as "stage of a rollout" {
        /// The data is kept as it is before a new image gets to change it.
        Snapshotting = "snapshotting",
        /// The target is checked, and given the images.
        Checking = "checking",
        Stopping = "stopping",
        Copying = "copying",
        /// The nodes carry out their tasks.
        Applying = "applying",
        /// The source gives the service up, unless it has been changed since it was stopped.
        Releasing = "releasing",
        /// The outcome is stored. Names are published, and the nodes that it has left are cleared.
        Finishing = "finishing",
    }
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
        /// The node did nothing, because it has an assignment that the master did not know of.
        Outdated = "outdated",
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
    /// What was stopped on the source before it began.
    pub stopped: BTreeSet<ComponentName>,
    /// The source's removal.
    pub release: Assignment,
    /// The master has been down since it began, which is when operators use `--direct`. Not stored.
    pub was_interrupted: bool,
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
    pub fn dropping(dropped: Vec<NodeName>) -> Self {
        let (stage, tasks, origin) = (Stage::Applying, Vec::new(), String::new());
        Self { stage, tasks, dropped, restores: None, origin, movement: None, error: None }
    }

    pub fn trials(&self) -> impl Iterator<Item = (&NodeName, &Trial)> {
        self.tasks.iter().filter_map(|task| Some((&task.node, task.trial.as_ref()?)))
    }

    pub fn forward(&self) -> impl Iterator<Item = &NodeTask> {
        self.tasks.iter().filter(|task| !task.undoes)
    }

    /// The index of the task whose turn it is.
    pub fn pending(&self) -> Option<usize> {
        self.tasks
            .iter()
            .position(|task| task.state == TaskState::Pending && (task.undoes || self.error.is_none()))
    }

    pub fn has_succeeded(&self) -> bool {
        self.error.is_none()
            && self.forward().all(|task| matches!(task.state, TaskState::Done | TaskState::Deferred))
    }

    pub fn only_drops(&self) -> bool {
        self.tasks.is_empty() && !self.dropped.is_empty()
    }

    /// Whether it brings a definition, as a start or a stop does not.
    pub fn deploys(&self) -> bool {
        self.trials().next().is_some_and(|(_, trial)| trial.mode.deploys())
    }

    /// Whether the new version stays where it has got to when a task fails. A move leaves its source as it
    /// was, so it can always go back.
    pub fn holds(&self) -> bool {
        let spec = self.trials().next().and_then(|(_, trial)| trial.assignment.spec.as_ref());
        self.dropped.is_empty() && self.deploys() && spec.is_some_and(|it| it.on_failure == OnFailure::Hold)
    }

    /// The trial that becomes the service's definition, if one does.
    pub fn prevailing(&self) -> Option<&Trial> {
        let may_have_run = |task: &&NodeTask| {
            matches!(task.state, TaskState::Done | TaskState::Held | TaskState::Unconfirmed)
        };
        let trial = self.forward().find(may_have_run)?.trial.as_ref();
        trial.filter(|_| self.deploys() && (self.has_succeeded() || self.holds()))
    }
}
