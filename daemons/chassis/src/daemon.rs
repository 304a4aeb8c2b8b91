//! A daemon's life: configuration, logging, signals and the exit status.

use std::{
    convert::Infallible,
    future::pending,
    io::IsTerminal,
    path::Path,
    pin::{Pin, pin},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use mcp_proto::config::{self, Config};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
};
use tracing::{Level, info, warn};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::config::LogLevel;

/// Time for a write that has begun. Nothing else is waited for: a daemon must survive SIGKILL anyway.
const LAST_WRITES: Duration = Duration::from_secs(1);

/// Loads the configuration and starts logging at the level that it names.
pub fn configure<C: Config>(path: &Path, level: impl FnOnce(&C) -> LogLevel) -> anyhow::Result<C> {
    let loaded = config::load::<C>(path)?;
    let level = match level(&loaded.config) {
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Info => Level::INFO,
        LogLevel::Warn => Level::WARN,
        LogLevel::Error => Level::ERROR,
    };
    let format = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .log_internal_errors(false)
        .with_target(false);
    // Libraries' debug output can hold request headers, and so tokens.
    let filter = Targets::new().with_target("mcp_", level).with_default(Level::ERROR);
    tracing_subscriber::registry().with(format).with(filter).try_init()?;
    for warning in &loaded.warnings {
        warn!("{warning}");
    }
    Ok(loaded.config)
}

/// Runs `work` until it ends, or until SIGTERM or SIGINT.
pub fn run(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    run_to_end(Builder::new_multi_thread(), async |stop| {
        tokio::select! {
            outcome = work => outcome,
            () = stop => Ok(()),
        }
    })
}

/// For work that ends by itself, once the future that it is given has seen one of those signals.
pub fn run_to_end(
    mut runtime: Builder,
    work: impl AsyncFnOnce(Pin<&mut dyn Future<Output = ()>>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    // A second provider can't be linked, so an earlier installation is the same one.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let runtime = runtime.enable_all().build().context("cannot start threads")?;
    let outcome = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let stop = pin!(async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            info!("shutting down");
        });
        work(stop).await
    });
    runtime.shutdown_timeout(LAST_WRITES);
    outcome
}

/// The usual soft limit of 1024 files would run out at 500 clients, or as many processes.
pub fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }) {
        warn!(%error, "cannot raise the limit on open files");
    }
}

/// Tells systemd, if it is there, once `ready` has ended. The command after `systemctl start` relies on that.
pub async fn announce_ready(ready: impl Future) -> Infallible {
    ready.await;
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        warn!(%error, "cannot tell systemd that this daemon is ready");
    }
    pending().await
}

pub fn exit(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
