//! The master's link to each agent: watching it, and giving it the orders that it has missed.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_chassis::{
    database::lock,
    sockets,
    stream::detached,
    token::{Audience, Caller, Role},
};
use mcp_proto::{
    assignment::Order,
    dial::{self, Bearer, Connection},
    internal::{ApplyRequest, ApplyResult, WatchRequest, apply_event::Event, node_client::NodeClient},
    names::NodeName,
    store::FleetSettings,
    text::suggest,
    v1::{Step, mcp_agent_service_client::McpAgentServiceClient},
};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tonic::Status;
use tracing::{info, warn};

use crate::{
    desired::Write,
    fleet::{Fleet, Link},
    master::Master,
    routing::publish,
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
    let wakers = links.entry(node.clone()).or_default().wakers.clone();
    tokio::spawn(keep(master.clone(), node.clone(), wakers));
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
            master.read(|fleet| Some(crate::placement::reachable(fleet.nodes.get(node)?).err()?.to_string()));
        Status::unavailable(format!("{node} {}", why.as_deref().unwrap_or("is unreachable")))
    })
}

/// For passing on a client's call.
pub fn agent(master: &Master, node: &NodeName) -> Result<McpAgentServiceClient<Connection>, Status> {
    if !master.read(|fleet| fleet.nodes.contains_key(node)) {
        let hint = master.read(|fleet| {
            suggest(node.as_str(), fleet.nodes.keys().map(NodeName::as_str), "see `mcp node list`")
        });
        return Err(Status::not_found(format!("{node} is not a node; {hint}")));
    }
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
    lock(&master.links).entry(node.clone()).or_default().connection = connection;
}

async fn keep(master: Arc<Master>, node: NodeName, wakers: Arc<Wakers>) {
    let retries = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(LONGEST_RETRY)
        .with_jitter()
        .without_max_times();
    let mut pauses = retries.build();
    loop {
        let Err(error) = watch(&master, &node, &wakers).await;
        set_connection(&master, &node, None);
        let known =
            master.read(|fleet| fleet.nodes.get(&node).map(|it| (it.link.clone(), it.record.last_heartbeat)));
        let Some((before, last_heartbeat)) = known else { return };
        let why = format!("{error:#}");
        let last_heard = match before {
            Link::Down { last_heard, .. } => last_heard,
            Link::Untried => last_heartbeat,
            Link::Up => {
                warn!(%node, why, "lost");
                pauses = retries.build();
                let record = |fleet: &Fleet| fleet.nodes.get(&node).map(|it| Write::Node(it.record.clone()));
                let _ = master.commit(|fleet| Ok(((), record(fleet).into_iter().collect()))).await;
                last_heartbeat.or(Some(Timestamp::now()))
            }
        };
        master.observe(|fleet| fleet.set_link(&node, Link::Down { why, last_heard }));
        let _ = timeout(pauses.next().unwrap_or(LONGEST_RETRY), wakers.redial.notified()).await;
    }
}

async fn watch(master: &Arc<Master>, node: &NodeName, wakers: &Wakers) -> Result<Infallible> {
    let address = || master.read(|fleet| fleet.nodes.get(node).map(|node| node.record.address.clone()));
    let dialled = address().context("it has been removed")?;
    let (issuer, audience) = (master.clone(), Audience::Agent(node.clone()));
    let bearer = Bearer::minted_by(move || {
        issuer.authority.tokens.issue(
            &Caller { name: "master".into(), role: Role::Master },
            &audience,
            TOKEN_LIFE,
        )
    });
    let connection = dial::dial(&dialled, master.agent_tls.clone(), bearer).await?;

    let ip = sockets::resolve(&dialled).await?;
    let settings =
        FleetSettings { zone: master.config.zone().to_string(), root_pem: master.authority.root_pem.clone() };

    let described = |status| anyhow!(dial::describe(&status));
    let open = async {
        let mut client = NodeClient::new(connection.clone()).max_decoding_message_size(LARGEST_REPORT);
        let mut updates = client.watch(WatchRequest { settings: Some(settings) }).await?.into_inner();
        Ok((updates.message().await?, updates))
    };
    let (snapshot, mut updates) =
        timeout(FIRST_ANSWER, open).await.context("it does not answer")?.map_err(described)?;
    set_connection(master, node, Some(connection));
    master.observe(|fleet| {
        fleet.nodes.entry(node.clone()).and_modify(|node| node.ip = Some(ip));
        fleet.absorb(node, snapshot.unwrap_or_default());
        fleet.set_link(node, Link::Up);
    });
    info!(%node, address = %dialled, "watching");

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
            catch_up(master, node).await;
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
        while address().as_ref() == Some(&dialled) {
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

/// Sends only what is newer than the node has, so a master with an older database reverts nothing.
async fn catch_up(master: &Arc<Master>, name: &NodeName) {
    let missed = master.read(|fleet| {
        let Some(node) = fleet.nodes.get(name) else { return Vec::new() };
        let idle = node.placed.iter().filter(|service| fleet.running_operation(service).is_none());
        let placements = idle.filter_map(|service| fleet.placement(service, name));
        placements.filter(|it| it.generation > node.generation_of(&it.service)).cloned().collect()
    });
    let deliveries = missed.into_iter().map(async |assignment| {
        let service = assignment.service.clone();
        let order = Order::Settled(assignment);
        let error = match timeout(master.config.timeouts.deploy.0, send(master, name, &order, |_| {})).await {
            Ok(Ok(result)) => result.error,
            Ok(Err(status)) => dial::describe(&status),
            Err(elapsed) => elapsed.to_string(),
        };
        info!(node = %name, %service, error, "sent an order that the node had missed");
    });
    join_all(deliveries).await;

    let (master, name) = (master.clone(), name.clone());
    if let Err(status) = detached(async move { forget_removed(&master, &name).await }).await {
        warn!(error = status.message(), "cannot record a removal");
        sleep(Duration::from_secs(1)).await;
    }
}

/// Drops the removals that the node has confirmed.
pub async fn forget_removed(master: &Master, name: &NodeName) -> Result<(), Status> {
    let decide = |fleet: &Fleet| {
        let Some(node) = fleet.nodes.get(name) else { return Vec::new() };
        let forget = |service| {
            let record = fleet.services.get(service)?;
            record.placements.get(name).filter(|it| it.spec.is_none() && node.has_settled(it))?;
            let mut record = record.clone();
            record.placements.remove(name);
            Some(Write::Service(record))
        };
        node.placed.iter().filter_map(forget).collect()
    };
    master.commit(|fleet| Ok(((), decide(fleet)))).await
}

/// Gives the node an order, and waits for what came of it.
pub async fn send(
    master: &Master,
    node: &NodeName,
    order: &Order,
    on_step: impl Fn(Step),
) -> Result<ApplyResult, Status> {
    let request = ApplyRequest {
        order: Some(order.into()),
        timeout_seconds: master.config.timeouts.deploy.0.as_secs().try_into().unwrap_or(u32::MAX),
        spec_digest: order.assignment().spec_digest(),
    };
    let mut events = NodeClient::new(connection(master, node)?).apply(request).await?.into_inner();
    while let Some(event) = events.message().await? {
        match event.event {
            Some(Event::Step(step)) => on_step(step),
            Some(Event::Result(mut result)) => {
                master.observe(|fleet| result.report.take().map(|report| fleet.report(node, report)));
                return Ok(result);
            }
            None => {}
        }
    }
    Err(Status::unavailable("it hung up"))
}
