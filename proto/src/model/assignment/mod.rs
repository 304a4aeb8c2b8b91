//! What a node should run of one service, and what each operation makes of that. The master and an
//! agent that is addressed directly decide by the same function.

mod wire;

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use litemap::LiteMap;
pub use wire::{names, texts};

use crate::{
    Refusal, SmallSet,
    names::{ComponentName, NodeName, ServiceName, Target},
    spec::{ComponentSpec, ServiceSpec},
    store,
    text::suggest,
    v1::{self, OperationKind},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Assignment {
    pub service: ServiceName,
    /// A node never goes back to a lower one. A direct change adds one, and the master far more.
    pub generation: u64,
    pub revision: u64,
    /// `None`: removed from the node.
    pub spec: Option<Arc<ServiceSpec>>,
    pub stopped: BTreeSet<ComponentName>,
    pub images: Pins,
    /// Of a removal: its data has moved on, and what is left on the node is to be set aside.
    pub sets_aside: bool,
    /// The newest version among its secrets when it was deployed.
    pub secrets_version: u64,
    /// The generations that its author knew the node might have. Empty: it replaces any lower one.
    pub replaces: SmallSet<u64>,
    /// Names the replica, wherever it moves. Zero: it has no name yet.
    pub replica: u64,
    /// The generation that last made this node the replica's home. Of two nodes that have one replica, the
    /// higher has its newest data.
    pub placed_at: u64,
    /// Of a removal: the node that has the replica now.
    pub moved_to: Option<NodeName>,
    /// What was last done to it on the agent itself.
    pub direct: Option<Box<store::DirectChange>>,
    /// The master learned of it from the node, and no operator has confirmed it since.
    pub is_taken_over: bool,
    /// The components whose `ports` with no address are private. One that was deployed by release 0.1.0, or was
    /// adopted, has them on every interface until its next deploy.
    pub private_ports: SmallSet<ComponentName>,
}

/// How an assignment stands to the one that a node has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precedence {
    Same,
    Newer,
    /// The node has one that this one's author did not know of.
    Outdated,
}

/// By component, what its tag named when it was deployed. A `BTreeMap` would take 1 KiB for one.
pub type Pins = Arc<LiteMap<String, store::ImagePin>>;

/// With no spare room.
pub fn pins(pairs: impl IntoIterator<Item = (String, store::ImagePin)>) -> Pins {
    Arc::new(LiteMap::from_iter(pairs).clone())
}

/// Two nodes may have come by one image in different ways.
pub fn same_images(ours: &Pins, theirs: &Pins) -> bool {
    let same = |a: &store::ImagePin, b: &store::ImagePin| {
        a.id == b.id || (a.pulled && a.digest == b.digest && !a.digest.is_empty())
    };
    ours.keys().eq(theirs.keys()) && ours.values().zip(theirs.values()).all(|(a, b)| same(a, b))
}

/// The number of the revision that runs `spec` with `images`, given the last one's number, spec and images.
pub fn next_revision(last: Option<(u64, &ServiceSpec, &Pins)>, spec: &ServiceSpec, images: &Pins) -> u64 {
    last.map_or(1, |(number, had, pins)| number + u64::from(had != spec || !same_images(pins, images)))
}

/// Those of `before`'s pins that `after` has the same image reference for.
pub fn surviving_pins(had: &Pins, before: &ServiceSpec, after: &ServiceSpec) -> Pins {
    let kept = after
        .components
        .iter()
        .filter(|it| before.component(&it.name).is_some_and(|old| old.image == it.image));
    pins(kept.filter_map(|it| Some((it.name.to_string(), had.get(it.name.as_str())?.clone()))))
}

/// An assignment that is kept only if the node gets it running.
#[derive(Debug, Clone, PartialEq)]
pub struct Trial {
    pub assignment: Assignment,
    /// The components that must come up.
    pub targets: BTreeSet<ComponentName>,
    pub mode: TrialMode,
    /// For an adoption, by component.
    pub containers: BTreeMap<String, String>,
    /// For a move: by component, the status of each that has run to its end, and so is not run again.
    pub finished: BTreeMap<String, i32>,
}

crate::keywords! {
    /// What becomes of a target that is running already and whose spec did not change.
    pub enum TrialMode as "trial mode" {
        /// It is left alone.
        Start = "start",
        Restart = "restart",
        /// It is replaced if its tag now names another image on the node, unless it has volumes.
        Deploy = "deploy",
        /// Its image is pulled, and it is replaced if that is another.
        Pull = "pull",
        /// It is replaced unless it runs the pinned image.
        Exact = "exact",
        /// It is a container of someone else's, and is taken over as it runs.
        Adopt = "adopt",
    }
}

impl TrialMode {
    /// Whether it brings a definition, and with it the secrets' present values.
    pub fn deploys(self) -> bool {
        !matches!(self, Self::Start | Self::Restart)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Order {
    /// Stored at once, and worked towards for as long as it takes.
    Settled(Assignment),
    Trial(Trial),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    Deploy { spec: Arc<ServiceSpec>, pull: bool },
    Rollback { spec: Arc<ServiceSpec>, images: Pins, revision: u64 },
    Adopt { spec: Arc<ServiceSpec>, containers: BTreeMap<String, String> },
    Undeploy,
    Stop,
    Start,
    Restart,
}

impl Change {
    pub fn adoption(spec: Arc<ServiceSpec>, containers: BTreeMap<String, String>) -> Result<Self, Refusal> {
        match spec.components.iter().find(|it| !containers.contains_key(it.name.as_str())) {
            Some(unnamed) => Err(Refusal::invalid(format!("no container is named for {}", unnamed.name))),
            None => Ok(Self::Adopt { spec, containers }),
        }
    }

    /// The definition that it brings.
    pub fn spec(&self) -> Option<&Arc<ServiceSpec>> {
        match self {
            Self::Deploy { spec, .. } | Self::Rollback { spec, .. } | Self::Adopt { spec, .. } => Some(spec),
            Self::Undeploy | Self::Stop | Self::Start | Self::Restart => None,
        }
    }

    pub fn kind(&self) -> OperationKind {
        match self {
            Self::Deploy { .. } => OperationKind::Deploy,
            Self::Rollback { .. } => OperationKind::Rollback,
            Self::Adopt { .. } => OperationKind::Adopt,
            Self::Undeploy => OperationKind::Undeploy,
            Self::Stop => OperationKind::Stop,
            Self::Start => OperationKind::Start,
            Self::Restart => OperationKind::Restart,
        }
    }
}

impl Order {
    pub fn assignment(&self) -> &Assignment {
        match self {
            Self::Settled(assignment) | Self::Trial(Trial { assignment, .. }) => assignment,
        }
    }

    pub fn assignment_mut(&mut self) -> &mut Assignment {
        match self {
            Self::Settled(assignment) | Self::Trial(Trial { assignment, .. }) => assignment,
        }
    }
}

/// The components of `spec` that `target` names.
pub fn select(spec: &ServiceSpec, target: &Target) -> Result<BTreeSet<ComponentName>, Refusal> {
    let names = || spec.components.iter().map(|component| &component.name);
    match &target.component {
        Some(wanted) if spec.component(wanted).is_none() => {
            let all: Vec<_> = names().map(ComponentName::as_str).collect();
            let hint = suggest(wanted.as_str(), all.iter().copied(), &format!("it has: {}", all.join(", ")));
            Err(Refusal::not_found(format!("{} has no component \"{wanted}\"; {hint}", spec.name)))
        }
        _ => Ok(names().filter(|name| target.covers(name)).cloned().collect()),
    }
}

/// The one component that a command is for. Where `target` names a whole service, those that are `preferred` come
/// before the others.
pub fn select_one<'a>(
    spec: &'a ServiceSpec,
    target: &Target,
    preferred: impl Fn(&ComponentSpec) -> bool,
) -> Result<&'a ComponentSpec, Refusal> {
    let names = select(spec, target)?;
    let mut chosen = Vec::from_iter(spec.components.iter().filter(|it| names.contains(&it.name)));
    if chosen.iter().any(|it| preferred(it)) {
        chosen.retain(|it| preferred(it));
    }
    match chosen[..] {
        [only] => Ok(only),
        _ => {
            let all = Vec::from_iter(names.iter().map(|name| format!("{}/{name}", spec.name)));
            Err(Refusal::invalid(format!("name one component: {}", all.join(", "))))
        }
    }
}

impl Assignment {
    pub fn nothing(service: ServiceName) -> Self {
        Self {
            service,
            generation: 0,
            revision: 0,
            spec: None,
            stopped: BTreeSet::new(),
            images: Pins::default(),
            sets_aside: false,
            secrets_version: 0,
            replaces: SmallSet::default(),
            replica: 0,
            placed_at: 0,
            moved_to: None,
            direct: None,
            is_taken_over: false,
            private_ports: SmallSet::default(),
        }
    }

    /// A node that is behind all that the author knew of, as after the loss of its database, has nothing newer.
    pub fn precedence(&self, accepted: u64) -> Precedence {
        let is_foreseen =
            self.replaces.contains(&accepted) || self.replaces.first().is_none_or(|it| accepted < *it);
        match self.generation.cmp(&accepted) {
            Ordering::Equal => Precedence::Same,
            Ordering::Greater if is_foreseen => Precedence::Newer,
            Ordering::Greater | Ordering::Less => Precedence::Outdated,
        }
    }

    /// Whether both run the same definition, images and secrets.
    pub fn has_same_version(&self, other: &Self) -> bool {
        self.spec == other.spec
            && same_images(&self.images, &other.images)
            && self.secrets_version == other.secrets_version
            && self.private_ports == other.private_ports
    }

    /// Under the same generation.
    pub fn removal(&self) -> Self {
        let Self { generation, revision, replica, placed_at, .. } = *self;
        Self { generation, revision, replica, placed_at, ..Self::nothing(self.service.clone()) }
    }

    /// A trial that brings up whatever of it is not stopped.
    pub fn tried(self, mode: TrialMode) -> Trial {
        let names =
            self.spec.iter().flat_map(|spec| &spec.components).map(|component| component.name.clone());
        let targets = names.filter(|name| !self.stopped.contains(name)).collect();
        Trial { assignment: self, targets, mode, containers: BTreeMap::new(), finished: BTreeMap::new() }
    }

    pub fn wants_running(&self, component: &ComponentName) -> bool {
        !self.stopped.contains(component)
            && self.spec.as_ref().is_some_and(|spec| spec.component(component).is_some())
    }

    /// An agent that has lost a field of the spec, or `private_ports`, gets another.
    pub fn spec_digest(&self) -> String {
        self.spec.as_ref().map(|spec| spec.digest()).unwrap_or_default()
            + &texts(&self.private_ports).join(" ")
    }

    /// The order that makes this change. Its generation and revision are left for the caller to raise.
    pub fn after(&self, change: &Change, target: &Target) -> Result<Order, Refusal> {
        let mut next = Self { sets_aside: false, moved_to: None, ..self.clone() };
        let deployed = || {
            let spec = self.spec.as_ref().ok_or_else(|| {
                Refusal::not_found(format!("{0} is not deployed; run `mcp deploy {0}`", self.service))
            })?;
            select(spec, target)
        };
        let (targets, mode) = match change {
            Change::Undeploy if target.component.is_some() => {
                let message = "undeploy takes a whole service; to drop one component, remove it from the \
                               definition and deploy";
                return Err(Refusal::invalid(message));
            }
            Change::Undeploy => {
                return Ok(Order::Settled(Self {
                    sets_aside: self.sets_aside,
                    moved_to: self.moved_to.clone(),
                    ..self.removal()
                }));
            }
            Change::Rollback { .. } | Change::Adopt { .. } if target.component.is_some() => {
                return Err(Refusal::invalid(format!("{} takes a whole service", change.kind())));
            }
            Change::Rollback { spec, images, .. } => {
                (next.spec, next.images) = (Some(spec.clone()), images.clone());
                (select(spec, target)?, TrialMode::Exact)
            }
            Change::Adopt { .. } if self.spec.is_some() => {
                return Err(Refusal::taken(format!(
                    "{target} is deployed already, so there is nothing to adopt"
                )));
            }
            Change::Adopt { spec, containers } => {
                next.spec = Some(spec.clone());
                return Ok(Order::Trial(Trial {
                    containers: containers.clone(),
                    ..next.tried(TrialMode::Adopt)
                }));
            }
            Change::Stop => {
                next.stopped.extend(deployed()?);
                return Ok(Order::Settled(next));
            }
            Change::Start => (deployed()?, TrialMode::Start),
            Change::Restart => (deployed()?, TrialMode::Restart),
            Change::Deploy { spec, pull } => {
                let chosen = select(spec, target)?;
                let merged = self.merged(spec, target)?;
                next.images = self
                    .spec
                    .as_ref()
                    .map(|old| surviving_pins(&self.images, old, &merged))
                    .unwrap_or_default();
                next.spec = Some(merged);
                (chosen, if *pull { TrialMode::Pull } else { TrialMode::Deploy })
            }
        };
        if let Some(spec) = next.spec.as_ref().filter(|_| mode.deploys()) {
            let is_private = |it: &&ComponentSpec| {
                it.has_unaddressed_ports()
                    && (targets.contains(&it.name) || self.private_ports.contains(&it.name))
            };
            next.private_ports =
                spec.components.iter().filter(is_private).map(|it| it.name.clone()).collect();
        }
        let kept = |name| next.spec.as_ref().is_some_and(|spec| spec.component(name).is_some());
        next.stopped = self.stopped.difference(&targets).filter(|name| kept(name)).cloned().collect();
        Ok(Order::Trial(Trial {
            assignment: next,
            targets,
            mode,
            containers: BTreeMap::new(),
            finished: BTreeMap::new(),
        }))
    }

    /// What runs now, with only the target taken from `offered`.
    fn merged(&self, offered: &Arc<ServiceSpec>, target: &Target) -> Result<Arc<ServiceSpec>, Refusal> {
        let Some(component) = target.component.as_ref().and_then(|name| offered.component(name)) else {
            return Ok(offered.clone());
        };
        let mut merged = match &self.spec {
            Some(running) => ServiceSpec::clone(running),
            None => ServiceSpec { components: Vec::new(), ..ServiceSpec::clone(offered) },
        };
        match merged.components.iter_mut().find(|running| running.name == component.name) {
            Some(running) => *running = component.clone(),
            None => merged.components.push(component.clone()),
        }
        ServiceSpec::try_from(v1::ServiceSpec::from(&merged)).map(Arc::new).map_err(|invalid| {
            let message =
                format!("{target} does not fit what is deployed ({invalid}); deploy the whole service");
            Refusal::unmet(message)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deploy(tag: &str) -> Change {
        let component = |name: &str| v1::ComponentSpec {
            name: name.into(),
            image: format!("{name}:{tag}"),
            ..Default::default()
        };
        let wire = v1::ServiceSpec {
            name: "wiki".into(),
            components: ["web", "db"].map(component).into(),
            ..Default::default()
        };
        Change::Deploy { spec: Arc::new(wire.try_into().unwrap()), pull: false }
    }

    fn apply(changes: &[(Change, &str)]) -> Result<Assignment, Refusal> {
        changes.iter().try_fold(Assignment::nothing("wiki".parse().unwrap()), |now, (change, target)| {
            Ok(now.after(change, &target.parse().unwrap())?.assignment().clone())
        })
    }

    #[test]
    fn deploying_one_component_leaves_the_others_as_they_were() {
        let after =
            apply(&[(deploy("v1"), "wiki"), (Change::Stop, "wiki"), (deploy("v2"), "wiki/web")]).unwrap();
        let versions: Vec<_> = after.spec.unwrap().components.iter().map(|part| part.version()).collect();
        assert_eq!(versions, ["v2", "v1"]);
        assert_eq!(texts(&after.stopped), ["db"]);
    }

    #[test]
    fn an_assignment_replaces_only_what_its_author_knew_of() {
        let offer = Assignment {
            generation: 9000,
            replaces: SmallSet::from_iter([3000, 5000]),
            ..Assignment::nothing("wiki".parse().unwrap())
        };
        let verdicts = [0, 3000, 3001, 4000, 5000, 9000, 9001].map(|accepted| offer.precedence(accepted));
        use Precedence::*;
        assert_eq!(verdicts, [Newer, Newer, Outdated, Outdated, Newer, Same, Outdated]);
        assert_eq!(Assignment { replaces: SmallSet::default(), ..offer }.precedence(3001), Newer);
    }

    #[test]
    fn an_unknown_component_is_refused_with_the_nearest_name() {
        let refusal = apply(&[(deploy("v1"), "wiki"), (Change::Stop, "wiki/wbe")]).unwrap_err();
        assert_eq!(refusal.kind, crate::RefusalKind::NotFound);
        assert_eq!(refusal.message, r#"wiki has no component "wbe"; did you mean "web"?"#);
    }
}
