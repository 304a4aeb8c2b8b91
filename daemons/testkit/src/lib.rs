//! Real fleets, engines and terminals for tests. Each cleans up after itself when dropped.

#![expect(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failure here fails a test")]

mod fleet;
mod hosts;
mod podman;
mod process;
mod terminal;

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

pub use fleet::Fleet;
pub use hosts::{Host, Hosts};
pub use podman::{IMAGE, Podman};
pub use process::{Background, Ran, free_port, is_alive, program, run, signal};
pub use rustix::process::Signal;
pub use terminal::Terminal;

/// Generous, because tests share two cores. A test that passes never waits this long.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Looks until `is_wanted` likes what it sees, and returns that. Past the deadline it fails with the
/// last thing seen.
#[track_caller]
pub fn until<T: Debug>(mut look: impl FnMut() -> T, mut is_wanted: impl FnMut(&T) -> bool) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        let seen = look();
        if is_wanted(&seen) {
            return seen;
        }
        assert!(Instant::now() < deadline, "gave up waiting; last saw: {seen:#?}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

#[track_caller]
pub fn until_eq<T: Debug + PartialEq<W>, W>(look: impl FnMut() -> T, wanted: W) {
    until(look, |seen| *seen == wanted);
}
