//! The open connections to one backend of one route. Each thread has its own, since it also drives them.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use hyper::client::conn::http1;
use mcp_chassis::database::lock;

use super::link::{Multiplexed, Peer, Protocol, Sender};
use crate::{protocol::MOST_STREAMS, upload::Upload};

/// Half of what another proxy allows by default, so that this side closes first and loses no request.
const IDLE_FOR: Duration = Duration::from_secs(30);

/// Of each protocol, on each thread. More may be open; they close with their last request.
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
pub struct Pool(Mutex<Vec<(ThreadId, Kept)>>);

#[derive(Default)]
struct Kept {
    /// With the time of their last use, the latest last.
    http1: VecDeque<(http1::SendRequest<Upload>, Peer, Instant)>,
    http2: Vec<(Multiplexed, Peer, Instant)>,
}

fn streams(connection: &Multiplexed) -> usize {
    Arc::strong_count(&connection.capacity) - 1
}

impl Kept {
    /// The latest, as the least likely to have been closed. One that is not ready is still busy.
    fn take_http1(&mut self, reuse: Reuse) -> Option<(Sender, Peer)> {
        let ready = self.http1.iter().rposition(|(sender, ..)| sender.is_ready())?;
        let (_, peer, used) = self.http1.get(ready)?;
        if reuse == Reuse::Fresh && *peer != Peer::Proxy && used.elapsed() > FRESH_FOR {
            return None;
        }
        self.http1.remove(ready).map(|(sender, peer, _)| (Sender::Http1(sender), peer))
    }

    /// A full connection would queue the request behind streams that may never end.
    fn take_http2(&mut self) -> Option<(Sender, Peer)> {
        let (connection, peer, used) = self.http2.iter_mut().find(|(connection, ..)| {
            let capacity = connection.capacity.load(Relaxed).min(MOST_STREAMS as usize);
            streams(connection) < capacity && !connection.sender.is_closed()
        })?;
        *used = Instant::now();
        Some((Sender::Http2(connection.clone()), *peer))
    }
}

impl Pool {
    fn on_this_thread<T>(&self, work: impl FnOnce(&mut Kept) -> T) -> T {
        let (this, mut all) = (thread::current().id(), lock(&self.0));
        match all.iter_mut().find(|(thread, _)| *thread == this) {
            Some((_, kept)) => work(kept),
            None => work(&mut all.push_mut((this, Kept::default())).1),
        }
    }

    pub(super) fn take(&self, only: Option<Protocol>, reuse: Reuse) -> Option<(Sender, Peer)> {
        self.on_this_thread(|kept| match only {
            Some(Protocol::Http1) => kept.take_http1(reuse),
            Some(Protocol::Http2) => kept.take_http2(),
            None => kept.take_http2().or_else(|| kept.take_http1(reuse)),
        })
    }

    pub(super) fn put(&self, sender: http1::SendRequest<Upload>, peer: Peer) {
        let now = Instant::now();
        if sender.is_closed() || peer.is_worn(now) {
            return;
        }
        self.on_this_thread(|kept| {
            if kept.http1.len() == MOST_KEPT {
                kept.http1.pop_front();
            }
            kept.http1.push_back((sender, peer, now));
        });
    }

    pub(super) fn share(&self, connection: &Multiplexed, peer: Peer) {
        self.on_this_thread(|kept| {
            if kept.http2.len() < MOST_KEPT {
                kept.http2.push((connection.clone(), peer, Instant::now()));
            }
        });
    }

    pub(super) fn forget(&self, connection: &Multiplexed) {
        self.on_this_thread(|kept| {
            kept.http2.retain(|(it, ..)| !Arc::ptr_eq(&it.capacity, &connection.capacity))
        });
    }

    /// Of this thread's.
    pub fn is_empty(&self) -> bool {
        self.on_this_thread(|kept| kept.http2.is_empty() && kept.http1.is_empty())
    }

    /// A connection that is in use closes with its last request.
    pub(super) fn clear(&self) {
        lock(&self.0).clear();
    }

    pub(super) fn close_idle(&self) {
        let now = Instant::now();
        let is_recent = |used: &Instant| now < *used + IDLE_FOR;
        for (_, Kept { http1, http2 }) in lock(&self.0).iter_mut() {
            http1.retain(|(sender, peer, used)| !sender.is_closed() && !peer.is_worn(now) && is_recent(used));
            http2.retain(|(connection, peer, used)| {
                let is_wanted = streams(connection) > 0 || is_recent(used);
                !connection.sender.is_closed() && !peer.is_worn(now) && is_wanted
            });
        }
    }
}
