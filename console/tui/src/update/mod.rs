//! The only place where the model changes. It does no I/O: what should be done comes out as effects.

mod changes;
mod command_line;
mod input;
mod logs;
mod navigate;
mod news;
mod prompt;

pub use news::MOST_EVENTS;

use crate::{
    commands::Command,
    event::{Effect, Event},
    model::{Health, Link, Model, Page, Pane, Topic},
    view::Layout,
};

pub fn update(model: &mut Model, event: Event) -> Vec<Effect> {
    match event {
        Event::Input(input) => return input::handle(model, input),
        Event::Tick(now) => {
            // Expiry is a matter of time alone, so the rows are looked at each minute in any case.
            model.is_outdated |= now.as_second() / 60 != model.now.as_second() / 60;
            model.now = now;
            return prepare_frame(model);
        }
        Event::Resize(size) => {
            model.size = size;
            logs::realign(model);
        }
        Event::Fleet(change) => news::apply(model, change),
        Event::LinkLost(why) => {
            let since = if let Link::Lost { since, .. } = model.link { since } else { model.now };
            model.link = Link::Lost { since, why };
        }
        Event::History(Ok(events)) => {
            model.events.clear();
            model.events_error = None;
            news::record(model, events);
        }
        Event::History(Err(why)) => model.events_error = Some(why),
        Event::Happened(events) => news::record(model, events),
        Event::Definitions(files) => {
            for (name, file) in files {
                match file {
                    Some(file) => model.definitions.insert(name, file),
                    None => model.definitions.remove(&name),
                };
            }
            model.is_outdated = true;
        }
        Event::Log(stream, news) => logs::receive(model, stream, news),
        Event::Performed(action, result) => changes::conclude(model, &action, result),
        Event::Edited(service, result) => changes::after_edit(model, service, result),
        Event::ShellEnded(target, result) => changes::after_shell(model, &target, result),
        Event::Diagnosed(service, result) => {
            if let Some(Page { topic: Topic::Why(asked, answer), .. }) = &mut model.page
                && *asked == service
            {
                *answer = Some(result);
            }
        }
        Event::Saved(Ok(file)) => model.notify(Health::Good, format!("saved to {file}")),
        Event::Saved(Err(why)) => model.notify(Health::Bad, why),
    }
    Vec::new()
}

/// Work that a burst of news needs only once.
fn prepare_frame(model: &mut Model) -> Vec<Effect> {
    let now = model.now;
    model.notice.take_if(|notice| notice.until <= now);
    if model.is_outdated {
        model.refresh_rows();
    }
    let layout = Layout::of(model);
    for pane in Pane::LISTS {
        if let Some(rows) = layout.rows(pane) {
            model.list_mut(pane).settle(rows.height.into());
        }
    }
    logs::keep_streams(model)
}

fn run(model: &mut Model, command: Command) -> Option<Effect> {
    if command.changes_something() && model.is_readonly() {
        let why =
            if model.settings.readonly { "it was started with --readonly" } else { "your role is viewer" };
        model.notify(Health::Warning, format!("this console is read-only: {why}"));
        return None;
    }
    match command {
        Command::Move(motion) => navigate::go(model, motion),
        Command::Left => navigate::sideways(model, -1),
        Command::Right => navigate::sideways(model, 1),
        Command::NextPane => navigate::turn(model, 1),
        Command::PreviousPane => navigate::turn(model, Pane::ALL.len() - 1),
        Command::Focus(pane) => navigate::focus(model, pane),
        Command::Zoom => model.zoomed_from = model.zoomed_from.xor(Some(model.focus)),
        Command::Details => model.page = model.current_row().map(|row| Topic::Details(row).into()),
        Command::Back => navigate::back(model),
        Command::Filter => prompt::open_filter(model),
        Command::Palette => prompt::open_command_line(model),
        Command::Problems => model.problems_only ^= true,
        Command::Sort => navigate::sort(model, |list| list.next_sort()),
        Command::Reverse => navigate::sort(model, |list| list.is_reversed ^= true),
        Command::Mark => navigate::mark(model),
        Command::Operate(kind) => changes::propose(model, kind),
        Command::Edit => return changes::edit(model),
        Command::New => prompt::open_new_service(model),
        Command::Shell => return changes::shell(model),
        Command::Logs => navigate::open_logs(model),
        Command::Why => return navigate::ask_why(model),
        Command::Copy => return navigate::copy(model),
        Command::CopyCurl => return navigate::copy_curl(model),
        Command::Log(command) => return logs::run(model, command),
        Command::Help => {
            let was_open = matches!(model.page, Some(Page { topic: Topic::Help, .. }));
            model.page = (!was_open).then(|| Topic::Help.into());
        }
        Command::Redraw => return Some(Effect::Redraw),
        Command::Suspend => return Some(Effect::Suspend),
        Command::Quit => return Some(Effect::Quit),
    }
    None
}
