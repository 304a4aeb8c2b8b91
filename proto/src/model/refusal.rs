//! Why a request is not carried out. Callers branch on the kind and the remedy, never on the words.

use tonic::{Code, Status, metadata::MetadataValue};

use crate::{BadValue, spec::InvalidField, v1::Remedy};

const PLAN_CHANGED: &str = "mcp-plan-changed";
const REMEDY: &str = "mcp-remedy";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RefusalKind {
    /// The request is wrong, whatever the fleet's state.
    Invalid,
    NotFound,
    /// The name or the service is someone else's already.
    Taken,
    /// Another operation is under way.
    Busy,
    Unauthenticated,
    Denied,
    /// The fleet's state rules it out.
    Unmet,
    /// The plan that the caller agreed to is no longer what would be done.
    PlanChanged,
    LimitReached,
    /// This master no longer leads. What it was storing may or may not be stored.
    Unavailable,
    /// The daemon's own failure.
    Internal,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
    pub remedy: Remedy,
}

impl Refusal {
    pub fn new(kind: RefusalKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), remedy: Remedy::None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(RefusalKind::Invalid, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(RefusalKind::NotFound, message)
    }

    pub fn taken(message: impl Into<String>) -> Self {
        Self::new(RefusalKind::Taken, message)
    }

    pub fn busy(message: impl Into<String>) -> Self {
        Self::new(RefusalKind::Busy, message)
    }

    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(RefusalKind::Denied, message)
    }

    pub fn unmet(message: impl Into<String>) -> Self {
        Self::new(RefusalKind::Unmet, message)
    }

    pub fn internal(error: anyhow::Error) -> Self {
        Self::new(RefusalKind::Internal, format!("{error:#}"))
    }

    pub fn with(self, remedy: Remedy) -> Self {
        Self { remedy, ..self }
    }

    pub fn is_plan_changed(status: &Status) -> bool {
        status.metadata().contains_key(PLAN_CHANGED)
    }

    pub fn remedy_in(status: &Status) -> Remedy {
        status
            .metadata()
            .get(REMEDY)
            .and_then(|it| Remedy::from_str_name(it.to_str().ok()?))
            .unwrap_or_default()
    }
}

impl From<Refusal> for Status {
    fn from(Refusal { kind, message, remedy }: Refusal) -> Self {
        let code = match kind {
            RefusalKind::Invalid => Code::InvalidArgument,
            RefusalKind::NotFound => Code::NotFound,
            RefusalKind::Taken => Code::AlreadyExists,
            RefusalKind::Busy => Code::Aborted,
            RefusalKind::Unauthenticated => Code::Unauthenticated,
            RefusalKind::Denied => Code::PermissionDenied,
            RefusalKind::Unmet | RefusalKind::PlanChanged => Code::FailedPrecondition,
            RefusalKind::LimitReached => Code::ResourceExhausted,
            RefusalKind::Unavailable => Code::Unavailable,
            RefusalKind::Internal => Code::Internal,
        };
        let mut status = Self::new(code, message);
        if kind == RefusalKind::PlanChanged {
            status.metadata_mut().insert(PLAN_CHANGED, MetadataValue::from_static("true"));
        }
        if remedy != Remedy::None {
            status.metadata_mut().insert(REMEDY, MetadataValue::from_static(remedy.as_str_name()));
        }
        status
    }
}

impl From<BadValue> for Refusal {
    fn from(BadValue(message): BadValue) -> Self {
        Self::invalid(message)
    }
}

impl From<InvalidField> for Refusal {
    fn from(invalid: InvalidField) -> Self {
        Self::invalid(invalid.to_string())
    }
}
