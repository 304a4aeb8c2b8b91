//! The help page, from the table of actions and the operator's own keys.

use ratatui::text::Span;

use super::{canvas::width_of, sheet::Sheet};
use crate::{
    commands::{Command, GROUPS},
    model::{Health, Model},
    theme::{Coloured, Role},
};

/// An action fits on one line of a column so wide, or nearly.
const LEAST_COLUMN: usize = 56;
/// From here a column has room for the actions' names.
const ROOMY_COLUMN: usize = 76;

pub fn write(sheet: &mut Sheet, model: &Model) -> String {
    let count = (sheet.width / LEAST_COLUMN).clamp(1, 3);
    let mut long =
        Sheet { theme: sheet.theme, width: sheet.width / count - usize::from(count > 1), lines: Vec::new() };
    for (group, actions) in GROUPS {
        write_group(&mut long, model, group, actions.iter().map(|action| action.command));
    }
    if model.user_commands().next().is_some() {
        write_group(&mut long, model, "Your own", model.user_commands());
    }
    let height = long.lines.len().div_ceil(count);
    sheet.lines.resize(height, Vec::new());
    for (index, more) in long.lines.into_iter().enumerate() {
        let line = &mut sheet.lines[index % height];
        line.push(Span::raw(" ".repeat((index / height * (long.width + 1)).saturating_sub(width_of(line)))));
        line.extend(more);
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

fn write_group(sheet: &mut Sheet, model: &Model, group: &str, commands: impl Iterator<Item = Command>) {
    sheet.heading(group);
    for command in commands {
        let ((name, help), shows_names) = (model.describe(command), sheet.width >= ROOMY_COLUMN);
        let mut keys = Vec::from_iter(model.settings.keymap.keys(command).map(|key| key.to_string()));
        keys.extend(keys.is_empty().then(|| format!(":{}", if shows_names { "" } else { name })));
        let mut lead = vec![sheet.theme.span(Role::Accent, format!("{:12} ", keys.join(" ")))];
        lead.extend(shows_names.then(|| sheet.theme.span(Role::Muted, format!("{name:13} "))));
        sheet.hanging(lead, if model.allows(command) { Role::Text } else { Role::Muted }, help);
    }
}
