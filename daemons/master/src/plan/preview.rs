//! An intent, as the operator is shown it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use mcp_proto::{
    assignment::{Assignment, Trial, TrialMode},
    names::{ComponentName, NodeName},
    node::NodeRole,
    spec::{self, ComponentSpec, ServiceSpec},
    v1::{
        ComponentInfo, ComponentState, FieldChange, NodeAction, Plan, PlannedComponent, PlannedNode,
        UndoneRevision,
    },
};

use super::{Intent, diff};
use crate::model::{
    fleet::Fleet,
    records::Revision,
    rollout::{Stage, TaskState},
};

/// What only the first node can say. Whatever it did not answer is absent.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    /// By component, what its tag names there now.
    pub images: BTreeMap<ComponentName, ImageFacts>,
    /// What runs there, if the master has no record of that.
    pub unrecorded: Option<Arc<ServiceSpec>>,
}

#[derive(Debug, Clone, Default)]
pub struct ImageFacts {
    pub id: String,
    /// The paths that it declares with `VOLUME`.
    pub volumes: Vec<String>,
}

fn short(id: &str) -> String {
    format!("sha256:{}", id.get(..12).unwrap_or(id))
}

fn change(
    component: &str,
    field: impl Into<String>,
    before: Option<String>,
    after: Option<String>,
) -> FieldChange {
    FieldChange { component: component.into(), field: field.into(), before, after }
}

struct Draft<'a> {
    fleet: &'a Fleet,
    intent: &'a Intent,
    facts: &'a Facts,
    trial: &'a Trial,
    spec: &'a ServiceSpec,
    /// A copy that runs now, with its node.
    present: Option<(&'a NodeName, &'a Assignment)>,
    running: Option<&'a ServiceSpec>,
    is_drifted: bool,
    plan: Plan,
}

/// A plan that lacks only the comparison of definitions, which can be slow and needs no fleet.
pub struct Preview {
    plan: Plan,
    /// What runs, and what will.
    specs: Option<(Option<Arc<ServiceSpec>>, Arc<ServiceSpec>)>,
}

impl Preview {
    pub fn of(fleet: &Fleet, intent: &Intent, facts: &Facts) -> Self {
        let nodes = intent.choices.iter().map(|it| PlannedNode {
            name: it.node.to_string(),
            action: it.action.into(),
            reason: it.reason.clone(),
            is_obvious: it.action == NodeAction::None
                && fleet.nodes.get(&it.node).is_some_and(|node| node.record.role == NodeRole::Edge),
        });
        let plan = Plan {
            nodes: nodes.collect(),
            warnings: intent.warnings.clone(),
            revision: intent.rollout.restores.unwrap_or_default(),
            snapshot: intent.rollout.stage == Stage::Snapshotting,
            ..Plan::default()
        };
        let Some(((_, trial), spec)) = intent.rollout.trials().next().zip(intent.spec()) else {
            return Self { plan, specs: None };
        };
        // Of several copies, one that a failed rollout left behind has the most to change.
        let copies = fleet.services.get(&spec.name).into_iter().flat_map(|record| record.deployed());
        let present = copies.min_by_key(|(_, it)| it.spec.as_ref() == Some(spec));
        let running = present.and_then(|(_, it)| it.spec.clone()).or(facts.unrecorded.clone());
        let is_drifted = fleet.nodes_concerned(&spec.name).any(|node| fleet.has_drifted(&spec.name, node));
        let mut draft = Draft {
            fleet,
            intent,
            facts,
            trial,
            spec,
            present,
            running: running.as_deref(),
            is_drifted,
            plan,
        };
        draft.plan.strategy = spec.effective_strategy().to_string();
        draft.components();
        draft.routes();
        draft.downtime();
        draft.warn();
        Self { plan: draft.seal(), specs: Some((running, spec.clone())) }
    }

    pub fn token(&self) -> &str {
        &self.plan.token
    }

    /// `others` are the revisions since the caller's own last, newest first, and then the one before them.
    pub fn complete(self, others: &[Revision]) -> Plan {
        let Self { mut plan, specs: Some((running, spec)) } = self else { return self.plan };
        let differences = diff::between(running.as_deref(), &spec);
        plan.empty &= differences.is_empty();
        plan.undoes = others
            .array_windows()
            .filter_map(|[later, earlier]| undone(&differences, later, earlier))
            .collect();
        plan.warnings.extend(plan.undoes.iter().map(|it| format!("this undoes {it}")));
        plan.changes.splice(..0, differences);
        plan.changes.sort_by(|a, b| a.component.cmp(&b.component));
        plan
    }
}

/// The fields that `later` changed, and that `changes` take back to what they were in `earlier`.
fn undone(changes: &[FieldChange], later: &Revision, earlier: &Revision) -> Option<UndoneRevision> {
    let made = diff::between(Some(&earlier.spec), &later.spec);
    let takes_back = |change: &&FieldChange| {
        made.iter().any(|it| {
            (&it.component, &it.field, &it.before) == (&change.component, &change.field, &change.after)
        })
    };
    let named = |it: &FieldChange| format!("{} {}", it.component, it.field).trim_start().to_owned();
    let fields = Vec::from_iter(changes.iter().filter(takes_back).map(named));
    let (number, author, rollback) = (later.number, later.author.clone(), later.restores.is_some());
    (!fields.is_empty()).then_some(UndoneRevision { number, author, rollback, fields })
}

impl Draft<'_> {
    fn observed(&self, component: &ComponentName) -> impl Iterator<Item = &ComponentInfo> {
        let nodes = self.intent.rollout.tasks.iter().filter_map(|task| self.fleet.nodes.get(&task.node));
        let infos = nodes.filter_map(|node| node.reports.get(&self.spec.name)?.info.as_ref());
        infos.flat_map(|info| &info.components).filter(move |it| it.name == component.as_str())
    }

    /// What makes it another although its definition may be the same.
    fn hidden_changes(&mut self, new: &ComponentSpec, old: &ComponentSpec) -> Vec<FieldChange> {
        let name = new.name.as_str();
        let is_outdated = |secret: &&_| self.observed(&new.name).any(|it| self.fleet.is_outdated(secret, it));
        let mut changes = Vec::from_iter(
            BTreeSet::from_iter(new.secret_names()).into_iter().filter(is_outdated).map(|secret| {
                change(
                    name,
                    format!("secret {secret}"),
                    Some("an earlier value".into()),
                    Some("its present value".into()),
                )
            }),
        );
        let was_open = old.has_unaddressed_ports()
            && self.present.is_some_and(|(_, it)| !it.private_ports.contains(name));
        if was_open && self.trial.assignment.private_ports.contains(name) {
            let (before, after) =
                ("every interface".into(), "the node's private address and loopback".into());
            changes.push(change(name, "ports with no address", Some(before), Some(after)));
        }
        let Some(pin) =
            self.present.and_then(|(_, it)| it.images.get(name)).filter(|_| new.image == old.image)
        else {
            return changes;
        };
        let tagged = self.facts.images.get(&new.name).map(|image| &image.id).filter(|id| **id != pin.id);
        let wanted = match self.trial.mode {
            TrialMode::Exact => {
                self.trial.assignment.images.get(name).map(|it| &it.id).filter(|id| **id != pin.id)
            }
            TrialMode::Deploy if !new.volumes.is_empty() => {
                let kept = format!(
                    "the tag of {name} now names another image; as it has volumes, it takes that only with --pull"
                );
                self.plan.warnings.extend(tagged.map(|_| kept));
                return changes;
            }
            _ => tagged,
        };
        changes.extend(wanted.map(|id| change(name, "image id", Some(short(&pin.id)), Some(short(id)))));
        changes
    }

    fn components(&mut self) {
        let (spec, is_moving) = (self.spec, self.intent.rollout.movement.is_some());
        let planned = |name: &ComponentName, action: &str| PlannedComponent {
            name: name.to_string(),
            action: action.into(),
        };
        for new in spec.start_order() {
            let action = match self.running.and_then(|running| running.component(&new.name)) {
                _ if !self.trial.targets.contains(&new.name) => "keep",
                None => "create",
                Some(old) => {
                    let hidden = self.hidden_changes(new, old);
                    let differs =
                        !hidden.is_empty() || old.shape() != new.shape() || old.backends() != new.backends();
                    self.plan.changes.extend(hidden);
                    let is_down = |it: &ComponentInfo| {
                        !matches!(
                            it.state(),
                            ComponentState::Running
                                | ComponentState::Waiting
                                | ComponentState::Exited
                                | ComponentState::Unknown
                        )
                    };
                    match self.observed(&new.name).any(is_down) {
                        _ if differs || is_moving => "replace",
                        true => "start",
                        false => "keep",
                    }
                }
            };
            self.plan.components.push(planned(&new.name, action));
        }
        let gone = self
            .running
            .into_iter()
            .flat_map(|it| &it.components)
            .filter(|old| spec.component(&old.name).is_none());
        self.plan.components.extend(gone.map(|old| planned(&old.name, "remove")));
    }

    fn routes(&mut self) {
        let zone = &self.fleet.policy.zone;
        let (fleet, service) = (self.fleet, &self.spec.name);
        let names = |spec: Option<&ServiceSpec>| {
            let mut names = BTreeSet::new();
            for served in spec.into_iter().flat_map(|spec| spec.served_names(zone)) {
                let (hostname, route) = (&served.hostname, served.route);
                let is_public_name = route.public && route.own_name() == Some(hostname);
                if is_public_name || route.edge_port().is_some() {
                    names.insert(("public route", fleet.public_address(service, route)));
                }
                if !is_public_name {
                    let rest = route
                        .mode
                        .whole_port()
                        .map_or(route.rules.path.to_string(), |protocol| format!("/{protocol}"));
                    names.insert(("name", format!("{hostname}:{}{rest}", route.port)));
                    continue;
                }
                names.extend(
                    route.rules.redirect_from.iter().map(|it| ("redirect", format!("{it} to {hostname}"))),
                );
                for other in fleet.live_specs().filter(|other| other.name != *service) {
                    let theirs = other.routes().filter(|(_, it)| it.own_name() == Some(hostname));
                    names.extend(theirs.map(|(_, it)| {
                        ("shared hostname", format!("{} serves {hostname}{}/", other.name, it.rules.path))
                    }));
                }
            }
            names
        };
        let (old, new) = (names(self.running), names(Some(self.spec)));
        let gone = old.difference(&new).map(|(field, name)| change("", *field, Some(name.clone()), None));
        let come = new.difference(&old).map(|(field, name)| change("", *field, None, Some(name.clone())));
        self.plan.route_changes = gone.chain(come).collect();
    }

    fn downtime(&mut self) {
        let Some(running) = self.running else { return };
        if let Some(movement) = &self.intent.rollout.movement {
            self.plan.downtime = format!("it is down while its data is copied from {}", movement.source);
            return;
        }
        let replaced = self.plan.components.iter().filter(|it| it.action == "replace").filter_map(|it| {
            let name = it.name.parse().ok()?;
            running.component(&name).zip(self.spec.component(&name))
        });
        let stopped = Vec::from_iter(
            replaced
                .filter(|(old, new)| old.schedule.is_none() && !self.spec.overlaps(old, new))
                .map(|(old, _)| old),
        );
        let stays = self
            .intent
            .rollout
            .tasks
            .iter()
            .filter(|task| task.state == TaskState::Pending && self.has_copy(&task.node));
        if stopped.is_empty() || stays.count() != 1 {
            return;
        }
        let names = Vec::from_iter(stopped.iter().map(|it| it.name.as_str())).join(", ");
        let why = self.spec.reason_to_recreate().unwrap_or("others depend on it or its ports may be fixed");
        let held = if self.spec.routes().next().is_some() {
            "; routed requests wait meanwhile, for up to 30s"
        } else {
            ""
        };
        self.plan.downtime = format!("{names} must stop before being replaced ({why}){held}");
    }

    fn has_copy(&self, node: &NodeName) -> bool {
        self.fleet.placement(&self.spec.name, node).is_some_and(|it| it.spec.is_some())
    }

    fn warn(&mut self) {
        let warnings = &mut self.plan.warnings;
        if self.is_drifted {
            let how = match self.present.and_then(|(_, it)| it.direct.as_ref()) {
                None if self.present.is_some() => "since the master's backup",
                _ => "with --direct",
            };
            warnings.push(format!("it was changed {how}, and this overwrites that"));
        }
        let deferred = self.intent.rollout.tasks.iter().filter(|task| task.state == TaskState::Deferred);
        warnings.extend(deferred.map(|task| format!("{}, and is updated when it answers", task.error)));
        for (name, _) in self.intent.rollout.trials() {
            let problems = self.fleet.nodes.get(name).into_iter().flat_map(|node| node.ailments());
            warnings.extend(problems.map(|problem| format!("{name} is degraded: {problem}")));
        }
        for ComponentSpec { name, volumes, files, ports, .. } in &self.spec.components {
            let mounts = || volumes.iter().map(|it| &*it.container).chain(files.keys().map(Path::new));
            let declared = self.facts.images.get(name).into_iter().flat_map(|image| &image.volumes);
            for path in declared.filter(|path| !mounts().any(|mount| mount == Path::new(path))) {
                warnings.push(format!(
                    "the image of {name} has a VOLUME at {path} that nothing maps, so that data is lost when it is replaced, and is in no snapshot; add \"data:{path}\" to its `volumes`"
                ));
            }
            for port in
                ports.iter().filter(|port| port.address.is_some_and(|address| address.is_unspecified()))
            {
                warnings.push(format!(
                    "{name} publishes port {} on every interface; to keep it private, leave out the address",
                    port.host
                ));
            }
        }
    }

    /// The token leaves out the reasons and the nodes that are passed over, which change with other services.
    fn seal(mut self) -> Plan {
        let (rollout, plan) = (&self.intent.rollout, &self.plan);
        let is_in_place =
            rollout.dropped.is_empty() && rollout.tasks.iter().all(|task| self.has_copy(&task.node));
        let is_kept = plan.components.iter().all(|it| it.action == "keep");
        let secrets = Vec::from_iter(
            self.spec
                .secret_names()
                .into_iter()
                .map(|name| self.fleet.secrets.get(name).map(|it| it.version)),
        );
        let tasks =
            Vec::from_iter(rollout.trials().map(|(node, it)| {
                (node, &it.assignment.replaces, it.mode, &it.targets, &it.assignment.images)
            }));
        let substance = format!(
            "{:?}",
            (
                self.spec.digest(),
                self.running.map(ServiceSpec::digest),
                tasks,
                &rollout.dropped,
                secrets,
                &plan.changes,
                &plan.downtime
            )
        );
        self.plan.empty = is_in_place && is_kept && plan.changes.is_empty() && !self.is_drifted;
        Plan { token: spec::digest(substance.as_bytes()), ..self.plan }
    }
}
