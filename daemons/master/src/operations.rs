//! Running operations. Each has a task of its own, so it outlives the client that asked, and each is
//! taken up again after a restart, so none is left hanging.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use mcp_chassis::stream::{Feed, detached, internal};
use mcp_proto::{
    assignment::Order,
    dial,
    duration::Period,
    v1::{Operation, OperationKind, Outcome, Step, SubmitOperationRequest},
};
use tokio::time::{sleep, timeout};
use tonic::Status;
use tracing::{error, info};

use crate::{
    desired::{OperationRecord, Write},
    events,
    fleet::Fleet,
    link,
    master::Master,
    orders,
    plan::Ending,
    routing::publish,
};

/// Long enough for an agent to be restarted in the middle of an order.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(15);
/// What a node may take beyond its pulls and its components' stop timeouts.
const NODE_SLACK: Duration = Duration::from_secs(30);

pub async fn submit(
    master: &Arc<Master>,
    request: SubmitOperationRequest,
    caller: String,
) -> Result<Operation, Status> {
    link::until_all_tried(master).await;
    let master = master.clone();
    detached(async move {
        let decide = |fleet: &Fleet| {
            let (change, target) = fleet.interpret(request)?;
            fleet.begin(&change, &target, &caller, Timestamp::now())
        };
        let begun = master.commit(decide).await?;
        let operation = begun.operation.clone();
        tokio::spawn(drive(master, begun));
        Ok(operation)
    })
    .await
}

pub fn resume_all(master: &Arc<Master>) {
    for record in master.read(|fleet| Vec::from_iter(fleet.operations.values().cloned())) {
        info!(id = record.operation.id, service = %record.service, "resuming an operation");
        tokio::spawn(drive(master.clone(), record));
    }
}

async fn drive(master: Arc<Master>, begun: OperationRecord) {
    link::until_all_tried(&master).await;
    let kind = begun.operation.kind();
    if matches!(kind, OperationKind::Snapshot | OperationKind::Restore) {
        let step = Step::new(kind, None, Outcome::Failed, "the master was restarted before it ended");
        master.observe(|fleet| fleet.record_step(&begun.service, step));
        return finish(&master, &begun).await;
    }
    if begun.operation.step(&kind.to_string()).is_none() {
        let ending = give_order(&master, &begun).await;
        persist(&master, |fleet| fleet.conclude(&begun, &ending, Timestamp::now())).await;
    }
    let has_failed = |fleet: &Fleet| {
        let step =
            fleet.operations.get(&begun.service).and_then(|record| record.operation.step(&kind.to_string()));
        step.is_none_or(|step| step.outcome() == Outcome::Failed)
    };
    // An undeploy is stored whatever its node says, so its names go too.
    if kind == OperationKind::Undeploy || (kind == OperationKind::Deploy && !master.read(has_failed)) {
        publish::run_steps(&master, &begun.service).await;
    }
    let _ = orders::forget_removed(&master, &begun.node).await;
    finish(&master, &begun).await;
}

pub async fn finish(master: &Master, begun: &OperationRecord) {
    let kind = begun.operation.kind();
    let finish = |fleet: &Fleet| {
        let finished = fleet.finish(begun, Timestamp::now());
        vec![
            Write::Event(Timestamp::now(), events::of_operation(&finished.operation)),
            Write::Operation(Box::new(finished)),
        ]
    };
    persist(master, finish).await;
    link::resync_all(master);

    let Operation { id, caller, node, .. } = &begun.operation;
    let error =
        master.read(|fleet| fleet.operations.get(&begun.service).map(|it| it.operation.error.clone()));
    info!(id, %kind, target = begun.operation.target(), caller, node, error, "operation finished");
}

/// An operation that has had effects can't be dropped, so it waits out a full disk.
async fn persist(master: &Master, decide: impl Fn(&Fleet) -> Vec<Write>) {
    while let Err(status) = master.commit(|fleet| Ok(((), decide(fleet)))).await {
        error!(error = status.message(), "cannot store an operation; trying again");
        sleep(Duration::from_secs(2)).await;
    }
}

async fn give_order(master: &Master, begun: &OperationRecord) -> Ending {
    let OperationRecord { service, node, trial, .. } = begun;
    let settled = || master.read(|fleet| fleet.placement(service, node).cloned().map(Order::Settled));
    // With neither, it is a removal that was confirmed while the master was down.
    let Some(order) = trial.clone().map(Order::Trial).or_else(settled) else { return Ending::Done };

    let exchange = async {
        let on_step = |step| master.observe(|fleet| fleet.record_step(service, step));
        loop {
            let status = match orders::send(master, node, &order, on_step).await {
                Ok(result) if result.error.is_empty() => return Ending::Done,
                Ok(result) if trial.is_none() => return Ending::Unconfirmed { why: result.error },
                Ok(result) => return Ending::Failed { error: result.error, last_lines: result.last_lines },
                Err(status) => status,
            };
            let why = link::relayed(node, status.clone()).message().to_owned();
            if !dial::is_link_failure(&status) {
                return Ending::Failed { error: why, last_lines: Vec::new() };
            }
            // The pause lets the link notice that it is down. A settled order is delivered later in any case.
            sleep(Duration::from_millis(250)).await;
            if trial.is_none() || timeout(RECONNECT_PATIENCE, link::until_up(master, node)).await.is_err() {
                return Ending::Unconfirmed { why };
            }
        }
    };

    let timeouts = &master.config.timeouts;
    let base =
        if begun.operation.kind() == OperationKind::Undeploy { timeouts.undeploy } else { timeouts.deploy };
    let stops = master.read(|fleet| {
        let components = fleet.services.get(service).into_iter().flat_map(|record| &record.spec.components);
        components.map(|component| component.stop_timeout.0).sum::<Duration>()
    });
    let limit = base.0 + stops + NODE_SLACK;
    timeout(limit, exchange)
        .await
        .unwrap_or_else(|_| Ending::Unconfirmed { why: format!("{node} took over {}", Period(limit)) })
}

fn running(fleet: &Fleet, id: u64) -> Option<&Operation> {
    fleet
        .operations
        .values()
        .map(|record| &record.operation)
        .find(|operation| operation.id == id && operation.is_running())
}

/// Waits for the operation to end, showing `feed` each state of it on the way.
pub async fn follow(master: &Master, id: u64, feed: Option<&Feed<Operation>>) -> Result<Operation, Status> {
    let mut shown = master.read(|fleet| running(fleet, id).cloned());
    while let Some(operation) = &shown {
        if let Some(feed) = feed {
            feed.send(operation.clone()).await?;
        }
        let changed = |fleet: &Fleet| {
            let record = fleet.operations.get(operation.service.as_str());
            let now = record.map(|record| &record.operation).filter(|now| now.id == id && now.is_running());
            (now != Some(operation)).then(|| now.cloned())
        };
        shown = master.wait_for(changed).await;
    }
    let stored = master.store.operation(id).await.map_err(internal)?;
    stored.ok_or_else(|| Status::not_found(format!("there is no operation {id}")))
}
