//! A dialog's keys, and the questions that fill one.

use crossterm::event::KeyCode;
use mcp_client::actions::changes::Action;
use mcp_proto::v1::OperationKind;

use super::{changes, everyday, jobs, may_change, prompt, run};
use crate::{
    commands::{Command, Motion, Scope},
    event::Effect,
    keymap::Key,
    model::{Confirmation, Dialog, Menu, Model, Purpose, Question, RunChoice, SilenceChoice, Ticket},
    view,
};

/// Opens a dialog that waits for the answer.
pub fn ask(model: &mut Model, question: Question) -> Option<Effect> {
    if !changes::is_live(model) {
        return None;
    }
    model.last_ticket.0 += 1;
    open_over(model, Confirmation::Waiting(model.last_ticket, question.clone()));
    Some(Effect::Ask(model.last_ticket, question))
}

fn open_over(model: &mut Model, confirmation: Confirmation) {
    let parent = model.dialog.take().filter(|dialog| matches!(dialog.confirmation, Confirmation::Choose(_)));
    model.dialog = Some(Dialog { parent: parent.map(Box::new), ..confirmation.into() });
}

pub fn receive(model: &mut Model, ticket: Ticket, answer: Result<Confirmation, String>) {
    if let Some(dialog) = &mut model.dialog
        && let Confirmation::Waiting(awaited, question) = &dialog.confirmation
        && *awaited == ticket
    {
        let confirmation = answer.unwrap_or_else(|why| Confirmation::Refused(question.clone(), why));
        *dialog = Dialog { parent: dialog.parent.take(), ..confirmation.into() };
    }
}

pub fn go(model: &mut Model, motion: Motion) {
    let (page, last) = view::dialog_extent(model);
    if let Some(Dialog { position, .. }) = &mut model.dialog {
        *position = last.min(*position).saturating_add_signed(motion.rows(page)).min(last);
    }
}

pub fn press(model: &mut Model, key: Key) -> Vec<Effect> {
    let Some(dialog) = &mut model.dialog else { return Vec::new() };
    let (is_menu, can_confirm) =
        (matches!(dialog.confirmation, Confirmation::Choose(_)), dialog.confirmation.can_be_confirmed());
    if let Confirmation::Choose(Menu::Snapshots(service, all)) = &dialog.confirmation
        && let Key::Plain(KeyCode::Char(letter @ ('p' | 'd'))) = key
        && let Some(snapshot) = all.get(dialog.position).cloned().map(Box::new)
    {
        if letter == 'd' {
            open_over(model, Confirmation::RemoveSnapshot(snapshot));
        } else {
            let purpose = Purpose::RestorePath(service.clone(), snapshot);
            model.dialog = None;
            prompt::open(model, purpose, String::new());
        }
        return Vec::new();
    }
    match key {
        Key::Plain(KeyCode::Enter) if is_menu => return Vec::from_iter(choose(model)),
        Key::Plain(code @ (KeyCode::Char('y' | 'Y') | KeyCode::Enter))
            if can_confirm && (code != KeyCode::Enter || dialog.is_armed) =>
        {
            let confirmed = model.dialog.take().map(|dialog| changes::carry_out(model, dialog.confirmation));
            return confirmed.unwrap_or_default();
        }
        Key::Plain(KeyCode::Char('n' | 'N' | 'q') | KeyCode::Esc | KeyCode::Enter) => {
            model.dialog = dialog.parent.take().map(|parent| *parent)
        }
        Key::Plain(KeyCode::Tab | KeyCode::BackTab | KeyCode::Left | KeyCode::Right) => {
            dialog.is_armed ^= can_confirm
        }
        _ => {
            if let Some(Command::Move(motion)) = model.settings.keymap.command(key, Scope::Anywhere) {
                go(model, motion);
            }
        }
    }
    Vec::new()
}

fn choose(model: &mut Model) -> Option<Effect> {
    let Some(Dialog { confirmation: Confirmation::Choose(menu), position, .. }) = &model.dialog else {
        return None;
    };
    let next = match menu {
        Menu::Revisions(service, revisions) => {
            let revision = Some(revisions.get(*position)?.number);
            let action = Action { revision, ..Action::new(OperationKind::Rollback, service.clone().into()) };
            return ask(model, Question::Plans { actions: vec![action], again: false });
        }
        Menu::Destinations(_, destinations) => {
            Confirmation::Move(Box::new(destinations.get(*position)?.clone()))
        }
        Menu::Snapshots(service, snapshots) => {
            Confirmation::Restore(service.clone(), Box::new(snapshots.get(*position)?.clone()), None)
        }
        Menu::Shells(places) => {
            let (target, node) = places.get(*position)?.clone();
            model.dialog = None;
            return Some(Effect::Shell(target, node));
        }
        Menu::Actions(row, commands) => {
            let (command, is_still_there) =
                (*commands.get(*position)?, model.current_row().as_ref() == Some(row));
            model.dialog = None;
            // The menu named one row, so the marks must not stand in for it.
            model.marks.clear();
            return is_still_there.then(|| run(model, command))?;
        }
        Menu::SetAside(list) => Confirmation::RemoveAside(list.folders.get(*position)?.clone()),
        Menu::Purges(purges) => Confirmation::Purge(purges.get(*position)?.clone()),
        Menu::Fleets(_) => {
            let file = model.settings.fleets.get(*position)?.1.clone();
            model.dialog = None;
            return everyday::switch(model, file);
        }
        Menu::Silences(choices) => {
            let effect = match choices.get(*position)? {
                SilenceChoice::Begin(matcher, length) => Effect::Silence(matcher.clone(), Some(*length)),
                SilenceChoice::End(silence) => Effect::Silence(silence.into(), None),
            };
            model.dialog = None;
            return changes::is_live(model).then_some(effect);
        }
        Menu::Runs(_, choices) => match choices.get(*position)?.clone() {
            RunChoice::Next(target) => may_change(model).then_some(Confirmation::RunNow(target))?,
            RunChoice::Begun(target, run) => {
                jobs::show_log(model, target, &run);
                return None;
            }
        },
        Menu::Secrets(secrets) => {
            let name = secrets.get(*position).and_then(|secret| secret.name.parse().ok());
            if may_change(model) {
                model.dialog = None;
                prompt::open_secret(model, name);
            }
            return None;
        }
    };
    open_over(model, next);
    None
}
