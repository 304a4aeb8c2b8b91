//! The daemons as real processes, driven through `mcp` and the wire. One binary, since linking is slow.

#![expect(clippy::unwrap_used, reason = "a failure in a helper fails its test")]

mod alerts;
mod certificates;
mod containers;
mod contract;
mod crashes;
mod deploys;
mod exec;
mod faults;
mod hosts;
mod local;
mod logs;
mod manual_routes;
mod mcns;
mod members;
mod recovery;
mod roles;
mod routes;
mod visitor;
mod why;
mod wire;

/// Runs until it is stopped, and then ends at once.
const IDLE: &str = "trap 'exit 0' TERM; echo ready; while :; do sleep 600 & wait; done";
