//! A service's names and public routes, as the master gives them to every node.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use crate::{
    BadValue,
    names::{Hostname, NodeName, ServiceName},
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

/// Empty for a service that has been undeployed, or has no route.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Content {
    /// In the zone.
    pub names: BTreeSet<Hostname>,
    /// The nodes that run it, and their addresses.
    pub nodes: BTreeSet<NodeName>,
    pub addresses: BTreeSet<IpAddr>,
    pub public_routes: BTreeMap<Hostname, PublicRoute>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PublicRoute {
    pub edge: NodeName,
    /// The listener of the proxy on the service's nodes.
    pub port: u16,
}

pub fn record_type(address: &IpAddr) -> &'static str {
    if address.is_ipv4() { "A" } else { "AAAA" }
}

pub fn list_records<'a>(
    zone: &Hostname,
    publications: impl Iterator<Item = &'a Publication>,
) -> ListDnsRecordsResponse {
    let mut records = Vec::new();
    for Content { names, addresses, .. } in publications.map(|publication| &publication.content) {
        for (name, address) in
            names.iter().flat_map(|name| addresses.iter().map(move |address| (name, address)))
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
            Ok((
                route.hostname.parse()?,
                PublicRoute { edge: route.edge_node.parse()?, port: port(route.port)? },
            ))
        };
        let address =
            |text: &String| text.parse().map_err(|_| BadValue(format!("{text:?} is not an IP address")));
        let content = Content {
            names: wire.names.iter().map(|name| name.parse()).collect::<Result<_, _>>()?,
            nodes: wire.nodes.iter().map(|name| name.parse()).collect::<Result<_, _>>()?,
            addresses: wire.addresses.iter().map(address).collect::<Result<_, _>>()?,
            public_routes: wire.public_routes.iter().map(route).collect::<Result<_, BadValue>>()?,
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
        let route = |(hostname, route): (&Hostname, &PublicRoute)| store::PublicRoute {
            hostname: hostname.to_string(),
            edge_node: route.edge.to_string(),
            port: route.port.into(),
        };
        Self {
            service: service.to_string(),
            generation: *generation,
            purged: *is_purged,
            names: content.names.iter().map(ToString::to_string).collect(),
            nodes: content.nodes.iter().map(ToString::to_string).collect(),
            addresses: content.addresses.iter().map(ToString::to_string).collect(),
            public_routes: content.public_routes.iter().map(route).collect(),
        }
    }
}
