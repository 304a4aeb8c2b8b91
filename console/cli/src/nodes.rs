//! `node`.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use mcp_client::{
    Client,
    actions::members::{self, Invitee},
    format::span,
    workspace::{
        config::{self, OperatorConfig},
        node_entries, ssh_entries,
    },
};
use mcp_proto::{
    dial::Address,
    labels,
    names::NodeName,
    node::NodeRole,
    ssh::Destination,
    text::suggest,
    v1::{PeerLink, PeerPath},
};
use serde_json::{Value, json};

use crate::{
    Globals,
    arguments::Format,
    listings,
    machines::{add, clean::Leaver},
    members::{Consent, Validity, invite},
    moves,
    output::{self, or_dash, or_null},
};

#[derive(clap::Args)]
pub struct NodeCommand {
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    verb: NodeVerb,
}

#[derive(clap::Subcommand)]
enum NodeVerb {
    /// List the nodes and their health
    #[command(after_help = "Example:\n  mcp node list")]
    List,
    /// Show how each node reaches each other one, on the fleet's private network
    #[command(after_help = "Example:\n  mcp node peers")]
    Peers,
    /// Make a bare machine a node, over SSH. Safe to run again
    ///
    /// With NAME and ADDRESS instead, add an agent's address to your own configuration, for --direct.
    #[command(
        override_usage = "mcp node add [OPTIONS] <USER@HOST>\n       mcp node add <NAME> <ADDRESS>",
        after_help = "Examples:\n  mcp node add root@203.0.113.3 --role edge\n  mcp node add oak 100.64.0.1:9444"
    )]
    Add {
        /// As for ssh. The user is root, or may use sudo
        #[arg(value_name = "USER@HOST")]
        machine: String,
        /// host:port
        address: Option<Address>,
        /// worker or edge [default: worker]
        #[arg(long, conflicts_with = "address")]
        role: Option<NodeRole>,
        #[command(flatten)]
        options: add::Options,
    },
    /// Print the command that joins a machine to the fleet, once
    #[command(after_help = "Example:\n  mcp node invite elm --role edge")]
    Invite {
        name: NodeName,
        /// worker, master (the master's own machine) or edge
        #[arg(long, default_value = "worker")]
        role: NodeRole,
        #[command(flatten)]
        valid: Validity,
    },
    /// Set or remove labels, which a definition can `require`
    #[command(after_help = "Examples:\n  mcp node label oak disk=ssd zone=home\n  mcp node label oak zone-")]
    Label {
        name: NodeName,
        /// KEY- removes one
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = labels::parse_change)]
        changes: Vec<(String, String)>,
    },
    /// Move a node's services elsewhere, and give it no new ones
    #[command(after_help = "Example:\n  mcp node drain oak")]
    Drain { name: NodeName },
    /// Let a drained node take services again
    #[command(after_help = "Example:\n  mcp node resume oak")]
    Resume { name: NodeName },
    /// Forget a node, and refuse its credentials. Its data is left as it is
    ///
    /// Its entry in your own configuration is dropped too. With --direct, only that is done.
    #[command(after_help = "Examples:\n  mcp node remove elm\n  mcp node remove elm --clean")]
    Remove(Removal),
}

#[derive(clap::Args)]
struct Removal {
    name: NodeName,
    /// Also forget the services that are on it
    #[arg(long)]
    force: bool,
    /// Also remove its containers, daemons and credentials, over SSH [default machine: as it was added]
    #[arg(long, value_name = "USER@HOST", require_equals = true)]
    #[expect(clippy::option_option, reason = "clap's form for an option whose value may be left out")]
    clean: Option<Option<Destination>>,
    #[command(flatten)]
    consent: Consent,
}

async fn peers(client: &Client, format: Format) -> Result<()> {
    let fleet = client.fleet().await?;
    listings::warn_of_nodes(&fleet);
    let links = fleet.nodes.values().flat_map(|node| node.peers.iter().map(move |link| (&node.name, link)));
    if format.json {
        let object = |(node, link): (&NodeName, &PeerLink)| {
            let path = match link.path() {
                PeerPath::Direct => "direct",
                PeerPath::Relayed => "relayed",
                PeerPath::None => "none",
            };
            json!({ "node": node, "peer": link.peer, "path": path, "endpoint": or_null(&link.endpoint), "relay": or_null(&link.relay), "last_handshake": or_null(&link.last_handshake) })
        };
        return Ok(output::json(&links.map(object).collect::<Value>())?);
    }
    let now = fleet.master_time(Timestamp::now());
    let row = |(node, link): (&NodeName, &PeerLink)| {
        let age = link.last_handshake.parse().ok().map(|then| format!("{} ago", span(then, now)));
        [node.to_string(), link.peer.clone(), link.route(), or_dash(age)]
    };
    Ok(output::table(["NODE", "PEER", "PATH", "HANDSHAKE"], links.map(row))?)
}

fn add_node(globals: &Globals, name: &NodeName, address: &Address, format: Format) -> Result<()> {
    let file = OperatorConfig::locate(globals.config.as_deref())?.map_or_else(config::default_file, Ok)?;
    let how = if node_entries::add(&file, name, address)? { "now" } else { "already" };
    let object = json!({ "name": name, "address": address, "config": file.to_string_lossy() });
    format.print(object, format_args!("{name} is {how} in {}, at {address}", file.display()))
}

async fn remove_node(
    client: &Client,
    Removal { name, force, clean, consent }: Removal,
    format: Format,
) -> Result<()> {
    let name = &name;
    let OperatorConfig { file, nodes, direct, .. } = client.config();
    let is_listed = nodes.iter().any(|node| node.name == *name);
    let mut lines = Vec::new();
    let mut leaver = match &clean {
        Some(given) => Some(Leaver::reach(client, name, given.as_ref()).await?),
        None => None,
    };
    if let Some(former) = leaver.take_if(|it| it.is_replaced) {
        consent.obtain(&format!("remove the containers and daemons of the machine that was {name}"))?;
        former.clean().await?;
        let said = format!(
            "The machine that was {name} is cleaned up. Another is {name} now, and stays in the fleet."
        );
        return format.print(json!({ "name": name, "from_fleet": false, "from_config": false }), said);
    }
    if *direct {
        let hint = suggest(
            name.as_str(),
            nodes.iter().map(|node| node.name.as_str()),
            "only the master can do more",
        );
        ensure!(is_listed, "{name} is not among the [[nodes]] of {}; {hint}", file.display());
    } else {
        let more =
            if clean.is_some() { ", and remove its containers and daemons. Its data stays" } else { "" };
        consent.obtain(&format!("put {name} out of the fleet{more}"))?;
        match client.remove_node(name, force).await {
            Ok(()) if clean.is_some() => lines.push(format!("{name} is removed.")),
            Ok(()) => lines.push(format!("{name} is removed. Stop mcp-agent and mcp-proxy on it.")),
            Err(error) if (is_listed || clean.is_some()) && members::is_unknown(&error) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let object = json!({ "name": name, "from_fleet": !lines.is_empty(), "from_config": is_listed });
    if let Some(leaver) = leaver {
        leaver.clean().await?;
        lines.push("Its machine is cleaned up. Its services' data is still there.".into());
    }
    if client.config().ssh.contains_key(name) {
        ssh_entries::set_for_node(file, name, None)?;
    }
    if is_listed && node_entries::remove(file, name)? {
        lines.push(format!("{name} is no longer in {}", file.display()));
    }
    format.print(object, lines.join("\n"))
}

pub async fn run(globals: &Globals, NodeCommand { format, verb }: NodeCommand) -> Result<()> {
    match verb {
        NodeVerb::List => listings::nodes(&globals.client()?, format).await,
        NodeVerb::Peers => peers(&globals.client()?, format).await,
        NodeVerb::Add { machine, address: None, role, options } => {
            add::run(&globals.client()?, machine.parse()?, role, options, format).await
        }
        NodeVerb::Add { machine: name, address: Some(address), options, .. } => {
            ensure!(
                !options.is_given(),
                "those options are for `mcp node add USER@HOST`, which takes no address"
            );
            add_node(globals, &name.parse()?, &address, format)
        }
        NodeVerb::Invite { name, role, valid } => {
            invite(&globals.client()?, Invitee::Node(&name, role), valid, format).await
        }
        NodeVerb::Label { name, changes } => {
            let all = globals.client()?.label_node(&name, changes.into_iter().collect()).await?;
            let listed = or_null(&labels::in_one_line(&all)).unwrap_or("no label").to_owned();
            format.print(json!({ "name": name, "labels": all }), format_args!("{name} has {listed}"))
        }
        NodeVerb::Drain { name } => moves::drain(&globals.client()?, &name, format).await,
        NodeVerb::Resume { name } => {
            globals.client()?.set_draining(&name, false).await?;
            format.print(json!({ "name": name }), format_args!("{name} takes services again"))
        }
        NodeVerb::Remove(removal) => remove_node(&globals.client()?, removal, format).await,
    }
}
