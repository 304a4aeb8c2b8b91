//! One client's way through a route's backends, until one is reached or each has failed.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
    time::Duration,
};

use tokio::time::timeout;

use super::{Backend, Backends};
use crate::failure::{Cause, Failure};

pub struct Retry<'a, R> {
    all: &'a [Arc<Backend>],
    first: usize,
    failed: Vec<&'a Arc<Backend>>,
    record: R,
    /// Of the latest failure.
    pub cause: Cause,
}

impl Backends {
    /// Gives `record` each backend's failure, even if another then answers.
    pub fn turn<R: Fn(Failure) -> Cause>(&self, record: R) -> Retry<'_, R> {
        let count = self.all.len();
        let first = match count {
            0 | 1 => None,
            _ => (0..count)
                .map(|_| self.turn.fetch_add(1, Relaxed) % count)
                .find(|turn| !self.all[*turn].is_benched()),
        };
        Retry {
            all: &self.all,
            first: first.unwrap_or(0),
            failed: Vec::new(),
            record,
            cause: Cause::NoBackend,
        }
    }
}

impl<'a, R: Fn(Failure) -> Cause> Retry<'a, R> {
    /// The next in turn, or a benched one if there is no other.
    pub fn best(&self) -> Option<&'a Arc<Backend>> {
        self.best_but(|_| false)
    }

    pub fn best_but(&self, is_taken: impl Fn(&Arc<Backend>) -> bool) -> Option<&'a Arc<Backend>> {
        let (before, after) = self.all.split_at(self.first);
        let has_failed = |backend| self.failed.iter().any(|failed| Arc::ptr_eq(failed, backend));
        let left = after.iter().chain(before).filter(|backend| !has_failed(backend) && !is_taken(backend));
        left.min_by_key(|backend| backend.is_benched())
    }

    pub fn pass_over(&mut self, backend: &'a Arc<Backend>, failure: Failure) {
        self.failed.push(backend);
        self.blame(backend, failure);
    }

    fn blame(&mut self, backend: &Backend, failure: Failure) {
        if !backend.is_dropped() {
            backend.bench(failure.cause);
            self.cause = (self.record)(failure);
        }
    }

    /// Runs `reach` on one backend after another, each with a head start on the next, and gives the first to
    /// succeed. The others are abandoned, so `reach` must send nothing of the client's.
    pub async fn race<T, F>(
        &mut self,
        head_start: Duration,
        reach: impl Fn(&'a Arc<Backend>) -> F,
    ) -> Option<(&'a Arc<Backend>, T)>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let mut running: Vec<(&Arc<Backend>, Pin<Box<_>>)> = Vec::new();
        loop {
            let next = self.best_but(|backend| running.iter().any(|(taken, _)| Arc::ptr_eq(taken, backend)));
            match next {
                Some(backend) => running.push((backend, Box::pin(while_listed(backend, reach(backend))))),
                None if running.is_empty() => return None,
                None => {}
            }
            let first_to_end = poll_fn(|context| {
                for (place, (_, reaching)) in running.iter_mut().enumerate() {
                    if let Poll::Ready(outcome) = reaching.as_mut().poll(context) {
                        return Poll::Ready((place, outcome));
                    }
                }
                Poll::Pending
            });
            let ended = match next {
                Some(_) => timeout(head_start, first_to_end).await.ok(),
                None => Some(first_to_end.await),
            };
            let Some((place, outcome)) = ended else { continue };
            let (backend, _) = running.remove(place);
            match outcome {
                Ok(reached) => {
                    for (slower, _) in running.drain(..place) {
                        let failure = Cause::ConnectTimeout.because("a backend tried later answered first");
                        self.blame(slower, failure.at(&slower.address));
                    }
                    return Some((backend, reached));
                }
                Err(failure) => self.pass_over(backend, failure),
            }
        }
    }
}

async fn while_listed<T>(
    backend: &Backend,
    reaching: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    tokio::select! {
        biased;
        failure = backend.until_dropped() => Err(failure),
        reached = reaching => reached,
    }
}
