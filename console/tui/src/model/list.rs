//! A pane's rows and its selection. The selection is a row's name, so it stays put as rows come and go.

use std::ops::Range;

use mcp_proto::names::{Hostname, NodeName, Target};

use super::Pane;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Row {
    Node(NodeName),
    Service(Target),
    /// With its label.
    Route(Hostname, NodeName, String),
    Alert {
        kind: String,
        subject: String,
    },
    Event(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sort {
    /// The rest are in the order of the sort that follows.
    Problems,
    Name,
    State,
    Node,
    Cpu,
    Memory,
    Disk,
    Requests,
    Errors,
    Delay,
    Restarts,
    Uptime,
    Expiry,
    Time,
}

impl Sort {
    /// A pane begins with its first.
    fn all_of(pane: Pane) -> &'static [Self] {
        use Sort::*;
        match pane {
            Pane::Nodes => &[Problems, Name, State, Cpu, Memory, Disk],
            Pane::Services | Pane::Logs => {
                &[Problems, Name, State, Node, Cpu, Memory, Requests, Errors, Delay, Restarts, Uptime]
            }
            Pane::Routes => &[Problems, Expiry, Name, Node],
            Pane::Events => &[Time],
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Problems => "problems first",
            Self::Requests => "requests",
            Self::Errors => "errors",
            Self::Delay => "p95",
            Self::Name => "name",
            Self::State => "state",
            Self::Node => "node",
            Self::Cpu => "CPU",
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Restarts => "restarts",
            Self::Uptime => "uptime",
            Self::Expiry => "expiry",
            Self::Time => "time",
        }
    }
}

#[derive(Debug)]
pub struct List {
    pub rows: Vec<Row>,
    pub cursor: usize,
    /// The first row in view.
    top: usize,
    pub filter: String,
    sorts: &'static [Sort],
    sort: usize,
    pub is_reversed: bool,
}

impl List {
    pub fn new(pane: Pane) -> Self {
        let sorts = Sort::all_of(pane);
        Self {
            rows: Vec::new(),
            cursor: 0,
            top: 0,
            filter: String::new(),
            sorts,
            sort: 0,
            is_reversed: false,
        }
    }

    pub fn selected(&self) -> Option<&Row> {
        self.rows.get(self.cursor)
    }

    pub fn select(&mut self, row: &Row) -> bool {
        self.rows.iter().position(|it| it == row).inspect(|position| self.cursor = *position).is_some()
    }

    pub fn replace(&mut self, rows: Vec<Row>) {
        let old = std::mem::replace(&mut self.rows, rows);
        if !old.get(self.cursor).is_some_and(|row| self.select(row)) {
            self.step(0);
        }
    }

    pub fn step(&mut self, rows: isize) {
        self.cursor = self.cursor.saturating_add_signed(rows).min(self.rows.len().saturating_sub(1));
    }

    /// The rows that a pane of this height shows. They include the selected one.
    pub fn in_view(&self, height: usize) -> Range<usize> {
        let lowest = self.cursor.min(self.rows.len().saturating_sub(height));
        let top = self.top.max((self.cursor + 1).saturating_sub(height)).min(lowest);
        top..self.rows.len().min(top + height)
    }

    /// Makes what is in view now the start for the next move.
    pub fn settle(&mut self, height: usize) {
        self.top = self.in_view(height).start;
    }

    pub fn sort(&self) -> Sort {
        self.sorts[self.sort]
    }

    pub fn next_sort(&mut self) {
        (self.sort, self.is_reversed) = ((self.sort + 1) % self.sorts.len(), false);
    }

    pub fn has_own_order(&self) -> bool {
        self.sort == 0 && !self.is_reversed
    }
}
