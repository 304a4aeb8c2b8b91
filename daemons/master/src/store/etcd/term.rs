//! One master's time as the leader. Each of its writes holds only if the leader's key is still the one that it made.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow, ensure};
use mcp_chassis::token::Epoch;
use mcp_proto::store::LogEntry;
use prost::Message;
use tokio::time::sleep;
use tracing::warn;

use super::{
    Error, Etcd, Lease,
    layout::{Control, FOLDED, LEADER, VERSION, batches, in_parts},
    wire::{Compare, Op, Span},
};
use crate::{
    model::records::Write,
    store::{
        CommitError, Store, Version,
        sqlite::{Sqlite, Standing},
    },
};

/// Always as many, so that a fold's write that arrives late is one that the next try makes too.
const FOLD_ENTRIES: i64 = 256;
/// A follower that is further behind than the log goes loads every row.
const KEPT_ENTRIES: i64 = 64;
const AGAIN_AFTER: Duration = Duration::from_millis(50);

pub struct Term {
    pub etcd: Etcd,
    pub epoch: Epoch,
    pub lease: Arc<Lease>,
    pub database: Arc<Sqlite>,
}

impl Term {
    fn fence(&self) -> Compare {
        Compare::created_at(self.etcd.control_key(LEADER), self.epoch.term.cast_signed())
    }

    /// Tries until etcd answers. `Ok(false)` may follow an earlier try that was carried out.
    async fn insist(&self, conditions: &[Compare], ops: &[Op]) -> Result<bool, CommitError> {
        let mut is_in_doubt = false;
        while self.lease.is_held() {
            match self.etcd.client.txn(conditions, ops).await {
                Ok(holds) => return Ok(holds),
                Err(refusal @ Error::Refused(_)) if !is_in_doubt => {
                    return Err(CommitError::Failed(refusal.into()));
                }
                // The earlier try may yet arrive, so this term can't give its version to another commit.
                Err(Error::Refused(_)) => break,
                Err(_) => is_in_doubt = true,
            }
            sleep(AGAIN_AFTER).await;
        }
        Err(CommitError::Conflict)
    }

    async fn append(&self, version: i64, entry: &[u8]) -> Result<(), CommitError> {
        let (etcd, lineage) = (&self.etcd, self.epoch.lineage);
        let mut all = batches(in_parts(&etcd.log_key(lineage, version), entry));
        let mut last = all.pop().unwrap_or_default();
        last.push(Op::put(etcd.control_key(VERSION), version.to_string()));
        let conditions = [self.fence(), Compare::holds(etcd.control_key(VERSION), version - 1)];
        for ops in all {
            self.insist(&conditions, &ops).await?.then_some(()).ok_or(CommitError::Conflict)?;
        }
        if self.insist(&conditions, &last).await? {
            return Ok(());
        }
        // An answer may have been lost, so the commit is looked up.
        let is_stored = async || {
            let control = etcd.control().await?;
            let found = etcd.values(etcd.log_span(lineage, version - 1, version), control.revision).await?;
            anyhow::Ok(control.version >= version && found.values().eq([entry]))
        };
        while self.lease.is_held() {
            match is_stored().await {
                Ok(is_stored) => return is_stored.then_some(()).ok_or(CommitError::Conflict),
                Err(_) => sleep(AGAIN_AFTER).await,
            }
        }
        Err(CommitError::Conflict)
    }

    /// Folds the oldest entries of the log into the rows, if it is long, and has etcd forget what an earlier fold replaced.
    pub async fn fold(&self, control: &Control) -> Result<()> {
        let (etcd, lineage, through) = (&self.etcd, self.epoch.lineage, control.folded + FOLD_ENTRIES);
        if control.version < through + KEPT_ENTRIES {
            return Ok(());
        }
        let rows = etcd.changed_rows(lineage, [control.folded, through], control.revision).await?;
        let end = vec![
            Op::put(etcd.control_key(FOLDED), through.to_string()),
            Op::delete(etcd.log_span(lineage, control.folded, through)),
        ];
        let conditions = [self.fence(), Compare::holds(etcd.control_key(FOLDED), control.folded)];
        for ops in batches(rows.values().flat_map(|row| etcd.row_ops(lineage, row))).into_iter().chain([end])
        {
            ensure!(etcd.client.txn(&conditions, &ops).await?, "it no longer leads");
        }
        match etcd.client.compact(control.folded_revision).await {
            // Someone else has compacted further.
            Ok(()) | Err(Error::Refused(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// So that a master that was removed is not taken for present until its lease ends.
    pub async fn drop_presence(&self, master: &str) -> Result<()> {
        let delete = Op::delete(Span::only(self.etcd.presence_key(master)));
        self.etcd
            .client
            .txn(&[self.fence()], &[delete])
            .await?
            .then_some(())
            .ok_or(anyhow!("it no longer leads"))
    }
}

#[tonic::async_trait]
impl Store for Term {
    fn database(&self) -> &Sqlite {
        &self.database
    }

    async fn commit(&self, expected: Version, writes: Vec<Write>) -> Result<Version, CommitError> {
        let rows = self.database.rehearse(expected, writes).await?;
        let (entry, next) = (LogEntry { term: self.epoch.term, rows }, Version(expected.0 + 1));
        self.append(next.0, &entry.encode_to_vec()).await?;
        let before = Standing { is_replica: true, lineage: self.epoch.lineage, version: expected };
        if let Err(error) = self.database.change_rows(before, entry.rows).await {
            warn!(error = format!("{error:#}"), "a commit is in etcd, and can't be copied here");
            return Err(CommitError::Conflict);
        }
        Ok(next)
    }
}
