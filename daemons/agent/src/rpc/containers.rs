//! Containers that no service accounts for.

use std::{collections::BTreeSet, sync::Arc};

use mcp_chassis::stream::Reply;
use mcp_proto::{
    spec::RuntimeKind,
    v1::{
        self,
        mcp_container_service_server::{McpContainerService, McpContainerServiceServer},
    },
};
use tonic::{Request, Response, Status, service::Routes};

use crate::node::Node;

struct Containers(Arc<Node>);

pub fn serve(routes: Routes, node: &Arc<Node>) -> Routes {
    routes.add_service(McpContainerServiceServer::new(Containers(node.clone())))
}

impl Containers {
    async fn orphans(&self) -> anyhow::Result<Vec<v1::Orphan>> {
        let mut containers = self.0.host.engine()?.unclaimed_containers().await?;
        // A service is known from its first order on, so one that is being deployed is among these.
        let services = self.0.services();
        let names = BTreeSet::from_iter(services.iter().map(|service| service.name.as_str()));
        // An adopted container has no labels.
        let seen = services.iter().flat_map(|service| service.snapshot().components.clone().into_values());
        let supervised = BTreeSet::from_iter(seen.map(|seen| seen.info.instance));
        containers.retain(|it| !names.contains(it.service.as_str()) && !supervised.contains(&it.id));
        Ok(containers)
    }
}

#[tonic::async_trait]
impl McpContainerService for Containers {
    async fn list_orphans(&self, _: Request<v1::ListOrphansRequest>) -> Reply<v1::ListOrphansResponse> {
        let (host, mut response) = (&self.0.host, v1::ListOrphansResponse::default());
        if host.config.allows(RuntimeKind::Container) {
            match self.orphans().await {
                Ok(orphans) => response.orphans = orphans,
                Err(error) if host.config.needs_engine() => {
                    response.problems.insert(host.owner.node.to_string(), format!("{error:#}"));
                }
                // It has no engine, and so no containers.
                Err(_) => {}
            }
        }
        Ok(Response::new(response))
    }

    async fn describe_containers(
        &self,
        _: Request<v1::DescribeContainersRequest>,
    ) -> Reply<v1::DescribeContainersResponse> {
        Err(Status::unimplemented("this agent cannot adopt containers"))
    }
}
