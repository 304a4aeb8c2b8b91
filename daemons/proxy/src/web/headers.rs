//! What changes in a message's head as it crosses the proxy.

use std::net::{IpAddr, SocketAddr};

use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Uri, Version,
    header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    uri::{Authority, Parts, PathAndQuery, Scheme},
};
use hyper::body::Body;

use super::{authority, hop};
use crate::{backend::Protocol, upload::Upload};

const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PORT: HeaderName = HeaderName::from_static("x-forwarded-port");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// The items of a header that holds a list.
fn items(headers: &HeaderMap, name: HeaderName) -> impl DoubleEndedIterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

fn lists(headers: &HeaderMap, name: HeaderName, item: &str) -> bool {
    items(headers, name).any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
}

fn starts_with(text: &[u8], prefix: &str) -> bool {
    text.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

/// The header is not passed on, so the backend would take such a body for plain.
pub fn has_unknown_coding(headers: &HeaderMap) -> bool {
    items(headers, TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"chunked"))
}

/// gRPC-Web is not: it is made to work over HTTP/1.1.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.as_bytes().strip_prefix(b"application/grpc"));
    kind.is_some_and(|rest| matches!(rest.first(), None | Some(b'+' | b';')))
}

/// The protocol that the client wants to switch to. Never HTTP itself: requests inside such a tunnel would
/// reach the backend with whatever `Host` and `X-Forwarded-For` the client liked.
pub fn wanted_upgrade<B>(request: &Request<B>) -> Option<HeaderValue> {
    let headers = request.headers();
    let protocol = headers.get(UPGRADE)?;
    let is_http = |item| ["h2", "http", "tls"].iter().any(|prefix| starts_with(item, prefix));
    let is_asked = request.version() == Version::HTTP_11 && lists(headers, CONNECTION, "upgrade");
    (is_asked && !items(headers, UPGRADE).any(is_http)).then(|| protocol.clone())
}

pub fn set_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, protocol);
}

/// Removes what concerns only one connection, and whatever else `also` picks.
pub fn strip(headers: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    let is_hop_by_hop = |name: &str| {
        matches!(
            name,
            "connection"
                | "keep-alive"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "proxy-connection"
                | "te"
                | "transfer-encoding"
                | "upgrade"
        )
    };
    // Mostly empty, and then never allocated.
    let mut doomed: Vec<HeaderName> =
        headers.keys().filter(|name| is_hop_by_hop(name.as_str()) || also(name.as_str())).cloned().collect();
    if doomed.contains(&CONNECTION) {
        let named = items(headers, CONNECTION).filter(|item| !item.eq_ignore_ascii_case(b"keep-alive"));
        doomed.extend(named.filter_map(|item| HeaderName::from_bytes(item).ok()));
    }
    if doomed.contains(&TRANSFER_ENCODING) {
        // The body was not framed by this length, so the next hop must not go by it.
        doomed.push(CONTENT_LENGTH);
    }
    for name in doomed {
        headers.remove(name);
    }
}

/// CGI and its heirs read `_` as `-`.
pub fn begins(name: &str, prefix: &str) -> bool {
    let dashed = name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
    dashed.take(prefix.len()).eq(prefix.bytes())
}

/// Whether a backend might take this header for a proxy's word.
fn speaks_for_a_proxy(name: &str) -> bool {
    name == "forwarded" || begins(name, "x-forwarded") || begins(name, "x-real-ip")
}

/// Who is asking.
pub struct Origin {
    /// Before any proxy that is believed.
    pub ip: IpAddr,
    pub text: HeaderValue,
    pub is_edge: bool,
}

/// The nearest first, as far as they are addresses. Some proxies add the port.
pub fn forwarded_for(headers: &HeaderMap) -> impl Iterator<Item = IpAddr> {
    items(headers, FORWARDED_FOR).rev().map_while(|item| {
        let text = str::from_utf8(item).ok()?;
        let ip = text.parse().or_else(|_| text.parse().map(|it: SocketAddr| it.ip())).ok()?;
        Some(ip.to_canonical())
    })
}

/// An edge's forwarded headers pass unchanged, so a backend sees the same after two hops as after one.
pub fn prepare_request(headers: &mut HeaderMap, origin: &Origin, authority: &HeaderValue, is_believed: bool) {
    let takes_trailers = lists(headers, TE, "trailers");
    // The proxy answers `Expect` itself, when the backend's connection first wants the body.
    strip(headers, |name| name == "expect" || name == hop::PROBE || !is_believed && speaks_for_a_proxy(name));
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    let port = || authority::split(authority).1.map_or(HeaderValue::from_static("443"), Into::into);
    for (name, value) in [
        (FORWARDED_FOR, origin.text.clone()),
        (REAL_IP, origin.text.clone()),
        (FORWARDED_PROTO, HeaderValue::from_static("https")),
        (FORWARDED_HOST, authority.clone()),
        (FORWARDED_PORT, port()),
    ] {
        headers.entry(name).or_insert(value);
    }
}

/// Puts a request in the form that `protocol` wants, from either form.
pub fn translate(
    request: &mut Request<Upload>,
    protocol: Protocol,
    authority: &HeaderValue,
    scheme: Scheme,
) -> http::Result<()> {
    let mut target = Parts::default();
    let path = std::mem::take(request.uri_mut()).into_parts().path_and_query;
    target.path_and_query = path.or(Some(PathAndQuery::from_static("/")));
    match protocol {
        Protocol::Http1 => {
            if request.version() == Version::HTTP_2 {
                join_cookies(request.headers_mut())?;
            }
            // hyper would otherwise drop a GET's body of unknown length.
            if request.body().size_hint().exact().is_none() {
                request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
            request.headers_mut().insert(HOST, authority.clone());
            *request.version_mut() = Version::HTTP_11;
        }
        Protocol::Http2 => {
            request.headers_mut().remove(HOST);
            target.scheme = Some(scheme);
            target.authority = Some(Authority::try_from(authority.as_bytes())?);
            *request.version_mut() = Version::HTTP_2;
        }
    }
    *request.uri_mut() = Uri::from_parts(target)?;
    Ok(())
}

/// HTTP/2 may send each cookie as a header of its own.
fn join_cookies(headers: &mut HeaderMap) -> http::Result<()> {
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let cookies: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        let joined = HeaderValue::try_from(cookies.join(&b"; "[..]))?;
        headers.insert(COOKIE, joined);
    }
    Ok(())
}

/// Whether it has credentials of a scheme that signs in the connection, and not the request.
pub fn signs_in_connection(headers: &HeaderMap) -> bool {
    headers.get_all(http::header::AUTHORIZATION).iter().any(|value| {
        let scheme = value.as_bytes().trim_ascii().split(u8::is_ascii_whitespace).next().unwrap_or_default();
        ["ntlm", "negotiate", "kerberos"].iter().any(|known| scheme.eq_ignore_ascii_case(known.as_bytes()))
    })
}
