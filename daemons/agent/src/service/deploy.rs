//! Deploying, starting and restarting: all of it happens, or the service is put back as it was.
//!
//! The new assignment is stored only once it is healthy, and what it replaces is at most stopped until then.
//! So if the agent dies half way, the next reconciliation undoes the attempt. A service that holds on failure
//! is the exception: it is stored before the new code first runs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use mcp_proto::{
    assignment::{Trial, TrialMode},
    names::ComponentName,
    spec::{ComponentSpec, OnFailure},
    v1::{Outcome, Step},
};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{
    Failure, Progress, Service, State, Terms,
    health::{self, Check, Monitor, Readiness},
    launch,
    preparation::{overlaps, targets},
    pruning, serving,
    supervision::{Supervision, restarts_after},
    volumes,
};
use crate::{
    logs,
    machine::mounts::MadeFolders,
    runtime::{Exit, Instance, InstanceId, Phase, Runtime},
    store::ServiceRecord,
};

const LAST_LINES: u32 = 10;
/// How soon the end of a component that is awaited is noticed.
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// An instance that must prove itself.
struct Candidate<'a> {
    spec: &'a ComponentSpec,
    runtime: Arc<dyn Runtime>,
    monitor: Monitor,
    is_job: bool,
    was_started: bool,
}

/// One trial, and what it has done so far, so that that can be undone.
struct Attempt<'a> {
    service: &'a Service,
    trial: &'a Trial,
    terms: &'a Terms,
    progress: Progress<'a>,
    before: ServiceRecord,
    next: ServiceRecord,
    instances: Vec<Instance>,
    folders: MadeFolders,
    stopped: Vec<ComponentName>,
    created: Vec<(&'a ComponentSpec, Arc<dyn Runtime>, InstanceId)>,
    candidates: Vec<Candidate<'a>>,
    is_held: bool,
}

impl Service {
    pub(super) async fn attempt(
        &self,
        trial: Trial,
        terms: &Terms,
        progress: Progress<'_>,
    ) -> Result<(), Failure> {
        let prepare = async {
            let turn = if trial.mode.deploys() { Some(self.take_turn(progress).await?) } else { None };
            Ok((turn, self.prepare(&trial, terms, progress).await?))
        };
        let (_turn, next) = self.unless_cancelled(terms, prepare).await?;

        let image_ids = next.assignment.images.values().map(|pin| pin.id.clone()).collect();
        pruning::note_trial(&self.host, &self.name, &image_ids).await;

        let mut state = self.lock_for_order().await;
        if trial.mode == TrialMode::Adopt {
            self.store(&mut state, next).await?;
            return Ok(self.reconcile(&mut state, progress).await?);
        }
        let widened = ServiceRecord { runtimes: next.runtimes.clone(), ..state.holding.clone() };
        self.store(&mut state, widened).await?;
        let mut attempt = Attempt {
            service: self,
            trial: &trial,
            terms,
            progress,
            instances: self.observe(&mut state, &[]).await?,
            before: state.holding.clone(),
            next,
            folders: MadeFolders::default(),
            stopped: Vec::new(),
            created: Vec::new(),
            candidates: Vec::new(),
            is_held: false,
        };
        let mut outcome = attempt.run(&mut state).await;
        if outcome.is_ok() {
            outcome = attempt.accept(&mut state).await.map_err(Failure::from);
        }
        match outcome {
            Ok(()) => Ok(()),
            Err(failure) if attempt.is_held => Err(attempt.hold(&mut state, failure).await),
            Err(failure) => {
                attempt.undo(&mut state).await;
                Err(failure)
            }
        }
    }

    /// For work that the next reconciliation would do again, so that its failure changes no outcome.
    async fn tidy(&self, work: impl Future<Output = Result<()>>) {
        if let Err(error) = work.await {
            warn!(service = %self.name, error = format!("{error:#}"), "cannot tidy up after an order");
        }
    }
}

impl<'a> Attempt<'a> {
    fn restarts(&self, old: &Instance) -> bool {
        (self.trial.mode == TrialMode::Restart || old.phase == Phase::Paused)
            && self.trial.targets.contains(&old.component)
    }

    fn is_superseded(&self, old: &Instance) -> bool {
        serving(&self.next, &old.component, &self.instances) != Some(old)
    }

    fn report(&self, name: &str, component: &ComponentName, outcome: Outcome, detail: &str) {
        (self.progress)(Step::new(name, Some(component), outcome, detail));
    }

    async fn run(&mut self, state: &mut State) -> Result<(), Failure> {
        let mut checks = BTreeMap::new();
        for spec in targets(self.trial) {
            checks.insert(&spec.name, self.check_for(spec).await);
        }

        let is_in_the_way = |old: &&Instance| match self.is_superseded(old) {
            true => !overlaps(&self.before, &self.next, &old.component),
            false => self.restarts(old),
        };
        let in_the_way = Vec::from_iter(
            self.instances.iter().filter(|old| old.phase.is_alive()).filter(is_in_the_way).cloned(),
        );
        self.stopped = in_the_way.iter().map(|old| old.component.clone()).collect();
        self.service.interrupt(state, in_the_way, self.progress).await?;

        let holds = self.next.assignment.spec.as_ref().is_some_and(|spec| spec.on_failure == OnFailure::Hold);
        if holds && self.trial.mode.deploys() && self.instances.iter().any(|old| self.is_superseded(old)) {
            self.service.unless_cancelled(self.terms, async { Ok(()) }).await?;
            let failure = "the agent was restarted before it was seen to be healthy".into();
            self.service.store(state, ServiceRecord { failure, ..self.next.clone() }).await?;
            self.is_held = true;
        }

        for spec in targets(self.trial) {
            self.prove(Some(spec)).await?;
            let Some(check) = checks.remove(&spec.name) else { continue };
            self.bring_up(state, spec, check).await?;
        }
        self.prove(None).await?;
        // One may have ended while another was awaited.
        for candidate in &self.candidates {
            self.has_finished(candidate).await?;
        }
        Ok(())
    }

    async fn check_for(&self, spec: &ComponentSpec) -> Check {
        let record = self.next.component(&spec.name);
        let check = Check::of(spec, record);
        let old = self
            .before
            .spec_of(&spec.name)
            .and_then(|old| health::routed_address(old, self.before.component(&spec.name)));
        match old.filter(|_| !check.asks_anything()) {
            Some(address) if health::is_listening(&address).await => check.or_listening(spec, record),
            _ => check,
        }
    }

    async fn bring_up(&mut self, state: &State, spec: &'a ComponentSpec, check: Check) -> Result<()> {
        let (name, host) = (&spec.name, &self.service.host);
        let runtime = host.runtime(spec.runtime)?.clone();
        let existing = serving(&self.next, name, &self.instances).cloned();
        let running = existing.as_ref().filter(|old| old.phase.is_alive() && !self.restarts(old));
        let id = match running {
            Some(old) => {
                self.report("keep", name, Outcome::Ok, "unchanged, and running");
                let is_proven = |it: &Monitor| {
                    it.check == Check::of(spec, self.next.component(name))
                        && it.readiness() == Readiness::Ready
                };
                if state.monitors.get(name).is_some_and(is_proven) {
                    return Ok(());
                }
                old.id.clone()
            }
            None => {
                self.report("start", name, Outcome::Running, "");
                let started = self.start(spec, &runtime, existing.as_ref()).await;
                let started = started.with_context(|| format!("cannot start {name}"));
                started.inspect_err(|_| self.report("start", name, Outcome::Failed, ""))?
            }
        };
        let monitor =
            Monitor::start(runtime.clone(), id, check, Readiness::Starting, self.service.look_again.clone());
        let is_job = self.next.assignment.spec.as_ref().is_some_and(|service| service.is_job(spec));
        let candidate = Candidate { spec, runtime, monitor, is_job, was_started: running.is_none() };
        if candidate.step() != "start" {
            if candidate.was_started {
                self.report("start", name, Outcome::Ok, "");
            }
            self.report(candidate.step(), name, Outcome::Running, "");
        }
        self.candidates.push(candidate);
        Ok(())
    }

    async fn start(
        &mut self,
        spec: &'a ComponentSpec,
        runtime: &Arc<dyn Runtime>,
        existing: Option<&Instance>,
    ) -> Result<InstanceId> {
        let host = &self.service.host;
        let launch = launch::plan(host, &self.next, spec)?;
        volumes::provide(host, &self.next, spec, &launch, &mut self.folders).await?;
        let id = match existing {
            Some(old) => old.id.clone(),
            None => {
                let is_taken = self.instances.iter().any(|old| old.component == spec.name);
                let id = runtime
                    .create(&launch, &if is_taken { launch.passing_name() } else { launch.name.clone() })
                    .await?;
                self.created.push((spec, runtime.clone(), id.clone()));
                self.service.router.admit(&launch).await;
                id
            }
        };
        runtime.start(&id).await.map(|()| id)
    }

    /// Waits for the candidates that `dependent` depends on, or for all.
    async fn prove(&self, dependent: Option<&ComponentSpec>) -> Result<(), Failure> {
        let is_awaited =
            |it: &&Candidate| dependent.is_none_or(|spec| spec.depends_on.contains(&it.spec.name));
        let candidates = Vec::from_iter(self.candidates.iter().filter(is_awaited));
        let proofs =
            try_join_all(Vec::from_iter(candidates.into_iter().map(|candidate| self.await_proof(candidate))));
        self.service.unless_cancelled(self.terms, proofs).await.map(drop)
    }

    async fn await_proof(&self, candidate: &Candidate<'_>) -> Result<(), Failure> {
        let began = Instant::now();
        loop {
            let verdict = tokio::select! {
                verdict = candidate.monitor.verdict(), if !candidate.is_job => Some(verdict),
                () = sleep(LOOK_EVERY) => None,
            };
            if verdict == Some(Readiness::Ready) || self.has_finished(candidate).await? {
                self.report(candidate.step(), &candidate.spec.name, Outcome::Ok, "");
                return Ok(());
            }
            if let Some(Readiness::Failing(why)) = verdict {
                return Err(self.failure(candidate, &format!("is not healthy: {why}")).await);
            }
            if candidate.is_job && began.elapsed() > self.terms.patience {
                return Err(self
                    .failure(candidate, "is a job that did not end in time; raise [timeouts] deploy")
                    .await);
            }
        }
    }

    /// Fails if it has ended, unless it is a job that is done.
    async fn has_finished(&self, candidate: &Candidate<'_>) -> Result<bool, Failure> {
        let ending = match candidate.runtime.inspect(&candidate.monitor.instance).await?.map(|it| it.phase) {
            Some(Phase::Running { .. } | Phase::Paused) => return Ok(false),
            Some(Phase::Exited(exit @ Exit::Status(0)))
                if !restarts_after(candidate.spec.restart, exit) && candidate.spec.routes.is_empty() =>
            {
                return Ok(true);
            }
            Some(Phase::Exited(Exit::Status(0))) if candidate.step() == "start" => {
                "ended as soon as it started; for a job that runs once, set restart = \"on-failure\"".into()
            }
            Some(Phase::Exited(exit)) if candidate.is_job => exit.to_string(),
            Some(Phase::Exited(exit)) if candidate.step() == "start" => {
                format!("{exit} as soon as it started")
            }
            Some(Phase::Exited(exit)) => format!("{exit} while starting"),
            Some(Phase::Created) | None => "was removed as soon as it started".into(),
        };
        Err(self.failure(candidate, &ending).await)
    }

    async fn failure(&self, candidate: &Candidate<'_>, what: &str) -> Failure {
        let name = &candidate.spec.name;
        self.report(candidate.step(), name, Outcome::Failed, "");
        let mut last_lines =
            logs::last_lines(candidate.runtime.clone(), candidate.monitor.instance.clone(), LAST_LINES).await;
        // These are stored with the operation, where any viewer reads them.
        for secret in self.next.components.values().flat_map(|record| record.secrets.values()) {
            for part in
                String::from_utf8_lossy(&secret.value).lines().map(str::trim).filter(|part| part.len() > 2)
            {
                last_lines.iter_mut().for_each(|line| *line = line.replace(part, "[secret]"));
            }
        }
        Failure { message: format!("{name} {what}"), last_lines, held: false }
    }

    fn supervise(&mut self, state: &mut State) {
        for Candidate { spec, runtime, monitor, was_started, .. } in self.candidates.drain(..) {
            if was_started {
                let mut fresh = Supervision::default();
                fresh.started(Instant::now());
                state.supervision.insert(spec.name.clone(), fresh);
            }
            let (check, changed) =
                (Check::of(spec, self.next.component(&spec.name)), self.service.look_again.clone());
            state.monitors.insert(
                spec.name.clone(),
                Monitor::start(runtime, monitor.instance.clone(), check, monitor.readiness(), changed),
            );
        }
    }

    /// Switches the traffic over, and retires what was replaced.
    async fn accept(&mut self, state: &mut State) -> Result<()> {
        for candidate in self.candidates.iter().filter(|it| it.was_started) {
            self.next.components.entry(candidate.spec.name.clone()).or_default().finished = None;
        }
        let service = self.service;
        let aged = service.age_images(&mut self.next);
        service.store(state, self.next.clone()).await?;
        self.supervise(state);
        service.set_gates(state);
        service.drain(&self.before, self.progress).await;
        service.tidy(service.reconcile(state, &|_| {})).await;
        pruning::note_aged(&service.host, &service.name, &aged).await;
        Ok(())
    }

    /// Leaves the new version in place, to be restarted as any other that fails.
    async fn hold(mut self, state: &mut State, failure: Failure) -> Failure {
        let service = self.service;
        let message = format!("{}; it is held as it is, by on_failure", failure.message);
        service
            .tidy(service.store(state, ServiceRecord { failure: message.clone(), ..self.next.clone() }))
            .await;
        self.supervise(state);
        state.gates.clear();
        service.tidy(service.reconcile(state, &|_| {})).await;
        Failure { message, held: true, ..failure }
    }

    async fn undo(mut self, state: &mut State) {
        let service = self.service;
        self.candidates.clear();
        for (spec, runtime, id) in self.created.iter().rev() {
            // One that has data may have taken writes. Any other would only keep requests waiting.
            if spec.image.is_none() || !spec.volumes.is_empty() {
                service.tidy(runtime.stop(id, spec.stop_timeout.0)).await;
            }
            service.tidy(runtime.remove(id)).await;
        }
        std::mem::take(&mut self.folders).undo();
        state.supervision.extend(self.stopped.iter().map(|name| (name.clone(), Supervision::due())));
        service.tidy(service.recover(state)).await;
        for name in &self.stopped {
            match state.monitors.get(name).map(Monitor::readiness) {
                Some(Readiness::Ready) => {
                    self.report("restore", name, Outcome::Ok, "what ran before is running again")
                }
                _ => self.report("restore", name, Outcome::Failed, "what ran before will be tried again"),
            }
        }
    }
}

impl Candidate<'_> {
    /// The step that its proof ends.
    fn step(&self) -> &'static str {
        match (self.is_job, self.monitor.check.asks_anything() || !self.was_started) {
            (true, _) => "job",
            (false, true) => "health",
            (false, false) => "start",
        }
    }
}
