//! Reaching a daemon: addresses, TLS and invites.

pub mod dial;
pub mod holder;
pub mod invite;
pub mod ips;
pub mod masters;
pub mod ssh;
pub mod tls;
pub mod user_token;
