//! `login` and `user`, invites, and asking for consent.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use mcp_client::{
    Client,
    actions::members::{self, Invitee},
    workspace::{config, fleets},
};
use mcp_proto::{
    duration::Period,
    names::ServiceName,
    node::NodeRole,
    ssh::{Destination, Login},
    v1::User,
};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    output::{self, or_dash, or_null},
};

#[derive(clap::Args)]
pub struct UserCommand {
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    verb: UserVerb,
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

pub fn ssh_login() -> Login {
    if io::stdin().is_terminal() { Login::MayAsk } else { Login::Unattended }
}

/// The configuration that a login goes into.
pub fn login_file(config: Option<&Path>) -> Result<PathBuf> {
    let chosen = || fleets::chosen()?.map_or_else(config::default_file, |name| fleets::file_of(&name));
    config.map_or_else(chosen, |file| Ok(std::path::absolute(file)?))
}

pub async fn log_in(
    config: Option<&Path>,
    invite: Option<String>,
    ssh: Option<Destination>,
    format: Format,
) -> Result<()> {
    let file = login_file(config)?;
    let secret =
        invite.map_or_else(|| ask("Paste an invite, or a token of your fleet's outside issuer:"), Ok)?;
    let said = members::log_in(&file, &secret, ssh.as_ref(), ssh_login()).await?;
    format.print(json!({ "config": file.to_string_lossy() }), said)
}

pub async fn invite(client: &Client, invitee: Invitee<'_>, valid: Validity, format: Format) -> Result<()> {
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
    if let Some(ssh) = client.config().master.ssh.as_ref().filter(|_| engine.is_none()) {
        output::note(format_args!(
            "From outside the fleet's network, add `--ssh USER@{}`, with an account there.",
            ssh.host()
        ));
    }
    Ok(())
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
