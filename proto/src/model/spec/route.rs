//! Routes: how a node's proxy reaches a component.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{ComponentSpec, Protocol, Rules, ServiceSpec};
use crate::{
    names::{Hostname, or_empty},
    v1,
};

crate::keywords! {
    pub enum RouteMode as "route mode" {
        /// TLS passes through to the component, chosen by SNI.
        L4 = "l4",
        /// The proxy terminates TLS and forwards HTTP.
        L7 = "l7",
        Tcp = "tcp",
        Udp = "udp",
    }
}

impl RouteMode {
    /// `None` unless the route has its port to itself, and carries whatever comes.
    pub fn whole_port(self) -> Option<Protocol> {
        match self {
            Self::L4 | Self::L7 => None,
            Self::Tcp => Some(Protocol::Tcp),
            Self::Udp => Some(Protocol::Udp),
        }
    }

    pub fn protocol(self) -> Protocol {
        self.whole_port().unwrap_or(Protocol::Tcp)
    }
}

impl From<Protocol> for RouteMode {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Tcp => Self::Tcp,
            Protocol::Udp => Self::Udp,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Route {
    pub name: Option<String>,
    /// The proxy's listener.
    pub port: u16,
    pub mode: RouteMode,
    /// `None`: the service's name in the zone. A public `l4` or `l7` route always has one.
    pub hostname: Option<Hostname>,
    pub public: bool,
    pub container_port: Option<u16>,
    pub backend_tls: bool,
    #[serde(flatten)]
    pub rules: Rules,
    pub public_port: Option<u16>,
    pub proxy_protocol: bool,
}

/// A port on which a component takes routed traffic. Several routes may share one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Backend {
    /// `None`: the agent picks the port and tells the component.
    pub container_port: Option<u16>,
    /// The variables that carry a picked port.
    pub variables: Vec<String>,
    pub protocol: Protocol,
}

impl Backend {
    pub fn key_of(container_port: u16) -> String {
        format!("container/{container_port}")
    }
}

impl Route {
    /// Equal for routes of one component that share a backend. Agents store it.
    pub fn backend_key(&self) -> String {
        match self.container_port {
            Some(port) if self.mode == RouteMode::Udp => Backend::key_of(port) + "/udp",
            Some(port) => Backend::key_of(port),
            None => format!("{}/{}", self.mode, self.port),
        }
    }

    /// The port that a `tcp` or `udp` route has on the edge.
    pub fn edge_port(&self) -> Option<(Protocol, u16)> {
        Some((self.mode.whole_port().filter(|_| self.public)?, self.public_port.unwrap_or(self.port)))
    }

    /// The name by which a proxy chooses it. That of a `tcp` or `udp` route only chooses its edge.
    pub fn own_name(&self) -> Option<&Hostname> {
        self.hostname.as_ref().filter(|_| self.mode.whole_port().is_none())
    }

    /// Every name that it claims.
    pub fn names(&self) -> impl Iterator<Item = &Hostname> {
        self.own_name().into_iter().chain(&self.rules.redirect_from)
    }

    /// Whether the two can have one hostname. An edge could reach a private path through a public one's name.
    pub fn can_share_with(&self, other: &Self) -> bool {
        [self.mode, other.mode] == [RouteMode::L7; 2]
            && self.public == other.public
            && !self.rules.path.is_like(&other.rules.path)
    }

    pub(super) fn variable(&self) -> Option<String> {
        Some(format!("PORT_{}", self.name.as_ref()?.to_ascii_uppercase().replace('-', "_")))
    }
}

impl ComponentSpec {
    /// The first that a connection can be made to.
    pub fn first_tcp_route(&self) -> Option<&Route> {
        self.routes.iter().find(|route| route.mode != RouteMode::Udp)
    }

    /// By [`Route::backend_key`]. A port that only the health check asks is among them.
    pub fn backends(&self) -> BTreeMap<String, Backend> {
        let mut backends = BTreeMap::<String, Backend>::new();
        for route in &self.routes {
            let backend = backends.entry(route.backend_key()).or_default();
            (backend.container_port, backend.protocol) = (route.container_port, route.mode.protocol());
            backend.variables.extend(route.variable().filter(|_| route.container_port.is_none()));
        }
        if let Some(port) = self.checked_port() {
            backends.entry(Backend::key_of(port)).or_default().container_port = Some(port);
        }
        let mut picked = backends.values_mut().filter(|backend| backend.container_port.is_none());
        if let (Some(only), None) = (picked.next(), picked.next()) {
            only.variables.push("PORT".into());
        }
        backends
    }
}

/// A name that the proxy on a service's node answers to, on the route's port.
#[derive(Debug, Clone)]
pub struct ServedName<'a> {
    pub hostname: Hostname,
    pub component: &'a ComponentSpec,
    pub route: &'a Route,
}

impl ServiceSpec {
    /// Each route's own name and, on every port, the service's name in the zone. Where no route asks for
    /// that name, it is another name for the port's first hostname, with all of its paths.
    pub fn served_names(&self, zone: &Hostname) -> Vec<ServedName<'_>> {
        let internal = zone.of_service(&self.name);
        let mut names = Vec::from_iter(self.routes().map(|(component, route)| ServedName {
            hostname: route.own_name().unwrap_or(&internal).clone(),
            component,
            route,
        }));
        let is_implied = |served: &&ServedName| {
            let listener = |it: &ServedName| (it.route.port, it.route.mode.protocol());
            let mut on_port = names.iter().filter(|it| listener(it) == listener(served));
            on_port.clone().all(|it| it.hostname != internal)
                && on_port.next().is_some_and(|it| it.hostname == served.hostname)
        };
        let implied =
            names.iter().filter(is_implied).map(|it| ServedName { hostname: internal.clone(), ..it.clone() });
        names.extend(Vec::from_iter(implied));
        names
    }

    /// Those under which the component answers a handshake itself.
    pub fn tls_names(&self, component: &ComponentSpec, zone: &Hostname) -> BTreeSet<Hostname> {
        let served = self.served_names(zone).into_iter();
        served
            .filter(|it| it.component.name == component.name && it.route.backend_speaks_tls())
            .map(|it| it.hostname)
            .collect()
    }

    /// Those that an edge answers to.
    pub fn public_names(&self) -> impl Iterator<Item = &Hostname> {
        self.routes().filter(|(_, route)| route.public).flat_map(|(_, route)| route.names())
    }
}

impl From<&Route> for v1::RouteSpec {
    fn from(route: &Route) -> Self {
        Self {
            name: or_empty(route.name.as_ref()),
            port: route.port.into(),
            mode: route.mode.to_string(),
            hostname: or_empty(route.hostname.as_ref()),
            public: route.public,
            container_port: route.container_port.unwrap_or_default().into(),
            backend_tls: route.backend_tls,
            path: route.rules.path.to_string(),
            strip_path: route.rules.strip_path,
            redirect_from: route.rules.redirect_from.iter().map(ToString::to_string).collect(),
            basic_auth: or_empty(route.rules.basic_auth.as_ref()),
            forward_auth: or_empty(route.rules.forward_auth.as_ref()),
            allow: route.rules.allow.iter().map(ToString::to_string).collect(),
            rate_limit: or_empty(route.rules.rate_limit),
            headers: route.rules.headers.clone(),
            public_port: route.public_port.unwrap_or_default().into(),
            proxy_protocol: route.proxy_protocol,
        }
    }
}
