//! Listing, taking and restoring snapshots.

use mcp_proto::{
    dial::Connection,
    names::{ServiceName, or_empty},
    v1::{
        ListSnapshotsRequest, Operation, RestoreSnapshotRequest, SnapshotInfo, TakeSnapshotRequest,
        mcp_snapshot_service_client::McpSnapshotServiceClient,
    },
};
use tonic::{Response, Status};

use crate::{Client, Result};

impl Client {
    async fn snapshot_service(&self) -> Result<McpSnapshotServiceClient<Connection>> {
        Ok(McpSnapshotServiceClient::new(self.link().await?.0))
    }

    async fn see_through(
        &self,
        begun: std::result::Result<Response<Operation>, Status>,
        mut progress: impl FnMut(&Operation),
    ) -> Result<Operation> {
        let begun = begun.map_err(|status| self.failed(status))?.into_inner();
        progress(&begun);
        self.follow(begun.id, &mut progress).await
    }

    /// One service's or all, by service and then newest first.
    pub async fn snapshots(&self, service: Option<&ServiceName>) -> Result<Vec<SnapshotInfo>> {
        let request = ListSnapshotsRequest { service: or_empty(service) };
        let listed = self.snapshot_service().await?.list_snapshots(request).await;
        Ok(listed.map_err(|status| self.failed(status))?.into_inner().snapshots)
    }

    /// As with [`Client::perform`], an operation that failed is returned like one that succeeded.
    pub async fn take_snapshot(
        &self,
        service: &ServiceName,
        progress: impl FnMut(&Operation),
    ) -> Result<Operation> {
        let request = TakeSnapshotRequest { service: service.to_string() };
        self.see_through(self.snapshot_service().await?.take_snapshot(request).await, progress).await
    }

    /// With no `id`, the newest.
    pub async fn restore_snapshot(
        &self,
        service: &ServiceName,
        id: Option<&str>,
        progress: impl FnMut(&Operation),
    ) -> Result<Operation> {
        let request = RestoreSnapshotRequest { service: service.to_string(), id: or_empty(id) };
        self.see_through(self.snapshot_service().await?.restore_snapshot(request).await, progress).await
    }
}
