//! Pages to read, over the panes. On a wide screen, the selection's details beside them.

use ratatui::layout::{Constraint, Rect};

use super::{
    Layout, audit,
    canvas::{Canvas, cells, inside, padded},
    details, help, invite, masters, requests,
    sheet::Sheet,
    whole_line, why,
};
use crate::{
    commands::Command,
    model::{Model, Topic},
    theme::Role,
};

const WIDTH: u16 = 100;

/// Its title and its text.
fn compose<'a>(model: &'a Model, topic: &Topic, area: Rect) -> (String, Sheet<'a>) {
    let mut sheet = Sheet::within(model, area);
    let title = match topic {
        Topic::Help => help::write(&mut sheet, model),
        Topic::Details(row) => details::write(&mut sheet, model, row),
        Topic::Audit(service, answer) => audit::write(&mut sheet, model, service.as_ref(), answer.as_ref()),
        Topic::Why(service, answer) => why::write(&mut sheet, model, service, answer.as_ref()),
        Topic::Masters => masters::write_list(&mut sheet, model),
        Topic::Loss(node, answer) => masters::write_loss(&mut sheet, model, node, answer.as_ref()),
        Topic::Requests(log) => requests::write(&mut sheet, model, log),
        Topic::Line => whole_line::write(&mut sheet, model),
        Topic::Invite(invitation, command) => invite::write(&mut sheet, model, invitation, command),
        Topic::Timeline(_) => String::new(),
    };
    (title, sheet)
}

pub fn area(model: &Model, body: Rect) -> Rect {
    let Some(page) = &model.page else { return Rect::ZERO };
    if matches!(page.topic, Topic::Help | Topic::Timeline(_) | Topic::Requests(_)) {
        return body;
    }
    let column = body.centered_horizontally(Constraint::Length(WIDTH));
    let lines = compose(model, &page.topic, column).1.lines.len();
    // A page as wide as the panes would pass for one of them.
    if column.width + 4 > body.width {
        body
    } else {
        column.centered_vertically(Constraint::Length(cells(lines + 2)))
    }
}

/// How many lines of the open page show, and how many don't.
pub fn page_extent(model: &Model) -> (usize, usize) {
    let Some(page) = &model.page else { return (0, 0) };
    let area = Layout::of(model).page;
    let height = inside(area).height.into();
    (height, compose(model, &page.topic, area).1.lines.len().saturating_sub(height))
}

pub fn draw(canvas: &mut Canvas, model: &Model, area: Rect) {
    let Some(page) = &model.page else { return };
    let ((title, sheet), place) = (compose(model, &page.topic, area), padded(inside(area)));
    canvas.clear(area);
    canvas.frame(area, Role::Focus, vec![model.theme.span(Role::Focus, title)]);
    let hidden = sheet.lines.len().saturating_sub(place.height.into());
    let scroll = page.scroll.min(hidden);
    if scroll < hidden {
        canvas.caption(area, vec![model.theme.span(Role::Muted, format!("↓ {} more", hidden - scroll))]);
    }
    canvas.lines(place, sheet.lines.into_iter().skip(scroll));
}

pub fn draw_preview(canvas: &mut Canvas, model: &Model, area: Rect) {
    if area.is_empty() {
        return;
    }
    let mut sheet = Sheet::within(model, area);
    let title = model.list(model.focus).selected().map(|row| details::write(&mut sheet, model, row));
    canvas.frame(
        area,
        Role::Border,
        vec![model.theme.span(Role::Heading, title.as_deref().unwrap_or("Details"))],
    );
    let place = padded(inside(area));
    if sheet.lines.len() > place.height.into() {
        let key = model.settings.keymap.label(Command::Details);
        canvas.caption(area, vec![model.theme.span(Role::Muted, format!("{key} shows the rest"))]);
        sheet.cut_to(place.height.into());
    }
    canvas.lines(place, sheet.lines);
}
