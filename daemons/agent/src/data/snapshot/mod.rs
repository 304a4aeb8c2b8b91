//! Taking a snapshot: the hook, the pause, and carrying the helper's calls to the master.

mod capture;
mod databases;
mod hook;
pub mod passes;
mod repository;

use anyhow::{Context, Result, bail};
use mcp_chassis::helper::Helper;
use mcp_proto::{
    internal::{
        ArchiveEnd, ArchivePiece, SnapshotInput, SnapshotOrder, archive_piece::Piece, snapshot_input::Input,
    },
    spec::{Snapshot, SnapshotMethod},
    v1::{Outcome, SnapshotConfig},
};
use tonic::Streaming;

use super::{Folder, Outlet, exclude::Excludes, helper::Work};

struct Relay<'a> {
    helper: Helper,
    answers: Streaming<SnapshotInput>,
    outlet: &'a Outlet,
}

impl Relay<'_> {
    /// Until the helper says something that is for the agent itself.
    async fn next(&mut self) -> Result<Piece> {
        loop {
            let piece = self.helper.receive::<ArchivePiece>().await?.piece.context("an empty piece")?;
            if matches!(piece, Piece::Pause(_) | Piece::End(_)) {
                return Ok(piece);
            }
            let mut is_answered = !matches!(piece, Piece::List(_) | Piece::Read(_) | Piece::Write(_));
            self.outlet.send(piece).await?;
            while !is_answered {
                let input =
                    self.answers.message().await.ok().flatten().context("the master stopped answering")?;
                self.helper.send(&input).await?;
                is_answered = matches!(input.input, Some(Input::Answer(_)));
            }
        }
    }

    async fn pause(&mut self) -> Result<()> {
        self.helper.send(&()).await?;
        match self.outlet.while_read(self.next()).await? {
            Piece::Pause(false) => Ok(()),
            _ => bail!("a message is out of place"),
        }
    }
}

impl Folder {
    async fn run_hook(&self, method: SnapshotMethod, config: &SnapshotConfig, outlet: &Outlet) -> Result<()> {
        let Some(hook) = hook::Hook::of(&self.name, method, &config.grpc_method) else { return Ok(()) };
        outlet.step("hook", Outcome::Running, "").await?;
        let done = outlet.while_read(hook.run(&self.node, &self.name, &config.component)).await;
        if let Some(hook::HookFailure { said, .. }) =
            done.as_ref().err().and_then(|error| error.downcast_ref())
        {
            outlet.send(Piece::LastWords(said.clone())).await?;
        }
        outlet.step("hook", Outcome::Ok, &done?).await
    }

    pub(super) async fn snapshot(
        &self,
        order: SnapshotOrder,
        answers: Streaming<SnapshotInput>,
        outlet: &Outlet,
    ) -> Result<ArchiveEnd> {
        let config = order.config.clone().unwrap_or_default();
        let (method, longest): (SnapshotMethod, _) =
            (config.method.parse()?, config.max_pause.parse().unwrap_or(Snapshot::MAX_PAUSE));
        Excludes::new(&config.excludes)?;
        self.run_hook(method.clone(), &config, outlet).await?;

        let mut relay =
            Relay { helper: self.begin(Work::Snapshot { pids: self.pids().await? }).await?, answers, outlet };
        relay.helper.send(&order).await?;
        let mut warning = None;
        loop {
            match (outlet.while_read(relay.next()).await?, self.service()) {
                (Piece::End(mut end), _) => {
                    end.warnings.extend(warning);
                    return relay.helper.finish().await.map(|()| end);
                }
                (_, None) => relay.pause().await?,
                (_, Some(service)) if method == SnapshotMethod::Stop => {
                    outlet.step("stop", Outcome::Running, "").await?;
                    let work = async { outlet.step("stop", Outcome::Ok, "").await.and(relay.pause().await) };
                    let ((), trouble) = service.while_stopped(work).await?;
                    warning = trouble.map(|why| format!("{} did not start again: {why}", self.name));
                }
                (_, Some(service)) => {
                    if let Some(pause) = service.while_frozen(longest, relay.pause()).await? {
                        outlet.step("freeze", Outcome::Ok, &format!("{} ms", pause.as_millis())).await?;
                    }
                }
            }
        }
    }
}
