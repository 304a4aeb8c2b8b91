//! When a scheduled component is due, and the record of its runs. No I/O, and no clock of its own.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use mcp_proto::{
    duration::Period,
    spec::Schedule,
    store::JobRecord,
    v1::{MissedRuns, Outcome, Run},
};

const KEPT_RUNS: usize = 30;
/// After a long downtime, or a clock's leap, no more than these are counted one by one.
const MOST_COUNTED: usize = 10_000;

fn time(text: &str) -> Option<Timestamp> {
    text.parse().ok()
}

/// Brings the record in line with the schedule and the clock. A schedule that is new has no past, and a clock that has
/// stepped back is believed.
pub fn align(job: &mut JobRecord, schedule: &Schedule, now: Timestamp) {
    let text = schedule.to_string();
    if job.schedule != text || job.due_after == 0 || job.due_after > now.as_second() {
        (job.schedule, job.due_after) = (text, now.as_second());
    }
}

/// The first time that has not been dealt with. One that a kept run was for never comes again, whatever the clock does.
pub fn next_due(job: &JobRecord, schedule: &Schedule) -> Option<Timestamp> {
    let first = schedule.next_after(Timestamp::from_second(job.due_after).ok()?);
    std::iter::successors(first, |due| schedule.next_after(*due))
        .find(|due| job.runs.iter().all(|run| time(&run.due_at) != Some(*due)))
}

fn miss(job: &mut JobRecord, count: usize, last: Timestamp, why: &str) {
    let count = job.missed.as_ref().map_or(0, |it| it.count).saturating_add(count as u32);
    job.missed = Some(MissedRuns { count, last_due_at: last.to_string(), why: why.into() });
    job.missed_with_run = job.runs.last().map_or(0, |run| run.number);
}

/// Deals with every time up to `now`, and returns the last, which one run is to stand for. The others are missed.
pub fn take_due(job: &mut JobRecord, schedule: &Schedule, now: Timestamp, why: &str) -> Option<Timestamp> {
    let first = next_due(job, schedule).filter(|due| *due <= now)?;
    let last = schedule.last_by(now).unwrap_or(first);
    let times = std::iter::successors(Some(first), |due| schedule.next_after(*due));
    let earlier = times.take_while(|due| *due < last).take(MOST_COUNTED).count();
    if let Some(before) = schedule.last_by(last - SignedDuration::from_secs(1)).filter(|_| earlier > 0) {
        miss(job, earlier, before, why);
        job.missed_with_run += 1;
    }
    job.due_after = last.as_second();
    Some(last).filter(|due| job.runs.iter().all(|run| time(&run.due_at) != Some(*due)))
}

/// No run stands for the times up to `now`.
pub fn skip_due(job: &mut JobRecord, schedule: &Schedule, now: Timestamp, why: &str) {
    if let Some(last) = take_due(job, schedule, now, why) {
        miss(job, 1, last, why);
    }
}

pub fn timeout(job: &JobRecord) -> Option<Period> {
    (job.timeout_millis > 0).then(|| Period(Duration::from_millis(job.timeout_millis)))
}

pub fn under_way(job: &JobRecord) -> Option<&Run> {
    job.runs.last().filter(|run| run.is_under_way())
}

/// Returns its number.
pub fn begin(job: &mut JobRecord, run: Run, timeout: Option<Period>, now: Timestamp) -> u64 {
    let number = job.runs.last().map_or(1, |last| last.number + 1);
    job.timeout_millis = timeout.map_or(0, |it| it.0.as_millis().try_into().unwrap_or(u64::MAX));
    job.runs.drain(..job.runs.len().saturating_sub(KEPT_RUNS - 1));
    job.runs.push(Run { number, started_at: format!("{now:.3}"), outcome: Outcome::Running.into(), ..run });
    number
}

pub fn end(job: &mut JobRecord, outcome: Outcome, exit_code: Option<i32>, error: String, at: Timestamp) {
    let Some(run) = job.runs.last_mut() else { return };
    (run.outcome, run.exit_code, run.error, run.finished_at) =
        (outcome.into(), exit_code, error, format!("{at:.3}"));
    job.missed.take_if(|_| outcome == Outcome::Ok && run.number > job.missed_with_run);
}
