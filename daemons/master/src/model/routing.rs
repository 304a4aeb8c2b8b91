//! Who may have which name, and which node is an edge. No I/O.

use std::{collections::BTreeSet, net::IpAddr};

use mcp_proto::{
    Refusal,
    dial::Peer,
    names::{Hostname, NodeName, ServiceName},
    node::NodeRole,
    spec::{Route, ServiceSpec},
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

pub fn is_whole_port(route: &RouteView) -> bool {
    route.mode.parse::<mcp_proto::spec::RouteMode>().is_ok_and(|mode| mode.whole_port().is_some())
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

    /// The edges that the name resolves to, else those that it is on, else the default one.
    pub fn choose_edges(
        &self,
        resolved: &BTreeSet<IpAddr>,
        mut present: BTreeSet<NodeName>,
    ) -> Result<BTreeSet<NodeName>, Refusal> {
        present.retain(|edge| self.nodes.contains_key(edge));
        if resolved.is_empty() && !present.is_empty() {
            return Ok(present);
        }
        let edges = self.edges()?;
        let those = |is_chosen: &dyn Fn(&NodeState) -> bool| {
            BTreeSet::from_iter(
                edges.iter().filter(|edge| is_chosen(edge)).map(|edge| edge.record.name.clone()),
            )
        };
        let (found, kept) = (
            those(&|it| !it.public_addresses().is_disjoint(resolved)),
            those(&|it| present.contains(&it.record.name)),
        );
        // One that has been away since the master started may have any address.
        let unheard = those(&|it| kept.contains(&it.record.name) && it.public_addresses().is_empty());
        Ok(match (found.is_empty(), kept.is_empty()) {
            (false, _) => &found | &unheard,
            (true, false) => kept,
            (true, true) => edges.iter().take(1).map(|edge| edge.record.name.clone()).collect(),
        })
    }

    /// With the port of an edge that the name is on, else that of the default one.
    pub fn public_url(&self, service: &ServiceName, hostname: &Hostname) -> String {
        let edge = self.present_edges(service, hostname).first().and_then(|edge| self.nodes.get(edge));
        let edge = edge.or_else(|| self.edges().ok()?.first().copied());
        let port = edge.and_then(|edge| edge.routing.public_port.try_into().ok());
        hostname.https_url(port.filter(|port| *port != 0))
    }

    /// Where the public reaches the route.
    pub fn public_address(&self, service: &ServiceName, route: &Route) -> String {
        match (route.edge_port(), &route.hostname) {
            (None, Some(hostname)) => {
                self.public_url(service, hostname) + route.rules.path.as_str().trim_start_matches('/')
            }
            (port, hostname) => {
                let (protocol, port) = port.unwrap_or_default();
                format!("{}:{port}/{protocol}", hostname.as_ref().map_or("the edge", Hostname::as_str))
            }
        }
    }

    /// Those that are placed, and those that are about to be.
    pub fn live_specs(&self) -> impl Iterator<Item = &ServiceSpec> {
        let placed = self.services.values().flat_map(|record| record.placements.values());
        placed.chain(self.trials().map(|(_, trial)| &trial.assignment)).filter_map(|it| it.spec.as_deref())
    }

    /// A service that has the name, is about to get it, or has yet to give it up, unless it can share that with `route`.
    pub fn owner_of(
        &self,
        hostname: &Hostname,
        claim: Option<(&ServiceName, Option<&Route>)>,
    ) -> Option<&ServiceName> {
        let (claimant, route) = claim.unzip();
        let route = route.flatten().filter(|route| route.public && route.own_name() == Some(hostname));
        let service =
            hostname.as_str().strip_suffix(self.policy.zone.as_str()).and_then(|it| it.strip_suffix('.'));
        let has_it = |spec: &&ServiceSpec| {
            let shares = |other: &Route| {
                other.own_name() == Some(hostname) && route.is_some_and(|it| it.can_share_with(other))
            };
            service == Some(spec.name.as_str())
                || spec.routes().any(|(_, other)| other.names().any(|it| it == hostname) && !shares(other))
        };
        let published = self.publications.values().filter(|publication| {
            let mut on_name = publication.content.public_routes.iter().filter(|it| it.hostname == *hostname);
            on_name.any(|it| {
                it.redirect_to.is_some() || route.is_none_or(|route| route.rules.path.is_like(&it.path))
            })
        });
        let by_spec = self.live_specs().filter(has_it).map(|it| &it.name);
        by_spec.chain(published.map(|it| &it.service)).find(|owner| Some(*owner) != claimant)
    }

    /// The edge that says that it has the name, and the service that it says it is of.
    pub fn edge_serving(&self, hostname: &Hostname) -> Option<(&NodeName, &RouteView)> {
        self.nodes.iter().find_map(|(name, node)| {
            Some((
                name,
                node.public_routes().find(|it| it.hostname == hostname.as_str() && !is_whole_port(it))?,
            ))
        })
    }

    /// A certificate for such a name would pass for a daemon's.
    fn is_a_daemons(&self, hostname: &Hostname) -> bool {
        let of_nodes = self.nodes.values().filter_map(|node| Some(node.record.addresses.first()?.host()));
        let of_masters = self.masters.records.values().map(|master| master.address.host());
        let mut hosts = of_nodes.chain(of_masters).chain(self.policy.master_hosts.iter().cloned());
        Peer::is_daemons_name(hostname.as_str())
            || hosts.any(|host| host.parse().is_ok_and(|host: Hostname| hostname.covers(host.as_str())))
            || self.nodes.keys().any(|node| self.policy.zone.of_node(node) == *hostname)
    }

    pub fn check_names(&self, spec: &ServiceSpec) -> Result<(), Refusal> {
        let taken = |hostname, by: &dyn std::fmt::Display| {
            Err(Refusal::taken(format!(
                "{hostname} belongs to {by}; free it there, or choose another `hostname`, or for public l7 routes another `path`"
            )))
        };
        let zone = &self.policy.zone;
        let served = spec.served_names(zone).into_iter().map(|it| (it.hostname, Some(it.route)));
        let redirected = spec.routes().flat_map(|(_, route)| route.rules.redirect_from.clone());
        for (hostname, route) in
            served.chain(redirected.chain([zone.of_service(&spec.name)]).map(|it| (it, None)))
        {
            if self.is_a_daemons(&hostname) {
                return taken(hostname, &"one of the fleet's own daemons");
            }
            if hostname.is_wildcard() && hostname.is_within(zone) {
                return Err(Refusal::unmet(format!(
                    "the zone has no wildcards; list the names of {hostname} one by one"
                )));
            }
            if let Some(owner) = self.owner_of(&hostname, Some((&spec.name, route))) {
                return taken(hostname, &format_args!("the service {owner}"));
            }
        }
        for hostname in spec.public_names() {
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
            return is_edge || routes().any(|route| route.edge == *name);
        };

        let served = self.specs_on(node).flat_map(|spec| spec.served_names(&self.policy.zone));
        let runs_it =
            served.into_iter().any(|it| it.hostname == *hostname && it.route.mode.whole_port().is_none());
        let publishes_it = routes().any(|route| route.hostname == *hostname && route.edge == *name);
        // For a route set up by hand, any public name that is nobody else's.
        let is_free = || {
            self.policy.check_public(hostname).is_ok()
                && !hostname.is_wildcard()
                && self
                    .live_specs()
                    .flat_map(ServiceSpec::public_names)
                    .all(|name| !name.covers(hostname.as_str()))
                && !self.is_a_daemons(hostname)
                && self.owner_of(hostname, None).is_none()
                && self.edge_serving(hostname).is_none_or(|(edge, _)| edge == name)
        };
        runs_it || publishes_it || (is_edge && is_free())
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
    fn services_share_a_hostname_only_by_public_paths_that_differ() {
        let mut fleet = fleet(&["master"]);
        let on = |service, keys| {
            spec(service, &format!("routes = [{{ port = 8443, hostname = 'shop.example.net', {keys} }}]"))
        };
        fleet.deploy(on(
            "site",
            "mode = 'l7', public = true, path = '/api', redirect_from = ['www.example.net']",
        ));
        for (keys, is_allowed) in [
            ("mode = 'l7', public = true", true),
            ("mode = 'l7', public = true, path = '/api/v2'", true),
            ("mode = 'l7', public = true, path = '/API/'", false),
            ("mode = 'l7', path = '/admin'", false),
            ("public = true", false),
            ("mode = 'l7', public = true, redirect_from = ['www.example.net']", false),
            ("mode = 'tcp', public = true", true),
        ] {
            assert_eq!(fleet.check_names(&on("other", keys)).is_ok(), is_allowed, "{keys}");
        }
        assert!(fleet.check_names(&public("other", "www.example.net")).is_err());
        assert!(
            fleet
                .check_names(&spec("other", "routes = [{ port = 1, hostname = '*.svc.mcp.internal' }]"))
                .is_err()
        );
        assert!(
            fleet
                .check_names(&spec(
                    "other",
                    "routes = [{ port = 1, hostname = 'master.node.svc.mcp.internal' }]"
                ))
                .is_err()
        );
    }

    #[test]
    fn the_edge_is_the_one_that_the_name_leads_to_else_the_present_one_else_the_default() {
        let mut fleet = fleet(&["master"]);
        let choose = |fleet: &Fleet, address: &str, present: &str| {
            let resolved = address.split(' ').map(|it| it.parse().unwrap()).collect();
            let edges = fleet.choose_edges(&resolved, present.parse().into_iter().collect()).unwrap();
            Vec::from_iter(edges.iter().map(NodeName::as_str)).join(" ")
        };
        assert_eq!(choose(&fleet, "192.0.2.9", ""), "master");
        ["edge-a", "edge-b", "edge-c"].iter().for_each(|name| fleet.join(name));
        fleet.nodes.get_mut("edge-b").unwrap().routing.public_addresses = vec!["192.0.2.2".into()];
        fleet.nodes.get_mut("edge-c").unwrap().routing.public_addresses = vec!["192.0.2.3".into()];
        assert_eq!(
            [choose(&fleet, "192.0.2.2 192.0.2.3", ""), choose(&fleet, "192.0.2.2", "edge-a")],
            ["edge-b edge-c", "edge-a edge-b"]
        );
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
