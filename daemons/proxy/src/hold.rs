//! Waiting for a route whose backend is being replaced.

use std::{sync::Arc, time::Duration};

use tokio::{
    io::Interest,
    net::TcpStream,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    client::Client,
    failure::{Cause, Failure},
    route::Route,
};

/// At a waiting client whose socket has bytes in it, and so is always readable.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// One request's or connection's wait, across however many tables.
#[derive(Default)]
pub struct Hold {
    began: Option<Instant>,
}

impl Hold {
    /// Until the table has something other than `route`, which has no backend, under `name`.
    pub async fn wait(&mut self, client: &Client, name: &str, route: &Arc<Route>) -> Result<(), Failure> {
        let (shared, limit) = (&client.shared, route.hold());
        let deadline = *self.began.get_or_insert_with(Instant::now) + limit;
        let place = shared.held.try_acquire();
        loop {
            let swapped = shared.swapped.notified();
            if !client.is_routed_by(name, route) {
                return Ok(());
            }
            if limit.is_zero() {
                return Err(Cause::NoBackend.because("nothing runs behind the route"));
            }
            if place.is_err() {
                let most = shared.limits.most_held;
                return Err(Cause::ConnectionLimit.because(format_args!("{most} wait for a backend already")));
            }
            if timeout_at(deadline, swapped).await.is_err() {
                return Err(Cause::NoBackend.because(format_args!("no backend came within {limit:?}")));
            }
        }
    }
}

/// Reads nothing.
pub async fn until_closed(tcp: &TcpStream) {
    while tcp.ready(Interest::READABLE).await.is_ok_and(|ready| !ready.is_read_closed()) {
        sleep(LOOK_EVERY).await;
    }
}
