//! The plan of a deploy, a rollback or a move. What could hurt comes first, so that it needs no scrolling.

use mcp_client::actions::moves::{Destination, Migration};
use mcp_proto::{
    names::or_empty,
    v1::{FieldChange, NodeAction, OperationKind, Plan},
};
use unicode_width::UnicodeWidthStr;

use super::Face;
use crate::{
    model::{Model, Proposal},
    theme::Role,
    view::{canvas::width_of, figures::counted, sheet::Sheet},
};

pub fn write_all(sheet: &mut Sheet, model: &Model, proposals: &[Proposal], again: bool) -> Face {
    if again {
        sheet.text(Role::Warning, "▲ The plan changed after you confirmed it, so nothing was done. Now:");
        sheet.gap();
    }
    let mut order = Vec::from_iter(proposals);
    order.sort_by_key(|it| it.plan.is_ok());
    for proposal in order {
        if proposals.len() > 1 {
            let name = format!("── {} ", proposal.action.target);
            sheet.heading(&format!("{name}{}", "─".repeat(sheet.width.saturating_sub(name.width()))));
        }
        match &proposal.plan {
            Ok(plan) => write_one(sheet, model, proposal, plan),
            Err(refusal) if proposals.len() > 1 => sheet.field("refused", Role::Bad, refusal),
            Err(refusal) => sheet.located(Role::Text, refusal),
        }
    }
    let is_rollback = proposals.iter().all(|it| it.action.kind == OperationKind::Rollback);
    let verb = if is_rollback { "roll back" } else { "deploy" };
    let possible = proposals.iter().filter(|it| it.plan.is_ok()).count();
    let whom = match proposals {
        [Proposal { action, .. }] => {
            format!("{}{}", action.target, or_empty(action.revision.map(|it| format!(" to revision {it}"))))
        }
        _ if (1..proposals.len()).contains(&possible) => {
            format!("{possible} of {} services", proposals.len())
        }
        _ => counted(proposals.len(), "service"),
    };
    if possible == 0 {
        Face::telling(Role::Bad, format!("Cannot {verb} {whom}"))
    } else {
        Face::asking(verb, &whom)
    }
}

fn write_one(sheet: &mut Sheet, model: &Model, Proposal { action, .. }: &Proposal, plan: &Plan) {
    let (row, is_deploy) =
        (model.whole_service(&action.target.service), action.kind == OperationKind::Deploy);
    if plan.empty {
        sheet.text(
            Role::Good,
            &format!("✓ No changes: {} on {} is as this would leave it.", action.target, row.nodes()),
        );
    } else if plan.downtime.is_empty() {
        sheet.field("downtime", Role::Good, "none");
    } else {
        sheet.field("downtime", Role::Warning, &plan.downtime);
    }
    if plan.snapshot {
        sheet.field("snapshot", Role::Text, "one is taken first");
    }
    let slips = row.outline().filter(|_| is_deploy).into_iter().flat_map(|outline| &outline.warnings);
    plan.warnings.iter().chain(slips).for_each(|warning| sheet.field("warning", Role::Warning, warning));
    if let Some(stored) =
        row.deployed.filter(|_| is_deploy && row.file.is_none() && action.settings.is_empty())
    {
        sheet.field(
            "from",
            Role::Text,
            format!("the stored revision {}, as there is no {}.toml", stored.revision, row.name),
        );
    }
    if !action.settings.is_empty() {
        sheet.field("saved in", Role::Text, format!("{}.toml, if it takes effect", row.name));
    }
    if plan.empty {
        return;
    }
    sheet.field("strategy", Role::Text, &plan.strategy);
    write_nodes(sheet, plan, NodeAction::Run);
    write_nodes(sheet, plan, NodeAction::Remove);
    write_changes(sheet, plan);
    sheet.gap();
    write_nodes(sheet, plan, NodeAction::None);
    sheet.lines.pop_if(|line| line.is_empty());
}

fn write_nodes(sheet: &mut Sheet, plan: &Plan, action: NodeAction) {
    let (label, role) = match action {
        NodeAction::Run => ("runs on", Role::Text),
        NodeAction::Remove => ("leaves", Role::Text),
        NodeAction::None => ("not on", Role::Muted),
    };
    let nodes = plan.nodes.iter().filter(|node| node.action() == action && !node.is_obvious);
    let lines = Vec::from_iter(nodes.map(|node| format!("{}, which {}", node.name, node.reason)));
    sheet.field(label, role, lines.join("\n"));
}

fn write_changes(sheet: &mut Sheet, plan: &Plan) {
    let theme = sheet.theme;
    let of = |name: &str| Vec::from_iter(plan.changes.iter().filter(|it| it.component == name));
    let components = plan.components.iter().map(|it| (&*it.name, &*it.action, of(&it.name)));
    let sections = [("Service", "", of(""))].into_iter().chain(components);
    sheet.gap();
    for (name, action, changes) in sections.chain([("Routes", "", plan.route_changes.iter().collect())]) {
        let role = match action {
            "" if changes.is_empty() => continue,
            "keep" => Role::Muted,
            "remove" => Role::Bad,
            "replace" => Role::Busy,
            _ => Role::Good,
        };
        sheet.lines.push(vec![theme.span(Role::Heading, format!("{name}  ")), theme.span(role, action)]);
        let widest = changes.iter().map(|it| it.field.width()).filter(|it| *it <= sheet.width / 3).max();
        changes.into_iter().for_each(|change| write_change(sheet, change, widest.unwrap_or(0)));
    }
}

/// On one line if it fits, else the old above the new.
fn write_change(sheet: &mut Sheet, FieldChange { field, before, after, .. }: &FieldChange, widest: usize) {
    let theme = sheet.theme;
    let lead = |role, sign| {
        vec![theme.span(role, format!("  {sign} ")), theme.span(Role::Text, format!("{field:widest$}  "))]
    };
    let (before, after) = match (before, after) {
        (Some(before), Some(after)) => (before, after),
        (Some(gone), None) => return sheet.hanging(lead(Role::Bad, '-'), Role::Bad, gone),
        (None, new) => {
            return sheet.hanging(lead(Role::Good, '+'), Role::Good, new.as_deref().unwrap_or_default());
        }
    };
    let sides =
        vec![theme.span(Role::Bad, before), theme.span(Role::Muted, " → "), theme.span(Role::Good, after)];
    let line = [lead(Role::Busy, '~'), sides].concat();
    if width_of(&line) <= sheet.width
        && !field.starts_with("files.")
        && !format!("{before}{after}").contains('\n')
    {
        return sheet.lines.push(line);
    }
    sheet.lines.push(lead(Role::Busy, '~'));
    for (role, sign, text) in [(Role::Bad, '-', before), (Role::Good, '+', after)] {
        text.lines()
            .for_each(|line| sheet.hanging(vec![theme.span(role, format!("    {sign} "))], role, line));
    }
}

pub fn write_move(sheet: &mut Sheet, Destination { migration, plan, obstacle }: &Destination) -> Face {
    let Migration { service, from, to, force, from_snapshot } = migration;
    let (from, to) = (or_empty(from.as_ref()), or_empty(to.as_ref()));
    let whom = format!("{service} from {from} to {to}");
    let plan = match plan {
        Ok(plan) => plan,
        Err(refusal) => {
            sheet.text(Role::Text, refusal);
            return Face::telling(Role::Bad, format!("Cannot move {whom}"));
        }
    };
    // Its last clause names an option of `mcp migrate`, which this dialog stands in for.
    let cause = obstacle.as_deref().map(|it| it.rfind([':', ';']).map_or(it, |advice| &it[..advice]));
    sheet.field("because", Role::Text, cause.unwrap_or_default());
    if *from_snapshot {
        sheet.field(
            "warning",
            Role::Bad,
            "it starts from its newest snapshot, and what was written since is lost",
        );
    }
    if *force {
        sheet.field(
            "warning",
            Role::Bad,
            format!("the data that {to} has is set aside, and {service} gets its own there"),
        );
    }
    if !from_snapshot && obstacle.is_none() {
        let (role, downtime) =
            if plan.downtime.is_empty() { (Role::Good, "none") } else { (Role::Warning, &*plan.downtime) };
        sheet.field("downtime", role, downtime);
    }
    plan.warnings.iter().for_each(|warning| sheet.field("warning", Role::Warning, warning));
    write_nodes(sheet, plan, NodeAction::Run);
    if !from_snapshot {
        write_nodes(sheet, plan, NodeAction::Remove);
    }
    let verb = match (force, from_snapshot) {
        (true, _) => "force",
        (false, true) => "use snapshot",
        (false, false) => "move",
    };
    Face { verb: verb.into(), ..Face::asking("move", &whom) }.harsh_if(*force || *from_snapshot)
}
