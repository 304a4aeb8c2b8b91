//! Beginning a snapshot, a drill or a restore, and their calls.

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    names::{NodeName, ServiceName},
    v1::{Operation, OperationKind, Outcome, SnapshotInfo, Step},
};
use tokio::time::timeout;
use tracing::warn;

use super::{
    Running,
    upkeep::{self, Occasion},
};
use crate::{
    agents::{self, transfer},
    followers,
    model::{backup::Drill, fleet::Fleet, operation::Work},
    plan::{
        data::{self, Wish},
        machine::Answer,
        upkeep::may_have_lost_data,
    },
    state::Master,
    store::snapshots::catalog::{Catalog, Label},
};

pub async fn begin(master: &Master, service: &ServiceName, caller: &str) -> Result<Operation, Refusal> {
    upkeep::catch_up_with_nodes(master, service).await;
    master.commit(|fleet| data::begin_snapshot(fleet, service, caller, Timestamp::now())).await
}

pub async fn begin_drill(master: &Master, service: &ServiceName, caller: &str) -> Result<Operation, Refusal> {
    upkeep::catch_up_with_nodes(master, service).await;
    master.read(|fleet| data::begin_drill(fleet, service, caller, Timestamp::now()))?;
    find(master, service, "").await?;
    master.commit(|fleet| data::begin_drill(fleet, service, caller, Timestamp::now())).await
}

/// An empty `id` is the newest.
pub async fn find(master: &Master, service: &ServiceName, id: &str) -> Result<SnapshotInfo, Refusal> {
    // A follower that fails may hold a newer snapshot, but a named one is the same wherever it is.
    if let Err(error) = followers::gather(master, service.as_str()).await
        && id.is_empty()
    {
        return Err(Refusal::unmet(format!("{error:#}")));
    }
    let all = master.snapshots.list(service.as_str()).await.map_err(Refusal::internal)?;
    all.into_iter().find(|it| id.is_empty() || it.id == id).ok_or_else(|| {
        let which = if id.is_empty() { String::new() } else { format!(" {id:?}") };
        Refusal::not_found(format!("{service} has no snapshot{which}; see `mcp snapshot list`"))
    })
}

pub async fn begin_restore(
    master: &Master,
    service: &ServiceName,
    wish: Wish,
    caller: &str,
) -> Result<Operation, Refusal> {
    let snapshot = find(master, service, &wish.snapshot).await?.id;
    upkeep::catch_up_with_nodes(master, service).await;
    master
        .commit(|fleet| {
            data::begin_restore(fleet, service, Wish { snapshot, ..wish }, caller, Timestamp::now())
        })
        .await
}

/// Changes the repository's catalog, and brings the fleet's view of it up to date.
pub async fn note(master: &Master, name: &str, change: impl Fn(&mut Catalog)) {
    let Ok(service) = name.parse::<ServiceName>() else { return };
    let (store, unreadable) =
        (&master.snapshots, |error| warn!(name, error = format!("{error:#}"), "cannot read its snapshots"));
    // The change shows even if the catalog can't be read or written.
    let mut catalog = store.update(name, &change).await.map_err(unreadable).unwrap_or_default();
    change(&mut catalog);
    let newest = store.list(name).await.ok().and_then(|all| all.first()?.created_at.parse().ok());
    master.observe(|fleet| fleet.note_backup(service, newest, catalog.summary()));
}

impl Running<'_> {
    /// Only a standstill is timed, since a folder of any size has to get through.
    async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Self { master, service, .. } = self;
        let limit = master.config.timeouts.snapshot;
        let headway = |fleet: &Fleet| {
            let steps = fleet.running_operation(service).into_iter().flat_map(|it| &it.operation.steps);
            Vec::from_iter(steps.map(|step| (step.outcome, step.bytes_done)))
        };
        let standstill = async {
            let mut last = master.read(headway);
            while let Ok(next) =
                timeout(limit.0, master.wait_for(|fleet| Some(headway(fleet)).filter(|it| *it != last))).await
            {
                last = next;
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = standstill => bail!(
                "it made no progress for {limit}; raise [timeouts] snapshot in the master's configuration"
            ),
        }
    }

    /// Returns the snapshot's id. A snapshot has its operation's starting time, by which a restarted master finds it.
    pub(super) async fn archive(&self, node: &NodeName) -> Result<String> {
        let (Self { master, service, .. }, operation) = (self, &self.record.operation);
        let taken = self.take(node).await;
        let is_cancelled =
            master.read(|fleet| fleet.running_operation(service).is_some_and(|it| it.abort.is_some()));
        let failure = taken.as_ref().err().map(|error| format!("{error:#}"));
        if !(is_cancelled && failure.is_some()) {
            note(master, service.as_str(), |catalog| catalog.failure.clone_from(&failure)).await;
        }
        if matches!(taken, Ok(Some(_)))
            && let Some(warning) = followers::secure(master, service.as_str()).await
        {
            self.report(Step::new("copy", None, Outcome::Warning, warning));
        }
        master.snapshots.untidy.add(service.as_str());
        match (taken?, operation.kind()) {
            (Some(id), OperationKind::Snapshot) => Ok(id),
            (None, OperationKind::Snapshot) => {
                Err(anyhow!("its data folder on {node} is empty, so there is nothing to keep"))
            }
            (id, _) => {
                id.into_iter().for_each(|id| self.report(Step::new("snapshot", None, Outcome::Ok, id)));
                Ok(String::new())
            }
        }
    }

    /// `None` if the folder is empty and always has been.
    async fn take(&self, node: &NodeName) -> Result<Option<String>> {
        let (Self { master, service, .. }, started_at) = (self, &self.record.operation.started_at);
        let (store, name, progress) = (&master.snapshots, service.as_str(), |step| self.report(step));
        // A follower that fails must not stop a snapshot, and its copy is merged in later.
        let _ = followers::gather(master, name).await;
        let earlier = store.list(name).await?;
        if let Some(own) = earlier.iter().find(|it| it.created_at == *started_at) {
            return Ok(Some(own.id.clone()));
        }
        let record =
            master.read(|fleet| fleet.services.get(*service).cloned()).context("it has been forgotten")?;
        let storing = async {
            let survey = transfer::survey(master, service, node).await?;
            if !survey.exists || !survey.has_data && record.spec.snapshot.method.has_no_hook() {
                return Ok(None);
            }
            let shared = store.begin_adding(name).await?;
            Ok(Some((
                agents::snapshot::store(master, service, node, (&*record.spec.snapshot).into(), &progress)
                    .await?,
                shared,
            )))
        };
        let stored = self.unless_aborted(self.in_time(storing)).await?;
        // Snapshots of nothing would in time push out those of something.
        let Some(((stored, warnings), _shared)) = stored else {
            let was_empty = earlier.is_empty() || self.record.operation.kind() != OperationKind::Snapshot;
            ensure!(
                was_empty,
                "its data folder on {node} is empty, so there is nothing to keep, though there once was"
            );
            return Ok(None);
        };
        // A command may hold a password, and viewers can list snapshots.
        let method = record.spec.snapshot.method.to_string().split(':').next().unwrap_or_default().into();
        let (created_at, node, revision) = (started_at.parse()?, node.to_string(), record.revision);
        let kept = store
            .commit(name, stored, Label { created_at, node, method, revision, warnings, ..Label::default() })
            .await?;
        if let Err(error) = store.apply_retention(name).await {
            self.report(Step::new(
                "retention",
                None,
                Outcome::Warning,
                format!("older snapshots could not be deleted: {error:#}"),
            ));
        }
        Ok(Some(kept.id))
    }

    pub(super) async fn drill(&self, node: &NodeName) -> Result<String> {
        let (Self { master, service, .. }, progress) = (self, |step| self.report(step));
        let drill = async {
            let snapshot = find(master, service, "").await?;
            let folder = transfer::stage_snapshot(master, &snapshot, "", node, &progress).await?;
            progress(Step::new("health", None, Outcome::Running, ""));
            let result = transfer::drill(master, node, folder).await?;
            master.observe(|fleet| fleet.record_last_lines(service, &result.last_lines.join("\n")));
            ensure!(result.error.is_empty(), "on the snapshot {}: {}", snapshot.id, result.error);
            progress(Step::new("health", None, Outcome::Ok, result.healthy.join(", ")));
            Ok(snapshot.id)
        };
        let outcome = self.unless_aborted(async { Ok(self.in_time(drill).await) }).await?;
        let (tried_at, failure) =
            (Timestamp::now(), outcome.as_ref().err().map(|error| format!("{error:#}")));
        let record = |catalog: &mut Catalog| {
            let passed_at = if failure.is_none() {
                Some(tried_at)
            } else {
                catalog.drill.as_ref().and_then(|it| it.passed_at)
            };
            catalog.drill = Some(Drill { tried_at, failure: failure.clone(), passed_at });
        };
        note(master, service.as_str(), record).await;
        outcome
    }

    fn report_on(&self, node: &NodeName, step: Step) {
        let is_spread = self.record.operation.nodes.len() > 1;
        self.report(Step { node: if is_spread { node.to_string() } else { String::new() }, ..step });
    }

    fn restored_path(&self) -> &str {
        if let Work::Restore(restore) = &self.record.work { &restore.path } else { "" }
    }

    pub(super) async fn stage(&self, node: &NodeName, snapshot: &str) -> Result<u64> {
        let (snapshot, progress) =
            (find(self.master, self.service, snapshot).await?, |step| self.report_on(node, step));
        Ok(self
            .in_time(transfer::stage_snapshot(self.master, &snapshot, self.restored_path(), node, &progress))
            .await?
            .id)
    }

    pub(super) async fn swap(&self, node: &NodeName, folder: u64) -> Answer {
        let report = |outcome, detail: String| self.report_on(node, Step::new("swap", None, outcome, detail));
        report(Outcome::Running, String::new());
        match self
            .in_time(transfer::swap(self.master, self.service, node, folder, self.restored_path()))
            .await
        {
            Ok(swap) if swap.swapped => {
                let old = Some(swap.old_path).filter(|path| !path.is_empty());
                report(Outcome::Ok, old.map(|path| format!("the old data is in {path}")).unwrap_or_default());
                // A node that had lost the data has not been sent the service.
                if self.master.read(|fleet| may_have_lost_data(fleet, self.service, node)) {
                    let sent = upkeep::settle(self.master, self.service, node, Occasion::OwnOperation).await;
                    if sent.is_ok() {
                        self.report_on(
                            node,
                            Step::new("start", None, Outcome::Ok, "`mcp ps` shows its health"),
                        );
                    }
                    return Answer::Swapped(sent.err().map(|error| format!("{error:#}")));
                }
                if swap.error.is_empty() {
                    let (outcome, detail) = match swap.is_active {
                        Some(true) => (Outcome::Ok, "it is up, and healthy"),
                        Some(false) => (Outcome::Ok, "it is not running, and was not started"),
                        None => (Outcome::Warning, "how it came up is not known; see `mcp ps`"),
                    };
                    self.report_on(node, Step::new("health", None, outcome, detail));
                }
                Answer::Swapped(Some(swap.error).filter(|why| !why.is_empty()))
            }
            Ok(swap) => {
                report(Outcome::Failed, String::new());
                Answer::Failed(Refusal::unmet(format!("on {node}: {}", swap.error)))
            }
            Err(error) => Answer::Unconfirmed(format!("{error:#}")),
        }
    }
}
