//! An admitted client, and the state that all of them share.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use tokio::{
    net::TcpStream,
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
};

use crate::{
    backend::Roster,
    config::Limits,
    departure::Departure,
    download::Stalls,
    failure::{Cause, Tally},
    host::VirtualHost,
    pauses::Pauses,
    route::Route,
    table::Table,
    tcp::tune,
    workers::Workers,
};

const MOST_DNS_CLIENTS: usize = 256;

/// What every connection sees.
pub struct Shared {
    pub table: ArcSwap<Table>,
    pub swapped: Notify,
    pub workers: Workers,
    pub roster: Roster,
    /// The places in which to wait for a backend.
    pub held: Semaphore,
    pub pauses: Pauses,
    pub stalls: Stalls,
    pub departure: Departure,
    pub limits: Limits,
    /// Whether metrics are served.
    pub is_measured: bool,
    /// For failures that belong to no listener of the table's. The status leaves them out.
    pub tally: Arc<Tally>,
    pub dns_clients: Arc<Semaphore>,
    clients: Arc<Semaphore>,
    accepted: AtomicI64,
}

impl Shared {
    pub fn new(workers: Workers, limits: Limits, is_measured: bool) -> Self {
        Self {
            table: ArcSwap::default(),
            swapped: Notify::new(),
            roster: Roster::default(),
            held: Semaphore::new(limits.most_held),
            pauses: Pauses::default(),
            stalls: Stalls::default(),
            departure: Departure::default(),
            tally: Arc::new(Tally::new("proxy")),
            dns_clients: Arc::new(Semaphore::new(MOST_DNS_CLIENTS)),
            clients: Arc::new(Semaphore::new(limits.max_connections.get() as usize)),
            accepted: AtomicI64::new(0),
            workers,
            limits,
            is_measured,
        }
    }

    /// Gives the previous table. From here on, nothing sets out for a backend that only it had.
    pub fn swap(&self, table: Arc<Table>) -> Arc<Table> {
        let backends = table.routes().filter_map(|route| route.backends());
        let listed = backends.flat_map(|backends| backends.all.iter().cloned()).collect();
        let previous = self.table.swap(table);
        self.roster.keep_only(listed);
        self.swapped.notify_waiters();
        previous
    }

    /// Whether requests wait for a service.
    pub fn is_holding(&self) -> bool {
        self.held.available_permits() < self.limits.most_held || self.pauses.are_any()
    }

    pub fn open(&self) -> usize {
        self.limits.max_connections.get() as usize - self.clients.available_permits()
    }

    pub fn accepted(&self) -> i64 {
        self.accepted.load(Relaxed)
    }
}

/// An admitted connection. It counts against the limit until this is dropped.
pub struct Client {
    pub shared: Arc<Shared>,
    pub ip: IpAddr,
    pub local: SocketAddr,
    /// Its listener's.
    pub tally: Arc<Tally>,
    _slot: OwnedSemaphorePermit,
}

impl Client {
    pub fn admit(
        shared: &Arc<Shared>,
        tcp: &TcpStream,
        local: SocketAddr,
        tally: Arc<Tally>,
    ) -> Option<Self> {
        let ip = tcp.peer_addr().ok()?.ip().to_canonical();
        let Ok(slot) = shared.clients.clone().try_acquire_owned() else {
            let detail = format!("limits.max_connections is {}", shared.limits.max_connections);
            tally.record(&Cause::ConnectionLimit.because(detail), Some(ip));
            return None;
        };
        tune(tcp);
        shared.accepted.fetch_add(1, Relaxed);
        tally.open.fetch_add(1, Relaxed);
        Some(Self { shared: shared.clone(), ip, local, tally, _slot: slot })
    }

    /// In the table of the moment.
    pub fn host(&self, name: &str) -> Option<Arc<VirtualHost>> {
        self.shared.table.load().listener_at(self.local)?.host(name).cloned()
    }

    /// What has taken the route's place in the table of the moment, or the route itself.
    pub fn current(&self, name: &str, route: &Route) -> Option<Arc<Route>> {
        self.host(name)?.route(route.path()).filter(|current| current.mode == route.mode).cloned()
    }

    pub fn is_routed_by(&self, name: &str, route: &Arc<Route>) -> bool {
        self.current(name, route).is_some_and(|current| Arc::ptr_eq(&current, route))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.tally.open.fetch_sub(1, Relaxed);
    }
}
