//! What an edge and a worker's proxy say to each other beside the requests.
//!
//! They know each other by ALPN names of their own. The headers here count only on such a connection and
//! are removed from whatever is relayed, so neither a client nor an application can speak for a proxy.

use std::sync::Arc;

use http::{HeaderName, HeaderValue, Method, Request, Response, uri::Scheme};
use hyper::body::Incoming;

use super::headers;
use crate::{
    backend::{Backend, BackendTls, Backends, Link, Reuse},
    config::Limits,
    download::Download,
    failure::Cause,
    route::Route,
    upload::Upload,
};

/// On a worker's own response: the request may go to another backend. The value is the cause.
pub const UNDELIVERED: HeaderName = HeaderName::from_static("mcp-undelivered");

/// On an edge's own request: the worker only says whether it could have delivered it.
pub const PROBE: HeaderName = HeaderName::from_static("mcp-probe");

/// On a response of a worker that is being replaced: the connection is about to close.
pub const LAST: HeaderName = HeaderName::from_static("mcp-last");

pub fn speaks_for_a_worker(name: &str) -> bool {
    name == UNDELIVERED || name == LAST
}

pub fn mark_last(response: &mut Response<Download>) {
    response.headers_mut().insert(LAST, HeaderValue::from_static("1"));
}

pub fn is_last(response: &Response<Incoming>, link: &Link) -> bool {
    link.leads_to_a_proxy() && response.headers().contains_key(LAST)
}

pub fn mark_undelivered(response: &mut Response<Download>, cause: Cause) {
    response.headers_mut().insert(UNDELIVERED, HeaderValue::from_static(cause.as_str()));
}

pub fn undelivered(response: &Response<Incoming>, link: &Link) -> Option<Cause> {
    let cause = link.leads_to_a_proxy().then(|| response.headers().get(UNDELIVERED))??;
    // A newer worker may know more causes.
    Some(cause.to_str().ok().and_then(|cause| cause.parse().ok()).unwrap_or(Cause::NoBackend))
}

/// Whether a request would be delivered. No application gets one.
async fn probe(backend: Arc<Backend>, tls: Option<Arc<BackendTls>>, path: String, limits: Limits) -> bool {
    let Some(tls) = tls else { return backend.knock(limits.connect_timeout).await.is_ok() };
    let link = match Link::take(&backend, None, Reuse::Any).filter(Link::leads_to_a_proxy) {
        Some(link) => Ok(link),
        None => Link::open(&backend, Some(&tls), None, &limits).await,
    };
    let Ok(mut link) = link else { return false };
    if !link.leads_to_a_proxy() {
        return true;
    }
    let answer = async {
        let request = Request::builder().method(Method::OPTIONS).uri(path).header(PROBE, "1");
        let mut request = request.body(Upload::default()).ok()?;
        let authority = HeaderValue::from_str(&tls.name.to_str()).ok()?;
        headers::translate(&mut request, link.protocol(), &authority, Scheme::HTTPS).ok()?;
        // Out of the pool meanwhile, so that a connection that has gone silent is not asked twice.
        link.retire();
        link.send(request).await.ok()
    };
    answer.await.is_some_and(|answer| answer.status().is_success())
}

pub async fn answer_probe(backends: &Backends, limits: &Limits) -> Result<Response<Download>, Cause> {
    let mut turn = backends.turn(|failure| failure.cause);
    let reached = turn.race(limits.head_start, |backend| backend.knock(limits.connect_timeout)).await;
    reached.map(|_| Response::new(Download::own(""))).ok_or(turn.cause)
}

/// Asks the route's backends that have failed whether they are back.
pub fn probe_route(route: &Route, limits: &Limits) {
    let tls = route.upstream().and_then(|upstream| upstream.tls.as_ref());
    if let Some(backends) = route.backends() {
        let path = || format!("{}/", route.path());
        backends
            .probe(limits.connect_timeout, |backend| probe(backend, tls.cloned(), path(), limits.clone()));
    }
    if let Some((_, verifiers)) = route.rules().and_then(|rules| rules.verifier.as_ref()) {
        verifiers
            .backends
            .probe(limits.connect_timeout, |backend| probe(backend, None, String::new(), limits.clone()));
    }
}
