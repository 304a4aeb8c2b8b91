//! Running the reconciler's jobs.

use std::{sync::Mutex, time::Duration};

use anyhow::{Context, Result, anyhow};
use mcp_chassis::database::lock;
use mcp_proto::{assignment::TrialMode, names::ComponentName};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{sleep, timeout},
};
use tracing::warn;

use super::{
    Service,
    decide::{Job, Output},
    launch, redaction, volumes,
};
use crate::{
    machine::mounts::MadeFolders,
    runtime::{Instance, InstanceId, log_reader::last_lines},
    store::ServiceRecord,
};

/// Lets whoever follows a log read its end before it is removed.
const LAST_WORDS: Duration = Duration::from_millis(500);
const PULL_LIMIT: Duration = Duration::from_secs(15 * 60);
const LAST_LINES: u32 = 10;

/// What a task holds until it ends.
#[derive(Default)]
pub struct TaskScope {
    pub turn: Option<OwnedSemaphorePermit>,
    pub folders: MadeFolders,
}

impl Service {
    pub(super) async fn run(&self, job: Job, scope: &Mutex<TaskScope>) -> Result<Output> {
        let host = &self.shared.host;
        match job {
            Job::List(kinds) => {
                let mut instances = Vec::new();
                for kind in kinds {
                    instances.extend(host.runtime(kind)?.list(&self.name).await?);
                }
                return Ok(Output::Listed(instances));
            }
            Job::Prepare { before, instances, trial, terms, is_catch_up } => {
                if trial.mode.deploys() && !is_catch_up {
                    let turn = self.take_turn().await?;
                    lock(scope).turn = Some(turn);
                }
                return Ok(Output::Prepared(Box::new(
                    self.prepare(*before, &instances, &trial, &terms, is_catch_up).await?,
                )));
            }
            Job::Fetch { spec, pin } => {
                let fetch = self.fetch(&spec, pin.as_ref(), TrialMode::Exact, &|_| {});
                return timeout(PULL_LIMIT, fetch)
                    .await
                    .context("the pull takes too long")?
                    .map(Output::Fetched);
            }
            Job::Start { record, component, existing, is_name_taken, is_candidate } => {
                let mut folders = MadeFolders::default();
                let started = self
                    .start(&record, &component, existing, is_name_taken, is_candidate, &mut folders)
                    .await;
                if is_candidate {
                    lock(scope).folders.extend(folders);
                }
                let redact = |error: anyhow::Error| {
                    let text = redaction::without_secrets(format!("{error:#}"), &record);
                    anyhow!(record.spec_of(&component).into_iter().fold(text, redaction::without_values))
                };
                return started.map(Output::Started).map_err(redact);
            }
            Job::Drain { ports, patience } => {
                return Ok(Output::Drained(self.shared.router.drain(ports, patience).await));
            }
            Job::LastLines { runtime, instance } => {
                return Ok(Output::Lines(
                    last_lines(host.runtime(runtime)?.clone(), instance, LAST_LINES).await,
                ));
            }
            Job::Stop { instance, patience } => self.stop(&instance, patience).await?,
            Job::Remove { instance, patience } => {
                if let Some(patience) = patience.filter(|_| instance.phase.is_alive()) {
                    self.stop(&instance, patience).await?;
                    if self.status.receiver_count() > 0 {
                        sleep(LAST_WORDS).await;
                    }
                }
                let removed = host.runtime(instance.runtime)?.remove(&instance.id).await;
                removed.with_context(|| format!("cannot remove {}", instance.name))?;
            }
            Job::Rename { instance, name } => {
                if let Err(error) = host.runtime(instance.runtime)?.rename(&instance.id, &name).await {
                    warn!(name, error = format!("{error:#}"), "cannot give an instance its name");
                }
            }
        }
        Ok(Output::Done)
    }

    async fn stop(&self, instance: &Instance, patience: Duration) -> Result<()> {
        let stopped = self.shared.host.runtime(instance.runtime)?.stop(&instance.id, patience).await;
        stopped.with_context(|| format!("cannot stop {}", instance.component))
    }

    async fn start(
        &self,
        record: &ServiceRecord,
        component: &ComponentName,
        existing: Option<InstanceId>,
        is_name_taken: bool,
        is_checked: bool,
        folders: &mut MadeFolders,
    ) -> Result<InstanceId> {
        let (host, spec) =
            (&self.shared.host, record.spec_of(component).context("it is not in the definition")?);
        let (runtime, launch) = (host.runtime(spec.runtime)?, launch::plan(host, record, spec)?);
        volumes::provide(host, record, spec, &launch, folders).await?;
        let id = match existing {
            Some(id) => id,
            None => {
                if !is_checked {
                    runtime.check(&launch).await?;
                }
                let name = if is_name_taken { launch.passing_name() } else { launch.name.clone() };
                let id = match runtime.create(&launch, &name).await {
                    // An engine that has lost its database may still hold the name in its storage.
                    Err(error) if error.to_string().contains("already in use") => {
                        runtime.create(&launch, &launch.passing_name()).await?
                    }
                    created => created?,
                };
                self.shared.router.admit(&launch).await;
                id
            }
        };
        runtime.start(&id).await.map(|()| id)
    }
}
