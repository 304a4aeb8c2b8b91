//! The agent's two faces: `mcp.v1` for operators, and `mcp.internal.v1` for the master.

pub mod containers;
mod history;
pub mod images;
pub mod internal;
pub mod overview;
pub mod public;
pub mod purge;

use std::sync::Arc;

use mcp_chassis::{
    scope::{HiddenNames, Scope},
    serve::{Port, guarded},
};
use mcp_proto::{internal::node_server::NodeServer, v1::mcp_agent_service_server as agent};
use tonic::service::Routes;

use crate::node::Node;

struct Api {
    node: Arc<Node>,
}

pub async fn serve(port: Port, node: Arc<Node>) -> anyhow::Result<()> {
    let api = Arc::new(Api { node: node.clone() });
    let routes = Routes::new(agent::McpAgentServiceServer::from_arc(api.clone()))
        .add_service(NodeServer::from_arc(api));
    let routes = [containers::serve, history::serve, images::serve, crate::data::serve]
        .iter()
        .fold(routes, |routes, serve| serve(routes, &node));
    let (own, trust) = (node.host.address.to_listen_on(&node.host.config), node.trust.clone());
    let hidden_from = move |scope: &Scope| {
        HiddenNames(
            node.services().iter().map(|it| it.name.to_string()).filter(|name| !scope.has(name)).collect(),
        )
    };
    port.serve(guarded(routes, agent::SERVICE_NAME, trust, Arc::new(hidden_from)).await?, own).await
}
