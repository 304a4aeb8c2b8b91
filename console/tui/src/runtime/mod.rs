//! The one loop: events in, effects out, and a frame when something has changed.

mod definitions;
mod editor;
mod effects;
mod feeds;
mod pace;
mod past;
mod programs;
mod signals;

use std::{collections::BTreeMap, io, path::PathBuf, pin::Pin, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_client::{
    Client,
    workspace::config::{OperatorConfig, state_folder},
};
use mcp_proto::{
    files,
    names::{NodeName, or_empty},
};
use pace::{Pace, Urgency};
use rustix::process::{Signal, kill_current_process_group};
pub use signals::Signals;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::{AbortHandle, JoinSet},
    time::{sleep_until, timeout},
};

use crate::{
    event::{Effect, Event},
    model::{Health, Model, Report},
    terminal::{self, Keyboard, Screen},
    update::update,
    view::view,
};

const NEWS_QUEUE: usize = 64;
/// Short, since each entry is a batch. A full queue slows the node's reading of the log, and loses nothing.
const LOG_QUEUE: usize = 4;
/// Lets an action that was confirmed just before quitting reach the master.
const LAST_WORDS: Duration = Duration::from_millis(700);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    Quit,
    /// For the fleet of this configuration.
    Switch(PathBuf),
    /// By a signal or a hang-up. Nobody is waiting, and there is no time to.
    CutOff,
}

/// Another program's turn at the terminal.
type Loan = Pin<Box<dyn Future<Output = Event>>>;

struct Console {
    model: Model,
    client: Client,
    screen: Screen,
    news: mpsc::Sender<Event>,
    log_news: mpsc::Sender<Event>,
    /// Each ends with an event.
    effects: JoinSet<Event>,
    /// Those among the effects, so that resuming a node can end its drain.
    drains: BTreeMap<NodeName, AbortHandle>,
    log_streams: JoinSet<()>,
    request_watch: JoinSet<()>,
    forwards: BTreeMap<mcp_proto::names::ServiceName, JoinSet<()>>,
    loan: Option<Loan>,
    ending: Option<Ending>,
}

pub async fn run(model: Model, screen: Screen, signals: &mut Signals) -> Result<Ending> {
    let client = Client::new(model.settings.config.clone());
    let (news, mut inbox) = mpsc::channel(NEWS_QUEUE);
    let (log_news, mut log_inbox) = mpsc::channel(LOG_QUEUE);
    let _feeds = feeds::start(&client, &news);
    let mut keyboard = Keyboard::new().context("cannot read the terminal")?;
    let mut resized = signal(SignalKind::window_change()).context("cannot watch the terminal's size")?;
    let (effects, drains, log_streams) = (JoinSet::new(), BTreeMap::new(), JoinSet::new());
    let mut console = Console {
        model,
        client,
        screen,
        news,
        log_news,
        effects,
        drains,
        log_streams,
        request_watch: JoinSet::new(),
        forwards: BTreeMap::new(),
        loan: None,
        ending: None,
    };
    console.take_terminal().context("cannot take over the terminal")?;

    let mut pace = Pace::new();
    let ending = loop {
        if let Some(ending) = console.ending.take() {
            break ending;
        }
        let is_lent = console.loan.is_some();
        if !is_lent && pace.take_frame() {
            console.draw();
            continue;
        }
        // In this order, so that no flood of lines can keep a key waiting.
        let event = tokio::select! {
            biased;
            () = signals.ended(!is_lent) => break Ending::CutOff,
            input = keyboard.next(), if !is_lent => match input {
                Some(input) => Event::Input(input),
                None => break Ending::CutOff,
            },
            returned = until_returned(&mut console.loan) => {
                keyboard.discard();
                match returned {
                    Some(event) if console.take_terminal().is_ok() => event,
                    _ => break Ending::CutOff,
                }
            }
            _ = resized.recv() => {
                console.screen.forget();
                Event::Resize(terminal::size())
            }
            Some(ended) = console.effects.join_next() => match ended {
                Ok(event) => event,
                Err(_) => continue,
            },
            Some(event) = inbox.recv() => event,
            Some(event) = log_inbox.recv() => event,
            () = sleep_until(pace.next_frame()), if !is_lent => continue,
        };
        let (is_log, is_fleet) = (matches!(event, Event::Log(..)), matches!(event, Event::Fleet(_)));
        console.handle(event);
        // Keys that came together share a frame.
        while console.loan.is_none()
            && console.ending.is_none()
            && let Some(input) = keyboard.rest()
        {
            console.handle(Event::Input(input));
        }
        // Fresh figures alone wait for the next second's frame.
        if !is_fleet || console.model.is_outdated {
            pace.note(if is_log { Urgency::Stream } else { Urgency::Prompt });
        }
    };
    console.loan = None;
    terminal::release();
    let _ = timeout(LAST_WORDS, async { while console.effects.join_next().await.is_some() {} }).await;
    Ok(ending)
}

/// `None`: the terminal hung up meanwhile.
async fn until_returned(loan: &mut Option<Loan>) -> Option<Event> {
    let Some(turn) = loan else { return std::future::pending().await };
    let event = tokio::select! {
        event = turn => Some(event),
        () = terminal::until_hung_up() => None,
    };
    *loan = None;
    event
}

impl Console {
    fn take_terminal(&mut self) -> io::Result<()> {
        self.screen.take()?;
        self.handle(Event::Resize(terminal::size()));
        self.handle(Event::Tick(Timestamp::now()));
        Ok(())
    }

    fn draw(&mut self) {
        self.handle(Event::Tick(Timestamp::now()));
        if let Err(error) = self.screen.show(view(&self.model)) {
            self.lose_terminal(&error);
        }
    }

    fn lose_terminal(&mut self, error: &io::Error) {
        tracing::warn!(%error, "cannot write to the terminal");
        self.ending = Some(Ending::CutOff);
    }

    fn handle(&mut self, event: Event) {
        for effect in update(&mut self.model, event) {
            if let Err(error) = self.carry_out(effect) {
                self.lose_terminal(&error);
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) -> io::Result<()> {
        let client = self.client.clone();
        match effect {
            Effect::Ask(ticket, question) => drop(self.effects.spawn(async move {
                Event::Answered(
                    ticket,
                    effects::answer(&client, question).await.map_err(|error| error.to_string()),
                )
            })),
            Effect::Perform(request) => {
                drop(self.effects.spawn(effects::perform(client, request, self.news.clone())))
            }
            Effect::Sync(items) => drop(self.effects.spawn(effects::sync(client, items, self.news.clone()))),
            Effect::Drain(node) => {
                self.drains.insert(
                    node.clone(),
                    self.effects.spawn(effects::drain(client, node, self.news.clone())),
                );
            }
            Effect::Resume(node) => {
                self.drains.remove(&node).inspect(AbortHandle::abort);
                self.effects.spawn(effects::resume(client, node));
            }
            Effect::Label(node, labels) => drop(self.effects.spawn(effects::label(client, node, labels))),
            Effect::RunNow(target) => drop(self.effects.spawn(effects::run_now(client, target))),
            Effect::Import(typed) => {
                let deployed = self.model.fleet.services.keys().cloned().collect();
                self.effects.spawn_blocking(move || {
                    let result = editor::import(&client.folder(), &typed, deployed);
                    Event::Imported(result.map_err(|error| format!("{error:#}")))
                });
            }
            Effect::SetSecret(name, value) => {
                drop(self.effects.spawn(effects::set_secret(client, name, value)))
            }
            Effect::Silence(matcher, length) => {
                drop(self.effects.spawn(effects::silence(client, matcher, length)))
            }
            Effect::Maintenance(service, on) => {
                drop(self.effects.spawn(effects::maintenance(client, service, on)))
            }
            Effect::Forward(target, ports) => {
                let forwards = self.forwards.entry(target.service.clone()).or_default();
                forwards.spawn(effects::forward(client, target, ports, self.news.clone()));
            }
            Effect::EndForwards(service) => drop(self.forwards.remove(&service)),
            Effect::TestAlerts => drop(self.effects.spawn(effects::test_alerts(client))),
            Effect::ListAudit(service) => drop(self.effects.spawn(effects::audit(client, service))),
            Effect::ListSnapshots(service) => drop(self.effects.spawn(async move {
                let result = client.snapshots(Some(&service)).await.map_err(|error| error.to_string());
                Event::Snapshots(service, result)
            })),
            Effect::Diagnose(service) => drop(self.effects.spawn(async move {
                let result = client.diagnose(&service).await.map_err(|error| error.to_string());
                Event::Diagnosed(service, result)
            })),
            Effect::PlanLoss(node) => drop(self.effects.spawn(async move {
                let result = client.plan_loss(&node).await.map_err(|error| error.to_string());
                Event::LossPlanned(node, result)
            })),
            Effect::Save { name, text } => drop(self.effects.spawn_blocking(move || {
                Event::Saved(save(&name, &text).map_err(|error| format!("{error:#}")))
            })),
            Effect::OpenLog(id, query) => {
                while self.log_streams.try_join_next().is_some() {}
                self.log_streams.spawn(feeds::log(client, id, query, self.log_news.clone()));
            }
            Effect::CloseLogs => self.log_streams = JoinSet::new(),
            Effect::FetchLog(ticket, queries, fetch) => {
                let is_filtered = self.model.logs.only_matching;
                self.effects.spawn(async move {
                    Event::Fetched(
                        ticket,
                        past::excerpt(&client, queries, fetch, is_filtered)
                            .await
                            .map_err(|error| error.to_string()),
                    )
                });
            }
            Effect::Measure(ticket, subject, window) => drop(self.effects.spawn(async move {
                Event::Measured(
                    ticket,
                    past::figures(&client, &subject, window).await.map_err(|error| error.to_string()),
                )
            })),
            Effect::Recall(service) => drop(self.effects.spawn(past::events(client, service))),
            Effect::WatchRequests(service) => {
                self.request_watch = service
                    .map(|it| past::watch_requests(client, it, self.news.clone()))
                    .into_iter()
                    .collect()
            }
            Effect::ReadStored(service) => drop(self.effects.spawn(effects::stored(client, service))),
            Effect::RemoveSnapshot(snapshot) => {
                drop(self.effects.spawn(effects::remove_snapshot(client, snapshot)))
            }
            Effect::RemoveAside(folder) => drop(self.effects.spawn(effects::remove_aside(client, folder))),
            Effect::Purge(purge) => drop(self.effects.spawn(effects::purge(client, purge))),
            Effect::Invite(invitation) => drop(self.effects.spawn(effects::invite(client, invitation))),
            Effect::Run(program) => self.lend(async move { programs::run(client.config(), program).await }),
            Effect::Switch(file) => match OperatorConfig::load(&file) {
                Ok(_) => self.ending = Some(Ending::Switch(file)),
                Err(error) => self.handle(Event::Settled(Err(Report::new(
                    Health::Bad,
                    "cannot switch fleets",
                    format!("{error:#}"),
                )))),
            },
            Effect::Edit(service) => {
                let is_deployed = self.model.fleet.services.contains_key(&service);
                self.lend(async move {
                    let result = editor::edit(&client, &service, is_deployed).await;
                    Event::Edited(service, result.map_err(|error| format!("{error:#}")))
                })
            }
            Effect::Shell(target, node) => self.lend(async move {
                let place = or_empty(node.as_ref().map(|node| format!(" on {node}")));
                crate::launch::say(&format!(
                    "A shell in {target}{place}. Leave it to return to the console."
                ));
                let result = client.exec(&target, node, Vec::new()).await;
                Event::ShellEnded(target, result.map_err(|error| error.to_string()))
            }),
            Effect::Copy(text) => self.screen.copy(&text)?,
            Effect::Redraw => self.screen.forget(),
            Effect::Suspend => {
                terminal::release();
                // This returns when the shell continues the job.
                kill_current_process_group(Signal::TSTP)?;
                self.take_terminal()?;
            }
            Effect::Quit => self.ending = Some(Ending::Quit),
        }
        Ok(())
    }

    fn lend(&mut self, turn: impl Future<Output = Event> + 'static) {
        terminal::release();
        self.loan = Some(Box::pin(turn));
    }
}

/// Returns where it went.
fn save(name: &str, text: &str) -> Result<String> {
    let file = state_folder()?.join("saved").join(name);
    files::write_atomically(&file, text, files::PRIVATE)?;
    Ok(file.display().to_string())
}
