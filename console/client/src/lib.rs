//! What an operator can do. Each action is written once, here, for both `mcp` and `mcp-console`.

pub mod actions;
pub mod ansi;
mod client;
pub mod config;
pub mod containers;
mod direct;
pub mod editor;
pub mod exec;
pub mod export;
pub mod files;
pub mod fleet;
pub mod folder;
pub mod format;
pub mod images;
pub mod local;
pub mod logs;
pub mod members;
pub mod moves;
pub mod node_entries;
mod revisions;
pub mod routes;
mod secrets;
pub mod snapshots;
pub mod survey;
pub mod sync;
mod watch;

pub use client::{Client, Error, Result};
pub use watch::{EventWatch, FleetWatch};
