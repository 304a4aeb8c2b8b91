//! The timeline: graphs, the marks of events, and the log up to the cursor.

mod graphs;
mod story;

use jiff::{SignedDuration, Timestamp};
use mcp_client::format::span;
use ratatui::layout::Rect;

use super::{
    Layout,
    canvas::{Canvas, Spans, cells, fit, inside, padded, width_of},
};
use crate::{
    model::{Health, Model, Timeline, Topic, Window, severity_health},
    theme::{Coloured, Role},
};

/// Below this, the graphs have short names.
const ROOMY: u16 = 60;
/// As in `128M/128M`.
const VALUE_WIDTH: u16 = 10;

/// Where its parts go.
pub struct TimelineShape {
    area: Rect,
    label_width: u16,
    graph_height: u16,
    /// Their columns, and the row of marks below them.
    pub graphs: Rect,
    story: Rect,
}

impl TimelineShape {
    pub fn of(model: &Model) -> Self {
        let area = Layout::of(model).body;
        let (within, label_width) = (padded(inside(area)), if area.width < ROOMY { 4 } else { 9 });
        let count = match model.topic() {
            Some(Topic::Timeline(timeline)) => cells(graphs::kinds(model, timeline).len()),
            _ => 1,
        };
        let graph_height = (within.height / 2 / count).clamp(1, 4);
        let height = (count * graph_height + 1).min(within.height);
        let width = within.width.saturating_sub(label_width + VALUE_WIDTH);
        let graphs = Rect { x: within.x + label_width, width, height, ..within };
        let story =
            Rect { y: graphs.bottom() + 1, height: within.height.saturating_sub(height + 1), ..within };
        Self { area, label_width, graph_height, graphs, story }
    }

    pub fn columns(&self) -> usize {
        self.graphs.width.max(1).into()
    }

    /// How many lines of the log are above its first page.
    pub fn lines_hidden(&self, model: &Model) -> usize {
        let Some(Topic::Timeline(timeline)) = model.topic() else { return 0 };
        story::entries(model, timeline).len().saturating_sub(self.story.height.into())
    }
}

fn time(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap_or_default()
}

/// With the day, unless that is today.
fn moment(model: &Model, time: Timestamp, format: &str) -> String {
    let is_today = model.local_time(time, "%F") == model.local_time(model.master_now(), "%F");
    model.local_time(time, &format!("{}{format}", if is_today { "" } else { "%b %-d " }))
}

pub fn draw(canvas: &mut Canvas, model: &Model, timeline: &Timeline) {
    let (theme, shape, now) = (&model.theme, TimelineShape::of(model), model.master_now());
    let window = timeline.window(shape.columns(), now);
    let length =
        span(now, now.saturating_add(SignedDuration::from_secs(window.until - window.since)).unwrap_or(now));
    let title = vec![
        theme.span(Role::Focus, timeline.subject.to_string()),
        theme.span(
            Role::Muted,
            format!(" · {}{length} · ", if window.until > now.as_second() { "last " } else { "" }),
        ),
        timeline.cursor.map_or_else(
            || theme.span(Role::Good, "now"),
            |at| theme.span(Role::Accent, moment(model, at, "%T")),
        ),
    ];
    canvas.clear(shape.area);
    canvas.frame(shape.area, Role::Focus, title);
    let cursor = window.column_of(timeline.cursor.unwrap_or(now).as_second());
    graphs::draw(canvas, model, timeline, &shape, window, cursor.filter(|_| timeline.cursor.is_some()));
    if shape.story.is_empty() {
        return;
    }
    let marks = Rect {
        y: shape.graphs.bottom() - 1,
        height: 1,
        width: shape.graphs.width + VALUE_WIDTH,
        ..shape.graphs
    };
    draw_marks(canvas, model, timeline, window, marks);
    draw_axis(canvas, model, &shape, window, cursor);
    story::draw(canvas, model, timeline, shape.story);
    let problem = match &timeline.figures.answer {
        Some(Err(why)) => Some(why),
        answer => answer.iter().flatten().flat_map(|figures| figures.problems.values()).next(),
    };
    canvas.caption(
        shape.area,
        Vec::from_iter(problem.map(|why| theme.span(Role::Warning, format!("figures are missing: {why}")))),
    );
}

/// The gravest event of each column, with its words if the next leaves room for some.
fn draw_marks(canvas: &mut Canvas, model: &Model, timeline: &Timeline, window: Window, row: Rect) {
    let mut marks = std::collections::BTreeMap::new();
    for event in timeline.events(model) {
        let Some(column) = window.column_of(event.time.as_second()) else { continue };
        let mark = marks.entry(column).or_insert(event);
        if severity_health(event.severity) > severity_health(mark.severity) {
            *mark = event;
        }
    }
    let ends = marks.keys().skip(1).copied().chain([row.width.into()]);
    for ((column, event), end) in marks.iter().zip(ends) {
        let health = severity_health(event.severity);
        let role = if health == Health::Idle { Role::Accent } else { health.role() };
        let mut spans = vec![model.theme.span(role, health.glyph())];
        if let room @ 14.. = end.saturating_sub(*column) {
            spans.extend(fit(vec![model.theme.span(Role::Muted, format!(" {}", event.text))], room - 2));
        }
        canvas.line(
            Rect { x: row.x + cells(*column), width: row.width.saturating_sub(cells(*column)), ..row },
            spans,
        );
    }
}

/// The rule between the graphs and the log, with times along it and the cursor's place.
fn draw_axis(
    canvas: &mut Canvas,
    model: &Model,
    shape: &TimelineShape,
    window: Window,
    cursor: Option<usize>,
) {
    let (theme, y) = (&model.theme, shape.graphs.bottom());
    let row = Rect { y, height: 1, ..inside(shape.area) };
    canvas.line(row, vec![theme.span(Role::Border, "─".repeat(row.width.into()))]);
    let at = |column: usize, spans: Spans| {
        (Rect { x: shape.graphs.x + cells(column), width: cells(width_of(&spans)), ..row }, spans)
    };
    let round = [60, 300, 900, 1800, 3600, 10_800, 21_600, 43_200, 86_400, 172_800, 345_600];
    let every = round
        .into_iter()
        .find(|every| every / window.step >= if window.step < 300 { 10 } else { 15 })
        .unwrap_or(604_800);
    let offset = i64::from(model.settings.time_zone.to_offset(time(window.since)).seconds());
    let mut free_from = 0;
    for (column, second) in
        window.columns().enumerate().filter(|(_, second)| (second + offset).rem_euclid(every) < window.step)
    {
        let label = if every < 86_400 {
            moment(model, time(second), "%H:%M")
        } else {
            model.local_time(time(second), "%b %-d")
        };
        let (place, spans) = at(column, vec![theme.span(Role::Muted, format!("└{label} "))]);
        let is_under_cursor =
            cursor.is_some_and(|cursor| (column + 1..column + width_of(&spans) - 1).contains(&cursor));
        if place.x >= free_from && place.right() <= row.right() && !is_under_cursor {
            free_from = place.right();
            canvas.line(place, spans);
        }
    }
    if let Some((place, spans)) = cursor.map(|column| at(column, vec![theme.span(Role::Accent, "↑")])) {
        canvas.line(place, spans);
    }
}
