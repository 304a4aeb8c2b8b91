//! The dialog before any change. It names its target and its effect, and always shows its keys.

mod effects;
mod menu;
mod plan;

use std::ops::Range;

use ratatui::layout::{Constraint, Rect};

use super::{
    Layout,
    canvas::{Canvas, Spans, cells, inside, padded},
    header,
    sheet::Sheet,
};
use crate::{
    model::{Confirmation, Dialog, Menu, Model, noun},
    theme::Role,
};

const WIDTH: u16 = 66;
/// For plans and lists.
const WIDE: u16 = 104;
/// The frame, a blank line and the keys.
const TRIM: u16 = 4;

/// All of a dialog but its text.
struct Face {
    title: String,
    role: Role,
    /// What `y` does or, in a menu, Enter. Empty: it can only be closed.
    verb: String,
    /// The lines of a menu's chosen entry.
    chosen: Option<Range<usize>>,
}

impl Face {
    fn telling(role: Role, title: String) -> Self {
        Self { title, role, verb: String::new(), chosen: None }
    }

    fn asking(verb: &str, whom: &str) -> Self {
        let title = format!("{}{} {whom}?", verb[..1].to_uppercase(), &verb[1..]);
        Self { verb: verb.into(), ..Self::telling(Role::Focus, title) }
    }

    fn harsh_if(self, is_harsh: bool) -> Self {
        Self { role: if is_harsh { Role::Bad } else { self.role }, ..self }
    }
}

fn write(sheet: &mut Sheet, model: &Model, dialog: &Dialog) -> Face {
    match &dialog.confirmation {
        Confirmation::Waiting(_, question) => {
            sheet.text(Role::Busy, "◐ Asking the master…");
            Face::telling(Role::Focus, format!("Preparing to {}", question.aim()))
        }
        Confirmation::Refused(question, why) => {
            sheet.text(Role::Text, why);
            Face::telling(Role::Bad, format!("Cannot {}", question.aim()))
        }
        Confirmation::Choose(list) => menu::write(sheet, model, list, dialog.position),
        Confirmation::Operate(kind, targets) => effects::operate(sheet, model, *kind, targets),
        Confirmation::Planned { proposals, again } => plan::write_all(sheet, model, proposals, *again),
        Confirmation::Move(destination) => plan::write_move(sheet, destination),
        Confirmation::Cancel(service, operation) => {
            let (kind, age) = (noun(operation.kind()), model.age_of(&operation.started_at));
            sheet.text(
                Role::Heading,
                &format!("The {kind} of {}, begun by {} {age} ago", operation.target(), operation.caller),
            );
            sheet.text(Role::Text, &format!("It is ended, and {service} is put back as it was."));
            Face { verb: "end it".into(), ..Face::asking("cancel", &format!("the {kind} of {service}")) }
                .harsh_if(true)
        }
        Confirmation::Snapshot(spec) => effects::snapshot(sheet, model, spec),
        Confirmation::Purge(purge) => effects::purge(sheet, purge),
        Confirmation::Invite(invitation) => effects::invite(sheet, invitation),
        Confirmation::Mcp(arguments) => {
            sheet.text(
                Role::Heading,
                &format!("mcp {}", shlex::try_join(arguments.iter().map(String::as_str)).unwrap_or_default()),
            );
            sheet.text(Role::Text, "It gets the terminal until it ends.");
            Face::asking("run", "this command")
        }
        Confirmation::DataRollback(service, snapshot) => {
            effects::data_rollback(sheet, model, service, snapshot)
        }
        Confirmation::RemoveAside(folder) => effects::remove_aside(sheet, folder),
        Confirmation::Drill(service, snapshot) => effects::drill(sheet, model, service, snapshot),
        Confirmation::Restore(service, snapshot, path) => {
            effects::restore(sheet, model, service, snapshot, path.as_deref())
        }
        Confirmation::RemoveSnapshot(snapshot) => effects::remove_snapshot(sheet, model, snapshot),
        Confirmation::Drain(node, moves) => effects::drain(sheet, model, node, moves),
        Confirmation::Resume(node) => {
            sheet.text(
                Role::Text,
                &format!("{node} takes services again. Nothing is moved back, and its drain moves no more."),
            );
            Face::asking("resume", node.as_str())
        }
        Confirmation::Label(node, labels) => {
            labels.iter().for_each(|(key, value)| match value.is_empty() {
                true => sheet.field("remove", Role::Text, key),
                false => sheet.field("set", Role::Text, format!("{key}={value}")),
            });
            sheet.text(Role::Text, "A service with replicas = \"all\" gains or loses its copy there at once. Others stay where they are.");
            Face::asking("label", node.as_str())
        }
        Confirmation::RunNow(target) => {
            sheet.text(Role::Text, "It runs once, beside its schedule, and goes on if you quit.");
            Face::asking("run", &format!("{target} now"))
        }
        Confirmation::SetSecret(name, _) => {
            sheet.text(Role::Text, "Any earlier value is replaced for good. Services that use it get the new one when they are next deployed.");
            Face::asking("set", &format!("the secret {name}"))
        }
        Confirmation::Maintenance(service, true) => {
            sheet.text(
                Role::Text,
                "It goes on running, and its HTTP routes answer 503 with a page that says so.",
            );
            Face::asking("begin", &format!("maintenance of {service}"))
        }
        Confirmation::Maintenance(service, false) => {
            sheet.text(Role::Text, "Its visitors reach it again.");
            Face::asking("end", &format!("maintenance of {service}"))
        }
        Confirmation::TestAlerts => {
            sheet.text(Role::Text, "Whoever gets this fleet's alerts gets one that says it is a test.");
            Face::asking("send", "a test page")
        }
        Confirmation::Sync(items) => effects::sync(sheet, items),
        Confirmation::Quit => effects::quit(sheet, model),
        Confirmation::EditAgain(service) => {
            let mistake = model.whole_service(service).mistake();
            sheet.located(
                Role::Text,
                &mistake.map_or_else(|| "It has been mended since.".into(), ToString::to_string),
            );
            Face { verb: "edit it".into(), ..Face::telling(Role::Bad, format!("{service}.toml is invalid")) }
        }
    }
}

/// A dialog, laid out.
struct Composed {
    face: Face,
    lines: Vec<Spans>,
    area: Rect,
    /// Where the lines go.
    text: Rect,
}

fn compose(model: &Model, dialog: &Dialog, body: Rect) -> Composed {
    let is_wide = matches!(
        dialog.confirmation,
        Confirmation::Choose(_)
            | Confirmation::Planned { .. }
            | Confirmation::Move(_)
            | Confirmation::Sync(_)
    );
    // As wide as the panes, it would pass for one of them.
    let room = if Layout::is_compact(model) { body.width } else { body.width - 4 };
    let width = room.min(if is_wide { WIDE } else { WIDTH });
    let mut sheet = Sheet::within(model, Rect { width, ..body });
    let face = write(&mut sheet, model, dialog);
    let height =
        if Layout::is_compact(model) { body.height } else { cells(sheet.lines.len()).saturating_add(TRIM) };
    let area = body.centered(Constraint::Length(width), Constraint::Length(height));
    let place = padded(inside(area));
    Composed {
        face,
        lines: sheet.lines,
        area,
        text: Rect { height: place.height.saturating_sub(1), ..place },
    }
}

/// How far a page goes in the open dialog, and its last position.
pub fn dialog_extent(model: &Model) -> (usize, usize) {
    let Some(dialog) = &model.dialog else { return (0, 0) };
    let Composed { lines, text, .. } = compose(model, dialog, Layout::of(model).body);
    match &dialog.confirmation {
        Confirmation::Choose(menu) => (text.height.into(), menu.last_entry()),
        _ => (text.height.into(), lines.len().saturating_sub(text.height.into())),
    }
}

pub fn draw(canvas: &mut Canvas, model: &Model, dialog: &Dialog, body: Rect) {
    let (theme, Composed { face, lines, area, text }) = (&model.theme, compose(model, dialog, body));
    canvas.clear(area);
    canvas.frame(area, face.role, vec![theme.span(face.role, &face.title)]);
    let height = usize::from(text.height);
    let hidden = lines.len().saturating_sub(height);
    let centred =
        |chosen: &Range<usize>| chosen.start.saturating_sub(height.saturating_sub(chosen.len()) / 2);
    let scroll = face.chosen.as_ref().map_or(dialog.position, centred).min(hidden);
    canvas.lines(text, lines.into_iter().skip(scroll));
    for (row, _) in
        text.rows().zip(scroll..).filter(|(_, line)| face.chosen.iter().any(|it| it.contains(line)))
    {
        canvas.select(row);
    }
    let more = [("↑", scroll), ("↓", hidden - scroll)].into_iter().filter(|(_, count)| *count > 0);
    let more = Vec::from_iter(more.map(|(arrow, count)| format!("{arrow} {count} more"))).join("  ");
    let fleet = header::fleet_name(model, usize::from(area.width) / 2);
    let more = theme.span(Role::Warning, format!("  {more}").trim_end());
    canvas.caption(area, vec![theme.span(Role::Muted, "on "), fleet, more]);
    if let Some(keys) = padded(inside(area)).rows().next_back() {
        canvas.line_at_right(keys, buttons(model, dialog, &face));
    }
}

fn buttons(model: &Model, dialog: &Dialog, face: &Face) -> Spans {
    let theme = &model.theme;
    let button = |key: &str, word: &str, is_default: bool| match is_default {
        true => vec![theme.span(Role::Selected, format!("▶{key} {word} "))],
        false => {
            vec![theme.span(Role::Accent, format!(" {key} ")), theme.span(Role::Text, format!("{word} "))]
        }
    };
    let way_out = match &dialog.confirmation {
        _ if dialog.parent.is_some() => "back",
        Confirmation::Cancel(..) => "let it run",
        _ if dialog.confirmation.can_be_confirmed() => "cancel",
        _ => "close",
    };
    let gap = vec![theme.span(Role::Text, "  ")];
    match &face.chosen {
        _ if face.verb.is_empty() => button("esc", way_out, false),
        Some(_) if matches!(dialog.confirmation, Confirmation::Choose(Menu::Snapshots(..))) => {
            let keys = [("enter", &*face.verb), ("p", "one path"), ("d", "delete"), ("esc", way_out)];
            keys.map(|(key, word)| button(key, word, false)).concat()
        }
        Some(_) => [button("enter", &face.verb, false), gap, button("esc", way_out, false)].concat(),
        None => {
            [button("y", &face.verb, dialog.is_armed), gap, button("n", way_out, !dialog.is_armed)].concat()
        }
    }
}
