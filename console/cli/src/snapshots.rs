//! `snapshot` and its subcommands.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use jiff::Timestamp;
use mcp_client::{Client, actions::snapshots::Restoration, format};
use mcp_proto::{
    names::{NodeName, ServiceName},
    text::suggest,
    v1::SnapshotInfo,
};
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
    /// Keep a service's data folder as it is now; or list, restore, drill or export such snapshots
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
        /// For a service that is not deployed [default: where its data was]
        #[arg(short, long)]
        node: Option<NodeName>,
        /// Only this file or folder, from the top of the data folder
        #[arg(long)]
        path: Option<String>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Try the newest snapshot in an isolated copy of the service
    #[command(after_help = "Example:\n  mcp snapshot drill wiki")]
    Drill { service: ServiceName },
    /// Write a snapshot to a tar.zst file
    #[command(after_help = "Example:\n  mcp snapshot export wiki -f wiki.tar.zst")]
    Export {
        service: ServiceName,
        /// From `mcp snapshot list` [default: the newest]
        id: Option<String>,
        #[arg(short, long)]
        file: PathBuf,
    },
    /// Make a tar.zst of a data folder the service's newest snapshot
    #[command(after_help = "Example:\n  mcp snapshot import wiki -f wiki.tar.zst")]
    Import {
        service: ServiceName,
        #[arg(short, long)]
        file: PathBuf,
    },
    /// Delete a snapshot, here and on the remote
    #[command(after_help = "Example:\n  mcp snapshot remove wiki 20260314T091500Z")]
    Remove {
        service: ServiceName,
        id: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// Print the recovery key, which opens every snapshot and the master's backups
    #[command(after_help = "Example:\n  mcp snapshot key")]
    Key,
}

pub fn age(snapshot: &SnapshotInfo) -> String {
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
        "kept": snapshot.kept,
        "off_machine": snapshot.off_machine,
    })
}

async fn list(client: &Client, service: Option<ServiceName>, json: bool) -> Result<()> {
    let snapshots = client.snapshots(service.as_ref()).await?;
    if json {
        return Ok(output::json(&snapshots.iter().map(object).collect::<Value>())?);
    }
    let row = |it: &SnapshotInfo| {
        let (size, data) = (format::bytes(it.archive_bytes), format::bytes(it.data_bytes));
        let notes = [
            it.off_machine.then_some("off the machine"),
            it.kept.then_some("kept: the data shrank after it"),
        ];
        let notes = Vec::from_iter(notes.into_iter().flatten()).join("; ");
        [
            it.service.clone(),
            it.id.clone(),
            age(it),
            size,
            data,
            or_dash(Some(&it.node)),
            it.method.clone(),
            notes,
        ]
    };
    output::table(
        ["SERVICE", "ID", "AGE", "SIZE", "DATA", "NODE", "METHOD", "NOTE"],
        snapshots.iter().map(row),
    )?;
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
        (None, Some(Stored::Restore { service, id, node, path, consent })) => {
            let client = globals.client()?;
            let snapshot = choose(&client, &service, id.as_deref()).await?;
            let (id, age) = (&snapshot.id, age(&snapshot));
            snapshot.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
            output::note(
                "Files that `exclude` leaves out are not in a snapshot. They stay only in the folder that is set aside.",
            );
            let what = path.as_deref().unwrap_or("its data");
            consent.obtain(&format!(
                "stop {service} for a moment, set {what} aside, and restore the snapshot {id}, which is {age} old"
            ))?;
            let restoration = Restoration { id: Some(id.clone()), node, path };
            conclude_as(
                &client.restore_snapshot(&service, restoration, |it| narrator.tell(it)).await?,
                format,
            )?;
        }
        (None, Some(Stored::Drill { service })) => {
            conclude_as(&globals.client()?.drill(&service, |it| narrator.tell(it)).await?, format)?;
        }
        (None, Some(Stored::Export { service, id, file })) => {
            let client = globals.client()?;
            let snapshot = choose(&client, &service, id.as_deref()).await?;
            client.export_snapshot(&snapshot, &file).await?;
            format.print(
                object(&snapshot),
                format!("Wrote the snapshot {} to {}.", snapshot.id, file.display()),
            )?;
        }
        (None, Some(Stored::Import { service, file })) => {
            let snapshot = globals
                .client()?
                .import_snapshot(&service, &file)
                .await
                .with_context(|| format!("cannot import {}", file.display()))?;
            format.print(
                object(&snapshot),
                format!(
                    "It is the snapshot {}. `mcp snapshot restore {service}` puts it in place.",
                    snapshot.id
                ),
            )?;
        }
        (None, Some(Stored::Remove { service, id, consent })) => {
            let client = globals.client()?;
            let snapshot = choose(&client, &service, Some(&id)).await?;
            consent.obtain(&format!("delete the snapshot {id} of {service} for good, on the remote too"))?;
            client.remove_snapshot(&snapshot).await?;
            format.print(object(&snapshot), format!("Removed {id}."))?;
        }
        (None, Some(Stored::Key)) => {
            let key = globals.client()?.recovery_key().await?;
            format.print(json!({ "key": key }), &key)?;
        }
        _ => {
            let fix = "the service comes last, as in `mcp snapshot list SERVICE`\n";
            clap::Error::raw(ErrorKind::ArgumentConflict, fix).exit()
        }
    }
    Ok(ExitCode::SUCCESS)
}
