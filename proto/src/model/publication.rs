//! A service's names and public routes, as the master gives them to every node.

use std::{collections::BTreeSet, net::IpAddr};

use crate::{
    BadValue, SmallSet,
    names::{Hostname, NodeName, ServiceName, or_empty},
    spec::{PathPrefix, Protocol, Rate, VerifierUrl},
    store,
    v1::{DnsRecord, ListDnsRecordsResponse},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Publication {
    pub service: ServiceName,
    /// A node never goes back to a lower one.
    pub generation: u64,
    pub content: Content,
    /// The service is forgotten, so a node deletes all its records of it.
    pub is_purged: bool,
}

/// Empty for a service that has been undeployed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Content {
    /// In the zone.
    pub names: SmallSet<Hostname>,
    /// The nodes that run it, and their addresses.
    pub nodes: SmallSet<NodeName>,
    pub addresses: SmallSet<IpAddr>,
    /// Those of the addresses whose copies can't take a `tcp` or `udp` route's traffic now. Never all.
    pub unready: SmallSet<IpAddr>,
    pub public_routes: BTreeSet<PublicRoute>,
    pub public_ports: BTreeSet<PublicPort>,
    pub verifiers: BTreeSet<VerifierUrl>,
    pub is_in_maintenance: bool,
}

/// One route on one edge.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublicRoute {
    pub hostname: Hostname,
    pub path: PathPrefix,
    pub edge: NodeName,
    /// The listener of the proxy on the service's nodes.
    pub port: u16,
    pub redirect_to: Option<Hostname>,
    pub rate_limit: Option<Rate>,
}

/// One `tcp` or `udp` route on one edge.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublicPort {
    pub edge: NodeName,
    pub edge_address: Option<IpAddr>,
    pub protocol: Protocol,
    pub public_port: u16,
    /// The listener of the proxy on the service's nodes.
    pub port: u16,
    pub proxy_protocol: bool,
    pub hostname: Option<Hostname>,
}

impl Content {
    pub fn ready(&self) -> impl Iterator<Item = &IpAddr> {
        self.addresses.iter().filter(|address| !self.unready.contains(address))
    }

    pub fn edges(&self) -> BTreeSet<&NodeName> {
        self.public_routes
            .iter()
            .map(|it| &it.edge)
            .chain(self.public_ports.iter().map(|it| &it.edge))
            .collect()
    }

    /// Each name that should lead to an edge, with that edge.
    pub fn public_names(&self) -> impl Iterator<Item = (&Hostname, &NodeName)> {
        let of_ports = self.public_ports.iter().filter_map(|it| Some((it.hostname.as_ref()?, &it.edge)));
        self.public_routes.iter().map(|it| (&it.hostname, &it.edge)).chain(of_ports)
    }

    pub fn edges_of(&self, hostname: &Hostname) -> BTreeSet<NodeName> {
        self.public_names().filter(|(name, _)| *name == hostname).map(|(_, edge)| edge.clone()).collect()
    }
}

pub fn record_type(address: &IpAddr) -> &'static str {
    if address.is_ipv4() { "A" } else { "AAAA" }
}

pub fn list_records<'a>(
    zone: &Hostname,
    publications: impl Iterator<Item = &'a Publication>,
) -> ListDnsRecordsResponse {
    let mut records = Vec::new();
    for content in publications.map(|publication| &publication.content) {
        for (name, address) in
            content.names.iter().flat_map(|name| content.ready().map(move |address| (name, address)))
        {
            records.push(DnsRecord {
                name: name.to_string(),
                r#type: record_type(address).into(),
                value: address.to_string(),
            });
        }
    }
    ListDnsRecordsResponse { zone: zone.to_string(), records }
}

pub fn port(number: impl TryInto<u16> + Copy + std::fmt::Display) -> Result<u16, BadValue> {
    let port = number.try_into().ok().filter(|port| *port != 0);
    port.ok_or_else(|| BadValue(format!("{number} is not a port; use 1 to 65535")))
}

impl TryFrom<store::Publication> for Publication {
    type Error = BadValue;

    fn try_from(wire: store::Publication) -> Result<Self, BadValue> {
        let route = |route: &store::PublicRoute| {
            Ok(PublicRoute {
                hostname: route.hostname.parse()?,
                path: route.path.parse()?,
                edge: route.edge_node.parse()?,
                port: port(route.port)?,
                redirect_to: Hostname::optional(&route.redirect_to)?,
                rate_limit: route.rate_limit.parse().ok(),
            })
        };
        let public_port = |wire: &store::PublicPort| {
            Ok(PublicPort {
                edge: wire.edge_node.parse()?,
                edge_address: wire.edge_address.parse().ok(),
                protocol: wire.protocol.parse()?,
                public_port: port(wire.public_port)?,
                port: port(wire.port)?,
                proxy_protocol: wire.proxy_protocol,
                hostname: Hostname::optional(&wire.hostname)?,
            })
        };
        let address =
            |text: &String| text.parse().map_err(|_| BadValue(format!("{text:?} is not an IP address")));
        let content = Content {
            names: wire.names.iter().map(|name| name.parse()).collect::<Result<_, _>>()?,
            nodes: wire.nodes.iter().map(|name| name.parse()).collect::<Result<_, _>>()?,
            addresses: wire.addresses.iter().map(address).collect::<Result<_, _>>()?,
            public_routes: wire.public_routes.iter().map(route).collect::<Result<_, BadValue>>()?,
            public_ports: wire.public_ports.iter().map(public_port).collect::<Result<_, BadValue>>()?,
            unready: wire.unready.iter().map(address).collect::<Result<_, _>>()?,
            verifiers: wire.verifiers.iter().map(|url| url.parse()).collect::<Result<_, _>>()?,
            is_in_maintenance: wire.in_maintenance,
        };
        Ok(Self {
            service: wire.service.parse()?,
            generation: wire.generation,
            content,
            is_purged: wire.purged,
        })
    }
}

impl From<&Publication> for store::Publication {
    fn from(Publication { service, generation, content, is_purged }: &Publication) -> Self {
        let route = |route: &PublicRoute| store::PublicRoute {
            hostname: route.hostname.to_string(),
            path: route.path.to_string(),
            edge_node: route.edge.to_string(),
            port: route.port.into(),
            redirect_to: or_empty(route.redirect_to.as_ref()),
            rate_limit: or_empty(route.rate_limit),
        };
        let public_port = |port: &PublicPort| store::PublicPort {
            edge_node: port.edge.to_string(),
            edge_address: or_empty(port.edge_address),
            protocol: port.protocol.to_string(),
            public_port: port.public_port.into(),
            port: port.port.into(),
            proxy_protocol: port.proxy_protocol,
            hostname: or_empty(port.hostname.as_ref()),
        };
        Self {
            service: service.to_string(),
            generation: *generation,
            purged: *is_purged,
            names: content.names.iter().map(ToString::to_string).collect(),
            nodes: content.nodes.iter().map(ToString::to_string).collect(),
            addresses: content.addresses.iter().map(ToString::to_string).collect(),
            public_routes: content.public_routes.iter().map(route).collect(),
            public_ports: content.public_ports.iter().map(public_port).collect(),
            unready: content.unready.iter().map(ToString::to_string).collect(),
            verifiers: content.verifiers.iter().map(ToString::to_string).collect(),
            in_maintenance: content.is_in_maintenance,
        }
    }
}

impl store::ProxyRoute {
    /// The mode of an `l7` route that has a path or rules. A proxy that would ignore them refuses it.
    pub const WITH_RULES: &str = "l7+rules";
}
