//! Following a log without trusting its end.
//!
//! From 250 ms after a container has ended, podman drops lines at random from what a follower has yet to be sent.
//! So lines are passed on only if they came sooner than that.

use std::{future::pending, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;
use jiff::Timestamp;
use mcp_proto::v1::LogLine;
use tokio::time::sleep;

use super::{
    api::{Api, found},
    log::LogStream,
    model::Container,
};
use crate::runtime::{InstanceId, Phase};

const TRUSTED_FOR: Duration = Duration::from_millis(200);

const GATHER: Duration = Duration::from_millis(5);
const MOST_GATHERED: usize = 256 << 10;

/// A run of a container.
pub struct Run {
    api: Arc<Api>,
    id: InstanceId,
    phase: Phase,
    /// Until when its lines are known to come whole.
    trusted_until: Timestamp,
}

async fn inspect(api: &Api, id: &InstanceId) -> Result<Option<Container>> {
    found(api.call(Method::GET, &format!("/containers/{id}/json"), &[]).json().await)
}

impl Run {
    /// `None` if it is not running.
    pub async fn of(api: &Arc<Api>, id: &InstanceId) -> Result<Option<Self>> {
        let trusted_until = Timestamp::now() + TRUSTED_FOR;
        let running = inspect(api, id)
            .await?
            .map(|it| it.phase())
            .filter(|phase| matches!(phase, Phase::Running { .. }));
        Ok(running.map(|phase| Self { api: api.clone(), id: id.clone(), phase, trusted_until }))
    }

    async fn trusts_what_has_come(&mut self) -> Result<bool> {
        let now = Timestamp::now();
        if now > self.trusted_until || now + TRUSTED_FOR < self.trusted_until {
            // Of one that has been removed, this is all there is.
            let Some(container) = inspect(&self.api, &self.id).await? else { return Ok(true) };
            let last_alive =
                if container.phase() == self.phase { Some(now) } else { container.finished_at() };
            self.trusted_until =
                last_alive.and_then(|time| time.checked_add(TRUSTED_FOR).ok()).unwrap_or_default();
        }
        Ok(now <= self.trusted_until)
    }

    /// Ends with the run. What it holds back is there to be read again.
    pub fn guard(self, log: LogStream) -> LogStream {
        let next = async |(mut run, mut log, mut lines): (Self, LogStream, Vec<LogLine>)| {
            if lines.is_empty() {
                let Some(first) = log.try_next().await? else { return Ok(None) };
                lines = first;
            }
            // A message for a few lines would cost more than the lines.
            gather(&mut log, &mut lines, sleep(GATHER)).await;
            let mut later = Vec::new();
            let is_trusted = gather(&mut log, &mut later, run.trusts_what_has_come()).await?;
            Ok(is_trusted.then_some((lines, (run, log, later))))
        };
        stream::try_unfold((self, log.fuse().boxed(), Vec::new()), next).boxed()
    }
}

/// Reads on for as long as `work` takes, so that the engine is not kept waiting.
async fn gather<T>(log: &mut LogStream, lines: &mut Vec<LogLine>, work: impl Future<Output = T>) -> T {
    let reading = async {
        let mut bytes = 0;
        while bytes < MOST_GATHERED
            && let Ok(Some(more)) = log.try_next().await
        {
            bytes += more.iter().map(|line| line.text.len() + 32).sum::<usize>();
            lines.extend(more);
        }
        pending().await
    };
    tokio::select! {
        biased;
        done = work => done,
        never = reading => never,
    }
}
