//! What the master stores, and the writes that change it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use mcp_chassis::token::Role;
use mcp_proto::{
    assignment::{Assignment, Pins},
    dial::Address,
    names::{NodeName, SecretName, ServiceName},
    node::NodeRole,
    publication::Publication,
    spec::ServiceSpec,
    v1::{Event, Operation, Outcome},
};

use super::rollout::Rollout;

#[derive(Debug, Clone, PartialEq)]
pub struct NodeRecord {
    pub name: NodeName,
    pub role: NodeRole,
    /// Never empty. The first is the one that its services are reached at.
    pub addresses: Vec<Address>,
    pub arch: String,
    pub version: String,
    /// By the master's clock. Written when a node registers or is lost, not with each heartbeat.
    pub last_heartbeat: Option<Timestamp>,
    /// Nothing new is placed on it.
    pub is_draining: bool,
}

/// A user or a node's agent that has joined, or has been revoked.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Identity {
    pub name: String,
    pub role: Option<Role>,
    pub node_role: Option<NodeRole>,
    pub node_key: Option<Vec<u8>>,
    pub joined_at: Option<Timestamp>,
    /// The Unix second up to which its tokens and invites are refused.
    pub revoked_until: Option<i64>,
    pub used_invites: Vec<String>,
}

impl Identity {
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    pub fn is_member(&self) -> bool {
        self.joined_at.map(Timestamp::as_second) > self.revoked_until
    }
}

/// It outlives an undeploy, which is how a service finds its data again.
#[derive(Debug, Clone, PartialEq)]
pub struct ServiceRecord {
    pub name: ServiceName,
    /// The last that was deployed.
    pub revision: u64,
    pub spec: Arc<ServiceSpec>,
    pub images: Pins,
    pub is_rolled_back: bool,
    /// The one with the oldest data first.
    pub data_nodes: Vec<NodeName>,
    /// All that it has been on, where something of it may have been left or set aside.
    pub visited: BTreeSet<NodeName>,
    /// One with no spec is a removal that its node has yet to confirm.
    pub placements: BTreeMap<NodeName, Assignment>,
}

impl ServiceRecord {
    /// Lower for a copy with older data, which is the one to keep, to snapshot and to go to.
    pub fn seniority(&self, node: &NodeName) -> usize {
        self.data_nodes.iter().position(|it| it == node).unwrap_or(usize::MAX)
    }

    pub fn deployed(&self) -> impl Iterator<Item = (&NodeName, &Assignment)> {
        self.placements.iter().filter(|(_, assignment)| assignment.spec.is_some())
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Revision {
    pub number: u64,
    pub spec: Arc<ServiceSpec>,
    pub images: Pins,
    pub author: String,
    pub created_at: Timestamp,
    /// The one that it went back to, if it is a rollback.
    pub restores: Option<u64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SecretRecord {
    pub name: SecretName,
    pub version: u64,
    pub sealed: Vec<u8>,
    pub updated_at: Timestamp,
    pub updated_by: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct OperationRecord {
    pub service: ServiceName,
    pub operation: Operation,
    /// What is being tried. None of it becomes a placement until the nodes have answered.
    pub rollout: Rollout,
}

impl OperationRecord {
    /// Whether its outcome on its nodes is known and stored.
    pub fn is_concluded(&self) -> bool {
        self.operation
            .step(&self.operation.kind().to_string())
            .is_some_and(|step| step.outcome() != Outcome::Running)
    }

    pub fn involves(&self, node: &NodeName) -> bool {
        let source = self.rollout.movement.as_ref().map(|movement| &movement.source);
        self.operation.node.split(", ").any(|name| name == node.as_str()) || source == Some(node)
    }
}

#[derive(Debug, Clone)]
pub enum Write {
    Node(NodeRecord),
    Service(ServiceRecord),
    Revision(Revision),
    /// With its revisions.
    ServiceRemoved(ServiceName),
    Secret(SecretRecord),
    SecretRemoved(SecretName),
    Operation(Box<OperationRecord>),
    NodeRemoved(NodeName),
    Identity(Identity),
    Publication(Publication),
    Event(Timestamp, Event),
}
