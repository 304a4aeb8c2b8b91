//! The Edge routes pane.

use mcp_client::{actions::routes::Route, format::span, model::state::describe_failure};
use mcp_proto::{names::or_empty, node::CertificateSource};
use ratatui::layout::Rect;

use super::{
    canvas::{Canvas, Spans},
    figures::{bar, or_dash},
    pane,
    table::{Column, Entry, Table},
    traffic,
};
use crate::{
    model::{Model, Pane, Sort, expiry_health},
    theme::{Coloured, Role},
};

fn columns(has_traffic: bool) -> [Column; 7] {
    [
        Column::words("HOSTNAME", 9, 8).sorted(Sort::Name),
        Column::words("SERVICE", 1, 7),
        Column::words("EDGE", 2, 4).sorted(Sort::Node),
        Column::figures("REQ/S", 4, 5).only_if(has_traffic),
        Column::figures("5XX", 5, 4).only_if(has_traffic),
        Column::figures("P95", 3, 5).only_if(has_traffic),
        Column::words("EXPIRES", 8, 7).sorted(Sort::Expiry),
    ]
}

pub fn draw(canvas: &mut Canvas, model: &Model, area: Rect) {
    pane::draw_frame(canvas, model, Pane::Routes, area, Vec::new());
    let Some(selected) = model.list(Pane::Routes).selected() else {
        let advice = "Nothing is public. Give a route a hostname and public = true, and deploy.";
        return pane::draw_empty(canvas, model, Pane::Routes, area, advice);
    };
    let bar_width =
        usize::from(area.width / if model.fleet.traffic.is_empty() { 7 } else { 12 }).clamp(4, 16);
    let table = Table {
        pane: Pane::Routes,
        columns: &columns(!model.fleet.traffic.is_empty()),
        note: Column::words("", 0, 0),
    };
    table.draw(canvas, model, area, |row| Some(entry(model, model.route(row)?, bar_width, area.width)));
    let Some(route) = model.route(selected) else { return };
    let url = || vec![model.theme.span(Role::Accent, route.url())];
    canvas.caption(area, trouble(model, route).unwrap_or_else(url));
    if route.certificate_source() == Some(CertificateSource::BuiltIn) {
        let caveat = if area.width < 64 { "" } else { ": browsers won't trust it" };
        canvas.corner(area, vec![model.theme.span(Role::Muted, format!("{}{caveat}", issuer(route)))]);
    }
}

fn trouble(model: &Model, route: &Route) -> Option<Spans> {
    let failure = model.fleet.traffic_of(route).and_then(describe_failure);
    let (role, text) = match route {
        Route { stale: true, node, .. } => (Role::Warning, format!("{node} is unreachable")),
        Route { error, .. } if !error.is_empty() => (Role::Bad, error.clone()),
        _ if failure.is_some() => (Role::Bad, failure?),
        Route { renewal_error, .. } if !renewal_error.is_empty() => {
            (Role::Warning, format!("cannot renew: {renewal_error}"))
        }
        _ => return None,
    };
    Some(vec![model.theme.span(role, text)])
}

/// A bar of the certificate's life that is left, and that in words.
pub fn countdown(model: &Model, route: &Route, bar_width: usize) -> Spans {
    let (theme, now) = (&model.theme, model.master_now());
    let Some(certificate) = &route.certificate else {
        return match route.error.is_empty() {
            true => vec![theme.span(Role::Muted, "-")],
            false => vec![theme.span(Role::Bad, "not served")],
        };
    };
    if certificate.not_after <= now {
        return vec![theme.span(Role::Bad, "expired")];
    }
    let (left, health) = expiry_health(certificate, now);
    let mut spans = bar(theme, health.role(), left, bar_width);
    spans.push(theme.span(health.text_role(), format!(" {:>3}", span(now, certificate.not_after))));
    spans
}

fn entry(model: &Model, route: &Route, bar_width: usize, width: u16) -> Entry {
    let theme = &model.theme;
    let source = || if width < 90 { Vec::new() } else { vec![theme.span(Role::Muted, issuer(route))] };
    let [requests, errors, delay] = traffic::cells(theme, model.fleet.traffic_of(route), false);
    Entry {
        health: model.route_health(route),
        is_marked: false,
        cells: vec![
            vec![theme.span(Role::Text, route.label())],
            or_dash(theme, Role::Text, Some(or_empty(route.service.as_ref()))),
            vec![theme.span(Role::Muted, route.node.as_str())],
            requests,
            errors,
            delay,
            countdown(model, route, bar_width),
        ],
        note: trouble(model, route).unwrap_or_else(source),
        spare_from: None,
    }
}

pub fn issuer(route: &Route) -> &'static str {
    match route.certificate_source() {
        None => "no TLS",
        Some(CertificateSource::BuiltIn) => "built-in CA",
        Some(CertificateSource::Acme) => "ACME",
        Some(CertificateSource::File) => "from a file",
    }
}
