//! `login`, `user`, `node invite` and `node remove`.

use std::{
    io::{self, IsTerminal},
    path::Path,
};

use anyhow::{Result, ensure};
use mcp_client::{
    Client, config,
    members::{self, Invitee},
};
use mcp_proto::{duration::Period, names::NodeName, node::NodeRole, v1::User};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    listings,
    output::{self, or_dash},
};

#[derive(clap::Subcommand)]
pub enum NodeCommand {
    /// List the nodes and their health
    List(Format),
    /// Print the command that joins a machine to the fleet, once
    Invite {
        name: NodeName,
        /// worker, master (the master's own machine) or edge
        #[arg(long, default_value = "worker")]
        role: NodeRole,
        #[command(flatten)]
        valid: Validity,
    },
    /// Forget a node, and refuse its credentials. Its containers and data are left as they are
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
pub enum UserCommand {
    /// List who has been invited, has joined and has been revoked
    List(Format),
    /// Print the command that logs someone in, once
    Invite {
        name: String,
        #[arg(long, default_value = "operator", ignore_case = true, value_parser = ["viewer", "operator", "admin"])]
        role: String,
        #[command(flatten)]
        valid: Validity,
    },
    /// Refuse every token and invite that a user has, and end their open streams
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

#[derive(clap::Args)]
pub struct Consent {
    /// Don't ask first
    #[arg(short, long)]
    yes: bool,
}

fn ask(prompt: &str) -> io::Result<String> {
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

pub async fn log_in(config: Option<&Path>, invite: Option<String>) -> Result<()> {
    let file = config.map_or_else(config::default_file, |file| Ok(std::path::absolute(file)?))?;
    let secret =
        invite.map_or_else(|| ask("Paste an invite, or a token of your fleet's outside issuer:"), Ok)?;
    Ok(output::line(members::log_in(&file, &secret).await?)?)
}

async fn invite(client: &Client, invitee: Invitee<'_>, valid: Validity, command: &str) -> Result<()> {
    let made = client.invite(invitee, valid.expires.0).await?;
    output::note(format_args!("This works once, until {}. Treat it as a password.", made.expires_at));
    Ok(output::line(format_args!("{command} {}", made.invite))?)
}

pub async fn node(client: &Client, command: NodeCommand) -> Result<()> {
    match command {
        NodeCommand::List(format) => listings::nodes(client, format).await,
        NodeCommand::Invite { name, role, valid } => {
            invite(client, Invitee::Node(&name, role), valid, "mcp-agent join").await
        }
        NodeCommand::Remove { name, force, consent } => {
            consent.obtain(&format!("put {name} out of the fleet"))?;
            client.remove_node(&name, force).await?;
            Ok(output::line(format_args!("{name} is removed. Stop mcp-agent and mcp-proxy on it."))?)
        }
    }
}

pub async fn user(client: &Client, command: UserCommand) -> Result<()> {
    match command {
        UserCommand::Invite { name, role, valid } => {
            invite(client, Invitee::User(&name, &role), valid, "mcp login").await
        }
        UserCommand::Revoke { name, consent } => {
            consent.obtain(&format!("lock {name} out"))?;
            client.revoke_user(name.clone()).await?;
            Ok(output::line(format_args!("{name} is revoked"))?)
        }
        UserCommand::List(format) => {
            let fields = |user: User| {
                [user.name, user.role, user.joined_at, user.revoked_at]
                    .map(|it| Some(it).filter(|it| !it.is_empty()))
            };
            let users = client.users().await?.into_iter().map(fields);
            if format.json {
                let object = |[name, role, joined, revoked]: [_; 4]| json!({ "name": name, "role": role, "joined_at": joined, "revoked_at": revoked });
                return Ok(output::json(&users.map(object).collect::<Value>())?);
            }
            Ok(output::table(["NAME", "ROLE", "JOINED", "REVOKED"], users.map(|row| row.map(or_dash)))?)
        }
    }
}
