//! The sockets of a daemon's gRPC port: on loopback and its own addresses, and on no public one unasked.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::{pending, poll_fn},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    task::Poll,
    time::Duration,
};

use futures_util::future::join_all;
use mcp_proto::{
    dial::{Address, ListenAddress},
    ips::{is_private, is_shared},
};
use tokio::{
    net::{TcpListener, TcpStream, lookup_host},
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{config::ControlAddress, sockets};

/// A name may resolve, or an interface appear, only once the overlay is up.
const LOOK_EVERY: Duration = Duration::from_secs(5);

/// Where others reach a daemon.
pub struct OwnAddresses {
    /// From its configuration.
    pub named: Vec<Address>,
    /// One that it finds by itself, if it does.
    pub found: Option<watch::Receiver<Option<IpAddr>>>,
}

fn private_addresses() -> impl Iterator<Item = IpAddr> {
    let all = if_addrs::get_if_addrs().into_iter().flatten().map(|interface| interface.ip());
    all.filter(|ip| is_private(*ip) || is_shared(*ip))
}

impl OwnAddresses {
    /// With whether they may change with time.
    async fn look(&mut self) -> (BTreeSet<IpAddr>, bool) {
        let hosts = Vec::from_iter(self.named.iter().map(Address::host));
        let answers =
            join_all(hosts.iter().map(|host| timeout(LOOK_EVERY, lookup_host((host.as_str(), 0))))).await;
        let mut ips =
            BTreeSet::from_iter(answers.into_iter().flatten().flatten().flatten().map(|it| it.ip()));
        let has_names = hosts.iter().any(|host| host.parse::<IpAddr>().is_err());
        // A machine's own name often resolves to loopback on it, which says nothing of how others reach it.
        let is_unknown =
            self.found.is_none() && (hosts.is_empty() || has_names) && ips.iter().all(IpAddr::is_loopback);
        if is_unknown {
            ips.extend(private_addresses());
        }
        ips.extend(self.found.as_mut().and_then(|found| *found.borrow_and_update()));
        (ips, has_names || is_unknown)
    }

    async fn changed(&mut self) {
        if let Some(found) = &mut self.found
            && found.changed().await.is_ok()
        {
            return;
        }
        pending().await
    }
}

pub struct Listeners {
    address: ControlAddress,
    /// `None` for one that could not be opened. None is closed, since a resolver that fails must cut nobody off.
    sockets: watch::Sender<BTreeMap<IpAddr, Option<TcpListener>>>,
    has_looked: watch::Sender<bool>,
}

impl Listeners {
    /// Opens the first socket, so that a port that is taken stops the daemon.
    pub fn open(address: ControlAddress) -> io::Result<Self> {
        let ip = address.ip.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let first = match address.is_everywhere {
            true => sockets::listen_tcp(ListenAddress { ip: None, port: address.port })?,
            false => sockets::listen_tcp_ahead(SocketAddr::new(ip, address.port))?,
        };
        let has_looked = watch::Sender::new(address.ip.is_some() || address.is_everywhere);
        Ok(Self { address, sockets: watch::Sender::new([(ip, Some(first))].into()), has_looked })
    }

    /// Ends once each address that is known at the start has its socket.
    pub fn listening(&self) -> impl Future<Output = ()> + use<> {
        let mut has_looked = self.has_looked.subscribe();
        async move { drop(has_looked.wait_for(|it| *it).await) }
    }

    fn add(&self, ip: IpAddr) {
        let address = SocketAddr::new(ip, self.address.port);
        self.sockets.send_if_modified(|all| {
            if all.get(&ip).is_some_and(Option::is_some) {
                return false;
            }
            let opened = sockets::listen_tcp_ahead(address);
            match &opened {
                _ if ip.is_loopback() => {}
                Ok(_) => info!(%address, "listening"),
                Err(error) if !all.contains_key(&ip) => {
                    warn!(%address, %error, "cannot listen; will keep trying")
                }
                Err(_) => {}
            }
            all.insert(ip, opened.ok());
            true
        });
    }

    /// Opens a socket for each of the daemon's addresses, as they become known.
    pub async fn keep(&self, mut own: OwnAddresses) -> std::convert::Infallible {
        if self.address.ip.is_some() || self.address.is_everywhere {
            return pending().await;
        }
        self.add(Ipv6Addr::LOCALHOST.into());
        loop {
            let (ips, may_change) = own.look().await;
            ips.iter().for_each(|ip| self.add(*ip));
            self.has_looked.send_replace(true);
            let has_failed = ips.iter().any(|ip| matches!(self.sockets.borrow().get(ip), Some(None)));
            tokio::select! {
                () = own.changed() => {}
                () = sleep(LOOK_EVERY), if may_change || has_failed => {}
            }
        }
    }

    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let mut added = self.sockets.subscribe();
        loop {
            let any = poll_fn(|context| {
                let all = self.sockets.borrow();
                let mut polled = all.values().flatten().map(|listener| listener.poll_accept(context));
                polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            tokio::select! {
                accepted = any => return accepted,
                _ = added.changed() => {}
            }
        }
    }
}
