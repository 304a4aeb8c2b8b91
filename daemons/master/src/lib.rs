//! `mcp-master`: stores what should run, places it, runs operations, and keeps one live view of the fleet.

mod alerts;
mod authority;
mod config;
mod desired;
mod events;
mod fleet;
mod link;
mod master;
mod operations;
mod placement;
mod plan;
mod provision;
mod relay;
mod routing;
mod rpc;
mod store;
#[cfg(test)]
mod testing;
mod view;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use mcp_chassis::{daemon, serve::Port};

use crate::{config::MasterConfig, master::Master};

/// The master of an MCP fleet.
#[derive(Parser)]
#[command(name = "mcp-master", version)]
struct Arguments {
    /// The configuration file
    #[arg(short, long, global = true, value_name = "FILE", default_value = "/etc/mcp/mcp-master.toml")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the master
    Server,
    /// Print the version
    Version,
    #[command(hide = true)]
    Provision(provision::Request),
}

pub fn main() -> ExitCode {
    let Arguments { config, command } = Arguments::parse();
    daemon::exit(match command {
        Command::Server => daemon::run(serve(&config)),
        Command::Version => {
            println!("mcp-master {}", mcp_proto::VERSION);
            Ok(())
        }
        Command::Provision(request) => request.fulfil(&config),
    })
}

async fn serve(config: &Path) -> anyhow::Result<()> {
    let config = MasterConfig::load(config)?;
    let port = Port::open(&config.server)?;
    let (master, observed) = Master::open(config).await?;
    link::start_all(&master);
    operations::resume_all(&master);
    tokio::select! {
        outcome = rpc::serve(port, master.clone()) => outcome,
        never = events::keep(&master, observed) => match never {},
        never = alerts::keep(&master) => match never {},
    }
}
