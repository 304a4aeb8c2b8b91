//! The operator's words for the wire's enums, and helpers on the messages that hold them.

use std::fmt;

use crate::{
    names::{ComponentName, or_empty},
    v1::{ComponentState, LogBatch, LogLine, LogSource, Operation, OperationKind, Outcome, Step},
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
        }
    }
}

impl Operation {
    pub fn is_running(&self) -> bool {
        self.outcome() == Outcome::Running
    }

    /// Adds the step, or replaces what was known of it.
    pub fn record(&mut self, step: Step) {
        match self.steps.iter_mut().find(|known| known.name == step.name && known.component == step.component)
        {
            Some(known) => *known = step,
            None => self.steps.push(step),
        }
    }

    /// The step of this name that is not one component's share.
    pub fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.name == name && step.component.is_empty())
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
