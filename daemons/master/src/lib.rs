//! `mcp-master`: stores what should run, places it, runs operations, and keeps one live view of the fleet.

mod access;
mod agents;
mod api;
mod cluster;
mod commands;
mod config;
mod followers;
mod leader;
pub mod model;
mod operations;
pub mod plan;
mod seat;
mod state;
mod store;
#[cfg(test)]
mod testing;

use std::{
    path::{Path, PathBuf},
    pin::Pin,
    process::ExitCode,
    sync::Arc,
};

use clap::{Parser, Subcommand};
use mcp_chassis::{daemon, listeners::OwnAddresses, serve::Port};
use mcp_proto::heap;

use crate::{
    access::identity,
    commands::{backup, etcd, init, local},
    config::{MasterConfig, USUAL_CONFIG},
    seat::Seat,
    state::Master,
    store::{Retention, etcd::Etcd, sqlite::Sqlite},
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
    /// Make this master the only one, from its copy of etcd's state: the way back from a lost quorum. It must be stopped
    Alone,
    /// Run this master's member of the fleet's own etcd. Its unit runs it
    Etcd,
    #[command(hide = true)]
    Enlist(etcd::Enlist),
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
            daemon::run_to_end(tokio::runtime::Builder::new_multi_thread(), async |stop| {
                serve(&config, stop).await
            })
        }
        Command::Version => {
            println!("mcp-master {}", mcp_proto::VERSION);
            Ok(())
        }
        Command::Init(init) => init.run(&config),
        Command::Backup { file } => daemon::run(backup::back_up(&config, &file)),
        Command::Alone => daemon::run(etcd::go_alone(&config)),
        Command::Etcd => etcd::run_member(&config),
        Command::Enlist(enlist) => enlist.run(&config),
        Command::Restore(restore) => daemon::run(restore.run(&config)),
        Command::Repository => store::snapshots::helper::run(),
        Command::Provision(request) => request.fulfil(&config),
    })
}

async fn serve(config_file: &Path, mut stop: Pin<&mut dyn Future<Output = ()>>) -> anyhow::Result<()> {
    let config = MasterConfig::load(config_file)?;
    let Some(etcd) = Etcd::of(&config)? else {
        // Before the database is made, since only a fleet with none may make its keys.
        let seat = Seat::new(config, config_file)?;
        return tokio::select! {
            outcome = serve_alone(seat) => outcome,
            () = stop => Ok(()),
        };
    };
    let keys = config.keys_folder();
    tokio::select! {
        outcome = cluster::fetch_keys(&etcd, &keys) => outcome?,
        () = &mut stop => return Ok(()),
    }
    Box::pin(cluster::serve(Seat::new(config, config_file)?, stop)).await
}

async fn serve_alone(seat: Seat) -> anyhow::Result<()> {
    let (config, authority) = (&seat.config, &seat.authority);
    let database = Sqlite::open(&config.database.path, Retention::of(config))?;
    anyhow::ensure!(
        !database.standing().await?.is_replica,
        "{} is a copy of a state in etcd, where other masters may go on; put [store] etcd back, or run `mcp-master alone`",
        config.database.path.display()
    );
    let master = Master::open(&seat, Arc::new(database), None).await?;
    master.commit(|fleet| Ok(((), fleet.masters.leave_only(seat.record())))).await?;
    identity::renew_own(config, authority);
    let (port, own) = (Port::open(&config.server)?, OwnAddresses { named: config.addresses(), found: None });
    let api = api::service(&master).await?;
    tokio::select! {
        never = daemon::announce_ready(port.listening()) => match never {},
        outcome = port.serve(api, own) => outcome,
        never = api::metrics::keep(&master) => match never {},
        never = heap::keep_trimmed() => match never {},
        never = leader::lead(&master) => match never {},
        never = identity::keep_own(config, authority) => match never {},
        () = master.superseded.cancelled() => anyhow::bail!("another master has written to the store"),
    }
}
