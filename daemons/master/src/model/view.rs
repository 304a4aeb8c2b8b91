//! The fleet as clients see it. Every read is answered from here, so a dead node delays no one.

use std::collections::BTreeSet;

use jiff::Timestamp;
use mcp_proto::{
    assignment::Assignment,
    names::{ServiceName, or_empty},
    publication::Publication,
    release::{self, Release},
    spec::{Replicas, RouteMode},
    v1::{
        self, AlertList, ComponentInfo, ComponentState, ComponentUsage, EdgeRouteStatus, FleetUpdate,
        NodeInfo, NodeProblem, NodeRoutes, PlacementView, RouteView, ServiceStatus, ServiceView,
    },
};

use super::{
    fleet::{Fleet, Touched, running_components},
    node::{Link, NodeState},
    records::ServiceRecord,
};

pub fn time(time: Timestamp) -> String {
    format!("{time:.3}")
}

fn count(number: usize) -> i32 {
    number.try_into().unwrap_or(i32::MAX)
}

/// What is known of components that their node has said nothing about.
fn unheard_of(assignment: &Assignment) -> Vec<ComponentInfo> {
    let specs = assignment.spec.iter().flat_map(|spec| &spec.components);
    let info = specs.map(|spec| ComponentInfo {
        name: spec.name.to_string(),
        image: or_empty(spec.image.as_ref()),
        version: spec.version(),
        active: assignment.wants_running(&spec.name),
        ..ComponentInfo::default()
    });
    info.collect()
}

/// A node's build is known only once it has been watched.
fn is_behind(node: &NodeState) -> bool {
    let build = if node.link == Link::Up { release::own_build() } else { String::new() };
    let master = Release { version: mcp_proto::VERSION, arch: release::architecture(), build: &build };
    Release { version: &node.record.version, arch: &node.record.arch, build: &node.build }.is_behind(master)
}

impl Fleet {
    pub fn node_info(&self, node: &NodeState) -> NodeInfo {
        let record = &node.record;
        let is_deployed = |service: &&ServiceName| {
            self.placement(service, &record.name).is_some_and(|it| it.spec.is_some())
        };
        NodeInfo {
            name: record.name.to_string(),
            role: record.role.to_string(),
            address: or_empty(node.address_in_use.as_ref().or(record.addresses.first())),
            addresses: record.addresses.iter().map(ToString::to_string).collect(),
            arch: record.arch.clone(),
            status: node.status().to_string(),
            containers: count(node.reports.values().map(running_components).sum()),
            last_heartbeat: or_empty(record.last_heartbeat.map(time)),
            services: count(node.placed.iter().filter(is_deployed).count()),
            version: record.version.clone(),
            resources: node.resources,
            draining: record.is_draining,
            problem: match &node.link {
                Link::Down { why, .. } => why.clone(),
                Link::Up | Link::Untried => NodeProblem::summary(node.ailments()),
            },
            problems: node.ailments().to_vec(),
            peers: node.links().to_vec(),
            build: node.build.clone(),
            behind: is_behind(node),
            labels: record.labels.own.clone().into_iter().chain(record.labels.given.clone()).collect(),
        }
    }

    pub fn node_infos(&self) -> Vec<NodeInfo> {
        self.nodes.values().map(|node| self.node_info(node)).collect()
    }

    fn placement_view(&self, service: &ServiceName, node: &NodeState) -> Option<PlacementView> {
        let placement = self.placement(service, &node.record.name);
        let removing = placement.is_some_and(|it| it.spec.is_none() && !node.has_settled(it));
        if !node.runs(service) && !removing && placement.is_none_or(|it| it.spec.is_none()) {
            return None;
        }
        let info = node.reports.get(service).and_then(|report| report.info.as_ref());
        let reported = info.map(|info| info.components.clone()).filter(|components| !components.is_empty());
        Some(PlacementView {
            node: node.record.name.to_string(),
            components: reported.or_else(|| placement.map(unheard_of)).unwrap_or_default(),
            stale: node.link != Link::Up,
            seen_at: match node.link {
                Link::Down { last_heard, .. } => or_empty(last_heard.map(time)),
                Link::Up | Link::Untried => String::new(),
            },
            removing,
            drifted: self.has_drifted(service, node),
        })
    }

    /// `None` if nothing of it is on any node, and nothing is being done about that.
    pub fn service_view(&self, name: &ServiceName) -> Option<ServiceView> {
        let placements: Vec<_> =
            self.nodes_concerned(name).filter_map(|node| self.placement_view(name, node)).collect();
        if placements.is_empty() && self.running_operation(name).is_none() {
            return None;
        }
        let record = self.services.get(name).filter(|record| !record.placements.is_empty());
        let reported = || self.nodes.get(self.node_of(name)?)?.reports.get(name)?.info.as_ref();
        Some(ServiceView {
            name: name.to_string(),
            comment: or_empty(record.map(|it| &it.spec.comment).or_else(|| Some(&reported()?.comment))),
            tier: or_empty(record.map(|record| record.spec.tier)),
            revision: record.map_or(0, |record| record.revision),
            placements,
            operation: self.latest_operation(name),
            spec_digest: or_empty(record.and(self.digests.get(name))),
            replicas: record.map_or(0, |record| match record.spec.replicas {
                Replicas::Count(count) => count,
                Replicas::All => record.deployed().count() as u32,
            }),
            backup: record
                .filter(|it| it.spec.keeps_data())
                .map(|_| self.backups.get(name).map(Into::into).unwrap_or_default()),
            snapshot_at: or_empty(self.snapshots.get(name).copied().map(time)),
            outdated_secrets: record.map(|record| self.outdated_secrets(record)).unwrap_or_default(),
            in_maintenance: self.publications.get(name).is_some_and(|it| it.content.is_in_maintenance),
            rolled_back: record.is_some_and(|record| record.is_rolled_back),
        })
    }

    pub fn service_views(&self) -> Vec<ServiceView> {
        self.service_names().into_iter().filter_map(|name| self.service_view(name)).collect()
    }

    /// What the node says that it serves, and the public routes that it has yet to take.
    pub fn route_views(&self, node: &NodeState) -> Vec<RouteView> {
        let mut routes = node.routing.routes.clone();
        let edge = &node.record.name;
        let taken = BTreeSet::from_iter(
            node.public_routes().map(|it| (&*it.service, &*it.mode, &*it.hostname, &*it.path)),
        );
        let own = self.policy.zone.of_node(edge);
        for Publication { service, content, .. } in
            self.on_edges.iter().filter_map(|it| self.publications.get(it))
        {
            let by_name = content
                .public_routes
                .iter()
                .filter(|it| it.edge == *edge)
                .map(|it| (RouteMode::L7, &it.hostname, it.path.as_str()));
            let by_port = content
                .public_ports
                .iter()
                .filter(|it| it.edge == *edge)
                .map(|it| (it.protocol.into(), it.hostname.as_ref().unwrap_or(&own), ""));
            let missing = by_name.chain(by_port).filter(|(mode, hostname, path)| {
                !taken.contains(&(service.as_str(), mode.as_str(), hostname.as_str(), *path))
            });
            routes.extend(missing.map(|(mode, hostname, path)| RouteView {
                hostname: hostname.to_string(),
                path: path.into(),
                service: service.to_string(),
                public: true,
                mode: mode.to_string(),
                error: format!("{edge} has not confirmed this route"),
                ..RouteView::default()
            }));
        }
        routes
    }

    pub fn node_routes(&self, node: &NodeState) -> NodeRoutes {
        NodeRoutes {
            node: node.record.name.to_string(),
            routes: self.route_views(node),
            stale: node.link != Link::Up,
        }
    }

    /// One for each placement.
    pub fn statuses(&self, view: &ServiceView) -> Vec<ServiceStatus> {
        let routes =
            self.publications.get(view.name.as_str()).into_iter().flat_map(|it| &it.content.public_routes);
        let edge_routes: Vec<_> = routes
            .map(|route| {
                let hostname = &route.hostname;
                let mut served = self.nodes.get(&route.edge).into_iter().flat_map(NodeState::public_routes);
                let certificate = served
                    .find_map(|it| it.certificate.as_ref().filter(|_| it.hostname == hostname.as_str()));
                let cert_expires = or_empty(certificate.map(|certificate| &certificate.not_after));
                EdgeRouteStatus {
                    hostname: hostname.to_string(),
                    edge_node: route.edge.to_string(),
                    cert_expires,
                }
            })
            .collect();
        let status = |placement: &PlacementView| ServiceStatus {
            name: view.name.clone(),
            node: placement.node.clone(),
            tier: view.tier.clone(),
            status: summary(placement).into(),
            edge_routes: edge_routes.clone(),
        };
        view.placements.iter().map(status).collect()
    }

    pub fn stored_definitions(&self) -> Vec<v1::StoredDefinition> {
        let stored = |record: &ServiceRecord| v1::StoredDefinition {
            service: record.name.to_string(),
            revision: record.revision,
            spec_digest: record.spec.digest(),
            deployed: record.deployed().next().is_some(),
            rolled_back: record.is_rolled_back,
            data_nodes: record.data_nodes.iter().map(ToString::to_string).collect(),
            outdated_secrets: self.outdated_secrets(record),
        };
        self.services.values().map(stored).collect()
    }

    pub fn delta(&self, touched: &Touched) -> FleetUpdate {
        let nodes = touched.nodes.iter().filter_map(|name| self.nodes.get(name));
        let mut update =
            FleetUpdate { nodes: nodes.map(|node| self.node_info(node)).collect(), ..Default::default() };
        update.routes = touched
            .routes
            .iter()
            .filter_map(|name| self.nodes.get(name))
            .map(|node| self.node_routes(node))
            .collect();
        update.alerts = touched.alerts.then(|| AlertList { alerts: self.alerts.clone() });
        update.masters = touched.masters.then(|| self.master_list());
        for (service, node) in &touched.figures {
            let info = self.nodes.get(node).and_then(|node| node.reports.get(service)?.info.as_ref());
            update.usages.extend(info.into_iter().flat_map(|info| &info.components).map(|it| {
                ComponentUsage {
                    service: service.to_string(),
                    node: node.to_string(),
                    component: it.name.clone(),
                    cpu_millicores: it.cpu_millicores,
                    memory_bytes: it.memory_bytes,
                }
            }));
        }
        let traffic = |service: &String| {
            self.traffic
                .get(service)
                .cloned()
                .unwrap_or_else(|| v1::Traffic { service: service.clone(), ..Default::default() })
        };
        update.traffic = touched.traffic.iter().map(traffic).collect();
        self.add_rows(&touched.services, &mut update);
        update
    }

    /// Adds these services as they are now, or as removed.
    pub fn add_rows(&self, services: &BTreeSet<ServiceName>, update: &mut FleetUpdate) {
        for name in services {
            match self.service_view(name) {
                Some(view) => update.services.push(view),
                None => update.removed_services.push(name.to_string()),
            }
        }
    }
}

fn summary(placement: &PlacementView) -> &'static str {
    let states = || placement.components.iter().map(ComponentInfo::state);
    let is_as_wished = |state| {
        matches!(
            state,
            ComponentState::Running
                | ComponentState::Waiting
                | ComponentState::Stopped
                | ComponentState::Exited
        )
    };
    if placement.stale {
        "unreachable"
    } else if placement.components.is_empty() || states().any(|state| state == ComponentState::Unknown) {
        "unknown"
    } else if !states().all(is_as_wished) {
        "unhealthy"
    } else if states().any(|state| matches!(state, ComponentState::Running | ComponentState::Waiting)) {
        "running"
    } else {
        "stopped"
    }
}

#[cfg(test)]
mod tests {
    use mcp_proto::internal::NodeUpdate;

    use super::*;
    use crate::testing::{fleet, spec};

    #[test]
    fn figures_alone_are_told_later_and_without_their_service() {
        let mut fleet = fleet(&["oak"]);
        fleet.hear("oak", "wiki", 1, ComponentState::Running);
        let mut report = fleet.nodes["oak"].reports["wiki"].clone();
        report.info.as_mut().unwrap().components[0].memory_bytes = Some(7);
        fleet.take_touched();
        let update = NodeUpdate { usages: vec![report.usage()], ..Default::default() };
        fleet.absorb(&"oak".parse().unwrap(), update);
        assert!(fleet.take_touched().is_empty());
        fleet.tell_figures();
        let touched = fleet.take_touched();
        let told = fleet.delta(&touched);
        assert_eq!((told.services.len(), told.usages[0].memory_bytes), (0, Some(7)));
    }

    #[test]
    fn figures_and_reports_that_cross_leave_the_newer() {
        let (mut fleet, oak) = (fleet(&["oak"]), "oak".parse().unwrap());
        fleet.hear("oak", "wiki", 1, ComponentState::Running);
        let first = fleet.nodes["oak"].reports["wiki"].clone();
        let report = |sequence, memory| {
            let mut report = first.clone();
            report.sequence += sequence;
            report.info.as_mut().unwrap().components[0].memory_bytes = Some(memory);
            report
        };
        let figures = |sequence, memory| NodeUpdate {
            usages: vec![report(sequence, memory).usage()],
            ..Default::default()
        };
        let memory = |fleet: &Fleet| fleet.service_views()[0].placements[0].components[0].memory_bytes;
        fleet.report(&oak, report(2, 20));
        fleet.absorb(&oak, figures(1, 10));
        assert_eq!(memory(&fleet), Some(20));
        fleet.absorb(&oak, figures(3, 30));
        fleet.report(&oak, report(2, 20));
        assert_eq!(memory(&fleet), Some(30));
    }

    #[test]
    fn a_service_is_running_only_while_its_node_says_so() {
        let mut fleet = fleet(&["oak"]);
        let status = |fleet: &Fleet| fleet.statuses(&fleet.service_views()[0]).remove(0).status;
        fleet.deploy(spec("wiki", ""));
        assert_eq!(status(&fleet), "unknown");
        fleet.hear("oak", "wiki", 1, ComponentState::Running);
        assert_eq!(status(&fleet), "running");
        fleet.hear("oak", "wiki", 1, ComponentState::Restarting);
        assert_eq!(status(&fleet), "unhealthy");
        fleet.hear("oak", "wiki", 1, ComponentState::Running);
        fleet.lose("oak");
        assert_eq!(status(&fleet), "unreachable");
    }
}
