//! The operator's words for the wire's enums, and helpers on the messages that hold them.

use std::fmt;

use crate::{
    internal::{ServiceReport, ServiceUsage, service_usage},
    names::{ComponentName, or_empty},
    store::{DirectChange, Secret},
    v1::{
        ComponentInfo, ComponentState, Effect, Hop, ImageInfo, LogBatch, LogLine, LogSource, LogsRequest,
        NextStep, NodeCheck, NodeProblem, Operation, OperationKind, Outcome, SetSecretRequest, Step,
        UndoneRevision,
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
            Self::Waiting => "waiting",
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
            Self::Drill => "drill",
            Self::Restore => "restore",
            Self::Migrate => "migrate",
            Self::Purge => "purge",
            Self::Drain => "drain",
            Self::Spread => "spread",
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

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unknown => "unknown",
            Self::Unchanged => "unchanged",
            Self::Applied => "applied",
        })
    }
}

impl fmt::Display for DirectChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { what, caller } = self;
        if caller.is_empty() { f.write_str(what) } else { write!(f, "{what} by {caller}") }
    }
}

impl fmt::Display for UndoneRevision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, author, rollback, fields } = self;
        let what = if *rollback { "the rollback in revision" } else { "revision" };
        write!(f, "{what} {number} by {author} ({})", fields.join(", "))
    }
}

impl Step {
    pub fn is_overall(&self) -> bool {
        self.component.is_empty() && self.node.is_empty()
    }

    pub fn result_and_warning(&self) -> (&str, &str) {
        (&self.result, if self.warning.is_empty() { &self.detail } else { &self.warning })
    }

    /// A step that achieved `result`, and has something to act on as well.
    pub fn with_warning(name: &str, result: String, warning: String) -> Self {
        let detail = if result.is_empty() { warning.clone() } else { format!("{result}, but {warning}") };
        Self { result, warning, ..Self::new(name, None, Outcome::Warning, detail) }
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

    /// What came of it, to follow its name and precede its error.
    pub fn verdict(&self) -> &'static str {
        match (self.outcome(), self.effect()) {
            (Outcome::Failed, Effect::Unchanged) => "failed",
            (Outcome::Failed, Effect::Applied) => "took effect, with a problem",
            (Outcome::Failed, Effect::Unknown) => "may have taken effect",
            (Outcome::Running | Outcome::Unknown, _) => "is under way",
            (Outcome::Ok | Outcome::Warning, _) => "succeeded",
        }
    }

    /// `service` or `service/component`, or the node of a drain.
    pub fn target(&self) -> String {
        if self.service.is_empty() {
            self.node.clone()
        } else if self.component.is_empty() {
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
        Self { name: name.to_owned(), outcome: outcome.into(), detail, advice, ..Self::default() }
    }

    pub fn then(self, step: NextStep) -> Self {
        Self { next_step: step.into(), ..self }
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
            Self::Records => "records",
            Self::Network => "network",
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

impl LogsRequest {
    /// Makes it the request for what follows `batch`.
    pub fn resume_after(&mut self, batch: &LogBatch) {
        if batch.ends_history() {
            self.tail = None;
        } else if !batch.cursor.is_empty() {
            // Names gain or lose their nodes as copies come and go, and cursors under the old ones are stale.
            self.cursors.retain(|name, _| name.contains('@') == batch.component.contains('@'));
            self.cursors.insert(batch.component.clone(), batch.cursor.clone());
        }
    }
}

impl LogBatch {
    /// What follows it is live.
    pub fn ends_history(&self) -> bool {
        *self == Self::default()
    }

    /// A note from MCP among a component's output.
    pub fn marker(component: &str, text: String) -> Self {
        let lines = vec![LogLine::marker(unix_nanos(jiff::Timestamp::now()), text)];
        Self { component: component.to_owned(), lines, cursor: String::new() }
    }
}

impl LogLine {
    pub fn marker(unix_nanos: i64, text: impl Into<String>) -> Self {
        Self {
            unix_nanos,
            source: LogSource::Marker.into(),
            text: text.into().into_bytes(),
            continues: false,
        }
    }

    /// Output's last piece, which makes it count as a line.
    pub fn ends_line(&self) -> bool {
        !self.continues && self.source() != LogSource::Marker
    }
}

/// As a [`LogLine`] has it.
pub fn unix_nanos(time: jiff::Timestamp) -> i64 {
    time.as_nanosecond().clamp(0, i64::MAX.into()) as i64
}

impl crate::v1::ExecStart {
    /// For the audit log.
    pub fn program(&self) -> &str {
        self.cmd.first().map_or("a shell", |word| crate::text::program(word))
    }

    /// For the audit log, to follow a user's name.
    pub fn describe_run(&self) -> Result<String, crate::BadValue> {
        let target = crate::names::Target::from_wire(&self.service, &self.component)?;
        Ok(match self.cmd[..] {
            [] => format!("asked for a run of {target}"),
            _ => format!("ran {} in a one-off instance of {target}", self.program()),
        })
    }
}

impl crate::v1::Alert {
    /// Less its text and its time. An agent raises it.
    pub fn master_down() -> Self {
        Self { kind: "master-down".into(), subject: "master".into(), ..Self::default() }
    }
}

impl ServiceReport {
    pub fn usage(&self) -> ServiceUsage {
        let component = |it: &ComponentInfo| service_usage::Component {
            name: it.name.clone(),
            cpu_millicores: it.cpu_millicores,
            memory_bytes: it.memory_bytes,
        };
        ServiceUsage {
            service: or_empty(self.info.as_ref().map(|info| &info.name)),
            sequence: self.sequence,
            components: self.info.iter().flat_map(|info| &info.components).map(component).collect(),
        }
    }
}
