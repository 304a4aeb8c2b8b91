//! What every pane has: a frame, a title, and something to say when it is empty.

use mcp_client::format::span;
use ratatui::layout::Rect;

use super::{
    canvas::{Canvas, Spans, inside},
    sheet::Sheet,
};
use crate::{
    commands::Command,
    model::{Link, Model, Pane},
    theme::Role,
};

/// The title is its key, its name, `about`, and whatever narrows it.
pub fn draw_frame(canvas: &mut Canvas, model: &Model, pane: Pane, area: Rect, about: Spans) {
    let theme = &model.theme;
    let is_focused = model.focus == pane;
    let key = model.settings.keymap.keys(Command::Focus(pane)).next();
    let mut title = Vec::from_iter(key.map(|key| theme.span(Role::Accent, format!("{key} "))));
    title.push(theme.span(if is_focused { Role::Focus } else { Role::Heading }, pane.title()));
    title.extend(about);
    if pane != Pane::Logs {
        let filter = &model.list(pane).filter;
        title.extend((!filter.is_empty()).then(|| theme.span(Role::Accent, format!(" /{filter}"))));
        title.extend(model.problems_only.then(|| theme.span(Role::Warning, " · problems only")));
    }
    if let (Link::Lost { since, .. }, true) = (&model.link, model.has_fleet()) {
        title.push(theme.span(Role::Muted, format!(" · {} old", span(*since, model.now))));
    }
    canvas.frame(area, if is_focused { Role::Focus } else { Role::Border }, title);
}

/// Where the selection is, if some rows are out of view.
pub fn draw_position(canvas: &mut Canvas, model: &Model, pane: Pane, area: Rect, height: u16) {
    let list = model.list(pane);
    if list.rows.len() > height.into() {
        canvas.corner(
            area,
            vec![model.theme.span(Role::Muted, format!("{} of {}", list.cursor + 1, list.rows.len()))],
        );
    }
}

/// Why a list has no rows. `otherwise` is for when there really are none.
pub fn draw_empty(canvas: &mut Canvas, model: &Model, pane: Pane, area: Rect, otherwise: &str) {
    let key = |command| model.settings.keymap.label(command);
    let text = match model.link {
        Link::Connecting => "Connecting…".into(),
        _ if !model.has_fleet() => "Waiting for the master.".into(),
        _ if !model.list(pane).filter.is_empty() => {
            format!("Nothing matches. {} clears the filter.", key(Command::Back))
        }
        _ if model.problems_only => format!("Nothing is wrong here. {} shows all.", key(Command::Problems)),
        _ => otherwise.into(),
    };
    draw_message(canvas, model, area, &text);
}

pub fn draw_message(canvas: &mut Canvas, model: &Model, area: Rect, text: &str) {
    let mut sheet = Sheet::within(model, area);
    sheet.text(Role::Muted, text);
    canvas.lines(super::canvas::padded(inside(area)), sheet.lines);
}
