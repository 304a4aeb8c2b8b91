//! Calls to the agents: the connections to them, and what the master asks over those.

pub mod apply;
pub mod architectures;
pub mod facts;
pub mod forward;
pub mod history;
pub mod images;
pub mod pool;
pub mod public_dns;
pub mod publish;
pub mod snapshot;
pub mod transfer;

/// Takes the steps of the work as they happen.
pub type Progress<'a> = &'a (dyn Fn(mcp_proto::v1::Step) + Send + Sync);
