//! The masters, and the loss of a machine.

use std::sync::Arc;

use jiff::Timestamp;
use mcp_chassis::{
    access,
    stream::{Reply, detached},
};
use mcp_proto::v1::{
    self,
    mcp_cluster_service_server::{McpClusterService, McpClusterServiceServer},
};
use tonic::{Request, Response, service::Routes};

use crate::{access::masters, agents::pool, model::fleet::Fleet, plan::loss, state::Master};

struct Cluster(Arc<Master>);

pub fn serve(routes: Routes, master: &Arc<Master>) -> Routes {
    routes.add_service(McpClusterServiceServer::new(Cluster(master.clone())))
}

#[tonic::async_trait]
impl McpClusterService for Cluster {
    async fn list_masters(&self, request: Request<v1::ListMastersRequest>) -> Reply<v1::MasterList> {
        let mut list = self.0.read(Fleet::master_list);
        access::scope(&request)?.limit_masters(&mut list);
        Ok(Response::new(list))
    }

    async fn add_master(&self, request: Request<v1::AddMasterRequest>) -> Reply<v1::AddMasterResponse> {
        let (master, by) = (self.0.clone(), access::caller(&request)?.name);
        detached(async move { Ok(Response::new(masters::add(&master, &by, request.into_inner()).await?)) })
            .await
    }

    async fn remove_master(
        &self,
        request: Request<v1::RemoveMasterRequest>,
    ) -> Reply<v1::RemoveMasterResponse> {
        let (master, by, name) =
            (self.0.clone(), access::caller(&request)?.name, request.get_ref().name.parse()?);
        detached(async move { Ok(masters::remove(&master, &by, &name).await?) }).await?;
        Ok(Response::new(v1::RemoveMasterResponse {}))
    }

    async fn plan_loss(&self, request: Request<v1::PlanLossRequest>) -> Reply<v1::LossPlan> {
        let (node, failover) = (request.get_ref().node.parse()?, self.0.config.timeouts.failover);
        pool::until_all_tried(&self.0).await;
        // Until then, a snapshot that exists would be said not to.
        self.0.wait_for(|fleet| fleet.has_taken_stock.then_some(())).await;
        Ok(Response::new(self.0.read(|fleet| loss::foresee(fleet, &node, failover, Timestamp::now()))?))
    }
}
