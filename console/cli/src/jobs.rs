//! `jobs`.

use anyhow::Result;
use jiff::Timestamp;
use mcp_client::{
    Client,
    format::span,
    model::jobs::{Scheduled, run_length},
};
use mcp_proto::{
    names::ServiceName,
    v1::{Outcome, Run},
};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    listings::warn_of_nodes,
    output::{self, or_dash, or_null},
};

fn verdict(run: &Run) -> String {
    if run.outcome() == Outcome::Warning { "stopped".into() } else { run.outcome().to_string() }
}

fn object((service, it): &(&ServiceName, Scheduled)) -> Value {
    let run = |run: &Run| {
        json!({
            "number": run.number, "started_at": run.started_at, "finished_at": or_null(&run.finished_at),
            "exit_code": run.exit_code, "outcome": verdict(run), "error": or_null(&run.error),
            "due_at": or_null(&run.due_at), "caller": or_null(&run.caller), "node": run.node, "revision": run.revision,
        })
    };
    let missed = it
        .job
        .missed
        .as_ref()
        .map(|it| json!({ "count": it.count, "last_due_at": it.last_due_at, "why": it.why }));
    json!({
        "service": service, "component": it.component.name, "node": it.placement.node, "schedule": it.job.schedule,
        "timezone": or_null(&it.job.timezone).unwrap_or("UTC"), "state": it.placement.state_of(it.component).word(),
        "next_run": it.next_run(), "missed": missed, "runs": it.job.runs.iter().map(run).collect::<Value>(),
    })
}

fn summary((service, it): &(&ServiceName, Scheduled), now: Timestamp) -> [String; 8] {
    let last = it.job.last_ended();
    let ago =
        last.and_then(|run| run.started_at.parse().ok()).map(|began| format!("{} ago", span(began, now)));
    [
        format!("{service}/{}", it.component.name),
        it.placement.node.to_string(),
        it.schedule(),
        it.placement.state_of(it.component).word(),
        or_dash(
            it.next_run()
                .map(|due| if due > now { format!("in {}", span(now, due)) } else { "overdue".into() }),
        ),
        or_dash(ago),
        or_dash(last.map(verdict)),
        it.component.detail.clone(),
    ]
}

pub async fn list(client: &Client, only: Option<&ServiceName>, format: Format) -> Result<()> {
    let survey = client.survey().await?;
    only.map(|name| survey.require(name)).transpose()?;
    warn_of_nodes(&survey.fleet);
    let services = survey.fleet.services.values().filter(|it| only.is_none_or(|name| it.name == *name));
    let jobs = Vec::from_iter(services.flat_map(|it| it.jobs().into_iter().map(|job| (&it.name, job))));
    if format.json {
        return Ok(output::json(&jobs.iter().map(object).collect::<Value>())?);
    }
    if jobs.is_empty() {
        output::note("No component that is deployed has a `schedule`.");
        return Ok(());
    }
    let now = survey.fleet.master_time(Timestamp::now());
    let header = ["JOB", "NODE", "SCHEDULE", "STATE", "NEXT", "LAST", "RESULT", "NOTE"];
    output::table(header, jobs.iter().map(|job| summary(job, now)))?;
    for (service, it) in jobs.iter().filter(|(_, it)| only.is_some() && !it.job.runs.is_empty()) {
        output::heading(&format!("Runs of {service}/{}", it.component.name))?;
        let cells = |run: &Run| {
            let began = run.started_at.parse().map_or("-".into(), |it: Timestamp| format!("{it:.0}"));
            let by = or_null(&run.caller).unwrap_or("schedule").into();
            [
                run.number.to_string(),
                began,
                run_length(run, now),
                by,
                run.node.clone(),
                verdict(run),
                run.error.clone(),
            ]
        };
        output::table(
            ["RUN", "STARTED", "TOOK", "BY", "NODE", "RESULT", "NOTE"],
            it.job.runs.iter().map(cells),
        )?;
    }
    Ok(())
}
