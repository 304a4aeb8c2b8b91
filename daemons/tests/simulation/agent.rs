//! A simulated node: a disk and an engine that last, and an agent around the real reconciler that may not.

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::BTreeMap,
    rc::Rc,
};

use mcp_agent::{
    runtime::{Exit, Instance, InstanceId, Owner, Phase},
    service::{
        Failure, News, Request, ServiceStatus,
        decide::{Action, Job, JobId, Output, Prepared, Reconciler, Ticket, wanted},
        health::Readiness,
    },
    store::ServiceRecord,
};
use mcp_proto::{
    internal::ServiceReport,
    names::{ComponentName, NodeName, ServiceName},
    spec::ComponentSpec,
    store::ImagePin,
};
use tokio::{
    sync::{Notify, mpsc},
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until},
};

use super::{
    oracle::{self, State},
    world::{World, until},
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Folder {
    pub id: u64,
    pub writes: Vec<u64>,
}

/// What outlives the agent.
pub struct Machine {
    pub record: ServiceRecord,
    pub instances: Vec<Instance>,
    pub folder: Folder,
}

pub struct Agent {
    pub reconciler: Reconciler,
    pub report: ServiceReport,
    pub staged: Option<Folder>,
    pub is_swapping: bool,
    pub callers: BTreeMap<Ticket, mpsc::Sender<News>>,
    pub tasks: JoinSet<()>,
    jobs: BTreeMap<JobId, AbortHandle>,
    last_watch: u64,
}

pub struct Node {
    pub name: NodeName,
    pub machine: RefCell<Machine>,
    pub agent: RefCell<Option<Agent>>,
    pub is_frozen: Cell<bool>,
    pub is_cut_off: Cell<bool>,
    /// Of the newest leader that has watched it.
    pub newest_term: Cell<u64>,
    /// Rises each time that the master's connection breaks.
    pub connection: Cell<u64>,
    pub changed: Notify,
    wake: Notify,
}

fn pin(spec: &ComponentSpec) -> Option<ImagePin> {
    spec.image.as_ref().map(|image| ImagePin { id: image.to_string(), ..ImagePin::default() })
}

impl Node {
    pub fn new(name: &str, service: &ServiceName) -> Self {
        let record = ServiceRecord::nothing(service.clone());
        Self {
            name: name.parse().unwrap(),
            machine: Machine { record, instances: Vec::new(), folder: Folder::default() }.into(),
            agent: RefCell::default(),
            is_frozen: Cell::default(),
            is_cut_off: Cell::default(),
            newest_term: Cell::new(0),
            connection: Cell::default(),
            changed: Notify::new(),
            wake: Notify::new(),
        }
    }

    /// For the agent's own tasks, which end with it.
    pub fn agent(&self) -> RefMut<'_, Agent> {
        RefMut::map(self.agent.borrow_mut(), |agent| agent.as_mut().unwrap())
    }

    pub fn tell(&self, news: impl FnOnce(&mut Reconciler)) {
        self.agent.borrow_mut().iter_mut().zip([news]).for_each(|(agent, news)| news(&mut agent.reconciler));
        self.wake.notify_one();
    }

    pub fn running(&self) -> Vec<Instance> {
        self.machine.borrow().instances.iter().filter(|it| it.phase.is_alive()).cloned().collect()
    }

    pub fn answers(&self) -> bool {
        self.agent.borrow().is_some() && !self.is_frozen.get() && !self.is_cut_off.get()
    }

    pub fn break_connection(&self) {
        self.connection.set(self.connection.get() + 1);
        self.changed.notify_waiters();
    }

    pub fn crash(&self) {
        self.agent.take();
        self.break_connection();
    }

    pub fn kill_instances(&self) {
        for instance in self.machine.borrow_mut().instances.iter_mut().filter(|it| it.phase.is_alive()) {
            instance.phase = Phase::Exited(Exit::Status(1));
        }
        self.tell(Reconciler::look_again);
    }

    pub fn boot(self: &Rc<Self>, world: &Rc<World>) {
        if self.agent.borrow().is_some() {
            return;
        }
        let owner = Owner { fleet: None, node: self.name.clone() };
        let reconciler = Reconciler::new(self.machine.borrow().record.clone(), owner, None);
        let mut tasks = JoinSet::new();
        world.spawn(&mut tasks, self.clone().keep(world.clone()));
        let (report, callers, jobs) =
            (ServiceStatus::of(&reconciler).report(), BTreeMap::new(), BTreeMap::new());
        self.agent.replace(Some(Agent {
            reconciler,
            report,
            staged: None,
            is_swapping: false,
            callers,
            tasks,
            jobs,
            last_watch: 0,
        }));
        self.changed.notify_waiters();
    }

    /// Takes a while, and for as long as the agent is frozen.
    pub async fn work(&self, world: &World) {
        world.latency().await;
        self.thawed().await;
    }

    async fn thawed(&self) {
        until(&self.changed, || (!self.is_frozen.get()).then_some(())).await;
    }

    /// `show` is given the request's ticket with each piece of news.
    pub async fn carry_out(
        &self,
        world: &World,
        request: Request,
        mut show: impl AsyncFnMut(Ticket, News),
    ) -> Result<(), Failure> {
        let (ticket, (caller, mut told)) = (world.next_id(), mpsc::channel(64));
        self.agent().callers.insert(ticket, caller);
        self.tell(|reconciler| reconciler.request(ticket, request));
        loop {
            match told.recv().await.unwrap() {
                News::Ended(outcome, _) => {
                    self.agent().callers.remove(&ticket);
                    return outcome;
                }
                news => show(ticket, news).await,
            }
        }
    }

    /// `None` if the service could not be stopped.
    pub async fn while_stopped<T>(&self, world: &World, work: impl FnOnce() -> T) -> Option<T> {
        let (mut work, mut done) = (Some(work), None);
        let show = async |ticket, news| {
            if news == News::Paused {
                self.work(world).await;
                done = work.take().map(|work| work());
                self.work(world).await;
                self.tell(|reconciler| reconciler.resume(ticket));
            }
        };
        let _ = self.carry_out(world, Request::Pause, show).await;
        done
    }

    async fn keep(self: Rc<Self>, world: Rc<World>) {
        loop {
            self.thawed().await;
            let actions = self.step(&world);
            if actions.is_empty() {
                let next = self.agent().reconciler.next_step(Instant::now());
                tokio::select! {
                    biased;
                    () = self.wake.notified() => {}
                    () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
                }
            }
            for action in actions {
                self.perform(&world, action).await;
            }
        }
    }

    fn step(self: &Rc<Self>, world: &Rc<World>) -> Vec<Action> {
        let Agent { reconciler, report, tasks, last_watch, .. } = &mut *self.agent();
        let (actions, watched) = (reconciler.step(Instant::now()), *last_watch);
        for watch in reconciler.watches().filter(|watch| watch.id > watched) {
            *last_watch = watch.id.max(*last_watch);
            world.spawn(tasks, self.clone().check_health(world.clone(), watch.id, watch.instance.clone()));
        }
        let fresh = ServiceReport { sequence: report.sequence, ..ServiceStatus::of(reconciler).report() };
        if fresh != *report {
            *report = ServiceReport { sequence: fresh.sequence + 1, ..fresh };
            self.changed.notify_waiters();
        }
        actions
    }

    async fn check_health(self: Rc<Self>, world: Rc<World>, watch: u64, instance: InstanceId) {
        world.pause(12).await;
        let is_fit = self.running().iter().any(|it| it.id == instance && !oracle::is_broken(&it.image_id));
        let readiness = if is_fit { Readiness::Ready } else { Readiness::Failing("it is broken".into()) };
        self.tell(|reconciler| reconciler.set_readiness(watch, readiness));
    }

    async fn perform(self: &Rc<Self>, world: &Rc<World>, action: Action) {
        match action {
            Action::Store(record) => {
                self.work(world).await;
                self.store(
                    world,
                    record.map_or_else(|| ServiceRecord::nothing(world.service.clone()), |it| *it),
                );
                self.work(world).await;
                self.agent().reconciler.stored(Ok(()), tokio::time::Instant::now());
            }
            Action::Run(id, job) => {
                let (node, own_world) = (self.clone(), world.clone());
                let run = async move {
                    node.work(&own_world).await;
                    let outcome = node.run(&own_world, job);
                    node.work(&own_world).await;
                    node.tell(|reconciler| reconciler.finished(id, outcome, Instant::now()));
                };
                let Agent { tasks, jobs, .. } = &mut *self.agent();
                jobs.insert(id, world.spawn(tasks, run));
            }
            Action::Abort(id) => self.agent().jobs.remove(&id).iter().for_each(AbortHandle::abort),
            Action::Tell(tickets, news) => {
                let agent = self.agent();
                for caller in tickets.iter().filter_map(|ticket| agent.callers.get(ticket)) {
                    caller.try_send(news.clone()).unwrap();
                }
            }
            Action::RemoveNewFolders | Action::KeepFilesOf(_) | Action::Release => {}
        }
    }

    fn store(&self, world: &World, record: ServiceRecord) {
        let (before, after) = (self.machine.borrow().record.assignment.generation, &record.assignment);
        if after.generation != before {
            world.log(format!("{} stores {:?} under {}", self.name, State::of(after), after.generation));
        }
        if after.generation == before + 1 {
            world.oracle.borrow_mut().changed_directly(world, &self.name, State::of(after));
        } else if after.generation != before {
            world.oracle.borrow_mut().ordered(after.generation);
        }
        self.machine.borrow_mut().record = record;
    }

    fn run(&self, world: &World, job: Job) -> Result<Output, String> {
        let instances = &mut self.machine.borrow_mut().instances;
        Ok(match job {
            Job::List(_) => Output::Listed(instances.clone()),
            Job::Prepare { before, trial, terms, .. } => {
                let mut next = wanted::successor(&before, trial.assignment.clone(), &terms.secrets);
                let specs = trial.assignment.spec.iter().flat_map(|spec| &spec.components);
                next.assignment.images =
                    mcp_proto::assignment::pins(specs.filter_map(|it| Some((it.name.to_string(), pin(it)?))));
                Output::Prepared(Box::new(Prepared { next, listening: Default::default() }))
            }
            Job::Fetch { spec, .. } => Output::Fetched(pin(&spec)),
            Job::Start { record, component, existing, .. } => {
                let id = existing.unwrap_or_else(|| {
                    let made = created(world, &record, &component);
                    instances.push(made.clone());
                    made.id
                });
                let instance = instances.iter_mut().find(|it| it.id == id).ok_or("no such container")?;
                instance.phase = Phase::Running { since: world.now() };
                world.log(format!("{} starts {}", self.name, instance.image_id));
                world.check(oracle::check_one_writer(world, instances));
                Output::Started(id)
            }
            Job::Stop { instance, .. } => {
                let stopped = instances.iter_mut().filter(|it| it.id == instance.id);
                stopped.for_each(|it| it.phase = Phase::Exited(Exit::Status(0)));
                Output::Done
            }
            Job::Remove { instance, .. } => {
                instances.retain(|it| it.id != instance.id);
                Output::Done
            }
            Job::Run { .. } | Job::Rename { .. } | Job::Drain { .. } | Job::LastLines { .. } => Output::Done,
        })
    }
}

fn created(world: &World, record: &ServiceRecord, component: &ComponentName) -> Instance {
    let spec = record.spec_of(component).unwrap();
    Instance {
        id: format!("{:04}", world.next_id()).into(),
        runtime: spec.runtime,
        name: format!("{}-{component}", world.service),
        component: component.clone(),
        fingerprint: wanted::fingerprint(spec, record.component(component)),
        image_id: record.pin(component).unwrap().id.clone(),
        purpose: Default::default(),
        phase: Phase::Created,
        ended_at: None,
    }
}
