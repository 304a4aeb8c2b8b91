//! The top line: whose fleet this is, whether the picture is live, and what is wrong.

use mcp_client::format::{rate, span};
use mcp_proto::node::NodeStatus;
use ratatui::text::Span;

use super::{
    Layout,
    canvas::{Canvas, Spans, fit, padded, width_of},
    masters,
    sheet::Sheet,
};
use crate::{
    model::{Health, Link, Model},
    theme::{Coloured, Role},
};

/// Each level gives up more for a narrower screen.
const BREVITIES: std::ops::RangeInclusive<u8> = 0..=6;
const MOST_BANNER_LINES: usize = 2;

pub fn draw(canvas: &mut Canvas, model: &Model, layout: &Layout) {
    let fits =
        |(left, right): &(Spans, Spans)| width_of(left) + width_of(right) + 2 <= layout.header.width.into();
    let (left, right) = BREVITIES
        .map(|brevity| (identity(model, brevity), summary(model, brevity)))
        .find(fits)
        .unwrap_or_else(|| (identity(model, *BREVITIES.end()), Vec::new()));
    canvas.line(layout.header, left);
    canvas.line_at_right(padded(layout.header), right);
    canvas.lines(padded(layout.banner), banner(model));
}

/// Why the link is lost.
pub fn banner(model: &Model) -> Vec<Spans> {
    let mut sheet =
        Sheet { theme: &model.theme, width: model.size.width.saturating_sub(2).into(), lines: Vec::new() };
    if let Link::Lost { why, .. } = &model.link {
        sheet.hanging(vec![model.theme.span(Role::Bad, "✕ ")], Role::Bad, &format!("{why}; trying again"));
    }
    sheet.lines.truncate(MOST_BANNER_LINES);
    sheet.lines
}

/// In its colour, and cut to this width.
pub fn fleet_name(model: &Model, width: usize) -> Span<'static> {
    let name = model.theme.span(Role::Text, &model.settings.title).style(model.settings.title_style);
    fit(vec![name], width).pop().unwrap_or_default()
}

fn identity(model: &Model, brevity: u8) -> Spans {
    let (theme, config, fleet) = (&model.theme, &model.settings.config, &model.fleet);

    let caller = match brevity {
        _ if !model.has_fleet() => None,
        0 if !fleet.scope.is_empty() => {
            Some(format!("{} ({} of {})", fleet.caller, fleet.role, fleet.scope.join(", ")))
        }
        0 => Some(format!("{} ({})", fleet.caller, fleet.role)),
        1 | 2 => Some(fleet.caller.clone()),
        _ => None,
    };
    let link = match &model.link {
        Link::Connecting => theme.span(Role::Busy, "connecting"),
        Link::Live if !config.has_master() => theme.span(Role::Warning, "direct"),
        Link::Live => match &fleet.fallback {
            Some(address) if brevity < 4 => theme.span(Role::Warning, format!("live via {address}")),
            Some(_) => theme.span(Role::Warning, "fallback"),
            None => theme.span(Role::Good, "live"),
        },
        Link::Lost { since, .. } => theme.span(Role::Bad, format!("link lost {}", span(*since, model.now))),
    };
    let masters = &fleet.masters.masters;
    let leader = masters
        .iter()
        .find(|it| it.is_leader && masters.len() > 1 && model.link == Link::Live && brevity < 6);
    let parts = [
        Some(fleet_name(model, if brevity < 5 { usize::MAX } else { usize::from(model.size.width) / 3 })),
        caller.map(|caller| theme.span(Role::Text, caller)),
        model.is_readonly().then(|| theme.span(Role::Warning, if brevity < 3 { "read-only" } else { "ro" })),
        Some(link),
        leader.map(|it| theme.span(Role::Text, format!("{} leads", it.name))),
    ];
    let mut spans = Vec::from_iter((brevity < 4).then(|| theme.span(Role::Badge, " mcp ")));
    spans.push(theme.span(Role::Text, " "));
    spans.extend(parts.into_iter().flatten().flat_map(|part| [theme.span(Role::Muted, " · "), part]).skip(1));
    spans
}

fn summary(model: &Model, brevity: u8) -> Spans {
    if !model.has_fleet() {
        return Vec::new();
    }
    let (theme, fleet, tally) = (&model.theme, &model.fleet, &model.tally);
    let of = |well: usize, all: usize| {
        (format!("{well}/{all}"), if well < all { Health::Bad } else { Health::Good })
    };
    let healthy = fleet.nodes.values().filter(|node| node.status == NodeStatus::Healthy).count();
    let now = model.master_now();
    let expiry = tally.next_expiry.filter(|(_, health)| brevity < 3 || health.is_problem());
    let expiry =
        expiry.map(|(time, health)| (if time <= now { "expired".into() } else { span(now, time) }, health));
    let alerts =
        (fleet.alerts.len().to_string(), if fleet.alerts.is_empty() { Health::Good } else { Health::Bad });
    let requests = fleet.traffic.values().map(|it| it.requests_per_second).sum();
    let masters = &fleet.masters.masters;
    let able = of(masters.iter().filter(|it| masters::health(it) != Health::Bad).count(), masters.len());
    let figures = [
        (
            ["masters", "masters"],
            Some(able)
                .filter(|(_, health)| masters.len() > 1 && brevity < if health.is_problem() { 5 } else { 1 }),
        ),
        (
            ["nodes", "nodes"],
            Some(of(healthy, fleet.nodes.len())).filter(|_| brevity < 6 || fleet.alerts.is_empty()),
        ),
        (["services", "svc"], Some(of(tally.running, tally.meant_to_run))),
        (
            ["req/s", "req/s"],
            (!fleet.traffic.is_empty() && brevity < 3).then(|| (rate(requests), Health::Good)),
        ),
        (["next cert", "cert"], expiry.filter(|_| brevity < 5)),
        (["alerts", "alerts"], Some(alerts).filter(|(_, health)| brevity < 3 || health.is_problem())),
    ];
    let mut spans = Vec::new();
    for ([long, short], figure) in figures {
        let Some((figure, health)) = figure else { continue };
        let gap = " ".repeat(if brevity == 0 {
            3
        } else if brevity < 4 {
            2
        } else {
            1
        });
        spans.push(theme.span(Role::Muted, format!("{gap}{} ", if brevity < 2 { long } else { short })));
        spans.push(theme.span(if model.link == Link::Live { health.role() } else { Role::Muted }, figure));
    }
    spans
}
