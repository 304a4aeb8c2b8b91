//! What `:` offers, and what choosing it does.

use std::cmp::Reverse;

use mcp_proto::names::Target;
use nucleo_matcher::{
    Config, Matcher, Utf32Str,
    pattern::{AtomKind, CaseMatching, Normalization, Pattern},
};

use super::{navigate, run};
use crate::{
    commands::{Command, actions},
    event::Effect,
    model::{Choice, Health, Model, Pane, Row, Suggestion},
};

const MOST_SUGGESTIONS: usize = 60;

/// Every service, and the components of those that have several.
fn targets(model: &Model) -> impl Iterator<Item = Target> {
    model.service_names().flat_map(|service| {
        let components = Some(model.whole_service(service).component_names()).filter(|names| names.len() > 1);
        let parts = [None].into_iter().chain(components.into_iter().flatten().cloned().map(Some));
        parts.map(|component| Target { service: service.clone(), component })
    })
}

fn candidates(model: &Model, typed: &str) -> Vec<Suggestion> {
    let offer = |text: String, choice| Suggestion { text, choice };
    let allowed = || actions().filter(|action| !(action.command.changes_something() && model.is_readonly()));
    let verb = typed.split_once(' ').map(|(verb, _)| verb);
    let takes_target = |command: Command| command.takes_service() || command.takes_node();
    if let Some(action) = allowed().find(|action| Some(action.name) == verb && takes_target(action.command)) {
        let on = |name: String, pane, row| {
            offer(format!("{} {name}", action.name), Choice::RunOn(action.command, pane, row))
        };
        let mut all = vec![offer(action.name.into(), Choice::Run(action.command))];
        if action.command.takes_node() {
            all.extend(
                model.fleet.nodes.keys().map(|it| on(it.to_string(), Pane::Nodes, Row::Node(it.clone()))),
            );
        } else {
            all.extend(targets(model).map(|it| on(it.to_string(), Pane::Services, Row::Service(it))));
        }
        return all;
    }
    let jump = |text: String, pane, row| offer(text, Choice::Jump(pane, row));
    let commands = allowed().map(|action| offer(action.name.into(), Choice::Run(action.command)));
    let services =
        targets(model).map(|target| jump(target.to_string(), Pane::Services, Row::Service(target)));
    let nodes =
        model.fleet.nodes.keys().map(|name| jump(name.to_string(), Pane::Nodes, Row::Node(name.clone())));
    let routes = model.fleet.public_routes().into_iter().map(|route| {
        jump(route.hostname.to_string(), Pane::Routes, Row::Route(route.hostname.clone(), route.node.clone()))
    });
    let themes =
        model.settings.themes.names().map(|name| offer(format!("theme {name}"), Choice::Theme(name.into())));
    commands.chain(services).chain(nodes).chain(routes).chain(themes).collect()
}

/// The best first.
pub fn suggest(model: &Model, typed: &str) -> Vec<Suggestion> {
    // Fingers that know vi mean this, whatever service begins with a q.
    let typed = if matches!(typed, "q" | "q!") { "quit" } else { typed.trim_start() };
    let pattern = Pattern::new(typed, CaseMatching::Ignore, Normalization::Smart, AtomKind::Fuzzy);
    let (mut matcher, mut buffer) = (Matcher::new(Config::DEFAULT), Vec::new());
    let scored = candidates(model, typed).into_iter().filter_map(|suggestion| {
        let score = pattern.score(Utf32Str::new(&suggestion.text, &mut buffer), &mut matcher)?;
        let length = if typed.is_empty() || typed.ends_with(' ') { 0 } else { suggestion.text.len() };
        Some(((suggestion.text != typed.trim(), Reverse(score), length), suggestion))
    });
    let mut scored: Vec<_> = scored.collect();
    scored.sort_by_key(|(rank, _)| *rank);
    scored.into_iter().take(MOST_SUGGESTIONS).map(|(_, suggestion)| suggestion).collect()
}

pub fn choose(model: &mut Model, choice: Choice) -> Option<Effect> {
    match choice {
        Choice::Run(command) => return run(model, command),
        Choice::RunOn(command, pane, row) => {
            jump(model, pane, &row);
            // The name that was typed is the target: not the marks, nor a neighbour if it has just gone.
            model.marks.clear();
            return (model.current_row() == Some(row)).then(|| run(model, command))?;
        }
        Choice::Jump(pane, row) => jump(model, pane, &row),
        Choice::Theme(name) => match model.settings.themes.get(&name) {
            Ok(theme) => model.theme = theme,
            Err(error) => model.notify(Health::Bad, error.to_string()),
        },
    }
    None
}

fn jump(model: &mut Model, pane: Pane, row: &Row) {
    navigate::focus(model, pane);
    navigate::reveal(model, pane, row);
}
