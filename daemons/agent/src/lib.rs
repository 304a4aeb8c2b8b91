//! `mcp-agent`: stores what its node should run and keeps it so, with or without a master.

mod api;
mod commands;
mod config;
mod data;
mod figures;
mod host;
mod logs;
mod machine;
mod master;
mod network;
mod node;
mod routing;
pub mod runtime;
pub mod service;
pub mod store;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use mcp_chassis::{daemon, serve::Port};
use mcp_proto::heap;

use crate::{
    commands::{as_unit, doctor, join, local, shutdown},
    config::{AgentConfig, USUAL_CONFIG},
    node::{Node, boot, checks, heartbeat, isolation, metrics, namespace},
    service::{freeze, pruning},
};

/// Runs the services of one node of an MCP fleet.
#[derive(Parser)]
#[command(name = "mcp-agent", version)]
struct Arguments {
    /// The configuration file
    #[arg(short, long, global = true, value_name = "FILE", default_value = USUAL_CONFIG)]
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
    /// Stop this node's services in order, if the machine is going down. The unit runs it
    Shutdown {
        /// Remove them too, and whether or not it is going down. Their data stays
        #[arg(long, hide = true)]
        for_good: bool,
    },
    /// Keep the private network up. Its unit runs it
    Network,
    /// Add the peer table on standard input to this node's
    #[command(hide = true)]
    TakePeers,
    /// Print the digest of the public key that this node joined with
    #[command(hide = true)]
    NodeKey,
    /// Print the version
    Version,
    #[command(hide = true)]
    Supervise { folder: PathBuf },
    #[command(hide = true)]
    Attach { cmd: Vec<std::ffi::OsString> },
    #[command(hide = true)]
    Inside {
        pid: u32,
        #[command(subcommand)]
        work: namespace::Inside,
    },
    #[command(hide = true)]
    Data(data::HelperCommand),
    #[command(hide = true)]
    Thaw(freeze::Guard),
    #[command(hide = true, subcommand)]
    Local(local::Command),
    #[command(hide = true)]
    Example { program: local::Example },
}

pub fn main() -> ExitCode {
    let Arguments { config, command } = Arguments::parse();
    if matches!(command, Command::Join(_) | Command::Doctor | Command::Shutdown { for_good: true })
        && config == Path::new(USUAL_CONFIG)
        && let Some(unit) = as_unit::Unit::of_another_user()
    {
        return daemon::exit(unit.run_again());
    }
    daemon::exit(match command {
        Command::Server => {
            heap::use_one_arena();
            daemon::run(serve(&config))
        }
        Command::Version => {
            println!("mcp-agent {}", mcp_proto::VERSION);
            Ok(())
        }
        Command::Shutdown { for_good: false } => daemon::run(shutdown::run(&config)),
        Command::Shutdown { for_good: true } => daemon::run(shutdown::remove_all(&config)),
        Command::Network => daemon::run(network::keeper::run()),
        Command::TakePeers => network::files::take_from_stdin(),
        Command::NodeKey => join::print_node_key(&config),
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
        Command::Inside { pid, work } => work.run_inside(pid),
        Command::Data(command) => command.run(),
        Command::Thaw(guard) => guard.run(),
        Command::Local(command) => daemon::run(command.run(&config)),
        Command::Example { program } => daemon::run(program.run()),
    })
}

async fn serve(config: &Path) -> anyhow::Result<()> {
    let config = AgentConfig::load(config)?;
    daemon::raise_file_limit();
    let port = Port::open(&config.server)?;
    freeze::thaw_leftovers(&config);
    let node = Node::open(config).await?;
    let uplink = heartbeat::Uplink::new(node.clone())?;
    let ready = futures_util::future::join(port.listening(), uplink.first_try());
    tokio::select! {
        outcome = api::serve(port, node.clone()) => outcome,
        never = node.keep() => match never {},
        never = node.router.keep() => match never {},
        never = boot::keep(&node) => match never {},
        never = checks::keep(&node) => match never {},
        never = isolation::keep(&node) => match never {},
        never = pruning::keep(&node.shared) => match never {},
        never = node.shared.logs.keep() => match never {},
        never = metrics::keep(&node) => match never {},
        never = node.standby.keep() => match never {},
        never = daemon::announce_ready(ready) => match never {},
        never = heap::keep_trimmed() => match never {},
        never = uplink.run() => match never {},
    }
}
