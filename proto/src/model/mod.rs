//! Validated values: what a daemon or a client has once it has parsed the wire.

pub mod assignment;
pub mod duration;
pub mod htpasswd;
mod jobs;
pub mod keyword;
pub mod labels;
pub mod names;
pub mod network;
pub mod node;
pub mod peers;
#[cfg(test)]
mod properties;
pub mod publication;
pub mod refusal;
pub mod release;
pub mod size;
pub mod spec;
pub mod traffic;
