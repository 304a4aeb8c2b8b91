//! One request: its route in the table of the moment, and the response that the client gets.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header::UPGRADE};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;

use super::{
    Upload, authority,
    body::Download,
    exchange::{Exchange, Kind},
    headers::{self, Origin},
    reply,
};
use crate::{
    connection::{Client, tunnel},
    failure::{Cause, Failure},
    route::Route,
    trust::EdgeProof,
};

/// What the requests of one connection have in common.
pub struct Session {
    pub client: Client,
    ip: HeaderValue,
    /// From the handshake: the only host that this connection serves.
    name: String,
    proof: Option<EdgeProof>,
}

impl Session {
    pub fn new(client: Client, name: String, proof: Option<EdgeProof>) -> Option<Self> {
        Some(Self { ip: client.ip.to_string().try_into().ok()?, client, name, proof })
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

pub async fn forward(session: &Arc<Session>, request: Request<Incoming>) -> Response<Download> {
    let method = request.method().clone();
    relay(session, request).await.unwrap_or_else(|cause| reply::failed(cause, &method))
}

/// A failure has been recorded by the time it is returned.
async fn relay(session: &Arc<Session>, mut request: Request<Incoming>) -> Result<Response<Download>, Cause> {
    let client = &session.client;
    let found = session.route();
    let Some((route, termination, is_edge)) =
        found.as_ref().and_then(|(route, is_edge)| Some((route, route.termination()?, *is_edge)))
    else {
        // 421 tells the client to connect again, and so to find whatever serves the name now.
        let failure = Cause::Misdirected.because(format_args!("{} is no longer an l7 route", session.name));
        client.tally.record(&failure, Some(client.ip));
        return Err(failure.cause);
    };
    let record = |failure: Failure| {
        route.tally.record(&failure, Some(client.ip));
        failure.cause
    };
    route.tally.served.fetch_add(1, Relaxed);
    let authority = session.authority(&request).map_err(record)?;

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
    let exchange = Exchange { termination, limits: &client.shared.limits, authority: &authority, kind };
    let (mut response, link) = exchange.run(request.map(Upload::new), record).await?;

    // An HTTP/1.0 backend must not cost the client its keep-alive.
    *response.version_mut() = Version::HTTP_11;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        headers::strip(response.headers_mut(), |_| false);
        return Ok(response.map(|body| Download::relayed(body, link, route.tally.clone())));
    }
    link.retire();
    let Some((asked, near)) = upgrade else {
        return Err(record(Cause::BackendHttp.because("the backend switched protocols unasked")));
    };
    let agreed = response.headers().get(UPGRADE).cloned().unwrap_or(asked);
    headers::strip(response.headers_mut(), |_| false);
    headers::set_upgrade(response.headers_mut(), agreed);
    tokio::spawn(join(near, hyper::upgrade::on(&mut response), session.clone()));
    Ok(response.map(|_| Download::own("")))
}

/// Holds the session so that the tunnel still counts as a connection.
async fn join(near: OnUpgrade, far: OnUpgrade, _session: Arc<Session>) {
    if let Ok((near, far)) = tokio::try_join!(near, far) {
        tunnel(TokioIo::new(near), TokioIo::new(far)).await;
    }
}
