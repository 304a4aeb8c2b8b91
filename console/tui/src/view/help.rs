//! The help page, from the table of actions and the operator's own keys.

use ratatui::text::Span;

use super::{canvas::width_of, sheet::Sheet};
use crate::{
    commands::{Action, GROUPS},
    model::{Health, Model},
    theme::{Coloured, Role},
};

const COLUMN_WIDTH: usize = 76;
/// In two columns, so many groups go in the first.
const FIRST_COLUMN: usize = 2;

pub fn write(sheet: &mut Sheet, model: &Model) -> String {
    let (first, second) = GROUPS.split_at(FIRST_COLUMN);
    write_groups(sheet, model, first);
    if sheet.width < 2 * COLUMN_WIDTH {
        write_groups(sheet, model, second);
    } else {
        let mut beside = Sheet { theme: sheet.theme, width: COLUMN_WIDTH, lines: Vec::new() };
        write_groups(&mut beside, model, second);
        sheet.lines.resize(sheet.lines.len().max(beside.lines.len()), Vec::new());
        for (line, more) in sheet.lines.iter_mut().zip(beside.lines) {
            line.push(Span::raw(" ".repeat(COLUMN_WIDTH.saturating_sub(width_of(line)))));
            line.extend(more);
        }
    }
    sheet.heading("Signs");
    let signs = [
        (Health::Good, "well"),
        (Health::Busy, "changing"),
        (Health::Idle, "at rest"),
        (Health::Warning, "needs a look"),
        (Health::Unknown, "not known"),
        (Health::Bad, "broken"),
    ];
    for row in signs.chunks(if sheet.width < 70 { 2 } else { signs.len() }) {
        let sign = |(health, word): &(Health, &str)| {
            [
                sheet.theme.span(health.role(), health.glyph()),
                sheet.theme.span(Role::Text, format!(" {word}   ")),
            ]
        };
        sheet.lines.push(row.iter().flat_map(sign).collect());
    }
    "Help".into()
}

fn write_groups(sheet: &mut Sheet, model: &Model, groups: &[(&str, &[Action])]) {
    for (group, actions) in groups {
        sheet.heading(group);
        for action in *actions {
            let mut keys: Vec<_> =
                model.settings.keymap.keys(action.command).map(|key| key.to_string()).collect();
            keys.extend(keys.is_empty().then(|| ":".into()));
            let mut lead = vec![sheet.theme.span(Role::Accent, format!("{:11} ", keys.join(" ")))];
            if sheet.width >= 70 {
                lead.push(sheet.theme.span(Role::Muted, format!("{:14}", action.name)));
            }
            let is_refused = action.command.changes_something() && model.is_readonly();
            sheet.hanging(lead, if is_refused { Role::Muted } else { Role::Text }, action.help);
        }
    }
}
