//! How a service's data is protected.

use jiff::Timestamp;
use mcp_proto::{names::or_empty, v1::BackupState};
use serde::{Deserialize, Serialize};

use super::view;

/// The secrets that hold the remote's credentials. No service may use them.
pub const ACCESS_KEY: &str = "snapshots-access-key";
pub const SECRET_KEY: &str = "snapshots-secret-key";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Backup {
    /// The remote has its newest snapshot.
    pub is_off_machine: bool,
    /// The newest snapshot that is kept because the data shrank, with the sizes before and after.
    pub shrank: Option<(String, u64, u64)>,
    /// Why the last snapshot failed, if it did.
    pub failure: Option<String>,
    pub drill: Option<Drill>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drill {
    pub tried_at: Timestamp,
    pub failure: Option<String>,
    pub passed_at: Option<Timestamp>,
}

impl From<&Backup> for BackupState {
    fn from(Backup { is_off_machine, failure, drill, .. }: &Backup) -> Self {
        Self {
            off_machine: *is_off_machine,
            drilled_at: or_empty(drill.as_ref().and_then(|it| it.passed_at).map(view::time)),
            drill_failed: drill.as_ref().is_some_and(|it| it.failure.is_some()),
            snapshot_failed: failure.is_some(),
        }
    }
}
