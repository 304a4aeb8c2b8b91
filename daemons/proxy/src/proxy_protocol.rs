//! Telling a `tcp` route's backend who its client is.

use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use mcp_proto::store;

pub struct ProxyProtocol {
    edges: Vec<IpAddr>,
    pub source: Option<IpAddr>,
}

impl ProxyProtocol {
    pub fn parse(wire: &store::ProxyProtocol) -> anyhow::Result<Self> {
        let edges = wire.edges.iter().map(|edge| edge.parse().context("an edge's address is not one"));
        Ok(Self { edges: edges.collect::<Result<_, _>>()?, source: wire.source.parse().ok() })
    }

    /// Version 1, which every server that knows the protocol reads.
    pub fn line(&self, from: SocketAddr, to: SocketAddr) -> Option<String> {
        let (ip, family) = (from.ip().to_canonical(), if to.is_ipv4() { 4 } else { 6 });
        (!self.edges.contains(&ip))
            .then(|| format!("PROXY TCP{family} {ip} {} {} {}\r\n", to.ip(), from.port(), to.port()))
    }
}
