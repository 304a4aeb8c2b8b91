//! A master's own member of etcd: its place in the cluster, its certificates, and how it is run.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result};
use mcp_chassis::tls_key;
use mcp_proto::{
    files::{self, PRIVATE},
    names::NodeName,
};
use rcgen::{BasicConstraints, CertifiedIssuer, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose};
use serde::{Deserialize, Serialize};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::{
    config::MasterConfig,
    store::{
        keys::{AUTHORITY_LIFE, parameters},
        vault::Vault,
    },
};

const FILE: &str = "member.json";
const DATA: &str = "data";
/// From the master's own. The next is by custom for its metrics.
const CLIENT_PORTS_ON: u16 = 2;
const PEER_PORTS_ON: u16 = 3;

/// With these, a lost machine that led both etcd and the fleet is replaced within four seconds. Raft keeps
/// `snapshot-count` entries in memory.
const TUNING: [&str; 6] = [
    "--heartbeat-interval=100",
    "--election-timeout=500",
    "--pre-vote",
    "--snapshot-count=2000",
    "--logger=zap",
    "--log-level=warn",
];

/// Its file is what puts a master on the fleet's own etcd.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: NodeName,
    /// The master's.
    pub address: SocketAddr,
    /// As `name=url,…`.
    pub members: String,
    pub entry: Entry,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// The token keeps out the members of any earlier cluster at the same addresses.
    Founds {
        token: String,
    },
    Joins {
        id: u64,
    },
}

fn url(master: SocketAddr, ports_on: u16) -> String {
    format!("https://{}", SocketAddr::new(master.ip(), master.port().saturating_add(ports_on)))
}

pub fn peer_url(master: SocketAddr) -> String {
    url(master, PEER_PORTS_ON)
}

/// The address of the master whose member has this peer URL.
pub fn master_of(peer_url: &str) -> Option<SocketAddr> {
    let peer: SocketAddr = peer_url.strip_prefix("https://")?.parse().ok()?;
    Some(SocketAddr::new(peer.ip(), peer.port().checked_sub(PEER_PORTS_ON)?))
}

struct Credentials {
    authority: String,
    certificate: String,
    key: String,
}

impl Member {
    pub fn folder(config: &MasterConfig) -> PathBuf {
        config.database.beside("etcd")
    }

    pub fn has_data(config: &MasterConfig) -> bool {
        Self::folder(config).join(DATA).join("member/wal").exists()
    }

    pub fn load(config: &MasterConfig) -> Result<Option<Self>> {
        let file = Self::folder(config).join(FILE);
        let read = || {
            serde_json::from_str(&files::read_text(&file)?)
                .with_context(|| format!("{} is damaged", file.display()))
        };
        file.exists().then(read).transpose()
    }

    pub fn save(&self, config: &MasterConfig) -> Result<()> {
        files::create_private_dir(&Self::folder(config))?;
        files::write_atomically(&Self::folder(config).join(FILE), serde_json::to_vec_pretty(self)?, PRIVATE)
    }

    pub fn client_url(&self) -> String {
        url(self.address, CLIENT_PORTS_ON)
    }

    /// etcd lets in any certificate of its authority, and nodes hold some of the fleet's. So it has one of its own, whose
    /// key follows from secrets.key, and each master makes its certificates whenever it starts.
    fn credentials(&self, config: &MasterConfig) -> Result<Credentials> {
        let mut of_authority = parameters(Vec::new(), "MCP etcd", AUTHORITY_LIFE)?;
        of_authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        of_authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let signing_key = KeyPair::try_from(Vault::open(&config.keys_folder())?.etcd_key())?;
        let authority = CertifiedIssuer::self_signed(of_authority, signing_key)?;

        // A peer's certificate must name the address that it calls from, which for any loopback address is this one.
        let ips = [self.address.ip(), IpAddr::from(Ipv4Addr::LOCALHOST)];
        let mut own = parameters(ips.map(|ip| ip.to_string()).into(), self.name.as_str(), AUTHORITY_LIFE)?;
        own.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = tls_key::generate()?;
        let certificate = own.signed_by(&key, &authority)?.pem();
        Ok(Credentials { authority: authority.pem(), certificate, key: key.serialize_pem() })
    }

    pub(super) fn client_tls(&self, config: &MasterConfig) -> Result<ClientTlsConfig> {
        let Credentials { authority, certificate, key } = self.credentials(config)?;
        Ok(ClientTlsConfig::new()
            .domain_name(self.address.ip().to_string())
            .ca_certificate(Certificate::from_pem(authority))
            .identity(Identity::from_pem(certificate, key)))
    }

    /// Writes its certificates, and returns the command that runs it.
    pub fn command(&self, config: &MasterConfig) -> Result<Command> {
        let (folder, credentials, mut etcd) =
            (Self::folder(config), self.credentials(config)?, Command::new("etcd"));
        // etcd refuses a variable that repeats a flag. Release 3.4 runs on arm64 only if it is told to.
        etcd.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        etcd.envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
        etcd.current_dir(&folder).args(TUNING).args(["--client-cert-auth", "--peer-client-cert-auth"]);
        for (flag, file, text) in [
            ("trusted-ca-file", "ca.pem", credentials.authority),
            ("cert-file", "tls.pem", credentials.certificate),
            ("key-file", "tls.key", credentials.key),
        ] {
            files::write_atomically(&folder.join(file), text, PRIVATE)?;
            etcd.args([format!("--{flag}={file}"), format!("--peer-{flag}={file}")]);
        }
        let (client_url, peer_url) = (self.client_url(), peer_url(self.address));
        let entry = match &self.entry {
            Entry::Founds { token } => ("initial-cluster-token", token.as_str()),
            Entry::Joins { .. } => ("initial-cluster-state", "existing"),
        };
        let values = [
            ("name", self.name.as_str()),
            ("data-dir", DATA),
            ("listen-client-urls", &client_url),
            ("advertise-client-urls", &client_url),
            ("listen-peer-urls", &peer_url),
            ("initial-advertise-peer-urls", &peer_url),
            ("initial-cluster", &self.members),
            entry,
        ];
        etcd.args(values.map(|(flag, value)| format!("--{flag}={value}")));
        Ok(etcd)
    }
}
