//! The fleet's masters: those that are recorded, and those that hold a lease now.

use std::collections::{BTreeMap, BTreeSet};

use mcp_proto::{
    BadValue,
    dial::Address,
    internal::Presence,
    masters,
    names::{NodeName, or_empty},
    node::{NodeRole, NodeStatus},
    store,
    v1::{MasterInfo, MasterList, StoreKind},
};

use super::{fleet::Fleet, node::NodeState, records::Write};

#[derive(Debug, Clone, PartialEq)]
pub struct MasterRecord {
    pub name: NodeName,
    pub address: Address,
    /// Of its member of the fleet's own etcd. Empty: it runs none.
    pub peer_url: String,
}

impl From<&MasterRecord> for store::Master {
    fn from(MasterRecord { name, address, peer_url }: &MasterRecord) -> Self {
        Self { name: name.to_string(), address: address.to_string(), peer_url: peer_url.clone() }
    }
}

impl TryFrom<store::Master> for MasterRecord {
    type Error = BadValue;

    fn try_from(store::Master { name, address, peer_url }: store::Master) -> Result<Self, BadValue> {
        Ok(Self { name: name.parse()?, address: address.parse()?, peer_url })
    }
}

#[derive(Debug, Clone, Default)]
pub struct Masters {
    pub store: StoreKind,
    /// This one, which leads.
    pub own: Presence,
    /// Empty in a fleet that has never had more than one.
    pub records: BTreeMap<NodeName, MasterRecord>,
    /// Each with the revision at which it came, which tells one run of it from the next.
    pub present: BTreeMap<NodeName, (Presence, i64)>,
    /// Those whose members of the fleet's own etcd have a vote.
    pub voters: BTreeSet<NodeName>,
    /// The followers that have been given every snapshot since they came.
    pub supplied: BTreeSet<NodeName>,
    /// Why a follower does not have every snapshot.
    pub lacking: BTreeMap<NodeName, String>,
}

impl Masters {
    fn is_own(&self, name: &NodeName) -> bool {
        name.as_str() == self.own.name
    }

    pub fn is_absent(&self, name: &NodeName) -> bool {
        self.records.contains_key(name) && !self.is_own(name) && !self.present.contains_key(name)
    }

    pub fn others(&self) -> usize {
        self.records.keys().filter(|name| !self.is_own(name)).count()
    }

    /// The others that are up.
    pub fn followers(&self) -> Vec<(NodeName, Address)> {
        let up = self.records.values().filter(|it| !self.is_own(&it.name) && !self.is_absent(&it.name));
        up.map(|it| (it.name.clone(), it.address.clone())).collect()
    }

    /// For a master on SQLite whose state has been that of several.
    pub fn leave_only(&self, own: Option<MasterRecord>) -> Vec<Write> {
        let others = self.records.keys().filter(|name| !self.is_own(name)).cloned().map(Write::MasterRemoved);
        let own = own.filter(|own| !self.records.is_empty() && self.records.get(&own.name) != Some(own));
        others.chain(own.map(Write::Master)).collect()
    }

    /// As callers are told them.
    pub fn known(&self) -> masters::Masters {
        let mut all = Vec::from_iter(self.records.values().map(|it| (it.name.clone(), it.address.clone())));
        all.sort_by_key(|(name, _)| (!self.is_own(name), self.is_absent(name)));
        masters::Masters(all)
    }

    fn problem_of(&self, name: &NodeName, presence: &Presence) -> String {
        let differing = self.own.settings.iter().filter(|(section, ours)| {
            presence.version == self.own.version && presence.settings.get(*section) != Some(ours)
        });
        let differing = Vec::from_iter(differing.map(|(section, _)| format!("[{section}]"))).join(", ");
        let problems = [
            Some(format!("it can't lead: {}", presence.problem)).filter(|_| !presence.problem.is_empty()),
            self.lacking.get(name).map(|why| format!("it lacks some snapshots: {why}")),
            Some(format!("its configuration differs from the leader's in {differing}"))
                .filter(|_| !differing.is_empty()),
        ];
        Vec::from_iter(problems.into_iter().flatten()).join("; ")
    }
}

impl Fleet {
    /// The node on the machine of the master that has this name and address.
    pub fn node_of_master(&self, name: &str, address: &str) -> Option<&NodeState> {
        let host = address.parse::<Address>().ok().map(|it| it.host());
        let is_there = |node: &&NodeState| node.record.addresses.iter().any(|it| Some(it.host()) == host);
        let has_role =
            |node: &&NodeState| node.record.role == NodeRole::Master && self.masters.records.is_empty();
        let named = self.nodes.get(name).filter(|_| self.masters.records.contains_key(name));
        self.nodes.values().find(is_there).or(named).or_else(|| self.nodes.values().find(has_role))
    }

    /// The name of the master on a node's machine.
    pub fn master_on(&self, node: &NodeName) -> Option<String> {
        self.master_list().masters.into_iter().find(|it| it.node == node.as_str()).map(|it| it.name)
    }

    /// Whether a master on another machine has every snapshot.
    pub fn has_snapshots_beside(&self, node: &NodeName) -> bool {
        self.master_list().masters.iter().any(|it| it.node != node.as_str() && it.has_snapshots)
    }

    pub fn master_list(&self) -> MasterList {
        let masters = &self.masters;
        let node = |name: &str, address: &str| {
            or_empty(self.node_of_master(name, address).map(|it| &it.record.name))
        };
        let healthy = |Presence { name, address, version, build, .. }: Presence| MasterInfo {
            status: NodeStatus::Healthy.to_string(),
            node: node(&name, &address),
            is_leader: name == masters.own.name,
            has_snapshots: name == masters.own.name || masters.supplied.contains(&*name),
            votes: masters.voters.contains(&*name),
            name,
            address,
            version,
            build,
            problem: String::new(),
        };
        let info = |record: &MasterRecord| match masters.present.get(&record.name) {
            _ if masters.is_own(&record.name) => healthy(masters.own.clone()),
            Some((it, _)) => {
                MasterInfo { problem: masters.problem_of(&record.name, it), ..healthy(it.clone()) }
            }
            None => MasterInfo {
                name: record.name.to_string(),
                address: record.address.to_string(),
                node: node(record.name.as_str(), &record.address.to_string()),
                votes: masters.voters.contains(&record.name),
                status: NodeStatus::Unhealthy.to_string(),
                problem: "it is not running, or can't reach a quorum of etcd".into(),
                ..MasterInfo::default()
            },
        };
        let mut all = Vec::from_iter(masters.records.values().map(info));
        if all.is_empty() {
            let only = healthy(masters.own.clone());
            all.push(MasterInfo {
                name: if only.node.is_empty() { &only.name } else { &only.node }.clone(),
                ..only
            });
        }
        MasterList { masters: all, store: masters.store.into() }
    }
}
