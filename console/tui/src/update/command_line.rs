//! What `:` offers, and what choosing it does.

use std::cmp::Reverse;

use jiff::{
    Timestamp,
    civil::{DateTime, Time},
};
use mcp_proto::names::Target;
use nucleo_matcher::{
    Config, Matcher, Utf32Str,
    pattern::{AtomKind, CaseMatching, Normalization, Pattern},
};

use super::{everyday, navigate, run};
use crate::{
    commands::{Command, actions},
    event::Effect,
    model::{Choice, Model, Pane, Row, Suggestion},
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
        jump(
            route.label(),
            Pane::Routes,
            Row::Route(route.hostname.clone(), route.node.clone(), route.label()),
        )
    });
    let themes =
        model.settings.themes.names().map(|name| offer(format!("theme {name}"), Choice::Theme(name.into())));
    let own = model
        .user_commands()
        .filter(|it| model.allows(*it))
        .map(|it| offer(model.describe(it).0.into(), Choice::Run(it)));
    let fleets = model
        .settings
        .fleets
        .iter()
        .map(|(name, file)| offer(format!("fleet {name}"), Choice::Fleet(file.clone())));
    commands.chain(own).chain(services).chain(nodes).chain(routes).chain(themes).chain(fleets).collect()
}

/// A time of day is the last that there was.
fn parse_time(model: &Model, typed: &str) -> Option<Timestamp> {
    let (zone, now) = (&model.settings.time_zone, model.master_now());
    let of_day = || {
        let time: Time =
            Time::strptime("%H:%M:%S", typed).or_else(|_| Time::strptime("%H:%M", typed)).ok()?;
        let today = zone.to_datetime(now).date();
        [today, today.yesterday().ok()?]
            .into_iter()
            .filter_map(|day| zone.to_timestamp(day.to_datetime(time)).ok())
            .find(|it| *it <= now)
    };
    let dated = || zone.to_timestamp(typed.parse::<DateTime>().ok().filter(|_| typed.contains('-'))?).ok();
    typed.parse().ok().or_else(of_day).or_else(dated)
}

/// What is typed in full, with no name to complete.
fn spelled_out(model: &Model, typed: &str) -> Option<Choice> {
    if let Some(time) = parse_time(model, typed.trim()) {
        return Some(Choice::Time(time));
    }
    let (verb, rest) = typed.split_once(' ')?;
    let command = actions()
        .find(|action| action.name == verb)
        .map(|action| action.command)
        .filter(|it| model.allows(*it))?;
    let named =
        rest.trim().split_once(' ').and_then(|(target, text)| Some((target.parse::<Target>().ok()?, text)));
    let is_answer = rest.contains('=') || rest.trim().parse::<u32>().is_ok();
    match command {
        Command::Mcp => Some(Choice::Mcp(rest.into())),
        Command::Scale | Command::Set => {
            let (target, text) =
                named.or_else(|| Some((model.current_target().filter(|_| is_answer)?, rest)))?;
            Some(Choice::Answer(command, target, text.trim().into()))
        }
        _ => None,
    }
}

/// The best first.
pub fn suggest(model: &Model, typed: &str) -> Vec<Suggestion> {
    // Fingers that know vi mean this, whatever service begins with a q.
    let typed = if matches!(typed, "q" | "q!") { "quit" } else { typed.trim_start() };
    if let Some(choice) = spelled_out(model, typed) {
        return vec![Suggestion { text: typed.trim_end().into(), choice }];
    }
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

pub fn choose(model: &mut Model, choice: Choice) -> Result<Option<Effect>, String> {
    match choice {
        Choice::Run(command) => return Ok(run(model, command)),
        Choice::RunOn(command, pane, row) => {
            jump(model, pane, &row);
            // The name that was typed is the target: not the marks, nor a neighbour if it has just gone.
            model.marks.clear();
            return Ok((model.current_row() == Some(row)).then(|| run(model, command)).flatten());
        }
        Choice::Jump(pane, row) => jump(model, pane, &row),
        Choice::Theme(name) => {
            model.theme = model.settings.themes.get(&name).map_err(|error| error.to_string())?
        }
        Choice::Fleet(file) => return Ok(everyday::switch(model, file)),
        Choice::Time(time) => navigate::go_to_time(model, time),
        Choice::Answer(command, target, text) => {
            return everyday::propose_setting(model, command, target, &text);
        }
        Choice::Mcp(text) => everyday::propose_mcp(model, &text),
    }
    Ok(None)
}

fn jump(model: &mut Model, pane: Pane, row: &Row) {
    navigate::focus(model, pane);
    navigate::reveal(model, pane, row);
}
