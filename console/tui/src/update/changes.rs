//! Commands that change something.

use mcp_client::actions::{alerts::Matcher, changes::Action, snapshots::Restoration, sync::Verdict};
use mcp_proto::{
    names::{NodeName, ServiceName, Target},
    v1::OperationKind,
};

use super::{
    dialog,
    navigate::{need_target, reveal},
};
use crate::{
    commands::Command,
    event::Effect,
    model::{
        Confirmation, DefinitionFile, Health, Link, Menu, Model, Page, Pane, Program, Proposal, Question,
        Report, Request, Row, Topic, noun,
    },
};

/// Says so if the master is out of reach. Nothing is queued for later.
pub fn is_live(model: &mut Model) -> bool {
    if model.link != Link::Live {
        model.notify(Health::Warning, "the master is out of reach, so nothing was sent");
    }
    model.link == Link::Live
}

pub fn offer(model: &mut Model, confirmation: Confirmation) {
    if is_live(model) {
        model.dialog = Some(confirmation.into());
    }
}

fn say_not_deployed(model: &mut Model, target: &Target) {
    let key = model.settings.keymap.label(Command::Operate(OperationKind::Deploy));
    model.notify(Health::Warning, format!("{target} is not deployed; {key} deploys it"));
}

pub fn need_deployed(model: &mut Model) -> Option<ServiceName> {
    let target = need_target(model)?;
    if model.service_row(&target).deployed.is_none() {
        say_not_deployed(model, &target);
        return None;
    }
    Some(target.service)
}

pub fn ask_about(model: &mut Model, question: fn(ServiceName) -> Question) -> Option<Effect> {
    let service = need_deployed(model)?;
    dialog::ask(model, question(service))
}

pub fn propose_cancel(model: &mut Model) {
    let Some(Target { service, .. }) = need_target(model) else { return };
    let row = model.whole_service(&service);
    match row.deployed.and_then(|it| it.running_operation()).cloned() {
        Some(operation) => offer(model, Confirmation::Cancel(service, Box::new(operation))),
        None if row.preparation.is_some() => model.notify(
            Health::Warning,
            format!("the master does not have the deploy of {service} yet; quitting ends it"),
        ),
        None => model.notify(Health::Idle, format!("{service} has no operation under way")),
    }
}

pub fn need_node(model: &mut Model) -> Option<NodeName> {
    let Some(Row::Node(node)) = model.current_row() else {
        model.notify(Health::Warning, "select a node first");
        return None;
    };
    Some(node)
}

pub fn propose_drain(model: &mut Model) -> Option<Effect> {
    let node = need_node(model)?;
    dialog::ask(model, Question::Drain(node))
}

pub fn propose_resume(model: &mut Model) {
    if let Some(node) = need_node(model) {
        offer(model, Confirmation::Resume(node));
    }
}

pub fn propose_silence(model: &mut Model) -> Option<Effect> {
    let of = |subject: String| Matcher { subject, kind: String::new() };
    let matcher = match model.current_row() {
        Some(Row::Alert { kind, subject }) => Matcher { subject, kind },
        Some(Row::Node(node)) => of(node.to_string()),
        Some(Row::Route(hostname, ..)) => of(hostname.to_string()),
        Some(Row::Service(_) | Row::Event(_)) | None => of(need_target(model)?.service.to_string()),
    };
    dialog::ask(model, Question::Silences(matcher))
}

pub fn propose(model: &mut Model, kind: OperationKind) -> Option<Effect> {
    let is_on_marks =
        !model.marks.is_empty() && model.page.is_none() && matches!(model.focus, Pane::Services | Pane::Logs);
    let targets =
        if is_on_marks { model.marks.iter().cloned().collect() } else { Vec::from_iter(need_target(model)) };
    propose_for(model, kind, targets)
}

fn propose_for(model: &mut Model, kind: OperationKind, mut targets: Vec<Target>) -> Option<Effect> {
    if kind == OperationKind::Undeploy {
        targets.iter_mut().for_each(|target| target.component = None);
    }
    // A service takes one operation at a time, and its own covers its components'.
    targets.dedup_by(|later, earlier| later.service == earlier.service && earlier.component.is_none());
    if let Some(pair) = targets.windows(2).find(|pair| pair[0].service == pair[1].service) {
        let service = &pair[0].service;
        model.notify(Health::Warning, format!("mark all of {service}, or one of its components"));
        return None;
    }
    let first = targets.first()?.clone();
    if kind != OperationKind::Deploy {
        targets.retain(|target| model.service_row(target).deployed.is_some());
    }
    if targets.is_empty() {
        say_not_deployed(model, &first);
    } else if kind == OperationKind::Deploy
        && targets.len() == 1
        && model.service_row(&first).mistake().is_some()
    {
        model.dialog = Some(Confirmation::EditAgain(first.service).into());
    } else if kind == OperationKind::Deploy && model.settings.config.has_master() {
        let actions = targets.into_iter().map(|target| Action::new(kind, target)).collect();
        return dialog::ask(model, Question::Plans { actions, again: false });
    } else {
        offer(model, Confirmation::Operate(kind, targets));
    }
    None
}

/// What was said of the service's last change is no longer news.
fn begin(model: &mut Model, service: &ServiceName, is_action: bool) {
    model.marks.retain(|mark| mark.service != *service);
    model.reports.retain(|report| report.service.as_ref() != Some(service));
    model.page.take_if(|page| matches!(page, Page { topic: Topic::Why(..), .. }));
    if is_action {
        model.preparing.entry(service.clone()).or_default();
    }
}

pub fn carry_out(model: &mut Model, confirmation: Confirmation) -> Vec<Effect> {
    let as_planned = |Proposal { action, plan }| {
        Some(Request::Act(Action { plan_token: Some(plan.ok()?.token), ..action }))
    };
    let requests = match confirmation {
        Confirmation::EditAgain(service) => return vec![Effect::Edit(service)],
        Confirmation::Quit => return vec![Effect::Quit],
        Confirmation::Mcp(arguments) => return vec![Effect::Run(Program::Mcp(arguments))],
        _ if !is_live(model) => Vec::new(),
        Confirmation::Waiting(..) | Confirmation::Refused(..) | Confirmation::Choose(_) => Vec::new(),
        Confirmation::Operate(kind, targets) => {
            targets.into_iter().map(|it| Request::Act(Action::new(kind, it))).collect()
        }
        Confirmation::Planned { proposals, .. } => proposals.into_iter().filter_map(as_planned).collect(),
        Confirmation::Move(destination) => vec![Request::Migrate(destination.migration)],
        Confirmation::Snapshot(spec) => vec![Request::Snapshot(spec.name)],
        Confirmation::Drill(service, _) => vec![Request::Drill(service)],
        Confirmation::DataRollback(service, snapshot) => {
            let rollback = Action::new(OperationKind::Rollback, service.into());
            vec![Request::DataRollback(Action { revision: Some(snapshot.revision), ..rollback }, snapshot)]
        }
        Confirmation::RemoveAside(folder) => return vec![Effect::RemoveAside(folder)],
        Confirmation::Purge(purge) => return vec![Effect::Purge(purge)],
        Confirmation::Invite(invitation) => return vec![Effect::Invite(invitation)],
        Confirmation::RemoveSnapshot(snapshot) => return vec![Effect::RemoveSnapshot(snapshot)],
        Confirmation::Restore(service, snapshot, path) => {
            vec![Request::Restore(service, Restoration { id: Some(snapshot.id), node: None, path })]
        }
        Confirmation::Cancel(service, shown) => {
            let running = model.fleet.services.get(&service).and_then(|it| it.running_operation());
            if running.is_none_or(|running| running.id != shown.id) {
                model.notify(
                    Health::Warning,
                    format!("that {} of {service} has ended already", noun(shown.kind())),
                );
                return Vec::new();
            }
            vec![Request::Cancel(service)]
        }
        Confirmation::Drain(node, _) if model.emptying.contains_key(&node) => Vec::new(),
        Confirmation::Drain(node, _) => {
            model.emptying.insert(node.clone(), "draining".into());
            return vec![Effect::Drain(node)];
        }
        Confirmation::Resume(node) => {
            model.emptying.remove(&node);
            return vec![Effect::Resume(node)];
        }
        Confirmation::Label(node, labels) => return vec![Effect::Label(node, labels)],
        Confirmation::RunNow(target) => return vec![Effect::RunNow(target)],
        Confirmation::SetSecret(name, value) => return vec![Effect::SetSecret(name, value)],
        Confirmation::Maintenance(service, on) => return vec![Effect::Maintenance(service, on)],
        Confirmation::TestAlerts => return vec![Effect::TestAlerts],
        Confirmation::Sync(items) => {
            let changed = items.iter().filter(|item| matches!(item.verdict, Verdict::Change(_)));
            changed.for_each(|item| begin(model, &item.service, true));
            return vec![Effect::Sync(items)];
        }
    };
    requests.iter().for_each(|request| begin(model, request.service(), matches!(request, Request::Act(_))));
    requests.into_iter().map(Effect::Perform).collect()
}

pub fn after_import(model: &mut Model, result: Result<(ServiceName, String), String>) -> Option<Effect> {
    let (service, notes) =
        result.map_err(|why| model.report(Report::new(Health::Bad, "cannot import", why))).ok()?;
    if !notes.is_empty() {
        let report = Report::new(
            Health::Warning,
            format!("{service}.toml is imported; see to these before it works"),
            notes,
        );
        model.report(Report { service: Some(service.clone()), ..report });
    }
    Some(Effect::Edit(service))
}

pub fn after_edit(
    model: &mut Model,
    service: ServiceName,
    result: Result<Option<DefinitionFile>, String>,
) -> Option<Effect> {
    let file = match result {
        Ok(Some(file)) => file,
        Ok(None) => {
            model.notify(Health::Idle, format!("{service}.toml was left as offered, so it is discarded"));
            return None;
        }
        Err(why) => {
            model.report(Report::new(Health::Bad, format!("cannot edit {service}.toml"), why));
            return None;
        }
    };
    model.definitions.insert(service.clone(), file);
    reveal(model, Pane::Services, &Row::Service(service.clone().into()));
    let row = model.whole_service(&service);
    if row.mistake().is_some() {
        model.dialog = Some(Confirmation::EditAgain(service).into());
    } else if row.deployed.is_none() || row.is_edited() || row.is_unmanaged() {
        return propose_for(model, OperationKind::Deploy, vec![service.into()]);
    } else {
        model.notify(Health::Good, format!("{service}.toml is the same as what is deployed"));
    }
    None
}

pub fn shell(model: &mut Model) -> Option<Effect> {
    let target = need_target(model)?;
    let row = model.service_row(&target);
    let (names, mut places) = (row.component_names(), Vec::new());
    for name in &names {
        let component = (names.len() > 1).then(|| (*name).clone()).or(target.component.clone());
        let nodes =
            row.copies().map(|it| it.copy.filter(|_| row.copies().count() > 1).map(|it| it.node.clone()));
        places.extend(nodes.map(|node| (Target { component: component.clone(), ..target.clone() }, node)));
    }
    if row.deployed.is_none() {
        model.notify(Health::Warning, format!("{target} is not deployed"));
    } else if is_live(model) {
        if places.len() < 2 {
            return Some(Effect::Shell(target, None));
        }
        model.dialog = Some(Confirmation::Choose(Menu::Shells(places)).into());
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
