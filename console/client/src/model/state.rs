//! What state a service is in, from what its nodes report.

use mcp_proto::{
    names::ComponentName,
    v1::{ComponentState, OperationKind, Traffic},
};

use super::{
    fleet::{Component, Placement, Service},
    health::Health,
};
use crate::format::percent;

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
    /// It runs, and too many of its requests fail.
    Failing,
    /// It runs, and its visitors get the maintenance page.
    Maintenance,
    /// That of its worst component.
    NotRunning(ComponentState),
}

pub fn component_health(state: ComponentState) -> Health {
    match state {
        ComponentState::Running | ComponentState::Waiting => Health::Good,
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
            Self::Changing(OperationKind::Drill) => "drilling",
            Self::Changing(OperationKind::Restore) => "restoring",
            Self::Changing(OperationKind::Migrate) => "moving",
            Self::Changing(OperationKind::Spread) => "spreading",
            Self::Changing(OperationKind::Purge) => "purging",
            Self::Changing(OperationKind::Unknown | OperationKind::Drain) => "changing",
            Self::Changing(OperationKind::Undeploy) | Self::Removing => "removing",
            Self::Unreachable => "unreachable",
            Self::Running => "running",
            Self::Partial => "partial",
            Self::Degraded => "degraded",
            Self::Failing => "failing",
            Self::Maintenance => "maintenance",
        };
        word.to_owned()
    }

    pub fn health(self) -> Health {
        match self {
            Self::NotDeployed => Health::Idle,
            Self::Invalid | Self::Failing => Health::Bad,
            Self::Changing(_) | Self::Removing => Health::Busy,
            Self::Unreachable => Health::Unknown,
            Self::Degraded | Self::Maintenance => Health::Warning,
            Self::Running | Self::Partial => Health::Good,
            Self::NotRunning(state) => component_health(state),
        }
    }
}

/// Some copies of a service, or of one of its components.
#[derive(Clone, Copy)]
pub struct Copies<'a> {
    pub placements: &'a [Placement],
    /// How many there should be, or zero.
    pub replicas: u32,
    /// `None`: the whole service.
    pub component: Option<&'a ComponentName>,
}

impl<'a> Copies<'a> {
    /// Each alone, less those that are being removed.
    pub fn each(self) -> impl Iterator<Item = Self> {
        let staying = self.placements.iter().filter(|it| !it.removing);
        staying.map(move |it| Self { placements: std::slice::from_ref(it), replicas: 0, ..self })
    }

    /// More than there are, if some could not be placed.
    pub fn wanted(self) -> usize {
        self.each().count().max(self.replicas as usize)
    }

    /// What a silent node said last is left out.
    pub fn heard(self) -> impl Iterator<Item = &'a Component> {
        let components = self.placements.iter().filter(|it| !it.stale).flat_map(|it| &it.components);
        components.filter(move |it| self.component.is_none_or(|only| *only == it.name))
    }

    pub fn is_serving(self) -> bool {
        matches!(self.state(), State::Running | State::Partial | State::NotRunning(ComponentState::Waiting))
    }

    /// Whatever is being done to them.
    pub fn state(self) -> State {
        if self.placements.is_empty() {
            return State::NotDeployed;
        }
        if self.each().next().is_none() {
            return State::Removing;
        }
        if self.wanted() > 1
            && self.each().any(Self::is_serving)
            && (self.each().count() < self.wanted()
                || self.each().any(|copy| copy.state().health().is_problem()))
        {
            return State::Degraded;
        }
        if self.placements.iter().any(|placement| placement.stale && !placement.removing) {
            return State::Unreachable;
        }
        // Scheduled components come and go, so they speak for it only if it has no other.
        let stays_up = self.heard().any(|it| it.job.is_none());
        let speaking = || self.heard().filter(|it| it.job.is_none() || !stays_up).map(|it| it.state);
        let states = || self.heard().map(|component| component.state);
        match speaking()
            .max_by_key(|state| (component_health(*state), *state == ComponentState::Running))
            .unwrap_or_default()
        {
            ComponentState::Running if states().any(|state| state == ComponentState::Stopped) => {
                State::Partial
            }
            ComponentState::Running => State::Running,
            worst => State::NotRunning(worst),
        }
    }
}

impl Placement {
    /// What a silent node said last is not its component's state.
    pub fn state_of(&self, component: &Component) -> State {
        match component.state {
            _ if self.stale => State::Unreachable,
            ComponentState::Running => State::Running,
            other => State::NotRunning(other),
        }
    }
}

impl Component {
    /// One that has ended well, and whose policy leaves it so, has done what was asked.
    pub fn is_as_wanted(&self) -> bool {
        match component_health(self.state) {
            Health::Good | Health::Busy => self.active,
            Health::Idle => !self.active || self.state == ComponentState::Exited,
            Health::Warning | Health::Unknown | Health::Bad => false,
        }
    }
}

impl Service {
    /// Why its visitors are not served although it may run.
    pub fn trouble(&self, traffic: Option<&Traffic>) -> Option<String> {
        self.in_maintenance
            .then(|| "its visitors get the maintenance page".into())
            .or_else(|| describe_failure(traffic?))
    }

    /// A node runs it, and the master has no record of it.
    pub fn is_unrecorded(&self) -> bool {
        self.revision == 0 && self.running_operation().is_none()
    }

    /// Whether a definition with this digest is another than the one that was deployed.
    pub fn differs_from(&self, digest: &str) -> bool {
        !self.spec_digest.is_empty() && self.spec_digest != digest
    }
}

/// `None` unless it is failing.
pub fn describe_failure(traffic: &Traffic) -> Option<String> {
    let worst = traffic.routes.iter().chain([traffic]).filter_map(|it| it.error_share).fold(0.0, f64::max);
    let since =
        Some(traffic.failing_since_revision).filter(|it| *it > 0).map(|it| format!("since revision {it}, "));
    traffic.failing.then(|| format!("{}{} of requests fail", since.unwrap_or_default(), percent(worst)))
}
