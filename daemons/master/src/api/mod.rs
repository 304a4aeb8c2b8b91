//! The master's API.

pub mod containers;
pub mod diagnose;
pub mod exec;
pub mod files;
pub mod images;
pub mod logs;
pub mod metrics;
pub mod nodes;
pub mod revisions;
pub mod routes;
pub mod watch;

use std::sync::Arc;

use mcp_chassis::{
    access,
    serve::Port,
    stream::{Reply, Stream, detached, stream},
};
use mcp_proto::{
    internal::authority_server::AuthorityServer,
    publication::list_records,
    v1::{
        self, Operation, OperationKind, Outcome, SubmitOperationRequest,
        mcp_master_service_server::{McpMasterService, McpMasterServiceServer, SERVICE_NAME},
    },
};
use tonic::{Code, Request, Response, Status, service::Routes};

use crate::{
    access::{membership, secrets},
    agents::{pool, public_dns},
    model::{events, fleet::Fleet, records::Write},
    operations::{self, purge},
    state::Master,
};

struct Api {
    master: Arc<Master>,
}

pub async fn serve(port: Port, master: Arc<Master>) -> anyhow::Result<()> {
    let trust = master.trust.clone();
    let api = Arc::new(Api { master: master.clone() });
    let routes = Routes::new(McpMasterServiceServer::from_arc(api.clone()))
        .add_service(AuthorityServer::from_arc(api));
    let routes = [containers::serve, files::serve, images::serve, crate::operations::snapshots::serve]
        .iter()
        .fold(routes, |routes, serve| serve(routes, &master));
    mcp_chassis::daemon::announce_ready();
    tokio::select! {
        outcome = port.serve(routes, SERVICE_NAME, trust) => outcome,
        never = watch::tell_figures(&master) => match never {},
    }
}

impl Api {
    /// For the calls that wait. A refusal that is not the request's own fault is a failed operation.
    async fn perform(&self, request: SubmitOperationRequest, caller: String) -> Result<Operation, Status> {
        match operations::submit(&self.master, request, caller).await {
            Ok(begun) => operations::follow(&self.master, begun.id, None).await,
            Err(status) if matches!(status.code(), Code::InvalidArgument | Code::Internal) => Err(status),
            Err(status) => Ok(Operation {
                outcome: Outcome::Failed.into(),
                error: status.message().into(),
                ..Operation::default()
            }),
        }
    }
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

#[tonic::async_trait]
impl McpMasterService for Api {
    type FollowOperationStream = Stream<Operation>;
    type WatchFleetStream = Stream<v1::FleetUpdate>;
    type LogsStream = Stream<v1::LogBatch>;

    type EventsStream = Stream<v1::EventBatch>;
    type ExecStream = Stream<v1::ExecOutput>;

    async fn events(&self, request: Request<v1::EventsRequest>) -> Reply<Self::EventsStream> {
        let master = self.master.clone();
        Ok(Response::new(stream(async move |feed| events::serve(&master, request.into_inner(), &feed).await)))
    }

    async fn exec(&self, request: Request<tonic::Streaming<v1::ExecInput>>) -> Reply<Self::ExecStream> {
        let caller = access::caller(&request)?.name;
        exec::exec(&self.master, &caller, request.into_inner()).await.map(Response::new)
    }

    async fn diagnose(&self, request: Request<v1::DiagnoseRequest>) -> Reply<v1::Diagnosis> {
        diagnose::diagnose(&self.master, &request.get_ref().service.parse()?).await.map(Response::new)
    }

    async fn change_route(&self, request: Request<v1::ChangeRouteRequest>) -> Reply<v1::ChangeRouteResponse> {
        let (master, caller) = (self.master.clone(), access::caller(&request)?.name);
        detached(async move {
            let (node, done) = routes::change(&master, request.into_inner()).await?;
            let event = Write::Event(jiff::Timestamp::now(), events::of_action(&caller, &done, &node));
            master.commit(|_| Ok(((), vec![event]))).await?;
            Ok(Response::new(v1::ChangeRouteResponse { node: node.to_string() }))
        })
        .await
    }

    async fn list_proxy_routes(
        &self,
        request: Request<v1::ListProxyRoutesRequest>,
    ) -> Reply<v1::ListProxyRoutesResponse> {
        let node = request.get_ref().node.parse()?;
        pool::until_all_tried(&self.master).await;
        let listed = pool::agent(&self.master, &node)?.list_proxy_routes(request.into_inner()).await;
        listed.map(|listed| Response::new(listed.into_inner())).map_err(|status| pool::relayed(&node, status))
    }

    async fn list_dns_records(
        &self,
        _: Request<v1::ListDnsRecordsRequest>,
    ) -> Reply<v1::ListDnsRecordsResponse> {
        Ok(Response::new(
            self.master.read(|fleet| list_records(&fleet.policy.zone, fleet.publications.values())),
        ))
    }

    async fn check_dns(&self, _: Request<v1::CheckDnsRequest>) -> Reply<v1::CheckDnsResponse> {
        pool::until_all_tried(&self.master).await;
        Ok(Response::new(v1::CheckDnsResponse { checks: public_dns::check_all(&self.master).await }))
    }

    async fn create_invite(&self, request: Request<v1::InviteRequest>) -> Reply<v1::InviteResponse> {
        let (master, by) = (self.master.clone(), access::caller(&request)?.name);
        detached(async move { membership::invite(&master, &by, request.into_inner()).await })
            .await
            .map(Response::new)
    }

    async fn join(&self, request: Request<v1::JoinRequest>) -> Reply<v1::Credentials> {
        let (master, bearing) = (self.master.clone(), access::bearing(&request)?);
        detached(async move { membership::join(&master, bearing, request.into_inner()).await })
            .await
            .map(Response::new)
    }

    async fn list_users(&self, _: Request<v1::ListUsersRequest>) -> Reply<v1::ListUsersResponse> {
        Ok(Response::new(v1::ListUsersResponse { users: self.master.read(Fleet::users) }))
    }

    async fn revoke_user(&self, request: Request<v1::RevokeUserRequest>) -> Reply<v1::RevokeUserResponse> {
        let (master, by) = (self.master.clone(), access::caller(&request)?.name);
        detached(async move { membership::revoke_user(&master, &by, &request.get_ref().name).await }).await?;
        Ok(Response::new(v1::RevokeUserResponse {}))
    }

    async fn remove_node(&self, request: Request<v1::RemoveNodeRequest>) -> Reply<v1::RemoveNodeResponse> {
        let (master, by) = (self.master.clone(), access::caller(&request)?.name);
        let (name, force) = (request.get_ref().name.parse()?, request.get_ref().force);
        detached(async move { membership::remove_node(&master, &by, &name, force).await }).await?;
        Ok(Response::new(v1::RemoveNodeResponse {}))
    }

    async fn deploy(&self, request: Request<v1::MasterDeployRequest>) -> Reply<v1::MasterDeployResponse> {
        let caller = access::caller(&request)?.name;
        let spec = request.into_inner().service.unwrap_or_default();
        let (kind, service) = (OperationKind::Deploy.into(), spec.name.clone());
        let request = SubmitOperationRequest { kind, service, spec: Some(spec), ..Default::default() };
        let operation = self.perform(request, caller).await?;
        Ok(Response::new(v1::MasterDeployResponse {
            success: operation.outcome() == Outcome::Ok,
            deploy_result: step_result(&operation, "deploy", "deploy"),
            dns_result: step_result(&operation, "dns", "dns"),
            edge_route_result: step_result(&operation, "edge", "edge_route"),
            node: operation.node,
            error: operation.error,
        }))
    }

    async fn undeploy(
        &self,
        request: Request<v1::MasterUndeployRequest>,
    ) -> Reply<v1::MasterUndeployResponse> {
        let caller = access::caller(&request)?.name;
        let (kind, service) = (OperationKind::Undeploy.into(), request.into_inner().service_name);
        let operation =
            self.perform(SubmitOperationRequest { kind, service, ..Default::default() }, caller).await?;
        Ok(Response::new(v1::MasterUndeployResponse {
            success: operation.outcome() == Outcome::Ok,
            error: operation.error,
        }))
    }

    async fn status(&self, request: Request<v1::MasterStatusRequest>) -> Reply<v1::MasterStatusResponse> {
        let views = self.master.read(|fleet| match request.get_ref().service_name.as_str() {
            "" => fleet.service_views(),
            name => name.parse().ok().and_then(|name| fleet.service_view(&name)).into_iter().collect(),
        });
        let services = self.master.read(|fleet| views.iter().flat_map(|view| fleet.statuses(view)).collect());
        Ok(Response::new(v1::MasterStatusResponse { services }))
    }

    async fn list_nodes(&self, _: Request<v1::ListNodesRequest>) -> Reply<v1::ListNodesResponse> {
        Ok(Response::new(v1::ListNodesResponse { nodes: self.master.read(Fleet::node_infos) }))
    }

    async fn register(&self, request: Request<v1::RegisterRequest>) -> Reply<v1::RegisterResponse> {
        let node = nodes::register(&self.master, request).await?;
        pool::redial(&self.master, &node);
        Ok(Response::new(v1::RegisterResponse { accepted: true }))
    }

    async fn heartbeat(&self, request: Request<v1::HeartbeatRequest>) -> Reply<v1::HeartbeatResponse> {
        let node = nodes::heartbeat(&self.master, &request)?;
        pool::redial(&self.master, &node);
        Ok(Response::new(v1::HeartbeatResponse { acknowledged: true }))
    }

    async fn submit_operation(&self, request: Request<SubmitOperationRequest>) -> Reply<Operation> {
        let caller = access::caller(&request)?.name;
        operations::submit(&self.master, request.into_inner(), caller).await.map(Response::new)
    }

    async fn plan_operation(&self, request: Request<SubmitOperationRequest>) -> Reply<v1::Plan> {
        operations::plan(&self.master, request.into_inner()).await.map(Response::new)
    }

    async fn cancel_operation(&self, request: Request<v1::CancelOperationRequest>) -> Reply<Operation> {
        let (master, by, service) =
            (self.master.clone(), access::caller(&request)?.name, request.get_ref().service.parse()?);
        detached(async move { operations::cancel(&master, &service, &by).await }).await.map(Response::new)
    }

    async fn list_definitions(
        &self,
        _: Request<v1::ListDefinitionsRequest>,
    ) -> Reply<v1::ListDefinitionsResponse> {
        pool::until_all_tried(&self.master).await;
        Ok(Response::new(v1::ListDefinitionsResponse {
            definitions: self.master.read(Fleet::stored_definitions),
        }))
    }

    async fn get_definition(&self, request: Request<v1::GetDefinitionRequest>) -> Reply<v1::Definition> {
        let found =
            revisions::get(&self.master, &request.get_ref().service.parse()?, request.get_ref().revision)
                .await?;
        Ok(Response::new(v1::Definition { spec: Some((&*found.spec).into()), revision: found.number }))
    }

    async fn get_history(&self, request: Request<v1::HistoryRequest>) -> Reply<v1::History> {
        revisions::history(&self.master, &request.get_ref().service.parse()?).await.map(Response::new)
    }

    async fn purge(&self, request: Request<v1::PurgeRequest>) -> Reply<v1::PurgeResponse> {
        let (master, by) = (self.master.clone(), access::caller(&request)?.name);
        detached(async move { purge::run(&master, &by, request.into_inner()).await }).await.map(Response::new)
    }

    async fn set_secret(&self, request: Request<v1::SetSecretRequest>) -> Reply<v1::SecretInfo> {
        let (master, by, name) =
            (self.master.clone(), access::caller(&request)?.name, request.get_ref().name.parse()?);
        detached(async move { secrets::set(&master, &by, name, request.into_inner().value).await })
            .await
            .map(Response::new)
    }

    async fn list_secrets(&self, _: Request<v1::ListSecretsRequest>) -> Reply<v1::ListSecretsResponse> {
        let secrets =
            self.master.read(|fleet| fleet.secrets.values().map(|it| fleet.secret_info(it)).collect());
        Ok(Response::new(v1::ListSecretsResponse { secrets }))
    }

    async fn remove_secret(
        &self,
        request: Request<v1::RemoveSecretRequest>,
    ) -> Reply<v1::RemoveSecretResponse> {
        let (master, by, name) =
            (self.master.clone(), access::caller(&request)?.name, request.get_ref().name.parse()?);
        detached(async move { secrets::remove(&master, &by, name).await }).await?;
        Ok(Response::new(v1::RemoveSecretResponse {}))
    }

    async fn set_draining(&self, request: Request<v1::SetDrainingRequest>) -> Reply<v1::NodeInfo> {
        let (master, by, name) =
            (self.master.clone(), access::caller(&request)?.name, request.get_ref().node.parse()?);
        detached(async move {
            membership::set_draining(&master, &by, &name, request.get_ref().draining).await?;
            Ok(Response::new(
                master.read(|fleet| {
                    fleet.nodes.get(&name).map(|node| fleet.node_info(node)).unwrap_or_default()
                }),
            ))
        })
        .await
    }

    async fn follow_operation(
        &self,
        request: Request<v1::FollowOperationRequest>,
    ) -> Reply<Self::FollowOperationStream> {
        let (master, id) = (self.master.clone(), request.get_ref().id);
        Ok(Response::new(stream(async move |feed| {
            feed.send(operations::follow(&master, id, Some(&feed)).await?).await
        })))
    }

    async fn watch_fleet(&self, request: Request<v1::WatchFleetRequest>) -> Reply<Self::WatchFleetStream> {
        let (master, caller) = (self.master.clone(), access::caller(&request)?);
        Ok(Response::new(stream(async move |feed| watch::fleet(&master, &caller, &feed).await)))
    }

    async fn logs(&self, request: Request<v1::LogsRequest>) -> Reply<Self::LogsStream> {
        let master = self.master.clone();
        Ok(Response::new(stream(async move |feed| exec::logs(&master, request.into_inner(), &feed).await)))
    }
}
