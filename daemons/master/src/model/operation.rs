//! An operation as it is stored: what clients are shown of it, and what is left to do.

use std::collections::BTreeMap;

use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::{Effect, Operation},
};

use super::rollout::{Rollout, Stage};

/// What an operation keeps busy.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Service(ServiceName),
    Node(NodeName),
}

#[derive(Debug, Clone, PartialEq)]
pub struct OperationRecord {
    pub subject: Subject,
    pub operation: Operation,
    pub work: Work,
    /// Why it must not pass its commit point, such as a cancel.
    pub abort: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Work {
    /// It changes what nodes run: a deploy, a stop, a move.
    Rollout(Box<Rollout>),
    Snapshot(NodeName),
    Drill(NodeName),
    Restore(Restore),
    Purge(Purge),
    Drain(Drain),
    Ended,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Restore {
    pub snapshot: String,
    /// The one file or folder to restore. Empty: all.
    pub path: String,
    pub stage: RestoreStage,
    /// The nodes that have yet to unpack it.
    pub unstaged: Vec<NodeName>,
    /// By node, the id of the folder that is unpacked and has yet to be swapped in.
    pub staged: BTreeMap<NodeName, u64>,
    pub swapped: Vec<NodeName>,
}

mcp_proto::keywords! {
    pub enum RestoreStage as "stage of a restore" {
        /// Each node unpacks the snapshot beside its data.
        Staging = "staging",
        Swapping = "swapping",
        /// It has failed, and the nodes delete what they unpacked.
        Discarding = "discarding",
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Purge {
    pub deletes_data: bool,
    /// The nodes that have yet to delete its data.
    pub unerased: Vec<NodeName>,
    /// The word for the nodes to forget it is stored.
    pub is_forgotten: bool,
}

/// Its list of moves is in its [`Operation`], where clients see it.
#[derive(Debug, Clone, PartialEq)]
pub struct Drain {
    pub node: NodeName,
    /// `None`: wherever placement puts each service.
    pub to: Option<NodeName>,
    pub force: bool,
}

impl OperationRecord {
    pub fn rollout(&self) -> Option<&Rollout> {
        if let Work::Rollout(rollout) = &self.work { Some(rollout) } else { None }
    }

    /// Whether it is before its commit point, with nothing under way that would pass it.
    pub fn is_revertible(&self) -> bool {
        self.operation.effect() == Effect::Unchanged
            && match &self.work {
                Work::Rollout(rollout) => rollout.stage <= Stage::Applying,
                Work::Snapshot(_) | Work::Drill(_) => true,
                Work::Restore(restore) => restore.stage == RestoreStage::Staging,
                Work::Purge(_) | Work::Drain(_) | Work::Ended => false,
            }
    }

    pub fn involves(&self, node: &NodeName) -> bool {
        let source = self.rollout().and_then(|it| it.movement.as_ref()).map(|movement| &movement.source);
        self.operation.nodes.iter().any(|name| name == node.as_str()) || source == Some(node)
    }
}
