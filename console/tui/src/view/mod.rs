//! Drawing: a pure function from the model to a buffer of cells. It touches only the rows in view.

mod audit;
mod backup;
mod canvas;
mod details;
mod dialog;
mod events;
mod figures;
mod footer;
mod header;
mod help;
mod hosts;
mod invite;
mod jobs;
mod layout;
mod log_line;
mod logs;
mod masters;
mod nodes;
mod page;
mod pane;
mod report;
mod requests;
mod routes;
mod services;
mod sheet;
mod table;
mod timeline;
mod traffic;
mod whole_line;
mod why;

use canvas::Canvas;
pub use dialog::dialog_extent;
pub use layout::Layout;
pub use logs::LogShape;
pub use page::page_extent;
use ratatui::{buffer::Buffer, layout::Position};
pub use timeline::TimelineShape;

use crate::model::{Link, Model, Pane, Topic};

/// A whole screen.
pub struct Picture {
    pub cells: Buffer,
    pub cursor: Option<Position>,
}

pub fn view(model: &Model) -> Picture {
    let layout = Layout::of(model);
    let canvas = &mut Canvas::new(model.size, &model.theme);
    for &(pane, area) in &layout.panes {
        match pane {
            Pane::Nodes => nodes::draw(canvas, model, area),
            Pane::Services => services::draw(canvas, model, area),
            Pane::Routes => routes::draw(canvas, model, area),
            Pane::Logs => logs::draw(canvas, model, area),
            Pane::Events => events::draw(canvas, model, area),
        }
    }
    hosts::draw(canvas, model, layout.hosts);
    page::draw_preview(canvas, model, layout.preview);
    if matches!(model.link, Link::Lost { .. }) {
        canvas.fade(layout.body);
    }
    report::draw(canvas, model, layout.report);
    if model.page.is_some() {
        canvas.fade(layout.body);
        match model.topic() {
            Some(Topic::Timeline(open)) => timeline::draw(canvas, model, open),
            _ => page::draw(canvas, model, layout.page),
        }
    }
    if let Some(dialog) = &model.dialog {
        canvas.fade(layout.body);
        dialog::draw(canvas, model, dialog, layout.body);
    }
    header::draw(canvas, model, &layout);
    let cursor = footer::draw(canvas, model, &layout);
    Picture { cells: std::mem::take(&mut canvas.cells), cursor }
}
