//! The rarer actions, which have no key: settings, invites, other fleets and other programs.

use std::{path::PathBuf, process::ExitStatus};

use mcp_client::{actions::changes::Action, workspace::settings::Setting};
use mcp_proto::{
    names::{Target, or_empty},
    v1::OperationKind,
};

use super::{changes, dialog};
use crate::{
    commands::Command,
    event::Effect,
    model::{Confirmation, Health, Hidden, Invitation, Menu, Model, Program, Question, Report, Row, Topic},
};

/// `text` is the number of copies for `scale`, and one `KEY=VALUE` for `set`.
pub fn propose_setting(
    model: &mut Model,
    command: Command,
    mut target: Target,
    text: &str,
) -> Result<Option<Effect>, String> {
    let setting = if command == Command::Scale { Setting::replicas(text)? } else { text.parse()? };
    target.component.take_if(|_| matches!(setting, Setting::Replicas(_)));
    let action = Action { settings: vec![setting], ..Action::new(OperationKind::Deploy, target) };
    Ok(dialog::ask(model, Question::Plans { actions: vec![action], again: false }))
}

pub fn propose_maintenance(model: &mut Model) {
    if let Some(service) = changes::need_deployed(model) {
        let is_on = model.fleet.services.get(&service).is_some_and(|it| it.in_maintenance);
        changes::offer(model, Confirmation::Maintenance(service, !is_on));
    }
}

/// With no text, it ends the service's forwards.
pub fn forward(model: &mut Model, target: &Target, text: &str) -> Result<Option<Effect>, String> {
    if text.is_empty() && model.forwards.remove(&target.service).is_some() {
        model.notify(Health::Good, format!("nothing leads to {} any more", target.service));
        return Ok(Some(Effect::EndForwards(target.service.clone())));
    }
    Ok(Some(Effect::Forward(target.clone(), text.parse()?)))
}

pub fn propose_mcp(model: &mut Model, text: &str) {
    match shlex::split(text) {
        Some(arguments) => model.dialog = Some(Confirmation::Mcp(arguments).into()),
        None => model.notify(Health::Warning, "a quote is not closed"),
    }
}

/// `mcp` gets the terminal, on which `ssh` and `sudo` may have questions.
pub fn propose_mcp_with(model: &mut Model, first: &[&str], typed: &str) -> Result<Option<Effect>, String> {
    let words = shlex::split(typed).ok_or("a quote is not closed")?;
    changes::offer(model, Confirmation::Mcp(first.iter().map(|it| it.to_string()).chain(words).collect()));
    Ok(None)
}

pub fn propose_remove_master(model: &mut Model) {
    let Some(node) = changes::need_node(model) else { return };
    match model.fleet.masters.masters.iter().find(|it| it.node == node.as_str()) {
        Some(master) => changes::offer(
            model,
            Confirmation::Mcp(vec!["master".into(), "remove".into(), master.name.clone()]),
        ),
        None => model.notify(Health::Warning, format!("{node} has no master")),
    }
}

pub fn ask_loss(model: &mut Model) -> Option<Effect> {
    let node = changes::need_node(model)?;
    model.page = Some(Topic::Loss(node.clone(), None).into());
    Some(Effect::PlanLoss(node))
}

pub fn offer_invite(
    model: &mut Model,
    invitation: Result<Invitation, String>,
) -> Result<Option<Effect>, String> {
    changes::offer(model, Confirmation::Invite(invitation?));
    Ok(None)
}

pub fn after_invite(model: &mut Model, invitation: Invitation, result: Result<Hidden, String>) {
    match result {
        Ok(command) => model.page = Some(Topic::Invite(invitation, command).into()),
        Err(why) => {
            model.report(Report::new(Health::Bad, format!("cannot invite {}", invitation.name()), why))
        }
    }
}

pub fn offer_actions(model: &mut Model) {
    use {
        Command::*,
        OperationKind::{Deploy, Restart, Start, Stop, Undeploy},
    };
    let Some(row) = model.current_row() else { return model.notify(Health::Warning, "select a row first") };
    let service = model.current_target().map(|target| model.service_row(&target).deployed.is_some());
    let mut commands = match service {
        _ if matches!(row, Row::Node(_)) => {
            vec![
                Timeline, Details, Drain, Resume, Label, Silence, Lose, Masters, AddNode, RemoveNode, Upgrade,
            ]
        }
        Some(true) => vec![
            Timeline,
            Logs,
            Requests,
            Why,
            Details,
            Operate(Deploy),
            Set,
            Scale,
            Rollback,
            Operate(Restart),
            Operate(Stop),
            Operate(Start),
            Shell,
            Run,
            Forward,
            Maintenance,
            Edit,
            Snapshot,
            Restore,
            Drill,
            RollbackData,
            Migrate,
            Cancel,
            Silence,
            Audit,
            Operate(Undeploy),
        ],
        Some(false) => vec![Operate(Deploy), Edit, Timeline, Logs, Details, Restore, Purge],
        None => vec![Details, Copy],
    };
    if model.current_target().is_some_and(|target| !model.service_row(&target).jobs().is_empty()) {
        commands.insert(0, Jobs);
    }
    commands.extend(model.user_commands());
    commands.retain(|command| model.allows(*command));
    model.dialog = Some(Confirmation::Choose(Menu::Actions(row, commands)).into());
}

pub fn run_user_command(model: &Model, index: usize) -> Option<Effect> {
    let (row, target) = (model.current_row(), model.current_target());
    let route = row.as_ref().and_then(|row| model.route(row));
    let route = route.or_else(|| model.routes_of(&target.as_ref()?.service).max_by_key(|route| route.public));
    let node = match &row {
        Some(Row::Node(node) | Row::Route(_, node, _)) => node.to_string(),
        _ => or_empty(target.as_ref().map(|target| model.service_row(target).nodes())),
    };
    let variables = vec![
        ("MCP_SERVICE", or_empty(target.as_ref().map(|it| &it.service))),
        ("MCP_COMPONENT", or_empty(target.as_ref().and_then(|it| it.component.as_ref()))),
        ("MCP_NODE", node),
        ("MCP_HOSTNAME", or_empty(route.map(|it| &it.hostname))),
        ("MCP_URL", or_empty(route.map(|it| it.url()))),
    ];
    Some(Effect::Run(Program::User(model.settings.config.console.commands.get(index)?.clone(), variables)))
}

pub fn after_program(model: &mut Model, name: &str, result: Result<ExitStatus, String>) {
    match result {
        Ok(status) if status.success() => model.notify(Health::Good, format!("{name}: done")),
        Ok(status) => model.notify(Health::Warning, format!("{name} ended with {status}")),
        Err(why) => model.report(Report::new(Health::Bad, format!("cannot run {name}"), why)),
    }
}

pub fn offer_fleets(model: &mut Model) {
    match &model.settings.fleets {
        fleets if fleets.iter().all(|(_, file)| *file == model.settings.config.file) => {
            model.notify(Health::Idle, "there is no other fleet; `mcp login --fleet NAME` adds one")
        }
        fleets => model.dialog = Some(Confirmation::Choose(Menu::Fleets(fleets.len())).into()),
    }
}

pub fn switch(model: &mut Model, file: PathBuf) -> Option<Effect> {
    let Some(service) = model.services_in_preparation().next() else { return Some(Effect::Switch(file)) };
    let why = format!("this console is still preparing the deploy of {service}; switch when it has");
    model.notify(Health::Warning, why);
    None
}
