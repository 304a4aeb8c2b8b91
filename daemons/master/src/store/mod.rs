//! What the master keeps on disk: its state, behind one interface, and its keys and snapshots, which are files.

pub mod backup;
pub mod etcd;
pub mod keys;
mod progress;
pub mod remote;
pub mod revoked;
pub mod snapshots;
pub mod sqlite;
#[cfg(test)]
mod tests;
pub mod vault;

use anyhow::Result;
use jiff::Timestamp;
use mcp_chassis::scope::Scope;
use sqlite::Sqlite;

use crate::{config::MasterConfig, model::records::Write};

/// Counts a store's commits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(i64);

impl Version {
    pub fn has_reached(self, count: i64) -> bool {
        self.0 >= count
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

pub struct Loaded {
    pub version: Version,
    /// As the writes that would rebuild it. Of the operations, only those that have not ended.
    pub state: Vec<Write>,
    pub last_operation: u64,
}

#[derive(Debug)]
pub enum CommitError {
    /// This master has lost the right to commit. On etcd, these writes may yet be stored, and the next leader sees them.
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
    /// It has every commit, and answers reads.
    fn database(&self) -> &Sqlite;

    /// Stores all of `writes` or none, and none unless the store is still at `expected`.
    async fn commit(&self, expected: Version, writes: Vec<Write>) -> Result<Version, CommitError>;
}
