//! The master's shared state, and the only two ways to change it: observing, and committing.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use jiff::Timestamp;
use mcp_chassis::{database::lock, stream::internal};
use mcp_proto::{
    names::NodeName,
    tls,
    v1::{Event, FleetUpdate},
};
use rustls::ClientConfig;
use tokio::sync::{broadcast, mpsc, watch};
use tonic::Status;

use crate::{
    authority::Authority, config::MasterConfig, desired::Write, fleet::Fleet, link, routing::rules::Policy,
    store::Store,
};

/// A watcher that falls this many changes behind gets a new snapshot.
const BACKLOG: usize = 2048;

pub struct Master {
    pub config: MasterConfig,
    pub authority: Authority,
    pub store: Store,
    pub agent_tls: Arc<ClientConfig>,
    pub links: Mutex<BTreeMap<NodeName, link::Handle>>,
    fleet: Mutex<Fleet>,
    /// Held from a decision until it is stored, so that the next decision sees it.
    deciding: tokio::sync::Mutex<()>,
    deltas: broadcast::Sender<Arc<FleetUpdate>>,
    changed: watch::Sender<()>,
    events: mpsc::Sender<(Timestamp, Event)>,
}

impl Master {
    /// Also returns the events that it observes, for storing.
    pub async fn open(
        config: MasterConfig,
    ) -> anyhow::Result<(Arc<Self>, mpsc::Receiver<(Timestamp, Event)>)> {
        let (events, observed) = mpsc::channel(BACKLOG);
        let store = Store::open(&config.database.path, config.events.retain)?;
        let authority = Authority::open(&config.keys_folder())?;
        let loaded = store.load().await?;
        let policy = Policy {
            zone: config.zone(),
            allowed_domains: config.edge.allowed_domains.clone(),
            default_edge: config.edge.default_node.clone(),
        };
        let mut fleet = Fleet { last_operation: loaded.last_operation, policy, ..Fleet::default() };
        loaded.state.into_iter().for_each(|write| fleet.apply(write));
        let master = Self {
            events,
            agent_tls: tls::control_client(Some(
                config.master.ca_cert.as_ref().unwrap_or(&authority.root_path),
            ))?,
            config,
            authority,
            store,
            links: Mutex::default(),
            fleet: Mutex::new(fleet),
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
            let _ = self.deltas.send(Arc::new(fleet.delta(&touched)));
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
            self.store.commit(writes.clone()).await.map_err(internal)?;
            self.observe(|fleet| writes.into_iter().for_each(|write| fleet.apply(write)));
        }
        Ok(value)
    }

    /// What `read` returns now, and every change after that.
    pub fn subscribe<T>(&self, read: impl FnOnce(&Fleet) -> T) -> (T, broadcast::Receiver<Arc<FleetUpdate>>) {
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
