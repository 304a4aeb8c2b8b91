//! The calls of a move that come before its target is tried. None of them changes the source's data.

use anyhow::{Context, Result, bail, ensure};
use mcp_proto::{
    Refusal,
    assignment::{Trial, TrialMode},
    names::NodeName,
    v1::{Outcome, Remedy, SnapshotInfo, Step},
};

use super::Running;
use crate::{
    agents::{images, transfer},
    model::rollout::Move,
    store::snapshots::SnapshotStore,
};

fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

impl Running<'_> {
    async fn newest_snapshot(&self) -> Result<SnapshotInfo> {
        let all = SnapshotStore::of(&self.master.config).list(Some(self.service)).await?;
        all.into_iter().next().context("its snapshots are gone")
    }

    pub(super) async fn check_move(&self, movement: &Move, target: &NodeName, trial: &Trial) -> Result<()> {
        self.report(Step::new("check", None, Outcome::Running, ""));
        let checked = self.check_target(movement, target, trial).await;
        checked.inspect_err(|_| self.report(Step::new("check", None, Outcome::Failed, "")))?;
        self.report(Step::new("check", None, Outcome::Ok, format!("{target} has room for it")));
        images::supply(self.master, target, trial, &|step| self.report(step)).await
    }

    async fn check_target(
        &self,
        Move { source, force, from_snapshot, .. }: &Move,
        target: &NodeName,
        trial: &Trial,
    ) -> Result<()> {
        let bytes = if *from_snapshot {
            self.newest_snapshot().await?.data_bytes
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
            transfer::stage_snapshot(master, &self.newest_snapshot().await?, target, progress).await?
        } else if transfer::survey(master, service, source).await?.exists {
            transfer::stage_copy(master, service, source, target, progress).await?
        } else {
            progress(Step::new("copy", None, Outcome::Warning, format!("{source} has no data folder of it")));
            return transfer::set_aside(master, service, target).await;
        };
        let swap = transfer::swap(master, service, target, folder).await?;
        ensure!(swap.swapped, "on {target}: {}", swap.error);
        Ok(())
    }
}
