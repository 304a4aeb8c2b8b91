//! Streaming the fleet to one client: a snapshot, then changes, and a new snapshot if it falls behind.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use mcp_chassis::{stream::Feed, token::Caller};
use mcp_proto::v1::{FleetUpdate, SnapshotStart};
use prost::Message;
use tonic::Status;

use crate::{link, master::Master, view};

/// Well under the 4 MiB that clients accept.
const MESSAGE_BYTES: usize = 1 << 20;
/// Nodes that are up answer a restarted master sooner than this, so they are never shown as unknown.
const FIRST_LOOK: Duration = Duration::from_millis(500);

pub async fn fleet(master: &Master, caller: &Caller, feed: &Feed<FleetUpdate>) -> Result<(), Status> {
    let _ = tokio::time::timeout(FIRST_LOOK, link::until_all_tried(master)).await;
    loop {
        let (snapshot, mut deltas) = master.subscribe(|fleet| FleetUpdate {
            snapshot_start: Some(SnapshotStart {
                now: view::time(Timestamp::now()),
                caller: caller.name.clone(),
                role: caller.role.to_string(),
            }),
            snapshot_end: true,
            nodes: fleet.node_infos(),
            services: fleet.service_views(),
            ..FleetUpdate::default()
        });
        send_in_parts(snapshot, feed).await?;
        while let Ok(delta) = deltas.recv().await {
            send_in_parts(Arc::unwrap_or_clone(delta), feed).await?;
        }
    }
}

async fn send_in_parts(mut update: FleetUpdate, feed: &Feed<FleetUpdate>) -> Result<(), Status> {
    let (services, snapshot_end) =
        (std::mem::take(&mut update.services), std::mem::take(&mut update.snapshot_end));
    let mut bytes = 0;
    for service in services {
        if bytes > MESSAGE_BYTES {
            feed.send(std::mem::take(&mut update)).await?;
            bytes = 0;
        }
        bytes += service.encoded_len();
        update.services.push(service);
    }
    feed.send(FleetUpdate { snapshot_end, ..update }).await
}
