//! All that goes into the model, and all that comes out of it.

use std::{path::PathBuf, process::ExitStatus};

use jiff::Timestamp;
use mcp_client::{
    Error,
    actions::{alerts::Matcher, history::Subject, logs::LogQuery, sync::Item},
    model::fleet::{self, Change},
};
use mcp_proto::{
    duration::Period,
    labels::Labels,
    names::{NodeName, SecretName, ServiceName, Target},
    spec::ServiceSpec,
    v1::{AuditRecord, Diagnosis, Figures, Operation, ServiceMove, SetAside, SnapshotInfo},
};
use ratatui::layout::{Position, Size};

use crate::{
    keymap::Key,
    model::{
        Confirmation, DefinitionFile, Excerpt, Fetch, Hidden, Invitation, LogLine, Program, Purge, Question,
        Report, Request, Served, Ticket, Window,
    },
};

#[derive(Debug, Clone, PartialEq)]
pub enum Input {
    Key(Key),
    Paste(String),
    Click(Position),
    /// By so many notches downwards.
    Wheel(Position, isize),
}

#[derive(Debug, Clone)]
pub enum Event {
    Input(Input),
    Resize(Size),
    /// This machine's time. One comes before each frame.
    Tick(Timestamp),
    Fleet(Change),
    LinkLost(String),
    /// The master's latest events, in place of those known, or why there are none.
    History(Result<Vec<fleet::Event>, String>),
    Happened(Vec<fleet::Event>),
    /// `None`: the file is gone.
    Definitions(Vec<(ServiceName, Option<DefinitionFile>)>),
    Log(StreamId, LogNews),
    Fetched(Ticket, Result<Excerpt, String>),
    Measured(Ticket, Result<Figures, String>),
    /// A service's own events, which go back further than the fleet's latest.
    Recalled(ServiceName, Vec<fleet::Event>),
    Served(ServiceName, Result<Served, String>),
    /// What is deployed, for the details.
    Stored(ServiceName, Result<Box<ServiceSpec>, String>),
    Invited(Invitation, Result<Hidden, String>),
    /// A program's name, and how it ended.
    Ran(String, Result<ExitStatus, String>),
    /// The dialog that the question was for.
    Answered(Ticket, Result<Confirmation, String>),
    /// The steps taken on this machine. `None`: the master has the operation now.
    Preparing(ServiceName, Option<Box<Operation>>),
    Performed(Request, Box<Result<Operation, Error>>),
    Synced(Vec<(Request, Result<Operation, Error>)>),
    /// What a drain is doing.
    Emptying(NodeName, String),
    Drained(NodeName, Result<Vec<ServiceMove>, Error>),
    /// Of a change that is no operation: what to say, or what went wrong.
    Settled(Result<String, Report>),
    Snapshots(ServiceName, Result<Vec<SnapshotInfo>, String>),
    Diagnosed(ServiceName, Result<Diagnosis, String>),
    LossPlanned(NodeName, Result<mcp_proto::v1::LossPlan, String>),
    Audited(Option<ServiceName>, Result<Vec<AuditRecord>, String>),
    /// `None`: a new definition was left as it was offered, and has been discarded.
    Edited(ServiceName, Result<Option<DefinitionFile>, String>),
    /// The new definition, with the notes on it.
    Imported(Result<(ServiceName, String), String>),
    ShellEnded(Target, Result<i32, String>),
    /// Says which port leads where.
    Forwarding(ServiceName, String),
    /// Where.
    Saved(Result<String, String>),
}

/// Tells a log stream's news from that of one that has been closed since.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct StreamId(pub u64);

#[derive(Debug, Clone)]
pub enum LogNews {
    Lines(Vec<LogLine>),
    /// In place of those that were.
    Unfinished(Vec<LogLine>),
    CaughtUp,
    Ended {
        why: Option<String>,
    },
}

#[derive(Debug, Clone)]
pub enum Effect {
    Ask(Ticket, Question),
    Perform(Request),
    Sync(Vec<Item>),
    Drain(NodeName),
    Resume(NodeName),
    Label(NodeName, Labels),
    RunNow(Target),
    /// A compose file or its folder, as typed.
    Import(String),
    SetSecret(SecretName, Hidden),
    /// `None` ends the silence.
    Silence(Matcher, Option<Period>),
    TestAlerts,
    Maintenance(ServiceName, bool),
    Forward(Target, mcp_client::actions::forward::Ports),
    EndForwards(ServiceName),
    ListAudit(Option<ServiceName>),
    ListSnapshots(ServiceName),
    Diagnose(ServiceName),
    PlanLoss(NodeName),
    OpenLog(StreamId, LogQuery),
    CloseLogs,
    /// With a query for each service.
    FetchLog(Ticket, Vec<LogQuery>, Fetch),
    Measure(Ticket, Subject, Window),
    Recall(ServiceName),
    /// In place of those that were watched.
    WatchRequests(Option<ServiceName>),
    ReadStored(ServiceName),
    Purge(Purge),
    RemoveAside(SetAside),
    RemoveSnapshot(Box<SnapshotInfo>),
    Invite(Invitation),
    Run(Program),
    /// To the fleet of this configuration.
    Switch(PathBuf),
    Edit(ServiceName),
    /// With the node, if there are copies to choose from.
    Shell(Target, Option<NodeName>),
    Copy(String),
    Save {
        name: String,
        text: String,
    },
    Redraw,
    Suspend,
    Quit,
}
