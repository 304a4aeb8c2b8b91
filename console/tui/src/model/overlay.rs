//! What lies over the panes: a page to read, a dialog to answer, a line to type.

use mcp_proto::{
    names::{ServiceName, Target},
    v1::{Diagnosis, OperationKind},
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
}

impl From<Topic> for Page {
    fn from(topic: Topic) -> Self {
        Self { topic, scroll: 0 }
    }
}

/// It holds its targets by name, so that no change to the rows can alter what it does.
#[derive(Debug)]
pub struct Dialog {
    pub intent: Intent,
    /// Whether Enter would confirm. It never starts so.
    pub is_armed: bool,
}

#[derive(Debug, PartialEq)]
pub enum Intent {
    Operate(OperationKind, Vec<Target>),
    /// The definition is invalid.
    EditAgain(ServiceName),
}

impl From<Intent> for Dialog {
    fn from(intent: Intent) -> Self {
        Self { intent, is_armed: false }
    }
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
    CommandLine { suggestions: Vec<Suggestion>, chosen: usize },
}

#[derive(Debug)]
pub struct Suggestion {
    pub text: String,
    pub choice: Choice,
}

#[derive(Debug, Clone)]
pub enum Choice {
    Run(Command),
    RunOn(Command, Target),
    Jump(Pane, Row),
    Theme(String),
}
