//! The entries of `tcp` and `udp` routes. No I/O.

use std::net::{IpAddr, SocketAddr};

use mcp_proto::{
    dial::ListenAddress,
    names::or_empty,
    publication::{PublicPort, Publication},
    spec::{Protocol, ServedName, ServiceSpec},
    store::ProxyProtocol,
};

use super::{
    Routed,
    entry::{Credential, Entry, Origin},
    plan::{Inputs, Site, Stored, leading_to},
};
use crate::machine::ports::BACKEND_IP;

/// An answer to a datagram must leave from the address that was asked, which a socket on every interface can't ensure.
fn public_addresses(site: &Site, protocol: Protocol) -> Vec<Option<IpAddr>> {
    match (site.config.edge.listen.ip, protocol) {
        (None, Protocol::Udp) => {
            site.interfaces.iter().copied().chain([BACKEND_IP.into()]).map(Some).collect()
        }
        (ip, _) => vec![ip],
    }
}

/// `None`: a public entry has the same socket.
pub fn private(
    site: &Site,
    stored: &Stored,
    spec: &ServiceSpec,
    routed: Option<&Routed>,
    served: &ServedName,
) -> Option<Entry> {
    let (route, node) = (served.route, &site.config.agent.node_name);
    let published = stored.publications.get(&spec.name).into_iter().flat_map(|it| &it.content.public_ports);
    let published = published.filter(|it| Some((it.protocol, it.public_port)) == route.edge_port());
    let is_here = |it: &PublicPort| it.edge == *node && it.public_port == route.port;
    if published.clone().any(is_here) && public_addresses(site, route.mode.protocol()).contains(&site.ip) {
        return None;
    }
    let edges = published.filter(|it| it.edge != *node).filter_map(|it| Some(it.edge_address?.to_string()));
    let listener = ListenAddress { ip: site.ip, port: route.port };
    let entry = site.entry(listener, &served.hostname, Origin::Service(spec.name.clone()), Credential::None);
    Some(Entry {
        whole_port: route.mode.whole_port(),
        proxy_protocol: route
            .proxy_protocol
            .then(|| ProxyProtocol { edges: edges.collect(), source: String::new() }),
        ..leading_to(entry, routed, served)
    })
}

pub fn public(inputs: &Inputs, publication: &Publication, port: &PublicPort) -> Vec<Entry> {
    let (Inputs { site, stored, services }, Publication { service, content, .. }) = (inputs, publication);
    let (zone, node) = (stored.zone(), &site.config.agent.node_name);
    let (name, routed) =
        (zone.of_service(service), services.get(service).filter(|_| content.nodes.contains(node)));
    let served =
        routed.and_then(|it| it.record.assignment.spec.as_ref()).map(|spec| spec.served_names(&zone));
    let served = served
        .into_iter()
        .flatten()
        .find(|it| it.route.edge_port() == Some((port.protocol, port.public_port)));
    let others = Vec::from_iter(content.ready().filter(|ip| Some(**ip) != site.ip));
    let edges = content.public_ports.iter().filter(|it| it.edge != *node).filter_map(|it| it.edge_address);

    let entry = |ip| {
        let origin = Origin::Edge {
            service: Some(service.clone()),
            backend_hostname: name.to_string(),
            backend_port: port.port,
        };
        let listener = ListenAddress { ip, port: port.public_port };
        let mut entry = site.entry(
            listener,
            port.hostname.as_ref().unwrap_or(&zone.of_node(node)),
            origin,
            Credential::None,
        );
        if let Some(served) = &served {
            entry = leading_to(entry, routed.map(|it| &**it), served);
        }
        // Where other edges reach this node's copy through this very socket, passing them on could make a circle.
        let is_shared = served.is_some() && port.public_port == port.port && ip == site.ip;
        if !is_shared || edges.clone().next().is_none() {
            entry.backends.extend(others.iter().map(|ip| SocketAddr::new(**ip, port.port).to_string()));
        }
        let edges = edges.clone().filter(|_| is_shared).map(|edge| edge.to_string()).collect();
        Entry {
            whole_port: Some(port.protocol),
            proxy_protocol: port.proxy_protocol.then(|| ProxyProtocol { edges, source: or_empty(site.ip) }),
            problem: site.check_overlay(others.iter().copied()).err().unwrap_or_default(),
            ..entry
        }
    };
    public_addresses(site, port.protocol).into_iter().map(entry).collect()
}
