//! Running operations. [`plan::machine`] decides each step; this makes the calls that it asks for, and stores the
//! outcome. An operation is begun by being stored, so it outlives its client, and a restarted master takes it up.

pub mod history;
mod mcns;
mod migration;
mod publish;
pub mod purge;
pub mod requests;
pub mod resync;
mod rollout;
pub mod snapshots;
pub mod upkeep;
mod verify;

use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    names::ServiceName,
    v1::{Operation, Step},
};
use tracing::info;

use crate::{
    agents::{pool, transfer},
    model::{
        fleet::Fleet,
        operation::{OperationRecord, Subject},
        records::Write,
    },
    plan::machine::{self, Answer, Call},
    state::Master,
};

/// A service's operation, for as long as one call takes.
struct Running<'a> {
    master: &'a Master,
    service: &'a ServiceName,
    /// As it was when the call was decided.
    record: OperationRecord,
    headway: &'a migration::Headway,
}

impl Running<'_> {
    fn report(&self, step: Step) {
        self.master.observe(|fleet| fleet.record_step(self.service, step));
    }

    async fn aborted(&self) -> String {
        self.master.wait_for(|fleet| fleet.running_operation(self.service)?.abort.clone()).await
    }

    /// For work that changes nothing if it is dropped.
    async fn unless_aborted<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        tokio::select! {
            biased;
            why = self.aborted() => Err(anyhow::anyhow!(why)),
            outcome = work => outcome,
        }
    }

    async fn make(&self, call: Call) -> Option<Answer> {
        let Self { master, service, .. } = *self;
        let done =
            |outcome: anyhow::Result<()>| outcome.map_or_else(failed, |()| Answer::Done(String::new()));
        Some(match call {
            Call::Proceed | Call::Wait => return None,
            Call::CheckMove { movement, target, trial } => {
                done(self.unless_aborted(self.check_move(&movement, &target, &trial)).await)
            }
            Call::Copy { movement, target } => done(self.unless_aborted(self.copy(&movement, &target)).await),
            Call::Apply { node, order, purpose } => Answer::Applied(self.apply(&node, &order, purpose).await),
            Call::AwaitRuns { node } => done(self.unless_aborted(self.await_runs(&node)).await),
            Call::Verify(length) => done(self.verify(length).await),
            Call::Finish { publishes, nodes } => {
                self.finish(publishes, &nodes).await;
                done(Ok(()))
            }
            Call::Archive { node } => self.archive(&node).await.map_or_else(failed, Answer::Done),
            Call::Drill { node } => self.drill(&node).await.map_or_else(failed, Answer::Done),
            Call::Stage { node, snapshot } => {
                self.unless_aborted(self.stage(&node, &snapshot)).await.map_or_else(failed, Answer::Staged)
            }
            Call::Swap { node, folder } => self.swap(&node, folder).await,
            Call::Discard { nodes } => {
                futures_util::future::join_all(
                    nodes.iter().map(|node| transfer::discard(master, service, node)),
                )
                .await;
                done(Ok(()))
            }
            Call::Erase { node } => done(transfer::erase(master, service, &node).await),
            Call::Announce if resync::announce(master, service).await => done(Ok(())),
            Call::Announce => Answer::Unconfirmed("a node did not answer".into()),
        })
    }
}

fn failed(error: anyhow::Error) -> Answer {
    Answer::Failed(error.downcast_ref().cloned().unwrap_or_else(|| Refusal::unmet(format!("{error:#}"))))
}

/// Takes the operation to its end.
pub async fn drive(master: &Master, id: u64, subject: &Subject) {
    match subject {
        Subject::Service(service) => pool::until_tried_for(master, service).await,
        Subject::Node(_) => pool::until_all_tried(master).await,
    }
    let headway = &migration::Headway::default();
    loop {
        let due = |fleet: &Fleet| match fleet.running(subject).filter(|it| it.operation.id == id) {
            Some(record) => Some(machine::next(fleet, record))
                .filter(|it| *it != Call::Wait)
                .map(|call| Some((record.clone(), call))),
            None => Some(None),
        };
        let Some((record, call)) = master.wait_for(due).await else { return };
        let answer = match subject {
            Subject::Service(service) => Running { master, service, record, headway }.make(call).await,
            Subject::Node(_) => None,
        };
        let advance = |fleet: &Fleet| {
            // With no call made, the fleet may have changed so that one is due.
            let record = fleet
                .running(subject)
                .filter(|it| answer.is_some() || machine::next(fleet, it) == Call::Proceed);
            let writes = record
                .map(|record| machine::advance(fleet, record, answer, Timestamp::now()))
                .unwrap_or_default();
            log_end(&writes);
            Ok(((), writes))
        };
        let instead = |fleet: &Fleet, writes, why: &str| {
            fleet
                .running(subject)
                .map(|record| machine::without_store(record, writes, why))
                .unwrap_or_default()
        };
        if master.commit_or_defer(advance, instead).await.is_err() {
            return std::future::pending().await;
        }
    }
}

fn log_end(writes: &[Write]) {
    if let Some(Write::Operation(record)) = writes.first()
        && let operation @ Operation { id, caller, node, error, .. } = &record.operation
        && !operation.is_running()
    {
        let (kind, effect) = (operation.kind(), operation.effect());
        info!(id, %kind, target = operation.target(), caller, node, %effect, error, "operation finished");
    }
}

/// Waits for the operation to end. `show` is given each state of it on the way, until it returns false.
pub async fn follow<F: Future<Output = bool>>(
    master: &Master,
    id: u64,
    show: impl Fn(Operation) -> F,
) -> Result<Operation, Refusal> {
    let mut shown = master.read(|fleet| fleet.operation(id).cloned());
    while let Some(operation) = shown {
        if !operation.is_running() || !show(operation.clone()).await {
            return Ok(operation);
        }
        shown = master
            .wait_for(|fleet| {
                Some(fleet.operation(id)).filter(|now| *now != Some(&operation)).map(|now| now.cloned())
            })
            .await;
    }
    let stored = master.database().operation(id).await.map_err(Refusal::internal)?;
    stored.ok_or_else(|| Refusal::not_found(format!("there is no operation {id}")))
}
