//! The connection to the master, and how its calls fail.

use std::time::Duration;

use jiff::Timestamp;
use mcp_proto::{
    dial::{self, Address, Bearer, Connection},
    files,
    masters::{ELECTION_PATIENCE, Masters},
    names::{NodeName, ServiceName, or_empty},
    user_token,
    v1::{
        self, change_route_request, mcp_container_service_client::McpContainerServiceClient,
        mcp_history_service_client::McpHistoryServiceClient,
        mcp_master_service_client::McpMasterServiceClient,
    },
};
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use super::{Backend, Begun, Client, Error, FleetWatch, Place, Result};
use crate::model::fleet::{Change, Fleet, Rows};

const RENEWAL_PATIENCE: Duration = Duration::from_secs(2);
const AGAIN_AFTER: Duration = Duration::from_millis(100);

impl Client {
    fn unreachable(&self, why: String) -> Error {
        Error::Unreachable { address: self.config().place(), why }
    }

    /// The connection to the master, and the address that it is to.
    pub(crate) async fn link(&self) -> Result<(Connection, Address)> {
        let master = &self.config().master;
        if !self.has_master() {
            return Err(Error::refused(
                Code::Unimplemented,
                "only the master can do this, and it is bypassed",
            ));
        }
        let mut shared = self.0.connection.lock().await;
        if let Some(link) = shared.clone() {
            return Ok(link);
        }
        let (roots, token) = self.credentials()?;
        let is_due = user_token::is_due_for_renewal(&token, Timestamp::now());
        let configured = dial::in_order(master.address.iter().chain(&master.addresses));
        let tunnel = |name: Option<&NodeName>| self.config().tunnel(name);
        let dialled = self.known_masters().dial(configured, roots, tunnel, Bearer::of(token)).await;
        let link = dialled.map_err(|error| self.unreachable(format!("{error:#}")))?;
        if is_due {
            // The old token is still good, and the next connection tries again.
            let _ = timeout(RENEWAL_PATIENCE, self.renew_token(link.0.clone())).await;
        }
        Ok(shared.insert(link).clone())
    }

    async fn renew_token(&self, connection: Connection) -> anyhow::Result<()> {
        let renewed = McpMasterServiceClient::new(connection).renew_token(v1::RenewTokenRequest {}).await?;
        let file = self.config().token_path().canonicalize()?;
        files::write_atomically(&file, renewed.into_inner().token, files::PRIVATE)
    }

    /// After a failure of the link or the token, the next call reads the files and dials anew.
    pub(crate) fn failed(&self, status: Status) -> Error {
        let is_link = dial::is_link_failure(&status);
        if (is_link || status.code() == Code::Unauthenticated)
            && let Ok(mut connection) = self.0.connection.try_lock()
        {
            *connection = None;
        }
        if is_link { self.unreachable(dial::describe(&status)) } else { Error::of_status(&status) }
    }

    pub(crate) fn hung_up(&self) -> Error {
        self.unreachable("it hung up".into())
    }

    /// Makes one call on the master.
    pub(crate) async fn call<T, F>(
        &self,
        call: impl FnOnce(McpMasterServiceClient<Connection>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = std::result::Result<tonic::Response<T>, Status>>,
    {
        self.answer(call(McpMasterServiceClient::new(self.link().await?.0)).await)
    }

    pub(crate) fn answer<T>(&self, reply: std::result::Result<tonic::Response<T>, Status>) -> Result<T> {
        let reply = reply.map_err(|status| self.failed(status))?;
        self.remember_masters(&Masters::in_answer(reply.metadata()));
        Ok(reply.into_inner())
    }

    /// Among several masters, makes a call again if its leader was lost before it answered. It must be one that can
    /// be made twice.
    pub(crate) async fn call_until_answered<T, F>(
        &self,
        call: impl Fn(McpMasterServiceClient<Connection>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = std::result::Result<tonic::Response<T>, Status>>,
    {
        self.link().await?;
        let mut lost_since = None;
        loop {
            match self.call(&call).await {
                Err(Error::Unreachable { .. })
                    if !self.known_masters().0.is_empty()
                        && lost_since.get_or_insert_with(Instant::now).elapsed() < ELECTION_PATIENCE =>
                {
                    sleep(AGAIN_AFTER).await;
                }
                settled => return settled,
            }
        }
    }
}

pub struct Master<'a>(pub &'a Client);

#[tonic::async_trait]
impl<'a> Backend<'a> for Master<'a> {
    fn name(&self) -> &'static str {
        "the master"
    }

    async fn way_to(&self, _: &NodeName) -> Result<Connection> {
        Ok(self.0.link().await?.0)
    }

    fn failed_on(&self, _: &NodeName, status: Status) -> Error {
        self.0.failed(status)
    }

    async fn watch_fleet(&self) -> Result<Box<dyn FleetWatch>> {
        let (_, address) = self.0.link().await?;
        let updates =
            self.0.call(async move |mut master| master.watch_fleet(v1::WatchFleetRequest {}).await).await?;
        Ok(Box::new(MasterWatch { client: self.0.clone(), address, updates }))
    }

    async fn choose_node(&self, _: &ServiceName, _: Option<&NodeName>) -> Result<Option<NodeName>> {
        Ok(None)
    }

    async fn begin(&self, request: v1::SubmitOperationRequest) -> Result<Begun<'a>> {
        let request =
            &v1::SubmitOperationRequest { request_id: format!("{:032x}", fastrand::u128(..)), ..request };
        self.0.link().await?;
        let submit = |mut master: McpMasterServiceClient<_>| async move {
            master.submit_operation(request.clone()).await
        };
        self.0.call_until_answered(submit).await.map(Begun::Stored).map_err(|error| match error {
            Error::Unreachable { address, why } => Error::Unreachable {
                address,
                why: format!("{why}; `mcp events` will show whether it was accepted"),
            },
            refused => refused,
        })
    }

    async fn stored_definitions(&self) -> Result<Vec<v1::StoredDefinition>> {
        self.0.stored_definitions().await
    }

    async fn definition(&self, request: v1::GetDefinitionRequest) -> Result<v1::Definition> {
        self.0.call(async move |mut master| master.get_definition(request).await).await
    }

    async fn purge(&self, request: v1::PurgeRequest) -> Result<v1::PurgeResponse> {
        self.0.call(async move |mut master| master.purge(request).await).await
    }

    async fn logs(&self, request: v1::LogsRequest) -> Result<Streaming<v1::LogBatch>> {
        self.0.call(async move |mut master| master.logs(request).await).await
    }

    async fn exec(
        &self,
        place: Place,
        _: &v1::ExecStart,
        inputs: ReceiverStream<v1::ExecInput>,
    ) -> Result<Streaming<v1::ExecOutput>> {
        match place {
            Place::RunningInstance => self.0.call(async move |mut master| master.exec(inputs).await).await,
            Place::NewInstance => self.0.call(async move |mut master| master.run(inputs).await).await,
        }
    }

    async fn figures(&self, request: v1::FiguresRequest) -> Result<v1::Figures> {
        let answer = McpHistoryServiceClient::new(self.0.link().await?.0).get_figures(request).await;
        Ok(answer.map_err(|status| self.0.failed(status))?.into_inner())
    }

    async fn requests(&self, request: v1::ListRequestsRequest) -> Result<v1::RequestList> {
        let answer = McpHistoryServiceClient::new(self.0.link().await?.0).list_requests(request).await;
        Ok(answer.map_err(|status| self.0.failed(status))?.into_inner())
    }

    async fn orphans(&self) -> Result<v1::ListOrphansResponse> {
        let answer = McpContainerServiceClient::new(self.0.link().await?.0)
            .list_orphans(v1::ListOrphansRequest {})
            .await;
        Ok(answer.map_err(|status| self.0.failed(status))?.into_inner())
    }

    async fn change_route(
        &self,
        node: Option<&NodeName>,
        change: change_route_request::Change,
    ) -> Result<String> {
        let request = v1::ChangeRouteRequest { node: or_empty(node), change: Some(change) };
        Ok(self.0.call(async move |mut master| master.change_route(request).await).await?.node)
    }

    async fn proxy_routes(&self, node: &NodeName) -> Result<v1::ListProxyRoutesResponse> {
        let request = v1::ListProxyRoutesRequest { node: node.to_string() };
        self.0.call(async move |mut master| master.list_proxy_routes(request).await).await
    }

    async fn dns_records(&self) -> Result<v1::ListDnsRecordsResponse> {
        self.0.call(async move |mut master| master.list_dns_records(v1::ListDnsRecordsRequest {}).await).await
    }
}

struct MasterWatch {
    client: Client,
    address: Address,
    updates: Streaming<v1::FleetUpdate>,
}

impl MasterWatch {
    async fn receive(&mut self) -> Result<v1::FleetUpdate> {
        self.updates
            .message()
            .await
            .map_err(|status| self.client.failed(status))?
            .ok_or_else(|| self.client.hung_up())
    }
}

#[tonic::async_trait]
impl FleetWatch for MasterWatch {
    async fn next(&mut self) -> Result<Change> {
        let mut update = self.receive().await?;
        let Some(start) = update.snapshot_start.take() else { return Ok(Change::Rows(update.into())) };
        self.client.remember_nodes(&update.nodes, start.revoked_nodes.clone().into_iter().collect());
        let is_first = self.client.config().master.address.as_ref() == Some(&self.address);
        let fallback =
            Some(self.address.clone()).filter(|_| !is_first && self.client.known_masters().0.is_empty());
        let mut fleet = Fleet { fallback, ..Fleet::starting(&start) };
        let mut services = Vec::new();
        loop {
            let (is_last, mut rows) = (update.snapshot_end, Rows::from(update));
            services.extend(rows.services.drain(..).map(|service| (service.name.clone(), service)));
            fleet.apply(Change::Rows(rows));
            if is_last {
                // A map that is made at once has no half-empty nodes.
                fleet.services = services.into_iter().collect();
                return Ok(Change::Snapshot(Box::new(fleet)));
            }
            update = self.receive().await?;
        }
    }
}
