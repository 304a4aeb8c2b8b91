//! A dialog: something to confirm, a list to choose from, or the wait for either.

use mcp_client::actions::{
    alerts::Matcher,
    changes::Action,
    moves::Destination,
    sync::{Item, Verdict},
};
use mcp_proto::{
    duration::Period,
    labels::Labels,
    names::{NodeName, SecretName, ServiceName, Target},
    spec::ServiceSpec,
    v1::{
        Operation, OperationKind, Plan, Revision, Run, SecretInfo, ServiceMove, SetAside, SetAsideList,
        Silence, SnapshotInfo,
    },
};

use super::{Hidden, Invitation, Purge, Question, Row, Ticket};
use crate::commands::Command;

/// It holds its targets by name, so that no change to the rows can alter what it does.
#[derive(Debug)]
pub struct Dialog {
    pub confirmation: Confirmation,
    /// Whether Enter would confirm. It never starts so.
    pub is_armed: bool,
    /// The chosen entry of a menu, or the first line in view of anything else.
    pub position: usize,
    /// The menu that led here, to which declining returns.
    pub parent: Option<Box<Dialog>>,
}

#[derive(Debug, Clone)]
pub enum Confirmation {
    Waiting(Ticket, Question),
    Refused(Question, String),
    Choose(Menu),
    /// With no plan.
    Operate(OperationKind, Vec<Target>),
    Planned {
        proposals: Vec<Proposal>,
        again: bool,
    },
    Move(Box<Destination>),
    Cancel(ServiceName, Box<Operation>),
    Snapshot(Box<ServiceSpec>),
    Drill(ServiceName, Box<SnapshotInfo>),
    /// With the snapshot of the revision that it goes back to.
    DataRollback(ServiceName, Box<SnapshotInfo>),
    RemoveAside(SetAside),
    Purge(Purge),
    Invite(Invitation),
    /// With its arguments.
    Mcp(Vec<String>),
    /// With the one path to restore, if not all.
    Restore(ServiceName, Box<SnapshotInfo>, Option<String>),
    RemoveSnapshot(Box<SnapshotInfo>),
    /// With each service's target, or why it stays.
    Drain(NodeName, Vec<ServiceMove>),
    Resume(NodeName),
    /// With the changes. An empty value removes a label.
    Label(NodeName, Labels),
    RunNow(Target),
    SetSecret(SecretName, Hidden),
    TestAlerts,
    /// Whether to turn it on.
    Maintenance(ServiceName, bool),
    Sync(Vec<Item>),
    /// The definition is invalid.
    EditAgain(ServiceName),
    /// Work that this console drives would stop.
    Quit,
}

#[derive(Debug, Clone)]
pub struct Proposal {
    pub action: Action,
    /// Or why it would be refused.
    pub plan: Result<Plan, String>,
}

#[derive(Debug, Clone)]
pub enum Menu {
    Revisions(ServiceName, Vec<Revision>),
    Destinations(ServiceName, Vec<Destination>),
    Snapshots(ServiceName, Vec<SnapshotInfo>),
    /// For a shell: each component, with the node if there are copies to choose from.
    Shells(Vec<(Target, Option<NodeName>)>),
    Actions(Row, Vec<Command>),
    Purges(Vec<Purge>),
    SetAside(SetAsideList),
    /// Those of the settings.
    Fleets(usize),
    /// After them comes an entry for a new one.
    Secrets(Vec<SecretInfo>),
    Silences(Vec<SilenceChoice>),
    /// It follows the fleet while it is open.
    Runs(Target, Vec<RunChoice>),
}

#[derive(Debug, Clone)]
pub enum RunChoice {
    Next(Target),
    Begun(Target, Box<Run>),
}

#[derive(Debug, Clone)]
pub enum SilenceChoice {
    Begin(Matcher, Period),
    End(Silence),
}

impl Menu {
    pub fn last_entry(&self) -> usize {
        match self {
            Self::Revisions(_, revisions) => revisions.len().saturating_sub(1),
            Self::Destinations(_, destinations) => destinations.len().saturating_sub(1),
            Self::Snapshots(_, snapshots) => snapshots.len().saturating_sub(1),
            Self::Shells(places) => places.len().saturating_sub(1),
            Self::Actions(_, commands) => commands.len().saturating_sub(1),
            Self::Purges(purges) => purges.len().saturating_sub(1),
            Self::SetAside(list) => list.folders.len().saturating_sub(1),
            Self::Fleets(count) => count.saturating_sub(1),
            Self::Runs(_, choices) => choices.len().saturating_sub(1),
            Self::Secrets(secrets) => secrets.len(),
            Self::Silences(choices) => choices.len().saturating_sub(1),
        }
    }
}

impl Confirmation {
    /// Whether there is anything to say yes to.
    pub fn can_be_confirmed(&self) -> bool {
        match self {
            Self::Waiting(..) | Self::Refused(..) | Self::Choose(_) => false,
            Self::Planned { proposals, .. } => proposals.iter().any(|it| it.plan.is_ok()),
            Self::Move(destination) => destination.plan.is_ok(),
            Self::Sync(items) => items.iter().any(|item| matches!(item.verdict, Verdict::Change(_))),
            Self::Operate(..)
            | Self::Cancel(..)
            | Self::Snapshot(_)
            | Self::Drill(..)
            | Self::DataRollback(..)
            | Self::RemoveAside(_)
            | Self::Purge(_)
            | Self::Invite(_)
            | Self::Mcp(_)
            | Self::Restore(..)
            | Self::RemoveSnapshot(_)
            | Self::Drain(..)
            | Self::Resume(_)
            | Self::Label(..)
            | Self::RunNow(_)
            | Self::SetSecret(..)
            | Self::TestAlerts
            | Self::Maintenance(..)
            | Self::EditAgain(_)
            | Self::Quit => true,
        }
    }
}

impl From<Confirmation> for Dialog {
    fn from(confirmation: Confirmation) -> Self {
        let position = match &confirmation {
            Confirmation::Choose(Menu::Revisions(_, all)) => {
                // Not one that was rolled back, nor the one that runs again now.
                let restored = all.first().map(|current| current.restores);
                all.iter()
                    .position(|it| !it.current && !it.abandoned && Some(it.number) != restored)
                    .unwrap_or(0)
            }
            _ => 0,
        };
        Self { confirmation, is_armed: false, position, parent: None }
    }
}
