//! The calls that the Go implementation has too: they deploy or undeploy, and wait for the end.

use mcp_chassis::token::Caller;
use mcp_proto::{
    RefusalKind,
    v1::{self, Operation, OperationKind, Outcome, SubmitOperationRequest},
};
use tonic::Status;

use super::shown;
use crate::{
    operations::{self, requests},
    state::Master,
};

/// A refusal that is not the request's own fault is a failed operation.
async fn perform(
    master: &Master,
    request: SubmitOperationRequest,
    caller: &Caller,
) -> Result<Operation, Status> {
    let ended: Result<_, Status> = match requests::submit(master, request, caller).await {
        Ok(begun) => Ok(operations::follow(master, begun.id, |_| async { true }).await?),
        Err(refusal)
            if matches!(
                refusal.kind,
                RefusalKind::Invalid | RefusalKind::Denied | RefusalKind::Internal | RefusalKind::Unavailable
            ) =>
        {
            Err(refusal.into())
        }
        Err(refusal) => {
            Ok(Operation { outcome: Outcome::Failed.into(), error: refusal.message, ..Operation::default() })
        }
    };
    Ok(shown::operation(master, caller, ended?))
}

fn step_result(operation: &Operation, name: &str, wire_name: &str) -> Option<v1::StepResult> {
    let step = operation.step(name)?;
    let success = matches!(step.outcome(), Outcome::Ok | Outcome::Warning);
    Some(v1::StepResult {
        step: wire_name.into(),
        success,
        error: if success { String::new() } else { step.detail.clone() },
    })
}

pub async fn deploy(
    master: &Master,
    spec: v1::ServiceSpec,
    caller: &Caller,
) -> Result<v1::MasterDeployResponse, Status> {
    let (kind, service) = (OperationKind::Deploy.into(), spec.name.clone());
    let request = SubmitOperationRequest { kind, service, spec: Some(spec), ..Default::default() };
    let operation = perform(master, request, caller).await?;
    Ok(v1::MasterDeployResponse {
        success: operation.outcome() == Outcome::Ok,
        deploy_result: step_result(&operation, "deploy", "deploy"),
        dns_result: step_result(&operation, "dns", "dns"),
        edge_route_result: step_result(&operation, "edge", "edge_route"),
        node: operation.node,
        error: operation.error,
    })
}

pub async fn undeploy(
    master: &Master,
    service: String,
    caller: &Caller,
) -> Result<v1::MasterUndeployResponse, Status> {
    let request =
        SubmitOperationRequest { kind: OperationKind::Undeploy.into(), service, ..Default::default() };
    let operation = perform(master, request, caller).await?;
    Ok(v1::MasterUndeployResponse { success: operation.outcome() == Outcome::Ok, error: operation.error })
}
