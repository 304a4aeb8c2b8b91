//! The panel that holds bad news until it is dismissed. It takes no keys, so work goes on around it.

use ratatui::layout::Rect;

use super::{
    canvas::{Canvas, cells, inside, padded},
    sheet::Sheet,
};
use crate::{
    commands::Command,
    model::{Model, Report},
    theme::{Coloured, Role},
};

/// Returns how many of the lines are the cause.
pub fn write(sheet: &mut Sheet, report: &Report) -> usize {
    sheet.text(Role::Text, &report.cause);
    let cause = sheet.lines.len();
    report.last_lines.iter().for_each(|line| sheet.output(line));
    cause
}

/// What it would take to show all of it.
pub fn height(model: &Model, width: u16) -> u16 {
    let Some(report) = model.reports.back() else { return 0 };
    let mut sheet = Sheet::within(model, Rect { width, ..Rect::ZERO });
    write(&mut sheet, report);
    cells(sheet.lines.len() + 2)
}

pub fn draw(canvas: &mut Canvas, model: &Model, area: Rect) {
    let Some(report) = model.reports.back() else { return };
    let (theme, role) = (&model.theme, report.health.role());
    canvas.clear(area);
    canvas.frame(area, role, vec![theme.span(role, format!("{} {}", report.health.glyph(), report.title))]);
    let key = model.settings.keymap.label(Command::Back);
    let others =
        if model.reports.len() > 1 { format!(" · {} more", model.reports.len() - 1) } else { String::new() };
    canvas.caption(
        area,
        vec![theme.span(Role::Accent, key), theme.span(Role::Muted, format!(" dismiss{others}"))],
    );

    let (mut sheet, place) = (Sheet::within(model, area), padded(inside(area)));
    let cause = write(&mut sheet, report);
    // Of the output, the end matters most.
    let excess = sheet.lines.len().saturating_sub(place.height.into()).min(sheet.lines.len() - cause);
    sheet.lines.drain(cause..cause + excess);
    canvas.lines(place, sheet.lines);
}
