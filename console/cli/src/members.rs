//! `login`, `user`, and `node`.

use std::{
    io::{self, IsTerminal},
    path::Path,
};

use anyhow::{Result, ensure};
use mcp_client::{
    Client,
    actions::members::{self, Invitee},
    workspace::{
        config::{self, OperatorConfig},
        fleets, node_entries,
    },
};
use mcp_proto::{
    dial::Address,
    duration::Period,
    labels,
    names::{NodeName, ServiceName},
    node::NodeRole,
    text::suggest,
    v1::User,
};
use serde_json::{Value, json};

use crate::{
    Globals,
    arguments::Format,
    listings, moves,
    output::{self, or_dash, or_null},
};

#[derive(clap::Args)]
pub struct NodeCommand {
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    verb: NodeVerb,
}

#[derive(clap::Args)]
pub struct UserCommand {
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    verb: UserVerb,
}

#[derive(clap::Subcommand)]
enum NodeVerb {
    /// List the nodes and their health
    #[command(after_help = "Example:\n  mcp node list")]
    List,
    /// Add an agent's address to your own configuration, for --direct
    #[command(after_help = "Example:\n  mcp node add oak 100.64.0.1:9444")]
    Add {
        name: NodeName,
        /// host:port
        address: Address,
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
    /// Forget a node, and refuse its credentials. Its containers and data are left as they are
    ///
    /// Its entry in your own configuration is dropped too. With --direct, only that is done.
    #[command(after_help = "Example:\n  mcp node remove elm")]
    Remove {
        name: NodeName,
        /// Also forget the services that are on it
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Subcommand)]
enum UserVerb {
    /// List who has been invited, has joined and has been revoked
    #[command(after_help = "Example:\n  mcp user list")]
    List,
    /// Print the command that logs someone in, once
    #[command(
        after_help = "Examples:\n  mcp user invite bob --role viewer\n  mcp user invite eve --service wiki"
    )]
    Invite {
        name: String,
        #[arg(long, default_value = "operator", ignore_case = true, value_parser = ["viewer", "operator", "admin"])]
        role: String,
        /// Rights on these services only [default: on all]
        #[arg(long = "service", value_name = "SERVICE", num_args = 1.., value_delimiter = ',')]
        services: Vec<ServiceName>,
        #[command(flatten)]
        valid: Validity,
    },
    /// Refuse every token and invite that a user has, and end their open streams
    #[command(after_help = "Example:\n  mcp user revoke bob")]
    Revoke {
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Args)]
pub struct Validity {
    /// How long the invite is good for
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    expires: Period,
}

#[derive(clap::Args, Default)]
pub struct Consent {
    /// Don't ask first
    #[arg(short, long)]
    pub yes: bool,
}

pub fn ask(prompt: &str) -> io::Result<String> {
    if io::stdin().is_terminal() {
        output::note(prompt);
    }
    let mut line = String::new();
    io::stdin().read_line(&mut line).map(|_| line.trim().to_owned())
}

impl Consent {
    /// `deed` follows "This will".
    pub fn obtain(&self, deed: &str) -> Result<()> {
        ensure!(self.yes || io::stdin().is_terminal(), "this would {deed}; add --yes to do that");
        ensure!(
            self.yes || ask(&format!("This will {deed}. Go on? [y/N]"))?.eq_ignore_ascii_case("y"),
            "nothing was changed"
        );
        Ok(())
    }
}

pub async fn log_in(config: Option<&Path>, invite: Option<String>, format: Format) -> Result<()> {
    let chosen = || fleets::chosen()?.map_or_else(config::default_file, |name| fleets::file_of(&name));
    let file = config.map_or_else(chosen, |file| Ok(std::path::absolute(file)?))?;
    let secret =
        invite.map_or_else(|| ask("Paste an invite, or a token of your fleet's outside issuer:"), Ok)?;
    let said = members::log_in(&file, &secret).await?;
    format.print(json!({ "config": file.to_string_lossy() }), said)
}

async fn invite(client: &Client, invitee: Invitee<'_>, valid: Validity, format: Format) -> Result<()> {
    let command = if matches!(invitee, Invitee::Node(..)) { "mcp-agent join" } else { "mcp login" };
    let engine = match invitee {
        Invitee::Node(_, NodeRole::Edge) => Some(" --engine none"),
        Invitee::Node(..) => Some(""),
        _ => None,
    };
    let made = client.invite(invitee, valid.expires.0).await?;
    output::note(format_args!("This works once, until {}. Treat it as a password.", made.expires_at));
    // Only the line with the invite is the command's output, as scripts have it.
    let around = engine.filter(|_| !format.json);
    if let Some(engine) = around {
        output::note(format_args!(
            "As root on the node, run:\n\n/usr/share/metacircular/install-agent{engine}"
        ));
    }
    let object = json!({ "invite": made.invite, "expires_at": made.expires_at });
    format.print(object, format_args!("{command} {}", made.invite))?;
    if around.is_some() {
        output::note(format_args!("systemctl enable --now mcp-proxy mcp-agent"));
    }
    Ok(())
}

fn add_node(globals: &Globals, name: &NodeName, address: &Address, format: Format) -> Result<()> {
    let file = OperatorConfig::locate(globals.config.as_deref())?.map_or_else(config::default_file, Ok)?;
    let how = if node_entries::add(&file, name, address)? { "now" } else { "already" };
    let object = json!({ "name": name, "address": address, "config": file.to_string_lossy() });
    format.print(object, format_args!("{name} is {how} in {}, at {address}", file.display()))
}

async fn remove_node(
    client: &Client,
    name: &NodeName,
    force: bool,
    consent: Consent,
    format: Format,
) -> Result<()> {
    let OperatorConfig { file, nodes, direct, .. } = client.config();
    let is_listed = nodes.iter().any(|node| node.name == *name);
    let mut lines = Vec::new();
    if *direct {
        let hint = suggest(
            name.as_str(),
            nodes.iter().map(|node| node.name.as_str()),
            "only the master can do more",
        );
        ensure!(is_listed, "{name} is not among the [[nodes]] of {}; {hint}", file.display());
    } else {
        consent.obtain(&format!("put {name} out of the fleet"))?;
        match client.remove_node(name, force).await {
            Ok(()) => lines.push(format!("{name} is removed. Stop mcp-agent and mcp-proxy on it.")),
            Err(error) if is_listed && members::is_unknown(&error) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let object = json!({ "name": name, "from_fleet": !lines.is_empty(), "from_config": is_listed });
    if is_listed && node_entries::remove(file, name)? {
        lines.push(format!("{name} is no longer in {}", file.display()));
    }
    format.print(object, lines.join("\n"))
}

pub async fn node(globals: &Globals, NodeCommand { format, verb }: NodeCommand) -> Result<()> {
    match verb {
        NodeVerb::List => listings::nodes(&globals.client()?, format).await,
        NodeVerb::Add { name, address } => add_node(globals, &name, &address, format),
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
        NodeVerb::Remove { name, force, consent } => {
            remove_node(&globals.client()?, &name, force, consent, format).await
        }
    }
}

pub async fn user(client: &Client, UserCommand { format, verb }: UserCommand) -> Result<()> {
    match verb {
        UserVerb::Invite { name, role, services, valid } => {
            invite(client, Invitee::User { name: &name, role: &role, services: &services }, valid, format)
                .await
        }
        UserVerb::Revoke { name, consent } => {
            consent.obtain(&format!("lock {name} out"))?;
            client.revoke_user(name.clone()).await?;
            format.print(json!({ "name": name }), format_args!("{name} is revoked"))
        }
        UserVerb::List => {
            let users = client.users().await?.into_iter();
            if format.json {
                let object = |it: User| json!({ "name": it.name, "role": or_null(&it.role), "joined_at": or_null(&it.joined_at), "revoked_at": or_null(&it.revoked_at), "services": Some(&it.services).filter(|it| !it.is_empty()) });
                return Ok(output::json(&users.map(object).collect::<Value>())?);
            }
            let row = |it: User| {
                let services = if it.services.is_empty() { "all".into() } else { it.services.join(",") };
                [it.name, it.role, it.joined_at, it.revoked_at, services].map(|cell| or_dash(Some(cell)))
            };
            Ok(output::table(["NAME", "ROLE", "JOINED", "REVOKED", "SERVICES"], users.map(row))?)
        }
    }
}
