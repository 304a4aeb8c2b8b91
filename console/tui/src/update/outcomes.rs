//! What comes of a change.

use mcp_client::{
    Error,
    actions::{changes::Action, moves::Destination},
};
use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::{self, Operation, OperationKind, Outcome, Plan, ServiceMove},
};

use super::dialog;
use crate::{
    commands::Command,
    event::Effect,
    model::{Confirmation, Dialog, Health, Model, Question, Report, Request, noun},
};

/// A dialog that opens by itself must not take the keys meant for another, or for the prompt.
fn may_interrupt(model: &Model) -> bool {
    model.dialog.is_none() && model.prompt.is_none()
}

pub fn conclude(model: &mut Model, request: &Request, result: Result<Operation, Error>) -> Option<Effect> {
    if matches!(request, Request::Act(_)) {
        model.preparing.remove(request.service());
    }
    match (request, &result) {
        (Request::Act(action), Err(Error::PlanChanged(_))) => return ask_again(model, request, action),
        (Request::Cancel(service), Ok(operation)) => {
            after_cancel(model, service, operation);
            return None;
        }
        (_, Ok(operation)) if was_cancelled_by(operation, &model.fleet.caller) => return None,
        (Request::Migrate(migration), _) if may_interrupt(model) => {
            let cause = result.as_ref().map_or_else(ToString::to_string, |operation| operation.error.clone());
            if let Some(migration) =
                migration.with(result.as_ref().map_or_else(Error::remedy, Operation::remedy))
            {
                let retry = Destination { migration, plan: Ok(Plan::default()), obstacle: Some(cause) };
                model.dialog = Some(Confirmation::Move(Box::new(retry)).into());
                return None;
            }
        }
        _ => {}
    }
    let has_warnings = result.iter().flat_map(|it| &it.steps).any(|step| step.outcome() == Outcome::Warning);
    match Report::of(request, result, &mut model.told_warnings) {
        Some(report) => model.report(report),
        None if has_warnings => {
            model.notify(Health::Warning, format!("{request}: done, with the same warning as before"))
        }
        None => model.notify(Health::Good, format!("{request}: done")),
    }
    None
}

/// With everything put back, that is no bad news.
fn was_cancelled_by(operation: &Operation, caller: &str) -> bool {
    operation.cancelled_by == caller && !caller.is_empty() && operation.effect() == v1::Effect::Unchanged
}

fn after_cancel(model: &mut Model, service: &ServiceName, operation: &Operation) {
    let kind = noun(operation.kind());
    if operation.effect() == v1::Effect::Unchanged {
        model.notify(Health::Good, format!("the {kind} of {service} has ended: {}", operation.error));
    } else {
        let title = format!("cancel {service} came too late");
        model.report(Report::new(
            Health::Warning,
            title,
            format!("The {kind} {}. {}", operation.verdict(), operation.error).trim_end(),
        ));
    }
}

/// Of deploys that were confirmed together, several may come back, and they share a dialog again.
fn ask_again(model: &mut Model, request: &Request, action: &Action) -> Option<Effect> {
    let others = match model.dialog.as_ref().map(|Dialog { confirmation, .. }| confirmation) {
        Some(Confirmation::Waiting(_, Question::Plans { actions, again: true })) => Some(actions.clone()),
        Some(Confirmation::Planned { proposals, again: true }) => {
            Some(proposals.iter().map(|it| it.action.clone()).collect())
        }
        _ => may_interrupt(model).then(Vec::new),
    };
    let others = others.filter(|others| others.iter().all(|other| other.kind == action.kind));
    let asked = others.and_then(|mut actions| {
        actions.push(Action { plan_token: None, ..action.clone() });
        dialog::ask(model, Question::Plans { actions, again: true })
    });
    if asked.is_none() {
        let is_rollback = action.kind == OperationKind::Rollback;
        let key = model.settings.keymap.label(if is_rollback {
            Command::Rollback
        } else {
            Command::Operate(action.kind)
        });
        let cause = format!("Its plan has changed since you confirmed it. {key} shows the new one.");
        let report = Report::new(Health::Warning, format!("{request} was not begun"), cause);
        model.report(Report { service: Some(action.target.service.clone()), ..report });
    }
    asked
}

pub fn after_drain(model: &mut Model, node: &NodeName, result: Result<Vec<ServiceMove>, Error>) {
    model.emptying.remove(node);
    let stuck =
        |it: ServiceMove| (it.outcome() != Outcome::Ok).then(|| format!("{}: {}", it.service, it.error));
    let causes = result
        .map_or_else(|error| vec![error.to_string()], |all| all.into_iter().filter_map(stuck).collect());
    if causes.is_empty() {
        model.notify(Health::Good, format!("{node} has no services"));
    } else {
        model.report(Report::new(Health::Bad, format!("{node} could not be emptied"), causes.join("\n")));
    }
}

pub fn after_sync(model: &mut Model, endings: Vec<(Request, Result<Operation, Error>)>) {
    let (all, mut troubled) = (endings.len(), 0);
    for (request, result) in endings {
        model.preparing.remove(request.service());
        if let Some(report) = Report::of(&request, result, &mut model.told_warnings) {
            troubled += usize::from(report.health != Health::Warning);
            model.report(report);
        }
    }
    let health = if troubled == 0 { Health::Good } else { Health::Warning };
    model.notify(health, format!("sync: {} of {all} done", all - troubled));
}
