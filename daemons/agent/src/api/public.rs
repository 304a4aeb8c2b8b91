//! What operators call when they address an agent directly.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use mcp_chassis::{
    access,
    scope::Scope,
    stream::{Reply, Stream, detached, exec_start, stream},
};
use mcp_proto::{
    assignment::{Change, select},
    names::Target,
    spec::ServiceSpec,
    v1::{self, mcp_agent_service_server::McpAgentService},
};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::Api;
use crate::{
    logs,
    node::{Node, exec},
    service,
};

const FIRST_LOOK: Duration = Duration::from_secs(1);
const PULL_LIMIT: Duration = Duration::from_secs(300);

impl Api {
    async fn change<T>(
        &self,
        request: &Request<T>,
        change: Change,
        target: Target,
    ) -> Result<Vec<v1::ComponentResult>, Status> {
        let caller = access::caller_of(request, target.service.as_str())?;
        let service = match change.spec() {
            Some(_) => self.node.service(&target.service),
            None => self.node.deployed(&target.service)?,
        };
        self.node
            .audit
            .record(&caller, target.service.as_str(), &format!("asked to {} {target}", change.kind()))
            .await?;
        let caller = caller.name;
        let (spec, node) = (service.status().record.assignment.spec.clone(), self.node.clone());
        let offered = change.spec().cloned();
        let components = offered
            .as_ref()
            .or(spec.as_ref())
            .map(|spec| select(spec, &target))
            .transpose()?
            .unwrap_or_default();
        let (error, effect) = detached(async move {
            let before = service.status().record.assignment.generation;
            let failed_step = OnceLock::new();
            let progress = |step: v1::Step| drop(failed_step.set(step.detail));
            let work = service
                .carry_out(service::Request::Direct { change, target, caller, patience: PULL_LIMIT }, |_| {});
            let outcome = node.with_routes(offered.as_deref(), &progress, work).await;
            let is_applied = service.status().record.assignment.generation > before;
            let error = outcome.err().map(|failure| failure.message).or(failed_step.into_inner());
            Ok((error, if is_applied { v1::Effect::Applied } else { v1::Effect::Unchanged }))
        })
        .await?;
        let result = |name: &mcp_proto::names::ComponentName| v1::ComponentResult {
            name: name.to_string(),
            success: error.is_none(),
            effect: effect.into(),
            error: error.clone().unwrap_or_default(),
        };
        Ok(components.iter().map(result).collect())
    }

    /// Records who changed a route, and sees the change through even if they hang up.
    async fn reroute<T, R: Default, F>(
        &self,
        doing: String,
        request: Request<T>,
        work: impl FnOnce(Arc<Node>, T) -> F,
    ) -> Reply<R>
    where
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        self.node.audit.record(&access::caller(&request)?, "", &doing).await?;
        detached(work(self.node.clone(), request.into_inner())).await.map(|()| Response::new(R::default()))
    }

    fn infos(&self, only: &Scope) -> Vec<v1::ServiceInfo> {
        let mut services = self.node.services();
        services.retain(|service| service.status().is_deployed() && only.has(service.name.as_str()));
        services.iter().map(|service| service.status().info()).collect()
    }
}

#[tonic::async_trait]
impl McpAgentService for Api {
    type LogsStream = Stream<v1::LogBatch>;
    type WatchFleetStream = Stream<v1::FleetUpdate>;
    type ExecStream = Stream<v1::ExecOutput>;

    async fn deploy(&self, request: Request<v1::DeployRequest>) -> Reply<v1::DeployResponse> {
        let spec = ServiceSpec::try_from(request.get_ref().service.clone().unwrap_or_default())?;
        let target = Target::from_wire(spec.name.as_str(), &request.get_ref().component)?;
        let (spec, v1::DeployRequest { pull, containers, .. }) = (Arc::new(spec), request.get_ref().clone());
        let change = if containers.is_empty() {
            Change::Deploy { spec, pull }
        } else {
            Change::adoption(spec, containers)?
        };
        let results = self.change(&request, change, target).await?;
        Ok(Response::new(v1::DeployResponse { results }))
    }

    async fn undeploy_service(
        &self,
        request: Request<v1::UndeployServiceRequest>,
    ) -> Reply<v1::UndeployServiceResponse> {
        let target = Target::from_wire(&request.get_ref().name, "")?;
        Ok(Response::new(v1::UndeployServiceResponse {
            results: self.change(&request, Change::Undeploy, target).await?,
        }))
    }

    async fn stop_service(&self, request: Request<v1::StopServiceRequest>) -> Reply<v1::StopServiceResponse> {
        let target = Target::from_wire(&request.get_ref().name, &request.get_ref().component)?;
        Ok(Response::new(v1::StopServiceResponse {
            results: self.change(&request, Change::Stop, target).await?,
        }))
    }

    async fn start_service(
        &self,
        request: Request<v1::StartServiceRequest>,
    ) -> Reply<v1::StartServiceResponse> {
        let target = Target::from_wire(&request.get_ref().name, &request.get_ref().component)?;
        Ok(Response::new(v1::StartServiceResponse {
            results: self.change(&request, Change::Start, target).await?,
        }))
    }

    async fn restart_service(
        &self,
        request: Request<v1::RestartServiceRequest>,
    ) -> Reply<v1::RestartServiceResponse> {
        let target = Target::from_wire(&request.get_ref().name, &request.get_ref().component)?;
        Ok(Response::new(v1::RestartServiceResponse {
            results: self.change(&request, Change::Restart, target).await?,
        }))
    }

    async fn list_services(
        &self,
        request: Request<v1::ListServicesRequest>,
    ) -> Reply<v1::ListServicesResponse> {
        Ok(Response::new(v1::ListServicesResponse { services: self.infos(&access::scope(&request)?) }))
    }

    async fn get_service_status(
        &self,
        request: Request<v1::GetServiceStatusRequest>,
    ) -> Reply<v1::GetServiceStatusResponse> {
        let only = access::scope(&request)?.narrow(&request.get_ref().name)?;
        Ok(Response::new(v1::GetServiceStatusResponse { services: self.infos(&only) }))
    }

    async fn get_definition(&self, request: Request<v1::GetDefinitionRequest>) -> Reply<v1::Definition> {
        access::caller_of(&request, &request.get_ref().service)?;
        let held =
            self.node.deployed(&request.get_ref().service.parse()?)?.status().record.assignment.clone();
        if ![0, held.revision].contains(&request.get_ref().revision) {
            return Err(Status::not_found("an agent has only the revision that it runs; ask the master"));
        }
        Ok(Response::new(v1::Definition {
            spec: held.spec.as_deref().map(Into::into),
            revision: held.revision,
        }))
    }

    async fn purge(&self, request: Request<v1::PurgeRequest>) -> Reply<v1::PurgeResponse> {
        let v1::PurgeRequest { service, data, dry_run } = request.get_ref();
        if !dry_run {
            let which = if service.is_empty() { "what is undeployed" } else { service };
            let doing = format!("asked to purge {which}{}", if *data { " with its data" } else { "" });
            self.node.audit.record(&access::caller(&request)?, service, &doing).await?;
        }
        detached(super::purge::run(self.node.clone(), request.into_inner())).await.map(Response::new)
    }

    async fn node_status(&self, _: Request<v1::NodeStatusRequest>) -> Reply<v1::NodeStatusResponse> {
        Ok(Response::new(v1::NodeStatusResponse {
            node_name: self.node.host.owner.node.to_string(),
            version: mcp_proto::VERSION.into(),
            arch: mcp_proto::release::architecture().into(),
            containers: self.node.running_instances(),
            resources: Some(self.node.machine.resources()),
        }))
    }

    async fn health_check(&self, _: Request<v1::HealthCheckRequest>) -> Reply<v1::HealthCheckResponse> {
        let status = if self.node.problems().is_empty() { "healthy" } else { "degraded" };
        Ok(Response::new(v1::HealthCheckResponse {
            status: status.into(),
            containers: self.node.running_instances(),
        }))
    }

    async fn setup_edge_route(
        &self,
        request: Request<v1::SetupEdgeRouteRequest>,
    ) -> Reply<v1::SetupEdgeRouteResponse> {
        let doing = format!("asked to set up an edge route for {}", request.get_ref().hostname);
        self.reroute(doing, request, async |node, route| node.router.set_up_edge_route(route).await).await
    }

    async fn remove_edge_route(
        &self,
        request: Request<v1::RemoveEdgeRouteRequest>,
    ) -> Reply<v1::RemoveEdgeRouteResponse> {
        let doing = format!("asked to remove the edge route for {}", request.get_ref().hostname);
        self.reroute(doing, request, async |node, route| {
            node.router.remove_edge_route(&route.hostname.parse()?).await
        })
        .await
    }

    async fn list_edge_routes(
        &self,
        _: Request<v1::ListEdgeRoutesRequest>,
    ) -> Reply<v1::ListEdgeRoutesResponse> {
        Ok(Response::new(v1::ListEdgeRoutesResponse { routes: self.node.router.edge_routes() }))
    }

    async fn add_proxy_route(
        &self,
        request: Request<v1::AddProxyRouteRequest>,
    ) -> Reply<v1::AddProxyRouteResponse> {
        let doing = format!("asked to add a proxy route for {}", request.get_ref().hostname);
        self.reroute(doing, request, async |node, route| node.router.add_route(route).await).await
    }

    async fn remove_proxy_route(
        &self,
        request: Request<v1::RemoveProxyRouteRequest>,
    ) -> Reply<v1::RemoveProxyRouteResponse> {
        let doing = format!("asked to remove the proxy route for {}", request.get_ref().hostname);
        self.reroute(doing, request, async |node, route| {
            node.router.remove_route(route.listener_addr.parse()?, &route.hostname.parse()?).await
        })
        .await
    }

    async fn list_proxy_routes(
        &self,
        _: Request<v1::ListProxyRoutesRequest>,
    ) -> Reply<v1::ListProxyRoutesResponse> {
        let status = self
            .node
            .router
            .proxy_status()
            .await
            .map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        Ok(Response::new(v1::ListProxyRoutesResponse {
            version: status.version,
            total_connections: status.total_connections,
            started_at: Some(prost_types::Timestamp { seconds: status.started_unix_seconds, nanos: 0 }),
            listeners: status.listeners,
        }))
    }

    async fn list_dns_records(
        &self,
        _: Request<v1::ListDnsRecordsRequest>,
    ) -> Reply<v1::ListDnsRecordsResponse> {
        Ok(Response::new(self.node.router.dns_records().await))
    }

    async fn exec(&self, request: Request<tonic::Streaming<v1::ExecInput>>) -> Reply<Self::ExecStream> {
        let caller = access::caller(&request)?;
        let mut inputs = request.into_inner();
        let start = exec_start(&mut inputs).await?;
        let target = Target::from_wire(&start.service, &start.component)?;
        self.node.check_confined(&caller, &start.service)?;
        self.node
            .audit
            .record(&caller, &start.service, &format!("ran {} in {target}", start.program()))
            .await?;
        let session = exec::start(&self.node, start).await?;
        Ok(Response::new(stream(|feed| exec::pump(session, inputs, feed))))
    }

    type RunStream = Stream<v1::ExecOutput>;

    async fn run(&self, request: Request<tonic::Streaming<v1::ExecInput>>) -> Reply<Self::RunStream> {
        let caller = access::caller(&request)?;
        let mut inputs = request.into_inner();
        let start = exec_start(&mut inputs).await?;
        self.node.check_confined(&caller, &start.service)?;
        self.node.audit.record(&caller, &start.service, &start.describe_run()?).await?;
        let (node, by) =
            (self.node.clone(), if caller.is_user() { caller.name } else { start.caller.clone() });
        // An instance that is half made when its caller leaves is still cleared away.
        detached(async move { crate::node::run::start(&node, &by, start, inputs).await })
            .await
            .map(Response::new)
    }

    async fn watch_fleet(&self, request: Request<v1::WatchFleetRequest>) -> Reply<Self::WatchFleetStream> {
        let (node, caller) = (self.node.clone(), access::caller(&request)?);
        Ok(Response::new(stream(async move |feed| super::overview::watch(&node, &caller, feed).await)))
    }

    async fn logs(&self, request: Request<v1::LogsRequest>) -> Reply<Self::LogsStream> {
        access::caller_of(&request, &request.get_ref().service)?;
        let request = request.into_inner();
        let (node, target) = (&self.node, Target::from_wire(&request.service, &request.component)?);
        let (is_kept, mut engine_trouble) = (node.shared.logs.has(&target), None);
        match node.deployed(&target.service) {
            Ok(service) => {
                // Just after the agent starts, it does not yet know its instances.
                let _ =
                    timeout(FIRST_LOOK, service.subscribe().wait_for(|now| now.unknown().is_none())).await;
                engine_trouble = service.status().unknown().map(String::from);
                let spec = service.status().record.assignment.spec.clone().filter(|_| !is_kept);
                spec.iter().try_for_each(|spec| select(spec, &target).map(drop))?;
            }
            Err(status) if !is_kept => return Err(status),
            Err(_) => {}
        }
        let log = node.shared.logs.of(&target.service);
        Ok(Response::new(stream(async move |feed| {
            logs::serve::serve(&log, &target, request, engine_trouble, &feed).await
        })))
    }
}
