//! `plan`.

use anyhow::{Result, ensure};
use mcp_client::{Client, actions::changes::Action};
use mcp_proto::{
    names::Target,
    v1::{FieldChange, NodeAction, OperationKind, Plan},
};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    output::{self, or_null},
};

fn word(action: NodeAction) -> &'static str {
    match action {
        NodeAction::Run => "run",
        NodeAction::Remove => "remove",
        NodeAction::None => "none",
    }
}

fn object(target: &Target, plan: &Plan) -> Value {
    let changes = |changes: &[FieldChange]| {
        let object = |it: &FieldChange| json!({ "component": or_null(&it.component), "field": it.field, "before": it.before, "after": it.after });
        changes.iter().map(object).collect::<Value>()
    };
    json!({
        "service": target.service,
        "empty": plan.empty,
        "nodes": plan.nodes.iter().map(|it| json!({ "name": it.name, "action": word(it.action()), "reason": it.reason })).collect::<Value>(),
        "components": plan.components.iter().map(|it| json!({ "name": it.name, "action": it.action })).collect::<Value>(),
        "changes": changes(&plan.changes),
        "route_changes": changes(&plan.route_changes),
        "strategy": plan.strategy,
        "downtime": or_null(&plan.downtime),
        "snapshot": plan.snapshot,
        "undoes": plan.undoes.iter().map(|it| json!({ "revision": it.number, "author": it.author, "rollback": it.rollback, "fields": it.fields })).collect::<Value>(),
        "warnings": plan.warnings,
    })
}

fn lines(change: &FieldChange) -> Vec<String> {
    let FieldChange { component, field, before, after } = change;
    let name = if component.is_empty() { field.clone() } else { format!("{component}: {field}") };
    match (before, after) {
        (Some(before), Some(after))
            if field.starts_with("files.") || before.contains('\n') || after.contains('\n') =>
        {
            let sides = before
                .lines()
                .map(|line| format!("    - {line}"))
                .chain(after.lines().map(|line| format!("    + {line}")));
            [format!("~ {name}")].into_iter().chain(sides).collect()
        }
        (Some(before), Some(after)) => vec![format!("~ {name}: {before} -> {after}")],
        (Some(before), None) => vec![format!("- {name}: {before}")],
        (None, after) => vec![format!("+ {name}: {}", after.as_deref().unwrap_or_default())],
    }
}

pub fn print(target: &Target, plan: &Plan) -> Result<()> {
    if plan.empty {
        output::line(format_args!("{target}: no changes"))?;
    } else {
        let what = if plan.revision == 0 {
            "deploy".into()
        } else {
            format!("rollback to revision {}", plan.revision)
        };
        output::line(format_args!("{target}: {what}, by the strategy {}", plan.strategy))?;
        let verb = |action| match action {
            NodeAction::Run => "on    ",
            NodeAction::Remove => "leaves",
            NodeAction::None => "not on",
        };
        let sections = [
            (
                "nodes",
                Vec::from_iter(
                    plan.nodes
                        .iter()
                        .filter(|it| !it.is_obvious)
                        .map(|it| format!("{} {}, which {}", verb(it.action()), it.name, it.reason)),
                ),
            ),
            (
                "components",
                Vec::from_iter(plan.components.iter().map(|it| format!("{:7} {}", it.action, it.name))),
            ),
            ("changes", plan.changes.iter().flat_map(lines).collect()),
            ("routes", plan.route_changes.iter().flat_map(lines).collect()),
        ];
        for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            output::line(format_args!("{title}:"))?;
            lines.iter().try_for_each(|line| output::line(format_args!("  {line}")))?;
        }
        if plan.snapshot {
            output::line("snapshot: one is taken first")?;
        }
        output::line(format_args!("downtime: {}", or_null(&plan.downtime).unwrap_or("none")))?;
    }
    plan.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    Ok(())
}

pub async fn show(client: &Client, action: &Action, format: Format) -> Result<()> {
    let plan = client.plan(action).await?;
    if format.json { Ok(output::json(&object(&action.target, &plan))?) } else { print(&action.target, &plan) }
}

/// Each is planned against the fleet as it is, not as the others would leave it.
pub async fn show_all(client: &Client, pull: bool, format: Format) -> Result<()> {
    let (mut objects, mut failures) = (Vec::new(), 0);
    for service in client.folder().list().into_keys() {
        let definition = client.folder().load(&service);
        let action = Action { pull, ..Action::new(OperationKind::Deploy, service.into()) };
        if definition.is_ok_and(|it| !it.active) {
            continue;
        }
        match client.plan(&action).await {
            Ok(plan) if format.json => objects.push(object(&action.target, &plan)),
            Ok(plan) => print(&action.target, &plan)?,
            Err(error @ mcp_client::Error::Unreachable { .. }) => return Err(error.into()),
            Err(error) => {
                failures += 1;
                output::note(format_args!("error: {error}"));
            }
        }
    }
    if format.json {
        output::json(&objects)?;
    }
    ensure!(failures == 0, "{failures} of the definitions could not be planned");
    Ok(())
}
