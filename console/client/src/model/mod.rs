//! The fleet as a client knows it.

pub mod fleet;
pub mod health;
pub mod jobs;
pub mod state;
pub mod survey;
