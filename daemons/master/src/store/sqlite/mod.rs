//! The store on SQLite.

pub mod load;
pub mod save;
