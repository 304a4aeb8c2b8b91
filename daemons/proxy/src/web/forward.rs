//! One request: its route in the table of the moment, and the response that the client gets.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use http::{
    HeaderValue, Request, Response, StatusCode, Version,
    header::{SET_COOKIE, UPGRADE},
};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;

use super::{
    admission::{Admission, FORWARDED_PREFIX, Verdict},
    exchange::{Exchange, Kind, Miss},
    headers::{self, Origin},
    hop, path, reply,
    session::Session,
};
use crate::{
    backend::{Link, Upstream},
    download::Download,
    failure::Cause,
    hold::Hold,
    host::VirtualHost,
    metrics::Stopwatch,
    requests::Pending,
    route::{Handling, Route},
    tcp::tunnel,
    upload::Upload,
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

/// What is known of a request by the time that it is answered.
#[derive(Default)]
struct Notes {
    stopwatch: Option<Stopwatch>,
    pending: Option<Pending>,
    /// If it has rules.
    ruled_by: Option<Arc<Route>>,
    cookies: Vec<HeaderValue>,
}

pub async fn forward(session: &Arc<Session>, request: Request<Incoming>) -> Response<Download> {
    let (method, mut notes) = (request.method().clone(), Notes::default());
    let mut response = match relay(session, request, &mut notes).await {
        Ok(response) => response,
        Err(Refusal::Undelivered(cause)) if session.is_between_proxies => {
            let mut response = reply::failed(cause, &method);
            hop::mark_undelivered(&mut response, cause);
            response
        }
        Err(Refusal::Undelivered(cause) | Refusal::Failed(cause)) => reply::failed(cause, &method),
    };
    let Notes { stopwatch, mut pending, ruled_by, cookies } = notes;
    if let Some(rules) = ruled_by.as_deref().and_then(Route::rules) {
        rules.set_headers(response.headers_mut());
        cookies.into_iter().for_each(|cookie| _ = response.headers_mut().append(SET_COOKIE, cookie));
    }
    if let Some(stopwatch) = stopwatch {
        stopwatch.stop(response.status());
    }
    pending.iter_mut().for_each(|pending| pending.answer(response.status()));
    response.body_mut().pending = pending;
    response
}

fn upstream_of<'a>(route: &'a Route, session: &Session) -> Result<&'a Upstream, Refusal> {
    match &route.handling {
        Handling::Forward(upstream, _) => Ok(upstream),
        Handling::Refuse(error) => {
            Err(Refusal::Undelivered(route.record(Cause::Misconfigured.because(error), session.client.ip)))
        }
        Handling::Pass(..) => Err(misdirected(session)),
    }
}

fn choose<B>(
    host: &VirtualHost,
    request: &mut Request<B>,
    session: &Session,
    origin: &Origin,
) -> Result<Arc<Route>, Refusal> {
    path::choose(host, request).map_err(|failure| {
        session.client.tally.record(&failure, Some(origin.ip));
        Refusal::Undelivered(failure.cause)
    })
}

async fn relay(
    session: &Arc<Session>,
    mut request: Request<Incoming>,
    notes: &mut Notes,
) -> Result<Response<Download>, Refusal> {
    let client = &session.client;
    let (host, origin) = session.host(request.headers()).ok_or_else(|| misdirected(session))?;
    let mut route = choose(&host, &mut request, session, &origin)?;
    drop(host);
    if session.is_between_proxies && request.headers().contains_key(hop::PROBE) {
        let answer =
            Box::pin(hop::answer_probe(&upstream_of(&route, session)?.backends, &client.shared.limits));
        return answer.await.map_err(Refusal::Undelivered);
    }
    route.tally.served.fetch_add(1, Relaxed);
    // The maintenance page is no failure of the service's.
    if !route.rules().is_some_and(|rules| rules.is_in_maintenance) {
        notes.stopwatch = Stopwatch::start(&client.shared, &route);
        // An edge has counted it already.
        notes.pending = (!origin.is_edge).then(|| Pending::new(&route.requests, origin.ip, &request));
    }
    let authority =
        session.authority(&request).map_err(|failure| Refusal::Failed(route.record(failure, origin.ip)))?;

    let upgrade =
        headers::wanted_upgrade(&request).map(|protocol| (protocol, hyper::upgrade::on(&mut request)));
    let is_believed = origin.is_edge || route.is_verifier(request.uri().path());
    headers::prepare_request(request.headers_mut(), &origin, &authority, is_believed);
    let kind = match &upgrade {
        Some((protocol, _)) => {
            headers::set_upgrade(request.headers_mut(), protocol.clone());
            Kind::Upgrade
        }
        None if headers::is_grpc(request.headers()) => Kind::Grpc,
        None => Kind::Ordinary,
    };
    let (mut request, mut hold) = (request.map(Upload::new), Hold::default());
    let mut admitted_by: Option<Arc<Route>> = None;
    // For as long as the request has gone nowhere, it follows the table, whose paths and rules may change.
    let (mut response, link) = loop {
        let mut whole_target = None;
        if let Some(rules) = route.rules() {
            notes.ruled_by = Some(route.clone());
            let limits = &client.shared.limits;
            let admission =
                Admission { route: &route, rules, origin: &origin, authority: &authority, limits };
            let refuse = |failure| Refusal::Failed(route.record(failure, origin.ip));
            if !admitted_by.as_ref().is_some_and(|earlier| earlier.has_the_rules_of(&route)) {
                match Box::pin(admission.judge(&mut request)).await.map_err(refuse)? {
                    Verdict::Admitted(cookies) => {
                        (notes.cookies, admitted_by) = (cookies, Some(route.clone()))
                    }
                    Verdict::Answered(response) => return Ok(response),
                }
            }
            whole_target = admission.strip_path(&mut request).map_err(refuse)?;
        }
        request = match deliver(session, &route, request, &authority, kind, &mut hold).await? {
            Delivery::Answered(response, link) => break (response, link),
            Delivery::Rerouted(request) => *request,
        };
        if let Some(target) = whole_target {
            *request.uri_mut() = target;
            request.headers_mut().remove(FORWARDED_PREFIX);
        }
        let host = client.host(&session.name).ok_or_else(|| misdirected(session))?;
        route = choose(&host, &mut request, session, &origin)?;
    };
    if response.status().is_server_error() {
        route.record(
            Cause::ServerError.because(format_args!("the backend answered {}", response.status())),
            client.ip,
        );
    }
    if hop::is_last(&response, &link) {
        link.retire();
    }

    // An HTTP/1.0 backend must not cost the client its keep-alive.
    *response.version_mut() = Version::HTTP_11;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        headers::strip(response.headers_mut(), hop::speaks_for_a_worker);
        return Ok(response.map(|body| Download::relayed(body, link, route.tally.clone())));
    }
    link.retire();
    let Some((asked, near)) = upgrade else {
        let failure = Cause::BackendHttp.because("the backend switched protocols unasked");
        return Err(Refusal::Failed(route.record(failure, client.ip)));
    };
    let agreed = response.headers().get(UPGRADE).cloned().unwrap_or(asked);
    headers::strip(response.headers_mut(), hop::speaks_for_a_worker);
    headers::set_upgrade(response.headers_mut(), agreed);
    tokio::spawn(join(near, hyper::upgrade::on(&mut response), session.clone()));
    Ok(response.map(|_| Download::own("")))
}

enum Delivery {
    Answered(Response<Incoming>, Link),
    /// It has gone nowhere, and the table may have changed.
    Rerouted(Box<Request<Upload>>),
}

async fn deliver(
    session: &Session,
    route: &Arc<Route>,
    request: Request<Upload>,
    authority: &HeaderValue,
    kind: Kind,
    hold: &mut Hold,
) -> Result<Delivery, Refusal> {
    let (client, upstream) = (&session.client, upstream_of(route, session)?);
    let record = |failure| route.record(failure, client.ip);
    if client.shared.pauses.covers(route.service()) {
        Box::pin(client.shared.pauses.until_over(route.service())).await;
        return Ok(Delivery::Rerouted(request.into()));
    }
    if upstream.backends.all.is_empty() {
        tokio::select! {
            biased;
            waited = Box::pin(hold.wait(client, &session.name, route)) => {
                waited.map_err(|failure| Refusal::Undelivered(record(failure)))?;
            }
            () = request.body().until_abandoned() => {
                return Err(Refusal::Failed(record(Cause::BadRequest.because("the client broke off its upload"))));
            }
        }
        return Ok(Delivery::Rerouted(request.into()));
    }
    let reserved = session.reserved(&request);
    let exchange =
        Exchange { upstream, limits: &client.shared.limits, authority, kind, reserved: reserved.as_ref() };
    match exchange.run(request, record).await {
        Ok((response, link)) => Ok(Delivery::Answered(response, link)),
        Err(Miss { why, again: None }) => Err(Refusal::Failed(why)),
        Err(Miss { why, .. }) if client.is_routed_by(&session.name, route) => Err(Refusal::Undelivered(why)),
        Err(Miss { again: Some(again), .. }) => Ok(Delivery::Rerouted(again)),
    }
}

/// Holds the session so that the tunnel still counts as a connection.
async fn join(near: OnUpgrade, far: OnUpgrade, _session: Arc<Session>) {
    if let Ok((near, far)) = tokio::try_join!(near, far) {
        tunnel(TokioIo::new(near), TokioIo::new(far)).await;
    }
}
