//! The bottom of the screen: hints or the prompt, the command line's suggestions, and notices.

use mcp_proto::v1::OperationKind::{Deploy, Restart, Start, Stop};
use ratatui::layout::{Position, Rect};
use tui_input::Input;

use super::{
    Layout,
    canvas::{Canvas, Spans, cells, head, inside, padded, width_of},
};
use crate::{
    commands::{Command, LogCommand, Scope, TimelineCommand},
    model::{Choice, Health, Model, Pane, Prompt, Purpose, Row, State, Suggestion, Topic},
    theme::{Coloured, Role},
};

const SUGGESTIONS_IN_VIEW: usize = 8;

/// Returns where the cursor belongs, if anywhere.
pub fn draw(canvas: &mut Canvas, model: &Model, layout: &Layout) -> Option<Position> {
    let line = padded(layout.footer);
    if let Some(notice) = &model.notice {
        let glyph =
            if notice.health == Health::Idle { String::new() } else { format!("{} ", notice.health.tick()) };
        let role = if notice.health == Health::Idle { Role::Accent } else { notice.health.role() };
        canvas.caption(layout.body, vec![model.theme.span(role, glyph + &notice.text)]);
    }
    let Some(prompt) = &model.prompt else {
        if model.dialog.is_none() {
            canvas.line(line, hints(model, line.width.into()));
        }
        return None;
    };
    if let Purpose::CommandLine { suggestions, chosen } = &prompt.purpose {
        draw_suggestions(canvas, model, layout.body, suggestions, *chosen);
    }
    draw_prompt(canvas, model, line, prompt)
}

/// The most useful first.
fn commands_at_hand(model: &Model) -> Vec<Command> {
    use Command::*;
    let target = model.current_target();
    let row = target.as_ref().map(|target| model.service_row(target));
    let for_service = match row.map(|row| row.state()) {
        None if model.page.is_none() && model.focus == Pane::Services => return vec![New, Filter, Palette],
        None => Vec::new(),
        Some(State::Invalid) => vec![Edit, New],
        Some(State::NotDeployed) => vec![Operate(Deploy), Edit, New],
        Some(State::Changing(_)) => vec![Cancel, Logs, Why],
        Some(state) if state.health() == Health::Idle => vec![Operate(Start), Operate(Deploy), Logs, Why],
        Some(State::Maintenance) => vec![Actions, Logs, Operate(Restart)],
        Some(State::Failing) => vec![Rollback, Requests, Logs, Why, Operate(Restart)],
        Some(_) if row.is_some_and(|it| !it.jobs().is_empty()) => {
            vec![Jobs, Operate(Deploy), Operate(Stop), Logs, Why]
        }
        Some(_) => vec![Operate(Deploy), Operate(Stop), Operate(Restart), Logs, Why],
    };
    match (model.page.as_ref().map(|page| &page.topic), model.focus) {
        (Some(Topic::Help), _) => vec![Back],
        (Some(Topic::Timeline(_)), _) => {
            let more =
                if target.is_some() { vec![Rollback, Logs, Requests, Details] } else { vec![Details, Drain] };
            [vec![Left, Time(TimelineCommand::ZoomIn), Time(TimelineCommand::NextError)], more].concat()
        }
        (Some(Topic::Requests(_)), _) => vec![Back, Problems, Timeline, Logs, Rollback],
        (Some(Topic::Line), _) => vec![Back, Left, Copy],
        (Some(Topic::Invite(..)), _) => vec![Copy, Back],
        (Some(Topic::Audit(..)), _) => vec![Back, Audit],
        (Some(Topic::Masters | Topic::Loss(..)), _) => vec![Back],
        (Some(Topic::Why(..)), _) => vec![Back, Why, Operate(Restart), Operate(Deploy), Logs],
        (Some(Topic::Details(Row::Service(_))), _) => {
            [vec![Back], for_service, vec![Timeline, Actions, Shell, Snapshot, Restore, Migrate, Copy]]
                .concat()
        }
        (Some(Topic::Details(Row::Route(..))), _) => vec![Back, CopyCurl, Copy, Why, Logs],
        (Some(Topic::Details(Row::Node(_))), _) => vec![Back, Timeline, Drain, Resume, Copy],
        (Some(Topic::Details(Row::Alert { .. })), _) => vec![Back, Silence, Copy],
        (Some(Topic::Details(_)), _) => vec![Back, Copy],
        (None, Pane::Services) => {
            let more = vec![
                Actions, Details, Filter, Palette, Rollback, Requests, Migrate, Shell, Mark, Problems, Sort,
                Zoom,
            ];
            let is_folded =
                row.is_some_and(|it| it.component_names().len() > 1 && !model.expanded.contains(it.name));
            [
                Vec::from_iter(row.and_then(|it| it.deployed).map(|_| Open)),
                for_service,
                Vec::from_iter(is_folded.then_some(Right)),
                more,
            ]
            .concat()
        }
        (None, Pane::Nodes) => {
            vec![Open, Timeline, Drain, Resume, Filter, Sort, Problems, Copy, Zoom, Palette]
        }
        (None, Pane::Routes) => vec![Open, CopyCurl, Why, Logs, Filter, Copy, Sort, Zoom, Palette],
        (None, Pane::Events) => vec![Open, Filter, Problems, Logs, Silence, Audit, Copy, Zoom, Palette],
        (None, Pane::Logs) => {
            let found = [LogCommand::OlderMatch, LogCommand::NewerMatch].map(Log);
            let found = found.into_iter().filter(|_| !model.logs.pattern().is_empty());
            let modes = [
                LogCommand::OnlyMatching,
                LogCommand::Raw,
                LogCommand::Wrap,
                LogCommand::Timestamps,
                LogCommand::Save,
            ]
            .map(Log);
            [Back, Log(LogCommand::Follow), Filter, Open]
                .into_iter()
                .chain(found)
                .chain(modes)
                .chain([Copy, Zoom])
                .collect()
        }
    }
}

fn hints(model: &Model, width: usize) -> Spans {
    let hint = |command: Command| {
        let key_of = |command| Some(model.settings.keymap.keys(command).next()?.to_string());
        let key = match command {
            Command::Left => Some(key_of(command)? + "/" + &key_of(Command::Right)?)
                .map(|keys| keys.replace("left/right", "←→"))?,
            Command::Time(TimelineCommand::ZoomIn) => {
                key_of(command)? + &key_of(Command::Time(TimelineCommand::ZoomOut))?
            }
            _ => key_of(command)?,
        };
        let word = match command {
            Command::Open if model.focus == Pane::Logs => "whole",
            Command::Open
                if matches!(model.focus, Pane::Services | Pane::Events)
                    && model.current_target().is_some() =>
            {
                "timeline"
            }
            Command::Open => "details",
            Command::Left => "move",
            Command::Time(TimelineCommand::ZoomIn) => "zoom",
            Command::Problems if model.page.is_some() => "5xx only",
            Command::Filter if model.focus == Pane::Logs => "search",
            Command::NextPane => "pane",
            Command::Right => "unfold",
            _ => command.name(),
        };
        Some(vec![model.theme.span(Role::Accent, key), model.theme.span(Role::Muted, format!(" {word}  "))])
    };
    let always = match Layout::is_compact(model) {
        _ if model.scope() == Scope::Timeline => [Command::Back, Command::Help],
        true => [Command::NextPane, Command::Help],
        false => [Command::Help, Command::Quit],
    };
    let always: Spans = always.into_iter().filter_map(hint).flatten().collect();
    let mut spans = Vec::new();
    let mut allowed = Vec::new();
    for command in commands_at_hand(model).into_iter().filter(|it| model.allows(*it)) {
        allowed.extend((!allowed.contains(&command)).then_some(command));
    }
    for hint in allowed.into_iter().filter_map(hint) {
        if width_of(&spans) + width_of(&hint) + width_of(&always) > width + 2 {
            break;
        }
        spans.extend(hint);
    }
    spans.extend(always);
    if let Some(last) = spans.last_mut() {
        last.content = last.content.trim_end().to_owned().into();
    }
    spans
}

fn draw_prompt(canvas: &mut Canvas, model: &Model, line: Rect, prompt: &Prompt) -> Option<Position> {
    let (own_label, mask);
    let mut input = &prompt.input;
    let (label, advice) = match &prompt.purpose {
        Purpose::Search => {
            (if model.logs.only_matching { "&" } else { "/" }, "a regular expression; !WORD leaves lines out")
        }
        Purpose::Filter(_) => ("/", "enter keeps it, esc clears it"),
        Purpose::Scale(service) => {
            own_label = format!("Copies of {service}: ");
            (own_label.as_str(), "enter shows the plan")
        }
        Purpose::Forward(target) => {
            own_label = format!("Port of {target}: ");
            let is_open = model.forwards.contains_key(&target.service);
            (
                own_label.as_str(),
                if is_open { "[LOCAL:]PORT, or nothing to end its forwards" } else { "PORT, or LOCAL:PORT" },
            )
        }
        Purpose::Set(target) => {
            own_label = format!("Set on {target}: ");
            (own_label.as_str(), "image=, env.NAME=, memory= or cpus=")
        }
        Purpose::RestorePath(service, _) => {
            own_label = format!("Restore in {service}: ");
            (own_label.as_str(), "a path from the top of its data folder")
        }
        Purpose::AddNode => ("Add the machine: ", "USER@HOST [--role edge] [--name NAME]"),
        Purpose::AddMaster => ("Add the masters: ", "USER@HOST USER@HOST"),
        Purpose::RemoveNode(_) => ("Remove the node: ", "[--clean] [--force]"),
        Purpose::InviteUser => ("Invite: ", "NAME [viewer|operator|admin [SERVICE...]]"),
        Purpose::InviteNode => ("Invite the node: ", "NAME [worker|edge]"),
        Purpose::NewService => ("New service: ", "its name, or the path of a compose file"),
        Purpose::Run(target) => {
            own_label = format!("Run once in {target}: ");
            (own_label.as_str(), "a command, or nothing for its own")
        }
        Purpose::Label(node) => {
            own_label = format!("Labels of {node}: ");
            (own_label.as_str(), "KEY=VALUE, or KEY- to remove one")
        }
        Purpose::SecretName => ("Name of the secret: ", "esc cancels"),
        Purpose::SecretValue(name) => {
            own_label = format!("Value of {name}: ");
            mask = Input::new("*".repeat(input.value().chars().count())).with_cursor(input.cursor());
            input = &mask;
            (own_label.as_str(), "esc cancels")
        }
        Purpose::CommandLine { .. } => (":", "tab completes, enter runs"),
    };
    let (text, room) = (input.value(), usize::from(line.width).saturating_sub(label.len() + 1));
    let scroll = input.visual_scroll(room);
    let shown = &text[head(text, scroll).len()..];
    let spans = vec![model.theme.span(Role::Focus, label), model.theme.span(Role::Text, shown)];
    if width_of(&spans) + advice.len() + 4 < line.width.into() {
        canvas.line_at_right(line, vec![model.theme.span(Role::Muted, advice)]);
    }
    canvas.line(line, spans);
    let x = line.x.saturating_add(cells(label.len() + input.visual_cursor().saturating_sub(scroll)));
    Some(Position { x, y: line.y }).filter(|position| line.contains(*position))
}

fn draw_suggestions(
    canvas: &mut Canvas,
    model: &Model,
    body: Rect,
    suggestions: &[Suggestion],
    chosen: usize,
) {
    if suggestions.is_empty() {
        return;
    }
    let height = cells(suggestions.len().min(SUGGESTIONS_IN_VIEW) + 2).min(body.height);
    let area = Rect { y: body.bottom() - height, height, width: body.width.min(80), ..body };
    canvas.clear(area);
    canvas.frame(area, Role::Focus, Vec::new());
    let first = (chosen + 1).saturating_sub(inside(area).height.into());
    let widest =
        suggestions.iter().map(|it| it.text.len()).max().unwrap_or(0).min(usize::from(area.width) / 2);
    for (row, (index, Suggestion { text, choice })) in
        inside(area).rows().zip(suggestions.iter().enumerate().skip(first))
    {
        let about = match choice {
            Choice::Run(command) | Choice::RunOn(command, ..) | Choice::Answer(command, ..) => {
                model.describe(*command).1
            }
            Choice::Fleet(_) => "switch to this fleet",
            Choice::Time(_) => "go to this time",
            Choice::Mcp(_) => "run it on this fleet",
            Choice::Jump(Pane::Nodes, _) => "go to this node",
            Choice::Jump(Pane::Routes, _) => "go to this route",
            Choice::Jump(..) => "go to this service",
            Choice::Theme(_) => "use these colours",
        };
        let pointer = model.theme.span(Role::Accent, if index == chosen { "▶" } else { " " });
        let name = model.theme.span(Role::Text, format!("{text:widest$}  "));
        canvas.line(row, vec![pointer, name, model.theme.span(Role::Muted, about)]);
        if index == chosen {
            canvas.select(row);
        }
    }
}
