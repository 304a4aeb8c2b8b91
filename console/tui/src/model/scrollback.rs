//! Log lines, kept within a bound of lines and of bytes.

use std::{borrow::Cow, collections::VecDeque, sync::Arc};

use jiff::Timestamp;
use mcp_client::{actions::logs::Line, ansi, format::bytes};
use mcp_proto::{names::ServiceName, v1::LogSource};

use super::trace;

pub const MOST_LINES: usize = 20_000;
pub const MOST_BYTES: usize = 8 << 20;
/// A longer trace begins a second fold.
const LONGEST_FOLD: usize = 500;

#[derive(Debug, Clone, PartialEq)]
pub struct LogLine {
    pub time: Timestamp,
    /// The component, after its service if several are merged.
    pub origin: Arc<str>,
    /// From MCP, not from the component.
    pub is_marker: bool,
    /// Its only control sequences are colours.
    pub text: Box<str>,
    pub is_match: bool,
    /// It is part of a stack trace, under an earlier line.
    pub is_folded: bool,
    /// How many such lines are under this one.
    pub folds: u32,
}

impl LogLine {
    pub fn new(line: &Line, origin: Arc<str>) -> Self {
        let mut text = ansi::with_colours(&line.text);
        if line.bytes_cut > 0 {
            // In front, because the end of such a line is far out of sight.
            text.insert_str(0, &format!("\x1b[7m[cut: {} more]\x1b[0m ", bytes(line.bytes_cut as u64)));
        }
        let is_marker = line.source == LogSource::Marker;
        Self {
            time: line.time,
            origin,
            is_marker,
            text: text.into(),
            is_match: false,
            is_folded: false,
            folds: 0,
        }
    }

    /// For among the lines of other services.
    pub fn of_service(self, service: &ServiceName) -> Self {
        Self { origin: format!("{service}/{}", self.origin).trim_end_matches('/').into(), ..self }
    }

    pub fn plain(&self) -> Cow<'_, str> {
        if self.text.contains('\x1b') {
            ansi::without_colours(self.text.as_bytes()).into()
        } else {
            (*self.text).into()
        }
    }
}

#[derive(Debug, Default)]
pub struct Scrollback {
    pub lines: VecDeque<LogLine>,
    bytes: usize,
    /// How many old lines have made room for new ones.
    pub dropped: usize,
}

impl Scrollback {
    pub fn push(&mut self, mut line: LogLine) {
        (line.is_folded, line.folds) = (self.fold(&line).is_some(), 0);
        self.bytes += line.text.len();
        self.lines.push_back(line);
        while self.lines.len() > MOST_LINES || self.bytes > MOST_BYTES {
            self.bytes -= self.lines.pop_front().map_or(self.bytes, |line| line.text.len());
            self.dropped += 1;
            // What was under it must not vanish with it.
            if let Some(first) = self.lines.front_mut() {
                first.is_folded = false;
            }
        }
    }

    /// Counts the line under the one that began its trace, if it is part of one.
    fn fold(&mut self, line: &LogLine) -> Option<()> {
        let is_within = self.lines.back().is_some_and(|last| last.is_folded && last.origin == line.origin);
        if line.is_marker || !trace::is_frame(&line.plain(), is_within) {
            return None;
        }
        let mut earlier =
            self.lines.iter_mut().rev().take(LONGEST_FOLD).filter(|it| it.origin == line.origin);
        earlier
            .find(|it| !it.is_folded && !it.text.is_empty())
            .filter(|it| !it.is_marker)
            .map(|first| first.folds += 1)
    }

    /// Whether the line can be pushed with none dropped.
    pub fn has_room_for(&self, line: &LogLine) -> bool {
        self.lines.len() < MOST_LINES && self.bytes + line.text.len() <= MOST_BYTES
    }
}

impl FromIterator<LogLine> for Scrollback {
    fn from_iter<I: IntoIterator<Item = LogLine>>(lines: I) -> Self {
        let mut scrollback = Self::default();
        lines.into_iter().for_each(|line| scrollback.push(line));
        scrollback
    }
}
