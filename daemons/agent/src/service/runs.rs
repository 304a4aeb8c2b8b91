//! Starting scheduled runs and one-offs, and following them for whoever asked.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use mcp_chassis::database::lock;
use mcp_proto::{
    assignment::TrialMode, names::ComponentName, spec::ComponentSpec, store::Schedules, v1::Run,
};
use tokio::time::timeout;

use super::{Service, effects::PULL_LIMIT, launch, redaction, volumes};
use crate::{
    machine::mounts::MadeFolders,
    runtime::{Command, Launch, Purpose, Session},
    store::ServiceRecord,
};

/// While it is held, the reconciler leaves the one-off's instance alone. The next agent knows of none, and so removes
/// what this one left.
pub struct OneOff {
    service: Arc<Service>,
    component: ComponentName,
    number: u64,
}

impl Drop for OneOff {
    fn drop(&mut self) {
        self.service.tell(|reconciler| reconciler.end_one_off(self.number));
    }
}

impl OneOff {
    /// Returns once its instance is gone.
    pub async fn clear(self) {
        let (service, component, purpose) =
            (self.service.clone(), self.component.clone(), Purpose::OneOff(self.number));
        drop(self);
        service.until(|reconciler| reconciler.is_cleared(purpose, &component).then_some(())).await
    }
}

impl Service {
    /// With its image, folders and files in place.
    async fn ready(&self, record: &ServiceRecord, spec: &ComponentSpec, purpose: Purpose) -> Result<Launch> {
        let fetch = self.fetch(spec, record.pin(&spec.name), TrialMode::Exact, &|_| {});
        let pin = timeout(PULL_LIMIT, fetch).await.context("the pull takes too long")??;
        let planned = launch::plan_beside(&self.shared.host, record, spec, purpose)?;
        let launch = Launch { image_id: pin.map(|it| it.id), ..planned };
        volumes::provide(&self.shared.host, record, spec, &launch, &mut MadeFolders::default()).await?;
        Ok(launch)
    }

    pub(super) async fn start_run(
        &self,
        record: &ServiceRecord,
        component: &ComponentName,
        number: u64,
    ) -> Result<()> {
        let spec = record.spec_of(component).context("it is not in the definition")?;
        let launch = self.ready(record, spec, Purpose::Run(number)).await?;
        let (_not_frozen, runtime) = (self.motion.read().await, self.shared.host.runtime(spec.runtime)?);
        let id = runtime.create(&launch, &launch.passing_name()).await?;
        self.shared.router.admit(&launch).await;
        self.start_logged(&launch, &id, record.assignment.revision).await
    }

    /// With no command, it runs the component's own.
    pub async fn start_one_off(
        self: &Arc<Self>,
        component: &ComponentName,
        command: Command,
    ) -> Result<(OneOff, Session)> {
        let number = fastrand::u64(..);
        self.tell(|reconciler| reconciler.begin_one_off(number)).map_err(anyhow::Error::msg)?;
        let (held, record) = (
            OneOff { service: self.clone(), component: component.clone(), number },
            self.status().record.clone(),
        );
        let start = async {
            let spec = record.spec_of(component).context("it is not in the definition")?;
            let mut launch = self.ready(&record, spec, Purpose::OneOff(number)).await?;
            if !command.cmd.is_empty() {
                launch.spec.cmd = command.cmd;
            }
            launch.spec.env.extend(command.term.map(|term| ("TERM".into(), term)));
            let _not_frozen = self.motion.read().await;
            let session = self.shared.host.runtime(spec.runtime)?.run(&launch, command.terminal).await?;
            self.shared.router.admit(&launch).await;
            Ok(session)
        };
        match start.await {
            Ok(session) => Ok((held, session)),
            Err(error) => {
                held.clear().await;
                Err(redaction::of_start(error, &record, component))
            }
        }
    }

    pub async fn run_now(&self, component: &ComponentName, caller: &str) -> Result<Run> {
        let begin = |reconciler: &mut super::Reconciler| {
            reconciler.set_time(jiff::Timestamp::now());
            reconciler.run_now(component, caller)
        };
        let number =
            self.tell(begin).map_err(|why| anyhow!("cannot run {}/{component} now: {why}", self.name))?;
        self.run_numbered(component, number).context("the run is gone")
    }

    fn run_numbered(&self, component: &ComponentName, number: u64) -> Option<Run> {
        let reconciler = &lock(&self.core).reconciler;
        reconciler
            .record()
            .schedules
            .jobs
            .get(component.as_str())?
            .runs
            .iter()
            .find(|it| it.number == number)
            .cloned()
    }

    /// Returns it once it has ended, and all its output is in the log.
    pub async fn end_of_run(&self, component: &ComponentName, number: u64) -> Option<Run> {
        let has_ended = |reconciler: &super::Reconciler| {
            let job = reconciler.record().schedules.jobs.get(component.as_str());
            let is_open =
                job.is_some_and(|it| it.runs.iter().any(|it| it.number == number && it.is_under_way()));
            (!is_open && reconciler.is_cleared(Purpose::Run(number), component)).then_some(())
        };
        self.until(has_ended).await;
        self.run_numbered(component, number)
    }

    pub async fn set_schedules(&self, given: Option<Schedules>) -> Result<()> {
        self.tell(|reconciler| reconciler.set_schedules(given));
        self.until(super::Reconciler::storage)
            .await
            .map_err(|why| anyhow!("cannot record who has the schedules: {why}"))
    }
}
