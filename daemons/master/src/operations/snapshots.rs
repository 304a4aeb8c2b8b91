//! Beginning a snapshot or a restore, and their calls.

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    names::{NodeName, ServiceName},
    v1::{self, Operation, Outcome, SnapshotInfo, Step},
};
use tokio::time::timeout;

use super::{Running, upkeep};
use crate::{
    agents::transfer::{self, Archive, Next},
    plan::{data, machine::Answer},
    state::Master,
    store::snapshots::{Draft, SnapshotStore},
};

pub async fn begin(master: &Master, service: &ServiceName, caller: &str) -> Result<Operation, Refusal> {
    upkeep::catch_up_with_nodes(master, service).await;
    master.commit(|fleet| data::begin_snapshot(fleet, service, caller, Timestamp::now())).await
}

/// An empty `id` is the newest.
async fn find(master: &Master, service: &ServiceName, id: &str) -> Result<SnapshotInfo, Refusal> {
    let all = SnapshotStore::of(&master.config).list(Some(service)).await.map_err(Refusal::internal)?;
    all.into_iter().find(|it| id.is_empty() || it.id == id).ok_or_else(|| {
        let which = if id.is_empty() { String::new() } else { format!(" {id:?}") };
        Refusal::not_found(format!("{service} has no snapshot{which}; see `mcp snapshot list`"))
    })
}

pub async fn begin_restore(
    master: &Master,
    service: &ServiceName,
    id: &str,
    caller: &str,
) -> Result<Operation, Refusal> {
    let snapshot = find(master, service, id).await?;
    upkeep::catch_up_with_nodes(master, service).await;
    master.commit(|fleet| data::begin_restore(fleet, service, snapshot.id, caller, Timestamp::now())).await
}

pub fn note_newest(master: &Master, snapshot: &SnapshotInfo) {
    if let (Ok(service), Ok(time)) = (snapshot.service.parse(), snapshot.created_at.parse()) {
        master.observe(|fleet| fleet.note_snapshot(service, time));
    }
}

impl Running<'_> {
    async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.master.config.timeouts.snapshot;
        let late =
            |_| anyhow!("it took over {limit}; raise [timeouts] snapshot in the master's configuration");
        timeout(limit.0, work).await.map_err(late)?
    }

    /// Returns the snapshot's id. A snapshot has its operation's starting time, by which a restarted master finds it.
    pub(super) async fn archive(&self, node: &NodeName) -> Result<String> {
        let store = SnapshotStore::of(&self.master.config);
        let mut earlier = store.list(Some(self.service)).await?.into_iter();
        if let Some(own) = earlier.find(|it| it.created_at == self.record.operation.started_at) {
            return Ok(own.id);
        }
        let (draft, info) = self.unless_aborted(self.in_time(self.draft(&store, node))).await?;
        let kept = draft.keep(info).await?;
        note_newest(self.master, &kept);
        if let Err(error) = store.prune(self.service).await {
            let warning = format!("older snapshots could not be deleted: {error:#}");
            self.report(Step::new("retention", None, Outcome::Warning, warning));
        }
        Ok(kept.id)
    }

    async fn draft(&self, store: &SnapshotStore, node: &NodeName) -> Result<(Draft, SnapshotInfo)> {
        let Self { master, service, .. } = *self;
        let record =
            master.read(|fleet| fleet.services.get(service).cloned()).context("it has been forgotten")?;
        let config = v1::SnapshotConfig::from(&record.spec.snapshot);
        // A command may hold a password, and viewers can list snapshots.
        let method = config.method.split(':').next().unwrap_or_default().into();
        let (mut draft, progress) = (store.draft().await?, |step| self.report(step));
        let mut archive = Archive::open(master, service, node, Some(config), "archive", &progress).await?;
        let end = loop {
            let next = archive.next().await;
            let keep_last_words =
                |_: &_| master.observe(|fleet| fleet.record_last_lines(service, &archive.last_words));
            match next.inspect_err(keep_last_words)? {
                Next::Data(data) => draft = draft.append(data).await?,
                Next::End(end) => break end,
            }
        };
        // Snapshots of nothing would in time push out those of something.
        ensure!(
            end.data_bytes > 0 || transfer::survey(master, service, node).await?.has_data,
            "its data folder on {node} is empty, so there is nothing to keep"
        );
        archive.conclude(&end);
        let info = SnapshotInfo {
            service: service.to_string(),
            created_at: self.record.operation.started_at.clone(),
            node: node.to_string(),
            method,
            revision: record.revision,
            data_bytes: end.data_bytes,
            sha256: end.sha256,
            warnings: end.warnings,
            ..SnapshotInfo::default()
        };
        Ok((draft, info))
    }

    fn report_on(&self, node: &NodeName, step: Step) {
        let is_spread = self.record.operation.nodes.len() > 1;
        self.report(Step { node: if is_spread { node.to_string() } else { String::new() }, ..step });
    }

    pub(super) async fn stage(&self, node: &NodeName, snapshot: &str) -> Result<u64> {
        let snapshot = find(self.master, self.service, snapshot).await?;
        self.in_time(async {
            if self.record.operation.nodes.first().is_some_and(|first| first == node.as_str()) {
                self.report(Step::new("verify", None, Outcome::Running, ""));
                SnapshotStore::of(&self.master.config).verify(&snapshot).await?;
                self.report(Step::new("verify", None, Outcome::Ok, ""));
            }
            transfer::stage_snapshot(self.master, &snapshot, node, &|step| self.report_on(node, step)).await
        })
        .await
    }

    pub(super) async fn swap(&self, node: &NodeName, folder: u64) -> Answer {
        let report = |outcome, detail: String| self.report_on(node, Step::new("swap", None, outcome, detail));
        report(Outcome::Running, String::new());
        match self.in_time(transfer::swap(self.master, self.service, node, folder)).await {
            Ok(swap) if swap.swapped => {
                let old = Some(swap.old_path).filter(|path| !path.is_empty());
                report(Outcome::Ok, old.map(|path| format!("the old data is in {path}")).unwrap_or_default());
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
