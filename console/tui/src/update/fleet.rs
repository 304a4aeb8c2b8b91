//! Taking in what the master says.

use mcp_client::{
    format::span,
    model::fleet::{self, Change, Node, Service},
};
use mcp_proto::v1::Traffic;

use crate::model::{Health, Link, Model, Pane, Sample, Sort, node_health};

/// Twenty minutes of heartbeats, and more than the widest graph.
const MOST_SAMPLES: usize = 240;
pub const MOST_EVENTS: usize = 1000;

pub fn apply(model: &mut Model, change: Change) {
    model.is_outdated |= !is_only_figures(model, &change);
    let nodes: Vec<_> = match &change {
        Change::Snapshot(fleet) => fleet.nodes.values().collect(),
        Change::Rows(rows) => rows.nodes.iter().collect(),
    };
    for node in nodes {
        let known = model.fleet.nodes.get(&node.name).filter(|known| known.cpu_used().is_some());
        let is_new_beat = known.is_none_or(|known| known.last_heartbeat != node.last_heartbeat);
        if let (true, Some(cpu), Some(memory)) = (is_new_beat, node.cpu_used(), node.memory_used()) {
            let samples = model.samples.entry(node.name.clone()).or_default();
            samples.push_back(Sample { cpu, memory });
            samples.drain(..samples.len().saturating_sub(MOST_SAMPLES));
        }
    }
    if let Link::Lost { since, .. } = std::mem::replace(&mut model.link, Link::Live) {
        model.notify(Health::Good, format!("the master answers again, after {}", span(since, model.now)));
    }
    model.fleet.apply(change);
    model.samples.retain(|name, _| model.fleet.nodes.contains_key(name));
}

pub fn record(model: &mut Model, events: Vec<fleet::Event>) {
    model.events.extend(events);
    model.events.drain(..model.events.len().saturating_sub(MOST_EVENTS));
    model.is_outdated = true;
}

/// Whether it can change no row's place or state. Nearly all that a large fleet sends is of this kind.
fn is_only_figures(model: &Model, change: &Change) -> bool {
    let (Change::Rows(rows), fleet) = (change, &model.fleet) else { return false };
    let is_sorted_by_figures = |pane| {
        matches!(
            model.list(pane).sort(),
            Sort::Cpu | Sort::Memory | Sort::Disk | Sort::Requests | Sort::Errors | Sort::Delay
        )
    };
    let is_same_node = |new: &Node| {
        fleet.nodes.get(&new.name).is_some_and(|old| {
            let with_old_figures =
                Node { resources: old.resources, last_heartbeat: old.last_heartbeat, ..new.clone() };
            *old == with_old_figures && node_health(old) == node_health(new)
        })
    };
    let is_same_service =
        |new: &Service| fleet.services.get(&new.name).map(without_figures) == Some(without_figures(new));
    !Pane::LISTS.into_iter().any(is_sorted_by_figures)
        && rows.removed_services.is_empty()
        && rows.alerts.as_ref().is_none_or(|alerts| *alerts == fleet.alerts)
        && rows.routes.iter().all(|(node, routes)| fleet.routes.get(node) == Some(routes))
        && rows
            .traffic
            .iter()
            .all(|new| fleet.traffic.get(&new.service).map(failing).unwrap_or_default() == failing(new))
        && rows.nodes.iter().all(is_same_node)
        && rows.services.iter().all(is_same_service)
}

fn without_figures(service: &Service) -> Service {
    let mut service = service.clone();
    for component in service.placements.iter_mut().flat_map(|placement| &mut placement.components) {
        (component.cpu_millicores, component.memory_bytes) = (None, None);
    }
    service
}

/// The hostnames, with an empty one for the whole service.
fn failing(traffic: &Traffic) -> Vec<&str> {
    traffic.routes.iter().chain([traffic]).filter(|it| it.failing).map(|it| it.hostname.as_str()).collect()
}
