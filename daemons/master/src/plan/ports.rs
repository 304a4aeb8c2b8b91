//! Whether a service's ports are free on a node. Components publish `ports`, and the proxy listens for routes.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use mcp_proto::{
    Refusal,
    names::ServiceName,
    spec::{PortMapping, Protocol, RouteMode, ServiceSpec},
};

use crate::model::{fleet::Fleet, node::NodeState};

#[derive(Debug, PartialEq)]
pub enum PortClash {
    /// Another service publishes it.
    Published(u16, ServiceName),
    /// The proxy listens on it, for a route of this service's, or one made by hand.
    Routed(u16, Option<ServiceName>),
    /// The definition has it both as a route's and in `ports`.
    WantedTwice(u16),
    /// The running version has it the other way, and keeps it until the new one is healthy.
    ChangesHands(u16),
}

impl fmt::Display for PortClash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Published(port, by) => {
                write!(f, "has port {port} in use by {by} (change `ports`, or the route's `port`)")
            }
            Self::Routed(port, Some(by)) => {
                write!(f, "has port {port} in use by its proxy, for {by} (change `ports`)")
            }
            Self::Routed(port, None) => {
                write!(f, "has port {port} in use by its proxy, for a route made by hand (change `ports`)")
            }
            Self::WantedTwice(port) => {
                write!(f, "can't give port {port} both to a route and to `ports` (change one)")
            }
            Self::ChangesHands(port) => write!(
                f,
                "can't pass port {port} between its proxy's route and `ports` in one deploy (first deploy with neither)"
            ),
        }
    }
}

fn published(spec: &ServiceSpec) -> Vec<PortMapping> {
    spec.components.iter().flat_map(|component| component.ports.clone()).collect()
}

fn shared(ours: &[PortMapping], theirs: &[PortMapping]) -> Option<u16> {
    ours.iter().find(|our| theirs.iter().any(|their| our.clashes_with(their))).map(|port| port.host)
}

fn listener(address: Option<IpAddr>, host: u16, protocol: Protocol) -> PortMapping {
    PortMapping { address, host, container: host, protocol }
}

fn on_edge(spec: &ServiceSpec) -> Vec<PortMapping> {
    spec.routes()
        .filter_map(|(_, route)| route.edge_port())
        .map(|(protocol, port)| listener(None, port, protocol))
        .collect()
}

/// A public port is one service's in the whole fleet, since its name may come to lead to any edge.
pub fn check_public(fleet: &Fleet, spec: &ServiceSpec) -> Result<(), Refusal> {
    let wanted = on_edge(spec);
    if wanted.is_empty() {
        return Ok(());
    }
    spec.routes()
        .filter(|(_, it)| it.edge_port().is_some())
        .filter_map(|(_, it)| it.hostname.as_ref())
        .try_for_each(|it| fleet.policy.check_public(it))?;
    let taken = |port, by: &dyn fmt::Display| {
        Err(Refusal::taken(format!("the public port {port} belongs to {by}; change `public_port`")))
    };
    for other in fleet.live_specs().filter(|other| other.name != spec.name) {
        if let Some(port) = shared(&wanted, &on_edge(other)) {
            return taken(port, &format_args!("the service {}", other.name));
        }
    }
    for edge in fleet.edges()? {
        let (name, https) = (&edge.record.name, u16::try_from(edge.routing.public_port).unwrap_or(443));
        let own = [Some(https), (https == 443).then_some(80)]
            .into_iter()
            .flatten()
            .map(|port| listener(None, port, Protocol::Tcp));
        if let Some(port) = shared(&wanted, &Vec::from_iter(own)) {
            return taken(port, &format_args!("the HTTP routes of {name}"));
        }
        for other in fleet.specs_on(edge).filter(|other| other.name != spec.name) {
            let routed = other.routes().map(|(_, it)| listener(None, it.port, it.mode.protocol()));
            if let Some(port) = shared(&wanted, &Vec::from_iter(routed.chain(published(other)))) {
                return taken(port, &format_args!("the service {} on {name}", other.name));
            }
        }
    }
    Ok(())
}

pub fn clash(fleet: &Fleet, node: &NodeState, spec: &ServiceSpec) -> Option<PortClash> {
    let routed = |spec: &ServiceSpec| {
        Vec::from_iter(spec.routes().map(|(_, it)| listener(node.ip, it.port, it.mode.protocol())))
    };
    let whole = |spec: &ServiceSpec| {
        Vec::from_iter(
            spec.routes().filter_map(|(_, it)| Some(listener(node.ip, it.port, it.mode.whole_port()?))),
        )
    };
    let (ports, listeners) = (published(spec), routed(spec));
    if ports.is_empty() && listeners.is_empty() {
        return None;
    }
    let with_service = |other: &ServiceSpec| {
        let (by, theirs) = (&other.name, published(other));
        let as_route = shared(&listeners, &theirs);
        if *by == spec.name {
            return as_route.or(shared(&ports, &routed(other))).map(PortClash::ChangesHands);
        }
        let taken = as_route.or(shared(&ports, &theirs)).map(|port| PortClash::Published(port, by.clone()));
        let as_whole = shared(&whole(spec), &routed(other)).or(shared(&listeners, &whole(other)));
        let taken = taken.or(as_whole.map(|port| PortClash::Published(port, by.clone())));
        taken.or_else(|| shared(&ports, &routed(other)).map(|port| PortClash::Routed(port, Some(by.clone()))))
    };
    // No definition on the node names these: the public listener, and routes made by hand.
    let mut unlisted = node.routing.routes.iter().filter(|route| route.public || route.service.is_empty());
    let with_unlisted = || {
        unlisted.find_map(|route| {
            let address: SocketAddr = route.address.parse().ok()?;
            let (mode, by) = (
                route.mode.parse::<RouteMode>().unwrap_or_default(),
                route.service.parse::<ServiceName>().ok(),
            );
            let theirs = [listener(Some(address.ip()), address.port(), mode.protocol())];
            let as_port = by
                .clone()
                .filter(|by| *by != spec.name && mode.whole_port().is_some())
                .zip(shared(&listeners, &theirs));
            let as_route = as_port.map(|(by, port)| PortClash::Published(port, by));
            let as_whole = shared(&whole(spec), &theirs).filter(|_| mode.whole_port().is_none());
            as_route.or(as_whole.or(shared(&ports, &theirs)).map(|port| PortClash::Routed(port, by)))
        })
    };
    let twice = shared(&ports, &listeners).map(PortClash::WantedTwice);
    twice.or_else(|| fleet.specs_on(node).find_map(with_service)).or_else(with_unlisted)
}

#[cfg(test)]
#[test]
fn a_port_that_the_proxy_listens_on_is_not_free_on_that_address() {
    use crate::testing::{fleet, spec};
    let mut fleet = fleet(&["master"]);
    fleet.deploy(spec("db", "routes = [{ port = 5432 }]"));
    let clash = |name, keys| clash(&fleet, &fleet.nodes["master"], &spec(name, keys));
    assert_eq!(clash("db", "ports = ['5432:5432']"), Some(PortClash::ChangesHands(5432)));
    assert_eq!(clash("other", "ports = ['5432:80']"), Some(PortClash::Routed(5432, "db".parse().ok())));
    assert_eq!(
        clash("other", "ports = ['81:80']\nroutes = [{ port = 81 }]"),
        Some(PortClash::WantedTwice(81))
    );
    for free in ["ports = ['127.0.0.1:5432:80']", "ports = ['5432:80/udp']", "routes = [{ port = 5432 }]"] {
        assert_eq!(clash("other", free), None, "{free}");
    }
}

#[cfg(test)]
#[test]
fn a_tcp_or_udp_route_has_its_port_to_itself_on_its_node_and_on_the_edges() {
    use crate::testing::{fleet, spec};
    let mut fleet = fleet(&["master"]);
    fleet.deploy(spec(
        "git",
        "routes = [{ port = 22, mode = 'tcp', public = true, public_port = 2222 }, { port = 8443 }]",
    ));
    for (route, is_free) in [
        ("port = 22, mode = 'tcp'", false),
        ("port = 22, mode = 'l7'", false),
        ("port = 8443, mode = 'tcp'", false),
        ("port = 22, mode = 'udp'", true),
        ("port = 23, mode = 'tcp', public = true, public_port = 2222", false),
        ("port = 23, mode = 'tcp', public = true, public_port = 8443", false),
        ("port = 23, mode = 'udp', public = true, public_port = 2222", true),
    ] {
        let other = spec("other", &format!("routes = [{{ {route} }}]"));
        assert_eq!(
            clash(&fleet, &fleet.nodes["master"], &other).is_none() && check_public(&fleet, &other).is_ok(),
            is_free,
            "{route}"
        );
    }
}
