//! Typing on the bottom line: a filter, a search, a name, a secret or a command.

use crossterm::event::{Event as TerminalEvent, KeyCode};
use mcp_proto::{
    labels::parse_change,
    names::{SecretName, ServiceName},
    text::is_unprintable,
};
use tui_input::{Input, InputRequest, backend::crossterm::to_input_request};

use super::{changes, command_line, everyday, jobs, logs};
use crate::{
    commands::Command,
    event::Effect,
    keymap::Key,
    model::{Confirmation, Health, Hidden, Invitation, Model, Pane, Prompt, Purpose},
};

/// Longer than any name or sensible search, and short enough to match against at every key.
const LONGEST_INPUT: usize = 256;
/// A longer one comes from a file.
const LONGEST_SECRET: usize = 4096;

pub fn open(model: &mut Model, purpose: Purpose, text: String) {
    model.prompt = Some(Prompt { purpose, input: Input::new(text) });
}

pub fn open_filter(model: &mut Model) {
    model.page = None;
    match model.focus {
        Pane::Logs => open(model, Purpose::Search, String::new()),
        pane => open(model, Purpose::Filter(pane), model.list(pane).filter.clone()),
    }
}

pub fn open_command_line(model: &mut Model, text: &str) {
    let suggestions = command_line::suggest(model, text);
    open(model, Purpose::CommandLine { suggestions, chosen: 0 }, text.into());
}

pub fn open_scale(model: &mut Model) {
    if let Some(service) = changes::need_deployed(model) {
        open(model, Purpose::Scale(service), String::new());
    }
}

pub fn open_forward(model: &mut Model) {
    if let Some(target) = changes::need_deployed(model).and(model.current_target()) {
        open(model, Purpose::Forward(target), String::new());
    }
}

/// It offers the image, which is what is most often set.
pub fn open_set(model: &mut Model) {
    let Some(target) = changes::need_deployed(model).and(model.current_target()) else { return };
    let row = model.service_row(&target);
    if row.component_names().len() > 1 {
        return open_command_line(model, &format!("set {target}/"));
    }
    let image = row.components().map(|it| &it.image).find(|image| !image.is_empty());
    let text = image.map_or("env.".into(), |image| format!("image={image}"));
    open(model, Purpose::Set(target), text);
}

pub fn open_label(model: &mut Model) {
    if let Some(node) = changes::need_node(model) {
        open(model, Purpose::Label(node), String::new());
    }
}

pub fn open_remove_node(model: &mut Model) {
    if let Some(node) = changes::need_node(model) {
        open(model, Purpose::RemoveNode(node), String::new());
    }
}

pub fn open_new_service(model: &mut Model) {
    open(model, Purpose::NewService, String::new());
}

/// With no name, it asks for that first.
pub fn open_secret(model: &mut Model, name: Option<SecretName>) {
    open(model, name.map_or(Purpose::SecretName, Purpose::SecretValue), String::new());
}

/// A secret that lost a part would be wrong unseen, so one that the prompt can't hold whole is refused.
fn refuse_secret(model: &mut Model, name: &SecretName) {
    model.prompt = None;
    model.notify(
        Health::Warning,
        format!("this takes one short line; in a shell, use `mcp secret set {name} < FILE`"),
    );
}

pub fn press(model: &mut Model, key: Key) -> Option<Effect> {
    match key {
        Key::Plain(KeyCode::Enter) => return accept(model),
        Key::Plain(KeyCode::Esc) => match model.prompt.take()?.purpose {
            Purpose::Filter(pane) => model.list_mut(pane).filter.clear(),
            Purpose::Search => logs::clear_search(model),
            _ => {}
        },
        Key::Plain(KeyCode::Down) | Key::Control('n') => choose(model, 1),
        Key::Plain(KeyCode::Up | KeyCode::BackTab) | Key::Control('p') => choose(model, -1),
        Key::Plain(KeyCode::Tab) => complete(model),
        _ => edit(model, to_input_request(&TerminalEvent::Key(key.into()))),
    }
    None
}

/// Pasted text is only ever text: it goes into the prompt if there is one, and never accepts it.
pub fn paste(model: &mut Model, text: &str) {
    if let Some(Prompt { purpose: Purpose::SecretValue(name), .. }) = &model.prompt {
        let (name, line) = (name.clone(), text.trim_end_matches(['\r', '\n']));
        return match line.len() > LONGEST_SECRET || line.contains(is_unprintable) {
            true => refuse_secret(model, &name),
            false => edit(model, line.chars().map(InputRequest::InsertChar)),
        };
    }
    let characters = text.trim().chars().filter(|character| !is_unprintable(*character));
    edit(model, characters.take(LONGEST_INPUT).map(InputRequest::InsertChar));
}

fn edit(model: &mut Model, requests: impl IntoIterator<Item = InputRequest>) {
    let Some(Prompt { input, purpose }) = &mut model.prompt else { return };
    let longest = if matches!(purpose, Purpose::SecretValue(_)) { LONGEST_SECRET + 1 } else { LONGEST_INPUT };
    let before = input.value().to_owned();
    for request in requests {
        if input.value().len() < longest || !matches!(request, InputRequest::InsertChar(_)) {
            input.handle(request);
        }
    }
    if input.value() != before {
        react(model);
    }
}

fn react(model: &mut Model) {
    let Some(mut prompt) = model.prompt.take() else { return };
    let text = prompt.input.value();
    match &mut prompt.purpose {
        Purpose::Filter(pane) => model.list_mut(*pane).filter = text.to_owned(),
        Purpose::Search => logs::search(model, text),
        Purpose::CommandLine { suggestions, chosen } => {
            (*suggestions, *chosen) = (command_line::suggest(model, text), 0)
        }
        _ => {}
    }
    model.prompt = Some(prompt);
}

fn choose(model: &mut Model, step: isize) {
    match model.prompt.as_mut().map(|prompt| &mut prompt.purpose) {
        Some(Purpose::CommandLine { suggestions, chosen }) => {
            *chosen = chosen.saturating_add_signed(step).min(suggestions.len().saturating_sub(1));
        }
        Some(&mut Purpose::Filter(pane)) => model.list_mut(pane).step(step),
        _ => {}
    }
}

fn complete(model: &mut Model) {
    if let Some(Prompt { purpose: Purpose::CommandLine { suggestions, chosen }, input }) = &mut model.prompt
        && let Some(suggestion) = suggestions.get(*chosen)
    {
        *input = Input::new(format!("{} ", suggestion.text));
        react(model);
    }
}

/// What is wrong with it is said, and it stays to be mended.
fn accept(model: &mut Model) -> Option<Effect> {
    let prompt = model.prompt.take()?;
    act_on(model, &prompt).unwrap_or_else(|mistake| {
        model.notify(Health::Warning, mistake);
        model.prompt = Some(prompt);
        None
    })
}

fn act_on(model: &mut Model, Prompt { purpose, input }: &Prompt) -> Result<Option<Effect>, String> {
    let text = input.value().trim();
    match purpose {
        Purpose::Filter(_) => {}
        Purpose::Search => logs::accept_search(model),
        Purpose::SecretValue(name) => match input.value() {
            "" => return Err("type its value".into()),
            value if value.len() > LONGEST_SECRET => refuse_secret(model, name),
            value => changes::offer(model, Confirmation::SetSecret(name.clone(), Hidden(value.into()))),
        },
        _ if input.value().len() >= LONGEST_INPUT => {
            return Err(format!("this line takes under {LONGEST_INPUT} bytes, so its end may be missing"));
        }
        // No service's name has these.
        Purpose::NewService if text.contains(['/', '.']) => return Ok(Some(Effect::Import(text.into()))),
        Purpose::Run(target) => return jobs::propose_command(model, target, text),
        Purpose::Label(_) if text.is_empty() => return Err("type KEY=VALUE, or KEY- to remove one".into()),
        Purpose::Label(node) => {
            let labels =
                text.split_whitespace().map(parse_change).collect::<Result<_, _>>().map_err(|bad| bad.0)?;
            changes::offer(model, Confirmation::Label(node.clone(), labels));
        }
        Purpose::NewService => {
            return Ok(Some(Effect::Edit(text.parse::<ServiceName>().map_err(|bad| bad.0)?)));
        }
        Purpose::SecretName => open_secret(model, Some(text.parse::<SecretName>().map_err(|bad| bad.0)?)),
        Purpose::Scale(service) => {
            return everyday::propose_setting(model, Command::Scale, service.clone().into(), text);
        }
        Purpose::Forward(target) => return everyday::forward(model, target, text),
        Purpose::Set(target) => return everyday::propose_setting(model, Command::Set, target.clone(), text),
        Purpose::RestorePath(..) if text.is_empty() => return Err("type the file or folder".into()),
        Purpose::RestorePath(service, snapshot) => {
            changes::offer(model, Confirmation::Restore(service.clone(), snapshot.clone(), Some(text.into())))
        }
        Purpose::AddNode | Purpose::AddMaster if text.is_empty() => {
            return Err("type the machine as you would for ssh".into());
        }
        Purpose::AddNode => return everyday::propose_mcp_with(model, &["node", "add"], text),
        Purpose::AddMaster => return everyday::propose_mcp_with(model, &["master", "add"], text),
        Purpose::RemoveNode(node) => {
            return everyday::propose_mcp_with(model, &["node", "remove", node.as_str()], text);
        }
        Purpose::InviteUser => return everyday::offer_invite(model, Invitation::of_user(text)),
        Purpose::InviteNode => return everyday::offer_invite(model, Invitation::of_node(text)),
        Purpose::CommandLine { suggestions, chosen } => match suggestions.get(*chosen) {
            Some(_) if text.is_empty() && *chosen == 0 => {}
            Some(suggestion) => return command_line::choose(model, suggestion.choice.clone()),
            None => model.notify(Health::Warning, format!("nothing is called {text:?}")),
        },
    }
    Ok(None)
}
