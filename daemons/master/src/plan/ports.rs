//! Whether a service's ports are free on a node. Components publish `ports`, and the proxy listens for routes.

use std::{fmt, net::SocketAddr};

use mcp_proto::{
    names::ServiceName,
    spec::{PortMapping, Protocol, ServiceSpec},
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

pub fn clash(fleet: &Fleet, node: &NodeState, spec: &ServiceSpec) -> Option<PortClash> {
    let listener = |address, host| PortMapping { address, host, container: host, protocol: Protocol::Tcp };
    let routed =
        |spec: &ServiceSpec| Vec::from_iter(spec.routes().map(|(_, route)| listener(node.ip, route.port)));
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
        taken.or_else(|| shared(&ports, &routed(other)).map(|port| PortClash::Routed(port, Some(by.clone()))))
    };
    // No definition on the node names these: the public listener, and routes made by hand.
    let mut unlisted = node.routing.routes.iter().filter(|route| route.public || route.service.is_empty());
    let with_unlisted = || {
        unlisted.find_map(|route| {
            let address: SocketAddr = route.address.parse().ok()?;
            let port = shared(&ports, &[listener(Some(address.ip()), address.port())])?;
            Some(PortClash::Routed(port, route.service.parse().ok()))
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
