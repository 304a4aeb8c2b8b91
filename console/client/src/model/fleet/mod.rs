//! A client's copy of the fleet. Its texts are other people's: make them printable before showing them.

mod latest;
mod wire;

use std::collections::BTreeMap;

use compact_str::CompactString;
use jiff::{SignedDuration, Timestamp};
pub use latest::LatestOperation;
use mcp_proto::{
    dial::Address,
    labels::Labels,
    names::{ComponentName, NodeName, ServiceName},
    node::{NodeRole, NodeStatus},
    text::suggest,
    v1::{self, ComponentState, NodeResources, Operation, Outcome, Severity},
};

use crate::actions::routes::Route;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Fleet {
    pub caller: String,
    pub role: String,
    /// The only services that the caller has rights on. Empty: all.
    pub scope: Vec<String>,
    /// The master's address in use, if that is not its first.
    pub fallback: Option<Address>,
    /// Add it to this machine's time to get the master's, against which ages are counted.
    pub clock_offset: SignedDuration,
    pub nodes: BTreeMap<NodeName, Node>,
    pub services: BTreeMap<ServiceName, Service>,
    pub routes: BTreeMap<NodeName, Vec<Route>>,
    pub alerts: Vec<Alert>,
    /// Of the services that have had a request lately. Routes added by hand are under the empty name.
    pub traffic: BTreeMap<String, v1::Traffic>,
    pub masters: v1::MasterList,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Node {
    pub name: NodeName,
    pub role: NodeRole,
    pub status: NodeStatus,
    pub address: String,
    pub arch: String,
    pub version: String,
    pub containers: i32,
    pub services: i32,
    pub last_heartbeat: Option<Timestamp>,
    pub resources: NodeResources,
    /// Why it is unhealthy or, if it is healthy, its `problems` in one line.
    pub problem: String,
    /// What it has found wrong with itself.
    pub problems: Vec<v1::NodeProblem>,
    /// Nothing new is placed on it.
    pub draining: bool,
    pub labels: Labels,
    /// Its paths to the other nodes, on a private network of the fleet's own.
    pub peers: Vec<v1::PeerLink>,
    pub build: String,
    /// The master runs newer programs.
    pub behind: bool,
}

impl Node {
    /// Its status, except that one that answers and can't do all its work is "degraded".
    pub fn condition(&self) -> &'static str {
        if self.status == NodeStatus::Healthy && !self.problem.is_empty() {
            "degraded"
        } else {
            self.status.as_str()
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Service {
    pub name: ServiceName,
    pub comment: String,
    pub tier: CompactString,
    /// Zero: the master has no record of it, or its first deploy is under way.
    pub revision: u64,
    /// Equal to `ServiceSpec::digest` of the definition that was deployed.
    pub spec_digest: CompactString,
    pub placements: Vec<Placement>,
    /// The one under way, else the last.
    pub operation: Option<LatestOperation>,
    /// How many copies it should have. Zero: not known.
    pub replicas: u32,
    /// Secrets that have changed since it was deployed.
    pub outdated_secrets: Vec<String>,
    /// Its last change was a rollback.
    pub rolled_back: bool,
    pub in_maintenance: bool,
    /// When its newest snapshot was taken.
    pub snapshot_at: Option<Timestamp>,
    /// `None` if it keeps no data.
    pub backup: Option<Box<v1::BackupState>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Placement {
    pub node: NodeName,
    pub components: Vec<Component>,
    /// The node is out of reach, and the components are what it said last.
    pub stale: bool,
    pub seen_at: Option<Timestamp>,
    /// Undeployed, and the node has yet to confirm it.
    pub removing: bool,
    pub drifted: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Component {
    pub name: ComponentName,
    /// These two are empty for a process.
    pub image: String,
    pub version: CompactString,
    pub state: ComponentState,
    pub detail: String,
    pub started_at: Option<Timestamp>,
    /// False once an operator has stopped it.
    pub active: bool,
    pub restarts: u32,
    /// In a crash loop, even if it is running at this moment.
    pub unstable: bool,
    /// It has a health check of its own, and passes it.
    pub healthy: bool,
    /// Why it failed its health check, until it passes again.
    pub unhealthy: String,
    pub instance: String,
    pub cpu_millicores: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    /// Present if it has a schedule.
    pub job: Option<Box<v1::Job>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Alert {
    pub kind: String,
    pub subject: String,
    pub text: String,
    pub since: Option<Timestamp>,
    /// Until then it pages nobody.
    pub silenced_until: Option<Timestamp>,
    pub service: Option<ServiceName>,
    pub node: Option<NodeName>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    pub id: u64,
    pub time: Timestamp,
    pub kind: String,
    pub severity: Severity,
    pub service: Option<ServiceName>,
    pub node: Option<NodeName>,
    pub caller: String,
    pub text: String,
}

#[derive(Debug, Clone)]
pub enum Change {
    Snapshot(Box<Fleet>),
    Rows(Rows),
}

/// Each replaces the row of the same name.
#[derive(Debug, Clone, Default)]
pub struct Rows {
    pub nodes: Vec<Node>,
    pub services: Vec<Service>,
    pub removed_services: Vec<ServiceName>,
    pub routes: Vec<(NodeName, Vec<Route>)>,
    pub alerts: Option<Vec<Alert>>,
    pub usages: Vec<v1::ComponentUsage>,
    pub traffic: Vec<v1::Traffic>,
    pub masters: Option<v1::MasterList>,
}

impl Fleet {
    pub(crate) fn starting(start: &v1::SnapshotStart) -> Self {
        let offset = start.now.parse().map(|there: Timestamp| there.duration_since(Timestamp::now()));
        Self {
            caller: start.caller.clone(),
            role: start.role.clone(),
            scope: start.services.clone(),
            clock_offset: offset.unwrap_or_default(),
            ..Self::default()
        }
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Snapshot(fleet) => *self = *fleet,
            Change::Rows(rows) => {
                self.nodes.extend(rows.nodes.into_iter().map(|node| (node.name.clone(), node)));
                self.services
                    .extend(rows.services.into_iter().map(|service| (service.name.clone(), service)));
                for name in &rows.removed_services {
                    self.services.remove(name);
                }
                self.routes.extend(rows.routes);
                for usage in &rows.usages {
                    self.measure(usage);
                }
                for traffic in rows.traffic {
                    match traffic.routes.is_empty() {
                        true => self.traffic.remove(&traffic.service),
                        false => self.traffic.insert(traffic.service.clone(), traffic),
                    };
                }
                if let Some(alerts) = rows.alerts {
                    self.alerts = alerts;
                }
                if let Some(masters) = rows.masters {
                    self.masters = masters;
                }
            }
        }
    }

    fn measure(&mut self, usage: &v1::ComponentUsage) {
        let placements =
            self.services.get_mut(usage.service.as_str()).into_iter().flat_map(|it| &mut it.placements);
        let mut components =
            placements.filter(|it| it.node.as_str() == usage.node).flat_map(|it| &mut it.components);
        if let Some(component) = components.find(|it| it.name.as_str() == usage.component) {
            (component.cpu_millicores, component.memory_bytes) = (usage.cpu_millicores, usage.memory_bytes);
        }
    }

    pub fn traffic_of(&self, route: &Route) -> Option<&v1::Traffic> {
        let service = self.traffic.get(route.service.as_ref().map_or("", ServiceName::as_str));
        let service = service.filter(|_| route.mode.whole_port().is_none())?;
        service.routes.iter().find(|it| it.hostname == route.hostname.as_str())
    }

    pub fn require_node(&self, name: &NodeName) -> anyhow::Result<()> {
        let hint = suggest(name.as_str(), self.nodes.keys().map(NodeName::as_str), "see `mcp node list`");
        anyhow::ensure!(self.nodes.contains_key(name), "{name} is not a node; {hint}");
        Ok(())
    }

    /// The master's time when this machine's is `local`.
    pub fn master_time(&self, local: Timestamp) -> Timestamp {
        local.saturating_add(self.clock_offset).unwrap_or(local)
    }

    /// Those on edges' public listeners, soonest expiry first. One that lacks its certificate comes before all.
    pub fn public_routes(&self) -> Vec<&Route> {
        let mut routes: Vec<_> = self.routes.values().flatten().filter(|route| route.public).collect();
        routes.sort_by_cached_key(|route| {
            (
                route.mode.whole_port().is_some(),
                route.expires(),
                &route.hostname,
                route.label(),
                &route.node,
                route.error.is_empty(),
            )
        });
        // A `udp` route has a socket for each of its edge's addresses.
        routes.dedup_by_key(|route| (route.label(), route.node.clone()));
        routes
    }
}

fn used(free: i64, total: i64) -> Option<f64> {
    (free > 0 && total > 0).then(|| (1.0 - free as f64 / total as f64).clamp(0.0, 1.0))
}

/// Each is a share from 0 to 1, or `None` if the node has not said.
impl Node {
    pub fn cpu_used(&self) -> Option<f64> {
        used(self.resources.cpu_free_millicores, self.resources.cpu_total_millicores)
    }

    pub fn memory_used(&self) -> Option<f64> {
        used(self.resources.memory_free_bytes, self.resources.memory_total_bytes)
    }

    pub fn disk_used(&self) -> Option<f64> {
        used(self.resources.disk_free_bytes, self.resources.disk_total_bytes)
    }
}

impl Service {
    pub fn components(&self) -> impl Iterator<Item = &Component> {
        self.placements.iter().flat_map(|placement| &placement.components)
    }

    pub fn running_operation(&self) -> Option<&Operation> {
        self.operation.as_ref().filter(|it| it.outcome == Outcome::Running).map(LatestOperation::get)
    }
}
