//! What the master stores and what it has heard, as plain values. No I/O.

pub mod backup;
pub mod events;
pub mod fleet;
pub mod masters;
pub mod node;
pub mod operation;
pub mod publishing;
pub mod records;
pub mod rollout;
pub mod routing;
mod secrets;
pub mod view;
