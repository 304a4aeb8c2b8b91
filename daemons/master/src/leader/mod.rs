//! The one owner of the master's background work. Nothing below it starts a lasting task, so dropping [`lead`]
//! stops all of it, and whoever calls that next goes on from what is stored.

pub mod alerts;
mod backups;
mod copies;
mod events;
mod masters;
mod names;
mod schedule;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use mcp_proto::names::NodeName;
use tokio::{
    task::{AbortHandle, JoinSet},
    time::sleep,
};

use crate::{
    model::{fleet::Fleet, operation::Subject},
    operations,
    state::Master,
};

const AFTER_PANIC: Duration = Duration::from_secs(1);

/// Work that has a task for as long as the fleet's state calls for it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Duty {
    Watch(NodeName),
    Drive(u64, Subject),
}

pub async fn lead(master: &Arc<Master>) -> Infallible {
    tokio::select! {
        never = keep_duties(master) => never,
        never = events::keep(master) => never,
        never = events::retry_store(master) => never,
        never = alerts::keep(master) => never,
        never = copies::fail_over(master) => never,
        never = copies::spread(master) => never,
        never = masters::keep(master) => never,
        never = names::keep(master) => never,
        never = keep_backups(master) => never,
        never = tell_figures(master) => never,
    }
}

async fn keep_backups(master: &Master) -> Infallible {
    backups::take_stock(master).await;
    tokio::select! {
        never = schedule::keep(master) => never,
        never = schedule::keep_drilling(master) => never,
        never = backups::keep_tidy(master) => never,
        never = backups::keep_copying(master) => never,
    }
}

fn duties(fleet: &Fleet) -> BTreeSet<Duty> {
    let operations = fleet.running_operations().map(|it| Duty::Drive(it.operation.id, it.subject.clone()));
    fleet.nodes.keys().cloned().map(Duty::Watch).chain(operations).collect()
}

async fn fulfil(master: Arc<Master>, duty: Duty) {
    match duty {
        Duty::Watch(node) => match watch::keep(&master, &node).await {},
        // Boxed, so that no node's watch carries an operation's memory.
        Duty::Drive(id, subject) => Box::pin(operations::drive(&master, id, &subject)).await,
    }
}

async fn keep_duties(master: &Arc<Master>) -> Infallible {
    let (mut tasks, mut commits) = (JoinSet::new(), master.commits());
    let mut under_way = BTreeMap::<Duty, AbortHandle>::new();
    loop {
        let due = master.read(duties);
        under_way
            .extract_if(.., |duty, task| !due.contains(duty) || task.is_finished())
            .for_each(|(_, task)| task.abort());
        for duty in due {
            under_way
                .entry(duty)
                .or_insert_with_key(|duty| tasks.spawn(fulfil(master.clone(), duty.clone())));
        }
        tokio::select! {
            _ = commits.changed() => {}
            Some(ended) = tasks.join_next() => if ended.is_err_and(|error| error.is_panic()) {
                sleep(AFTER_PANIC).await;
            },
        }
    }
}

/// Nearly all that a large fleet says is figures, so watchers are told those once a second.
async fn tell_figures(master: &Master) -> Infallible {
    loop {
        sleep(Duration::from_secs(1)).await;
        if master.read(Fleet::has_untold_figures) {
            master.observe(Fleet::tell_figures);
        }
    }
}
