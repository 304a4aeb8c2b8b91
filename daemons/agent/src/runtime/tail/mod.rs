//! Reading an instance's output from its runtime, on from where an earlier reading stopped.

mod changes;
pub mod file;

use anyhow::Result;
use mcp_chassis::logs::Tail;
use mcp_proto::v1::{LogLine, LogSource};
use serde::{Deserialize, Serialize};

use super::{InstanceId, Runtime};

pub const GAP: &str = "lines are missing here: they were overwritten before the agent could read them";

/// Nothing is lost if a call is cancelled.
#[tonic::async_trait]
pub trait LogTail: Send {
    /// Some of what is there now. Empty at its end.
    async fn read(&mut self) -> Result<Vec<LogLine>>;

    /// The same, but it waits for more.
    async fn follow(&mut self) -> Result<Vec<LogLine>>;
}

/// Lines share times, and clocks step back. So a place is the latest time yet, and a count of the pieces since.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub nanos: i64,
    pieces: u64,
}

impl Cursor {
    pub fn pass(&mut self, lines: &[LogLine]) {
        for line in lines.iter().filter(|line| line.source() != LogSource::Marker) {
            *self = Self {
                nanos: self.nanos.max(line.unix_nanos),
                pieces: if line.unix_nanos > self.nanos { 1 } else { self.pieces + 1 },
            };
        }
    }
}

/// Drops the start of a log, up to a cursor.
pub struct Skip {
    /// Its count is of the pieces that are still to be dropped.
    until: Cursor,
    has_met_it: bool,
}

impl Skip {
    pub fn to(until: Cursor) -> Self {
        Self { until, has_met_it: false }
    }

    pub fn apply(&mut self, lines: &mut Vec<LogLine>) {
        let mut dropped = 0;
        while let Some(line) = lines.get(dropped).filter(|_| self.until.pieces > 0) {
            if line.unix_nanos > self.until.nanos {
                self.until.pieces = 0;
                if !self.has_met_it {
                    lines.insert(dropped, LogLine::marker(line.unix_nanos, GAP));
                }
                break;
            }
            self.has_met_it |= line.unix_nanos == self.until.nanos;
            self.until.pieces -= u64::from(self.has_met_it);
            dropped += 1;
        }
        lines.drain(..dropped);
    }
}

/// For an error message, so it is short and never fails.
pub async fn last_lines(runtime: &dyn Runtime, id: &InstanceId, count: u32) -> Vec<String> {
    let (mut tail, mut text) = (Tail::new(count), Vec::new());
    let Ok(mut log) = runtime.log(id, Cursor::default()).await else { return Vec::new() };
    while let Some(lines) = log.read().await.ok().filter(|lines| !lines.is_empty()) {
        lines.into_iter().for_each(|line| tail.push((), line));
    }
    for ((), piece) in tail.into_lines() {
        text.extend(piece.text);
        text.extend((!piece.continues).then_some(b'\n'));
    }
    // Of a progress bar, its last state.
    let shown = |line: &str| {
        line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or_default().chars().take(500).collect()
    };
    String::from_utf8_lossy(&text).lines().map(shown).collect()
}

#[cfg(test)]
#[test]
fn a_reading_goes_on_from_any_place_and_says_if_that_is_gone() {
    let log = [5, 5, 7, 7, 3, 4, 9, 9].map(|unix_nanos| LogLine { unix_nanos, ..LogLine::default() });
    let resumed = |read: usize, first_kept: usize| {
        let (mut cursor, mut lines) = (Cursor::default(), log[first_kept..].to_vec());
        cursor.pass(&log[..read]);
        Skip::to(cursor).apply(&mut lines);
        lines
    };
    (0..=log.len()).for_each(|read| assert_eq!(resumed(read, 0), log[read..]));
    assert_eq!(resumed(2, 6), [&[LogLine::marker(9, GAP)], &log[6..]].concat());
}
