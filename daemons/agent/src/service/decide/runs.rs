//! Instances that are meant to end: the runs of scheduled components, and one-offs.
//!
//! A run is stored before its instance is made, so no crash repeats one. Each has an instance of its own, which no
//! deploy takes for the component's, and which is removed once its end is recorded.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use mcp_proto::{
    duration::Period,
    names::{ComponentName, or_empty},
    spec::{ComponentSpec, Schedule},
    store::{JobRecord, Schedules},
    v1::{self, Outcome, Run},
};
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    Job, Output, Reconciler,
    jobs::{Reason, Subject},
    task::{Kind, Phase as TaskPhase},
    timetable,
};
use crate::runtime::{Exit, Instance, Phase, Purpose};

/// What the agent knows of a run under way, beyond its record.
#[derive(Default)]
pub struct Progress {
    /// Its instance has yet to be made.
    is_new: bool,
    /// It was asked for while the component was stopped, so only the next stop ends it.
    pub is_in_spite_of_stop: bool,
    pub deadline: Option<Instant>,
    /// Why the agent has stopped it, and what that makes of it.
    ending: Option<(Outcome, String)>,
}

fn length(run: &Run, until: Timestamp) -> Option<Duration> {
    until.duration_since(run.started_at.parse().ok()?).try_into().ok()
}

fn overrun(limit: Option<Period>) -> (Outcome, String) {
    (Outcome::Failed, format!("took over its timeout of {}", or_empty(limit)))
}

impl Reconciler {
    /// The wall clock, which may step. Call it before each step.
    pub fn set_time(&mut self, now: Timestamp) {
        self.time = now;
    }

    fn job(&self, name: &ComponentName) -> Option<&JobRecord> {
        self.wanted.schedules.jobs.get(name.as_str())
    }

    fn note_job<T: Default>(&mut self, name: &ComponentName, change: impl FnOnce(&mut JobRecord) -> T) -> T {
        let mut answer = T::default();
        self.note(|record| answer = change(record.schedules.jobs.entry(name.to_string()).or_default()));
        answer
    }

    fn next_due(&self, name: &ComponentName, schedule: &Schedule) -> Option<Timestamp> {
        let is_due_here = self.wanted.schedules.held && self.wanted.assignment.wants_running(name);
        timetable::next_due(self.job(name).filter(|it| is_due_here && it.due_after != 0)?, schedule)
    }

    /// When the wall clock next calls for a step.
    pub fn next_run(&self) -> Option<Timestamp> {
        let scheduled = self.wanted.assignment.spec.iter().flat_map(|spec| spec.scheduled());
        scheduled
            .filter_map(|(spec, schedule)| self.next_due(&spec.name, schedule))
            .filter(|it| *it > self.time)
            .min()
    }

    /// With none, the node gives them up. A grant that comes late, or twice, is ignored.
    pub fn set_schedules(&mut self, given: Option<Schedules>) {
        match given {
            None => self.note(|record| record.schedules.held = false),
            Some(mut given) if given.term > self.wanted.schedules.term => {
                // They come back to a node whose own record is the latest.
                if !self.runs_under_way().is_empty() {
                    given.jobs = self.wanted.schedules.jobs.clone();
                }
                self.note(|record| record.schedules = Schedules { held: true, ..given })
            }
            Some(_) => {}
        }
    }

    fn has_tried_to_store(&self) -> bool {
        !self.has_notes && !self.jobs.is_storing
    }

    /// Whether the record is on disk as it stands, or why not. `None` until that is known.
    pub fn storage(&self) -> Option<Result<(), String>> {
        self.has_tried_to_store().then(|| self.unstored.as_ref().map_or(Ok(()), |(why, _)| Err(why.clone())))
    }

    /// Of the scheduled components.
    pub(super) fn runs_under_way(&self) -> BTreeSet<ComponentName> {
        let jobs = self.wanted.schedules.jobs.iter().filter(|(_, job)| timetable::under_way(job).is_some());
        jobs.filter_map(|(name, _)| name.parse().ok()).collect()
    }

    /// Also one that is on its way out, and may still be writing.
    pub fn has_runs(&self) -> bool {
        let is_run =
            |it: &Instance| matches!(it.purpose, Purpose::Run(_) | Purpose::OneOff(_)) && it.phase.is_alive();
        !self.one_offs.is_empty() || !self.runs_under_way().is_empty() || self.listed().iter().any(is_run)
    }

    /// That of the component's last run, until it is removed.
    pub fn run_instance(&self, name: &ComponentName) -> Option<&Instance> {
        let number = self.job(name)?.runs.last()?.number;
        self.listed().iter().find(|it| it.component == *name && it.purpose == Purpose::Run(number))
    }

    /// Whether a task is about to change what a run would use.
    fn is_changing(&self) -> bool {
        self.task.as_ref().is_some_and(|task| {
            matches!(task.kind, Kind::Pause { .. })
                || (task.phase > TaskPhase::Preparing && !task.has_decided())
        })
    }

    /// Keeps instances with this purpose until [`Self::end_one_off`].
    pub fn begin_one_off(&mut self, number: u64) -> Result<(), String> {
        if self.is_changing() || self.wanted.assignment.spec.is_none() {
            return Err("the service is being changed; try again when that ends".into());
        }
        self.one_offs.insert(number);
        Ok(())
    }

    pub fn end_one_off(&mut self, number: u64) {
        self.one_offs.remove(&number);
        self.look_again();
    }

    /// Whether nothing of it is left in the runtime, or the runtime can't say.
    pub fn is_cleared(&self, purpose: Purpose, name: &ComponentName) -> bool {
        let is_it = |it: &Instance| it.purpose == purpose && it.component == *name;
        self.trouble.is_some() || (self.has_looked() && !self.listed().iter().any(is_it))
    }

    pub(super) fn wants_run(&self, instance: &Instance) -> bool {
        match instance.purpose {
            Purpose::Run(number) => self
                .job(&instance.component)
                .and_then(timetable::under_way)
                .is_some_and(|it| it.number == number),
            Purpose::OneOff(number) => {
                self.one_offs.contains(&number) && self.wanted.assignment.spec.is_some()
            }
            Purpose::Seeding => !self.one_offs.is_empty(),
            Purpose::Service => false,
        }
    }

    /// Begins a run of a scheduled component now, and returns its number.
    pub fn run_now(&mut self, name: &ComponentName, caller: &str) -> Result<u64, String> {
        let spec =
            self.wanted.spec_of(name).filter(|it| it.schedule.is_some()).ok_or("it has no schedule")?;
        if !self.wanted.schedules.held {
            return Err("its runs are another node's to start".into());
        }
        if let Some(run) = self.job(name).and_then(timetable::under_way) {
            return Err(format!("run {} is under way, since {}", run.number, run.started_at));
        }
        if let Some(why) = self.why_not_now(spec) {
            return Err(format!("{why}; try again then"));
        }
        Ok(self.begin_run(name, Run { caller: caller.into(), ..Run::default() }))
    }

    fn why_not_now(&self, spec: &ComponentSpec) -> Option<String> {
        let is_left = |it: &Instance| {
            it.component == spec.name && it.phase.is_alive() && !matches!(it.purpose, Purpose::OneOff(_))
        };
        let awaited = match &self.instances {
            Err(_) => Some("its runtime".into()),
            Ok(_) if self.is_changing() => Some("a change to the service".into()),
            Ok(listed) if listed.iter().any(is_left) => Some("its last instance to end".into()),
            Ok(_) => self.obstacle(spec),
        };
        awaited.map(|what| format!("waiting for {what}"))
    }

    fn begin_run(&mut self, name: &ComponentName, run: Run) -> u64 {
        let (run, now) = (
            Run { node: self.owner.node.to_string(), revision: self.wanted.assignment.revision, ..run },
            self.time,
        );
        self.component(name).run = Progress {
            is_new: true,
            is_in_spite_of_stop: !self.wanted.assignment.wants_running(name),
            ..Progress::default()
        };
        self.note(|record| record.component_mut(name).interrupted = false);
        let timeout = self.wanted.spec_of(name).and_then(|it| it.schedule.as_ref()?.timeout);
        let number = self.note_job(name, |job| timetable::begin(job, run, timeout, now));
        info!(service = %self.wanted.assignment.service, component = %name, number, "a run begins");
        number
    }

    /// Times that pass while a run is under way are skipped, even if nobody was looking then.
    fn end_run(
        &mut self,
        name: &ComponentName,
        outcome: Outcome,
        exit_code: Option<i32>,
        error: String,
        at: Option<Timestamp>,
    ) {
        if outcome == Outcome::Failed {
            warn!(service = %self.wanted.assignment.service, component = %name, error, "a run has failed");
        }
        if let Some(at) = at {
            self.skip_due(name, at.min(self.time));
        }
        let at = at.unwrap_or(self.time);
        self.note_job(name, |job| timetable::end(job, outcome, exit_code, error, at));
        self.components.get_mut(name).into_iter().for_each(|it| it.run = Progress::default());
        self.has_stale_files = true;
    }

    fn skip_due(&mut self, name: &ComponentName, until: Timestamp) {
        let schedule = self.wanted.spec_of(name).and_then(|it| it.schedule.clone());
        if let Some(schedule) = schedule.filter(|it| self.next_due(name, it).is_some()) {
            self.note_job(name, |job| {
                timetable::skip_due(job, &schedule, until, "the run before was still under way")
            });
        }
    }

    pub(super) fn keep_schedules(&mut self, now: Instant) {
        let spec = self.wanted.assignment.spec.clone();
        let scheduled = Vec::from_iter(spec.iter().flat_map(|spec| spec.scheduled()));
        if self.wanted.schedules.held {
            self.align_schedules(&scheduled);
        }
        for name in self.runs_under_way() {
            self.attend_run(&name, now);
        }
        for (spec, schedule) in scheduled {
            let (name, time) = (&spec.name, self.time);
            if self.next_due(name, schedule).is_some_and(|due| due <= time)
                && self.job(name).and_then(timetable::under_way).is_none()
                && self.why_not_now(spec).is_none()
                && let Some(due) = self.note_job(name, |job| {
                    timetable::take_due(job, schedule, time, "it could not be started then")
                })
            {
                self.begin_run(name, Run { due_at: due.to_string(), ..Run::default() });
            }
        }
    }

    /// What an operator has stopped or undeployed misses nothing, and has nothing to catch up on.
    fn align_schedules(&mut self, scheduled: &[(&ComponentSpec, &Schedule)]) {
        let (time, is_gone) = (self.time, self.wanted.assignment.spec.is_none());
        let (mut schedules, assignment) = (self.wanted.schedules.clone(), &self.wanted.assignment);
        schedules.held = !is_gone || self.task.as_ref().is_some_and(|task| !task.has_decided());
        for (spec, schedule) in scheduled.iter().filter(|(it, _)| assignment.wants_running(&it.name)) {
            timetable::align(schedules.jobs.entry(spec.name.to_string()).or_default(), schedule, time);
        }
        schedules.jobs.retain(|name, job| {
            let spec = scheduled.iter().find(|(it, _)| it.name.as_str() == name);
            if spec.is_none_or(|(it, _)| !assignment.wants_running(&it.name)) {
                (job.due_after, job.missed) = (0, None);
            }
            is_gone || spec.is_some() || timetable::under_way(job).is_some()
        });
        if schedules != self.wanted.schedules {
            self.note(|record| record.schedules = schedules);
        }
    }

    fn attend_run(&mut self, name: &ComponentName, now: Instant) {
        let instance = self.run_instance(name).cloned();
        let is_settled = self.jobs.is_settled(&Subject::Run(name.clone()))
            && instance.as_ref().is_none_or(|it| self.jobs.is_settled(&Subject::Instance(it.id.clone())));
        let run = self.job(name).and_then(timetable::under_way).cloned();
        let Some(run) = run.filter(|_| is_settled && self.instances.is_ok()) else { return };
        match instance {
            Some(instance) if instance.phase.is_alive() => self.watch_run(&run, instance, now),
            Some(Instance { phase: Phase::Exited(exit), ended_at, .. }) => {
                let was_cut = self.wanted.component(name).interrupted || exit == Exit::Unseen;
                // No agent was there to stop it, or the one that did has gone.
                let limit = self
                    .job(name)
                    .and_then(timetable::timeout)
                    .filter(|_| self.component(name).run.deadline.is_none());
                let is_over = limit
                    .zip(ended_at.and_then(|end| length(&run, end)))
                    .is_some_and(|(limit, took)| took > limit.0);
                let (outcome, error) = self.component(name).run.ending.take().unwrap_or(match exit {
                    _ if was_cut => (Outcome::Failed, "was cut short when its node went down".into()),
                    _ if is_over => overrun(limit),
                    Exit::Status(0) => (Outcome::Ok, String::new()),
                    _ => (Outcome::Failed, exit.to_string()),
                });
                self.end_run(name, outcome, (exit != Exit::Unseen).then(|| exit.status()), error, ended_at);
            }
            _ if !self.component(name).run.is_new => {
                let error = "was lost, when its node went down or its instance was removed".into();
                self.end_run(name, Outcome::Failed, None, error, None)
            }
            _ if self.must_stop_run(name) => {
                self.end_run(name, Outcome::Warning, None, "was stopped".into(), None)
            }
            _ if let (true, Some((why, _))) = (self.has_tried_to_store(), &self.unstored) => {
                let error = format!("could not start, since the node can't record it: {why}");
                self.end_run(name, Outcome::Failed, None, error, None)
            }
            _ if self.has_tried_to_store() => {
                self.component(name).run.is_new = false;
                let job = Job::Run {
                    record: Box::new(self.wanted.record().clone()),
                    component: name.clone(),
                    number: run.number,
                };
                self.jobs.run(Subject::Run(name.clone()), job);
            }
            _ => {}
        }
    }

    pub(super) fn must_stop_run(&self, name: &ComponentName) -> bool {
        !self.wanted.assignment.wants_running(name)
            && self.components.get(name).is_none_or(|it| !it.run.is_in_spite_of_stop)
    }

    /// Its time is counted on the steady clock, from when this agent first saw it.
    fn watch_run(&mut self, run: &Run, instance: Instance, now: Instant) {
        let (name, time) = (&instance.component.clone(), self.time);
        self.skip_due(name, time);
        let (limit, taken) = (self.job(name).and_then(timetable::timeout), length(run, time));
        let is_unwanted = self.must_stop_run(name);
        let progress = &mut self.component(name).run;
        progress.deadline = limit.map(|Period(limit)| {
            progress.deadline.unwrap_or(now + limit.saturating_sub(taken.unwrap_or_default()))
        });
        let ending = match progress.deadline {
            _ if is_unwanted => (Outcome::Warning, "was stopped".into()),
            Some(deadline) if deadline <= now => overrun(limit),
            _ => return,
        };
        if self.trouble.is_none() {
            self.component(name).run.ending = Some(ending);
            let job = Job::Stop { instance: instance.clone(), patience: self.stop_timeout(name) };
            self.jobs.run_on(&instance, Reason::Quiet, job);
        }
    }

    pub(super) fn run_started(&mut self, name: &ComponentName, outcome: Result<Output, String>) {
        if let Err(why) = outcome {
            self.end_run(name, Outcome::Failed, None, format!("could not start: {why}"), None);
        }
    }

    /// How a scheduled component stands, and why its run is overdue if it is.
    pub fn describe_job(&self, spec: &ComponentSpec) -> Option<(v1::Job, Option<String>)> {
        let schedule = spec.schedule.as_deref()?;
        let is_here = self.wanted.schedules.held || self.runs_under_way().contains(&spec.name);
        let (record, next) = (self.job(&spec.name).filter(|_| is_here), self.next_due(&spec.name, schedule));
        let job = v1::Job {
            schedule: schedule.times.to_string(),
            timezone: or_empty(schedule.timezone.as_ref()),
            next_run: or_empty(next),
            runs: record.map(|it| it.runs.clone()).unwrap_or_default(),
            missed: record.and_then(|it| it.missed.clone()),
        };
        Some((job, next.filter(|due| *due <= self.time).and_then(|_| self.why_not_now(spec))))
    }
}
