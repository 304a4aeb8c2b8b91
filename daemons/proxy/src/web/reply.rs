//! The responses that the proxy makes itself. They name a cause and never a backend.

use http::{
    HeaderName, HeaderValue, Method, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER},
};

use crate::{download::Download, failure::Cause};

const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");

pub fn text(status: StatusCode, text: String, method: &Method) -> Response<Download> {
    let mut response =
        Response::new(Download::own(if method == Method::HEAD { String::new() } else { text }));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

pub fn failed(cause: Cause, method: &Method) -> Response<Download> {
    let (status, words) = match cause {
        Cause::UnknownName => (StatusCode::NOT_FOUND, "nothing is served under this name"),
        Cause::UnknownPath => (StatusCode::NOT_FOUND, "nothing is served at this path"),
        Cause::Denied => (StatusCode::FORBIDDEN, "this address may not ask"),
        Cause::Misdirected => (StatusCode::MISDIRECTED_REQUEST, "this connection does not serve that host"),
        Cause::BadRequest | Cause::DownloadStalled | Cause::HandshakeFailed | Cause::HandshakeTimeout => {
            (StatusCode::BAD_REQUEST, "the request is malformed or incomplete")
        }
        Cause::NoBackend | Cause::ConnectionLimit => {
            (StatusCode::SERVICE_UNAVAILABLE, "the service is not running")
        }
        Cause::ConnectTimeout | Cause::ResponseTimeout => {
            (StatusCode::GATEWAY_TIMEOUT, "the service did not answer in time")
        }
        Cause::Misconfigured | Cause::Internal | Cause::Unresolved | Cause::Unroutable | Cause::Refused => {
            (StatusCode::BAD_GATEWAY, "the service cannot be reached")
        }
        Cause::BackendCertificate | Cause::BackendAlert | Cause::BackendTls => {
            (StatusCode::BAD_GATEWAY, "the service cannot be reached securely")
        }
        Cause::Terminated | Cause::BackendHttp | Cause::ServerError | Cause::ResponseIncomplete => {
            (StatusCode::BAD_GATEWAY, "the service gave no valid answer")
        }
    };
    let is_about_the_name = matches!(cause, Cause::UnknownName | Cause::UnknownPath | Cause::Misdirected);
    let token = if is_about_the_name { "destination_not_found" } else { cause.as_str() };
    let mut response = text(status, format!("{status}: {words}\n"), method);
    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.extend(
        HeaderValue::try_from(format!("mcp-proxy; error={token}")).map(|value| (PROXY_STATUS, value)),
    );
    response
}

/// One that a route's rules give, with the header that says what to do next.
pub fn ruled(status: StatusCode, header: (HeaderName, HeaderValue), method: &Method) -> Response<Download> {
    let mut response = text(status, format!("{status}\n"), method);
    response.headers_mut().extend([header]);
    response
}

pub fn maintenance(method: &Method) -> Response<Download> {
    let page = "<!doctype html>\n<meta name=viewport content=\"width=device-width\">\n<title>Down for maintenance</title>\n\
        <body style=\"font: 1.2rem sans-serif; margin: 20vh auto; max-width: 30rem; padding: 1rem\">\n\
        <h1>Down for maintenance</h1>\n<p>Please try again in a little while.</p>\n";
    let mut response = text(StatusCode::SERVICE_UNAVAILABLE, page.into(), method);
    let headers =
        [(CONTENT_TYPE, "text/html; charset=utf-8"), (CACHE_CONTROL, "no-store"), (RETRY_AFTER, "60")];
    response.headers_mut().extend(http::HeaderMap::from_iter(
        headers.map(|(name, value)| (name, HeaderValue::from_static(value))),
    ));
    response
}
