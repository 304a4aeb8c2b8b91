//! The agent's table, parsed. Building one never fails: a part that makes no sense carries its error and
//! holds up no other. Counts, certificates and pooled connections pass from each table to the next.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::{Context, ensure};
use mcp_proto::{dial::ListenAddress, names::Hostname, spec::Protocol, store, v1::ProxyListenerInfo};

use crate::{
    certificate::Reread,
    config::listen_address,
    failure::{rejected, valid},
    listener::Listener,
    route::Route,
    zone::Zone,
};

#[derive(Default)]
pub struct Table {
    pub id: String,
    /// In the agent's order, each with its address as the agent wrote it.
    listed: Vec<(String, Result<Arc<Listener>, String>)>,
    listeners: HashMap<(Protocol, ListenAddress), Arc<Listener>>,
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
            let (address, protocol) =
                written.strip_suffix("/udp").map_or((&*written, Protocol::Tcp), |it| (it, Protocol::Udp));
            let built = listen_address(address).and_then(|address| {
                ensure!(!table.listeners.contains_key(&(protocol, address)), "{address} is listed twice");
                let previous = previous.listeners.get(&(protocol, address)).map(Arc::as_ref);
                let listener = Arc::new(Listener::build(address, protocol, listener, previous));
                table.listeners.insert((protocol, address), listener.clone());
                Ok(listener)
            });
            let built = built.map_err(|error| rejected(&written, &error));
            table.listed.push((written, built));
        }
        table
    }

    /// The listener that owns connections made to `local`.
    pub fn listener_at(&self, local: SocketAddr) -> Option<&Arc<Listener>> {
        self.listener_of(Protocol::Tcp, local)
    }

    pub fn listener_of(&self, protocol: Protocol, local: SocketAddr) -> Option<&Arc<Listener>> {
        let at = |ip| self.listeners.get(&(protocol, ListenAddress { ip, port: local.port() }));
        at(Some(local.ip())).or_else(|| at(None))
    }

    pub fn sockets(&self) -> BTreeSet<Socket> {
        let routes =
            self.listeners.keys().map(|(protocol, address)| (Purpose::of_routes(*protocol), *address));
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
        self.listeners.values().flat_map(|listener| listener.hosts.values()).flat_map(|host| &host.routes)
    }

    /// Catches up with the files and the clock. It blocks.
    pub fn refresh(&self, reread: Reread) {
        for host in self.listeners.values().flat_map(|listener| listener.hosts.values()) {
            host.refresh(reread);
        }
        if let Some(zone) = self.zone.served() {
            zone.forwarder.refresh();
        }
    }

    pub fn describe(
        &self,
        unbound: impl Fn(Purpose, ListenAddress) -> Option<String>,
    ) -> Vec<ProxyListenerInfo> {
        let describe = |(addr, listener): &(String, Result<Arc<Listener>, String>)| match listener {
            Ok(listener) => ProxyListenerInfo {
                addr: addr.clone(),
                active_connections: listener.tally.open.load(Relaxed),
                routes: listener.describe_routes(),
                error: unbound(Purpose::of_routes(listener.protocol), listener.address).unwrap_or_default(),
                failures: listener.tally.failures(),
            },
            Err(error) => {
                ProxyListenerInfo { addr: addr.clone(), error: error.clone(), ..Default::default() }
            }
        };
        self.listed.iter().map(describe).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Routes,
    Plain,
    DnsUdp,
    DnsTcp,
    UdpRoute,
}

impl Purpose {
    fn of_routes(protocol: Protocol) -> Self {
        if protocol == Protocol::Udp { Self::UdpRoute } else { Self::Routes }
    }

    pub fn is_udp(self) -> bool {
        matches!(self, Self::DnsUdp | Self::UdpRoute)
    }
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
