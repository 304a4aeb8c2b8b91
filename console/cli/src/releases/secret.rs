//! `secret set`, `list` and `remove`.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result, bail, ensure};
use mcp_client::{Client, format};
use mcp_proto::{
    names::SecretName,
    prompt::{self, Typed},
    text::suggest,
    v1::SecretInfo,
};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    members::Consent,
    output::{self, or_dash},
};

/// Past the master's limit, so that it is the one to refuse.
const MOST_READ: u64 = 1 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a secret, from standard input or a prompt
    #[command(after_help = "Examples:\n  mcp secret set db-password\n  mcp secret set tls-key < key.pem")]
    Set {
        name: SecretName,
        #[command(flatten)]
        format: Format,
    },
    /// List the secrets' names, and the services that use them
    #[command(after_help = "Example:\n  mcp secret list")]
    List(Format),
    /// Delete a secret that no deployed service uses
    #[command(after_help = "Example:\n  mcp secret remove db-password")]
    Remove {
        name: SecretName,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        format: Format,
    },
}

fn read_value(name: &SecretName) -> Result<Vec<u8>> {
    let mut value = Vec::new();
    if io::stdin().is_terminal() {
        value = match prompt::read(&format!("The value of {name}: ")).context("cannot read the value")? {
            Typed::Line(line) => line,
            Typed::SeveralLines => bail!(
                "the prompt takes one line, so nothing was set; for several, use `mcp secret set {name} < FILE`"
            ),
            Typed::Abandoned => bail!("nothing was set"),
        };
    } else {
        io::stdin().take(MOST_READ).read_to_end(&mut value).context("cannot read the value")?;
    }
    ensure!(value.iter().any(|byte| !b"\r\n".contains(byte)), "the value is empty, so nothing was set");
    Ok(value)
}

/// So that nobody is asked to agree to what the master would refuse.
async fn require_unused(client: &Client, name: &SecretName) -> Result<()> {
    let secrets = client.secrets().await?;
    let Some(secret) = secrets.iter().find(|it| it.name == name.as_str()) else {
        let hint = suggest(name.as_str(), secrets.iter().map(|it| &*it.name), "see `mcp secret list`");
        bail!("there is no secret \"{name}\"; {hint}");
    };
    let users = secret.services.join(", ");
    ensure!(users.is_empty(), "{name} is used by {users}; deploy without it, or undeploy, first");
    Ok(())
}

fn object(secret: &SecretInfo) -> Value {
    json!({
        "name": secret.name,
        "updated_at": secret.updated_at,
        "updated_by": secret.updated_by,
        "services": secret.services,
        "outdated_services": secret.outdated_services,
    })
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Set { name, format } => {
            let stored = client.set_secret(&name, read_value(&name)?).await?;
            if format.json {
                return Ok(output::json(&object(&stored))?);
            }
            output::line(format_args!("{name} is set"))?;
            for service in &stored.outdated_services {
                output::line(format_args!("{service} has the earlier value until `mcp deploy {service}`"))?;
            }
        }
        Command::List(format) if format.json => {
            output::json(&client.secrets().await?.iter().map(object).collect::<Value>())?
        }
        Command::List(_) => {
            let row = |it: SecretInfo| {
                let age = or_dash(
                    it.updated_at.parse().ok().map(|then| format::span(then, jiff::Timestamp::now())),
                );
                let [users, outdated] =
                    [it.services, it.outdated_services].map(|names| or_dash(Some(names.join(", "))));
                [it.name, age, it.updated_by, users, outdated]
            };
            output::table(
                ["NAME", "AGE", "SET BY", "USED BY", "NEEDS A DEPLOY"],
                client.secrets().await?.into_iter().map(row),
            )?;
        }
        Command::Remove { name, consent, format } => {
            require_unused(client, &name).await?;
            consent.obtain(&format!("delete the secret {name} for good"))?;
            client.remove_secret(&name).await?;
            format.print(json!({ "name": name }), format_args!("{name} is removed"))?;
        }
    }
    Ok(())
}
