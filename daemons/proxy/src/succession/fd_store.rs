//! Leaving the sockets with systemd for the length of a restart. Clients wait in their backlogs meanwhile.
//! After a stop, systemd closes them.

use std::os::fd::{AsFd, OwnedFd};

use listenfd::ListenFd;
use sd_notify::NotifyState::{FdName, FdStore, FdStoreRemove};
use tracing::warn;

const NAME: &str = "listener";

pub fn leave(sockets: &[OwnedFd]) {
    for socket in sockets {
        if let Err(error) = sd_notify::notify_with_fds(&[FdStore, FdName(NAME)], &[socket.as_fd()]) {
            warn!(%error, "cannot leave a socket with systemd");
        }
    }
}

/// Before any thread starts, since it changes the environment.
pub fn take() -> Vec<OwnedFd> {
    let mut stored = ListenFd::from_env();
    let count = stored.len();
    // systemd's copy would keep a port open after its route has gone.
    if count > 0
        && let Err(error) = sd_notify::notify(&[FdStoreRemove, FdName(NAME)])
    {
        warn!(%error, "cannot take the sockets back from systemd");
    }
    let take = |index| match stored.take_tcp_listener(index) {
        Ok(tcp) => tcp.map(OwnedFd::from),
        Err(_) => stored.take_udp_socket(index).ok()?.map(OwnedFd::from),
    };
    (0..count).filter_map(take).collect()
}
