//! The master's background work.

pub mod alerts;
pub mod failover;
pub mod schedule;
