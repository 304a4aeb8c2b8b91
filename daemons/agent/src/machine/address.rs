//! The node's own address on the overlay.
//!
//! It is the one that leads to the master. While the overlay is down, the default route leads there too, from
//! another address. So a public one is never believed, and a new one only once the master has answered it. It is kept
//! across restarts.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use mcp_chassis::{listeners::OwnAddresses, sockets};
pub use mcp_proto::ips::is_private;
use mcp_proto::{dial::Address, files};
use tokio::{
    net::{TcpStream, UdpSocket},
    sync::watch,
    time::timeout,
};
use tracing::{info, warn};

use crate::config::AgentConfig;

const CONNECT_LIMIT: Duration = Duration::from_secs(2);

pub struct OwnAddress {
    pub known: watch::Sender<Option<IpAddr>>,
    file: PathBuf,
}

/// Where the address comes from.
enum Source<'a> {
    Configured(Address),
    RouteTo(&'a Address),
    /// The node runs alone, on all its private addresses.
    None,
}

fn source(config: &AgentConfig) -> Source<'_> {
    let listen = config.server.grpc_addr;
    match (&config.agent.address, listen.ip, &config.master.address) {
        (Some(address), ..) => Source::Configured(address.clone()),
        (None, Some(ip), _) => Source::Configured(SocketAddr::new(ip, listen.port).into()),
        (None, None, Some(master)) => Source::RouteTo(master),
        (None, None, None) => Source::None,
    }
}

/// The address that the kernel would send from. Connecting a UDP socket sends nothing.
pub async fn route_to(master: &Address) -> Result<(IpAddr, SocketAddr)> {
    let target = SocketAddr::new(sockets::resolve(master).await?, master.port);
    let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await?;
    socket.connect(target).await.with_context(|| format!("no route leads to the master at {master}"))?;
    Ok((socket.local_addr()?.ip(), target))
}

impl OwnAddress {
    pub fn open(config: &AgentConfig) -> Self {
        let file = config.database.beside("address");
        let known = match source(config) {
            Source::Configured(address) => address.host().parse().ok(),
            Source::RouteTo(_) => fs::read_to_string(&file).ok().and_then(|text| text.trim().parse().ok()),
            Source::None => None,
        };
        Self { known: watch::Sender::new(known), file }
    }

    /// `None`: the node runs alone, and has been given none.
    pub fn ip(&self, config: &AgentConfig) -> Result<Option<IpAddr>> {
        match (*self.known.borrow(), source(config)) {
            (None, Source::Configured(_) | Source::RouteTo(_)) => {
                bail!("this node does not know its own address yet")
            }
            (known, _) => Ok(known),
        }
    }

    /// What the agent listens on, beside loopback.
    pub fn to_listen_on(&self, config: &AgentConfig) -> OwnAddresses {
        OwnAddresses {
            named: config.agent.address.iter().chain(&config.agent.addresses).cloned().collect(),
            found: matches!(source(config), Source::RouteTo(_)).then(|| self.known.subscribe()),
        }
    }

    /// Where `ports` with no address listen. A node whose own address is public, or that has none, has only loopback.
    pub fn for_private_ports(&self, config: &AgentConfig) -> Result<IpAddr> {
        let own = self.ip(config)?.filter(|ip| is_private(*ip) || config.is_on_overlay(*ip));
        Ok(own.unwrap_or(super::ports::BACKEND_IP.into()))
    }

    /// Where others reach this agent.
    pub fn advertised(&self, config: &AgentConfig) -> Result<Address> {
        if let Source::Configured(address) = source(config) {
            return Ok(address);
        }
        let ip = self.ip(config)?.context("set [agent] address to this node's address")?;
        Ok(SocketAddr::new(ip, config.server.grpc_addr.port).into())
    }

    /// Looks again, and stores nothing. With an error, what was known stands.
    pub async fn find(&self, config: &AgentConfig) -> Result<Option<Found>> {
        let master = match source(config) {
            Source::Configured(address) => {
                return Ok(Some(Found::Presumed(sockets::resolve(&address).await?)));
            }
            Source::RouteTo(master) => master,
            Source::None => return Ok(None),
        };
        let ((ip, target), known) = (route_to(master).await?, *self.known.borrow());
        if known == Some(ip) && self.file.exists() {
            return Ok(Some(Found::Presumed(ip)));
        }
        ensure!(
            is_private(ip) || config.is_on_overlay(ip),
            "the way to the master at {master} is from {ip}, which is public and outside [edge] overlay_networks"
        );
        let answer = timeout(CONNECT_LIMIT, TcpStream::connect(target)).await;
        // A connection that began before the overlay came up is completed over it, from the old address.
        ensure!(route_to(master).await?.0 == ip, "the way to the master at {master} has just changed");
        match answer {
            Ok(Ok(_)) => Ok(Some(Found::Proven(ip))),
            _ if known.is_none_or(|known| known == ip) && config.is_on_overlay(ip) => {
                Ok(Some(Found::Presumed(ip)))
            }
            _ => bail!("the way to the master at {master} is from {ip}, and the master does not answer that"),
        }
    }

    pub async fn refresh(&self, config: &AgentConfig) -> Result<()> {
        let Some(found) = self.find(config).await? else { return Ok(()) };
        if let Found::Proven(ip) = found
            && let Err(error) = files::write_atomically(&self.file, format!("{ip}\n"), files::PUBLIC)
        {
            warn!(error = format!("{error:#}"), "cannot store this node's address");
        }
        if self.known.send_if_modified(|known| known.replace(found.ip()) != Some(found.ip())) {
            info!(address = %found.ip(), "found this node's address");
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Found {
    /// The master has just answered it.
    Proven(IpAddr),
    Presumed(IpAddr),
}

impl Found {
    pub fn ip(self) -> IpAddr {
        let (Self::Proven(ip) | Self::Presumed(ip)) = self;
        ip
    }
}
