//! All that the master knows, in memory: what is stored, and what each node said last. No I/O.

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
    internal::{NodeUpdate, RoutingReport, ServiceReport},
    names::{NodeName, SecretName, ServiceName},
    node::NodeStatus,
    publication::Publication,
    spec::RuntimeKind,
    text::suggest,
    v1::{Alert, Event, NodeResources, Step},
};

use crate::{
    desired::{Identity, NodeRecord, OperationRecord, SecretRecord, ServiceRecord, Write},
    events,
    routing::rules::Policy,
};

pub const UNDECLARED_INTERVAL: Duration = Duration::from_secs(30);

/// The master's watch on a node.
#[derive(Debug, Clone, PartialEq)]
pub enum Link {
    Untried,
    Up,
    Down { why: String, last_heard: Option<Timestamp> },
}

#[derive(Debug)]
pub struct NodeState {
    pub record: NodeRecord,
    pub link: Link,
    /// The address at which it answered last.
    pub address_in_use: Option<Address>,
    /// Although it can't be watched, it sends heartbeats or answers probes.
    pub is_vouched_for: bool,
    was_lost: bool,
    /// Since when this master has been unable to watch it.
    pub down_since: Option<Instant>,
    pub data_root: PathBuf,
    pub heartbeat_interval: Duration,
    /// When three heartbeats will have been missed.
    pub heartbeats_lapse: Option<Instant>,
    /// What its address resolved to when it was last reached.
    pub ip: Option<IpAddr>,
    pub routing: RoutingReport,
    pub resources: Option<NodeResources>,
    /// By runtime, why the node can't use it. Empty if it can.
    pub runtimes: BTreeMap<RuntimeKind, String>,
    pub degraded: bool,
    pub reports: BTreeMap<ServiceName, ServiceReport>,
    /// The services that have a placement on it.
    pub placed: BTreeSet<ServiceName>,
}

impl NodeState {
    pub fn status(&self) -> NodeStatus {
        match self.link {
            _ if self.is_vouched_for => NodeStatus::Healthy,
            Link::Untried => NodeStatus::Unknown,
            Link::Up => NodeStatus::Healthy,
            Link::Down { .. } => NodeStatus::Unhealthy,
        }
    }

    /// Why a node that answers can't do all its work.
    pub fn ailment(&self) -> Option<&String> {
        let engine = self.runtimes.get(&RuntimeKind::Container).filter(|_| self.degraded);
        engine.or(Some(&self.routing.proxy_error)).filter(|why| !why.is_empty() && self.link == Link::Up)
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

    /// Whether a removal needs no more attention: it is done, or the node has had a later order.
    pub fn has_settled(&self, removal: &Assignment) -> bool {
        self.reports.get(&removal.service).is_some_and(|report| {
            report.generation > removal.generation
                || (report.generation == removal.generation && report.removed)
        })
    }
}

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
        let node = NodeState {
            placed: placed.map(|service| service.name.clone()).collect(),
            // Until it is reached, and its name is looked up.
            ip: record.addresses.first().and_then(|address| address.host().parse().ok()),
            record,
            link: Link::Untried,
            address_in_use: None,
            is_vouched_for: false,
            was_lost: false,
            down_since: None,
            data_root: PathBuf::new(),
            heartbeat_interval: UNDECLARED_INTERVAL,
            heartbeats_lapse: None,
            routing: RoutingReport::default(),
            resources: None,
            runtimes: BTreeMap::new(),
            degraded: false,
            reports: BTreeMap::new(),
        };
        self.nodes.insert(node.record.name.clone(), node);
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

    /// False if there is no such node.
    pub fn heartbeat(&mut self, name: &NodeName, resources: NodeResources, now: Timestamp) -> bool {
        let Some(node) = self.nodes.get_mut(name) else { return false };
        (node.resources, node.record.last_heartbeat) = (Some(resources), Some(now));
        (node.is_vouched_for, node.heartbeats_lapse) =
            (true, Some(Instant::now() + node.heartbeat_interval * 3));
        self.touched.nodes.insert(name.clone());
        true
    }

    /// False if that is no news.
    pub fn set_link(&mut self, name: &NodeName, link: Link) -> bool {
        let Some(node) = self.nodes.get_mut(name).filter(|node| node.link != link) else { return false };
        // A node that is slower to start than the master was never lost. One that stays away is an alert.
        let is_lost = link != Link::Up && (node.was_lost || node.link == Link::Up);
        if std::mem::replace(&mut node.was_lost, is_lost) != is_lost {
            self.touched.events.push(events::of_link(name, &link));
        }
        node.down_since = (link != Link::Up).then(|| node.down_since.unwrap_or_else(Instant::now));
        node.link = link;
        self.touched.routes.insert(name.clone());
        self.touched.nodes.insert(name.clone());
        self.touched.services.extend(node.placed.iter().chain(node.reports.keys()).cloned());
        true
    }

    pub fn absorb(&mut self, name: &NodeName, update: NodeUpdate) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        if update.snapshot {
            // The agent may have restarted, and with it its numbering. What it still has is compared with before.
            let names: BTreeSet<_> = update
                .services
                .iter()
                .filter_map(|report| Some(report.info.as_ref()?.name.as_str()))
                .collect();
            self.touched.services.extend(
                node.reports.extract_if(.., |service, _| !names.contains(service.as_str())).map(|(it, _)| it),
            );
            node.reports.values_mut().for_each(|report| report.sequence = 0);
            self.touched.nodes.insert(name.clone());
            node.routing.sequence = 0;
            (node.resources, node.data_root) = (update.resources.or(node.resources), update.data_root.into());
        }
        let runtimes =
            update.runtimes.into_iter().filter_map(|(kind, problem)| Some((kind.parse().ok()?, problem)));
        node.runtimes = runtimes.collect();
        if std::mem::replace(&mut node.degraded, update.degraded) != update.degraded {
            self.touched.nodes.insert(name.clone());
        }
        update.services.into_iter().for_each(|report| self.report(name, report));
        update.routing.into_iter().for_each(|report| self.reroute(name, report));
    }

    pub fn reroute(&mut self, name: &NodeName, report: RoutingReport) {
        if let Some(node) = self
            .nodes
            .get_mut(name)
            .filter(|node| node.routing.sequence <= report.sequence && node.routing != report)
        {
            self.touched.nodes.extend((node.routing.proxy_error != report.proxy_error).then(|| name.clone()));
            node.routing = report;
            self.touched.routes.insert(name.clone());
        }
    }

    /// A report comes both by the watch and with an order's result, in either order.
    pub fn report(&mut self, name: &NodeName, report: ServiceReport) {
        let service = report.info.as_ref().and_then(|info| info.name.parse::<ServiceName>().ok());
        let Some((node, service)) = self.nodes.get_mut(name).zip(service) else { return };
        let known = node.reports.get(&service);
        if known.is_some_and(|known| known.sequence > report.sequence) {
            return;
        }
        if known.is_some_and(|known| without_figures(known) == without_figures(&report)) {
            node.reports.insert(service.clone(), report);
            self.measured.insert((service, name.clone()));
            return;
        }
        if known.map_or(0, running_components) != running_components(&report) {
            self.touched.nodes.insert(name.clone());
        }
        // What an operation does is told once, as that operation.
        let is_expected = self.operations.get(&service).is_some_and(|record| record.operation.is_running());
        if let Some(known) = known.filter(|_| !is_expected) {
            self.touched.events.extend(events::of_report(&service, name, known, &report));
        }
        if node.reports.insert(service.clone(), report).is_none() {
            self.reporters.entry(service.clone()).or_default().insert(name.clone());
        }
        self.touched.services.insert(service);
    }
}

fn without_figures(report: &ServiceReport) -> ServiceReport {
    let mut report = ServiceReport { sequence: 0, ..report.clone() };
    for component in report.info.iter_mut().flat_map(|info| &mut info.components) {
        (component.cpu_millicores, component.memory_bytes) = (None, None);
    }
    report
}

pub fn running_components(report: &ServiceReport) -> usize {
    let components = report.info.iter().flat_map(|info| &info.components);
    components.filter(|component| component.state() == mcp_proto::v1::ComponentState::Running).count()
}
