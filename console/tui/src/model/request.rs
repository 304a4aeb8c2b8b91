//! What the console asks of the master: questions, which change nothing, and requests, which do.

use std::fmt;

use mcp_client::actions::{alerts::Matcher, changes::Action, moves::Migration};
use mcp_proto::{
    names::{NodeName, ServiceName, or_empty},
    v1::OperationKind,
};

/// What a dialog must know before it can be shown.
#[derive(Debug, Clone, PartialEq)]
pub enum Question {
    /// Deploys, or a rollback. `again`: they were confirmed once, and their plans had changed.
    Plans {
        actions: Vec<Action>,
        again: bool,
    },
    History(ServiceName),
    Destinations(ServiceName),
    Snapshots(ServiceName),
    Drain(NodeName),
    Secrets,
    Silences(Matcher),
    Sync,
}

/// Tells the answer to a question from that to one which has been withdrawn.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Ticket(pub u64);

impl Question {
    /// To follow "cannot" or "preparing to".
    pub fn aim(&self) -> String {
        match self {
            Self::Plans { actions, .. } => match &actions[..] {
                [one] if one.kind == OperationKind::Rollback => format!("roll back {}", one.target),
                [one] => format!("deploy {}", one.target),
                several => format!("deploy {} services", several.len()),
            },
            Self::History(service) => format!("roll back {service}"),
            Self::Destinations(service) => format!("move {service}"),
            Self::Snapshots(service) => format!("restore {service}"),
            Self::Drain(node) => format!("drain {node}"),
            Self::Secrets => "list the secrets".into(),
            Self::Silences(matcher) => format!("silence {matcher}"),
            Self::Sync => "sync".into(),
        }
    }
}

/// It ends with an operation on one service.
#[derive(Debug, Clone, PartialEq)]
pub enum Request {
    Act(Action),
    Migrate(Migration),
    Snapshot(ServiceName),
    /// With the snapshot's id.
    Restore(ServiceName, String),
    Cancel(ServiceName),
}

impl Request {
    pub fn service(&self) -> &ServiceName {
        match self {
            Self::Act(action) => &action.target.service,
            Self::Migrate(Migration { service, .. })
            | Self::Snapshot(service)
            | Self::Restore(service, _)
            | Self::Cancel(service) => service,
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Act(Action { kind, target, .. }) => write!(f, "{kind} {target}"),
            Self::Migrate(Migration { service, to, .. }) => {
                write!(f, "migrate {service}{}", or_empty(to.as_ref().map(|to| format!(" to {to}"))))
            }
            Self::Snapshot(service) => write!(f, "snapshot {service}"),
            Self::Restore(service, _) => write!(f, "restore {service}"),
            Self::Cancel(service) => write!(f, "cancel {service}"),
        }
    }
}

/// To follow "the".
pub fn noun(kind: OperationKind) -> String {
    if kind == OperationKind::Migrate { "move".into() } else { kind.to_string() }
}

/// A secret's value, which has no printable form.
#[derive(Clone)]
pub struct Hidden(pub String);

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hidden")
    }
}
