//! Where a node knows something newer than the master, the master takes that over, or refuses to act.
//!
//! That happens after a change with `--direct`, and after the master is restored from a backup.

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    assignment::{Assignment, Precedence},
    names::{NodeName, ServiceName},
    spec::Replicas,
    v1::{Event, Severity},
};

use super::generations;
use crate::model::{
    events,
    fleet::Fleet,
    node::{Link, NodeState},
    records::{Revision, ServiceRecord, Write},
};

/// The generation of a placement that only says where a replica has gone. All that a node really has is higher.
const FORWARDED: u64 = 1;

/// Another node's placement of the same replica.
fn rival<'a>(
    record: &'a ServiceRecord,
    node: &NodeName,
    replica: u64,
) -> Option<(&'a NodeName, &'a Assignment)> {
    record
        .deployed()
        .find(|(other, placement)| *other != node && replica != 0 && placement.replica == replica)
}

/// Whether a replica's former home has been given something since the replica was placed elsewhere. Either copy may
/// then have writes that the other lacks.
fn has_outlived(former: &Assignment, placed_at: u64) -> bool {
    former.generation > placed_at
}

/// Whether the master must read the node's assignment before it does anything about the service.
pub fn is_needed(fleet: &Fleet, service: &ServiceName, node: &NodeState) -> bool {
    let name = &node.record.name;
    let record = fleet.services.get(service).filter(|record| record.unreadable.is_none());
    let Some((record, report)) = record.zip(node.reports.get(service)) else { return false };
    if record.placements.contains_key(name) {
        return fleet.is_ahead(service, node);
    }
    if !node.runs(service) {
        return !report.moved_to.is_empty() && record.data_nodes.contains(name);
    }
    match rival(record, name, report.replica) {
        Some((_, rival)) if rival.placed_at < report.placed_at => !has_outlived(rival, report.placed_at),
        Some(_) => report.direct.is_none(),
        None => {
            let copies = record.deployed().count();
            let has_later_word = |other: &NodeState| {
                let word = other.reports.get(service).filter(|_| other.record.name != *name);
                word.is_some_and(|it| it.generation > report.placed_at && it.moved_to.is_empty())
            };
            // A copy that a master once placed fills a gap, unless the service was undeployed elsewhere since.
            (report.direct.is_none() || report.replica != 0)
                && !matches!(record.spec.replicas, Replicas::Count(count) if copies >= count as usize)
                && (copies > 0 || !fleet.nodes_concerned(service).any(has_later_word))
        }
    }
}

pub fn check_caught_up(fleet: &Fleet, service: &ServiceName) -> Result<(), Refusal> {
    let ahead =
        fleet.nodes_concerned(service).find(|node| node.link == Link::Up && is_needed(fleet, service, node));
    ahead.map_or(Ok(()), |node| {
        let name = &node.record.name;
        Err(Refusal::unmet(format!(
            "{name} has a newer record of {service} than the master, which has yet to read it; try again, or upgrade the agent of {name}"
        )))
    })
}

/// An operation that reached only the recorded copies would report success while another ran on.
pub fn check_all_recorded(fleet: &Fleet, service: &ServiceName) -> Result<(), Refusal> {
    let recorded = fleet.services.get(service).and_then(|record| record.deployed().next());
    match (fleet.unrecorded_copies(service).next(), recorded) {
        (Some(other), Some((recorded, _))) => Err(Refusal::unmet(format!(
            "{service} runs on {other} as well as {recorded}, and the master has no record of that copy; \
             remove the one that you don't want with `mcp --direct undeploy {service} -n NODE`, which keeps its data"
        ))),
        (Some(_), None) => Err(fleet.unknown_service(service)),
        (None, _) => Ok(()),
    }
}

/// The removal of a copy whose replica has a newer home. Its data is set aside.
fn superseded(record: &ServiceRecord, copy: &Assignment, winner: &NodeName, generation: u64) -> Assignment {
    let (replaces, moved_to) = (generations::after(copy), Some(winner.clone()));
    Assignment { generation, replaces, moved_to, sets_aside: record.spec.keeps_data(), ..copy.removal() }
}

/// Where the replica went after `copy` was placed on `node`, whether or not it is still deployed there.
fn newer_home<'a>(record: &'a ServiceRecord, node: &NodeName, copy: &Assignment) -> Option<&'a NodeName> {
    match rival(record, node, copy.replica) {
        Some((home, rival)) => (rival.placed_at >= copy.placed_at).then_some(home),
        None => {
            record.placements.get(node).filter(|ours| ours.generation > copy.placed_at)?.moved_to.as_ref()
        }
    }
}

/// What to store, now that the node has said that it has `theirs`.
pub fn take_over(fleet: &Fleet, node: &NodeName, theirs: Assignment, now: Timestamp) -> Vec<Write> {
    let service = &theirs.service.clone();
    let is_current =
        |it: &NodeState| is_needed(fleet, service, it) && it.generation_of(service) <= theirs.generation;
    let is_due = fleet.nodes.get(node).is_some_and(is_current) && fleet.running_operation(service).is_none();
    let Some(stored) = fleet.services.get(service).filter(|_| is_due) else { return Vec::new() };
    if stored.placements.get(node).is_some_and(|ours| ours.precedence(theirs.generation) == Precedence::Newer)
    {
        return Vec::new();
    }
    let (mut record, mut writes) = (stored.clone(), Vec::new());
    let generation = generations::next(fleet, service, now).max(theirs.generation + generations::STEP);
    let theirs = Assignment { replaces: Default::default(), is_taken_over: true, ..theirs };
    let mut tell = |what: String| {
        let event = events::of_node(node, Severity::Warning, &what);
        writes.push(Write::Event(now, Event { service: service.to_string(), ..event }));
    };
    record.visited.insert(node.clone());

    match (&theirs.spec, rival(stored, node, theirs.replica)) {
        (None, _) => take_removal(&mut record, node, theirs),
        // It was started by hand after its replica had left, so each copy may have writes that the other lacks.
        (Some(_), _)
            if let Some(home) = newer_home(stored, node, &theirs).filter(|_| theirs.direct.is_some()) =>
        {
            tell(format!(
                "has a copy of {service} that was changed with --direct after it moved to {home}; both are left as they are"
            ));
            record.placements.remove(node);
        }
        (Some(_), Some((home, rival))) if rival.placed_at >= theirs.placed_at => {
            tell(format!("has a copy of {service} from before it moved to {home}, which is removed"));
            record.placements.insert(node.clone(), superseded(stored, &theirs, home, generation));
        }
        (Some(spec), rival) => {
            if theirs.direct.is_none() {
                tell(format!(
                    "has a newer record of {service} than the master had, which the master has taken over"
                ));
            }
            if let Some((former, rival)) = rival {
                record.placements.insert(former.clone(), superseded(stored, rival, node, generation));
                record.pass_data(former, node);
            }
            if spec.keeps_data() && !record.data_nodes.contains(node) {
                record.data_nodes.push(node.clone());
            }
            if theirs.revision > record.revision {
                let (number, spec, images) = (theirs.revision, spec.clone(), theirs.images.clone());
                (record.revision, record.spec, record.images) = (number, spec.clone(), images.clone());
                record.is_rolled_back = false;
                let (author, origin) = (format!("(found on {node})"), String::new());
                writes.push(Write::Revision(Revision {
                    number,
                    spec,
                    images,
                    author,
                    created_at: now,
                    restores: None,
                    origin,
                }));
            }
            record.placements.insert(node.clone(), theirs);
        }
    }
    writes.push(Write::Service(record));
    writes
}

/// If the replica has moved on, its new node is given a placement at once. So even while that node is away,
/// nothing starts the service elsewhere, without its data.
fn take_removal(record: &mut ServiceRecord, node: &NodeName, removal: Assignment) {
    let moved_to = removal.moved_to.clone();
    let was_deployed = record.placements.insert(node.clone(), removal).filter(|ours| ours.spec.is_some());
    let Some(home) = moved_to.filter(|_| was_deployed.is_some() || record.data_nodes.contains(node)) else {
        return;
    };
    record.pass_data(node, &home);
    if record.placements.get(&home).is_none_or(|it| it.spec.is_none()) {
        let last = was_deployed.unwrap_or_else(|| Assignment {
            spec: Some(record.spec.clone()),
            images: record.images.clone(),
            revision: record.revision,
            ..Assignment::nothing(record.name.clone())
        });
        record.visited.insert(home.clone());
        record
            .placements
            .insert(home, Assignment { generation: FORWARDED, replaces: Default::default(), ..last });
    }
}
