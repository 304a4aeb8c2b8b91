//! What users do on this node directly. Each record is stored before the deed, and kept until the master has it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use anyhow::Result;
use jiff::Timestamp;
use mcp_chassis::{stream::internal, token::Caller};
use mcp_proto::{
    dial::Connection,
    internal::authority_client::AuthorityClient,
    v1::{AuditBatch, AuditRecord},
};
use tokio::sync::Notify;
use tonic::Status;
use tracing::info;

use crate::{host::Host, master::call};

const BATCH: usize = 500;

pub struct Outbox {
    host: Arc<Host>,
    last_id: AtomicU64,
    may_hold_any: AtomicBool,
    pub filled: Notify,
}

/// So that records sort by id.
fn name(record: &AuditRecord) -> String {
    format!("{:020}", record.id)
}

impl Outbox {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, last_id: AtomicU64::new(0), may_hold_any: AtomicBool::new(true), filled: Notify::new() }
    }

    /// `doing` follows the user's name. The master keeps its own record of what it passes on.
    pub async fn record(&self, caller: &Caller, service: &str, doing: &str) -> Result<(), Status> {
        if !caller.is_user() {
            return Ok(());
        }
        // By the clock, so that no id is used again after a restart.
        let (now, user) = (Timestamp::now(), caller.name.clone());
        self.last_id.fetch_max(now.as_microsecond().unsigned_abs(), SeqCst);
        let text = format!("{user} {doing}, directly on {}", self.host.owner.node);
        info!(text, "audit");
        let (id, time) = (self.last_id.fetch_add(1, SeqCst), now.to_string());
        let record = AuditRecord { id, time, user, service: service.into(), text, ..AuditRecord::default() };
        self.host.store.put(&name(&record), &record).await.map_err(internal)?;
        self.may_hold_any.store(true, SeqCst);
        self.filled.notify_one();
        Ok(())
    }

    pub async fn hand_over(&self, master: &Connection) -> Result<()> {
        let send = async {
            for records in
                Vec::from_iter(self.host.store.all::<AuditRecord>().await?.into_values()).chunks(BATCH)
            {
                call(
                    AuthorityClient::new(master.clone()).report_audit(AuditBatch { records: records.into() }),
                )
                .await?;
                self.host
                    .store
                    .write::<AuditRecord>(records.iter().map(|record| (name(record), None)))
                    .await?;
            }
            Ok(())
        };
        match self.may_hold_any.swap(false, SeqCst) {
            true => send.await.inspect_err(|_| self.may_hold_any.store(true, SeqCst)),
            false => Ok(()),
        }
    }
}
