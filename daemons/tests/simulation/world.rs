//! What all the parties to a simulation share: chance, the clock, and the record of what happened.

use std::{
    cell::{Cell, RefCell},
    fmt::Display,
    ops::Range,
    panic::AssertUnwindSafe,
    rc::Rc,
    time::Duration,
};

use futures_util::FutureExt;
use jiff::Timestamp;
use mcp_proto::names::{NodeName, ServiceName};
use tokio::{
    sync::Notify,
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep},
};

use super::{agent::Node, master::Master, oracle::Oracle};

/// The one service of a story.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shape {
    /// It has a volume, so it is stopped before it is replaced, and its data moves with it.
    Database,
    /// It is replaced while it serves.
    Web { replicas: u32 },
}

pub struct World {
    pub service: ServiceName,
    pub shape: Shape,
    pub nodes: [Rc<Node>; 3],
    pub master: Master,
    pub oracle: RefCell<Oracle>,
    /// In a hundred calls.
    pub lost_calls: Cell<u64>,
    random: RefCell<fastrand::Rng>,
    last_id: Cell<u64>,
    began: Instant,
    trace: RefCell<Vec<String>>,
    broken: RefCell<Option<String>>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let shapes =
            [Shape::Database, Shape::Database, Shape::Web { replicas: 1 }, Shape::Web { replicas: 2 }];
        let service: ServiceName = "app".parse().unwrap();
        Self {
            shape: shapes[seed as usize % shapes.len()],
            nodes: ["ash", "elm", "oak"].map(|name| Rc::new(Node::new(name, &service))),
            service,
            master: Master::default(),
            oracle: RefCell::default(),
            lost_calls: Cell::new(0),
            random: fastrand::Rng::with_seed(seed).into(),
            last_id: Cell::new(0),
            began: Instant::now(),
            trace: RefCell::default(),
            broken: RefCell::default(),
        }
    }

    pub fn node(&self, name: &NodeName) -> &Rc<Node> {
        self.nodes.iter().find(|node| node.name == *name).unwrap()
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from_second(1_800_000_000).unwrap() + self.began.elapsed()
    }

    pub fn random(&self, range: Range<u64>) -> u64 {
        self.random.borrow_mut().u64(range)
    }

    pub fn pick<T>(&self, choices: impl IntoIterator<Item = T>) -> Option<T> {
        self.random.borrow_mut().choice(Vec::from_iter(choices))
    }

    pub fn next_id(&self) -> u64 {
        self.last_id.replace(self.last_id.get() + 1) + 1
    }

    /// Up to `2^doublings` milliseconds, and mostly far less.
    pub async fn pause(&self, doublings: u64) {
        sleep(Duration::from_millis(self.random(1..2 << self.random(0..doublings)))).await;
    }

    /// What a message, a write or a call to an engine takes.
    pub async fn latency(&self) {
        self.pause(9).await;
    }

    pub fn log(&self, what: impl Display) {
        if self.broken.borrow().is_none() {
            self.trace.borrow_mut().push(format!("{:8.3} {what}", self.began.elapsed().as_secs_f64()));
        }
    }

    pub fn check(&self, promise: Result<(), String>) {
        if let Err(broken) = promise {
            self.broken.borrow_mut().get_or_insert(broken);
        }
    }

    /// A panic in it fails the seed.
    pub fn spawn(self: &Rc<Self>, tasks: &mut JoinSet<()>, work: impl Future + 'static) -> AbortHandle {
        let world = self.clone();
        tasks.spawn_local(async move {
            world.check(AssertUnwindSafe(work).catch_unwind().await.map(drop).map_err(|_| "a panic".into()));
        })
    }

    pub fn finish(&self) -> (Vec<String>, Option<String>) {
        (self.trace.take(), self.broken.take())
    }
}

/// Looks again each time that `changed` wakes its waiters.
pub async fn until<T>(changed: &Notify, mut check: impl FnMut() -> Option<T>) -> T {
    loop {
        match check() {
            Some(value) => return value,
            None => changed.notified().await,
        }
    }
}
