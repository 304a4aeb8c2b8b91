//! Alerts: raised while something is wrong, cleared by themselves, and passed to a command or webhook.

mod board;
mod conditions;
pub mod deliver;
pub mod silences;
pub mod standby;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, future::pending, sync::Mutex, time::Duration};

use board::{Board, News, Receiver};
use jiff::Timestamp;
use mcp_chassis::database::lock;
use mcp_proto::{
    names::or_empty,
    v1::{Alert, Event, Severity},
};
use tokio::{sync::Notify, time::sleep};
use tracing::warn;

use crate::{
    model::{events, fleet::Fleet, records::Write, view},
    state::Master,
};

/// Some conditions turn on the clock, so they are looked at on a timer and not on each change.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A look reads every report, so a large fleet is looked at less often.
const MORE_FOR_EACH_SERVICE: Duration = Duration::from_millis(1);

struct Alerts<'a> {
    master: &'a Master,
    /// Ahead of the store while that refuses writes, since that too must page someone.
    board: Mutex<Board>,
    looked: Notify,
}

pub async fn keep(master: &Master) -> Infallible {
    let (config, stored) = (&master.config.alerts, master.read(|fleet| fleet.stored_alerts.clone()));
    let board = Board::new(stored, deliver::receivers(config), config.cooldown.0);
    master.observe(|fleet| fleet.set_alerts(board.raised().cloned().collect()));
    let alerts = Alerts { master, board: board.into(), looked: Notify::new() };
    tokio::select! {
        never = alerts.watch() => never,
        never = alerts.page(Receiver::Command) => never,
        never = alerts.page(Receiver::Webhook) => never,
        never = ping(master) => never,
    }
}

fn timeline_entry(news: News) -> Event {
    let (alert, severity, text) = match news {
        News::Firing(alert) => (Some(alert.clone()), Severity::Error, format!("alert: {}", alert.text)),
        News::Resolved(alert) => (Some(alert.clone()), Severity::Info, format!("resolved: {}", alert.text)),
        News::Failing(receiver, why) => {
            (None, Severity::Warning, format!("the alert {receiver} failed: {why}; it is tried again"))
        }
        News::GivenUp(receiver, Alert { text, .. }) => {
            (None, Severity::Error, format!("the alert {receiver} never took this page: {text}"))
        }
    };
    let Alert { service, node, .. } = alert.unwrap_or_default();
    Event { service, node, ..events::event("alert", severity, text) }
}

impl Alerts<'_> {
    async fn watch(&self) -> Infallible {
        let master = self.master;
        loop {
            let services = master.read(|fleet| fleet.services.len()).try_into().unwrap_or(u32::MAX);
            sleep(LOOK_EVERY + MORE_FOR_EACH_SERVICE * services).await;
            if master.read(Fleet::has_untold_losses) {
                master.observe(Fleet::tell_losses);
            }
            let news = master.read(|fleet| self.look(fleet, Timestamp::now()));
            self.store(news).await;
            self.looked.notify_waiters();
        }
    }

    fn look(&self, fleet: &Fleet, now: Timestamp) -> Vec<News> {
        let (config, mut board) = (&self.master.config, lock(&self.board));
        let mut found = conditions::current(fleet, config.alerts.disk_percent, now);
        let unknown = board.raised().filter(|alert| conditions::is_unknown(fleet, alert)).cloned();
        for alert in super::schedule::overdue(fleet, config, now).into_iter().chain(unknown) {
            found.entry((alert.kind.clone(), alert.subject.clone())).or_insert(alert);
        }
        for alert in found.values_mut() {
            alert.silenced_until = or_empty(silences::until(&fleet.silences, alert, now).map(view::time));
        }
        board.update(found, now)
    }

    /// What the store refuses is offered to it again after the next look.
    async fn store(&self, news: Vec<News>) {
        let (master, raised) = (self.master, Vec::from_iter(lock(&self.board).raised().cloned()));
        if !news.is_empty() || master.read(|fleet| fleet.alerts != raised) {
            master.observe(|fleet| {
                fleet.set_alerts(raised);
                news.into_iter().for_each(|news| fleet.note_event(timeline_entry(news)));
            });
        }
        let changes = |fleet: &Fleet| {
            let board = &lock(&self.board).stored;
            Ok(((), Vec::from_iter((fleet.stored_alerts != *board).then(|| Write::Alerts(board.clone())))))
        };
        let _ = master.commit(changes).await;
    }

    async fn page(&self, receiver: Receiver) -> Infallible {
        loop {
            let Some(page) = lock(&self.board).due(receiver, Timestamp::now()).cloned() else {
                self.looked.notified().await;
                continue;
            };
            let outcome = deliver::send(&self.master.config.alerts, receiver, &page).await;
            let news = lock(&self.board).tried(receiver, &page, outcome, Timestamp::now());
            if let Some(News::Failing(_, why)) = &news {
                warn!(%receiver, why, "cannot deliver a page; will keep trying");
            }
            self.store(news.into_iter().collect()).await;
        }
    }
}

/// Silence is the message: whoever expects these pages someone when they stop.
async fn ping(master: &Master) -> Infallible {
    let config = &master.config.alerts;
    let Some(url) = &config.ping_url else { return pending().await };
    loop {
        if let Err(error) = deliver::ping(config, url).await {
            warn!(error = format!("{error:#}"), "cannot ping [alerts] ping_url");
        }
        sleep(config.ping_interval.0.max(Duration::from_secs(1))).await;
    }
}
