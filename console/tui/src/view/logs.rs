//! The log pane.

use mcp_proto::v1::OperationKind;
use ratatui::{layout::Rect, text::Span};

use super::{
    Layout,
    canvas::{Canvas, Spans, cells, fit, inside, width_of},
    figures::counted,
    log_line::{Styled, breaks, reading, window},
    pane,
};
use crate::{
    commands::Command,
    model::{Link, LogLine, LogPane, Model, Pane, StreamState},
    theme::Role,
};

/// `03:12:07` and a space.
const TIME_WIDTH: usize = 9;
/// Told apart by colour as well as by name.
const ORIGIN_ROLES: [Role; 3] = [Role::Accent, Role::Heading, Role::Busy];

/// How the pane's room is divided.
#[derive(Clone, Copy)]
pub struct LogShape {
    pub rows: usize,
    time_width: usize,
    origin_width: usize,
    text_width: usize,
    wraps: bool,
    is_raw: bool,
}

impl LogShape {
    pub fn of(model: &Model) -> Self {
        Self::within(model, Layout::of(model).rows(Pane::Logs).unwrap_or_default())
    }

    fn within(model: &Model, area: Rect) -> Self {
        let (logs, width) = (&model.logs, usize::from(area.width.saturating_sub(2)));
        // On a phone every column counts, so the key shows the times instead of hiding them.
        let time_width = if logs.hides_times == (width < 50) { TIME_WIDTH } else { 0 };
        let origin_width =
            logs.origins.iter().map(|origin| origin.len()).fold(3, usize::max).min(width / 3) + 1;
        let text_width = width.saturating_sub(time_width + origin_width).max(1);
        Self {
            rows: area.height.into(),
            time_width,
            origin_width,
            text_width,
            wraps: logs.wraps,
            is_raw: logs.is_raw,
        }
    }

    pub fn height(&self, line: &LogLine) -> usize {
        if self.wraps { breaks(&reading(line, self.is_raw).0, self.text_width).count() } else { 1 }
    }

    /// From the bottom upwards, each with whether a search led to it.
    pub fn in_view(self, logs: &LogPane) -> impl Iterator<Item = (&LogLine, bool)> {
        let (lines, rows_below) = logs.upwards();
        let mut room = self.rows + rows_below;
        lines.take_while(move |(line, _)| {
            let has_room = room > 0;
            room = room.saturating_sub(self.height(line));
            has_room
        })
    }
}

pub fn draw(canvas: &mut Canvas, model: &Model, area: Rect) {
    pane::draw_frame(canvas, model, Pane::Logs, area, about(model));
    canvas.corner(area, modes(model));
    let (logs, place) = (&model.logs, inside(area));
    let shape = LogShape::within(model, place);
    let mut rows_below = logs.upwards().1;
    let mut rows: Vec<Spans> = Vec::new();
    for (line, is_found) in shape.in_view(logs) {
        let styled = Styled::new(&model.theme, line, logs.pattern(), logs.is_raw);
        let parts: Vec<_> = match shape.wraps {
            true => breaks(&styled.text, shape.text_width).collect(),
            false => vec![window(&styled.text, logs.shift, shape.text_width)],
        };
        let hidden = std::mem::take(&mut rows_below).min(parts.len() - 1);
        let last = parts.len() - 1;
        let room = shape.rows.saturating_sub(rows.len());
        for (index, part) in parts.into_iter().enumerate().rev().skip(hidden).take(room) {
            let lead = match index {
                0 => lead(model, shape, line, is_found),
                _ => vec![Span::raw(" ".repeat(1 + shape.time_width + shape.origin_width))],
            };
            let text = if index == last {
                styled.last_row(&model.theme, part, shape.text_width)
            } else {
                styled.row(part)
            };
            rows.push([lead, text].concat());
        }
    }
    if rows.is_empty() {
        return pane::draw_message(canvas, model, area, &why_empty(model));
    }
    canvas.lines(Rect { height: cells(rows.len()), ..place }, rows.into_iter().rev());
}

fn lead(model: &Model, shape: LogShape, line: &LogLine, is_found: bool) -> Spans {
    let theme = &model.theme;
    let mut spans = vec![theme.span(Role::Accent, if is_found { "▶" } else { " " })];
    if shape.time_width > 0 {
        spans.push(theme.span(Role::Muted, model.local_time(line.time, "%T ")));
    }
    let turn = model.logs.origins.iter().position(|origin| *origin == line.origin).unwrap_or(0);
    let origin = match line.is_marker {
        true => theme.span(Role::Busy, "─".repeat(shape.origin_width - 1)),
        false => theme.span(ORIGIN_ROLES[turn % ORIGIN_ROLES.len()], &line.origin),
    };
    let origin = fit(vec![origin], shape.origin_width - 1);
    let padding = Span::raw(" ".repeat(shape.origin_width.saturating_sub(width_of(&origin))));
    [spans, origin, vec![padding]].concat()
}

/// Whose logs these are, and whether they are flowing.
fn about(model: &Model) -> Spans {
    let (theme, logs) = (&model.theme, &model.logs);
    let whose = match Vec::from_iter(logs.streams.keys()).as_slice() {
        [] => return Vec::new(),
        [one] => one.to_string(),
        [one, two] => format!("{one}, {two}"),
        many => counted(many.len(), "service"),
    };
    let any = |is_so: fn(&StreamState) -> bool| logs.streams.values().any(|stream| is_so(&stream.state));
    let state = match logs.new_while_paused() {
        _ if logs.fetching.is_some() => Some((Role::Busy, "reading what is kept".into())),
        Some(_) if logs.is_detached() => {
            logs.pointed().map(|(_, line)| (Role::Warning, model.local_time(line.time, "at %b %-d %T")))
        }
        Some(new) => Some((Role::Warning, format!("paused, {new} new"))),
        None if model.link != Link::Live => None,
        None if any(|state| matches!(state, StreamState::Live(_))) => Some((Role::Good, "following".into())),
        None if any(|state| matches!(state, StreamState::Opening(_))) => {
            Some((Role::Muted, "connecting".into()))
        }
        None => (!logs.is_empty()).then(|| (Role::Muted, "ended".into())),
    };
    let mut spans = vec![theme.span(Role::Heading, format!(": {whose}"))];
    spans.extend(
        state.into_iter().flat_map(|(role, text)| [theme.span(Role::Muted, " · "), theme.span(role, text)]),
    );
    if !logs.pattern().is_empty() {
        let sign = if logs.only_matching { '&' } else { '/' };
        spans.push(theme.span(Role::Accent, format!(" {sign}{}", logs.pattern().text)));
        spans.push(theme.span(Role::Muted, format!(" ({})", counted(logs.matches(), "line"))));
    }
    spans
}

/// The way to the events where they have no place of their own, and how lines are laid out.
fn modes(model: &Model) -> Spans {
    let (theme, logs) = (&model.theme, &model.logs);
    if logs.wraps || logs.is_raw {
        let modes = [logs.is_raw.then_some("raw"), logs.wraps.then_some("wrapped")];
        return vec![theme.span(Role::Muted, Vec::from_iter(modes.into_iter().flatten()).join(", "))];
    }
    if logs.shift > 0 {
        return vec![theme.span(Role::Muted, format!("from column {}", logs.shift + 1))];
    }
    if Layout::of(model).rows(Pane::Events).is_some() {
        return Vec::new();
    }
    let key = model.settings.keymap.label(Command::Focus(Pane::Events));
    vec![theme.span(Role::Accent, key), theme.span(Role::Muted, " Events")]
}

fn why_empty(model: &Model) -> String {
    let Some((target, stream)) = model.logs.streams.first_key_value() else {
        return "The selected service's logs appear here.".into();
    };
    match &stream.state {
        _ if !model.logs.is_empty() => "No line matches.".into(),
        StreamState::Live(_) if model.logs.filter.iter().any(|it| !it.is_empty()) => {
            "No line matches, in all that is kept.".into()
        }
        _ if model.service_row(target).deployed.is_none() => {
            let key = model.settings.keymap.label(Command::Operate(OperationKind::Deploy));
            format!("{target} is not deployed. Press {key} to deploy it, and its logs will follow.")
        }
        _ if model.link != Link::Live => "Waiting for the master.".into(),
        StreamState::Live(_) => format!("Connected. {target} is quiet: it has written nothing yet."),
        StreamState::Ended { why: Some(why), .. } => format!("No logs: {why}"),
        StreamState::Waiting | StreamState::Opening(_) | StreamState::Ended { why: None, .. } => {
            String::new()
        }
    }
}
