//! One pass from what is to what was ordered.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use mcp_proto::{
    names::ComponentName,
    spec::{ComponentSpec, RuntimeKind},
};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::{Progress, Service, State, step, supervision::Verdict};
use crate::{launch, mounts::MadeFolders, runtime::Instance};

/// For an instance whose spec is gone.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(10);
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
        let shown = self.snapshot.borrow().holding.assignment.spec.clone();
        let specs = state.holding.assignment.spec.iter().chain(&shown);
        let spec = specs.into_iter().find_map(|spec| spec.component(&instance.component));
        let patience = spec.map_or(DEFAULT_PATIENCE, |spec| spec.stop_timeout.0);
        let stopped = self.host.runtime(instance.runtime)?.stop(&instance.id, patience).await;
        stopped.with_context(|| format!("cannot stop {}", instance.component))
    }

    pub(super) async fn reconcile(&self, state: &mut State, progress: Progress<'_>) -> Result<()> {
        let outcome = self.converge(state, progress).await;
        self.publish(state);
        outcome
    }

    async fn converge(&self, state: &mut State, progress: Progress<'_>) -> Result<()> {
        let mut acted = false;
        for instance in self.observe(state, &[]).await? {
            if state.instance(&instance.component) != Some(&instance) {
                let remove = async {
                    self.stop_instance(state, &instance).await?;
                    let removed = self.host.runtime(instance.runtime)?.remove(&instance.id).await;
                    removed.with_context(|| format!("cannot remove {}", instance.name))
                };
                step(progress, "remove", &instance.component, remove).await?;
                acted = true;
            }
        }

        let spec = state.holding.assignment.spec.clone();
        for component in spec.iter().flat_map(|spec| &spec.components) {
            acted |= self.converge_component(state, component, progress).await?;
        }

        let mut holding = state.holding.clone();
        holding.runtimes = spec.map(|spec| spec.runtimes()).unwrap_or_default();
        self.store(state, holding).await?;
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
        let finished = state.holding.components.get(name).is_some_and(|record| record.finished.is_some());
        if finished && !phase.is_some_and(|phase| phase.is_alive()) {
            return Ok(false);
        }

        let serving_name = self.host.owner.instance_name(&self.name, name);
        if let Some(replacement) = instance.as_ref().filter(|instance| instance.name != serving_name)
            && let Err(error) = self.host.runtime(spec.runtime)?.rename(&replacement.id, &serving_name).await
        {
            warn!(name = serving_name, error = format!("{error:#}"), "cannot give an instance its name");
        }

        let is_held_back = self.host.config.boot.stage_of(&self.name) > *self.host.boot_stage.borrow();
        let supervision = state.supervision.entry(name.clone()).or_default();
        if is_held_back && wanted && !phase.is_some_and(|phase| phase.is_alive()) {
            supervision.hold();
            return Ok(false);
        }
        let verdict = supervision.judge(wanted, spec.restart, phase, Instant::now());
        let is_retry = supervision.is_recovering();
        match (verdict, instance) {
            (Verdict::Leave, _) | (Verdict::Stop, None) => return Ok(false),
            (Verdict::Finish(code), _) => self.note(state, name, |record| record.finished = Some(code)).await,
            (Verdict::Stop, Some(instance)) => {
                step(progress, "stop", name, self.stop_instance(state, &instance)).await?;
            }
            (Verdict::Start, instance) => {
                let started = step(progress, "start", name, self.bring_up(state, spec, instance)).await;
                let supervision = state.supervision.entry(name.clone()).or_default();
                match started {
                    Ok(()) => {
                        supervision.started(Instant::now());
                        info!(service = %self.name, component = %name, is_retry, "started");
                        self.note(state, name, |record| record.restarts += u32::from(is_retry)).await;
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

    async fn bring_up(&self, state: &State, spec: &ComponentSpec, instance: Option<Instance>) -> Result<()> {
        let runtime = self.host.runtime(spec.runtime)?;
        let launch = launch::plan(&self.host, &self.name, spec, &state.ports(&spec.name))?;
        launch::make_folders(&launch, &mut MadeFolders::default())?;
        let id = match instance {
            Some(instance) => instance.id,
            None => {
                self.publish(state);
                tokio::select! {
                    biased;
                    fetched = timeout(PULL_LIMIT, runtime.fetch(&launch, false, &|_| {})) => {
                        fetched.context("the pull takes too long")??;
                    }
                    () = self.order_waiting.notified() => bail!("interrupted by an operation"),
                }
                runtime.check_name(&launch).await?;
                match runtime.create(&launch, &launch.name).await {
                    // An engine that has lost its database may still hold the name in its storage.
                    Err(error) if error.to_string().contains("already in use") => {
                        runtime.create(&launch, &launch.passing_name()).await?
                    }
                    created => created?,
                }
            }
        };
        runtime.start(&id).await
    }
}
