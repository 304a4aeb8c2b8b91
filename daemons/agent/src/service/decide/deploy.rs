//! Deploying, starting and restarting: all of it happens, or the service is put back as it was.
//!
//! The new record is stored only once its instances are healthy, and what it replaces is at most stopped until
//! then. So if the agent dies half way, the next one's supervision undoes the attempt. A service that holds on
//! failure is the exception: it is stored before the new code first runs.

use std::{collections::BTreeSet, time::Duration};

use mcp_proto::{
    assignment::{Trial, TrialMode},
    names::ComponentName,
    spec::{ComponentSpec, OnFailure},
    v1::{Outcome, Step},
};
use tokio::time::Instant;

use super::{
    Action, Failure, FailureKind, Job, News, Output, Prepared, Reconciler, Restarts, Terms,
    candidate::{Candidate, Proof, Standing},
    jobs::{Reason, Subject},
    task::Phase,
    wanted::{Wanted, age_images, overlaps},
};
use crate::{
    runtime::{self, Instance, InstanceId, Purpose},
    service::{
        health::{Check, Readiness},
        redaction::without_secrets,
    },
    store::ServiceRecord,
};

/// Catches the end of a candidate that its runtime failed to announce.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The master does not know how long an image's own check may take, so it is told this often that the wait goes on.
const STILL_WAITING: Duration = Duration::from_secs(30);
/// A master that is restarted sends its order again, so the trial need not outwait it.
const PROMOTION_PATIENCE: Duration = Duration::from_secs(60);

pub struct Deploy {
    pub trial: Trial,
    pub terms: Terms,
    /// The master has stored the assignment already, so it is kept even if it is not healthy.
    is_catch_up: bool,
    /// Known once it is prepared.
    next: Option<Wanted>,
    listening: BTreeSet<ComponentName>,
    /// What can't run beside its replacement, and what is to be restarted.
    in_the_way: BTreeSet<ComponentName>,
    /// The instances that were there before it started any.
    preexisting: BTreeSet<InstanceId>,
    /// The targets that it has yet to start, in their order.
    waiting: Vec<ComponentSpec>,
    pub candidates: Vec<Candidate>,
    start_failure: Option<Failure>,
    is_held: bool,
    is_promoted: bool,
    promotion_deadline: Option<Instant>,
    pub is_outranked: bool,
    /// It was given up for want of a master, so the same order may be tried again.
    pub is_abandoned: bool,
    pub next_look: Option<Instant>,
}

impl Deploy {
    pub fn new(trial: Trial, terms: Terms, is_catch_up: bool) -> Self {
        Self {
            trial,
            terms,
            is_catch_up,
            next: None,
            listening: BTreeSet::new(),
            in_the_way: BTreeSet::new(),
            preexisting: BTreeSet::new(),
            waiting: Vec::new(),
            candidates: Vec::new(),
            start_failure: None,
            is_held: false,
            is_promoted: false,
            promotion_deadline: None,
            is_outranked: false,
            is_abandoned: false,
            next_look: None,
        }
    }

    /// Whether the instance is, or may become, one of its candidates.
    pub fn may_want(&self, instance: &Instance) -> bool {
        self.next
            .as_ref()
            .is_some_and(|next| next.serving(&instance.component, std::slice::from_ref(instance)).is_some())
    }
}

impl Reconciler {
    fn deploy(&self) -> Option<&Deploy> {
        self.task.as_ref()?.deploy()
    }

    fn deploy_mut(&mut self) -> Option<&mut Deploy> {
        self.task.as_mut()?.deploy_mut()
    }

    /// The master still wants the trial with this generation.
    pub fn promote(&mut self, generation: u64) {
        if let Some(deploy) = self.deploy_mut().filter(|it| it.trial.assignment.generation == generation) {
            deploy.is_promoted = true;
        }
    }

    fn check_wanted(&self) -> Result<(), Failure> {
        match self.deploy() {
            Some(deploy) if deploy.is_outranked => Err(Failure::new("a later order took its place")),
            Some(deploy) if self.cancelled.is_some() && self.cancelled == deploy.terms.operation => {
                Err(Failure::new("it was cancelled"))
            }
            _ => Ok(()),
        }
    }

    /// False if the task is no deploy.
    pub(super) fn prepare(&mut self) -> Result<bool, Failure> {
        self.check_wanted()?;
        let Some(Deploy { trial, terms, is_catch_up, .. }) = self.deploy() else { return Ok(false) };
        let (before, instances) = (Box::new(self.wanted.record().clone()), self.listed().to_vec());
        let job = Job::Prepare {
            before,
            instances,
            trial: Box::new(trial.clone()),
            terms: terms.clone(),
            is_catch_up: *is_catch_up,
        };
        self.jobs.run(Subject::Task, job);
        Ok(true)
    }

    pub(super) fn prepared(
        &mut self,
        answer: Option<Result<Output, String>>,
    ) -> Result<Option<Phase>, Failure> {
        self.check_wanted()?;
        let Some((Output::Prepared(prepared), deploy)) =
            answer.transpose().map_err(Failure::new)?.zip(self.deploy())
        else {
            return Ok(None);
        };
        let Prepared { next, listening } = *prepared;
        let (next, Trial { mode, targets, .. }) = (Wanted::new(next), &deploy.trial);
        let is_replaced = |name: &ComponentName| self.wanted.is_replaced_in(&next, name, self.listed());
        let is_in_the_way = |name: &&ComponentName| match is_replaced(name) {
            true => !overlaps(&self.wanted, &next, name),
            false => {
                let is_paused = self.serving(name).is_some_and(|it| it.phase == runtime::Phase::Paused);
                targets.contains(*name) && (*mode == TrialMode::Restart || is_paused)
            }
        };
        let claimed = self.wanted.components.keys().filter(is_in_the_way).cloned().collect();
        // Catching up must not run again a job that has not changed.
        let is_target = |it: &&ComponentSpec| {
            targets.contains(&it.name)
                && it.schedule.is_none()
                && (!deploy.is_catch_up || is_replaced(&it.name))
        };
        let order = next.assignment.spec.iter().flat_map(|spec| spec.start_order());
        let waiting = Vec::from_iter(order.filter(is_target).cloned());
        let is_adoption = *mode == TrialMode::Adopt;
        if let Some(deploy) = self.deploy_mut() {
            (deploy.next, deploy.listening, deploy.waiting, deploy.in_the_way) =
                (Some(next), listening, waiting, claimed);
        }
        Ok(Some(if is_adoption { self.accept(String::new()) } else { Phase::Yielding }))
    }

    /// A run goes on through a deploy, in the instance that it has. The deploy waits only if the run would lose its
    /// component, or one that it depends on.
    pub(super) fn yield_to_runs(&mut self, now: Instant) -> Result<Option<Phase>, Failure> {
        self.check_wanted()?;
        let Some(deploy @ Deploy { next: Some(next), .. }) = self.deploy() else { return Ok(None) };
        let is_lost = |name: &ComponentName| self.wanted.is_replaced_in(next, name, self.listed());
        let is_disturbed = |name: &ComponentName| {
            next.spec_of(name).is_none_or(|it| it.schedule.is_none())
                || self.wanted.spec_of(name).is_some_and(|it| it.depends_on.iter().any(is_lost))
        };
        let disturbed =
            self.runs_under_way().into_iter().find(|it| deploy.trial.mode.deploys() && is_disturbed(it));
        let (patience, has_waited) =
            (deploy.terms.patience, self.task.as_ref().is_some_and(|it| it.deadline.is_some()));
        let Some(name) = disturbed else {
            let widened = ServiceRecord { runtimes: next.runtimes.clone(), ..self.wanted.record().clone() };
            let claimed = deploy.in_the_way.clone();
            if has_waited {
                self.tell(News::Step(Step::new("wait", None, Outcome::Ok, "the run has ended")));
            }
            return Ok(Some(self.claim(claimed, widened)));
        };
        if !has_waited {
            self.tell(News::Step(Step::new(
                "wait",
                None,
                Outcome::Running,
                format!("for the run of {name} to end"),
            )));
        }
        if self.is_out_of_patience(patience, now) {
            let service = &self.wanted.assignment.service;
            return Err(Failure::new(format!(
                "a run of {name} is still under way; try again when it ends, or end it with `mcp stop {service}/{name}`"
            )));
        }
        Ok(None)
    }

    pub(super) fn begin_proving(&mut self) -> Result<Phase, Failure> {
        self.check_wanted()?;
        let preexisting = self.listed().iter().map(|it| it.id.clone()).collect();
        self.deploy_mut().into_iter().zip([preexisting]).for_each(|(deploy, ids)| deploy.preexisting = ids);
        let Some(deploy @ Deploy { next: Some(next), .. }) = self.deploy() else { return Ok(Phase::Proving) };
        let holds = next.assignment.spec.as_ref().is_some_and(|spec| spec.on_failure == OnFailure::Hold);
        if !holds
            || deploy.is_catch_up
            || !deploy.trial.mode.deploys()
            || self.listed().iter().all(|old| old.purpose != Purpose::Service || deploy.may_want(old))
        {
            return Ok(Phase::Proving);
        }
        let failure = "the agent was restarted before it was seen to be healthy".into();
        let (held, targets) = (
            ServiceRecord { failure, ..next.record().clone() },
            deploy.waiting.iter().map(|it| it.name.clone()),
        );
        let unstarted = Vec::from_iter(
            targets.filter(|name| next.serving(name, self.listed()).is_none_or(|it| !it.phase.is_alive())),
        );
        self.task.iter_mut().for_each(|task| task.claimed.extend(unstarted.clone()));
        self.store(held);
        Ok(Phase::Holding)
    }

    pub(super) fn held(&mut self, stored: Result<Output, String>) -> Result<Phase, Failure> {
        stored.map_err(Failure::new)?;
        self.deploy_mut().into_iter().for_each(|deploy| deploy.is_held = true);
        Ok(Phase::Proving)
    }

    pub(super) fn prove(&mut self, phase: Phase, now: Instant) -> Result<Option<Phase>, Failure> {
        self.check_wanted()?;
        self.check_runtime()?;
        let Some(deploy) = self.deploy_mut() else { return Ok(None) };
        deploy.start_failure.take().map_or(Ok(()), Err)?;
        if *deploy.next_look.get_or_insert(now + LOOK_EVERY) <= now {
            deploy.next_look = Some(now + LOOK_EVERY);
            self.look_again();
        }
        if self.judge_candidates(now) {
            return Ok(Some(Phase::Explaining));
        }
        let Some(deploy) = self.deploy() else { return Ok(None) };
        if let Some(spec) = deploy.waiting.first().cloned() {
            return Ok(self.bring_up(spec, now).then_some(Phase::Proving));
        }
        if !deploy.candidates.iter().all(|it| it.is_proven) {
            return Ok(None);
        }
        if phase == Phase::Proving {
            self.ask_for_promotion(now);
            // One may have ended while another was awaited.
            self.look_again();
            return Ok(Some(Phase::Confirming));
        }
        match deploy.promotion_deadline.filter(|_| !deploy.is_promoted) {
            None => Ok(self.has_looked().then(|| self.accept(String::new()))),
            Some(deadline) if now < deadline && self.queue.is_empty() => Ok(None),
            Some(_) => {
                self.deploy_mut().into_iter().for_each(|deploy| deploy.is_abandoned = true);
                Err(Failure::new("the master did not confirm it"))
            }
        }
    }

    /// While the old version still serves, going back costs nothing. So the node makes sure that the master has not
    /// given up on it meanwhile, as it does on an agent that was frozen or cut off.
    fn ask_for_promotion(&mut self, now: Instant) {
        let Some((task, deploy)) = self.task.as_ref().zip(self.deploy()) else { return };
        let still_serves =
            |old: &Instance| old.purpose == Purpose::Service && old.phase.is_alive() && !deploy.may_want(old);
        if deploy.terms.awaits_promotion
            && task.stopped.is_empty()
            && !deploy.is_held
            && self.listed().iter().any(still_serves)
        {
            self.deploy_mut()
                .into_iter()
                .for_each(|deploy| deploy.promotion_deadline = Some(now + PROMOTION_PATIENCE));
            self.tell(News::Ready);
        }
    }

    /// Returns whether one has failed. Its last lines are then being read.
    fn judge_candidates(&mut self, now: Instant) -> bool {
        for index in 0..self.deploy().map_or(0, |deploy| deploy.candidates.len()) {
            let Some((deploy, candidate)) = self.deploy().map(|deploy| (deploy, &deploy.candidates[index]))
            else {
                break;
            };
            let (name, step, watch) = (candidate.spec.name.clone(), candidate.proof.step(), &candidate.watch);
            if !self.jobs.is_settled(&Subject::Candidate(name.clone())) {
                continue;
            }
            let phase = self.listed().iter().find(|it| it.id == watch.instance).map(|it| it.phase);
            match candidate.standing(phase, deploy.terms.patience, now) {
                Standing::Proven if !candidate.is_proven => {
                    let runs_on =
                        candidate.proof == Proof::Command && phase.is_some_and(runtime::Phase::is_alive);
                    self.deploy_mut()
                        .into_iter()
                        .for_each(|deploy| deploy.candidates[index].is_proven = true);
                    self.report(
                        step,
                        &name,
                        Outcome::Ok,
                        if runs_on { "it is still running; if it fails, an alert says so" } else { "" },
                    );
                }
                Standing::Waiting if now >= candidate.told_at + STILL_WAITING => {
                    self.deploy_mut().into_iter().for_each(|deploy| deploy.candidates[index].told_at = now);
                    self.report(step, &name, Outcome::Running, "");
                }
                Standing::Proven | Standing::Waiting => {}
                Standing::Failed(what) => {
                    let job = Job::LastLines { runtime: watch.runtime, instance: watch.instance.clone() };
                    self.jobs.run(Subject::Task, job);
                    self.report(step, &name, Outcome::Failed, "");
                    self.task
                        .iter_mut()
                        .for_each(|task| task.failure = Some(Failure::new(format!("{name} {what}"))));
                    return true;
                }
            }
        }
        false
    }

    /// Starts the next target, once those that it depends on are proven. Returns whether it was running already.
    fn bring_up(&mut self, spec: ComponentSpec, now: Instant) -> bool {
        let (name, surplus) = (&spec.name, self.surplus());
        let Some(deploy @ Deploy { next: Some(next), .. }) = self.deploy() else { return false };
        let is_replaced = self.wanted.is_replaced_in(next, name, self.listed());
        if self.jobs.is_running(|subject| matches!(subject, Subject::Candidate(_)))
            || deploy.candidates.iter().any(|it| !it.is_proven && spec.depends_on.contains(&it.spec.name))
            || self.is_in_the_way(&spec, &surplus)
            || !(is_replaced || self.is_settled(name))
        {
            return false;
        }
        let existing = next.serving(name, self.listed()).cloned();
        let Some(running) = existing.as_ref().filter(|it| it.phase.is_alive()) else {
            let job = Job::Start {
                record: Box::new(next.record().clone()),
                component: name.clone(),
                existing: existing.map(|it| it.id),
                is_name_taken: self.listed().iter().any(|it| it.component == *name),
                is_candidate: true,
            };
            // Supervision goes on with the old instance only if that is another.
            self.task
                .iter_mut()
                .filter(|_| !is_replaced)
                .for_each(|task| _ = task.claimed.insert(name.clone()));
            self.report("start", name, Outcome::Running, "");
            self.jobs.run(Subject::Candidate(name.clone()), job);
            return false;
        };
        let check = Check::of(&spec, next.component(name));
        let is_proven = self.watch(name).is_some_and(|it| {
            it.instance == running.id && it.check == check && it.readiness == Readiness::Ready
        });
        self.report("keep", name, Outcome::Ok, "unchanged, and running");
        match is_proven {
            true => self.deploy_mut().into_iter().for_each(|deploy| drop(deploy.waiting.remove(0))),
            false => self.add_candidate(running.id.clone(), false, now),
        }
        true
    }

    pub(super) fn candidate_started(
        &mut self,
        name: &ComponentName,
        outcome: Result<Output, String>,
        now: Instant,
    ) {
        if let Ok(Output::Started(instance)) = outcome {
            return self.add_candidate(instance, true, now);
        }
        self.report("start", name, Outcome::Failed, "");
        let failure = Failure::new(format!("cannot start {name}: {}", outcome.err().unwrap_or_default()));
        self.deploy_mut().into_iter().for_each(|deploy| deploy.start_failure = Some(failure.clone()));
    }

    /// Makes the first of the waiting targets a candidate.
    fn add_candidate(&mut self, instance: InstanceId, was_started: bool, now: Instant) {
        let Some(Deploy { next: Some(next), waiting, listening, .. }) = self.deploy() else { return };
        let Some((spec, service)) = waiting.first().cloned().zip(next.assignment.spec.as_ref()) else {
            return;
        };
        let mut check = Check::of(&spec, next.component(&spec.name));
        if listening.contains(&spec.name) {
            check = check.and_listening(&spec, next.component(&spec.name));
        }
        let proof = match () {
            () if service.is_job(&spec) => Proof::Job,
            () if check.asks_anything() || !was_started => Proof::Health,
            () if spec.may_run_to_an_end() => Proof::Command,
            () => Proof::StaysUp,
        };
        if matches!(proof, Proof::Health | Proof::Job) {
            if was_started {
                self.report("start", &spec.name, Outcome::Ok, "");
            }
            self.report(proof.step(), &spec.name, Outcome::Running, "");
        }
        let watch = self.new_watch(spec.runtime, instance, check, Readiness::Starting);
        if let Some(deploy) = self.deploy_mut() {
            deploy.waiting.remove(0);
            deploy.candidates.push(Candidate {
                spec,
                proof,
                watch,
                was_started,
                since: now,
                told_at: now,
                is_proven: false,
            });
        }
    }

    /// Stores the new record. `failure` is empty unless it is held in spite of one.
    fn accept(&mut self, failure: String) -> Phase {
        let Some(deploy @ Deploy { next: Some(next), .. }) = self.deploy() else { return Phase::Undoing };
        let mut record = ServiceRecord { failure, ..next.record().clone() };
        // Supervision has gone on counting since the trial was prepared.
        for (name, noted) in
            self.wanted.components.iter().filter(|(name, _)| self.wanted.spec_of(name) == next.spec_of(name))
        {
            let kept = record.component_mut(name);
            (kept.restarts, kept.finished) = (noted.restarts, noted.finished);
        }
        for candidate in deploy.candidates.iter().filter(|it| it.was_started) {
            record.component_mut(&candidate.spec.name).finished = None;
        }
        for (name, kept) in &mut record.components {
            kept.finished = deploy.trial.finished.get(name.as_str()).copied().or(kept.finished);
        }
        let aged = age_images(&mut record, self.kept_revisions);
        self.task.iter_mut().for_each(|task| task.aged_images = aged.clone());
        self.store(record);
        Phase::Accepting
    }

    /// The new record is stored, so supervision takes over the candidates, with what is known of their health.
    pub(super) fn hand_over_candidates(&mut self, now: Instant) {
        let Some(task) = &mut self.task else { return };
        let (stopped, claimed) = (std::mem::take(&mut task.stopped), std::mem::take(&mut task.claimed));
        let candidates =
            task.deploy_mut().map(|deploy| std::mem::take(&mut deploy.candidates)).unwrap_or_default();
        if task.failure.is_some() {
            self.gates.clear();
        }
        for name in stopped.iter().chain(&claimed).filter(|name| self.wanted.components.contains_key(*name)) {
            self.components.entry(name.clone()).or_default().restarts = Restarts::due();
        }
        for Candidate { spec, watch, was_started, .. } in candidates {
            if was_started {
                let restarts = &mut self.component(&spec.name).restarts;
                *restarts = Restarts::default();
                restarts.started(now);
            }
            // The listing may not show the start yet.
            if !self.jobs.is_settled(&Subject::Candidate(spec.name.clone())) {
                self.jobs.invalidate(Subject::Start(spec.name.clone()));
            }
            self.begin_watch(&spec, watch.instance, watch.readiness);
        }
    }

    pub(super) fn explained(&mut self, lines: Result<Output, String>) -> Phase {
        let mut lines = if let Ok(Output::Lines(lines)) = lines { lines } else { Vec::new() };
        if let Some(next) = self.deploy().and_then(|deploy| deploy.next.as_ref()) {
            lines = lines.into_iter().map(|line| without_secrets(line, next)).collect();
        }
        if let Some(failure) = self.task.as_mut().and_then(|task| task.failure.as_mut()) {
            failure.last_lines = lines;
        }
        Phase::Undoing
    }

    /// `could_not_store`: it was the new record's write that failed.
    pub(super) fn after_failure(&mut self, could_not_store: bool) -> Phase {
        let Some(deploy) = self.deploy_mut() else { return Phase::Undoing };
        deploy.is_catch_up &= !could_not_store;
        if could_not_store && deploy.is_held {
            // What was stored before it ran says that it has failed, which is near enough.
            deploy.candidates.clear();
            self.task
                .iter_mut()
                .flat_map(|task| &mut task.failure)
                .for_each(|it| it.kind = FailureKind::Held);
            return self.hand_back();
        }
        Phase::Undoing
    }

    /// Keeps a deploy that holds on failure or catches up. Of any other, it removes what it made, last first.
    pub(super) fn undo(&mut self) -> Option<Phase> {
        let (task, deploy) = self.task.as_ref().zip(self.deploy())?;
        if self.jobs.is_running(|subject| matches!(subject, Subject::Candidate(_))) {
            return None;
        }
        let has_begun = deploy.next_look.is_some();
        if deploy.is_held || (deploy.is_catch_up && has_begun && !deploy.is_outranked) {
            let (is_held, failure) = (deploy.is_held, self.task.as_mut()?.failure.take());
            let held = failure.filter(|_| is_held).map(|Failure { message, last_lines, .. }| Failure {
                kind: FailureKind::Held,
                message: format!("{message}; it is held as it is, by on_failure"),
                last_lines,
            });
            self.task.as_mut()?.failure = held.clone();
            return Some(self.accept(held.map(|it| it.message).unwrap_or_default()));
        }
        let is_made = |it: &&Instance| {
            let is_supervised =
                self.serving(&it.component) == Some(it) && !task.claimed.contains(&it.component);
            has_begun && deploy.may_want(it) && !deploy.preexisting.contains(&it.id) && !is_supervised
        };
        if self.trouble.is_none() {
            let mut made = Vec::from_iter(self.listed().iter().filter(is_made).cloned());
            let is_unsettled = |subject: &Subject| match subject {
                Subject::Instance(id) => made.iter().any(|it| it.id == *id),
                other => matches!(other, Subject::Candidate(_)),
            };
            if !self.jobs.are_settled(is_unsettled) {
                return None;
            }
            let next = deploy.next.as_ref();
            next.iter().for_each(|next| super::wanted::sort_for_stopping(next, &mut made));
            if let Some((instance, spec)) =
                made.first().and_then(|it| Some((it, next?.spec_of(&it.component)?)))
            {
                // One that has data may have taken writes. Any other would only keep requests waiting.
                let patience =
                    (spec.image.is_none() || !spec.volumes.is_empty()).then_some(spec.stop_timeout.0);
                self.deploy_mut()?.candidates.clear();
                self.jobs.run_on(
                    instance,
                    Reason::Quiet,
                    Job::Remove { instance: instance.clone(), patience },
                );
                return None;
            }
        }
        self.deploy_mut()?.candidates.clear();
        self.jobs.push(Action::RemoveNewFolders);
        Some(self.hand_back())
    }
}
