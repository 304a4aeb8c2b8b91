//! The lines of a journal: `<Unix nanoseconds, 19 digits> <kind><F|P> <revision> <text>`.
//!
//! The kind is `o` for stdout, `e` for stderr, `m` for a marker or `c` for a checkpoint. `P` is a part of a line.

use std::io::Write;

use mcp_proto::v1::{LogLine, LogSource};

pub const CHECKPOINT: u8 = b'c';

pub struct Record<'a> {
    time: &'a [u8],
    pub kind: u8,
    pub continues: bool,
    revision: &'a [u8],
    pub text: &'a [u8],
}

fn number(digits: &[u8]) -> u64 {
    digits.iter().fold(0, |sum: u64, digit| sum.wrapping_mul(10).wrapping_add((digit & 15).into()))
}

impl<'a> Record<'a> {
    /// Its numbers are read only when they are asked for, since a search needs few of them.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let (time, [b' ', kind, part, b' ', rest @ ..]) = line.split_at_checked(19)? else { return None };
        let (revision, text) = rest.split_at(rest.iter().position(|byte| *byte == b' ')?);
        Some(Self { time, kind: *kind, continues: *part == b'P', revision, text: &text[1..] })
    }

    pub fn nanos(&self) -> i64 {
        number(self.time) as i64
    }

    pub fn revision(&self) -> u64 {
        number(self.revision)
    }

    /// `None` for a checkpoint.
    pub fn source(&self) -> Option<LogSource> {
        match self.kind {
            b'o' => Some(LogSource::Stdout),
            b'e' => Some(LogSource::Stderr),
            b'm' => Some(LogSource::Marker),
            _ => None,
        }
    }

    pub fn piece(&self, source: LogSource) -> LogLine {
        LogLine {
            unix_nanos: self.nanos(),
            source: source.into(),
            text: self.text.to_vec(),
            continues: self.continues,
        }
    }
}

pub fn kind_of(source: LogSource) -> u8 {
    match source {
        LogSource::Stdout => b'o',
        LogSource::Stderr => b'e',
        LogSource::Marker => b'm',
    }
}

pub fn write(to: &mut Vec<u8>, nanos: i64, kind: u8, continues: bool, revision: u64, text: &[u8]) {
    let _ = write!(
        to,
        "{:019} {}{} {revision} ",
        nanos.max(0),
        char::from(kind),
        if continues { 'P' } else { 'F' }
    );
    to.extend_from_slice(text);
    to.push(b'\n');
}
