//! `mcp-agent`: stores what its node should run and keeps it so, with or without a master.

mod address;
mod as_unit;
mod boot;
mod checks;
mod component_tls;
mod config;
mod credentials;
mod data;
mod doctor;
mod exec;
mod health;
mod host;
mod isolation;
mod join;
mod launch;
mod local;
mod logs;
mod machine;
mod metrics;
mod mounts;
mod namespace;
mod node;
mod provisions;
mod pruning;
mod registry;
mod routing;
mod rpc;
pub mod runtime;
mod service;
mod shutdown;
mod uplink;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use mcp_chassis::{daemon, serve::Port};

use crate::{config::AgentConfig, node::Node};

const USUAL_CONFIG: &str = "/etc/mcp/mcp-agent.toml";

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
    Shutdown,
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
        errand: namespace::Errand,
    },
    #[command(hide = true)]
    Data(data::Chore),
    #[command(hide = true, subcommand)]
    Local(local::Chore),
    #[command(hide = true)]
    Example { program: local::Example },
}

pub fn main() -> ExitCode {
    let Arguments { config, command } = Arguments::parse();
    if matches!(command, Command::Join(_) | Command::Doctor)
        && config == Path::new(USUAL_CONFIG)
        && let Some(unit) = as_unit::Unit::of_another_user()
    {
        return daemon::exit(unit.run_again());
    }
    daemon::exit(match command {
        Command::Server => daemon::run(serve(&config)),
        Command::Version => {
            println!("mcp-agent {}", mcp_proto::VERSION);
            Ok(())
        }
        Command::Shutdown => daemon::run(shutdown::run(&config)),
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
        Command::Inside { pid, errand } => errand.run_inside(pid),
        Command::Data(chore) => chore.run(),
        Command::Local(chore) => daemon::run(chore.run(&config)),
        Command::Example { program } => daemon::run(program.run()),
    })
}

async fn serve(config: &Path) -> anyhow::Result<()> {
    let config = AgentConfig::load(config)?;
    daemon::raise_file_limit();
    let port = Port::open(&config.server)?;
    let node = Node::open(config).await?;
    let uplink = uplink::Uplink::new(node.clone())?;
    tokio::select! {
        outcome = rpc::serve(port, node.clone()) => outcome,
        never = node.keep() => match never {},
        never = node.router.keep() => match never {},
        never = boot::keep(&node) => match never {},
        never = checks::keep(&node) => match never {},
        never = isolation::keep(&node) => match never {},
        never = pruning::keep(&node.host) => match never {},
        never = metrics::keep(&node) => match never {},
        never = uplink.announce_ready() => match never {},
        never = uplink.run() => match never {},
    }
}
