//! The agent's table, parsed. Building one never fails: a part that makes no sense carries its error and
//! holds up no other. Counts, certificates and pooled connections pass from each table to the next.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::SocketAddr,
    str::FromStr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::{Context, ensure};
use mcp_proto::{dial::ListenAddress, names::Hostname, network::Network, store, v1::ProxyListenerInfo};

use crate::{
    certificate::Reread,
    config::listen_address,
    failure::{Tally, rejected},
    route::Route,
    trust::EdgeTrust,
    zone::Zone,
};

#[derive(Default)]
pub struct Table {
    pub id: String,
    /// In the agent's order, each with its address as the agent wrote it.
    listed: Vec<(String, Result<Arc<Listener>, String>)>,
    listeners: HashMap<ListenAddress, Arc<Listener>>,
    pub plain: Part<Plain>,
    pub zone: Part<Zone>,
}

/// Something that a table may leave out.
#[derive(Default)]
pub enum Part<T> {
    #[default]
    Absent,
    Invalid(String),
    Served(T),
}

impl<T> Part<T> {
    fn new(what: &str, parsed: Option<anyhow::Result<T>>) -> Self {
        match parsed {
            None => Self::Absent,
            Some(Ok(part)) => Self::Served(part),
            Some(Err(error)) => Self::Invalid(rejected(what, &error)),
        }
    }

    pub fn served(&self) -> Option<&T> {
        match self {
            Self::Served(part) => Some(part),
            Self::Absent | Self::Invalid(_) => None,
        }
    }

    pub fn error(&self, unbound: impl FnOnce(&T) -> Option<String>) -> String {
        match self {
            Self::Absent => String::new(),
            Self::Invalid(error) => error.clone(),
            Self::Served(part) => unbound(part).unwrap_or_default(),
        }
    }
}

impl Table {
    pub fn build(wire: store::ProxyTable, previous: &Self) -> Self {
        let mut table = Self {
            id: wire.id,
            plain: Part::new("plain HTTP", wire.plain.map(Plain::parse)),
            zone: Part::new("zone", wire.zone.map(Zone::parse)),
            ..Self::default()
        };
        for listener in wire.listeners {
            let written = listener.address.clone();
            let built = listen_address(&written).and_then(|address| {
                ensure!(!table.listeners.contains_key(&address), "{address} is listed twice");
                let previous = previous.listeners.get(&address).map(Arc::as_ref);
                let listener = Arc::new(Listener::build(address, listener, previous));
                table.listeners.insert(address, listener.clone());
                Ok(listener)
            });
            let built = built.map_err(|error| rejected(&written, &error));
            table.listed.push((written, built));
        }
        table
    }

    /// The listener that owns connections made to `local`.
    pub fn listener_at(&self, local: SocketAddr) -> Option<&Arc<Listener>> {
        let at = |ip| self.listeners.get(&ListenAddress { ip, port: local.port() });
        at(Some(local.ip())).or_else(|| at(None))
    }

    pub fn sockets(&self) -> BTreeSet<Socket> {
        let routes = self.listeners.keys().map(|address| (Purpose::Routes, *address));
        let plain = self.plain.served().map(|plain| (Purpose::Plain, plain.address));
        let dns = [Purpose::DnsUdp, Purpose::DnsTcp]
            .map(|purpose| self.zone.served().map(|zone| (purpose, zone.address)));
        routes.chain(plain).chain(dns.into_iter().flatten()).collect()
    }

    /// Each with its address.
    pub fn listeners(&self) -> impl Iterator<Item = (&str, &Listener)> {
        self.listed.iter().filter_map(|(address, built)| Some((address.as_str(), built.as_deref().ok()?)))
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.listeners.values().flat_map(|listener| &listener.listed)
    }

    /// Catches up with the files and the clock. It blocks.
    pub fn refresh(&self, reread: Reread) {
        for route in self.routes() {
            route.refresh(reread);
        }
        if let Some(zone) = self.zone.served() {
            zone.forwarder.refresh();
        }
    }

    pub fn describe(&self, unbound: impl Fn(ListenAddress) -> Option<String>) -> Vec<ProxyListenerInfo> {
        let describe = |(addr, listener): &(String, Result<Arc<Listener>, String>)| match listener {
            Ok(listener) => ProxyListenerInfo {
                addr: addr.clone(),
                active_connections: listener.tally.open.load(Relaxed),
                routes: listener.listed.iter().map(|route| route.describe()).collect(),
                error: unbound(listener.address).unwrap_or_default(),
                failures: listener.tally.failures(),
            },
            Err(error) => {
                ProxyListenerInfo { addr: addr.clone(), error: error.clone(), ..Default::default() }
            }
        };
        self.listed.iter().map(describe).collect()
    }
}

fn valid<T: FromStr<Err: Into<anyhow::Error>>>(text: &impl AsRef<str>) -> Option<T> {
    text.as_ref().parse().map_err(|bad: T::Err| rejected(text.as_ref(), &bad.into())).ok()
}

pub struct Listener {
    address: ListenAddress,
    listed: Vec<Arc<Route>>,
    routes: HashMap<Hostname, Arc<Route>>,
    pub trust: Arc<EdgeTrust>,
    pub trusted_proxies: Vec<Network>,
    pub tally: Arc<Tally>,
}

impl Listener {
    fn build(address: ListenAddress, wire: store::Listener, previous: Option<&Self>) -> Self {
        let trust = previous.map(|previous| previous.trust.clone());
        let mut listener = Self {
            address,
            listed: Vec::new(),
            routes: HashMap::new(),
            trusted_proxies: wire.trusted_proxies.iter().filter_map(valid).collect(),
            trust: trust
                .filter(|trust| trust.pem == wire.edge_ca_pem && trust.revoked == wire.revoked_nodes)
                .unwrap_or_else(|| Arc::new(EdgeTrust::new(wire.edge_ca_pem, wire.revoked_nodes))),
            tally: previous.map_or_else(|| Arc::new(Tally::new(address)), |previous| previous.tally.clone()),
        };
        for wire in wire.routes {
            let route = match listener.unused_name(&wire.hostname) {
                Ok(name) => {
                    let previous = previous.and_then(|previous| previous.route(name.as_str()));
                    let route = Route::build(wire, &name, address, &listener.trust, previous);
                    listener.routes.insert(name, route.clone());
                    route
                }
                Err(error) => Route::nameless(wire, &error),
            };
            listener.listed.push(route);
        }
        listener
    }

    fn unused_name(&self, text: &str) -> anyhow::Result<Hostname> {
        let name: Hostname = text.parse()?;
        ensure!(!self.routes.contains_key(&name), "{name} is listed twice on {}", self.address);
        Ok(name)
    }

    pub fn named_routes(&self) -> impl Iterator<Item = (&str, &Route)> {
        self.routes.iter().map(|(name, route)| (name.as_str(), &**route))
    }

    /// `name` is in lower case, with no final dot.
    pub fn route(&self, name: &str) -> Option<&Arc<Route>> {
        self.routes.get(name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Routes,
    Plain,
    DnsUdp,
    DnsTcp,
}

pub type Socket = (Purpose, ListenAddress);

/// Plain HTTP on an edge.
pub struct Plain {
    pub address: ListenAddress,
    pub hostnames: HashSet<Hostname>,
    /// Follows the hostname in a redirect.
    pub port_suffix: String,
    pub challenges: BTreeMap<String, String>,
}

impl Plain {
    fn parse(wire: store::PlainListener) -> anyhow::Result<Self> {
        let port_suffix = match u16::try_from(wire.https_port).context("https_port is not a port")? {
            0 | 443 => String::new(),
            port => format!(":{port}"),
        };
        Ok(Self {
            address: listen_address(&wire.address)?,
            hostnames: wire.hostnames.iter().filter_map(valid).collect(),
            port_suffix,
            challenges: wire.challenges,
        })
    }
}
