//! What led up to the cursor: log lines and events together, by time.

use jiff::Timestamp;
use mcp_client::{actions::history::Subject, model::fleet::Event};
use ratatui::layout::Rect;

use super::moment;
use crate::{
    model::{Health, LogLine, Model, Pattern, Timeline, severity_health},
    theme::{Coloured, Role},
    view::{
        canvas::{Canvas, Spans, width_of},
        events::{sentence, when},
        log_line::{Styled, window},
        sheet::Sheet,
    },
};

pub enum Entry<'a> {
    Line(&'a LogLine),
    Event(&'a Event),
}

impl Entry<'_> {
    fn time(&self) -> Timestamp {
        match self {
            Self::Line(line) => line.time,
            Self::Event(event) => event.time,
        }
    }
}

/// Oldest first.
pub fn entries<'a>(model: &'a Model, timeline: &'a Timeline) -> Vec<Entry<'a>> {
    let held = || timeline.log.value().into_iter().flat_map(|log| &log.lines);
    // Before the lines held there may be others, which events alone would seem to deny.
    let start =
        held().next().filter(|_| held().count() >= Timeline::LOG_LINES as usize).map(|line| line.time);
    let lines = held().filter(|line| !line.is_folded).map(Entry::Line);
    let events = timeline.events(model).filter(|event| Some(event.time) >= start).map(Entry::Event);
    let mut entries = Vec::from_iter(
        lines.chain(events).filter(|it| timeline.log_end().is_none_or(|end| it.time() <= end)),
    );
    entries.sort_by_key(Entry::time);
    entries
}

fn row(model: &Model, entry: &Entry, width: usize) -> Spans {
    let theme = &model.theme;
    let time = if width < 50 { when(model, entry.time()) } else { moment(model, entry.time(), "%T") };
    let mut spans = vec![theme.span(Role::Muted, time + " ")];
    match entry {
        Entry::Event(event) => {
            let health = severity_health(event.severity);
            let role = if health == Health::Idle { Role::Accent } else { health.role() };
            spans.push(theme.span(role, format!("{} {}", health.glyph(), sentence(event))));
        }
        Entry::Line(line) => {
            spans.push(if line.is_marker {
                theme.span(Role::Busy, "─── ")
            } else {
                theme.span(Role::Heading, format!("{} ", line.origin))
            });
            let (styled, room) = (
                Styled::new(theme, line, &Pattern::default(), false),
                width.saturating_sub(width_of(&spans)),
            );
            spans.extend(styled.last_row(theme, window(&styled.text, 0, room), room));
        }
    }
    spans
}

pub fn draw(canvas: &mut Canvas, model: &Model, timeline: &Timeline, area: Rect) {
    let entries = entries(model, timeline);
    let mut sheet = Sheet { theme: &model.theme, width: area.width.into(), lines: Vec::new() };
    match (&timeline.log.answer, &timeline.subject) {
        (Some(Err(why)), _) => sheet.text(Role::Warning, &format!("No log: {why}")),
        _ if !entries.is_empty() => {}
        (_, Subject::Node(_)) => sheet.text(Role::Muted, "No event up to here."),
        (Some(Ok(_)), _) => sheet.text(Role::Muted, "No line is kept up to here."),
        (None, _) => {}
    }
    let room = usize::from(area.height).saturating_sub(sheet.lines.len());
    let end = entries.len().saturating_sub(timeline.scroll).max(room.min(entries.len()));
    let rows =
        entries[end.saturating_sub(room)..end].iter().map(|entry| row(model, entry, area.width.into()));
    canvas.lines(area, rows.chain(sheet.lines));
}
