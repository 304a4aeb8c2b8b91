//! `plan`, `history`, `rollback`, `cancel` and `secret`.

mod plan;
mod secret;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use mcp_client::{Client, actions::changes::Action, format, workspace::settings::Setting};
use mcp_proto::{
    names::{NodeName, ServiceName, Target},
    v1::{OperationKind, Outcome, Revision, RevisionImage},
};
use serde_json::{Value, json};

use crate::{
    Globals,
    arguments::Format,
    change,
    members::Consent,
    output::{self, or_dash, or_null},
    progress,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what a deploy would do: where, what changes, and whether there is downtime
    #[command(
        after_help = "Examples:\n  mcp plan wiki\n  mcp plan\n  mcp plan wiki --rollback\n  mcp plan --lose oak"
    )]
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
        /// Plan a rollback
        #[arg(long, requires = "target", conflicts_with_all = ["file", "pull"])]
        rollback: bool,
        /// The revision to go back to [default: the one before the last]
        #[arg(long, value_name = "N", requires = "rollback", value_parser = revision)]
        to: Option<u64>,
        /// Show instead what the loss of this node's machine would do
        #[arg(long, value_name = "NODE", conflicts_with_all = ["target", "pull"])]
        lose: Option<NodeName>,
        #[command(flatten)]
        format: Format,
    },
    /// Change a service's image, variables or limits in its file, and deploy it
    #[command(
        after_help = "Examples:\n  mcp set wiki image=wiki:v2\n  mcp set wiki/web env.LOG=debug env.OLD-"
    )]
    Set {
        #[arg(value_name = "SERVICE[/COMPONENT]")]
        target: Target,
        /// image=IMAGE, env.NAME=VALUE, memory=SIZE or cpus=N. env.NAME- removes a variable
        #[arg(required = true, value_name = "KEY=VALUE")]
        settings: Vec<Setting>,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        format: Format,
    },
    /// Change how many copies a service has in its file, and deploy it
    #[command(after_help = "Example:\n  mcp scale wiki 3")]
    Scale {
        service: ServiceName,
        #[arg(value_name = "N", value_parser = Setting::replicas)]
        replicas: Setting,
        #[command(flatten)]
        consent: Consent,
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
        #[arg(long, value_name = "N", value_parser = revision)]
        to: Option<u64>,
        /// Also restore the snapshot of that revision's data, and set the present data aside
        #[arg(long)]
        with_data: bool,
        #[command(flatten)]
        consent: Consent,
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

pub fn revision(text: &str) -> Result<u64, &'static str> {
    text.parse().ok().filter(|number| *number > 0).ok_or("revisions start at 1; see `mcp history`")
}

fn going_back(target: Target, revision: Option<u64>) -> Action {
    Action { revision, ..Action::new(OperationKind::Rollback, target) }
}

pub async fn run(globals: &Globals, command: Command) -> Result<ExitCode> {
    let client = globals.client()?;
    match command {
        Command::Plan { lose: Some(node), format, .. } => {
            crate::masters::plan_loss(&client, &node, format).await?
        }
        Command::Plan { target: None, pull, format, .. } => plan::show_all(&client, pull, format).await?,
        Command::Plan { target: Some(target), rollback: true, to, format, .. } => {
            plan::show(&client, &going_back(target, to), format).await?
        }
        Command::Plan { target: Some(target), file, pull, format, .. } => {
            plan::show(&client, &Action { file, pull, ..Action::new(OperationKind::Deploy, target) }, format)
                .await?
        }
        Command::Set { target, settings, consent, format } => {
            set(&client, target, settings, consent, format).await?
        }
        Command::Scale { service, replicas, consent, format } => {
            set(&client, service.into(), vec![replicas], consent, format).await?
        }
        Command::History { service, format } => history(&client, &service, format).await?,
        Command::Rollback { service, to, with_data: true, consent, format } => {
            let (revision, snapshot) = client.data_of_revision(&service, to).await?;
            let loss =
                format!("all that {service} has written in the last {}", crate::snapshots::age(&snapshot));
            output::note(format_args!(
                "The snapshot {} has the data of revision {revision}. It lacks {loss}.",
                snapshot.id
            ));
            consent.obtain(&format!("stop {service}, set its newer data aside, restore that snapshot, and start revision {revision}"))?;
            let (rollback, mut narrator) = (
                going_back(Target { service, component: None }, Some(revision)),
                crate::change::Narrator::new(format),
            );
            crate::change::conclude_as(
                &client.roll_back_with_data(&rollback, &snapshot, |it| narrator.tell(it)).await?,
                format,
            )?
        }
        Command::Rollback { service, to, format, .. } => rollback(&client, &service, to, format).await?,
        Command::Cancel { service, format } => cancel(&client, &service, format).await?,
        Command::Secret(command) => secret::run(&client, command).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn set(
    client: &Client,
    target: Target,
    settings: Vec<Setting>,
    consent: Consent,
    format: Format,
) -> Result<()> {
    let mut action = Action { settings, ..Action::new(OperationKind::Deploy, target) };
    if client.has_master() {
        let plan = client.plan(&action).await?;
        if !format.json {
            plan::print(&action.target, &plan)?;
        }
        // The file may be behind what a teammate has deployed, which whoever sets one value does not expect.
        let is_asked =
            |field: &String| action.settings.iter().any(|it| field.rsplit(' ').next() == Some(&it.field()));
        if let Some(undone) = plan.undoes.iter().find(|it| !it.fields.iter().all(is_asked)) {
            consent.obtain(&format!("also undo {undone}"))?;
        }
        action.plan_token = Some(plan.token);
    }
    change::run(client, action, format).await
}

async fn rollback(client: &Client, service: &ServiceName, to: Option<u64>, format: Format) -> Result<()> {
    let newest = |revisions: &[Revision]| revisions.first().map(|it| it.number);
    let before = client.history(service).await?;
    // It is sent by number, so that the one named here is the one that runs.
    let to = to.or(before.get(1).map(|it| it.number));
    if let Some(Revision { number, author, .. }) = before.iter().find(|it| Some(it.number) == to) {
        output::note(format_args!("Rolling {service} back to revision {number}, by {author}."));
    }
    change::run(client, going_back(service.clone().into(), to), format).await?;
    if client.history(service).await.is_ok_and(|after| newest(&after) != newest(&before)) {
        output::note(format_args!("`mcp sync` skips {service} until it is deployed again."));
    }
    Ok(())
}

async fn cancel(client: &Client, service: &ServiceName, format: Format) -> Result<()> {
    // Its steps fail because they were asked to, which is no news.
    let ended = client.cancel(service, change::show_running).await?;
    progress::clear();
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
            "abandoned": it.abandoned, "change": or_null(&it.change),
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
            it.abandoned.then(|| "rolled back".into()),
            (it.restores != 0).then(|| format!("rollback to {}", it.restores)),
        ];
        [
            it.number.to_string(),
            or_dash(it.created_at.parse().ok().map(|then| format::span(then, jiff::Timestamp::now()))),
            it.author.clone(),
            or_dash(Some(&it.change)),
            or_dash(Some(Vec::from_iter(it.images.iter().map(image)).join(", "))),
            Vec::from_iter(notes.into_iter().flatten()).join(", "),
        ]
    };
    Ok(output::table(["REVISION", "AGE", "AUTHOR", "CHANGE", "IMAGES", "NOTE"], revisions.iter().map(row))?)
}
