//! The master's shared state, and the only two ways to change it: observing, and committing.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use jiff::Timestamp;
use mcp_chassis::{
    database::lock,
    token::{Audience, Caller, Epoch, Role, Verifier, verify_node_proof},
    trust::Trust,
};
use mcp_proto::{
    Refusal, RefusalKind,
    dial::{Bearer, Connection, in_order},
    names::NodeName,
    node::NodeEntry,
    v1::{Event, FleetUpdate, StoreKind},
};
use rustls::RootCertStore;
use tokio::sync::{Notify, OwnedMutexGuard, broadcast, mpsc, watch};
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use crate::{
    config::MasterConfig,
    model::{
        events,
        fleet::Fleet,
        records::{NodeRecord, Write},
        routing::Policy,
    },
    plan::machine,
    seat::Seat,
    store::{
        CommitError, Store, Version,
        etcd::Term,
        keys::Authority,
        revoked::{self, revocations},
        snapshots::SnapshotStore,
        sqlite::Sqlite,
        vault::Vault,
    },
};

/// A watcher that falls this many changes behind gets a new snapshot.
const BACKLOG: usize = 2048;
/// Each call gets a fresh token. This only has to outlast the difference between two clocks.
const TOKEN_LIFE: Duration = Duration::from_secs(24 * 3600);
const DEPOSED: &str = "this master no longer leads";

type Observed = (Timestamp, Event);
pub type Deltas = broadcast::Receiver<Option<Arc<FleetUpdate>>>;

pub struct Master {
    pub config: Arc<MasterConfig>,
    pub config_file: PathBuf,
    pub authority: Arc<Authority>,
    store: Arc<dyn Store>,
    /// `None`: the store is SQLite.
    pub term: Option<Arc<Term>>,
    /// `None` in a fleet that has never had several masters.
    pub epoch: Option<Epoch>,
    /// Held while etcd's members, and the record of them, are changed.
    pub changing_masters: tokio::sync::Mutex<()>,
    has_resigned: AtomicBool,
    pub opened: tokio::time::Instant,
    pub vault: Vault,
    pub snapshots: SnapshotStore,
    /// What agents' certificates may come from.
    pub roots: Arc<RootCertStore>,
    pub trust: Arc<Trust>,
    /// To each node that is being watched.
    pub connections: Mutex<BTreeMap<NodeName, Connection>>,
    /// Set once it has lost the right to commit. It must then stop.
    pub superseded: CancellationToken,
    redials: Mutex<BTreeMap<NodeName, Arc<Notify>>>,
    fleet: Arc<Mutex<Fleet>>,
    /// Held from a decision until it is stored, so that the next decision sees it.
    ledger: Arc<tokio::sync::Mutex<Ledger>>,
    /// `None`: start again from a snapshot.
    deltas: broadcast::Sender<Option<Arc<FleetUpdate>>>,
    changed: watch::Sender<()>,
    committed: watch::Sender<()>,
    nodes_behind: watch::Sender<()>,
    events: (mpsc::Sender<Observed>, tokio::sync::Mutex<mpsc::Receiver<Observed>>),
    this: Weak<Self>,
}

struct Ledger {
    version: Version,
    /// In memory already, and refused by the store. They go first in the next commit.
    unsaved: Vec<Write>,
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
        labels: registered.map(|record| record.labels.clone()).unwrap_or_default(),
    }
}

fn fleet_of(config: &MasterConfig, last_operation: u64, stored: Vec<Write>) -> anyhow::Result<Fleet> {
    let policy = Policy {
        zone: config.zone(),
        allowed_domains: config.edge.allowed_domains.clone(),
        default_edge: config.edge.default_node.clone(),
        master_hosts: config.addresses().iter().map(|it| it.host()).collect(),
        error_rate: config.alerts.error_rate.0,
    };
    let mut fleet = Fleet::new(policy, last_operation);
    for write in stored {
        fleet.apply(match write {
            Write::Operation(record) => Write::Operation(Box::new(machine::resumed(*record))),
            other => other,
        });
    }
    for entry in &config.nodes {
        fleet.apply(Write::Node(configured(entry, fleet.nodes.get(&entry.name).map(|node| &node.record))));
    }
    revoked::recall(&config.keys_folder(), &mut fleet.identities)?;
    Ok(fleet)
}

impl Master {
    /// On etcd, it lasts for one term.
    pub async fn open(
        seat: &Seat,
        store: Arc<dyn Store>,
        term: Option<Arc<Term>>,
    ) -> anyhow::Result<Arc<Self>> {
        let (config, authority) = (seat.config.clone(), seat.authority.clone());
        let (vault, loaded) = (Vault::open(&config.keys_folder())?, store.database().load().await?);
        let mut fleet = fleet_of(&config, loaded.last_operation, loaded.state)?;
        fleet.masters.own = seat.presence.clone();
        fleet.masters.store = match &term {
            Some(term) if term.etcd.is_own => StoreKind::OwnEtcd,
            Some(_) => StoreKind::OutsideEtcd,
            None => StoreKind::Sqlite,
        };
        let alone = Epoch { lineage: store.database().standing().await?.lineage, term: 0 };
        let epoch =
            term.as_ref().map(|term| term.epoch).or((!fleet.masters.records.is_empty()).then_some(alone));
        let fleet = Arc::new(Mutex::new(fleet));

        let keys = fleet.clone();
        let proofs = move |token: &str| {
            verify_node_proof(token, |name| lock(&keys).identities.get(name)?.node_key.clone())
        };
        let trust = Arc::new(Trust::new(config.mcias.as_ref(), Some(Box::new(proofs)))?);
        trust.believe(Verifier::new(
            authority.tokens.public_key(),
            &[Audience::Fleet, Audience::Limited, Audience::Invite],
        ));
        trust.revoke(revocations(&lock(&fleet).identities));
        let (observed, to_store) = mpsc::channel(BACKLOG);
        Ok(Arc::new_cyclic(|this| Self {
            snapshots: SnapshotStore::new(
                &config,
                vault.recovery_key.clone(),
                term.as_ref().map(|_| Default::default()),
            ),
            config,
            config_file: seat.config_file.clone(),
            authority,
            store,
            term,
            epoch,
            changing_masters: Default::default(),
            has_resigned: false.into(),
            opened: tokio::time::Instant::now(),
            vault,
            roots: seat.roots.clone(),
            trust,
            connections: Mutex::default(),
            superseded: CancellationToken::new(),
            redials: Mutex::default(),
            fleet,
            ledger: Arc::new(Ledger { version: loaded.version, unsaved: Vec::new() }.into()),
            deltas: broadcast::channel(BACKLOG).0,
            changed: watch::Sender::new(()),
            committed: watch::Sender::new(()),
            nodes_behind: watch::Sender::new(()),
            events: (observed, to_store.into()),
            this: this.clone(),
        }))
    }

    /// For what is stored and not kept in memory.
    pub fn database(&self) -> &Sqlite {
        self.store.database()
    }

    pub fn leads(&self) -> bool {
        !self.superseded.is_cancelled() && self.term.as_ref().is_none_or(|term| term.lease.is_held())
    }

    pub fn resign(&self) {
        self.has_resigned.store(true, Relaxed);
        self.superseded.cancel();
    }

    pub fn has_resigned(&self) -> bool {
        self.has_resigned.load(Relaxed)
    }

    /// For calls to other daemons. It makes no token once this master has ceased to lead.
    pub fn bearer(&self, audience: Audience) -> Bearer {
        let (this, caller) =
            (self.this.clone(), Caller { epoch: self.epoch, ..Caller::new("master", Role::Master) });
        Bearer::minted_by(move || {
            let master = this.upgrade().filter(|master| master.leads()).context(DEPOSED)?;
            master.authority.tokens.issue(&caller, &audience, TOKEN_LIFE)
        })
    }

    pub fn read<T>(&self, read: impl FnOnce(&Fleet) -> T) -> T {
        read(&lock(&self.fleet))
    }

    /// Changes what is not stored, and tells the watchers.
    pub fn observe<T>(&self, change: impl FnOnce(&mut Fleet) -> T) -> T {
        let mut fleet = lock(&self.fleet);
        let value = change(&mut fleet);
        let mut touched = fleet.take_touched();
        if !touched.events.drain(..).all(|event| self.events.0.try_send((Timestamp::now(), event)).is_ok()) {
            warn!("events come faster than they can be stored; some were dropped");
        }
        if self.deltas.receiver_count() > 0 && !touched.is_empty() {
            let _ = self.deltas.send((!touched.everything).then(|| Arc::new(fleet.delta(&touched))));
        }
        self.changed.send_replace(());
        value
    }

    /// Decides, stores the decision's writes, and only then lets anyone see them.
    pub async fn commit<T>(
        &self,
        decide: impl FnOnce(&Fleet) -> Result<(T, Vec<Write>), Refusal>,
    ) -> Result<T, Refusal> {
        let ledger = self.ledger.clone().lock_owned().await;
        let (value, writes) = self.read(decide)?;
        if !writes.is_empty() {
            self.save(ledger, writes).await.map_err(|(_, refusal)| refusal)?;
        }
        Ok(value)
    }

    /// Stores what someone is about to do. If that fails, they must not do it.
    pub async fn audit(&self, by: &str, doing: &str, service: &str, node: &NodeName) -> Result<(), Refusal> {
        self.commit(|_| {
            Ok(((), vec![events::of_action(by, doing, service, node.as_str(), Timestamp::now())]))
        })
        .await
    }

    /// As [`Self::commit`], for an operation that is under way and must not stand still. If the store refuses the
    /// writes, what `instead` makes of them, and of its error, is kept in memory until the store takes it.
    pub async fn commit_or_defer<T>(
        &self,
        decide: impl FnOnce(&Fleet) -> Result<(T, Vec<Write>), Refusal>,
        instead: impl FnOnce(&Fleet, Vec<Write>, &str) -> Vec<Write>,
    ) -> Result<T, Refusal> {
        let ledger = self.ledger.clone().lock_owned().await;
        let (value, writes) = self.read(decide)?;
        if let Err((ledger, refusal)) = self.save(ledger, writes.clone()).await {
            let mut ledger = ledger.ok_or_else(|| refusal.clone())?;
            let deferred = self.read(|fleet| instead(fleet, writes, &refusal.message));
            ledger.unsaved.extend(deferred.clone());
            self.apply(deferred);
        }
        Ok(value)
    }

    /// Tries again what the store has refused.
    pub async fn flush(&self) {
        let _ = self.save(self.ledger.clone().lock_owned().await, Vec::new()).await;
    }

    /// It runs in a task of its own, so that the store is never ahead of memory because a caller hung up. If the
    /// store has failed, and this master may go on, the error comes with the ledger.
    async fn save(
        &self,
        mut ledger: OwnedMutexGuard<Ledger>,
        writes: Vec<Write>,
    ) -> Result<(), (Option<OwnedMutexGuard<Ledger>>, Refusal)> {
        let stopping = || (None, Refusal::new(RefusalKind::Unavailable, DEPOSED));
        let master = self.this.upgrade().ok_or_else(stopping)?;
        let save = async move {
            match master.store.commit(ledger.version, [&ledger.unsaved[..], &writes].concat()).await {
                Ok(version) => *ledger = Ledger { version, unsaved: Vec::new() },
                Err(CommitError::Conflict) => {
                    master.superseded.cancel();
                    return Err(stopping());
                }
                Err(CommitError::Failed(cause)) => {
                    let refusal = Refusal::internal(cause);
                    if master.observe(|fleet| fleet.store_error.replace(refusal.message.clone())).is_none() {
                        error!("{refusal}");
                    }
                    return Err((Some(ledger), refusal));
                }
            }
            lock(&master.fleet).store_error = None;
            if master.apply(writes) {
                revoked::keep_copy(
                    master.config.keys_folder(),
                    master.read(|fleet| fleet.identities.clone()),
                )
                .await;
            }
            Ok(())
        };
        tokio::spawn(save).await.map_err(|_| stopping())?
    }

    /// Returns whether that changed an identity.
    fn apply(&self, writes: Vec<Write>) -> bool {
        let may_revoke = writes.iter().any(|write| matches!(write, Write::Identity(_)));
        let concerns_nodes = writes.iter().any(|write| match write {
            Write::Operation(record) => !record.operation.is_running(),
            other => matches!(other, Write::NodeRemoved(_)),
        });
        self.observe(|fleet| writes.into_iter().for_each(|write| fleet.apply(write)));
        let has_revoked = may_revoke && self.trust.revoke(self.read(|fleet| revocations(&fleet.identities)));
        self.committed.send_replace(());
        if concerns_nodes || has_revoked {
            self.resync_nodes();
        }
        may_revoke
    }

    /// What `read` returns now, and every change after that.
    pub fn subscribe<T>(&self, read: impl FnOnce(&Fleet) -> T) -> (T, Deltas) {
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

    pub fn commits(&self) -> watch::Receiver<()> {
        self.committed.subscribe()
    }

    /// Says that any node may be missing an order, a name or a revocation.
    pub fn resync_nodes(&self) {
        self.nodes_behind.send_replace(());
    }

    pub fn resyncs(&self) -> watch::Receiver<()> {
        self.nodes_behind.subscribe()
    }

    /// Notified when the node has called, so it is there, perhaps at a new address.
    pub fn redial(&self, node: &NodeName) -> Arc<Notify> {
        lock(&self.redials).entry(node.clone()).or_default().clone()
    }

    /// Waits for at least one.
    pub async fn observed_events(&self, most: usize) -> Vec<Observed> {
        let mut batch = Vec::new();
        self.events.1.lock().await.recv_many(&mut batch, most).await;
        batch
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
