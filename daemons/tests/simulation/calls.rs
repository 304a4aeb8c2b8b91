//! The master's calls to simulated nodes, over a network that loses them.

use std::{rc::Rc, time::Duration};

use mcp_agent::service::{FailureKind, News, Request, Terms};
use mcp_master::{
    model::{node::Link, operation::OperationRecord, rollout::TaskState},
    plan::machine::{Answer, Call, Ending, Purpose},
};
use mcp_proto::{Refusal, assignment::Order, names::NodeName};
use tokio::{
    sync::{Notify, oneshot},
    time::{sleep, timeout},
};

use super::{
    agent::{Folder, Node},
    master::{self, Occasion},
    world::{World, until},
};

const RECONNECT_PATIENCE: Duration = Duration::from_secs(15);

/// The node may or may not have done it, and may do it yet.
pub struct Lost;

/// Has the node's agent run `handler`.
pub async fn call<T: 'static>(
    world: &Rc<World>,
    node: &NodeName,
    handler: impl AsyncFnOnce(&World, &Node) -> T + 'static,
) -> Result<T, Lost> {
    let (node, (reply, answer)) = (world.node(node), oneshot::channel());
    if node.agent.borrow().is_none() || node.is_cut_off.get() || !is_up(world, &node.name) {
        return Err(Lost);
    }
    let (connection, is_lost) = (node.connection.get(), world.random(0..100) < world.lost_calls.get());
    if !is_lost || world.random(0..2) == 0 {
        let (own_world, own_node) = (world.clone(), node.clone());
        world.spawn(&mut node.agent().tasks, async move {
            own_node.work(&own_world).await;
            let value = handler(&own_world, &own_node).await;
            own_node.work(&own_world).await;
            reply.send(value).is_ok()
        });
    }
    if is_lost {
        world.latency().await;
        world.log(format!("a call to {} is lost", node.name));
        node.break_connection();
    }
    tokio::select! {
        biased;
        () = until(&node.changed, || (node.connection.get() != connection).then_some(())) => Err(Lost),
        Ok(value) = answer => Ok(value),
    }
}

fn is_up(world: &World, node: &NodeName) -> bool {
    world.master.fleet.borrow().nodes[node].link == Link::Up
}

async fn comes_back(world: &World, node: &NodeName) -> bool {
    sleep(Duration::from_millis(200)).await;
    timeout(RECONNECT_PATIENCE, until(&world.master.changed, || is_up(world, node).then_some(())))
        .await
        .is_ok()
}

fn abort(world: &World) -> Option<String> {
    world.master.fleet.borrow().running_operation(&world.service)?.abort.clone()
}

/// Gives the order, and a trial again if the node comes back soon enough.
pub async fn give(world: &Rc<World>, node: &NodeName, order: &Order, operation: Option<u64>) -> Ending {
    let is_settled = matches!(order, Order::Settled(_));
    loop {
        match send(world, node, order.clone(), operation).await {
            Ok(Ending { state: TaskState::Failed, error, .. }) if is_settled => {
                return Ending::new(TaskState::Unconfirmed, error);
            }
            Ok(ending) => return ending,
            Err(Lost) if !is_settled && comes_back(world, node).await => {}
            Err(Lost) => return Ending::new(TaskState::Unconfirmed, "the node does not answer"),
        }
    }
}

async fn send(
    world: &Rc<World>,
    name: &NodeName,
    order: Order,
    operation: Option<u64>,
) -> Result<Ending, Lost> {
    let (generation, ready) = (order.assignment().generation, Rc::new(Notify::new()));
    let terms = Terms { operation, awaits_promotion: operation.is_some(), ..Terms::default() };
    let says_ready = ready.clone();
    let apply = call(world, name, async move |world, node| {
        let show = async |_, news| {
            if news == News::Ready {
                says_ready.notify_one()
            }
        };
        let outcome = node.carry_out(world, Request::Order(Box::new(order), terms), show).await;
        let ending = outcome.map_or_else(
            |failure| match failure.kind {
                FailureKind::Plain => Ending::new(TaskState::Failed, failure.message),
                FailureKind::Held => Ending::new(TaskState::Held, failure.message),
                FailureKind::Outdated => Ending::new(TaskState::Outdated, failure.message),
            },
            |()| Ending::new(TaskState::Done, ""),
        );
        let agent = node.agent();
        (
            Ending { images: agent.reconciler.record().assignment.images.clone(), ..ending },
            agent.report.clone(),
        )
    });
    let promote = async {
        loop {
            ready.notified().await;
            if abort(world).is_none() {
                call(world, name, async move |_, node| node.tell(|it| it.promote(generation))).await?;
            }
        }
    };
    let (ending, report) = tokio::select! {
        biased;
        answer = apply => answer?,
        lost = promote => return lost,
    };
    world.master.observe(|fleet| fleet.report(name, report));
    Ok(ending)
}

/// Removes the data folder of a service that is not deployed.
pub async fn clear_folder(world: &Rc<World>, node: &NodeName) -> Result<(), String> {
    let clear = call(world, node, async |world, node| {
        let clear = || {
            let machine = &mut *node.machine.borrow_mut();
            machine.record.assignment.spec.is_none().then(|| {
                world.log(format!("{} clears {:?}", node.name, std::mem::take(&mut machine.folder)));
            })
        };
        node.while_stopped(world, clear).await.flatten()
    });
    clear.await.ok().flatten().ok_or_else(|| format!("{node} did not clear the folder"))
}

async fn stage(world: &Rc<World>, node: &NodeName, writes: Vec<u64>) -> Result<u64, Lost> {
    let folder = Folder { id: world.next_id(), writes };
    call(world, node, async |_, node| node.agent().staged.insert(folder).id).await
}

/// Returns whether the folder is the node's data folder. `restore` is the operation, if it is one.
async fn swap(world: &Rc<World>, name: &NodeName, id: u64, restore: Option<u64>) -> Result<bool, Lost> {
    loop {
        let swap = call(world, name, async move |world, node| {
            until(&node.changed, || (!node.agent().is_swapping).then_some(())).await;
            let staged = node.agent().staged.take_if(|it| it.id == id);
            if let Some(staged) = staged {
                node.agent().is_swapping = true;
                let replace = || {
                    world.log(format!("{} swaps in {staged:?}", node.name));
                    restore.inspect(|id| {
                        world.check(world.oracle.borrow_mut().restored_data(*id, &staged.writes))
                    });
                    node.machine.borrow_mut().folder = staged;
                };
                node.while_stopped(world, replace).await;
                node.agent().is_swapping = false;
                node.changed.notify_waiters();
            }
            node.machine.borrow().folder.id == id
        });
        match swap.await {
            Err(Lost) if comes_back(world, name).await => {}
            answer => return answer,
        }
    }
}

async fn read_folder(world: &Rc<World>, node: &NodeName) -> Result<(Vec<u64>, bool), Lost> {
    call(world, node, async |_, node| {
        (node.machine.borrow().folder.writes.clone(), !node.running().is_empty())
    })
    .await
}

fn failed(why: &str) -> Answer {
    Answer::Failed(Refusal::unmet(why))
}

fn done_if(is_done: bool, otherwise: &str) -> Answer {
    if is_done { Answer::Done(String::new()) } else { failed(otherwise) }
}

async fn unless_aborted(world: &World, work: impl Future<Output = Result<Answer, Lost>>) -> Answer {
    tokio::select! {
        biased;
        why = until(&world.master.changed, || abort(world)) => failed(&why),
        answer = work => answer.unwrap_or_else(|Lost| failed("the node does not answer")),
    }
}

async fn relay_abort(world: &Rc<World>, node: &NodeName, id: u64) -> Ending {
    until(&world.master.changed, || abort(world)).await;
    loop {
        let _ = call(world, node, async move |_, node| node.tell(|it| it.cancel(id))).await;
        sleep(Duration::from_secs(1)).await;
    }
}

/// Makes the call that an operation's state machine has asked for.
pub async fn make(world: &Rc<World>, record: &OperationRecord, asked: Call) -> Option<Answer> {
    let id = record.operation.id;
    Some(match asked {
        Call::Proceed | Call::Wait => return None,
        Call::CheckMove { movement, target, .. } => {
            let check = async {
                let is_free = read_folder(world, &target).await?.0.is_empty();
                Ok(done_if(is_free || movement.force, "the target has data"))
            };
            unless_aborted(world, check).await
        }
        Call::Copy { movement, target } => {
            let copy = async {
                let (writes, is_running) = read_folder(world, &movement.source).await?;
                let is_copied =
                    !is_running && swap(world, &target, stage(world, &target, writes).await?, None).await?;
                Ok(done_if(is_copied, "it was not copied"))
            };
            unless_aborted(world, copy).await
        }
        Call::Apply { node, order, purpose: Purpose::Forward } => Answer::Applied(tokio::select! {
            biased;
            ending = give(world, &node, &order, Some(id)) => ending,
            never = relay_abort(world, &node, id) => never,
        }),
        Call::Apply { node, order, purpose } => {
            let ending = give(world, &node, &order, None).await;
            if (purpose, ending.state) == (Purpose::ReleaseSource, TaskState::Unconfirmed) {
                world.oracle.borrow_mut().release_unconfirmed(world, &node, order.assignment());
            }
            Answer::Applied(ending)
        }
        Call::Finish { nodes, .. } => {
            for node in nodes {
                master::settle(world, &node, Occasion::OwnOperation).await;
            }
            done_if(true, "")
        }
        Call::Archive { node } => {
            let archive = async {
                let (writes, _) = read_folder(world, &node).await?;
                let snapshots = &mut *world.master.snapshots.borrow_mut();
                snapshots.push(writes);
                Ok(Answer::Done((snapshots.len() - 1).to_string()))
            };
            unless_aborted(world, archive).await
        }
        Call::Drill { .. } => unreachable!("no story has a drill"),
        Call::Stage { node, snapshot } => {
            let writes = world.master.snapshots.borrow()[snapshot.parse::<usize>().unwrap()].clone();
            unless_aborted(world, async { stage(world, &node, writes).await.map(Answer::Staged) }).await
        }
        Call::Swap { node, folder } => {
            match swap(world, &node, folder, Some(super::oracle::serial(&record.operation))).await {
                Ok(true) => Answer::Swapped(None),
                Ok(false) => failed("it no longer has what it unpacked"),
                Err(Lost) => Answer::Unconfirmed("the node does not answer".into()),
            }
        }
        Call::Discard { nodes } => {
            for node in nodes {
                let _ = call(world, &node, async |_, node| node.agent().staged = None).await;
            }
            done_if(true, "")
        }
        Call::Erase { node } => {
            clear_folder(world, &node).await.map_or_else(|why| failed(&why), |()| done_if(true, ""))
        }
        Call::Announce | Call::Verify(_) | Call::AwaitRuns { .. } => done_if(true, ""),
    })
}
