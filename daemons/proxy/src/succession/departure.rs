//! How a proxy that takes no more connections lets those that it has finish.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::client::Shared;

/// A connection that is closed unannounced may have a request on its way. So for this long, each answer says
/// that it is the last, and only connections that stay quiet are closed.
const NOTICE: Duration = Duration::from_secs(1);

/// In a restart, new clients wait for as long as this proxy takes to stop.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(25);

#[derive(Default)]
pub struct Departure {
    has_begun: AtomicBool,
    news: Notify,
    http_connections: AtomicUsize,
}

/// One HTTP connection, until it ends or becomes a tunnel.
pub struct Stay<'a>(&'a Departure);

impl Drop for Stay<'_> {
    fn drop(&mut self) {
        self.0.http_connections.fetch_sub(1, SeqCst);
    }
}

impl Departure {
    pub fn begin(&self) {
        self.has_begun.store(true, SeqCst);
        self.news.notify_waiters();
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.load(SeqCst)
    }

    pub fn stay(&self) -> Stay<'_> {
        self.http_connections.fetch_add(1, SeqCst);
        Stay(self)
    }

    pub async fn until_notice_ends(&self) {
        let news = self.news.notified();
        if !self.has_begun() {
            news.await;
        }
        sleep(NOTICE).await;
    }
}

async fn wait(shared: &Shared, limit: Duration, is_done: impl Fn() -> bool) {
    let looking = async {
        while !is_done() {
            shared.stalls.sweep(&shared.limits);
            sleep(LOOK_EVERY).await;
        }
    };
    let _ = timeout(limit, looking).await;
}

pub async fn finish_connections(shared: &Shared) {
    wait(shared, shared.limits.drain_timeout.0, || shared.open() == 0).await;
}

/// Tunnels have only the notice.
pub async fn finish_requests(shared: &Shared) {
    wait(shared, NOTICE, || shared.open() == 0).await;
    wait(shared, STOP_PATIENCE, || shared.departure.http_connections.load(SeqCst) == 0).await;
}
