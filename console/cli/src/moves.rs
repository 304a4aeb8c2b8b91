//! `migrate`, `node drain` and `purge`.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::{Result, anyhow, ensure};
use mcp_client::{
    Client,
    actions::moves::{Drain, Emptying, Migration},
};
use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::{Outcome, PurgedService, ServiceMove},
};
use serde_json::{Value, json};

use crate::{
    Globals,
    arguments::{Format, OnNode},
    change::{self, Narrator},
    members::Consent,
    output::{self, or_dash, or_null},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Move a service, with its data, to another node
    #[command(after_help = "Examples:\n  mcp migrate wiki --to elm\n  mcp migrate --all --from oak --to elm")]
    Migrate {
        #[arg(required_unless_present = "all")]
        service: Option<ServiceName>,
        /// Move every service that is on --from
        #[arg(long, requires = "from", conflicts_with_all = ["service", "from_snapshot"])]
        all: bool,
        /// The node to leave [default: where its only copy is]
        #[arg(long, value_name = "NODE")]
        from: Option<NodeName>,
        /// The node to go to [default: the one that placement picks]
        #[arg(long, value_name = "NODE")]
        to: Option<NodeName>,
        /// Set aside data that the target has already
        #[arg(long)]
        force: bool,
        /// If its node is lost, start from its newest snapshot, and lose what was written since
        #[arg(long)]
        from_snapshot: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Forget undeployed services, and delete their revisions, logs and figures
    #[command(after_help = "Examples:\n  mcp purge --dry-run\n  mcp purge wiki --data")]
    Purge {
        /// [default: every service that is deployed nowhere]
        service: Option<ServiceName>,
        /// Also delete their data folders, and what was set aside. Snapshots are kept
        #[arg(long)]
        data: bool,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        on: OnNode,
        #[command(flatten)]
        format: Format,
    },
}

pub async fn run(globals: &Globals, command: Command) -> Result<ExitCode> {
    match command {
        Command::Migrate { service: None, from: Some(from), to, force, format, .. } => {
            empty(&globals.client()?, &Drain { node: from, to, force, keep_open: true }, format).await?
        }
        Command::Migrate { service, from, to, force, from_snapshot, format, .. } => {
            let service = service.ok_or_else(|| anyhow!("name a service, or give --all and --from"))?;
            let (migration, mut narrator) =
                (Migration { service, from, to, force, from_snapshot }, Narrator::new(format));
            change::conclude_as(
                &globals.client()?.migrate(&migration, |it| narrator.tell(it)).await?,
                format,
            )?
        }
        Command::Purge { service, data, dry_run, consent, on, format } => {
            let client = globals.client_on(on.node)?;
            let mut found = client.purge(service.as_ref(), data, true).await?;
            if !dry_run && !found.is_empty() {
                let names = Vec::from_iter(found.iter().map(|it| it.service.as_str())).join(", ");
                consent.obtain(&format!(
                    "forget {names}{}",
                    if data { ", and delete their data" } else { "" }
                ))?;
                // Only what was agreed to, whatever has been undeployed since.
                for agreed in std::mem::take(&mut found) {
                    found.extend(client.purge(Some(&agreed.service.parse()?), data, false).await?);
                }
            }
            show_purged(&found, data, dry_run, format)?
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn drain(client: &Client, node: &NodeName, format: Format) -> Result<()> {
    client.set_draining(node, true).await?;
    output::note(format_args!("{node} takes nothing new until `mcp node resume {node}`"));
    empty(client, &Drain::of(node.clone()), format).await
}

async fn empty(client: &Client, drain: &Drain, format: Format) -> Result<()> {
    let mut narrators = BTreeMap::new();
    let tell = |news: Emptying| match news {
        Emptying::Turn { service, number, of } => output::note(format_args!("{service} ({number} of {of})")),
        Emptying::Progress(operation) => narrators
            .entry(operation.id)
            .or_insert_with(|| Narrator::new(Format { json: true }))
            .tell(operation),
    };
    let (from, results) = (&drain.node, client.drain(drain, tell).await?);
    if format.json {
        let object = |it: &ServiceMove| json!({ "service": it.service, "node": or_null(&it.node), "error": or_null(&it.error) });
        output::json(&results.iter().map(object).collect::<Value>())?;
    } else if !results.is_empty() {
        let row = |it: &ServiceMove| {
            let is_removed = it.outcome() == Outcome::Ok && it.node.is_empty();
            let cause = if is_removed { "removed, as it has a copy on every node" } else { &it.error };
            [it.service.clone(), it.outcome().to_string(), or_dash(or_null(&it.node)), cause.into()]
        };
        output::table(["SERVICE", "RESULT", "NODE", "CAUSE"], results.iter().map(row))?;
    }
    let stuck = results.iter().filter(|it| it.outcome() != Outcome::Ok).count();
    ensure!(
        stuck == 0,
        "{stuck} of {} could not be moved off {from}; mend the cause and run this again",
        results.len()
    );
    output::note(format_args!("{from} has no services"));
    Ok(())
}

fn show_purged(purged: &[PurgedService], data: bool, dry_run: bool, format: Format) -> Result<()> {
    if format.json {
        let object = |it: &PurgedService| json!({ "service": it.service, "data_nodes": it.data_nodes, "error": or_null(&it.error) });
        output::json(&purged.iter().map(object).collect::<Value>())?;
    } else if purged.is_empty() {
        output::note("there is nothing to purge");
    }
    for it in purged.iter().filter(|it| !format.json && it.error.is_empty()) {
        let fate = match (it.data_nodes.join(", "), data, dry_run) {
            (nodes, ..) if nodes.is_empty() => "it has no data".into(),
            (nodes, false, _) => format!("its data stays on {nodes}"),
            (nodes, true, true) => format!("its data on {nodes} would be deleted"),
            (nodes, true, false) => format!("its data on {nodes} is deleted"),
        };
        output::line(format_args!(
            "{}: {}; {fate}",
            it.service,
            if dry_run { "would be forgotten" } else { "forgotten" }
        ))?;
    }
    let failures = Vec::from_iter(
        purged.iter().filter(|it| !it.error.is_empty()).map(|it| format!("{}: {}", it.service, it.error)),
    );
    ensure!(failures.is_empty(), "cannot purge {}", failures.join("; "));
    Ok(())
}
