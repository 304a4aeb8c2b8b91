//! Changes to routes that are no operation, passed on to their nodes once the fleet's rules allow them.

use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    internal::{AcmeChallenge, PublishRequest},
    names::{Hostname, NodeName, ServiceName},
    publication::Content,
    spec::RouteMode,
    v1::{ChangeRouteRequest, change_route_request::Change},
};
use tokio::time::timeout;
use tonic::Status;

use crate::{
    agents::{pool, public_dns, publish::send},
    model::{fleet::Fleet, records::Write},
    state::Master,
};

const PATIENCE: Duration = Duration::from_secs(5);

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
    let edges = master.read(|fleet| fleet.choose_edges(&resolved, Default::default()))?;
    edges.into_iter().next().ok_or_else(|| Status::failed_precondition("there is no edge"))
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
    crate::operations::resync::ask_for_report(master, &node).await;
    Ok(node)
}

/// An edge that is down is passed over: the authority may not ask it.
pub async fn share_challenge(
    master: &Master,
    node: &NodeName,
    challenge: AcmeChallenge,
) -> Result<(), Status> {
    let hostname: Hostname = challenge.hostname.parse()?;
    let mut edges = master.read(|fleet| {
        let routes = fleet.publications.values().flat_map(|it| &it.content.public_routes);
        std::collections::BTreeSet::from_iter(
            routes.filter(|it| it.hostname == hostname).map(|it| it.edge.clone()),
        )
    });
    if !edges.remove(node) || challenge.token.len() + challenge.answer.len() > 1024 {
        return Err(Status::permission_denied(format!("{node} is not an edge of {hostname}")));
    }
    let request = PublishRequest { challenge: Some(challenge), ..PublishRequest::default() };
    join_all(edges.iter().map(|edge| send(master, edge, request.clone(), PATIENCE / 2))).await;
    Ok(())
}

pub async fn set_maintenance(
    master: &Master,
    by: &str,
    service: &ServiceName,
    is_on: bool,
) -> Result<(), Status> {
    pool::until_all_tried(master).await;
    let decide = |fleet: &Fleet| {
        let published = fleet.published(service);
        let record = fleet
            .services
            .get(service)
            .filter(|_| !published.nodes.is_empty())
            .ok_or_else(|| fleet.unknown_service(service))?;
        if is_on
            && published.public_routes.is_empty()
            && record.spec.routes().all(|(_, it)| it.mode != RouteMode::L7)
        {
            return Err(Refusal::unmet(format!(
                "{service} has no HTTP route to show a page on; use `mcp stop`"
            )));
        }
        Ok(fleet.publication(service, Content { is_in_maintenance: is_on, ..published }, Timestamp::now()))
    };
    let nodes = master.read(decide)?.content.nodes;
    let done = format!("turned the maintenance page of {service} {}", if is_on { "on" } else { "off" });
    if let Some(node) = nodes.first() {
        master.audit(by, &done, service.as_str(), node).await?;
    }
    let publication =
        master.commit(|fleet| decide(fleet).map(|it| (it.clone(), vec![Write::Publication(it)]))).await?;
    let request = PublishRequest { publications: vec![(&publication).into()], ..PublishRequest::default() };
    let tell = async |node| {
        let report = send(master, node, request.clone(), PATIENCE).await?;
        let mut routes = report
            .routes
            .iter()
            .filter(|it| it.service == service.as_str() && it.mode == RouteMode::L7.as_str());
        match routes.find(|it| it.in_maintenance != is_on || !it.error.is_empty()) {
            Some(route) if route.error.is_empty() => Err(format!("the agent of {node} is too old for it")),
            Some(route) => Err(format!("{node}: {}", route.error)),
            None => Ok(()),
        }
    };
    let serving = &publication.content.edges() | &publication.content.nodes.iter().collect();
    let failures =
        Vec::from_iter(join_all(serving.into_iter().map(tell)).await.into_iter().filter_map(Result::err));
    master.resync_nodes();
    match failures.is_empty() {
        true => Ok(()),
        false => Err(Status::failed_precondition(format!(
            "the change is stored, and not yet in force everywhere: {}",
            failures.join("; ")
        ))),
    }
}
