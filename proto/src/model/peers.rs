//! The fleet's own private network: its range, and the machines on it.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    str::FromStr,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use ipnet::Ipv4Net;
use jiff::Timestamp;
use prost::Message;

use crate::{
    BadValue,
    dial::Address,
    names::NodeName,
    store,
    v1::{PeerLink, PeerPath},
};

pub const INTERFACE: &str = "mcp0";
pub const USUAL_RANGE: &str = "10.213.0.0/16";
pub const USUAL_PORT: u16 = 51820;
/// How the names of podman's and Docker's bridges begin.
pub const CONTAINER_BRIDGES: [&str; 4] = ["podman", "cni-podman", "docker", "br-"];
/// Of each kind, for one peer. They are tried in turn.
pub const MOST_ENDPOINTS: usize = 8;

/// Its lower half has the nodes' addresses. Each has a twin in the upper half, which is never relayed, and so tests the
/// direct path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Range(Ipv4Net);

impl Range {
    pub fn network(self) -> Ipv4Net {
        self.0
    }

    fn half(self) -> u32 {
        self.0.hostmask().to_bits() / 2 + 1
    }

    /// The first is the master's. The twin of one more would be the broadcast address.
    pub fn addresses(self) -> impl Iterator<Item = Ipv4Addr> {
        (1..self.half() - 1).map(move |number| self.address(number))
    }

    pub fn address(self, number: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.0.network().to_bits() | number)
    }

    pub fn number(self, address: Ipv4Addr) -> u32 {
        address.to_bits() & self.0.hostmask().to_bits()
    }

    pub fn has_node_at(self, address: Ipv4Addr) -> bool {
        self.0.contains(&address) && (1..self.half() - 1).contains(&self.number(address))
    }

    pub fn twin(self, address: Ipv4Addr) -> Ipv4Addr {
        Ipv4Addr::from_bits(address.to_bits() ^ self.half())
    }
}

impl FromStr for Range {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let is_fit = |it: &Ipv4Net| it.addr().is_private() && (16..=24).contains(&it.prefix_len());
        text.trim().parse().ok().filter(is_fit).map(|it| Self(it.trunc())).ok_or_else(|| {
            BadValue(format!(
                "{text:?} is not a private IPv4 range from /16 to /24; write one like {USUAL_RANGE}"
            ))
        })
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

crate::serde_as_text!(Range);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublicKey(pub [u8; 32]);

impl FromStr for PublicKey {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bytes = STANDARD.decode(text.trim()).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or_else(|| BadValue("that is not a WireGuard key; give 32 bytes in base64".into()))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&STANDARD.encode(self.0))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Peer {
    pub node: NodeName,
    pub key: PublicKey,
    pub address: Ipv4Addr,
    /// From the operator: a name, or an address that is on none of its interfaces.
    pub given_endpoints: Vec<Address>,
    pub found_endpoints: Vec<Address>,
    pub generation: u64,
    /// Its entry stays, so that an older table can't bring it back.
    pub is_removed: bool,
}

impl Peer {
    /// With a generation above its own, and above any that a master has given and has since forgotten.
    pub fn renewed(self, now: Timestamp) -> Self {
        Self {
            generation: now.as_millisecond().unsigned_abs().max(self.generation.saturating_add(1)),
            ..self
        }
    }
}

pub fn endpoints(texts: &[String]) -> Result<Vec<Address>, BadValue> {
    texts.iter().take(MOST_ENDPOINTS).map(|text| text.parse()).collect()
}

impl TryFrom<store::Peer> for Peer {
    type Error = BadValue;

    fn try_from(wire: store::Peer) -> Result<Self, BadValue> {
        Ok(Self {
            node: wire.node.parse()?,
            key: wire.public_key.parse()?,
            address: wire
                .address
                .parse()
                .map_err(|_| BadValue(format!("{:?} is not an address", wire.address)))?,
            given_endpoints: endpoints(&wire.given_endpoints)?,
            found_endpoints: endpoints(&wire.found_endpoints)?,
            generation: wire.generation,
            is_removed: wire.removed,
        })
    }
}

impl From<&Peer> for store::Peer {
    fn from(peer: &Peer) -> Self {
        let texts = |all: &[Address]| all.iter().map(ToString::to_string).collect();
        Self {
            node: peer.node.to_string(),
            public_key: peer.key.to_string(),
            address: peer.address.to_string(),
            given_endpoints: texts(&peer.given_endpoints),
            found_endpoints: texts(&peer.found_endpoints),
            generation: peer.generation,
            removed: peer.is_removed,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PeerTable(BTreeMap<NodeName, Peer>);

impl PeerTable {
    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        Ok(store::PeerTable::decode(bytes)?.try_into()?)
    }

    pub fn encode(&self) -> Vec<u8> {
        store::PeerTable::from(self).encode_to_vec()
    }

    /// It is taken only if it is newer, so tables may arrive in any order, and a restored master cuts no node off.
    pub fn take(&mut self, peer: Peer) {
        if self.0.get(&peer.node).is_none_or(|known| known.generation < peer.generation) {
            self.0.insert(peer.node.clone(), peer);
        }
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_values().for_each(|peer| self.take(peer));
    }

    /// Removed or not.
    pub fn entry(&self, node: &NodeName) -> Option<&Peer> {
        self.0.get(node)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Peer> {
        self.0.values()
    }

    pub fn member(&self, node: &NodeName) -> Option<&Peer> {
        self.entry(node).filter(|peer| !peer.is_removed)
    }

    pub fn members(&self) -> impl Iterator<Item = &Peer> {
        self.entries().filter(|peer| !peer.is_removed)
    }

    /// It changes whenever an entry does.
    pub fn stamp(&self) -> u64 {
        self.entries().fold(0, |sum, peer| sum.wrapping_add(peer.generation))
    }
}

impl TryFrom<store::PeerTable> for PeerTable {
    type Error = BadValue;

    fn try_from(wire: store::PeerTable) -> Result<Self, BadValue> {
        let entry = |wire| Peer::try_from(wire).map(|peer| (peer.node.clone(), peer));
        wire.peers.into_iter().map(entry).collect::<Result<_, _>>().map(Self)
    }
}

impl From<&PeerTable> for store::PeerTable {
    fn from(table: &PeerTable) -> Self {
        Self { peers: table.entries().map(Into::into).collect() }
    }
}

/// Of a machine's addresses, each with its interface, those at which another machine might reach it. IPv4 comes first.
pub fn endpoints_among<'a>(
    addresses: impl IntoIterator<Item = (&'a str, IpAddr)>,
    port: u16,
) -> Vec<Address> {
    let is_usable = |(interface, ip): &(&str, IpAddr)| {
        let is_local = match ip {
            IpAddr::V4(ip) => ip.is_loopback() || ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_loopback() || ip.is_unicast_link_local(),
        };
        !is_local && *interface != INTERFACE && !CONTAINER_BRIDGES.iter().any(|it| interface.starts_with(it))
    };
    let ips =
        std::collections::BTreeSet::from_iter(addresses.into_iter().filter(is_usable).map(|(_, ip)| ip));
    ips.into_iter().take(MOST_ENDPOINTS).map(|ip| SocketAddr::new(ip, port).into()).collect()
}

impl PeerLink {
    pub fn route(&self) -> String {
        match self.path() {
            PeerPath::Direct => format!("direct to {}", self.endpoint),
            PeerPath::Relayed => format!("through {}", self.relay),
            PeerPath::None => "no path".into(),
        }
    }

    /// As in `through gate, handshake 12s ago`.
    pub fn describe(&self, now: Timestamp) -> String {
        match self.last_handshake.parse().map(|then| now.duration_since(then).as_secs().max(0)) {
            Ok(age @ ..600) => format!("{}, handshake {age}s ago", self.route()),
            Ok(age) => format!("{}, handshake {}m ago", self.route(), age / 60),
            Err(_) => format!("{}, no handshake", self.route()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_private_and_each_address_has_a_twin_inside_it() {
        let range: Range = " 192.168.7.9/24".parse().unwrap();
        let last = range.addresses().last().unwrap();
        assert_eq!([last, range.twin(last)].map(|it| it.to_string()), ["192.168.7.126", "192.168.7.254"]);
        assert!(range.has_node_at(last) && !range.has_node_at(range.twin(last)));
        for bad in ["8.8.0.0/16", "10.0.0.0/8", "10.0.0.0/30", "10.0.0.1", "fd00::/64"] {
            assert!(bad.parse::<Range>().is_err(), "{bad}");
        }
    }

    #[test]
    fn an_older_table_neither_drops_a_peer_nor_brings_one_back() {
        let peer = |node: &str, generation, is_removed| Peer {
            node: node.parse().unwrap(),
            key: PublicKey([1; 32]),
            address: Ipv4Addr::LOCALHOST,
            given_endpoints: Vec::new(),
            found_endpoints: Vec::new(),
            generation,
            is_removed,
        };
        let (mut kept, mut older) = (PeerTable::default(), PeerTable::default());
        [peer("oak", 1, false), peer("elm", 3, true), peer("ash", 4, false)]
            .into_iter()
            .for_each(|it| kept.take(it));
        [peer("oak", 1, false), peer("elm", 2, false)].into_iter().for_each(|it| older.take(it));
        kept.merge(PeerTable::decode(&older.encode()).unwrap());
        assert_eq!(Vec::from_iter(kept.members().map(|it| it.node.as_str())), ["ash", "oak"]);
    }
}
