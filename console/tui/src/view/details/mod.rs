//! All that is known of one row.

mod node;
mod route;
mod service;
mod settings;

use mcp_client::model::fleet::{Alert, Event};
use mcp_proto::names::or_empty;

use super::{
    events::{sentence, when},
    sheet::Sheet,
};
use crate::{
    model::{Model, Row, severity_health},
    theme::{Coloured, Role},
};

const MOST_EVENTS: usize = 12;
const MOMENT: &str = "%F %T";

/// Returns the title.
pub fn write(sheet: &mut Sheet, model: &Model, row: &Row) -> String {
    let (title, written) = match row {
        Row::Service(target) => {
            let kind = if target.component.is_some() { "Component" } else { "Service" };
            let row = Some(model.service_row(target)).filter(|row| row.exists());
            (format!("{kind} {target}"), row.map(|row| service::write(sheet, model, &row)))
        }
        Row::Node(name) => {
            (format!("Node {name}"), model.fleet.nodes.get(name).map(|it| node::write(sheet, model, it)))
        }
        Row::Route(.., label) => {
            (format!("Route {label}"), model.route(row).map(|it| route::write(sheet, model, it)))
        }
        Row::Alert { .. } => ("Alert".into(), model.alert(row).map(|alert| write_alert(sheet, model, alert))),
        Row::Event(_) => ("Event".into(), model.event(row).map(|event| write_event(sheet, model, event))),
    };
    if written.is_none() {
        sheet.text(Role::Muted, "It is gone.");
    }
    title
}

fn moment(model: &Model, time: jiff::Timestamp) -> String {
    format!("{} ({} ago)", model.local_time(time, MOMENT), model.age(time))
}

fn write_alert(sheet: &mut Sheet, model: &Model, alert: &Alert) {
    sheet.text(Role::Bad, &alert.text);
    sheet.gap();
    sheet.field("kind", Role::Text, &alert.kind);
    sheet.field("since", Role::Text, or_empty(alert.since.map(|since| moment(model, since))));
    let until = alert.silenced_until.map(|until| format!("until {}", model.local_time(until, MOMENT)));
    sheet.field("silenced", Role::Warning, or_empty(until));
    sheet.field("service", Role::Text, or_empty(alert.service.as_ref()));
    sheet.field("node", Role::Text, or_empty(alert.node.as_ref()));
}

fn write_event(sheet: &mut Sheet, model: &Model, event: &Event) {
    sheet.text(severity_health(event.severity).text_role(), &event.text);
    sheet.gap();
    sheet.field("kind", Role::Text, &event.kind);
    sheet.field("time", Role::Text, moment(model, event.time));
    sheet.field("by", Role::Text, &event.caller);
    sheet.field("service", Role::Text, or_empty(event.service.as_ref()));
    sheet.field("node", Role::Text, or_empty(event.node.as_ref()));
}

fn write_history(sheet: &mut Sheet, model: &Model, is_about_it: impl Fn(&Event) -> bool) {
    for (index, event) in
        model.events.iter().rev().filter(|event| is_about_it(event)).take(MOST_EVENTS).enumerate()
    {
        if index == 0 {
            sheet.heading("History");
        }
        let lead = vec![sheet.theme.span(Role::Muted, format!("{} ", when(model, event.time)))];
        sheet.hanging(lead, severity_health(event.severity).text_role(), &sentence(event));
    }
}
