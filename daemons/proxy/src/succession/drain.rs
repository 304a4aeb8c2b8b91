//! Waiting for what is open, in a proxy that takes no more connections.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::{client::Shared, departure::NOTICE};

/// In a restart, new clients wait for as long as this proxy takes to stop.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(25);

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
    wait(shared, STOP_PATIENCE, || shared.departure.http_connections() == 0).await;
}
