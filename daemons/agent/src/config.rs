//! The agent's configuration file.

use std::{
    collections::BTreeSet,
    env,
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::Context;
use ipnet::{IpNet, Ipv4Net};
use mcp_chassis::{
    config::{DatabaseSection, LogSection, MetricsSection, ServerSection},
    daemon,
    trust::OutsideSection,
    web::Url,
};
use mcp_proto::{
    config::Config,
    dial::{Address, ListenAddress},
    duration::Period,
    internal::Privileges,
    labels::{self, Labels},
    names::Hostname,
    names::{NodeName, ServiceName},
    network::Network,
    node::NodeRole,
    size::Size,
    spec::RuntimeKind,
};
use serde::{Deserialize, Serialize};

pub const USUAL_CONFIG: &str = "/etc/mcp/mcp-agent.toml";
/// Beside the database: each instance's `files` and `secret_files`.
pub const FILES_FOLDER: &str = "files";
/// Beside it too.
pub const LOGS_FOLDER: &str = "journals";
pub const FIGURES_FOLDER: &str = "figures";

#[derive(Debug, Serialize, Deserialize)]
pub struct AgentConfig {
    pub server: ServerSection,
    pub database: DatabaseSection,
    pub agent: AgentSection,
    #[serde(default)]
    pub master: MasterSection,
    #[serde(default)]
    pub log: LogSection,
    #[serde(default)]
    pub metrics: MetricsSection,
    #[serde(default)]
    proxy: ProxySection,
    #[serde(default)]
    pub dns: DnsSection,
    #[serde(default)]
    pub edge: EdgeSection,
    #[serde(default)]
    pub boot: BootSection,
    pub mcias: Option<OutsideSection>,
    acme: Option<AcmeSection>,
    metacrypt: Option<MetacryptSection>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AgentSection {
    pub node_name: NodeName,
    /// Where others reach this agent, if not at the address that leads to the master.
    pub address: Option<Address>,
    #[serde(default)]
    pub addresses: Vec<Address>,
    /// With less than this free, a deploy is refused.
    #[serde(default = "default_min_free")]
    pub min_free: Size,
    #[serde(default = "default_data_root")]
    pub data_root: PathBuf,
    #[serde(default)]
    pub allowed_mounts: Vec<PathBuf>,
    /// Beyond the safe set.
    #[serde(default)]
    pub allowed_capabilities: Vec<String>,
    #[serde(default)]
    pub allowed_devices: Vec<PathBuf>,
    /// Also a `security_opt` that loosens a container's confinement.
    #[serde(default)]
    pub allow_privileged: bool,
    #[serde(default)]
    pub labels: Labels,
    runtimes: Option<BTreeSet<RuntimeKind>>,
    pub engine_socket: Option<PathBuf>,
    /// Registry credentials. `None`: where podman and Docker keep them.
    pub auth_file: Option<PathBuf>,
    #[serde(default = "default_parallel_deploys")]
    pub max_parallel_deploys: NonZeroUsize,
    /// The images of this many of a service's last revisions are kept. Zero: of all.
    kept_revisions: Option<usize>,
    /// Each service's network is a /24 of these. `None`: of two private ranges that few networks use.
    pub container_networks: Option<Vec<Ipv4Net>>,
    /// Tells apart fleets that share an engine.
    pub fleet: Option<NodeName>,
}

fn default_parallel_deploys() -> NonZeroUsize {
    NonZeroUsize::MIN.saturating_add(3)
}

fn default_min_free() -> Size {
    Size(256 << 20)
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
    pub addresses: Vec<Address>,
    pub token_path: Option<PathBuf>,
    /// The key that the token and the certificate are renewed by. `None`: they are made by hand.
    pub key_path: Option<PathBuf>,
    pub role: NodeRole,
    pub heartbeat_interval: Option<Period>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct ProxySection {
    socket: Option<PathBuf>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DnsSection {
    listen: Option<ListenAddress>,
    /// Where containers' other questions go. None: the servers in /etc/resolv.conf.
    pub upstreams: Vec<SocketAddr>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct EdgeSection {
    pub listen: ListenAddress,
    /// `None`: port 80 at the address of `listen`.
    pub plain_listen: Option<ListenAddress>,
    pub overlay_networks: Vec<IpNet>,
    /// Addresses that lead here and are on none of this machine's interfaces, as behind NAT.
    pub public_addresses: Vec<IpAddr>,
    /// A CDN or a load balancer in front of the public listener.
    pub trusted_proxies: Vec<Network>,
    pub backend_ca: Option<PathBuf>,
    pub cert_dir: Option<PathBuf>,
}

impl Default for EdgeSection {
    fn default() -> Self {
        const TAILSCALE: [&str; 2] = ["100.64.0.0/10", "fd7a:115c:a1e0::/48"];
        Self {
            listen: ListenAddress { ip: None, port: 443 },
            plain_listen: None,
            overlay_networks: TAILSCALE.iter().flat_map(|network| network.parse()).collect(),
            public_addresses: Vec::new(),
            trusted_proxies: Vec::new(),
            backend_ca: None,
            cert_dir: None,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct AcmeSection {
    directory: Url,
    email: Option<String>,
    ca_cert: Option<PathBuf>,
    eab_kid: Option<String>,
    eab_key_path: Option<PathBuf>,
    dns: Option<AcmeDnsSection>,
}

/// DNS-01: by RFC 2136 with `server` and `key_path`, or else by `command`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AcmeDnsSection {
    pub zones: Vec<Hostname>,
    pub server: Option<String>,
    pub key_path: Option<PathBuf>,
    #[serde(default)]
    pub command: Vec<String>,
    /// For a record to reach the zone's other servers.
    pub delay: Option<Period>,
}

/// Metacrypt is reached as an ACME authority.
#[derive(Debug, Serialize, Deserialize)]
struct MetacryptSection {
    acme_directory: Url,
    ca_cert: Option<PathBuf>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BootSection {
    pub sequence: Vec<BootStage>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BootStage {
    pub name: String,
    /// `"*"` stands for all that no stage names.
    services: Vec<String>,
    #[serde(default = "default_stage_timeout")]
    pub timeout: Period,
    #[serde(default)]
    pub health: BootHealth,
}

fn default_stage_timeout() -> Period {
    Period::seconds(60)
}

mcp_proto::keywords! {
    /// All but the first also wait for each of a component's ports to take a connection.
    pub enum BootHealth as "kind of health" { Running = "running", Tcp = "tcp", Http = "http", Grpc = "grpc" }
}

impl BootSection {
    /// A service that no stage has comes after them all.
    pub fn stage_of(&self, service: &ServiceName) -> usize {
        let naming = |wanted: &str| {
            self.sequence.iter().position(|stage| stage.services.iter().any(|name| name == wanted))
        };
        naming(service.as_str()).or_else(|| naming("*")).unwrap_or(self.sequence.len())
    }
}

pub struct Acme<'a> {
    pub directory: &'a Url,
    pub email: Option<&'a str>,
    pub ca_cert: Option<&'a Path>,
    pub eab_kid: Option<&'a str>,
    pub eab_key_path: Option<&'a Path>,
    pub dns: Option<&'a AcmeDnsSection>,
}

impl Config for AgentConfig {
    fn paths(&mut self) -> Vec<&mut PathBuf> {
        let Self {
            server,
            database,
            agent,
            master,
            log: _,
            metrics: _,
            proxy,
            dns: _,
            edge,
            acme,
            metacrypt,
            mcias,
            boot: _,
        } = self;
        [&mut server.tls_cert, &mut server.tls_key, &mut database.path, &mut agent.data_root]
            .into_iter()
            .chain(&mut agent.auth_file)
            .chain(&mut agent.allowed_mounts)
            .chain(&mut agent.engine_socket)
            .chain(&mut master.ca_cert)
            .chain(&mut master.token_path)
            .chain(&mut master.key_path)
            .chain(mcias.iter_mut().map(|mcias| &mut mcias.public_key))
            .chain(&mut proxy.socket)
            .chain(&mut edge.backend_ca)
            .chain(&mut edge.cert_dir)
            .chain(acme.iter_mut().flat_map(|AcmeSection { ca_cert, eab_key_path, dns, .. }| {
                ca_cert.iter_mut().chain(eab_key_path).chain(dns.iter_mut().flat_map(|dns| &mut dns.key_path))
            }))
            .chain(metacrypt.iter_mut().flat_map(|metacrypt| &mut metacrypt.ca_cert))
            .collect()
    }
}

impl AgentConfig {
    /// A device in `allowed_mounts` is allowed too.
    pub fn privileges(&self) -> Privileges {
        let devices = self.agent.allowed_devices.iter().chain(&self.agent.allowed_mounts);
        Privileges {
            capabilities: self.agent.allowed_capabilities.clone(),
            privileged: self.agent.allow_privileged,
            devices: devices.map(|path| path.display().to_string()).collect(),
        }
    }

    /// `None`: no image is pruned. A fleet that shares its engine does not own the images in it.
    pub fn kept_revisions(&self) -> Option<usize> {
        self.agent.kept_revisions.or(self.agent.fleet.is_none().then_some(5)).filter(|kept| *kept > 0)
    }

    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let mut config = daemon::configure(path, |config: &Self| config.log.level)?;
        labels::check(&config.agent.labels).with_context(|| format!("{}: [agent] labels", path.display()))?;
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

    pub fn acme(&self) -> Option<Acme<'_>> {
        let own = self.acme.as_ref().map(|it| Acme {
            directory: &it.directory,
            email: it.email.as_deref(),
            eab_kid: it.eab_kid.as_deref(),
            eab_key_path: it.eab_key_path.as_deref(),
            dns: it.dns.as_ref(),
            ca_cert: it.ca_cert.as_deref(),
        });
        own.or(self.metacrypt.as_ref().map(|it| Acme {
            directory: &it.acme_directory,
            email: None,
            eab_kid: None,
            eab_key_path: None,
            dns: None,
            ca_cert: it.ca_cert.as_deref(),
        }))
    }

    /// The zone in which the name is proved by DNS-01, if it is.
    pub fn acme_zone(&self, hostname: &Hostname) -> Option<&Hostname> {
        let zones = self.acme()?.dns?.zones.iter();
        zones.filter(|zone| hostname.is_within(zone)).max_by_key(|zone| zone.as_str().len())
    }

    pub fn is_on_overlay(&self, ip: IpAddr) -> bool {
        self.edge.overlay_networks.iter().any(|network| network.contains(&ip))
    }

    pub fn proxy_socket(&self) -> PathBuf {
        self.proxy.socket.clone().unwrap_or_else(|| self.database.beside("proxy.sock"))
    }

    /// Where the zone is served, on a node that has this address.
    pub fn dns_listener(&self, ip: Option<IpAddr>) -> Option<ListenAddress> {
        self.dns.listen.or(ip.map(|ip| ListenAddress { ip: Some(ip), port: 53 }))
    }

    /// The address at which containers can ask the proxy for names, on a node that has this address.
    pub fn resolver(&self, ip: Option<IpAddr>) -> Option<IpAddr> {
        let listener = self.dns_listener(ip).filter(|listener| listener.port == 53)?;
        listener.ip.or(ip).filter(|ip| !ip.is_loopback())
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

#[cfg(test)]
#[test]
fn the_example_loads_with_every_key_known() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/examples/mcp-agent.toml");
    assert_eq!(mcp_proto::config::load::<AgentConfig>(example.as_ref()).unwrap().warnings, [""; 0]);
}
