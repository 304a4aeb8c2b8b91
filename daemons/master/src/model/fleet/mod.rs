//! All that the master knows, in memory: what is stored, and what each node said last. No I/O.

pub mod reports;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use mcp_proto::{
    assignment::Assignment,
    names::{NodeName, SecretName, ServiceName},
    publication::Publication,
    text::suggest,
    v1::{Alert, Event, Step},
};
pub use reports::running_components;

pub use super::node::{Link, NodeState, UNDECLARED_INTERVAL};
use super::records::{Identity, NodeRecord, OperationRecord, SecretRecord, ServiceRecord, Write};
use crate::plan::routing::Policy;

/// The rows that have changed since watchers were last told.
#[derive(Debug, Default)]
pub struct Touched {
    pub nodes: BTreeSet<NodeName>,
    pub services: BTreeSet<ServiceName>,
    pub routes: BTreeSet<NodeName>,
    pub alerts: bool,
    pub figures: BTreeSet<(ServiceName, NodeName)>,
    /// A row has gone that a delta can't take away, so watchers need a new snapshot.
    pub everything: bool,
    /// Not rows, but news for the timeline.
    pub events: Vec<Event>,
}

impl Touched {
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
            && self.services.is_empty()
            && self.routes.is_empty()
            && self.figures.is_empty()
            && !self.alerts
            && !self.everything
    }
}

#[derive(Debug, Default)]
pub struct Fleet {
    pub nodes: BTreeMap<NodeName, NodeState>,
    pub services: BTreeMap<ServiceName, ServiceRecord>,
    /// Each service's running operation, else its last.
    pub operations: BTreeMap<ServiceName, OperationRecord>,
    /// The services whose operations are running.
    busy: BTreeSet<ServiceName>,
    /// The nodes that have reported each service, so that no view of one has to ask them all.
    reporters: BTreeMap<ServiceName, BTreeSet<NodeName>>,
    pub last_operation: u64,
    pub publications: BTreeMap<ServiceName, Publication>,
    /// The highest generation among them.
    pub last_publication: u64,
    pub policy: Policy,
    pub secrets: BTreeMap<SecretName, SecretRecord>,
    pub identities: BTreeMap<String, Identity>,
    pub alerts: Vec<Alert>,
    /// When each service's newest snapshot was taken.
    pub snapshots: BTreeMap<ServiceName, Timestamp>,
    /// The services of which a scheduled snapshot has failed.
    pub failed_snapshots: BTreeSet<ServiceName>,
    /// Rises when there is something new in the stored timeline.
    pub events_written: u64,
    pub touched: Touched,
    /// The copies with figures that watchers have yet to be told. Nearly all that a large fleet says is figures.
    pub measured: BTreeSet<(ServiceName, NodeName)>,
    /// The nodes whose heartbeats are told with those figures.
    pub beating: BTreeSet<NodeName>,
}

impl Fleet {
    pub fn new(policy: Policy, last_operation: u64) -> Self {
        Self { policy, last_operation, ..Self::default() }
    }

    pub fn apply(&mut self, write: Write) {
        match write {
            Write::Node(record) => {
                self.touched.nodes.insert(record.name.clone());
                match self.nodes.get_mut(&record.name) {
                    Some(node) => node.record = record,
                    None => self.add_node(record),
                }
            }
            Write::Service(record) => {
                for (name, node) in &mut self.nodes {
                    if record.placements.contains_key(name) {
                        node.placed.insert(record.name.clone());
                    } else if !node.placed.remove(&record.name) {
                        continue;
                    }
                    self.touched.nodes.insert(name.clone());
                }
                self.touched.services.insert(record.name.clone());
                self.services.insert(record.name.clone(), record);
            }
            Write::Revision(_) => {}
            Write::ServiceRemoved(name) => {
                self.services.remove(&name);
                self.operations.remove(&name);
                self.failed_snapshots.remove(&name);
                self.touched.services.insert(name);
            }
            Write::Secret(secret) => {
                let users = self.services.values().filter(|it| it.spec.secret_names().contains(&secret.name));
                self.touched.services.extend(users.map(|it| it.name.clone()));
                self.secrets.insert(secret.name.clone(), secret);
            }
            Write::SecretRemoved(name) => drop(self.secrets.remove(&name)),
            Write::NodeRemoved(name) => self.touched.everything = self.nodes.remove(&name).is_some(),
            Write::Identity(identity) => drop(self.identities.insert(identity.name.clone(), identity)),
            Write::Event(..) => self.events_written += 1,
            Write::Publication(publication) => {
                self.last_publication = self.last_publication.max(publication.generation);
                let before = self.publications.insert(publication.service.clone(), publication.clone());
                let routes = before
                    .into_iter()
                    .chain([publication])
                    .flat_map(|it| it.content.public_routes.into_values());
                self.touched.routes.extend(routes.map(|route| route.edge));
            }
            Write::Operation(record) => {
                self.last_operation = self.last_operation.max(record.operation.id);
                self.touched.services.insert(record.service.clone());
                if record.operation.is_running() {
                    self.busy.insert(record.service.clone());
                } else {
                    self.busy.remove(&record.service);
                }
                self.operations.insert(record.service.clone(), *record);
            }
        }
    }

    fn add_node(&mut self, record: NodeRecord) {
        let placed = self.services.values().filter(|service| service.placements.contains_key(&record.name));
        let placed = placed.map(|service| service.name.clone()).collect();
        self.nodes.insert(record.name.clone(), NodeState::untried(record, placed));
    }

    pub fn unknown_node(&self, name: &NodeName) -> tonic::Status {
        let hint = suggest(name.as_str(), self.nodes.keys().map(NodeName::as_str), "see `mcp node list`");
        tonic::Status::not_found(format!("{name} is not a node; {hint}"))
    }

    pub fn running_operation(&self, service: &ServiceName) -> Option<&OperationRecord> {
        self.operations.get(service).filter(|record| record.operation.is_running())
    }

    pub fn running_operations(&self) -> impl Iterator<Item = &OperationRecord> {
        self.busy.iter().filter_map(|service| self.operations.get(service))
    }

    /// By name, every node that has been given the service or has spoken of it.
    pub fn nodes_concerned(&self, service: &ServiceName) -> impl Iterator<Item = &NodeState> {
        let placed = self.services.get(service).into_iter().flat_map(|record| record.placements.keys());
        let names = BTreeSet::from_iter(placed.chain(self.reporters.get(service).into_iter().flatten()));
        names.into_iter().filter_map(|name| self.nodes.get(name))
    }

    /// Whether the node holds something other than the master last gave it.
    pub fn has_drifted(&self, service: &ServiceName, node: &NodeState) -> bool {
        let placement = self.placement(service, &node.record.name);
        let is_flagged = node
            .reports
            .get(service)
            .and_then(|report| report.info.as_ref())
            .is_some_and(|info| !info.drift.is_empty());
        let is_ahead = placement.is_some_and(|placement| node.generation_of(service) > placement.generation);
        (placement.is_some() || node.runs(service))
            && (is_flagged || is_ahead)
            && self.running_operation(service).is_none()
    }

    pub fn record_step(&mut self, service: &ServiceName, step: Step) {
        if let Some(record) = self.operations.get_mut(service) {
            record.operation.record(step);
            self.touched.services.insert(service.clone());
        }
    }

    pub fn placement(&self, service: &ServiceName, node: &NodeName) -> Option<&Assignment> {
        self.services.get(service)?.placements.get(node)
    }

    /// Where it is deployed, a node that answers first, or, if the master has no record of that, where it is seen to be.
    pub fn node_of(&self, service: &ServiceName) -> Option<&NodeName> {
        let record = self.services.get(service);
        let placed = record.into_iter().flat_map(|record| record.deployed());
        let placed = placed.min_by_key(|(name, _)| {
            (
                self.nodes.get(*name).is_none_or(|node| node.link != Link::Up),
                record.map(|it| it.seniority(name)),
            )
        });
        placed.map(|(node, _)| node).or_else(|| {
            let mut unrecorded = self.nodes_concerned(service).filter(|node| !node.placed.contains(service));
            unrecorded.find(|node| node.runs(service)).map(|node| &node.record.name)
        })
    }
}
