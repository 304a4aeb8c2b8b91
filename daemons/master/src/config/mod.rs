//! The master's configuration file.

mod store;

use std::{
    collections::BTreeMap,
    env,
    error::Error,
    net::SocketAddr,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, ensure};
use mcp_chassis::{
    config::{DatabaseSection, LogSection, MetricsSection, ServerSection},
    daemon,
    paging::Format,
    trust::OutsideSection,
    web::Url,
};
use mcp_proto::{
    config::Config,
    dial::{Address, in_order},
    duration::Period,
    names::{Hostname, NodeName},
    node::NodeEntry,
    peers::Range,
    size::Size,
    spec::digest,
    traffic::DEFAULT_ERROR_RATE,
};
use serde::{Deserialize, Serialize};
pub use store::StoreSection;

pub const USUAL_CONFIG: &str = "/etc/mcp/mcp-master.toml";
pub const LEAF_LIFE: std::time::Duration = std::time::Duration::from_secs(90 * 86_400);

#[derive(Debug, Serialize, Deserialize)]
pub struct MasterConfig {
    pub server: ServerSection,
    pub database: DatabaseSection,
    #[serde(default)]
    pub master: MasterSection,
    #[serde(default)]
    pub store: StoreSection,
    #[serde(default)]
    pub registration: Registration,
    #[serde(default)]
    pub timeouts: Timeouts,
    #[serde(default)]
    pub log: LogSection,
    #[serde(default)]
    pub metrics: MetricsSection,
    #[serde(default)]
    pub edge: EdgeSection,
    #[serde(default)]
    pub dns: DnsSection,
    #[serde(default)]
    pub certificates: CertificatesSection,
    pub mcns: Option<McnsSection>,
    pub mcias: Option<OutsideSection>,
    #[serde(default)]
    pub nodes: Vec<NodeEntry>,
    #[serde(default)]
    pub events: EventsSection,
    #[serde(default)]
    pub history: HistorySection,
    #[serde(default)]
    pub alerts: AlertsSection,
    #[serde(default)]
    pub snapshots: SnapshotsSection,
    /// `None`: the fleet is on an overlay of its own.
    pub network: Option<NetworkSection>,
    pub acme: Option<AcmeSection>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NetworkSection {
    pub range: Range,
}

/// What `mcp node add` writes in a new edge's configuration. The master orders no certificate itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct AcmeSection {
    pub directory: Url,
    pub email: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct SnapshotsSection {
    /// `None`: `snapshots`, beside the database.
    pub dir: Option<PathBuf>,
    /// Zero: only on demand.
    pub interval: Period,
    /// How many of each service are kept.
    pub retain: NonZeroUsize,
    /// So many days', weeks' and months' last snapshots are kept too.
    pub keep_daily: usize,
    pub keep_weekly: usize,
    pub keep_monthly: usize,
    pub remote: Option<Location>,
    /// These three are of a remote that is a bucket. `None`: Amazon's.
    pub endpoint: Option<mcp_chassis::web::Url>,
    pub region: String,
    pub ca_cert: Option<PathBuf>,
    /// A snapshot that would leave less than this free is refused.
    pub min_free: Size,
}

/// Of a remote.
#[derive(Debug, Clone)]
pub enum Location {
    Folder(PathBuf),
    /// The prefix is empty, or ends in a slash.
    Bucket {
        name: String,
        prefix: String,
    },
}

impl std::str::FromStr for Location {
    type Err = mcp_proto::BadValue;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let mut parts =
            text.strip_prefix("s3://").unwrap_or_default().split('/').filter(|part| !part.is_empty());
        match parts.next() {
            Some(name) => {
                Ok(Self::Bucket { name: name.into(), prefix: parts.map(|part| format!("{part}/")).collect() })
            }
            None if text.starts_with('/') => Ok(Self::Folder(text.into())),
            None => Err(mcp_proto::BadValue(
                "write a remote as \"s3://bucket/prefix\", or as a folder's whole path".into(),
            )),
        }
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket { name, prefix } => write!(f, "s3://{name}/{prefix}"),
        }
    }
}

mcp_proto::serde_as_text!(Location);

impl Default for SnapshotsSection {
    fn default() -> Self {
        Self {
            dir: None,
            interval: Period::seconds(24 * 3600),
            retain: NonZeroUsize::MIN.saturating_add(6),
            keep_daily: 7,
            keep_weekly: 4,
            keep_monthly: 6,
            remote: None,
            endpoint: None,
            region: "us-east-1".into(),
            ca_cert: None,
            min_free: Size(1 << 30),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct EventsSection {
    /// How many are kept.
    pub retain: u32,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct HistorySection {
    /// How many of each service are kept.
    pub revisions: u32,
    /// How many that have ended are kept, of all services together.
    pub operations: u32,
}

impl Default for HistorySection {
    fn default() -> Self {
        Self { revisions: 50, operations: 1000 }
    }
}

impl Default for EventsSection {
    fn default() -> Self {
        Self { retain: 10_000 }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct AlertsSection {
    /// A program and its arguments.
    pub command: Vec<String>,
    pub webhook: Option<Url>,
    /// `None`: by the webhook's host.
    pub format: Option<Format>,
    /// How long the master is silent before an agent pages.
    pub master_down_after: Period,
    pub cooldown: Period,
    pub disk_percent: u8,
    pub error_rate: Share,
    pub ping_url: Option<Url>,
    pub ping_interval: Period,
    /// For the two URLs. `None`: the system's roots.
    pub ca_cert: Option<PathBuf>,
}

impl Default for AlertsSection {
    fn default() -> Self {
        Self {
            command: Vec::new(),
            webhook: None,
            format: None,
            master_down_after: Period::seconds(30),
            cooldown: Period::seconds(15 * 60),
            disk_percent: 90,
            error_rate: Share(DEFAULT_ERROR_RATE),
            ping_url: None,
            ping_interval: Period::seconds(60),
            ca_cert: None,
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EdgeSection {
    /// Empty: any.
    pub allowed_domains: Vec<Hostname>,
    pub default_node: Option<NodeName>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DnsSection {
    zone: Option<Hostname>,
    /// Where public names are looked up. `None`: as the system does.
    pub resolver: Option<SocketAddr>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct CertificatesSection {
    /// Of those that the built-in authority issues, and of agents' tokens.
    pub lifetime: Period,
}

impl Default for CertificatesSection {
    fn default() -> Self {
        Self { lifetime: Period(LEAF_LIFE) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct McnsSection {
    pub server_url: Url,
    pub ca_cert: Option<PathBuf>,
    pub token_path: PathBuf,
    pub zone: Option<Hostname>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MasterSection {
    /// Among several masters. `None`: the machine's hostname.
    pub name: Option<NodeName>,
    /// Where others reach the master.
    addresses: Vec<Address>,
    /// An authority of daemons' certificates other than the fleet's own.
    pub ca_cert: Option<PathBuf>,
    /// An outside issuer's token, for agents that have never registered and so don't know the master's key.
    pub service_token_path: Option<PathBuf>,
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
    pub edge_route: Period,
    pub health_check: Period,
    pub undeploy: Period,
    pub snapshot: Period,
    /// How long a node is lost before its copies of `failover` services are replaced.
    pub failover: Period,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            deploy: Period::seconds(300),
            edge_route: Period::seconds(30),
            health_check: Period::seconds(5),
            undeploy: Period::seconds(120),
            snapshot: Period::seconds(600),
            // Long enough to ride out a reboot.
            failover: Period::seconds(180),
        }
    }
}

impl Config for MasterConfig {
    fn paths(&mut self) -> Vec<&mut PathBuf> {
        let required = [&mut self.server.tls_cert, &mut self.server.tls_key, &mut self.database.path];
        let mcns =
            self.mcns.iter_mut().flat_map(|mcns| [&mut mcns.token_path].into_iter().chain(&mut mcns.ca_cert));
        required
            .into_iter()
            .chain(&mut self.master.ca_cert)
            .chain(mcns)
            .chain(&mut self.master.service_token_path)
            .chain(self.mcias.iter_mut().map(|mcias| &mut mcias.public_key))
            .chain(&mut self.alerts.ca_cert)
            .chain(&mut self.snapshots.dir)
            .chain(&mut self.snapshots.ca_cert)
            .chain(
                [&mut self.store.ca_cert, &mut self.store.tls_cert, &mut self.store.tls_key]
                    .into_iter()
                    .flatten(),
            )
            .collect()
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
        let is_safe = config.mcns.as_ref().is_none_or(|mcns| mcns.server_url.is_https());
        ensure!(is_safe, "[mcns] server_url must start with https://, since a token is sent to it");
        ensure!(
            config.certificates.lifetime >= Period::seconds(5),
            "[certificates] lifetime must be at least 5s"
        );
        config.store.check()?;
        Ok(config)
    }

    /// By section, a digest of each that several masters should have alike.
    pub fn shared_settings(&self) -> anyhow::Result<BTreeMap<String, String>> {
        let mut sections = serde_json::to_value(self)?;
        sections["snapshots"]["dir"].take();
        let is_shared =
            |name: &str| !["server", "database", "master", "store", "log", "metrics"].contains(&name);
        let shared = sections.as_object().into_iter().flatten().filter(|(name, _)| is_shared(name));
        Ok(shared.map(|(name, keys)| (name.clone(), digest(keys.to_string().as_bytes()))).collect())
    }

    pub fn snapshots_folder(&self) -> PathBuf {
        self.snapshots.dir.clone().unwrap_or_else(|| self.database.beside("snapshots"))
    }

    pub fn addresses(&self) -> Vec<Address> {
        let listen = self.server.grpc_addr;
        let own = listen
            .ip
            .filter(|_| self.master.addresses.is_empty())
            .map(|ip| SocketAddr::new(ip, listen.port).into());
        in_order(self.master.addresses.iter().chain(&own))
    }

    pub fn node(&self, name: &NodeName) -> Option<&NodeEntry> {
        self.nodes.iter().find(|entry| entry.name == *name)
    }

    pub fn zone(&self) -> Hostname {
        let of_mcns = |mcns: &McnsSection| mcns.zone.clone().or("svc.mcp.metacircular.net".parse().ok());
        self.dns
            .zone
            .clone()
            .or_else(|| self.mcns.as_ref().and_then(of_mcns))
            .unwrap_or_else(Hostname::default_zone)
    }

    pub fn range(&self) -> Option<Range> {
        self.network.as_ref().map(|network| network.range)
    }

    pub fn keys_folder(&self) -> PathBuf {
        self.database.beside("keys")
    }
}

/// From 0 to 1. It is written `"5%"`, `5` or `0.05`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "WrittenShare")]
pub struct Share(pub f64);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a share such as \"5%\"")]
enum WrittenShare {
    Percent(u8),
    Fraction(f64),
    Text(String),
}

impl TryFrom<WrittenShare> for Share {
    type Error = &'static str;

    fn try_from(written: WrittenShare) -> Result<Self, Self::Error> {
        let share = match written {
            WrittenShare::Percent(percent) => Some(f64::from(percent) / 100.0),
            WrittenShare::Fraction(share) => Some(share),
            WrittenShare::Text(text) => text
                .trim()
                .strip_suffix('%')
                .and_then(|it| it.trim().parse().ok())
                .map(|percent: f64| percent / 100.0),
        };
        share
            .filter(|share| (0.0..=1.0).contains(share))
            .map(Self)
            .ok_or("write a share from \"0%\" to \"100%\"")
    }
}
#[cfg(test)]
#[test]
fn the_example_loads_with_every_key_known() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/examples/mcp-master.toml");
    assert_eq!(mcp_proto::config::load::<MasterConfig>(example.as_ref()).unwrap().warnings, [""; 0]);
}
