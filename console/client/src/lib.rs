//! All that `mcp` and `mcp-console` share.

pub mod actions;
pub mod ansi;
mod backend;
pub mod format;
pub mod local;
pub mod model;
pub mod workspace;

pub use actions::watch::EventWatch;
pub use backend::{Client, Error, FleetWatch, Result};
