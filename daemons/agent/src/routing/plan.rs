//! Which names this node's proxy should answer to, and where each leads. No I/O.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use mcp_proto::{
    SmallSet,
    dial::ListenAddress,
    names::{Hostname, NodeName, ServiceName, or_empty},
    publication::{PublicRoute, Publication},
    spec::{PathPrefix, RouteMode, ServedName, ServiceSpec},
    store::{FleetSettings, KeyFiles, RouteRules},
};

use super::{
    Gate, Routed, Services,
    certificates::Wanted,
    entry::{Credential, Entry, Onward, Origin},
    manual::{ManualEdgeRoute, ManualRoute},
    rules, whole_ports,
};
use crate::{config::AgentConfig, machine::ports::BACKEND_IP};

pub struct Stored {
    pub settings: Option<FleetSettings>,
    pub publications: BTreeMap<ServiceName, Publication>,
    pub routes: BTreeMap<String, ManualRoute>,
    pub edge_routes: BTreeMap<String, ManualEdgeRoute>,
    pub node_addresses: BTreeMap<NodeName, IpAddr>,
    pub revoked_nodes: mcp_proto::holder::Revocations,
}

impl Stored {
    pub fn zone(&self) -> Hostname {
        self.settings
            .as_ref()
            .and_then(|settings| settings.zone.parse().ok())
            .unwrap_or_else(Hostname::default_zone)
    }

    /// `None` if the zone has no such name.
    pub fn look_up(&self, name: &str) -> Option<&SmallSet<IpAddr>> {
        let mut contents = self.publications.values().map(|publication| &publication.content);
        contents.find(|content| content.names.contains(name)).map(|content| &content.addresses)
    }
}

/// The facts about this node.
pub struct Site<'a> {
    pub config: &'a AgentConfig,
    /// `None`: it runs alone, on every interface.
    pub ip: Option<IpAddr>,
    pub interfaces: Vec<IpAddr>,
    /// The operator's own, by hostname.
    pub certificate_files: BTreeMap<Hostname, KeyFiles>,
}

pub struct Inputs<'a> {
    pub site: &'a Site<'a>,
    pub stored: &'a Stored,
    pub services: &'a Services,
}

impl Site<'_> {
    pub fn entry(
        &self,
        listener: ListenAddress,
        hostname: &Hostname,
        origin: Origin,
        credential: Credential,
    ) -> Entry {
        Entry {
            address: SocketAddr::new(listener.ip.or(self.ip).unwrap_or(BACKEND_IP.into()), listener.port),
            listener,
            hostname: hostname.clone(),
            origin,
            credential,
            backends: Vec::new(),
            is_held: false,
            onward: Onward::Plain,
            path: PathPrefix::default(),
            whole_port: None,
            rules: RouteRules::default(),
            verifier_paths: Vec::new(),
            proxy_protocol: None,
            component_certificate: None,
            problem: String::new(),
        }
    }

    fn public_entry(&self, hostname: &Hostname, origin: Origin) -> Entry {
        let credential = match self.certificate_files.get(hostname) {
            Some(files) => Credential::Files(files.clone()),
            None if self.config.acme().is_some() => Credential::Managed(Wanted::Acme(hostname.clone())),
            None => Credential::Managed(Wanted::BuiltIn(hostname.clone())),
        };
        let is_provable = !hostname.is_wildcard() || self.config.acme_zone(hostname).is_some();
        let problem = match credential {
            Credential::Managed(Wanted::Acme(_)) if !is_provable => {
                "a wildcard's certificate needs DNS-01; add its zone to [acme.dns] zones".into()
            }
            _ => String::new(),
        };
        Entry { problem, ..self.entry(self.config.edge.listen, hostname, origin, credential) }
    }

    /// Every address is checked, so that one name can't lead both inside the overlay and out of it.
    pub fn check_overlay<'a>(&self, addresses: impl IntoIterator<Item = &'a IpAddr>) -> Result<(), String> {
        let networks = &self.config.edge.overlay_networks;
        match addresses.into_iter().find(|address| !networks.iter().any(|network| network.contains(*address)))
        {
            None => Ok(()),
            Some(outside) => {
                let networks: Vec<_> = networks.iter().map(ToString::to_string).collect();
                Err(format!(
                    "the backend {outside} is outside [edge] overlay_networks ({})",
                    networks.join(", ")
                ))
            }
        }
    }

    fn across_overlay(&self, entry: Entry, addresses: &[IpAddr], port: u16) -> Entry {
        Entry {
            backends: addresses.iter().map(|address| SocketAddr::new(*address, port).to_string()).collect(),
            onward: if self.config.master.address.is_some() { Onward::TlsAsEdge } else { Onward::Tls },
            problem: self.check_overlay(addresses).err().unwrap_or(entry.problem),
            ..entry
        }
    }

    /// Whether a listener on this port would be one that the public reaches.
    fn is_public_port(&self, stored: &Stored, port: u16) -> bool {
        let listen = self.config.edge.listen;
        let is_apart = self.ip.is_some_and(|ip| match listen.ip {
            Some(public) => public != ip,
            None => self.check_overlay([&ip]).is_ok(),
        });
        let routes =
            || stored.publications.values().flat_map(|publication| &publication.content.public_routes);
        let is_edge = || {
            !stored.edge_routes.is_empty() || routes().any(|route| route.edge == self.config.agent.node_name)
        };
        port == listen.port && !is_apart && is_edge()
    }
}

/// What is told to run gets traffic unless its gate says otherwise. An agent that has only just started, or
/// can't reach the engine, has no gates, and so takes nothing out of service.
pub fn leading_to(entry: Entry, routed: Option<&Routed>, served: &ServedName) -> Entry {
    let name = &served.component.name;
    let Some(Routed { record: holding, gates, is_covered }) =
        routed.filter(|it| it.record.assignment.wants_running(name))
    else {
        return entry;
    };
    let port =
        holding.component(name).ports.get(&served.route.backend_key()).filter(|_| !gates.contains_key(name));
    Entry {
        backends: port.map(|port| format!("{BACKEND_IP}:{port}")).into_iter().collect(),
        is_held: !is_covered && gates.get(name) == Some(&Gate::Held),
        ..entry
    }
}

pub fn of_service(site: &Site, stored: &Stored, spec: &ServiceSpec, routed: Option<&Routed>) -> Vec<Entry> {
    let entry = |served: ServedName| {
        let ServedName { hostname, route, .. } = &served;
        if route.mode.whole_port().is_some() {
            return whole_ports::private(site, stored, spec, routed, &served);
        }
        let own_files = site.certificate_files.get(hostname).filter(|_| site.config.master.address.is_none());
        let credential = match (route.mode, own_files) {
            (RouteMode::L4 | RouteMode::Tcp | RouteMode::Udp, _) => Credential::None,
            (RouteMode::L7, Some(files)) => Credential::Files(files.clone()),
            // An edge takes only the fleet's own authority's word for a node.
            (RouteMode::L7, None)
                if !route.public
                    && route.hostname.as_ref() == Some(hostname)
                    && site.config.acme_zone(hostname).is_some() =>
            {
                Credential::Managed(Wanted::Acme(hostname.clone()))
            }
            (RouteMode::L7, None) => Credential::Managed(Wanted::BuiltIn(hostname.clone())),
        };
        let listener = ListenAddress { ip: site.ip, port: route.port };
        let mut entry = site.entry(listener, hostname, Origin::Service(spec.name.clone()), credential);
        entry = rules::add(leading_to(entry, routed, &served), stored, spec, routed, &served);
        entry.onward = if route.backend_tls { Onward::Tls } else { Onward::Plain };
        if site.is_public_port(stored, route.port) {
            // The public listener's own entry serves a public route, and nothing else may be on it.
            if route.public {
                return None;
            }
            entry.problem =
                format!("port {} is this node's public listener; change the route's `port`", route.port);
        }
        Some(entry)
    };
    let mut entries = Vec::new();
    for served in spec.served_names(&stored.zone()) {
        let former = former_port(stored, spec, &served)
            .filter(|port| routed.is_some() && !site.is_public_port(stored, *port));
        let Some(entry) = entry(served) else { continue };
        entries.extend(former.map(|port| Entry {
            listener: ListenAddress { port, ..entry.listener },
            address: SocketAddr::new(entry.address.ip(), port),
            ..entry.clone()
        }));
        entries.push(entry);
    }
    entries
}

/// Where the edges still send a route whose `port` has changed. They are told only once its deploy has succeeded.
fn former_port(
    stored: &Stored,
    spec: &ServiceSpec,
    ServedName { hostname, route, .. }: &ServedName,
) -> Option<u16> {
    let content = &stored.publications.get(&spec.name).filter(|_| route.public)?.content;
    let by_name = content
        .public_routes
        .iter()
        .find(|it| it.hostname == *hostname && it.redirect_to.is_none())
        .map(|it| it.port);
    let by_port = content
        .public_ports
        .iter()
        .find(|it| Some((it.protocol, it.public_port)) == route.edge_port())
        .map(|it| it.port);
    let is_taken = |port: &u16| {
        let mut there = spec
            .routes()
            .map(|(_, other)| other)
            .filter(|it| (it.port, it.mode.protocol()) == (*port, route.mode.protocol()));
        there.any(|other| {
            other.mode.whole_port().or(route.mode.whole_port()).is_some() || other.hostname == route.hostname
        })
    };
    if route.mode.whole_port().is_some() { by_port } else { by_name }.filter(|port| !is_taken(port))
}

/// Where this node runs the service, there is one for each path that the hostname has here. Those are of the version
/// that runs, which may be newer than the one published.
fn of_public_route(inputs: &Inputs, publication: &Publication, route: &PublicRoute) -> Vec<Entry> {
    let (site, service, zone) = (inputs.site, &publication.service, inputs.stored.zone());
    let backend_hostname = zone.of_service(service).to_string();
    let origin = Origin::Edge { service: Some(service.clone()), backend_hostname, backend_port: route.port };
    // The other rules are its nodes' to apply. Only an edge sees all of a client's requests, whichever copy gets them.
    let rules = RouteRules {
        redirect_to: or_empty(route.redirect_to.as_ref()),
        rate_limit: or_empty(route.rate_limit),
        in_maintenance: publication.content.is_in_maintenance,
        ..RouteRules::default()
    };
    let entry = Entry { path: route.path.clone(), rules, ..site.public_entry(&route.hostname, origin) };
    if route.redirect_to.is_some() {
        return vec![entry];
    }
    let nodes = &publication.content.nodes;
    // With other copies, this node's is reached as they are, through its own listener if it has one.
    let is_among_others = nodes.len() > 1 && !site.is_public_port(inputs.stored, route.port);
    if is_among_others || !nodes.contains(&site.config.agent.node_name) {
        return vec![site.across_overlay(entry, &publication.content.addresses, route.port)];
    }
    let routed = inputs.services.get(service).map(|routed| &**routed);
    let Some(spec) = routed.and_then(|routed| routed.record.assignment.spec.as_ref()) else {
        return vec![entry];
    };
    let here =
        spec.served_names(&zone).into_iter().filter(|it| it.hostname == route.hostname && it.route.public);
    let entries = Vec::from_iter(here.map(|served| {
        let onward = if served.route.backend_speaks_tls() { Onward::Tls } else { Onward::Plain };
        let entry = Entry { onward, path: served.route.rules.path.clone(), ..entry.clone() };
        rules::add(leading_to(entry, routed, &served), inputs.stored, spec, routed, &served)
    }));
    if entries.is_empty() { vec![entry] } else { entries }
}

pub fn of_edge_route(site: &Site, stored: &Stored, route: &ManualEdgeRoute) -> Entry {
    let (backend_hostname, backend_port) = (route.backend_hostname.clone(), route.backend_port);
    let entry =
        site.public_entry(&route.hostname, Origin::Edge { service: None, backend_hostname, backend_port });
    site.across_overlay(
        entry,
        stored.look_up(&route.backend_hostname).unwrap_or(&route.addresses),
        backend_port,
    )
}

pub fn entries(inputs: &Inputs) -> Vec<Entry> {
    let Inputs { site, stored, services } = inputs;
    let mut entries = Vec::new();
    for publication in stored.publications.values() {
        let (content, node) = (&publication.content, &site.config.agent.node_name);
        let routes = content.public_routes.iter().filter(|route| route.edge == *node);
        let mut public = Vec::from_iter(routes.flat_map(|route| of_public_route(inputs, publication, route)));
        public.sort_by(|one, other| (&one.hostname, &one.path).cmp(&(&other.hostname, &other.path)));
        public.dedup_by(|one, other| (&one.hostname, &one.path) == (&other.hostname, &other.path));
        entries.extend(public);
        let ports = content.public_ports.iter().filter(|port| port.edge == *node);
        entries.extend(ports.flat_map(|port| whole_ports::public(inputs, publication, port)));
    }
    entries.extend(stored.edge_routes.values().map(|route| of_edge_route(site, stored, route)));
    for routed in services.values() {
        entries.extend(
            routed
                .record
                .assignment
                .spec
                .iter()
                .flat_map(|spec| of_service(site, stored, spec, Some(routed))),
        );
    }
    entries.extend(stored.routes.values().map(|route| Entry {
        backends: vec![route.backend.to_string()],
        onward: if route.backend_tls { Onward::Tls } else { Onward::Plain },
        ..site.entry(
            route.listener,
            &route.hostname,
            Origin::Manual,
            route.files.clone().map_or(Credential::None, Credential::Files),
        )
    }));

    rules::mark_verifiers(&mut entries, stored);

    let mut taken = BTreeMap::<ListenAddress, Vec<&Entry>>::new();
    for entry in entries.iter_mut().filter(|entry| entry.problem.is_empty()) {
        let others = taken.entry(entry.listener).or_default();
        match others.iter().find(|other| entry.clashes_with(other)) {
            Some(other) if entry.whole_port.or(other.whole_port).is_some() => {
                entry.problem = format!("this port belongs to {}", other.owner())
            }
            Some(other) => entry.problem = format!("this name on this listener belongs to {}", other.owner()),
            None => others.push(entry),
        }
    }
    entries
}

#[cfg(test)]
mod tests {
    use mcp_definition::Definition;
    use mcp_proto::publication::Content;

    use super::*;

    /// A fleet of one machine at this address, whose public route uses the public listener's port.
    fn on_one_machine(ip: &str) -> Vec<(String, String, bool)> {
        let config = "server = { grpc_addr = ':1', tls_cert = 'c', tls_key = 'k' }\ndatabase.path = 'd'\nagent.node_name = 'oak'";
        let definition = "name = 'app'\n[[components]]\nname = 'web'\nimage = 'x'\n\
            routes = [{ port = 443, hostname = 'app.example.net', public = true }, { port = 443, hostname = 'admin.lan' }]";
        let mut holding = crate::store::ServiceRecord::nothing("app".parse().unwrap());
        holding.assignment.spec = Some(Definition::parse("x".as_ref(), definition).unwrap().spec.into());
        let route = PublicRoute {
            hostname: "app.example.net".parse().unwrap(),
            path: PathPrefix::default(),
            edge: "oak".parse().unwrap(),
            port: 443,
            redirect_to: None,
            rate_limit: None,
        };
        let content = Content {
            nodes: [route.edge.clone()].into_iter().collect(),
            public_routes: [route].into(),
            ..Content::default()
        };
        let service = holding.assignment.service.clone();
        let publications = [(
            service.clone(),
            Publication { service: service.clone(), generation: 1, is_purged: false, content },
        )]
        .into();
        let stored = Stored {
            settings: None,
            revoked_nodes: BTreeMap::new(),
            node_addresses: BTreeMap::new(),
            publications,
            routes: BTreeMap::new(),
            edge_routes: BTreeMap::new(),
        };
        let site = Site {
            config: &toml::from_str(config).unwrap(),
            ip: ip.parse().ok(),
            interfaces: Vec::new(),
            certificate_files: BTreeMap::new(),
        };
        let entries = entries(&Inputs {
            site: &site,
            stored: &stored,
            services: &[(
                service,
                Routed { record: holding, gates: BTreeMap::new(), is_covered: false }.into(),
            )]
            .into(),
        });
        entries
            .into_iter()
            .map(|it| (it.listener.to_string(), it.hostname.to_string(), it.problem.is_empty()))
            .collect()
    }

    #[test]
    fn an_internal_name_is_never_on_a_listener_that_the_public_reaches() {
        let public = (":443".to_owned(), "app.example.net".to_owned(), true);
        let exposed = on_one_machine("203.0.113.7");
        assert_eq!(exposed, [public.clone(), ("203.0.113.7:443".into(), "admin.lan".into(), false)]);

        let on_overlay = on_one_machine("100.64.0.7");
        assert_eq!((&on_overlay[0], on_overlay.len()), (&public, 4));
        assert!(on_overlay[1..].iter().all(|(listener, _, served)| listener == "100.64.0.7:443" && *served));
    }
}
