//! Routes that an operator changes by hand, passed on to their node once the fleet's rules allow them.

use mcp_proto::{
    names::{Hostname, NodeName},
    v1::{ChangeRouteRequest, change_route_request::Change},
};
use tokio::time::timeout;
use tonic::Status;

use crate::{
    agents::{pool, public_dns},
    state::Master,
};

async fn edge_for(
    master: &Master,
    hostname: &Hostname,
    named: Option<NodeName>,
    is_setup: bool,
) -> Result<NodeName, Status> {
    let present = master.read(|fleet| {
        if let Some(service) = fleet.owner_of(hostname, None) {
            return Err(Status::already_exists(format!(
                "{hostname} belongs to {service}; change its definition"
            )));
        }
        let present = fleet.edge_serving(hostname).map(|(edge, _)| edge.clone());
        if is_setup {
            fleet.policy.check_public(hostname)?;
            if let Some(present) =
                present.as_ref().filter(|present| named.as_ref().is_some_and(|it| it != *present))
            {
                return Err(Status::already_exists(format!(
                    "{hostname} is on {present}; remove it there first"
                )));
            }
        }
        if !is_setup && present.is_none() {
            return Err(Status::not_found(format!(
                "no edge has a route for {hostname}; see `mcp edge list`"
            )));
        }
        Ok(present)
    })?;
    if let Some(edge) = named.or(present) {
        return Ok(edge);
    }
    let resolved = public_dns::resolve(master, hostname).await.unwrap_or_default();
    Ok(master.read(|fleet| fleet.choose_edge(&resolved, None))?)
}

/// Returns the node.
pub async fn change(master: &Master, by: &str, request: ChangeRouteRequest) -> Result<NodeName, Status> {
    pool::until_all_tried(master).await;
    let change = request.change.ok_or_else(|| Status::invalid_argument("there is no change"))?;
    let (hostname, verb) = match &change {
        Change::AddProxyRoute(route) => (&route.hostname, "asked to add a proxy route for"),
        Change::RemoveProxyRoute(route) => (&route.hostname, "asked to remove the proxy route for"),
        Change::SetupEdgeRoute(route) => (&route.hostname, "asked to set up an edge route for"),
        Change::RemoveEdgeRoute(route) => (&route.hostname, "asked to remove the edge route for"),
    };
    let hostname: Hostname = hostname.parse()?;
    let node = match &change {
        Change::AddProxyRoute(_) | Change::RemoveProxyRoute(_) => request.node.parse()?,
        Change::SetupEdgeRoute(_) => {
            edge_for(master, &hostname, NodeName::optional(&request.node)?, true).await?
        }
        Change::RemoveEdgeRoute(_) => {
            edge_for(master, &hostname, NodeName::optional(&request.node)?, false).await?
        }
    };
    let mut agent = pool::agent(master, &node)?;
    master.audit(by, &format!("{verb} {hostname} on {node}"), "", &node).await?;
    let call = async {
        match change {
            Change::AddProxyRoute(route) => agent.add_proxy_route(route).await.map(drop),
            Change::RemoveProxyRoute(route) => agent.remove_proxy_route(route).await.map(drop),
            Change::SetupEdgeRoute(route) => agent.setup_edge_route(route).await.map(drop),
            Change::RemoveEdgeRoute(route) => agent.remove_edge_route(route).await.map(drop),
        }
    };
    let late = |_| Status::deadline_exceeded(format!("{node} is still at it; see `mcp edge list`"));
    timeout(master.config.timeouts.edge_route.0, call)
        .await
        .map_err(late)?
        .map_err(|status| pool::relayed(&node, status))?;
    // So that a listing made straight after this call shows the change.
    crate::operations::publish::ask_for_report(master, &node).await;
    Ok(node)
}
