//! The proxy's life: taking over, serving, and leaving.

use std::{os::fd::OwnedFd, pin::pin};

use anyhow::{Context, Result};
use mcp_chassis::{daemon, sockets};
use mcp_proto::files;
use sd_notify::NotifyState;
use tokio::sync::mpsc;
use tracing::info;

use crate::{
    client::Shared,
    config::ProxyConfig,
    control, metrics,
    reload::Reloader,
    requests,
    succession::{
        drain, fd_store,
        handover::{self, Predecessor},
    },
    workers::Workers,
};

const WAITING_CALLS: usize = 16;

/// `inherited` are listening already.
pub async fn run(
    config: ProxyConfig,
    mut inherited: Vec<OwnedFd>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    config.limits.check()?;
    let (path, mut stop) = (&config.proxy.socket, pin!(stop));
    path.parent().map(files::create_private_dir).transpose()?;
    let cannot_listen = || format!("cannot listen on {}", path.display());
    requests::begin_numbering();
    let (workers, _threads) = Workers::start(config.limits.workers).context("cannot start threads")?;
    let shared = Shared::new(workers, config.limits, config.metrics.listen.is_some());
    let mut reloader = Reloader::new(config.proxy.state_path(), shared);

    let mut predecessor = Predecessor::find(path).await?;
    let socket = match &mut predecessor {
        Some(predecessor) => {
            let table = predecessor.receive(&mut inherited).await?;
            reloader.start(Some(table), inherited).await?;
            // Before the old one can end, which systemd would take for the end of the service.
            sd_notify::notify(&[NotifyState::MainPid(std::process::id())]).context("cannot tell systemd")?;
            sockets::replace_unix(path).await.with_context(cannot_listen)?
        }
        None => {
            // The socket comes first, so that a second proxy stops before it touches a port.
            let socket = sockets::listen_unix(path).await.with_context(cannot_listen)?;
            reloader.start(None, inherited).await?;
            socket
        }
    };
    let successors = sockets::replace_unix(&handover::path_beside(path)).await.with_context(cannot_listen)?;
    if let Some(predecessor) = predecessor {
        predecessor.release().await;
    }
    info!(version = mcp_proto::VERSION, socket = %path.display(), "proxy started");

    let (shared, (calls, inbox)) = (reloader.shared(), mpsc::channel(WAITING_CALLS));
    let control = control::serve(socket, calls, reloader.changes(), shared.clone());
    let is_replaced = tokio::select! {
        never = daemon::announce_ready(async {}) => match never {},
        never = metrics::keep(&config.metrics, &shared) => match never {},
        outcome = control => return outcome.context("the control socket failed"),
        outcome = reloader.run(inbox, successors) => outcome.map(|()| true)?,
        () = &mut stop => false,
    };
    shared.departure.begin();
    if is_replaced {
        info!(connections = shared.open(), "a new proxy has taken over; finishing what is open");
        drop(reloader);
        tokio::select! {
            () = drain::finish_connections(&shared) => {}
            () = stop => drain::finish_requests(&shared).await,
        }
    } else {
        fd_store::leave(&reloader.ports.copies()?);
        reloader.ports.keep_only_datagrams();
        drain::finish_requests(&shared).await;
    }
    Ok(())
}
