//! The fleet as a client knows it.

pub mod fleet;
pub mod survey;
