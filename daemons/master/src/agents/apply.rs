//! Giving a node its orders: an operation's, and those that it has missed.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_chassis::stream::{detached, internal};
use mcp_proto::{
    assignment::{Assignment, Order, TrialMode},
    dial,
    duration::Period,
    internal::{ApplyRequest, ApplyResult, apply_event, node_client::NodeClient},
    names::{NodeName, ServiceName},
    v1::{Event, Outcome, RouteView, Severity, Step},
};
use tokio::time::{sleep, timeout};
use tonic::Status;
use tracing::{info, warn};

use super::{images, pool::connection};
use crate::{
    access::secrets,
    model::{
        events,
        fleet::{Fleet, Link, NodeState, running_components},
        records::Write,
        rollout::{Rollout, TaskState},
    },
    operations::{migration, rollout},
    state::Master,
};

impl Fleet {
    /// A copy that has been replaced by one elsewhere goes on serving for as long as an edge leads to it.
    fn is_owed(&self, node: &NodeState, placement: &Assignment) -> bool {
        let service = &placement.service;
        let leads_here = |route: &RouteView| {
            let mut backends = route.backends.iter().filter_map(|backend| backend.parse::<SocketAddr>().ok());
            route.service == service.as_str() && backends.any(|backend| Some(backend.ip()) == node.ip)
        };
        let is_replaced = placement.spec.is_none()
            && !placement.sets_aside
            && self.services.get(service).is_some_and(|it| it.deployed().next().is_some());
        placement.generation > node.generation_of(service)
            && !(is_replaced && self.nodes.values().flat_map(NodeState::public_routes).any(leads_here))
    }

    fn is_covered(&self, service: &ServiceName, node: &NodeName) -> bool {
        let published = self.publications.get(service).into_iter().flat_map(|it| &it.content.nodes);
        let mut others = published.filter(|other| *other != node).filter_map(|other| self.nodes.get(other));
        others.any(|other| {
            other.link == Link::Up && other.reports.get(service).is_some_and(|it| running_components(it) > 0)
        })
    }
}

/// Sends only what is newer than the node has, so a master with an older database reverts nothing.
pub async fn catch_up(master: &Arc<Master>, name: &NodeName) {
    let missed = master.read(|fleet| {
        let Some(node) = fleet.nodes.get(name) else { return Vec::new() };
        let idle = node.placed.iter().filter(|service| fleet.running_operation(service).is_none());
        let placements = idle.filter_map(|service| fleet.placement(service, name));
        placements.filter(|it| fleet.is_owed(node, it)).cloned().collect()
    });
    let deliveries = missed.into_iter().map(async |assignment| {
        let service = assignment.service.clone();
        // The node says what is wrong if an image is still missing.
        let _ = images::images(master, name, &assignment.clone().tried(TrialMode::Exact), &|_| {}).await;
        let order = Order::Settled(assignment);
        let error = send(master, name, &order, 0, |_| {})
            .await
            .map_or_else(|status| dial::describe(&status), |it| it.error);
        info!(node = %name, %service, error, "sent an order that the node had missed");
    });
    join_all(deliveries).await;

    let (master, name) = (master.clone(), name.clone());
    if let Err(status) = detached(async move { forget_removed(&master, &name, None).await }).await {
        warn!(error = status.message(), "cannot record a removal");
        sleep(Duration::from_secs(1)).await;
    }
}

/// Delivers what an operation's conclusion has stored for its nodes. Removals go first, so that a copy that is
/// started again never runs beside one that was tried. A node that does not answer catches up later.
pub async fn wind_up(master: &Master, service: &ServiceName, rollout: &Rollout) {
    let source = rollout.movement.as_ref().map(|movement| &movement.source);
    let nodes = BTreeSet::from_iter(
        rollout.tasks.iter().map(|task| &task.node).chain(&rollout.dropped).chain(source),
    );
    let mut owed = master.read(|fleet| {
        let owed = |name: &&NodeName| {
            let (node, placement) = (fleet.nodes.get(*name)?, fleet.placement(service, name)?);
            let is_tried =
                rollout.tasks.iter().any(|task| task.node == **name && task.state == TaskState::Unconfirmed);
            (fleet.is_owed(node, placement) && !is_tried).then(|| ((*name).clone(), placement.clone()))
        };
        Vec::from_iter(nodes.iter().filter_map(owed))
    });
    owed.sort_by_key(|(_, placement)| placement.spec.is_some());
    for (node, placement) in owed {
        let (name, done) = match placement.spec {
            Some(_) => ("restore", format!("it is on {node}, as before")),
            None => ("clear", format!("it is gone from {node}")),
        };
        let ending = rollout::give(master, &node, &Order::Settled(placement), 0, |_| {}).await;
        let step = match ending.state {
            TaskState::Done => Step::new(name, None, Outcome::Ok, done),
            _ => Step::new(
                name,
                None,
                Outcome::Warning,
                format!("{}; it is told when it answers", ending.error),
            ),
        };
        if rollout.dropped.contains(&node) || source == Some(&node) {
            master.observe(|fleet| fleet.record_step(service, step));
        }
    }
    for node in nodes {
        let _ = forget_removed(master, node, Some(service)).await;
    }
}

/// Drops the removals that the node has confirmed, once what they leave behind is set aside. Those of a service
/// that is busy are left to its operation, which names it as `own`.
async fn forget_removed(master: &Master, name: &NodeName, own: Option<&ServiceName>) -> Result<(), Status> {
    let mut confirmed = master.read(|fleet| {
        let Some(node) = fleet.nodes.get(name) else { return Vec::new() };
        let is_mine = |service: &&ServiceName| {
            own.map_or(fleet.running_operation(service).is_none(), |own| own == *service)
        };
        let placements =
            node.placed.iter().filter(is_mine).filter_map(|service| fleet.placement(service, name));
        placements.filter(|it| it.spec.is_none() && node.has_settled(it)).cloned().collect()
    });
    for removal in confirmed.clone().iter().filter(|it| it.sets_aside) {
        if let Err(error) = migration::set_aside(master, name, &removal.service).await {
            warn!(node = %name, service = %removal.service, error = format!("{error:#}"), "cannot set data aside");
            confirmed.retain(|it| it != removal);
        }
    }
    let decide = |fleet: &Fleet| {
        let forget = |removal: &Assignment| {
            let service = &removal.service;
            let record = fleet.services.get(service)?;
            record.placements.get(name).filter(|it| *it == removal)?;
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
        confirmed.iter().filter_map(forget).flatten().collect()
    };
    master.commit(|fleet| Ok(((), decide(fleet)))).await
}

/// How long a node may work on the order with nothing to say.
fn longest_silence(master: &Master, order: &Order) -> Duration {
    let (timeouts, assignment) = (&master.config.timeouts, order.assignment());
    let stored =
        master.read(|fleet| fleet.services.get(&assignment.service).map(|record| record.spec.clone()));
    let components = stored.iter().chain(&assignment.spec).flat_map(|spec| &spec.components);
    let waits = components.map(|component| component.stop_timeout.0 + component.start_within().0);
    let base = if assignment.spec.is_none() { timeouts.undeploy } else { timeouts.deploy };
    base.0 + waits.sum::<Duration>()
}

/// Gives the node an order, and waits for what came of it.
pub async fn send(
    master: &Master,
    node: &NodeName,
    order: &Order,
    operation: u64,
    on_step: impl Fn(Step),
) -> Result<ApplyResult, Status> {
    let request = ApplyRequest {
        order: Some(order.into()),
        timeout_seconds: master.config.timeouts.deploy.0.as_secs().try_into().unwrap_or(u32::MAX),
        spec_digest: order.assignment().spec_digest(),
        secrets: secrets::for_order(master, order.assignment().spec.as_deref()).map_err(internal)?,
        operation,
        covered: master.read(|fleet| fleet.is_covered(&order.assignment().service, node)),
    };
    let silence = longest_silence(master, order);
    let too_slow = |_| Status::deadline_exceeded(format!("{node} took over {}", Period(silence)));
    let mut events = NodeClient::new(connection(master, node)?).apply(request).await?.into_inner();
    while let Some(event) = timeout(silence, events.message()).await.map_err(too_slow)?? {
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
