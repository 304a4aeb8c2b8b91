//! The part of a move that comes before its target is tried: checking, stopping the source, and copying.
//!
//! Nothing here changes the source's data, so any failure leaves a service that can run where it was. Each
//! stage is stored before its first effect and can be done twice, which is how a restarted master goes on.

use anyhow::{Context, Result, anyhow, ensure};
use mcp_proto::{
    ADVISES_FORCE,
    assignment::{Order, Trial, TrialMode},
    dial,
    internal::DataRequest,
    names::{NodeName, ServiceName},
    v1::{Outcome, Step},
};

use super::{
    persist, rollout,
    snapshots::{self, Progress},
};
use crate::{
    agents::images,
    model::{
        records::Write,
        rollout::{Move, Stage, TaskState},
    },
    operations,
    state::Master,
};

struct Migration<'a> {
    master: &'a Master,
    service: &'a ServiceName,
    target: &'a NodeName,
    trial: &'a Trial,
    /// As it was when this master took it up.
    movement: &'a Move,
    progress: Progress<'a>,
}

/// Does nothing for an operation that moves no data. A failure is stored in the rollout.
pub async fn carry_data(master: &Master, service: &ServiceName) {
    let Some(record) = operations::current(master, service).filter(|it| it.rollout.error.is_none()) else {
        return;
    };
    let Some((movement, (target, trial))) =
        record.rollout.movement.as_ref().zip(record.rollout.trials().next())
    else {
        return;
    };
    let progress = |step| master.observe(|fleet| fleet.record_step(service, step));
    let Err(error) = Migration { master, service, target, trial, movement, progress: &progress }.run().await
    else {
        return;
    };
    persist(master, service, |_, record| {
        let mut record = record.clone();
        record.rollout.error = Some(format!("{error:#}"));
        vec![Write::Operation(Box::new(record))]
    })
    .await;
}

pub async fn set_aside(master: &Master, node: &NodeName, service: &ServiceName) -> Result<()> {
    let done = snapshots::data(master, node)?.set_aside(DataRequest { service: service.to_string() }).await;
    done.map(drop).map_err(|status| anyhow!(dial::describe(&status)))
}

fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

impl Migration<'_> {
    async fn run(&self) -> Result<()> {
        let began = self.movement.stage;
        if began == Stage::Checking {
            self.unless_cancelled(self.step("check", self.check())).await?;
            self.unless_cancelled(images::images(self.master, self.target, self.trial, self.progress))
                .await?;
            self.enter(Stage::Stopping).await;
        }
        if began <= Stage::Stopping {
            self.stop_source().await?;
            self.enter(Stage::Copying).await;
        }
        if began <= Stage::Copying {
            // What the target has after a restart is this move's own first try.
            self.unless_cancelled(self.copy(self.movement.force || began == Stage::Copying)).await?;
            self.enter(Stage::Starting).await;
        }
        Ok(())
    }

    async fn unless_cancelled(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            biased;
            () = operations::until_cancelled(self.master, self.service) => Err(anyhow!("it was cancelled")),
            outcome = work => outcome,
        }
    }

    async fn step(&self, name: &str, work: impl Future<Output = Result<String>>) -> Result<()> {
        (self.progress)(Step::new(name, None, Outcome::Running, ""));
        let outcome = work.await;
        (self.progress)(match &outcome {
            Ok(achieved) => Step::new(name, None, Outcome::Ok, achieved),
            Err(_) => Step::new(name, None, Outcome::Failed, ""),
        });
        outcome.map(drop)
    }

    /// The source's stop is stored with its stage, so that no restart of anything starts it again meanwhile.
    async fn enter(&self, stage: Stage) {
        persist(self.master, self.service, |fleet, record| {
            let (mut record, source) = (record.clone(), &self.movement.source);
            record.rollout.movement.iter_mut().for_each(|movement| movement.stage = stage);
            let stopping = fleet
                .services
                .get(self.service)
                .filter(|_| stage == Stage::Stopping && !self.movement.from_snapshot);
            let stopped = stopping.cloned().and_then(|mut stored| {
                let placement = stored.placements.get_mut(source)?;
                placement.stopped =
                    placement.spec.as_ref()?.components.iter().map(|it| it.name.clone()).collect();
                placement.generation =
                    placement.generation.max(fleet.nodes.get(source)?.generation_of(self.service)) + 1;
                Some(Write::Service(stored))
            });
            stopped.into_iter().chain([Write::Operation(Box::new(record))]).collect()
        })
        .await;
    }

    async fn newest_snapshot(&self) -> Result<mcp_proto::v1::SnapshotInfo> {
        snapshots::newest(self.master, self.service).await?.context("its snapshots are gone")
    }

    async fn check(&self) -> Result<String> {
        let (Move { source, force, from_snapshot, .. }, target) = (self.movement, self.target);
        let bytes = if *from_snapshot {
            self.newest_snapshot().await?.data_bytes
        } else {
            let here = snapshots::survey(self.master, self.service, source).await?;
            ensure!(here.immovable.is_empty(), "on {source}: {}", here.immovable);
            here.bytes
        };
        let there = snapshots::survey(self.master, self.service, target).await?;
        ensure!(there.immovable.is_empty(), "on {target}: {}", there.immovable);
        ensure!(
            *force || !there.has_files,
            "{target} already has data in {}; move that away{}",
            there.path,
            if self.trial.mode == TrialMode::Exact {
                format!(", or {ADVISES_FORCE}")
            } else {
                " first".into()
            }
        );
        ensure!(
            bytes <= there.free_bytes,
            "its data needs {}, and {target} has {} free",
            mebibytes(bytes),
            mebibytes(there.free_bytes)
        );
        Ok(format!("{target} has room for it"))
    }

    async fn stop_source(&self) -> Result<()> {
        let source = &self.movement.source;
        let placement = self.master.read(|fleet| fleet.placement(self.service, source).cloned());
        let Some(stopped) = placement.filter(|_| !self.movement.from_snapshot) else { return Ok(()) };
        self.step("stop", async {
            let ending = rollout::give(self.master, source, &Order::Settled(stopped), 0, |_| {}).await;
            ensure!(ending.state == TaskState::Done, "cannot stop it on {source}: {}", ending.error);
            Ok(format!("on {source}"))
        })
        .await
    }

    async fn copy(&self, sets_aside: bool) -> Result<()> {
        let Self { master, service, target, movement, progress, .. } = *self;
        if movement.from_snapshot {
            return snapshots::unpack_snapshot(
                master,
                &self.newest_snapshot().await?,
                target,
                sets_aside,
                progress,
            )
            .await;
        }
        if !snapshots::survey(master, service, &movement.source).await?.exists {
            let detail = format!("{} has no data folder of it", movement.source);
            progress(Step::new("copy", None, Outcome::Warning, detail));
            return if sets_aside { set_aside(master, target, service).await } else { Ok(()) };
        }
        snapshots::copy(master, service, &movement.source, target, sets_aside, progress).await
    }
}
