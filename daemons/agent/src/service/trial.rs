//! Deploying, starting and restarting: all of it happens, or the service is put back as it was.
//!
//! The new assignment is stored only once it runs, and what it replaces is only stopped until then. So
//! if the agent dies half way, the next reconciliation undoes the attempt.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use mcp_proto::{
    assignment::{Trial, TrialMode},
    duration::Period,
    names::ComponentName,
    v1::{Outcome, Step},
};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::{
    Failure, Progress, Service, State, step,
    supervision::{Supervision, describe_exit, restarts_after},
};
use crate::{
    launch, logs,
    mounts::MadeFolders,
    registry::Holding,
    runtime::{Instance, InstanceId, Launch, Phase, Runtime},
};

/// A component that ends sooner than this did not start. It spans a shell's "not found" or a failed
/// bind, and the 200 ms that podman takes to notice them.
const SETTLE: Duration = Duration::from_millis(400);
const LAST_LINES: u32 = 10;

/// A target, checked and with its image on the node.
struct Prepared {
    launch: Launch,
    runtime: Arc<dyn Runtime>,
    /// `None`: the image of an instance that exists is not in question.
    image_id: Option<String>,
}

impl Prepared {
    fn is_served_by(&self, instance: &Instance) -> bool {
        instance.component == self.launch.spec.name
            && instance.fingerprint == self.launch.fingerprint
            && self.image_id.as_ref().is_none_or(|id| *id == instance.image_id)
    }
}

/// What has been done so far, so that it can be undone.
#[derive(Default)]
struct Effects<'a> {
    folders: MadeFolders,
    stopped: Vec<Instance>,
    created: Vec<(&'a Prepared, InstanceId)>,
    started: Vec<(&'a Prepared, InstanceId)>,
}

impl Service {
    pub(super) async fn attempt(
        &self,
        trial: Trial,
        drift: String,
        patience: Duration,
        progress: Progress<'_>,
    ) -> Result<(), Failure> {
        let runtimes = Vec::from_iter(trial.assignment.spec.iter().flat_map(|spec| spec.runtimes()));
        let (next, instances) = {
            let mut state = self.lock_for_order().await;
            let instances = self.observe(&mut state, &runtimes).await?;
            let may_hold_ports = |name: &ComponentName| {
                !trial.targets.contains(name)
                    || state.instance(name).is_some_and(|found| found.phase.is_alive())
            };
            (self.successor(&state, trial.assignment.clone(), drift, may_hold_ports)?, instances)
        };
        let prepared = timeout(patience, self.prepare(&trial, &next, &instances, progress)).await;
        let prepared = prepared.with_context(|| {
            format!("the images were not pulled within {}; raise [timeouts] deploy", Period(patience))
        })??;

        let mut state = self.lock_for_order().await;
        let widened = Holding { runtimes: next.runtimes.clone(), ..state.holding.clone() };
        self.store(&mut state, widened).await?;
        let instances = self.observe(&mut state, &[]).await?;

        let mut effects = Effects::default();
        let outcome = async {
            self.switch(&state, &trial, &prepared, &instances, &mut effects, progress).await?;
            verify(&effects, progress).await?;
            Ok(self.accept(&mut state, next, &effects).await?)
        };
        let outcome: Result<(), Failure> = outcome.await;
        let mut interrupted = Vec::new();
        if outcome.is_err() {
            interrupted.extend(effects.stopped.iter().map(|old| old.component.clone()));
            self.undo(&mut state, effects).await;
        } else {
            // Reconciling would find most of them, but not one that differs in its image alone.
            for old in instances.iter().filter(|old| is_superseded(old, &trial, &prepared)) {
                self.tidy(async { self.host.runtime(old.runtime)?.remove(&old.id).await }).await;
            }
        }
        self.tidy(self.reconcile(&mut state, &|_| {})).await;
        for name in &interrupted {
            let (result, detail) = match state.instance(name).filter(|old| old.phase.is_alive()) {
                Some(_) => (Outcome::Ok, "what ran before is running again"),
                None => (Outcome::Failed, "what ran before will be tried again"),
            };
            progress(Step::new("restore", Some(name), result, detail));
        }
        outcome
    }

    /// Checks every target, and then gets their images. It changes nothing else.
    async fn prepare(
        &self,
        trial: &Trial,
        next: &Holding,
        instances: &[Instance],
        progress: Progress<'_>,
    ) -> Result<Vec<Prepared>> {
        let mut prepared = Vec::new();
        let components = trial.assignment.spec.iter().flat_map(|spec| &spec.components);
        for spec in components.filter(|spec| trial.targets.contains(&spec.name)) {
            let ports =
                next.components.get(&spec.name).map(|record| record.ports.clone()).unwrap_or_default();
            let launch = launch::plan(&self.host, &self.name, spec, &ports).context(spec.name.clone())?;
            let runtime = self.host.runtime(spec.runtime)?.clone();
            runtime.check_name(&launch).await?;
            prepared.push(Prepared { launch, runtime, image_id: None });
        }

        for target in &mut prepared {
            let spec = &target.launch.spec;
            let image_counts = match trial.mode {
                TrialMode::Pull => true,
                // A database must not be upgraded just because its tag has moved.
                TrialMode::Deploy => spec.volumes.is_empty(),
                TrialMode::Start | TrialMode::Restart => false,
            };
            if !image_counts && instances.iter().any(|instance| target.is_served_by(instance)) {
                continue;
            }
            let report = |outcome, detail| progress(Step::new("pull", Some(&spec.name), outcome, detail));
            let pulled = std::sync::OnceLock::new();
            let pulling = |detail| {
                let _ = pulled.set(());
                report(Outcome::Running, detail);
            };
            let fetched = target.runtime.fetch(&target.launch, trial.mode == TrialMode::Pull, &pulling).await;
            if pulled.get().is_some() {
                report(if fetched.is_ok() { Outcome::Ok } else { Outcome::Failed }, String::new());
            }
            target.image_id = Some(fetched.context(spec.name.clone())?);
        }
        Ok(prepared)
    }

    async fn switch<'a>(
        &self,
        state: &State,
        trial: &Trial,
        prepared: &'a [Prepared],
        instances: &[Instance],
        effects: &mut Effects<'a>,
        progress: Progress<'_>,
    ) -> Result<()> {
        let restarts = |old: &Instance| {
            (trial.mode == TrialMode::Restart || old.phase == Phase::Paused)
                && trial.targets.contains(&old.component)
        };
        for old in instances.iter().rev().filter(|old| old.phase.is_alive()) {
            if restarts(old) || is_superseded(old, trial, prepared) {
                effects.stopped.push(old.clone());
                step(progress, "stop", &old.component, self.stop_instance(state, old)).await?;
                self.publish_interrupted(&old.component);
            }
        }

        for target in prepared {
            let Prepared { launch, runtime, .. } = target;
            let name = &launch.spec.name;
            let serving = instances.iter().filter(|old| target.is_served_by(old));
            let existing = serving.max_by_key(|old| old.phase.is_alive());
            if existing.is_some_and(|old| old.phase.is_alive() && !restarts(old)) {
                progress(Step::new("keep", Some(name), Outcome::Ok, "unchanged, and running"));
                continue;
            }
            progress(Step::new("start", Some(name), Outcome::Running, ""));
            let start = async {
                launch::make_folders(launch, &mut effects.folders)?;
                let id = match existing {
                    Some(old) => old.id.clone(),
                    None => {
                        let taken = instances.iter().any(|old| old.component == *name);
                        let passing = launch.passing_name();
                        let id = runtime.create(launch, if taken { &passing } else { &launch.name }).await?;
                        effects.created.push((target, id.clone()));
                        id
                    }
                };
                effects.started.push((target, id.clone()));
                runtime.start(&id).await
            };
            let started = start.await.with_context(|| format!("cannot start {name}"));
            started.inspect_err(|_| progress(Step::new("start", Some(name), Outcome::Failed, "")))?;
        }
        Ok(())
    }

    async fn accept(&self, state: &mut State, mut next: Holding, effects: &Effects<'_>) -> Result<()> {
        let started = || effects.started.iter().map(|(target, _)| &target.launch.spec.name);
        for name in started() {
            next.components.entry(name.clone()).or_default().finished = None;
        }
        self.store(state, next).await?;
        for name in started() {
            let mut fresh = Supervision::default();
            fresh.started(Instant::now());
            state.supervision.insert(name.clone(), fresh);
        }
        Ok(())
    }

    /// The reconciliation that follows starts again whatever was stopped.
    async fn undo(&self, state: &mut State, effects: Effects<'_>) {
        for (target, id) in effects.created.iter().rev() {
            self.tidy(target.runtime.remove(id)).await;
        }
        effects.folders.undo();
        let due: BTreeMap<_, _> =
            effects.stopped.into_iter().map(|old| (old.component, Supervision::due())).collect();
        state.supervision.extend(due);
    }

    /// For work that the next reconciliation would do again, so that its failure changes no outcome.
    async fn tidy(&self, work: impl Future<Output = Result<()>>) {
        if let Err(error) = work.await {
            warn!(service = %self.name, error = format!("{error:#}"), "cannot tidy up after an order");
        }
    }
}

fn is_superseded(old: &Instance, trial: &Trial, prepared: &[Prepared]) -> bool {
    match prepared.iter().find(|target| target.launch.spec.name == old.component) {
        Some(target) => !target.is_served_by(old),
        None => trial.assignment.spec.as_ref().is_none_or(|spec| spec.component(&old.component).is_none()),
    }
}

/// Fails if anything that was started has ended already, unless it is a job that is done.
async fn verify(effects: &Effects<'_>, progress: Progress<'_>) -> Result<(), Failure> {
    if !effects.started.is_empty() {
        sleep(SETTLE).await;
    }
    for (Prepared { launch, runtime, .. }, id) in &effects.started {
        let name = &launch.spec.name;
        let ending = match runtime.inspect(id).await?.map(|instance| instance.phase) {
            Some(Phase::Running { .. } | Phase::Paused) => None,
            Some(Phase::Exited { code: Some(0) }) if !restarts_after(launch.spec.restart, Some(0)) => None,
            Some(Phase::Exited { code: Some(0) }) => Some(
                "ended as soon as it started; for a job that runs once, set restart = \"on-failure\"".into(),
            ),
            Some(Phase::Exited { code }) => Some(format!("{} as soon as it started", describe_exit(code))),
            Some(Phase::Created) | None => Some("was removed as soon as it started".into()),
        };
        progress(Step::new(
            "start",
            Some(name),
            ending.as_ref().map_or(Outcome::Ok, |_| Outcome::Failed),
            "",
        ));
        if let Some(ending) = ending {
            let last_lines = logs::last_lines(runtime.clone(), id.clone(), LAST_LINES).await;
            return Err(Failure { message: format!("{name} {ending}"), last_lines });
        }
    }
    Ok(())
}
