//! From conditions to alerts that are raised and cleared, and the pages that wait to be delivered. No I/O.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use mcp_chassis::paging::Undelivered;
use mcp_proto::{
    store::{AlertBoard, Page, TrackedAlert},
    v1::Alert,
};

use super::conditions::{Key, grace};
use crate::model::view;

/// A page about an alert that is over is given up after this long.
const USEFUL_FOR: Duration = Duration::from_secs(24 * 3600);
/// A page that its receiver refuses for itself is given up after this many tries.
const REFUSALS: u32 = 3;

mcp_proto::keywords! {
    pub enum Receiver as "receiver" { Command = "command", Webhook = "webhook" }
}

/// For the timeline.
#[derive(Debug, Clone, PartialEq)]
pub enum News {
    Firing(Alert),
    Resolved(Alert),
    /// The first failure of a page.
    Failing(Receiver, String),
    GivenUp(Receiver, Alert),
}

pub struct Board {
    pub stored: AlertBoard,
    receivers: Vec<Receiver>,
    cooldown: Duration,
    /// The conditions that have yet to outlast their grace.
    first_seen: BTreeMap<Key, Timestamp>,
}

fn key(alert: &Alert) -> Key {
    (alert.kind.clone(), alert.subject.clone())
}

fn age(milliseconds: i64, now: Timestamp) -> Duration {
    Duration::from_millis(now.as_millisecond().abs_diff(milliseconds))
}

impl Board {
    pub fn new(mut stored: AlertBoard, receivers: Vec<Receiver>, cooldown: Duration) -> Self {
        stored.outboxes.retain(|name, _| receivers.iter().any(|receiver| receiver.as_str() == name));
        Self { stored, receivers, cooldown, first_seen: BTreeMap::new() }
    }

    pub fn raised(&self) -> impl Iterator<Item = &Alert> {
        self.stored.alerts.iter().flat_map(|tracked| &tracked.alert)
    }

    fn queue(&mut self, alert: &Alert, resolved: bool, now: Timestamp) {
        for receiver in &self.receivers {
            let page = Page { alert: Some(alert.clone()), resolved, queued_at: now.as_millisecond() };
            self.stored.outboxes.entry(receiver.to_string()).or_default().pages.push(page);
        }
    }

    /// `conditions` are what is wrong now, each with its silence.
    pub fn update(&mut self, conditions: BTreeMap<Key, Alert>, now: Timestamp) -> Vec<News> {
        let tracked = std::mem::take(&mut self.stored.alerts).into_iter();
        let mut before = BTreeMap::from_iter(
            tracked.filter_map(|it| Some((key(it.alert.as_ref()?), (it.alert?, it.paged)))),
        );
        let mut news = Vec::new();
        self.stored.last_paged.retain(|_, paged| age(*paged, now) < self.cooldown);
        self.first_seen.retain(|key, _| conditions.contains_key(key));
        for (_, (alert, paged)) in before.extract_if(.., |key, _| !conditions.contains_key(key)) {
            if paged {
                self.queue(&alert, true, now);
            }
            news.push(News::Resolved(alert));
        }
        self.drop_useless(&conditions, now, &mut news);
        for (key, alert) in conditions {
            let (alert, mut paged) = match before.remove(&key) {
                Some((earlier, paged)) => (Alert { since: earlier.since, ..alert }, paged),
                None => {
                    let since = *self.first_seen.entry(key.clone()).or_insert(now);
                    if age(since.as_millisecond(), now) < grace(&alert) {
                        continue;
                    }
                    let alert = Alert { since: view::time(since), ..alert };
                    news.push(News::Firing(alert.clone()));
                    (alert, false)
                }
            };
            let name = format!("{} {}", key.0, key.1);
            if !paged && alert.silenced_until.is_empty() && !self.stored.last_paged.contains_key(&name) {
                // With no receiver it stays unpaged, so that one which is added later hears of it.
                paged = !self.receivers.is_empty();
                self.stored.last_paged.extend(paged.then_some((name, now.as_millisecond())));
                self.queue(&alert, false, now);
            }
            self.stored.alerts.push(TrackedAlert { alert: Some(alert), paged });
        }
        news
    }

    fn drop_useless(&mut self, conditions: &BTreeMap<Key, Alert>, now: Timestamp, news: &mut Vec<News>) {
        let is_useless = |page: &mut Page| {
            let still_holds =
                !page.resolved && page.alert.as_ref().is_some_and(|it| conditions.contains_key(&key(it)));
            age(page.queued_at, now) > USEFUL_FOR && !still_holds
        };
        for receiver in &self.receivers {
            let outbox = self.stored.outboxes.get_mut(receiver.as_str());
            let dropped = outbox
                .into_iter()
                .flat_map(|it| it.pages.extract_if(.., is_useless))
                .flat_map(|page| page.alert);
            news.extend(dropped.map(|alert| News::GivenUp(*receiver, alert)));
        }
    }

    /// One at a time, so that a resolution never overtakes its alert.
    pub fn due(&self, receiver: Receiver, now: Timestamp) -> Option<&Page> {
        self.stored
            .outboxes
            .get(receiver.as_str())
            .filter(|it| it.not_before <= now.as_millisecond())?
            .pages
            .first()
    }

    pub fn tried(
        &mut self,
        receiver: Receiver,
        page: &Page,
        outcome: Result<(), Undelivered>,
        now: Timestamp,
    ) -> Option<News> {
        let outbox =
            self.stored.outboxes.get_mut(receiver.as_str()).filter(|it| it.pages.first() == Some(page))?;
        outbox.failures += 1;
        match outcome {
            Err(failure) if !failure.is_refused || outbox.failures < REFUSALS => {
                outbox.not_before =
                    now.checked_add(failure.pause(outbox.failures)).unwrap_or(now).as_millisecond();
                (outbox.failures == 1).then_some(News::Failing(receiver, failure.why))
            }
            last => {
                (outbox.failures, outbox.not_before) = (0, 0);
                let alert = outbox.pages.remove(0).alert?;
                last.is_err().then_some(News::GivenUp(receiver, alert))
            }
        }
    }
}
