//! `snapshot`, `snapshot list` and `snapshot restore`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use jiff::Timestamp;
use mcp_client::{Client, format};
use mcp_proto::{names::ServiceName, text::suggest, v1::SnapshotInfo};
use serde_json::{Value, json};

use crate::{
    Globals,
    arguments::Format,
    change::{Narrator, conclude_as},
    members::Consent,
    output::{self, or_dash},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Archive a service's data folder on the master; or list or restore such snapshots
    #[command(
        subcommand_negates_reqs = true,
        arg_required_else_help = true,
        after_help = "Examples:\n  mcp snapshot wiki\n  mcp snapshot list wiki\n  mcp snapshot restore wiki"
    )]
    Snapshot {
        /// The service to take a snapshot of
        #[arg(required = true)]
        service: Option<ServiceName>,
        #[command(flatten)]
        format: Format,
        #[command(subcommand)]
        stored: Option<Stored>,
    },
}

#[derive(clap::Subcommand)]
pub enum Stored {
    /// List snapshots, newest first
    #[command(after_help = "Example:\n  mcp snapshot list wiki")]
    List {
        /// Only this service's
        service: Option<ServiceName>,
    },
    /// Replace a service's data with a snapshot, setting the present data aside
    #[command(
        after_help = "Examples:\n  mcp snapshot restore wiki\n  mcp snapshot restore wiki 20260314T091500Z --yes"
    )]
    Restore {
        service: ServiceName,
        /// From `mcp snapshot list` [default: the newest]
        id: Option<String>,
        #[command(flatten)]
        consent: Consent,
    },
}

fn age(snapshot: &SnapshotInfo) -> String {
    or_dash(snapshot.created_at.parse().ok().map(|taken| format::span(taken, Timestamp::now())))
}

fn object(snapshot: &SnapshotInfo) -> Value {
    json!({
        "service": snapshot.service,
        "id": snapshot.id,
        "created_at": snapshot.created_at,
        "node": snapshot.node,
        "method": snapshot.method,
        "revision": snapshot.revision,
        "archive_bytes": snapshot.archive_bytes,
        "data_bytes": snapshot.data_bytes,
        "sha256": snapshot.sha256,
        "warnings": snapshot.warnings,
    })
}

async fn list(client: &Client, service: Option<ServiceName>, json: bool) -> Result<()> {
    let snapshots = client.snapshots(service.as_ref()).await?;
    if json {
        return Ok(output::json(&snapshots.iter().map(object).collect::<Value>())?);
    }
    let row = |it: &SnapshotInfo| {
        let (size, data) = (format::bytes(it.archive_bytes), format::bytes(it.data_bytes));
        [it.service.clone(), it.id.clone(), age(it), size, data, it.node.clone(), it.method.clone()]
    };
    output::table(["SERVICE", "ID", "AGE", "SIZE", "DATA", "NODE", "METHOD"], snapshots.iter().map(row))?;
    for newest in snapshots.chunk_by(|one, next| one.service == next.service).map(|of_one| &of_one[0]) {
        for warning in &newest.warnings {
            output::note(format_args!("warning: {} {}: {warning}", newest.service, newest.id));
        }
    }
    Ok(())
}

/// So that what is agreed to is what is restored, even if the schedule takes another meanwhile.
async fn choose(client: &Client, service: &ServiceName, id: Option<&str>) -> Result<SnapshotInfo> {
    let all = client.snapshots(Some(service)).await?;
    all.iter().find(|it| id.is_none_or(|id| it.id == id)).cloned().with_context(|| match id {
        Some(id) => {
            let hint = suggest(id, all.iter().map(|it| &*it.id), "see `mcp snapshot list`");
            format!("{service} has no snapshot {id:?}; {hint}")
        }
        None => format!("{service} has no snapshot; `mcp snapshot {service}` takes one"),
    })
}

pub async fn run(globals: &Globals, command: Command) -> Result<ExitCode> {
    let Command::Snapshot { service, format, stored } = command;
    let mut narrator = Narrator::new(format);
    match (service, stored) {
        (Some(service), None) => {
            conclude_as(&globals.client()?.take_snapshot(&service, |it| narrator.tell(it)).await?, format)?;
        }
        (None, Some(Stored::List { service })) => list(&globals.client()?, service, format.json).await?,
        (None, Some(Stored::Restore { service, id, consent })) => {
            let client = globals.client()?;
            let snapshot = choose(&client, &service, id.as_deref()).await?;
            let (id, age) = (&snapshot.id, age(&snapshot));
            snapshot.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
            output::note(
                "Files that `exclude` leaves out are not in a snapshot. They stay only in the folder that is set aside.",
            );
            consent.obtain(&format!(
                "stop {service} for a moment, set its data aside, and restore the snapshot {id}, which is {age} old"
            ))?;
            conclude_as(&client.restore_snapshot(&service, Some(id), |it| narrator.tell(it)).await?, format)?;
        }
        _ => {
            let fix = "the service comes last, as in `mcp snapshot list SERVICE`\n";
            clap::Error::raw(ErrorKind::ArgumentConflict, fix).exit()
        }
    }
    Ok(ExitCode::SUCCESS)
}
