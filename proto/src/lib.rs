//! The contract between MCP's programs: the wire, the validated values that cross it, how to dial it,
//! and the conventions for files that clients and daemons share.

mod model;
mod net;
mod support;
mod wire;

pub use model::{
    assignment, duration, htpasswd,
    keyword::BadValue,
    labels, names, network, node, peers, publication,
    refusal::{Refusal, RefusalKind},
    release, size, spec, traffic,
};
pub use net::{dial, holder, invite, ips, masters, ssh, tls, user_token};
pub use support::{config, diagnostic::Diagnostic, files, heap, pid, prompt, small_set::SmallSet, text};
pub use wire::{internal, store, unix_nanos, v1};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The descriptors of `mcp.v1`, for gRPC reflection.
pub const PUBLIC_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

/// The descriptors of every package.
pub const ALL_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/all.bin"));
