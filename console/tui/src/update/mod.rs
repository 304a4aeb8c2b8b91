//! The only place where the model changes. It does no I/O: what should be done comes out as effects.

mod changes;
mod command_line;
mod dialog;
mod everyday;
mod fleet;
mod input;
mod jobs;
mod logs;
mod navigate;
mod outcomes;
mod prompt;
mod readings;
mod timeline;

pub use fleet::MOST_EVENTS;

use crate::{
    commands::Command,
    event::{Effect, Event},
    model::{Confirmation, Health, Link, Model, Page, Pane, Purpose, Question, Topic},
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
        Event::Fleet(change) => fleet::apply(model, change),
        Event::LinkLost(why) => {
            let since = if let Link::Lost { since, .. } = model.link { since } else { model.now };
            model.link = Link::Lost { since, why };
        }
        Event::History(Ok(events)) => {
            model.events.clear();
            model.events_error = None;
            fleet::record(model, events);
        }
        Event::History(Err(why)) => model.events_error = Some(why),
        Event::Happened(events) => fleet::record(model, events),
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
        Event::Fetched(ticket, excerpt) if model.logs.fetching.is_some_and(|(it, _)| it == ticket) => {
            logs::take_in(model, excerpt)
        }
        Event::Fetched(ticket, excerpt) => {
            if let Some(timeline) = timeline::of(&mut model.page) {
                timeline.log.receive(ticket, excerpt.map(|it| it.lines.into_iter().collect()));
            }
        }
        Event::Measured(ticket, figures) => {
            if let Some(timeline) = timeline::of(&mut model.page) {
                timeline.figures.receive(ticket, figures);
            }
        }
        Event::Recalled(service, events) => timeline::recall(model, service, events),
        Event::Served(service, news) => {
            if let Some(Page { topic: Topic::Requests(log), scroll }) = &mut model.page
                && log.service == service
            {
                log.receive(news, *scroll > 0);
            }
        }
        Event::Stored(service, spec) => {
            if let Some(stored) = model.stored.as_mut().filter(|stored| stored.service == service) {
                stored.spec = Some(spec);
            }
        }
        Event::Invited(invitation, result) => everyday::after_invite(model, invitation, result),
        Event::Ran(name, result) => everyday::after_program(model, &name, result),
        Event::Answered(ticket, answer) => dialog::receive(model, ticket, answer),
        Event::Preparing(service, steps) => {
            // News that comes after the ending finds no entry.
            model.preparing.entry(service).and_modify(|known| *known = steps);
            model.is_outdated = true;
        }
        Event::Performed(request, result) => {
            model.is_outdated = true;
            return Vec::from_iter(outcomes::conclude(model, &request, *result));
        }
        Event::Synced(endings) => outcomes::after_sync(model, endings),
        Event::Emptying(node, doing) => drop(model.emptying.entry(node).and_modify(|known| *known = doing)),
        Event::Drained(node, result) => outcomes::after_drain(model, &node, result),
        Event::Forwarding(service, news) => {
            model.notify(Health::Good, news.clone());
            model.forwards.entry(service).or_default().push(news);
        }
        Event::Settled(Ok(news)) => model.notify(Health::Good, news),
        Event::Settled(Err(report)) => model.report(report),
        Event::Snapshots(service, snapshots) => {
            if let Some(snapshot_list) =
                model.snapshot_list.as_mut().filter(|snapshot_list| snapshot_list.service == service)
            {
                snapshot_list.snapshots = Some(snapshots);
            }
        }
        Event::Edited(service, result) => return Vec::from_iter(changes::after_edit(model, service, result)),
        Event::Imported(result) => return Vec::from_iter(changes::after_import(model, result)),
        Event::ShellEnded(target, result) => changes::after_shell(model, &target, result),
        Event::Diagnosed(service, result) => {
            if let Some(Page { topic: Topic::Why(asked, answer), .. }) = &mut model.page
                && *asked == service
            {
                *answer = Some(result);
            }
        }
        Event::LossPlanned(node, result) => {
            if let Some(Page { topic: Topic::Loss(asked, answer), .. }) = &mut model.page
                && *asked == node
            {
                *answer = Some(result);
            }
        }
        Event::Audited(service, result) => {
            if let Some(Page { topic: Topic::Audit(asked, answer), .. }) = &mut model.page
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
        jobs::keep(model);
    }
    let layout = Layout::of(model);
    for pane in Pane::LISTS {
        if let Some(rows) = layout.rows(pane) {
            model.list_mut(pane).settle(rows.height.into());
        }
    }
    readings::keep(model).chain(logs::keep_streams(model)).chain(timeline::keep(model)).collect()
}

/// Says so if it may not.
fn may_change(model: &mut Model) -> bool {
    if model.is_readonly() {
        let why =
            if model.settings.readonly { "it was started with --readonly" } else { "your role is viewer" };
        model.notify(Health::Warning, format!("this console is read-only: {why}"));
    }
    !model.is_readonly()
}

fn run(model: &mut Model, command: Command) -> Option<Effect> {
    if command.changes_something() && !may_change(model) {
        return None;
    }
    if command.needs_master() && !model.settings.config.has_master() {
        model.notify(
            Health::Warning,
            format!("{} needs the master, and --direct goes round it", command.name()),
        );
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
        Command::Open => return navigate::open(model),
        Command::Timeline => return timeline::open(model),
        Command::Time(command) => timeline::run(model, command),
        Command::Requests => navigate::open_requests(model),
        Command::Actions => everyday::offer_actions(model),
        Command::Forward => prompt::open_forward(model),
        Command::Maintenance => everyday::propose_maintenance(model),
        Command::Scale => prompt::open_scale(model),
        Command::Set => prompt::open_set(model),
        Command::Aside => return dialog::ask(model, Question::SetAside),
        Command::Purge => return dialog::ask(model, Question::Purgeable),
        Command::InviteUser => prompt::open(model, Purpose::InviteUser, String::new()),
        Command::InviteNode => prompt::open(model, Purpose::InviteNode, String::new()),
        Command::AddNode => prompt::open(model, Purpose::AddNode, String::new()),
        Command::RemoveNode => prompt::open_remove_node(model),
        Command::Lose => return everyday::ask_loss(model),
        Command::Masters => model.page = Some(Topic::Masters.into()),
        Command::AddMaster => prompt::open(model, Purpose::AddMaster, String::new()),
        Command::RemoveMaster => everyday::propose_remove_master(model),
        Command::Upgrade => changes::offer(model, Confirmation::Mcp(vec!["upgrade".into()])),
        Command::Mcp => prompt::open_command_line(model, "mcp "),
        Command::User(index) => return everyday::run_user_command(model, index),
        Command::Fleet => everyday::offer_fleets(model),
        Command::Back => navigate::back(model),
        Command::Filter => prompt::open_filter(model),
        Command::Palette => prompt::open_command_line(model, ""),
        Command::Problems => match &mut model.page {
            Some(Page { topic: Topic::Requests(log), .. }) => log.only_failed ^= true,
            _ => model.problems_only ^= true,
        },
        Command::Sort => navigate::sort(model, |list| list.next_sort()),
        Command::Reverse => navigate::sort(model, |list| list.is_reversed ^= true),
        Command::Mark => navigate::mark(model),
        Command::Operate(kind) => return changes::propose(model, kind),
        Command::Rollback => return changes::ask_about(model, Question::History),
        Command::Migrate => return changes::ask_about(model, Question::Destinations),
        Command::Restore => {
            let service = navigate::need_target(model)?.service;
            return dialog::ask(model, Question::Snapshots(service));
        }
        Command::Cancel => changes::propose_cancel(model),
        Command::Snapshot => return changes::ask_about(model, Question::Snapshot),
        Command::RollbackData => return changes::ask_about(model, Question::DataRollback),
        Command::Drill => return changes::ask_about(model, Question::Drill),
        Command::Drain => return changes::propose_drain(model),
        Command::Resume => changes::propose_resume(model),
        Command::Sync => return dialog::ask(model, Question::Sync),
        Command::Secrets => return dialog::ask(model, Question::Secrets),
        Command::Silence => return changes::propose_silence(model),
        Command::TestAlerts => changes::offer(model, Confirmation::TestAlerts),
        Command::Audit => return Some(navigate::ask_audit(model)),
        Command::Edit => return navigate::need_target(model).map(|target| Effect::Edit(target.service)),
        Command::New => prompt::open_new_service(model),
        Command::Shell => return changes::shell(model),
        Command::Run => jobs::propose_run(model),
        Command::Jobs => jobs::open(model),
        Command::Label => prompt::open_label(model),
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
        Command::Quit if model.services_in_preparation().next().is_some() => {
            model.dialog = Some(Confirmation::Quit.into())
        }
        Command::Quit => return Some(Effect::Quit),
    }
    None
}
