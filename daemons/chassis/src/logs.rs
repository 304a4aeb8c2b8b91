//! Merging logs by time: an agent's components, or the master's replicas.

use std::{collections::VecDeque, sync::Arc};

use mcp_proto::v1::{LogBatch, LogLine};
use tonic::Status;

/// Well under the 4 MiB of a message.
pub const BATCH_BYTES: usize = 256 << 10;

/// What is in a log already, a line or a piece of one at a time.
pub trait History {
    /// When its next piece was written. `None` at its end.
    fn next_time(&mut self) -> impl Future<Output = Result<Option<i64>, Status>> + Send;

    /// That piece, with its component.
    fn take(&mut self) -> Option<(Arc<str>, LogLine)>;
}

/// With the index of its history, and its component.
type Piece = ((usize, Arc<str>), LogLine);

pub struct Merge<H> {
    pub histories: Vec<H>,
    /// Only this many of the last lines are wanted.
    tail: Option<u32>,
    /// The history that is in the middle of a line, which no other's may split.
    unfinished: Option<usize>,
    ready: VecDeque<Piece>,
}

impl<H: History> Merge<H> {
    pub fn new(histories: Vec<H>, tail: Option<u32>) -> Self {
        Self { histories, tail, unfinished: None, ready: VecDeque::new() }
    }

    async fn next_piece(&mut self) -> Result<Option<Piece>, Status> {
        if let Some(piece) = self.ready.pop_front() {
            return Ok(Some(piece));
        }
        let mut earliest = None;
        for (index, history) in self.histories.iter_mut().enumerate() {
            let next = history.next_time().await?.map(|time| (self.unfinished != Some(index), time, index));
            earliest = [earliest, next].into_iter().flatten().min();
        }
        Ok(earliest.and_then(|(_, _, index)| {
            let (component, line) = self.histories[index].take()?;
            self.unfinished = line.continues.then_some(index);
            Some(((index, component), line))
        }))
    }

    /// The next consecutive lines of one component, with the index of their history.
    pub async fn next(&mut self) -> Result<Option<(usize, LogBatch)>, Status> {
        if let Some(mut tail) = self.tail.take().map(Tail::new) {
            while let Some((source, line)) = self.next_piece().await? {
                tail.push(source, line);
            }
            self.ready = tail.into_lines();
        }
        let (mut source, mut lines, mut bytes) = (None, Vec::new(), 0);
        while let Some((from, line)) = self.next_piece().await? {
            if *source.get_or_insert_with(|| from.clone()) != from || bytes > BATCH_BYTES {
                self.ready.push_front((from, line));
                break;
            }
            bytes += line.text.len() + 32;
            lines.push(line);
        }
        Ok(source.map(|(index, component)| {
            (index, LogBatch { component: component.to_string(), lines, ..LogBatch::default() })
        }))
    }
}

/// The pieces of the last so many lines, each with a tag. Markers don't count.
pub struct Tail<T> {
    pieces: VecDeque<(T, LogLine)>,
    ended_lines: u32,
    most: u32,
}

impl<T> Tail<T> {
    pub fn new(most: u32) -> Self {
        Self { pieces: VecDeque::new(), ended_lines: 0, most }
    }

    pub fn push(&mut self, tag: T, piece: LogLine) {
        let open_line = u32::from(piece.continues);
        self.ended_lines += u32::from(piece.ends_line());
        self.pieces.push_back((tag, piece));
        while self.ended_lines + open_line > self.most {
            let Some((_, dropped)) = self.pieces.pop_front() else { break };
            self.ended_lines -= u32::from(dropped.ends_line());
        }
    }

    pub fn into_lines(self) -> VecDeque<(T, LogLine)> {
        self.pieces
    }
}
