//! `sync`.

use std::{cell::RefCell, collections::BTreeMap};

use anyhow::{Result, ensure};
use mcp_client::actions::sync::{Item, News, Options, SyncPlan, Verdict};
use mcp_proto::{
    names::ServiceName,
    v1::{Operation, OperationKind, Outcome},
};
use serde::Serialize;
use serde_json::Value;

use crate::{
    Globals,
    arguments::{Format, OnNode},
    change,
    listings::warn_of_nodes,
    members::Consent,
    output::{self, or_null},
    progress,
};

#[derive(clap::Args)]
pub struct SyncArguments {
    /// Say what would be done, and do nothing
    #[arg(long)]
    dry_run: bool,
    /// Undeploy services that have no file. Their data is kept
    #[arg(long)]
    prune: bool,
    /// Also overrule rollbacks, undeploys, stopped components and changes made with --direct
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    on: OnNode,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Row {
    service: ServiceName,
    action: Option<String>,
    result: &'static str,
    reason: Option<String>,
    error: Option<String>,
    operation: Option<Value>,
}

impl From<&Item> for Row {
    fn from(Item { service, verdict, reason }: &Item) -> Self {
        let (action, result) = match verdict {
            Verdict::Change(kind) => (Some(kind.to_string()), "planned"),
            Verdict::Unchanged => (None, "unchanged"),
            Verdict::Skipped => (None, "skipped"),
            Verdict::Invalid => (None, "invalid"),
        };
        let reason = or_null(reason).map(Into::into);
        Self { service: service.clone(), action, result, reason, error: None, operation: None }
    }
}

/// Prints each service's line when its fate is known, above those still under way.
struct Report {
    format: Format,
    name_width: usize,
    rows: BTreeMap<ServiceName, Row>,
    under_way: BTreeMap<ServiceName, String>,
}

const QUEUED: &str = "queued";

fn activity(operation: &Operation) -> String {
    let running = || operation.steps.iter().filter(|step| step.outcome() == Outcome::Running);
    match running().next_back() {
        _ if running().any(|step| step.name == "queue") => QUEUED.into(),
        Some(step) => change::activity(step),
        None => operation.kind().to_string(),
    }
}

impl Report {
    /// A failure to print must not stop a sync half way.
    fn settle(&mut self, row: Row) {
        if !self.format.json {
            let (name, action) = (format!("{:1$}  ", row.service, self.name_width), row.action.as_deref());
            let rest = format!("{:8}  {}", action.unwrap_or("-"), row.reason.as_deref().unwrap_or_default());
            let _ = output::verdict(name, &format!("{:9}", row.result), format!("  {rest}").trim_end());
        }
        self.rows.insert(row.service.clone(), row);
    }

    fn hear(&mut self, item: &Item, news: News) {
        let service = &item.service;
        match news {
            News::Progress(operation) => {
                let now = activity(operation);
                let was = self.under_way.insert(service.clone(), now.clone());
                if now == QUEUED && was != Some(now) && !progress::is_live() {
                    output::note(format_args!("  {service}: {QUEUED}"));
                }
            }
            News::Ended(ending) => {
                self.under_way.remove(service);
                let error = match ending {
                    Ok(operation) => change::conclude(operation).err().map(|error| error.to_string()),
                    Err(error) => Some(error.to_string()),
                };
                let (result, operation) =
                    (if error.is_some() { "failed" } else { "ok" }, ending.as_ref().ok());
                let row = Row {
                    result,
                    error: error.clone(),
                    operation: operation.map(change::object),
                    ..item.into()
                };
                self.settle(row);
                let steps = operation.into_iter().flat_map(|operation| &operation.steps);
                for step in steps.filter(|step| step.outcome() == Outcome::Warning) {
                    output::note(format_args!("warning: {service}: {}", step.result_and_warning().1));
                }
                error.inspect(|error| output::note(format_args!("  {service}: {error}")));
            }
        }
        let width = self.name_width;
        progress::show(self.under_way.iter().map(|(name, doing)| format!("{name:width$}  {doing} ...")));
    }
}

pub async fn run(globals: &Globals, arguments: SyncArguments) -> Result<()> {
    let SyncArguments { dry_run, prune, force, consent, on, format } = arguments;
    let client = globals.client_on(on.node)?;
    let SyncPlan { survey, items, prune_refusal } = client.plan_sync(Options { prune, force }).await?;
    warn_of_nodes(&survey.fleet);
    let problems = Vec::from_iter(survey.folder.problems());
    problems.iter().for_each(|problem| output::note(format_args!("warning: {problem}")));
    if survey.folder.definitions.is_empty() && problems.is_empty() && !prune {
        output::note(format_args!("warning: there is no definition in {}", survey.folder.path.display()));
    }

    let removed = items.iter().filter(|item| item.verdict == Verdict::Change(OperationKind::Undeploy));
    let removed = Vec::from_iter(removed.map(|item| item.service.as_str()));
    if !dry_run && !removed.is_empty() {
        consent.obtain(&format!("undeploy {}", removed.join(", ")))?;
    }

    let name_width = items.iter().map(|item| item.service.as_str().len()).max().unwrap_or(0);
    let mut report = Report { format, name_width, rows: BTreeMap::new(), under_way: BTreeMap::new() };
    let settled = items.iter().filter(|item| dry_run || !matches!(item.verdict, Verdict::Change(_)));
    settled.for_each(|item| report.settle(item.into()));
    let report = RefCell::new(report);
    if !dry_run {
        client.sync(&items, |item, news| report.borrow_mut().hear(item, news)).await;
    }

    let rows = Vec::from_iter(report.into_inner().rows.into_values());
    let printed = if format.json { output::json(&rows) } else { Ok(()) };
    let failed =
        Vec::from_iter(rows.iter().filter(|row| row.error.is_some()).map(|row| row.service.as_str()));
    let faults = [
        (!failed.is_empty()).then(|| format!("cannot sync {}", failed.join(", "))),
        match prune_refusal {
            Some(why) => Some(format!("nothing is pruned, since {why}")),
            None => (!problems.is_empty())
                .then(|| format!("not all of {} is valid", survey.folder.path.display())),
        },
    ];
    let faults = Vec::from_iter(faults.into_iter().flatten());
    ensure!(faults.is_empty(), faults.join("; "));
    Ok(printed?)
}
