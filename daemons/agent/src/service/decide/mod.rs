//! The reconciler of one service: a pure step from what is wanted, what is observed and the time, to actions.
//!
//! Two things go on side by side. Supervision keeps each component as the stored record says. A task carries out
//! one request, such as a deploy, and claims only the components that it has to stop or start itself. All slow
//! work is a [`Job`] that the caller runs and reports back, so neither waits for the other.

mod candidate;
mod deploy;
mod gates;
mod jobs;
mod restarts;
mod runs;
mod supervise;
mod task;
#[cfg(test)]
mod tests;
mod timetable;
pub mod wanted;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use jiff::Timestamp;
pub use jobs::{Job, JobId, Output, Prepared};
use jobs::{Jobs, Subject};
use mcp_proto::{
    assignment::{Change, Order},
    names::{ComponentName, Target},
    spec::RuntimeKind,
    store::Secret,
    v1::{Outcome, Step},
};
pub use restarts::Restarts;
use task::Task;
use tokio::time::Instant;
use wanted::Wanted;

use super::health::{Check, Readiness};
use crate::{
    routing::Gate,
    runtime::{Instance, InstanceId, Owner},
    store::ServiceRecord,
};

/// After the runtime has failed to list, stop or remove.
const RETRY: Duration = Duration::from_secs(2);
const STORE_AGAIN: Duration = Duration::from_secs(5);

/// Names a request, so that its caller gets its outcome.
pub type Ticket = u64;

pub enum Request {
    Order(Box<Order>, Terms),
    /// A change without the master. `patience` is as in [`Terms`].
    Direct {
        change: Change,
        target: Target,
        caller: String,
        patience: Duration,
    },
    /// Stops all that runs until [`Reconciler::resume`]. Requests to it are held meanwhile.
    Pause,
    /// For a service that is purged. With `keeps_generation`, the node still knows that it has had it.
    Forget {
        keeps_generation: bool,
    },
}

/// What comes with an order.
#[derive(Clone, Default)]
pub struct Terms {
    /// Bounds the pulling of images, and the wait for a job.
    pub patience: Duration,
    pub secrets: BTreeMap<String, Secret>,
    /// The master's, by which it can be cancelled.
    pub operation: Option<u64>,
    /// Another copy answers meanwhile.
    pub is_covered: bool,
    /// A trial that runs beside what it replaces waits for [`Reconciler::promote`].
    pub awaits_promotion: bool,
    /// The highest generation of any service that the node has forgotten.
    pub purged_through: u64,
    /// Where a node that has lost its record of the service may still have instances.
    pub runtimes: BTreeSet<RuntimeKind>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    pub last_lines: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    Plain,
    /// The new assignment was kept all the same.
    Held,
    /// The node has an assignment that the order's author did not know of.
    Outdated,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { kind: FailureKind::Plain, message: message.into(), last_lines: Vec::new() }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::new(format!("{error:#}"))
    }
}

pub enum Action {
    /// Write the record, or delete it, and call [`Reconciler::stored`] before anything else.
    Store(Option<Box<ServiceRecord>>),
    /// Run it, and call [`Reconciler::finished`].
    Run(JobId, Job),
    Abort(JobId),
    Tell(Vec<Ticket>, News),
    /// Remove the folders that the task made, if they are still empty.
    RemoveNewFolders,
    /// Delete the files of every instance but those with these fingerprints.
    KeepFilesOf(BTreeSet<String>),
    /// The task is over. Its turn to deploy, and the ports that it did not keep, are free.
    Release,
}

/// What a request's caller is told.
#[derive(Debug, Clone, PartialEq)]
pub enum News {
    Step(Step),
    /// The trial is healthy, and waits to be promoted.
    Ready,
    /// Nothing runs, until the request is resumed.
    Paused,
    /// With the ids of the images that have fallen out of the kept revisions.
    Ended(Result<(), Failure>, BTreeSet<String>),
}

/// A health check that the caller keeps running, and reports with [`Reconciler::set_readiness`].
#[derive(Debug, Clone, PartialEq)]
pub struct HealthWatch {
    pub id: u64,
    pub runtime: RuntimeKind,
    pub instance: InstanceId,
    pub check: Check,
    pub readiness: Readiness,
}

#[derive(Default)]
struct Component {
    restarts: Restarts,
    /// Present while it runs.
    watch: Option<HealthWatch>,
    /// Its image was on the node a moment ago, so an instance can be made.
    has_image: bool,
    /// A rename that fails is not tried again.
    renamed: Option<InstanceId>,
    run: runs::Progress,
}

pub struct Reconciler {
    owner: Owner,
    /// How many revisions' images are kept. `None`: all.
    kept_revisions: Option<usize>,
    wanted: Wanted,
    /// The record has a restart, an exit or the like that is not on disk yet.
    has_notes: bool,
    /// Why the last notes could not be written, and when to try again.
    unstored: Option<(String, Instant)>,
    /// What the runtimes said last, or why they didn't.
    instances: Result<Vec<Instance>, String>,
    components: BTreeMap<ComponentName, Component>,
    gates: BTreeMap<ComponentName, Gate>,
    is_covered: bool,
    /// False while an earlier stage of the boot is coming up.
    may_start: bool,
    has_stale_files: bool,
    time: Timestamp,
    /// The numbers of those whose callers are still there.
    one_offs: BTreeSet<u64>,
    /// What the runtime last failed to do, and when it is asked again.
    trouble: Option<(String, Instant)>,
    jobs: Jobs,
    task: Option<Task>,
    queue: VecDeque<(Ticket, Request)>,
    /// The operation whose trial is to fail, now or when it arrives.
    cancelled: Option<u64>,
    /// The last trial that failed, by generation, so that a late copy of its order does not try again.
    failed: Option<(u64, Failure)>,
}

impl Reconciler {
    pub fn new(record: ServiceRecord, owner: Owner, kept_revisions: Option<usize>) -> Self {
        Self {
            owner,
            kept_revisions,
            wanted: Wanted::new(record),
            has_notes: false,
            unstored: None,
            instances: Err("not looked at yet".into()),
            components: BTreeMap::new(),
            gates: BTreeMap::new(),
            is_covered: false,
            may_start: true,
            has_stale_files: true,
            time: Timestamp::UNIX_EPOCH,
            one_offs: BTreeSet::new(),
            trouble: None,
            jobs: Jobs::new(),
            task: None,
            queue: VecDeque::new(),
            cancelled: None,
            failed: None,
        }
    }

    /// Call it after each thing that the reconciler is told, until it returns nothing.
    pub fn step(&mut self, now: Instant) -> Vec<Action> {
        if self.trouble.take_if(|(_, retry)| *retry <= now).is_some() {
            self.look_again();
        }
        self.has_notes |=
            self.unstored.as_ref().is_some_and(|(_, retry)| *retry <= now) && !self.jobs.is_storing;
        // A task judges by what supervision has just done, so each of its moves follows a pass of that.
        loop {
            self.supervise(now);
            self.keep_schedules(now);
            if !self.advance_task(now) || self.jobs.is_storing {
                break;
            }
        }
        self.set_gates();
        if self.trouble.is_none() || self.instances.is_ok() {
            self.jobs.list_if_due(&self.wanted.runtimes);
        }
        if !self.jobs.is_storing && std::mem::take(&mut self.has_notes) {
            self.jobs.store(Some(self.wanted.record().clone()));
        }
        self.jobs.take_actions()
    }

    /// When a step could do something with nothing else changing.
    pub fn next_step(&self, now: Instant) -> Option<Instant> {
        let restarts =
            self.components.values().flat_map(|it| [it.restarts.next_look(), it.run.deadline]).flatten();
        let others = self
            .trouble
            .iter()
            .chain(&self.unstored)
            .map(|(_, retry)| *retry)
            .chain(self.task.iter().flat_map(Task::next_step));
        restarts.chain(others).filter(|when| *when > now).min()
    }

    /// Something may have changed in the runtime.
    pub fn look_again(&mut self) {
        self.jobs.invalidate(Subject::Listing);
    }

    /// Whether the runtime has been asked since [`Self::look_again`].
    pub fn has_looked(&self) -> bool {
        self.jobs.is_settled(&Subject::Listing)
    }

    pub fn allow_starts(&mut self, may_start: bool) {
        self.may_start = may_start;
    }

    pub fn cancel(&mut self, operation: u64) {
        self.cancelled = Some(operation);
    }

    pub fn finished(&mut self, job: JobId, outcome: Result<Output, String>, now: Instant) {
        match (self.jobs.finish(job, outcome.is_ok()), outcome) {
            (None, _) => {}
            (Some(Subject::Listing), Ok(Output::Listed(instances))) => {
                self.trouble.take_if(|_| self.instances.is_err());
                self.instances = Ok(instances);
            }
            (Some(Subject::Listing), outcome) => {
                let why = outcome.err().unwrap_or_default();
                (self.instances, self.trouble) = (Err(why.clone()), Some((why, now + RETRY)));
            }
            (Some(Subject::Task), outcome) => {
                self.task.iter_mut().for_each(|task| task.answer = Some(outcome.clone()))
            }
            (Some(Subject::Candidate(name)), outcome) => self.candidate_started(&name, outcome, now),
            (Some(Subject::Image(name)), outcome) => self.fetched(&name, outcome, now),
            (Some(Subject::Start(name)), outcome) => self.started(&name, outcome, now),
            (Some(Subject::Run(name)), outcome) => self.run_started(&name, outcome),
            (Some(Subject::Instance(_)), outcome) => self.stopped(job, outcome, now),
        }
    }

    /// A restart or an exit that can't be recorded is kept in memory: a full disk must not stop restarts.
    pub fn stored(&mut self, outcome: Result<(), String>, now: Instant) {
        self.jobs.is_storing = false;
        // Only a record with runs is worth trying again.
        let has_runs = !self.wanted.schedules.jobs.is_empty();
        self.unstored = outcome.clone().err().filter(|_| has_runs).map(|why| (why, now + STORE_AGAIN));
        let Some((task, record)) =
            self.task.as_mut().and_then(|task| task.storing.take().map(|it| (task, it)))
        else {
            return;
        };
        task.answer = Some(outcome.clone().map(|()| Output::Done));
        if outcome.is_ok() {
            // Runs have gone on while it was written.
            let is_forgotten = matches!(task.kind, task::Kind::Forget);
            let schedules = if is_forgotten { Default::default() } else { self.wanted.schedules.clone() };
            self.set_record(record);
            self.note(|record| record.schedules = schedules);
        }
    }

    pub fn set_readiness(&mut self, watch: u64, readiness: Readiness) {
        let supervised = self.components.values_mut().flat_map(|it| &mut it.watch);
        let candidates = self.task.iter_mut().flat_map(Task::watches_mut);
        if let Some(watch) = supervised.chain(candidates).find(|it| it.id == watch) {
            watch.readiness = readiness;
        }
    }

    pub fn watches(&self) -> impl Iterator<Item = &HealthWatch> {
        self.components.values().flat_map(|it| &it.watch).chain(self.task.iter().flat_map(Task::watches))
    }

    /// The callers of the task under way.
    pub fn tickets(&self) -> &[Ticket] {
        self.task.as_ref().map_or(&[], |task| &task.tickets)
    }

    pub fn record(&self) -> &ServiceRecord {
        self.wanted.record()
    }

    pub fn gates(&self) -> &BTreeMap<ComponentName, Gate> {
        &self.gates
    }

    /// Whether another copy answers, as the last order said.
    pub fn is_covered(&self) -> bool {
        self.is_covered
    }

    /// The instance that is what the record asks for, or why that is not known.
    pub fn instance(&self, name: &ComponentName) -> Result<Option<&Instance>, &String> {
        self.instances.as_ref().map(|instances| self.wanted.serving(name, instances))
    }

    pub fn restarts(&self, name: &ComponentName) -> Option<&Restarts> {
        self.components.get(name).map(|it| &it.restarts)
    }

    pub fn watch(&self, name: &ComponentName) -> Option<&HealthWatch> {
        self.components.get(name)?.watch.as_ref()
    }

    /// Whether a task has stopped the component, and is about to start it or its replacement.
    pub fn is_interrupted(&self, name: &ComponentName) -> bool {
        self.task.as_ref().is_some_and(|task| task.claimed.contains(name) && task.stopped.contains(name))
    }

    fn listed(&self) -> &[Instance] {
        self.instances.as_deref().unwrap_or_default()
    }

    fn serving(&self, name: &ComponentName) -> Option<&Instance> {
        self.wanted.serving(name, self.listed())
    }

    fn component(&mut self, name: &ComponentName) -> &mut Component {
        self.components.entry(name.clone()).or_default()
    }

    fn set_record(&mut self, record: ServiceRecord) {
        if record.assignment != self.wanted.assignment {
            self.jobs.abort(|subject| matches!(subject, Subject::Image(_)));
            self.components.values_mut().for_each(|it| it.run.is_in_spite_of_stop = false);
        }
        if !record.runtimes.is_subset(&self.wanted.runtimes) || record.adopted != self.wanted.adopted {
            self.jobs.invalidate(Subject::Listing);
            // A component may have an instance that the last listing could not show.
            record.components.keys().for_each(|name| self.jobs.invalidate(Subject::Start(name.clone())));
        }
        let has_run = self.runs_under_way();
        self.components.retain(|name, _| record.components.contains_key(name) || has_run.contains(name));
        self.wanted = Wanted::new(record);
    }

    /// Changes the record in a way that no fingerprint depends on, and that is not worth failing for.
    fn note(&mut self, change: impl FnOnce(&mut ServiceRecord)) {
        self.has_notes |= self.wanted.note(change);
    }

    fn new_watch(
        &mut self,
        runtime: RuntimeKind,
        instance: InstanceId,
        check: Check,
        first: Readiness,
    ) -> HealthWatch {
        // With no check of its own, what was running before the agent has nothing to prove.
        let readiness =
            if first == Readiness::Presumed && !check.is_declared() { Readiness::Ready } else { first };
        HealthWatch { id: self.jobs.next_id(), runtime, instance, check, readiness }
    }

    fn tell(&mut self, news: News) {
        if let Some(task) = &self.task {
            self.jobs.push(Action::Tell(task.tickets.clone(), news));
        }
    }

    fn report(&mut self, step: &str, component: &ComponentName, outcome: Outcome, detail: &str) {
        self.tell(News::Step(Step::new(step, Some(component), outcome, detail)));
    }
}
