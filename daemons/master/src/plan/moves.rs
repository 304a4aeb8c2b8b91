//! Deciding to put a copy on another node: by request, for a new pin, or because its node is lost.

use std::path::Path;

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    assignment::{Assignment, Trial, TrialMode},
    duration::Period,
    names::{NodeName, ServiceName, Target},
    node::NodeRole,
    spec::{ServiceSpec, Tier},
    v1::{NodeAction, OperationKind, Remedy},
};

use super::{
    Choice, Intent, generations,
    placement::{fits, pick},
    reachable, spread,
};
use crate::model::{
    fleet::Fleet,
    node::NodeState,
    rollout::{Move, NodeTask, Stage},
};

#[derive(Debug, Clone, Default)]
pub struct Relocation {
    /// `None`: where its only copy is.
    pub from: Option<NodeName>,
    /// `None`: wherever placement puts it.
    pub to: Option<NodeName>,
    pub force: bool,
    pub from_snapshot: bool,
}

fn refusal<T>(message: String) -> Result<T, Refusal> {
    Err(Refusal::unmet(message))
}

/// Keeps a moved copy from running again what has run to its end on `source`. A job that others depend on may
/// have filled their volumes, so it does run again unless the data comes along whole.
pub fn keep_finished(trial: &mut Trial, source: &NodeState, carries_data: bool) {
    let Some((spec, report)) =
        trial.assignment.spec.as_ref().zip(source.reports.get(&trial.assignment.service))
    else {
        return;
    };
    for component in
        spec.components.iter().filter(|it| carries_data || !spec.keeps_data() || !spec.is_job(it))
    {
        if let Some(status) = report.finished.get(component.name.as_str()) {
            trial.finished.insert(component.name.to_string(), *status);
            trial.targets.remove(&component.name);
        }
    }
}

/// The copy on `from`, as it is, is tried on another node and then removed.
fn relocate(
    fleet: &Fleet,
    kind: OperationKind,
    target: &Target,
    from: &NodeName,
    to: Option<&NodeName>,
    now: Timestamp,
) -> Result<Intent, Refusal> {
    let service = &target.service;
    let Some(present @ Assignment { spec: Some(spec), .. }) = fleet.placement(service, from) else {
        return refusal(format!("{service} is not on {from}; see `mcp ps`"));
    };
    let is_free = |name: &NodeName| fleet.placement(service, name).is_none_or(|it| it.spec.is_none());
    let to = match to.map(|name| fleet.node(name)).transpose()? {
        None => pick(fleet, spec, 1, is_free)?.0.remove(0).node,
        Some(NodeState { record, .. }) if !is_free(&record.name) => {
            return refusal(format!("{service} is on {} already", record.name));
        }
        Some(NodeState { record, .. }) if record.role == NodeRole::Edge => {
            return refusal(format!(
                "{} is an edge, which takes no moved service; choose a worker",
                record.name
            ));
        }
        Some(node) => match fits(fleet, node, spec) {
            Ok(()) => node.record.name.clone(),
            Err(unfit) => return refusal(format!("cannot move {service}: {} {unfit}", node.record.name)),
        },
    };
    let (generation, replaces) =
        (generations::next(fleet, service, now), generations::known(fleet, service, &to));
    let mut moved = Assignment { generation, replaces, placed_at: generation, ..present.clone() };
    if moved.replica == 0 {
        moved.replica = generation;
    }
    if fleet.services.get(service).is_some_and(|record| record.spec == *spec) {
        (moved.direct, moved.is_taken_over) = (None, false);
    }
    let mut trial = moved.tried(TrialMode::Exact);
    keep_finished(&mut trial, fleet.node(from)?, false);
    let choices = vec![Choice::run(&to, "takes it over"), Choice::remove(from, "gives it up")];
    let mut intent = Intent::new(kind, target.clone(), choices);
    intent.rollout.tasks.push(NodeTask::new(to, Some(trial)));
    Ok(intent)
}

pub fn intend_failover(
    fleet: &Fleet,
    lost: &NodeName,
    target: &Target,
    now: Timestamp,
) -> Result<Intent, Refusal> {
    if reachable(fleet.node(lost)?).is_ok() {
        return refusal(format!("{lost} is back"));
    }
    relocate(fleet, OperationKind::Failover, target, lost, None, now)
}

pub fn intend_migration(
    fleet: &Fleet,
    wish: &Relocation,
    target: &Target,
    now: Timestamp,
) -> Result<Intent, Refusal> {
    let service = &target.service;
    let record = fleet.services.get(service).filter(|it| it.deployed().next().is_some());
    let record = record.ok_or_else(|| fleet.unknown_service(service))?;
    let spec = &record.spec;
    if let Some(pin) = &spec.node {
        let other = wish.to.as_ref().map_or("another node".into(), |to| format!("\"{to}\""));
        return refusal(format!(
            "{service} is pinned; in its definition, change the line node = \"{pin}\" to {other} and deploy, which moves its data too"
        ));
    }
    if spec.tier == Tier::Core {
        return refusal(format!(
            "{service} is a core service, which runs on the master node; change its `tier` first"
        ));
    }
    let nodes = Vec::from_iter(record.deployed().map(|(node, _)| node));
    let from = match (&wish.from, &nodes[..]) {
        (Some(from), _) | (None, &[from]) => from,
        (None, _) => {
            return refusal(format!("{service} has several copies; name the one to move with --from NODE"));
        }
    };
    if fleet.has_drifted(service, fleet.node(from)?)
        && fleet.placement(service, from).is_some_and(|it| it.spec.as_ref() != Some(spec))
    {
        return refusal(format!("{service} was changed on {from} behind the master's back; deploy it first"));
    }
    if spread::is_spread(record) {
        return match fleet.node(from)?.record.is_draining && fleet.is_deployed_on(service, from) {
            true => spread::intend_removal(fleet, from, target),
            false => refusal(format!(
                "{service} is on all nodes; to take it off {from}, drain that or change its labels"
            )),
        };
    }
    if !wish.from_snapshot {
        super::upkeep::check_no_loss(fleet, service)?;
    }
    let mut intent = relocate(fleet, OperationKind::Migrate, target, from, wish.to.as_ref(), now)?;
    fleet.check_secrets(spec)?;
    let changed = fleet.outdated_secrets(record).into_iter();
    intent.warnings.extend(
        changed.map(|name| format!("it gets the present value of the secret {name}, which has changed")),
    );
    // A process that may fail over has said that it needs nothing of its folder.
    if spec.keeps_data() && !spec.failover {
        carry_data(fleet, &mut intent, from, wish, now)?;
    }
    Ok(intent)
}

/// Makes a deploy that leaves its data's node a move, and warns of data that can't follow.
pub fn account_for_data(
    fleet: &Fleet,
    intent: &mut Intent,
    spec: &ServiceSpec,
    now: Timestamp,
) -> Result<(), Refusal> {
    let (service, record) = (&spec.name, fleet.services.get(&spec.name));
    let is_chosen = |node: &NodeName| intent.rollout.tasks.iter().any(|task| task.node == *node);
    let unrecorded = fleet.node_of(service).filter(|node| fleet.placement(service, node).is_none());
    if let Some(present) = unrecorded.filter(|node| !is_chosen(node)) {
        return refusal(format!(
            "{service} runs on {present}, and the master has no record of it; set node = \"{present}\" and deploy it there first"
        ));
    }
    // A node keeps its removal, with the replica's name, until the service moves on or is purged.
    let was_home = |node: &&NodeState| {
        node.reports.get(service).is_some_and(|it| it.removed && it.replica != 0 && it.moved_to.is_empty())
    };
    let homes = Vec::from_iter(fleet.nodes_concerned(service).filter(was_home).map(|node| &node.record.name));
    if let Some(home) = homes
        .first()
        .filter(|_| record.is_none() && spec.keeps_data() && !homes.iter().any(|it| is_chosen(it)))
    {
        return refusal(format!(
            "{service} last ran on {home}, and the master has no record of that; set node = \"{home}\" to use its data there, or run `mcp purge {service}` to start empty"
        ));
    }
    let left =
        Vec::from_iter(record.into_iter().flat_map(|it| &it.data_nodes).filter(|node| !is_chosen(node)));
    let arrives_empty = matches!(&intent.rollout.tasks[..], [only] if record.is_some_and(|it| !it.data_nodes.contains(&only.node)));
    let can_follow = |source: &&NodeName| {
        intent.rollout.dropped.contains(source)
            || fleet.nodes.get(*source).is_some_and(|node| reachable(node).is_ok())
    };
    match left.iter().copied().find(can_follow) {
        Some(source)
            if arrives_empty
                && spec.keeps_data()
                && !spec.failover
                && intent.kind != OperationKind::Adopt =>
        {
            if !intent.rollout.dropped.contains(source) {
                intent.rollout.dropped.push(source.clone());
                intent.choices.retain(|choice| choice.node != *source);
                intent.choices.insert(1, Choice::remove(source, "has its data"));
            }
            carry_data(fleet, intent, source, &Relocation::default(), now)
        }
        _ => {
            intent
                .warnings
                .extend(left.iter().map(|node| {
                    format!("it runs without the data that it had on {node}, which stays there")
                }));
            Ok(())
        }
    }
}

fn carry_data(
    fleet: &Fleet,
    intent: &mut Intent,
    from: &NodeName,
    wish: &Relocation,
    now: Timestamp,
) -> Result<(), Refusal> {
    let (service, source) = (&intent.target.service, fleet.node(from)?);
    let age = fleet
        .snapshots
        .get(service)
        .map(|taken| Period::seconds(now.duration_since(*taken).as_secs().unsigned_abs()));
    match (reachable(source), wish.from_snapshot, age) {
        (Ok(()), false, _) | (Err(_), true, Some(_)) => {}
        (Ok(()), true, _) => {
            return refusal(format!(
                "{from} answers, so its data can be moved whole; leave out --from-snapshot"
            ));
        }
        (Err(unfit), false, Some(age)) if intent.kind == OperationKind::Migrate => {
            let message = format!(
                "{from} {unfit}; the newest snapshot of {service} is {age} old: to start from that, and lose what was written since, add --from-snapshot"
            );
            return Err(Refusal::unmet(message).with(Remedy::FromSnapshot));
        }
        (Err(unfit), _, Some(age)) => {
            return refusal(format!(
                "its data is on {from}, which {unfit}; to start from its snapshot, which is {age} old, undeploy it, run `mcp snapshot restore {service} --node NODE`, and deploy it"
            ));
        }
        (Err(unfit), _, None) => {
            return refusal(format!(
                "the data of {service} is on {from}, which {unfit}, and there is no snapshot of it"
            ));
        }
    }

    for (to, trial) in intent.rollout.trials() {
        let folders = [source, fleet.node(to)?].map(|node| node.data_root.join(service.as_str()));
        let stranded =
            trial.assignment.spec.as_deref().map(|spec| stranded_volumes(spec, &folders)).unwrap_or_default();
        if !stranded.is_empty() {
            return refusal(format!(
                "only the data folder of {service} can be moved, and these volumes are not in it on both nodes: {}; write them as paths inside it",
                stranded.join(", ")
            ));
        }
    }
    intent
        .choices
        .iter_mut()
        .filter(|it| it.action == NodeAction::Remove && it.node == *from)
        .for_each(|it| it.reason = "hands over its data".into());
    let present = fleet.placement(service, from);
    // The source is stopped under the operation's generation, and released under the next.
    let generation = generations::next(fleet, service, now);
    let release = Assignment {
        generation: generation + generations::STEP,
        replaces: generations::known(fleet, service, from).iter().copied().chain([generation]).collect(),
        sets_aside: true,
        moved_to: intent.rollout.tasks.first().map(|task| task.node.clone()),
        ..Assignment::nothing(service.clone())
    };
    let stopped = present.map(|it| it.stopped.clone()).unwrap_or_default();
    let Relocation { force, from_snapshot, .. } = *wish;
    intent.rollout.stage = Stage::Checking;
    intent.rollout.movement =
        Some(Move { source: from.clone(), force, from_snapshot, stopped, release, was_interrupted: false });
    Ok(())
}

/// Each `failover` service with a copy on a node that has been lost for this long.
pub fn stranded_copies(fleet: &Fleet, patience: Period) -> Vec<(ServiceName, NodeName)> {
    let is_lost = |node: &&NodeState| {
        !node.is_vouched_for && node.down_since.is_some_and(|since| since.elapsed() >= patience.0)
    };
    let copies = fleet
        .nodes
        .values()
        .filter(is_lost)
        .flat_map(|node| node.placed.iter().map(|service| (service, &node.record.name)));
    let fails_over = |(service, node): &(&ServiceName, &NodeName)| {
        fleet.placement(service, node).and_then(|it| it.spec.as_ref()).is_some_and(|spec| spec.failover)
    };
    copies.filter(fails_over).map(|(service, node)| (service.clone(), node.clone())).collect()
}

/// A node that has not been heard from since the master started has no known data root, and is taken to have
/// the other's.
fn stranded_volumes(spec: &ServiceSpec, folders: &[impl AsRef<Path>]) -> Vec<String> {
    let known = || folders.iter().map(AsRef::as_ref).filter(|folder| folder.is_absolute());
    let volumes = spec.components.iter().flat_map(|component| &component.volumes);
    let outside =
        volumes.filter(|it| it.host.is_absolute() && !known().all(|folder| it.host.starts_with(folder)));
    outside.map(ToString::to_string).collect()
}
