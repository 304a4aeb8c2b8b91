//! Deciding who is on the private network, and at which address.

use std::collections::BTreeSet;

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    dial::Address,
    names::NodeName,
    node::NodeRole,
    peers::{MOST_ENDPOINTS, Peer, PublicKey, Range},
    v1::PeerPath,
};

use crate::model::{events, fleet::Fleet, node::NodeState, records::Write};

pub struct Applicant {
    pub node: NodeName,
    pub role: NodeRole,
    pub key: PublicKey,
    pub given_endpoints: Vec<Address>,
    pub found_endpoints: Vec<Address>,
}

fn removal(peer: &Peer, now: Timestamp) -> Write {
    Write::Peer(Peer { is_removed: true, ..peer.clone() }.renewed(now))
}

/// Returns the machine's address. Asked again, it changes nothing.
pub fn admit(
    fleet: &Fleet,
    range: Range,
    applicant: Applicant,
    by: &str,
    now: Timestamp,
) -> Result<(std::net::Ipv4Addr, Vec<Write>), Refusal> {
    let Applicant { node, role, key, mut given_endpoints, found_endpoints } = applicant;
    let (known, of_master) = (fleet.peers.entry(&node), range.address(1));
    let address = if role == NodeRole::Master {
        of_master
    } else if known.is_some_and(|it| it.address == of_master && !it.is_removed) {
        return Err(Refusal::unmet(format!("{node} is the master's machine; give this one another name")));
    } else {
        // A removed node's address is not given to another, since a node that is away may still take it for that one's.
        let taken = BTreeSet::from_iter(fleet.peers.entries().map(|it| it.address).chain([of_master]));
        let kept = known.map(|it| it.address).filter(|it| *it != of_master);
        kept.or_else(|| range.addresses().find(|it| !taken.contains(it))).ok_or_else(|| {
            Refusal::unmet(format!("{range} has no address left; reuse a removed node's name"))
        })?
    };
    let mut writes = Vec::new();
    for other in
        fleet.peers.members().filter(|it| it.node != node && (it.key == key || it.address == address))
    {
        // One that never joined is an earlier try of this machine's, under another name.
        if fleet.nodes.contains_key(&other.node) {
            return Err(Refusal::unmet(format!(
                "this machine is in the fleet as {}; keep that name",
                other.node
            )));
        }
        writes.push(removal(other, now));
    }
    // A machine that is reached another way this time is still where it was.
    let earlier =
        known.filter(|it| it.key == key && !it.is_removed).into_iter().flat_map(|it| &it.given_endpoints);
    given_endpoints.extend(Vec::from_iter(earlier.filter(|it| !given_endpoints.contains(it)).cloned()));
    given_endpoints.truncate(MOST_ENDPOINTS);
    let generation = known.map_or(0, |it| it.generation);
    let peer = Peer { node, key, address, given_endpoints, found_endpoints, generation, is_removed: false };
    if known != Some(&peer) {
        writes.push(events::recorded(by, format!("let {} into the private network", peer.node), now));
        writes.push(Write::Peer(peer.renewed(now)));
    }
    Ok((address, writes))
}

/// What a node's own entry tells the master: that its interfaces have other addresses, or what a restored master has
/// forgotten. It can take no other's key or address.
pub fn learn(fleet: &Fleet, range: Range, node: &NodeName, own: &Peer, now: Timestamp) -> Option<Write> {
    let peer = match fleet.peers.entry(node) {
        Some(known)
            if known.is_removed || known.key != own.key || known.found_endpoints == own.found_endpoints =>
        {
            return None;
        }
        Some(known) => Peer { found_endpoints: own.found_endpoints.clone(), ..known.clone() },
        None => {
            let is_free = fleet.peers.entries().all(|it| it.key != own.key && it.address != own.address);
            let is_fit = own.node == *node && !own.is_removed && range.has_node_at(own.address);
            // A generation of its own choosing could outrank its removal.
            Some(Peer { generation: 0, ..own.clone() }).filter(|_| is_free && is_fit)?
        }
    };
    Some(Write::Peer(peer.renewed(now)))
}

/// The write that takes a node off the network, if it is on it.
pub fn remove(
    fleet: &Fleet,
    range: Range,
    node: &NodeName,
    force: bool,
    now: Timestamp,
) -> Result<Option<Write>, Refusal> {
    let Some(peer) = fleet.peers.member(node) else { return Ok(None) };
    if fleet.masters.records.is_empty() && peer.address == range.address(1) || fleet.master_on(node).is_some()
    {
        return Err(Refusal::unmet(format!(
            "{node} is a master's machine, and the private network needs its agent; drain it, or run `mcp master remove` first"
        )));
    }
    match only_through(fleet, node).next().filter(|_| !force) {
        Some((one, other)) => Err(Refusal::unmet(format!(
            "{one} reaches {other} only through {node}; add another node with a public address first, or give --force"
        ))),
        None => Ok(Some(removal(peer, now))),
    }
}

/// The pairs of nodes that have no other relay.
pub fn only_through<'a>(
    fleet: &'a Fleet,
    relay: &'a NodeName,
) -> impl Iterator<Item = (&'a NodeName, &'a str)> {
    let others = move || fleet.nodes.values().filter(|it| it.record.name != *relay);
    let reaches = |node: &NodeState, peer| node.link_to(peer).is_some_and(|it| it.path() == PeerPath::Direct);
    let relayed = others().flat_map(move |node| {
        let links = node.links().iter().filter(move |link| link.relay == relay.as_str());
        links.map(|link| (&node.record.name, link.peer.as_str()))
    });
    relayed.filter(move |(one, other)| !others().any(|it| reaches(it, one.as_str()) && reaches(it, other)))
}

#[cfg(test)]
mod tests {
    use mcp_proto::{
        internal::{NetworkReport, NodeUpdate},
        peers::USUAL_RANGE,
        v1::PeerLink,
    };

    use super::*;
    use crate::testing::{NOW, Rig, fleet};

    fn range() -> Range {
        USUAL_RANGE.parse().unwrap()
    }

    fn name(text: &str) -> NodeName {
        text.parse().unwrap()
    }

    fn add(rig: &mut Rig, node: &str, key: u8) -> Result<String, String> {
        add_at(rig, node, key, &[])
    }

    fn add_at(rig: &mut Rig, node: &str, key: u8, given: &[&str]) -> Result<String, String> {
        let applicant = Applicant {
            node: name(node),
            role: crate::testing::node(node).role,
            key: PublicKey([key; 32]),
            given_endpoints: given.iter().map(|it| it.parse().unwrap()).collect(),
            found_endpoints: Vec::new(),
        };
        let (address, writes) = admit(rig, range(), applicant, "ada", NOW).map_err(|it| it.message)?;
        rig.commit(writes);
        Ok(address.to_string())
    }

    #[test]
    fn a_name_keeps_its_address_and_no_other_gets_it() {
        let mut rig = fleet(&["master-oak", "elm"]);
        assert_eq!(add(&mut rig, "elm", 2).unwrap(), "10.213.0.2");
        assert_eq!(add(&mut rig, "master-oak", 1).unwrap(), "10.213.0.1");
        let written = rig.written.len();
        assert_eq!((add(&mut rig, "elm", 2).unwrap().as_str(), rig.written.len()), ("10.213.0.2", written));
        assert!(add(&mut rig, "ash", 2).unwrap_err().contains("in the fleet as elm"));
        assert!(add(&mut rig, "master-new", 9).unwrap_err().contains("as master-oak"));

        assert_eq!(
            [add(&mut rig, "typo", 3), add(&mut rig, "ash", 3)].map(Result::unwrap),
            ["10.213.0.3", "10.213.0.4"]
        );
        assert_eq!(rig.peers.member(&name("typo")), None);
        let removed = remove(&rig, range(), &name("elm"), false, NOW).unwrap();
        rig.commit(Vec::from_iter(removed));
        assert_eq!(
            [add(&mut rig, "fir", 5), add(&mut rig, "elm", 6)].map(Result::unwrap),
            ["10.213.0.5", "10.213.0.2"]
        );
        assert!(remove(&rig, range(), &name("master-oak"), true, NOW).is_err());
    }

    #[test]
    fn a_machine_that_is_added_again_keeps_its_endpoints() {
        let mut rig = fleet(&["elm"]);
        let mut endpoints_after = |key, given| {
            add_at(&mut rig, "elm", key, given).unwrap();
            Vec::from_iter(rig.peers.member(&name("elm")).unwrap().given_endpoints.iter().map(Address::host))
        };
        assert_eq!(endpoints_after(1, &["192.0.2.1:51820"]), ["192.0.2.1"]);
        assert_eq!(endpoints_after(1, &[]), ["192.0.2.1"]);
        assert_eq!(endpoints_after(1, &["192.0.2.2:51820"]), ["192.0.2.2", "192.0.2.1"]);
        assert_eq!(endpoints_after(1, &["192.0.2.2:51820"]), ["192.0.2.2", "192.0.2.1"]);
        assert!(endpoints_after(2, &[]).is_empty());
    }

    #[test]
    fn a_node_teaches_the_master_only_of_itself() {
        let mut rig = fleet(&["master-oak", "elm"]);
        add(&mut rig, "master-oak", 1).unwrap();
        let oak = rig.peers.member(&name("master-oak")).unwrap().clone();
        let elm =
            Peer { node: name("elm"), key: PublicKey([2; 32]), address: range().address(2), ..oak.clone() };
        let lies = [
            oak.clone(),
            Peer { key: oak.key, ..elm.clone() },
            Peer { address: oak.address, ..elm.clone() },
            Peer { address: range().twin(oak.address), ..elm.clone() },
        ];
        assert!(lies.iter().all(|lie| learn(&rig, range(), &elm.node, lie, NOW).is_none()));
        let moved = Peer { found_endpoints: vec!["192.0.2.1:51820".parse().unwrap()], ..elm.clone() };
        for own in [Peer { generation: u64::MAX, ..elm }, moved] {
            let learnt = learn(&rig, range(), &own.node, &own, NOW);
            rig.commit(vec![learnt.unwrap()]);
            assert_eq!(rig.peers.member(&own.node).unwrap().found_endpoints, own.found_endpoints);
            assert!(learn(&rig, range(), &own.node, &own, NOW).is_none());
        }
    }

    #[test]
    fn the_only_relay_of_two_nodes_is_not_removed_unforced() {
        let mut rig = fleet(&["ash", "elm", "gate", "spare"]);
        add(&mut rig, "gate", 1).unwrap();
        let tell = |rig: &mut Rig, node: &str, links: &[(&str, PeerPath, &str)]| {
            let link = |&(peer, path, relay): &(&str, PeerPath, &str)| PeerLink {
                peer: peer.into(),
                path: path.into(),
                relay: relay.into(),
                ..PeerLink::default()
            };
            let network =
                Some(NetworkReport { links: links.iter().map(link).collect(), ..Default::default() });
            rig.absorb(&name(node), NodeUpdate { network, ..Default::default() });
        };
        tell(&mut rig, "ash", &[("elm", PeerPath::Relayed, "gate")]);
        let refusal = remove(&rig, range(), &name("gate"), false, NOW).unwrap_err().message;
        assert!(refusal.starts_with("ash reaches elm only through gate"), "{refusal}");
        assert!(remove(&rig, range(), &name("gate"), true, NOW).unwrap().is_some());
        tell(&mut rig, "spare", &[("ash", PeerPath::Direct, ""), ("elm", PeerPath::Direct, "")]);
        assert!(remove(&rig, range(), &name("gate"), false, NOW).unwrap().is_some());
    }
}
