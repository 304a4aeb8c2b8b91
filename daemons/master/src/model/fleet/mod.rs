//! All that the master knows, in memory: what is stored, and what each node said last.

mod reports;
mod traffic;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use compact_str::CompactString;
use jiff::Timestamp;
use mcp_proto::{
    Refusal, SmallSet,
    assignment::{Assignment, Precedence, Trial},
    internal::ServiceReport,
    names::{NodeName, SecretName, ServiceName},
    peers::PeerTable,
    publication::Publication,
    spec::ServiceSpec,
    store::AlertBoard,
    text::suggest,
    v1::{Alert, Event, Operation, Silence, Step, Traffic},
};
use prost::Message;
pub use reports::running_components;

use super::{
    masters::Masters,
    node::{Link, NodeState},
    operation::{OperationRecord, Subject},
    records::{Identity, NodeRecord, SecretRecord, ServiceRecord, Write},
    routing::Policy,
};

/// Followers of an operation read its end from memory, since the store may be unable to take it.
const RECENT_OPERATIONS: usize = 64;

/// The rows that have changed since watchers were last told.
#[derive(Debug, Clone, Default)]
pub struct Touched {
    pub nodes: BTreeSet<NodeName>,
    pub services: BTreeSet<ServiceName>,
    pub routes: BTreeSet<NodeName>,
    pub alerts: bool,
    pub masters: bool,
    pub figures: BTreeSet<(ServiceName, NodeName)>,
    pub traffic: BTreeSet<String>,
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
            && self.traffic.is_empty()
            && !self.alerts
            && !self.masters
            && !self.everything
    }
}

#[derive(Debug, Clone, Default)]
pub struct Fleet {
    pub nodes: BTreeMap<NodeName, NodeState>,
    pub services: BTreeMap<ServiceName, ServiceRecord>,
    /// Of each record's spec, which would otherwise be most of the work of a snapshot.
    pub(super) digests: BTreeMap<ServiceName, CompactString>,
    /// The services' operations that are running.
    operations: BTreeMap<ServiceName, OperationRecord>,
    /// The last operation of each other service. Encoded, it takes a tenth of the memory.
    ended: BTreeMap<ServiceName, Box<[u8]>>,
    /// The drains that are running.
    drains: BTreeMap<NodeName, OperationRecord>,
    recently_ended: VecDeque<Operation>,
    /// The nodes that have reported each service, so that no view of one has to ask them all.
    reporters: BTreeMap<ServiceName, SmallSet<NodeName>>,
    pub last_operation: u64,
    pub publications: BTreeMap<ServiceName, Publication>,
    /// Those of them that are on an edge.
    pub(super) on_edges: BTreeSet<ServiceName>,
    /// The highest generation among them.
    pub last_publication: u64,
    pub policy: Policy,
    pub secrets: BTreeMap<SecretName, SecretRecord>,
    pub identities: BTreeMap<String, Identity>,
    pub peers: PeerTable,
    pub masters: Masters,
    pub alerts: Vec<Alert>,
    pub stored_alerts: AlertBoard,
    pub silences: Vec<Silence>,
    /// Of the services that have had a request lately. Routes added by hand are under the empty name.
    pub traffic: BTreeMap<String, Traffic>,
    /// When each was last seen refusing requests because it was stopped, while those still count in its share.
    refused_at: BTreeMap<String, std::time::Instant>,
    /// When each service's newest snapshot was taken.
    pub snapshots: BTreeMap<ServiceName, Timestamp>,
    pub backups: BTreeMap<ServiceName, super::backup::Backup>,
    /// Until then, `snapshots` and `backups` may lack some.
    pub has_taken_stock: bool,
    /// Until then, a service may have snapshots that are only on the remote.
    pub knows_all_snapshots: bool,
    /// Services that are kept from starting on a node that has lost their data.
    pub missing_data: BTreeSet<(ServiceName, NodeName)>,
    /// Images that were found to have no build for an architecture.
    pub misfits: BTreeSet<(String, String)>,
    /// Why the remote does not have every snapshot, once that has lasted.
    pub remote_error: Option<String>,
    /// Why the last write to the store failed, until one succeeds.
    pub store_error: Option<String>,
    /// Rises when there is something new in the stored timeline.
    pub events_written: u64,
    touched: Touched,
    /// The copies with figures that watchers have yet to be told. Nearly all that a large fleet says is figures.
    measured: BTreeSet<(ServiceName, NodeName)>,
    /// The services whose traffic is told with them.
    counted: BTreeSet<String>,
    /// The nodes whose heartbeats are told with those figures.
    beating: BTreeSet<NodeName>,
}

fn is_ahead(placement: &Assignment, report: &ServiceReport) -> bool {
    match placement.precedence(report.generation) {
        Precedence::Outdated => true,
        // Release 0.1.0 stored a direct change under the generation that it had.
        Precedence::Same => report.direct.is_some() && placement.direct.is_none(),
        Precedence::Newer => false,
    }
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
            Write::Service(mut record) => {
                for (_, placement) in
                    record.placements.iter_mut().filter(|(_, it)| it.images == record.images)
                {
                    placement.images = record.images.clone();
                }
                for (name, node) in &mut self.nodes {
                    if record.placements.contains_key(name) {
                        node.placed.insert(record.name.clone());
                    } else if !node.placed.remove(&record.name) {
                        continue;
                    }
                    self.touched.nodes.insert(name.clone());
                }
                self.touched.services.insert(record.name.clone());
                self.digests.insert(record.name.clone(), record.spec.digest().into());
                // A copy has no spare room.
                self.services.insert(record.name.clone(), record.clone());
            }
            Write::Revision(_) => {}
            Write::ServiceRemoved(name) => {
                self.services.remove(&name);
                self.operations.remove(&name);
                self.ended.remove(&name);
                self.digests.remove(&name);
                self.touched.services.insert(name);
            }
            Write::Secret(secret) => {
                let users = self.services.values().filter(|it| it.spec.secret_names().contains(&secret.name));
                self.touched.services.extend(users.map(|it| it.name.clone()));
                self.secrets.insert(secret.name.clone(), secret);
            }
            Write::SecretRemoved(name) => drop(self.secrets.remove(&name)),
            Write::NodeRemoved(name) => {
                self.take_traffic(&name, Default::default());
                self.touched.everything = self.nodes.remove(&name).is_some();
            }
            Write::Identity(identity) => drop(self.identities.insert(identity.name.clone(), identity)),
            Write::Peer(peer) => self.peers.take(peer),
            Write::Master(master) => drop(self.change_masters().records.insert(master.name.clone(), master)),
            Write::MasterRemoved(name) => drop(self.change_masters().records.remove(&name)),
            Write::Event(..) | Write::Action(..) => self.events_written += 1,
            Write::DirectAction(..) => {}
            Write::Alerts(board) => self.stored_alerts = board,
            Write::Silences(silences) => self.silences = silences,
            Write::Publication(publication) => {
                self.last_publication = self.last_publication.max(publication.generation);
                let before = self.publications.insert(publication.service.clone(), publication.clone());
                if before.as_ref().is_some_and(|it| it.content.is_in_maintenance)
                    != publication.content.is_in_maintenance
                {
                    self.touched.services.insert(publication.service.clone());
                }
                match publication.content.edges().is_empty() {
                    true => self.on_edges.remove(&publication.service),
                    false => self.on_edges.insert(publication.service.clone()),
                };
                let edges = before.iter().chain([&publication]).flat_map(|it| it.content.edges());
                self.touched.routes.extend(edges.cloned());
            }
            Write::PublicationRemoved(service) => {
                self.publications.remove(&service);
                self.on_edges.remove(&service);
            }
            Write::Operation(record) => self.apply_operation(*record),
        }
    }

    fn apply_operation(&mut self, record: OperationRecord) {
        self.last_operation = self.last_operation.max(record.operation.id);
        let is_running = record.operation.is_running();
        if !is_running {
            self.recently_ended.truncate(RECENT_OPERATIONS - 1);
            self.recently_ended.push_front(record.operation.clone());
        }
        match record.subject.clone() {
            Subject::Node(node) if is_running => drop(self.drains.insert(node, record)),
            Subject::Node(node) => drop(self.drains.remove(&node)),
            Subject::Service(service) => {
                self.touched.services.insert(service.clone());
                if is_running {
                    self.ended.remove(&service);
                    self.operations.insert(service, record);
                } else {
                    self.operations.remove(&service);
                    self.ended.insert(service, record.operation.encode_to_vec().into());
                }
            }
        }
    }

    fn add_node(&mut self, record: NodeRecord) {
        let placed = self.services.values().filter(|service| service.placements.contains_key(&record.name));
        let placed = placed.map(|service| service.name.clone()).collect();
        self.nodes.insert(record.name.clone(), NodeState::untried(record, placed));
    }

    pub fn take_touched(&mut self) -> Touched {
        std::mem::take(&mut self.touched)
    }

    pub fn change_masters(&mut self) -> &mut Masters {
        self.touched.masters = true;
        &mut self.masters
    }

    pub fn note_event(&mut self, event: Event) {
        self.touched.events.push(event);
    }

    pub fn set_alerts(&mut self, alerts: Vec<Alert>) {
        (self.alerts, self.touched.alerts) = (alerts, true);
    }

    pub fn note_backup(
        &mut self,
        service: ServiceName,
        newest: Option<Timestamp>,
        backup: super::backup::Backup,
    ) {
        self.touched.services.extend(self.services.contains_key(&service).then(|| service.clone()));
        self.snapshots.remove(&service);
        self.snapshots.extend(newest.map(|taken| (service.clone(), taken)));
        self.backups.insert(service, backup);
    }

    pub fn record_step(&mut self, service: &ServiceName, step: Step) {
        if let Some(record) = self.operations.get_mut(service) {
            record.operation.record(step);
            self.touched.services.insert(service.clone());
        }
    }

    pub fn record_last_lines(&mut self, service: &ServiceName, text: &str) {
        if let Some(record) = self.operations.get_mut(service) {
            record.operation.last_lines = text.lines().map(Into::into).collect();
        }
    }

    pub fn node(&self, name: &NodeName) -> Result<&NodeState, Refusal> {
        self.nodes.get(name).ok_or_else(|| {
            let hint = suggest(name.as_str(), self.nodes.keys().map(NodeName::as_str), "see `mcp node list`");
            Refusal::not_found(format!("{name} is not a node; {hint}"))
        })
    }

    pub fn unknown_service(&self, name: &ServiceName) -> Refusal {
        let record = self.services.get(name);
        if let Some(why) = record.and_then(|it| it.unreadable.as_ref()) {
            return Refusal::unmet(format!(
                "the stored definition of {name} is not valid ({why}); deploy a valid one"
            ));
        }
        Refusal::not_found(if self.node_of(name).is_some() {
            format!(
                "the master has no record of {name} and leaves it alone; deploy its definition to take it over"
            )
        } else if record.is_some() {
            format!("{name} is not deployed; run `mcp deploy {name}`")
        } else {
            let deployed = self.services.values().filter(|record| record.deployed().next().is_some());
            let hint = suggest(name.as_str(), deployed.map(|record| record.name.as_str()), "see `mcp ps`");
            format!("no service named \"{name}\" is deployed; {hint}")
        })
    }

    /// Unless there is none, or its stored definition can't be read.
    pub fn service(&self, name: &ServiceName) -> Result<&ServiceRecord, Refusal> {
        self.services.get(name).filter(|it| it.unreadable.is_none()).ok_or_else(|| self.unknown_service(name))
    }

    pub fn running_operation(&self, service: &ServiceName) -> Option<&OperationRecord> {
        self.operations.get(service)
    }

    /// The one that is running, else the last.
    pub fn latest_operation(&self, service: &ServiceName) -> Option<Operation> {
        let running = self.operations.get(service).map(|record| record.operation.clone());
        running.or_else(|| Operation::decode(&**self.ended.get(service)?).ok())
    }

    /// Of all that have a record, an operation under way or a node that speaks of them.
    pub fn service_names(&self) -> BTreeSet<&ServiceName> {
        let reported = self.nodes.values().flat_map(|node| node.reports.keys());
        self.services.keys().chain(self.operations.keys()).chain(reported).collect()
    }

    pub fn running(&self, subject: &Subject) -> Option<&OperationRecord> {
        match subject {
            Subject::Service(service) => self.running_operation(service),
            Subject::Node(node) => self.drains.get(node),
        }
    }

    pub fn running_operations(&self) -> impl Iterator<Item = &OperationRecord> {
        self.operations.values().chain(self.drains.values())
    }

    /// Those that are running, or have ended lately.
    pub fn recent_operations(&self) -> impl Iterator<Item = &Operation> {
        self.running_operations().map(|record| &record.operation).chain(&self.recently_ended)
    }

    pub fn operation(&self, id: u64) -> Option<&Operation> {
        self.recent_operations().find(|operation| operation.id == id)
    }

    /// What the running operations are trying, and where.
    pub fn trials(&self) -> impl Iterator<Item = (&NodeName, &Trial)> {
        self.running_operations().filter_map(OperationRecord::rollout).flat_map(|rollout| rollout.trials())
    }

    /// By name, every node that has been given the service or has spoken of it.
    pub fn nodes_concerned(&self, service: &ServiceName) -> impl Iterator<Item = &NodeState> {
        let placed = self.services.get(service).into_iter().flat_map(|record| record.placements.keys());
        let names = BTreeSet::from_iter(placed.chain(self.reporters.get(service).into_iter().flatten()));
        names.into_iter().filter_map(|name| self.nodes.get(name))
    }

    /// The nodes that may have kept something of the service: its log, or its figures.
    pub fn nodes_visited(&self, service: &ServiceName) -> BTreeSet<NodeName> {
        let visited = self.services.get(service).into_iter().flat_map(|record| &record.visited);
        let concerned = self.nodes_concerned(service).map(|node| &node.record.name);
        visited.filter(|name| self.nodes.contains_key(*name)).chain(concerned).cloned().collect()
    }

    /// Whether the node has an assignment that its placement does not account for.
    pub fn is_ahead(&self, service: &ServiceName, node: &NodeState) -> bool {
        let both = self.placement(service, &node.record.name).zip(node.reports.get(service));
        both.is_some_and(|(placement, report)| is_ahead(placement, report))
    }

    /// Whether the node runs something that this master did not order.
    pub fn has_drifted(&self, service: &ServiceName, node: &NodeState) -> bool {
        let (placement, report) = (self.placement(service, &node.record.name), node.reports.get(service));
        let is_flagged = report.and_then(|it| it.info.as_ref()).is_some_and(|info| !info.drift.is_empty())
            || placement.is_some_and(|it| it.is_taken_over);
        (placement.is_some() || node.runs(service))
            && (is_flagged
                || placement.zip(report).is_some_and(|(placement, report)| is_ahead(placement, report)))
            && self.running_operation(service).is_none()
    }

    pub fn placement(&self, service: &ServiceName, node: &NodeName) -> Option<&Assignment> {
        self.services.get(service)?.placements.get(node)
    }

    pub fn is_deployed_on(&self, service: &ServiceName, node: &NodeName) -> bool {
        self.placement(service, node).is_some_and(|it| it.spec.is_some())
    }

    /// What is on the node and what is on its way there, by the master's records and not the node's word.
    pub fn specs_on<'a>(&'a self, node: &'a NodeState) -> impl Iterator<Item = &'a ServiceSpec> {
        let name = &node.record.name;
        let placed = node.placed.iter().filter_map(move |service| self.placement(service, name));
        let arriving = self.trials().filter(move |(to, _)| *to == name).map(|(_, trial)| &trial.assignment);
        placed.chain(arriving).filter_map(|assignment| assignment.spec.as_deref())
    }

    /// The nodes that run the service and have no placement of it.
    pub fn unrecorded_copies<'a>(&'a self, service: &'a ServiceName) -> impl Iterator<Item = &'a NodeName> {
        let nodes =
            self.nodes_concerned(service).filter(|node| !node.placed.contains(service) && node.runs(service));
        nodes.map(|node| &node.record.name)
    }

    /// Where it is deployed, a node that answers first, or, if the master has no record of that, where it is seen to be.
    pub fn node_of<'a>(&'a self, service: &'a ServiceName) -> Option<&'a NodeName> {
        let record = self.services.get(service);
        let placed = record.into_iter().flat_map(|record| record.deployed());
        let placed = placed.min_by_key(|(name, _)| {
            (
                self.nodes.get(*name).is_none_or(|node| node.link != Link::Up),
                record.map(|it| it.seniority(name)),
            )
        });
        placed.map(|(node, _)| node).or_else(|| self.unrecorded_copies(service).next())
    }
}
