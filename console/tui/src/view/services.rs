//! The Services pane.

use mcp_client::{
    format::{bytes, percent},
    model::state::describe_failure,
};
use mcp_proto::{
    names::{ServiceName, Target},
    v1::{ComponentState, Operation, Outcome},
};
use ratatui::layout::Rect;

use super::{
    backup,
    canvas::{Canvas, Spans},
    figures::{counted, or_dash, transfer},
    jobs,
    layout::rows_of,
    pane,
    table::{Column, Entry, Table},
    traffic,
};
use crate::{
    commands::Command,
    model::{Health, Model, Pane, Row, ServiceRow, Sort, State},
    theme::{Coloured, Role, Theme},
};

const READY: usize = 3;
const CPU: usize = 5;
const P95: usize = 9;

/// Of the pane, for the graph of requests and the long heading.
const ROOMY: u16 = 124;

fn columns(width: u16, has_traffic: bool, has_data: bool) -> [Column; 13] {
    [
        Column::words("SERVICE", 9, 8).sorted(Sort::Name),
        Column::words("NODE", 5, 6).sorted(Sort::Node),
        Column::words("STATE", 9, 10).sorted(Sort::State),
        Column::words("READY", 5, 5),
        Column::words("VERSION", 1, 7),
        Column::figures("CPU", 3, 4).sorted(Sort::Cpu),
        Column::figures("MEM", 4, 4).sorted(Sort::Memory),
        Column::figures("REQ/S", 6, 5).sorted(Sort::Requests).only_if(has_traffic),
        Column::figures("5XX", 7, 4).sorted(Sort::Errors).only_if(has_traffic),
        Column::figures("P95", 2, 5).sorted(Sort::Delay).only_if(has_traffic),
        Column::figures(if width < if has_traffic { 150 } else { 100 } { "RST" } else { "RESTARTS" }, 2, 3)
            .sorted(Sort::Restarts),
        Column::figures("UP", 2, 3).sorted(Sort::Uptime),
        Column::words("BACKUP", 3, 6).only_if(has_data),
    ]
}

/// How many have a problem and, of those that are scrolled or filtered out of view, which.
fn problems(model: &Model, area: Rect) -> String {
    let (list, troubled) = (model.list(Pane::Services), &model.tally.troubled);
    let in_view = &list.rows[list.in_view(rows_of(Pane::Services, area).height.into())];
    let is_hidden = |name: &&ServiceName| {
        !in_view.iter().any(|row| matches!(row, Row::Service(it) if it.service == **name))
    };
    let mut hidden = Vec::from_iter(troubled.iter().filter(is_hidden).take(4).map(ServiceName::as_str));
    hidden.iter_mut().skip(3).for_each(|fourth| *fourth = "…");
    let names = if hidden.is_empty() { String::new() } else { format!(" (unseen: {})", hidden.join(", ")) };
    format!(" · {}{names}", counted(troubled.len(), "problem"))
}

/// With its limit, if it has one.
pub fn memory(theme: &Theme, row: &ServiceRow) -> Spans {
    match (row.memory_bytes(), row.memory_limit_bytes()) {
        (Some(used), Some(limit)) => vec![
            theme.span(Health::of_share(used as f64 / limit as f64).text_role(), bytes(used)),
            theme.span(Role::Muted, format!("/{}", bytes(limit))),
        ],
        (used, _) => or_dash(theme, Role::Text, used.map(bytes)),
    }
}

pub fn draw(canvas: &mut Canvas, model: &Model, area: Rect) {
    let (theme, troubled, marked) = (&model.theme, model.tally.troubled.len(), model.marks.len());
    let about = [
        (troubled > 0).then(|| theme.span(Role::Warning, problems(model, area))),
        (marked > 0).then(|| theme.span(Role::Accent, format!(" · {marked} marked"))),
    ];
    pane::draw_frame(canvas, model, Pane::Services, area, about.into_iter().flatten().collect());
    if model.list(Pane::Services).rows.is_empty() {
        let (key, folder) = (model.settings.keymap.label(Command::New), model.settings.config.services_dir());
        let advice = format!(
            "No services yet. Press {key} to write one, or save a definition in {}.",
            folder.display()
        );
        return pane::draw_empty(canvas, model, Pane::Services, area, &advice);
    }
    let table = Table {
        pane: Pane::Services,
        columns: &columns(
            area.width,
            !model.fleet.traffic.is_empty(),
            model.fleet.services.values().any(|it| it.backup.is_some()),
        ),
        note: Column::words("NOTE", 5, 12),
    };
    let cut_note = table.draw(canvas, model, area, |row| {
        let Row::Service(target) = row else { return None };
        Some(entry(model, target, area.width))
    });
    // A comment is not worth repeating.
    let is_news = |row: ServiceRow| {
        matches!(row.state(), State::Changing(_))
            || !remarks(model, &row).is_empty()
            || !row.jobs().is_empty()
    };
    if matches!(model.list(Pane::Services).selected(), Some(Row::Service(it)) if is_news(model.service_row(it)))
    {
        canvas.caption(area, cut_note);
    }
}

fn name(model: &Model, row: &ServiceRow) -> Spans {
    let theme = &model.theme;
    let siblings = model.whole_service(row.name).component_names();
    match row.component {
        Some(component) => {
            let branch = if siblings.last() == Some(&component) { "└ " } else { "├ " };
            vec![theme.span(Role::Border, branch), theme.span(Role::Text, component.as_str())]
        }
        None => {
            let is_folded = siblings.len() > 1 && !model.expanded.contains(row.name);
            vec![
                theme.span(Role::Text, row.name.as_str()),
                theme.span(Role::Muted, if is_folded { " ▸" } else { "" }),
            ]
        }
    }
}

fn entry(model: &Model, target: &Target, width: u16) -> Entry {
    let (theme, row) = (&model.theme, model.service_row(target));
    let (state, health) = (row.state(), row.health());
    let ready_role = if state.health().is_problem() { Role::Warning } else { Role::Text };
    let restarts = row.restarts();
    let [requests, errors, delay] = traffic::cells(theme, row.own_traffic(), width >= ROOMY);
    Entry {
        health,
        is_marked: model.marks.contains(target),
        cells: vec![
            name(model, &row),
            or_dash(theme, Role::Text, Some(row.nodes())),
            vec![theme.span(state.health().role(), state.word())],
            or_dash(theme, ready_role, row.ready().map(|(running, all)| format!("{running}/{all}"))),
            or_dash(theme, Role::Text, row.version()),
            or_dash(theme, Role::Text, row.cpu_used().map(percent)),
            memory(theme, &row),
            requests,
            errors,
            delay,
            or_dash(
                theme,
                if restarts > Some(0) { Role::Warning } else { Role::Muted },
                restarts.map(|it| it.to_string()),
            ),
            or_dash(theme, Role::Text, row.started_at().map(|since| model.age(since))),
            backup::cell(model, row.deployed.filter(|_| row.component.is_none())),
        ],
        note: note(model, &row),
        spare_from: match state {
            State::Invalid | State::Changing(_) => Some(READY),
            State::NotDeployed | State::Unreachable | State::Removing => Some(CPU),
            State::NotRunning(_) | State::Degraded if health.is_problem() => {
                Some(if row.own_traffic().is_some() { P95 } else { CPU })
            }
            State::Failing => Some(P95),
            State::NotRunning(ComponentState::Waiting) => Some(CPU),
            State::Running | State::Partial | State::Degraded | State::Maintenance | State::NotRunning(_) => {
                None
            }
        },
    }
}

/// Each step by its name, whatever the number of components, and the detail of the one under way.
fn steps(theme: &Theme, operation: &Operation) -> Spans {
    let running = || operation.steps.iter().rev().filter(|step| step.outcome() == Outcome::Running);
    // The figures matter more than the steps that are done, and must not be pushed out of the row by them.
    if let Some(step) = running().find(|step| step.bytes_done > 0 || step.bytes_total > 0) {
        let name = theme.span(Role::Busy, format!("{}{} ", Health::Busy.tick(), step.name));
        return [vec![name], transfer(theme, step, 8), vec![theme.span(Role::Muted, &step.detail)]].concat();
    }
    // Copies are updated one at a time, and only the steps of the one in hand are news.
    let node = running().map(|step| &step.node).find(|node| !node.is_empty());
    let mut merged: Vec<(&str, Health)> = Vec::new();
    for step in operation.steps.iter().filter(|step| node.is_none_or(|node| step.node == *node)) {
        match merged.iter_mut().find(|(name, _)| *name == step.name) {
            Some((_, health)) => *health = (*health).max(step.outcome().into()),
            None => merged.push((&step.name, step.outcome().into())),
        }
    }
    let mut spans: Spans = merged
        .into_iter()
        .map(|(name, health)| theme.span(health.role(), format!("{}{name} ", health.tick())))
        .collect();
    spans.splice(..0, node.map(|node| theme.span(Role::Text, format!("{node}: "))));
    let under_way = running().find(|step| !step.detail.is_empty());
    spans.extend(under_way.map(|step| theme.span(Role::Text, &step.detail)));
    spans
}

/// All that is worth saying of it, the most pressing first.
pub fn remarks(model: &Model, row: &ServiceRow) -> Vec<(Role, String)> {
    let mut remarks = Vec::from_iter(row.own_traffic().and_then(describe_failure).map(|it| (Role::Bad, it)));
    for placement in row.placements() {
        let node = &placement.node;
        let seen = placement
            .seen_at
            .map_or_else(|| "not seen yet".into(), |time| format!("seen {} ago", model.age(time)));
        match (placement.stale, placement.removing) {
            (true, true) => remarks.push((Role::Warning, format!("removal waits for {node}, {seen}"))),
            (true, false) if row.is_replicated() => remarks.push((Role::Warning, format!("{node} {seen}"))),
            (true, false) => remarks.push((Role::Warning, seen)),
            (false, true) => remarks.push((Role::Busy, format!("removing from {node}"))),
            (false, false) => {}
        }
    }
    if let Some(component) = row.most_troubled() {
        let home =
            row.placements().iter().find(|it| it.components.iter().any(|it| std::ptr::eq(it, component)));
        let whose = match home.filter(|_| row.is_replicated()) {
            Some(home) => format!("{}@{}: ", component.name, home.node),
            None if row.components().nth(1).is_some() => format!("{}: ", component.name),
            None => String::new(),
        };
        let role = if row.health().is_problem() { row.health().role() } else { Role::Muted };
        remarks.push((role, format!("{whose}{}", component.detail)));
    }
    if row.component.is_some() {
        return remarks;
    }
    remarks
        .extend(row.failed_operation().map(|it| (Role::Bad, format!("{} failed: {}", it.kind(), it.error))));
    remarks.extend(row.mistake().map(|mistake| {
        (
            Role::Bad,
            format!(
                "{}{}",
                if row.deployed.is_some() { "invalid definition: " } else { "" },
                mistake.summary()
            ),
        )
    }));
    remarks.extend(row.has_drifted().then(|| (Role::Warning, "drifted: changed on its node".into())));
    remarks.extend(
        row.is_unmanaged().then(|| (Role::Warning, "unmanaged: the master has no record of it".into())),
    );
    if let secrets @ [_, ..] = row.outdated_secrets() {
        remarks.push((Role::Warning, format!("needs a deploy: {} changed", secrets.join(", "))));
    }
    remarks.extend(row.deployed.and_then(|it| it.trouble(None)).map(|it| (Role::Warning, it)));
    remarks.extend(model.forwards.get(row.name).into_iter().flatten().map(|it| (Role::Accent, it.clone())));
    remarks.extend(row.deployed.filter(|it| it.rolled_back).map(|_| (Role::Accent, "rolled back".into())));
    remarks.extend(row.is_edited().then(|| (Role::Accent, "changed since deployed".into())));
    remarks
}

fn note(model: &Model, row: &ServiceRow) -> Spans {
    let theme = &model.theme;
    if let Some(operation) = row.running_operation() {
        return steps(theme, operation);
    }
    let mut remarks = remarks(model, row);
    remarks.extend(jobs::glances(model, row));
    if remarks.is_empty() && row.component.is_none() {
        let is_new = row.comment().is_empty() && row.deployed.is_none();
        remarks.push((Role::Muted, if is_new { "new definition" } else { row.comment() }.into()));
    }
    let spans =
        remarks.into_iter().flat_map(|(role, text)| [theme.span(Role::Muted, " · "), theme.span(role, text)]);
    spans.skip(1).collect()
}
