//! The operator's words for the wire's enums, and helpers on the messages that hold them.

use std::fmt;

use crate::{
    names::{ComponentName, or_empty},
    store::Secret,
    v1::{
        ComponentState, Hop, ImageInfo, LogBatch, LogLine, LogSource, NodeCheck, NodeProblem, Operation,
        OperationKind, Outcome, SetSecretRequest, Step,
    },
};

impl fmt::Display for ComponentState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unknown => "unknown",
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Stopped => "stopped",
            Self::Restarting => "restarting",
            Self::CrashLoop => "crash-loop",
            Self::Exited => "exited",
            Self::Failed => "failed",
            Self::Paused => "paused",
            Self::Unhealthy => "unhealthy",
        })
    }
}

impl fmt::Display for OperationKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unknown => "change",
            Self::Deploy => "deploy",
            Self::Undeploy => "undeploy",
            Self::Stop => "stop",
            Self::Start => "start",
            Self::Restart => "restart",
            Self::Rollback => "rollback",
            Self::Adopt => "adopt",
            Self::Failover => "failover",
            Self::Snapshot => "snapshot",
            Self::Restore => "restore",
            Self::Migrate => "migrate",
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unknown => "unknown",
            Self::Running => "running",
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Failed => "failed",
        })
    }
}

impl Step {
    /// Stands between what a step achieved and what it warns of.
    pub const BUT: &str = ", but ";

    pub fn is_overall(&self) -> bool {
        self.component.is_empty() && self.node.is_empty()
    }

    pub fn result_and_warning(&self) -> (&str, &str) {
        self.detail.split_once(Self::BUT).unwrap_or(("", &self.detail))
    }

    pub fn new(
        name: impl ToString,
        component: Option<&ComponentName>,
        outcome: Outcome,
        detail: impl Into<String>,
    ) -> Self {
        Self {
            name: name.to_string(),
            component: or_empty(component),
            outcome: outcome.into(),
            detail: detail.into(),
            ..Self::default()
        }
    }
}

/// The value must reach no log.
impl fmt::Debug for SetSecretRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SetSecretRequest").field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").field("version", &self.version).finish_non_exhaustive()
    }
}

impl Operation {
    pub fn is_running(&self) -> bool {
        self.outcome() == Outcome::Running
    }

    /// Adds the step, or replaces what was known of it.
    pub fn record(&mut self, step: Step) {
        match self.steps.iter_mut().find(|known| {
            (&known.name, &known.component, &known.node) == (&step.name, &step.component, &step.node)
        }) {
            Some(known) => *known = step,
            None => self.steps.push(step),
        }
    }

    /// The step of this name that is not one component's or one node's share.
    pub fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.name == name && step.is_overall())
    }

    /// `service` or `service/component`.
    pub fn target(&self) -> String {
        if self.component.is_empty() {
            self.service.clone()
        } else {
            format!("{}/{}", self.service, self.component)
        }
    }
}

impl Hop {
    pub const PUBLIC_DNS: &str = "public DNS";
    pub const EDGE_CERTIFICATE: &str = "edge certificate";
    pub const EDGE_PROXY: &str = "edge proxy";
    pub const OVERLAY: &str = "overlay";
    pub const WORKER_PROXY: &str = "worker proxy";
    pub const CONTAINER_PORT: &str = "container port";
    pub const CONTAINER_STATE: &str = "container state";

    fn new(name: &str, outcome: Outcome, detail: String, advice: String) -> Self {
        Self { name: name.to_owned(), outcome: outcome.into(), detail, advice }
    }

    pub fn ok(name: &str, detail: impl Into<String>) -> Self {
        Self::new(name, Outcome::Ok, detail.into(), String::new())
    }

    pub fn untested(name: &str, why: impl Into<String>) -> Self {
        Self::new(name, Outcome::Unknown, why.into(), String::new())
    }

    pub fn warning(name: &str, detail: impl Into<String>, advice: impl Into<String>) -> Self {
        Self::new(name, Outcome::Warning, detail.into(), advice.into())
    }

    pub fn broken(name: &str, detail: impl Into<String>, advice: impl Into<String>) -> Self {
        Self::new(name, Outcome::Failed, detail.into(), advice.into())
    }
}

impl ImageInfo {
    pub fn is_known_as(&self, id: &str) -> bool {
        self.id == id || self.aliases.iter().any(|alias| alias == id)
    }
}

impl fmt::Display for NodeCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unknown => "node",
            Self::Engine => "engine",
            Self::DataRoot => "data root",
            Self::Address => "address",
            Self::Proxy => "proxy",
            Self::Names => "names",
            Self::Isolation => "isolation",
        })
    }
}

impl NodeProblem {
    pub fn new(check: NodeCheck, what: impl fmt::Display, fix: impl Into<String>) -> Self {
        Self { check: check.into(), what: format!("{what:#}"), fix: fix.into() }
    }

    /// All of a node's, in one line.
    pub fn summary(problems: &[Self]) -> String {
        Vec::from_iter(problems.iter().map(ToString::to_string)).join(". Also, ")
    }
}

impl fmt::Display for NodeProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.what, self.fix)
    }
}

impl LogBatch {
    /// A note from MCP among a component's output.
    pub fn marker(component: &str, text: String) -> Self {
        let line = LogLine {
            unix_nanos: i64::try_from(jiff::Timestamp::now().as_nanosecond()).unwrap_or_default(),
            source: LogSource::Marker.into(),
            text: text.into_bytes(),
            continues: false,
        };
        Self { component: component.to_owned(), lines: vec![line], cursor: String::new() }
    }
}
