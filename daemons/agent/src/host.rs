//! What all of a node's services share: its configuration, store, runtimes and ports.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, TcpListener},
    ops::RangeInclusive,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::Context;
use mcp_chassis::database::lock;
use mcp_proto::{names::ServiceName, spec::RuntimeKind};
use tokio::sync::{Notify, Semaphore, broadcast, watch};

use crate::{
    config::AgentConfig,
    machine::address::OwnAddress,
    routing::Holdings,
    runtime::{
        Owner, Runtime,
        engine::{Engine, Pool},
        process::Processes,
    },
    store::Store,
};

/// Ends where Linux begins to pick ports for outgoing connections.
const ROUTE_PORTS: RangeInclusive<u16> = 10_000..=32_767;

/// Routed ports are bound here, so that only this node's proxy reaches them.
pub const BACKEND_IP: Ipv4Addr = Ipv4Addr::LOCALHOST;

pub struct Host {
    pub config: AgentConfig,
    pub store: Store,
    pub owner: Owner,
    pub runtimes: BTreeMap<RuntimeKind, Arc<dyn Runtime>>,
    /// The container runtime again, for what only an engine does.
    engine: Option<Arc<Engine>>,
    /// Names each service whose report has changed.
    pub reported: broadcast::Sender<ServiceName>,
    /// What each service holds, and a signal when that changes.
    pub holdings: Mutex<Holdings>,
    pub reassigned: Notify,
    /// Services of later stages than this wait to be started.
    pub boot_stage: watch::Sender<usize>,
    /// One for each deploy that may run at once.
    pub deploy_turns: Semaphore,
    pub address: OwnAddress,
    /// Held while the ledger of images is changed.
    pub image_ledger: tokio::sync::Mutex<()>,
    ports: Mutex<BTreeMap<ServiceName, BTreeSet<u32>>>,
}

pub fn engine_of(config: &AgentConfig, owner: &Owner) -> Engine {
    let ranges = config.agent.container_networks.clone().unwrap_or(Pool::default().ranges);
    let pool = Pool { ranges, reserved: config.edge.overlay_networks.clone() };
    Engine::new(config.agent.engine_socket.clone(), owner.clone())
        .with_settings(config.agent.auth_file.clone(), pool)
}

impl Host {
    pub fn open(config: AgentConfig) -> anyhow::Result<Self> {
        let store = Store::open(&config.database.path)?;
        let owner = Owner { fleet: config.agent.fleet.clone(), node: config.agent.node_name.clone() };
        let mut runtimes = BTreeMap::<_, Arc<dyn Runtime>>::new();
        let engine = config.allows(RuntimeKind::Container).then(|| Arc::new(engine_of(&config, &owner)));
        if let Some(engine) = &engine {
            runtimes.insert(RuntimeKind::Container, engine.clone());
        }
        if config.allows(RuntimeKind::Process) {
            // Still this program after an upgrade has replaced its file.
            let processes = Processes::new(config.database.beside("processes"), "/proc/self/exe".into());
            runtimes.insert(RuntimeKind::Process, Arc::new(processes));
        }
        Ok(Self {
            deploy_turns: Semaphore::new(config.agent.max_parallel_deploys.get().min(Semaphore::MAX_PERMITS)),
            address: OwnAddress::open(&config),
            config,
            store,
            owner,
            runtimes,
            engine,
            reported: broadcast::channel(1024).0,
            holdings: Mutex::default(),
            reassigned: Notify::new(),
            boot_stage: watch::Sender::new(0),
            image_ledger: tokio::sync::Mutex::default(),
            ports: Mutex::default(),
        })
    }

    pub fn runtime(&self, kind: RuntimeKind) -> anyhow::Result<&Arc<dyn Runtime>> {
        self.runtimes.get(&kind).with_context(|| format!("{} {}", self.owner.node, not_allowed(kind)))
    }

    pub fn engine(&self) -> anyhow::Result<&Arc<Engine>> {
        self.engine
            .as_ref()
            .with_context(|| format!("{} {}", self.owner.node, not_allowed(RuntimeKind::Container)))
    }

    /// This node's address on the overlay. `None`: it runs alone, and has been given none.
    pub fn ip(&self) -> anyhow::Result<Option<IpAddr>> {
        self.address.ip(&self.config)
    }

    /// `None` also until the node has a zone to serve.
    pub fn resolver(&self) -> Option<IpAddr> {
        self.config.resolver(self.ip().ok().flatten()).filter(|_| self.root_certificate().exists())
    }

    /// It exists once the node has heard from a master.
    pub fn root_certificate(&self) -> PathBuf {
        self.config.database.beside("fleet-ca.pem")
    }

    /// A port that nothing listens on and no service here has been given.
    pub fn pick_port(&self, service: &ServiceName) -> anyhow::Result<u32> {
        let mut given = lock(&self.ports);
        let start = fastrand::u16(ROUTE_PORTS);
        let port = (start..=*ROUTE_PORTS.end())
            .chain(*ROUTE_PORTS.start()..start)
            .map(u32::from)
            .find(|port| !given.values().any(|ports| ports.contains(port)) && is_free(*port))
            .context("no port from 10000 to 32767 is free for a route")?;
        given.entry(service.clone()).or_default().insert(port);
        Ok(port)
    }

    /// Keeps these for the service, and frees any other that it was given.
    pub fn keep_ports(&self, service: &ServiceName, ports: impl Iterator<Item = u32>) {
        lock(&self.ports).insert(service.clone(), ports.collect());
    }
}

pub fn is_free(port: u32) -> bool {
    u16::try_from(port).is_ok_and(|port| TcpListener::bind((BACKEND_IP, port)).is_ok())
}

pub fn not_allowed(kind: RuntimeKind) -> String {
    format!("does not allow the {kind} runtime (add \"{kind}\" to its [agent] runtimes)")
}
