//! All of a trial that has no effect on what runs: checks, images, and what the service is to hold.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use mcp_proto::{
    assignment::{Trial, TrialMode, next_revision},
    duration::Period,
    spec::ComponentSpec,
    store::{Adoption, ImagePin},
    v1::{Outcome, Step},
};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

use super::{
    Service, Terms,
    decide::{
        Prepared,
        wanted::{self, Wanted},
    },
    health, launch, pruning, volumes,
};
use crate::{machine, runtime::Instance, store::ServiceRecord};

/// Tells the master that the order is not forgotten.
const STILL_QUEUED: Duration = Duration::from_secs(10);

/// In the order in which they start.
fn targets(trial: &Trial) -> impl Iterator<Item = &ComponentSpec> {
    let components = trial.assignment.spec.iter().flat_map(|spec| spec.start_order());
    components.filter(|spec| trial.targets.contains(&spec.name))
}

impl Service {
    pub(super) async fn take_turn(&self) -> Result<OwnedSemaphorePermit> {
        if let Ok(turn) = self.shared.deploy_turns.clone().try_acquire_owned() {
            return Ok(turn);
        }
        let mut waiting = std::pin::pin!(self.shared.deploy_turns.clone().acquire_owned());
        loop {
            self.report(Step::new("queue", None, Outcome::Running, "waiting for the node's other deploys"));
            if let Ok(turn) = timeout(STILL_QUEUED, &mut waiting).await {
                self.report(Step::new("queue", None, Outcome::Ok, ""));
                return Ok(turn?);
            }
        }
    }

    pub(super) async fn prepare(
        &self,
        before: ServiceRecord,
        instances: &[Instance],
        trial: &Trial,
        terms: &Terms,
        is_catch_up: bool,
    ) -> Result<Prepared> {
        let (host, before) = (&self.shared.host, Wanted::new(before));
        if !trial.targets.is_empty()
            && instances.iter().any(|it| it.phase.is_alive())
            && trial.mode != TrialMode::Start
        {
            machine::check_room_to_start(&host.config)?;
        }
        let mut next = wanted::successor(&before, trial.assignment.clone(), &terms.secrets);
        for spec in trial.assignment.spec.iter().flat_map(|spec| &spec.components) {
            let (name, is_target) = (&spec.name, trial.targets.contains(&spec.name));
            let may_hold_ports =
                !is_target || before.serving(name, instances).is_some_and(|it| it.phase.is_alive());
            next.component_mut(name).ports =
                launch::assign_ports(host, &self.name, spec, &before.component(name).ports, may_hold_ports)?;
            next.component_mut(name).private_address = match &before.component(name).private_address {
                _ if !trial.assignment.private_ports.contains(name) => String::new(),
                had if !is_target && !had.is_empty() => had.clone(),
                _ => host.address.for_private_ports(&host.config)?.to_string(),
            };
            // What runs already keeps what it has, so that no upgrade or new setting keeps it from restarting.
            if let Some(why) =
                host.config.privileges().refusal(spec).filter(|_| before.spec_of(name) != Some(spec))
            {
                bail!("{name}: {} {why}", host.owner.node);
            }
            let renews = match is_catch_up {
                true => trial.assignment.secrets_version > before.assignment.secrets_version,
                false => is_target && trial.mode.deploys(),
            };
            if renews {
                wanted::renew_secrets(&mut next, name, &terms.secrets);
            }
        }
        for spec in targets(trial) {
            self.check(&mut next, spec, trial).await.context(spec.name.clone())?;
        }
        timeout(terms.patience, self.fetch_all(&mut next, trial)).await.with_context(|| {
            format!("the images were not pulled within {}; raise [timeouts] deploy", Period(terms.patience))
        })??;
        let image_ids = next.assignment.images.values().map(|pin| pin.id.clone()).collect();
        pruning::note_trial(&self.shared, &self.name, &image_ids).await;

        let mut listening = BTreeSet::new();
        for spec in targets(trial).filter(|it| trial.mode != TrialMode::Adopt && it.schedule.is_none()) {
            self.make_room_beside(&before, &mut next, spec, instances)?;
            let old = before
                .spec_of(&spec.name)
                .and_then(|old| health::routed_address(old, before.component(&spec.name)));
            if let Some(address) =
                old.filter(|_| !health::Check::of(spec, next.component(&spec.name)).asks_its_port())
                && health::is_listening(&address).await
            {
                listening.insert(spec.name.clone());
            }
        }
        // Only the node knows yet whether a tag names another image, which the master will count as a revision.
        let (old, new) = (&before.assignment, &mut next.assignment);
        if let Some((had, spec)) = old.spec.as_deref().zip(new.spec.as_deref())
            && new.revision == old.revision
            && terms.operation.is_some()
        {
            new.revision = next_revision(Some((old.revision, had, &old.images)), spec, &new.images);
        }
        Ok(Prepared { next, listening })
    }

    async fn check(&self, next: &mut ServiceRecord, spec: &ComponentSpec, trial: &Trial) -> Result<()> {
        let host = &self.shared.host;
        let launch = launch::plan(host, next, spec)?;
        let Some(container) = trial.containers.get(spec.name.as_str()) else {
            volumes::check(spec, &launch)?;
            return host.runtime(spec.runtime)?.check(&launch).await;
        };
        let (id, image) = host.engine()?.adoptable(container).await?;
        next.adopted
            .insert(id, Adoption { component: spec.name.to_string(), fingerprint: launch.fingerprint });
        Arc::make_mut(&mut next.assignment.images)
            .insert(spec.name.to_string(), ImagePin { id: image, ..ImagePin::default() });
        Ok(())
    }

    async fn fetch_all(&self, next: &mut ServiceRecord, trial: &Trial) -> Result<()> {
        for spec in targets(trial) {
            let pin = self
                .fetch(spec, next.pin(&spec.name), trial.mode, &|step| self.report(step))
                .await
                .context(spec.name.clone())?;
            next.component_mut(&spec.name).image_health = match pin
                .as_ref()
                .filter(|_| spec.takes_image_health())
            {
                Some(pin) => self.shared.host.engine()?.image_health(&pin.id).await?.as_ref().map(Into::into),
                None => None,
            };
            Arc::make_mut(&mut next.assignment.images).extend(pin.map(|pin| (spec.name.to_string(), pin)));
        }
        Ok(())
    }

    /// A replacement that starts beside the old needs ports and an address of its own, even if the old is down
    /// just now: supervision may have started it again by then.
    fn make_room_beside(
        &self,
        before: &Wanted,
        next: &mut ServiceRecord,
        spec: &ComponentSpec,
        instances: &[Instance],
    ) -> Result<()> {
        let name = &spec.name;
        let is_replaced = before.is_replaced_in(&Wanted::new(next.clone()), name, instances);
        if before.assignment.wants_running(name) && is_replaced && wanted::overlaps(before, next, name) {
            let ports =
                launch::assign_ports(&self.shared.host, &self.name, spec, &launch::Ports::new(), false)?;
            let number =
                next.assignment.spec.as_ref().map_or(0, |it| wanted::free_host_number(it, [before, next]));
            let record = next.component_mut(name);
            (record.ports, record.host_number) = (ports, number);
        }
        Ok(())
    }
}
