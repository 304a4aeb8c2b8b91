//! `mcp-console` and `mcp`, each in a real pseudo-terminal, against real daemons.

#![expect(clippy::unwrap_used, reason = "a failure here fails a test")]

mod access;
mod containers;
mod definitions;
mod driver;
mod endings;
mod incident;
mod link;
mod local;
mod logs;
mod moves;
mod operations;
mod releases;
mod routes;
mod shell;
mod ssh;
mod terminals;
