//! Services whose requests wait while they stand still, for a snapshot or a move.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::watch;

#[derive(Default)]
pub struct Pauses {
    /// With a name for each pause.
    services: watch::Sender<Vec<String>>,
    /// So that a request takes no lock while there is none.
    count: AtomicUsize,
}

/// It lasts until it is dropped.
pub struct Pause<'a>(&'a Pauses, String);

impl Pauses {
    pub fn begin(&self, service: String) -> Pause<'_> {
        self.count.fetch_add(1, Relaxed);
        self.services.send_modify(|services| services.push(service.clone()));
        Pause(self, service)
    }

    pub fn are_any(&self) -> bool {
        self.count.load(Relaxed) > 0
    }

    pub fn covers(&self, service: &str) -> bool {
        self.are_any() && self.services.borrow().iter().any(|it| it == service)
    }

    pub async fn until_over(&self, service: &str) {
        let _ = self.services.subscribe().wait_for(|services| services.iter().all(|it| it != service)).await;
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.services.send_modify(|services| {
            if let Some(index) = services.iter().position(|it| *it == self.1) {
                services.swap_remove(index);
            }
        });
        self.0.count.fetch_sub(1, Relaxed);
    }
}
