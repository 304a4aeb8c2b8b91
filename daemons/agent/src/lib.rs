//! `mcp-agent`: stores what its node should run and keeps it so, with or without a master.

mod boot;
mod component_tls;
mod config;
mod credentials;
mod data;
mod doctor;
mod exec;
mod health;
mod host;
mod join;
mod launch;
mod local;
mod logs;
mod machine;
mod metrics;
mod mounts;
mod node;
mod provisions;
mod registry;
mod routing;
mod rpc;
pub mod runtime;
mod service;
mod uplink;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use mcp_chassis::{daemon, serve::Port};

use crate::{config::AgentConfig, node::Node};

/// Runs the services of one node of an MCP fleet.
#[derive(Parser)]
#[command(name = "mcp-agent", version)]
struct Arguments {
    /// The configuration file
    #[arg(short, long, global = true, value_name = "FILE", default_value = "/etc/mcp/mcp-agent.toml")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent
    Server,
    /// Make this machine a node, from an invite
    Join(join::Join),
    /// Check that this machine can be a node, and say how to mend what is wrong
    Doctor,
    /// Print the version
    Version,
    #[command(hide = true)]
    Supervise { folder: PathBuf },
    #[command(hide = true)]
    Attach { cmd: Vec<std::ffi::OsString> },
    #[command(hide = true, subcommand)]
    Data(data::Chore),
    #[command(hide = true, subcommand)]
    Local(local::Chore),
    #[command(hide = true)]
    Example { program: local::Example },
}

pub fn main() -> ExitCode {
    let Arguments { config, command } = Arguments::parse();
    daemon::exit(match command {
        Command::Server => daemon::run(serve(&config)),
        Command::Version => {
            println!("mcp-agent {}", mcp_proto::VERSION);
            Ok(())
        }
        Command::Join(join) => daemon::run(join.run(&config)),
        Command::Doctor => daemon::run(async {
            anyhow::ensure!(
                doctor::examine(&AgentConfig::load(&config)?).await,
                "this machine needs mending"
            );
            Ok(())
        }),
        Command::Supervise { folder } => runtime::process::supervise(&folder),
        Command::Attach { cmd } => runtime::process::attach(&cmd),
        Command::Data(chore) => chore.run(),
        Command::Local(chore) => daemon::run(chore.run(&config)),
        Command::Example { program } => daemon::run(program.run()),
    })
}

async fn serve(config: &Path) -> anyhow::Result<()> {
    let config = AgentConfig::load(config)?;
    let port = Port::open(&config.server)?;
    let node = Node::open(config).await?;
    let uplink = uplink::Uplink::new(node.clone())?;
    tokio::select! {
        outcome = rpc::serve(port, node.clone()) => outcome,
        never = node.keep() => match never {},
        never = node.router.keep() => match never {},
        never = boot::keep(&node) => match never {},
        never = metrics::keep(&node) => match never {},
        never = uplink.run() => match never {},
    }
}
