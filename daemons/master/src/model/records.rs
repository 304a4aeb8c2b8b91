//! What the master stores, and the writes that change it.

use std::sync::Arc;

use jiff::Timestamp;
use litemap::LiteMap;
use mcp_chassis::{scope::Scope, token::Role};
use mcp_proto::{
    SmallSet,
    assignment::{Assignment, Pins, next_revision},
    dial::Address,
    labels,
    names::{NodeName, SecretName, ServiceName},
    node::NodeRole,
    peers::Peer,
    publication::Publication,
    spec::ServiceSpec,
    store::{AlertBoard, NodeLabels},
    v1::{AuditRecord, Event, Silence},
};

use super::{masters::MasterRecord, operation::OperationRecord};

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
    pub labels: NodeLabels,
}

impl NodeRecord {
    pub fn label(&self, key: &str) -> Option<&String> {
        let NodeLabels { own, given } = &self.labels;
        if key == labels::ARCH { Some(&self.arch) } else { given.get(key).or(own.get(key)) }
    }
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
    pub scope: Scope,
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
    pub visited: SmallSet<NodeName>,
    /// One with no spec is a removal that its node has yet to confirm. A `BTreeMap` would take 4 KiB for one.
    pub placements: LiteMap<NodeName, Assignment>,
    /// Why this release can't read its stored definition. `spec` is then empty, and so are `placements`.
    pub unreadable: Option<String>,
}

impl ServiceRecord {
    /// Lower for a copy with older data, which is the one to keep, to snapshot and to go to.
    pub fn seniority(&self, node: &NodeName) -> usize {
        self.data_nodes.iter().position(|it| it == node).unwrap_or(usize::MAX)
    }

    /// Makes `to` the holder of the data that `from` had.
    pub fn pass_data(&mut self, from: &NodeName, to: &NodeName) {
        if self.data_nodes.contains(to) {
            self.data_nodes.retain(|node| node != from);
        }
        self.data_nodes.iter_mut().filter(|node| *node == from).for_each(|node| node.clone_from(to));
    }

    /// The number of the revision that would run `spec` with `images`.
    pub fn revision_for(record: Option<&Self>, spec: &ServiceSpec, images: &Pins) -> u64 {
        next_revision(record.map(|it| (it.revision, &*it.spec, &it.images)), spec, images)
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
    /// Names the file that it was deployed from. Empty: not known.
    pub origin: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SecretRecord {
    pub name: SecretName,
    pub version: u64,
    pub sealed: Vec<u8>,
    pub updated_at: Timestamp,
    pub updated_by: String,
}

#[derive(Debug, Clone)]
pub enum Write {
    Node(NodeRecord),
    Service(ServiceRecord),
    Revision(Revision),
    /// With its revisions and its operations.
    ServiceRemoved(ServiceName),
    Secret(SecretRecord),
    SecretRemoved(SecretName),
    Operation(Box<OperationRecord>),
    NodeRemoved(NodeName),
    Identity(Identity),
    Peer(Peer),
    Master(MasterRecord),
    MasterRemoved(NodeName),
    Publication(Publication),
    PublicationRemoved(ServiceName),
    Event(Timestamp, Event),
    /// An event that is someone's doing, and so goes into the audit log too.
    Action(Timestamp, Event),
    /// As a node has reported it, under that node's own id for it.
    DirectAction(Timestamp, AuditRecord),
    Alerts(AlertBoard),
    Silences(Vec<Silence>),
}
