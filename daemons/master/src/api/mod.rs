//! The master's API.

mod containers;
mod diagnose;
mod events;
mod exec;
mod files;
mod images;
mod logs;
mod metrics;
mod nodes;
mod routes;
mod snapshots;
mod waiting;
mod watch;

use std::sync::Arc;

use futures_util::FutureExt;
use jiff::Timestamp;
use mcp_chassis::{
    access,
    serve::Port,
    stream::{Reply, Stream, detached, stream},
};
use mcp_proto::{
    internal::authority_server::AuthorityServer,
    names::NodeName,
    publication::list_records,
    v1::{
        self, Operation, SubmitOperationRequest,
        mcp_master_service_server::{McpMasterService, McpMasterServiceServer, SERVICE_NAME},
    },
};
use tonic::{Request, Response, Status, service::Routes};

use crate::{
    access::{membership, secrets},
    agents::{pool, public_dns},
    model::{events::of_action, fleet::Fleet, operation::Drain, records::Write},
    operations::{self, history, purge, requests},
    plan::{drain, machine},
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
    let routes = [containers::serve, files::serve, images::serve, snapshots::serve]
        .iter()
        .fold(routes, |routes, serve| serve(routes, &master));
    mcp_chassis::daemon::announce_ready();
    tokio::select! {
        outcome = port.serve(routes, SERVICE_NAME, trust) => outcome,
        never = metrics::keep(&master) => match never {},
    }
}

fn drain_of(wire: &v1::DrainRequest) -> Result<Drain, Status> {
    Ok(Drain { node: wire.node.parse()?, to: NodeName::optional(&wire.to)?, force: wire.force })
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
        let by = access::caller(&request)?.name;
        let (node, done) = routes::change(&self.master, request.into_inner()).await?;
        let event = Write::Event(Timestamp::now(), of_action(&by, &done, &node));
        self.master.commit(|_| Ok(((), vec![event]))).await?;
        Ok(Response::new(v1::ChangeRouteResponse { node: node.to_string() }))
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
        let by = access::caller(&request)?.name;
        Ok(Response::new(membership::invite(&self.master, &by, request.into_inner()).await?))
    }

    async fn join(&self, request: Request<v1::JoinRequest>) -> Reply<v1::Credentials> {
        let bearing = access::bearing(&request)?;
        Ok(Response::new(membership::join(&self.master, bearing, request.into_inner()).await?))
    }

    async fn list_users(&self, _: Request<v1::ListUsersRequest>) -> Reply<v1::ListUsersResponse> {
        Ok(Response::new(v1::ListUsersResponse { users: self.master.read(membership::users) }))
    }

    async fn revoke_user(&self, request: Request<v1::RevokeUserRequest>) -> Reply<v1::RevokeUserResponse> {
        let by = access::caller(&request)?.name;
        membership::revoke_user(&self.master, &by, &request.get_ref().name).await?;
        Ok(Response::new(v1::RevokeUserResponse {}))
    }

    async fn remove_node(&self, request: Request<v1::RemoveNodeRequest>) -> Reply<v1::RemoveNodeResponse> {
        let by = access::caller(&request)?.name;
        let v1::RemoveNodeRequest { name, force } = request.get_ref();
        membership::remove_node(&self.master, &by, &name.parse()?, *force).await?;
        Ok(Response::new(v1::RemoveNodeResponse {}))
    }

    async fn deploy(&self, request: Request<v1::MasterDeployRequest>) -> Reply<v1::MasterDeployResponse> {
        let by = access::caller(&request)?.name;
        Ok(Response::new(
            waiting::deploy(&self.master, request.into_inner().service.unwrap_or_default(), &by).await?,
        ))
    }

    async fn undeploy(
        &self,
        request: Request<v1::MasterUndeployRequest>,
    ) -> Reply<v1::MasterUndeployResponse> {
        let by = access::caller(&request)?.name;
        Ok(Response::new(waiting::undeploy(&self.master, request.into_inner().service_name, &by).await?))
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
        self.master.redial(&node).notify_one();
        Ok(Response::new(v1::RegisterResponse { accepted: true }))
    }

    async fn heartbeat(&self, request: Request<v1::HeartbeatRequest>) -> Reply<v1::HeartbeatResponse> {
        let node = nodes::heartbeat(&self.master, &request)?;
        self.master.redial(&node).notify_one();
        Ok(Response::new(v1::HeartbeatResponse { acknowledged: true }))
    }

    async fn submit_operation(&self, request: Request<SubmitOperationRequest>) -> Reply<Operation> {
        let by = access::caller(&request)?.name;
        Ok(Response::new(requests::submit(&self.master, request.into_inner(), &by).await?))
    }

    async fn plan_operation(&self, request: Request<SubmitOperationRequest>) -> Reply<v1::Plan> {
        let by = access::caller(&request)?.name;
        Ok(Response::new(requests::plan(&self.master, request.into_inner(), &by).await?))
    }

    async fn cancel_operation(&self, request: Request<v1::CancelOperationRequest>) -> Reply<Operation> {
        let by = access::caller(&request)?.name;
        let service = request.get_ref().service.parse()?;
        Ok(Response::new(
            self.master
                .commit_or_defer(|fleet| machine::cancel(fleet, &service, &by), |_, writes, _| writes)
                .await?,
        ))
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
            history::get(&self.master, &request.get_ref().service.parse()?, request.get_ref().revision)
                .await?;
        Ok(Response::new(v1::Definition { spec: Some((&*found.spec).into()), revision: found.number }))
    }

    async fn get_history(&self, request: Request<v1::HistoryRequest>) -> Reply<v1::History> {
        Ok(Response::new(history::list(&self.master, &request.get_ref().service.parse()?).await?))
    }

    async fn purge(&self, request: Request<v1::PurgeRequest>) -> Reply<v1::PurgeResponse> {
        let by = access::caller(&request)?.name;
        let master = self.master.clone();
        detached(async move { Ok(Response::new(purge::run(&master, &by, request.into_inner()).await?)) })
            .await
    }

    async fn set_secret(&self, request: Request<v1::SetSecretRequest>) -> Reply<v1::SecretInfo> {
        let by = access::caller(&request)?.name;
        let v1::SetSecretRequest { name, value } = request.into_inner();
        Ok(Response::new(secrets::set(&self.master, &by, name.parse()?, value).await?))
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
        let by = access::caller(&request)?.name;
        secrets::remove(&self.master, &by, request.get_ref().name.parse()?).await?;
        Ok(Response::new(v1::RemoveSecretResponse {}))
    }

    async fn set_draining(&self, request: Request<v1::SetDrainingRequest>) -> Reply<v1::NodeInfo> {
        let by = access::caller(&request)?.name;
        let (name, draining) = (request.get_ref().node.parse()?, request.get_ref().draining);
        self.master
            .commit(|fleet| Ok(((), drain::set_draining(fleet, &name, draining, &by, Timestamp::now())?)))
            .await?;
        Ok(Response::new(self.master.read(|fleet| fleet.node(&name).map(|node| fleet.node_info(node)))?))
    }

    async fn drain_node(&self, request: Request<v1::DrainRequest>) -> Reply<Operation> {
        let by = access::caller(&request)?.name;
        let (wish, closes_node) = (drain_of(request.get_ref())?, !request.get_ref().keep_open);
        pool::until_all_tried(&self.master).await;
        Ok(Response::new(
            self.master.commit(|fleet| drain::begin(fleet, wish, closes_node, &by, Timestamp::now())).await?,
        ))
    }

    async fn plan_drain(&self, request: Request<v1::DrainRequest>) -> Reply<v1::DrainPlan> {
        let wish = drain_of(request.get_ref())?;
        pool::until_all_tried(&self.master).await;
        Ok(Response::new(v1::DrainPlan {
            moves: self.master.read(|fleet| drain::preview(fleet, &wish, Timestamp::now()))?,
        }))
    }

    async fn follow_operation(
        &self,
        request: Request<v1::FollowOperationRequest>,
    ) -> Reply<Self::FollowOperationStream> {
        let (master, id) = (self.master.clone(), request.get_ref().id);
        Ok(Response::new(stream(async move |feed| {
            let show = |operation| feed.send(operation).map(|sent| sent.is_ok());
            feed.send(operations::follow(&master, id, show).await?).await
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
