//! The generated messages, and helpers on them.

#[cfg(test)]
mod compatibility;
mod words;

pub use generated::{internal::v1 as internal, store::v1 as store, v1};
pub use words::unix_nanos;

#[allow(clippy::all, clippy::allow_attributes_without_reason, reason = "generated")]
mod generated {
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
