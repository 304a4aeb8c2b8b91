//! Who may have which name, which node is an edge, and what a service publishes. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    dial::Peer,
    names::{Hostname, NodeName, ServiceName},
    node::NodeRole,
    publication::{Content, PublicRoute, Publication},
    spec::{RouteMode, ServiceSpec},
    text::suggest,
    v1::RouteView,
};

use crate::model::{fleet::Fleet, node::NodeState};

#[derive(Debug, Clone)]
pub struct Policy {
    pub zone: Hostname,
    /// Empty: any.
    pub allowed_domains: Vec<Hostname>,
    pub default_edge: Option<NodeName>,
    pub master_hosts: Vec<String>,
    /// The share of errors at which a service is failing.
    pub error_rate: f64,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            zone: Hostname::default_zone(),
            allowed_domains: Vec::new(),
            default_edge: None,
            master_hosts: Vec::new(),
            error_rate: mcp_proto::traffic::DEFAULT_ERROR_RATE,
        }
    }
}

impl Policy {
    pub fn check_public(&self, hostname: &Hostname) -> Result<(), Refusal> {
        if hostname.is_within(&self.zone) {
            return Err(Refusal::unmet(format!("{hostname} is in the internal zone, so it can't be public")));
        }
        if self.allowed_domains.is_empty()
            || self.allowed_domains.iter().any(|domain| hostname.is_within(domain))
        {
            return Ok(());
        }
        let allowed: Vec<_> = self.allowed_domains.iter().map(Hostname::as_str).collect();
        Err(Refusal::unmet(format!(
            "{hostname} is outside the master's [edge] allowed_domains ({}); change one of the two",
            allowed.join(", ")
        )))
    }
}

impl NodeState {
    pub fn public_routes(&self) -> impl Iterator<Item = &RouteView> {
        self.routing.routes.iter().filter(|route| route.public)
    }

    /// The addresses that a public name may have if it is to lead here.
    pub fn public_addresses(&self) -> BTreeSet<IpAddr> {
        self.routing.public_addresses.iter().filter_map(|address| address.parse().ok()).collect()
    }
}

impl Fleet {
    /// The default one first. With no edge node, the master node is the edge.
    pub fn edges(&self) -> Result<Vec<&NodeState>, Refusal> {
        let with_role = |role| Vec::from_iter(self.nodes.values().filter(|node| node.record.role == role));
        let mut edges = Some(with_role(NodeRole::Edge))
            .filter(|edges| !edges.is_empty())
            .unwrap_or_else(|| with_role(NodeRole::Master));
        if let Some(name) = &self.policy.default_edge {
            let default = self.nodes.get(name).ok_or_else(|| {
                let hint =
                    suggest(name.as_str(), self.nodes.keys().map(NodeName::as_str), "see `mcp node list`");
                Refusal::unmet(format!("[edge] default_node is {name}, which is not a node; {hint}"))
            })?;
            edges.retain(|edge| edge.record.name != *name);
            edges.insert(0, default);
        }
        if edges.is_empty() {
            return Err(Refusal::unmet("a public route needs a node with the role edge or master"));
        }
        Ok(edges)
    }

    /// The edge that the name resolves to, else the one that it is on, else the default one.
    pub fn choose_edge(
        &self,
        resolved: &BTreeSet<IpAddr>,
        present: Option<&NodeName>,
    ) -> Result<NodeName, Refusal> {
        let edges = self.edges()?.into_iter();
        let rank = |edge: &&NodeState| {
            (edge.public_addresses().is_disjoint(resolved), Some(&edge.record.name) != present)
        };
        edges
            .min_by_key(rank)
            .map(|edge| edge.record.name.clone())
            .ok_or_else(|| Refusal::unmet("there is no edge"))
    }

    /// With the port of the edge that the name is on, else that of the default one.
    pub fn public_url(&self, service: &ServiceName, hostname: &Hostname) -> String {
        let route = self.publications.get(service).and_then(|it| it.content.public_routes.get(hostname));
        let edge =
            route.and_then(|it| self.nodes.get(&it.edge)).or_else(|| self.edges().ok()?.first().copied());
        let port = edge.and_then(|edge| edge.routing.public_port.try_into().ok());
        hostname.https_url(port.filter(|port| *port != 0))
    }

    /// The service that has the name, is about to get it, or has yet to give it up.
    pub fn owner_of(&self, hostname: &Hostname, other_than: Option<&ServiceName>) -> Option<&ServiceName> {
        let zone = &self.policy.zone;
        let has_it = |spec: &ServiceSpec| {
            let names_it = spec.routes().any(|(_, route)| route.hostname.as_ref() == Some(hostname));
            names_it || (spec.routes().next().is_some() && zone.of_service(&spec.name) == *hostname)
        };
        let placed = self.services.values().flat_map(|record| record.placements.values());
        let arriving = self.trials().map(|(_, trial)| &trial.assignment);
        let by_spec =
            placed.chain(arriving).filter(|it| it.spec.as_deref().is_some_and(has_it)).map(|it| &it.service);
        let published =
            self.publications.values().filter(|it| it.content.public_routes.contains_key(hostname));
        by_spec.chain(published.map(|it| &it.service)).find(|owner| Some(*owner) != other_than)
    }

    /// The edge that says that it has the name, and the service that it says it is of.
    pub fn edge_serving(&self, hostname: &Hostname) -> Option<(&NodeName, &RouteView)> {
        self.nodes.iter().find_map(|(name, node)| {
            Some((name, node.public_routes().find(|it| it.hostname == hostname.as_str())?))
        })
    }

    /// A certificate for such a name would pass for a daemon's.
    fn is_a_daemons(&self, hostname: &Hostname) -> bool {
        let of_nodes = self.nodes.values().filter_map(|node| Some(node.record.addresses.first()?.host()));
        let mut hosts = of_nodes.chain(self.policy.master_hosts.iter().cloned());
        Peer::is_daemons_name(hostname.as_str()) || hosts.any(|host| host.parse().as_ref() == Ok(hostname))
    }

    pub fn check_names(&self, spec: &ServiceSpec) -> Result<(), Refusal> {
        let taken = |hostname, by: &dyn std::fmt::Display| {
            Err(Refusal::taken(format!(
                "{hostname} belongs to {by}; free it there, or choose another `hostname`"
            )))
        };
        for served in spec.served_names(&self.policy.zone) {
            if self.is_a_daemons(&served.hostname) {
                return taken(served.hostname, &"one of the fleet's own daemons");
            }
            if let Some(owner) = self.owner_of(&served.hostname, Some(&spec.name)) {
                return taken(served.hostname, &format_args!("the service {owner}"));
            }
        }
        for (hostname, _) in spec.public_names() {
            self.policy.check_public(hostname)?;
            self.edges()?;
            // The master may have lost its record of a service that an edge still publishes.
            match self.edge_serving(hostname) {
                Some((edge, route)) if route.service.is_empty() => {
                    return taken(
                        hostname.clone(),
                        &format_args!("a route that was set up by hand on {edge}"),
                    );
                }
                Some((_, route))
                    if route.service != spec.name.as_str()
                        && !self.publications.contains_key(&*route.service) =>
                {
                    return taken(hostname.clone(), &format_args!("the service {}", route.service));
                }
                Some(_) | None => {}
            }
        }
        Ok(())
    }

    /// A node gets certificates only for names that it serves. `None` is an edge's client certificate.
    pub fn may_certify(&self, name: &NodeName, hostname: Option<&Hostname>) -> bool {
        let Some(node) = self.nodes.get(name) else { return false };
        let routes = || self.publications.values().flat_map(|publication| &publication.content.public_routes);
        let is_edge = self.edges().is_ok_and(|edges| edges.iter().any(|edge| edge.record.name == *name));
        let Some(hostname) = hostname else {
            return is_edge || routes().any(|(_, route)| route.edge == *name);
        };

        let served = self.specs_on(node).flat_map(|spec| spec.served_names(&self.policy.zone));
        let runs_it = served.into_iter().any(|it| it.hostname == *hostname && it.route.mode == RouteMode::L7);
        let publishes_it = routes().any(|(public, route)| public == hostname && route.edge == *name);
        // For a route set up by hand, any public name that is nobody else's.
        let is_free = || {
            self.policy.check_public(hostname).is_ok()
                && !self.is_a_daemons(hostname)
                && self.owner_of(hostname, None).is_none()
                && self.edge_serving(hostname).is_none_or(|(edge, _)| edge == name)
        };
        runs_it || publishes_it || (is_edge && is_free())
    }

    pub fn published(&self, service: &ServiceName) -> Content {
        self.publications.get(service).map(|publication| publication.content.clone()).unwrap_or_default()
    }

    /// What the service should publish as it is placed now. A public name keeps its edge unless `edges`
    /// has another for it.
    pub fn wanted_content(
        &self,
        service: &ServiceName,
        edges: &BTreeMap<Hostname, NodeName>,
    ) -> Result<Content, Refusal> {
        let (mut content, published) = (Content::default(), self.published(service));
        let zone = &self.policy.zone;
        for (name, assignment) in self.services.get(service).into_iter().flat_map(|record| record.deployed())
        {
            let Some(spec) = assignment.spec.as_ref().filter(|spec| spec.routes().next().is_some()) else {
                continue;
            };
            content.addresses.extend(self.nodes.get(name).and_then(|node| node.ip));
            content.nodes.insert(name.clone());
            content.names.extend(
                spec.served_names(zone).into_iter().map(|it| it.hostname).filter(|it| it.is_within(zone)),
            );
            for (hostname, port) in spec.public_names() {
                let edge = match edges.get(hostname).or(published
                    .public_routes
                    .get(hostname)
                    .map(|route| &route.edge)
                    .filter(|edge| self.nodes.contains_key(*edge)))
                {
                    Some(edge) => edge.clone(),
                    None => {
                        self.choose_edge(&BTreeSet::new(), self.edge_serving(hostname).map(|(edge, _)| edge))?
                    }
                };
                content.public_routes.insert(hostname.clone(), PublicRoute { edge, port });
            }
        }
        // One copy whose node has been away since the master started must not keep the others unpublished.
        match content.nodes.first().filter(|_| content.addresses.is_empty()) {
            Some(name) => Err(Refusal::unmet(format!("the address of {name} is not known"))),
            None => Ok(content),
        }
    }

    pub fn publication(&self, service: &ServiceName, content: Content, now: Timestamp) -> Publication {
        let generation = (self.last_publication + 1).max(now.as_millisecond().unsigned_abs());
        Publication { service: service.clone(), generation, content, is_purged: false }
    }
}

#[cfg(test)]
mod tests {
    use mcp_proto::assignment::Change;

    use super::*;
    use crate::testing::{fleet, spec};

    fn public(service: &str, hostname: &str) -> ServiceSpec {
        spec(
            service,
            &format!("routes = [{{ port = 8443, mode = 'l7', hostname = '{hostname}', public = true }}]"),
        )
    }

    fn host(name: &str) -> Hostname {
        name.parse().unwrap()
    }

    #[test]
    fn allowed_domains_match_whole_labels_without_case_and_none_allows_any() {
        let mut fleet = fleet(&["master"]);
        assert!(fleet.check_names(&public("a", "anything.example")).is_ok());
        fleet.policy.allowed_domains = vec![host("Example.NET")];
        let allows = |name| fleet.check_names(&public("a", name)).is_ok();
        assert_eq!(
            ["example.net", "A.b.EXAMPLE.net.", "badexample.net", "example.net.evil"].map(allows),
            [true, true, false, false]
        );
    }

    #[test]
    fn a_hostname_is_one_services_from_the_start_of_its_deploy_until_its_undeploy() {
        let mut fleet = fleet(&["master"]);
        let refusal =
            |fleet: &Fleet, spec| fleet.check_names(&spec).err().map(|status| status.message.to_owned());
        let begun = fleet.begin_deploy(public("first", "shop.example.net"));
        assert!(
            refusal(&fleet, public("second", "SHOP.example.net"))
                .unwrap()
                .contains("belongs to the service first")
        );
        fleet.end(&begun, &[]);
        assert_eq!(refusal(&fleet, public("first", "shop.example.net")), None);
        assert!(
            refusal(&fleet, spec("second", "routes = [{ port = 1, hostname = 'first.svc.mcp.internal' }]"))
                .is_some()
        );
        fleet.change("first", Change::Undeploy);
        assert_eq!(refusal(&fleet, public("second", "shop.example.net")), None);
    }

    #[test]
    fn the_edge_is_the_one_that_the_name_leads_to_else_the_present_one_else_the_default() {
        let mut fleet = fleet(&["master"]);
        let choose = |fleet: &Fleet, address: &str, present: &str| {
            fleet
                .choose_edge(&[address.parse().unwrap()].into(), present.parse().ok().as_ref())
                .unwrap()
                .to_string()
        };
        assert_eq!(choose(&fleet, "192.0.2.9", ""), "master");
        ["edge-a", "edge-b", "edge-c"].iter().for_each(|name| fleet.join(name));
        fleet.nodes.get_mut("edge-b").unwrap().routing.public_addresses = vec!["192.0.2.2".into()];
        assert_eq!(
            [choose(&fleet, "192.0.2.2", "edge-c"), choose(&fleet, "192.0.2.9", "edge-c")],
            ["edge-b", "edge-c"]
        );
        assert_eq!(choose(&fleet, "192.0.2.9", ""), "edge-a");
        fleet.policy.default_edge = "edge-c".parse().ok();
        assert_eq!(choose(&fleet, "192.0.2.9", ""), "edge-c");
    }

    #[test]
    fn a_node_gets_certificates_only_for_what_it_serves() {
        let mut fleet = fleet(&["ash", "edge", "elm"]);
        fleet.deploy(public("shop", "shop.example.net"));
        let may =
            |node: &str, name: &str| fleet.may_certify(&node.parse().unwrap(), name.parse().ok().as_ref());
        assert!(may("ash", "shop.example.net") && may("ash", "shop.svc.mcp.internal") && may("edge", ""));
        assert!(may("edge", "by-hand.example.net"));
        for (node, name) in [
            ("elm", "shop.example.net"),
            ("ash", "other.example.net"),
            ("ash", ""),
            ("edge", "shop.svc.mcp.internal"),
        ] {
            assert!(!may(node, name), "{node} {name}");
        }
    }
}
