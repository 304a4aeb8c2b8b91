//! What an operator can do. Each action is written once, here, for both `mcp` and `mcp-console`.

pub mod actions;
pub mod ansi;
mod client;
pub mod config;
mod direct;
pub mod exec;
pub mod fleet;
pub mod folder;
pub mod format;
pub mod local;
pub mod logs;
pub mod members;
pub mod routes;
mod watch;

pub use client::{Client, Error, Result};
pub use watch::{EventWatch, FleetWatch};
