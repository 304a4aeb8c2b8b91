//! One reader's way through one journal. It holds a chunk or two, however long the log is.

use std::{collections::VecDeque, sync::Arc};

use anyhow::Result;
use jiff::Timestamp;
use mcp_chassis::logs::{BATCH_BYTES, History};
use mcp_proto::{
    names::ComponentName,
    unix_nanos,
    v1::{LogBatch, LogLine},
};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::{
    filter::{Filter, Selector},
    journal::{Chunk, Journal, Opened},
    store::LogStore,
};

/// Of the lines that are asked for by their count, which are held in memory.
const LARGEST_TAIL: usize = 64 << 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd)]
struct Position {
    chunk: u64,
    /// In its records, before they are compressed.
    offset: u64,
}

#[derive(Default)]
struct Loaded {
    start: Position,
    text: Vec<u8>,
    next: Position,
    /// A note of what could not be read.
    loss: Option<LogLine>,
}

pub struct Scan {
    store: Arc<LogStore>,
    pub component: ComponentName,
    name: Arc<str>,
    journal: u64,
    selector: Selector,
    position: Position,
    /// Where the history ends.
    end: Position,
    ready: VecDeque<(Position, LogLine)>,
    /// The next chunk is decompressed while this one is searched.
    ahead: Option<AbortOnDropHandle<Result<Loaded>>>,
}

pub fn unreadable(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("cannot read the log: {error:#}"))
}

/// A damaged chunk costs only its own lines.
async fn text_of(opened: Opened, offset: u64) -> Result<(Vec<u8>, Option<LogLine>)> {
    let time = opened.0.earliest;
    Ok(match spawn_blocking(move || opened.text_from(offset)).await? {
        Ok(text) => (text, None),
        Err(error) => (
            Vec::new(),
            Some(LogLine::marker(time, format!("lines are missing here: their file is damaged ({error})"))),
        ),
    })
}

async fn load(
    store: Arc<LogStore>,
    component: ComponentName,
    from: Position,
    filter: Filter,
) -> Result<Loaded> {
    let (chunk, first, opened) = store
        .with(&component, move |journal| {
            let is_next = |it: &Chunk| it.number >= from.chunk && filter.may_be_in(it);
            let chunk = journal.chunks().find(is_next).unwrap_or(journal.open);
            let has_more = filter.may_be_in(&chunk)
                && (!chunk.is_open || from < Position { chunk: chunk.number, offset: chunk.bytes });
            Ok((
                chunk,
                journal.chunks().next().unwrap_or(chunk),
                has_more.then(|| journal.open_chunk(chunk)).transpose()?,
            ))
        })
        .await?;
    let start = if chunk.number == from.chunk { from } else { Position { chunk: chunk.number, offset: 0 } };
    let next = if chunk.is_open {
        Position { offset: chunk.bytes, ..start }
    } else {
        Position { chunk: chunk.number + 1, offset: 0 }
    };
    let Some(opened) = opened else { return Ok(Loaded { start, next, ..Loaded::default() }) };
    let (text, damage) = text_of(opened, start.offset).await?;
    let dropped = || {
        LogLine::marker(
            chunk.earliest,
            "lines are missing here: they were dropped for room before they were read",
        )
    };
    Ok(Loaded { start, text, next, loss: damage.or((from.chunk < first.number).then(dropped)) })
}

impl Scan {
    /// From a cursor if it has one, else from its last `tail` lines, else from its beginning.
    pub async fn open(
        store: &Arc<LogStore>,
        component: ComponentName,
        mut filter: Filter,
        cursor: Option<&String>,
        tail: Option<u32>,
    ) -> Result<Self> {
        let (journal, chunks) =
            store.with(&component, |it| Ok((it.checkpoint.id, Vec::from_iter(it.chunks())))).await?;
        let (first, last) = (chunks[0], chunks[chunks.len() - 1]);
        let (asked_since, oldest_kept) =
            (filter.since, unix_nanos(Timestamp::now()).saturating_sub(store.keep_nanos()));
        filter.since = asked_since.max(oldest_kept);
        let beginning = if first.latest == 0 { oldest_kept } else { first.earliest.max(oldest_kept) };
        let limits = store.retention();
        let edge =
            (asked_since < beginning && (first.number > 0 || first.earliest < oldest_kept)).then(|| {
                LogLine::marker(
                    beginning,
                    format!(
                        "older lines are gone: its log is kept for {}, within {}",
                        limits.keep.with_days(),
                        limits.max_size
                    ),
                )
            });
        let mut scan = Self {
            store: store.clone(),
            name: component.as_str().into(),
            component,
            journal,
            selector: Selector::new(filter),
            position: Position { chunk: first.number, offset: 0 },
            end: Position { chunk: last.number, offset: last.bytes },
            ready: VecDeque::new(),
            ahead: None,
        };
        match (cursor.and_then(|cursor| scan.position_of(cursor)), tail.filter(|_| cursor.is_none())) {
            (Some(position), _) => scan.position = position,
            (None, Some(count)) => scan.read_back(chunks, count, edge).await?,
            (None, None) => scan.ready.extend(edge.map(|edge| (scan.position, edge))),
        }
        Ok(scan)
    }

    fn position_of(&self, cursor: &str) -> Option<Position> {
        let (chunk, offset) = cursor.strip_prefix(&format!("{} ", self.journal))?.split_once(' ')?;
        Some(Position { chunk: chunk.parse().ok()?, offset: offset.parse().ok()? })
    }

    fn batch(&self, lines: Vec<LogLine>, Position { chunk, offset }: Position) -> LogBatch {
        LogBatch {
            component: self.name.to_string(),
            lines,
            cursor: format!("{} {chunk} {offset}", self.journal),
        }
    }

    pub fn cursor(&self) -> LogBatch {
        self.batch(Vec::new(), self.position)
    }

    async fn read_back(&mut self, chunks: Vec<Chunk>, count: u32, edge: Option<LogLine>) -> Result<()> {
        let (mut lines, mut bytes, filter) = (0, 0, self.selector.filter.clone());
        self.position = self.end;
        for listed in chunks.into_iter().rev().filter(|chunk| filter.may_be_in(chunk)) {
            let find = move |it: &mut Journal| {
                it.chunks()
                    .find(|chunk| chunk.number == listed.number)
                    .map(|chunk| it.open_chunk(chunk))
                    .transpose()
            };
            let Some(opened) = self.store.with(&self.component, find).await? else { break };
            let ((mut text, damage), mut selector) =
                (text_of(opened, 0).await?, Selector::new(filter.clone()));
            text.truncate(if listed.is_open { listed.bytes as usize } else { usize::MAX });
            let found = selector
                .select(&text)
                .into_iter()
                .map(|(_, piece)| piece)
                .chain(selector.finish())
                .chain(damage);
            for piece in Vec::from_iter(found).into_iter().rev() {
                (lines, bytes) =
                    (lines + u64::from(piece.ends_line()), bytes + piece.text.len() + size_of::<LogLine>());
                if lines > count.into() || count == 0 {
                    return Ok(());
                }
                if bytes > LARGEST_TAIL {
                    let text = "older lines are left out: a count of lines goes back 64 MiB at most, and a time any way";
                    self.ready.push_front((self.end, LogLine::marker(piece.unix_nanos, text)));
                    return Ok(());
                }
                self.ready.push_front((self.end, piece));
            }
        }
        edge.filter(|_| count > 0).into_iter().for_each(|edge| self.ready.push_front((self.end, edge)));
        Ok(())
    }

    /// Returns whether it got any further.
    async fn advance(&mut self) -> Result<bool> {
        let load =
            |from| load(self.store.clone(), self.component.clone(), from, self.selector.filter.clone());
        let Loaded { start, text, next, loss } = match self.ahead.take() {
            Some(ahead) => ahead.await??,
            None => load(self.position).await?,
        };
        self.ahead = (next < self.end).then(|| AbortOnDropHandle::new(tokio::spawn(load(next))));
        self.ready.extend(loss.map(|loss| (start, loss)));
        let found = self.selector.select(&text).into_iter();
        self.ready.extend(
            found.map(|(end, piece)| (Position { offset: start.offset + end as u64, ..start }, piece)),
        );
        Ok(std::mem::replace(&mut self.position, next) != next)
    }

    pub fn finish(&mut self) -> Option<LogBatch> {
        let lines = self.selector.finish();
        Some(self.batch(lines, self.position)).filter(|batch| !batch.lines.is_empty())
    }

    /// `None` if there is nothing more for now.
    pub async fn next_live(&mut self) -> Result<Option<LogBatch>> {
        while self.ready.is_empty() {
            if !self.advance().await? {
                return Ok(None);
            }
        }
        let (mut lines, mut bytes, mut position) = (Vec::new(), 0, self.position);
        while let Some((after, piece)) = self.ready.pop_front_if(|_| bytes < BATCH_BYTES) {
            (bytes, position) = (bytes + piece.text.len() + 32, after);
            lines.push(piece);
        }
        if self.ready.is_empty() {
            self.ready = VecDeque::new();
        }
        Ok(Some(self.batch(lines, position)))
    }
}

impl History for &mut Scan {
    async fn next_time(&mut self) -> Result<Option<i64>, Status> {
        while self.ready.is_empty() && self.position < self.end && self.advance().await.map_err(unreadable)? {
        }
        Ok(self.ready.front().map(|(_, line)| line.unix_nanos))
    }

    fn take(&mut self) -> Option<(Arc<str>, LogLine)> {
        Some((self.name.clone(), self.ready.pop_front()?.1))
    }
}
