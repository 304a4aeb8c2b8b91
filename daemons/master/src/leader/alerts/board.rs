//! From conditions to alerts that are raised and cleared, and to whom that is news. No I/O.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use mcp_proto::v1::Alert;

use super::conditions::{Key, grace};
use crate::model::view;

#[derive(Debug, Clone, PartialEq)]
pub enum News {
    Firing(Alert),
    Resolved(Alert),
}

#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    /// Every one.
    pub timeline: Vec<News>,
    /// Those that the cool-down lets through.
    pub pages: Vec<News>,
}

struct Tracked {
    alert: Alert,
    since: Timestamp,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    InGrace,
    /// Raised, and waiting out the cool-down of its last page.
    Unpaged,
    Paged,
}

pub struct Board {
    cooldown: Duration,
    tracked: BTreeMap<Key, Tracked>,
    /// For as long as its cool-down lasts.
    last_paged: BTreeMap<Key, Timestamp>,
}

impl Board {
    pub fn new(cooldown: Duration) -> Self {
        Self { cooldown, tracked: BTreeMap::new(), last_paged: BTreeMap::new() }
    }

    pub fn raised(&self) -> Vec<Alert> {
        self.tracked.values().filter(|it| it.stage != Stage::InGrace).map(|it| it.alert.clone()).collect()
    }

    pub fn update(&mut self, conditions: BTreeMap<Key, Alert>, now: Timestamp) -> Changes {
        let age = |since: Timestamp| now.duration_since(since).unsigned_abs();
        let mut changes = Changes::default();
        self.last_paged.retain(|_, paged| age(*paged) < self.cooldown);
        for (_, Tracked { alert, stage, .. }) in
            self.tracked.extract_if(.., |key, _| !conditions.contains_key(key))
        {
            changes.timeline.extend((stage != Stage::InGrace).then(|| News::Resolved(alert.clone())));
            changes.pages.extend((stage == Stage::Paged).then_some(News::Resolved(alert)));
        }
        for (key, alert) in conditions {
            let fresh = || Tracked { alert: Alert::default(), since: now, stage: Stage::InGrace };
            let tracked = self.tracked.entry(key.clone()).or_insert_with(fresh);
            tracked.alert = Alert { since: view::time(tracked.since), ..alert };
            if tracked.stage == Stage::InGrace && age(tracked.since) >= grace(&tracked.alert) {
                tracked.stage = Stage::Unpaged;
                changes.timeline.push(News::Firing(tracked.alert.clone()));
            }
            if tracked.stage == Stage::Unpaged && !self.last_paged.contains_key(&key) {
                tracked.stage = Stage::Paged;
                self.last_paged.insert(key, now);
                changes.pages.push(News::Firing(tracked.alert.clone()));
            }
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each second and whether the condition holds then: what the timeline gets, and what is paged.
    fn play(kind: &str, moments: &[(i64, bool)]) -> Vec<String> {
        let mut board = Board::new(Duration::from_secs(100));
        let alert = Alert { kind: kind.into(), ..Alert::default() };
        let signs = |news: Vec<News>| {
            news.iter().map(|it| if matches!(it, News::Firing(_)) { '+' } else { '-' }).collect::<String>()
        };
        let step = |&(second, holds): &(i64, bool)| {
            let conditions = holds.then(|| (Key::default(), alert.clone())).into_iter().collect();
            let changes = board.update(conditions, Timestamp::from_second(second).unwrap());
            format!("{}|{}", signs(changes.timeline), signs(changes.pages))
        };
        moments.iter().map(step).collect()
    }

    #[test]
    fn flapping_pages_once_and_what_outlasts_the_cool_down_pages_again() {
        let moments = [
            (0, true),
            (1, true),
            (2, false),
            (3, true),
            (4, false),
            (5, true),
            (99, true),
            (100, true),
            (300, true),
            (301, false),
        ];
        assert_eq!(play("disk", &moments), ["+|+", "|", "-|-", "+|", "-|", "+|", "|", "|+", "|", "-|-"]);
    }

    #[test]
    fn a_node_that_is_back_within_moments_raises_nothing() {
        assert_eq!(
            play("node-down", &[(0, true), (4, true), (5, false), (6, true), (11, true)]),
            ["|", "|", "|", "|", "+|+"]
        );
    }
}
