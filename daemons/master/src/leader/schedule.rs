//! Taking snapshots and drills unasked, one at a time. What is due follows from the snapshots on disk, so a restart
//! neither repeats nor skips any.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use jiff::Timestamp;
use mcp_proto::{
    duration::Period,
    names::{NodeName, ServiceName, or_empty},
    v1::{Alert, Outcome},
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    agents::transfer::survey,
    config::MasterConfig,
    model::{fleet::Fleet, records::ServiceRecord},
    operations::{self, snapshots},
    plan,
    state::Master,
};

const CALLER: &str = "schedule";
const LOOK_EVERY: Duration = Duration::from_secs(30);
/// A service with no snapshot gets its first at some time in this range, in seconds, so that services that
/// were deployed together are not due together.
const FIRST_AFTER: std::ops::Range<u64> = 600..3600;
const FIRST_RETRY: Duration = Duration::from_secs(300);
const LONGEST_RETRY: Duration = Duration::from_secs(6 * 3600);

fn covered(fleet: &Fleet, interval: Duration) -> impl Iterator<Item = &ServiceName> {
    let records = fleet.services.values().filter(move |_| !interval.is_zero());
    records.filter(|it| it.spec.keeps_data() && it.deployed().next().is_some()).map(|it| &it.name)
}

/// An alert for each service on the schedule whose newest snapshot is older than twice the interval.
pub fn overdue(fleet: &Fleet, config: &MasterConfig, now: Timestamp) -> Vec<Alert> {
    older_than_twice(fleet, config.snapshots.interval, now)
}

fn older_than_twice(fleet: &Fleet, interval: Period, now: Timestamp) -> Vec<Alert> {
    let alert = |service: &ServiceName| {
        let text = match fleet.snapshots.get(service) {
            Some(newest) if Duration::try_from(now.duration_since(*newest)).ok()? > interval.0 * 2 => {
                format!(
                    "the newest snapshot of {service} is from {newest:.0}, and one is due every {interval}"
                )
            }
            _ => return None,
        };
        Some(Alert {
            kind: "snapshot-overdue".into(),
            subject: service.to_string(),
            text,
            service: service.to_string(),
            node: or_empty(fleet.node_of(service)),
            ..Alert::default()
        })
    };
    covered(fleet, interval.0).filter_map(alert).collect()
}

struct Pause {
    until: Instant,
    failures: u32,
}

struct Schedule {
    interval: Duration,
    pauses: BTreeMap<ServiceName, Pause>,
}

impl Schedule {
    fn settling_in(interval: Duration, now: Instant) -> Pause {
        Pause { until: now + interval.min(Duration::from_secs(fastrand::u64(FIRST_AFTER))), failures: 0 }
    }

    /// Of the services that are due, idle and within reach, the one that has waited longest.
    fn next(&mut self, fleet: &Fleet, time: Timestamp, now: Instant) -> Option<(ServiceName, NodeName)> {
        let Self { interval, pauses } = self;
        // One from the future says only that the clock has been wrong.
        let is_due = |service: &&ServiceName| {
            fleet
                .snapshots
                .get(*service)
                .is_none_or(|it| time.duration_since(*it).unsigned_abs() >= *interval)
        };
        let mut due = Vec::from_iter(covered(fleet, *interval).filter(is_due));
        pauses.retain(|service, _| due.contains(&service));
        for new in due.iter().filter(|service| !fleet.snapshots.contains_key(**service)) {
            pauses.entry((*new).clone()).or_insert_with(|| Self::settling_in(*interval, now));
        }
        due.retain(|it| {
            pauses.get(*it).is_none_or(|pause| pause.until <= now) && fleet.running_operation(it).is_none()
        });
        due.sort_by_key(|service| fleet.snapshots.get(*service));
        due.into_iter()
            .find_map(|service| Some((service.clone(), plan::data::snapshot_source(fleet, service).ok()?)))
    }

    fn note(&mut self, service: ServiceName, turn: Turn, now: Instant) {
        let failures = self.pauses.remove(&service).map_or(0, |pause| pause.failures);
        let retry = FIRST_RETRY.saturating_mul(2_u32.saturating_pow(failures)).min(LONGEST_RETRY);
        let pause = match turn {
            Turn::Taken => return,
            Turn::Refused => Pause { until: now + LOOK_EVERY.min(self.interval), failures },
            Turn::NoData => Self::settling_in(self.interval, now),
            Turn::Failed => Pause { until: now + retry.min(self.interval), failures: failures + 1 },
        };
        self.pauses.insert(service, pause);
    }
}

enum Turn {
    Taken,
    NoData,
    /// It became busy, or its node was lost.
    Refused,
    Failed,
}

async fn take_turn(master: &Master, service: &ServiceName, node: &NodeName) -> Turn {
    // Whatever fails a survey will fail the snapshot, where it is on record.
    let surveyed = timeout(LOOK_EVERY, survey(master, service, node)).await;
    // A folder that has been emptied fails its snapshot, and so raises an alert.
    let is_new = master.read(|fleet| !fleet.snapshots.contains_key(service));
    if is_new && surveyed.is_ok_and(|survey| survey.is_ok_and(|it| !it.has_data)) {
        return Turn::NoData;
    }
    let Ok(begun) = snapshots::begin(master, service, CALLER).await else { return Turn::Refused };
    match operations::follow(master, begun.id, |_| async { true }).await {
        Ok(ended) if ended.outcome() == Outcome::Ok => Turn::Taken,
        _ => Turn::Failed,
    }
}

/// Of the services that ask for drills, one that is due. One that has failed is tried again with the next snapshot.
fn next_drill(fleet: &Fleet, now: Timestamp) -> Option<ServiceName> {
    let is_due = |record: &&ServiceRecord| {
        let Some((every, newest)) = record.spec.snapshot.drill.zip(fleet.snapshots.get(&record.name)) else {
            return false;
        };
        let last = fleet.backups.get(&record.name).and_then(|backup| backup.drill.as_ref());
        last.is_none_or(|it| {
            now.duration_since(it.tried_at).unsigned_abs() >= every.0
                || it.failure.is_some() && *newest > it.tried_at
        }) && plan::data::begin_drill(fleet, &record.name, CALLER, now).is_ok()
    };
    fleet.services.values().find(is_due).map(|record| record.name.clone())
}

pub async fn keep_drilling(master: &Master) -> Infallible {
    loop {
        sleep(LOOK_EVERY / 6).await;
        if let Some(service) = master.read(|fleet| next_drill(fleet, Timestamp::now()))
            && let Ok(begun) = snapshots::begin_drill(master, &service, CALLER).await
            && operations::follow(master, begun.id, |_| async { true })
                .await
                .is_ok_and(|it| !it.cancelled_by.is_empty())
        {
            sleep(FIRST_RETRY).await;
        }
    }
}

pub async fn keep(master: &Master) -> Infallible {
    let interval = master.config.snapshots.interval.0;
    if interval.is_zero() {
        return std::future::pending().await;
    }
    let mut schedule = Schedule { interval, pauses: BTreeMap::new() };
    loop {
        match master.read(|fleet| schedule.next(fleet, Timestamp::now(), Instant::now())) {
            Some((service, node)) => {
                let turn = take_turn(master, &service, &node).await;
                schedule.note(service, turn, Instant::now());
            }
            None => sleep((interval / 10).clamp(Duration::from_millis(100), LOOK_EVERY)).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Rig, fleet, spec};

    const HOUR: Duration = Duration::from_secs(3600);

    /// With the age of each one's newest snapshot, in hours.
    fn fleet_with(services: &[(&str, Option<u32>)], time: Timestamp) -> Rig {
        let mut fleet = fleet(&["oak"]);
        fleet.deploy(spec("stateless", ""));
        for (name, age) in services {
            fleet.deploy(spec(name, "volumes = ['./data:/data']"));
            fleet.snapshots.extend(age.map(|hours| (name.parse().unwrap(), time - HOUR * hours)));
        }
        fleet
    }

    #[test]
    fn the_longest_overdue_goes_first_and_a_failure_waits_ever_longer() {
        let (time, start) = (Timestamp::now(), Instant::now());
        let mut fleet = fleet_with(&[("fresh", Some(2)), ("late", Some(25)), ("later", Some(30))], time);
        let mut schedule = Schedule { interval: HOUR * 24, pauses: BTreeMap::new() };
        let minute = |count: u32| start + HOUR / 60 * count;
        let mut fail_at = |fleet: &Fleet, count| {
            let (service, _) = schedule.next(fleet, time, minute(count))?;
            schedule.note(service.clone(), Turn::Failed, minute(count));
            Some(service.to_string())
        };
        let tried = [0, 0, 4, 5, 5, 14, 15].map(|count| fail_at(&fleet, count).unwrap_or_default());
        assert_eq!(tried, ["later", "late", "", "later", "late", "", "later"]);

        fleet.begin_deploy(spec("later", "volumes = ['./other:/data']"));
        assert_eq!(fail_at(&fleet, 500).as_deref(), Some("late"));
        fleet.lose("oak");
        assert_eq!(fail_at(&fleet, 1000), None);
    }

    #[test]
    fn a_new_service_has_its_first_snapshot_within_the_hour_and_not_at_once() {
        let (time, now) = (Timestamp::now(), Instant::now());
        let fleet = fleet_with(&[("new", None)], time);
        let mut schedule = Schedule { interval: HOUR * 24, pauses: BTreeMap::new() };
        assert_eq!(schedule.next(&fleet, time, now), None);
        assert_eq!(schedule.next(&fleet, time, now + HOUR).unwrap().0.as_str(), "new");
    }

    #[test]
    fn a_snapshot_is_overdue_after_two_intervals_of_a_schedule() {
        let time = Timestamp::now();
        let fleet = fleet_with(&[("late", Some(47)), ("later", Some(49)), ("new", None)], time);
        let subjects = |hours| {
            Vec::from_iter(
                older_than_twice(&fleet, Period(HOUR * hours), time).into_iter().map(|it| it.subject),
            )
        };
        assert_eq!((subjects(24), subjects(0)), (vec!["later".to_owned()], vec![]));
    }
}
