//! Who gets a key, a click or a paste: the dialog, else the prompt, else the keymap.

use ratatui::layout::Position;

use super::{dialog, navigate, prompt, run, timeline};
use crate::{
    commands::Motion,
    event::{Effect, Input},
    keymap::Key,
    model::{Model, Pane},
    view::Layout,
};

const ROWS_A_NOTCH: isize = 3;

pub fn handle(model: &mut Model, input: Input) -> Vec<Effect> {
    model.notice = None;
    let arrangement = |model: &Model| {
        let filters = Pane::LISTS.map(|pane| model.list(pane).filter.clone());
        (filters, model.problems_only, model.expanded.len())
    };
    let before = arrangement(model);
    let is_busy = model.dialog.is_some() || model.prompt.is_some();
    let was_prompting = model.prompt.is_some();
    let is_typed =
        was_prompting && matches!(input, Input::Key(Key::Plain(crossterm::event::KeyCode::Char(_))));
    let mut effects = Vec::new();
    match input {
        // No binding and no dialog can take away the way out.
        Input::Key(Key::Control('c')) => effects.push(Effect::Quit),
        Input::Key(key) if model.dialog.is_some() => effects = dialog::press(model, key),
        Input::Key(key) if model.prompt.is_some() => effects.extend(prompt::press(model, key)),
        Input::Key(key) => {
            effects.extend(
                model.settings.keymap.command(key, model.scope()).and_then(|command| run(model, command)),
            );
        }
        Input::Paste(text) => prompt::paste(model, &text),
        Input::Wheel(_, notches) if model.dialog.is_some() => (0..notches.abs())
            .for_each(|_| dialog::go(model, if notches < 0 { Motion::Up } else { Motion::Down })),
        Input::Click(_) | Input::Wheel(..) if is_busy => {}
        Input::Click(position) => effects.extend(click(model, position)),
        Input::Wheel(position, notches) => wheel(model, position, notches),
    }
    // At once, because the next key may come before the next frame. While a filter is being typed, that key can
    // act on no row.
    let has_changed = arrangement(model) != before;
    if is_typed && model.prompt.is_some() {
        model.is_outdated |= has_changed;
    } else if has_changed || (was_prompting && model.is_outdated) {
        model.refresh_rows();
    }
    effects
}

fn click(model: &mut Model, position: Position) -> Option<Effect> {
    let layout = Layout::of(model);
    if model.page.is_some() {
        timeline::click(model, position);
        model.page.take_if(|_| !layout.page.contains(position));
        return None;
    }
    let pane = layout.pane_at(position)?;
    let had_focus = model.focus == pane;
    navigate::focus(model, pane);
    let rows = layout.rows(pane).filter(|rows| pane != Pane::Logs && rows.contains(position))?;
    let list = model.list_mut(pane);
    let row = list.in_view(rows.height.into()).nth((position.y - rows.y).into())?;
    let was_selected = std::mem::replace(&mut list.cursor, row) == row;
    (was_selected && had_focus).then(|| navigate::open(model)).flatten()
}

fn wheel(model: &mut Model, position: Position, notches: isize) {
    let pane = Layout::of(model).pane_at(position).unwrap_or(model.focus);
    let is_text = pane == Pane::Logs || model.page.is_some();
    if !is_text {
        navigate::focus(model, pane);
    }
    for _ in 0..notches.abs() * if is_text { ROWS_A_NOTCH } else { 1 } {
        navigate::go_in(model, pane, if notches < 0 { Motion::Up } else { Motion::Down });
    }
}
