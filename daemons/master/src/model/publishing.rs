//! What a service publishes: its names, and its routes on the edges. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
};

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    names::{Hostname, NodeName, ServiceName, or_empty},
    publication::{Content, PublicPort, PublicRoute, Publication},
    spec::{PathPrefix, Route, ServiceSpec},
    store::NodeAddresses,
    v1::ComponentState,
};

use crate::model::{
    fleet::Fleet,
    node::{Link, NodeState},
};

/// By hostname.
pub type Edges = BTreeMap<Hostname, BTreeSet<NodeName>>;

/// Whether each of its `tcp` and `udp` routes has a healthy component behind it there.
fn takes_ports(node: &NodeState, spec: &ServiceSpec) -> bool {
    let seen = node
        .reports
        .get(&spec.name)
        .and_then(|report| report.info.as_ref())
        .filter(|_| node.link == Link::Up);
    spec.routes().filter(|(_, route)| route.mode.whole_port().is_some()).all(|(component, _)| {
        let mut seen = seen.iter().flat_map(|info| &info.components);
        seen.any(|it| it.name == component.name.as_str() && it.state() == ComponentState::Running)
    })
}

impl Fleet {
    pub fn published(&self, service: &ServiceName) -> Content {
        self.publications.get(service).map(|publication| publication.content.clone()).unwrap_or_default()
    }

    /// Those that have the name now, for this service or else for one that shares it.
    pub fn present_edges(&self, service: &ServiceName, hostname: &Hostname) -> BTreeSet<NodeName> {
        let all = self.publications.get(service).into_iter().chain(self.publications.values());
        all.map(|it| it.content.edges_of(hostname)).find(|edges| !edges.is_empty()).unwrap_or_default()
    }

    fn publish_route(
        &self,
        service: &ServiceName,
        route: &Route,
        edges: &Edges,
        content: &mut Content,
    ) -> Result<(), Refusal> {
        let edges_of = |hostname: &Hostname| match edges.get(hostname) {
            Some(chosen) => Ok(chosen.clone()),
            None => self.choose_edges(&BTreeSet::new(), self.present_edges(service, hostname)),
        };
        if let Some((protocol, public_port)) = route.edge_port() {
            let before = self.publications.get(service).into_iter().flat_map(|it| &it.content.public_ports);
            let present = before
                .filter(|it| (it.protocol, it.public_port) == (protocol, public_port))
                .map(|it| it.edge.clone());
            let edges = route
                .hostname
                .as_ref()
                .map_or_else(|| self.choose_edges(&BTreeSet::new(), present.collect()), edges_of)?;
            let known = |edge: &NodeName| {
                self.publications
                    .get(service)?
                    .content
                    .public_ports
                    .iter()
                    .find(|it| it.edge == *edge)?
                    .edge_address
            };
            content.public_ports.extend(edges.into_iter().map(|edge| PublicPort {
                edge_address: self.nodes.get(&edge).and_then(|node| node.ip).or_else(|| known(&edge)),
                edge,
                protocol,
                public_port,
                port: route.port,
                proxy_protocol: route.proxy_protocol,
                hostname: route.hostname.clone(),
            }));
        }
        for hostname in route.names() {
            let redirect_to = route.hostname.clone().filter(|own| own != hostname);
            let is_served = redirect_to.is_none();
            content.public_routes.extend(edges_of(hostname)?.into_iter().map(|edge| PublicRoute {
                hostname: hostname.clone(),
                path: if is_served { route.rules.path.clone() } else { PathPrefix::default() },
                edge,
                port: if is_served { route.port } else { 443 },
                redirect_to: redirect_to.clone(),
                rate_limit: route.rules.rate_limit.filter(|_| is_served),
            }));
        }
        Ok(())
    }

    /// What the service should publish as it is placed now. A public name keeps its edges unless `edges`
    /// has others for it.
    pub fn wanted_content(&self, service: &ServiceName, edges: &Edges) -> Result<Content, Refusal> {
        let (mut content, zone) = (Content::default(), &self.policy.zone);
        let placed =
            Vec::from_iter(self.services.get(service).into_iter().flat_map(|record| record.deployed()));
        for (name, spec) in
            placed.iter().filter_map(|(name, assignment)| Some((*name, assignment.spec.as_ref()?)))
        {
            let node = self.nodes.get(name);
            content.addresses.extend(node.and_then(|node| node.ip));
            content.unready.extend(node.filter(|node| !takes_ports(node, spec)).and_then(|node| node.ip));
            content.nodes.insert(name.clone());
            let served = spec.served_names(zone).into_iter().map(|it| it.hostname);
            content.names.extend(served.filter(|it| it.is_within(zone)).chain([zone.of_service(service)]));
            content.verifiers.extend(spec.routes().filter_map(|(_, route)| route.rules.forward_auth.clone()));
        }
        // An edge has one route for a name and path, whichever revisions its copies run.
        let mut newest_first = placed;
        newest_first.sort_by_key(|(_, assignment)| std::cmp::Reverse(assignment.revision));
        if let Some(spec) = newest_first.first().and_then(|(_, assignment)| assignment.spec.as_ref()) {
            for (_, route) in spec.routes().filter(|(_, route)| route.public) {
                self.publish_route(service, route, edges, &mut content)?;
            }
            content.is_in_maintenance =
                self.publications.get(service).is_some_and(|it| it.content.is_in_maintenance);
        }
        if content.unready == content.addresses {
            content.unready = Default::default();
        }
        // One copy whose node has been away since the master started must not keep the others unpublished.
        match content.nodes.first().filter(|_| content.addresses.is_empty()) {
            Some(name) => Err(Refusal::unmet(format!("the address of {name} is not known"))),
            None => Ok(content),
        }
    }

    /// Less the public routes and ports by which an edge would reach a route that is private in `spec`.
    pub fn without_exposure(&self, mut content: Content, spec: &ServiceSpec) -> Content {
        let private =
            Vec::from_iter(spec.served_names(&self.policy.zone).into_iter().filter(|it| !it.route.public));
        content.public_routes.retain(|public| {
            !private.iter().any(|it| {
                it.route.port == public.port
                    && it.hostname.overlaps(&public.hostname)
                    && public.redirect_to.is_none()
            })
        });
        content.public_ports.retain(|public| {
            let mut there = spec
                .routes()
                .filter(|(_, it)| (it.mode.protocol(), it.port) == (public.protocol, public.port));
            there.all(|(_, route)| route.edge_port().is_some())
        });
        content
    }

    pub fn node_addresses(&self) -> NodeAddresses {
        NodeAddresses {
            addresses: self.nodes.iter().map(|(name, node)| (name.to_string(), or_empty(node.ip))).collect(),
        }
    }

    pub fn node_addresses_digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.nodes.iter().for_each(|(name, node)| (name, node.ip).hash(&mut hasher));
        hasher.finish()
    }

    pub fn publication(&self, service: &ServiceName, content: Content, now: Timestamp) -> Publication {
        let generation = (self.last_publication + 1).max(now.as_millisecond().unsigned_abs());
        Publication { service: service.clone(), generation, content, is_purged: false }
    }
}
