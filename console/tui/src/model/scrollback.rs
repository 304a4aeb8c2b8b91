//! Log lines, kept within a bound of lines and of bytes.

use std::{borrow::Cow, collections::VecDeque, ops::Range, sync::Arc};

use jiff::Timestamp;
use mcp_client::{actions::logs::Line, ansi, format::bytes};
use mcp_proto::v1::LogSource;

pub const MOST_LINES: usize = 20_000;
pub const MOST_BYTES: usize = 8 << 20;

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
}

impl LogLine {
    pub fn new(line: &Line, origin: Arc<str>) -> Self {
        let mut text = ansi::with_colours(&line.text);
        if line.bytes_cut > 0 {
            // In front, because the end of such a line is far out of sight.
            text.insert_str(0, &format!("\x1b[7m[cut: {} more]\x1b[0m ", bytes(line.bytes_cut as u64)));
        }
        let is_marker = line.source == LogSource::Marker;
        Self { time: line.time, origin, is_marker, text: text.into(), is_match: false }
    }

    pub fn plain(&self) -> Cow<'_, str> {
        if self.text.contains('\x1b') {
            ansi::without_colours(self.text.as_bytes()).into()
        } else {
            (*self.text).into()
        }
    }
}

/// Text to look for. Case counts only if it has a capital.
#[derive(Debug, Default)]
pub struct Pattern(pub String);

impl Pattern {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Folding only ASCII keeps every offset as it was.
    fn fold<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.0.contains(char::is_uppercase) { text.into() } else { text.to_ascii_lowercase().into() }
    }

    pub fn is_in(&self, line: &LogLine) -> bool {
        !self.is_empty() && self.fold(&line.plain()).contains(&self.0)
    }

    pub fn places(&self, text: &str) -> Vec<Range<usize>> {
        if self.is_empty() {
            return Vec::new();
        }
        self.fold(text).match_indices(&self.0).map(|(start, found)| start..start + found.len()).collect()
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
    pub fn push(&mut self, line: LogLine) {
        self.bytes += line.text.len();
        self.lines.push_back(line);
        while self.lines.len() > MOST_LINES || self.bytes > MOST_BYTES {
            self.bytes -= self.lines.pop_front().map_or(self.bytes, |line| line.text.len());
            self.dropped += 1;
        }
    }
}
