//! Choosing the agents that page when the master is silent.

use jiff::Timestamp;
use mcp_proto::{
    names::NodeName,
    node::NodeRole,
    store::{Standby, StandbyPeer},
    v1::Alert,
};

use super::{deliver, silences};
use crate::{model::records::NodeRecord, state::Master};

/// Each is given the webhook's address, which is a credential.
const STANDBYS: usize = 3;

/// `None` if the node is not one of them, or there is no webhook.
pub fn orders_for(master: &Master, name: &NodeName) -> Option<Standby> {
    let config = &master.config.alerts;
    config.webhook.as_ref()?;
    let (ahead, silenced) = master.read(|fleet| {
        let mut nodes = Vec::from_iter(fleet.nodes.values().map(|node| &node.record));
        // One that gets no orders would still seem alive to those behind it.
        nodes.retain(|node| node.last_heartbeat.is_some());
        // The master's own machine may be what has failed.
        nodes.sort_by_key(|node| (node.version != mcp_proto::VERSION, node.role == NodeRole::Master));
        let rank = nodes.iter().take(STANDBYS).position(|node| node.name == *name)?;
        let peer = |node: &&NodeRecord| StandbyPeer {
            node: node.name.to_string(),
            addresses: node.addresses.iter().map(ToString::to_string).collect(),
        };
        Some((
            nodes[..rank].iter().map(peer).collect(),
            silences::until(&fleet.silences, &Alert::master_down(), Timestamp::now()),
        ))
    })?;
    Some(Standby {
        webhook: deliver::webhook(config).ok()?,
        after_seconds: config.master_down_after.0.as_secs().try_into().unwrap_or(u32::MAX),
        ahead,
        silenced_until: silenced.map_or(0, Timestamp::as_second),
    })
}
