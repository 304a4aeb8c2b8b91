//! What several copies have written already, as one log in order of time.

use std::collections::VecDeque;

use futures_util::future::join_all;
use mcp_proto::v1::{LogBatch, LogLine, LogSource};
use tonic::Status;

use super::{
    Outlet,
    replica::{CopyLog, unreadable},
};

/// Well under the 4 MiB of a message.
const BATCH_BYTES: usize = 256 << 10;

/// A line or a piece of one, with its copy's number and its component.
type Piece = (usize, String, LogLine);

struct Source<'a, 'b> {
    log: &'a mut CopyLog<'b>,
    component: String,
    ready: VecDeque<LogLine>,
    /// They stand for all of its lines, so they go out after them.
    cursors: Vec<LogBatch>,
    was_begun: bool,
    ending: Option<Result<(), Status>>,
}

impl Source<'_, '_> {
    async fn fill(&mut self) {
        while self.ready.is_empty() && self.ending.is_none() {
            match self.log.next_of_history().await {
                Ok(Some(batch)) if batch.lines.is_empty() => self.cursors.push(batch),
                Ok(Some(batch)) => {
                    (self.component, self.ready, self.was_begun) = (batch.component, batch.lines.into(), true)
                }
                ended => self.ending = Some(ended.map(drop)),
            }
        }
    }

    /// A marker bears the time of asking, and must not hold up the older lines behind it.
    fn next_time(&self) -> Option<i64> {
        self.ready.front().map(|line| if line.source() == LogSource::Marker { 0 } else { line.unix_nanos })
    }
}

/// Gathers consecutive pieces of one component.
#[derive(Default)]
struct Parcel {
    copy: usize,
    batch: LogBatch,
    bytes: usize,
}

impl Parcel {
    /// Returns the one before, if the piece does not belong in it.
    fn add(&mut self, (copy, component, line): Piece) -> Option<Self> {
        let is_another = (self.copy, &self.batch.component) != (copy, &component) || self.bytes > BATCH_BYTES;
        let fresh = || Self { copy, batch: LogBatch { component, ..LogBatch::default() }, bytes: 0 };
        let full = is_another.then(|| std::mem::replace(self, fresh()));
        self.bytes += line.text.len() + 32;
        self.batch.lines.push(line);
        full
    }

    async fn send(self, sources: &[Source<'_, '_>], outlet: &mut Outlet<'_>) -> Result<(), Status> {
        match sources.get(self.copy).filter(|_| !self.batch.lines.is_empty()) {
            Some(source) => outlet.send(&source.log.node, self.batch).await,
            None => Ok(()),
        }
    }
}

/// It fails only if no copy can be read. Each copy has cut its own log to `tail`, which bounds what is held.
pub async fn merge(
    logs: &mut [CopyLog<'_>],
    tail: Option<u32>,
    outlet: &mut Outlet<'_>,
) -> Result<(), Status> {
    let mut sources = Vec::from_iter(logs.iter_mut().map(|log| Source {
        log,
        component: String::new(),
        ready: VecDeque::new(),
        cursors: Vec::new(),
        was_begun: false,
        ending: None,
    }));
    join_all(sources.iter_mut().map(Source::fill)).await;
    let failures: Option<Vec<_>> = sources.iter().map(|source| source.ending.clone()?.err()).collect();
    if let Some(status) = failures.into_iter().flatten().next() {
        return Err(unreadable(status));
    }

    let (mut parcel, mut last_lines) = (Parcel::default(), VecDeque::new());
    while let Some((_, copy)) =
        sources.iter().enumerate().filter_map(|(copy, it)| Some((it.next_time()?, copy))).min()
    {
        let mut kept = Vec::new();
        while let Some(line) = sources[copy].ready.pop_front() {
            let (continues, piece) = (line.continues, (copy, sources[copy].component.clone(), line));
            if tail.is_some() {
                kept.push(piece);
            } else if let Some(full) = parcel.add(piece) {
                full.send(&sources, outlet).await?;
            }
            sources[copy].fill().await;
            if !continues {
                break;
            }
        }
        last_lines.push_back(kept);
        last_lines.drain(..last_lines.len().saturating_sub(tail.unwrap_or(0) as usize));
    }
    for piece in last_lines.into_iter().flatten() {
        if let Some(full) = parcel.add(piece) {
            full.send(&sources, outlet).await?;
        }
    }
    parcel.send(&sources, outlet).await?;

    for Source { log, cursors, was_begun, ending, .. } in sources {
        let gap = ending.and_then(Result::err).map(|status| log.give_up_history(&status, was_begun));
        for batch in cursors.into_iter().chain(gap) {
            outlet.send(&log.node, batch).await?;
        }
    }
    Ok(())
}
