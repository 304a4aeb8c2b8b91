//! A service or one of its components, as the fleet and the definitions folder together tell it.

use std::sync::Arc;

use compact_str::CompactString;
use jiff::Timestamp;
use mcp_client::model::{
    fleet::{Component, Placement, Service},
    jobs::Scheduled,
    state::{Copies, State, component_health},
};
use mcp_definition::{Definition, Diagnostic};
use mcp_proto::{
    names::{ComponentName, ServiceName, or_empty},
    v1::{ComponentState, Operation, Outcome, Traffic},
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
    pub digest: CompactString,
    pub comment: String,
    pub components: Vec<DefinedComponent>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct DefinedComponent {
    pub name: ComponentName,
    /// These two are empty for a process.
    pub image: String,
    pub version: CompactString,
}

impl From<Result<Definition, Diagnostic>> for DefinitionFile {
    fn from(loaded: Result<Definition, Diagnostic>) -> Self {
        loaded.map_or_else(
            |mistake| Self::Invalid(mistake.into()),
            |Definition { spec, warnings, .. }| {
                let components = spec.components.iter().map(|component| DefinedComponent {
                    name: component.name.clone(),
                    image: or_empty(component.image.as_ref()),
                    version: component.version().into(),
                });
                Self::Valid(Arc::new(Outline {
                    digest: spec.digest().into(),
                    components: components.collect(),
                    warnings: warnings.iter().map(Diagnostic::summary).collect(),
                    comment: spec.comment,
                }))
            },
        )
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
    /// The whole service's.
    pub traffic: Option<&'a Traffic>,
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
        self.observed().wanted() > 1
    }

    fn observed(&self) -> Copies<'a> {
        let replicas = self.deployed.filter(|_| self.copy.is_none()).map_or(0, |service| service.replicas);
        Copies { placements: self.placements(), replicas, component: self.component }
    }

    /// The secrets that have changed since it was deployed.
    pub fn outdated_secrets(&self) -> &'a [String] {
        self.deployed.map_or(&[], |service| &service.outdated_secrets)
    }

    fn covers(&self, name: &ComponentName) -> bool {
        self.component.is_none_or(|only| only == name)
    }

    pub fn components(&self) -> impl Iterator<Item = &'a Component> {
        self.placements().iter().flat_map(|it| &it.components).filter(|it| self.covers(&it.name))
    }

    pub fn jobs(&self) -> Vec<Scheduled<'a>> {
        let mut jobs = self.deployed.map(Service::jobs).unwrap_or_default();
        jobs.retain(|it| self.covers(&it.component.name));
        jobs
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
        self.operation_if(|_| true)
    }

    pub fn running_operation(&self) -> Option<&'a Operation> {
        self.operation_if(|outcome| outcome == Outcome::Running)
    }

    /// It decodes none that is not wanted.
    fn operation_if(&self, is_wanted: fn(Outcome) -> bool) -> Option<&'a Operation> {
        let known = self.deployed.and_then(|service| service.operation.as_ref());
        let operation =
            match self.preparation.filter(|_| known.is_none_or(|it| it.outcome != Outcome::Running)) {
                Some(preparation) => Some(preparation).filter(|it| is_wanted(it.outcome()))?,
                None => known.filter(|it| is_wanted(it.outcome))?.get(),
            };
        let is_another_component =
            |only: &ComponentName| !["", only.as_str()].contains(&&*operation.component);
        (!self.component.is_some_and(is_another_component)).then_some(operation)
    }

    pub fn state(&self) -> State {
        match self.running_operation() {
            Some(operation) => State::Changing(operation.kind()),
            None => self.observed_state(),
        }
    }

    /// Whatever is being done to it.
    pub fn observed_state(&self) -> State {
        match self.observed().state() {
            State::NotDeployed if self.mistake().is_some() => State::Invalid,
            State::Running | State::Partial if self.deployed.is_some_and(|it| it.in_maintenance) => {
                State::Maintenance
            }
            State::Running | State::Partial | State::Degraded
                if self.own_traffic().is_some_and(|it| it.failing) =>
            {
                State::Failing
            }
            state => state,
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
            || self.observed().heard().any(|component| component.unstable)
            || self.jobs().iter().any(|it| it.component.active && it.job.trouble().is_some());
        match state {
            State::Changing(_) => state.health(),
            _ if calls_for_attention => state.health().max(Health::Warning),
            _ => state.health(),
        }
    }

    pub fn failed_operation(&self) -> Option<&'a Operation> {
        self.operation_if(|outcome| outcome == Outcome::Failed)
    }

    pub fn has_drifted(&self) -> bool {
        self.placements().iter().any(|placement| placement.drifted)
    }

    /// A node runs it, and the master has no record of it.
    pub fn is_unmanaged(&self) -> bool {
        self.deployed.is_some_and(Service::is_unrecorded)
    }

    /// Whether its definition differs from what was deployed.
    pub fn is_edited(&self) -> bool {
        self.deployed
            .zip(self.outline())
            .is_some_and(|(service, outline)| service.differs_from(&outline.digest))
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
        self.components()
            .map(|it| &it.version)
            .chain(defined)
            .map(CompactString::as_str)
            .find(|it| !it.is_empty())
    }

    /// How many components run, of how many. Of a service with replicas, how many copies.
    pub fn ready(&self) -> Option<(usize, usize)> {
        if self.is_replicated() {
            return Some((
                self.observed().each().filter(|copy| copy.is_serving()).count(),
                self.observed().wanted(),
            ));
        }
        // One that is scheduled is down most of the time, as it should be.
        let is_kept_up = |component: &&Component| component.job.is_none();
        let running =
            self.observed().heard().filter(is_kept_up).filter(|it| it.state == ComponentState::Running);
        self.observed()
            .heard()
            .find(is_kept_up)
            .map(|_| (running.count(), self.components().filter(is_kept_up).count()))
    }

    /// As a share of one core.
    pub fn cpu_used(&self) -> Option<f64> {
        let shares =
            self.observed().heard().filter_map(|it| it.cpu_millicores).map(|used| f64::from(used) / 1000.0);
        shares.reduce(|sum, share| sum + share)
    }

    pub fn memory_bytes(&self) -> Option<u64> {
        self.observed().heard().filter_map(|component| component.memory_bytes).reduce(u64::saturating_add)
    }

    /// `None` unless each component has one.
    pub fn memory_limit_bytes(&self) -> Option<u64> {
        let limits = self.observed().heard().map(|component| component.memory_limit_bytes);
        limits.reduce(|sum, limit| Some(sum?.saturating_add(limit?)))?
    }

    /// Requests are not counted by component or by copy.
    pub fn own_traffic(&self) -> Option<&'a Traffic> {
        self.traffic.filter(|_| self.component.is_none() && self.copy.is_none())
    }

    pub fn restarts(&self) -> Option<u32> {
        self.observed().heard().map(|component| component.restarts).reduce(u32::saturating_add)
    }

    /// Of the component that started last. A run counts only in its own component's row.
    pub fn started_at(&self) -> Option<Timestamp> {
        let counted = self.observed().heard().filter(|it| it.job.is_none() || self.component.is_some());
        counted.filter_map(|component| component.started_at).max()
    }

    /// The component that is least well among those that have something to say.
    pub fn most_troubled(&self) -> Option<&'a Component> {
        let explained = self.observed().heard().filter(|component| !component.detail.is_empty());
        explained
            .max_by_key(|component| (component_health(component.state).max(Health::Good), component.unstable))
    }
}
