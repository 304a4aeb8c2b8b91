//! Choosing the path to each peer, from the probes that have come. Nothing here does I/O.
//!
//! WireGuard takes a packet only from the peer that it would send the answer to, so both ends must choose alike. A link
//! counts only if it works both ways, and of the nodes that both have a link to, both take the lowest address.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use ipnet::IpNet;
use mcp_proto::{
    internal::LinkProbe,
    names::or_empty,
    peers::{Peer, PeerTable, Range},
    v1::{PeerLink, PeerPath},
};

use super::device::{PeerState, Peers};

pub const PROBE_EVERY: Duration = Duration::from_secs(2);
const SILENT_AFTER: Duration = Duration::from_secs(10);

pub struct Neighbours {
    range: Range,
    /// Each one's last probe.
    heard: BTreeMap<Ipv4Addr, (Instant, LinkProbe)>,
}

impl Neighbours {
    pub fn new(range: Range) -> Self {
        Self { range, heard: BTreeMap::new() }
    }

    fn last_probe(&self, peer: Ipv4Addr, now: Instant) -> Option<&LinkProbe> {
        self.heard.get(&peer).filter(|(at, _)| now.duration_since(*at) < SILENT_AFTER).map(|(_, probe)| probe)
    }

    /// Returns whether the sender should be answered at once, so that a link comes up in one round trip.
    pub fn hear(&mut self, peer: Ipv4Addr, probe: LinkProbe, now: Instant) -> bool {
        let is_news = !probe.hears_you || self.last_probe(peer, now).is_none();
        self.heard.insert(peer, (now, probe));
        is_news
    }

    pub fn is_linked(&self, peer: Ipv4Addr, now: Instant) -> bool {
        self.last_probe(peer, now).is_some_and(|probe| probe.hears_you)
    }

    fn links(&self, now: Instant) -> impl Iterator<Item = Ipv4Addr> {
        self.heard.keys().copied().filter(move |peer| self.is_linked(*peer, now))
    }

    pub fn probe_for(&self, peer: Ipv4Addr, now: Instant) -> LinkProbe {
        let links = self.links(now).map(|link| self.range.number(link)).collect();
        LinkProbe { hears_you: self.last_probe(peer, now).is_some(), links }
    }

    /// The peer itself, or a relay.
    fn next_hop<'a>(&self, to: &'a Peer, all: &[&'a Peer], now: Instant) -> Option<&'a Peer> {
        let number = self.range.number(to.address);
        let can_relay = |relay: &&Peer| {
            self.last_probe(relay.address, now)
                .is_some_and(|probe| probe.hears_you && probe.links.contains(&number))
        };
        let relay = || all.iter().copied().filter(can_relay).min_by_key(|relay| relay.address);
        self.is_linked(to.address, now).then_some(to).or_else(relay)
    }

    /// What the interface should have. A peer with no known path keeps the one that it has, which still works if it is
    /// only a unit that has stopped.
    pub fn routes(&self, all: &[&Peer], device: &Peers, now: Instant) -> Peers {
        let unrouted = |peer: &&Peer| {
            let allowed = BTreeSet::from([self.range.twin(peer.address)]);
            (peer.key, PeerState { allowed, ..device.get(&peer.key).cloned().unwrap_or_default() })
        };
        let mut wanted = Peers::from_iter(all.iter().map(unrouted));
        for peer in all {
            let has_it =
                |hop: &&Peer| device.get(&hop.key).is_some_and(|it| it.allowed.contains(&peer.address));
            let hop =
                self.next_hop(peer, all, now).or_else(|| all.iter().copied().find(has_it)).unwrap_or(peer);
            wanted.entry(hop.key).or_default().allowed.insert(peer.address);
        }
        wanted
    }

    pub fn link_to(&self, peer: &Peer, all: &[&Peer], device: &Peers, now: Instant) -> PeerLink {
        let hop = self.next_hop(peer, all, now);
        let state = device.get(&hop.unwrap_or(peer).key).cloned().unwrap_or_default();
        let link = PeerLink {
            peer: peer.node.to_string(),
            last_handshake: or_empty(state.last_handshake),
            ..PeerLink::default()
        };
        match hop {
            None => link,
            Some(hop) if hop == peer => {
                PeerLink { path: PeerPath::Direct.into(), endpoint: or_empty(state.endpoint), ..link }
            }
            Some(hop) => PeerLink { path: PeerPath::Relayed.into(), relay: hop.node.to_string(), ..link },
        }
    }
}

/// The table's members other than this node. Of two with one address or key, as after a restore, the newer counts.
pub fn others(table: &PeerTable, range: Range, own: Ipv4Addr) -> Vec<&Peer> {
    let is_replaced = |peer: &Peer| {
        table
            .members()
            .any(|it| it.generation > peer.generation && (it.address == peer.address || it.key == peer.key))
    };
    table
        .members()
        .filter(|it| it.address != own && range.has_node_at(it.address) && !is_replaced(it))
        .collect()
}

/// Whether a peer's interface address is worth a try. Hosting providers take packets for private ranges that a machine
/// is not in for a scan.
pub fn may_reach(endpoint: SocketAddr, own: &[IpAddr]) -> bool {
    const PRIVATE: [&str; 5] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"];
    let block =
        PRIVATE.iter().flat_map(|it| it.parse::<IpNet>()).find(|block| block.contains(&endpoint.ip()));
    let is_near = |ip: &IpAddr| block.map_or(ip.is_ipv4() == endpoint.is_ipv4(), |block| block.contains(ip));
    !own.contains(&endpoint.ip()) && own.iter().any(is_near)
}

#[cfg(test)]
mod tests {
    use mcp_proto::peers::{PublicKey, USUAL_RANGE};

    use super::*;

    /// Nodes 1 to 4, of which some pairs can send to each other.
    struct Mesh {
        peers: Vec<Peer>,
        nodes: Vec<(Neighbours, Peers)>,
        now: Instant,
    }

    impl Mesh {
        fn new() -> Self {
            let range: Range = USUAL_RANGE.parse().unwrap();
            let peer = |number: u8| Peer {
                node: format!("n{number}").parse().unwrap(),
                key: PublicKey([number; 32]),
                address: range.address(number.into()),
                given_endpoints: Vec::new(),
                found_endpoints: Vec::new(),
                generation: 1,
                is_removed: false,
            };
            let nodes = (0..4).map(|_| (Neighbours::new(range), Peers::new())).collect();
            Self { peers: (1..=4).map(peer).collect(), nodes, now: Instant::now() }
        }

        /// `ways` are like "12 21": from 1 to 2, and back.
        fn settle(&mut self, ways: &str) {
            for _ in 0..15 {
                self.now += PROBE_EVERY;
                for way in ways.split_whitespace() {
                    let [from, to] = [0, 1].map(|at| usize::from(way.as_bytes()[at] - b'1'));
                    let probe = self.nodes[from].0.probe_for(self.peers[to].address, self.now);
                    self.nodes[to].0.hear(self.peers[from].address, probe, self.now);
                }
                for (own, (neighbours, device)) in self.peers.iter().zip(&mut self.nodes) {
                    *device = neighbours.routes(
                        &Vec::from_iter(self.peers.iter().filter(|it| *it != own)),
                        device,
                        self.now,
                    );
                }
            }
        }

        /// Whom each of the two sends the other's packets to.
        fn hops(&self, one: usize, other: usize) -> [u8; 2] {
            [(one, other), (other, one)].map(|(from, to)| {
                let mut peers = self.nodes[from - 1].1.iter();
                peers.find(|(_, it)| it.allowed.contains(&self.peers[to - 1].address)).unwrap().0.0[0]
            })
        }
    }

    #[test]
    fn both_ends_take_the_same_path_as_links_come_and_go() {
        let mut mesh = Mesh::new();
        mesh.settle("13 31 14 41 23 32 24 42 34 43");
        assert_eq!(mesh.hops(1, 2), [3, 3]);
        mesh.settle("13 31 14 41 23 24 42 12");
        assert_eq!(mesh.hops(1, 2), [4, 4], "links that work one way don't count");
        mesh.settle("");
        assert_eq!(mesh.hops(1, 2), [4, 4], "units that have stopped change nothing");
        let link = mesh.nodes[0].0.link_to(&mesh.peers[1], &[], &mesh.nodes[0].1, mesh.now);
        assert_eq!(link.path(), PeerPath::None);
        mesh.settle("12 21 14 41 24 42");
        assert_eq!(mesh.hops(1, 2), [2, 1]);
    }

    #[test]
    fn a_private_address_is_tried_only_from_its_own_block() {
        let tries = |own: &str, to: &str| may_reach(to.parse().unwrap(), &[own.parse().unwrap()]);
        assert!(tries("192.168.1.2", "192.168.7.3:1") && tries("192.168.1.2", "203.0.113.1:1"));
        assert!(!tries("203.0.113.1", "192.168.1.2:1") && !tries("10.0.0.1", "192.168.1.2:1"));
        assert!(!tries("192.168.1.2", "192.168.1.2:1") && !tries("192.168.1.2", "[2001:db8::1]:1"));
    }
}
