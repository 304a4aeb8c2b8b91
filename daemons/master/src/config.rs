//! The master's configuration file.

use std::{
    env,
    error::Error,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::Context;
use mcp_chassis::{
    config::{DatabaseSection, LogSection, ServerSection},
    daemon,
};
use mcp_proto::{config::Config, duration::Period};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct MasterConfig {
    pub server: ServerSection,
    pub database: DatabaseSection,
    #[serde(default)]
    pub master: MasterSection,
    #[serde(default)]
    pub registration: Registration,
    #[serde(default)]
    pub timeouts: Timeouts,
    #[serde(default)]
    pub log: LogSection,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MasterSection {
    /// What agents' certificates are verified against. `None`: the fleet's own root.
    pub ca_cert: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Registration {
    /// Identities such as `agent-oak`. Empty: any agent with a token.
    pub allowed_agents: Vec<String>,
    pub max_nodes: usize,
}

impl Default for Registration {
    fn default() -> Self {
        Self { allowed_agents: Vec::new(), max_nodes: 16 }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeouts {
    pub deploy: Period,
    pub undeploy: Period,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { deploy: Period::seconds(300), undeploy: Period::seconds(120) }
    }
}

impl Config for MasterConfig {
    fn paths(&mut self) -> Vec<&mut PathBuf> {
        let required = [&mut self.server.tls_cert, &mut self.server.tls_key, &mut self.database.path];
        required.into_iter().chain(&mut self.master.ca_cert).collect()
    }
}

fn override_from<T>(variable: &str, value: &mut T) -> anyhow::Result<()>
where
    T: FromStr<Err: Error + Send + Sync + 'static>,
{
    if let Some(text) = env::var(variable).ok().filter(|text| !text.is_empty()) {
        *value = text.parse().context(variable.to_owned())?;
    }
    Ok(())
}

impl MasterConfig {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let mut level = None;
        if let Ok(text) = env::var("MCP_MASTER_LOG_LEVEL") {
            level = Some(text.parse().context("MCP_MASTER_LOG_LEVEL")?);
        }
        let mut config = daemon::configure(path, |config: &Self| level.unwrap_or(config.log.level))?;
        override_from("MCP_MASTER_SERVER_GRPC_ADDR", &mut config.server.grpc_addr)?;
        override_from("MCP_MASTER_SERVER_TLS_CERT", &mut config.server.tls_cert)?;
        override_from("MCP_MASTER_SERVER_TLS_KEY", &mut config.server.tls_key)?;
        override_from("MCP_MASTER_DATABASE_PATH", &mut config.database.path)?;
        Ok(config)
    }

    pub fn keys_folder(&self) -> PathBuf {
        self.database.beside("keys")
    }
}
