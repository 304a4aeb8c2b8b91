//! The master's connections to the agents.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use mcp_chassis::{
    database::lock,
    token::{Audience, Caller, Role},
};
use mcp_proto::{
    dial::{self, Address, Bearer, Connection, Peer},
    names::NodeName,
    v1::mcp_agent_service_client::McpAgentServiceClient,
};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use crate::{model::node::Link, state::Master};

/// Each call gets a fresh token. This only has to outlast the difference between two clocks.
const TOKEN_LIFE: Duration = Duration::from_secs(24 * 3600);
pub const LARGEST_REPORT: usize = 64 << 20;
pub const FIRST_ANSWER: Duration = Duration::from_secs(5);
/// Long enough for an agent to be restarted in the middle of a call.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(15);
/// Lets a node's watch notice that it is down.
const PAUSE: Duration = Duration::from_millis(250);

pub fn connection(master: &Master, node: &NodeName) -> Result<Connection, Status> {
    let connection = lock(&master.connections).get(node).cloned();
    connection.ok_or_else(|| {
        let why = master.read(|fleet| fleet.nodes.get(node)?.why_unreachable());
        Status::unavailable(why.unwrap_or_else(|| "is unreachable".into()))
    })
}

/// A connection of its own. Streams on one connection share a window, so a transfer that stalled on the link
/// would hold up the node's orders and reports.
pub async fn for_bulk(master: &Master, node: &NodeName) -> Result<Connection, Status> {
    connection(master, node).map_err(|status| relayed(node, status))?;
    let dialled = connect(master, node).await;
    dialled
        .map(|dialled| dialled.connection)
        .map_err(|error| Status::failed_precondition(format!("cannot reach {node}: {error:#}")))
}

/// For passing on a client's call.
pub fn agent(master: &Master, node: &NodeName) -> Result<McpAgentServiceClient<Connection>, Status> {
    master.read(|fleet| fleet.node(node).map(drop))?;
    connection(master, node).map(McpAgentServiceClient::new).map_err(|status| relayed(node, status))
}

/// A node's failure must not look to the client like a failure of its own link.
pub fn relayed(node: &NodeName, status: Status) -> Status {
    let code = if dial::is_link_failure(&status) { Code::FailedPrecondition } else { status.code() };
    Status::new(code, describe(node, &status))
}

/// A failed call to the node, for people. It names the node if the link is what failed.
pub fn describe(node: &NodeName, status: &Status) -> String {
    let why = dial::describe(status);
    match status.code() {
        Code::Unimplemented => format!("the agent of {node} is too old for this; upgrade it"),
        Code::Unavailable if std::error::Error::source(status).is_none() => format!("{node} {why}"),
        _ if dial::is_link_failure(status) => format!("{node}: {why}"),
        _ => why,
    }
}

/// As [`describe`], but it always names the node.
pub fn failure(node: &NodeName, status: Status) -> anyhow::Error {
    let on = if dial::is_link_failure(&status) { String::new() } else { format!("on {node}: ") };
    anyhow!("{on}{}", describe(node, &status))
}

/// After a link has failed: whether the node is back soon enough to be asked again.
pub async fn comes_back(master: &Master, node: &NodeName) -> bool {
    sleep(PAUSE).await;
    let up = master.wait_for(|fleet| (fleet.nodes.get(node)?.link == Link::Up).then_some(()));
    timeout(RECONNECT_PATIENCE, up).await.is_ok()
}

/// Just after the master starts, no node is known to be up or down. That passes within one dial.
pub async fn until_all_tried(master: &Master) {
    let tried =
        master.wait_for(|fleet| fleet.nodes.values().all(|node| node.link != Link::Untried).then_some(()));
    let _ = timeout(FIRST_ANSWER, tried).await;
}

pub struct Dialled {
    pub connection: Connection,
    /// All that were tried.
    pub addresses: Vec<Address>,
    pub in_use: Address,
}

pub async fn connect(master: &Master, node: &NodeName) -> Result<Dialled> {
    let record = master
        .read(|fleet| fleet.nodes.get(node).map(|node| node.record.clone()))
        .context("it has been removed")?;
    let (issuer, audience) = (master.authority.tokens.clone(), Audience::Agent(node.clone()));
    let bearer =
        match master.config.master.service_token_path.as_ref().filter(|_| record.last_heartbeat.is_none()) {
            Some(file) => Bearer::from_file(file)?,
            None => Bearer::minted_by(move || {
                issuer.issue(&Caller::new("master", Role::Master), &audience, TOKEN_LIFE)
            }),
        };
    let (connection, in_use) =
        Peer::node(node, record.addresses.clone(), master.roots.clone(), master.trust.revocations())
            .dial(bearer)
            .await?;
    Ok(Dialled { connection, addresses: record.addresses, in_use })
}
