//! The loop around a service's reconciler. It decides nothing.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use mcp_chassis::{clock::sleep_unless_stepped, database::lock};
use mcp_proto::store;
use tokio::{
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until},
};
use tracing::warn;

use super::{
    News, Service, ServiceStatus, Shared,
    decide::{Action, JobId, Output, Reconciler},
    effects::TaskScope,
    health::Monitor,
    volumes,
};
use crate::{routing::Routed, store::ServiceRecord};

/// Catches whatever a runtime failed to announce. A look costs podman as much as listing every container.
const RESYNC: Duration = Duration::from_secs(3600);

/// Lets the router, and the engine, know what the service now holds.
pub fn share(shared: &Shared, reconciler: &Reconciler) {
    let record = reconciler.record();
    shared
        .host
        .engine()
        .iter()
        .for_each(|engine| engine.set_adopted(&record.assignment.service, &record.adopted));
    shared.router.set_service(Routed {
        record: record.clone(),
        gates: reconciler.gates().clone(),
        is_covered: reconciler.is_covered(),
    });
}

struct Keeper {
    service: Arc<Service>,
    jobs: JoinSet<Result<Output, String>>,
    running: BTreeMap<JobId, AbortHandle>,
    /// By the id of their watch.
    monitors: BTreeMap<u64, Monitor>,
    scope: Arc<Mutex<TaskScope>>,
}

impl Service {
    pub async fn keep(self: Arc<Self>) -> Infallible {
        let mut keeper = Keeper {
            service: self.clone(),
            jobs: JoinSet::new(),
            running: BTreeMap::new(),
            monitors: BTreeMap::new(),
            scope: Arc::default(),
        };
        let mut resync = Instant::now() + RESYNC;
        loop {
            let next = keeper.settle().await;
            let next_run = lock(&self.core).reconciler.next_run();
            let until_run =
                next_run.map(|due| due.duration_since(Timestamp::now()).try_into().unwrap_or_default());
            tokio::select! {
                () = sleep_unless_stepped(until_run.unwrap_or_default()), if until_run.is_some() => {}
                () = self.wake.notified() => {}
                Some(ended) = keeper.jobs.join_next_with_id() => keeper.finished(ended),
                () = sleep_until(next.unwrap_or(resync).min(resync)) => if Instant::now() >= resync {
                    resync = Instant::now() + RESYNC;
                    self.look_again();
                },
            }
        }
    }

    /// Gives a step of the task under way to its callers.
    fn deliver(&self, tickets: &[u64], news: News) {
        let callers = &mut lock(&self.core).callers;
        for ticket in tickets {
            if matches!(news, News::Ended(..)) {
                callers.remove(ticket).into_iter().for_each(|caller| drop(caller.ended.send(news.clone())));
            } else if let Some(caller) = callers.get(ticket) {
                let _ = caller.news.try_send(news.clone());
            }
        }
    }

    /// For a job's own progress, such as a pull's.
    pub(super) fn report(&self, step: mcp_proto::v1::Step) {
        let tickets = lock(&self.core).reconciler.tickets().to_vec();
        self.deliver(&tickets, News::Step(step));
    }
}

impl Keeper {
    /// Steps until there is nothing more to do, and returns when there may be.
    async fn settle(&mut self) -> Option<Instant> {
        let service = self.service.clone();
        loop {
            let (actions, next) = self.step();
            service.stepped.notify_waiters();
            if actions.is_empty() {
                return next;
            }
            for action in actions {
                self.perform(action).await;
            }
        }
    }

    /// The router and the status are brought up to date first, since the actions count on that.
    fn step(&mut self) -> (Vec<Action>, Option<Instant>) {
        let (Service { name, shared, core, wake, motion, .. }, now) = (&*self.service, Instant::now());
        let reconciler = &mut lock(core).reconciler;
        reconciler.allow_starts(shared.host.config.boot.stage_of(name) <= *shared.boot_stage.borrow());
        self.monitors.iter().for_each(|(id, monitor)| reconciler.set_readiness(*id, monitor.readiness()));
        reconciler.set_time(Timestamp::now());
        let actions = reconciler.step(now);

        self.monitors.retain(|id, _| reconciler.watches().any(|watch| watch.id == *id));
        for watch in reconciler.watches() {
            if let Ok(runtime) = shared.host.runtime(watch.runtime) {
                let (instance, check, first) = (&watch.instance, &watch.check, &watch.readiness);
                let start = || {
                    Monitor::start(
                        runtime.clone(),
                        instance.clone(),
                        check.clone(),
                        first.clone(),
                        wake.clone(),
                        motion.clone(),
                    )
                };
                self.monitors.entry(watch.id).or_insert_with(start);
            }
        }
        share(shared, reconciler);
        self.service.publish(ServiceStatus::of(reconciler));
        (actions, reconciler.next_step(now))
    }

    async fn perform(&mut self, action: Action) {
        let Service { name, shared, core, .. } = &*self.service;
        match action {
            Action::Store(record) => {
                let stored = self.store(record.as_deref()).await.map_err(|error| format!("{error:#}"));
                if let Err(error) = &stored {
                    warn!(service = %name, error, "cannot store its record");
                }
                lock(core).reconciler.stored(stored, Instant::now());
            }
            Action::Run(id, job) => {
                let (service, scope) = (self.service.clone(), self.scope.clone());
                let run = async move { service.run(job, &scope).await.map_err(|error| format!("{error:#}")) };
                self.running.insert(id, self.jobs.spawn(run));
            }
            Action::Abort(id) => self.running.remove(&id).iter().for_each(AbortHandle::abort),
            Action::Tell(tickets, news) => self.service.deliver(&tickets, news),
            Action::RemoveNewFolders => std::mem::take(&mut lock(&self.scope).folders).undo(),
            Action::KeepFilesOf(fingerprints) => volumes::discard_others(&shared.host, name, &fingerprints),
            Action::Release => {
                self.scope = Arc::default();
                shared.host.ports.keep(name, self.service.status().record.ports());
            }
        }
    }

    async fn store(&self, record: Option<&ServiceRecord>) -> anyhow::Result<()> {
        let stored = record.map(store::Holding::from);
        self.service.shared.host.store.write([(self.service.name.to_string(), stored.as_ref())]).await
    }

    fn finished(&mut self, ended: Result<(tokio::task::Id, Result<Output, String>), tokio::task::JoinError>) {
        let (task, outcome) = ended.unwrap_or_else(|error| (error.id(), Err(error.to_string())));
        if let Some((job, _)) = self.running.extract_if(.., |_, handle| handle.id() == task).next() {
            lock(&self.service.core).reconciler.finished(job, outcome, Instant::now());
        }
    }
}
