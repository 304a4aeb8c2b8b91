//! Watching one node: reaching it, taking in its reports, catching it up, and judging whether it is lost.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::future::join_all;
use mcp_chassis::{database::lock, sockets};
use mcp_proto::{
    dial,
    internal::{NodeUpdate, ServiceReport, WatchRequest, node_client::NodeClient},
    names::{NodeName, ServiceName},
    peers::Peer,
    store::FleetSettings,
    v1::{HealthCheckRequest, mcp_agent_service_client::McpAgentServiceClient},
};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    access::peers,
    agents::pool::{self, Dialled, FIRST_ANSWER, LARGEST_REPORT},
    model::{fleet::Fleet, node::Link, records::Write},
    operations::{resync, upkeep},
    plan,
    state::Master,
};

const LONGEST_RETRY: Duration = Duration::from_secs(10);
const RESYNC: Duration = Duration::from_secs(30);
/// A node that fails an order reports a change, which must not have it sent again at once.
const AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Each operation's end has every node's services looked through. In a large fleet, one look serves for many.
const REST_FOR_EACH_SERVICE: Duration = Duration::from_micros(200);

/// While it is held, other calls may use the node's connection.
struct Pooled<'a>(&'a Master, &'a NodeName);

impl Drop for Pooled<'_> {
    fn drop(&mut self) {
        lock(&self.0.connections).remove(self.1);
    }
}

pub async fn keep(master: &Master, node: &NodeName) -> Infallible {
    let retries = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(LONGEST_RETRY)
        .with_jitter()
        .without_max_times();
    let (mut pauses, redial, mut pooled) = (retries.build(), master.redial(node), None);
    loop {
        let (mut answers_probes, began) = (false, Instant::now());
        // The brief steps are boxed, so that the watch of a well node does not carry their memory.
        let error = match Box::pin(pool::connect(master, node)).await {
            Err(error) => error,
            Ok(dialled) => match Box::pin(open(master, node, &dialled)).await {
                Ok(updates) => {
                    pooled.get_or_insert_with(|| Pooled(master, node));
                    let Err(error) = watch(master, node, &redial, &dialled, updates).await;
                    // A broken stream is only a reason to look again, at once. The node is lost if that fails.
                    if began.elapsed() > Duration::from_secs(1) {
                        pauses = retries.build();
                        continue;
                    }
                    error
                }
                Err(error) => {
                    let mut agent = McpAgentServiceClient::new(dialled.connection);
                    let probe = Box::pin(agent.health_check(HealthCheckRequest {}));
                    answers_probes =
                        matches!(timeout(master.config.timeouts.health_check.0, probe).await, Ok(Ok(_)));
                    error
                }
            },
        };
        pooled = None;
        let lapse = Box::pin(mark_down(master, node, format!("{error:#}"), answers_probes)).await;
        let pause = pauses.next().unwrap_or(LONGEST_RETRY).min(lapse.unwrap_or(LONGEST_RETRY));
        let _ = timeout(pause, redial.notified()).await;
    }
}

/// Returns how long its heartbeats still vouch for it.
async fn mark_down(master: &Master, name: &NodeName, why: String, answers_probes: bool) -> Option<Duration> {
    let was_up = master.read(|fleet| fleet.nodes.get(name).is_some_and(|node| node.link == Link::Up));
    let lapse = master.observe(|fleet| fleet.mark_down(name, why.clone(), answers_probes));
    if was_up {
        warn!(node = %name, why, "lost");
        let last_heartbeat = |fleet: &Fleet| Ok(((), vec![Write::Node(fleet.node(name)?.record.clone())]));
        let _ = master.commit(last_heartbeat).await;
    }
    lapse
}

type Updates = tonic::Streaming<NodeUpdate>;

async fn next_update(updates: &mut Updates) -> Result<NodeUpdate> {
    updates.message().await.map_err(|status| anyhow!(dial::describe(&status)))?.context("it hung up")
}

async fn open(
    master: &Master,
    node: &NodeName,
    Dialled { connection, addresses, in_use }: &Dialled,
) -> Result<Updates> {
    let ip = sockets::resolve(addresses.first().unwrap_or(in_use)).await.ok();
    let settings =
        FleetSettings { zone: master.config.zone().to_string(), root_pem: master.authority.root_pem.clone() };
    let first = async {
        let mut client = NodeClient::new(connection.clone()).max_decoding_message_size(LARGEST_REPORT);
        let masters = master.read(|fleet| fleet.masters.known()).to_string();
        let opened = client.watch(WatchRequest { settings: Some(settings), masters }).await;
        let mut updates = opened.map_err(|status| anyhow!(dial::describe(&status)))?.into_inner();
        anyhow::Ok((next_update(&mut updates).await?, updates))
    };
    let (snapshot, updates) = timeout(FIRST_ANSWER, first).await.context("it does not answer")??;
    lock(&master.connections).insert(node.clone(), connection.clone());
    let own = own_peer(&snapshot);
    master.observe(|fleet| fleet.mark_up(node, in_use.clone(), ip, snapshot));
    peers::learn(master, node, own).await;
    info!(%node, address = %in_use, "watching");
    Ok(updates)
}

fn own_peer(update: &NodeUpdate) -> Option<Peer> {
    update.network.as_ref()?.own.clone()?.try_into().ok()
}

/// Whether the update has a service at another generation than before, or has removed one.
fn calls_for_upkeep(fleet: &Fleet, node: &NodeName, update: &NodeUpdate) -> bool {
    let is_news = |report: &ServiceReport| {
        let known = || fleet.nodes.get(node)?.reports.get(report.info.as_ref()?.name.as_str());
        let is_held = |it: &ServiceReport| it.schedules.as_ref().map(|it| it.held);
        report.removed
            || known().is_none_or(|known| {
                known.generation != report.generation || is_held(known) != is_held(report)
            })
    };
    update.snapshot || update.services.iter().any(is_news)
}

async fn watch(
    master: &Master,
    node: &NodeName,
    redial: &Notify,
    dialled: &Dialled,
    mut updates: Updates,
) -> Result<Infallible> {
    let has_news = Notify::new();
    let rest = || {
        let services = master.read(|fleet| fleet.services.len().try_into().unwrap_or(u32::MAX));
        // At random, so that the nodes are not all sent their names at once.
        sleep((REST_FOR_EACH_SERVICE * services).mul_f64(0.5 + fastrand::f64()))
    };
    let listen = async {
        loop {
            let update = next_update(&mut updates).await?;
            if master.read(|fleet| calls_for_upkeep(fleet, node, &update)) {
                has_news.notify_one();
            }
            let own = own_peer(&update);
            master.observe(|fleet| fleet.absorb(node, update));
            peers::learn(master, node, own).await;
        }
    };
    let catch_up = async {
        let mut resyncs = master.resyncs();
        loop {
            let due = master.read(|fleet| plan::upkeep::due(fleet, node));
            let outcomes = join_all(due.iter().map(|service| catch_up(master, service, node))).await;
            if outcomes.contains(&false) {
                sleep(AFTER_FAILURE).await;
            }
            rest().await;
            tokio::select! {
                () = has_news.notified() => {}
                _ = timeout(RESYNC, resyncs.changed()) => {}
            }
        }
    };
    // Apart from the orders, so that a long pull holds up no name.
    let publish = async {
        let mut resyncs = master.resyncs();
        loop {
            Box::pin(resync::catch_up(master, node)).await;
            rest().await;
            let _ = timeout(RESYNC, resyncs.changed()).await;
        }
    };
    let moved = async {
        while master.read(|fleet| {
            fleet.nodes.get(node).is_some_and(|node| node.record.addresses == dialled.addresses)
        }) {
            redial.notified().await;
        }
        Err(anyhow!("its address has changed"))
    };
    tokio::select! {
        lost = listen => lost,
        never = catch_up => never,
        never = publish => never,
        lost = moved => lost,
    }
}

/// False if the node is still owed something.
async fn catch_up(master: &Master, service: &ServiceName, node: &NodeName) -> bool {
    let settled = upkeep::settle(master, service, node, upkeep::Occasion::Idle).await;
    settled
        .inspect_err(|error| warn!(%node, %service, error = format!("{error:#}"), "cannot catch the node up"))
        .is_ok()
}
