//! HTTP: serving a client's connection, and forwarding its requests.

mod authority;
mod body;
mod exchange;
mod forward;
mod headers;
pub mod hop;
mod plain;
mod reply;
mod serve;
mod upload;

pub use plain::{Plain, serve_plain};
pub use serve::serve_tls;
pub use upload::Upload;

/// For the head of a request or a response.
pub const LARGEST_HEAD: u32 = 64 * 1024;

/// What an HTTP/1.1 connection may hold in each direction before it stops reading.
pub const LARGEST_BUFFER: usize = 128 * 1024;

/// What an HTTP/2 stream may have in flight: 80 Mbit/s across 50 ms.
pub const STREAM_WINDOW: u32 = 512 * 1024;

/// On one HTTP/2 connection to a backend.
pub const MOST_STREAMS: u32 = 100;
