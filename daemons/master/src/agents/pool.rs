//! The master's link to each agent: reaching it, watching it, and judging whether it is lost.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use backon::{BackoffBuilder, ExponentialBuilder};
use jiff::Timestamp;
use mcp_chassis::{
    database::lock,
    sockets,
    stream::detached,
    token::{Audience, Caller, Role},
};
use mcp_proto::{
    dial::{self, Address, Bearer, Connection, Peer},
    internal::{NodeUpdate, WatchRequest, node_client::NodeClient},
    names::NodeName,
    store::FleetSettings,
    v1::{HealthCheckRequest, mcp_agent_service_client::McpAgentServiceClient},
};
use tokio::{sync::Notify, task::AbortHandle, time::timeout};
use tonic::{Status, Streaming};
use tracing::{info, warn};

use super::apply;
use crate::{
    model::{
        fleet::{Fleet, Link},
        records::Write,
    },
    operations::publish,
    state::Master,
};

/// Each call gets a fresh token. This only has to outlast the difference between two clocks.
const TOKEN_LIFE: Duration = Duration::from_secs(24 * 3600);
pub const LARGEST_REPORT: usize = 64 << 20;
const FIRST_ANSWER: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
const RESYNC: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Handle {
    connection: Option<Connection>,
    wakers: Arc<Wakers>,
    task: Option<AbortHandle>,
}

#[derive(Default)]
struct Wakers {
    /// The node is there, or has a new address.
    redial: Notify,
    /// It may be missing an order.
    resync: Notify,
    /// It may be missing a publication.
    republish: Notify,
}

pub fn start_all(master: &Arc<Master>) {
    for node in master.read(|fleet| Vec::from_iter(fleet.nodes.keys().cloned())) {
        redial(master, &node);
    }
}

/// Starts the link, or hurries one that is down. One that is up is checked against the node's address.
pub fn redial(master: &Arc<Master>, node: &NodeName) {
    let mut links = lock(&master.links);
    if let Some(handle) = links.get(node) {
        return handle.wakers.redial.notify_one();
    }
    let handle = links.entry(node.clone()).or_default();
    handle.task =
        Some(tokio::spawn(keep(master.clone(), node.clone(), handle.wakers.clone())).abort_handle());
}

pub fn resync_all(master: &Master) {
    for handle in lock(&master.links).values() {
        handle.wakers.resync.notify_one();
        handle.wakers.republish.notify_one();
    }
}

pub fn connection(master: &Master, node: &NodeName) -> Result<Connection, Status> {
    let connection = lock(&master.links).get(node).and_then(|handle| handle.connection.clone());
    connection.ok_or_else(|| {
        let why =
            master.read(|fleet| Some(crate::plan::reachable(fleet.nodes.get(node)?).err()?.to_string()));
        Status::unavailable(format!("{node} {}", why.as_deref().unwrap_or("is unreachable")))
    })
}

/// A connection of its own. Streams on one connection share a window, so a transfer that stalled on the link
/// would hold up the node's orders and reports.
pub async fn for_bulk(master: &Master, node: &NodeName) -> Result<Connection, Status> {
    connection(master, node).map_err(|status| relayed(node, status))?;
    let dialled = connect(master, node).await;
    dialled
        .map(|dialled| dialled.1)
        .map_err(|error| Status::failed_precondition(format!("cannot reach {node}: {error:#}")))
}

/// For passing on a client's call.
pub fn agent(master: &Master, node: &NodeName) -> Result<McpAgentServiceClient<Connection>, Status> {
    master.read(|fleet| fleet.nodes.get(node).map(drop).ok_or_else(|| fleet.unknown_node(node)))?;
    connection(master, node).map(McpAgentServiceClient::new).map_err(|status| relayed(node, status))
}

/// A node's failure must not look to the client like a failure of its own link.
pub fn relayed(node: &NodeName, status: Status) -> Status {
    match dial::describe(&status) {
        why if !dial::is_link_failure(&status) => Status::new(status.code(), why),
        why if why.starts_with(node.as_str()) => Status::failed_precondition(why),
        why => Status::failed_precondition(format!("{node}: {why}")),
    }
}

pub async fn until_up(master: &Master, node: &NodeName) {
    master.wait_for(|fleet| (fleet.nodes.get(node)?.link == Link::Up).then_some(())).await;
}

/// Just after the master starts, no node is known to be up or down. That passes within one dial.
pub async fn until_all_tried(master: &Master) {
    let tried =
        master.wait_for(|fleet| fleet.nodes.values().all(|node| node.link != Link::Untried).then_some(()));
    let _ = timeout(FIRST_ANSWER, tried).await;
}

fn set_connection(master: &Master, node: &NodeName, connection: Option<Connection>) {
    lock(&master.links).entry(node.clone()).and_modify(|handle| handle.connection = connection);
}

/// Ends the link to a node that has been removed.
pub fn stop(master: &Master, node: &NodeName) {
    lock(&master.links).remove(node).and_then(|handle| handle.task).inspect(AbortHandle::abort);
    resync_all(master);
}

async fn keep(master: Arc<Master>, node: NodeName, wakers: Arc<Wakers>) {
    let retries = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(LONGEST_RETRY)
        .with_jitter()
        .without_max_times();
    let mut pauses = retries.build();
    loop {
        let (mut answers_probes, began) = (false, Instant::now());
        let error = match connect(&master, &node).await {
            Err(error) => error,
            Ok(dialled) => match open(&master, &node, &dialled).await {
                Ok(updates) => {
                    let Err(error) = watch(&master, &node, &wakers, &dialled.0, updates).await;
                    // A broken stream is only a reason to look again, at once. The node is lost if that fails.
                    if began.elapsed() > Duration::from_secs(1) {
                        pauses = retries.build();
                        continue;
                    }
                    error
                }
                Err(error) => {
                    let mut agent = McpAgentServiceClient::new(dialled.1);
                    let probe = timeout(
                        master.config.timeouts.health_check.0,
                        agent.health_check(HealthCheckRequest {}),
                    );
                    answers_probes = matches!(probe.await, Ok(Ok(_)));
                    error
                }
            },
        };
        set_connection(&master, &node, None);
        let lapse = mark_down(&master, &node, format!("{error:#}"), answers_probes).await;
        let pause = pauses.next().unwrap_or(LONGEST_RETRY).min(lapse.unwrap_or(LONGEST_RETRY));
        let _ = timeout(pause, wakers.redial.notified()).await;
    }
}

/// Returns how long its heartbeats still vouch for it.
async fn mark_down(
    master: &Arc<Master>,
    name: &NodeName,
    why: String,
    answers_probes: bool,
) -> Option<Duration> {
    let (was_up, lapse) = master.observe(|fleet| {
        let node = fleet.nodes.get_mut(name)?;
        let was_up = node.link == Link::Up;
        node.heartbeats_lapse.take_if(|_| was_up);
        let lapse = node.heartbeats_lapse.and_then(|lapse| lapse.checked_duration_since(Instant::now()));
        node.is_vouched_for = answers_probes || lapse.is_some();
        let last_heard = match node.link {
            Link::Down { last_heard, .. } => last_heard,
            Link::Untried | Link::Up => node.record.last_heartbeat.or(was_up.then(Timestamp::now)),
        };
        fleet.touched.nodes.insert(name.clone());
        fleet.set_link(name, Link::Down { why: why.clone(), last_heard });
        Some((was_up, lapse))
    })?;
    if was_up {
        warn!(node = %name, why, "lost");
        let (master, name) = (master.clone(), name.clone());
        let record = move |fleet: &Fleet| {
            Ok(((), Vec::from_iter(fleet.nodes.get(&name).map(|it| Write::Node(it.record.clone())))))
        };
        let _ = detached(async move { master.commit(record).await }).await;
    }
    lapse
}

/// The addresses that were tried, the connection, and the address that it is to.
struct Dialled(Vec<Address>, Connection, Address);

async fn connect(master: &Master, node: &NodeName) -> Result<Dialled> {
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
    let (connection, address) =
        Peer::node(node, record.addresses.clone(), master.roots.clone()).dial(bearer).await?;
    Ok(Dialled(record.addresses, connection, address))
}

fn described(status: Status) -> anyhow::Error {
    anyhow!(dial::describe(&status))
}

async fn open(
    master: &Master,
    node: &NodeName,
    Dialled(addresses, connection, in_use): &Dialled,
) -> Result<Streaming<NodeUpdate>> {
    let ip = sockets::resolve(addresses.first().unwrap_or(in_use)).await.ok();
    let settings =
        FleetSettings { zone: master.config.zone().to_string(), root_pem: master.authority.root_pem.clone() };
    let first = async {
        let mut client = NodeClient::new(connection.clone()).max_decoding_message_size(LARGEST_REPORT);
        let mut updates = client.watch(WatchRequest { settings: Some(settings) }).await?.into_inner();
        Ok((updates.message().await?, updates))
    };
    let (snapshot, updates) =
        timeout(FIRST_ANSWER, first).await.context("it does not answer")?.map_err(described)?;
    set_connection(master, node, Some(connection.clone()));
    master.observe(|fleet| {
        fleet
            .nodes
            .entry(node.clone())
            .and_modify(|node| (node.ip, node.address_in_use) = (ip.or(node.ip), Some(in_use.clone())));
        fleet.absorb(node, snapshot.unwrap_or_default());
        fleet.set_link(node, Link::Up);
    });
    info!(%node, address = %in_use, "watching");
    Ok(updates)
}

async fn watch(
    master: &Arc<Master>,
    node: &NodeName,
    wakers: &Wakers,
    dialled: &[Address],
    mut updates: Streaming<NodeUpdate>,
) -> Result<Infallible> {
    let listen = async {
        loop {
            let update = updates.message().await.map_err(described)?.context("it hung up")?;
            if update.snapshot || update.services.iter().any(|report| report.removed) {
                wakers.resync.notify_one();
            }
            master.observe(|fleet| fleet.absorb(node, update));
        }
    };
    let deliver = async {
        loop {
            apply::catch_up(master, node).await;
            let _ = timeout(RESYNC, wakers.resync.notified()).await;
        }
    };
    // Apart from the orders, so that a long pull holds up no name.
    let name = async {
        let mut sent = 0;
        loop {
            publish::catch_up(master, node, &mut sent).await;
            let _ = timeout(RESYNC, wakers.republish.notified()).await;
        }
    };
    let moved = async {
        while master.read(|fleet| fleet.nodes.get(node).is_some_and(|node| node.record.addresses == dialled))
        {
            wakers.redial.notified().await;
        }
        Err(anyhow!("its address has changed"))
    };
    tokio::select! {
        lost = listen => lost,
        never = deliver => never,
        never = name => never,
        lost = moved => lost,
    }
}
