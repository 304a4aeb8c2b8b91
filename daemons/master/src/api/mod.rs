//! The master's API.

mod containers;
mod diagnose;
mod events;
mod exec;
mod files;
mod history;
mod images;
mod logs;
mod masters;
pub mod metrics;
mod nodes;
mod routes;
mod shown;
mod snapshots;
mod waiting;
mod watch;

use std::{convert::Infallible, sync::Arc};

use futures_util::FutureExt;
use jiff::Timestamp;
use mcp_chassis::{
    access,
    serve::guarded,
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
use prost::Message;
use tonic::{Request, Response, Status, body::Body, service::Routes};
use tower::{ServiceExt, util::BoxCloneSyncService};

use crate::{
    access::{membership, peers, secrets},
    agents::{pool, public_dns},
    leader::alerts::{deliver, silences, standby},
    model::{fleet::Fleet, operation::Drain},
    operations::{self, purge, requests},
    plan::{drain, machine},
    state::Master,
};

struct Api {
    master: Arc<Master>,
}

/// A follower puts its caller's address in this header.
pub const FORWARDED_FOR: &str = "mcp-forwarded-for";

type Answer = http::Response<Body>;
pub type Service = BoxCloneSyncService<http::Request<Body>, Answer, Infallible>;

pub async fn service(master: &Arc<Master>) -> anyhow::Result<Service> {
    let api = Arc::new(Api { master: master.clone() });
    let routes = Routes::new(McpMasterServiceServer::from_arc(api.clone()))
        .add_service(AuthorityServer::from_arc(api));
    let routes =
        [containers::serve, files::serve, history::serve, images::serve, masters::serve, snapshots::serve]
            .iter()
            .fold(routes, |routes, serve| serve(routes, master));
    let (asked, named) = (master.clone(), master.clone());
    let hidden_from = Arc::new(move |scope: &_| shown::hidden_from(&asked, scope));
    let guarded = guarded(routes, SERVICE_NAME, master.trust.clone(), hidden_from).await?;
    Ok(Service::new(guarded.map_response(move |answer| naming_masters(&named, answer))))
}

/// A refusal has its status in its head, and names nobody.
fn naming_masters(master: &Master, mut answer: Answer) -> Answer {
    if master.epoch.is_some()
        && !answer.headers().contains_key(Status::GRPC_STATUS)
        && let Ok(known) = master.read(|fleet| fleet.masters.known()).to_string().parse()
    {
        answer.headers_mut().insert(mcp_proto::masters::HEADER, known);
    }
    answer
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
    type AuditStream = Stream<v1::AuditBatch>;
    type ExecStream = Stream<v1::ExecOutput>;

    async fn events(&self, request: Request<v1::EventsRequest>) -> Reply<Self::EventsStream> {
        let (master, scope) = (self.master.clone(), access::scope(&request)?);
        Ok(Response::new(stream(async move |feed| {
            events::serve(&master, &scope, request.into_inner(), &feed).await
        })))
    }

    async fn audit(&self, request: Request<v1::AuditRequest>) -> Reply<Self::AuditStream> {
        let (master, scope) = (self.master.clone(), access::scope(&request)?);
        Ok(Response::new(stream(async move |feed| {
            events::audit(&master, &scope, request.into_inner(), &feed).await
        })))
    }

    async fn list_alerts(&self, request: Request<v1::ListAlertsRequest>) -> Reply<v1::ListAlertsResponse> {
        let scope = access::scope(&request)?;
        Ok(Response::new(self.master.read(|fleet| v1::ListAlertsResponse {
            alerts: fleet.alerts.iter().filter(|alert| scope.has(&alert.service)).cloned().collect(),
            silences: silences::in_force(fleet, &scope, Timestamp::now()),
        })))
    }

    async fn test_alerts(&self, request: Request<v1::TestAlertsRequest>) -> Reply<v1::TestAlertsResponse> {
        let results = deliver::test(&self.master.config.alerts, &access::caller(&request)?.name).await?;
        Ok(Response::new(v1::TestAlertsResponse { results }))
    }

    async fn silence_alerts(&self, request: Request<v1::SilenceRequest>) -> Reply<v1::SilenceList> {
        let (caller, now) = (access::caller(&request)?, Timestamp::now());
        self.master.commit(|fleet| Ok(((), silences::set(fleet, &caller, request.get_ref(), now)?))).await?;
        Ok(Response::new(v1::SilenceList {
            silences: self.master.read(|fleet| silences::in_force(fleet, &caller.scope, now)),
        }))
    }

    async fn renew_token(&self, request: Request<v1::RenewTokenRequest>) -> Reply<v1::RenewTokenResponse> {
        let token = membership::renew_token(&self.master, &access::bearing(&request)?)?;
        Ok(Response::new(v1::RenewTokenResponse { token }))
    }

    async fn exec(&self, request: Request<tonic::Streaming<v1::ExecInput>>) -> Reply<Self::ExecStream> {
        let caller = access::caller(&request)?;
        exec::exec(&self.master, &caller, request.into_inner()).await.map(Response::new)
    }

    type RunStream = Stream<v1::ExecOutput>;

    async fn run(&self, request: Request<tonic::Streaming<v1::ExecInput>>) -> Reply<Self::RunStream> {
        let caller = access::caller(&request)?;
        exec::run(&self.master, &caller, request.into_inner()).await.map(Response::new)
    }

    async fn diagnose(&self, request: Request<v1::DiagnoseRequest>) -> Reply<v1::Diagnosis> {
        let service = &request.get_ref().service;
        let scope = access::caller_of(&request, service)?.scope;
        let diagnosis = diagnose::diagnose(&self.master, &service.parse()?).await?;
        Ok(Response::new(shown::diagnosis(&self.master, &scope, diagnosis)))
    }

    async fn change_route(&self, request: Request<v1::ChangeRouteRequest>) -> Reply<v1::ChangeRouteResponse> {
        let by = access::caller(&request)?.name;
        let node = routes::change(&self.master, &by, request.into_inner()).await?;
        Ok(Response::new(v1::ChangeRouteResponse { node: node.to_string() }))
    }

    async fn set_maintenance(
        &self,
        request: Request<v1::SetMaintenanceRequest>,
    ) -> Reply<v1::SetMaintenanceResponse> {
        let v1::SetMaintenanceRequest { service, on } = request.get_ref();
        routes::set_maintenance(
            &self.master,
            &access::caller_of(&request, service)?.name,
            &service.parse()?,
            *on,
        )
        .await?;
        Ok(Response::new(v1::SetMaintenanceResponse {}))
    }

    type ForwardStream = Stream<v1::ForwardOutput>;

    async fn forward(
        &self,
        request: Request<tonic::Streaming<v1::ForwardInput>>,
    ) -> Reply<Self::ForwardStream> {
        exec::forward(&self.master, &access::caller(&request)?, request.into_inner()).await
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
        request: Request<v1::ListDnsRecordsRequest>,
    ) -> Reply<v1::ListDnsRecordsResponse> {
        let scope = access::scope(&request)?;
        Ok(Response::new(self.master.read(|fleet| {
            list_records(
                &fleet.policy.zone,
                fleet.publications.values().filter(|it| scope.has(it.service.as_str())),
            )
        })))
    }

    async fn check_dns(&self, request: Request<v1::CheckDnsRequest>) -> Reply<v1::CheckDnsResponse> {
        pool::until_all_tried(&self.master).await;
        let checks = public_dns::check_all(&self.master, &access::scope(&request)?).await;
        Ok(Response::new(v1::CheckDnsResponse { checks }))
    }

    async fn create_invite(&self, request: Request<v1::InviteRequest>) -> Reply<v1::InviteResponse> {
        let by = access::caller(&request)?.name;
        Ok(Response::new(membership::invite(&self.master, &by, request.into_inner()).await?))
    }

    async fn get_setup(&self, _: Request<v1::GetSetupRequest>) -> Reply<v1::Setup> {
        Ok(Response::new(peers::setup(&self.master)))
    }

    async fn add_peer(&self, request: Request<v1::AddPeerRequest>) -> Reply<v1::AddPeerResponse> {
        let by = access::caller(&request)?.name;
        Ok(Response::new(peers::add(&self.master, &by, request.into_inner()).await?))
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
        let by = access::caller(&request)?;
        Ok(Response::new(
            waiting::deploy(&self.master, request.into_inner().service.unwrap_or_default(), &by).await?,
        ))
    }

    async fn undeploy(
        &self,
        request: Request<v1::MasterUndeployRequest>,
    ) -> Reply<v1::MasterUndeployResponse> {
        let by = access::caller(&request)?;
        Ok(Response::new(waiting::undeploy(&self.master, request.into_inner().service_name, &by).await?))
    }

    async fn status(&self, request: Request<v1::MasterStatusRequest>) -> Reply<v1::MasterStatusResponse> {
        let scope = access::scope(&request)?;
        let mut views = self.master.read(|fleet| match request.get_ref().service_name.as_str() {
            "" => fleet.service_views(),
            name => name.parse().ok().and_then(|name| fleet.service_view(&name)).into_iter().collect(),
        });
        views.retain(|view| scope.has(&view.name));
        let services = self.master.read(|fleet| views.iter().flat_map(|view| fleet.statuses(view)).collect());
        Ok(Response::new(v1::MasterStatusResponse { services }))
    }

    async fn list_nodes(&self, request: Request<v1::ListNodesRequest>) -> Reply<v1::ListNodesResponse> {
        let (scope, mut nodes) = (access::scope(&request)?, self.master.read(Fleet::node_infos));
        nodes.iter_mut().for_each(|node| scope.limit_node(node));
        Ok(Response::new(v1::ListNodesResponse { nodes }))
    }

    async fn register(&self, request: Request<v1::RegisterRequest>) -> Reply<v1::RegisterResponse> {
        let node = nodes::register(&self.master, request).await?;
        self.master.redial(&node).notify_one();
        Ok(Response::new(v1::RegisterResponse { accepted: true }))
    }

    async fn heartbeat(&self, request: Request<v1::HeartbeatRequest>) -> Reply<v1::HeartbeatResponse> {
        let node = nodes::heartbeat(&self.master, &request)?;
        self.master.redial(&node).notify_one();
        let standby =
            standby::orders_for(&self.master, &node).map(|orders| orders.encode_to_vec()).unwrap_or_default();
        Ok(Response::new(v1::HeartbeatResponse { acknowledged: true, standby }))
    }

    async fn submit_operation(&self, request: Request<SubmitOperationRequest>) -> Reply<Operation> {
        let by = access::caller(&request)?;
        let begun = requests::submit(&self.master, request.into_inner(), &by).await?;
        Ok(Response::new(shown::operation(&self.master, &by, begun)))
    }

    async fn plan_operation(&self, request: Request<SubmitOperationRequest>) -> Reply<v1::Plan> {
        let by = access::caller(&request)?;
        let plan = requests::plan(&self.master, request.into_inner(), &by).await?;
        Ok(Response::new(shown::plan(&self.master, &by.scope, plan)))
    }

    async fn cancel_operation(&self, request: Request<v1::CancelOperationRequest>) -> Reply<Operation> {
        let (by, service) =
            (access::caller_of(&request, &request.get_ref().service)?, request.get_ref().service.parse()?);
        let cancel = |fleet: &Fleet| machine::cancel(fleet, &service, &by.name, Timestamp::now());
        let operation = self.master.commit_or_defer(cancel, |_, writes, _| writes).await?;
        Ok(Response::new(shown::operation(&self.master, &by, operation)))
    }

    async fn list_definitions(
        &self,
        request: Request<v1::ListDefinitionsRequest>,
    ) -> Reply<v1::ListDefinitionsResponse> {
        pool::until_all_tried(&self.master).await;
        let (scope, mut definitions) =
            (access::scope(&request)?, self.master.read(Fleet::stored_definitions));
        definitions.retain(|definition| scope.has(&definition.service));
        Ok(Response::new(v1::ListDefinitionsResponse { definitions }))
    }

    async fn get_definition(&self, request: Request<v1::GetDefinitionRequest>) -> Reply<v1::Definition> {
        access::caller_of(&request, &request.get_ref().service)?;
        let found = operations::history::get(
            &self.master,
            &request.get_ref().service.parse()?,
            request.get_ref().revision,
        )
        .await?;
        Ok(Response::new(v1::Definition { spec: Some((&*found.spec).into()), revision: found.number }))
    }

    async fn get_history(&self, request: Request<v1::HistoryRequest>) -> Reply<v1::History> {
        access::caller_of(&request, &request.get_ref().service)?;
        Ok(Response::new(operations::history::list(&self.master, &request.get_ref().service.parse()?).await?))
    }

    async fn purge(&self, request: Request<v1::PurgeRequest>) -> Reply<v1::PurgeResponse> {
        let by = access::caller(&request)?;
        let master = self.master.clone();
        detached(async move { Ok(Response::new(purge::run(&master, &by, request.into_inner()).await?)) })
            .await
    }

    async fn set_secret(&self, request: Request<v1::SetSecretRequest>) -> Reply<v1::SecretInfo> {
        let by = access::caller(&request)?;
        let v1::SetSecretRequest { name, value } = request.into_inner();
        Ok(Response::new(secrets::set(&self.master, &by, name.parse()?, value).await?))
    }

    async fn list_secrets(&self, request: Request<v1::ListSecretsRequest>) -> Reply<v1::ListSecretsResponse> {
        let caller = access::caller(&request)?;
        Ok(Response::new(v1::ListSecretsResponse {
            secrets: self.master.read(|fleet| secrets::list(fleet, &caller)),
        }))
    }

    async fn remove_secret(
        &self,
        request: Request<v1::RemoveSecretRequest>,
    ) -> Reply<v1::RemoveSecretResponse> {
        let by = access::caller(&request)?;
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

    async fn label_node(&self, request: Request<v1::LabelNodeRequest>) -> Reply<v1::NodeInfo> {
        let (by, v1::LabelNodeRequest { node, labels }) = (access::caller(&request)?.name, request.get_ref());
        let name = node.parse()?;
        self.master
            .commit(|fleet| {
                Ok(((), crate::plan::labels::change(fleet, &name, labels, &by, Timestamp::now())?))
            })
            .await?;
        Ok(Response::new(self.master.read(|fleet| fleet.node(&name).map(|node| fleet.node_info(node)))?))
    }

    async fn drain_node(&self, request: Request<v1::DrainRequest>) -> Reply<Operation> {
        let by = access::caller(&request)?.name;
        let (wish, closes_node) = (drain_of(request.get_ref())?, !request.get_ref().keep_open);
        requests::prepare_drain(&self.master, &wish).await;
        Ok(Response::new(
            self.master.commit(|fleet| drain::begin(fleet, wish, closes_node, &by, Timestamp::now())).await?,
        ))
    }

    async fn plan_drain(&self, request: Request<v1::DrainRequest>) -> Reply<v1::DrainPlan> {
        let wish = drain_of(request.get_ref())?;
        requests::prepare_drain(&self.master, &wish).await;
        Ok(Response::new(v1::DrainPlan {
            moves: self.master.read(|fleet| drain::preview(fleet, &wish, Timestamp::now()))?,
        }))
    }

    async fn follow_operation(
        &self,
        request: Request<v1::FollowOperationRequest>,
    ) -> Reply<Self::FollowOperationStream> {
        let (master, caller, id) = (self.master.clone(), access::caller(&request)?, request.get_ref().id);
        Ok(Response::new(stream(async move |feed| {
            let send = async |operation: Operation| {
                caller.scope.check(&operation.service)?;
                feed.send(shown::operation(&master, &caller, operation)).await
            };
            send(operations::follow(&master, id, |operation| send(operation).map(|sent| sent.is_ok())).await?)
                .await
        })))
    }

    async fn watch_fleet(&self, request: Request<v1::WatchFleetRequest>) -> Reply<Self::WatchFleetStream> {
        let (master, caller) = (self.master.clone(), access::caller(&request)?);
        Ok(Response::new(stream(async move |feed| watch::fleet(&master, &caller, &feed).await)))
    }

    async fn logs(&self, request: Request<v1::LogsRequest>) -> Reply<Self::LogsStream> {
        access::caller_of(&request, &request.get_ref().service)?;
        let master = self.master.clone();
        Ok(Response::new(stream(async move |feed| exec::logs(&master, request.into_inner(), &feed).await)))
    }
}
