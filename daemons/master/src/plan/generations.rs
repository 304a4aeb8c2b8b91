//! Numbering assignments, so that a node can tell one that was made in ignorance of what it has.

use jiff::Timestamp;
use mcp_proto::{
    SmallSet,
    assignment::Assignment,
    names::{NodeName, ServiceName},
};

use crate::model::fleet::Fleet;

/// The least by which the master raises a generation. The numbers between are for direct changes, and for
/// naming an operation's new replicas.
pub const STEP: u64 = 1000;

/// Above all that is known of the service on any node. It follows the clock, so that a master restored from a
/// backup does not use a number twice.
pub fn next(fleet: &Fleet, service: &ServiceName, now: Timestamp) -> u64 {
    let placed = fleet.services.get(service).into_iter().flat_map(|record| record.placements.values());
    let rollout = fleet.running_operation(service).and_then(|record| record.rollout());
    let tried = rollout.into_iter().flat_map(|it| it.trials()).map(|(_, trial)| &trial.assignment);
    let released = rollout.and_then(|it| it.movement.as_ref()).map(|movement| &movement.release);
    let ordered = placed.chain(tried).chain(released).map(|assignment| assignment.generation);
    let reported = fleet.nodes_concerned(service).map(|node| node.generation_of(service));
    (ordered.chain(reported).max().unwrap_or_default() + STEP).max(now.as_microsecond().unsigned_abs())
}

/// The generations that the node may have, as far as the master knows.
pub fn known(fleet: &Fleet, service: &ServiceName, node: &NodeName) -> SmallSet<u64> {
    let reported = fleet.nodes.get(node).map_or(0, |node| node.generation_of(service));
    match fleet.placement(service, node) {
        Some(placement) if placement.generation != reported => after(placement),
        _ => SmallSet::from_iter([reported]),
    }
}

/// The generations that a node may have once it has been sent this, whether or not it took it.
pub fn after(sent: &Assignment) -> SmallSet<u64> {
    sent.replaces.iter().copied().chain([sent.generation]).collect()
}
