//! The files that the network's unit and the agent share.

use std::{
    fs,
    io::{self, ErrorKind, Read},
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use anyhow::{Context, Result};
use mcp_chassis::database::lock;
use mcp_proto::{
    config::Config,
    files::{self, PUBLIC},
    internal::NetworkReport,
    peers::{PeerTable, Range},
    v1::{NodeCheck, NodeProblem},
};
use prost::Message;
use serde::{Deserialize, Serialize};

/// Root's, so that whoever has the agent's account can't claim routes beyond the range.
pub const CONFIG: &str = "/etc/mcp/mcp-network.toml";
pub const KEY: &str = "/var/lib/mcp-network/key";
const TABLE: &str = "/var/lib/mcp-network/peers/table";
const REPORT: &str = "/run/mcp-network/report";
/// The unit writes its report every few seconds, and systemd starts it again within one.
const STALE_AFTER: Duration = Duration::from_secs(20);

#[derive(Debug, Serialize, Deserialize)]
pub struct NetworkConfig {
    pub network: NetworkSection,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct NetworkSection {
    pub range: Range,
    pub address: Ipv4Addr,
    pub port: u16,
    #[serde(default = "default_mtu")]
    pub mtu: u16,
}

/// With WireGuard's 80 bytes it fits the 1,280 that every path carries, so nothing depends on ICMP getting through.
fn default_mtu() -> u16 {
    1200
}

impl Config for NetworkConfig {
    fn paths(&mut self) -> Vec<&mut PathBuf> {
        Vec::new()
    }
}

pub fn is_set_up() -> bool {
    Path::new(CONFIG).exists()
}

pub fn table() -> Result<PeerTable> {
    match fs::read(TABLE) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(PeerTable::default()),
        read => read.map_err(Into::into).and_then(|bytes| PeerTable::decode(&bytes)),
    }
    .with_context(|| format!("cannot read {TABLE}"))
}

/// Merges `news` into the stored table. One that is damaged is replaced.
pub fn take(news: PeerTable) -> Result<()> {
    static WRITER: Mutex<()> = Mutex::new(());
    let _writing = lock(&WRITER);
    let known = table().ok();
    let mut merged = known.clone().unwrap_or_default();
    merged.merge(news);
    if known.as_ref() == Some(&merged) {
        return Ok(());
    }
    files::write_atomically(Path::new(TABLE), merged.encode(), PUBLIC)
}

pub fn take_from_stdin() -> Result<()> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    take(PeerTable::decode(&bytes)?)
}

pub fn write_report(report: &NetworkReport) -> Result<()> {
    files::write_atomically(Path::new(REPORT), report.encode_to_vec(), PUBLIC)
}

/// `None`: this machine is not on a private network of the fleet's own.
pub fn report() -> Option<Result<NetworkReport, NodeProblem>> {
    let fresh = || {
        let age = fs::metadata(REPORT).ok()?.modified().ok()?.elapsed().unwrap_or_default();
        NetworkReport::decode(&*fs::read(REPORT).ok()?).ok().filter(|_| age < STALE_AFTER)
    };
    let problem = |what: &str, fix| Err(NodeProblem::new(NodeCheck::Network, what, fix));
    is_set_up().then(|| match fresh() {
        Some(report) if report.error.is_empty() => Ok(report),
        Some(report) => problem(&report.error, "run `mcp node add` for this machine again"),
        None => problem(
            "mcp-network is not running, so the private network follows no change",
            "as root, run `systemctl restart mcp-network`, and see its journal",
        ),
    })
}
