//! How well a service's data is protected.

use mcp_client::model::fleet::Service;

use super::canvas::Spans;
use crate::{
    model::{Health, Model},
    theme::{Coloured, Role},
};

/// The newest snapshot's age, `↑` if the remote has it, and the last drill's outcome.
pub fn cell(model: &Model, service: Option<&Service>) -> Spans {
    let theme = &model.theme;
    let Some((backup, taken)) = service.and_then(|it| Some((it.backup.as_ref()?, it.snapshot_at))) else {
        return vec![theme.span(Role::Muted, "-")];
    };
    let role = if backup.snapshot_failed { Role::Bad } else { Role::Text };
    let mut spans = vec![theme.span(role, taken.map_or("none".into(), |time| model.age(time)))];
    spans.extend(backup.snapshot_failed.then(|| theme.span(Role::Bad, "!")));
    spans.extend(backup.off_machine.then(|| theme.span(Role::Good, " ↑")));
    let drill = if backup.drill_failed {
        Some(Health::Bad)
    } else {
        (!backup.drilled_at.is_empty()).then_some(Health::Good)
    };
    spans.extend(drill.map(|health| theme.span(health.role(), format!(" {}", health.tick()))));
    spans
}

/// The same, in words.
pub fn facts(model: &Model, service: &Service) -> Vec<(Role, String)> {
    let Some(backup) = &service.backup else { return Vec::new() };
    let mut facts =
        Vec::from_iter(backup.snapshot_failed.then(|| (Role::Bad, "The last snapshot failed.".into())));
    if service.snapshot_at.is_none() {
        return facts;
    }
    facts.push(match backup.off_machine {
        true => (Role::Good, "The remote has the newest.".into()),
        false => (Role::Warning, "The newest is only on the master's disk.".into()),
    });
    facts.extend(backup.drill_failed.then(|| (Role::Bad, "The last drill failed.".into())));
    facts.push(match backup.drilled_at.parse() {
        Ok(passed) => (Role::Text, format!("A drill passed {} ago.", model.age(passed))),
        Err(_) => (Role::Muted, "No drill has passed yet.".into()),
    });
    facts
}
