//! The Events pane: what is wrong now, then what has happened, from the newest back.

use jiff::Timestamp;
use mcp_client::model::fleet::Event;
use ratatui::layout::Rect;

use super::{
    canvas::{Canvas, Spans, width_of},
    figures::counted,
    layout::rows_of,
    pane,
    table::draw_gutter,
};
use crate::{
    model::{Health, Link, Model, Pane, Row, severity_health},
    theme::Role,
};

pub fn draw(canvas: &mut Canvas, model: &Model, area: Rect) {
    let alerts = model.fleet.alerts.len();
    let about = (alerts > 0).then(|| model.theme.span(Role::Bad, format!(" · {}", counted(alerts, "alert"))));
    pane::draw_frame(canvas, model, Pane::Events, area, Vec::from_iter(about));
    let (list, rows) = (model.list(Pane::Events), rows_of(Pane::Events, area));
    if list.rows.is_empty() {
        return match &model.events_error {
            Some(why) if model.events.is_empty() && model.link == Link::Live => {
                pane::draw_message(canvas, model, area, &format!("No events: {why}"))
            }
            _ => pane::draw_empty(canvas, model, Pane::Events, area, "Nothing has happened yet."),
        };
    }
    pane::draw_position(canvas, model, Pane::Events, area, rows.height);
    for (place, index) in rows.rows().zip(list.in_view(rows.height.into())) {
        let Some((health, lead, text)) = entry(model, &list.rows[index]) else { continue };
        let is_selected = index == list.cursor;
        if is_selected
            && model.focus == Pane::Events
            && width_of(&lead) + width_of(&text) > place.width.into()
        {
            canvas.caption(area, text.clone());
        }
        canvas.line(place, [lead, text].concat());
        draw_gutter(canvas, model, Pane::Events, place, health, is_selected, false);
    }
}

/// The time of day or, for another day, the date.
pub fn when(model: &Model, time: Timestamp) -> String {
    let is_today = model.local_time(time, "%F") == model.local_time(model.master_now(), "%F");
    format!("{:8}", model.local_time(time, if is_today { "%T" } else { "%b %e" }))
}

pub fn sentence(event: &Event) -> String {
    if event.text.contains(&event.caller) {
        event.text.clone()
    } else {
        format!("{} ({})", event.text, event.caller)
    }
}

fn entry(model: &Model, row: &Row) -> Option<(Health, Spans, Spans)> {
    let theme = &model.theme;
    if let Some(alert) = model.alert(row) {
        let age = alert.since.map_or_else(|| "now".into(), |since| format!("for {}", model.age(since)));
        let lead = vec![theme.span(Role::Bad, format!("   {age:8} "))];
        let silenced = alert.silenced_until.map(|_| theme.span(Role::Muted, "silenced: "));
        return Some((
            Health::Bad,
            lead,
            silenced.into_iter().chain([theme.span(Role::Bad, &alert.text)]).collect(),
        ));
    }
    let event = model.event(row)?;
    let health = severity_health(event.severity);
    let lead = vec![theme.span(Role::Muted, format!("   {} ", when(model, event.time)))];
    // It is past, so only its sign is coloured, and the alerts stand out.
    Some((health, lead, vec![theme.span(Role::Text, sentence(event))]))
}
