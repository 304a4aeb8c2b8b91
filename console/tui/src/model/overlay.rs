//! What lies over the panes: a page to read, or a line to type.

use std::path::PathBuf;

use jiff::Timestamp;
use mcp_proto::{
    names::{NodeName, SecretName, ServiceName, Target},
    spec::ServiceSpec,
    v1::{AuditRecord, Diagnosis, LossPlan, SnapshotInfo},
};
use tui_input::Input;

use super::{Hidden, Invitation, Pane, RequestLog, Row, Timeline};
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
    Timeline(Box<Timeline>),
    Requests(Box<RequestLog>),
    /// The log line that is pointed at.
    Line,
    /// With the command that uses it.
    Invite(Invitation, Hidden),
    /// `None` while the hops are being tested.
    Why(ServiceName, Option<Result<Diagnosis, String>>),
    Masters,
    /// `None` until the master answers.
    Loss(NodeName, Option<Result<LossPlan, String>>),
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

/// What is deployed of the service whose details are open.
#[derive(Debug)]
pub struct StoredSpec {
    pub service: ServiceName,
    pub revision: u64,
    pub spec: Option<Result<Box<ServiceSpec>, String>>,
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
    Scale(ServiceName),
    Forward(Target),
    Set(Target),
    Run(Target),
    Label(NodeName),
    RestorePath(ServiceName, Box<mcp_proto::v1::SnapshotInfo>),
    InviteUser,
    InviteNode,
    AddNode,
    AddMaster,
    RemoveNode(NodeName),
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
    /// With its configuration.
    Fleet(PathBuf),
    Time(Timestamp),
    /// `scale` or `set`, with what would be typed at its prompt.
    Answer(Command, Target, String),
    /// With its arguments, as typed.
    Mcp(String),
}
