//! A joined node's own token and certificate, which it renews by the key that it made when it joined.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_chassis::{
    token::{self, AGENT_PREFIX, Audience, Caller, Issuer, Role},
    validity::Validity,
};
use mcp_proto::{
    dial::Bearer,
    files::{self, PRIVATE, PUBLIC},
    internal::{RenewRequest, authority_client::AuthorityClient},
    v1::Credentials,
};
use rcgen::{CertificateParams, KeyPair};
use tracing::info;

use crate::{config::AgentConfig, master};

/// Only has to outlast the difference between two clocks.
const PROOF_LIFE: Duration = Duration::from_secs(24 * 3600);

fn read_key(path: &Path) -> Result<KeyPair> {
    KeyPair::from_pem(&files::read_text(path)?)
        .with_context(|| format!("{} is not a private key", path.display()))
}

/// `None` for a node whose credentials are made by hand.
pub fn node_key(config: &AgentConfig) -> Result<Option<Issuer>> {
    config
        .master
        .key_path
        .as_deref()
        .map(|path| Issuer::from_pkcs8(read_key(path)?.serialized_der()))
        .transpose()
}

pub fn signing_request(key: &KeyPair) -> Result<Vec<u8>> {
    Ok(CertificateParams::default().serialize_request(key)?.der().to_vec())
}

pub fn store(config: &AgentConfig, granted: &Credentials) -> Result<()> {
    let master = &config.master;
    master.ca_cert.iter().try_for_each(|file| files::write_atomically(file, &granted.ca_pem, PUBLIC))?;
    master.token_path.iter().try_for_each(|file| files::write_atomically(file, &granted.token, PRIVATE))?;
    files::write_atomically(&config.server.tls_cert, &granted.chain_pem, PUBLIC)
}

/// How long until either should be renewed. `None`: never.
pub fn due_in(config: &AgentConfig) -> Option<Duration> {
    config.master.key_path.as_ref()?;
    let of_token = || {
        token::validity(files::read_text(config.master.token_path.as_ref()?).ok()?.trim())
            .map(|(from, until)| Validity { from, until })
    };
    let due = [Validity::read(&config.server.tls_cert).ok(), of_token()]
        .map(|it| it.map(Validity::renewal))
        .into_iter()
        .min()
        .flatten();
    Some(due.and_then(|due| due.duration_since(Timestamp::now()).try_into().ok()).unwrap_or_default())
}

pub async fn renew_if_due(config: &AgentConfig) -> Result<()> {
    let Some(key) = node_key(config)?.filter(|_| due_in(config).is_some_and(|wait| wait.is_zero())) else {
        return Ok(());
    };
    let holder = Caller::new(&format!("{AGENT_PREFIX}{}", config.agent.node_name), Role::NodeKey);
    let proof = Bearer::minted_by(move || key.issue(&holder, &Audience::Fleet, PROOF_LIFE));
    let request = RenewRequest { signing_request: signing_request(&read_key(&config.server.tls_key)?)? };
    let mut authority = AuthorityClient::new(master::connect_as(config, proof).await?.0);
    store(
        config,
        &master::call(authority.renew(request)).await.context("cannot renew this node's credentials")?,
    )?;
    info!("renewed this node's token and certificate");
    Ok(())
}
