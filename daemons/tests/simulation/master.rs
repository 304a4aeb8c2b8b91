//! A simulated master: a log of writes for a store, and the loops that call the real planner and state machine.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use mcp_master::{
    model::{
        fleet::Fleet,
        node::Link,
        operation::Subject,
        records::{NodeRecord, Write},
        rollout::TaskState,
    },
    plan::{
        self,
        machine::{self, Call, Purpose},
        upkeep::{self, Upkeep},
    },
};
use mcp_proto::{assignment::Order, internal::NodeUpdate, names::NodeName, node::NodeRole};
use tokio::{sync::Notify, task::JoinSet, time::sleep};

use super::{
    agent::Node,
    calls,
    world::{World, until},
};

#[derive(Default)]
pub struct Master {
    /// While the master is down, this is what it last had in memory.
    pub fleet: RefCell<Fleet>,
    pub store: RefCell<Vec<Write>>,
    pub snapshots: RefCell<Vec<Vec<u64>>>,
    pub is_full: Cell<bool>,
    /// In memory, and refused by the store.
    pub unsaved: RefCell<Vec<Write>>,
    pub changed: Notify,
    /// Rises with each start, as with each of several masters that comes to lead.
    pub term: Cell<u64>,
    /// The leader will be lost with its next commit on its way, which may or may not arrive.
    pub is_doomed: Cell<bool>,
    tasks: RefCell<Option<JoinSet<()>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Idle,
    OwnOperation,
}

impl Master {
    pub fn is_up(&self) -> bool {
        self.tasks.borrow().is_some()
    }

    pub fn observe<T>(&self, change: impl FnOnce(&mut Fleet) -> T) -> T {
        self.changed.notify_waiters();
        change(&mut self.fleet.borrow_mut())
    }
}

fn registration(node: &Rc<Node>) -> Write {
    Write::Node(NodeRecord {
        name: node.name.clone(),
        role: NodeRole::Worker,
        addresses: vec![format!("{}:9444", node.name).parse().unwrap()],
        arch: "amd64".into(),
        version: String::new(),
        last_heartbeat: None,
        is_draining: false,
        labels: Default::default(),
    })
}

pub fn boot(world: &Rc<World>) {
    if world.master.is_up() {
        return;
    }
    let (mut fleet, mut tasks) = (Fleet::default(), JoinSet::new());
    for write in world.nodes.iter().map(registration).chain(world.master.store.borrow().clone()) {
        fleet.apply(match write {
            Write::Operation(record) => Write::Operation(Box::new(machine::resumed(*record))),
            other => other,
        });
    }
    world.master.fleet.replace(fleet);
    world.master.term.update(|term| term + 1);
    world.spawn(&mut tasks, drive(world.clone(), Subject::Service(world.service.clone())));
    for node in &world.nodes {
        world.spawn(&mut tasks, watch(world.clone(), node.clone()));
        world.spawn(&mut tasks, catch_up(world.clone(), node.name.clone()));
        world.spawn(&mut tasks, drive(world.clone(), Subject::Node(node.name.clone())));
    }
    world.master.tasks.replace(Some(tasks));
}

pub fn crash(world: &World) {
    world.master.tasks.take();
    if !world.master.unsaved.take().is_empty() {
        world.oracle.borrow_mut().master_forgot();
    }
}

/// The master must be down.
pub fn restore(world: &World, backup: &[Write]) {
    let mut fleet = Fleet::default();
    backup.iter().for_each(|write| fleet.apply(write.clone()));
    let abandoned = fleet.running_operations().flat_map(|record| machine::abandon(record, world.now()));
    world.master.store.replace(backup.iter().cloned().chain(abandoned).collect());
}

/// The order that the leader has decided on and may be about to send.
pub fn order_in_hand(world: &World) -> Option<(NodeName, Order, Option<u64>)> {
    let fleet = world.master.fleet.borrow();
    let record = fleet.running_operation(&world.service).filter(|_| world.master.is_up())?;
    let Call::Apply { node, order, purpose } = machine::next(&fleet, record) else { return None };
    Some((node, order, Some(record.operation.id).filter(|_| purpose == Purpose::Forward)))
}

/// False if the store is full, or if the writes were lost with the leader.
pub fn commit(world: &World, writes: Vec<Write>) -> bool {
    let master = &world.master;
    if master.is_up() && !master.is_full.get() && master.is_doomed.take() {
        let is_stored = world.random(0..2) == 0 && commit(world, writes);
        world.log(format!("the leader is lost in a commit, which is stored: {is_stored}"));
        crash(world);
        master.changed.notify_waiters();
        return is_stored;
    }
    if !master.is_full.get() {
        master.store.borrow_mut().extend(master.unsaved.take().into_iter().chain(writes.clone()));
        apply(world, writes);
    }
    !master.is_full.get()
}

fn apply(world: &World, writes: Vec<Write>) {
    world.master.observe(|fleet| writes.iter().for_each(|write| fleet.apply(write.clone())));
    for write in &writes {
        world.check(world.oracle.borrow_mut().committed(world, write));
    }
}

pub async fn until_all_tried(world: &World) {
    let are_tried = || world.master.fleet.borrow().nodes.values().all(|node| node.link != Link::Untried);
    until(&world.master.changed, || are_tried().then_some(())).await;
}

async fn drive(world: Rc<World>, subject: Subject) {
    let master = &world.master;
    until_all_tried(&world).await;
    loop {
        let due = || {
            let fleet = master.fleet.borrow();
            let record = fleet.running(&subject)?;
            Some(machine::next(&fleet, record))
                .filter(|call| *call != Call::Wait)
                .map(|call| (record.clone(), call))
        };
        let (record, call) = until(&master.changed, due).await;
        let answer = calls::make(&world, &record, call).await;
        world.latency().await;
        let (record, writes) = {
            let fleet = master.fleet.borrow();
            let is_due = |it: &&_| answer.is_some() || machine::next(&fleet, it) == Call::Proceed;
            let Some(record) = fleet.running(&subject).filter(is_due) else { continue };
            (record.clone(), machine::advance(&fleet, record, answer, world.now()))
        };
        let is_stored = commit(&world, writes.clone());
        if !master.is_up() {
            return;
        }
        if !is_stored {
            let deferred = machine::without_store(&record, writes, "the disk is full");
            master.unsaved.borrow_mut().extend(deferred.clone());
            apply(&world, deferred);
        }
    }
}

async fn watch(world: Rc<World>, node: Rc<Node>) {
    let (master, name) = (&world.master, &node.name);
    loop {
        world.latency().await;
        if !node.answers() {
            master.observe(|fleet| {
                fleet.set_link(name, Link::Down { why: "no answer".into(), last_heard: None })
            });
            until(&node.changed, || node.answers().then_some(())).await;
            world.pause(13).await;
            continue;
        }
        node.newest_term.set(master.term.get());
        let (connection, mut told) = (node.connection.get(), None);
        let news = |told: Option<u64>| match node.connection.get() == connection {
            true => Some(node.agent().report.clone()).filter(|it| Some(it.sequence) != told).map(Some),
            false => Some(None),
        };
        while let Some(report) = until(&node.changed, || news(told)).await {
            let snapshot = told.replace(report.sequence).is_none();
            world.latency().await;
            let runtimes = [("container".into(), String::new())].into();
            master.observe(|fleet| {
                fleet.absorb(
                    name,
                    NodeUpdate { snapshot, runtimes, services: vec![report], ..Default::default() },
                );
                fleet.set_link(name, Link::Up)
            });
        }
    }
}

async fn catch_up(world: Rc<World>, node: NodeName) {
    let is_due = || {
        let fleet = world.master.fleet.borrow();
        fleet.nodes[&node].link == Link::Up && !upkeep::due(&fleet, &node).is_empty()
    };
    loop {
        until(&world.master.changed, || is_due().then_some(())).await;
        settle(&world, &node, Occasion::Idle).await;
        sleep(Duration::from_secs(1)).await;
    }
}

/// Gives the node what it is owed, until that fails.
pub async fn settle(world: &Rc<World>, node: &NodeName, occasion: Occasion) -> Option<()> {
    let (fleet, service, mut last) = (&world.master.fleet, &world.service, None);
    loop {
        let is_mine =
            occasion == Occasion::OwnOperation || fleet.borrow().running_operation(service).is_none();
        let owed =
            upkeep::owed(&fleet.borrow(), service, node).filter(|it| is_mine && last.as_ref() != Some(it))?;
        let writes = match last.insert(owed).clone() {
            Upkeep::TakeOver => {
                let read = calls::call(world, node, async |_, node| {
                    node.agent().reconciler.record().assignment.clone()
                });
                let theirs = read.await.ok()?;
                world.log(format!("the master reads generation {} on {node}", theirs.generation));
                plan::take_over(&fleet.borrow(), node, theirs, world.now())
            }
            Upkeep::Deliver(assignment) => {
                let ending = calls::give(world, node, &Order::Settled(assignment), None).await;
                matches!(ending.state, TaskState::Done | TaskState::Outdated).then(Vec::new)?
            }
            Upkeep::Schedules(_) => unreachable!("no simulated service has a schedule"),
            Upkeep::Forget(removal) => {
                if removal.sets_aside {
                    calls::clear_folder(world, node).await.ok()?;
                }
                upkeep::forget(&fleet.borrow(), node, &removal, world.now())
            }
        };
        (commit(world, writes) && world.master.is_up()).then_some(())?;
    }
}
