//! The rules that keep the private network private. They concern only its range and its interface.

use anyhow::{Context, Result};
use mcp_proto::peers::{CONTAINER_BRIDGES, INTERFACE, Range};

use super::device;

/// Replaces the table, in one transaction.
///
/// Linux takes packets for any of its addresses on any interface, and sends those that it has no route for by the
/// default route. A relay passes packets between nodes, and is no way into its own LAN.
pub async fn apply(range: Range) -> Result<()> {
    let containers = CONTAINER_BRIDGES.map(|name| format!("iifname \"{name}*\" accept")).join("; ");
    let commands = format!(
        "add table inet mcp_network; delete table inet mcp_network; table inet mcp_network {{ \
         chain prerouting {{ type filter hook prerouting priority -300; iifname {{ lo, {INTERFACE} }} accept; \
           ip saddr {range} drop; {containers}; ip daddr {range} drop; }}; \
         chain forward {{ type filter hook forward priority -10; iifname != {INTERFACE} accept; oifname {INTERFACE} accept; \
           ct state established,related accept; ct status dnat accept; drop; }}; \
         chain postrouting {{ type filter hook postrouting priority 0; oifname {{ lo, {INTERFACE} }} accept; \
           ip daddr {range} drop; }}; }}"
    );
    device::run("nft", [commands]).await.map(drop).context("cannot set the private network's firewall rules")
}
