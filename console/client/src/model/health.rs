//! How well a thing is, for `mcp` and the console alike.

use jiff::Timestamp;
use mcp_proto::{
    node::NodeStatus,
    v1::{Outcome, Severity},
};

use super::fleet::Node;
use crate::actions::routes::{Certificate, Route};

/// The worst is the greatest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Idle,
    Good,
    Busy,
    Warning,
    Unknown,
    Bad,
}

impl Health {
    pub fn is_problem(self) -> bool {
        self >= Self::Warning
    }

    pub fn glyph(self) -> &'static str {
        match self {
            Self::Idle => "○",
            Self::Good => "●",
            Self::Busy => "◐",
            Self::Warning => "▲",
            Self::Unknown => "?",
            Self::Bad => "✕",
        }
    }

    /// For something that was done, where the other glyph is for something that is.
    pub fn tick(self) -> &'static str {
        if self == Self::Good { "✓" } else { self.glyph() }
    }

    /// Of memory or a disk.
    pub fn of_share(used: f64) -> Self {
        match used {
            0.95.. => Self::Bad,
            0.85.. => Self::Warning,
            _ => Self::Good,
        }
    }
}

impl From<Outcome> for Health {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Unknown => Self::Idle,
            Outcome::Running => Self::Busy,
            Outcome::Ok => Self::Good,
            Outcome::Warning => Self::Warning,
            Outcome::Failed => Self::Bad,
        }
    }
}

pub fn severity_health(severity: Severity) -> Health {
    match severity {
        Severity::Info => Health::Idle,
        Severity::Warning => Health::Warning,
        Severity::Error => Health::Bad,
    }
}

pub fn node_health(node: &Node) -> Health {
    let is_short = [node.memory_used(), node.disk_used()].into_iter().flatten().any(|used| used >= 0.95);
    match node.status {
        NodeStatus::Unknown => Health::Unknown,
        NodeStatus::Unhealthy => Health::Bad,
        NodeStatus::Healthy if is_short || !node.problem.is_empty() => Health::Warning,
        NodeStatus::Healthy if node.draining => Health::Idle,
        NodeStatus::Healthy => Health::Good,
    }
}

/// The share of its life that is left, and the verdict on that. Renewal is due at a third, so a quarter
/// means that it is overdue.
pub fn expiry_health(certificate: &Certificate, now: Timestamp) -> (f64, Health) {
    let life = certificate.not_after.duration_since(certificate.not_before).as_secs().max(1);
    let left = (certificate.not_after.duration_since(now).as_secs() as f64 / life as f64).clamp(0.0, 1.0);
    let health = match left {
        ..0.08 => Health::Bad,
        ..0.25 => Health::Warning,
        _ => Health::Good,
    };
    (left, health)
}

pub fn route_health(route: &Route, now: Timestamp) -> Health {
    let expiry = route.certificate.as_ref().map_or(Health::Good, |it| expiry_health(it, now).1);
    let serving = match route {
        Route { stale: true, .. } => Health::Unknown,
        _ if !route.error.is_empty() => Health::Bad,
        _ if !route.renewal_error.is_empty() => Health::Warning,
        _ => Health::Good,
    };
    serving.max(expiry)
}
