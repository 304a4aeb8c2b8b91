//! The agent's configuration file.

use std::{
    collections::BTreeSet,
    env,
    path::{Path, PathBuf},
};

use anyhow::Context;
use mcp_chassis::{
    config::{DatabaseSection, LogSection, ServerSection},
    daemon,
};
use mcp_proto::{config::Config, dial::Address, names::NodeName, node::NodeRole, spec::RuntimeKind};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct AgentConfig {
    pub server: ServerSection,
    pub database: DatabaseSection,
    pub agent: AgentSection,
    #[serde(default)]
    pub master: MasterSection,
    #[serde(default)]
    pub log: LogSection,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AgentSection {
    pub node_name: NodeName,
    /// Where others reach this agent, if not at the address that leads to the master.
    pub address: Option<Address>,
    #[serde(default = "default_data_root")]
    pub data_root: PathBuf,
    #[serde(default)]
    pub allowed_mounts: Vec<PathBuf>,
    runtimes: Option<BTreeSet<RuntimeKind>>,
    pub engine_socket: Option<PathBuf>,
    /// Tells apart fleets that share an engine.
    pub fleet: Option<NodeName>,
}

fn default_data_root() -> PathBuf {
    "/srv".into()
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MasterSection {
    /// `None`: the agent runs alone.
    pub address: Option<Address>,
    pub ca_cert: Option<PathBuf>,
    pub token_path: Option<PathBuf>,
    pub role: NodeRole,
}

impl Config for AgentConfig {
    fn paths(&mut self) -> Vec<&mut PathBuf> {
        let Self { server, database, agent, master, log: _ } = self;
        [&mut server.tls_cert, &mut server.tls_key, &mut database.path, &mut agent.data_root]
            .into_iter()
            .chain(&mut agent.allowed_mounts)
            .chain(&mut agent.engine_socket)
            .chain(&mut master.ca_cert)
            .chain(&mut master.token_path)
            .collect()
    }
}

impl AgentConfig {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let mut config = daemon::configure(path, |config: &Self| config.log.level)?;
        let master = &mut config.master;
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        if master.address.is_none() {
            let address = variable("MCP_MASTER_ADDRESS").map(|address| address.parse());
            master.address = address.transpose().context("MCP_MASTER_ADDRESS")?;
        }
        master.ca_cert = master.ca_cert.take().or(variable("MCP_MASTER_CA_CERT").map(Into::into));
        master.token_path = master.token_path.take().or(variable("MCP_MASTER_TOKEN_PATH").map(Into::into));
        Ok(config)
    }

    pub fn allows(&self, runtime: RuntimeKind) -> bool {
        match &self.agent.runtimes {
            Some(runtimes) => runtimes.contains(&runtime),
            None => runtime == RuntimeKind::Container,
        }
    }

    /// An edge, or a node that can run processes, is whole without an engine unless one is named.
    pub fn needs_engine(&self) -> bool {
        let has_other_work = self.master.role == NodeRole::Edge || self.allows(RuntimeKind::Process);
        self.allows(RuntimeKind::Container) && (self.agent.engine_socket.is_some() || !has_other_work)
    }
}
