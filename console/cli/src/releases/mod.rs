//! `plan`, `history`, `rollback`, `cancel` and `secret`.

mod plan;
mod secret;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use mcp_client::{Client, actions::Action, format};
use mcp_proto::{
    names::{ServiceName, Target},
    v1::{OperationKind, Outcome, Revision, RevisionImage},
};
use serde_json::{Value, json};

use crate::{
    Globals,
    arguments::Format,
    change::{self, Narrator},
    output::{self, or_dash, or_null},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what a deploy would do: where, what changes, and whether there is downtime
    #[command(after_help = "Examples:\n  mcp plan wiki\n  mcp plan\n  mcp plan wiki --rollback")]
    Plan {
        /// [default: every active definition in the services folder]
        #[arg(value_name = "SERVICE[/COMPONENT]")]
        target: Option<Target>,
        /// The definition [default: SERVICE.toml in the services folder, else the stored revision]
        #[arg(short, long, requires = "target")]
        file: Option<PathBuf>,
        /// As `deploy --pull`
        #[arg(long)]
        pull: bool,
        /// Plan a rollback, to this revision or to the one before the last
        #[arg(long, value_name = "N", requires = "target", conflicts_with_all = ["file", "pull"])]
        rollback: Option<Option<std::num::NonZeroU64>>,
        #[command(flatten)]
        format: Format,
    },
    /// List a service's revisions, with their authors and images
    #[command(after_help = "Example:\n  mcp history wiki")]
    History {
        service: ServiceName,
        #[command(flatten)]
        format: Format,
    },
    /// Run an earlier revision again, with the very images that it had
    #[command(after_help = "Examples:\n  mcp rollback wiki\n  mcp rollback wiki --to 3")]
    Rollback {
        service: ServiceName,
        /// From `mcp history` [default: the one before the last]
        #[arg(long, value_name = "N")]
        to: Option<std::num::NonZeroU64>,
        #[command(flatten)]
        format: Format,
    },
    /// End the deploy, move or snapshot that is under way, and put the service back as it was
    #[command(after_help = "Example:\n  mcp cancel wiki")]
    Cancel {
        service: ServiceName,
        #[command(flatten)]
        format: Format,
    },
    /// Values that services are given, and that nobody can read back
    #[command(subcommand, after_help = "Example:\n  mcp secret set db-password < password.txt")]
    Secret(secret::Command),
}

pub async fn run(globals: &Globals, command: Command) -> Result<ExitCode> {
    let client = globals.client()?;
    let rollback = |target, to: Option<std::num::NonZeroU64>| Action {
        revision: to.map(Into::into),
        ..Action::new(OperationKind::Rollback, target)
    };
    match command {
        Command::Plan { target: None, pull, format, .. } => plan::show_all(&client, pull, format).await?,
        Command::Plan { target: Some(target), rollback: Some(to), format, .. } => {
            plan::show(&client, &rollback(target, to), format).await?
        }
        Command::Plan { target: Some(target), file, pull, format, .. } => {
            plan::show(&client, &Action { file, pull, ..Action::new(OperationKind::Deploy, target) }, format)
                .await?
        }
        Command::History { service, format } => history(&client, &service, format).await?,
        Command::Rollback { service, to, format } => {
            change::run(&client, rollback(service.clone().into(), to), format).await?;
            output::note(format_args!(
                "Its file is as it was. `mcp sync` skips {service} until it is deployed again."
            ));
        }
        Command::Cancel { service, format } => cancel(&client, &service, format).await?,
        Command::Secret(command) => secret::run(&client, command).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn cancel(client: &Client, service: &ServiceName, format: Format) -> Result<()> {
    let mut narrator = Narrator::new(Format { json: true });
    let ended = client.cancel(service, |operation| narrator.tell(operation)).await?;
    if format.json {
        output::json(&change::object(&ended))?;
    }
    ensure!(
        ended.outcome() == Outcome::Failed,
        "too late: the {} of {service} has succeeded; see `mcp rollback`",
        ended.kind()
    );
    if !format.json {
        output::line(format_args!("the {} of {service} has ended: {}", ended.kind(), ended.error))?;
    }
    Ok(())
}

async fn history(client: &Client, service: &ServiceName, format: Format) -> Result<()> {
    let revisions = client.history(service).await?;
    if format.json {
        let image = |it: &RevisionImage| json!({ "component": it.component, "image": it.image, "id": or_null(&it.id), "digest": or_null(&it.digest) });
        let object = |it: &Revision| {
            json!({
                "revision": it.number,
                "current": it.current,
                "author": it.author,
                "created_at": it.created_at,
                "restores": Some(it.restores).filter(|number| *number != 0),
                "images": it.images.iter().map(image).collect::<Value>(),
            })
        };
        return Ok(output::json(&revisions.iter().map(object).collect::<Value>())?);
    }
    let row = |it: &Revision| {
        let image = |image: &RevisionImage| {
            let hash = or_null(&image.digest).unwrap_or(&image.id).trim_start_matches("sha256:");
            format!("{} ({})", image.image, hash.get(..12).unwrap_or(hash))
        };
        let notes = [
            it.current.then(|| "current".into()),
            (it.restores != 0).then(|| format!("rollback to {}", it.restores)),
        ];
        [
            it.number.to_string(),
            or_dash(it.created_at.parse().ok().map(|then| format::span(then, jiff::Timestamp::now()))),
            it.author.clone(),
            or_dash(Some(Vec::from_iter(it.images.iter().map(image)).join(", "))),
            Vec::from_iter(notes.into_iter().flatten()).join(", "),
        ]
    };
    Ok(output::table(["REVISION", "AGE", "AUTHOR", "IMAGES", "NOTE"], revisions.iter().map(row))?)
}
