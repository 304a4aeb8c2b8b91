//! Keeping each service from the others' unpublished ports, on podman.
//!
//! Podman's own `isolate` can't be relied on: netavark 1.4 takes away the rule that all isolated networks share
//! when the last container of any one of them stops. So the agent keeps a table of its own. Docker needs none.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use mcp_proto::v1::{NodeCheck, NodeProblem};
use tokio::time::sleep;

use super::{Node, namespace::Inside};
use crate::host::Host;

const RETRY: Duration = Duration::from_secs(10);
/// A reload of the machine's firewall may delete every table.
const RENEW: Duration = Duration::from_secs(60);

/// One transaction, which replaces the table.
fn commands(table: &str, bridges: &[String]) -> String {
    let clear = format!("add table inet {table}; delete table inet {table}");
    if bridges.is_empty() {
        return clear;
    }
    let listed = |each: fn(&String) -> String| Vec::from_iter(bridges.iter().map(each)).join(", ");
    let (names, pairs) = (listed(|it| format!("{it:?}")), listed(|it| format!("{it:?} . {it:?}")));
    // A published port is reached by address translation. podman0 is the network of containers that name `bridge`.
    format!(
        "{clear}; table inet {table} {{ chain forward {{ type filter hook forward priority -10; \
         ct state established,related accept; ct status dnat accept; iifname . oifname {{ {pairs} }} accept; \
         oifname {{ {names} }} drop; iifname {{ {names} }} oifname \"podman0\" drop; }}; }}"
    )
}

/// Makes the table match the node's networks.
pub async fn apply(host: &Host) -> Result<()> {
    let Ok(engine) = host.engine() else { return Ok(()) };
    let Some(podman) = engine.podman_info().await? else { return Ok(()) };
    let holder = if engine.is_rootless().await? { podman.network_holder() } else { Some(std::process::id()) };
    let Some(pid) = holder else { return Ok(()) };
    let table = match &host.owner.fleet {
        Some(fleet) => format!("mcp_{fleet}_{}", host.owner.node),
        None => "mcp".into(),
    };
    Inside::Nft { commands: commands(&table, &engine.bridges().await?) }.run(pid).await
}

pub async fn keep(node: &Node) -> Infallible {
    let Ok(engine) = node.host.engine() else { return std::future::pending().await };
    let mut has_failed = false;
    loop {
        tokio::select! {
            () = engine.rewired.notified() => {}
            () = sleep(if has_failed { RETRY } else { RENEW }) => {}
        }
        let outcome = apply(&node.host).await;
        // The first failure may be that of a namespace that has just gone, with its last container.
        let is_lasting = std::mem::replace(&mut has_failed, outcome.is_err());
        // A local fleet is one person's, on a machine that was not set up to be a node.
        let error =
            outcome.err().filter(|_| is_lasting && node.host.owner.fleet.is_none() && node.has_engine());
        let problem = error.map(|error| {
            let what = format!("services may reach each other's unpublished ports ({error:#})");
            NodeProblem::new(NodeCheck::Isolation, what, "install nftables, which install-agent does")
        });
        node.set_finding(NodeCheck::Isolation, problem);
    }
}
