//! The command line.

use std::{fmt::Display, path::PathBuf};

use clap::{Args, Parser, Subcommand};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use mcp_client::local::RuntimeChoice;
use mcp_proto::{
    duration::Period,
    names::{FleetName, NodeName, ServiceName, Target},
};

use crate::{
    alerts::AlertsCommand,
    audit::AuditArguments,
    dns::DnsCommand,
    edge::EdgeCommand,
    events::EventsArguments,
    fleets::FleetCommand,
    logs::LogsArguments,
    members::UserCommand,
    nodes::NodeCommand,
    output,
    requests::RequestsArguments,
    route::RouteCommand,
    stored::{ServiceCommand, Which},
    sync::SyncArguments,
    top::TopArguments,
};

const TARGET: &str = "SERVICE[/COMPONENT]";

/// Deploy, watch and stop services on an MCP fleet. For the full-screen console, run mcp-console.
#[derive(Parser)]
#[command(
    name = "mcp",
    version,
    after_help = "Examples:\n  mcp up root@203.0.113.1\n  mcp deploy wiki\n  mcp status\n  mcp help sync"
)]
pub struct Arguments {
    /// The configuration file [default: the chosen fleet's, else mcp/mcp.toml in your config folder, else the running local fleet's]
    #[arg(short, long, global = true, env = "MCP_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// One of the fleets in `mcp fleet list`, in place of --config
    #[arg(long, global = true, env = "MCP_FLEET", value_name = "NAME")]
    pub fleet: Option<FleetName>,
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

impl Format {
    /// A command's result, in one form or the other.
    pub fn print(self, object: serde_json::Value, text: impl Display) -> anyhow::Result<()> {
        Ok(if self.json { output::json(&object) } else { output::line(text) }?)
    }
}

pub fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || Timestamp::now().checked_sub(text.parse::<Period>().ok()?.0).ok();
    let local =
        || Some(text.parse::<DateTime>().ok()?.to_zoned_datetime(TimeZone::system()).ok()?.timestamp());
    text.parse()
        .ok()
        .or_else(ago)
        .or_else(local)
        .ok_or("write a time like 2026-03-01T12:00:00Z, or an age like 10m")
}

#[derive(Args)]
pub struct OnNode {
    /// With --direct: the node to go to [default: the one that has the service]
    #[arg(short, long)]
    pub node: Option<NodeName>,
}

#[derive(Args)]
pub struct Switch {
    #[arg(value_name = TARGET)]
    pub target: Target,
    #[command(flatten)]
    pub on: OnNode,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a service, or one component, run as its definition says
    #[command(after_help = "Examples:\n  mcp deploy wiki\n  mcp deploy wiki/web --pull")]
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
        #[command(flatten)]
        format: Format,
    },
    /// Remove a service's containers, routes, names and certificates, and keep its data
    #[command(after_help = "Example:\n  mcp undeploy wiki")]
    Undeploy {
        service: ServiceName,
        #[command(flatten)]
        on: OnNode,
        #[command(flatten)]
        format: Format,
    },
    /// Stop a service or one component, and keep it stopped
    #[command(after_help = "Example:\n  mcp stop wiki")]
    Stop(Switch),
    /// Start a service or one component that is not running
    #[command(after_help = "Example:\n  mcp start wiki")]
    Start(Switch),
    /// Stop and start a service or one component
    #[command(after_help = "Example:\n  mcp restart wiki/web")]
    Restart(Switch),
    /// Make the fleet match the services folder
    #[command(after_help = "Examples:\n  mcp sync --dry-run\n  mcp sync --prune --yes")]
    Sync(SyncArguments),
    /// List every service, with what is wanted beside what is observed
    #[command(after_help = "Example:\n  mcp list")]
    List {
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        on: OnNode,
    },
    /// Show what is wanted and observed, with drift, orphans, edge routes and recent events
    #[command(after_help = "Examples:\n  mcp status\n  mcp status wiki --json")]
    Status {
        /// Only this service
        service: Option<ServiceName>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        on: OnNode,
    },
    /// List every component, with its state as observed
    #[command(after_help = "Examples:\n  mcp ps\n  mcp --direct ps -n oak")]
    Ps {
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        on: OnNode,
    },
    /// Print a service's output
    #[command(
        after_help = "Examples:\n  mcp logs -f wiki\n  mcp logs wiki/web --since 10m -t\n  mcp logs wiki --revision 7 --grep 'timeout|refused'"
    )]
    Logs(LogsArguments),
    /// Show each service's CPU, memory and traffic, now or over time
    #[command(after_help = "Examples:\n  mcp top\n  mcp top wiki --since 6h")]
    Top(TopArguments),
    /// Print a service's recent requests
    #[command(after_help = "Example:\n  mcp requests wiki -f --errors")]
    Requests(RequestsArguments),
    /// The fleets that you use
    Fleet(FleetCommand),
    /// Print what has happened: operations, state changes, node health and alerts
    #[command(after_help = "Example:\n  mcp events wiki -f")]
    Events(EventsArguments),
    /// Print who did what
    #[command(after_help = "Examples:\n  mcp audit wiki\n  mcp audit --user bob --since 7d")]
    Audit(AuditArguments),
    /// List what is wrong now, and the silences
    #[command(after_help = "Example:\n  mcp alerts")]
    Alerts(AlertsCommand),
    /// Run a command, or a shell, in a running component, and exit with its status
    #[command(after_help = "Example:\n  mcp exec wiki/web -- ls /data")]
    Exec {
        #[arg(value_name = TARGET)]
        target: Target,
        /// Of several copies, the one on this node [default: the oldest]
        #[arg(short, long)]
        node: Option<NodeName>,
        #[arg(last = true)]
        cmd: Vec<String>,
    },
    /// Run a command in a one-off instance, or a scheduled component now, and exit with its status
    #[command(after_help = "Examples:\n  mcp run shop/web -- migrate --all\n  mcp run shop/cleanup")]
    Run {
        #[arg(value_name = TARGET)]
        target: Target,
        /// Of several copies, beside the one on this node [default: the oldest]
        #[arg(short, long)]
        node: Option<NodeName>,
        /// In place of the component's `cmd`
        #[arg(last = true)]
        cmd: Vec<String>,
    },
    /// List the scheduled components and, of one service, their runs
    #[command(after_help = "Examples:\n  mcp jobs\n  mcp jobs shop --json")]
    Jobs {
        service: Option<ServiceName>,
        #[command(flatten)]
        format: Format,
    },
    /// Reach a service's TCP port on this machine's loopback, until interrupted
    #[command(after_help = "Examples:\n  mcp forward db 5432\n  mcp forward wiki/web 8080:80")]
    Forward {
        target: Target,
        /// A LOCAL of 0 is any free port
        #[arg(value_name = "[LOCAL:]PORT")]
        ports: mcp_client::actions::forward::Ports,
    },
    /// Answer a service's HTTP routes with a maintenance page, or stop that
    #[command(after_help = "Example:\n  mcp maintenance wiki on")]
    Maintenance {
        service: ServiceName,
        state: crate::route::OnOff,
        #[command(flatten)]
        format: Format,
    },
    /// Test every hop of a request to a service, and name the first broken one
    #[command(after_help = "Example:\n  mcp why wiki")]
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
    /// Data that restores and moves have set aside
    #[command(subcommand)]
    Aside(crate::aside::AsideCommand),
    #[command(flatten)]
    Releases(crate::releases::Command),
    #[command(flatten)]
    Moves(crate::moves::Command),
    /// Open a definition in $VISUAL or $EDITOR, and check it. With no file, start from what is deployed
    #[command(after_help = "Example:\n  mcp edit wiki")]
    Edit(Which),
    /// The definition that is deployed
    #[command(subcommand)]
    Service(ServiceCommand),
    /// Validate definitions, without a fleet
    #[command(after_help = "Example:\n  mcp check services/*.toml")]
    Check {
        /// A definition, or the name of one in the services folder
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
    #[command(after_help = "Example:\n  mcp dns")]
    Dns {
        #[command(subcommand)]
        check: Option<DnsCommand>,
        #[command(flatten)]
        format: Format,
    },
    #[command(flatten)]
    Machines(crate::machines::Command),
    /// The fleet's machines
    Node(NodeCommand),
    /// The machines that run the fleet: one, or several that can replace each other
    Master(crate::masters::MasterCommand),
    /// Who may use the fleet
    User(UserCommand),
    /// Use an invite, or a token of the fleet's outside issuer
    #[command(after_help = "Example:\n  mcp login < invite.txt")]
    Login {
        /// Without it, standard input is read, which keeps it out of your shell's history
        invite: Option<String>,
        /// Reach the master through this machine of the fleet, now and from now on
        #[arg(long, value_name = "USER@HOST")]
        ssh: Option<mcp_proto::ssh::Destination>,
        #[command(flatten)]
        format: Format,
    },
    /// A whole fleet on this machine, for trying things
    #[command(subcommand)]
    Local(LocalCommand),
    /// Print a shell's completion script
    #[command(
        after_help = "Example:\n  mcp completions bash > ~/.local/share/bash-completion/completions/mcp"
    )]
    Completions { shell: clap_complete::Shell },
    /// Write the man pages to a folder
    #[command(after_help = "Example:\n  mcp man ~/.local/share/man/man1")]
    Man { dir: PathBuf },
    /// Print the version
    #[command(after_help = "Example:\n  mcp version")]
    Version(Format),
}

impl Command {
    /// The service that it is about, which may have been mistyped.
    pub fn service(&self) -> Option<&ServiceName> {
        match self {
            Self::Deploy { target, .. }
            | Self::Exec { target, .. }
            | Self::Run { target, .. }
            | Self::Forward { target, .. }
            | Self::Logs(LogsArguments { target, .. })
            | Self::Stop(Switch { target, .. })
            | Self::Start(Switch { target, .. })
            | Self::Restart(Switch { target, .. }) => Some(&target.service),
            Self::Undeploy { service, .. }
            | Self::Why { service, .. }
            | Self::Maintenance { service, .. }
            | Self::Requests(RequestsArguments { service, .. })
            | Self::Edit(Which { service, .. }) => Some(service),
            Self::Service(command) => Some(&command.which().service),
            _ => None,
        }
    }
}

#[derive(Subcommand)]
pub enum LocalCommand {
    /// Start a master and three nodes, or whichever of them has died, and leave them running
    #[command(after_help = "Example:\n  mcp local up --runtime process")]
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
        /// 1, or 3 on etcd, which must be installed [default: 1]
        #[arg(long, value_name = "N")]
        masters: Option<usize>,
        #[command(flatten)]
        format: Format,
    },
    /// Stop the fleet and its services, and keep its state
    #[command(after_help = "Example:\n  mcp local down")]
    Down {
        /// The fleet's folder [default: mcp/local in your state folder]
        #[arg(long)]
        dir: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
}
