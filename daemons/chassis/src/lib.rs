//! What every daemon stands on: serving with TLS, authorization, SQLite, logging and shutdown.

pub mod access;
pub mod clock;
pub mod config;
pub mod daemon;
pub mod database;
pub mod guard;
pub mod helper;
pub mod listeners;
pub mod logs;
pub mod metrics;
pub mod paging;
mod reflection;
pub mod scope;
pub mod serve;
pub mod sockets;
pub mod stream;
pub mod tls_key;
pub mod token;
pub mod trust;
pub mod validity;
pub mod web;
