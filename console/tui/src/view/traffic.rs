//! A service's or a route's requests, errors and delay, as cells and in a line.

use mcp_client::format::{error_percent, millis, rate};
use mcp_proto::v1::Traffic;

use super::{
    canvas::Spans,
    figures::{or_dash, sparkline},
};
use crate::theme::{Role, Theme};

pub fn cells(theme: &Theme, traffic: Option<&Traffic>, has_room_for_trend: bool) -> [Spans; 3] {
    let Some(traffic) = traffic.filter(|it| it.error_share.is_some()) else {
        return [(); 3].map(|()| or_dash(theme, Role::Text, None::<&str>));
    };
    let most = traffic.trend.iter().copied().fold(1, u32::max);
    let shares = Vec::from_iter(traffic.trend.iter().map(|count| f64::from(*count) / f64::from(most)));
    let mut requests = if has_room_for_trend { sparkline(theme, &shares, 8) } else { Vec::new() };
    requests.push(theme.span(Role::Text, format!(" {:>4}", rate(traffic.requests_per_second))));
    let role = match traffic.error_share {
        _ if traffic.failing => Role::Bad,
        Some(0.0) | None => Role::Muted,
        Some(_) => Role::Warning,
    };
    [
        requests,
        or_dash(theme, role, traffic.error_share.map(error_percent)),
        or_dash(theme, Role::Text, traffic.p95_ms.map(millis)),
    ]
}

/// Empty if it has had no request lately.
pub fn summary(traffic: Option<&Traffic>) -> String {
    let line = |it: &Traffic| {
        Some(format!(
            "{} req/s · {} 5xx · p95 {}",
            rate(it.requests_per_second),
            error_percent(it.error_share?),
            millis(it.p95_ms?)
        ))
    };
    traffic.and_then(line).unwrap_or_default()
}
