//! Following a log without trusting its end.
//!
//! From 250 ms after a container has ended, podman drops lines at random from what a follower has yet to be sent.
//! So lines are passed on only if the container was seen running shortly before they came, or after.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;
use tokio::time::{Instant, timeout_at};

use super::{
    api::{Api, found},
    model::Container,
};
use crate::runtime::{InstanceId, LogStream, Phase};

const TRUSTED_FOR: Duration = Duration::from_millis(200);

const GATHER: Duration = Duration::from_millis(2);
const MOST_GATHERED: usize = 256 << 10;

/// A run of a container, and when it was last known to go on.
pub struct Run {
    api: Arc<Api>,
    id: InstanceId,
    phase: Phase,
    seen: Instant,
}

async fn phase(api: &Api, id: &InstanceId) -> Result<Option<Phase>> {
    let container = found(api.call(Method::GET, &format!("/containers/{id}/json"), &[]).json().await)?;
    Ok(container.map(|container: Container| container.phase()))
}

impl Run {
    /// `None` if it is not running.
    pub async fn of(api: &Arc<Api>, id: &InstanceId) -> Result<Option<Self>> {
        let seen = Instant::now();
        let running = phase(api, id).await?.filter(|phase| matches!(phase, Phase::Running { .. }));
        Ok(running.map(|phase| Self { api: api.clone(), id: id.clone(), phase, seen }))
    }

    /// Ends with the run. What it holds back is there to be read again.
    pub fn guard(self, log: LogStream) -> LogStream {
        let next = async |(mut run, mut log): (Self, LogStream)| {
            let Some(mut lines) = log.try_next().await? else { return Ok(None) };
            // Podman sends each line by itself, and a message for each would cost more than the line.
            let (until, mut bytes) = (Instant::now() + GATHER, 0);
            while bytes < MOST_GATHERED
                && let Ok(Ok(Some(more))) = timeout_at(until, log.try_next()).await
            {
                bytes += more.iter().map(|line| line.text.len() + 32).sum::<usize>();
                lines.extend(more);
            }
            if run.seen.elapsed() > TRUSTED_FOR {
                run.seen = Instant::now();
                if phase(&run.api, &run.id).await? != Some(run.phase) {
                    return Ok(None);
                }
            }
            Ok(Some((lines, (run, log))))
        };
        stream::try_unfold((self, log.fuse().boxed()), next).boxed()
    }
}
