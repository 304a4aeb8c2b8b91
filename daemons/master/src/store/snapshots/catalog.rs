//! What the master knows of a repository without opening it, and which of its snapshots are kept. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::TimeZone};
use mcp_backup::TreeId;
use mcp_proto::v1::SnapshotInfo;
use serde::{Deserialize, Serialize};

use crate::{
    config::SnapshotsSection,
    model::{
        backup::{Backup, Drill},
        view,
    },
};

const ID: &str = "%Y%m%dT%H%M%SZ";
/// Below this, a halving is a lock file's doing.
const LEAST_TO_SHRINK_FROM: u64 = 4096;

/// Stored with each snapshot, as its description, and beside each archive of format 1. It may only gain keys.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Label {
    pub id: String,
    pub created_at: Timestamp,
    pub node: String,
    pub method: String,
    pub revision: u64,
    pub archive_bytes: u64,
    pub data_bytes: u64,
    pub warnings: Vec<String>,
    /// Of its archive, if it was of format 1.
    pub sha256: Option<String>,
}

impl Label {
    pub fn info(&self, service: &str, key: &str) -> SnapshotInfo {
        let Self { id, created_at, node, method, revision, archive_bytes, data_bytes, warnings, sha256 } =
            self.clone();
        let (service, sha256, created_at) =
            (service.into(), sha256.unwrap_or_else(|| key.into()), view::time(created_at));
        SnapshotInfo {
            service,
            id,
            created_at,
            node,
            method,
            revision,
            archive_bytes,
            data_bytes,
            sha256,
            warnings,
            kept: false,
            off_machine: false,
        }
    }

    fn shrinks_to(&self, next: &Self) -> bool {
        next.data_bytes < self.data_bytes.div_ceil(2)
            && (self.data_bytes >= LEAST_TO_SHRINK_FROM || next.data_bytes == 0)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub label: Label,
    pub tree: TreeId,
    /// The size of the next snapshot's data, if that was far less.
    pub shrank_to: Option<u64>,
    pub is_off_machine: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Catalog {
    /// By restic's ids.
    pub entries: BTreeMap<String, Entry>,
    /// The repository may hold what no snapshot needs.
    pub has_garbage: bool,
    /// Why the last snapshot failed, if it did.
    pub failure: Option<String>,
    pub drill: Option<Drill>,
}

pub fn time_of(id: &str) -> Option<Timestamp> {
    TimeZone::UTC.to_timestamp(DateTime::strptime(ID, id).ok()?).ok()
}

/// It sorts after `newest` even within one second, or when the clock has gone back.
pub fn next_id(taken: Timestamp, newest: Option<&str>) -> String {
    let least = newest.and_then(time_of).and_then(|it| it.checked_add(SignedDuration::from_secs(1)).ok());
    least.map_or(taken, |least| least.max(taken)).strftime(ID).to_string()
}

impl Catalog {
    pub fn newest_first(&self) -> Vec<(&String, &Entry)> {
        let mut all = Vec::from_iter(&self.entries);
        all.sort_by_key(|(_, entry)| std::cmp::Reverse(&entry.label.id));
        all
    }

    /// Each is compared with its neighbours only now, so that removing a kept one keeps no other.
    pub fn add(&mut self, new: BTreeMap<String, Entry>) {
        self.entries.extend(new.clone());
        let all = self.newest_first();
        let pairs = all
            .iter()
            .zip(all.iter().skip(1))
            .filter(|(next, one)| new.contains_key(next.0) || new.contains_key(one.0));
        let shrunk = pairs.filter(|(next, one)| one.1.label.shrinks_to(&next.1.label));
        for (key, bytes) in Vec::from_iter(shrunk.map(|(next, one)| (one.0.clone(), next.1.label.data_bytes)))
        {
            self.entries.entry(key).and_modify(|entry| entry.shrank_to = Some(bytes));
        }
    }

    /// Takes from another master's catalog what a repository alone does not tell.
    pub fn learn(&mut self, other: Self) {
        for (key, entry) in &mut self.entries {
            entry.shrank_to = entry.shrank_to.or(other.entries.get(key).and_then(|it| it.shrank_to));
        }
        self.drill =
            [self.drill.take(), other.drill].into_iter().flatten().max_by_key(|drill| drill.tried_at);
    }

    /// Days, weeks and months count only if they have a snapshot, so a long outage deletes nothing.
    pub fn expired(&self, policy: &SnapshotsSection) -> Vec<String> {
        let all = self.newest_first();
        let mut kept = BTreeSet::from_iter(all.iter().take(policy.retain.get()).map(|(key, _)| *key));
        for (count, period) in
            [(policy.keep_daily, "%F"), (policy.keep_weekly, "%G-%V"), (policy.keep_monthly, "%Y-%m")]
        {
            let mut last_of_each = all.clone();
            last_of_each.dedup_by_key(|(_, entry)| entry.label.created_at.strftime(period).to_string());
            kept.extend(last_of_each.iter().take(count).map(|(key, _)| *key));
        }
        all.iter()
            .filter(|(key, entry)| entry.shrank_to.is_none() && !kept.contains(key))
            .map(|(key, _)| (*key).clone())
            .collect()
    }

    pub fn summary(&self) -> Backup {
        let all = self.newest_first();
        let shrank = |(_, it): &(_, &Entry)| Some((it.label.id.clone(), it.label.data_bytes, it.shrank_to?));
        Backup {
            is_off_machine: all.first().is_some_and(|(_, newest)| newest.is_off_machine),
            shrank: all.iter().find_map(shrank),
            failure: self.failure.clone(),
            drill: self.drill.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds a snapshot and applies the default retention.
    fn take(catalog: &mut Catalog, time: Timestamp, data_bytes: u64) {
        let label = Label { id: next_id(time, None), created_at: time, data_bytes, ..Label::default() };
        catalog.add(
            [(
                label.id.clone(),
                Entry { label, tree: TreeId::default(), shrank_to: None, is_off_machine: false },
            )]
            .into(),
        );
        catalog.expired(&SnapshotsSection::default()).iter().for_each(|key| _ = catalog.entries.remove(key));
    }

    fn after(hours: i64) -> Timestamp {
        time_of("20260101T000000Z").unwrap() + SignedDuration::from_hours(hours)
    }

    #[test]
    fn a_year_of_snapshots_leaves_the_newest_and_the_last_of_days_weeks_and_months() {
        let mut catalog = Catalog::default();
        (0..365 * 4).for_each(|quarter| take(&mut catalog, after(quarter * 6), 9000));
        assert_eq!(
            Vec::from_iter(catalog.entries.keys().map(|id| &id[4..11])).join(" "),
            "0731T18 0831T18 0930T18 1031T18 1130T18 1213T18 1220T18 1225T18 1226T18 1227T18 1228T18 1229T18 \
             1230T06 1230T12 1230T18 1231T00 1231T06 1231T12 1231T18"
        );
    }

    #[test]
    fn the_snapshot_before_a_wipe_stays_until_it_is_removed_and_then_none_takes_its_place() {
        let mut catalog = Catalog::default();
        for hour in 0..300 * 24 {
            take(&mut catalog, after(hour), if hour < 30 { 1 << 20 } else { 100 });
        }
        assert_eq!(catalog.summary().shrank, Some(("20260102T050000Z".into(), 1 << 20, 100)));
        catalog.entries.remove("20260102T050000Z");
        take(&mut catalog, after(300 * 24), 40);
        assert_eq!(catalog.summary().shrank, None);
    }

    #[test]
    fn an_id_sorts_after_the_newest_whatever_the_clock_says() {
        assert_eq!(next_id(after(1), None), "20260101T010000Z");
        assert_eq!(next_id(after(1), Some("20270101T000000Z")), "20270101T000001Z");
    }
}
