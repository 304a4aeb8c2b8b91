//! The contract between MCP's programs: the wire, the validated values that cross it, how to dial it,
//! and the conventions for files that clients and daemons share.

pub mod assignment;
#[cfg(test)]
mod compatibility;
pub mod config;
pub mod definition;
pub mod dial;
pub mod duration;
pub mod files;
pub mod invite;
mod keyword;
pub mod names;
pub mod node;
pub mod pid;
#[cfg(test)]
mod properties;
pub mod publication;
pub mod size;
pub mod spec;
mod states;
pub mod text;
pub mod tls;

pub use keyword::BadValue;
pub use wire::{internal::v1 as internal, store::v1 as store, v1};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The metadata key that marks the refusal of a plan that no longer holds.
pub const PLAN_CHANGED: &str = "mcp-plan-changed";

/// A move's refusal ends with one of these if an option would overcome it. The console then offers that.
pub const ADVISES_FORCE: &str = "let `mcp migrate --force` set it aside";
pub const ADVISES_SNAPSHOT: &str = "add --from-snapshot";

/// The descriptors of `mcp.v1`, for gRPC reflection.
pub const PUBLIC_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

/// The descriptors of every package.
pub const ALL_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/all.bin"));

#[allow(clippy::all, clippy::allow_attributes_without_reason, reason = "generated")]
mod wire {
    pub mod v1 {
        tonic::include_proto!("mcp.v1");
    }
    pub mod internal {
        pub mod v1 {
            tonic::include_proto!("mcp.internal.v1");
        }
    }
    pub mod store {
        pub mod v1 {
            tonic::include_proto!("mcp.store.v1");
        }
    }
}
