//! Commands that only look: moving, focusing, marking, copying and asking why.

use jiff::Timestamp;
use mcp_proto::names::Target;

use super::{logs, timeline};
use crate::{
    commands::{Command, Motion, Scope},
    event::Effect,
    model::{Fetch, Health, Hidden, List, Model, Page, Pane, RequestLog, Row, Topic},
    view::{self, Layout},
};

const COLUMNS_A_STEP: isize = 16;

pub fn go(model: &mut Model, motion: Motion) {
    go_in(model, model.focus, motion);
}

pub fn go_in(model: &mut Model, pane: Pane, motion: Motion) {
    if model.scope() == Scope::Timeline {
        return timeline::go(model, motion);
    }
    let (height, hidden) = view::page_extent(model);
    if let Some(page) = &mut model.page {
        page.scroll = page.scroll.min(hidden).saturating_add_signed(motion.rows(height)).min(hidden);
    } else if pane == Pane::Logs {
        logs::scroll(model, motion);
    } else {
        let height = Layout::of(model).rows(pane).map_or(1, |rows| rows.height);
        model.list_mut(pane).step(motion.rows(height.into()));
    }
}

pub fn sideways(model: &mut Model, direction: isize) {
    match (&model.page, model.focus, model.current_target()) {
        (Some(Page { topic: Topic::Details(Row::Service(_)), .. }), _, Some(target)) => {
            let whole = model.whole_service(&target.service);
            let parts: Vec<_> =
                [None].into_iter().chain(whole.component_names().into_iter().map(Some)).collect();
            let here = parts.iter().position(|part| *part == target.component.as_ref()).unwrap_or(0);
            let component = parts[here.saturating_add_signed(direction).min(parts.len() - 1)].cloned();
            model.page = Some(Topic::Details(Row::Service(Target { component, ..target })).into());
        }
        (Some(Page { topic: Topic::Timeline(_), .. }), ..) => timeline::sideways(model, direction),
        (Some(Page { topic: Topic::Line, .. }), ..) => {
            logs::point_at_neighbour(model, direction < 0);
            model.page = Some(Topic::Line.into());
        }
        (None, Pane::Logs, _) => {
            model.logs.shift = model.logs.shift.saturating_add_signed(direction * COLUMNS_A_STEP)
        }
        (None, Pane::Services, Some(target)) if direction > 0 => drop(model.expanded.insert(target.service)),
        (None, Pane::Services, Some(Target { service, .. })) => {
            model.expanded.remove(&service);
            model.list_mut(Pane::Services).select(&Row::Service(service.into()));
        }
        _ => {}
    }
}

pub fn focus(model: &mut Model, pane: Pane) {
    (model.focus, model.page) = (pane, None);
    model.zoomed_from = model.zoomed_from.and(Some(pane));
}

pub fn turn(model: &mut Model, steps: usize) {
    focus(model, Pane::ALL[(model.focus as usize + steps) % Pane::ALL.len()]);
}

/// Undoes one thing, the one most in the way first.
pub fn back(model: &mut Model) {
    if model.page.take().is_some() || model.reports.pop_back().is_some() {
        return;
    }
    let pane = model.focus;
    if pane == Pane::Logs && !model.logs.pattern().is_empty() {
        logs::clear_search(model);
    } else if pane != Pane::Logs && !model.list(pane).filter.is_empty() {
        model.list_mut(pane).filter.clear();
    } else if let Some(earlier) = model.zoomed_from.take() {
        model.focus = earlier;
    } else if pane != Pane::Services {
        model.focus = Pane::Services;
    } else if !model.marks.is_empty() {
        model.marks.clear();
    } else {
        model.problems_only = false;
    }
    if model.focus != Pane::Logs {
        model.logs.follow();
    }
}

/// Selects the row, lifting whatever hides it.
pub fn reveal(model: &mut Model, pane: Pane, row: &Row) {
    if let Row::Service(Target { service, component: Some(_) }) = row {
        model.expanded.insert(service.clone());
    }
    model.refresh_rows();
    if !model.list_mut(pane).select(row) {
        model.list_mut(pane).filter.clear();
        model.problems_only = false;
        model.refresh_rows();
        model.list_mut(pane).select(row);
    }
}

pub fn sort(model: &mut Model, change: impl FnOnce(&mut List)) {
    change(model.list_mut(model.focus));
    model.refresh_rows();
    let list = model.list(model.focus);
    let request =
        format!("sorted by {}{}", list.sort().word(), if list.is_reversed { ", reversed" } else { "" });
    model.notify(Health::Idle, request);
}

pub fn mark(model: &mut Model) {
    if let (Pane::Services, None, Some(target)) = (model.focus, &model.page, model.current_target()) {
        if !model.marks.remove(&target) {
            model.marks.insert(target);
        }
        model.list_mut(Pane::Services).step(1);
    }
}

/// The current service, or a notice that there is none.
pub fn need_target(model: &mut Model) -> Option<Target> {
    let target = model.current_target();
    if target.is_none() {
        model.notify(Health::Warning, "select a service first");
    }
    target
}

/// What there is most to see of: a log line whole, a service's timeline, or else the details.
pub fn open(model: &mut Model) -> Option<Effect> {
    let has_past =
        |target: Target| model.service_row(&target).deployed.is_some() || model.focus == Pane::Events;
    match (model.topic(), model.focus) {
        (None, Pane::Logs) => {
            model.logs.pointed()?;
            model.logs.pause();
            model.page = Some(Topic::Line.into());
        }
        (Some(Topic::Line | Topic::Invite(..)), _) => {}
        (None, Pane::Services | Pane::Events) if model.current_target().is_some_and(has_past) => {
            return timeline::open(model);
        }
        _ => model.page = model.current_row().map(|row| Topic::Details(row).into()),
    }
    None
}

pub fn open_requests(model: &mut Model) {
    if let Some(Target { service, .. }) =
        need_target(model).filter(|_| !matches!(model.topic(), Some(Topic::Requests(_))))
    {
        // So that the watch begins afresh, with those that the proxies have kept.
        model.watched_requests = None;
        model.page = Some(Topic::Requests(Box::new(RequestLog::new(service))).into());
    }
}

/// In the timeline if that is open, else in the log.
pub fn go_to_time(model: &mut Model, time: Timestamp) {
    if model.scope() == Scope::Timeline {
        return timeline::go_to(model, time);
    }
    if model.scope() != Scope::Logs {
        open_logs(model);
    }
    model.logs.to_fetch = (model.scope() == Scope::Logs).then_some(Fetch::Around(time));
}

/// From the timeline, at its cursor.
pub fn open_logs(model: &mut Model) {
    let Some(target) = need_target(model) else { return };
    if !model.service_row(&target).exists() {
        let key = model.settings.keymap.label(Command::Timeline);
        return model.notify(
            Health::Idle,
            format!("{target} is not among the services; {key} shows what is kept of it"),
        );
    }
    model.logs.to_fetch =
        timeline::of(&mut model.page).and_then(|timeline| timeline.cursor).map(Fetch::Around);
    if model.focus != Pane::Services || model.page.is_some() {
        reveal(model, Pane::Services, &Row::Service(target));
    }
    model.zoomed_from = model.zoomed_from.or(Some(model.focus));
    (model.focus, model.page) = (Pane::Logs, None);
}

pub fn ask_why(model: &mut Model) -> Option<Effect> {
    let service = need_target(model)?.service;
    model.page = Some(Topic::Why(service.clone(), None).into());
    Some(Effect::Diagnose(service))
}

pub fn copy(model: &mut Model) -> Option<Effect> {
    if model.focus == Pane::Logs && model.page.is_none() {
        return logs::copy(model);
    }
    let whole = match model.topic() {
        Some(Topic::Invite(_, Hidden(command))) => Some(command.clone()),
        Some(Topic::Line) => {
            Some(Vec::from_iter(model.logs.pointed_whole().iter().map(|line| line.plain())).join("\n"))
        }
        _ => None,
    };
    if let Some(text) = whole {
        model.notify(Health::Good, "copied");
        return Some(Effect::Copy(text));
    }
    let row = model.current_row()?;
    let text = match &row {
        Row::Node(name) => name.to_string(),
        Row::Service(target) => target.to_string(),
        Row::Route(hostname, ..) => hostname.to_string(),
        Row::Alert { .. } => model.alert(&row)?.text.clone(),
        Row::Event(_) => model.event(&row)?.text.clone(),
    };
    Some(copied(model, &text))
}

pub fn copy_curl(model: &mut Model) -> Option<Effect> {
    let of_service =
        || model.routes_of(&model.current_target()?.service).max_by_key(|route| route.public).cloned();
    let route = model.current_row().and_then(|row| model.route(&row).cloned()).or_else(of_service);
    let Some(route) = route else {
        model.notify(Health::Warning, "select a route, or a service that has one");
        return None;
    };
    Some(copied(model, &route.curl_command(&model.settings.config)))
}

fn copied(model: &mut Model, text: &str) -> Effect {
    let text = mcp_proto::text::printable(text).into_owned();
    model.notify(Health::Good, format!("copied {text}"));
    Effect::Copy(text)
}

/// Of the selected service or, from another pane or a second time, of the whole fleet.
pub fn ask_audit(model: &mut Model) -> Effect {
    let is_open = matches!(model.page, Some(Page { topic: Topic::Audit(..), .. }));
    let service = match model.current_row() {
        Some(Row::Service(target)) if !is_open => Some(target.service),
        _ => None,
    };
    model.page = Some(Topic::Audit(service.clone(), None).into());
    Effect::ListAudit(service)
}
