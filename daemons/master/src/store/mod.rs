//! What the master keeps on disk: its state, behind one interface, and its keys and snapshots, which are files.

pub mod backup;
pub mod keys;
mod progress;
pub mod remote;
pub mod snapshots;
pub mod sqlite;
#[cfg(test)]
mod tests;
pub mod vault;

use anyhow::Result;
use jiff::Timestamp;
use mcp_chassis::scope::Scope;
use mcp_proto::{names::ServiceName, v1};

use crate::{
    config::MasterConfig,
    model::records::{Revision, Write},
};

/// Counts a store's commits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Version(i64);

pub struct Loaded {
    pub version: Version,
    /// As the writes that would rebuild it. Of the operations, only those that have not ended.
    pub state: Vec<Write>,
    pub last_operation: u64,
}

#[derive(Debug)]
pub enum CommitError {
    /// Someone else has committed since, so the decision was made on old state.
    Conflict,
    Failed(anyhow::Error),
}

/// How many of each are kept. The oldest go as new ones are committed.
#[derive(Debug, Clone, Copy)]
pub struct Retention {
    pub events: u32,
    /// Of each service. The one in use always stays.
    pub revisions: u32,
    /// That have ended.
    pub operations: u32,
}

impl Retention {
    pub fn of(config: &MasterConfig) -> Self {
        Self {
            events: config.events.retain,
            revisions: config.history.revisions,
            operations: config.history.operations,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct AuditFilter {
    pub services: Scope,
    /// Empty: any.
    pub user: String,
    pub since: Timestamp,
}

#[tonic::async_trait]
pub trait Store: Send + Sync {
    async fn load(&self) -> Result<Loaded>;

    /// Stores all of `writes` or none, and none unless the store is still at `expected`.
    async fn commit(&self, expected: Version, writes: Vec<Write>) -> Result<Version, CommitError>;

    /// The id that the last `count` events come after.
    async fn before_last_events(&self, services: &Scope, count: u32) -> Result<u64>;

    /// One page, oldest first.
    async fn events(&self, services: &Scope, after: u64, most: u32) -> Result<Vec<v1::Event>>;

    /// The id that the last `count` matching records come after.
    async fn before_last_audit(&self, filter: &AuditFilter, count: u32) -> Result<u64>;

    /// One page, oldest first.
    async fn audit(&self, filter: &AuditFilter, after: u64, most: u32) -> Result<Vec<v1::AuditRecord>>;

    /// The last `most` up to `newest`, newest first, less any that this release can't read.
    async fn revisions(&self, service: &ServiceName, newest: u64, most: u32) -> Result<Vec<Revision>>;

    async fn operation(&self, id: u64) -> Result<Option<v1::Operation>>;
}
