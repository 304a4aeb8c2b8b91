//! Deciding to put a copy on another node: by request, for a new pin, or because its node is lost.

use std::path::Path;

use jiff::Timestamp;
use mcp_proto::{
    ADVISES_SNAPSHOT,
    assignment::{Assignment, TrialMode},
    duration::Period,
    names::{NodeName, ServiceName, Target},
    node::NodeRole,
    spec::{ServiceSpec, Tier},
    v1::{NodeAction, OperationKind},
};
use tonic::Status;

use super::{Choice, Intent, reachable};
use crate::model::{
    fleet::{Fleet, NodeState},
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

fn refusal<T>(message: String) -> Result<T, Status> {
    Err(Status::failed_precondition(message))
}

impl Fleet {
    fn node(&self, name: &NodeName) -> Result<&NodeState, Status> {
        self.nodes.get(name).ok_or_else(|| self.unknown_node(name))
    }

    /// The copy on `from`, as it is, is tried on another node and then removed.
    fn relocate(
        &self,
        kind: OperationKind,
        target: &Target,
        from: &NodeName,
        to: Option<&NodeName>,
    ) -> Result<Intent, Status> {
        let service = &target.service;
        let Some(present @ Assignment { spec: Some(spec), .. }) = self.placement(service, from) else {
            return refusal(format!("{service} is not on {from}; see `mcp ps`"));
        };
        let is_free = |name: &NodeName| self.placement(service, name).is_none_or(|it| it.spec.is_none());
        let to = match to.map(|name| self.node(name)).transpose()? {
            None => self.pick(spec, 1, is_free)?.0.remove(0).node,
            Some(NodeState { record, .. }) if !is_free(&record.name) => {
                return refusal(format!("{service} is on {} already", record.name));
            }
            Some(NodeState { record, .. }) if record.role == NodeRole::Edge => {
                return refusal(format!(
                    "{} is an edge, which takes no moved service; choose a worker",
                    record.name
                ));
            }
            Some(node) => match self.fits(node, spec) {
                Ok(()) => node.record.name.clone(),
                Err(unfit) => return refusal(format!("cannot move {service}: {} {unfit}", node.record.name)),
            },
        };
        let known = self.placement(service, &to).map_or(0, |it| it.generation);
        let generation = known.max(self.node(&to)?.generation_of(service)) + 1;
        let choices = vec![Choice::run(&to, "takes it over"), Choice::remove(from, "gives it up")];
        let mut intent = Intent::new(kind, target.clone(), choices);
        intent.rollout.tasks.push(NodeTask::new(
            to,
            Some(Assignment { generation, ..present.clone() }.tried(TrialMode::Exact)),
        ));
        Ok(intent)
    }

    pub(super) fn intend_failover(&self, lost: &NodeName, target: &Target) -> Result<Intent, Status> {
        if reachable(self.node(lost)?).is_ok() {
            return refusal(format!("{lost} is back"));
        }
        self.relocate(OperationKind::Failover, target, lost, None)
    }

    pub(super) fn intend_migration(
        &self,
        wish: &Relocation,
        target: &Target,
        now: Timestamp,
    ) -> Result<Intent, Status> {
        let service = &target.service;
        let record = self.services.get(service).filter(|it| it.deployed().next().is_some());
        let record = record.ok_or_else(|| self.unknown_service(service))?;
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
                return refusal(format!(
                    "{service} has several copies; name the one to move with --from NODE"
                ));
            }
        };
        if self.has_drifted(service, self.node(from)?) {
            return refusal(format!(
                "{service} was changed on {from} behind the master's back; deploy it first"
            ));
        }
        let mut intent = self.relocate(OperationKind::Migrate, target, from, wish.to.as_ref())?;
        // A process that may fail over has said that it needs nothing of its folder.
        if spec.keeps_data() && !spec.failover {
            self.carry_data(&mut intent, from, wish, now)?;
        }
        Ok(intent)
    }

    /// Makes a deploy that leaves its data's node a move, and warns of data that can't follow.
    pub(super) fn account_for_data(
        &self,
        intent: &mut Intent,
        spec: &ServiceSpec,
        now: Timestamp,
    ) -> Result<(), Status> {
        let (service, record) = (&spec.name, self.services.get(&spec.name));
        let is_chosen = |node: &NodeName| intent.rollout.tasks.iter().any(|task| task.node == *node);
        let unrecorded = self.node_of(service).filter(|node| self.placement(service, node).is_none());
        if let Some(present) = unrecorded.filter(|node| !is_chosen(node)) {
            return refusal(format!(
                "{service} runs on {present}, and the master has no record of it; set node = \"{present}\" and deploy it there first"
            ));
        }
        let left =
            Vec::from_iter(record.into_iter().flat_map(|it| &it.data_nodes).filter(|node| !is_chosen(node)));
        let arrives_empty = matches!(&intent.rollout.tasks[..], [only] if record.is_some_and(|it| !it.data_nodes.contains(&only.node)));
        let can_follow = |source: &&NodeName| {
            intent.rollout.dropped.contains(source)
                || self.nodes.get(*source).is_some_and(|node| reachable(node).is_ok())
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
                self.carry_data(intent, source, &Relocation::default(), now)
            }
            _ => {
                intent.warnings.extend(left.iter().map(|node| {
                    format!("it runs without the data that it had on {node}, which stays there")
                }));
                Ok(())
            }
        }
    }

    fn carry_data(
        &self,
        intent: &mut Intent,
        from: &NodeName,
        wish: &Relocation,
        now: Timestamp,
    ) -> Result<(), Status> {
        let (service, source) = (&intent.target.service, self.node(from)?);
        let age = self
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
                return refusal(format!(
                    "{from} {unfit}; the newest snapshot of {service} is {age} old: to start from that, and lose what was written since, {ADVISES_SNAPSHOT}"
                ));
            }
            (Err(unfit), _, Some(age)) => {
                return refusal(format!(
                    "its data is on {from}, which {unfit}; to start from its snapshot, which is {age} old, undeploy it, deploy it and run `mcp snapshot restore {service}`"
                ));
            }
            (Err(unfit), _, None) => {
                return refusal(format!(
                    "the data of {service} is on {from}, which {unfit}, and there is no snapshot of it"
                ));
            }
        }

        for (to, trial) in intent.rollout.trials() {
            let folders = [source, self.node(to)?].map(|node| node.data_root.join(service.as_str()));
            let stranded = trial
                .assignment
                .spec
                .as_deref()
                .map(|spec| stranded_volumes(spec, &folders))
                .unwrap_or_default();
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
        intent.rollout.movement = Some(Move {
            source: from.clone(),
            force: wish.force,
            from_snapshot: wish.from_snapshot,
            stage: Stage::Checking,
            stopped: self.placement(service, from).map(|it| it.stopped.clone()).unwrap_or_default(),
        });
        Ok(())
    }

    /// Each `failover` service with a copy on a node that has been lost for this long.
    pub fn stranded_copies(&self, patience: Period) -> Vec<(ServiceName, NodeName)> {
        let is_lost = |node: &&NodeState| {
            !node.is_vouched_for && node.down_since.is_some_and(|since| since.elapsed() >= patience.0)
        };
        let copies = self
            .nodes
            .values()
            .filter(is_lost)
            .flat_map(|node| node.placed.iter().map(|service| (service, &node.record.name)));
        let fails_over = |(service, node): &(&ServiceName, &NodeName)| {
            self.placement(service, node).and_then(|it| it.spec.as_ref()).is_some_and(|spec| spec.failover)
        };
        copies.filter(fails_over).map(|(service, node)| (service.clone(), node.clone())).collect()
    }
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
