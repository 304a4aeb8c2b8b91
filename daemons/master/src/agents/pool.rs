//! The master's connections to the agents.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use mcp_chassis::{database::lock, token::Audience};
use mcp_proto::{
    dial::{self, Address, Bearer, Connection, Peer},
    names::{NodeName, ServiceName},
    v1::mcp_agent_service_client::McpAgentServiceClient,
};
use tokio::time::{sleep, timeout, timeout_at};
use tonic::{Code, Status};

use crate::{
    model::{fleet::Fleet, node::Link},
    state::Master,
};

pub const LARGEST_REPORT: usize = 64 << 20;
pub const FIRST_ANSWER: Duration = Duration::from_secs(5);
/// Long enough for an agent to be restarted in the middle of a call.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(15);
/// Lets a node's watch notice that it is down.
const PAUSE: Duration = Duration::from_millis(250);
const MOMENT: Duration = Duration::from_millis(500);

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
    until_tried(master, |_, _| true).await
}

/// As that, for a decision on one service. A machine that has just taken its master down with it would hold up every
/// change for a whole dial, so it gets only a moment unless the service is there.
pub async fn until_tried_for(master: &Master, service: &ServiceName) {
    let matters = |fleet: &Fleet, node: &NodeName| {
        let is_involved = fleet.running_operation(service).is_some_and(|it| it.involves(node));
        let has_it = fleet
            .services
            .get(service)
            .is_some_and(|it| it.placements.contains_key(node) || it.data_nodes.contains(node));
        is_involved || has_it || !fleet.masters.is_absent(node)
    };
    until_tried(master, matters).await;
    let _ = timeout_at(master.opened + MOMENT, until_all_tried(master)).await;
}

async fn until_tried(master: &Master, matters: impl Fn(&Fleet, &NodeName) -> bool) {
    let is_tried = |fleet: &Fleet| {
        fleet.nodes.iter().all(|(name, node)| node.link != Link::Untried || !matters(fleet, name))
    };
    let _ = timeout(FIRST_ANSWER, master.wait_for(|fleet| is_tried(fleet).then_some(()))).await;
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
    let bearer =
        match master.config.master.service_token_path.as_ref().filter(|_| record.last_heartbeat.is_none()) {
            Some(file) => Bearer::from_file(file)?,
            None => master.bearer(Audience::Agent(node.clone())),
        };
    let (connection, in_use) =
        Peer::node(node, record.addresses.clone(), master.roots.clone(), master.trust.revocations())
            .dial(bearer)
            .await?;
    Ok(Dialled { connection, addresses: record.addresses, in_use })
}
