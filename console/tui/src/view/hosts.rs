//! The line that stands for Nodes and Edge routes on a short screen, while all of them are well.

use ratatui::layout::Rect;

use super::canvas::{Canvas, padded};
use crate::{
    commands::Command,
    model::{Model, Pane},
    theme::Role,
};

pub fn draw(canvas: &mut Canvas, model: &Model, area: Rect) {
    let theme = &model.theme;
    let part = |(pane, count): (Pane, usize)| {
        [
            theme.span(Role::Accent, format!(" {} ", model.settings.keymap.label(Command::Focus(pane)))),
            theme.span(Role::Heading, pane.title()),
            if count == 0 {
                theme.span(Role::Muted, "  none    ")
            } else {
                theme.span(Role::Good, format!("  ● {count} well    "))
            },
        ]
    };
    let parts = [(Pane::Nodes, model.fleet.nodes.len()), (Pane::Routes, model.tally.routes)];
    canvas.line(padded(area), parts.into_iter().flat_map(part).collect());
}
