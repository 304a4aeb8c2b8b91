//! One request: its route in the table of the moment, and the response that the client gets.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use http::{HeaderValue, Request, Response, StatusCode, Version, header::UPGRADE};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;

use super::{
    body::Download,
    exchange::{Exchange, Kind, Miss},
    headers, hop, reply,
    session::Session,
};
use crate::{
    backend::Link, failure::Cause, hold::Hold, metrics::Stopwatch, requests::Pending, route::Route,
    tcp::tunnel, upload::Upload,
};

/// Why the proxy answers a request itself. It has been recorded.
enum Refusal {
    /// The request is safe to send elsewhere.
    Undelivered(Cause),
    Failed(Cause),
}

fn misdirected(Session { client, name, .. }: &Session) -> Refusal {
    // 421 tells the client to connect again, and so to find whatever serves the name now.
    let failure = Cause::Misdirected.because(format_args!("{name} is no longer an l7 route"));
    client.tally.record(&failure, Some(client.ip));
    Refusal::Undelivered(failure.cause)
}

pub async fn forward(session: &Arc<Session>, request: Request<Incoming>) -> Response<Download> {
    let method = request.method().clone();
    let (mut stopwatch, mut pending) = (None, None);
    let mut response = match relay(session, request, &mut stopwatch, &mut pending).await {
        Ok(response) => response,
        Err(Refusal::Undelivered(cause)) if session.is_between_proxies => {
            let mut response = reply::failed(cause, &method);
            hop::mark_undelivered(&mut response, cause);
            response
        }
        Err(Refusal::Undelivered(cause) | Refusal::Failed(cause)) => reply::failed(cause, &method),
    };
    if let Some(stopwatch) = stopwatch {
        stopwatch.stop(response.status());
    }
    pending.iter_mut().for_each(|pending| pending.answer(response.status()));
    response.body_mut().pending = pending;
    response
}

async fn relay(
    session: &Arc<Session>,
    mut request: Request<Incoming>,
    stopwatch: &mut Option<Stopwatch>,
    pending: &mut Option<Pending>,
) -> Result<Response<Download>, Refusal> {
    let client = &session.client;
    let (mut route, origin) = session.route(request.headers()).ok_or_else(|| misdirected(session))?;
    let termination = route.termination().ok_or_else(|| misdirected(session))?;
    if session.is_between_proxies && request.headers().contains_key(hop::PROBE) {
        let answer = Box::pin(hop::answer_probe(&termination.backends, &client.shared.limits));
        return answer.await.map_err(Refusal::Undelivered);
    }
    route.tally.served.fetch_add(1, Relaxed);
    *stopwatch = Stopwatch::start(&client.shared, &route);
    // An edge has counted it already.
    *pending = (!origin.is_edge).then(|| Pending::new(&route.requests, origin.ip, &request));
    let authority =
        session.authority(&request).map_err(|failure| Refusal::Failed(route.record(failure, client.ip)))?;

    let upgrade =
        headers::wanted_upgrade(&request).map(|protocol| (protocol, hyper::upgrade::on(&mut request)));
    headers::prepare_request(request.headers_mut(), &origin, &authority);
    let kind = match &upgrade {
        Some((protocol, _)) => {
            headers::set_upgrade(request.headers_mut(), protocol.clone());
            Kind::Upgrade
        }
        None if headers::is_grpc(request.headers()) => Kind::Grpc,
        None => Kind::Ordinary,
    };
    let (mut response, link) =
        deliver(session, &mut route, request.map(Upload::new), &authority, kind).await?;
    if response.status().is_server_error() {
        route.record(
            Cause::ServerError.because(format_args!("the backend answered {}", response.status())),
            client.ip,
        );
    }
    if hop::is_last(&response, &link) {
        link.retire();
    }
    let speaks_for_a_worker = |name: &str| name == hop::UNDELIVERED || name == hop::LAST;

    // An HTTP/1.0 backend must not cost the client its keep-alive.
    *response.version_mut() = Version::HTTP_11;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        headers::strip(response.headers_mut(), speaks_for_a_worker);
        return Ok(response.map(|body| Download::relayed(body, link, route.tally.clone())));
    }
    link.retire();
    let Some((asked, near)) = upgrade else {
        let failure = Cause::BackendHttp.because("the backend switched protocols unasked");
        return Err(Refusal::Failed(route.record(failure, client.ip)));
    };
    let agreed = response.headers().get(UPGRADE).cloned().unwrap_or(asked);
    headers::strip(response.headers_mut(), speaks_for_a_worker);
    headers::set_upgrade(response.headers_mut(), agreed);
    tokio::spawn(join(near, hyper::upgrade::on(&mut response), session.clone()));
    Ok(response.map(|_| Download::own("")))
}

/// Follows the table for as long as the request has gone nowhere, and leaves `route` at the one that took it.
async fn deliver(
    session: &Session,
    route: &mut Arc<Route>,
    mut request: Request<Upload>,
    authority: &HeaderValue,
    kind: Kind,
) -> Result<(Response<Incoming>, Link), Refusal> {
    let (client, mut hold, reserved) = (&session.client, Hold::default(), session.reserved(&request));
    loop {
        let termination = route.termination().ok_or_else(|| misdirected(session))?;
        let record = |failure| route.record(failure, client.ip);
        if client.shared.pauses.covers(route.service()) {
            Box::pin(client.shared.pauses.until_over(route.service())).await;
        } else if termination.backends.all.is_empty() {
            tokio::select! {
                biased;
                waited = Box::pin(hold.wait(client, &session.name, route)) => {
                    waited.map_err(|failure| Refusal::Undelivered(record(failure)))?;
                }
                () = request.body().until_abandoned() => {
                    let failure = Cause::BadRequest.because("the client broke off its upload");
                    return Err(Refusal::Failed(record(failure)));
                }
            }
        } else {
            let exchange = Exchange {
                termination,
                limits: &client.shared.limits,
                authority,
                kind,
                reserved: reserved.as_ref(),
            };
            request = match exchange.run(request, record).await {
                Ok(answered) => return Ok(answered),
                Err(Miss { why, again: None }) => return Err(Refusal::Failed(why)),
                Err(Miss { why, .. }) if client.is_routed_by(&session.name, route) => {
                    return Err(Refusal::Undelivered(why));
                }
                Err(Miss { again: Some(again), .. }) => *again,
            };
        }
        *route = client.route(&session.name).ok_or_else(|| misdirected(session))?;
    }
}

/// Holds the session so that the tunnel still counts as a connection.
async fn join(near: OnUpgrade, far: OnUpgrade, _session: Arc<Session>) {
    if let Ok((near, far)) = tokio::try_join!(near, far) {
        tunnel(TokioIo::new(near), TokioIo::new(far)).await;
    }
}
