//! What the kernel says of running containers: their usage, their end, and whether memory was its cause. None of
//! it needs the engine, which may be slow, silent or wrong about them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use jiff::Timestamp;
use mcp_chassis::database::lock;
use mcp_proto::{names::ServiceName, pid::ProcessId};
use tokio::{sync::broadcast, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::cgroup::{self, Cgroup};
use crate::runtime::{InstanceId, Usage, pidfd};

/// The engine learns of an end a moment after the kernel, so it is announced until the engine agrees.
const FIRST_REMINDER: Duration = Duration::from_millis(15);
const LONGEST_REMINDER: Duration = Duration::from_secs(16);

/// How many processes the kernel has killed for memory.
#[derive(Clone, Copy)]
struct OomKills {
    in_group: Option<u64>,
    on_machine: Option<u64>,
}

fn kills_on_machine() -> Option<u64> {
    cgroup::counter("/proc/vmstat", "oom_kill")
}

impl OomKills {
    fn now(group: Option<&Cgroup>) -> Self {
        Self { in_group: group.and_then(Cgroup::oom_kills), on_machine: kills_on_machine() }
    }

    /// A group is removed within milliseconds of its container's end, and then only the machine's count is left.
    fn exceed(self, before: Self) -> bool {
        match self.in_group.zip(before.in_group) {
            Some((now, before)) => now > before,
            None => self.on_machine > before.on_machine,
        }
    }
}

/// A container's first process.
struct Process {
    since: Timestamp,
    group: Cgroup,
    _waiter: AbortOnDropHandle<()>,
}

/// One run of a container.
struct Run {
    process: Option<Process>,
    /// At its last two measurements, since the later may have come between a kill and the end.
    kills: [OomKills; 2],
    kills_at_end: Arc<OnceLock<OomKills>>,
}

impl Run {
    fn new() -> Self {
        let kills = OomKills { in_group: Some(0), on_machine: kills_on_machine() };
        Self { process: None, kills: [kills; 2], kills_at_end: Arc::default() }
    }
}

pub struct Tracker {
    runs: Mutex<BTreeMap<InstanceId, Run>>,
    /// Names the service of each container that has ended.
    pub ended: broadcast::Sender<ServiceName>,
}

impl Tracker {
    pub fn new() -> Self {
        Self { runs: Mutex::default(), ended: broadcast::channel(1024).0 }
    }

    /// For one that is about to start, and may end before it is ever seen running.
    pub fn expect(&self, id: &InstanceId) {
        lock(&self.runs).insert(id.clone(), Run::new());
    }

    /// For one that the engine says is running.
    pub fn follow(&self, id: &InstanceId, service: ServiceName, pid: u32, since: Timestamp) {
        let mut runs = lock(&self.runs);
        let run = runs.entry(id.clone()).or_insert_with(Run::new);
        if run.process.as_ref().is_some_and(|known| known.since == since) {
            return;
        }
        let Some((process, group)) = ProcessId::of(pid).zip(Cgroup::of(pid, id)) else { return };
        if run.process.is_some() || run.kills_at_end.get().is_some() {
            *run = Run::new();
        }
        let (ended, at_end, its_group) = (self.ended.clone(), run.kills_at_end.clone(), group.clone());
        let waiter = tokio::spawn(async move {
            pidfd::ended(&process).await;
            at_end.get_or_init(|| OomKills::now(Some(&its_group)));
            let mut pause = FIRST_REMINDER;
            loop {
                sleep(pause).await;
                let _ = ended.send(service.clone());
                pause = (pause * 2).min(LONGEST_REMINDER);
            }
        });
        run.process = Some(Process { since, group, _waiter: AbortOnDropHandle::new(waiter) });
    }

    /// For one that the engine says has ended. Returns whether the kernel had just killed for memory.
    pub fn conclude(&self, id: &InstanceId) -> bool {
        lock(&self.runs).get_mut(id).is_some_and(|run| {
            let group = run.process.take().map(|process| process.group);
            run.kills_at_end.get_or_init(|| OomKills::now(group.as_ref())).exceed(run.kills[0])
        })
    }

    pub fn forget(&self, id: &InstanceId) {
        lock(&self.runs).remove(id);
    }

    /// Of those whose processes can be seen from here.
    pub fn usage(&self, ids: &[InstanceId]) -> BTreeMap<InstanceId, Usage> {
        let (mut runs, on_machine) = (lock(&self.runs), kills_on_machine());
        let mut measure = |id: &InstanceId| {
            let run = runs.get_mut(id).filter(|run| run.kills_at_end.get().is_none())?;
            let group = run.process.as_ref().map(|process| &process.group);
            run.kills = [run.kills[1], OomKills { in_group: group.and_then(Cgroup::oom_kills), on_machine }];
            Some((id.clone(), group?.usage()?))
        };
        ids.iter().filter_map(&mut measure).collect()
    }
}
