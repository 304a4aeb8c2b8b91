//! HTTP: serving a client's connection, and forwarding its requests.

mod admission;
mod authority;
mod exchange;
mod forward;
mod headers;
pub mod hop;
mod path;
mod plain;
mod reply;
mod serve;
mod session;

pub use plain::serve_plain;
pub use serve::serve_tls;
