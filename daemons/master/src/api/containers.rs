//! Asking the nodes about containers that no service accounts for.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use mcp_chassis::{access, stream::Reply};
use mcp_proto::{
    dial,
    names::NodeName,
    v1::{
        self,
        mcp_container_service_client::McpContainerServiceClient as Agent,
        mcp_container_service_server::{McpContainerService, McpContainerServiceServer},
    },
};
use tokio::time::timeout;
use tonic::{Request, Response, service::Routes};

use crate::{
    agents::{forward::Forwarder, pool},
    state::Master,
};

/// A node that is known to be down is not asked. This is for one that has only just fallen silent.
const PATIENCE: Duration = Duration::from_secs(2);

struct Containers(Arc<Master>);

pub fn serve(routes: Routes, master: &Arc<Master>) -> Routes {
    routes.add_service(McpContainerServiceServer::new(Containers(master.clone())))
}

async fn orphans_on(master: &Master, node: &NodeName) -> Result<v1::ListOrphansResponse, String> {
    let ask =
        async { Agent::new(pool::connection(master, node)?).list_orphans(v1::ListOrphansRequest {}).await };
    let answer = timeout(PATIENCE, ask).await.map_err(|_| "no answer within 2 s")?;
    answer.map(Response::into_inner).map_err(|status| dial::describe(&status))
}

#[tonic::async_trait]
impl McpContainerService for Containers {
    async fn list_orphans(&self, request: Request<v1::ListOrphansRequest>) -> Reply<v1::ListOrphansResponse> {
        if !access::scope(&request)?.is_whole() {
            return Ok(Response::new(Default::default()));
        }
        let nodes = self.0.read(|fleet| Vec::from_iter(fleet.nodes.keys().cloned()));
        let answers = join_all(nodes.iter().map(|node| orphans_on(&self.0, node))).await;
        let mut all = v1::ListOrphansResponse::default();
        for (node, answer) in nodes.iter().zip(answers) {
            match answer {
                Ok(answer) => {
                    all.orphans.extend(
                        answer.orphans.into_iter().map(|it| v1::Orphan { node: node.to_string(), ..it }),
                    );
                    all.problems.extend(answer.problems.into_values().map(|why| (node.to_string(), why)));
                }
                Err(why) => drop(all.problems.insert(node.to_string(), why)),
            }
        }
        Ok(Response::new(all))
    }

    async fn describe_containers(
        &self,
        request: Request<v1::DescribeContainersRequest>,
    ) -> Reply<v1::DescribeContainersResponse> {
        let forwarder = Forwarder::to(&self.0, &request.get_ref().node).await?;
        let described =
            Agent::new(forwarder.connection.clone()).describe_containers(request.into_inner()).await;
        forwarder.answer(described).map(Response::new)
    }
}
