//! `mcp-master`: stores what should run, places it, runs operations, and keeps one live view of the fleet.

mod access;
mod agents;
mod api;
mod commands;
mod config;
mod leader;
pub mod model;
mod operations;
pub mod plan;
mod state;
mod store;
#[cfg(test)]
mod testing;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use mcp_chassis::{daemon, heap, serve::Port};

use crate::{
    access::identity,
    commands::{backup, init, local},
    config::USUAL_CONFIG,
    state::Master,
};

/// The master of an MCP fleet.
#[derive(Parser)]
#[command(name = "mcp-master", version)]
struct Arguments {
    /// The configuration file
    #[arg(short, long, global = true, value_name = "FILE", default_value = USUAL_CONFIG)]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the master
    Server,
    /// Make a new fleet's configuration and keys, and invite its first admin. Run again, it only invites
    Init(init::Init),
    /// Write the configuration, the database and the keys to one file. The master may be running
    Backup { file: PathBuf },
    /// Put a backup in place. The master must be stopped
    Restore(backup::Restore),
    /// Print the version
    Version,
    #[command(hide = true)]
    Provision(local::Request),
    #[command(hide = true)]
    Repository,
}

pub fn main() -> ExitCode {
    let Arguments { config, command } = Arguments::parse();
    daemon::exit(match command {
        Command::Server => {
            daemon::raise_file_limit();
            heap::use_one_arena();
            daemon::run(serve(&config))
        }
        Command::Version => {
            println!("mcp-master {}", mcp_proto::VERSION);
            Ok(())
        }
        Command::Init(init) => init.run(&config),
        Command::Backup { file } => backup::back_up(&config, &file),
        Command::Restore(restore) => daemon::run(restore.run(&config)),
        Command::Repository => store::snapshots::helper::run(),
        Command::Provision(request) => request.fulfil(&config),
    })
}

async fn serve(config: &Path) -> anyhow::Result<()> {
    let master = Master::open(config).await?;
    identity::renew_own(&master.config, &master.authority);
    let port = Port::open(&master.config.server)?;
    tokio::select! {
        never = daemon::announce_ready(port.listening()) => match never {},
        outcome = api::serve(port, master.clone()) => outcome,
        never = heap::keep_trimmed() => match never {},
        never = leader::lead(&master) => match never {},
        never = identity::keep_own(&master.config, &master.authority) => match never {},
        () = master.superseded.cancelled() => anyhow::bail!("another master has written to the store"),
    }
}
