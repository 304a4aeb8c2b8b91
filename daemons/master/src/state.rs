//! The master's shared state, and the only two ways to change it: observing, and committing.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::Context;
use jiff::Timestamp;
use mcp_chassis::{
    database::lock,
    stream::internal,
    token::{Audience, Verifier, verify_node_proof},
    trust::{Revocations, Trust},
};
use mcp_proto::{
    dial::in_order,
    files,
    names::NodeName,
    node::NodeEntry,
    tls,
    v1::{Event, FleetUpdate},
};
use rustls::RootCertStore;
use tokio::sync::{broadcast, mpsc, watch};
use tonic::Status;

use crate::{
    access::secrets::Vault,
    agents::pool,
    config::MasterConfig,
    model::{
        fleet::Fleet,
        records::{Identity, NodeRecord, Write},
    },
    plan::routing::Policy,
    store::{Store, keys::Authority},
};

/// A watcher that falls this many changes behind gets a new snapshot.
const BACKLOG: usize = 2048;

pub struct Master {
    pub config: MasterConfig,
    pub authority: Authority,
    pub store: Store,
    pub vault: Vault,
    /// What agents' certificates may come from.
    pub roots: Arc<RootCertStore>,
    pub trust: Arc<Trust>,
    pub links: Mutex<BTreeMap<NodeName, pool::Handle>>,
    fleet: Arc<Mutex<Fleet>>,
    /// Held from a decision until it is stored, so that the next decision sees it.
    deciding: tokio::sync::Mutex<()>,
    /// `None`: start again from a snapshot.
    deltas: broadcast::Sender<Option<Arc<FleetUpdate>>>,
    changed: watch::Sender<()>,
    events: mpsc::Sender<(Timestamp, Event)>,
}

/// A copy beside the key that the revoked tokens are signed with, so that they stay revoked if the database
/// is lost or an older one is restored.
fn revocations_file(config: &MasterConfig) -> PathBuf {
    config.keys_folder().join("revoked.json")
}

fn kept_revocations(config: &MasterConfig) -> anyhow::Result<Revocations> {
    let file = revocations_file(config);
    if !file.exists() {
        return Ok(Revocations::new());
    }
    serde_json::from_str(&files::read_text(&file)?).with_context(|| format!("{} is damaged", file.display()))
}

fn revocations(fleet: &Fleet) -> Revocations {
    fleet
        .identities
        .values()
        .filter_map(|identity| Some((identity.name.clone(), identity.revoked_until?)))
        .collect()
}

/// A `[[nodes]]` entry has the last word on the role and the first on the addresses.
pub fn configured(entry: &NodeEntry, registered: Option<&NodeRecord>) -> NodeRecord {
    let own = entry.all_addresses();
    NodeRecord {
        name: entry.name.clone(),
        role: entry.role,
        addresses: in_order(own.iter().chain(registered.iter().flat_map(|record| &record.addresses))),
        arch: registered.map(|record| record.arch.clone()).unwrap_or_default(),
        version: registered.map(|record| record.version.clone()).unwrap_or_default(),
        last_heartbeat: registered.and_then(|record| record.last_heartbeat),
        is_draining: registered.is_some_and(|record| record.is_draining),
    }
}

impl Master {
    /// Also returns the events that it observes, for storing.
    pub async fn open(
        config: MasterConfig,
    ) -> anyhow::Result<(Arc<Self>, mpsc::Receiver<(Timestamp, Event)>)> {
        let (events, observed) = mpsc::channel(BACKLOG);
        let store = Store::open(&config.database.path, config.events.retain)?;
        let authority = Authority::open(&config.keys_folder())?;
        let vault = Vault::open(&config.keys_folder())?;
        let loaded = store.load().await?;
        let policy = Policy {
            zone: config.zone(),
            allowed_domains: config.edge.allowed_domains.clone(),
            default_edge: config.edge.default_node.clone(),
            master_hosts: config.addresses().iter().map(|it| it.host()).collect(),
        };
        let mut fleet = Fleet::new(policy, loaded.last_operation);
        loaded.state.into_iter().for_each(|write| fleet.apply(write));
        for entry in &config.nodes {
            fleet
                .apply(Write::Node(configured(entry, fleet.nodes.get(&entry.name).map(|node| &node.record))));
        }

        for (name, until) in kept_revocations(&config)? {
            let identity = fleet.identities.entry(name).or_insert_with_key(|name| Identity::named(name));
            identity.revoked_until = identity.revoked_until.max(Some(until));
            identity.node_key = identity.node_key.take().filter(|_| identity.is_member());
        }

        let mut roots = tls::roots(Some(&authority.root_path))?;
        if let Some(other) = &config.master.ca_cert {
            roots.extend(tls::roots(Some(other))?.roots);
        }
        let fleet = Arc::new(Mutex::new(fleet));
        let keys = fleet.clone();
        let proofs = move |token: &str| {
            verify_node_proof(token, |name| lock(&keys).identities.get(name)?.node_key.clone())
        };
        let trust = Arc::new(Trust::new(config.mcias.as_ref(), Some(Box::new(proofs)))?);
        trust.believe(Verifier::new(authority.tokens.public_key(), &[Audience::Fleet, Audience::Invite]));
        trust.revoke(revocations(&lock(&fleet)));
        let master = Self {
            events,
            roots: Arc::new(roots),
            trust,
            config,
            authority,
            store,
            vault,
            links: Mutex::default(),
            fleet,
            deciding: tokio::sync::Mutex::default(),
            deltas: broadcast::channel(BACKLOG).0,
            changed: watch::Sender::new(()),
        };
        Ok((Arc::new(master), observed))
    }

    pub fn read<T>(&self, read: impl FnOnce(&Fleet) -> T) -> T {
        read(&lock(&self.fleet))
    }

    /// Changes what is not stored, and tells the watchers.
    pub fn observe<T>(&self, change: impl FnOnce(&mut Fleet) -> T) -> T {
        let mut fleet = lock(&self.fleet);
        let value = change(&mut fleet);
        let mut touched = std::mem::take(&mut fleet.touched);
        if !touched.events.drain(..).all(|event| self.events.try_send((Timestamp::now(), event)).is_ok()) {
            tracing::warn!("events come faster than they can be stored; some were dropped");
        }
        if self.deltas.receiver_count() > 0 && !touched.is_empty() {
            let _ = self.deltas.send((!touched.everything).then(|| Arc::new(fleet.delta(&touched))));
        }
        self.changed.send_replace(());
        value
    }

    /// Decides, stores the decision's writes, and only then lets anyone see them. It must not be
    /// cancelled, or the store could be ahead of memory: call it from a task of its own.
    pub async fn commit<T>(
        &self,
        decide: impl FnOnce(&Fleet) -> Result<(T, Vec<Write>), Status>,
    ) -> Result<T, Status> {
        let _deciding = self.deciding.lock().await;
        let (value, writes) = self.read(decide)?;
        if !writes.is_empty() {
            let may_revoke = writes.iter().any(|write| matches!(write, Write::Identity(_)));
            self.store.commit(writes.clone()).await.map_err(internal)?;
            self.observe(|fleet| writes.into_iter().for_each(|write| fleet.apply(write)));
            if may_revoke && self.trust.revoke(self.read(revocations)) {
                pool::resync_all(self);
                let copy = serde_json::to_vec(&self.trust.revocations()).map_err(anyhow::Error::from);
                if let Err(error) = copy.and_then(|copy| {
                    files::write_atomically(&revocations_file(&self.config), copy, files::PRIVATE)
                }) {
                    tracing::warn!(error = format!("{error:#}"), "cannot keep a copy of the revocations");
                }
            }
        }
        Ok(value)
    }

    /// What `read` returns now, and every change after that.
    pub fn subscribe<T>(
        &self,
        read: impl FnOnce(&Fleet) -> T,
    ) -> (T, broadcast::Receiver<Option<Arc<FleetUpdate>>>) {
        self.read(|fleet| (read(fleet), self.deltas.subscribe()))
    }

    pub async fn wait_for<T>(&self, check: impl Fn(&Fleet) -> Option<T>) -> T {
        let mut changed = self.changed.subscribe();
        loop {
            if let Some(value) = self.read(&check) {
                return value;
            }
            let _ = changed.changed().await;
        }
    }
}

#[cfg(test)]
#[test]
fn configured_addresses_outlast_a_registration_and_come_first() {
    let address = |text: &str| text.parse().unwrap();
    let registered =
        NodeRecord { addresses: vec![address("b:1"), address("c:1")], ..crate::testing::node("oak") };
    let entry = NodeEntry {
        name: registered.name.clone(),
        address: address("a:1"),
        addresses: vec![address("b:1")],
        role: registered.role,
    };
    assert_eq!(configured(&entry, Some(&registered)).addresses, ["a:1", "b:1", "c:1"].map(address));
}
