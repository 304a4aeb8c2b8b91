//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use mcp_client::local::RuntimeChoice;
use mcp_proto::names::{NodeName, ServiceName, Target};

use crate::{
    dns::DnsCommand,
    edge::EdgeCommand,
    events::EventsArguments,
    logs::LogsArguments,
    members::{NodeCommand, UserCommand},
    route::RouteCommand,
};

const TARGET: &str = "SERVICE[/COMPONENT]";

/// Deploy, watch and stop services on an MCP fleet. For the full-screen console, run mcp-console.
#[derive(Parser)]
#[command(name = "mcp", version)]
pub struct Arguments {
    /// The configuration file [default: mcp/mcp.toml in your config folder, else the running local fleet's]
    #[arg(short, long, global = true, env = "MCP_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Go to the agents, not to the master. A change made so shows as drift
    #[arg(long, global = true)]
    pub direct: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Args)]
pub struct OnNode {
    /// With --direct: the node to go to [default: the one that has the service]
    #[arg(short, long)]
    pub node: Option<NodeName>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a service, or one component, run as its definition says
    Deploy {
        #[arg(value_name = TARGET)]
        target: Target,
        /// The definition [default: SERVICE.toml in the services folder, else the stored revision]
        #[arg(short, long)]
        file: Option<PathBuf>,
        /// Pull images even if the node has them
        #[arg(long)]
        pull: bool,
        #[command(flatten)]
        on: OnNode,
    },
    /// Remove a service's containers, routes, names and certificates, and keep its data
    Undeploy {
        service: ServiceName,
        #[command(flatten)]
        on: OnNode,
    },
    /// Stop a service or one component, and keep it stopped
    Stop {
        #[arg(value_name = TARGET)]
        target: Target,
        #[command(flatten)]
        on: OnNode,
    },
    /// Start a service or one component that is not running
    Start {
        #[arg(value_name = TARGET)]
        target: Target,
        #[command(flatten)]
        on: OnNode,
    },
    /// Stop and start a service or one component
    Restart {
        #[arg(value_name = TARGET)]
        target: Target,
        #[command(flatten)]
        on: OnNode,
    },
    /// List every component, with its state as observed
    Ps {
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        on: OnNode,
    },
    /// Print a service's output
    Logs(LogsArguments),
    /// Print what has happened: operations, state changes, node health and alerts
    Events(EventsArguments),
    /// Run a command, or a shell, in a running component, and exit with its status
    Exec {
        #[arg(value_name = TARGET)]
        target: Target,
        #[command(flatten)]
        on: OnNode,
        #[arg(last = true)]
        cmd: Vec<String>,
    },
    /// Test every hop of a request to a service, and name the first broken one
    Why {
        service: ServiceName,
        #[command(flatten)]
        format: Format,
    },
    #[command(flatten)]
    Transfer(crate::transfer::Command),
    #[command(flatten)]
    Import(crate::import::Command),
    #[command(flatten)]
    Snapshots(crate::snapshots::Command),
    #[command(flatten)]
    Releases(crate::releases::Command),
    #[command(flatten)]
    Moves(crate::moves::Command),
    /// Validate definitions, without a fleet
    Check {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// The routes of one node's proxy
    Route(RouteCommand),
    /// Public routes and their certificates
    Edge(EdgeCommand),
    /// List the zone, or check the public names
    Dns {
        #[command(subcommand)]
        check: Option<DnsCommand>,
        #[command(flatten)]
        format: Format,
    },
    /// The fleet's machines
    #[command(subcommand)]
    Node(NodeCommand),
    /// Who may use the fleet
    #[command(subcommand)]
    User(UserCommand),
    /// Use an invite, or a token of the fleet's outside issuer
    Login {
        /// Without it, standard input is read, which keeps it out of your shell's history
        invite: Option<String>,
    },
    /// A whole fleet on this machine, for trying things
    #[command(subcommand)]
    Local(LocalCommand),
    /// Print the version
    Version,
}

#[derive(Subcommand)]
pub enum LocalCommand {
    /// Start a master and three nodes, or whichever of them has died, and leave them running
    Up {
        /// The fleet's folder [default: mcp/local in your state folder]
        #[arg(long)]
        dir: Option<PathBuf>,
        /// auto, engine or process. $DOCKER_HOST or $CONTAINER_HOST picks the engine
        #[arg(long, default_value = "auto")]
        runtime: RuntimeChoice,
        /// Deploy no example services
        #[arg(long)]
        no_examples: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Stop the fleet and its services, and keep its state
    Down {
        /// The fleet's folder [default: mcp/local in your state folder]
        #[arg(long)]
        dir: Option<PathBuf>,
    },
}
