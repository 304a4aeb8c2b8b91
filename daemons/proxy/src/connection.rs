//! A client's connection, from its acceptance until a route takes it over.

use std::{
    future::ready,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{Instant, timeout_at},
};
use tokio_rustls::server::{StartHandshake, TlsStream};

use crate::{
    backend::{Backend, Backends, InFlight},
    client::{Client, Shared},
    client_hello::{self, PeekedHello},
    config::Limits,
    failure::{Cause, Failure},
    hold::{self, Hold},
    route::{Handling, Route, Termination},
    tcp::tunnel,
    trust::EdgeProof,
    web,
};

/// A socket for every interface shows IPv4 addresses in their IPv6 form.
fn local_address(tcp: &TcpStream) -> Option<SocketAddr> {
    tcp.local_addr().ok().map(|local| SocketAddr::new(local.ip().to_canonical(), local.port()))
}

pub fn take_plain(shared: &Arc<Shared>, tcp: TcpStream) {
    let client =
        local_address(&tcp).and_then(|local| Client::admit(shared, &tcp, local, shared.tally.clone()));
    if let Some(client) = client {
        tokio::spawn(web::serve_plain(tcp, client));
    }
}

pub fn take_tls(shared: &Arc<Shared>, tcp: TcpStream) {
    let client = local_address(&tcp).and_then(|local| {
        let tally = shared.table.load().listener_at(local)?.tally.clone();
        Client::admit(shared, &tcp, local, tally)
    });
    let Some(client) = client else { return };
    tokio::spawn(async move {
        // Boxed, so that a long connection does not carry the handshake's memory.
        match Box::pin(open(tcp, &client)).await {
            Some(Opened::Passed { near, far, flight }) => {
                tunnel(near, far).await;
                drop(flight);
            }
            Some(Opened::Terminated { tls, name, proof }) => web::serve_tls(tls, client, name, proof).await,
            None => {}
        }
    });
}

/// Holds nothing of the table, so that a long connection keeps no old route alive.
enum Opened {
    Passed { near: TcpStream, far: TcpStream, flight: InFlight },
    Terminated { tls: Box<TlsStream<TcpStream>>, name: String, proof: Option<EdgeProof> },
}

async fn open(mut tcp: TcpStream, client: &Client) -> Option<Opened> {
    let mut deadline = Instant::now() + client.shared.limits.handshake_timeout;
    let chosen = timeout_at(deadline, choose(&mut tcp, client)).await.unwrap_or_else(|_| Err(too_slow()));
    let (hello, name, mut route) =
        chosen.map_err(|failure| client.tally.record(&failure, Some(client.ip))).ok()??;
    if matches!(route.handling, Handling::Pass(_)) {
        route.tally.served.fetch_add(1, Relaxed);
    }
    let mut hold = Hold::default();
    let failure = loop {
        match &route.handling {
            Handling::Pass(_) if client.shared.pauses.covers(route.service()) => tokio::select! {
                () = client.shared.pauses.until_over(route.service()) => {}
                () = hold::until_closed(&tcp) => return None,
            },
            Handling::Pass(backends) if backends.all.is_empty() => {
                let waited = tokio::select! {
                    biased;
                    waited = hold.wait(client, &name, &route) => waited,
                    () = hold::until_closed(&tcp) => return None,
                };
                if waited.map_err(|failure| route.record(failure, client.ip)).is_err() {
                    break None;
                }
            }
            Handling::Pass(backends) => match connect(&hello, backends, &route, client).await {
                Some((far, flight)) => return Some(Opened::Passed { near: tcp, far, flight }),
                None if client.is_routed_by(&name, &route) => break None,
                None => {}
            },
            Handling::Terminate(termination) if termination.certificate.key().is_some() => {
                let opened = timeout_at(deadline, terminate(tcp, hello, name, termination)).await;
                let opened = opened.unwrap_or_else(|_| Err(too_slow()));
                return opened.map_err(|failure| route.record(failure, client.ip)).ok();
            }
            Handling::Terminate(termination) => break termination.certificate.error(),
            Handling::Refuse(error) => break Some(error.clone()),
        }
        // The table has changed meanwhile.
        let Some(current) = client.route(&name) else {
            route.record(Cause::NoBackend.because("the route has left the table"), client.ip);
            break None;
        };
        (route, deadline) = (current, Instant::now() + client.shared.limits.handshake_timeout);
    };
    if let Some(error) = failure {
        route.tally.record(&Cause::Misconfigured.because(error), Some(client.ip));
    }
    let _ = tcp.write_all(&client_hello::INTERNAL_ERROR).await;
    None
}

fn too_slow() -> Failure {
    Cause::HandshakeTimeout.because("the client did not finish its handshake in time")
}

async fn choose(
    tcp: &mut TcpStream,
    client: &Client,
) -> Result<Option<(PeekedHello, String, Arc<Route>)>, Failure> {
    let Some(hello) = PeekedHello::read(tcp).await? else { return Ok(None) };
    let detail = match hello.name() {
        Some(name) => match client.route(&name) {
            Some(route) => return Ok(Some((hello, name, route))),
            None => format!("no route for {name}"),
        },
        None => "the client sent no server name".to_owned(),
    };
    let _ = tcp.write_all(&client_hello::UNRECOGNIZED_NAME).await;
    Err(Cause::UnknownName.because(detail))
}

/// The first backend that takes the hello. Records each that does not.
async fn connect(
    hello: &PeekedHello,
    backends: &Backends,
    route: &Route,
    client: &Client,
) -> Option<(TcpStream, InFlight)> {
    let Limits { connect_timeout: limit, head_start, .. } = client.shared.limits;
    let mut turn = backends.turn(|failure| route.record(failure, client.ip));
    loop {
        let (backend, mut far) =
            turn.race(head_start, |backend| backend.dial(limit, limit, |far| ready(Ok(far)))).await?;
        match greet(backend, &mut far, hello).await {
            Ok(flight) => return Some((far, flight)),
            Err(failure) => turn.pass_over(backend, failure.at(&backend.address)),
        }
    }
}

async fn greet(
    backend: &Arc<Backend>,
    far: &mut TcpStream,
    hello: &PeekedHello,
) -> Result<InFlight, Failure> {
    let flight = backend.board()?;
    far.write_all(&hello.raw).await.map_err(|error| Cause::Terminated.because(error))?;
    Ok(flight)
}

async fn terminate(
    tcp: TcpStream,
    hello: PeekedHello,
    name: String,
    route: &Termination,
) -> Result<Opened, Failure> {
    let handshake = StartHandshake::from_parts(hello.accepted, tcp).into_stream(route.server.clone());
    let tls = handshake.await.map_err(|error| Cause::HandshakeFailed.because(error))?;
    let proof = tls.get_ref().1.peer_certificates().and_then(|chain| EdgeProof::of(chain, &route.trust));
    Ok(Opened::Terminated { tls: Box::new(tls), name, proof })
}
