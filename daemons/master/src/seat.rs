//! What a master is, whether or not it leads.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use mcp_proto::{internal::Presence, names::or_empty, release, tls};
use rustls::RootCertStore;

use crate::{
    config::MasterConfig,
    model::masters::MasterRecord,
    store::{etcd::member::Member, keys::Authority},
};

pub struct Seat {
    pub config: Arc<MasterConfig>,
    pub config_file: PathBuf,
    pub authority: Arc<Authority>,
    /// What the other daemons' certificates may come from.
    pub roots: Arc<RootCertStore>,
    pub presence: Presence,
}

impl Seat {
    pub fn new(config: MasterConfig, config_file: &Path) -> anyhow::Result<Self> {
        let (authority, member) = (Authority::open(&config)?, Member::load(&config)?);
        let mut roots = tls::roots(Some(&authority.root_path))?;
        if let Some(other) = &config.master.ca_cert {
            roots.extend(tls::roots(Some(other))?.roots);
        }
        let hostname = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
        let name = member.as_ref().map(|it| it.name.clone()).or(config.master.name.clone());
        let name = name.or_else(|| hostname.split('.').next()?.parse().ok());
        let presence = Presence {
            name: name.map_or("master".into(), |name| name.to_string()),
            address: or_empty(member.map(|it| it.address.into()).or(config.addresses().into_iter().next())),
            version: mcp_proto::VERSION.into(),
            build: release::own_build(),
            settings: config.shared_settings()?,
            problem: String::new(),
        };
        Ok(Self {
            config: config.into(),
            config_file: config_file.into(),
            authority: authority.into(),
            roots: roots.into(),
            presence,
        })
    }

    /// As the only master. `None`: it does not know its address.
    pub fn record(&self) -> Option<MasterRecord> {
        let Presence { name, address, .. } = &self.presence;
        Some(MasterRecord {
            name: name.parse().ok()?,
            address: address.parse().ok()?,
            peer_url: String::new(),
        })
    }
}
