//! Conventions for files, text and memory that clients and daemons share.

pub mod config;
pub mod diagnostic;
pub mod files;
pub mod heap;
pub mod pid;
pub mod prompt;
pub mod small_set;
pub mod text;
