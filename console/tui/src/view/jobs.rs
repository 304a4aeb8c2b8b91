//! A scheduled component's last and next run, in its row and its details.

use mcp_client::{
    format::span,
    model::jobs::{Scheduled, run_health, run_length},
};
use mcp_proto::v1::Run;

use super::sheet::Sheet;
use crate::{
    commands::Command,
    model::{Model, ServiceRow},
    theme::{Coloured, Role},
};

const RUNS_IN_DETAILS: usize = 3;

pub fn next(model: &Model, job: &Scheduled) -> String {
    match job.next_run() {
        Some(due) if due > model.master_now() => format!("next in {}", span(model.master_now(), due)),
        Some(_) => "overdue".into(),
        None => "no next run".into(),
    }
}

pub fn began(model: &Model, run: &Run) -> String {
    run.started_at.parse().map_or("-".into(), |time| model.local_time(time, "%b %d %H:%M"))
}

/// For each of the row's, as in `cleanup ✓ 3h ago, next in 21h`.
pub fn glances(model: &Model, row: &ServiceRow) -> Vec<(Role, String)> {
    let glance = |job: &Scheduled| {
        let whose =
            if row.component_names().len() > 1 { format!("{} ", job.component.name) } else { String::new() };
        let last = match job.job.runs.last() {
            Some(run) if run.is_under_way() => {
                format!("running for {}, ", run_length(run, model.master_now()))
            }
            Some(run) => format!("{} {} ago, ", run_health(run).tick(), model.age_of(&run.started_at)),
            None => String::new(),
        };
        (Role::Muted, format!("{whose}{last}{}", next(model, job)))
    };
    row.jobs().iter().map(glance).collect()
}

pub fn write(sheet: &mut Sheet, model: &Model, row: &ServiceRow) {
    for job in row.jobs() {
        sheet.heading(&format!("Runs of {}", job.component.name));
        sheet.field(
            "schedule",
            Role::Text,
            format!("{}, on {}; {}", job.schedule(), job.placement.node, next(model, &job)),
        );
        for run in job.job.runs.iter().rev().take(RUNS_IN_DETAILS) {
            let health = run_health(run);
            let lead = sheet.theme.span(health.role(), format!("{} {}  ", health.tick(), began(model, run)));
            let text = format!("{} · {}", run_length(run, model.master_now()), run.result());
            sheet.hanging(vec![lead], Role::Text, &text);
        }
        sheet.text(Role::Muted, &format!("{} lists them all.", model.settings.keymap.label(Command::Jobs)));
    }
}
