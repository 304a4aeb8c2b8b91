//! `mcp-master init`, and the master's own credentials.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use mcp_chassis::{
    clock::sleep_unless_stepped,
    config::quoted,
    tls_key,
    token::{Audience, Caller, Role},
    validity::Validity,
};
use mcp_proto::{
    dial::{Address, Peer},
    files::{self, PRIVATE, PUBLIC},
    invite::Invite,
    names::Hostname,
    tls,
};
use rcgen::{ExtendedKeyUsagePurpose, KeyPair};
use tracing::{info, warn};

use crate::{
    access::membership::{self, INVITE_LIFE},
    config::MasterConfig,
    store::keys::Authority,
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
        let text = format!(
            "[server]\ngrpc_addr = \":{port}\"\ntls_cert = {cert}\ntls_key = {key}\n\n[database]\npath = {database}\n\n\
             [master]\naddresses = [{addresses}]\n\n[edge]\nallowed_domains = [{domains}]\n"
        );
        files::write_atomically(file, text, PUBLIC)
    }

    /// Run again, it changes nothing that is there, and is the way back in for a locked-out admin.
    pub fn run(self, file: &Path) -> Result<()> {
        let admin =
            membership::user(&self.admin, Role::Admin).map_err(|status| anyhow!("{}", status.message()))?;
        if file.exists() {
            eprintln!("{} exists, and is kept as it is.", file.display());
        } else {
            self.write_config(file)?;
            let start = if file == Path::new(crate::USUAL_CONFIG) {
                "systemctl enable --now mcp-master".into()
            } else {
                format!("mcp-master server -c {}", file.display())
            };
            eprintln!("Wrote {}. Start the master with:\n\n  {start}\n", file.display());
        }
        let config = MasterConfig::load(file)?;
        let authority = Authority::open(&config.keys_folder())?;
        if !config.server.tls_cert.exists() {
            certify_self(&config, &authority)?;
        }
        let invite = invite(&config, &authority, &admin, Timestamp::now(), INVITE_LIFE)?;
        eprintln!("Within an hour, run this on the machine that {} works on:", admin.name);
        println!("mcp login {invite}");
        Ok(())
    }
}

/// The fleet's own root, and any other that its daemons' certificates come from.
pub fn roots_pem(config: &MasterConfig, authority: &Authority) -> Result<String> {
    let other = config.master.ca_cert.as_deref().map(files::read_text).transpose()?;
    Ok(authority.root_pem.clone() + &other.filter(|other| *other != authority.root_pem).unwrap_or_default())
}

pub fn invite(
    config: &MasterConfig,
    authority: &Authority,
    whom: &Caller,
    now: Timestamp,
    life: Duration,
) -> Result<Invite> {
    let addresses = config.addresses();
    ensure!(
        !addresses.is_empty(),
        "the master does not know its own address; add [master] addresses to its configuration"
    );
    let anchor = config.master.ca_cert.as_ref().filter(|_| !authority.has_issued(&config.server.tls_cert));
    let roots = tls::roots(Some(anchor.unwrap_or(&authority.root_path)))?;
    Ok(Invite { addresses, roots, token: authority.tokens.issue_at(now, whom, &Audience::Invite, life)? })
}

/// The key stays the same, so that one write replaces the pair.
fn certify_self(config: &MasterConfig, authority: &Authority) -> Result<()> {
    let server = &config.server;
    if !server.tls_key.exists() {
        files::write_atomically(&server.tls_key, tls_key::generate()?.serialize_pem(), PRIVATE)?;
    }
    let key = KeyPair::from_pem(&files::read_text(&server.tls_key)?)?;
    let names = config.addresses().iter().map(Address::host).chain([Peer::MASTER_NAME.into()]).collect();
    let chain = authority.certify(
        &key,
        names,
        ExtendedKeyUsagePurpose::ServerAuth,
        config.certificates.lifetime.0,
    )?;
    files::write_atomically(&server.tls_cert, chain, PUBLIC)
}

/// Renews the master's certificate if it is the fleet's own and is due, and returns how long that holds.
pub fn renew_own(config: &MasterConfig, authority: &Authority) -> Duration {
    const LONGEST: Duration = Duration::from_secs(3600);
    let file = &config.server.tls_cert;
    let left = || {
        let now = Timestamp::now();
        // One that is not valid yet was made while the clock was ahead.
        Validity::read(file).ok().filter(|it| it.from <= now)?.renewal().duration_since(now).try_into().ok()
    };
    if !authority.has_issued(file) {
        return LONGEST;
    }
    if left().is_none() {
        match certify_self(config, authority) {
            Ok(()) => info!("renewed the master's certificate"),
            Err(error) => warn!(error = format!("{error:#}"), "cannot renew the master's certificate"),
        }
    }
    left().unwrap_or(Duration::from_secs(60)).min(LONGEST)
}

pub async fn keep_own(config: &MasterConfig, authority: &Authority) -> Infallible {
    loop {
        sleep_unless_stepped(renew_own(config, authority)).await;
    }
}
