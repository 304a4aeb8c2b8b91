//! Which host a request is for.

use http::{HeaderValue, Request, Version, header::HOST};

use crate::failure::{Cause, Failure};

/// The request's `host[:port]`. `None`: HTTP/1.0, which need not name one.
pub fn of<B>(request: &Request<B>) -> Result<Option<HeaderValue>, Failure> {
    let bad = |detail| Cause::BadRequest.because(detail);
    let mut hosts = request.headers().get_all(HOST).iter();
    match (request.uri().authority(), hosts.next(), hosts.next()) {
        (_, _, Some(_)) => Err(bad("the request has two Host headers")),
        // It overrides Host, which the backend then never sees.
        (Some(authority), ..) => {
            HeaderValue::from_str(authority.as_str()).map(Some).map_err(|_| bad("the authority is malformed"))
        }
        (None, Some(host), _) => Ok(Some(host.clone())),
        (None, None, _) if request.version() == Version::HTTP_10 => Ok(None),
        (None, None, _) => Err(bad("the request has no Host header")),
    }
}

/// The authority less its port and final dot, and the port. Anything odd stays in the first, and so
/// matches no hostname.
pub fn split(authority: &HeaderValue) -> (&str, Option<u16>) {
    let text = authority.to_str().unwrap_or_default();
    let digits = |port: &str| port.bytes().all(|byte| byte.is_ascii_digit());
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if digits(port) => (host, port.parse().ok()),
        _ => (text, None),
    };
    (host.strip_suffix('.').unwrap_or(host), port)
}
