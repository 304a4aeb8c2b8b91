//! The page of a service's requests: the paths that fail most, then each request, from the newest back.

use jiff::Timestamp;
use mcp_client::format::{bytes, millis};
use mcp_proto::v1::ServedRequest;
use ratatui::text::Span;

use super::{
    canvas::{Spans, fit, width_of},
    events::when,
    sheet::Sheet,
    traffic,
};
use crate::{
    model::{Model, RequestLog},
    theme::Role,
};

const MOST_PATHS: usize = 5;
/// From here a row has the size and the client too, and from the second, the hostname.
const ROOMY: usize = 72;
const WIDE: usize = 130;

fn time_of(request: &ServedRequest) -> Timestamp {
    Timestamp::from_microsecond(request.unix_micros).unwrap_or_default()
}

fn status(model: &Model, request: &ServedRequest) -> Span<'static> {
    let role = match request.status {
        500.. => Role::Bad,
        400.. => Role::Warning,
        _ => Role::Good,
    };
    model.theme.span(role, format!("{} ", request.status))
}

fn row(model: &Model, request: &ServedRequest, width: usize) -> Spans {
    let theme = &model.theme;
    let mut spans = vec![
        theme.span(Role::Muted, format!("{} ", when(model, time_of(request)))),
        status(model, request),
        theme.span(Role::Text, format!("{:>5} ", millis(request.duration_micros as f64 / 1000.0))),
    ];
    spans
        .extend((width >= ROOMY).then(|| {
            theme.span(Role::Muted, format!("{:>5}  {:15} ", bytes(request.bytes), request.client))
        }));
    spans.push(theme.span(Role::Text, format!("{:4} ", request.method)));
    spans.extend((width >= WIDE).then(|| theme.span(Role::Muted, &request.host)));
    spans.push(theme.span(Role::Text, &request.path));
    spans
}

pub fn write(sheet: &mut Sheet, model: &Model, log: &RequestLog) -> String {
    let (theme, row_traffic) = (&model.theme, model.whole_service(&log.service).traffic);
    let summary = traffic::summary(row_traffic);
    if !summary.is_empty() {
        sheet.text(if row_traffic.is_some_and(|it| it.failing) { Role::Bad } else { Role::Text }, &summary);
    }
    log.problems
        .iter()
        .flatten()
        .for_each(|why| sheet.text(Role::Warning, &format!("Some are missing: {why}")));
    if let Some(oldest) = log.failed.first() {
        sheet.heading(&format!(
            "Failing most, of {} since {}",
            log.failed.len(),
            when(model, time_of(oldest)).trim_end()
        ));
    }
    for (count, latest) in log.failing_paths().into_iter().take(MOST_PATHS) {
        let mut line = vec![theme.span(Role::Text, format!("{count:>8} ")), status(model, latest)];
        let age = theme.span(Role::Muted, format!("  {} ago", model.age(time_of(latest))));
        let room = sheet.width.saturating_sub(width_of(&line) + age.width());
        line.extend(fit(vec![theme.span(Role::Text, format!("{} {}", latest.method, latest.path))], room));
        sheet.lines.push([line, vec![age]].concat());
    }
    let shown = if log.only_failed { &log.failed } else { &log.all };
    sheet.gap();
    match (&log.problems, shown.is_empty()) {
        (None, _) => sheet.text(Role::Busy, "◐ Asking the proxies…"),
        (_, true) if log.only_failed => sheet.text(Role::Muted, "None has failed."),
        (_, true) => sheet
            .text(Role::Muted, "None yet. Requests to a route with mode = \"l7\" appear here as they end."),
        (_, false) => {
            let more = if sheet.width >= ROOMY { " SIZE  CLIENT          " } else { "" };
            sheet.lines.push(vec![theme.span(Role::Muted, format!("TIME   STATUS TOOK {more}REQUEST"))]);
        }
    }
    let width = sheet.width;
    sheet.lines.extend(shown.iter().rev().map(|request| row(model, request, width)));
    let state = if model.page.as_ref().is_some_and(|page| page.scroll > 0) { "paused" } else { "live" };
    format!("Requests to {} · {state}{}", log.service, if log.only_failed { " · 5xx only" } else { "" })
}
