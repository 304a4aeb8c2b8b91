//! All that goes into the model, and all that comes out of it.

use jiff::Timestamp;
use mcp_client::{
    Error,
    actions::Action,
    fleet::{self, Change},
    logs::LogQuery,
};
use mcp_proto::{
    names::{ServiceName, Target},
    v1::{Diagnosis, Operation},
};
use ratatui::layout::{Position, Size};

use crate::{
    keymap::Key,
    model::{DefinitionFile, LogLine},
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
    Performed(Action, Result<Operation, Error>),
    Diagnosed(ServiceName, Result<Diagnosis, String>),
    /// `None`: a new definition was left as it was offered, and has been discarded.
    Edited(ServiceName, Result<Option<DefinitionFile>, String>),
    ShellEnded(Target, Result<i32, String>),
    /// Where.
    Saved(Result<String, String>),
}

/// Tells a log stream's news from that of one that has been closed since.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct StreamId(pub u64);

#[derive(Debug, Clone)]
pub enum LogNews {
    Lines(Vec<LogLine>),
    CaughtUp,
    Ended { why: Option<String> },
}

#[derive(Debug, Clone)]
pub enum Effect {
    Perform(Action),
    Diagnose(ServiceName),
    OpenLog(StreamId, LogQuery),
    CloseLogs,
    Edit(ServiceName),
    Shell(Target),
    Copy(String),
    Save { name: String, text: String },
    Redraw,
    Suspend,
    Quit,
}
