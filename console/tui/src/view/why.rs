//! The page that answers "why": the first broken hop and its remedy, then every hop.

use mcp_client::actions::routes::first_broken;
use mcp_proto::{
    names::ServiceName,
    v1::{Diagnosis, Hop, NextStep, OperationKind},
};

use super::sheet::Sheet;
use crate::{
    commands::Command,
    model::{Health, Model},
    theme::{Coloured, Role},
};

pub fn write(
    sheet: &mut Sheet,
    model: &Model,
    service: &ServiceName,
    answer: Option<&Result<Diagnosis, String>>,
) -> String {
    match answer {
        None => sheet.text(Role::Busy, "◐ Testing each hop of a request…"),
        Some(Err(why)) => sheet.text(Role::Warning, &format!("The hops could not be tested: {why}")),
        Some(Ok(diagnosis)) => {
            write_verdict(sheet, model, diagnosis);
            for path in &diagnosis.paths {
                sheet.heading(&path.title);
                path.hops.iter().for_each(|hop| write_hop(sheet, model, hop));
            }
        }
    }
    format!("Why: {service}")
}

/// It names the key, if one does what is advised.
fn advice(model: &Model, hop: &Hop) -> String {
    let (command, deed) = match hop.next_step() {
        NextStep::None => return hop.advice.clone(),
        NextStep::Deploy => (Command::Operate(OperationKind::Deploy), "deploy it"),
        NextStep::Start => (Command::Operate(OperationKind::Start), "start it"),
        NextStep::Restart => (Command::Operate(OperationKind::Restart), "restart it"),
        NextStep::ReadLogs => (Command::Logs, "read its log"),
    };
    format!("press {} to {deed}", model.settings.keymap.label(command))
}

fn write_verdict(sheet: &mut Sheet, model: &Model, diagnosis: &Diagnosis) {
    let Some(hop) = first_broken(diagnosis) else { return sheet.text(Role::Good, "✓ No hop is broken.") };
    let theme = sheet.theme;
    sheet.hanging(vec![theme.span(Role::Bad, "✕ ")], Role::Bad, &format!("First broken hop: {}", hop.name));
    sheet.hanging(vec![theme.span(Role::Text, "  ")], Role::Text, &hop.detail);
    if !hop.advice.is_empty() {
        sheet.hanging(vec![theme.span(Role::Focus, "→ ")], Role::Focus, &advice(model, hop));
    }
}

fn write_hop(sheet: &mut Sheet, model: &Model, hop: &Hop) {
    let (theme, health) = (sheet.theme, Health::from(hop.outcome()));
    let name = format!("{:17} ", hop.name);
    let role = if health == Health::Idle { Role::Muted } else { health.text_role() };
    let lead = vec![theme.span(health.role(), format!("{} ", health.tick())), theme.span(role, &name)];
    let detail = if hop.detail.is_empty() && health == Health::Idle { "not tested" } else { &hop.detail };
    let advice = if health == Health::Warning { advice(model, hop) } else { String::new() };
    let text = if advice.is_empty() { detail.to_owned() } else { format!("{detail}\n→ {advice}") };
    sheet.hanging(lead, if health.is_problem() { Role::Text } else { Role::Muted }, &text);
}
