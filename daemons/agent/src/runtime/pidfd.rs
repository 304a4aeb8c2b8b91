//! Waiting for a process that is not the agent's child.

use std::time::Duration;

use mcp_proto::pid::ProcessId;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::net::unix::pipe;

pub async fn ended(process: &ProcessId) {
    let pid = process.pid.try_into().ok().and_then(Pid::from_raw);
    let handle = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    // Tokio's one safe way to await any descriptor is to call it a pipe.
    if let Some(Ok(handle)) = handle.map(pipe::Receiver::from_owned_fd_unchecked)
        && process.is_alive()
    {
        let _ = handle.readable().await;
    }
    // For kernels before 5.3, which have no pidfd.
    while process.is_alive() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
