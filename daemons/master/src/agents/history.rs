//! Asking the nodes for the figures and requests that they keep.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_chassis::stream::Reply;
use mcp_proto::{
    dial::Connection,
    names::{NodeName, ServiceName},
    traffic::Answer,
    v1::{
        Figures, FiguresRequest, ListRequestsRequest, RequestList,
        mcp_history_service_client::McpHistoryServiceClient,
    },
};
use tokio::time::timeout;

use super::pool;
use crate::{model::fleet::Fleet, state::Master};

const PATIENCE: Duration = Duration::from_secs(2);

/// Those whose proxies have a route of the service.
pub fn serving(fleet: &Fleet, service: &ServiceName) -> BTreeSet<NodeName> {
    let nodes = fleet
        .nodes
        .values()
        .filter(|node| node.routing.routes.iter().any(|it| it.service == service.as_str()));
    nodes.map(|node| node.record.name.clone()).collect()
}

async fn ask<T, F>(
    master: &Master,
    nodes: BTreeSet<NodeName>,
    call: impl Fn(McpHistoryServiceClient<Connection>) -> F,
) -> Vec<Answer<T>>
where
    F: Future<Output = Reply<T>>,
{
    let ask_one = |node: NodeName| {
        let called =
            pool::connection(master, &node).map(|connection| call(McpHistoryServiceClient::new(connection)));
        async move {
            let answer = match timeout(PATIENCE, async { called?.await }).await {
                Ok(answer) => {
                    answer.map(|it| it.into_inner()).map_err(|status| pool::describe(&node, &status))
                }
                Err(_) => Err(format!("{node} did not answer within 2 s")),
            };
            (node, answer)
        }
    };
    join_all(nodes.into_iter().map(ask_one)).await
}

pub async fn figures(master: &Master, nodes: BTreeSet<NodeName>, mut request: FiguresRequest) -> Figures {
    if request.now == 0 {
        request.now = Timestamp::now().as_second();
    }
    let call = |mut agent: McpHistoryServiceClient<_>| {
        let request = request.clone();
        async move { agent.get_figures(request).await }
    };
    Figures::merge(ask(master, nodes, call).await)
}

pub async fn requests(
    master: &Master,
    nodes: BTreeSet<NodeName>,
    request: ListRequestsRequest,
) -> RequestList {
    let call = |mut agent: McpHistoryServiceClient<_>| {
        let request = request.clone();
        async move { agent.list_requests(request).await }
    };
    RequestList::merge(ask(master, nodes, call).await)
}
