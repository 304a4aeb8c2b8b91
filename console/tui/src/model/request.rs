//! What the console asks of the master: questions, which change nothing, and requests, which do.

use std::fmt;

use mcp_client::{
    actions::{alerts::Matcher, changes::Action, moves::Migration, snapshots::Restoration},
    workspace::config::UserCommand,
};
use mcp_proto::{
    duration::Period,
    names::{NodeName, ServiceName, or_empty},
    node::NodeRole,
    v1::{OperationKind, SnapshotInfo},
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
    Snapshot(ServiceName),
    Drill(ServiceName),
    DataRollback(ServiceName),
    SetAside,
    Purgeable,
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
            Self::History(service) | Self::DataRollback(service) => format!("roll back {service}"),
            Self::Destinations(service) => format!("move {service}"),
            Self::Snapshots(service) => format!("restore {service}"),
            Self::Drain(node) => format!("drain {node}"),
            Self::Snapshot(service) => format!("snapshot {service}"),
            Self::Drill(service) => format!("drill {service}"),
            Self::SetAside => "list what was set aside".into(),
            Self::Purgeable => "purge".into(),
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
    Drill(ServiceName),
    Restore(ServiceName, Restoration),
    DataRollback(Action, Box<SnapshotInfo>),
    Cancel(ServiceName),
}

impl Request {
    pub fn service(&self) -> &ServiceName {
        match self {
            Self::Act(action) | Self::DataRollback(action, _) => &action.target.service,
            Self::Migrate(Migration { service, .. })
            | Self::Snapshot(service)
            | Self::Drill(service)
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
            Self::Drill(service) => write!(f, "drill {service}"),
            Self::Restore(service, _) => write!(f, "restore {service}"),
            Self::DataRollback(action, _) => write!(f, "rollback {}", action.target),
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

#[derive(Debug, Clone, PartialEq)]
pub struct Purge {
    pub service: ServiceName,
    /// The nodes that have its data.
    pub data_nodes: Vec<String>,
    pub deletes_data: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Invitation {
    Node(NodeName, NodeRole),
    /// With no services, the role is on all.
    User {
        name: String,
        role: &'static str,
        services: Vec<ServiceName>,
    },
}

impl Invitation {
    pub const GOOD_FOR: Period = Period::seconds(3600);

    /// From `NAME [ROLE]`.
    pub fn of_node(text: &str) -> Result<Self, String> {
        let (name, role) = text.split_once(' ').unwrap_or((text, "worker"));
        Ok(Self::Node(
            name.parse::<NodeName>().map_err(|bad| bad.to_string())?,
            role.trim().parse::<NodeRole>().map_err(|bad| bad.to_string())?,
        ))
    }

    /// From `NAME [ROLE [SERVICE...]]`.
    pub fn of_user(text: &str) -> Result<Self, String> {
        let mut words = text.split([' ', ',']).filter(|word| !word.is_empty());
        let (name, typed) =
            (words.next().ok_or("name the person")?.into(), words.next().unwrap_or("operator"));
        let role = ["viewer", "operator", "admin"].into_iter().find(|role| role.eq_ignore_ascii_case(typed));
        let role = role.ok_or_else(|| format!("{typed:?} is not a role; write viewer, operator or admin"))?;
        let services =
            words.map(str::parse::<ServiceName>).collect::<Result<_, _>>().map_err(|bad| bad.to_string())?;
        Ok(Self::User { name, role, services })
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Node(name, _) => name.as_str(),
            Self::User { name, .. } => name,
        }
    }
}

/// It gets the terminal for a while.
#[derive(Debug, Clone, PartialEq)]
pub enum Program {
    /// With its arguments.
    Mcp(Vec<String>),
    /// With the variables that name the selection.
    User(UserCommand, Vec<(&'static str, String)>),
}
