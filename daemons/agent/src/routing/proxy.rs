//! Calls to the node's proxy, over its unix socket.

use std::{convert::Infallible, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use hyper_util::rt::TokioIo;
use mcp_proto::{
    dial,
    internal::{
        DrainRequest, GetStatusRequest, HoldRequest, Holding, ProxyStatus, TakeCountsRequest, TakenCounts,
        proxy_client::ProxyClient,
    },
    store::ProxyTable,
    v1::{ListRequestsRequest, RequestList},
};
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};

const PATIENCE: Duration = Duration::from_secs(5);
const LARGEST_STATUS: usize = 64 << 20;

pub struct Proxy {
    socket: PathBuf,
}

impl Proxy {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    /// A connection for each call: they are rare, and one that is kept would fail once after a restart.
    fn client(&self, patience: Duration) -> ProxyClient<Channel> {
        let socket = self.socket.clone();
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { mcp_chassis::sockets::connect_unix(&socket).await.map(TokioIo::new) }
        });
        let endpoint = Endpoint::from_static("http://proxy")
            .timeout(patience)
            .http2_keep_alive_interval(dial::PING_INTERVAL)
            .keep_alive_timeout(dial::PING_TIMEOUT);
        ProxyClient::new(endpoint.connect_with_connector_lazy(connector))
            .max_decoding_message_size(LARGEST_STATUS)
    }

    fn explain(&self, status: Status) -> anyhow::Error {
        if dial::is_link_failure(&status) {
            return anyhow!("mcp-proxy does not answer on {}; start it", self.socket.display());
        }
        anyhow!("the proxy refused: {}", dial::describe(&status))
    }

    /// A call that finds a proxy handing over is answered by its successor.
    async fn twice<T>(&self, call: impl Fn(ProxyClient<Channel>) -> T) -> Result<ProxyStatus>
    where
        T: Future<Output = Result<tonic::Response<ProxyStatus>, Status>>,
    {
        let answer = match call(self.client(PATIENCE)).await {
            Err(status) if status.code() == tonic::Code::Unavailable => call(self.client(PATIENCE)).await,
            answer => answer,
        };
        Ok(answer.map_err(|status| self.explain(status))?.into_inner())
    }

    pub async fn set_table(&self, table: ProxyTable) -> Result<ProxyStatus> {
        let table = &table;
        self.twice(|mut client| async move { client.set_table(table.clone()).await }).await
    }

    /// They wait for as long as what this returns is kept, within `seconds`.
    pub async fn hold_requests(&self, request: HoldRequest) -> Result<tonic::Streaming<Holding>> {
        let answered = async {
            let mut holding = self.client(PATIENCE).hold_requests(request).await?.into_inner();
            holding.message().await.map(|_| holding)
        };
        answered.await.map_err(|status| self.explain(status))
    }

    pub async fn drain(&self, backends: Vec<String>, patience: Duration) -> Result<u32> {
        let request =
            DrainRequest { backends, patience_millis: patience.as_millis().try_into().unwrap_or(u32::MAX) };
        let drained = self.client(patience + PATIENCE).drain(request).await;
        Ok(drained.map_err(|status| self.explain(status))?.into_inner().unfinished)
    }

    pub async fn status(&self) -> Result<ProxyStatus> {
        self.twice(|mut client| async move { client.get_status(GetStatusRequest {}).await }).await
    }

    pub async fn take_counts(&self) -> Result<TakenCounts> {
        let taken = self.client(PATIENCE).take_counts(TakeCountsRequest {}).await;
        Ok(taken.map_err(|status| self.explain(status))?.into_inner())
    }

    pub async fn list_requests(&self, request: ListRequestsRequest) -> Result<RequestList> {
        let listed = self.client(PATIENCE).list_requests(request).await;
        Ok(listed.map_err(|status| self.explain(status))?.into_inner())
    }

    pub async fn watch(&self, on_status: impl Fn(ProxyStatus)) -> Result<Infallible> {
        let opened = self.client(PATIENCE).watch_status(GetStatusRequest {}).await;
        let mut statuses = opened.map_err(|status| self.explain(status))?.into_inner();
        loop {
            on_status(
                statuses
                    .message()
                    .await
                    .map_err(|status| self.explain(status))?
                    .context("the proxy hung up")?,
            );
        }
    }
}
