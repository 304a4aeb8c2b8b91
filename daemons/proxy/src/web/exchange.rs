//! Getting a response's head from one of a route's backends. A request is sent a second time only if none
//! of it left the proxy, or if it is idempotent and has no body.

use std::{pin::pin, sync::Mutex};

use http::{HeaderValue, Request, Response, StatusCode, uri::Scheme};
use hyper::body::Incoming;
use mcp_chassis::database::lock;
use tokio::time::{Instant, timeout_at};

use super::{
    Upload,
    body::{Progress, Stage},
    headers,
};
use crate::{
    backend::{Link, Protocol, blame},
    config::Limits,
    failure::{Cause, Failure},
    route::Termination,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Ordinary,
    Grpc,
    Upgrade,
}

pub struct Exchange<'a> {
    pub termination: &'a Termination,
    pub limits: &'a Limits,
    pub authority: &'a HeaderValue,
    pub kind: Kind,
}

struct Miss {
    failure: Failure,
    /// The request, if it is safe to send again.
    again: Option<Box<Request<Upload>>>,
}

impl From<Failure> for Miss {
    fn from(failure: Failure) -> Self {
        Self { failure, again: None }
    }
}

impl Exchange<'_> {
    /// Gives `record` each backend's failure, even if another then answers.
    pub async fn run(
        &self,
        mut request: Request<Upload>,
        record: impl Fn(Failure) -> Cause,
    ) -> Result<(Response<Incoming>, Link), Cause> {
        let (backends, tls) = (&self.termination.backends, self.termination.backend_tls.as_deref());
        backends.any().map_err(&record)?;
        let only = match (self.kind, tls) {
            (Kind::Upgrade, _) | (Kind::Ordinary, None) => Some(Protocol::Http1),
            (Kind::Grpc, None) => Some(Protocol::Http2),
            (Kind::Ordinary | Kind::Grpc, Some(_)) => None,
        };
        let mut last = Cause::NoBackend;
        for backend in backends.in_turn() {
            let mut pooled = backend.pool.take(only);
            loop {
                let is_fresh = pooled.is_none();
                let link = match pooled.take() {
                    Some(link) => Ok(link),
                    // Boxed, so that requests that find a connection don't carry a handshake's memory.
                    None => Box::pin(Link::open(backend, tls, only, self.limits.connect_timeout)).await,
                };
                let Ok(mut link) = link.map_err(|failure| last = record(failure)) else { break };
                let Miss { failure, again } = match self.attempt(&mut link, request, is_fresh).await {
                    Ok(response) => return Ok((response, link)),
                    Err(miss) => miss,
                };
                if failure.cause != Cause::BadRequest {
                    link.retire();
                }
                let failure = failure.at(&backend.address);
                let Some(again) = again else { return Err(record(failure)) };
                request = *again;
                // A pooled connection that had gone stale says nothing about the backend.
                if is_fresh {
                    last = record(failure);
                    break;
                }
            }
        }
        Err(last)
    }

    async fn attempt(
        &self,
        link: &mut Link,
        mut request: Request<Upload>,
        is_fresh: bool,
    ) -> Result<Response<Incoming>, Miss> {
        let scheme = if self.termination.backend_tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
        headers::translate(&mut request, link.protocol(), self.authority, scheme)
            .map_err(|error| Cause::BadRequest.because(error))?;
        let progress = request.body().progress();
        let spare = (progress.is_none() && request.method().is_idempotent()).then(|| copy_head(&request));

        let mut failed = match self.patiently(link.send(request), progress.as_deref()).await? {
            // The connection leads to a route that has changed since it was opened.
            Ok(response) if response.status() == StatusCode::MISDIRECTED_REQUEST && !is_fresh => {
                let failure = Cause::Terminated.because("it no longer serves the name on a kept connection");
                return Err(Miss { again: spare.map(Box::new), failure });
            }
            Ok(response) => return Ok(response),
            Err(failed) => failed,
        };
        if progress.is_some_and(|progress| lock(&progress).stage == Stage::Abandoned) {
            return Err(Cause::BadRequest.because("the client broke off its upload").into());
        }
        Err(Miss { again: failed.take_message().or(spare).map(Box::new), failure: blame(failed.error()) })
    }

    /// Waits until nothing has moved for the response timeout.
    async fn patiently<T>(
        &self,
        answer: impl Future<Output = T>,
        progress: Option<&Mutex<Progress>>,
    ) -> Result<T, Failure> {
        let mut answer = pin!(answer);
        // A gRPC stream may send no head until its first message, and has deadlines of its own.
        if self.kind == Kind::Grpc {
            return Ok(answer.await);
        }
        let limit = self.limits.response_timeout;
        let mut since = Instant::now();
        loop {
            if let Ok(answer) = timeout_at(since + limit.0, &mut answer).await {
                return Ok(answer);
            }
            match progress.map(|progress| *lock(progress)) {
                Some(Progress { moved_at, .. }) if moved_at > since => since = moved_at,
                Some(Progress { stage: Stage::AwaitingClient | Stage::Abandoned, .. }) => {
                    return Err(Cause::BadRequest.because(format_args!("the upload stalled for {limit}")));
                }
                Some(Progress { stage: Stage::AwaitingBackend, .. }) | None => {
                    return Err(Cause::ResponseTimeout.because(format_args!("no answer within {limit}")));
                }
            }
        }
    }
}

fn copy_head(request: &Request<Upload>) -> Request<Upload> {
    let mut copy = Request::new(Upload::default());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.version_mut() = request.version();
    *copy.headers_mut() = request.headers().clone();
    copy
}
