//! The open connections to one backend of one route.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use hyper::client::conn::http1;
use mcp_chassis::database::lock;

use super::link::{Link, Multiplexed, Protocol, Sender};
use crate::web::{MOST_STREAMS, Upload};

/// Half of what another proxy allows by default, so that this side closes first and loses no request.
const IDLE_FOR: Duration = Duration::from_secs(30);

/// Of each protocol. More may be open; they close with their last request.
const MOST_KEPT: usize = 256;

#[derive(Default)]
pub struct Pool {
    /// With the time of their last use, the latest last.
    http1: Mutex<VecDeque<(http1::SendRequest<Upload>, Instant)>>,
    http2: Mutex<Vec<(Multiplexed, Instant)>>,
}

fn streams(connection: &Multiplexed) -> usize {
    Arc::strong_count(&connection.capacity) - 1
}

impl Pool {
    pub fn take(self: &Arc<Self>, only: Option<Protocol>) -> Option<Link> {
        let sender = match only {
            Some(Protocol::Http1) => self.take_http1(),
            Some(Protocol::Http2) => self.take_http2(),
            None => self.take_http2().or_else(|| self.take_http1()),
        };
        sender.map(|sender| Link::new(sender, self))
    }

    /// The latest, as the least likely to have been closed. One that is not ready is still busy.
    fn take_http1(&self) -> Option<Sender> {
        let mut idle = lock(&self.http1);
        let ready = idle.iter().rposition(|(sender, _)| sender.is_ready())?;
        idle.remove(ready).map(|(sender, _)| Sender::Http1(sender))
    }

    /// A full connection would queue the request behind streams that may never end.
    fn take_http2(&self) -> Option<Sender> {
        let mut shared = lock(&self.http2);
        let (connection, used) = shared.iter_mut().find(|(connection, _)| {
            let capacity = connection.capacity.load(Relaxed).min(MOST_STREAMS as usize);
            streams(connection) < capacity && !connection.sender.is_closed()
        })?;
        *used = Instant::now();
        Some(Sender::Http2(connection.clone()))
    }

    pub(super) fn put(&self, sender: http1::SendRequest<Upload>) {
        if sender.is_closed() {
            return;
        }
        let mut idle = lock(&self.http1);
        if idle.len() == MOST_KEPT {
            idle.pop_front();
        }
        idle.push_back((sender, Instant::now()));
    }

    pub(super) fn share(&self, connection: &Multiplexed) {
        let mut shared = lock(&self.http2);
        if shared.len() < MOST_KEPT {
            shared.push((connection.clone(), Instant::now()));
        }
    }

    pub(super) fn forget(&self, connection: &Multiplexed) {
        lock(&self.http2).retain(|(kept, _)| !Arc::ptr_eq(&kept.capacity, &connection.capacity));
    }

    pub(super) fn close_idle(&self) {
        lock(&self.http1).retain(|(sender, used)| !sender.is_closed() && used.elapsed() < IDLE_FOR);
        lock(&self.http2).retain(|(connection, used)| {
            !connection.sender.is_closed() && (streams(connection) > 0 || used.elapsed() < IDLE_FOR)
        });
    }
}
