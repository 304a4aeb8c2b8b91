//! The fleet's rows, from the messages that carry them.

use mcp_proto::{names::NodeName, v1};

use super::{Alert, Component, Event, Node, Placement, Rows, Service};
use crate::actions::routes::Route;

/// A row whose name is not valid can only come from a broken master, and is left out.
impl From<v1::FleetUpdate> for Rows {
    fn from(update: v1::FleetUpdate) -> Self {
        let routes = |wire: v1::NodeRoutes| {
            let node: NodeName = wire.node.parse().ok()?;
            let routes = wire
                .routes
                .into_iter()
                .filter_map(|route| Route::from_wire(route, &node, wire.stale))
                .collect();
            Some((node, routes))
        };
        Self {
            nodes: update.nodes.into_iter().filter_map(node).collect(),
            services: update.services.into_iter().filter_map(service).collect(),
            removed_services: update.removed_services.iter().filter_map(|name| name.parse().ok()).collect(),
            routes: update.routes.into_iter().filter_map(routes).collect(),
            usages: update.usages,
            traffic: update.traffic,
            masters: update.masters,
            alerts: update.alerts.map(|list| list.alerts.into_iter().map(Alert::from).collect()),
        }
    }
}

fn node(wire: v1::NodeInfo) -> Option<Node> {
    Some(Node {
        name: wire.name.parse().ok()?,
        role: wire.role.parse().unwrap_or_default(),
        status: wire.status.parse().unwrap_or_default(),
        last_heartbeat: wire.last_heartbeat.parse().ok(),
        resources: wire.resources.unwrap_or_default(),
        address: wire.address,
        arch: wire.arch,
        version: wire.version,
        containers: wire.containers,
        services: wire.services,
        problem: wire.problem,
        problems: wire.problems,
        draining: wire.draining,
        labels: wire.labels,
        peers: wire.peers,
        build: wire.build,
        behind: wire.behind,
    })
}

/// A decoded list has room for four, and most have one. In a large fleet that room would be a quarter of the memory.
fn exactly<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.shrink_to_fit();
    items
}

fn service(wire: v1::ServiceView) -> Option<Service> {
    Some(Service {
        name: wire.name.parse().ok()?,
        placements: exactly(wire.placements.into_iter().filter_map(placement)),
        comment: wire.comment,
        tier: wire.tier.into(),
        revision: wire.revision,
        spec_digest: wire.spec_digest.into(),
        operation: wire.operation.map(Into::into),
        replicas: wire.replicas,
        outdated_secrets: wire.outdated_secrets,
        rolled_back: wire.rolled_back,
        in_maintenance: wire.in_maintenance,
        snapshot_at: wire.snapshot_at.parse().ok(),
        backup: wire.backup.map(Box::new),
    })
}

fn placement(wire: v1::PlacementView) -> Option<Placement> {
    Some(Placement {
        node: wire.node.parse().ok()?,
        components: exactly(wire.components.into_iter().filter_map(component)),
        seen_at: wire.seen_at.parse().ok(),
        stale: wire.stale,
        removing: wire.removing,
        drifted: wire.drifted,
    })
}

fn component(wire: v1::ComponentInfo) -> Option<Component> {
    Some(Component {
        name: wire.name.parse().ok()?,
        state: wire.state(),
        started_at: wire.started_at.parse().ok(),
        image: wire.image,
        version: wire.version.into(),
        detail: wire.detail,
        active: wire.active,
        restarts: wire.restarts,
        unstable: wire.unstable,
        healthy: wire.healthy,
        unhealthy: wire.unhealthy,
        instance: wire.instance,
        job: wire.job,
        cpu_millicores: wire.cpu_millicores,
        memory_bytes: wire.memory_bytes,
        memory_limit_bytes: Some(wire.memory_limit_bytes).filter(|limit| *limit > 0),
    })
}

impl From<v1::Alert> for Alert {
    fn from(wire: v1::Alert) -> Self {
        Self {
            silenced_until: wire.silenced_until.parse().ok(),
            since: wire.since.parse().ok(),
            service: wire.service.parse().ok(),
            node: wire.node.parse().ok(),
            kind: wire.kind,
            subject: wire.subject,
            text: wire.text,
        }
    }
}

impl From<v1::Event> for Event {
    fn from(wire: v1::Event) -> Self {
        Self {
            id: wire.id,
            time: wire.time.parse().unwrap_or_default(),
            severity: wire.severity(),
            service: wire.service.parse().ok(),
            node: wire.node.parse().ok(),
            kind: wire.kind,
            caller: wire.caller,
            text: wire.text,
        }
    }
}
