//! Giving a node an order, and finding out what came of it.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use mcp_proto::{
    assignment::{Assignment, Order},
    dial,
    duration::Period,
    internal::{
        ApplyRequest, ApplyResult, CancelRequest, GetAssignmentRequest, PromoteRequest, SetSchedulesRequest,
        apply_event::Event, node_client::NodeClient,
    },
    names::{NodeName, ServiceName},
    spec::ServiceSpec,
    store::{Schedules, Secret},
    v1::{ComponentInfo, ComponentState},
};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{Progress, pool};
use crate::{
    model::{fleet::Fleet, node::Link, records::SecretRecord, rollout::TaskState},
    plan::machine::Ending,
    state::Master,
};

/// What the node has of the service.
pub async fn assignment_on(master: &Master, node: &NodeName, service: &ServiceName) -> Result<Assignment> {
    let ask = async {
        let request = GetAssignmentRequest { service: service.to_string() };
        NodeClient::new(pool::connection(master, node)?).get_assignment(request).await
    };
    let answer = timeout(pool::FIRST_ANSWER, ask).await?.map_err(|status| pool::failure(node, status))?;
    Ok(answer.into_inner().try_into()?)
}

/// With none, the node gives them up.
pub async fn set_schedules(
    master: &Master,
    node: &NodeName,
    service: &ServiceName,
    schedules: Option<Schedules>,
) -> Result<()> {
    let ask = async {
        let request = SetSchedulesRequest { service: service.to_string(), schedules };
        NodeClient::new(pool::connection(master, node)?).set_schedules(request).await
    };
    let answer = timeout(pool::FIRST_ANSWER, ask).await?.map_err(|status| pool::failure(node, status))?;
    master.observe(|fleet| fleet.report(node, answer.into_inner()));
    Ok(())
}

pub async fn cancel(master: &Master, service: &ServiceName, node: &NodeName, operation: u64) {
    if let Ok(connection) = pool::connection(master, node) {
        let _ = NodeClient::new(connection)
            .cancel(CancelRequest { service: service.to_string(), operation })
            .await;
    }
}

/// Gives the order, and a trial again if the node comes back soon enough. `operation` is the one by which it can
/// be cancelled.
pub async fn give(
    master: &Master,
    node: &NodeName,
    order: &Order,
    operation: Option<u64>,
    progress: Progress<'_>,
) -> Ending {
    // A settled order is delivered later in any case.
    let is_settled = matches!(order, Order::Settled(_));
    loop {
        let status = match send(master, node, order, operation, progress).await {
            Ok(ApplyResult { error, last_lines, images, held, outdated, .. }) => {
                let state = match () {
                    () if error.is_empty() => TaskState::Done,
                    () if outdated => TaskState::Outdated,
                    () if is_settled => TaskState::Unconfirmed,
                    () if held => TaskState::Held,
                    () => TaskState::Failed,
                };
                return Ending { state, error, last_lines, images: mcp_proto::assignment::pins(images) };
            }
            Err(status) => status,
        };
        let why = pool::describe(node, &status);
        if status.code() != Code::DeadlineExceeded && !dial::is_link_failure(&status) {
            return Ending::new(TaskState::Failed, why);
        }
        if is_settled || status.code() == Code::DeadlineExceeded || !pool::comes_back(master, node).await {
            return Ending::new(TaskState::Unconfirmed, why);
        }
    }
}

/// Whether another copy is published and answers.
fn is_covered(fleet: &Fleet, service: &ServiceName, node: &NodeName) -> bool {
    let published = fleet.publications.get(service).into_iter().flat_map(|it| &it.content.nodes);
    let mut others = published.filter(|other| *other != node).filter_map(|other| fleet.nodes.get(other));
    let serves = |it: &ComponentInfo| it.job.is_none() && it.state() == ComponentState::Running;
    others.any(|other| {
        let info = other.reports.get(service).and_then(|it| it.info.as_ref());
        other.link == Link::Up && info.is_some_and(|it| it.components.iter().any(serves))
    })
}

/// The present values of those that the spec uses.
fn secrets_for(master: &Master, spec: Option<&ServiceSpec>) -> Result<BTreeMap<String, Secret>> {
    let names = spec.map(ServiceSpec::secret_names).unwrap_or_default();
    let records = master
        .read(|fleet| Vec::from_iter(names.iter().filter_map(|name| fleet.secrets.get(*name)).cloned()));
    let open = |record: SecretRecord| {
        Ok((
            record.name.to_string(),
            Secret { version: record.version, value: master.vault.unseal(&record)? },
        ))
    };
    records.into_iter().map(open).collect()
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

async fn send(
    master: &Master,
    node: &NodeName,
    order: &Order,
    operation: Option<u64>,
    progress: Progress<'_>,
) -> Result<ApplyResult, Status> {
    let assignment @ Assignment { service, generation, spec, .. } = order.assignment();
    let request = ApplyRequest {
        order: Some(order.into()),
        timeout_seconds: master.config.timeouts.deploy.0.as_secs().try_into().unwrap_or(u32::MAX),
        spec_digest: assignment.spec_digest(),
        secrets: secrets_for(master, spec.as_deref()).map_err(mcp_chassis::stream::internal)?,
        operation: operation.unwrap_or_default(),
        covered: master.read(|fleet| is_covered(fleet, service, node)),
        awaits_promotion: operation.is_some(),
    };
    let is_wanted = |fleet: &Fleet| fleet.running_operation(service).is_some_and(|it| it.abort.is_none());
    let silence = longest_silence(master, order);
    let too_slow = |_| Status::deadline_exceeded(format!("{node} took over {}", Period(silence)));
    let mut agent = NodeClient::new(pool::connection(master, node)?);
    let mut events = agent.apply(request).await?.into_inner();
    while let Some(event) = timeout(silence, events.message()).await.map_err(too_slow)?? {
        match event.event {
            Some(Event::Step(step)) => progress(step),
            Some(Event::Ready(_)) if master.read(is_wanted) => {
                agent
                    .promote(PromoteRequest { service: service.to_string(), generation: *generation })
                    .await?;
            }
            Some(Event::Result(mut result)) => {
                master.observe(|fleet| result.report.take().map(|report| fleet.report(node, report)));
                return Ok(result);
            }
            Some(Event::Ready(_)) | None => {}
        }
    }
    Err(Status::unavailable("hung up"))
}
