//! HTTP's limits, and the ALPN names by which two proxies know each other.

/// For the head of a request or a response.
pub const LARGEST_HEAD: u32 = 64 * 1024;

/// In the head of an HTTP/1.1 message.
pub const MOST_FIELDS: usize = 500;

/// What an HTTP/1.1 connection may hold in each direction before it stops reading.
pub const LARGEST_BUFFER: usize = 128 * 1024;

/// What an HTTP/2 stream may have in flight: 80 Mbit/s across 50 ms.
pub const STREAM_WINDOW: u32 = 512 * 1024;

/// On one HTTP/2 connection to a backend.
pub const MOST_STREAMS: u32 = 100;

pub const HTTP2: &str = "mcp-h2";
pub const HTTP1: &str = "mcp-http/1.1";

pub fn is_between_proxies(alpn: Option<&[u8]>) -> bool {
    alpn == Some(HTTP2.as_bytes()) || alpn == Some(HTTP1.as_bytes())
}

pub fn is_http2(alpn: Option<&[u8]>) -> bool {
    alpn == Some(HTTP2.as_bytes()) || alpn == Some(b"h2")
}
