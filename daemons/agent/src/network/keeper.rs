//! `mcp-agent network`: probes the peers, and keeps the interface in line with the table and with what it hears.

use std::{
    convert::Infallible,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use mcp_chassis::{daemon, database::lock};
use mcp_proto::{
    dial::Address,
    internal::{LinkProbe, NetworkReport},
    names::or_empty,
    peers::{self, Peer, PeerTable},
    v1::PeerLink,
};
use prost::Message;
use tokio::{
    net::{UdpSocket, lookup_host},
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::info;

use super::{
    device::{self, Peers},
    files::{self, NetworkConfig, NetworkSection},
    firewall,
    paths::{self, Neighbours, PROBE_EVERY},
};

/// On each node's twin address.
const PROBE_PORT: u16 = 9443;
/// WireGuard tries a handshake every 5 s.
const TRY_EACH_ENDPOINT: Duration = Duration::from_secs(7);
const LOOKUP_LIMIT: Duration = Duration::from_secs(3);
/// A reload of the machine's firewall may delete every table.
const RENEW_FIREWALL: Duration = Duration::from_secs(60);

struct Keeper {
    config: NetworkSection,
    socket: UdpSocket,
    neighbours: Mutex<Neighbours>,
    /// The peers' addresses.
    targets: Mutex<Vec<Ipv4Addr>>,
    link_came_up: Notify,
}

pub async fn run() -> Result<()> {
    let config = daemon::configure(files::CONFIG.as_ref(), |_: &NetworkConfig| Default::default())?.network;
    ensure!(
        config.range.has_node_at(config.address),
        "{}: the address is not in the range's lower half",
        files::CONFIG
    );
    firewall::apply(config.range).await?;
    device::bring_up(config).await?;
    let socket = UdpSocket::bind((config.range.twin(config.address), PROBE_PORT)).await;
    let keeper = Keeper {
        config,
        socket: socket.with_context(|| format!("cannot listen on UDP port {PROBE_PORT}"))?,
        neighbours: Neighbours::new(config.range).into(),
        targets: Mutex::default(),
        link_came_up: Notify::new(),
    };
    let has_reported = Notify::new();
    tokio::select! {
        never = keeper.listen() => match never {},
        never = keeper.keep_probing() => match never {},
        never = daemon::announce_ready(has_reported.notified()) => match never {},
        // The interface has gone, or wireguard-go has. The next start makes it again.
        Err(error) = keeper.keep_device(&has_reported) => Err(error),
    }
}

impl Keeper {
    async fn probe(&self, peer: Ipv4Addr) {
        let probe = lock(&self.neighbours).probe_for(peer, Instant::now()).encode_to_vec();
        // It fails for a peer that has no endpoint yet.
        let _ = self.socket.send_to(&probe, (self.config.range.twin(peer), PROBE_PORT)).await;
    }

    async fn probe_all(&self) {
        let targets = lock(&self.targets).clone();
        join_all(targets.into_iter().map(|peer| self.probe(peer))).await;
    }

    async fn keep_probing(&self) -> Infallible {
        loop {
            self.probe_all().await;
            sleep(PROBE_EVERY).await;
        }
    }

    /// WireGuard has checked that a packet from a twin address comes from that node.
    async fn listen(&self) -> Infallible {
        let mut buffer = [0; 4096];
        loop {
            let Ok((length, SocketAddr::V4(from))) = self.socket.recv_from(&mut buffer).await else {
                continue;
            };
            let peer = self.config.range.twin(*from.ip());
            let is_peer = from.port() == PROBE_PORT && lock(&self.targets).contains(&peer);
            let Some(probe) = LinkProbe::decode(&buffer[..length]).ok().filter(|_| is_peer) else { continue };
            let (is_news, has_come_up) = {
                let (mut neighbours, now) = (lock(&self.neighbours), Instant::now());
                let was_linked = neighbours.is_linked(peer, now);
                (neighbours.hear(peer, probe, now), !was_linked && neighbours.is_linked(peer, now))
            };
            if is_news {
                self.probe(peer).await;
            }
            if has_come_up {
                self.link_came_up.notify_one();
            }
        }
    }

    fn own_endpoints(&self) -> Vec<Address> {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        peers::endpoints_among(interfaces.iter().map(|it| (it.name.as_str(), it.ip())), self.config.port)
    }

    /// Gives each peer that has no link the next of its endpoints. WireGuard itself follows one that calls from elsewhere.
    async fn try_endpoints(&self, all: &[&Peer], wanted: &mut Peers, is_due: bool) {
        let own = Vec::from_iter(self.own_endpoints().iter().filter_map(Address::ip));
        let is_lost = |peer: &&&Peer| {
            let Some(state) = wanted.get(&peer.key) else { return false };
            let has_just_called = state.last_handshake.is_some_and(|it| {
                jiff::Timestamp::now().duration_since(it).unsigned_abs() < TRY_EACH_ENDPOINT
            });
            (is_due || state.endpoint.is_none())
                && !has_just_called
                && !lock(&self.neighbours).is_linked(peer.address, Instant::now())
        };
        let lost = Vec::from_iter(all.iter().filter(is_lost));
        for (peer, candidates) in
            lost.iter().zip(join_all(lost.iter().map(|peer| candidates(peer, &own))).await)
        {
            let state = wanted.entry(peer.key).or_default();
            let mut later = candidates.iter().skip_while(|it| Some(**it) != state.endpoint).skip(1);
            state.endpoint = later.next().or(candidates.first()).copied().or(state.endpoint);
        }
    }

    async fn keep_device(&self, has_reported: &Notify) -> Result<Infallible> {
        let NetworkSection { range, address, .. } = self.config;
        let (mut tried_endpoints, mut set_firewall) = (Instant::now(), Instant::now());
        let (mut firewall_error, mut told) = (None, Vec::new());
        loop {
            if set_firewall.elapsed() > RENEW_FIREWALL {
                (set_firewall, firewall_error) = (Instant::now(), firewall::apply(range).await.err());
            }
            let (device, table) = (device::peers().await?, files::table());
            let error =
                or_empty(table.as_ref().err().or(firewall_error.as_ref()).map(|it| format!("{it:#}")));
            let mut report =
                NetworkReport { in_kernel: device::is_in_kernel(), error, ..NetworkReport::default() };
            // With a table that can't be read, the interface keeps the peers that it has.
            if let Ok(table) = &table {
                let all = paths::others(table, range, address);
                let mut wanted = lock(&self.neighbours).routes(&all, &device, Instant::now());
                let is_due = tried_endpoints.elapsed() > TRY_EACH_ENDPOINT;
                if is_due {
                    tried_endpoints = Instant::now();
                }
                self.try_endpoints(&all, &mut wanted, is_due).await;
                device::change(&device, &wanted).await?;
                let targets = Vec::from_iter(all.iter().map(|peer| peer.address));
                if std::mem::replace(&mut *lock(&self.targets), targets.clone()) != targets {
                    self.probe_all().await;
                }
                let link = |peer: &&Peer| lock(&self.neighbours).link_to(peer, &all, &device, Instant::now());
                (report.links, report.own) = (all.iter().map(link).collect(), self.own_entry(table));
            }
            log_changes(&mut told, &report.links);
            files::write_report(&report)?;
            has_reported.notify_one();
            let _ = timeout(PROBE_EVERY, self.link_came_up.notified()).await;
        }
    }

    fn own_entry(&self, table: &PeerTable) -> Option<mcp_proto::store::Peer> {
        let own =
            table.members().filter(|it| it.address == self.config.address).max_by_key(|it| it.generation)?;
        Some((&Peer { found_endpoints: self.own_endpoints(), ..own.clone() }).into())
    }
}

/// Names are looked up each time, so that one which follows a changing address is followed.
async fn candidates(peer: &Peer, own: &[IpAddr]) -> Vec<SocketAddr> {
    let look_up = async |it: &Address| timeout(LOOKUP_LIMIT, lookup_host((it.host(), it.port))).await;
    let given =
        join_all(peer.given_endpoints.iter().map(look_up)).await.into_iter().flatten().flatten().flatten();
    let found = peer.found_endpoints.iter().filter_map(|it| Some(SocketAddr::new(it.ip()?, it.port)));
    let mut all = Vec::new();
    for endpoint in given.chain(found).filter(|it| paths::may_reach(*it, own)) {
        if !all.contains(&endpoint) {
            all.push(endpoint);
        }
    }
    all
}

fn log_changes(told: &mut Vec<(String, String)>, links: &[PeerLink]) {
    let now = Vec::from_iter(links.iter().map(|link| (link.peer.clone(), link.route())));
    now.iter().filter(|it| !told.contains(it)).for_each(|(peer, path)| info!(peer, "{path}"));
    *told = now;
}
