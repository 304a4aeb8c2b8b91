//! One service on this node: its orders, and the loop that keeps it as ordered.
//!
//! Every effect on a service's instances happens under one lock, so a reconciliation and an order never
//! cross. An event only means "look again", and any step may run twice.

mod deploy;
pub mod health;
mod images;
pub mod launch;
mod orders;
mod preparation;
pub mod pruning;
mod reconcile;
mod status;
mod supervision;
mod traffic;
pub mod volumes;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use anyhow::Result;
use health::Monitor;
use mcp_proto::{
    names::{ComponentName, ServiceName},
    store,
    v1::{Outcome, Step},
};
pub use orders::Terms;
pub use status::{ComponentStatus, ServiceStatus};
use supervision::Supervision;
use tokio::{
    sync::{Mutex, Notify, watch},
    time::{Instant, sleep_until},
};
use tracing::warn;

use crate::{
    host::Host,
    routing::{Gate, Router},
    runtime::Instance,
    store::ServiceRecord,
};

/// Catches whatever a runtime failed to announce. A look costs podman as much as listing every container.
const RESYNC: Duration = Duration::from_secs(3600);
const RETRY: Duration = Duration::from_secs(2);

/// Takes the steps of an order as they happen.
pub type Progress<'a> = &'a (dyn Fn(Step) + Send + Sync);

#[derive(Debug)]
pub struct Failure {
    pub message: String,
    pub last_lines: Vec<String>,
    /// The new assignment was kept all the same.
    pub held: bool,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self { message: format!("{error:#}"), last_lines: Vec::new(), held: false }
    }
}

pub struct Service {
    pub name: ServiceName,
    host: Arc<Host>,
    router: Arc<Router>,
    /// Held for a whole order. `state` is not held while an image is pulled, so that a long pull
    /// does not suspend restarts.
    one_order: Mutex<()>,
    state: Mutex<State>,
    look_again: Arc<Notify>,
    /// The operation whose trial is to fail.
    cancelled: watch::Sender<Option<u64>>,
    order_waiting: Notify,
    status: watch::Sender<ServiceStatus>,
}

struct State {
    holding: ServiceRecord,
    supervision: BTreeMap<ComponentName, Supervision>,
    /// Of those that run.
    monitors: BTreeMap<ComponentName, Monitor>,
    gates: BTreeMap<ComponentName, Gate>,
    /// As the last order said.
    is_covered: bool,
    /// What the runtimes said last, or why they didn't.
    instances: Result<Vec<Instance>, String>,
}

impl State {
    /// The instance that is what the spec asks for.
    fn instance(&self, component: &ComponentName) -> Option<&Instance> {
        serving(&self.holding, component, self.instances.as_deref().unwrap_or_default())
    }
}

/// The one among `instances` that is what `holding` asks for.
fn serving<'a>(
    holding: &ServiceRecord,
    component: &ComponentName,
    instances: &'a [Instance],
) -> Option<&'a Instance> {
    let fingerprint = launch::fingerprint(holding.spec_of(component)?, holding.component(component));
    instances
        .iter()
        .filter(|instance| instance.component == *component && instance.fingerprint == fingerprint)
        .filter(|instance| holding.pin(component).is_none_or(|pin| pin.id == instance.image_id))
        .max_by_key(|instance| (instance.phase.is_alive(), &instance.id))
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
    pub fn new(host: Arc<Host>, router: Arc<Router>, holding: ServiceRecord) -> Self {
        let name = holding.assignment.service.clone();
        host.keep_ports(&name, holding.ports());
        let state = State {
            holding,
            supervision: BTreeMap::new(),
            monitors: BTreeMap::new(),
            gates: BTreeMap::new(),
            is_covered: false,
            instances: Err("not looked at yet".into()),
        };
        traffic::share(&host, &state);
        Self {
            name,
            host,
            router,
            one_order: Mutex::default(),
            status: watch::Sender::new(ServiceStatus::of(&state)),
            state: Mutex::new(state),
            look_again: Arc::default(),
            cancelled: watch::Sender::new(None),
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

    async fn store(&self, state: &mut State, holding: ServiceRecord) -> Result<()> {
        if holding != state.holding {
            self.host.store.put(self.name.as_str(), &store::Holding::from(&holding)).await?;
            state.supervision.retain(|name, _| holding.components.contains_key(name));
            let is_reassigned = holding.assignment != state.holding.assignment;
            state.holding = holding;
            traffic::share(&self.host, state);
            if is_reassigned {
                self.host.reassigned.notify_one();
            }
        }
        Ok(())
    }
}
