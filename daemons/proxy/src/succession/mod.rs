//! Passing the open sockets from one proxy process to the next, so that no client finds a port closed.

pub mod departure;
pub mod fd_store;
pub mod handover;

use std::{
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use mcp_chassis::sockets::connect_unix;

const LOOK_EVERY: Duration = Duration::from_millis(20);

async fn listening_process(socket: &Path) -> Result<Option<u32>> {
    Ok(connect_unix(socket).await?.peer_cred()?.pid().map(i32::unsigned_abs))
}

/// Starts a server from this program's file, and returns once that has taken over.
pub async fn start_successor(config: &Path, socket: &Path) -> Result<()> {
    listening_process(socket).await.with_context(|| format!("no proxy answers on {}", socket.display()))?;
    let mut server = Command::new(std::env::current_exe()?);
    server.args(["server", "--config"]).arg(config).stdin(Stdio::null()).stdout(Stdio::null());
    let mut server = server.process_group(0).spawn().context("cannot start the new proxy")?;
    while listening_process(socket).await.ok().flatten() != Some(server.id()) {
        if let Some(status) = server.try_wait()? {
            bail!("the new proxy did not take over ({status}); the old one is left as it was");
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
    Ok(())
}
