//! Running the reconciler's jobs.

use std::{sync::Mutex, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_chassis::database::lock;
use mcp_proto::{
    assignment::TrialMode,
    names::{ComponentName, or_empty},
};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};
use tracing::warn;

use super::{
    Service,
    decide::{Job, Output},
    launch, redaction, volumes,
};
use crate::{
    logs::{Command, Source},
    machine::mounts::{MadeFolders, MountRules},
    runtime::{Instance, InstanceId, Launch, Phase, Purpose, tail::last_lines},
    store::ServiceRecord,
};

pub(super) const PULL_LIMIT: Duration = Duration::from_secs(15 * 60);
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
        let touches_instances =
            !matches!(job, Job::Prepare { .. } | Job::Fetch { .. } | Job::Drain { .. } | Job::Run { .. });
        let _not_frozen = if touches_instances { Some(self.motion.read().await) } else { None };
        match job {
            Job::List(kinds) => {
                let mut instances = Vec::new();
                for kind in kinds {
                    instances.extend(host.runtime(kind)?.list(&self.name).await?);
                }
                self.record_logs(&instances)?;
                return Ok(Output::Listed(instances));
            }
            Job::Prepare { before, instances, trial, terms, is_catch_up } => {
                if trial.mode.deploys() && !is_catch_up {
                    let turn = self.take_turn().await?;
                    lock(scope).turn = Some(turn);
                }
                let prepared = self.prepare(*before, &instances, &trial, &terms, is_catch_up).await?;
                // Snapshots and moves look for the folder long before a first run would make it.
                if trial.assignment.spec.as_ref().is_some_and(|it| it.scheduled().next().is_some()) {
                    lock(scope).folders.ensure(&MountRules::of(&host.config).data_folder(&self.name))?;
                }
                return Ok(Output::Prepared(Box::new(prepared)));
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
                return started
                    .map(Output::Started)
                    .map_err(|error| redaction::of_start(error, &record, &component));
            }
            Job::Run { record, component, number } => {
                let started = self.start_run(&record, &component, number).await;
                started.map_err(|error| redaction::of_start(error, &record, &component))?
            }
            Job::Drain { ports, patience } => {
                return Ok(Output::Drained(self.shared.router.drain(ports, patience).await));
            }
            Job::LastLines { runtime, instance } => {
                return Ok(Output::Lines(last_lines(&**host.runtime(runtime)?, &instance, LAST_LINES).await));
            }
            Job::Stop { instance, patience } => self.stop(&instance, patience).await?,
            Job::Remove { instance, patience } => {
                if let Some(patience) = patience.filter(|_| instance.phase.is_alive()) {
                    self.stop(&instance, patience).await?;
                }
                self.log.conclude(&instance.id).await;
                self.log.expect_removal(&instance.id, self.farewell(&instance.component));
                let removed = host.runtime(instance.runtime)?.remove(&instance.id).await;
                removed.with_context(|| format!("cannot remove {}", instance.name))?;
                self.log.tell(&instance.id, Command::Removed).await;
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
        self.log.expect_stop(&instance.id);
        let stopped = self.shared.host.runtime(instance.runtime)?.stop(&instance.id, patience).await;
        stopped.with_context(|| format!("cannot stop {}", instance.component))?;
        // Nothing waits for this but the instance's next start or its removal.
        drop(self.log.tell(&instance.id, Command::Stopped));
        Ok(())
    }

    /// For those that were started by an earlier agent, or adopted.
    fn record_logs(&self, listed: &[Instance]) -> Result<()> {
        let record = &self.status().record;
        let is_logged =
            |it: &&Instance| it.phase != Phase::Created && !matches!(it.purpose, Purpose::OneOff(_));
        for Instance { id, runtime, component, purpose, .. } in listed.iter().filter(is_logged) {
            let (runtime, version) = (
                self.shared.host.runtime(*runtime)?,
                or_empty(record.spec_of(component).map(|it| it.version())),
            );
            self.log.record(Source {
                runtime,
                component,
                id,
                revision: record.assignment.revision,
                version,
                purpose: *purpose,
            });
        }
        self.log.compare(listed);
        Ok(())
    }

    /// The last line of a component's log, if its last instance has gone for good.
    fn farewell(&self, component: &ComponentName) -> String {
        let record = &self.status().record;
        match &record.assignment.moved_to {
            _ if record.spec_of(component).is_some() => String::new(),
            Some(node) => format!("moved from {} to {node}", self.shared.host.owner.node),
            None => "removed".into(),
        }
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
            Some(id) => {
                self.log.conclude(&id).await;
                id
            }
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
        self.start_logged(&launch, &id, record.assignment.revision).await?;
        Ok(id)
    }

    pub(super) async fn start_logged(&self, launch: &Launch, id: &InstanceId, revision: u64) -> Result<()> {
        let (Launch { spec, purpose, .. }, began) = (launch, Timestamp::now());
        let runtime = self.shared.host.runtime(spec.runtime)?;
        self.log.record(Source {
            runtime,
            component: &spec.name,
            id,
            revision,
            version: spec.version(),
            purpose: *purpose,
        });
        runtime.prepare_start(id, launch).await?;
        runtime.start(id).await?;
        drop(self.log.tell(id, Command::Started(began)));
        Ok(())
    }
}
