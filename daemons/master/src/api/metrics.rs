//! The fleet as Prometheus sees it.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
};

use mcp_chassis::metrics::{self, Page};
use mcp_proto::{
    node::NodeStatus,
    v1::{ComponentState, OperationKind, Outcome},
};
use tokio::sync::Mutex;

use crate::{model::fleet::Fleet, state::Master};

/// A service is in the first of these that any of its copies is in.
const SERVICE_STATES: [&str; 5] = ["unreachable", "unhealthy", "unknown", "running", "stopped"];

pub const LEADING: &str = "1 on the master that leads, which alone has the fleet's figures.";

pub async fn keep(master: &Master) -> Infallible {
    let operations = Mutex::new(master.read(Operations::from_now));
    let scrape = || async {
        let mut page = Page::new("mcp_master");
        page.gauge("leading", LEADING).add(&[], 1);
        master.read(|fleet| {
            add_nodes(&mut page, fleet);
            add_services(&mut page, fleet);
            add_upkeep(&mut page, fleet);
        });
        operations.lock().await.add_to(&mut page, master).await?;
        page.add_own_expiry(&master.config.server);
        Ok(page)
    };
    metrics::serve(&master.config.metrics, scrape).await
}

fn add_nodes(page: &mut Page, fleet: &Fleet) {
    let mut nodes = page.gauge("nodes", "Nodes, by state.");
    for state in NodeStatus::ALL {
        nodes.add(
            &[("state", state.as_str())],
            fleet.nodes.values().filter(|it| it.status() == *state).count(),
        );
    }
    let mut up = page.gauge("node_up", "1 if the node is healthy.");
    for (name, node) in &fleet.nodes {
        let labels = [("node", name.as_str()), ("role", node.record.role.as_str())];
        up.add(&labels, u8::from(node.status() == NodeStatus::Healthy));
    }
}

fn add_services(page: &mut Page, fleet: &Fleet) {
    let mut services = BTreeMap::from(SERVICE_STATES.map(|state| (state, 0)));
    let states = (0..).map_while(|number| ComponentState::try_from(number).ok()).map(|it| it.to_string());
    let mut components = BTreeMap::from_iter(states.chain(["unreachable".into()]).map(|state| (state, 0)));
    let mut restarts = page.counter("component_restarts_total", "Restarts since the component was deployed.");
    for view in fleet.service_views() {
        let copies = fleet.statuses(&view);
        let worst = SERVICE_STATES.into_iter().find(|state| copies.iter().any(|copy| copy.status == *state));
        *services.entry(worst.unwrap_or("unknown")).or_default() += 1;
        for copy in &view.placements {
            for component in &copy.components {
                let state = if copy.stale { "unreachable".into() } else { component.state().to_string() };
                *components.entry(state).or_default() += 1;
                let labels = [("service", &*view.name), ("component", &component.name), ("node", &copy.node)];
                restarts.add(&labels, component.restarts);
            }
        }
    }
    let mut family = page.gauge("services", "Services, by the state of their worst copy.");
    services.iter().for_each(|(state, count)| family.add(&[("state", state)], count));
    let mut family = page.gauge("components", "Components on all nodes, by state.");
    components.iter().for_each(|(state, count)| family.add(&[("state", state)], count));
}

fn add_upkeep(page: &mut Page, fleet: &Fleet) {
    let mut alerts = page.gauge("alert", "1 for each alert that is raised.");
    fleet
        .alerts
        .iter()
        .for_each(|alert| alerts.add(&[("kind", &alert.kind), ("subject", &alert.subject)], 1));

    let mut expiries =
        page.gauge("certificate_expiry_timestamp_seconds", "When a route's certificate expires.");
    for (name, node) in &fleet.nodes {
        // One name may be on several listeners.
        let mut soonest = BTreeMap::new();
        for route in &node.routing.routes {
            if let Some(expiry) = route.certificate.as_ref().and_then(metrics::expiry) {
                let known = soonest.entry(&route.hostname).or_insert(expiry);
                *known = expiry.min(*known);
            }
        }
        soonest
            .iter()
            .for_each(|(host, at)| expiries.add(&[("node", name.as_str()), ("hostname", host)], at));
    }

    let mut snapshots =
        page.gauge("snapshot_timestamp_seconds", "When a service's newest snapshot was taken.");
    for (service, taken) in &fleet.snapshots {
        if fleet.services.get(service).is_some_and(|record| record.deployed().next().is_some()) {
            snapshots.add(&[("service", service.as_str())], taken.as_second());
        }
    }
}

/// Counts stored operations as it finds them ended, so a scrape reads only what is new since the last.
struct Operations {
    newest: u64,
    unended: BTreeSet<u64>,
    ended: BTreeMap<(OperationKind, Outcome), u64>,
}

impl Operations {
    fn from_now(fleet: &Fleet) -> Self {
        let running = fleet.running_operations().map(|record| &record.operation);
        // A counter that first appears as 1 shows no increase, so each begins at 0.
        let kinds = (1..).map_while(|number| OperationKind::try_from(number).ok());
        let zeros = kinds.flat_map(|kind| [Outcome::Ok, Outcome::Failed].map(|outcome| ((kind, outcome), 0)));
        Self {
            newest: fleet.last_operation,
            unended: running.map(|it| it.id).collect(),
            ended: zeros.collect(),
        }
    }

    async fn add_to(&mut self, page: &mut Page, master: &Master) -> anyhow::Result<()> {
        let newest = master.read(|fleet| fleet.last_operation);
        self.unended.extend(std::mem::replace(&mut self.newest, newest) + 1..=newest);
        for id in self.unended.clone() {
            match master.database().operation(id).await? {
                Some(operation) if operation.is_running() => continue,
                Some(ended) => *self.ended.entry((ended.kind(), ended.outcome())).or_default() += 1,
                None => {}
            }
            self.unended.remove(&id);
        }
        page.gauge("running_operations", "Operations under way.").add(&[], self.unended.len());
        let mut ended =
            page.counter("operations_total", "Operations that have ended since the master started.");
        for ((kind, outcome), count) in &self.ended {
            ended.add(&[("kind", &kind.to_string()), ("outcome", &outcome.to_string())], count);
        }
        Ok(())
    }
}
