//! One address and port of the table, with its virtual hosts.

use std::{collections::HashMap, sync::Arc};

use anyhow::ensure;
use mcp_proto::{
    dial::ListenAddress,
    names::Hostname,
    network::Network,
    spec::{Protocol, RouteMode},
    store,
    v1::ProxyRouteInfo,
};

use crate::{
    failure::{Tally, valid},
    host::VirtualHost,
    route::Route,
    trust::EdgeTrust,
};

pub struct Listener {
    pub address: ListenAddress,
    pub protocol: Protocol,
    /// In the agent's order, each with its host unless it has none.
    listed: Vec<(Option<Hostname>, Arc<Route>)>,
    pub hosts: HashMap<Hostname, Arc<VirtualHost>>,
    pub trust: Arc<EdgeTrust>,
    pub trusted_proxies: Vec<Network>,
    pub tally: Arc<Tally>,
}

/// The name that stands for this one, among others.
pub fn wildcard_for(name: &str) -> Option<String> {
    let (label, rest) = name.split_once('.')?;
    let is_label =
        !label.is_empty() && label.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
    is_label.then(|| format!("*.{rest}"))
}

impl Listener {
    pub fn build(
        address: ListenAddress,
        protocol: Protocol,
        wire: store::Listener,
        previous: Option<&Self>,
    ) -> Self {
        let trust = previous.map(|previous| previous.trust.clone());
        let trust = trust
            .filter(|trust| trust.pem == wire.edge_ca_pem && trust.revoked == wire.revoked_nodes)
            .unwrap_or_else(|| Arc::new(EdgeTrust::new(wire.edge_ca_pem, wire.revoked_nodes)));
        let earlier =
            |name: &Hostname| previous.and_then(|previous| previous.hosts.get(name)).map(Arc::as_ref);
        let (mut listed, mut by_name) = (Vec::new(), HashMap::<Hostname, Vec<Arc<Route>>>::new());
        let is_alone = wire.routes.len() == 1;
        for wire in wire.routes {
            let mut place = || {
                let name: Hostname = wire.hostname.parse()?;
                let route = Route::build(
                    wire.clone(),
                    &name,
                    address,
                    earlier(&name).and_then(|it| it.route(&wire.path)),
                );
                let fits = route
                    .mode
                    .is_none_or(|it| it.protocol() == protocol && (is_alone || it.whole_port().is_none()));
                ensure!(fits, "a tcp or udp route needs a listener of its own");
                let can_share =
                    |other: &Arc<Route>| other.path() != route.path() && other.is_http() && route.is_http();
                ensure!(
                    by_name.get(&name).into_iter().flatten().all(can_share),
                    "{name} is listed twice on {address}"
                );
                by_name.entry(name.clone()).or_default().push(route.clone());
                Ok((Some(name), route))
            };
            listed.push(place().unwrap_or_else(|error| (None, Route::nameless(wire, &error))));
        }
        let host = |(name, routes): (Hostname, _)| {
            (name.clone(), Arc::new(VirtualHost::build(name.clone(), routes, &trust, earlier(&name))))
        };
        Self {
            address,
            protocol,
            listed,
            hosts: by_name.into_iter().map(host).collect(),
            trusted_proxies: wire.trusted_proxies.iter().filter_map(valid).collect(),
            tally: previous.map_or_else(|| Arc::new(Tally::new(address)), |previous| previous.tally.clone()),
            trust,
        }
    }

    pub fn named_routes(&self) -> impl Iterator<Item = (&str, &Route)> {
        self.listed.iter().filter_map(|(name, route)| Some((name.as_ref()?.as_str(), &**route)))
    }

    /// `name` is in lower case, with no final dot.
    pub fn host(&self, name: &str) -> Option<&Arc<VirtualHost>> {
        self.hosts.get(name).or_else(|| self.hosts.get(&*wildcard_for(name)?))
    }

    /// Its `tcp` or `udp` route, if that is what it has.
    pub fn whole_port(&self) -> Option<(&Hostname, &Arc<Route>)> {
        let (name, route) = self.listed.first()?;
        route.mode.and_then(RouteMode::whole_port).and(name.as_ref()).map(|name| (name, route))
    }

    pub fn describe_routes(&self) -> Vec<ProxyRouteInfo> {
        let describe = |(name, route): &(Option<Hostname>, Arc<Route>)| match name
            .as_ref()
            .and_then(|it| self.hosts.get(it))
        {
            Some(host) => {
                route.describe(host.terminated().and_then(|it| it.certificate.describe()), host.errors())
            }
            None => route.describe(None, Vec::new()),
        };
        self.listed.iter().map(describe).collect()
    }
}
