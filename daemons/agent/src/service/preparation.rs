//! All of a trial that has no effect on what runs: checks, images, and what the service is to hold.

use std::time::Duration;

use anyhow::{Context, Result};
use mcp_proto::{
    assignment::{Trial, TrialMode, same_images},
    duration::Period,
    names::ComponentName,
    spec::ComponentSpec,
    store::{Adoption, ImagePin},
    v1::{Outcome, Step},
};
use tokio::{sync::SemaphorePermit, time::timeout};

use super::{Progress, Service, Terms, launch, orders::renew_secrets, serving};
use crate::store::ServiceRecord;

/// Tells the master that the order is not forgotten.
const STILL_QUEUED: Duration = Duration::from_secs(10);

/// In the order in which they start.
pub fn targets(trial: &Trial) -> impl Iterator<Item = &ComponentSpec> {
    let components = trial.assignment.spec.iter().flat_map(|spec| spec.start_order());
    components.filter(|spec| trial.targets.contains(&spec.name))
}

impl Service {
    pub(super) async fn take_turn(&self, progress: Progress<'_>) -> Result<SemaphorePermit<'_>> {
        if let Ok(turn) = self.host.deploy_turns.try_acquire() {
            return Ok(turn);
        }
        let mut waiting = std::pin::pin!(self.host.deploy_turns.acquire());
        loop {
            progress(Step::new("queue", None, Outcome::Running, "waiting for the node's other deploys"));
            if let Ok(turn) = timeout(STILL_QUEUED, &mut waiting).await {
                progress(Step::new("queue", None, Outcome::Ok, ""));
                return Ok(turn?);
            }
        }
    }

    /// What the service holds if the trial succeeds.
    pub(super) async fn prepare(
        &self,
        trial: &Trial,
        terms: &Terms,
        progress: Progress<'_>,
    ) -> Result<ServiceRecord> {
        let runtimes = Vec::from_iter(trial.assignment.spec.iter().flat_map(|spec| spec.runtimes()));
        let (before, mut next, instances) = {
            let mut state = self.lock_for_order().await;
            let instances = self.observe(&mut state, &runtimes).await?;
            let may_hold_ports = |name: &ComponentName| {
                !trial.targets.contains(name)
                    || state.instance(name).is_some_and(|found| found.phase.is_alive())
            };
            (
                state.holding.clone(),
                self.successor(&state, trial.assignment.clone(), terms, may_hold_ports)?,
                instances,
            )
        };
        for spec in targets(trial) {
            if trial.mode.deploys() {
                renew_secrets(&mut next, &spec.name, terms);
            }
            let launch = launch::plan(&self.host, &next, spec).context(spec.name.clone())?;
            match trial.containers.get(spec.name.as_str()) {
                Some(id) => self.adopt(&mut next, spec, id).await.context(spec.name.clone())?,
                None => self.host.runtime(spec.runtime)?.check(&launch).await.context(spec.name.clone())?,
            }
        }

        let fetch_all = async {
            for spec in targets(trial) {
                let pin = self
                    .fetch(spec, next.pin(&spec.name), trial.mode, progress)
                    .await
                    .context(spec.name.clone())?;
                next.assignment.images.extend(pin.map(|pin| (spec.name.to_string(), pin)));
            }
            anyhow::Ok(())
        };
        timeout(terms.patience, fetch_all).await.with_context(|| {
            format!("the images were not pulled within {}; raise [timeouts] deploy", Period(terms.patience))
        })??;

        // A replacement that starts beside the old needs ports and an address of its own.
        for spec in targets(trial).filter(|_| trial.mode != TrialMode::Adopt) {
            // One that is between two tries may be running again by then.
            let is_running = before.assignment.wants_running(&spec.name);
            let is_replaced = serving(&next, &spec.name, &instances).is_none();
            if is_running && is_replaced && overlaps(&before, &next, &spec.name) {
                let ports = launch::assign_ports(&self.host, &self.name, spec, &launch::Ports::new(), false)?;
                let number = trial
                    .assignment
                    .spec
                    .as_ref()
                    .map_or(0, |it| launch::free_host_number(it, [&before, &next]));
                let record = next.components.entry(spec.name.clone()).or_default();
                (record.ports, record.host_number) = (ports, number);
            }
        }
        // The master counts another image as another revision, once it hears of it.
        let (old, new) = (&before.assignment, &mut next.assignment);
        new.revision += u64::from(
            new.revision == old.revision && old.spec == new.spec && !same_images(&old.images, &new.images),
        );
        Ok(next)
    }

    async fn adopt(&self, next: &mut ServiceRecord, spec: &ComponentSpec, id: &str) -> Result<()> {
        let (id, image) = self.host.engine()?.adoptable(id).await?;
        let fingerprint = launch::fingerprint(spec, next.component(&spec.name));
        next.adopted.insert(id, Adoption { component: spec.name.to_string(), fingerprint });
        next.assignment.images.insert(spec.name.to_string(), ImagePin { id: image, ..ImagePin::default() });
        Ok(())
    }
}

/// Whether what runs of the component may go on running until `next` takes over.
pub fn overlaps(before: &ServiceRecord, next: &ServiceRecord, component: &ComponentName) -> bool {
    let Some((old, service)) = before.spec_of(component).zip(next.assignment.spec.as_ref()) else {
        return false;
    };
    service.overlaps(old, next.spec_of(component).unwrap_or(old))
}
