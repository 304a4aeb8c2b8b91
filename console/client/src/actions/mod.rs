//! What an operator can do. Each action is written once, here, for both `mcp` and `mcp-console`.

pub mod alerts;
pub mod audit;
pub mod changes;
pub mod containers;
pub mod exec;
pub mod files;
pub mod forward;
pub mod history;
pub mod images;
pub mod logs;
pub mod masters;
pub mod members;
pub mod moves;
pub mod revisions;
pub mod routes;
pub mod secrets;
pub mod snapshots;
pub mod sync;
pub mod watch;
