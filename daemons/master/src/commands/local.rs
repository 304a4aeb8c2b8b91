//! `mcp-master provision`: credentials for a program on the master's own machine, for the local fleet.

use std::path::{Path, PathBuf};

use mcp_chassis::{
    tls_key,
    token::{Audience, Caller, Role},
};
use mcp_proto::files::{PRIVATE, PUBLIC, write_atomically};
use rcgen::ExtendedKeyUsagePurpose;

use crate::{
    config::{LEAF_LIFE, MasterConfig},
    store::keys::Authority,
};

#[derive(clap::Args)]
pub struct Request {
    /// Gets ca.pem, and what the options ask for
    folder: PathBuf,
    /// Write tls.pem and tls.key for this name or address
    #[arg(long)]
    host: Option<String>,
    /// Write a token for this caller
    #[arg(long)]
    name: Option<String>,
    #[arg(long, default_value = "viewer")]
    role: Role,
}

impl Request {
    pub fn fulfil(self, config: &Path) -> anyhow::Result<()> {
        let authority = Authority::open(&MasterConfig::load(config)?)?;
        write_atomically(&self.folder.join("ca.pem"), &authority.root_pem, PUBLIC)?;
        if let Some(host) = self.host {
            let key = tls_key::generate()?;
            let chain =
                authority.certify(&key, vec![host], ExtendedKeyUsagePurpose::ServerAuth, LEAF_LIFE, None)?;
            write_atomically(&self.folder.join("tls.key"), key.serialize_pem(), PRIVATE)?;
            write_atomically(&self.folder.join("tls.pem"), chain, PUBLIC)?;
        }
        if let Some(name) = self.name {
            let token =
                authority.tokens.issue(&Caller::new(&name, self.role), &Audience::Fleet, LEAF_LIFE)?;
            write_atomically(&self.folder.join("token"), token, PRIVATE)?;
        }
        Ok(())
    }
}
