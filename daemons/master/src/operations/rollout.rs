//! Taking an operation to its nodes, one at a time.

use std::{convert::Infallible, time::Duration};

use mcp_proto::{
    assignment::{Order, Trial, TrialMode},
    dial,
    internal::{CancelRequest, node_client::NodeClient},
    names::{NodeName, ServiceName},
    v1::{Outcome, Step},
};
use tokio::time::{sleep, timeout};

use super::persist;
use crate::{
    agents::{apply, images, pool},
    model::{
        records::{OperationRecord, Write},
        rollout::{Ending, NodeTask, TaskState},
    },
    operations,
    state::Master,
};

/// Long enough for an agent to be restarted in the middle of an order.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(15);
/// Lets a link notice that it is down.
const PAUSE: Duration = Duration::from_millis(250);

pub async fn run_all(master: &Master, service: &ServiceName) {
    while let Some(record) = operations::current(master, service)
        && let Some(task) = record.rollout.pending()
    {
        let ending = run(master, &record, task).await;
        if record.rollout.tasks.len() > 1 {
            let outcome = if ending.state == TaskState::Done { Outcome::Ok } else { Outcome::Failed };
            let name = if task.undoes { "put back".into() } else { record.operation.kind().to_string() };
            let step = Step { node: task.node.to_string(), ..Step::new(name, None, outcome, "") };
            master.observe(|fleet| fleet.record_step(service, step));
        }
        persist(master, service, |fleet, record| {
            vec![Write::Operation(Box::new(fleet.after_task(record, &ending)))]
        })
        .await;
    }
}

async fn run(master: &Master, record: &OperationRecord, task: &NodeTask) -> Ending {
    let (service, node) = (&record.service, &task.node);
    let Some(order) = master.read(|fleet| fleet.order_of(service, task)) else {
        return Ending::new(TaskState::Done, "");
    };
    let on_step = |step: Step| {
        // The failure of a step that is no component's share fails the operation, so it stays the operation's own.
        let step =
            match (record.rollout.tasks.len() > 1, step.is_overall() && step.outcome() == Outcome::Failed) {
                (false, _) => step,
                (true, true) => Step { detail: format!("{node}: {}", step.detail), ..step },
                (true, false) => Step { node: node.to_string(), ..step },
            };
        master.observe(|fleet| fleet.record_step(service, step));
    };
    if let Order::Trial(trial @ Trial { mode: TrialMode::Exact, .. }) = &order {
        // The node tries too, and says what is wrong.
        tokio::select! {
            _ = images::images(master, node, trial, &on_step) => {}
            () = operations::until_cancelled(master, service), if !task.undoes => {}
        }
    }
    // Going back is not cancelled. Whether a forward task has begun only its node knows, so it is always sent.
    let id = if task.undoes { 0 } else { record.operation.id };
    if record.rollout.is_cancelled {
        cancel(master, service, node, id).await;
    }
    let relay_cancellation = async {
        operations::until_cancelled(master, service).await;
        loop {
            cancel(master, service, node, id).await;
            // The agent may restart, and forget.
            sleep(PAUSE * 4).await;
        }
    };
    tokio::select! {
        ending = give(master, node, &order, id, on_step) => ending,
        never = relay_cancellation => { let never: Infallible = never; match never {} }
    }
}

async fn cancel(master: &Master, service: &ServiceName, node: &NodeName, operation: u64) {
    if let Ok(connection) = pool::connection(master, node) {
        let _ = NodeClient::new(connection)
            .cancel(CancelRequest { service: service.to_string(), operation })
            .await;
    }
}

/// Gives the order, and a trial again if the node comes back soon enough.
pub async fn give(
    master: &Master,
    node: &NodeName,
    order: &Order,
    operation: u64,
    on_step: impl Fn(Step),
) -> Ending {
    // A settled order is delivered later in any case.
    let is_settled = matches!(order, Order::Settled(_));
    loop {
        let status = match apply::send(master, node, order, operation, &on_step).await {
            Ok(result) => {
                let state = match (result.error.is_empty(), is_settled, result.held) {
                    (true, ..) => TaskState::Done,
                    (false, true, _) => TaskState::Unconfirmed,
                    (false, false, true) => TaskState::Held,
                    (false, false, false) => TaskState::Failed,
                };
                return Ending {
                    state,
                    error: result.error,
                    last_lines: result.last_lines,
                    images: result.images,
                };
            }
            Err(status) => status,
        };
        let why = pool::relayed(node, status.clone()).message().to_owned();
        if status.code() == tonic::Code::DeadlineExceeded {
            return Ending::new(TaskState::Unconfirmed, why);
        }
        if !dial::is_link_failure(&status) {
            return Ending::new(TaskState::Failed, why);
        }
        sleep(PAUSE).await;
        if is_settled || timeout(RECONNECT_PATIENCE, pool::until_up(master, node)).await.is_err() {
            return Ending::new(TaskState::Unconfirmed, why);
        }
    }
}
