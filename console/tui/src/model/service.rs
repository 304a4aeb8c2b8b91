//! A service or one of its components, as the fleet and the definitions folder together tell it.

use std::sync::Arc;

use jiff::Timestamp;
use mcp_client::model::fleet::{Component, Placement, Service};
use mcp_definition::{Definition, Diagnostic};
use mcp_proto::{
    names::{ComponentName, ServiceName, or_empty},
    v1::{ComponentState, Operation, OperationKind, Outcome},
};

use super::Health;

/// Shared with the task that watches the folder.
#[derive(Debug, Clone, PartialEq)]
pub enum DefinitionFile {
    Valid(Arc<Outline>),
    Invalid(Arc<Diagnostic>),
}

/// The little of a definition that the screen needs.
#[derive(Debug, Clone, PartialEq)]
pub struct Outline {
    pub digest: String,
    pub comment: String,
    pub components: Vec<DefinedComponent>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct DefinedComponent {
    pub name: ComponentName,
    /// These two are empty for a process.
    pub image: String,
    pub version: String,
}

impl From<Result<Definition, Diagnostic>> for DefinitionFile {
    fn from(loaded: Result<Definition, Diagnostic>) -> Self {
        loaded.map_or_else(
            |mistake| Self::Invalid(mistake.into()),
            |Definition { spec, warnings, .. }| {
                let components = spec.components.iter().map(|component| DefinedComponent {
                    name: component.name.clone(),
                    image: or_empty(component.image.as_ref()),
                    version: component.version(),
                });
                Self::Valid(Arc::new(Outline {
                    digest: spec.digest(),
                    components: components.collect(),
                    warnings: warnings.iter().map(Diagnostic::summary).collect(),
                    comment: spec.comment,
                }))
            },
        )
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    NotDeployed,
    Invalid,
    Changing(OperationKind),
    Removing,
    Unreachable,
    Running,
    /// Some components run, and the operator has stopped the others.
    Partial,
    /// Some of its copies serve, and others should and don't.
    Degraded,
    /// That of its worst component.
    NotRunning(ComponentState),
}

fn component_health(state: ComponentState) -> Health {
    match state {
        ComponentState::Running => Health::Good,
        ComponentState::Starting => Health::Busy,
        ComponentState::Stopped | ComponentState::Exited => Health::Idle,
        ComponentState::Restarting | ComponentState::Paused => Health::Warning,
        ComponentState::Unknown => Health::Unknown,
        ComponentState::CrashLoop | ComponentState::Failed | ComponentState::Unhealthy => Health::Bad,
    }
}

impl State {
    pub fn word(self) -> String {
        let word = match self {
            Self::NotRunning(state) => return state.to_string(),
            Self::NotDeployed => "not deployed",
            Self::Invalid => "invalid",
            Self::Changing(OperationKind::Deploy) => "deploying",
            Self::Changing(OperationKind::Stop) => "stopping",
            Self::Changing(OperationKind::Start) => "starting",
            Self::Changing(OperationKind::Restart) => "restarting",
            Self::Changing(OperationKind::Rollback) => "rolling back",
            Self::Changing(OperationKind::Adopt) => "adopting",
            Self::Changing(OperationKind::Failover) => "failing over",
            Self::Changing(OperationKind::Snapshot) => "snapshotting",
            Self::Changing(OperationKind::Restore) => "restoring",
            Self::Changing(OperationKind::Migrate) => "moving",
            Self::Changing(OperationKind::Unknown) => "changing",
            Self::Changing(OperationKind::Undeploy) | Self::Removing => "removing",
            Self::Unreachable => "unreachable",
            Self::Running => "running",
            Self::Partial => "partial",
            Self::Degraded => "degraded",
        };
        word.to_owned()
    }

    pub fn health(self) -> Health {
        match self {
            Self::NotDeployed => Health::Idle,
            Self::Invalid => Health::Bad,
            Self::Changing(_) | Self::Removing => Health::Busy,
            Self::Unreachable => Health::Unknown,
            Self::Degraded => Health::Warning,
            Self::Running | Self::Partial => Health::Good,
            Self::NotRunning(state) => component_health(state),
        }
    }
}

#[derive(Clone, Copy)]
pub struct ServiceRow<'a> {
    pub name: &'a ServiceName,
    /// `None`: the whole service.
    pub component: Option<&'a ComponentName>,
    /// `None`: on all its nodes.
    pub copy: Option<&'a Placement>,
    pub deployed: Option<&'a Service>,
    pub file: Option<&'a DefinitionFile>,
    /// What this machine is doing for a deploy that the master does not have yet.
    pub preparation: Option<&'a Operation>,
}

impl<'a> ServiceRow<'a> {
    pub fn exists(&self) -> bool {
        match self.component {
            Some(component) => self.component_names().contains(&component),
            None => self.deployed.is_some() || self.file.is_some(),
        }
    }

    pub fn outline(&self) -> Option<&'a Outline> {
        match self.file? {
            DefinitionFile::Valid(outline) => Some(outline),
            DefinitionFile::Invalid(_) => None,
        }
    }

    pub fn mistake(&self) -> Option<&'a Diagnostic> {
        match self.file? {
            DefinitionFile::Valid(_) => None,
            DefinitionFile::Invalid(mistake) => Some(mistake),
        }
    }

    pub fn placements(&self) -> &'a [Placement] {
        let all = self.deployed.map_or(&[][..], |service| &service.placements);
        self.copy.map_or(all, std::slice::from_ref)
    }

    /// Less those that are being removed.
    pub fn copies(self) -> impl Iterator<Item = Self> {
        self.placements().iter().filter(|it| !it.removing).map(move |it| Self { copy: Some(it), ..self })
    }

    pub fn is_replicated(&self) -> bool {
        self.wanted_copies() > 1
    }

    /// More than there are, if some could not be placed.
    fn wanted_copies(&self) -> usize {
        let replicas = self.deployed.filter(|_| self.copy.is_none()).map_or(0, |service| service.replicas);
        self.copies().count().max(replicas as usize)
    }

    /// The secrets that have changed since it was deployed.
    pub fn outdated_secrets(&self) -> &'a [String] {
        self.deployed.map_or(&[], |service| &service.outdated_secrets)
    }

    fn is_serving(&self) -> bool {
        matches!(self.observed_state(), State::Running | State::Partial)
    }

    fn covers(&self, name: &ComponentName) -> bool {
        self.component.is_none_or(|only| only == name)
    }

    pub fn components(&self) -> impl Iterator<Item = &'a Component> {
        self.placements().iter().flat_map(|it| &it.components).filter(|it| self.covers(&it.name))
    }

    /// What a silent node said last is left out.
    fn heard(&self) -> impl Iterator<Item = &'a Component> {
        let placements = self.placements().iter().filter(|placement| !placement.stale);
        placements.flat_map(|it| &it.components).filter(|it| self.covers(&it.name))
    }

    pub fn defined(&self) -> impl Iterator<Item = &'a DefinedComponent> {
        self.outline().into_iter().flat_map(|it| &it.components).filter(|it| self.covers(&it.name))
    }

    /// Those deployed or, if there are none, those defined.
    pub fn component_names(&self) -> Vec<&'a ComponentName> {
        let mut names: Vec<_> = self.components().map(|component| &component.name).collect();
        if self.placements().is_empty() {
            names.extend(self.defined().map(|component| &component.name));
        }
        names.sort();
        names.dedup();
        names
    }

    /// The one under way, else the last, if it bears on this row.
    pub fn operation(&self) -> Option<&'a Operation> {
        let known = self.deployed.and_then(|service| service.operation.as_deref());
        let operation = known.filter(|it| it.is_running()).or(self.preparation).or(known)?;
        let is_another_component =
            |only: &ComponentName| !["", only.as_str()].contains(&&*operation.component);
        (!self.component.is_some_and(is_another_component)).then_some(operation)
    }

    pub fn state(&self) -> State {
        match self.operation().filter(|operation| operation.is_running()) {
            Some(operation) => State::Changing(operation.kind()),
            None => self.observed_state(),
        }
    }

    /// Whatever is being done to it.
    pub fn observed_state(&self) -> State {
        let placements = self.placements();
        if placements.is_empty() {
            return if self.mistake().is_some() { State::Invalid } else { State::NotDeployed };
        }
        if placements.iter().all(|placement| placement.removing) {
            return State::Removing;
        }
        if self.is_replicated()
            && self.copies().any(|copy| copy.is_serving())
            && (self.copies().count() < self.wanted_copies()
                || self.copies().any(|copy| copy.observed_state().health().is_problem()))
        {
            return State::Degraded;
        }
        if placements.iter().any(|placement| placement.stale && !placement.removing) {
            return State::Unreachable;
        }
        let states = || self.heard().map(|component| component.state);
        match states().max_by_key(|state| component_health(*state)).unwrap_or_default() {
            ComponentState::Running if states().any(|state| state == ComponentState::Stopped) => {
                State::Partial
            }
            ComponentState::Running => State::Running,
            worst => State::NotRunning(worst),
        }
    }

    /// Its state's, or worse if something else about it calls for attention.
    pub fn health(&self) -> Health {
        let state = self.state();
        let calls_for_attention = self.has_drifted()
            || self.mistake().is_some()
            || !self.outdated_secrets().is_empty()
            || self.failed_operation().is_some()
            || self.placements().iter().any(|placement| placement.stale)
            || self.heard().any(|component| component.unstable);
        match state {
            State::Changing(_) => state.health(),
            _ if calls_for_attention => state.health().max(Health::Warning),
            _ => state.health(),
        }
    }

    pub fn failed_operation(&self) -> Option<&'a Operation> {
        self.operation().filter(|operation| operation.outcome() == Outcome::Failed)
    }

    pub fn has_drifted(&self) -> bool {
        self.placements().iter().any(|placement| placement.drifted)
    }

    /// A node runs it, and the master has no record of it.
    pub fn is_unmanaged(&self) -> bool {
        self.deployed.is_some_and(|service| service.revision == 0 && service.running_operation().is_none())
    }

    /// Whether its definition differs from what was deployed.
    pub fn is_edited(&self) -> bool {
        let differs = |(service, outline): (&Service, &Outline)| service.spec_digest != outline.digest;
        self.deployed.filter(|service| service.revision > 0).zip(self.outline()).is_some_and(differs)
    }

    pub fn comment(&self) -> &'a str {
        let comment = self.deployed.map(|service| &service.comment);
        comment.or(self.outline().map(|outline| &outline.comment)).map_or("", String::as_str)
    }

    pub fn nodes(&self) -> String {
        Vec::from_iter(self.placements().iter().map(|placement| placement.node.as_str())).join(",")
    }

    /// The first that any component has.
    pub fn version(&self) -> Option<&'a str> {
        let defined = self.defined().filter(|_| self.placements().is_empty()).map(|it| &it.version);
        self.components().map(|it| &it.version).chain(defined).map(String::as_str).find(|it| !it.is_empty())
    }

    /// How many components run, of how many. Of a service with replicas, how many copies.
    pub fn ready(&self) -> Option<(usize, usize)> {
        if self.is_replicated() {
            return Some((self.copies().filter(Self::is_serving).count(), self.wanted_copies()));
        }
        let running = self.heard().filter(|component| component.state == ComponentState::Running);
        self.heard().next().map(|_| (running.count(), self.components().count()))
    }

    /// As a share of one core.
    pub fn cpu_used(&self) -> Option<f64> {
        let shares = self.heard().filter_map(|it| it.cpu_millicores).map(|used| f64::from(used) / 1000.0);
        shares.reduce(|sum, share| sum + share)
    }

    pub fn memory_bytes(&self) -> Option<u64> {
        self.heard().filter_map(|component| component.memory_bytes).reduce(u64::saturating_add)
    }

    pub fn restarts(&self) -> Option<u32> {
        self.heard().map(|component| component.restarts).reduce(u32::saturating_add)
    }

    /// Of the component that started last.
    pub fn started_at(&self) -> Option<Timestamp> {
        self.heard().filter_map(|component| component.started_at).max()
    }

    /// The component that is least well among those that have something to say.
    pub fn most_troubled(&self) -> Option<&'a Component> {
        let explained = self.heard().filter(|component| !component.detail.is_empty());
        explained
            .max_by_key(|component| (component_health(component.state).max(Health::Good), component.unstable))
    }
}
