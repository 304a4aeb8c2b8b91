//! Telling the HTTP connections that this proxy is about to leave.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use tokio::{sync::Notify, time::sleep};

/// A connection that is closed unannounced may have a request on its way. So for this long, each answer says
/// that it is the last, and only connections that stay quiet are closed.
pub const NOTICE: Duration = Duration::from_secs(1);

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

    pub fn http_connections(&self) -> usize {
        self.http_connections.load(SeqCst)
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
