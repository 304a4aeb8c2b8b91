//! Real fleets, engines and terminals for tests. Each cleans up after itself when dropped.

#![expect(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failure here fails a test")]

mod engine;
mod etcd;
mod fleet;
mod hosts;
mod masters;
mod network;
mod process;
mod rig;
mod site;
mod terminal;

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

pub use engine::{Brand, Engine, IMAGE};
pub use etcd::Etcd;
pub use fleet::Fleet;
pub use hosts::{Host, Hosts};
pub use masters::MasterHost;
pub use network::Network;
pub use process::{Background, Ran, free_port, is_alive, program, run, signal};
pub use rig::{Debian, Machine, Rig, Uplink, Wiring};
pub use rustix::process::Signal;
pub use terminal::Terminal;

/// Where `deploy/test-images` keeps what it makes.
const CACHE: &str = "/var/cache/mcp-test";

/// Generous, because tests share two cores. A test that passes never waits this long.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Looks until `is_wanted` likes what it sees, and returns that. Past the deadline it fails with the
/// last thing seen.
#[track_caller]
pub fn until<T: Debug>(look: impl FnMut() -> T, is_wanted: impl FnMut(&T) -> bool) -> T {
    until_within(DEADLINE, look, is_wanted)
}

#[track_caller]
pub fn until_within<T: Debug>(
    time: Duration,
    mut look: impl FnMut() -> T,
    mut is_wanted: impl FnMut(&T) -> bool,
) -> T {
    let deadline = Instant::now() + time;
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
