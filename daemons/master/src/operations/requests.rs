//! From a client's request to a plan, or to an operation that has begun.

use std::sync::Arc;

use jiff::Timestamp;
use mcp_chassis::token::Caller;
use mcp_proto::{
    Refusal, RefusalKind,
    names::Target,
    spec::ServiceSpec,
    v1::{Operation, OperationKind, Plan, SubmitOperationRequest},
};

use super::{history, upkeep};
use crate::{
    agents::{architectures, facts, pool},
    model::{fleet::Fleet, operation::Drain, records::Revision},
    plan::{self, Intent, Preview, confinement},
    state::Master,
};

const LONGEST_REQUEST_ID: usize = 64;

/// What a rollback goes back to.
async fn prepare(
    master: &Master,
    wire: &SubmitOperationRequest,
    caller: &Caller,
) -> Result<Option<Revision>, Refusal> {
    let service = Target::from_wire(&wire.service, &wire.component)?.service;
    caller.scope.check(service.as_str())?;
    if wire.kind() == OperationKind::Adopt && !caller.scope.is_whole() {
        return Err(Refusal::denied("adopting containers needs rights on the whole fleet"));
    }
    upkeep::catch_up_with_nodes(master, &service).await;
    if wire.kind() != OperationKind::Rollback {
        return Ok(None);
    }
    history::to_go_back_to(master, &service, wire.revision).await.map(Some)
}

fn intend(
    fleet: &Fleet,
    wire: &SubmitOperationRequest,
    revision: &Option<Revision>,
    caller: &Caller,
) -> Result<Intent, Refusal> {
    let (request, target) = plan::interpret(fleet, wire.clone(), revision.clone())?;
    let mut intent = plan::intend(fleet, &request, &target, Timestamp::now())?;
    confinement::check(fleet, caller, &intent)?;
    if !wire.origin.is_empty() {
        intent.rollout.origin = mcp_proto::spec::digest(wire.origin.as_bytes());
    }
    Ok(intent)
}

async fn learn_architectures(
    master: &Master,
    wire: &SubmitOperationRequest,
    revision: &Option<Revision>,
    caller: &Caller,
    may_pull: bool,
) {
    if !master.read(architectures::is_mixed) {
        return;
    }
    let given = wire.spec.clone().and_then(|it| ServiceSpec::try_from(it).ok()).map(Arc::new);
    let stored = master.read(|fleet| fleet.services.get(wire.service.as_str()).map(|it| it.spec.clone()));
    if let Some(spec) = given.or(stored).filter(|_| wire.kind() == OperationKind::Deploy) {
        master.observe(|fleet| architectures::forget(fleet, &spec));
    }
    if may_pull {
        let local = wire.local_images.clone().unwrap_or_default();
        architectures::learn(master, &local, |fleet| intend(fleet, wire, revision, caller)).await;
    }
}

pub async fn prepare_drain(master: &Master, drain: &Drain) {
    pool::until_all_tried(master).await;
    for service in master.read(|fleet| plan::drain::services_on(fleet, &drain.node)).unwrap_or_default() {
        let intend = |fleet: &Fleet| plan::drain::foresee_move(fleet, drain, &service, Timestamp::now());
        architectures::learn(master, &Default::default(), intend).await;
    }
}

pub async fn plan(master: &Master, wire: SubmitOperationRequest, caller: &Caller) -> Result<Plan, Refusal> {
    let revision = prepare(master, &wire, caller).await?;
    let asks_local_images = wire.kind() == OperationKind::Deploy
        && wire.local_images.is_none()
        && master.read(architectures::is_mixed);
    learn_architectures(master, &wire, &revision, caller, !asks_local_images).await;
    let intent = master.read(|fleet| intend(fleet, &wire, &revision, caller))?;
    let facts = if wire.only_placement { Default::default() } else { facts::gather(master, &intent).await };
    let preview = master.read(|fleet| Preview::of(fleet, &intent, &facts));
    let others = match wire.kind() {
        OperationKind::Deploy => history::by_others(master, &intent, &caller.name).await?,
        _ => Vec::new(),
    };
    let completed =
        tokio::task::spawn_blocking(move || Plan { asks_local_images, ..preview.complete(&others) }).await;
    completed.map_err(|error| Refusal::internal(error.into()))
}

pub async fn submit(
    master: &Master,
    wire: SubmitOperationRequest,
    caller: &Caller,
) -> Result<Operation, Refusal> {
    if wire.request_id.len() > LONGEST_REQUEST_ID {
        return Err(Refusal::invalid(format!("a request_id has {LONGEST_REQUEST_ID} bytes at most")));
    }
    let outcome = submit_anew(master, &wire, caller).await;
    // A request that is sent again may be refused because of what it has itself done.
    match &outcome {
        Err(_) => begun_before(master, &wire, caller).await?.map_or(outcome, Ok),
        Ok(_) => outcome,
    }
}

fn is_begun_by(operation: &Operation, wire: &SubmitOperationRequest, caller: &Caller) -> bool {
    !wire.request_id.is_empty()
        && (&operation.request_id, &operation.service, &operation.caller)
            == (&wire.request_id, &wire.service, &caller.name)
}

async fn begun_before(
    master: &Master,
    wire: &SubmitOperationRequest,
    caller: &Caller,
) -> Result<Option<Operation>, Refusal> {
    if wire.request_id.is_empty() || !caller.scope.has(&wire.service) {
        return Ok(None);
    }
    let stored = master.database().operation_of_request(&wire.service, &wire.request_id).await;
    Ok(stored.map_err(Refusal::internal)?.filter(|it| is_begun_by(it, wire, caller)))
}

async fn submit_anew(
    master: &Master,
    wire: &SubmitOperationRequest,
    caller: &Caller,
) -> Result<Operation, Refusal> {
    if let Some(begun) = begun_before(master, wire, caller).await? {
        return Ok(begun);
    }
    let (revision, mut shown) = (prepare(master, wire, caller).await?, None);
    learn_architectures(master, wire, &revision, caller, true).await;
    if !wire.plan_token.is_empty() {
        shown =
            Some(facts::gather(master, &master.read(|fleet| intend(fleet, wire, &revision, caller))?).await);
    }
    let begin = |fleet: &Fleet| {
        if let Some(begun) = fleet.recent_operations().find(|it| is_begun_by(it, wire, caller)) {
            return Ok((begun.clone(), Vec::new()));
        }
        let mut intent = intend(fleet, wire, &revision, caller)?;
        intent.request_id.clone_from(&wire.request_id);
        if shown.is_some_and(|facts| Preview::of(fleet, &intent, &facts).token() != wire.plan_token) {
            let message = "the fleet has changed since the plan was made; look at it again";
            return Err(Refusal::new(RefusalKind::PlanChanged, message));
        }
        Ok(plan::begin(fleet, intent, &caller.name, Timestamp::now()))
    };
    master.commit(begin).await
}
