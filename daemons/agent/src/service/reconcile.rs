//! One pass from what is to what was ordered.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use mcp_proto::{
    assignment::TrialMode,
    names::ComponentName,
    spec::{ComponentSpec, RestartPolicy, RuntimeKind},
};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::{
    Progress, Service, State,
    health::{Check, Monitor, Readiness},
    launch, step,
    supervision::Verdict,
    traffic::sort_for_stopping,
    volumes,
};
use crate::{
    machine::mounts::MadeFolders,
    runtime::{Instance, InstanceId, Phase},
};

/// For an instance whose spec is gone.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(10);
/// Lets whoever follows a log read its end before it is removed.
const LAST_WORDS: Duration = Duration::from_millis(500);
const PULL_LIMIT: Duration = Duration::from_secs(15 * 60);

impl Service {
    /// Asks the runtimes. `also` names any to ask beyond those that the service is known to be in.
    pub(super) async fn observe(&self, state: &mut State, also: &[RuntimeKind]) -> Result<Vec<Instance>> {
        let list = async {
            let mut instances = Vec::new();
            for kind in RuntimeKind::ALL {
                if state.holding.runtimes.contains(kind) || also.contains(kind) {
                    instances.extend(self.host.runtime(*kind)?.list(&self.name).await?);
                }
            }
            Ok(instances)
        };
        let listed: Result<Vec<_>> = list.await;
        state.instances = listed.as_ref().cloned().map_err(|error| format!("{error:#}"));
        listed.inspect_err(|_| self.publish(state))
    }

    pub(super) async fn stop_instance(&self, state: &State, instance: &Instance) -> Result<()> {
        let shown = self.status.borrow().holding.assignment.spec.clone();
        let specs = state.holding.assignment.spec.iter().chain(&shown);
        let spec = specs.into_iter().find_map(|spec| spec.component(&instance.component));
        let patience = spec.map_or(DEFAULT_PATIENCE, |spec| spec.stop_timeout.0);
        let stopped = self.host.runtime(instance.runtime)?.stop(&instance.id, patience).await;
        stopped.with_context(|| format!("cannot stop {}", instance.component))
    }

    pub(super) async fn reconcile(&self, state: &mut State, progress: Progress<'_>) -> Result<()> {
        let outcome = self.converge(state, progress).await;
        self.set_gates(state);
        self.publish(state);
        outcome
    }

    /// Reconciles until whatever that starts is healthy, or has failed to be.
    pub(super) async fn recover(&self, state: &mut State) -> Result<()> {
        let starting = |state: &State| {
            state
                .monitors
                .iter()
                .find(|(_, it)| it.readiness() == Readiness::Starting)
                .map(|(name, _)| name.clone())
        };
        loop {
            let awaited = starting(state);
            if let Some(monitor) = awaited.as_ref().and_then(|name| state.monitors.get(name)) {
                let _ = timeout(Duration::from_millis(250), monitor.verdict()).await;
            }
            self.reconcile(state, &|_| {}).await?;
            if awaited.is_none() && starting(state).is_none() {
                return Ok(());
            }
        }
    }

    async fn converge(&self, state: &mut State, progress: Progress<'_>) -> Result<()> {
        let mut acted = false;
        let mut instances = self.observe(state, &[]).await?;
        sort_for_stopping(&self.status.borrow().holding, &mut instances);
        for instance in instances {
            if state.instance(&instance.component) != Some(&instance) {
                let remove = async {
                    self.stop_instance(state, &instance).await?;
                    if instance.phase.is_alive() && self.status.receiver_count() > 0 {
                        sleep(LAST_WORDS).await;
                    }
                    let removed = self.host.runtime(instance.runtime)?.remove(&instance.id).await;
                    removed.with_context(|| format!("cannot remove {}", instance.name))
                };
                step(progress, "remove", &instance.component, remove).await?;
                acted = true;
            }
        }

        let spec = state.holding.assignment.spec.clone();
        let order = spec.iter().flat_map(|spec| spec.start_order());
        let (wanted, unwanted): (Vec<_>, Vec<_>) =
            order.partition(|it| state.holding.assignment.wants_running(&it.name));
        for component in unwanted.into_iter().rev().chain(wanted) {
            acted |= self.converge_component(state, component, progress).await?;
        }

        let mut holding = state.holding.clone();
        holding.runtimes = spec.map(|spec| spec.runtimes()).unwrap_or_default();
        holding.adopted.retain(|id, _| state.instances.iter().flatten().any(|it| it.id.to_string() == *id));
        self.store(state, holding).await?;
        let holding = &state.holding;
        state.monitors.retain(|name, _| holding.components.contains_key(name));
        let fingerprint = |(name, record)| Some(launch::fingerprint(holding.spec_of(name)?, record));
        volumes::discard_others(
            &self.host,
            &self.name,
            &holding.components.iter().filter_map(fingerprint).collect(),
        );
        if acted {
            self.observe(state, &[]).await?;
            // Something that was just started may have ended already, and needs a verdict.
            self.look_again();
        }
        Ok(())
    }

    /// Returns whether it did anything.
    async fn converge_component(
        &self,
        state: &mut State,
        spec: &ComponentSpec,
        progress: Progress<'_>,
    ) -> Result<bool> {
        let name = &spec.name;
        let instance = state.instance(name).cloned();
        let phase = instance.as_ref().map(|instance| instance.phase);
        let wanted = state.holding.assignment.wants_running(name);
        self.watch_health(state, spec, instance.as_ref())?;
        let finished = state.holding.components.get(name).is_some_and(|record| record.finished.is_some());
        if finished && !phase.is_some_and(|phase| phase.is_alive()) {
            return Ok(false);
        }

        let serving_name = self.host.owner.instance_name(&self.name, name);
        if let Some(replacement) = instance.as_ref().filter(|instance| {
            instance.name != serving_name && !state.holding.adopted.contains_key(&instance.id.to_string())
        }) && let Err(error) =
            self.host.runtime(spec.runtime)?.rename(&replacement.id, &serving_name).await
        {
            warn!(name = serving_name, error = format!("{error:#}"), "cannot give an instance its name");
        }

        if state.holding.component(name).interrupted {
            if phase.is_some_and(Phase::is_alive) {
                self.note(state, name, |record| record.interrupted = false).await;
            } else {
                state.supervision.entry(name.clone()).or_default().resume();
            }
        }
        let readiness = state.monitors.get(name).map(Monitor::readiness);
        let obstacle = self.obstacle(state, spec).filter(|_| wanted && !phase.is_some_and(Phase::is_alive));
        let supervision = state.supervision.entry(name.clone()).or_default();
        if let Some(obstacle) = obstacle {
            supervision.wait_for(obstacle);
            return Ok(false);
        }
        supervision.examine(readiness.as_ref(), Instant::now());
        if let (Some(Readiness::Failing(why)), Some(instance)) = (&readiness, &instance)
            && wanted
            && spec.restart != RestartPolicy::No
        {
            warn!(service = %self.name, component = %name, why, "unhealthy");
            self.set_gates(state);
            self.publish(state);
            self.stop_instance(state, instance).await?;
            state.monitors.remove(name);
            state.supervision.entry(name.clone()).or_default().failed(why.clone(), Instant::now());
            return Ok(true);
        }
        let verdict = supervision.judge(wanted, spec.restart, phase, Instant::now());
        let is_retry = supervision.is_recovering();
        match (verdict, instance) {
            (Verdict::Leave, _) | (Verdict::Stop, None) => return Ok(false),
            (Verdict::Finish(code), _) => self.note(state, name, |record| record.finished = Some(code)).await,
            (Verdict::Stop, Some(instance)) => {
                state.monitors.remove(name);
                step(progress, "stop", name, self.stop_instance(state, &instance)).await?;
            }
            (Verdict::Start, instance) => {
                let started = step(progress, "start", name, self.bring_up(state, spec, instance)).await;
                let supervision = state.supervision.entry(name.clone()).or_default();
                match started {
                    Ok(id) => {
                        supervision.started(Instant::now());
                        self.monitor(state, spec, id, Readiness::Starting)?;
                        info!(service = %self.name, component = %name, is_retry, "started");
                        self.note(state, name, |record| {
                            (record.restarts, record.interrupted) =
                                (record.restarts + u32::from(is_retry), false)
                        })
                        .await;
                    }
                    Err(error) => {
                        warn!(service = %self.name, component = %name, error = format!("{error:#}"), "cannot start");
                        supervision.failed(format!("{error:#}"), Instant::now());
                    }
                }
            }
        }
        Ok(true)
    }

    /// What must come up before the component may start.
    fn obstacle(&self, state: &State, spec: &ComponentSpec) -> Option<String> {
        if self.host.config.boot.stage_of(&self.name) > *self.host.boot_stage.borrow() {
            return Some("an earlier stage of the boot".into());
        }
        let (holding, service) = (&state.holding, state.holding.assignment.spec.as_ref()?);
        let is_ready = |name: &ComponentName| {
            let is_job = service.component(name).is_some_and(|it| service.is_job(it));
            !holding.assignment.wants_running(name)
                || holding.component(name).finished == Some(0)
                || (!is_job && state.monitors.get(name).is_some_and(|it| it.readiness() == Readiness::Ready))
        };
        spec.depends_on.iter().find(|name| !is_ready(name)).map(ToString::to_string)
    }

    /// Sees to it that the component has a monitor exactly while it runs.
    fn watch_health(
        &self,
        state: &mut State,
        spec: &ComponentSpec,
        instance: Option<&Instance>,
    ) -> Result<()> {
        let Some(instance) = instance.filter(|it| matches!(it.phase, Phase::Running { .. })) else {
            state.monitors.remove(&spec.name);
            return Ok(());
        };
        let check = Check::of(spec, state.holding.component(&spec.name));
        match state.monitors.get(&spec.name) {
            Some(monitor) if monitor.instance == instance.id && monitor.check == check => Ok(()),
            _ => self.monitor(state, spec, instance.id.clone(), Readiness::Presumed),
        }
    }

    fn monitor(
        &self,
        state: &mut State,
        spec: &ComponentSpec,
        id: InstanceId,
        first: Readiness,
    ) -> Result<()> {
        let (runtime, check) =
            (self.host.runtime(spec.runtime)?.clone(), Check::of(spec, state.holding.component(&spec.name)));
        state
            .monitors
            .insert(spec.name.clone(), Monitor::start(runtime, id, check, first, self.look_again.clone()));
        Ok(())
    }

    /// Keeps a fact that is not worth failing for: a full disk must not stop restarts.
    async fn note(
        &self,
        state: &mut State,
        component: &ComponentName,
        change: impl FnOnce(&mut mcp_proto::store::ComponentRecord),
    ) {
        let mut holding = state.holding.clone();
        change(holding.components.entry(component.clone()).or_default());
        if let Err(error) = self.store(state, holding.clone()).await {
            warn!(service = %self.name, error = format!("{error:#}"), "cannot record a restart or an exit");
            state.holding = holding;
        }
    }

    async fn bring_up(
        &self,
        state: &mut State,
        spec: &ComponentSpec,
        instance: Option<Instance>,
    ) -> Result<InstanceId> {
        let runtime = self.host.runtime(spec.runtime)?;
        if instance.is_none() {
            self.publish(state);
            let fetch = self.fetch(spec, state.holding.pin(&spec.name), TrialMode::Exact, &|_| {});
            let pin = tokio::select! {
                biased;
                fetched = timeout(PULL_LIMIT, fetch) => fetched.context("the pull takes too long")??,
                () = self.order_waiting.notified() => bail!("interrupted by an operation"),
            };
            // One digest is another image on another architecture.
            let mut holding = state.holding.clone();
            holding.assignment.images.extend(pin.map(|pin| (spec.name.to_string(), pin)));
            self.store(state, holding).await?;
        }
        let launch = launch::plan(&self.host, &state.holding, spec)?;
        volumes::provide(&self.host, &state.holding, spec, &launch, &mut MadeFolders::default()).await?;
        let id = match instance {
            Some(instance) => instance.id,
            None => {
                runtime.check(&launch).await?;
                let id = match runtime.create(&launch, &launch.name).await {
                    // An engine that has lost its database may still hold the name in its storage.
                    Err(error) if error.to_string().contains("already in use") => {
                        runtime.create(&launch, &launch.passing_name()).await?
                    }
                    created => created?,
                };
                self.router.admit(&launch).await;
                id
            }
        };
        runtime.start(&id).await.map(|()| id)
    }
}
