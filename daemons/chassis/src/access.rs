//! Who may call what. A call that is not in the table is refused.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::{BoxFuture, Either};
use http_body_util::BodyExt;
use tokio::time::timeout;
use tonic::{Status, body::Body};

use crate::token::{Caller, Role, Role::*};

const EVERYONE: &[Role] = &[Viewer, Operator, Admin, Agent, Master];
const READERS: &[Role] = &[Viewer, Operator, Admin];
const OPERATORS: &[Role] = &[Operator, Admin];

/// A service, the roles, and the methods that those roles may call.
const TABLE: &[(&str, &[Role], &[&str])] = &[
    ("grpc.health.v1.Health", EVERYONE, &["Check", "Watch"]),
    ("grpc.reflection.v1.ServerReflection", EVERYONE, &["ServerReflectionInfo"]),
    ("grpc.reflection.v1alpha.ServerReflection", EVERYONE, &["ServerReflectionInfo"]),
    ("mcp.v1.McpMasterService", READERS, &["Status", "ListNodes", "WatchFleet", "FollowOperation", "Logs"]),
    (
        "mcp.v1.McpMasterService",
        READERS,
        &["Events", "Diagnose", "ListProxyRoutes", "ListDNSRecords", "CheckDNS"],
    ),
    ("mcp.v1.McpMasterService", OPERATORS, &["Deploy", "Undeploy", "SubmitOperation", "Exec", "ChangeRoute"]),
    ("mcp.v1.McpMasterService", &[Agent], &["Register", "Heartbeat"]),
    ("mcp.internal.v1.Authority", &[Agent], &["GetTokenKey", "IssueCertificate"]),
    (
        "mcp.v1.McpAgentService",
        READERS,
        &["ListServices", "GetServiceStatus", "NodeStatus", "ListEdgeRoutes", "ListDNSRecords"],
    ),
    (
        "mcp.v1.McpAgentService",
        &[Viewer, Operator, Admin, Master],
        &["HealthCheck", "Logs", "ListProxyRoutes"],
    ),
    (
        "mcp.v1.McpAgentService",
        &[Operator, Admin, Master],
        &["Exec", "SetupEdgeRoute", "RemoveEdgeRoute", "AddProxyRoute", "RemoveProxyRoute"],
    ),
    (
        "mcp.v1.McpAgentService",
        OPERATORS,
        &["Deploy", "UndeployService", "StopService", "StartService", "RestartService"],
    ),
    ("mcp.internal.v1.Node", &[Master], &["Apply", "Watch", "Publish", "Probe"]),
];

/// `path` is `/package.Service/Method`.
pub fn may_call(role: Role, path: &str) -> bool {
    let Some((service, method)) = path.strip_prefix('/').and_then(|path| path.split_once('/')) else {
        return false;
    };
    TABLE
        .iter()
        .any(|(name, roles, methods)| *name == service && roles.contains(&role) && methods.contains(&method))
}

/// The caller that the guard let in.
pub fn caller<T>(request: &tonic::Request<T>) -> Result<Caller, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("the call has no caller"))
}

/// Says whose a token is.
pub type Identify = Arc<dyn Fn(&str) -> Result<Caller, &'static str> + Send + Sync>;

/// Stands in front of every RPC.
#[derive(Clone)]
pub(crate) struct Guard<S> {
    pub inner: S,
    pub identify: Identify,
}

impl<S> Guard<S> {
    fn admit(&self, request: &http::Request<Body>) -> Result<Caller, Status> {
        let token = request
            .headers()
            .get(http::header::AUTHORIZATION)
            .and_then(|header| header.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| {
                Status::unauthenticated("a token is required: send `authorization: Bearer <token>`")
            })?;
        let caller = (self.identify)(token.1.trim()).map_err(Status::unauthenticated)?;
        let path = request.uri().path();
        if may_call(caller.role, path) {
            return Ok(caller);
        }
        Err(Status::permission_denied(format!("{} ({}) may not call {path}", caller.name, caller.role)))
    }
}

impl<S> tower::Service<http::Request<Body>> for Guard<S>
where
    S: tower::Service<http::Request<Body>, Response = http::Response<Body>>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Either<S::Future, BoxFuture<'static, Result<S::Response, S::Error>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        match self.admit(&request) {
            Ok(caller) => {
                request.extensions_mut().insert(caller);
                Either::Left(self.inner.call(request))
            }
            Err(refusal) => Either::Right(Box::pin(async move {
                // Some clients drop an answer that arrives while they are still sending.
                let _ = timeout(Duration::from_secs(1), request.into_body().frame()).await;
                Ok(refusal.into_http())
            })),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_missing_from_the_table_is_refused_to_everyone() {
        for role in Role::ALL {
            assert!(!may_call(*role, "/mcp.v1.McpMasterService/Shutdown"));
            assert!(!may_call(*role, "/"));
        }
    }

    #[test]
    fn a_viewer_reads_and_an_agent_does_not_deploy() {
        assert!(may_call(Viewer, "/mcp.v1.McpMasterService/ListNodes"));
        assert!(!may_call(Viewer, "/mcp.v1.McpMasterService/SubmitOperation"));
        assert!(!may_call(Agent, "/mcp.v1.McpMasterService/Deploy"));
        assert!(!may_call(Admin, "/mcp.internal.v1.Node/Apply"));
    }
}
