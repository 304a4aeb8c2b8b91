//! Routes: how a node's proxy reaches a component.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{ComponentSpec, ServiceSpec};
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
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Route {
    pub name: Option<String>,
    /// The proxy's listener.
    pub port: u16,
    pub mode: RouteMode,
    /// `None`: the service's name in the zone. A public route always has one.
    pub hostname: Option<Hostname>,
    pub public: bool,
    pub container_port: Option<u16>,
    pub backend_tls: bool,
}

/// A port on which a component takes routed traffic. Several routes may share one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Backend {
    /// `None`: the agent picks the port and tells the component.
    pub container_port: Option<u16>,
    /// The variables that carry a picked port.
    pub variables: Vec<String>,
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
            Some(port) => Backend::key_of(port),
            None => format!("{}/{}", self.mode, self.port),
        }
    }

    pub(super) fn variable(&self) -> Option<String> {
        Some(format!("PORT_{}", self.name.as_ref()?.to_ascii_uppercase().replace('-', "_")))
    }
}

impl ComponentSpec {
    /// By [`Route::backend_key`]. A port that only the health check asks is among them.
    pub fn backends(&self) -> BTreeMap<String, Backend> {
        let mut backends = BTreeMap::<String, Backend>::new();
        for route in &self.routes {
            let backend = backends.entry(route.backend_key()).or_default();
            backend.container_port = route.container_port;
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
    /// that name, it leads to the port's first route.
    pub fn served_names(&self, zone: &Hostname) -> Vec<ServedName<'_>> {
        let internal = zone.of_service(&self.name);
        let own = self
            .routes()
            .map(|(component, route)| (route.hostname.as_ref().unwrap_or(&internal), component, route));
        let implied = self.routes().map(|(component, route)| (&internal, component, route));
        let mut names: Vec<ServedName> = Vec::new();
        for (hostname, component, route) in own.chain(implied) {
            if !names.iter().any(|known| known.hostname == *hostname && known.route.port == route.port) {
                names.push(ServedName { hostname: hostname.clone(), component, route });
            }
        }
        names
    }

    /// With their routes' ports.
    pub fn public_names(&self) -> impl Iterator<Item = (&Hostname, u16)> {
        self.routes()
            .filter(|(_, route)| route.public)
            .filter_map(|(_, route)| Some((route.hostname.as_ref()?, route.port)))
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
        }
    }
}
