//! Choosing a new network's addresses. Docker's own pools run out at 31 networks, and cover 192.168.0.0/16.

use std::{fs, net::IpAddr};

use anyhow::{Context, Result};
use ipnet::{IpNet, Ipv4Net};

use crate::machine;

const PREFIX: u8 = 24;
/// A wider route is a way out for everything, as a VPN's 0.0.0.0/1 is, and not a network.
const WIDEST_ROUTE: u8 = 8;

#[derive(Debug, Clone)]
pub struct Pool {
    /// Each is used only once those before it are full.
    pub ranges: Vec<Ipv4Net>,
    /// Kept clear even while there is no route to them.
    pub reserved: Vec<IpNet>,
}

impl Default for Pool {
    fn default() -> Self {
        let ranges = ["10.216.0.0/14", "172.28.0.0/14"].iter().flat_map(|range| range.parse()).collect();
        Self { ranges, reserved: Vec::new() }
    }
}

/// From the kernel's `fib_trie`, which has every table, and so also the routes of a VPN that keeps its own.
fn routes(trie: &str) -> Vec<IpNet> {
    let (mut found, mut address) = (Vec::new(), None::<IpAddr>);
    for line in trie.lines().map(str::trim) {
        if let Some(leaf) = line.strip_prefix("|-- ") {
            address = leaf.parse().ok();
        }
        let prefix = line.strip_prefix('/').and_then(|rest| rest.split(' ').next()?.parse().ok());
        found.extend(address.zip(prefix).and_then(|(address, prefix)| IpNet::new(address, prefix).ok()));
    }
    found.retain(|route| route.prefix_len() >= WIDEST_ROUTE);
    found
}

impl Pool {
    /// One that hides nothing that this machine talks to. `taken` are the engine's other networks.
    pub fn pick(&self, taken: impl Iterator<Item = IpNet>) -> Result<Ipv4Net> {
        let trie = fs::read_to_string("/proc/thread-self/net/fib_trie").context("cannot read the routes")?;
        let name_servers = machine::name_servers().into_iter().map(IpNet::from);
        self.pick_outside(&Vec::from_iter(taken.chain(routes(&trie)).chain(name_servers)))
    }

    /// At random, so that a freed subnet is not given out again while others still remember its addresses.
    fn pick_outside(&self, taken: &[IpNet]) -> Result<Ipv4Net> {
        let is_free = |subnet: &Ipv4Net| {
            let subnet = IpNet::V4(*subnet);
            !taken.iter().chain(&self.reserved).any(|other| other.contains(&subnet) || subnet.contains(other))
        };
        let pick =
            |range: &Ipv4Net| fastrand::choice(Vec::from_iter(range.subnets(PREFIX).ok()?.filter(is_free)));
        self.ranges.iter().find_map(pick).with_context(|| {
            format!("no /{PREFIX} in [agent] container_networks is clear of the node's routes and networks; add a range")
        })
    }
}

#[cfg(test)]
#[test]
fn a_subnet_avoids_routes_of_every_table_and_comes_from_the_first_range_with_room() {
    let trie = "Id 52:\n  +-- 10.1.0.0/22 2 0 2\n     |-- 10.1.1.7\n        /32 link UNICAST\nMain:\n  +-- 0.0.0.0/0 3 0 5\n     \
                |-- 0.0.0.0\n        /1 universe UNICAST\n        /0 universe UNICAST\n     |-- 10.0.0.0\n        /16 link UNICAST\n";
    let ranges = ["10.0.0.0/20", "10.1.0.0/22", "10.2.0.0/24"].map(|range| range.parse().unwrap()).into();
    let pool = Pool { ranges, reserved: vec!["10.1.2.0/23".parse().unwrap()] };
    let mut taken = routes(trie);
    for wanted in ["10.1.0.0/24", "10.2.0.0/24"] {
        let picked = pool.pick_outside(&taken).unwrap();
        assert_eq!(picked.to_string(), wanted);
        taken.push(picked.into());
    }
    assert!(pool.pick_outside(&taken).unwrap_err().to_string().contains("container_networks"));
}
