//! Sending a node names and revocations. It answers with what it now serves.

use std::time::Duration;

use mcp_proto::{
    dial,
    internal::{PublishRequest, RoutingReport, node_client::NodeClient},
    names::NodeName,
};
use tokio::time::timeout;

use super::pool;
use crate::state::Master;

pub async fn send(
    master: &Master,
    node: &NodeName,
    request: PublishRequest,
    patience: Duration,
) -> Result<RoutingReport, String> {
    let mut client =
        NodeClient::new(pool::connection(master, node).map_err(|status| pool::describe(node, &status))?)
            .max_decoding_message_size(pool::LARGEST_REPORT);
    let reply = timeout(patience, client.publish(request))
        .await
        .map_err(|_| format!("{node} did not answer in time"))?;
    let report = reply.map_err(|status| format!("{node}: {}", dial::describe(&status)))?.into_inner();
    master.observe(|fleet| fleet.reroute(node, report.clone()));
    Ok(report)
}
