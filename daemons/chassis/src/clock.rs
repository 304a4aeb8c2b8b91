//! Waiting for a moment on the wall clock, which may step while a timer runs.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, sleep};

const LOOK_EVERY: Duration = Duration::from_secs(2);
const SMALLEST_STEP: SignedDuration = SignedDuration::from_secs(10);

/// Ends early if the wall clock steps, either way, so that the caller works its schedule out again.
pub async fn sleep_unless_stepped(wait: Duration) {
    let began = Instant::now();
    while let Some(left) = wait.checked_sub(began.elapsed()).filter(|left| !left.is_zero()) {
        let (before, pause) = (Timestamp::now(), left.min(LOOK_EVERY));
        sleep(pause).await;
        if Timestamp::now().duration_since(before).abs() > SMALLEST_STEP {
            return;
        }
    }
}
