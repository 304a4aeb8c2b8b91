//! What several copies have written already, as one log in order of time.

use std::{collections::VecDeque, sync::Arc};

use futures_util::future::join_all;
use mcp_chassis::logs::{History, Merge};
use mcp_proto::v1::{LogBatch, LogLine};
use tonic::Status;

use super::{
    Outlet,
    replica::{CopyLog, unreadable},
};

struct Source<'a, 'b> {
    log: &'a mut CopyLog<'b>,
    component: Arc<str>,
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
                    (self.component, self.ready, self.was_begun) =
                        (batch.component.into(), batch.lines.into(), true)
                }
                ended => self.ending = Some(ended.map(drop)),
            }
        }
    }
}

impl History for Source<'_, '_> {
    async fn next_time(&mut self) -> Result<Option<i64>, Status> {
        self.fill().await;
        Ok(self.ready.front().map(|line| line.unix_nanos))
    }

    fn take(&mut self) -> Option<(Arc<str>, LogLine)> {
        Some((self.component.clone(), self.ready.pop_front()?))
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
        component: Arc::default(),
        ready: VecDeque::new(),
        cursors: Vec::new(),
        was_begun: false,
        ending: None,
    }));
    join_all(sources.iter_mut().map(Source::fill)).await;
    let counts = |source: &&Source| !(source.log.is_former && matches!(source.ending, Some(Ok(()))));
    let failures: Option<Vec<_>> =
        sources.iter().filter(counts).map(|source| source.ending.clone()?.err()).collect();
    if let Some(status) = failures.into_iter().flatten().next() {
        return Err(unreadable(status));
    }

    let mut merge = Merge::new(sources, tail);
    while let Some((copy, batch)) = merge.next().await? {
        outlet.send(&merge.histories[copy].log.node, batch).await?;
    }
    for Source { log, cursors, was_begun, ending, .. } in merge.histories {
        let gap = ending.and_then(Result::err).map(|status| log.give_up_history(&status, was_begun));
        for batch in cursors.into_iter().chain(gap) {
            outlet.send(&log.node, batch).await?;
        }
    }
    Ok(())
}
