//! Talking to the agents when there is no master.

use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_proto::{
    dial::{self, Address, Bearer, Connection, Peer},
    names::{NodeName, ServiceName, or_empty},
    node::{NodeEntry, NodeStatus},
    traffic::Answer,
    user_token,
    v1::{
        self, Effect, Operation, OperationKind, Outcome, Step, SubmitOperationRequest,
        change_route_request::Change as RouteChange, mcp_agent_service_client::McpAgentServiceClient,
        mcp_container_service_client::McpContainerServiceClient,
        mcp_history_service_client::McpHistoryServiceClient,
    },
};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use super::{Backend, Begun, FleetWatch};
use crate::{Client, Error, Result};

impl Client {
    /// For a node's answer, so that one which is down holds up no other.
    fn patience(&self) -> Duration {
        self.config().tunnel(None).map_or(Duration::from_secs(2), |tunnel| tunnel.patience())
    }
}

pub(super) type Agent = McpAgentServiceClient<Connection>;

pub(super) fn agent_on(connection: Connection) -> Agent {
    Agent::new(connection).max_decoding_message_size(64 << 20)
}

pub(super) fn from_agent(node: &NodeName, status: Status) -> Error {
    match dial::is_link_failure(&status) {
        true => Error::refused(status.code(), format!("{node}: {}", dial::describe(&status))),
        false => Error::of_status(&status),
    }
}

impl Client {
    pub(super) async fn dial_node(&self, entry: &NodeEntry) -> Result<(Connection, Address)> {
        let ((roots, token), node) = (self.credentials()?, entry.name.clone());
        user_token::for_agent(&token, &node)?;
        // Made for each call, since a console outlives any one proof.
        let bearer = Bearer::minted_by(move || user_token::for_agent(&token, &node));
        let dialled = Peer::node(&entry.name, entry.all_addresses(), roots, self.revoked_nodes())
            .through(self.config().tunnel(Some(&entry.name)))
            .dial(bearer)
            .await;
        Ok(dialled.with_context(|| format!("cannot reach {} at {}", entry.name, entry.address))?)
    }

    /// Makes one call on the node's agent.
    async fn call_agent<T, F>(&self, node: &NodeName, call: impl FnOnce(Agent) -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<tonic::Response<T>, Status>>,
    {
        let answer = call(agent_on(self.node_link(node).await?)).await;
        answer.map(tonic::Response::into_inner).map_err(|status| from_agent(node, status))
    }

    async fn node_link(&self, node: &NodeName) -> Result<Connection> {
        let entry = self.known_nodes(Some(node))?.pop().context("no such node")?;
        Ok(self.dial_node(&entry).await?.0)
    }

    /// The one that has the service, else the one that is named for it, else the only one there is.
    async fn node_for(&self, service: &str, pinned: &str) -> Result<NodeName> {
        if let Some(node) = &self.config().only_node {
            return Ok(node.clone());
        }
        let fleet = self.fleet().await?;
        let placed = Vec::from_iter(
            fleet.services.get(service).into_iter().flat_map(|it| &it.placements).map(|it| it.node.clone()),
        );
        let only = fleet.nodes.keys().next().filter(|_| fleet.nodes.len() == 1).cloned();
        let message = match &placed[..] {
            [node] => return Ok(node.clone()),
            [] => match pinned.parse().ok().or(only) {
                Some(node) => return Ok(node),
                None => format!("no node that answers has {service}; name one with -n NODE"),
            },
            _ => format!("{service} is on several nodes; name one with -n NODE"),
        };
        Err(Error::refused(Code::FailedPrecondition, message))
    }
}

pub struct Agents<'a>(pub &'a Client);

impl Agents<'_> {
    /// The node that the request names, if it does, else the service's.
    async fn node(&self, named: &str, service: &str) -> Result<NodeName> {
        match named.parse() {
            Ok(node) => Ok(node),
            Err(_) => self.0.node_for(service, "").await,
        }
    }

    /// Makes a short call on each node, or on that one. A node that does not answer holds up no other.
    async fn ask_each<T, F>(
        &self,
        only: Option<NodeName>,
        call: impl Fn(Connection) -> F,
    ) -> Result<Vec<Answer<T>>>
    where
        F: Future<Output = std::result::Result<tonic::Response<T>, Status>>,
    {
        let nodes = self.0.known_nodes(only.as_ref().or(self.0.config().only_node.as_ref()))?;
        let patience = self.0.patience();
        let ask = async |entry: &NodeEntry| {
            let answer = call(self.0.dial_node(entry).await?.0).await;
            Ok::<_, Error>(answer.map_err(|status| from_agent(&entry.name, status))?.into_inner())
        };
        let answers = join_all(nodes.iter().map(|entry| timeout(patience, ask(entry)))).await.into_iter();
        let answers = answers.map(|it| {
            it.map_or_else(
                |_| Err(format!("no answer within {} s", patience.as_secs())),
                |it| it.map_err(|error| error.to_string()),
            )
        });
        Ok(nodes.iter().map(|entry| entry.name.clone()).zip(answers).collect())
    }
}

async fn change(
    mut agent: Agent,
    request: SubmitOperationRequest,
) -> std::result::Result<Vec<v1::ComponentResult>, Status> {
    let kind = request.kind();
    let SubmitOperationRequest { service: name, component, spec, pull, containers, .. } = request;
    Ok(match kind {
        OperationKind::Deploy | OperationKind::Adopt => {
            agent
                .deploy(v1::DeployRequest { service: spec, component, pull, containers })
                .await?
                .into_inner()
                .results
        }
        OperationKind::Undeploy => {
            agent.undeploy_service(v1::UndeployServiceRequest { name }).await?.into_inner().results
        }
        OperationKind::Stop => {
            agent.stop_service(v1::StopServiceRequest { name, component }).await?.into_inner().results
        }
        OperationKind::Start => {
            agent.start_service(v1::StartServiceRequest { name, component }).await?.into_inner().results
        }
        OperationKind::Restart => {
            agent.restart_service(v1::RestartServiceRequest { name, component }).await?.into_inner().results
        }
        _ => {
            return Err(Status::unimplemented(format!(
                "only the master can do a {kind}, and it is bypassed"
            )));
        }
    })
}

/// The operation, ended as the agent's results say.
fn ended(mut operation: Operation, results: Vec<v1::ComponentResult>) -> Operation {
    let failure = results.into_iter().find(|result| !result.success);
    operation.set_outcome(if failure.is_some() { Outcome::Failed } else { Outcome::Ok });
    operation.set_effect(failure.as_ref().map_or(Effect::Applied, |it| it.effect()));
    (operation.error, operation.finished_at) =
        (or_empty(failure.map(|it| it.error)), Timestamp::now().to_string());
    operation.record(Step::new(operation.kind(), None, operation.outcome(), &operation.error));
    operation
}

#[tonic::async_trait]
impl<'a> Backend<'a> for Agents<'a> {
    fn name(&self) -> &'static str {
        "the node"
    }

    async fn way_to(&self, node: &NodeName) -> Result<Connection> {
        self.0.node_link(node).await
    }

    fn failed_on(&self, node: &NodeName, status: Status) -> Error {
        from_agent(node, status)
    }

    async fn watch_fleet(&self) -> Result<Box<dyn FleetWatch>> {
        Ok(Box::new(self.0.watch_directly()?))
    }

    async fn choose_node(
        &self,
        service: &ServiceName,
        pinned: Option<&NodeName>,
    ) -> Result<Option<NodeName>> {
        self.0.node_for(service.as_str(), &or_empty(pinned)).await.map(Some)
    }

    async fn begin(&self, request: SubmitOperationRequest) -> Result<Begun<'a>> {
        if request.kind() == OperationKind::Deploy && request.spec.is_none() {
            return Err(Error::refused(Code::NotFound, "with no master there is no stored revision"));
        }
        let node = match request.node.parse() {
            Ok(named) => named,
            Err(_) => {
                self.0.node_for(&request.service, request.spec.as_ref().map_or("", |spec| &spec.node)).await?
            }
        };
        let agent = agent_on(self.0.node_link(&node).await?);
        let operation = Operation {
            kind: request.kind,
            service: request.service.clone(),
            component: request.component.clone(),
            node: node.to_string(),
            nodes: vec![node.to_string()],
            started_at: Timestamp::now().to_string(),
            outcome: Outcome::Running.into(),
            ..Operation::default()
        };
        let begun = operation.clone();
        let end = async move {
            Ok(ended(operation, change(agent, request).await.map_err(|status| from_agent(&node, status))?))
        };
        Ok(Begun::Awaited(begun, Box::pin(end)))
    }

    async fn stored_definitions(&self) -> Result<Vec<v1::StoredDefinition>> {
        Ok(Vec::new())
    }

    async fn definition(&self, request: v1::GetDefinitionRequest) -> Result<v1::Definition> {
        let node = self.node("", &request.service).await?;
        self.0.call_agent(&node, async move |mut agent| agent.get_definition(request).await).await
    }

    async fn purge(&self, request: v1::PurgeRequest) -> Result<v1::PurgeResponse> {
        let node = self.node("", &request.service).await?;
        self.0.call_agent(&node, async move |mut agent| agent.purge(request).await).await
    }

    async fn logs(&self, request: v1::LogsRequest) -> Result<Streaming<v1::LogBatch>> {
        let node = self.node(&request.node, &request.service).await?;
        self.0.call_agent(&node, async move |mut agent| agent.logs(request).await).await
    }

    async fn exec(
        &self,
        place: super::Place,
        start: &v1::ExecStart,
        inputs: ReceiverStream<v1::ExecInput>,
    ) -> Result<Streaming<v1::ExecOutput>> {
        let node = self.node(&start.node, &start.service).await?;
        match place {
            super::Place::RunningInstance => {
                self.0.call_agent(&node, async move |mut agent| agent.exec(inputs).await).await
            }
            super::Place::NewInstance => {
                self.0.call_agent(&node, async move |mut agent| agent.run(inputs).await).await
            }
        }
    }

    async fn figures(&self, request: v1::FiguresRequest) -> Result<v1::Figures> {
        let request = &v1::FiguresRequest { now: Timestamp::now().as_second(), ..request };
        let get = |link| async { McpHistoryServiceClient::new(link).get_figures(request.clone()).await };
        Ok(v1::Figures::merge(self.ask_each(request.node.parse().ok(), get).await?))
    }

    async fn requests(&self, request: v1::ListRequestsRequest) -> Result<v1::RequestList> {
        let list = |link| async { McpHistoryServiceClient::new(link).list_requests(request.clone()).await };
        Ok(v1::RequestList::merge(self.ask_each(None, list).await?))
    }

    async fn orphans(&self) -> Result<v1::ListOrphansResponse> {
        let list = |link| async {
            McpContainerServiceClient::new(link).list_orphans(v1::ListOrphansRequest {}).await
        };
        let mut all = v1::ListOrphansResponse::default();
        for (node, answer) in self.ask_each(None, list).await? {
            match answer {
                Ok(answer) => {
                    all.orphans.extend(answer.orphans);
                    all.problems.extend(answer.problems);
                }
                Err(why) => drop(all.problems.insert(node.to_string(), why)),
            }
        }
        Ok(all)
    }

    async fn change_route(&self, node: Option<&NodeName>, change: RouteChange) -> Result<String> {
        let node = node.context("with no master, name the node with -n NODE")?;
        let mut agent = agent_on(self.0.node_link(node).await?);
        let changed = match change {
            RouteChange::AddProxyRoute(route) => agent.add_proxy_route(route).await.map(drop),
            RouteChange::RemoveProxyRoute(route) => agent.remove_proxy_route(route).await.map(drop),
            RouteChange::SetupEdgeRoute(route) => agent.setup_edge_route(route).await.map(drop),
            RouteChange::RemoveEdgeRoute(route) => agent.remove_edge_route(route).await.map(drop),
        };
        changed.map(|()| node.to_string()).map_err(|status| from_agent(node, status))
    }

    async fn proxy_routes(&self, node: &NodeName) -> Result<v1::ListProxyRoutesResponse> {
        let request = v1::ListProxyRoutesRequest { node: node.to_string() };
        self.0.call_agent(node, async move |mut agent| agent.list_proxy_routes(request).await).await
    }

    async fn dns_records(&self) -> Result<v1::ListDnsRecordsResponse> {
        let mut nodes = self.0.fleet().await?.nodes.into_values();
        let node = nodes.find(|node| node.status == NodeStatus::Healthy).context("no node answers")?.name;
        self.0
            .call_agent(&node, async |mut agent| agent.list_dns_records(v1::ListDnsRecordsRequest {}).await)
            .await
    }
}
