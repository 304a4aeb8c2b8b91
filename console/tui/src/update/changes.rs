//! Commands that change something, and what comes of them.

use mcp_client::{Error, actions::Action};
use mcp_proto::{
    names::{ServiceName, Target},
    v1::{Operation, OperationKind},
};

use super::navigate::{need_target, reveal};
use crate::{
    commands::Command,
    event::Effect,
    model::{DefinitionFile, Health, Intent, Link, Model, Page, Pane, Report, Row, Topic},
};

/// Says so if the master is out of reach. Nothing is queued for later.
fn is_live(model: &mut Model) -> bool {
    if model.link != Link::Live {
        model.notify(Health::Warning, "the master is out of reach, so nothing was sent");
    }
    model.link == Link::Live
}

pub fn propose(model: &mut Model, kind: OperationKind) {
    let is_on_marks =
        !model.marks.is_empty() && model.page.is_none() && matches!(model.focus, Pane::Services | Pane::Logs);
    let targets =
        if is_on_marks { model.marks.iter().cloned().collect() } else { Vec::from_iter(need_target(model)) };
    propose_for(model, kind, targets);
}

pub fn propose_for(model: &mut Model, kind: OperationKind, mut targets: Vec<Target>) {
    if kind == OperationKind::Undeploy {
        targets.iter_mut().for_each(|target| target.component = None);
    }
    // A service takes one operation at a time, and its own covers its components'.
    targets.dedup_by(|later, earlier| later.service == earlier.service && earlier.component.is_none());
    if let Some(pair) = targets.windows(2).find(|pair| pair[0].service == pair[1].service) {
        let service = &pair[0].service;
        return model.notify(Health::Warning, format!("mark all of {service}, or one of its components"));
    }
    let Some(first) = targets.first().cloned() else { return };
    if kind != OperationKind::Deploy {
        targets.retain(|target| model.service_row(target).deployed.is_some());
    }
    if targets.is_empty() {
        let key = model.settings.keymap.label(Command::Operate(OperationKind::Deploy));
        model.notify(Health::Warning, format!("{first} is not deployed; {key} deploys it"));
    } else if kind == OperationKind::Deploy
        && targets.len() == 1
        && model.service_row(&first).mistake().is_some()
    {
        model.dialog = Some(Intent::EditAgain(first.service).into());
    } else if is_live(model) {
        model.dialog = Some(Intent::Operate(kind, targets).into());
    }
}

pub fn carry_out(model: &mut Model, intent: Intent) -> Vec<Effect> {
    match intent {
        Intent::EditAgain(service) => vec![Effect::Edit(service)],
        Intent::Operate(..) if !is_live(model) => Vec::new(),
        Intent::Operate(kind, targets) => {
            for target in &targets {
                model.marks.retain(|mark| mark.service != target.service);
                model.reports.retain(|report| report.service.as_ref() != Some(&target.service));
            }
            model.page.take_if(|page| matches!(page, Page { topic: Topic::Why(..), .. }));
            targets.into_iter().map(|target| Effect::Perform(Action::new(kind, target))).collect()
        }
    }
}

pub fn conclude(model: &mut Model, action: &Action, result: Result<Operation, Error>) {
    match Report::of(action, result) {
        Some(report) => model.report(report),
        None => model.notify(Health::Good, format!("{} {}: done", action.kind, action.target)),
    }
}

pub fn edit(model: &mut Model) -> Option<Effect> {
    let service = need_target(model)?.service;
    if !model.definitions.contains_key(&service) {
        let key = model.settings.keymap.label(Command::New);
        model.notify(
            Health::Warning,
            format!("there is no {service}.toml in the services folder; {key} writes one"),
        );
        return None;
    }
    Some(Effect::Edit(service))
}

pub fn after_edit(model: &mut Model, service: ServiceName, result: Result<Option<DefinitionFile>, String>) {
    let file = match result {
        Ok(Some(file)) => file,
        Ok(None) => {
            return model
                .notify(Health::Idle, format!("{service}.toml was left as offered, so it is discarded"));
        }
        Err(why) => {
            return model.report(Report::new(Health::Bad, format!("cannot edit {service}.toml"), why));
        }
    };
    model.definitions.insert(service.clone(), file);
    reveal(model, Pane::Services, &Row::Service(service.clone().into()));
    let row = model.whole_service(&service);
    if row.mistake().is_some() {
        model.dialog = Some(Intent::EditAgain(service).into());
    } else if row.deployed.is_none() || row.is_edited() || row.is_unmanaged() {
        propose_for(model, OperationKind::Deploy, vec![service.into()]);
    } else {
        model.notify(Health::Good, format!("{service}.toml is the same as what is deployed"));
    }
}

pub fn shell(model: &mut Model) -> Option<Effect> {
    let target = need_target(model)?;
    let row = model.service_row(&target);
    let first_of_several =
        row.component_names().into_iter().next().filter(|_| row.component_names().len() > 1);
    if row.deployed.is_none() {
        model.notify(Health::Warning, format!("{target} is not deployed"));
    } else if let Some(first) = first_of_several.cloned() {
        (model.focus, model.page) = (Pane::Services, None);
        reveal(model, Pane::Services, &Row::Service(Target { component: Some(first), ..target }));
        let key = model.settings.keymap.label(Command::Shell);
        model.notify(Health::Idle, format!("choose a component, and press {key} again"));
    } else if is_live(model) {
        return Some(Effect::Shell(target));
    }
    None
}

pub fn after_shell(model: &mut Model, target: &Target, result: Result<i32, String>) {
    match result {
        Ok(status) => {
            let health = if status == 0 { Health::Good } else { Health::Warning };
            model.notify(health, format!("the shell in {target} ended with status {status}"));
        }
        Err(why) => model.report(Report::new(Health::Bad, format!("no shell in {target}"), why)),
    }
}
