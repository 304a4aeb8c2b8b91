//! `mcp-master init`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_chassis::{
    config::{AcmeOptions, quoted},
    token::Role,
};
use mcp_proto::{
    dial::Address,
    files::{self, PUBLIC},
    names::{Hostname, or_empty},
    peers::Range,
};

use crate::{
    access::{
        identity::{certify_self, invite},
        membership::{self, INVITE_LIFE},
    },
    config::{MasterConfig, USUAL_CONFIG},
    store::{keys::Authority, vault::Vault},
};

#[derive(clap::Args)]
pub struct Init {
    /// Where agents and operators reach the master, as host:port. Give it again for each fallback
    #[arg(long = "address", value_name = "HOST:PORT")]
    addresses: Vec<Address>,
    /// The admin to invite
    #[arg(long, value_name = "NAME", default_value = "admin")]
    admin: String,
    /// A domain that public hostnames may be in [default: any]
    #[arg(long = "allowed-domain", value_name = "DOMAIN")]
    allowed_domains: Vec<Hostname>,
    /// The range of the private network that `mcp up` makes
    #[arg(long, value_name = "CIDR", hide = true)]
    network: Option<Range>,
    #[command(flatten)]
    acme: AcmeOptions,
    /// For the database and the keys
    #[arg(long, value_name = "DIR", default_value = "/var/lib/mcp-master")]
    state_dir: PathBuf,
}

impl Init {
    fn write_config(&self, file: &Path) -> Result<()> {
        let first = self
            .addresses
            .first()
            .context("give --address, the host:port at which the others will reach this master")?;
        let state = std::path::absolute(&self.state_dir)?;
        let [cert, key, database] =
            ["tls.pem", "tls.key", "master.db"].map(|name| quoted(state.join(name).display()));
        let addresses = self.addresses.iter().map(quoted).collect::<Vec<_>>().join(", ");
        let (port, domains) =
            (first.port, self.allowed_domains.iter().map(quoted).collect::<Vec<_>>().join(", "));
        files::create_private_dir(&state)?;
        let network = or_empty(self.network.map(|range| format!("\n[network]\nrange = \"{range}\"\n")));
        let acme = self.acme.section();
        let text = format!(
            "[server]\ngrpc_addr = \":{port}\"\ntls_cert = {cert}\ntls_key = {key}\n\n[database]\npath = {database}\n\n\
             [master]\naddresses = [{addresses}]\n\n[edge]\nallowed_domains = [{domains}]\n{network}{acme}"
        );
        files::write_atomically(file, text, PUBLIC)
    }

    /// Run again, it changes nothing that is there, and is the way back in for a locked-out admin.
    pub fn run(self, file: &Path) -> Result<()> {
        let admin = membership::user(&self.admin, Role::Admin)?;
        let is_new = !file.exists();
        if !is_new {
            eprintln!("{} exists, and is kept as it is.", file.display());
        } else {
            self.write_config(file)?;
            let start = if file == Path::new(USUAL_CONFIG) {
                "systemctl enable --now mcp-master".into()
            } else {
                format!("mcp-master server -c {}", file.display())
            };
            eprintln!("Wrote {}. Start the master with:\n\n  {start}\n", file.display());
        }
        let config = MasterConfig::load(file)?;
        let authority = Authority::open(&config)?;
        if !config.server.tls_cert.exists() {
            certify_self(&config, &authority)?;
        }
        if is_new {
            let key = Vault::open(&config.keys_folder())?.recovery_key;
            eprintln!("Keep this recovery key off this machine. It opens the fleet's backups:\n\n  {key}\n");
        }
        let invite = invite(&config, &authority, &admin, Timestamp::now(), INVITE_LIFE)?;
        eprintln!("Within an hour, run this on the machine that {} works on:", admin.name);
        println!("mcp login {invite}");
        Ok(())
    }
}
