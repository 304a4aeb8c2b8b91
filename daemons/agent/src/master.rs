//! Calling the master.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use mcp_proto::{
    dial::{self, Address, Bearer, Connection},
    files,
    masters::Masters,
    tls,
};
use tokio::time::timeout;

use crate::config::AgentConfig;

const CALL_LIMIT: Duration = Duration::from_secs(10);
/// Beside the database.
const MASTERS: &str = "masters.txt";

/// Reads the token and the CA anew, so that replacing their files needs no restart.
pub async fn connect(config: &AgentConfig) -> Result<Connection> {
    Ok(connect_as(config, own_token(config)?).await?.0)
}

pub fn own_token(config: &AgentConfig) -> Result<Bearer> {
    Bearer::from_file(
        config.master.token_path.as_ref().context("[master] address needs [master] token_path beside it")?,
    )
}

pub async fn connect_as(config: &AgentConfig, bearer: Bearer) -> Result<(Connection, Address)> {
    let master = &config.master;
    let address = master.address.as_ref().context("the agent has no [master] address")?;
    let roots = tls::roots(master.ca_cert.as_deref())?.into();
    let configured = dial::in_order([address].into_iter().chain(&master.addresses));
    let dialled = known(config).dial(configured, roots, |_| None, bearer).await;
    dialled.with_context(|| format!("cannot reach the master at {address}"))
}

fn known(config: &AgentConfig) -> Masters {
    files::read_text(&config.database.beside(MASTERS)).ok().and_then(|it| it.parse().ok()).unwrap_or_default()
}

pub fn remember(config: &AgentConfig, masters: &Masters) -> Result<()> {
    if known(config) == *masters {
        return Ok(());
    }
    files::write_atomically(&config.database.beside(MASTERS), masters.to_string(), files::PUBLIC)
}

pub async fn call<T>(reply: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>) -> Result<T> {
    Ok(answer(reply).await?.into_inner())
}

/// With its metadata.
pub async fn answer<R>(reply: impl Future<Output = Result<R, tonic::Status>>) -> Result<R> {
    let reply = timeout(CALL_LIMIT, reply).await.context("the master does not answer")?;
    reply.map_err(|status| anyhow!(dial::describe(&status)))
}
