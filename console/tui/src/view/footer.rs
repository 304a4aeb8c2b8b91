//! The bottom of the screen: hints or the prompt, the command line's suggestions, and notices.

use mcp_proto::v1::OperationKind::{Deploy, Restart, Start, Stop};
use ratatui::layout::{Position, Rect};
use tui_input::Input;

use super::{
    Layout,
    canvas::{Canvas, Spans, cells, head, inside, padded, width_of},
};
use crate::{
    commands::{Command, LogCommand, actions},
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
        Some(_) => vec![Operate(Deploy), Operate(Stop), Operate(Restart), Logs, Why],
    };
    match (model.page.as_ref().map(|page| &page.topic), model.focus) {
        (Some(Topic::Help), _) => vec![Back],
        (Some(Topic::Audit(..)), _) => vec![Back, Audit],
        (Some(Topic::Why(..)), _) => vec![Back, Why, Operate(Restart), Operate(Deploy), Logs],
        (Some(Topic::Details(Row::Service(_))), _) => {
            [vec![Back], for_service, vec![Shell, Snapshot, Restore, Rollback, Migrate, Copy]].concat()
        }
        (Some(Topic::Details(Row::Route(..))), _) => vec![Back, CopyCurl, Copy, Why, Logs],
        (Some(Topic::Details(Row::Node(_))), _) => vec![Back, Drain, Resume, Copy],
        (Some(Topic::Details(Row::Alert { .. })), _) => vec![Back, Silence, Copy],
        (Some(Topic::Details(_)), _) => vec![Back, Copy],
        (None, Pane::Services) => {
            let more = vec![Details, Filter, Palette, Rollback, Migrate, Shell, Mark, Problems, Sort, Zoom];
            let is_folded =
                row.is_some_and(|it| it.component_names().len() > 1 && !model.expanded.contains(it.name));
            [for_service, Vec::from_iter(is_folded.then_some(Right)), more].concat()
        }
        (None, Pane::Nodes) => vec![Details, Drain, Resume, Filter, Sort, Problems, Copy, Zoom, Palette],
        (None, Pane::Routes) => vec![Details, CopyCurl, Why, Logs, Filter, Copy, Sort, Zoom, Palette],
        (None, Pane::Events) => vec![Details, Filter, Problems, Logs, Silence, Audit, Copy, Zoom, Palette],
        (None, Pane::Logs) => {
            let found = [LogCommand::OlderMatch, LogCommand::NewerMatch].map(Log);
            let found = found.into_iter().filter(|_| !model.logs.pattern().is_empty());
            let modes =
                [LogCommand::OnlyMatching, LogCommand::Wrap, LogCommand::Timestamps, LogCommand::Save]
                    .map(Log);
            [Back, Log(LogCommand::Follow), Filter]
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
        let key = model.settings.keymap.keys(command).next()?.to_string();
        let word = match command {
            Command::Filter if model.focus == Pane::Logs => "search",
            Command::NextPane => "pane",
            Command::Right => "unfold",
            _ => command.name(),
        };
        Some(vec![model.theme.span(Role::Accent, key), model.theme.span(Role::Muted, format!(" {word}  "))])
    };
    let always = match Layout::is_compact(model) {
        true => [Command::NextPane, Command::Help],
        false => [Command::Help, Command::Quit],
    };
    let always: Spans = always.into_iter().filter_map(hint).flatten().collect();
    let mut spans = Vec::new();
    let allowed = commands_at_hand(model).into_iter().filter(|it| {
        !(it.changes_something() && model.is_readonly()
            || it.needs_master() && !model.settings.config.has_master())
    });
    for hint in allowed.filter_map(hint) {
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
    let (secret_label, mask);
    let mut input = &prompt.input;
    let (label, advice) = match &prompt.purpose {
        Purpose::Search if model.logs.only_matching => ("&", "enter keeps it, esc clears it"),
        Purpose::Filter(_) | Purpose::Search => ("/", "enter keeps it, esc clears it"),
        Purpose::NewService => ("Name of the new service: ", "esc cancels"),
        Purpose::SecretName => ("Name of the secret: ", "esc cancels"),
        Purpose::SecretValue(name) => {
            secret_label = format!("Value of {name}: ");
            mask = Input::new("*".repeat(input.value().chars().count())).with_cursor(input.cursor());
            input = &mask;
            (secret_label.as_str(), "esc cancels")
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
            Choice::Run(command) | Choice::RunOn(command, ..) => {
                actions().find(|action| action.command == *command).map_or("", |action| action.help)
            }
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
