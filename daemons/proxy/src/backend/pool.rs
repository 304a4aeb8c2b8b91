//! The open connections to one backend of one route.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use hyper::client::conn::http1;
use mcp_chassis::database::lock;

use super::link::{Multiplexed, Peer, Protocol, Sender};
use crate::{protocol::MOST_STREAMS, upload::Upload};

/// Half of what another proxy allows by default, so that this side closes first and loses no request.
const IDLE_FOR: Duration = Duration::from_secs(30);

/// Of each protocol. More may be open; they close with their last request.
const MOST_KEPT: usize = 256;

/// Below the keep-alive of usual servers, of which gunicorn's is the shortest at 2 s.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// Which kept connections a request may take.
#[derive(Clone, Copy, PartialEq)]
pub enum Reuse {
    Any,
    /// It could not be sent again if the application closed the connection at that moment.
    Fresh,
}

#[derive(Default)]
pub struct Pool {
    /// With the time of their last use, the latest last.
    http1: Mutex<VecDeque<(http1::SendRequest<Upload>, Peer, Instant)>>,
    http2: Mutex<Vec<(Multiplexed, Peer, Instant)>>,
}

fn streams(connection: &Multiplexed) -> usize {
    Arc::strong_count(&connection.capacity) - 1
}

impl Pool {
    pub(super) fn take(&self, only: Option<Protocol>, reuse: Reuse) -> Option<(Sender, Peer)> {
        match only {
            Some(Protocol::Http1) => self.take_http1(reuse),
            Some(Protocol::Http2) => self.take_http2(),
            None => self.take_http2().or_else(|| self.take_http1(reuse)),
        }
    }

    /// The latest, as the least likely to have been closed. One that is not ready is still busy.
    fn take_http1(&self, reuse: Reuse) -> Option<(Sender, Peer)> {
        let mut idle = lock(&self.http1);
        let ready = idle.iter().rposition(|(sender, ..)| sender.is_ready())?;
        let (_, peer, used) = idle.get(ready)?;
        if reuse == Reuse::Fresh && *peer != Peer::Proxy && used.elapsed() > FRESH_FOR {
            return None;
        }
        idle.remove(ready).map(|(sender, peer, _)| (Sender::Http1(sender), peer))
    }

    /// A full connection would queue the request behind streams that may never end.
    fn take_http2(&self) -> Option<(Sender, Peer)> {
        let mut shared = lock(&self.http2);
        let (connection, peer, used) = shared.iter_mut().find(|(connection, ..)| {
            let capacity = connection.capacity.load(Relaxed).min(MOST_STREAMS as usize);
            streams(connection) < capacity && !connection.sender.is_closed()
        })?;
        *used = Instant::now();
        Some((Sender::Http2(connection.clone()), *peer))
    }

    pub(super) fn put(&self, sender: http1::SendRequest<Upload>, peer: Peer) {
        let now = Instant::now();
        if sender.is_closed() || peer.is_worn(now) {
            return;
        }
        let mut idle = lock(&self.http1);
        if idle.len() == MOST_KEPT {
            idle.pop_front();
        }
        idle.push_back((sender, peer, now));
    }

    pub(super) fn share(&self, connection: &Multiplexed, peer: Peer) {
        let mut shared = lock(&self.http2);
        if shared.len() < MOST_KEPT {
            shared.push((connection.clone(), peer, Instant::now()));
        }
    }

    pub(super) fn forget(&self, connection: &Multiplexed) {
        lock(&self.http2).retain(|(kept, ..)| !Arc::ptr_eq(&kept.capacity, &connection.capacity));
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.http2).is_empty() && lock(&self.http1).is_empty()
    }

    /// A connection that is in use closes with its last request.
    pub(super) fn clear(&self) {
        lock(&self.http1).clear();
        lock(&self.http2).clear();
    }

    pub(super) fn close_idle(&self) {
        let now = Instant::now();
        let is_recent = |used: &Instant| now < *used + IDLE_FOR;
        lock(&self.http1)
            .retain(|(sender, peer, used)| !sender.is_closed() && !peer.is_worn(now) && is_recent(used));
        lock(&self.http2).retain(|(connection, peer, used)| {
            let is_wanted = streams(connection) > 0 || is_recent(used);
            !connection.sender.is_closed() && !peer.is_worn(now) && is_wanted
        });
    }
}
