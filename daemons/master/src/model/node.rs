//! What the master knows of one node.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use mcp_proto::{
    assignment::Assignment,
    dial::Address,
    internal::{Privileges, RouteTraffic, RoutingReport, ServiceReport},
    names::ServiceName,
    node::NodeStatus,
    spec::RuntimeKind,
    v1::{NodeCheck, NodeProblem, NodeResources, PeerLink},
};

use super::records::NodeRecord;

pub const UNDECLARED_INTERVAL: Duration = Duration::from_secs(30);

/// The master's watch on a node.
#[derive(Debug, Clone, PartialEq)]
pub enum Link {
    Untried,
    Up,
    Down { why: String, last_heard: Option<Timestamp> },
}

/// What the timeline has been told of a node that was being watched.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Absence {
    None,
    Untold,
    Told,
}

#[derive(Debug, Clone)]
pub struct NodeState {
    pub record: NodeRecord,
    pub link: Link,
    /// The address at which it answered last.
    pub address_in_use: Option<Address>,
    /// Although it can't be watched, it sends heartbeats or answers probes.
    pub is_vouched_for: bool,
    pub(super) absence: Absence,
    /// Since when this master has been unable to watch it.
    pub down_since: Option<Instant>,
    pub data_root: PathBuf,
    pub heartbeat_interval: Duration,
    /// When three heartbeats will have been missed.
    pub heartbeats_lapse: Option<Instant>,
    /// What its address resolved to when it was last reached.
    pub ip: Option<IpAddr>,
    pub routing: RoutingReport,
    /// In order of service.
    pub(super) traffic: Vec<RouteTraffic>,
    /// It has been sent every publication up to this generation.
    pub published_through: u64,
    /// The digest of the nodes' addresses that it was sent last.
    pub told_addresses: u64,
    /// The stamp of the peer table that it was sent last.
    pub told_peers: u64,
    pub(super) links: Vec<PeerLink>,
    pub build: String,
    pub resources: Option<NodeResources>,
    /// By runtime, why the node can't use it. Empty if it can.
    pub runtimes: BTreeMap<RuntimeKind, String>,
    /// `None` until it has said.
    pub privileges: Option<Privileges>,
    pub(super) problems: Vec<NodeProblem>,
    pub reports: BTreeMap<ServiceName, ServiceReport>,
    /// The services that have a placement on it.
    pub placed: BTreeSet<ServiceName>,
}

impl NodeState {
    pub(super) fn untried(record: NodeRecord, placed: BTreeSet<ServiceName>) -> Self {
        Self {
            placed,
            // Until it is reached, and its name is looked up.
            ip: record.addresses.first().and_then(|address| address.host().parse().ok()),
            record,
            link: Link::Untried,
            address_in_use: None,
            is_vouched_for: false,
            absence: Absence::None,
            down_since: None,
            data_root: PathBuf::new(),
            heartbeat_interval: UNDECLARED_INTERVAL,
            heartbeats_lapse: None,
            routing: RoutingReport::default(),
            traffic: Vec::new(),
            published_through: 0,
            told_addresses: 0,
            told_peers: 0,
            links: Vec::new(),
            build: String::new(),
            resources: None,
            runtimes: BTreeMap::new(),
            privileges: None,
            problems: Vec::new(),
            reports: BTreeMap::new(),
        }
    }

    pub fn status(&self) -> NodeStatus {
        match self.link {
            _ if self.is_vouched_for => NodeStatus::Healthy,
            Link::Untried => NodeStatus::Unknown,
            Link::Up => NodeStatus::Healthy,
            Link::Down { .. } => NodeStatus::Unhealthy,
        }
    }

    /// What keeps a node that answers from doing all its work.
    pub fn ailments(&self) -> &[NodeProblem] {
        if self.link == Link::Up { &self.problems } else { &[] }
    }

    /// Its paths to the other nodes, while it can be asked.
    pub fn links(&self) -> &[PeerLink] {
        if self.link == Link::Up { &self.links } else { &[] }
    }

    pub fn link_to(&self, peer: &str) -> Option<&PeerLink> {
        self.links().iter().find(|link| link.peer == peer)
    }

    pub fn ailment(&self, check: NodeCheck) -> Option<&NodeProblem> {
        self.ailments().iter().find(|problem| problem.check() == check)
    }

    /// The highest that the node has accepted.
    pub fn generation_of(&self, service: &ServiceName) -> u64 {
        self.reports.get(service).map_or(0, |report| report.generation)
    }

    pub fn runs(&self, service: &ServiceName) -> bool {
        self.reports
            .get(service)
            .and_then(|report| report.info.as_ref())
            .is_some_and(|it| !it.components.is_empty())
    }

    /// Whether the node has carried out the removal.
    pub fn has_settled(&self, removal: &Assignment) -> bool {
        self.reports
            .get(&removal.service)
            .is_some_and(|report| report.generation == removal.generation && report.removed)
    }

    /// Why it can't be given an order now, to follow its name.
    pub fn why_unreachable(&self) -> Option<String> {
        match &self.link {
            Link::Up => None,
            Link::Down { why, .. } => Some(format!("is unreachable ({why})")),
            Link::Untried => Some("is unreachable (it has not answered yet)".into()),
        }
    }
}
