//! One request: its route in the table of the moment, and the response that the client gets.

use std::sync::{Arc, OnceLock, atomic::Ordering::Relaxed};

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header::UPGRADE};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;

use super::{
    authority,
    body::Download,
    exchange::{Exchange, Kind, Miss},
    headers::{self, Origin},
    hop, reply,
};
use crate::{
    backend::{Link, Reserved},
    client::Client,
    failure::{Cause, Failure},
    hold::Hold,
    metrics::Stopwatch,
    requests::Pending,
    route::Route,
    tcp::tunnel,
    trust::EdgeProof,
    upload::Upload,
};

/// What the requests of one connection have in common.
pub struct Session {
    pub client: Client,
    ip: HeaderValue,
    /// From the handshake: the only host that this connection serves.
    name: String,
    proof: Option<EdgeProof>,
    is_between_proxies: bool,
    reserved: OnceLock<Arc<Reserved>>,
}

impl Session {
    pub fn new(
        client: Client,
        name: String,
        proof: Option<EdgeProof>,
        is_between_proxies: bool,
    ) -> Option<Self> {
        Some(Self {
            ip: client.ip.to_string().try_into().ok()?,
            client,
            name,
            proof,
            is_between_proxies,
            reserved: OnceLock::new(),
        })
    }

    pub fn is_from_edge(&self) -> bool {
        self.proof.is_some()
    }

    /// The route, and whether its listener takes the client for an edge.
    fn route(&self) -> Option<(Arc<Route>, bool)> {
        let table = self.client.shared.table.load();
        let listener = table.listener_at(self.client.local)?;
        let is_edge = self.proof.as_ref().is_some_and(|proof| proof.satisfies(&listener.trust));
        Some((listener.route(&self.name)?.clone(), is_edge))
    }

    /// From the first request that signs in a connection, the client has one of its own.
    fn reserved(&self, request: &Request<Upload>) -> Option<Arc<Reserved>> {
        match headers::signs_in_connection(request.headers()) {
            false => self.reserved.get().cloned(),
            // An edge's HTTP/2 connection carries many clients.
            true if self.is_between_proxies && request.version() == Version::HTTP_2 => Some(Arc::default()),
            true => Some(self.reserved.get_or_init(Arc::default).clone()),
        }
    }

    fn misdirected(&self) -> Refusal {
        // 421 tells the client to connect again, and so to find whatever serves the name now.
        let failure = Cause::Misdirected.because(format_args!("{} is no longer an l7 route", self.name));
        self.client.tally.record(&failure, Some(self.client.ip));
        Refusal::Undelivered(failure.cause)
    }

    fn authority(&self, request: &Request<Incoming>) -> Result<HeaderValue, Failure> {
        if request.method() == Method::CONNECT {
            return Err(Cause::BadRequest.because("CONNECT is not served"));
        }
        match authority::of(request)? {
            Some(authority) if authority::split(&authority).0.eq_ignore_ascii_case(&self.name) => {
                Ok(authority)
            }
            Some(authority) => {
                let asked = String::from_utf8_lossy(authority.as_bytes());
                Err(Cause::Misdirected.because(format_args!("a request for {asked}")))
            }
            None => HeaderValue::from_str(&self.name).map_err(|error| Cause::BadRequest.because(error)),
        }
    }
}

/// Why the proxy answers a request itself. It has been recorded.
enum Refusal {
    /// The request is safe to send elsewhere.
    Undelivered(Cause),
    Failed(Cause),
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
    let (mut route, is_edge) = session.route().ok_or_else(|| session.misdirected())?;
    let termination = route.termination().ok_or_else(|| session.misdirected())?;
    if session.is_between_proxies && request.headers().contains_key(hop::PROBE) {
        let answer = Box::pin(hop::answer_probe(&termination.backends, &client.shared.limits));
        return answer.await.map_err(Refusal::Undelivered);
    }
    route.tally.served.fetch_add(1, Relaxed);
    *stopwatch = Stopwatch::start(&client.shared, &route);
    // An edge has counted it already.
    *pending = (!is_edge).then(|| Pending::new(&route.requests, client.ip, &request));
    let authority =
        session.authority(&request).map_err(|failure| Refusal::Failed(route.record(failure, client.ip)))?;

    let upgrade =
        headers::wanted_upgrade(&request).map(|protocol| (protocol, hyper::upgrade::on(&mut request)));
    headers::prepare_request(
        request.headers_mut(),
        &Origin { ip: &session.ip, authority: &authority, is_edge },
    );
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
    let speaks_for_a_worker = |name: &str| name == hop::UNDELIVERED;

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
        let termination = route.termination().ok_or_else(|| session.misdirected())?;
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
        *route = client.route(&session.name).ok_or_else(|| session.misdirected())?;
    }
}

/// Holds the session so that the tunnel still counts as a connection.
async fn join(near: OnUpgrade, far: OnUpgrade, _session: Arc<Session>) {
    if let Ok((near, far)) = tokio::try_join!(near, far) {
        tunnel(TokioIo::new(near), TokioIo::new(far)).await;
    }
}
