//! Choosing the lines that a request asks for.

use jiff::Timestamp;
use mcp_proto::{
    unix_nanos,
    v1::{LogLine, LogSource, LogsRequest},
};
use regex::bytes::{Regex, RegexBuilder};
use tonic::Status;

use super::{journal::Chunk, record::Record};
use crate::runtime::tail::file::records;

const LARGEST_PATTERN: usize = 1 << 20;
/// A longer line is searched in parts of this size.
const LONGEST_MATCHED: usize = 4 << 20;

#[derive(Clone)]
pub struct Filter {
    pub since: i64,
    pub until: i64,
    revision: Option<u64>,
    grep: Option<Regex>,
    exclude: Option<Regex>,
}

impl TryFrom<&LogsRequest> for Filter {
    type Error = Status;

    fn try_from(request: &LogsRequest) -> Result<Self, Status> {
        let time = |name, text: &str, unset| match text.parse::<Timestamp>() {
            _ if text.is_empty() => Ok(unset),
            Ok(time) => Ok(unix_nanos(time)),
            Err(_) => Err(Status::invalid_argument(format!("{name}: {text:?} is not an RFC 3339 time"))),
        };
        let pattern = |name, text: &str| {
            let built =
                (!text.is_empty()).then(|| RegexBuilder::new(text).size_limit(LARGEST_PATTERN).build());
            built.transpose().map_err(|error| Status::invalid_argument(format!("{name}: {error}")))
        };
        Ok(Self {
            since: time("since", &request.since, 0)?,
            until: time("until", &request.until, i64::MAX)?,
            revision: Some(request.revision).filter(|revision| *revision != 0),
            grep: pattern("grep", &request.grep)?,
            exclude: pattern("exclude", &request.exclude)?,
        })
    }
}

impl Filter {
    pub fn may_be_in(&self, chunk: &Chunk) -> bool {
        chunk.latest >= self.since && chunk.earliest < self.until
    }

    fn covers(&self, record: &Record) -> bool {
        (self.since..self.until).contains(&record.nanos())
            && self.revision.is_none_or(|it| it == record.revision())
    }

    fn matches(&self, line: &[u8]) -> bool {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        self.grep.as_ref().is_none_or(|it| it.is_match(line))
            && !self.exclude.as_ref().is_some_and(|it| it.is_match(line))
    }
}

/// A piece, with the offset in its text up to which all has then been read.
pub type Found = (usize, LogLine);

pub struct Selector {
    pub filter: Filter,
    /// On stdout and stderr, the line that can't be matched until it has ended.
    held: [Option<LogLine>; 2],
}

impl Selector {
    pub fn new(filter: Filter) -> Self {
        Self { filter, held: [None, None] }
    }

    pub fn select(&mut self, text: &[u8]) -> Vec<Found> {
        let (filter, mut found, mut end) = (&self.filter, Vec::new(), 0);
        let searches = filter.grep.is_some() || filter.exclude.is_some();
        for line in records(text) {
            end += line.len() + 1;
            let Some((record, source)) =
                Record::parse(line).and_then(|it| it.source().map(|source| (it, source)))
            else {
                continue;
            };
            let held = &mut self.held[usize::from(source == LogSource::Stderr)];
            let is_wanted = match source {
                LogSource::Marker => filter.grep.is_none(),
                _ if !searches => true,
                _ if held.is_none() && !record.continues => filter.matches(record.text),
                _ => {
                    if filter.covers(&record) {
                        held.get_or_insert_with(|| LogLine { text: Vec::new(), ..record.piece(source) })
                            .text
                            .extend(record.text);
                    }
                    let whole = held.take_if(|it| !record.continues || it.text.len() > LONGEST_MATCHED);
                    found.extend(
                        whole
                            .filter(|it| filter.matches(&it.text))
                            .into_iter()
                            .flat_map(pieces)
                            .map(|it| (end, it)),
                    );
                    false
                }
            };
            if is_wanted && filter.covers(&record) {
                found.push((end, record.piece(source)));
            }
        }
        found
    }

    /// The lines that never ended, if they match as they are.
    pub fn finish(&mut self) -> Vec<LogLine> {
        self.held
            .iter_mut()
            .filter_map(Option::take)
            .filter(|it| self.filter.matches(&it.text))
            .flat_map(pieces)
            .collect()
    }
}

/// Each small enough for a message.
fn pieces(line: LogLine) -> Vec<LogLine> {
    let piece = |text: &[u8]| LogLine {
        unix_nanos: line.unix_nanos,
        source: line.source,
        text: text.to_vec(),
        continues: true,
    };
    let mut pieces = Vec::from_iter(line.text.chunks(64 << 10).map(piece));
    pieces.last_mut().into_iter().for_each(|last| last.continues = false);
    pieces
}
