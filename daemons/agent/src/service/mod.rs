//! One service on this node: its reconciler, and the loop that does what that decides.

pub mod decide;
mod effects;
pub mod freeze;
pub mod health;
mod images;
mod keeper;
pub mod launch;
mod preparation;
pub mod pruning;
pub mod redaction;
mod runs;
mod status;
pub mod volumes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, atomic::AtomicU64},
    time::Duration,
};

use anyhow::{Result, anyhow};
pub use decide::{Failure, FailureKind, News, Request, Terms};
use decide::{Reconciler, Ticket};
use mcp_chassis::database::lock;
use mcp_proto::{names::ServiceName, v1::Step};
pub use status::{ComponentStatus, ServiceStatus};
use tokio::{
    sync::{Notify, RwLock, Semaphore, broadcast, mpsc, oneshot, watch},
    time::timeout,
};

use crate::{
    config::FIGURES_FOLDER,
    figures::FigureStore,
    host::Host,
    logs::{Logs, ServiceLog},
    machine,
    routing::Router,
    store::ServiceRecord,
};

/// Holds every step of the largest service. Only a pull's progress can overflow it, and may be dropped.
const NEWS_QUEUE: usize = 1024;
const REFRESH_PATIENCE: Duration = Duration::from_secs(2);

/// Takes the steps of a request as they happen.
pub type Progress<'a> = &'a (dyn Fn(Step) + Send + Sync);

/// The services whose reports have changed.
#[derive(Clone, Default)]
pub struct Reported {
    pub changed: BTreeSet<ServiceName>,
    /// In their figures alone.
    pub measured: BTreeSet<ServiceName>,
}

/// What all of a node's services share.
pub struct Shared {
    pub host: Arc<Host>,
    pub router: Arc<Router>,
    pub logs: Logs,
    pub figures: FigureStore,
    pub reported: broadcast::Sender<Reported>,
    /// Services of later stages than this wait to be started.
    pub boot_stage: watch::Sender<usize>,
    /// One for each deploy that may run at once.
    deploy_turns: Arc<Semaphore>,
    /// Held while the ledger of images is changed.
    image_ledger: tokio::sync::Mutex<()>,
}

impl Shared {
    pub fn new(host: Arc<Host>, router: Arc<Router>) -> Self {
        let turns = host.config.agent.max_parallel_deploys.get().min(Semaphore::MAX_PERMITS);
        Self {
            logs: Logs::open(&host.config),
            figures: FigureStore::new(host.config.database.beside(FIGURES_FOLDER)),
            host,
            router,
            reported: broadcast::channel(1024).0,
            boot_stage: watch::Sender::new(0),
            deploy_turns: Arc::new(Semaphore::new(turns)),
            image_ledger: tokio::sync::Mutex::default(),
        }
    }
}

pub struct Service {
    pub name: ServiceName,
    shared: Arc<Shared>,
    log: Arc<ServiceLog>,
    /// Never held across a wait.
    core: Mutex<Core>,
    /// The reconciler has been told something.
    wake: Arc<Notify>,
    stepped: Notify,
    /// Read by whatever starts, stops or looks at its instances, and written by a freeze.
    motion: Arc<RwLock<()>>,
    status: watch::Sender<ServiceStatus>,
    /// The limit at which a component has been killed for memory, until the figures take it.
    pub killed_at_bytes: AtomicU64,
}

struct Core {
    reconciler: Reconciler,
    callers: BTreeMap<Ticket, Caller>,
    last_ticket: Ticket,
}

struct Caller {
    news: mpsc::Sender<News>,
    /// Apart from the other news, which may be dropped.
    ended: oneshot::Sender<News>,
}

/// Ends a pause, however its holder ends.
struct Resume<'a>(&'a Service, Ticket);

impl Drop for Resume<'_> {
    fn drop(&mut self) {
        self.0.tell(|reconciler| reconciler.resume(self.1));
    }
}

impl Service {
    pub fn new(shared: Arc<Shared>, record: ServiceRecord) -> Self {
        let (name, host) = (record.assignment.service.clone(), &shared.host);
        host.ports.keep(&name, record.ports());
        let reconciler = Reconciler::new(record, host.owner.clone(), host.config.kept_revisions());
        keeper::share(&shared, &reconciler);
        Self {
            log: shared.logs.of(&name),
            name,
            status: watch::Sender::new(ServiceStatus::of(&reconciler)),
            core: Mutex::new(Core { reconciler, callers: BTreeMap::new(), last_ticket: 0 }),
            shared,
            wake: Arc::default(),
            stepped: Notify::new(),
            motion: Arc::default(),
            killed_at_bytes: AtomicU64::new(0),
        }
    }

    fn tell<T>(&self, news: impl FnOnce(&mut Reconciler) -> T) -> T {
        let answer = news(&mut lock(&self.core).reconciler);
        self.wake.notify_one();
        answer
    }

    /// Looks now, and after each of the reconciler's steps.
    async fn until<T>(&self, look: impl Fn(&Reconciler) -> Option<T>) -> T {
        loop {
            let stepped = self.stepped.notified();
            if let Some(seen) = look(&lock(&self.core).reconciler) {
                return seen;
            }
            stepped.await;
        }
    }

    pub fn look_again(&self) {
        self.tell(Reconciler::look_again);
    }

    pub fn cancel(&self, operation: u64) {
        self.tell(|reconciler| reconciler.cancel(operation));
    }

    pub fn promote(&self, generation: u64) {
        self.tell(|reconciler| reconciler.promote(generation));
    }

    /// Brings the status up to date now.
    pub async fn refresh(&self) {
        self.look_again();
        let looked = async {
            loop {
                self.stepped.notified().await;
                if lock(&self.core).reconciler.has_looked() {
                    return;
                }
            }
        };
        let _ = timeout(REFRESH_PATIENCE, looked).await;
    }

    fn submit(&self, request: Request) -> (Ticket, mpsc::Receiver<News>, oneshot::Receiver<News>) {
        let ((news, told), (ended, outcome)) = (mpsc::channel(NEWS_QUEUE), oneshot::channel());
        let mut core = lock(&self.core);
        core.last_ticket += 1;
        let ticket = core.last_ticket;
        core.callers.retain(|_, caller| !caller.ended.is_closed());
        core.callers.insert(ticket, Caller { news, ended });
        core.reconciler.request(ticket, request);
        self.wake.notify_one();
        (ticket, told, outcome)
    }

    async fn outcome(&self, ended: oneshot::Receiver<News>) -> Result<(), Failure> {
        let Ok(News::Ended(outcome, aged)) = ended.await else {
            return Err(Failure::new("the agent is stopping"));
        };
        pruning::note_aged(&self.shared, &self.name, &aged).await;
        outcome
    }

    /// Carries out the request, and shows `show` what happens on the way. The work goes on if this is dropped.
    pub async fn carry_out(&self, request: Request, show: impl Fn(News)) -> Result<(), Failure> {
        let (_, mut told, ended) = self.submit(request);
        while let Some(news) = told.recv().await {
            show(news);
        }
        let outcome = self.outcome(ended).await;
        pruning::sweep(&self.shared).await;
        outcome
    }

    /// For a service that is purged. No revision of it will run again. While the node has data of it, it goes on
    /// knowing the service, so that a later purge finds that.
    pub async fn forget(&self, has_data: bool) -> Result<()> {
        let generation = self.status().record.assignment.generation;
        self.shared.host.store.raise_purged_through(generation).await?;
        let (_, _, ended) = self.submit(Request::Forget { keeps_generation: has_data });
        self.outcome(ended).await.map_err(|failure| anyhow!(failure.message))?;
        self.log.erase().await?;
        self.shared.figures.erase(&self.name);
        pruning::note_trial(&self.shared, &self.name, &Default::default()).await;
        pruning::sweep(&self.shared).await;
        Ok(())
    }

    /// Stops the service, does `work`, and starts again what was running. Requests are held meanwhile. If the
    /// agent dies, the next one starts it. Returns what came of `work`, and why the service did not start again,
    /// if it didn't.
    pub async fn while_stopped<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(T, Option<String>)> {
        if self.status().components.values().any(ComponentStatus::is_running) {
            machine::check_room_to_start(&self.shared.host.config)?;
        }
        let (ticket, mut told, ended) = self.submit(Request::Pause);
        let (resume, mut done) = (Resume(self, ticket), None);
        while let Some(news) = told.recv().await {
            if news == News::Paused {
                done = Some(work.await);
                break;
            }
        }
        drop(resume);
        let trouble = self.outcome(ended).await.err().map(|failure| failure.message);
        let value = done.ok_or_else(|| {
            anyhow!("the service could not be stopped: {}", trouble.clone().unwrap_or_default())
        })?;
        Ok((value?, trouble))
    }
}
