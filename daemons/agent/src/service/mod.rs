//! One service on this node: its orders, and the loop that keeps it as ordered.
//!
//! Every effect on a service's instances happens under one lock, so a reconciliation and an order never
//! cross. An event only means "look again", and any step may run twice.

mod reconcile;
mod report;
mod supervision;
mod trial;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, ensure};
use mcp_chassis::database::lock;
use mcp_proto::{
    assignment::{Assignment, Change, Order},
    names::{ComponentName, ServiceName, Target},
    store,
    v1::{Outcome, Step},
};
pub use report::{Seen, Snapshot};
use supervision::Supervision;
pub use supervision::describe_exit;
use tokio::{
    sync::{Mutex, Notify, watch},
    time::{Instant, sleep_until},
};
use tracing::warn;

use crate::{
    host::Host,
    launch::{self, Ports},
    registry::Holding,
    runtime::Instance,
};

/// Catches whatever an event failed to announce.
const RESYNC: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);

/// Takes the steps of an order as they happen.
pub type Progress<'a> = &'a (dyn Fn(Step) + Send + Sync);

#[derive(Debug)]
pub struct Failure {
    pub message: String,
    pub last_lines: Vec<String>,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self { message: format!("{error:#}"), last_lines: Vec::new() }
    }
}

pub struct Service {
    pub name: ServiceName,
    host: Arc<Host>,
    /// Held for a whole order. `state` is not held while an image is pulled, so that a long pull
    /// does not suspend restarts.
    one_order: Mutex<()>,
    state: Mutex<State>,
    look_again: Notify,
    order_waiting: Notify,
    snapshot: watch::Sender<Snapshot>,
}

struct State {
    holding: Holding,
    supervision: BTreeMap<ComponentName, Supervision>,
    /// What the runtimes said last, or why they didn't.
    instances: Result<Vec<Instance>, String>,
}

impl State {
    fn ports(&self, component: &ComponentName) -> Ports {
        self.holding.components.get(component).map(|record| record.ports.clone()).unwrap_or_default()
    }

    /// The instance that is what the spec asks for.
    fn instance(&self, component: &ComponentName) -> Option<&Instance> {
        let spec = self.holding.assignment.spec.as_ref()?.component(component)?;
        let fingerprint = launch::fingerprint(spec, &self.ports(component));
        let instances = self.instances.iter().flatten();
        instances
            .filter(|instance| instance.component == *component && instance.fingerprint == fingerprint)
            .max_by_key(|instance| (instance.phase.is_alive(), &instance.id))
    }
}

/// Reports a step as running, and then as what came of it.
async fn step<T>(
    progress: Progress<'_>,
    name: &str,
    component: &ComponentName,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    progress(Step::new(name, Some(component), Outcome::Running, ""));
    let done = work.await;
    progress(Step::new(name, Some(component), if done.is_ok() { Outcome::Ok } else { Outcome::Failed }, ""));
    done
}

impl Service {
    pub fn new(host: Arc<Host>, holding: Holding) -> Self {
        let name = holding.assignment.service.clone();
        host.keep_ports(&name, holding.ports());
        lock(&host.holdings).insert(name.clone(), Arc::new(holding.clone()));
        let state =
            State { holding, supervision: BTreeMap::new(), instances: Err("not looked at yet".into()) };
        Self {
            name,
            host,
            one_order: Mutex::default(),
            snapshot: watch::Sender::new(Snapshot::of(&state)),
            state: Mutex::new(state),
            look_again: Notify::new(),
            order_waiting: Notify::new(),
        }
    }

    pub fn look_again(&self) {
        self.look_again.notify_one();
    }

    /// Brings the report up to date now, unless an order is being carried out.
    pub async fn refresh(&self) {
        if let Ok(mut state) = tokio::time::timeout(RETRY, self.state.lock()).await {
            let _ = tokio::time::timeout(RETRY, self.observe(&mut state, &[])).await;
            self.publish(&state);
            self.look_again();
        }
    }

    pub async fn keep(&self) -> Infallible {
        loop {
            let mut state = self.state.lock().await;
            let pause = match self.reconcile(&mut state, &|_| {}).await {
                Ok(()) => RESYNC,
                Err(error) => {
                    warn!(service = %self.name, error = format!("{error:#}"), "cannot reconcile");
                    RETRY
                }
            };
            let looks = state.supervision.values().filter_map(Supervision::next_look);
            let next = looks.filter(|_| pause == RESYNC).fold(Instant::now() + pause, Instant::min);
            drop(state);
            tokio::select! {
                () = self.look_again.notified() => {}
                () = sleep_until(next) => {}
            }
        }
    }

    async fn lock_for_order(&self) -> tokio::sync::MutexGuard<'_, State> {
        loop {
            self.order_waiting.notify_waiters();
            if let Ok(state) = tokio::time::timeout(RETRY, self.state.lock()).await {
                return state;
            }
        }
    }

    /// Carries out the master's order. `patience` bounds the pulling of images.
    pub async fn obey(
        &self,
        order: Order,
        patience: Duration,
        progress: Progress<'_>,
    ) -> Result<(), Failure> {
        let _one_order = self.one_order.lock().await;
        let accepted = self.lock_for_order().await.holding.assignment.clone();
        let offered = order.assignment().generation;
        let check = || {
            ensure!(
                offered >= accepted.generation,
                "the node has a newer order for {}; try again",
                self.name
            );
            Ok(())
        };
        check()?;
        if offered == accepted.generation {
            return Ok(self.reconcile(&mut *self.lock_for_order().await, progress).await?);
        }
        self.carry_out(order, String::new(), patience, progress).await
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
        self.carry_out(
            order.map_err(|refusal| anyhow!("{}", refusal.message()))?,
            format!("{} of {target} by {caller}", change.kind()),
            patience,
            &|_| {},
        )
        .await
    }

    /// Stops the service, does `work`, and starts again what was running. If the agent dies meanwhile, the
    /// next one starts it.
    pub async fn while_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let _one_order = self.one_order.lock().await;
        let mut state = self.lock_for_order().await;
        let outcome = async {
            for instance in self.observe(&mut state, &[]).await?.iter().filter(|it| it.phase.is_alive()) {
                state.supervision.insert(instance.component.clone(), Supervision::due());
                self.stop_instance(&state, instance).await?;
                self.publish_interrupted(&instance.component);
            }
            work.await
        };
        let outcome = outcome.await;
        self.reconcile(&mut state, &|_| {}).await.and(outcome)
    }

    async fn carry_out(
        &self,
        order: Order,
        drift: String,
        patience: Duration,
        progress: Progress<'_>,
    ) -> Result<(), Failure> {
        let outcome = match order {
            Order::Settled(assignment) => {
                self.settle(assignment, drift, progress).await.map_err(Failure::from)
            }
            Order::Trial(trial) => self.attempt(trial, drift, patience, progress).await,
        };
        self.host.keep_ports(&self.name, self.snapshot.borrow().holding.ports());
        self.look_again();
        outcome
    }

    async fn settle(&self, assignment: Assignment, drift: String, progress: Progress<'_>) -> Result<()> {
        let mut state = self.lock_for_order().await;
        let next = self.successor(&state, assignment, drift, |_| true)?;
        self.store(&mut state, next).await?;
        self.reconcile(&mut state, progress).await
    }

    /// What to hold once `assignment` is accepted. A component that `may_hold_ports` keeps them unchecked.
    fn successor(
        &self,
        state: &State,
        assignment: Assignment,
        drift: String,
        may_hold_ports: impl Fn(&ComponentName) -> bool,
    ) -> Result<Holding> {
        let mut next = Holding { drift, components: BTreeMap::new(), ..state.holding.clone() };
        for spec in assignment.spec.iter().flat_map(|spec| &spec.components) {
            let had = state.holding.components.get(&spec.name).cloned().unwrap_or_default();
            let ports =
                launch::assign_ports(&self.host, &self.name, spec, &had.ports, may_hold_ports(&spec.name))?;
            let before =
                state.holding.assignment.spec.as_ref().and_then(|before| before.component(&spec.name));
            let kept = if before == Some(spec) { had } else { store::ComponentRecord::default() };
            next.components.insert(spec.name.clone(), store::ComponentRecord { ports, ..kept });
            next.runtimes.insert(spec.runtime);
        }
        Ok(Holding { assignment, ..next })
    }

    async fn store(&self, state: &mut State, holding: Holding) -> Result<()> {
        if holding != state.holding {
            self.host.registry.put(self.name.as_str(), &store::Holding::from(&holding)).await?;
            state.supervision.retain(|name, _| holding.components.contains_key(name));
            lock(&self.host.holdings).insert(self.name.clone(), Arc::new(holding.clone()));
            if holding.assignment != state.holding.assignment {
                self.host.reassigned.notify_one();
            }
            state.holding = holding;
        }
        Ok(())
    }
}
