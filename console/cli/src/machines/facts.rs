//! What a machine has, as its survey tells.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use ipnet::Ipv4Net;
use mcp_client::workspace::config::OperatorConfig;
use mcp_proto::{
    dial::Address, files::BOM, names::NodeName, node::NodeRole, peers::Range, release, tls, v1::Setup,
};
use serde::{Deserialize, de::DeserializeOwned};

use super::shell::{Shell, Told};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Glibc(pub u32, pub u32);

impl Glibc {
    pub fn parse(version: &str) -> Option<Self> {
        let mut numbers = version.split('.').map(str::parse);
        Some(Self(numbers.next()?.ok()?, numbers.next()?.ok()?))
    }
}

pub struct Listener {
    pub is_tcp: bool,
    pub is_everywhere: bool,
    pub port: u16,
    pub program: String,
}

/// How its master came to be.
#[derive(PartialEq)]
pub enum Origin {
    /// Or it has none.
    ByHand,
    New,
    Restoring,
    Restored(String),
}

#[derive(Deserialize)]
pub struct Database {
    path: PathBuf,
}

impl Database {
    pub fn path(&self) -> String {
        in_config_folder(&self.path)
    }

    pub fn beside(&self, name: &str) -> String {
        in_config_folder(&self.path.with_file_name(name))
    }
}

fn in_config_folder(path: &Path) -> String {
    Path::new("/etc/mcp").join(path).display().to_string()
}

/// These three have only the keys that matter here.
#[derive(Deserialize)]
pub struct MasterFile {
    pub database: Database,
    #[serde(default)]
    pub master: MasterSection,
    pub network: Option<RangeSection>,
}

#[derive(Deserialize)]
pub struct AgentFile {
    pub database: Database,
    pub agent: AgentSection,
    #[serde(default)]
    pub master: MasterSection,
}

#[derive(Deserialize)]
pub struct NetworkFile {
    pub network: NetworkSection,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MasterSection {
    pub addresses: Vec<Address>,
    pub role: NodeRole,
    ca_cert: Option<PathBuf>,
    key_path: Option<PathBuf>,
}

#[derive(Deserialize)]
pub struct RangeSection {
    pub range: Range,
}

#[derive(Deserialize)]
pub struct AgentSection {
    pub node_name: NodeName,
    pub data_root: Option<PathBuf>,
}

#[derive(Deserialize)]
pub struct NetworkSection {
    pub range: Range,
    pub address: Ipv4Addr,
    pub port: u16,
}

pub struct Facts {
    pub arch: String,
    pub glibc: Option<Glibc>,
    pub has_systemd: bool,
    pub hostname: String,
    /// Who has logged in.
    pub user: String,
    pub commands: Vec<String>,
    pub listeners: Vec<Listener>,
    /// These two have each one's interface.
    pub addresses: Vec<(String, IpAddr)>,
    pub routes: Vec<(String, Ipv4Net)>,
    /// Its gateways and resolvers, and both ends of its open connections, that of `ssh` among them.
    pub neighbours: Vec<Ipv4Addr>,
    pub free_bytes: u64,
    /// These six are empty if it has none.
    pub firewall: String,
    pub version: String,
    pub build: String,
    /// The build of an upgrade that has not ended.
    pub trial: String,
    node_key: String,
    pub engine: String,
    pub proxy_reloads: bool,
    pub origin: Origin,
    pub has_master_data: bool,
    pub master: Option<MasterFile>,
    pub agent: Option<AgentFile>,
    pub network: Option<NetworkFile>,
}

/// From a line of `ss -Hlntup`.
fn listener(line: &str) -> Option<Listener> {
    let words = Vec::from_iter(line.split_whitespace());
    let (host, port) = words.get(4)?.rsplit_once(':')?;
    // systemd holds the proxy's sockets too.
    let mut programs = line.split('"').skip(1).step_by(2);
    let program =
        programs.clone().find(|it| *it != "systemd").or(programs.next()).unwrap_or("another program");
    let is_everywhere = ["*", "0.0.0.0", "[::]"].contains(&host);
    Some(Listener {
        is_tcp: line.starts_with("tcp"),
        is_everywhere,
        port: port.parse().ok()?,
        program: program.into(),
    })
}

/// From a line of `ip -o address`.
fn address(line: &str) -> Option<(String, IpAddr)> {
    let [_, interface, _, address, ..] = Vec::from_iter(line.split_whitespace())[..] else { return None };
    Some((interface.into(), address.split('/').next()?.parse().ok()?))
}

/// From a line of `ip -o route`.
fn route(line: &str) -> Option<(String, Ipv4Net)> {
    let target = line.split_whitespace().next()?;
    let network = target.parse().or_else(|_| target.parse::<Ipv4Addr>().map(Into::into)).ok()?;
    Some((line.split_whitespace().skip_while(|word| *word != "dev").nth(1)?.into(), network))
}

fn file<T: DeserializeOwned>(told: &Told, daemon: &str) -> Result<Option<T>> {
    let parse = || toml::from_str(told.text(daemon).trim_start_matches(BOM));
    told.has(daemon)
        .then(parse)
        .transpose()
        .with_context(|| format!("cannot read its /etc/mcp/mcp-{daemon}.toml"))
}

/// The last word of what `--version` prints.
pub fn version_in(told: &Told) -> String {
    told.text("version").rsplit(' ').next().unwrap_or_default().into()
}

impl Facts {
    pub async fn of(shell: &Shell) -> Result<Self> {
        Self::read(&shell.run(&["survey"]).await?).with_context(|| shell.label.clone())
    }

    pub fn read(told: &Told) -> Result<Self> {
        let origin = match told.text("origin").as_str() {
            "new" => Origin::New,
            "restoring" => Origin::Restoring,
            other => {
                other.strip_prefix("restored ").map_or(Origin::ByHand, |url| Origin::Restored(url.into()))
            }
        };
        Ok(Self {
            arch: release::architecture_named(&told.text("arch")).into(),
            glibc: told.text("libc").strip_prefix("glibc ").and_then(Glibc::parse),
            has_systemd: told.has("systemd"),
            hostname: told.text("hostname"),
            user: told.text("user"),
            commands: told.all("command").map(Into::into).collect(),
            listeners: told.all("listener").filter_map(listener).collect(),
            addresses: told.all("address").filter_map(address).collect(),
            routes: told.all("route").filter_map(route).collect(),
            free_bytes: told.text("free").parse().unwrap_or(u64::MAX),
            firewall: told.text("firewall"),
            version: version_in(told),
            build: told.text("build"),
            trial: told.text("trial"),
            node_key: told.text("node-key"),
            neighbours: told.all("neighbour").flat_map(str::parse).collect(),
            engine: told.text("engine"),
            proxy_reloads: told.has("proxy-reloads"),
            origin,
            has_master_data: told.has("master-data"),
            master: file(told, "master")?,
            agent: file(told, "agent")?,
            network: file(told, "network")?,
        })
    }

    pub fn has_address(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|(_, it)| *it == ip)
    }

    pub fn node_name(&self) -> Option<&NodeName> {
        self.agent.as_ref().map(|file| &file.agent.node_name)
    }

    /// Whether another machine has joined under its node's name since it did.
    pub fn is_replaced(&self, setup: &Setup) -> bool {
        let recorded = self.node_name().and_then(|name| setup.node_keys.get(name.as_str()));
        !self.node_key.is_empty() && recorded.is_some_and(|key| *key != self.node_key)
    }

    /// Whose its master is. `None`: it has none.
    pub async fn master_is(&self, shell: &Shell, config: &OperatorConfig) -> Result<Option<Whose>> {
        let Some(file) = &self.master else { return Ok(None) };
        let ca = file.database.beside("keys/ca.pem");
        Ok(Some(whose(shell, "mcp-master", &ca, config).await?.unwrap_or(Whose::Other)))
    }

    /// Whose its node is. `None`: it is none, or its joining was cut short.
    pub async fn node_is(&self, shell: &Shell, config: &OperatorConfig) -> Result<Option<Whose>> {
        let Some(AgentFile { master, .. }) = &self.agent else { return Ok(None) };
        let Some(ca) = &master.ca_cert else { return Ok(Some(Whose::Other)) };
        let found = whose(shell, "mcp-agent", &in_config_folder(ca), config).await?;
        Ok(found.or(master.key_path.is_none().then_some(Whose::Other)))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Whose {
    /// The fleet's that the operator's configuration is for.
    Ours,
    Other,
}

async fn whose(shell: &Shell, unit: &str, ca: &str, config: &OperatorConfig) -> Result<Option<Whose>> {
    let pem = shell.run(&["show", unit, ca]).await?.text("text");
    let is_ours = || tls::roots_in(&pem).is_ok_and(|roots| config.trusts(&roots));
    Ok((!pem.is_empty()).then(|| if is_ours() { Whose::Ours } else { Whose::Other }))
}
