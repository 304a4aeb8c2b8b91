//! What lies over the panes: a page to read, or a line to type.

use mcp_proto::{
    names::{SecretName, ServiceName},
    v1::{AuditRecord, Diagnosis, SnapshotInfo},
};
use tui_input::Input;

use super::{Pane, Row};
use crate::commands::Command;

#[derive(Debug)]
pub struct Page {
    pub topic: Topic,
    pub scroll: usize,
}

#[derive(Debug)]
pub enum Topic {
    Help,
    Details(Row),
    /// `None` while the hops are being tested.
    Why(ServiceName, Option<Result<Diagnosis, String>>),
    /// Of one service or the whole fleet. `None` until the master answers.
    Audit(Option<ServiceName>, Option<Result<Vec<AuditRecord>, String>>),
}

impl From<Topic> for Page {
    fn from(topic: Topic) -> Self {
        Self { topic, scroll: 0 }
    }
}

/// The snapshots of the service whose details are open.
#[derive(Debug)]
pub struct SnapshotList {
    pub service: ServiceName,
    /// Its last operation when they were asked for. Each snapshot is one, so a later one makes them stale.
    pub after: Option<u64>,
    pub snapshots: Option<Result<Vec<SnapshotInfo>, String>>,
}

#[derive(Debug)]
pub struct Prompt {
    pub purpose: Purpose,
    pub input: Input,
}

#[derive(Debug)]
pub enum Purpose {
    Filter(Pane),
    Search,
    NewService,
    SecretName,
    /// It is never shown.
    SecretValue(SecretName),
    CommandLine {
        suggestions: Vec<Suggestion>,
        chosen: usize,
    },
}

#[derive(Debug)]
pub struct Suggestion {
    pub text: String,
    pub choice: Choice,
}

#[derive(Debug, Clone)]
pub enum Choice {
    Run(Command),
    RunOn(Command, Pane, Row),
    Jump(Pane, Row),
    Theme(String),
}
