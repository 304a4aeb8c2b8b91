//! Getting a response's head from one of a route's backends. A request is sent a second time only if no
//! application can have seen it, or if it is idempotent and has no body.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use http::{HeaderValue, Request, Response, StatusCode, uri::Scheme};
use hyper::body::Incoming;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{headers, hop};
use crate::{
    backend::{Backend, Link, Protocol, Reserved, Retry, Reuse, Upstream, blame},
    config::Limits,
    failure::{Cause, Failure},
    upload::{Progress, Sending, Stage, Upload},
};

/// Among several backends, a request that can't be repeated goes onto a kept connection only if the machine
/// was heard this recently. A busy one always was, and a quiet one is asked first.
const JUST_NOW: Duration = Duration::from_millis(5);

/// Among several backends, a machine that owes an answer and is quiet for this long is asked if it is there.
const QUIET: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Ordinary,
    Grpc,
    Upgrade,
}

pub struct Exchange<'a> {
    pub upstream: &'a Upstream,
    pub limits: &'a Limits,
    pub authority: &'a HeaderValue,
    pub kind: Kind,
    /// Present once the client has signed in a connection.
    pub reserved: Option<&'a Arc<Reserved>>,
}

/// Why there is no response.
pub struct Miss<Why> {
    pub why: Why,
    /// The request, if it is safe to send again.
    pub again: Option<Box<Request<Upload>>>,
}

impl From<Failure> for Miss<Fault> {
    fn from(failure: Failure) -> Self {
        Self { why: Fault::Request(failure), again: None }
    }
}

/// What a failure reflects on.
enum Fault {
    Request(Failure),
    Connection(Failure),
    Backend(Failure),
}

impl Exchange<'_> {
    /// Gives `record` each backend's failure, even if another then answers.
    pub async fn run(
        &self,
        mut request: Request<Upload>,
        record: impl Fn(Failure) -> Cause,
    ) -> Result<(Response<Incoming>, Link), Miss<Cause>> {
        let backends = &self.upstream.backends;
        let reuse = if is_repeatable(&request) { Reuse::Any } else { Reuse::Fresh };
        let is_wary = backends.are_several() && reuse == Reuse::Fresh;
        let mut turn = backends.turn(&record);
        let mut may_reuse = true;
        loop {
            let is_at_hand =
                |best: &&Arc<Backend>| may_reuse && (!is_wary || best.was_heard(JUST_NOW, Instant::now()));
            let at_hand = turn.best().filter(is_at_hand);
            let own = match self.reserved.filter(|_| may_reuse) {
                Some(reserved) => Box::pin(self.own_link(reserved)).await,
                None => None,
            };
            let reached = match own
                .or_else(|| at_hand.and_then(|best| Some((best, Link::take(best, self.only(), reuse)?))))
            {
                Some(reached) => Some(reached),
                // Boxed, so that requests that find a connection don't carry a handshake's memory.
                None => {
                    Box::pin(turn.race(self.limits.head_start, |backend| {
                        self.reach(backend, may_reuse.then_some(reuse), is_wary)
                    }))
                    .await
                }
            };
            let Some((backend, mut link)) = reached else {
                return Err(Miss { why: turn.cause, again: Some(Box::new(request)) });
            };
            self.reserved.inspect(|owner| link.reserve_for(owner));
            let Miss { why, again } = match self.attempt(backend, &mut link, request, &turn).await {
                Ok(response) => {
                    if backends.are_several() {
                        backend.worked();
                    }
                    return Ok((response, link));
                }
                Err(miss) => miss,
            };
            if matches!(why, Fault::Connection(_)) {
                link.retire();
            }
            match (why, again) {
                // A pooled connection that had gone stale says nothing about the backend.
                (Fault::Connection(_), Some(again)) if link.is_reused => {
                    (request, may_reuse) = (*again, false)
                }
                (Fault::Connection(failure) | Fault::Backend(failure), Some(again)) => {
                    turn.pass_over(backend, failure.at(&backend.address));
                    request = *again;
                }
                (Fault::Backend(failure), None) => {
                    backend.bench(failure.cause);
                    return Err(Miss { why: record(failure.at(&backend.address)), again: None });
                }
                (Fault::Connection(failure), None) | (Fault::Request(failure), _) => {
                    return Err(Miss { why: record(failure.at(&backend.address)), again: None });
                }
            }
        }
    }

    async fn own_link(&self, reserved: &Reserved) -> Option<(&Arc<Backend>, Link)> {
        let last = reserved.backend()?;
        let backend = self.upstream.backends.all.iter().find(|it| Arc::ptr_eq(it, &last))?;
        Some((backend, reserved.take(backend).await?))
    }

    /// `None` lets the backend choose.
    fn only(&self) -> Option<Protocol> {
        match (self.kind, &self.upstream.tls) {
            (Kind::Ordinary, _) if self.reserved.is_some() => Some(Protocol::Http1),
            (Kind::Upgrade, _) | (Kind::Ordinary, None) => Some(Protocol::Http1),
            (Kind::Grpc, None) => Some(Protocol::Http2),
            (Kind::Ordinary | Kind::Grpc, Some(_)) => None,
        }
    }

    async fn reach(
        &self,
        backend: &Arc<Backend>,
        reuse: Option<Reuse>,
        is_wary: bool,
    ) -> Result<Link, Failure> {
        if let Some(reuse) = reuse.filter(|_| !backend.pool.is_empty()) {
            if is_wary {
                let confirmed = backend.confirm(JUST_NOW, self.limits.connect_timeout).await;
                confirmed.map_err(|failure| failure.at(&backend.address))?;
            }
            if let Some(link) = Link::take(backend, self.only(), reuse) {
                return Ok(link);
            }
        }
        Link::open(backend, self.upstream.tls.as_deref(), self.only(), self.limits).await
    }

    async fn attempt(
        &self,
        backend: &Arc<Backend>,
        link: &mut Link,
        mut request: Request<Upload>,
        turn: &Retry<'_, impl Fn(Failure) -> Cause>,
    ) -> Result<Response<Incoming>, Miss<Fault>> {
        let scheme = if self.upstream.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
        headers::translate(&mut request, link.protocol(), self.authority, scheme)
            .map_err(|error| Cause::BadRequest.because(error))?;
        let are_several = self.upstream.backends.are_several();
        let (is_repeatable, may_come_back) =
            (is_repeatable(&request), are_several && link.leads_to_a_proxy());
        let sending = request.body().follow(may_come_back);
        let head = (is_repeatable || may_come_back).then(|| copy_head(&request));
        let again = |is_safe: bool| {
            let head = head.filter(|_| is_safe)?;
            sending.rewind().map(|body| Box::new(head.map(|()| body)))
        };

        let allowance = if link.leads_to_a_proxy() { self.limits.hold_allowance } else { Duration::ZERO };
        let answer = if self.kind == Kind::Grpc && !are_several {
            Ok(link.send(request).await)
        } else {
            let mut answer = pin!(link.send(request));
            // One timer serves a prompt answer.
            let prompt = if are_several { QUIET } else { Duration::MAX };
            let prompt = prompt.min(self.limits.response_timeout.0);
            match timeout(prompt, &mut answer).await {
                Ok(answer) => Ok(answer),
                Err(_) => {
                    let other = turn.best_but(|other| Arc::ptr_eq(other, backend));
                    let can_move = is_repeatable && other.is_some_and(|other| !other.is_benched());
                    let stalled = self.until_stalled(&sending, prompt, allowance);
                    Box::pin(unless(answer, stalled, self.until_silent(backend, can_move))).await
                }
            }
        };
        let mut failed = match answer {
            Ok(Ok(response)) => {
                let undelivered = hop::undelivered(&response, link);
                let is_misdirected = response.status() == StatusCode::MISDIRECTED_REQUEST;
                let why = match undelivered.filter(|_| are_several) {
                    // The connection leads to a route that has changed since it was opened.
                    verdict if is_misdirected && (link.is_reused || verdict.is_some()) => {
                        Fault::Connection(Cause::Terminated.because("it no longer serves the name"))
                    }
                    Some(cause) => Fault::Backend(cause.because("its proxy could not deliver the request")),
                    None => return Ok(response),
                };
                return Err(Miss { why, again: again(is_repeatable || undelivered.is_some()) });
            }
            Ok(Err(failed)) => failed,
            Err(why @ Fault::Backend(_)) => return Err(Miss { why, again: again(is_repeatable) }),
            Err(why) => return Err(Miss { why, again: None }),
        };
        if sending.progress().is_some_and(|progress| progress.stage == Stage::Abandoned) {
            return Err(Cause::BadRequest.because("the client broke off its upload").into());
        }
        let again = failed.take_message().map(Box::new).or_else(|| again(is_repeatable));
        Err(Miss { why: Fault::Connection(blame(failed.error())), again })
    }

    /// Until nothing has moved for the response timeout, of which `waited` has passed.
    async fn until_stalled(&self, sending: &Sending, waited: Duration, allowance: Duration) -> Fault {
        // A gRPC stream may send no head until its first message, and has deadlines of its own.
        if self.kind == Kind::Grpc {
            return std::future::pending().await;
        }
        let limit = self.limits.response_timeout;
        let mut since = Instant::now().checked_sub(waited).unwrap_or_else(Instant::now);
        loop {
            sleep_until(since + limit.0 + allowance).await;
            match sending.progress() {
                Some(Progress { moved_at, .. }) if moved_at > since => since = moved_at,
                Some(Progress { stage: Stage::AwaitingClient | Stage::Abandoned, .. }) => {
                    let detail = format!("the upload stalled for {limit}");
                    return Fault::Request(Cause::BadRequest.because(detail));
                }
                Some(Progress { stage: Stage::AwaitingBackend, .. }) | None => {
                    let detail = format!("no answer within {limit}");
                    return Fault::Connection(Cause::ResponseTimeout.because(detail));
                }
            }
        }
    }

    /// Until the backend's machine is found cut off. A request that would then fail waits longer.
    async fn until_silent(&self, backend: &Backend, can_move: bool) -> Fault {
        if !self.upstream.backends.are_several() {
            return std::future::pending().await;
        }
        let limit = if can_move { QUIET } else { self.limits.connect_timeout };
        loop {
            if let Err(failure) = backend.confirm(QUIET, limit).await {
                return Fault::Backend(failure);
            }
            sleep(QUIET).await;
        }
    }
}

async fn unless<T>(
    answer: Pin<&mut impl Future<Output = T>>,
    stalled: impl Future<Output = Fault>,
    silent: impl Future<Output = Fault>,
) -> Result<T, Fault> {
    tokio::select! {
        biased;
        answer = answer => Ok(answer),
        fault = stalled => Err(fault),
        fault = silent => Err(fault),
    }
}

fn is_repeatable(request: &Request<Upload>) -> bool {
    request.body().is_absent() && request.method().is_idempotent()
}

fn copy_head(request: &Request<Upload>) -> Request<()> {
    let mut copy = Request::new(());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.version_mut() = request.version();
    *copy.headers_mut() = request.headers().clone();
    *copy.extensions_mut() = request.extensions().clone();
    copy
}
