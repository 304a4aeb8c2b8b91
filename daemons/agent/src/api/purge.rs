//! Forgetting services that are gone from this node.

use std::sync::Arc;

use mcp_chassis::stream::internal;
use mcp_proto::{
    names::ServiceName,
    v1::{PurgeRequest, PurgeResponse, PurgedService},
};
use tonic::Status;

use crate::{data, node::Node, service::ServiceStatus};

pub async fn run(node: Arc<Node>, request: PurgeRequest) -> Result<PurgeResponse, Status> {
    let (named, here) = (ServiceName::optional(&request.service)?, &node.host.owner.node);
    let mut dead = node.services();
    dead.retain(|it| named.as_ref().is_none_or(|name| *name == it.name) && it.status().is_dead());
    if let Some(name) = named.filter(|_| dead.is_empty()) {
        node.deployed(&name).map_err(|_| Status::not_found(format!("{here} has no record of {name}")))?;
        return Err(Status::failed_precondition(format!("{name} is deployed on {here}; undeploy it first")));
    }
    let mut services = Vec::new();
    for service in dead {
        let mut purged = PurgedService { service: service.name.to_string(), ..PurgedService::default() };
        let purge = async {
            purged.data_nodes.extend(data::has_any(&node, &service.name).await?.then(|| here.to_string()));
            if request.dry_run {
                return Ok(());
            }
            if request.data {
                data::erase(&node, &service.name).await?;
            }
            service.forget(!purged.data_nodes.is_empty() && !request.data).await.map_err(internal)
        };
        purged.error = purge.await.err().map(|status| status.message().to_owned()).unwrap_or_default();
        services.push(purged);
    }
    Ok(PurgeResponse { services })
}

/// The master has purged the service, and has seen to its data.
pub async fn follow_master(node: &Arc<Node>, name: &ServiceName) -> Result<(), Status> {
    let has_had_it = |it: &ServiceStatus| it.report().removed && it.record.assignment.generation > 0;
    match node.services().into_iter().find(|it| it.name == *name && has_had_it(&it.status())) {
        Some(service) => service.forget(data::has_any(node, name).await?).await.map_err(internal),
        None => Ok(()),
    }
}
