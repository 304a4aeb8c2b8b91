//! The dialog before any change. It names its target and its effect, and always shows its keys.

use mcp_proto::{names::Target, v1::OperationKind};
use ratatui::layout::{Constraint, Rect};

use super::{
    Layout,
    canvas::{Canvas, cells, inside, padded},
    figures::counted,
    sheet::Sheet,
};
use crate::{
    model::{Dialog, Intent, Model},
    theme::Role,
};

const WIDTH: u16 = 66;
/// The frame, a blank line and the keys.
const TRIM: u16 = 4;
const MOST_NAMED: usize = 24;

pub fn draw(canvas: &mut Canvas, model: &Model, dialog: &Dialog, body: Rect) {
    let theme = &model.theme;
    let mut sheet = Sheet::within(model, Rect { width: body.width.min(WIDTH), ..body });
    let (title, verb, role) = match &dialog.intent {
        Intent::Operate(kind, targets) => {
            let whom = describe(&mut sheet, model, *kind, targets);
            let verb = kind.to_string();
            let is_harsh = matches!(kind, OperationKind::Stop | OperationKind::Undeploy);
            let title = format!("{}{} {whom}?", verb[..1].to_uppercase(), &verb[1..]);
            (title, verb, if is_harsh { Role::Bad } else { Role::Focus })
        }
        Intent::EditAgain(service) => {
            let mistake = model.whole_service(service).mistake();
            sheet.located(
                Role::Text,
                &mistake.map_or_else(|| "It has been mended since.".into(), ToString::to_string),
            );
            (format!("{service}.toml is invalid"), "edit it".into(), Role::Bad)
        }
    };
    let height =
        if Layout::is_compact(model) { body.height } else { cells(sheet.lines.len()).saturating_add(TRIM) };
    let area = body.centered(Constraint::Length(WIDTH), Constraint::Length(height));
    canvas.clear(area);
    canvas.frame(area, role, vec![theme.span(role, title)]);
    let place = padded(inside(area));
    let Some(keys) = place.rows().next_back() else { return };
    canvas.lines(Rect { height: place.height - 1, ..place }, sheet.lines);

    let button = |key: &str, word: &str, is_default: bool| match is_default {
        true => vec![theme.span(Role::Selected, format!("▶{key} {word} "))],
        false => {
            vec![theme.span(Role::Accent, format!(" {key} ")), theme.span(Role::Text, format!("{word} "))]
        }
    };
    let gap = vec![theme.span(Role::Text, "  ")];
    canvas.line_at_right(
        keys,
        [button("y", &verb, dialog.is_armed), gap, button("n", "cancel", !dialog.is_armed)].concat(),
    );
}

/// Writes the effect, and returns what the title calls the targets.
fn describe(sheet: &mut Sheet, model: &Model, kind: OperationKind, targets: &[Target]) -> String {
    let [target] = targets else {
        let mut names: Vec<_> = targets.iter().take(MOST_NAMED).map(Target::to_string).collect();
        names
            .extend((targets.len() > MOST_NAMED).then(|| format!("and {} more", targets.len() - MOST_NAMED)));
        sheet.text(Role::Heading, &names.join(", "));
        sheet.text(Role::Text, &format!("For each: {}", effect(kind)));
        return counted(targets.len(), "service");
    };
    let row = model.service_row(target);
    let place =
        if row.placements().is_empty() { "is not deployed".into() } else { format!("on {}", row.nodes()) };
    sheet.text(Role::Heading, &format!("{target} {place}"));
    if kind != OperationKind::Deploy {
        sheet.text(Role::Text, effect(kind));
        return target.to_string();
    }
    let file = format!("{}.toml", target.service);
    let source = match row.deployed {
        None => format!("It is placed on a node and started, as {file} says."),
        Some(service) if row.file.is_none() => {
            format!("There is no {file} here, so the stored revision {} is deployed again.", service.revision)
        }
        Some(_) if row.is_edited() => format!("{file} has changed. Components that differ are replaced."),
        Some(_) if row.is_unmanaged() => format!("The master takes it over, as {file} says."),
        Some(_) => format!("{file} is unchanged. Whatever is not running is started."),
    };
    sheet.text(Role::Text, &source);
    for new in row.defined().filter(|new| !new.image.is_empty()) {
        let change = match row.components().find(|old| old.name == new.name) {
            Some(old) if old.image == new.image => continue,
            Some(old) if old.version != new.version => format!("{} → {}", old.version, new.version),
            _ => new.image.clone(),
        };
        sheet.hanging(vec![sheet.theme.span(Role::Accent, format!("{}  ", new.name))], Role::Text, &change);
    }
    row.outline()
        .into_iter()
        .flat_map(|it| &it.warnings)
        .for_each(|warning| sheet.text(Role::Warning, warning));
    target.to_string()
}

fn effect(kind: OperationKind) -> &'static str {
    match kind {
        OperationKind::Deploy => "Its definition is deployed, or else its stored revision.",
        OperationKind::Stop => "It stops serving, and stays stopped until it is started.",
        OperationKind::Start => "Whatever of it is stopped is started.",
        OperationKind::Restart => "It stops and starts again, and is down in between.",
        OperationKind::Undeploy => "Its components, routes and names are removed. Its data is kept.",
        _ => "",
    }
}
