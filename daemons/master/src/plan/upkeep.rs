//! What a node is owed of a service outside its operations: an order that it missed, or the master's attention.

use std::net::SocketAddr;

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    assignment::{Assignment, Precedence},
    names::{NodeName, ServiceName},
    publication::Publication,
    v1::{Event, RouteView, Severity},
};

use super::{
    schedules::{self, Handover},
    takeover,
};
use crate::model::{events, fleet::Fleet, node::NodeState, records::Write};

#[derive(Debug, Clone, PartialEq)]
pub enum Upkeep {
    /// Read the node's assignment, and give it to [`super::take_over`].
    TakeOver,
    Deliver(Assignment),
    /// The node has carried out this removal. Set its data aside if it says so, and then [`forget`] it.
    Forget(Assignment),
    Schedules(Handover),
}

/// A copy that has been replaced by one elsewhere goes on serving for as long as an edge leads to it.
fn still_serves(fleet: &Fleet, node: &NodeState, placement: &Assignment) -> bool {
    let service = &placement.service;
    let leads_here = |route: &RouteView| {
        let mut backends = route.backends.iter().filter_map(|backend| backend.parse::<SocketAddr>().ok());
        route.service == service.as_str() && backends.any(|backend| Some(backend.ip()) == node.ip)
    };
    placement.spec.is_none()
        && !placement.sets_aside
        && fleet.services.get(service).is_some_and(|it| it.deployed().next().is_some())
        && fleet.nodes.values().flat_map(NodeState::public_routes).any(leads_here)
}

pub fn owed(fleet: &Fleet, service: &ServiceName, name: &NodeName) -> Option<Upkeep> {
    let node = fleet.nodes.get(name)?;
    if takeover::is_needed(fleet, service, node) {
        return fleet.running_operation(service).is_none().then_some(Upkeep::TakeOver);
    }
    let placement = fleet.placement(service, name)?;
    match placement.precedence(node.generation_of(service)) {
        Precedence::Newer if !still_serves(fleet, node, placement) => {
            Some(Upkeep::Deliver(placement.clone()))
        }
        Precedence::Same if placement.spec.is_none() && node.has_settled(placement) => {
            Some(Upkeep::Forget(placement.clone()))
        }
        Precedence::Same => schedules::owed(fleet, service, node).map(Upkeep::Schedules),
        Precedence::Newer | Precedence::Outdated => None,
    }
}

/// Whether the node has no memory of a service that it is meant to run, and that may have had data, as after a reinstall.
pub fn may_have_lost_data(fleet: &Fleet, service: &ServiceName, node: &NodeName) -> bool {
    fleet.placement(service, node).and_then(|it| it.spec.as_ref()).is_some_and(|spec| spec.keeps_data())
        && fleet.nodes.get(node).is_some_and(|node| node.generation_of(service) == 0)
        && (fleet.snapshots.contains_key(service) || !fleet.knows_all_snapshots)
}

/// The nodes that were found to have lost the service's data.
pub fn losses<'a>(fleet: &'a Fleet, service: &'a ServiceName) -> impl Iterator<Item = &'a NodeName> {
    let found = fleet.missing_data.iter().filter(move |(it, _)| it == service);
    found.map(|(_, node)| node).filter(|node| may_have_lost_data(fleet, service, node))
}

pub fn describe_loss(service: &ServiceName, node: &NodeName) -> String {
    format!(
        "{node} has lost the data of {service}, which is therefore not started: `mcp snapshot restore {service}` \
         brings it back, and `mcp deploy {service}` starts it empty"
    )
}

/// Any order, even a stop, would make the node know the service again, and the next would start it empty.
pub fn check_no_loss(fleet: &Fleet, service: &ServiceName) -> Result<(), Refusal> {
    losses(fleet, service).next().map_or(Ok(()), |node| Err(Refusal::unmet(describe_loss(service, node))))
}

/// The services that the node is owed something of. Those that are busy are left to their operations.
pub fn due(fleet: &Fleet, name: &NodeName) -> Vec<ServiceName> {
    let Some(node) = fleet.nodes.get(name) else { return Vec::new() };
    let unplaced = node.reports.keys().filter(|service| !node.placed.contains(*service));
    let is_due = |service: &&ServiceName| {
        fleet.running_operation(service).is_none() && owed(fleet, service, name).is_some()
    };
    node.placed.iter().chain(unplaced).filter(is_due).cloned().collect()
}

/// Drops a removal that its node has carried out.
pub fn forget(fleet: &Fleet, node: &NodeName, removal: &Assignment, now: Timestamp) -> Vec<Write> {
    let service = &removal.service;
    let Some(mut record) =
        fleet.services.get(service).filter(|it| it.placements.get(node) == Some(removal)).cloned()
    else {
        return Vec::new();
    };
    record.placements.remove(node);
    let mut writes = vec![Write::Service(record)];
    // One that is confirmed while its operation runs is told as that operation.
    if fleet.running_operation(service).is_none() && !removal.is_taken_over {
        let event =
            events::of_node(node, Severity::Info, &format!("has carried out the removal of {service}"));
        writes.push(Write::Event(now, Event { service: service.to_string(), ..event }));
    }
    writes
}

/// The publication that an idle service should have, if it has another.
pub fn republication(fleet: &Fleet, service: &ServiceName, now: Timestamp) -> Option<Publication> {
    let is_ahead = |node: &NodeState| takeover::is_needed(fleet, service, node);
    let wanted = fleet
        .wanted_content(service, &Default::default())
        .ok()
        .filter(|it| *it != fleet.published(service))?;
    // The master's record is not the whole truth, and a new publication would outrank the nodes' own.
    let is_unsure = fleet.nodes_concerned(service).any(is_ahead)
        || (wanted.nodes.is_empty() && fleet.unrecorded_copies(service).next().is_some());
    (fleet.running_operation(service).is_none() && !is_unsure)
        .then(|| fleet.publication(service, wanted, now))
}

/// Drops the word of a purge once every node has had it.
pub fn spent_publications(fleet: &Fleet) -> Vec<Write> {
    let everywhere = fleet.nodes.values().map(|node| node.published_through).min().unwrap_or(u64::MAX);
    let spent = fleet.publications.values().filter(|it| it.is_purged && it.generation <= everywhere);
    let idle = spent.filter(|it| fleet.running_operation(&it.service).is_none());
    idle.map(|it| Write::PublicationRemoved(it.service.clone())).collect()
}
