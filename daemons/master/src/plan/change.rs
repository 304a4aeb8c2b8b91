//! Deciding a deploy, a rollback, an adoption, a stop, a start, a restart or an undeploy.

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    assignment::{Assignment, Change, Order, surviving_pins},
    names::{NodeName, Target},
    spec::ServiceSpec,
    v1::NodeAction,
};

use super::{
    Intent, generations, moves,
    placement::{Choice, fits, has_room, place, reachable},
};
use crate::model::{
    fleet::Fleet,
    records::ServiceRecord,
    rollout::{NodeTask, Stage, TaskState},
};

/// The nodes that the change is for.
fn destinations(
    fleet: &Fleet,
    change: &Change,
    target: &Target,
    named: Option<&NodeName>,
) -> Result<Vec<Choice>, Refusal> {
    let service = &target.service;
    let record = fleet.services.get(service);
    let run_on = |node: &NodeName| Choice::run(node, "runs it");
    let deployed =
        Vec::from_iter(record.into_iter().flat_map(|it| it.deployed()).map(|(node, _)| run_on(node)));
    match (change.spec(), named) {
        (Some(_), Some(_)) if !deployed.is_empty() => {
            Err(Refusal::taken(format!("{service} is deployed already, so there is nothing to adopt")))
        }
        (Some(_), Some(node)) => Ok(vec![run_on(node)]),
        // One component never moves by itself.
        (Some(_), None) if target.component.is_some() && !deployed.is_empty() => Ok(deployed),
        (Some(_), None) if target.component.is_some() && fleet.node_of(service).is_some() => {
            Err(fleet.unknown_service(service))
        }
        (Some(spec), None) => place(fleet, spec),
        (None, _) if !deployed.is_empty() => Ok(deployed),
        // Asking again for a removal that is still unconfirmed.
        (None, _) => record
            .filter(|record| *change == Change::Undeploy && !record.placements.is_empty())
            .map(|record| record.placements.keys().map(run_on).collect())
            .ok_or_else(|| fleet.unknown_service(service)),
    }
}

/// What the node is sent. It is built on the node's placement, so only a change that brings a definition
/// changes the version that runs.
fn order_for(
    fleet: &Fleet,
    change: &Change,
    target: &Target,
    node: &NodeName,
    generation: u64,
) -> Result<Order, Refusal> {
    let (service, record) = (&target.service, fleet.services.get(&target.service));
    let present =
        fleet.placement(service, node).cloned().unwrap_or_else(|| Assignment::nothing(service.clone()));
    let mut order = present.after(change, target)?;
    let next = order.assignment_mut();
    next.generation = generation;
    // An undeploy holds whatever the node has done meanwhile.
    if *change != Change::Undeploy || next.sets_aside {
        next.replaces = generations::known(fleet, service, node);
    }
    if let Some((_, spec)) = change.spec().zip(next.spec.as_ref()) {
        if let (Change::Deploy { .. }, None, Some(record)) = (change, &present.spec, record) {
            next.images = surviving_pins(&record.images, &record.spec, spec);
        }
        next.revision = ServiceRecord::revision_for(record, spec, &next.images);
        let secrets = spec.secret_names().into_iter().filter_map(|name| fleet.secrets.get(name));
        next.secrets_version = secrets.map(|secret| secret.version).max().unwrap_or_default();
    }
    if change.spec().is_some() || record.is_some_and(|it| next.spec.as_ref() == Some(&it.spec)) {
        (next.direct, next.is_taken_over) = (None, false);
    }
    Ok(order)
}

/// A new version may change its data in a way that the old one can't read.
fn gives_data_to_another_image(fleet: &Fleet, spec: &ServiceSpec, pulls: bool) -> bool {
    let Some(record) = fleet.services.get(&spec.name).filter(|_| !spec.snapshot.not_before_deploy) else {
        return false;
    };
    let mut specs = Vec::from_iter(record.deployed().flat_map(|(_, it)| &it.spec));
    // The data of a service that is undeployed waits on its node.
    if specs.is_empty() && super::data::snapshot_source(fleet, &spec.name).is_ok() {
        specs.push(&record.spec);
    }
    specs.iter().any(|before| {
        before.components.iter().filter(|old| !old.volumes.is_empty()).any(|old| {
            let is_olds = |host: &std::path::Path| old.volumes.iter().any(|it| it.host == host);
            // A component that has been renamed is known by its volumes.
            let mut heirs = spec.components.iter().filter(|new| {
                new.name == old.name
                    || before.component(&new.name).is_none()
                        && new.volumes.iter().any(|it| is_olds(it.host.as_path()))
            });
            heirs.any(|new| pulls || new.image != old.image)
        })
    })
}

/// Gives each copy its replica's name. One that arrives as another leaves is that replica, moved.
fn name_replicas(fleet: &Fleet, intent: &mut Intent) {
    let (service, rollout) = (&intent.target.service, &mut intent.rollout);
    let mut leaving = rollout.dropped.iter().filter_map(|node| fleet.placement(service, node));
    for (task, offset) in rollout.tasks.iter_mut().zip(0..) {
        let Some(next) = task.trial.as_mut().map(|trial| &mut trial.assignment) else { continue };
        if !fleet.is_deployed_on(service, &task.node) {
            (next.replica, next.placed_at) = (leaving.next().map_or(0, |it| it.replica), next.generation);
        }
        if next.replica == 0 {
            next.replica = next.generation + offset;
        }
    }
}

pub fn intend(
    fleet: &Fleet,
    change: &Change,
    target: &Target,
    named: Option<&NodeName>,
    now: Timestamp,
) -> Result<Intent, Refusal> {
    let (service, generation) = (&target.service, generations::next(fleet, &target.service, now));
    let mut intent = Intent::new(change.kind(), target.clone(), destinations(fleet, change, target, named)?);
    let chosen = intent.choices.iter().filter(|it| it.action == NodeAction::Run);
    let chosen = Vec::from_iter(chosen.map(|it| it.node.clone()));
    let is_any_reachable =
        chosen.iter().any(|name| fleet.nodes.get(name).is_some_and(|it| reachable(it).is_ok()));
    for name in &chosen {
        let (node, order) = (fleet.node(name)?, order_for(fleet, change, target, name, generation)?);
        let takes_over = named.is_some() || (node.runs(service) && fleet.placement(service, name).is_none());
        let mut task = NodeTask { takes_over, ..NodeTask::new(name.clone(), None) };
        let refuse = |unfit| Refusal::unmet(format!("cannot {} {target}: {name} {unfit}", change.kind()));
        match (reachable(node), change.spec().and(order.assignment().spec.as_ref())) {
            // A removal is stored whatever the node's state, so that it can't be forgotten.
            _ if *change == Change::Undeploy => {}
            // One lost copy must not keep the others from being changed.
            (Err(unfit), spec) if is_any_reachable => {
                spec.map_or(Ok(()), |spec| has_room(fleet, node, spec)).map_err(refuse)?;
                (task.state, task.error) = (TaskState::Deferred, format!("{name} {unfit}"))
            }
            (Err(unfit), _) => return Err(refuse(unfit)),
            (Ok(()), Some(spec)) => fits(fleet, node, spec).map_err(refuse)?,
            (Ok(()), None) => {}
        }
        match order {
            Order::Trial(trial) => task.trial = Some(trial),
            Order::Settled(assignment) => intent.settled.push((name.clone(), assignment)),
        }
        intent.rollout.tasks.push(task);
    }
    intent.rollout.tasks.sort_by_key(|task| task.state == TaskState::Deferred);

    if let Some(spec) = change.spec().and(intent.spec().cloned()) {
        fleet.check_names(&spec)?;
        super::ports::check_public(fleet, &spec)?;
        fleet.check_secrets(&spec)?;
        moves::account_for_data(fleet, &mut intent, &spec, now)?;
        if let Change::Deploy { pull, .. } = change
            && gives_data_to_another_image(fleet, &spec, *pull)
        {
            intent.rollout.stage = Stage::Snapshotting;
        }
        let left_alone = fleet.unrecorded_copies(service).filter(|node| !chosen.contains(node));
        intent.warnings.extend(
            left_alone
                .map(|node| format!("a copy that the master has no record of goes on running on {node}")),
        );
    }
    name_replicas(fleet, &mut intent);
    if let Change::Rollback { revision, .. } = change {
        intent.rollout.restores = Some(*revision);
    }
    Ok(intent)
}
