//! Figures and requests, from all the nodes that have a share of them.

use std::{collections::BTreeSet, sync::Arc};

use mcp_chassis::{access, stream::Reply};
use mcp_proto::{
    Refusal,
    names::{NodeName, ServiceName},
    node::NodeRole,
    v1::{
        Figures, FiguresRequest, ListRequestsRequest, RequestList,
        mcp_history_service_server::{McpHistoryService, McpHistoryServiceServer},
    },
};
use tonic::{Request, Response, service::Routes};

use crate::{
    agents::{history, pool},
    model::{fleet::Fleet, node::Link},
    state::Master,
};

struct History(Arc<Master>);

pub fn serve(routes: Routes, master: &Arc<Master>) -> Routes {
    routes.add_service(McpHistoryServiceServer::new(History(master.clone())))
}

/// An edge may have counted its requests under a route that has gone since.
fn holders(fleet: &Fleet, service: &ServiceName) -> Result<BTreeSet<NodeName>, Refusal> {
    let mut nodes = fleet.nodes_visited(service);
    if nodes.is_empty() {
        return Err(fleet.unknown_service(service));
    }
    let edges =
        fleet.nodes.values().filter(|node| node.link == Link::Up && node.record.role != NodeRole::Worker);
    nodes.extend(edges.map(|node| node.record.name.clone()).chain(history::serving(fleet, service)));
    Ok(nodes)
}

#[tonic::async_trait]
impl McpHistoryService for History {
    async fn get_figures(&self, request: Request<FiguresRequest>) -> Reply<Figures> {
        access::caller_of(&request, &request.get_ref().service)?;
        let request = request.into_inner();
        pool::until_all_tried(&self.0).await;
        let nodes = self.0.read(|fleet| {
            match (ServiceName::optional(&request.service)?, NodeName::optional(&request.node)?) {
                (_, Some(node)) => fleet.node(&node).map(drop).map(|()| [node].into()),
                (Some(service), None) => holders(fleet, &service),
                (None, None) => Err(Refusal::invalid("name a service or a node")),
            }
        })?;
        Ok(Response::new(history::figures(&self.0, nodes, request).await))
    }

    async fn list_requests(&self, request: Request<ListRequestsRequest>) -> Reply<RequestList> {
        access::caller_of(&request, &request.get_ref().service)?;
        let service = request.get_ref().service.parse()?;
        pool::until_all_tried(&self.0).await;
        let nodes =
            self.0.read(|fleet| holders(fleet, &service).map(|_| history::serving(fleet, &service)))?;
        Ok(Response::new(history::requests(&self.0, nodes, request.into_inner()).await))
    }
}
