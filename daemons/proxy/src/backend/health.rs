//! Whether a backend is worth a client's time. One that failed is benched until a probe finds it working.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use mcp_chassis::database::lock;
use socket2::SockRef;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout},
};

use super::{Backend, Backends, no_answer};
use crate::failure::{Cause, Failure};

#[derive(Default)]
pub(super) struct Health {
    is_benched: AtomicBool,
    is_being_probed: AtomicBool,
    heard_at: Mutex<Option<Instant>>,
    /// Held during a knock, so that one answers for all who wait.
    knocking: tokio::sync::Mutex<()>,
}

impl Backend {
    pub fn is_benched(&self) -> bool {
        self.health.is_benched.load(Relaxed)
    }

    pub fn bench(&self, cause: Cause) {
        self.health.is_benched.store(true, Relaxed);
        if is_silence(cause) {
            // A request would vanish on any of them.
            self.pool.clear();
        }
    }

    /// It has answered a request.
    pub fn worked(&self) {
        self.health.is_benched.store(false, Relaxed);
        self.heard();
    }

    pub(super) fn heard(&self) {
        *lock(&self.health.heard_at) = Some(Instant::now());
    }

    pub fn was_heard(&self, within: Duration, of: Instant) -> bool {
        lock(&self.health.heard_at).is_some_and(|at| at + within >= of)
    }

    /// Fails if its machine has not been heard `within` that time, and does not answer a knock in `limit`.
    pub async fn confirm(&self, within: Duration, limit: Duration) -> Result<(), Failure> {
        let asked_at = Instant::now();
        let knock = async {
            let _only_one = self.health.knocking.lock().await;
            if self.was_heard(within, asked_at) { Ok(()) } else { self.knock(limit).await }
        };
        match timeout(limit, knock).await.unwrap_or_else(|_| Err(no_answer(limit))) {
            Err(Failure { cause, .. }) if is_silence(cause) && !self.was_heard(within, asked_at) => {
                Err(cause.because("its machine has gone silent"))
            }
            // Even a refusal comes from a machine that is there.
            _ => Ok(()),
        }
    }

    /// Connects and hangs up.
    pub async fn knock(&self, limit: Duration) -> Result<(), Failure> {
        self.dial(limit, limit, hang_up).await
    }
}

/// With a reset, so that frequent knocks don't use up the local ports.
async fn hang_up(tcp: TcpStream) -> Result<(), Failure> {
    let _ = SockRef::from(&tcp).set_linger(Some(Duration::ZERO));
    Ok(())
}

fn is_silence(cause: Cause) -> bool {
    matches!(cause, Cause::ConnectTimeout | Cause::Unroutable)
}

impl Backends {
    /// Runs `probe` on each benched backend, in the background. A lone backend is tried by its clients anyway.
    pub fn probe<F>(&self, limit: Duration, probe: impl Fn(Arc<Backend>) -> F)
    where
        F: Future<Output = bool> + Send + 'static,
    {
        for backend in self.all.iter().filter(|backend| self.are_several() && backend.is_benched()) {
            if backend.health.is_being_probed.swap(true, Relaxed) {
                continue;
            }
            let (backend, works) = (backend.clone(), probe(backend.clone()));
            tokio::spawn(async move {
                if timeout(limit, works).await == Ok(true) {
                    backend.worked();
                }
                backend.health.is_being_probed.store(false, Relaxed);
            });
        }
    }
}
