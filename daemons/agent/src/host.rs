//! The node's own resources: its configuration, store, runtimes, address and ports.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, sync::Arc};

use anyhow::Context;
use mcp_proto::{names::NodeName, spec::RuntimeKind};

use crate::{
    config::AgentConfig,
    machine::{address::OwnAddress, ports::Ports},
    runtime::{
        Owner, Runtime,
        engine::{Engine, Pool},
        process::Processes,
    },
    store::Store,
};

pub struct Host {
    pub config: AgentConfig,
    pub store: Store,
    pub owner: Owner,
    pub runtimes: BTreeMap<RuntimeKind, Arc<dyn Runtime>>,
    /// The container runtime again, for what only an engine does.
    engine: Option<Arc<Engine>>,
    pub address: OwnAddress,
    pub ports: Ports,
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
            address: OwnAddress::open(&config),
            config,
            store,
            owner,
            runtimes,
            engine,
            ports: Ports::default(),
        })
    }

    pub fn runtime(&self, kind: RuntimeKind) -> anyhow::Result<&Arc<dyn Runtime>> {
        self.runtimes.get(&kind).with_context(|| not_allowed(&self.owner.node, kind))
    }

    pub fn engine(&self) -> anyhow::Result<&Arc<Engine>> {
        self.engine.as_ref().with_context(|| not_allowed(&self.owner.node, RuntimeKind::Container))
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
}

pub fn not_allowed(node: &NodeName, kind: RuntimeKind) -> String {
    format!("{node} does not allow the {kind} runtime; add \"{kind}\" to its [agent] runtimes")
}
