//! Listing, taking and restoring snapshots.

use std::sync::Arc;

use mcp_chassis::{
    access,
    stream::{Reply, internal},
};
use mcp_proto::{
    names::ServiceName,
    v1::{
        self, Operation,
        mcp_snapshot_service_server::{McpSnapshotService, McpSnapshotServiceServer},
    },
};
use tonic::{Request, Response, service::Routes};

use crate::{operations::snapshots, state::Master, store::snapshots::SnapshotStore};

struct Snapshots(Arc<Master>);

pub fn serve(routes: Routes, master: &Arc<Master>) -> Routes {
    routes.add_service(McpSnapshotServiceServer::new(Snapshots(master.clone())))
}

#[tonic::async_trait]
impl McpSnapshotService for Snapshots {
    async fn list_snapshots(
        &self,
        request: Request<v1::ListSnapshotsRequest>,
    ) -> Reply<v1::ListSnapshotsResponse> {
        let service = ServiceName::optional(&request.get_ref().service)?;
        let scope = access::scope(&request)?.narrow(&request.get_ref().service)?;
        let mut snapshots =
            SnapshotStore::of(&self.0.config).list(service.as_ref()).await.map_err(internal)?;
        snapshots.retain(|snapshot| scope.has(&snapshot.service));
        self.0.read(|fleet| match service {
            Some(name) if snapshots.is_empty() && !fleet.services.contains_key(&name) => {
                Err(fleet.unknown_service(&name).into())
            }
            _ => Ok(Response::new(v1::ListSnapshotsResponse { snapshots })),
        })
    }

    async fn take_snapshot(&self, request: Request<v1::TakeSnapshotRequest>) -> Reply<Operation> {
        let (service, caller) = (
            request.get_ref().service.parse()?,
            access::caller_of(&request, &request.get_ref().service)?.name,
        );
        Ok(Response::new(snapshots::begin(&self.0, &service, &caller).await?))
    }

    async fn restore_snapshot(&self, request: Request<v1::RestoreSnapshotRequest>) -> Reply<Operation> {
        let (v1::RestoreSnapshotRequest { service, id }, caller) =
            (request.get_ref(), access::caller_of(&request, &request.get_ref().service)?.name);
        Ok(Response::new(snapshots::begin_restore(&self.0, &service.parse()?, id, &caller).await?))
    }
}
