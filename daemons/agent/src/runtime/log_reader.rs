//! Reading one instance's log any number of times, each time from where the last reading stopped.

use std::{collections::VecDeque, future::pending, pin::Pin, sync::Arc};

use anyhow::Result;
use futures_util::TryStreamExt;
use mcp_chassis::{
    logs::{History, Tail},
    stream::Feed,
};
use mcp_proto::v1::{LogBatch, LogLine};
use tonic::Status;
use tracing::debug;

use crate::runtime::{InstanceId, LogStream, Runtime};

const NANOS: i64 = 1_000_000_000;

/// Podman 4.3 stamps lines in whole seconds, so a place is a second and a count of the pieces in it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Cursor {
    second: i64,
    pieces: u64,
}

impl Cursor {
    /// Drops what was read before, of which `repeats` pieces are still to come, and moves past the rest.
    fn admit(&mut self, repeats: &mut u64, lines: &mut Vec<LogLine>) {
        lines.retain(|line| {
            let second = line.unix_nanos / NANOS;
            if second > self.second {
                (*self, *repeats) = (Self { second, pieces: 1 }, 0);
            } else if second == self.second && *repeats > 0 {
                *repeats -= 1;
                return false;
            } else if second == self.second {
                self.pieces += 1;
            }
            true
        });
    }
}

pub struct Reader {
    runtime: Arc<dyn Runtime>,
    id: InstanceId,
    place: Cursor,
}

/// One pass over the log.
struct Reading {
    stream: LogStream,
    repeats: u64,
}

impl Reader {
    pub fn new(runtime: Arc<dyn Runtime>, id: InstanceId) -> Self {
        Self { runtime, id, place: Cursor::default() }
    }

    pub fn is_of_same(&self, other: &Self) -> bool {
        self.id == other.id
    }

    /// To the second, which is all that some engines know.
    pub fn skip_before(&mut self, unix_nanos: i64) {
        self.place = Cursor { second: unix_nanos / NANOS, pieces: 0 };
    }

    pub fn cursor(&self) -> String {
        format!("{} {} {}", self.id, self.place.second, self.place.pieces)
    }

    /// False if the cursor is another instance's.
    pub fn resume(&mut self, cursor: &str) -> bool {
        let parse = || {
            let (second, pieces) = cursor.strip_prefix(&format!("{} ", self.id))?.split_once(' ')?;
            Some(Cursor { second: second.parse().ok()?, pieces: pieces.parse().ok()? })
        };
        parse().map(|place| self.place = place).is_some()
    }

    async fn open(&self, follow: bool) -> Result<Reading> {
        let stream = self.runtime.logs(&self.id, self.place.second, follow).await?;
        Ok(Reading { stream, repeats: self.place.pieces })
    }

    /// Never an empty batch. Nothing is lost if this is cancelled.
    async fn next(&mut self, reading: &mut Reading) -> Result<Option<Vec<LogLine>>> {
        while let Some(mut lines) = reading.stream.try_next().await? {
            self.place.admit(&mut reading.repeats, &mut lines);
            if !lines.is_empty() {
                return Ok(Some(lines));
            }
        }
        Ok(None)
    }

    /// Reads to the end, and returns the pieces of the last `count` lines.
    pub async fn tail(&mut self, count: u32) -> Result<VecDeque<LogLine>> {
        self.place.second = self.place.second.max(self.runtime.tail_start(&self.id, count).await?);
        let (mut reading, mut tail) = (self.open(false).await?, Tail::new(count));
        while let Some(lines) = self.next(&mut reading).await? {
            lines.into_iter().for_each(|line| tail.push((), line));
        }
        Ok(tail.into_lines().into_iter().map(|((), line)| line).collect())
    }

    /// Sends the log on until it ends or fails, or until `interrupt` returns something.
    pub async fn relay<T>(
        &mut self,
        follow: bool,
        component: &str,
        feed: &Feed<LogBatch>,
        mut interrupt: Pin<&mut impl Future<Output = T>>,
    ) -> Result<Option<T>, Status> {
        let mut reading = None;
        loop {
            let next = async {
                let reading = match &mut reading {
                    Some(reading) => reading,
                    None => reading.insert(self.open(follow).await?),
                };
                self.next(reading).await
            };
            let lines = tokio::select! {
                lines = next => lines,
                value = interrupt.as_mut() => return Ok(Some(value)),
            };
            match lines {
                Ok(Some(lines)) => {
                    feed.send(LogBatch { component: component.to_owned(), lines, cursor: self.cursor() })
                        .await?;
                }
                Ok(None) => return Ok(None),
                Err(error) => {
                    debug!(instance = %self.id, error = format!("{error:#}"), "the log ended");
                    return Ok(None);
                }
            }
        }
    }

    /// Sends on all that is there now.
    pub async fn drain(&mut self, component: &str, feed: &Feed<LogBatch>) -> Result<(), Status> {
        self.relay(false, component, feed, std::pin::pin!(pending::<()>())).await.map(drop)
    }
}

pub fn unreadable(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("cannot read the log: {error:#}"))
}

pub struct InstanceHistory<'a> {
    component: Arc<str>,
    ready: VecDeque<LogLine>,
    rest: Option<(&'a mut Reader, Reading)>,
}

impl<'a> InstanceHistory<'a> {
    pub async fn open(component: Arc<str>, reader: &'a mut Reader, tail: Option<u32>) -> Result<Self> {
        Ok(match tail {
            Some(count) => Self { component, ready: reader.tail(count).await?, rest: None },
            None => {
                let reading = reader.open(false).await?;
                Self { component, ready: VecDeque::new(), rest: Some((reader, reading)) }
            }
        })
    }
}

impl History for InstanceHistory<'_> {
    async fn next_time(&mut self) -> Result<Option<i64>, Status> {
        if let (true, Some((reader, reading))) = (self.ready.is_empty(), &mut self.rest) {
            match reader.next(reading).await.map_err(unreadable)? {
                Some(lines) => self.ready = lines.into(),
                None => self.rest = None,
            }
        }
        Ok(self.ready.front().map(|line| line.unix_nanos))
    }

    fn take(&mut self) -> Option<(Arc<str>, LogLine)> {
        Some((self.component.clone(), self.ready.pop_front()?))
    }
}

/// For an error message, so it is short and never fails.
pub async fn last_lines(runtime: Arc<dyn Runtime>, id: InstanceId, count: u32) -> Vec<String> {
    let pieces = Reader::new(runtime, id).tail(count).await.unwrap_or_default();
    let mut text = Vec::new();
    for piece in pieces {
        text.extend(piece.text);
        text.extend((!piece.continues).then_some(b'\n'));
    }
    String::from_utf8_lossy(&text).lines().map(|line| line.chars().take(500).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(second: i64, text: &str) -> LogLine {
        let whole = text.strip_suffix('\n');
        LogLine {
            unix_nanos: second * NANOS,
            source: 0,
            text: whole.unwrap_or(text).into(),
            continues: whole.is_none(),
        }
    }

    #[test]
    fn reading_again_within_one_second_repeats_nothing_and_loses_nothing() {
        let log = [piece(1, "a\n"), piece(2, "b\n"), piece(2, "c\n"), piece(2, "d\n"), piece(3, "e\n")];
        for stop in 0..=log.len() {
            let (mut place, mut first) = (Cursor::default(), log[..stop].to_vec());
            place.admit(&mut 0, &mut first);
            let mut second: Vec<_> =
                log.iter().filter(|l| l.unix_nanos >= place.second * NANOS).cloned().collect();
            place.admit(&mut { place.pieces }, &mut second);
            assert_eq!([first, second].concat(), log);
        }
    }

    #[test]
    fn a_tail_counts_lines_not_pieces() {
        let last = |count| {
            let mut tail = Tail::new(count);
            ["a", "a\n", "b", "b\n", "c"].into_iter().for_each(|text| tail.push((), piece(0, text)));
            String::from_utf8(tail.into_lines().into_iter().flat_map(|(_, line)| line.text).collect())
                .unwrap()
        };
        assert_eq!([last(0), last(1), last(2), last(9)], ["", "c", "bbc", "aabbc"]);
    }
}
