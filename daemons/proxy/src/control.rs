//! The control service. Whoever can open its socket is the agent.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use mcp_chassis::{
    database::lock,
    stream::{Reply, Stream, stream},
};
use mcp_proto::{
    dial::Address,
    internal::{
        DrainRequest, DrainResponse, GetStatusRequest, HoldRequest, Holding, ProxyStatus, RouteCounts,
        TakeCountsRequest, TakenCounts,
        proxy_server::{Proxy, ProxyServer},
    },
    store::ProxyTable,
    v1::{ListRequestsRequest, RequestList},
};
use tokio::{
    net::UnixListener,
    sync::{mpsc, oneshot, watch},
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};

use crate::{client::Shared, reload::Call, requests};

/// A table repeats its authorities for each route, so it may outgrow an ordinary message.
const LARGEST_TABLE: usize = 32 << 20;

pub async fn serve(
    socket: UnixListener,
    calls: mpsc::Sender<Call>,
    changes: watch::Receiver<ProxyStatus>,
    shared: Arc<Shared>,
) -> Result<(), tonic::transport::Error> {
    let control = Control { calls, changes, shared, last_taken: Arc::new(Instant::now().into()) };
    let service = ProxyServer::new(control).max_decoding_message_size(LARGEST_TABLE);
    Server::builder().serve_with_incoming(service, UnixListenerStream::new(socket)).await
}

#[derive(Clone)]
struct Control {
    calls: mpsc::Sender<Call>,
    changes: watch::Receiver<ProxyStatus>,
    shared: Arc<Shared>,
    /// When the counts were.
    last_taken: Arc<Mutex<Instant>>,
}

impl Control {
    async fn call(&self, table: Option<ProxyTable>) -> Result<ProxyStatus, Status> {
        let stopping = || Status::unavailable("the proxy is stopping");
        let (reply, status) = oneshot::channel();
        self.calls.send(Call { table, reply }).await.map_err(|_| stopping())?;
        status.await.map_err(|_| stopping())
    }
}

#[tonic::async_trait]
impl Proxy for Control {
    type WatchStatusStream = Stream<ProxyStatus>;
    type HoldRequestsStream = Stream<Holding>;

    async fn hold_requests(&self, request: Request<HoldRequest>) -> Reply<Self::HoldRequestsStream> {
        let (HoldRequest { service, seconds }, shared) = (request.into_inner(), self.shared.clone());
        Ok(Response::new(stream(|feed| async move {
            let _pause = shared.pauses.begin(service);
            feed.send(Holding {}).await?;
            tokio::time::sleep(Duration::from_secs(seconds.into())).await;
            Ok(())
        })))
    }

    async fn set_table(&self, request: Request<ProxyTable>) -> Reply<ProxyStatus> {
        self.call(Some(request.into_inner())).await.map(Response::new)
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Reply<DrainResponse> {
        let DrainRequest { backends, patience_millis } = request.into_inner();
        let addresses: Result<Vec<Address>, _> = backends.iter().map(|text| text.parse()).collect();
        let addresses = addresses.map_err(|error| Status::invalid_argument(error.to_string()))?;
        let unfinished =
            self.shared.roster.drain(&addresses, Duration::from_millis(patience_millis.into())).await;
        Ok(Response::new(DrainResponse { unfinished: unfinished.try_into().unwrap_or(u32::MAX) }))
    }

    async fn take_counts(&self, _: Request<TakeCountsRequest>) -> Reply<TakenCounts> {
        let millis =
            std::mem::replace(&mut *lock(&self.last_taken), Instant::now()).elapsed().as_millis() as u64;
        let table = self.shared.table.load();
        let routes = table.listeners().flat_map(|(_, listener)| listener.named_routes()).filter_map(
            |(name, route)| {
                Some(RouteCounts {
                    counts: Some(route.requests.take_counts()?),
                    service: route.service().into(),
                    hostname: name.into(),
                })
            },
        );
        Ok(Response::new(TakenCounts { routes: routes.collect(), millis }))
    }

    async fn list_requests(&self, request: Request<ListRequestsRequest>) -> Reply<RequestList> {
        let (ListRequestsRequest { service, errors, cursors }, until) =
            (request.into_inner(), requests::last_number());
        let (table, mut list) = (self.shared.table.load(), requests::empty_list(until));
        for (name, route) in table.listeners().flat_map(|(_, listener)| listener.named_routes()) {
            if route.service() == service {
                route.requests.list(name, errors, cursors.get("").copied(), until, &mut list);
            }
        }
        Ok(Response::new(list.tidied()))
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Reply<ProxyStatus> {
        self.call(None).await.map(Response::new)
    }

    async fn watch_status(&self, _: Request<GetStatusRequest>) -> Reply<Self::WatchStatusStream> {
        let mut control = self.clone();
        control.changes.mark_changed();
        Ok(Response::new(stream(|feed| async move {
            while control.changes.changed().await.is_ok() {
                feed.send(control.call(None).await?).await?;
            }
            Ok(())
        })))
    }
}
