//! Carrying out requests, one at a time. The phases that only a deploy has are in [`super::deploy`].

use std::{collections::BTreeSet, time::Duration};

use mcp_proto::{
    assignment::{Assignment, Order, Precedence, TrialMode},
    names::ComponentName,
    spec::Replicas,
    store::DirectChange,
    v1::Outcome,
};
use tokio::time::Instant;

use super::{
    Action, Failure, FailureKind, HealthWatch, Job, News, Output, Reconciler, Request, Restarts, Terms,
    Ticket,
    deploy::Deploy,
    jobs::{Reason, Subject},
    restarts::restarts_after,
    wanted::{sort_for_stopping, successor},
};
use crate::{
    runtime::{Exit, Instance},
    service::health::Readiness,
    store::ServiceRecord,
};

/// How long a pause waits for a run to end.
const RUN_PATIENCE: Duration = Duration::from_secs(30);

pub struct Task {
    pub tickets: Vec<Ticket>,
    pub kind: Kind,
    pub phase: Phase,
    /// The record when it began.
    pub before: ServiceRecord,
    /// The components that supervision leaves to it.
    pub claimed: BTreeSet<ComponentName>,
    /// Those that it has stopped, or is about to.
    pub stopped: BTreeSet<ComponentName>,
    /// The record that is being written.
    pub storing: Option<ServiceRecord>,
    /// Of its last job or write.
    pub answer: Option<Result<Output, String>>,
    pub failure: Option<Failure>,
    pub aged_images: BTreeSet<String>,
    /// When it gives up waiting for runs.
    pub deadline: Option<Instant>,
}

pub enum Kind {
    Deploy(Box<Deploy>),
    /// It stores an assignment that needs no new instance, such as a stop, and works towards it.
    Settle {
        generation: u64,
    },
    Pause {
        is_resumed: bool,
    },
    Forget,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// It waits for a fresh listing.
    Looking,
    Preparing,
    /// A deploy waits for the runs that it would disturb.
    Yielding,
    /// It stores what the next agent needs to undo it.
    Marking,
    /// Requests in flight to what it will stop are finishing.
    Draining,
    Stopping,
    Paused,
    /// A deploy that holds on failure is stored before its new code first runs.
    Holding,
    /// A deploy starts its candidates, and waits for them to be healthy.
    Proving,
    /// It looks at them once more, and waits to be promoted.
    Confirming,
    /// It reads the last lines of the candidate that failed.
    Explaining,
    /// It removes what it made.
    Undoing,
    /// The commit point: the new record is being written.
    Accepting,
    /// Requests in flight to what was replaced are finishing.
    Retiring,
    /// It waits for supervision to have nothing left to do.
    Converging,
    /// As `Converging`, and for what it had stopped to be healthy again.
    Recovering,
}

impl Task {
    pub fn deploy(&self) -> Option<&Deploy> {
        if let Kind::Deploy(deploy) = &self.kind { Some(deploy) } else { None }
    }

    pub fn deploy_mut(&mut self) -> Option<&mut Deploy> {
        if let Kind::Deploy(deploy) = &mut self.kind { Some(deploy) } else { None }
    }

    fn generation(&self) -> Option<u64> {
        match &self.kind {
            Kind::Deploy(deploy) => Some(deploy.trial.assignment.generation),
            Kind::Settle { generation } => Some(*generation),
            Kind::Pause { .. } | Kind::Forget => None,
        }
    }

    /// Whether the stored record is now all that it wants.
    pub fn has_decided(&self) -> bool {
        self.phase > Phase::Accepting
    }

    /// What the new record replaces must go on running until its requests have finished.
    pub fn is_draining(&self) -> bool {
        matches!(self.phase, Phase::Accepting | Phase::Retiring)
    }

    pub fn shows_supervision(&self) -> bool {
        matches!(self.kind, Kind::Settle { .. })
    }

    pub fn may_want(&self, instance: &Instance) -> bool {
        !self.has_decided() && self.deploy().is_some_and(|deploy| deploy.may_want(instance))
    }

    pub fn watches(&self) -> impl Iterator<Item = &HealthWatch> {
        self.deploy().into_iter().flat_map(|deploy| &deploy.candidates).map(|it| &it.watch)
    }

    pub fn watches_mut(&mut self) -> impl Iterator<Item = &mut HealthWatch> {
        self.deploy_mut().into_iter().flat_map(|deploy| &mut deploy.candidates).map(|it| &mut it.watch)
    }

    pub fn next_step(&self) -> Option<Instant> {
        self.deadline.or_else(|| self.deploy()?.next_look)
    }
}

impl Reconciler {
    /// An order that is sent again joins the task that has it. One that outranks the trial under way ends that.
    pub fn request(&mut self, ticket: Ticket, request: Request) {
        if let (Request::Order(order, _), Some(task)) = (&request, &mut self.task) {
            let precedence = task.generation().map(|generation| order.assignment().precedence(generation));
            if precedence == Some(Precedence::Same) && task.deploy().is_none_or(|it| !it.is_abandoned) {
                task.tickets.push(ticket);
                if task.phase == Phase::Confirming {
                    self.jobs.push(Action::Tell(vec![ticket], News::Ready));
                }
                return;
            }
            if let Some(deploy) = task.deploy_mut().filter(|_| precedence == Some(Precedence::Newer)) {
                deploy.is_outranked = true;
            }
        }
        self.queue.push_back((ticket, request));
    }

    /// Ends a pause, or withdraws one that has not begun.
    pub fn resume(&mut self, ticket: Ticket) {
        self.queue.retain(|(waiting, _)| *waiting != ticket);
        if let Some(Task { kind: Kind::Pause { is_resumed }, .. }) =
            self.task.as_mut().filter(|it| it.tickets.contains(&ticket))
        {
            *is_resumed = true;
        }
    }

    /// Returns whether it did anything.
    pub(super) fn advance_task(&mut self, now: Instant) -> bool {
        let Some(task) = &mut self.task else {
            let Some((ticket, request)) = self.queue.pop_front() else { return false };
            if let Err(failure) = self.begin(ticket, request) {
                self.jobs.push(Action::Tell(vec![ticket], News::Ended(Err(failure), BTreeSet::new())));
            }
            return true;
        };
        let (phase, answer) = (task.phase, task.answer.take());
        let next = match phase {
            Phase::Looking => self.look(now),
            Phase::Preparing => self.prepared(answer),
            Phase::Yielding => self.yield_to_runs(now),
            Phase::Marking => answer.map(|stored| self.marked(stored)).transpose(),
            Phase::Draining | Phase::Retiring => Ok(answer.map(|drained| self.drained(phase, drained))),
            Phase::Stopping => self.stop_claimed(),
            Phase::Paused => {
                Ok(matches!(task.kind, Kind::Pause { is_resumed: true }).then(|| self.hand_back()))
            }
            Phase::Holding => answer.map(|stored| self.held(stored)).transpose(),
            Phase::Proving | Phase::Confirming => self.prove(phase, now),
            Phase::Explaining => Ok(answer.map(|lines| self.explained(lines))),
            Phase::Undoing => Ok(self.undo()),
            Phase::Accepting => answer.map(|stored| self.accepted(stored, now)).transpose(),
            Phase::Converging | Phase::Recovering => return self.end_if_converged(phase),
        };
        let next = next.unwrap_or_else(|failure| Some(self.fail(failure)));
        self.task.iter_mut().zip(next).for_each(|(task, next)| task.phase = next);
        next.is_some()
    }

    fn start_task(&mut self, ticket: Ticket, kind: Kind, phase: Phase) {
        self.look_again();
        self.trouble = None;
        self.task = Some(Task {
            tickets: vec![ticket],
            kind,
            phase,
            before: self.wanted.record().clone(),
            claimed: BTreeSet::new(),
            stopped: BTreeSet::new(),
            storing: None,
            answer: None,
            failure: None,
            aged_images: BTreeSet::new(),
            deadline: None,
        });
    }

    fn begin(&mut self, ticket: Ticket, request: Request) -> Result<(), Failure> {
        let present = &self.wanted.assignment;
        match request {
            Request::Order(order, terms) => self.obey(ticket, *order, terms)?,
            Request::Direct { change, target, caller, patience } => {
                let mut order =
                    present.after(&change, &target).map_err(|refusal| Failure::new(refusal.message))?;
                let next = order.assignment_mut();
                next.generation += 1;
                next.direct =
                    Some(Box::new(DirectChange { what: format!("{} of {target}", change.kind()), caller }));
                // With no master to say so, the only copy has its schedules.
                let has_schedules = next
                    .spec
                    .as_deref()
                    .filter(|it| it.replicas == Replicas::ONE || next.replica == 0)
                    .is_some_and(|it| it.scheduled().next().is_some());
                if has_schedules && !self.wanted.schedules.held {
                    self.note(|record| {
                        (record.schedules.held, record.schedules.term) = (true, record.schedules.term + 1)
                    });
                }
                self.carry_out(ticket, order, Terms { patience, ..Terms::default() });
            }
            Request::Pause => {
                self.is_covered = false;
                self.start_task(ticket, Kind::Pause { is_resumed: false }, Phase::Looking);
            }
            Request::Forget { .. } if present.spec.is_some() || !self.wanted.runtimes.is_empty() => {
                return Err(Failure::new("it has been deployed again"));
            }
            Request::Forget { keeps_generation } => {
                let mut nothing = ServiceRecord::nothing(present.service.clone());
                nothing.assignment.generation = if keeps_generation { present.generation } else { 0 };
                self.start_task(ticket, Kind::Forget, Phase::Accepting);
                self.jobs.store(keeps_generation.then(|| nothing.clone()));
                self.task.iter_mut().for_each(|task| task.storing = Some(nothing.clone()));
            }
        }
        Ok(())
    }

    fn obey(&mut self, ticket: Ticket, order: Order, terms: Terms) -> Result<(), Failure> {
        // A master restored from a backup must not bring back a service that was purged since.
        if let Order::Settled(Assignment { spec: Some(_), generation, .. }) = &order
            && self.wanted.assignment.generation == 0
            && *generation < terms.purged_through
        {
            self.note(|record| record.assignment.generation = terms.purged_through);
        }
        let offered @ Assignment { generation, service, .. } = order.assignment();
        match offered.precedence(self.wanted.assignment.generation) {
            Precedence::Outdated => {
                let message = format!("the node has a change to {service} that the master had not seen");
                return Err(Failure { kind: FailureKind::Outdated, ..Failure::new(message) });
            }
            Precedence::Same => {
                self.start_task(ticket, Kind::Settle { generation: *generation }, Phase::Converging);
                let held = Some(self.wanted.failure.clone()).filter(|why| !why.is_empty());
                let held = held.map(|why| Failure { kind: FailureKind::Held, ..Failure::new(why) });
                self.task.iter_mut().for_each(|task| task.failure = held.clone());
            }
            Precedence::Newer => match (&order, &self.failed) {
                (Order::Trial(_), Some((failed, failure))) if failed == generation => {
                    return Err(failure.clone());
                }
                _ => self.carry_out(ticket, order, terms),
            },
        }
        Ok(())
    }

    fn carry_out(&mut self, ticket: Ticket, order: Order, terms: Terms) {
        self.is_covered = terms.is_covered;
        let deploy = match order {
            Order::Trial(trial) => Deploy::new(trial, terms, false),
            // It has missed a deploy, or must go back from one. What runs is replaced with the same care.
            Order::Settled(next)
                if next.spec.is_some() && !next.has_same_version(&self.wanted.assignment) =>
            {
                Deploy::new(next.tried(TrialMode::Exact), terms, true)
            }
            Order::Settled(next) => {
                self.start_task(ticket, Kind::Settle { generation: next.generation }, Phase::Accepting);
                // The same images can have other ids on this node.
                let images =
                    next.spec.as_ref().map(|_| self.wanted.assignment.images.clone()).unwrap_or_default();
                let mut record = successor(&self.wanted, Assignment { images, ..next }, &terms.secrets);
                record
                    .runtimes
                    .extend(terms.runtimes.iter().filter(|_| self.wanted.assignment.generation == 0));
                return self.store(record);
            }
        };
        self.start_task(ticket, Kind::Deploy(Box::new(deploy)), Phase::Looking);
    }

    /// The outcome becomes the task's answer.
    pub(super) fn store(&mut self, record: ServiceRecord) {
        let record = ServiceRecord { schedules: self.wanted.schedules.clone(), ..record };
        let Some(task) = &mut self.task else { return };
        if record == *self.wanted.record() {
            task.answer = Some(Ok(Output::Done));
        } else {
            self.jobs.store(Some(record.clone()));
            task.storing = Some(record);
        }
    }

    /// Fails if the runtime does not answer.
    pub(super) fn check_runtime(&self) -> Result<(), Failure> {
        self.instances
            .as_ref()
            .err()
            .filter(|_| self.trouble.is_some())
            .map_or(Ok(()), |why| Err(Failure::new(why)))
    }

    fn look(&mut self, now: Instant) -> Result<Option<Phase>, Failure> {
        self.check_runtime()?;
        if !self.has_looked() {
            return Ok(None);
        }
        if self.prepare()? {
            return Ok(Some(Phase::Preparing));
        }
        if self.has_runs() {
            return match self.is_out_of_patience(RUN_PATIENCE, now) {
                true => Err(Failure::new("a run of it is under way; try again when that ends")),
                false => Ok(None),
            };
        }
        let stays_up =
            |name: &&ComponentName| self.wanted.spec_of(name).is_none_or(|it| it.schedule.is_none());
        let all = BTreeSet::from_iter(self.wanted.components.keys().filter(stays_up).cloned());
        let is_due = |name: &&ComponentName| {
            self.wanted.assignment.wants_running(name) && self.wanted.component(name).finished.is_none()
        };
        let due = Vec::from_iter(all.iter().filter(is_due).cloned());
        let next = self.claim(all, self.wanted.record().clone());
        // One that is between two crashes has to come up afterwards too.
        self.task.iter_mut().for_each(|task| task.stopped.extend(due.clone()));
        Ok(Some(next))
    }

    /// Counted from the first time that this is asked.
    pub(super) fn is_out_of_patience(&mut self, patience: Duration, now: Instant) -> bool {
        self.task.as_mut().is_some_and(|task| *task.deadline.get_or_insert(now + patience) <= now)
    }

    /// Takes the components from supervision, and stores `record` with a mark on each that is about to be stopped
    /// only for a moment. If the agent dies, the next one then starts it, whatever its restart policy.
    pub(super) fn claim(&mut self, claimed: BTreeSet<ComponentName>, mut record: ServiceRecord) -> Phase {
        let is_up = |name: &&ComponentName| {
            let is_alive = self.serving(name).is_some_and(|it| it.phase.is_alive());
            is_alive || !self.jobs.is_settled(&Subject::Start((*name).clone()))
        };
        let stopped = BTreeSet::from_iter(claimed.iter().filter(is_up).cloned());
        for name in &stopped {
            if record.spec_of(name).is_some_and(|spec| !restarts_after(spec.restart, Exit::Status(0))) {
                record.component_mut(name).interrupted = true;
            }
        }
        self.task.iter_mut().for_each(|task| {
            (task.claimed, task.stopped, task.deadline) = (claimed.clone(), stopped.clone(), None)
        });
        self.store(record);
        Phase::Marking
    }

    fn marked(&mut self, stored: Result<Output, String>) -> Result<Phase, Failure> {
        stored.map_err(Failure::new)?;
        let stops = self.task.as_ref().is_some_and(|task| !task.stopped.is_empty());
        Ok(if stops && self.drain() { Phase::Draining } else { Phase::Stopping })
    }

    /// False if the record that the task began with has no route.
    pub(super) fn drain(&mut self) -> bool {
        let Some((before, slowest)) =
            self.task.as_ref().and_then(|task| Some((&task.before, task.before.slowest_routed()?)))
        else {
            return false;
        };
        self.jobs.run(
            Subject::Task,
            Job::Drain { ports: before.ports().collect(), patience: slowest.stop_timeout.0 },
        );
        true
    }

    fn drained(&mut self, phase: Phase, answer: Result<Output, String>) -> Phase {
        let slowest = self.task.as_ref().and_then(|task| task.before.slowest_routed().cloned());
        if let (Ok(Output::Drained(open @ 1..)), Some(slowest)) = (answer, slowest) {
            let detail = format!("{open} still open after its stop_timeout of {}", slowest.stop_timeout);
            self.report("drain", &slowest.name, Outcome::Warning, &detail);
        }
        if phase == Phase::Draining { Phase::Stopping } else { Phase::Converging }
    }

    /// One at a time, each before those that it depends on.
    fn stop_claimed(&mut self) -> Result<Option<Phase>, Failure> {
        let Some(task) = &self.task else { return Ok(None) };
        if let Some((why, _)) = &self.trouble {
            return Err(Failure::new(why));
        }
        // A new runtime has yet to be listed, or the listing does not show the last stop or start.
        if !task.stopped.iter().all(|name| self.is_settled(name))
            || (task.before.runtimes != self.wanted.runtimes && !self.has_looked())
        {
            return Ok(None);
        }
        let mut alive = Vec::from_iter(
            task.stopped
                .iter()
                .filter_map(|name| self.serving(name))
                .filter(|it| it.phase.is_alive())
                .cloned(),
        );
        sort_for_stopping(&task.before, &mut alive);
        if let Some(instance) = alive.first() {
            let name = &instance.component;
            self.component(name).watch = None;
            self.report("stop", name, Outcome::Running, "");
            let job = Job::Stop { instance: instance.clone(), patience: self.stop_timeout(name) };
            self.jobs.run_on(instance, Reason::Step("stop"), job);
            return Ok(None);
        }
        if task.deploy().is_some() {
            return self.begin_proving().map(Some);
        }
        // What is on its way out may still be writing.
        if self.surplus().iter().any(|it| it.phase.is_alive()) {
            return Ok(None);
        }
        self.tell(News::Paused);
        Ok(Some(Phase::Paused))
    }

    /// Gives the claimed components back to supervision, which starts those that were stopped.
    pub(super) fn hand_back(&mut self) -> Phase {
        let Some(task) = &mut self.task else { return Phase::Recovering };
        task.claimed.clear();
        for name in &task.stopped {
            self.components.entry(name.clone()).or_default().restarts = Restarts::due();
        }
        Phase::Recovering
    }

    fn accepted(&mut self, stored: Result<Output, String>, now: Instant) -> Result<Phase, Failure> {
        stored.map_err(Failure::new)?;
        self.hand_over_candidates(now);
        self.has_stale_files = true;
        Ok(if self.drain() { Phase::Retiring } else { Phase::Converging })
    }

    fn fail(&mut self, failure: Failure) -> Phase {
        self.jobs.abort(|subject| *subject == Subject::Task);
        let Some(task) = &mut self.task else { return Phase::Converging };
        let has_been_tried = task.phase == Phase::Accepting;
        task.failure = Some(failure);
        task.aged_images.clear();
        match task.kind {
            Kind::Deploy(_) => self.after_failure(has_been_tried),
            Kind::Pause { .. } => self.hand_back(),
            Kind::Settle { .. } | Kind::Forget => Phase::Converging,
        }
    }

    /// After a pause, what is wrong with the first component that it stopped and that is not healthy again.
    fn why_not_back(&self) -> Option<Failure> {
        let task = self.task.as_ref().filter(|task| matches!(task.kind, Kind::Pause { .. }))?;
        let is_back = |name: &&ComponentName| {
            self.wanted.component(name).finished == Some(0)
                || self.watch(name).is_some_and(|it| it.readiness == Readiness::Ready)
        };
        let name = task.stopped.iter().find(|name| !is_back(name))?;
        let cause = self.restarts(name).map(Restarts::last_failure).filter(|cause| !cause.is_empty());
        Some(Failure::new(format!("{name}: {}", cause.unwrap_or("it is not healthy"))))
    }

    fn end_if_converged(&mut self, phase: Phase) -> bool {
        let Some(task) = &self.task else { return false };
        // A long pull, or a slow start, must not keep the next request waiting.
        let is_pulling =
            self.queue.is_empty() && self.jobs.is_running(|subject| matches!(subject, Subject::Image(_)));
        let is_starting =
            |name: &ComponentName| self.watch(name).is_some_and(|it| it.readiness == Readiness::Starting);
        let is_recovering = phase == Phase::Recovering && task.stopped.iter().any(is_starting);
        let has_done_nothing = task.failure.is_some()
            && phase == Phase::Recovering
            && task.stopped.is_empty()
            && self.surplus().is_empty();
        let is_converged = self.is_at_rest()
            && self.surplus().is_empty()
            && self.runs_under_way().iter().all(|name| !self.must_stop_run(name))
            && !is_pulling
            && !is_recovering
            && !self.has_notes;
        if self.trouble.is_none() && !is_converged && !has_done_nothing {
            return false;
        }
        if task.deploy().is_some() && phase == Phase::Recovering {
            for name in task.stopped.clone() {
                match self.watch(&name).map(|watch| &watch.readiness) {
                    Some(Readiness::Ready) => {
                        self.report("restore", &name, Outcome::Ok, "what ran before is running again")
                    }
                    _ => {
                        self.report("restore", &name, Outcome::Failed, "what ran before will be tried again")
                    }
                }
            }
        }
        let not_back = self.why_not_back();
        let Some(task) = self.task.take() else { return false };
        // What a deploy could not tidy away is tried again, and changes no outcome.
        let trouble =
            self.trouble.as_ref().filter(|_| task.deploy().is_none()).map(|(why, _)| Failure::new(why));
        if let Some(deploy) = task.deploy() {
            self.cancelled.take_if(|it| Some(*it) == deploy.terms.operation);
            let is_final = !deploy.is_abandoned && deploy.terms.operation.is_some();
            self.failed =
                task.failure.clone().filter(|_| is_final).map(|it| (deploy.trial.assignment.generation, it));
        }
        self.has_stale_files = true;
        self.jobs.push(Action::Release);
        self.jobs.push(Action::Tell(
            task.tickets,
            News::Ended(task.failure.or(trouble).or(not_back).map_or(Ok(()), Err), task.aged_images),
        ));
        true
    }
}
