//! Conventions for files and text that clients and daemons share.

pub mod config;
pub mod diagnostic;
pub mod files;
pub mod pid;
pub mod prompt;
pub mod text;
