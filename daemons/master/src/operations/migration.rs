//! The calls of a move that come before its target is tried. None of them changes the source's data.

use std::{
    collections::BTreeSet,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use mcp_chassis::database::lock;
use mcp_proto::{
    Refusal,
    assignment::{Trial, TrialMode},
    internal::ArchivePart,
    names::NodeName,
    v1::{Outcome, Remedy, SnapshotInfo, Step},
};

use tokio::time::timeout;

use super::Running;
use crate::{
    agents::{apply, images, transfer},
    followers,
    model::{fleet::Fleet, rollout::Move},
    plan::schedules,
};

/// After this, requests fail instead of waiting.
const LONGEST_HOLD_SECONDS: u32 = 50;

/// What a move has under way on its nodes. It only shortens the outage, so a restarted master does without it.
#[derive(Default)]
pub struct Headway {
    is_precopied: AtomicBool,
    /// Public routes were taken off the edges, and must go back if the deploy fails.
    pub(super) has_withdrawn: AtomicBool,
    holding: Mutex<BTreeSet<NodeName>>,
}

fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

impl Running<'_> {
    async fn newest_snapshot(&self) -> Result<SnapshotInfo> {
        followers::gather(self.master, self.service.as_str()).await?;
        let all = self.master.snapshots.list(self.service.as_str()).await?;
        all.into_iter().next().context("its snapshots are gone")
    }

    pub(super) async fn check_move(&self, movement: &Move, target: &NodeName, trial: &Trial) -> Result<()> {
        self.report(Step::new("check", None, Outcome::Running, ""));
        let checked = self.check_target(movement, target, trial).await;
        checked.inspect_err(|_| self.report(Step::new("check", None, Outcome::Failed, "")))?;
        self.report(Step::new("check", None, Outcome::Ok, format!("{target} has room for it")));
        let (Self { master, service, headway, .. }, progress) = (self, &|step| self.report(step));
        images::supply(master, target, trial, progress).await?;
        if !movement.from_snapshot && transfer::survey(master, service, &movement.source).await?.has_data {
            headway.is_precopied.store(true, Relaxed);
            transfer::stage_copy(master, service, [&movement.source, target], ArchivePart::First, progress)
                .await?;
        }
        self.await_runs(&movement.source).await
    }

    /// If the operation then fails, the node is given the schedules again as it finishes.
    pub(super) async fn await_runs(&self, node: &NodeName) -> Result<()> {
        let Self { master, service, .. } = *self;
        let is_busy = |fleet: &Fleet| fleet.nodes.get(node).is_some_and(|it| schedules::is_busy(it, service));
        if !master.read(is_busy) {
            return Ok(());
        }
        // The node keeps its schedules during the wait, so that they go on if this master does not.
        self.until_no_run(node).await?;
        apply::set_schedules(master, node, service, None).await?;
        self.until_no_run(node).await
    }

    async fn until_no_run(&self, node: &NodeName) -> Result<()> {
        let Self { master, service, .. } = *self;
        let has_runs =
            |fleet: &Fleet| fleet.nodes.get(node).is_some_and(|it| schedules::has_runs(it, service));
        if master.read(has_runs) {
            self.report(Step::new("wait", None, Outcome::Running, format!("for a run on {node} to end")));
            let ended = timeout(
                master.config.timeouts.deploy.0,
                master.wait_for(|fleet| (!has_runs(fleet)).then_some(())),
            );
            ended
                .await
                .ok()
                .with_context(|| format!("a run is still under way on {node}; try again when it ends"))?;
            self.report(Step::new("wait", None, Outcome::Ok, "the run has ended"));
        }
        Ok(())
    }

    /// At the edges, from before the source stops. An edge that can't be told fails them instead.
    pub(super) async fn hold_requests(&self) {
        let edges = self.edges();
        self.hold_at(&edges, LONGEST_HOLD_SECONDS).await;
        *lock(&self.headway.holding) = edges;
    }

    /// An earlier leader may have begun the hold, so every edge of a move is told.
    pub(super) async fn let_requests_go(&self) {
        if self.record.rollout().is_some_and(|it| it.movement.is_some()) {
            let mut edges = self.edges();
            edges.append(&mut lock(&self.headway.holding));
            self.hold_at(&edges, 0).await;
        }
    }

    fn edges(&self) -> BTreeSet<NodeName> {
        self.master.read(|fleet| fleet.published(self.service)).edges().into_iter().cloned().collect()
    }

    async fn hold_at(&self, edges: &BTreeSet<NodeName>, seconds: u32) {
        join_all(edges.iter().map(|edge| transfer::hold_requests(self.master, self.service, edge, seconds)))
            .await;
    }

    /// Of a move that ended between its two copies.
    pub(super) async fn discard_precopy(&self) {
        let rollout = self.record.rollout().filter(|_| self.headway.is_precopied.load(Relaxed));
        let nodes = rollout
            .iter()
            .flat_map(|it| it.movement.iter().map(|it| &it.source).chain(it.trials().map(|(node, _)| node)));
        join_all(Vec::from_iter(nodes.map(|node| transfer::discard(self.master, self.service, node)))).await;
    }

    async fn check_target(
        &self,
        Move { source, force, from_snapshot, .. }: &Move,
        target: &NodeName,
        trial: &Trial,
    ) -> Result<()> {
        let bytes = if *from_snapshot {
            // Its files may be sparse, so only unpacking tells whether there is room.
            self.newest_snapshot().await.map(|_| 0)?
        } else {
            let here = transfer::survey(self.master, self.service, source).await?;
            ensure!(here.immovable.is_empty(), "on {source}: {}", here.immovable);
            here.bytes
        };
        let there = transfer::survey(self.master, self.service, target).await?;
        ensure!(there.immovable.is_empty(), "on {target}: {}", there.immovable);
        if there.has_files && !force {
            let problem = format!("{target} already has data in {}; move that away", there.path);
            // A deploy has no option to force it.
            bail!(match trial.mode {
                TrialMode::Exact => Refusal::unmet(problem + ", or let `mcp migrate --force` set it aside")
                    .with(Remedy::Force),
                _ => Refusal::unmet(problem + " first"),
            });
        }
        ensure!(
            bytes <= there.free_bytes,
            "its data needs {}, and {target} has {} free",
            mebibytes(bytes),
            mebibytes(there.free_bytes)
        );
        Ok(())
    }

    /// Whatever the target has is set aside: the check has allowed that, or it is this move's own first try.
    pub(super) async fn copy(
        &self,
        Move { source, from_snapshot, .. }: &Move,
        target: &NodeName,
    ) -> Result<()> {
        let (Self { master, service, .. }, progress) = (self, &|step| self.report(step));
        let folder = if *from_snapshot {
            transfer::stage_snapshot(master, &self.newest_snapshot().await?, "", target, progress).await?.id
        } else if transfer::survey(master, service, source).await?.exists {
            let copy = |part| transfer::stage_copy(master, service, [source, target], part, progress);
            let rest = if self.headway.is_precopied.load(Relaxed) {
                copy(ArchivePart::Rest).await.ok()
            } else {
                None
            };
            match rest {
                Some(folder) => folder,
                // An agent that has restarted no longer has the first part.
                None => copy(ArchivePart::Whole).await?,
            }
        } else {
            progress(Step::new("copy", None, Outcome::Warning, format!("{source} has no data folder of it")));
            return transfer::set_aside(master, service, target).await;
        };
        let swap = transfer::swap(master, service, target, folder, "").await?;
        self.headway.is_precopied.store(false, Relaxed);
        ensure!(swap.swapped, "on {target}: {}", swap.error);
        Ok(())
    }
}
