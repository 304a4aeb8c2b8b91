//! Figures drawn small: sparklines, bars and graphs.

use mcp_client::format::bytes;
use mcp_proto::v1::Step;

use super::canvas::Spans;
use crate::theme::{Role, Theme};

const LEVELS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// What a column of this height shows in one row, counted from its foot.
pub fn level(share: f64, height: usize, row: usize) -> char {
    // Never quite full, so that it stands clear of the row above.
    let eighths = ((share * (height * 8 - 1) as f64).ceil() as usize).max(1);
    LEVELS[eighths.saturating_sub(row * 8).min(8)]
}

/// Rows from the top down, of the last `width` shares. The part not yet observed is a faint floor.
pub fn graph(theme: &Theme, shares: &[f64], width: usize, height: usize) -> Vec<Spans> {
    let shares = &shares[shares.len().saturating_sub(width)..];
    let row = |row: usize| {
        let unobserved = if row == 0 { "▁" } else { " " }.repeat(width - shares.len());
        vec![
            theme.span(Role::Border, unobserved),
            theme
                .span(Role::Accent, String::from_iter(shares.iter().map(|share| level(*share, height, row)))),
        ]
    };
    (0..height).rev().map(row).collect()
}

pub fn sparkline(theme: &Theme, shares: &[f64], width: usize) -> Spans {
    graph(theme, shares, width, 1).concat()
}

/// Only nothing at all is an empty bar.
pub fn bar(theme: &Theme, role: Role, share: f64, width: usize) -> Spans {
    let full = ((share * width as f64).ceil() as usize).min(width);
    vec![theme.span(role, "━".repeat(full)), theme.span(Role::Border, "┄".repeat(width - full))]
}

/// How far a step has got with its data, as in `━━┄┄ 12M/48M 6.0M/s`. Empty if it moves none.
pub fn transfer(theme: &Theme, step: &Step, bar_width: usize) -> Spans {
    let Step { bytes_done: done, bytes_total: total, bytes_per_second: rate, .. } = *step;
    let (mut spans, amount) = match (done, total) {
        (0, 0) => return Vec::new(),
        (_, 0) => (Vec::new(), bytes(done)),
        _ => (
            bar(theme, Role::Busy, done as f64 / total as f64, bar_width),
            format!(" {}/{}", bytes(done), bytes(total)),
        ),
    };
    spans.push(
        theme.span(Role::Text, if rate > 0 { format!("{amount} {}/s ", bytes(rate)) } else { amount + " " }),
    );
    spans
}

pub fn or_dash(theme: &Theme, role: Role, text: Option<impl AsRef<str>>) -> Spans {
    let text = text.filter(|text| !text.as_ref().is_empty());
    vec![text.map_or_else(|| theme.span(Role::Muted, "-"), |text| theme.span(role, text))]
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
