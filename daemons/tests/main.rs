//! The daemons as real processes, driven through `mcp` and the wire. One binary, since linking is slow.

#![expect(clippy::unwrap_used, reason = "a failure in a helper fails its test")]

mod acme;
mod adoption;
mod alerts;
mod certificates;
mod components;
mod compose;
mod compose_up;
mod containers;
mod contract;
mod crashes;
mod deploys;
mod engines;
mod exec;
mod faults;
mod files;
mod habits;
mod health;
mod hosts;
mod images;
mod inputs;
mod isolation;
mod jobs;
mod kept_logs;
mod layers;
mod listings;
mod load;
mod local;
mod logs;
mod machines;
mod manual;
mod manual_routes;
mod masters;
mod mcns;
mod members;
mod metrics;
mod moves;
mod nodes;
mod outcomes;
mod paths;
mod placement;
mod ports;
mod proxies;
mod recovery;
mod released;
mod replicas;
mod revisions;
mod roles;
mod rollouts;
mod routes;
mod safety;
mod secrets;
mod settings;
mod simulation;
mod snapshots;
mod stacks;
mod stored;
mod surroundings;
mod sync;
mod traffic;
mod visitor;
mod why;
mod wire;

/// Runs until it is stopped, and then ends at once.
const IDLE: &str = "trap 'exit 0' TERM; echo ready; while :; do sleep 600 & wait; done";
