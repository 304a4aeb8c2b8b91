//! The subcommands other than `server`.

pub mod as_unit;
pub mod doctor;
pub mod join;
pub mod local;
pub mod shutdown;
