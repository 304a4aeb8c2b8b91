//! Taking orders, from the master or from an operator, one at a time.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use mcp_proto::{
    assignment::{Assignment, Change, Order, TrialMode},
    names::{ComponentName, Target},
    store::{ComponentRecord, Secret},
};
use tokio::time::timeout;

use super::{Failure, Progress, Service, State, launch, pruning, supervision::Supervision};
use crate::store::ServiceRecord;

/// What comes with an order.
#[derive(Default)]
pub struct Terms {
    /// Bounds the pulling of images, and the wait for a job.
    pub patience: Duration,
    pub secrets: BTreeMap<String, Secret>,
    /// The master's, by which it can be cancelled.
    pub operation: Option<u64>,
    /// Another copy answers meanwhile.
    pub is_covered: bool,
    /// What is done behind the master's back, and by whom.
    pub drift: String,
}

impl Service {
    /// Carries out the master's order.
    pub async fn obey(&self, order: Order, terms: Terms, progress: Progress<'_>) -> Result<(), Failure> {
        let _one_order = self.one_order.lock().await;
        let mut state = self.lock_for_order().await;
        let (offered, accepted) = (order.assignment().generation, state.holding.assignment.generation);
        if offered < accepted {
            return Err(anyhow!("the node has a newer order for {}; try again", self.name).into());
        }
        if offered > accepted {
            drop(state);
            return self.carry_out(order, terms, progress).await;
        }
        self.reconcile(&mut state, progress).await?;
        match state.holding.failure.clone() {
            message if message.is_empty() => Ok(()),
            message => Err(Failure { message, last_lines: Vec::new(), held: true }),
        }
    }

    /// Makes a change without the master.
    pub async fn change_directly(
        &self,
        change: &Change,
        target: &Target,
        caller: &str,
        patience: Duration,
    ) -> Result<(), Failure> {
        let _one_order = self.one_order.lock().await;
        let order = self.lock_for_order().await.holding.assignment.after(change, target);
        let terms = Terms {
            patience,
            drift: format!("{} of {target} by {caller}", change.kind()),
            ..Terms::default()
        };
        self.carry_out(order.map_err(|refusal| anyhow!("{}", refusal.message()))?, terms, &|_| {}).await
    }

    /// Its generation stays, so that no order from before its removal is ever taken for news.
    pub async fn forget(&self) -> Result<()> {
        let _one_order = self.one_order.lock().await;
        let mut state = self.lock_for_order().await;
        ensure!(self.status().is_dead(), "it has been deployed again");
        let mut nothing = ServiceRecord::nothing(self.name.clone());
        nothing.assignment.generation = state.holding.assignment.generation;
        self.store(&mut state, nothing).await?;
        self.publish(&state);
        Ok(())
    }

    pub fn cancel(&self, operation: u64) {
        self.cancelled.send_replace(Some(operation));
    }

    /// Does `work`, unless the order is cancelled first.
    pub(super) async fn unless_cancelled<T>(
        &self,
        terms: &Terms,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let mut cancelled = self.cancelled.subscribe();
        tokio::select! {
            biased;
            _ = cancelled.wait_for(|it| it.is_some() && *it == terms.operation) => Err(anyhow!("it was cancelled").into()),
            outcome = work => outcome,
        }
    }

    /// Stops the service, does `work`, and starts again what was running. Requests are held meanwhile. If the
    /// agent dies, the next one starts it.
    pub async fn while_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let _one_order = self.one_order.lock().await;
        let mut state = self.lock_for_order().await;
        state.is_covered = false;
        // Whether this future is finished or dropped, what it stopped is looked after.
        self.look_again();
        let outcome = async {
            let mut running = self.observe(&mut state, &[]).await?;
            running.retain(|instance| instance.phase.is_alive());
            state.supervision.extend(running.iter().map(|it| (it.component.clone(), Supervision::due())));
            self.interrupt(&mut state, running, &|_| {}).await?;
            work.await
        };
        let outcome = outcome.await;
        self.recover(&mut state).await.and(outcome)
    }

    async fn carry_out(&self, order: Order, terms: Terms, progress: Progress<'_>) -> Result<(), Failure> {
        self.lock_for_order().await.is_covered = terms.is_covered;
        let outcome = match order {
            Order::Settled(assignment) => {
                self.settle(assignment, &terms, progress).await.map_err(Failure::from)
            }
            Order::Trial(trial) => self.attempt(trial, &terms, progress).await,
        };
        self.cancelled.send_if_modified(|it| it.take_if(|it| Some(*it) == terms.operation).is_some());
        self.host.keep_ports(&self.name, self.status.borrow().holding.ports());
        self.look_again();
        pruning::sweep(&self.host).await;
        outcome
    }

    async fn settle(&self, mut assignment: Assignment, terms: &Terms, progress: Progress<'_>) -> Result<()> {
        let before = self.lock_for_order().await.holding.clone();
        // A copy that has missed a deploy keeps what it runs until it has what is to run.
        for spec in assignment.spec.clone().iter().flat_map(|spec| &spec.components) {
            let pin = assignment.images.get(spec.name.as_str());
            if before
                .spec_of(&spec.name)
                .is_some_and(|old| old.image != spec.image || before.pin(&spec.name) != pin)
            {
                let fetched =
                    timeout(terms.patience, self.fetch(spec, pin, TrialMode::Exact, progress)).await;
                let pin = fetched.context("the pull takes too long").flatten().context(spec.name.clone())?;
                assignment.images.extend(pin.map(|pin| (spec.name.to_string(), pin)));
            }
        }

        let mut state = self.lock_for_order().await;
        let mut next = self.successor(&state, assignment, terms, |_| true)?;
        if next.assignment.secrets_version > before.assignment.secrets_version {
            Vec::from_iter(next.components.keys().cloned())
                .iter()
                .for_each(|name| renew_secrets(&mut next, name, terms));
        }
        // A copy that catches up with a deploy has had no trial to count it as a revision.
        let is_another = next.assignment.spec.is_some() && next.assignment.images != before.assignment.images;
        let aged = is_another.then(|| self.age_images(&mut next));
        let image_ids = next.assignment.images.values().map(|pin| pin.id.clone()).collect();
        self.store(&mut state, next).await?;
        if let Some(aged) = aged {
            pruning::note_trial(&self.host, &self.name, &image_ids).await;
            pruning::note_aged(&self.host, &self.name, &aged).await;
        }
        self.drain(&before, progress).await;
        let mut replaced = self.observe(&mut state, &[]).await?;
        replaced.retain(|old| {
            old.phase.is_alive()
                && state.holding.assignment.wants_running(&old.component)
                && state.instance(&old.component) != Some(old)
        });
        state.supervision.extend(replaced.iter().map(|it| (it.component.clone(), Supervision::due())));
        self.interrupt(&mut state, replaced, progress).await?;
        self.reconcile(&mut state, progress).await
    }

    /// What to hold once `assignment` is accepted. A component that `may_hold_ports` keeps them unchecked.
    pub(super) fn successor(
        &self,
        state: &State,
        assignment: Assignment,
        terms: &Terms,
        may_hold_ports: impl Fn(&ComponentName) -> bool,
    ) -> Result<ServiceRecord> {
        let before = &state.holding;
        let mut next = ServiceRecord {
            drift: terms.drift.clone(),
            failure: String::new(),
            components: BTreeMap::new(),
            ..before.clone()
        };
        let Some(service) = assignment.spec.clone() else { return Ok(ServiceRecord { assignment, ..next }) };
        for spec in &service.components {
            let had = before.component(&spec.name);
            let ports =
                launch::assign_ports(&self.host, &self.name, spec, &had.ports, may_hold_ports(&spec.name))?;
            let secrets = spec.secret_names().filter_map(|name| {
                let others = before.components.values().map(|record| &record.secrets);
                let mut sources = [&had.secrets, &terms.secrets].into_iter().chain(others);
                Some((name.to_string(), sources.find_map(|secrets| secrets.get(name.as_str()))?.clone()))
            });
            let host_number = Some(had.host_number)
                .filter(|number| *number != 0)
                .unwrap_or_else(|| launch::free_host_number(&service, [before, &next]));
            let kept = if before.spec_of(&spec.name) == Some(spec) {
                had.clone()
            } else {
                ComponentRecord::default()
            };
            next.components.insert(
                spec.name.clone(),
                ComponentRecord { ports, host_number, secrets: secrets.collect(), ..kept },
            );
            next.runtimes.insert(spec.runtime);
        }
        Ok(ServiceRecord { assignment, ..next })
    }
}

/// Gives the component the values that came with the order.
pub fn renew_secrets(holding: &mut ServiceRecord, component: &ComponentName, terms: &Terms) {
    for (name, secret) in
        holding.components.get_mut(component).into_iter().flat_map(|record| &mut record.secrets)
    {
        terms.secrets.get(name).into_iter().for_each(|offered| secret.clone_from(offered));
    }
}
