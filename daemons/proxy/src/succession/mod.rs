//! Passing the open sockets from one proxy process to the next, so that no client finds a port closed.

pub mod drain;
pub mod fd_store;
pub mod handover;

use std::{
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use mcp_chassis::sockets::connect_unix;
use mcp_proto::pid::ProcessId;

const LOOK_EVERY: Duration = Duration::from_millis(20);

async fn listening_process(socket: &Path) -> Result<Option<u32>> {
    Ok(connect_unix(socket).await?.peer_cred()?.pid().map(i32::unsigned_abs))
}

/// Starts a server from this program's file, and returns once that has taken over.
pub async fn start_successor(config: &Path, socket: &Path) -> Result<()> {
    listening_process(socket).await.with_context(|| format!("no proxy answers on {}", socket.display()))?;
    // The shell ends at once and leaves the server to systemd, which can wait only for a child of its own.
    let mut shell = Command::new("sh");
    shell
        .args(["-c", r#""$0" server --config "$1" >/dev/null & echo $!"#])
        .arg(std::env::current_exe()?)
        .arg(config);
    let said = shell
        .stderr(Stdio::inherit())
        .process_group(0)
        .output()
        .context("cannot start the new proxy")?
        .stdout;
    let server: u32 = String::from_utf8_lossy(&said).trim().parse().context("cannot start the new proxy")?;
    let process = ProcessId::of(server);
    while listening_process(socket).await.ok().flatten() != Some(server) {
        ensure!(
            process.as_ref().is_some_and(ProcessId::is_alive),
            "the new proxy did not take over; the old one is left as it was"
        );
        tokio::time::sleep(LOOK_EVERY).await;
    }
    Ok(())
}
