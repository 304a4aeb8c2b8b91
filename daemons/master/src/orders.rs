//! Giving a node its orders: an operation's, and those that it has missed.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_chassis::stream::detached;
use mcp_proto::{
    assignment::Order,
    dial,
    internal::{ApplyRequest, ApplyResult, apply_event, node_client::NodeClient},
    names::NodeName,
    v1::{Event, Severity, Step},
};
use tokio::time::{sleep, timeout};
use tonic::Status;
use tracing::{info, warn};

use crate::{desired::Write, events, fleet::Fleet, link::connection, master::Master};

/// Sends only what is newer than the node has, so a master with an older database reverts nothing.
pub async fn catch_up(master: &Arc<Master>, name: &NodeName) {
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
            // One that is confirmed while its operation runs is told as that operation.
            let late = fleet.running_operation(service).is_none().then(|| {
                events::of_node(name, Severity::Info, &format!("has carried out the removal of {service}"))
            });
            let late = late
                .map(|event| Write::Event(Timestamp::now(), Event { service: service.to_string(), ..event }));
            Some(late.into_iter().chain([Write::Service(record)]))
        };
        node.placed.iter().filter_map(forget).flatten().collect()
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
            Some(apply_event::Event::Step(step)) => on_step(step),
            Some(apply_event::Event::Result(mut result)) => {
                master.observe(|fleet| result.report.take().map(|report| fleet.report(node, report)));
                return Ok(result);
            }
            None => {}
        }
    }
    Err(Status::unavailable("it hung up"))
}
