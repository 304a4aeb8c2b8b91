//! Snapshots, and the data that has been set aside.

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
};

use anyhow::Context;
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use mcp_proto::{
    dial::Connection,
    names::{NodeName, ServiceName, Target, or_empty},
    v1::{
        Effect, GetRecoveryKeyRequest, ListSnapshotsRequest, Operation, OperationKind, Outcome,
        RestoreSnapshotRequest, SetAside, SetAsideList, SnapshotInfo, SnapshotName, SnapshotPiece,
        TakeSnapshotRequest, mcp_snapshot_service_client::McpSnapshotServiceClient,
    },
};
use tonic::{Response, Status};

use super::changes::Action;
use crate::{Client, Error, Result};

const PIECE_BYTES: u64 = 256 << 10;

/// By default, all of the newest snapshot, where the service or its data is.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Restoration {
    pub id: Option<String>,
    pub node: Option<NodeName>,
    /// From the top of the data folder.
    pub path: Option<String>,
}

pub fn set_aside_at(folder: &SetAside) -> Option<Timestamp> {
    TimeZone::UTC
        .to_timestamp(DateTime::strptime("%Y%m%dT%H%M%SZ", folder.name.split('.').next()?).ok()?)
        .ok()
}

impl Client {
    async fn snapshot_service(&self) -> Result<McpSnapshotServiceClient<Connection>> {
        Ok(McpSnapshotServiceClient::new(self.link().await?.0))
    }

    async fn see_through(
        &self,
        begun: std::result::Result<Response<Operation>, Status>,
        mut progress: impl FnMut(&Operation),
    ) -> Result<Operation> {
        let begun = begun.map_err(|status| self.failed(status))?.into_inner();
        progress(&begun);
        self.follow(begun.id, &mut progress).await
    }

    /// One service's or all, by service and then newest first.
    pub async fn snapshots(&self, service: Option<&ServiceName>) -> Result<Vec<SnapshotInfo>> {
        let request = ListSnapshotsRequest { service: or_empty(service) };
        let listed = self.snapshot_service().await?.list_snapshots(request).await;
        Ok(listed.map_err(|status| self.failed(status))?.into_inner().snapshots)
    }

    /// As with [`Client::perform`], an operation that failed is returned like one that succeeded.
    pub async fn take_snapshot(
        &self,
        service: &ServiceName,
        progress: impl FnMut(&Operation),
    ) -> Result<Operation> {
        let request = TakeSnapshotRequest { service: service.to_string() };
        self.see_through(self.snapshot_service().await?.take_snapshot(request).await, progress).await
    }

    pub async fn drill(&self, service: &ServiceName, progress: impl FnMut(&Operation)) -> Result<Operation> {
        let request = TakeSnapshotRequest { service: service.to_string() };
        self.see_through(self.snapshot_service().await?.drill_snapshot(request).await, progress).await
    }

    pub async fn restore_snapshot(
        &self,
        service: &ServiceName,
        Restoration { id, node, path }: Restoration,
        progress: impl FnMut(&Operation),
    ) -> Result<Operation> {
        // The master wants it only if it has no record of the service.
        let deploy = self.prepare(&Action::new(
            OperationKind::Deploy,
            Target { service: service.clone(), component: None },
        ));
        let spec = deploy.ok().and_then(|prepared| prepared.request.spec);
        let request = RestoreSnapshotRequest {
            service: service.to_string(),
            id: or_empty(id),
            node: or_empty(node),
            path: or_empty(path),
            spec,
        };
        self.see_through(self.snapshot_service().await?.restore_snapshot(request).await, progress).await
    }

    /// The snapshot that has the data as a rollback's revision last had it, and the number of that revision.
    pub async fn data_of_revision(
        &self,
        service: &ServiceName,
        revision: Option<u64>,
    ) -> Result<(u64, SnapshotInfo)> {
        let history = self.history(service).await?;
        let number = revision
            .or(history.get(1).map(|it| it.number))
            .with_context(|| format!("{service} has no revision to go back to"))?;
        let snapshot = self.snapshots(Some(service)).await?.into_iter().find(|it| it.revision == number);
        let missing = || {
            format!(
                "no snapshot has the data of revision {number} of {service}; see `mcp snapshot list {service} --json`"
            )
        };
        Ok((number, snapshot.with_context(missing)?))
    }

    /// Stops it, restores and rolls back, so that neither version runs on the other's data. Returns the operation that
    /// failed, else the last.
    pub async fn roll_back_with_data(
        &self,
        rollback: &Action,
        snapshot: &SnapshotInfo,
        mut progress: impl FnMut(&Operation),
    ) -> Result<Operation> {
        self.plan(rollback).await?;
        let (target, has_failed) = (&rollback.target, |it: &Operation| it.outcome() != Outcome::Ok);
        let stop = self.perform(&Action::new(OperationKind::Stop, target.clone()), &mut progress).await?;
        if has_failed(&stop) {
            return Ok(stop);
        }
        let restore = self
            .restore_snapshot(
                &target.service,
                Restoration { id: Some(snapshot.id.clone()), ..Restoration::default() },
                &mut progress,
            )
            .await;
        let is_untouched = match &restore {
            Ok(restore) => has_failed(restore) && restore.effect() == Effect::Unchanged,
            Err(error) => matches!(error, Error::Refused { .. }),
        };
        if is_untouched {
            self.perform(&Action::new(OperationKind::Start, target.clone()), &mut progress).await?;
        }
        match restore? {
            restore if has_failed(&restore) => Ok(restore),
            _ => self.perform(rollback, &mut progress).await,
        }
    }

    pub async fn remove_snapshot(&self, snapshot: &SnapshotInfo) -> Result<()> {
        let name = SnapshotName { service: snapshot.service.clone(), id: snapshot.id.clone() };
        self.snapshot_service()
            .await?
            .remove_snapshot(name)
            .await
            .map(drop)
            .map_err(|status| self.failed(status))
    }

    /// The file appears only once it is whole.
    pub async fn export_snapshot(&self, snapshot: &SnapshotInfo, file: &Path) -> Result<()> {
        let name = SnapshotName { service: snapshot.service.clone(), id: snapshot.id.clone() };
        let trouble = || format!("cannot write {}", file.display());
        let whole = std::path::absolute(file).with_context(trouble)?;
        let mut draft =
            tempfile::NamedTempFile::new_in(whole.parent().unwrap_or(&whole)).with_context(trouble)?;
        let exported = self.snapshot_service().await?.export_snapshot(name).await;
        let mut pieces = exported.map_err(|status| self.failed(status))?.into_inner();
        while let Some(piece) = pieces.message().await.map_err(|status| self.failed(status))? {
            draft.write_all(&piece.data).with_context(trouble)?;
        }
        draft.as_file().sync_all().with_context(trouble)?;
        Ok(draft.persist(file).map(drop).with_context(trouble)?)
    }

    pub async fn import_snapshot(&self, service: &ServiceName, file: &Path) -> Result<SnapshotInfo> {
        let source = File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
        // The master refuses an archive that is cut short.
        let rest = std::iter::from_fn(move || {
            let mut data = Vec::new();
            (&source).take(PIECE_BYTES).read_to_end(&mut data).ok().filter(|count| *count > 0)?;
            Some(SnapshotPiece { data, ..SnapshotPiece::default() })
        });
        let pieces =
            [SnapshotPiece { service: service.to_string(), data: Vec::new() }].into_iter().chain(rest);
        let imported =
            self.snapshot_service().await?.import_snapshot(futures_util::stream::iter(pieces)).await;
        Ok(imported.map_err(|status| self.failed(status))?.into_inner())
    }

    pub async fn recovery_key(&self) -> Result<String> {
        let answer = self.snapshot_service().await?.get_recovery_key(GetRecoveryKeyRequest {}).await;
        Ok(answer.map_err(|status| self.failed(status))?.into_inner().key)
    }

    pub async fn set_aside(&self, service: Option<&ServiceName>) -> Result<SetAsideList> {
        let listed = self
            .snapshot_service()
            .await?
            .list_set_aside(ListSnapshotsRequest { service: or_empty(service) })
            .await;
        Ok(listed.map_err(|status| self.failed(status))?.into_inner())
    }

    pub async fn remove_set_aside(&self, folder: SetAside) -> Result<()> {
        self.snapshot_service()
            .await?
            .remove_set_aside(folder)
            .await
            .map(drop)
            .map_err(|status| self.failed(status))
    }
}
