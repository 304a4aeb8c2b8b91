//! What is in flight to each backend. Nothing sets out for one that the table has dropped, so its count
//! can only fall.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use mcp_chassis::database::lock;
use mcp_proto::dial::Address;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::Backend;
use crate::failure::{Cause, Failure};

/// A drain looks this often, so that no request pays for waking it.
const LOOK_EVERY: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Traffic {
    flights: AtomicUsize,
    is_dropped: AtomicBool,
    dropped: Notify,
}

/// A request until the end of its response, or a passed-through connection.
pub struct InFlight(pub(super) Arc<Backend>);

impl Drop for InFlight {
    fn drop(&mut self) {
        // Connections enter the pool only during a flight, so none stays in a dropped backend's.
        if self.0.is_dropped() {
            self.0.pool.clear();
        }
        self.0.traffic.flights.fetch_sub(1, SeqCst);
    }
}

fn left_the_table() -> Failure {
    Cause::NoBackend.because("the backend has left the table")
}

impl Backend {
    /// Comes after connecting, and just before the first byte of the client's.
    pub fn board(self: &Arc<Self>) -> Result<InFlight, Failure> {
        // Counted first: either a drain sees this flight, or this sees the drop.
        self.traffic.flights.fetch_add(1, SeqCst);
        let flight = InFlight(self.clone());
        if self.is_dropped() { Err(left_the_table()) } else { Ok(flight) }
    }

    pub fn is_dropped(&self) -> bool {
        self.traffic.is_dropped.load(SeqCst)
    }

    pub(super) async fn until_dropped(&self) -> Failure {
        let dropped = self.traffic.dropped.notified();
        if !self.is_dropped() {
            dropped.await;
        }
        left_the_table()
    }

    fn flights(&self) -> usize {
        self.traffic.flights.load(SeqCst)
    }
}

/// The table's backends, and dropped ones with something still in flight.
#[derive(Default)]
pub struct Roster(Mutex<Vec<Arc<Backend>>>);

impl Roster {
    /// Comes after the table is swapped, so that whoever is turned away finds the new one.
    pub fn keep_only(&self, mut listed: Vec<Arc<Backend>>) {
        listed.sort_by_key(Arc::as_ptr);
        let mut known = lock(&self.0);
        known.retain(|backend| listed.binary_search_by_key(&Arc::as_ptr(backend), Arc::as_ptr).is_err());
        for backend in known.iter() {
            backend.traffic.is_dropped.store(true, SeqCst);
            backend.traffic.dropped.notify_waiters();
            backend.pool.clear();
        }
        known.retain(|backend| backend.flights() > 0);
        known.append(&mut listed);
    }

    /// Gives the number of flights that had not ended.
    pub async fn drain(&self, addresses: &[Address], patience: Duration) -> usize {
        let deadline = Instant::now() + patience;
        let named: Vec<_> =
            lock(&self.0).iter().filter(|backend| addresses.contains(&backend.address)).cloned().collect();
        loop {
            let unfinished = named.iter().map(|backend| backend.flights()).sum();
            if unfinished == 0 || Instant::now() >= deadline {
                return unfinished;
            }
            sleep(LOOK_EVERY).await;
        }
    }
}
