//! Scheduled components' runs, and commands that are run once.

use mcp_proto::{names::Target, v1::Run};

use super::{changes, navigate, prompt};
use crate::{
    event::Effect,
    model::{Confirmation, Dialog, Health, Menu, Model, Pane, Purpose, Row, RunChoice},
};

/// The next run of each component, and then those that were, newest first.
fn choices(model: &Model, target: &Target) -> Vec<RunChoice> {
    let jobs = model.service_row(target).jobs();
    let targets =
        jobs.iter().map(|it| Target { component: Some(it.component.name.clone()), ..target.clone() });
    let mut runs = Vec::from_iter(
        targets
            .clone()
            .zip(&jobs)
            .flat_map(|(target, it)| it.job.runs.iter().map(move |run| (target.clone(), run))),
    );
    runs.sort_by_key(|(_, run)| std::cmp::Reverse(run.started_at.parse::<jiff::Timestamp>().ok()));
    let begun = runs.into_iter().map(|(target, run)| RunChoice::Begun(target, run.clone().into()));
    targets.map(RunChoice::Next).chain(begun).collect()
}

pub fn open(model: &mut Model) {
    let Some(target) = navigate::need_target(model) else { return };
    match choices(model, &target) {
        choices if choices.is_empty() => {
            model.notify(Health::Idle, format!("nothing of {target} has a `schedule`"))
        }
        choices => model.dialog = Some(Confirmation::Choose(Menu::Runs(target, choices)).into()),
    }
}

pub fn keep(model: &mut Model) {
    let Some(Dialog { confirmation: Confirmation::Choose(Menu::Runs(target, _)), .. }) = &model.dialog else {
        return;
    };
    let menu = Menu::Runs(target.clone(), choices(model, target));
    if let Some(dialog) = &mut model.dialog {
        dialog.position = dialog.position.min(menu.last_entry());
        dialog.confirmation = Confirmation::Choose(menu);
    }
}

pub fn show_log(model: &mut Model, target: Target, run: &Run) {
    (model.dialog, model.page, model.focus) = (None, None, Pane::Services);
    model.marks.clear();
    let is_alone = model.whole_service(&target.service).component_names().len() == 1;
    navigate::reveal(
        model,
        Pane::Services,
        &Row::Service(if is_alone { target.service.into() } else { target }),
    );
    if let Ok(start) = run.started_at.parse() {
        navigate::go_to_time(model, start);
    }
}

pub fn propose_run(model: &mut Model) {
    let Some(target) = changes::need_deployed(model).and(model.current_target()) else { return };
    let row = model.service_row(&target);
    match &row.jobs()[..] {
        [only] => {
            let component = Some(only.component.name.clone());
            changes::offer(model, Confirmation::RunNow(Target { component, ..target }));
        }
        [_, ..] => open(model),
        [] if row.component_names().len() > 1 => prompt::open_command_line(model, &format!("run {target}/")),
        [] => prompt::open(model, Purpose::Run(target), String::new()),
    }
}

/// `mcp run` gets the terminal, so that the command's output stays to be read.
pub fn propose_command(model: &mut Model, target: &Target, text: &str) -> Result<Option<Effect>, String> {
    super::everyday::propose_mcp_with(model, &["run", &target.to_string(), "--"], text)
}
