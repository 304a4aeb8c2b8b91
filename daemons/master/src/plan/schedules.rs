//! Which of a service's nodes starts its scheduled runs.
//!
//! One node holds the schedules, and keeps to them with or without a master. They pass to another only once the first
//! has let go and its last run has ended, and the record of runs passes with them, so that no time is run twice.

use jiff::{SignedDuration, Timestamp};
use mcp_proto::{
    Refusal,
    names::{NodeName, ServiceName},
    store::Schedules,
    v1::{Job, OperationKind, Outcome},
};

use crate::model::{
    fleet::Fleet,
    node::{Link, NodeState},
    records::ServiceRecord,
};

/// A run that is this late is missed. It also covers a small difference between two clocks.
const LATE: SignedDuration = SignedDuration::from_secs(60);

/// As the node said last.
fn of<'a>(node: &'a NodeState, service: &ServiceName) -> Option<&'a Schedules> {
    node.reports.get(service)?.schedules.as_deref()
}

fn holds(node: &NodeState, service: &ServiceName) -> bool {
    of(node, service).is_some_and(|it| it.held)
}

fn has_schedules(record: &ServiceRecord) -> bool {
    record.deployed().flat_map(|(_, it)| &it.spec).any(|spec| spec.scheduled().next().is_some())
}

fn deployed_with_schedules<'a>(fleet: &'a Fleet, service: &ServiceName) -> Option<&'a ServiceRecord> {
    fleet.services.get(service).filter(|record| has_schedules(record))
}

/// One that is lost, and whose copy has been replaced, no longer counts.
pub fn holder<'a>(fleet: &'a Fleet, service: &ServiceName) -> Option<&'a NodeName> {
    let counts =
        |node: &&NodeState| node.link == Link::Up || fleet.is_deployed_on(service, &node.record.name);
    let holders = fleet.nodes_concerned(service).filter(|node| holds(node, service)).filter(counts);
    holders.max_by_key(|node| of(node, service).map(|it| it.term)).map(|node| &node.record.name)
}

pub fn is_unheld(fleet: &Fleet, service: &ServiceName) -> bool {
    deployed_with_schedules(fleet, service).is_some() && holder(fleet, service).is_none()
}

pub fn has_runs(node: &NodeState, service: &ServiceName) -> bool {
    node.link == Link::Up && node.reports.get(service).is_some_and(|it| it.has_runs)
}

/// Whether the node may start a run, or has one under way.
pub fn is_busy(node: &NodeState, service: &ServiceName) -> bool {
    (node.link == Link::Up && holds(node, service)) || has_runs(node, service)
}

#[derive(Debug, Clone, PartialEq)]
pub enum Handover {
    Give(Schedules),
    TakeAway,
}

pub fn owed(fleet: &Fleet, service: &ServiceName, node: &NodeState) -> Option<Handover> {
    let (record, name) = (deployed_with_schedules(fleet, service)?, &node.record.name);
    if let Some(holder) = holder(fleet, service) {
        return (holder != name && holds(node, service)).then_some(Handover::TakeAway);
    }
    let copies = Vec::from_iter(record.deployed().filter_map(|(name, _)| fleet.nodes.get(name)));
    let is_running = |node: &NodeState| {
        let runs = of(node, service).into_iter().flat_map(|it| it.jobs.values());
        node.link == Link::Up && runs.filter_map(|job| job.runs.last()).any(|run| run.is_under_way())
    };
    // A copy that has said nothing since the master started may well be the holder.
    if copies.iter().any(|it| it.link != Link::Up && !it.reports.contains_key(service))
        || fleet.nodes_concerned(service).filter(|it| it.record.name != *name).any(is_running)
    {
        return None;
    }
    let term = |node: &&NodeState| of(node, service).map_or(0, |it| it.term);
    let able = copies.into_iter().filter(|it| it.link == Link::Up && it.runs(service));
    let next = able.min_by_key(|it| (std::cmp::Reverse(term(it)), record.seniority(&it.record.name)))?;
    if next.record.name != *name {
        return None;
    }
    let last = fleet.nodes_concerned(service).max_by_key(term)?;
    let mut schedules = of(last, service).cloned().unwrap_or_default();
    // A lost node may have run more than it has told, so nothing is caught up on.
    for job in schedules.jobs.values_mut().filter(|_| last.link != Link::Up) {
        job.due_after = 0;
        for run in job.runs.iter_mut().filter(|run| run.is_under_way()) {
            (run.outcome, run.error) =
                (Outcome::Failed.into(), format!("was under way when {} was lost", run.node));
        }
    }
    // By the generation too, which follows the clock, so that it is above that of a holder that nobody has heard from.
    let generation = fleet.placement(service, name).map_or(0, |it| it.generation);
    Some(Handover::Give(Schedules { term: (schedules.term + 1).max(generation), ..schedules }))
}

/// What it writes would be lost, if the service's data is being moved or replaced.
pub fn check_may_run(fleet: &Fleet, service: &ServiceName) -> Result<(), Refusal> {
    let operation = fleet.running_operation(service);
    let takes_data = operation.is_some_and(|it| {
        it.operation.kind() == OperationKind::Restore || it.rollout().is_some_and(|it| !it.dropped.is_empty())
    });
    if takes_data { super::check_idle(fleet, service) } else { Ok(()) }
}

/// What is wrong with each of the service's scheduled components, with the node concerned.
pub fn troubles<'a>(
    fleet: &'a Fleet,
    record: &'a ServiceRecord,
    now: Timestamp,
) -> Vec<(String, Option<&'a NodeName>, String)> {
    let service = &record.name;
    let Some((_, placement)) = record.deployed().next().filter(|_| has_schedules(record)) else {
        return Vec::new();
    };
    let Some(node) = holder(fleet, service).and_then(|name| fleet.nodes.get(name)) else {
        let is_lost = |(name, _): (&NodeName, _)| {
            fleet.nodes.get(name).is_some_and(|it| matches!(it.link, Link::Down { .. }))
        };
        let is_stuck = fleet.running_operation(service).is_none() && record.deployed().any(is_lost);
        let due = record.spec.scheduled().filter(|(it, _)| is_stuck && placement.wants_running(&it.name));
        return due
            .map(|(it, _)| {
                (
                    it.name.to_string(),
                    None,
                    "may be missing its runs: no node that answers has its schedule".into(),
                )
            })
            .collect();
    };
    let overdue = |job: &Job, detail: &str| {
        let due = job.next_run.parse().ok().filter(|due| now.duration_since(*due) > LATE)?;
        let why =
            node.why_unreachable().map_or(detail.to_owned(), |why| format!("{} {why}", node.record.name));
        Some(format!("has missed its run at {due}: {why}"))
    };
    let components =
        node.reports.get(service).and_then(|it| it.info.as_ref()).into_iter().flat_map(|it| &it.components);
    let troubled = components.filter_map(|it| {
        let job = it.job.as_deref()?;
        Some((it.name.clone(), Some(&node.record.name), overdue(job, &it.detail).or(job.trouble())?))
    });
    troubled.collect()
}
