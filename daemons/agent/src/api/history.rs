//! This node's share of a service's figures and requests.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use mcp_chassis::{
    access,
    database::lock,
    stream::{Reply, internal},
};
use mcp_proto::{
    names::ServiceName,
    v1::{
        Figures, FiguresRequest, ListRequestsRequest, RequestList,
        mcp_history_service_server::{McpHistoryService, McpHistoryServiceServer},
    },
};
use tokio::task::spawn_blocking;
use tonic::{Request, Response, Status, service::Routes};

use crate::node::Node;

struct History(Arc<Node>);

pub fn serve(routes: Routes, node: &Arc<Node>) -> Routes {
    routes.add_service(McpHistoryServiceServer::new(History(node.clone())))
}

#[tonic::async_trait]
impl McpHistoryService for History {
    async fn get_figures(&self, request: Request<FiguresRequest>) -> Reply<Figures> {
        access::caller_of(&request, &request.get_ref().service)?;
        let (node, request) = (&self.0, request.into_inner());
        let (service, store, name) = (
            ServiceName::optional(&request.service)?,
            node.shared.figures.clone(),
            node.host.owner.node.to_string(),
        );
        let counted = node.count_requests().await;
        let total = lock(&node.meter).totals.get(&request.service).cloned().unwrap_or_default();
        let read =
            spawn_blocking(move || store.read(service.as_ref(), &request, Timestamp::now().as_second()));
        let figures = read.await.map_err(|error| internal(error.into()))?;
        let problems = BTreeMap::from_iter(counted.err().map(|error| (name.clone(), format!("{error:#}"))));
        Ok(Response::new(Figures { totals: [(name, total)].into(), problems, ..figures }))
    }

    async fn list_requests(&self, request: Request<ListRequestsRequest>) -> Reply<RequestList> {
        access::caller_of(&request, request.get_ref().service.parse::<ServiceName>()?.as_str())?;
        let (router, mut request, name) =
            (&self.0.router, request.into_inner(), self.0.host.owner.node.to_string());
        if !router.report.borrow().routes.iter().any(|route| route.service == request.service) {
            return Ok(Response::new(RequestList::default()));
        }
        request.cursors =
            BTreeMap::from_iter(request.cursors.get(&name).map(|cursor| (String::new(), *cursor)));
        let listed = router.proxy.list_requests(request).await;
        let list = listed.map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        Ok(Response::new(RequestList {
            cursors: list.cursors.values().map(|cursor| (name.clone(), *cursor)).collect(),
            ..list
        }))
    }
}
