//! What the master stores, and the writes that change it.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use mcp_chassis::token::Role;
use mcp_proto::{
    assignment::{Assignment, Trial},
    dial::Address,
    names::{NodeName, ServiceName},
    node::NodeRole,
    publication::Publication,
    spec::ServiceSpec,
    v1::{Event, Operation},
};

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
    pub data_node: Option<NodeName>,
    /// One with no spec is a removal that its node has yet to confirm.
    pub placements: BTreeMap<NodeName, Assignment>,
}

impl ServiceRecord {
    pub fn deployed(&self) -> impl Iterator<Item = (&NodeName, &Assignment)> {
        self.placements.iter().filter(|(_, assignment)| assignment.spec.is_some())
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct OperationRecord {
    pub service: ServiceName,
    pub node: NodeName,
    pub operation: Operation,
    /// What is being tried. It becomes a placement only once the node has it running.
    pub trial: Option<Trial>,
}

#[derive(Debug, Clone)]
pub enum Write {
    Node(NodeRecord),
    Service(ServiceRecord),
    Revision { spec: Arc<ServiceSpec>, number: u64, author: String, created_at: Timestamp },
    Operation(Box<OperationRecord>),
    NodeRemoved(NodeName),
    Identity(Identity),
    Publication(Publication),
    Event(Timestamp, Event),
}
