//! The details of a service, or of one of its components.

use mcp_client::{
    format::{bytes, percent},
    model::fleet::Component,
};
use mcp_proto::{
    names::or_empty,
    v1::{Operation, Outcome},
};

use super::{settings, write_history};
use crate::{
    commands::Command,
    model::{Health, Model, ServiceRow, State},
    theme::{Coloured, Role},
    view::{
        backup,
        figures::{counted, transfer},
        jobs, report,
        routes::countdown,
        services::remarks,
        sheet::Sheet,
        traffic,
    },
};

const MOST_SNAPSHOTS: usize = 5;

pub fn write(sheet: &mut Sheet, model: &Model, row: &ServiceRow) {
    let (theme, state) = (sheet.theme, row.state());
    let mut facts = Vec::from_iter((!row.placements().is_empty()).then(|| format!("on {}", row.nodes())));
    if let Some(service) = row.deployed.filter(|service| service.revision > 0) {
        facts.extend([format!("revision {}", service.revision), format!("{} tier", service.tier)]);
    }
    let lead =
        vec![theme.span(state.health().role(), format!("{} {} ", state.health().glyph(), state.word()))];
    sheet.hanging(lead, Role::Text, &facts.join(" · "));
    if !row.comment().is_empty() {
        sheet.text(Role::Muted, row.comment());
    }
    remarks(model, row).into_iter().for_each(|(role, text)| sheet.text(role, &text));
    sheet.field("traffic", Role::Text, traffic::summary(row.own_traffic()));
    for held in model.reports.iter().filter(|report| report.service.as_ref() == Some(row.name)) {
        sheet.gap();
        sheet.text(held.health.role(), &held.title);
        report::write(sheet, held);
    }

    // While it runs it is what the operator has come to see.
    let (under_way, ended) = (row.running_operation(), row.operation().filter(|it| !it.is_running()));
    under_way.inspect(|operation| write_operation(sheet, model, operation));
    if row.is_replicated() {
        for copy in row.copies() {
            write_components(sheet, model, &copy, &format!("On {}", copy.nodes()));
        }
    } else {
        write_components(sheet, model, row, "Components");
    }
    jobs::write(sheet, model, row);
    settings::write(sheet, model, row);
    for (index, route) in model.routes_of(row.name).enumerate() {
        if index == 0 {
            sheet.heading("Routes");
        }
        let health = model.route_health(route);
        let glyph = theme.span(health.role(), format!("{} ", health.glyph()));
        let place = theme.span(
            Role::Muted,
            format!(" {} {} ·", if route.public { "public, on" } else { "on" }, route.node),
        );
        let url = theme.span(if route.public { Role::Accent } else { Role::Text }, route.url());
        sheet.lines.push([vec![glyph, url, place], countdown(model, route, 0)].concat());
    }
    if row.component.is_none() {
        write_snapshots(sheet, model, row);
    }
    ended.inspect(|operation| write_operation(sheet, model, operation));
    write_definition(sheet, row);
    write_history(sheet, model, |event| event.service.as_ref() == Some(row.name));
}

fn write_snapshots(sheet: &mut Sheet, model: &Model, row: &ServiceRow) {
    let snapshot_list =
        model.snapshot_list.as_ref().filter(|snapshot_list| snapshot_list.service == *row.name);
    let Some(listed) = snapshot_list.and_then(|snapshot_list| snapshot_list.snapshots.as_ref()) else {
        if let Some(newest) = row.deployed.and_then(|service| service.snapshot_at) {
            sheet.heading("Snapshots");
            sheet.text(Role::Text, &format!("The newest is {} old.", model.age(newest)));
        }
        return;
    };
    sheet.heading("Snapshots");
    row.deployed
        .iter()
        .flat_map(|it| backup::facts(model, it))
        .for_each(|(role, fact)| sheet.text(role, &fact));
    let snapshots = match listed {
        Ok(snapshots) if snapshots.is_empty() => return sheet.text(Role::Muted, "None yet."),
        Ok(snapshots) => snapshots,
        Err(why) => return sheet.text(Role::Warning, why),
    };
    for snapshot in snapshots.iter().take(MOST_SNAPSHOTS) {
        let age = sheet.theme.span(Role::Text, format!("{:>3} ago  ", model.age_of(&snapshot.created_at)));
        let facts = format!("{} · {} · from {}", snapshot.id, bytes(snapshot.data_bytes), snapshot.node);
        sheet.hanging(vec![age], Role::Muted, &facts);
    }
    if snapshots.len() > MOST_SNAPSHOTS {
        sheet.text(Role::Muted, &format!("and {} older", snapshots.len() - MOST_SNAPSHOTS));
    }
}

fn write_components(sheet: &mut Sheet, model: &Model, row: &ServiceRow, heading: &str) {
    let (theme, names) = (sheet.theme, row.component_names());
    if let (Some(_), Some(component)) = (row.component, row.components().next()) {
        if row.copy.is_some() {
            sheet.heading(heading);
        } else {
            sheet.gap();
        }
        return write_component(sheet, model, row, component);
    }
    if !names.is_empty() {
        sheet.heading(heading);
    }
    if let (Some(heading), true) = (sheet.lines.last_mut(), names.len() > 1 && model.page.is_some()) {
        let key = model.settings.keymap.label(Command::Right);
        heading.push(theme.span(Role::Muted, format!("  {key} steps through them")));
    }
    let widest = names.iter().map(|name| name.as_str().len()).max().unwrap_or(0);
    for name in names {
        let part = ServiceRow { component: Some(name), ..*row };
        let state = part.observed_state();
        let facts = [
            Some(state.word()),
            part.components()
                .find(|_| state == State::Running)
                .and_then(health_check)
                .map(|(_, verdict)| verdict),
            part.started_at().map(|since| format!("up {}", model.age(since))),
            part.cpu_used().map(|used| format!("{} CPU", percent(used))),
            part.memory_bytes().map(bytes),
            part.restarts().filter(|count| *count > 0).map(|count| counted(count as usize, "restart")),
        ];
        let image = part.components().map(|it| &it.image).chain(part.defined().map(|it| &it.image)).next();
        let text =
            format!("{}\n{}", Vec::from_iter(facts.into_iter().flatten()).join(" · "), or_empty(image));
        let glyph = theme.span(state.health().role(), format!("{} ", state.health().glyph()));
        sheet.hanging(vec![glyph, theme.span(Role::Text, format!("{name:widest$}  "))], Role::Muted, &text);
    }
}

/// `None` if it has none, or none has been made yet.
fn health_check(component: &Component) -> Option<(Role, String)> {
    match component.unhealthy.as_str() {
        "" => component.healthy.then(|| (Role::Good, "healthy".into())),
        why => Some((Role::Bad, format!("unhealthy: {why}"))),
    }
}

fn write_component(sheet: &mut Sheet, model: &Model, row: &ServiceRow, component: &Component) {
    sheet.field(
        "runs",
        Role::Text,
        if component.image.is_empty() { "a host process" } else { &component.image },
    );
    if let Some((role, verdict)) = health_check(component) {
        sheet.field("check", role, verdict);
    }
    sheet.field("instance", Role::Text, &component.instance);
    sheet.field("started", Role::Text, or_empty(row.started_at().map(|since| super::moment(model, since))));
    sheet.field("restarts", Role::Text, or_empty(row.restarts()));
    sheet.field(
        "CPU",
        Role::Text,
        or_empty(row.cpu_used().map(|used| format!("{} of a core", percent(used)))),
    );
    sheet.field("memory", Role::Text, or_empty(row.memory_bytes().map(bytes)));
    sheet.field("wanted", Role::Text, if component.active { "running" } else { "stopped, by an operator" });
}

fn write_operation(sheet: &mut Sheet, model: &Model, operation: &Operation) {
    let theme = sheet.theme;
    sheet.heading(if operation.is_running() { "Under way" } else { "Last operation" });
    let health = Health::from(operation.outcome());
    let when =
        operation.started_at.parse().map(|time| format!(", {} ago", model.age(time))).unwrap_or_default();
    let caller = if operation.caller.is_empty() { &model.fleet.caller } else { &operation.caller };
    let summary = format!("{} {} by {caller}{when}", operation.kind(), operation.target());
    sheet.hanging(vec![theme.span(health.role(), format!("{} ", health.tick()))], Role::Text, &summary);
    for step in &operation.steps {
        let health = Health::from(step.outcome());
        let place = if step.node.is_empty() { String::new() } else { format!(" on {}", step.node) };
        let name = format!("{} {}", step.name, step.component).trim_end().to_owned() + &place + "  ";
        let mut lead =
            vec![theme.span(health.role(), format!("  {} ", health.tick())), theme.span(Role::Text, name)];
        if step.outcome() == Outcome::Running {
            lead.extend(transfer(theme, step, sheet.width / 4));
        }
        sheet.hanging(lead, if health.is_problem() { health.role() } else { Role::Muted }, &step.detail);
    }
    operation.last_lines.iter().for_each(|line| sheet.output(line));
}

fn write_definition(sheet: &mut Sheet, row: &ServiceRow) {
    if let Some(mistake) = row.mistake() {
        sheet.heading("Definition");
        sheet.located(Role::Bad, &mistake.to_string());
    } else if let Some(outline) = row.outline().filter(|outline| !outline.warnings.is_empty()) {
        sheet.heading("Definition");
        outline.warnings.iter().for_each(|warning| sheet.text(Role::Warning, warning));
    }
}
