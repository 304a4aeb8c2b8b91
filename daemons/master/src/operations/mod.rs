//! Running operations. Each has a task of its own, so it outlives the client that asked, and each is
//! taken up again after a restart, so none is left hanging.

pub mod migration;
pub mod publish;
pub mod purge;
pub mod rollout;
pub mod snapshots;
pub mod tasks;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use mcp_chassis::stream::{Feed, detached, internal};
use mcp_proto::{
    PLAN_CHANGED,
    names::{ServiceName, Target},
    v1::{Operation, OperationKind, Outcome, Plan, Step, SubmitOperationRequest},
};
use tokio::time::sleep;
use tonic::{Status, metadata::MetadataValue};
use tracing::{error, info};

use crate::{
    agents::{apply, facts, pool},
    api::revisions,
    model::{
        events,
        fleet::Fleet,
        records::{OperationRecord, Write},
        rollout::Stage,
    },
    plan::{Facts, Request},
    state::Master,
};

async fn interpret(master: &Master, wire: SubmitOperationRequest) -> Result<(Request, Target), Status> {
    pool::until_all_tried(master).await;
    let revision = match wire.kind() {
        OperationKind::Rollback => {
            Some(revisions::to_go_back_to(master, &wire.service.parse()?, wire.revision).await?)
        }
        _ => None,
    };
    master.read(|fleet| fleet.interpret(wire, revision))
}

pub async fn plan(master: &Master, wire: SubmitOperationRequest) -> Result<Plan, Status> {
    let (request, target) = interpret(master, wire).await?;
    let intent = master.read(|fleet| fleet.intend(&request, &target, Timestamp::now()))?;
    let facts = facts::gather(master, &intent).await;
    Ok(master.read(|fleet| fleet.preview(&intent, &facts)))
}

pub async fn submit(
    master: &Arc<Master>,
    wire: SubmitOperationRequest,
    caller: String,
) -> Result<Operation, Status> {
    let token = wire.plan_token.clone();
    let (request, target) = interpret(master, wire.clone()).await?;
    let mut shown = None;
    if !token.is_empty() {
        let intent = master.read(|fleet| fleet.intend(&request, &target, Timestamp::now()))?;
        shown = Some((token, facts::gather(master, &intent).await));
    }
    // The stored definition is read again under the lock, so that it is not one that has been replaced since.
    let is_from_store = wire.kind() == OperationKind::Deploy && wire.spec.is_none();
    let request =
        move |fleet: &Fleet| if is_from_store { fleet.interpret(wire, None) } else { Ok((request, target)) };
    launch(master, caller, request, shown).await
}

/// `shown` is the token of the plan that the caller agreed to, and what is needed to make that plan again.
pub async fn launch(
    master: &Arc<Master>,
    caller: String,
    request: impl FnOnce(&Fleet) -> Result<(Request, Target), Status> + Send + 'static,
    shown: Option<(String, Facts)>,
) -> Result<Operation, Status> {
    let master = master.clone();
    detached(async move {
        let decide = |fleet: &Fleet| {
            let ((request, target), now) = (request(fleet)?, Timestamp::now());
            let intent = fleet.intend(&request, &target, now)?;
            if shown.is_some_and(|(token, facts)| fleet.preview(&intent, &facts).token != token) {
                let mut refusal = Status::failed_precondition(
                    "the fleet has changed since the plan was made; look at it again",
                );
                refusal.metadata_mut().insert(PLAN_CHANGED, MetadataValue::from_static("true"));
                return Err(refusal);
            }
            Ok(fleet.begin(intent, &caller, now))
        };
        let begun = master.commit(decide).await?;
        tokio::spawn(drive(master, begun.service));
        Ok(begun.operation)
    })
    .await
}

pub async fn cancel(master: &Master, service: &ServiceName, by: &str) -> Result<Operation, Status> {
    let decide = |fleet: &Fleet| {
        let mut record =
            fleet.running_operation(service).cloned().ok_or_else(|| match fleet.service_view(service) {
                Some(_) => Status::failed_precondition(format!("{service} has no operation under way")),
                None => fleet.unknown_service(service),
            })?;
        let kind = record.operation.kind();
        let is_committed = record.rollout.movement.as_ref().is_some_and(|it| it.stage == Stage::Committed);
        if matches!(kind, OperationKind::Stop | OperationKind::Undeploy)
            || is_committed
            || record.is_concluded()
        {
            return Err(Status::failed_precondition(format!(
                "the {kind} of {service} is past the point where it could be put back"
            )));
        }
        record.rollout.is_cancelled = true;
        record.operation.record(Step::new("cancel", None, Outcome::Ok, format!("asked for by {by}")));
        Ok((record.operation.clone(), vec![Write::Operation(Box::new(record))]))
    };
    master.commit(decide).await
}

pub async fn until_cancelled(master: &Master, service: &ServiceName) {
    master.wait_for(|fleet| fleet.operations.get(service)?.rollout.is_cancelled.then_some(())).await;
}

pub fn resume_all(master: &Arc<Master>) {
    for record in master.read(|fleet| Vec::from_iter(fleet.running_operations().cloned())) {
        info!(id = record.operation.id, service = %record.service, "resuming an operation");
        tokio::spawn(drive(master.clone(), record.service));
    }
}

/// The service's operation as it stands.
pub fn current(master: &Master, service: &ServiceName) -> Option<OperationRecord> {
    master.read(|fleet| fleet.operations.get(service).cloned())
}

async fn drive(master: Arc<Master>, service: ServiceName) {
    pool::until_all_tried(&master).await;
    let Some(begun) = current(&master, &service) else { return };
    let kind = begun.operation.kind();
    if matches!(kind, OperationKind::Snapshot | OperationKind::Restore) {
        let step = Step::new(kind, None, Outcome::Failed, "the master was restarted before it ended");
        master.observe(|fleet| fleet.record_step(&service, step));
        return finish(&master, &service).await;
    }
    if !begun.is_concluded() {
        migration::carry_data(&master, &service).await;
        rollout::run_all(&master, &service).await;
        persist(&master, &service, |fleet, record| fleet.conclude(record, Timestamp::now())).await;
    }

    let Some(OperationRecord { rollout, .. }) = current(&master, &service) else { return };
    // An undeploy is stored whatever its node says, so its names go too.
    if kind == OperationKind::Undeploy || rollout.prevailing().is_some() {
        publish::run_steps(&master, &service).await;
    }
    apply::wind_up(&master, &service, &rollout).await;
    finish(&master, &service).await;
}

pub async fn finish(master: &Master, service: &ServiceName) {
    let finish = |fleet: &Fleet, record: &OperationRecord| {
        let finished = fleet.finish(record, Timestamp::now());
        let operation @ Operation { id, caller, node, error, .. } = &finished.operation;
        info!(id, kind = %operation.kind(), target = operation.target(), caller, node, error, "operation finished");
        vec![
            Write::Event(Timestamp::now(), events::of_operation(operation)),
            Write::Operation(Box::new(finished)),
        ]
    };
    persist(master, service, finish).await;
    pool::resync_all(master);
}

/// An operation that has had effects can't be dropped, so it waits out a full disk.
pub async fn persist(
    master: &Master,
    service: &ServiceName,
    decide: impl Fn(&Fleet, &OperationRecord) -> Vec<Write>,
) {
    let decide = |fleet: &Fleet| {
        Ok(((), fleet.operations.get(service).map(|record| decide(fleet, record)).unwrap_or_default()))
    };
    while let Err(status) = master.commit(decide).await {
        error!(error = status.message(), "cannot store an operation; trying again");
        sleep(Duration::from_secs(2)).await;
    }
}

fn running(fleet: &Fleet, id: u64) -> Option<&Operation> {
    fleet.running_operations().map(|record| &record.operation).find(|operation| operation.id == id)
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
