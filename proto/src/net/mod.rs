//! Reaching a daemon: addresses, TLS and invites.

pub mod dial;
pub mod invite;
pub mod tls;
