//! The audit log.

use jiff::Timestamp;
use mcp_proto::{
    names::{ServiceName, or_empty},
    v1::{AuditRecord, AuditRequest},
};

use crate::{Client, Result};

#[derive(Debug, Clone, Default)]
pub struct AuditQuery {
    pub service: Option<ServiceName>,
    pub user: Option<String>,
    pub since: Option<Timestamp>,
    /// Only the last so many.
    pub tail: Option<u32>,
}

impl Client {
    /// Oldest first.
    pub async fn audit(
        &self,
        AuditQuery { service, user, since, tail }: AuditQuery,
    ) -> Result<Vec<AuditRecord>> {
        let request = AuditRequest {
            service: or_empty(service),
            user: or_empty(user),
            since: or_empty(since),
            tail: tail.unwrap_or(0),
        };
        let mut batches = self.call(async move |mut master| master.audit(request).await).await?;
        let mut records = Vec::new();
        while let Some(batch) = batches.message().await.map_err(|status| self.failed(status))? {
            records.extend(batch.records);
        }
        Ok(records)
    }
}
