//! The master's own certificate, and the invites that vouch for it.

use std::{convert::Infallible, time::Duration};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use mcp_chassis::{
    clock::sleep_unless_stepped,
    tls_key,
    token::{Audience, Caller},
    validity::Validity,
};
use mcp_proto::{
    dial::{Address, Peer},
    files::{self, PRIVATE, PUBLIC},
    invite::Invite,
    tls,
};
use rcgen::{ExtendedKeyUsagePurpose, KeyPair};
use tracing::{info, warn};

use crate::{config::MasterConfig, store::keys::Authority};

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
pub fn certify_self(config: &MasterConfig, authority: &Authority) -> Result<()> {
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
        None,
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
