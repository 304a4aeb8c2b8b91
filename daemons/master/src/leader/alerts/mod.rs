//! Alerts: raised while something is wrong, cleared by themselves, and passed to a command or webhook.

pub mod board;
pub mod conditions;
pub mod deliver;

use std::{convert::Infallible, future::pending, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use board::{Board, News};
use jiff::Timestamp;
use mcp_proto::v1::{Event, Severity};
use tokio::{sync::mpsc, time::sleep};
use tracing::warn;

use crate::{
    model::{events, fleet::Fleet},
    state::Master,
};

/// Some conditions turn on the clock, so they are looked at on a timer and not on each change.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A look reads every report, so a large fleet is looked at less often.
const MORE_FOR_EACH_SERVICE: Duration = Duration::from_micros(300);
const PAGE_QUEUE: usize = 1024;

pub async fn keep(master: &Master) -> Infallible {
    let config = &master.config.alerts;
    let ((to_command, for_command), (to_webhook, for_webhook)) =
        (mpsc::channel(PAGE_QUEUE), mpsc::channel(PAGE_QUEUE));
    tokio::select! {
        never = watch(master, [to_command, to_webhook]) => never,
        never = page(master, for_command, "command", async |news| deliver::run_command(&config.command, news).await) => never,
        never = page(master, for_webhook, "webhook", async |news| deliver::post_webhook(config, news).await) => never,
        never = ping(master) => never,
    }
}

fn timeline_entry(news: &News) -> Event {
    let (alert, severity, word) = match news {
        News::Firing(alert) => (alert, Severity::Error, "alert"),
        News::Resolved(alert) => (alert, Severity::Info, "resolved"),
    };
    Event {
        service: alert.service.clone(),
        node: alert.node.clone(),
        ..events::event("alert", severity, format!("{word}: {}", alert.text))
    }
}

async fn watch(master: &Master, pagers: [mpsc::Sender<News>; 2]) -> Infallible {
    let config = &master.config.alerts;
    let mut board = Board::new(config.cooldown.0);
    loop {
        let services = master.read(|fleet| fleet.services.len()).try_into().unwrap_or(u32::MAX);
        sleep(LOOK_EVERY + MORE_FOR_EACH_SERVICE * services).await;
        if master.read(Fleet::has_untold_losses) {
            master.observe(Fleet::tell_losses);
        }
        let now = Timestamp::now();
        let mut found = master.read(|fleet| conditions::current(fleet, config.disk_percent, now));
        let overdue = master.read(|fleet| super::schedule::overdue(fleet, &master.config, now));
        found.extend(overdue.into_iter().map(|alert| ((alert.kind.clone(), alert.subject.clone()), alert)));
        let changes = board.update(found, now);
        let raised = board.raised();
        if master.read(|fleet| fleet.alerts != raised) {
            master.observe(|fleet| {
                fleet.set_alerts(raised);
                changes.timeline.iter().for_each(|news| fleet.note_event(timeline_entry(news)));
            });
        }
        for (pager, news) in
            pagers.iter().flat_map(|pager| changes.pages.iter().map(move |news| (pager, news)))
        {
            if pager.try_send(news.clone()).is_err() {
                warn!("too many alerts are waiting to be delivered; one was dropped");
            }
        }
    }
}

/// One at a time, so that a resolution never overtakes its alert.
async fn page(
    master: &Master,
    mut queue: mpsc::Receiver<News>,
    what: &str,
    send: impl AsyncFn(&News) -> anyhow::Result<()>,
) -> Infallible {
    while let Some(news) = queue.recv().await {
        if let Err(error) = (|| send(&news)).retry(ExponentialBuilder::new().with_max_times(2)).await {
            let text = format!("the alert {what} failed: {error:#}");
            warn!("{text}");
            master.observe(|fleet| fleet.note_event(events::event("alert", Severity::Warning, text)));
        }
    }
    pending().await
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
