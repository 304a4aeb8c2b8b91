//! The ports behind routes. Each is given to one service, and only this node's proxy reaches it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, TcpListener, UdpSocket},
    ops::RangeInclusive,
    sync::Mutex,
};

use anyhow::Context;
use mcp_chassis::database::lock;
use mcp_proto::names::ServiceName;

/// Ends where Linux begins to pick ports for outgoing connections.
const ROUTE_PORTS: RangeInclusive<u16> = 10_000..=32_767;

/// Routed ports are bound here, so that only this node's proxy reaches them.
pub const BACKEND_IP: Ipv4Addr = Ipv4Addr::LOCALHOST;

#[derive(Default)]
pub struct Ports(Mutex<BTreeMap<ServiceName, BTreeSet<u32>>>);

impl Ports {
    /// A port that nothing listens on and no service here has been given.
    pub fn pick(&self, service: &ServiceName) -> anyhow::Result<u32> {
        let mut given = lock(&self.0);
        let start = fastrand::u16(ROUTE_PORTS);
        let port = (start..=*ROUTE_PORTS.end())
            .chain(*ROUTE_PORTS.start()..start)
            .map(u32::from)
            .find(|port| !given.values().any(|ports| ports.contains(port)) && is_free(*port))
            .context("no port from 10000 to 32767 is free for a route")?;
        given.entry(service.clone()).or_default().insert(port);
        Ok(port)
    }

    /// Keeps these for the service, and frees any other that it was given.
    pub fn keep(&self, service: &ServiceName, ports: impl Iterator<Item = u32>) {
        lock(&self.0).insert(service.clone(), ports.collect());
    }
}

pub fn is_free(port: u32) -> bool {
    u16::try_from(port).is_ok_and(|port| {
        TcpListener::bind((BACKEND_IP, port)).is_ok() && UdpSocket::bind((BACKEND_IP, port)).is_ok()
    })
}
