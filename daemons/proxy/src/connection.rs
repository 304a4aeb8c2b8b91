//! A client's connection, from its acceptance until a route takes it over.

use std::{net::SocketAddr, sync::Arc};

use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{Instant, timeout_at},
};
use tokio_rustls::server::{StartHandshake, TlsStream};

use crate::{
    backend::InFlight,
    client::{Client, Shared},
    client_hello::{self, PeekedHello},
    failure::{Cause, Failure},
    host::{Termination, VirtualHost},
    splice,
    streams::{self, Passage},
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
        shared.workers.serve(tcp, |tcp| web::serve_plain(tcp, client));
    }
}

pub fn take(shared: &Arc<Shared>, tcp: TcpStream) {
    let client = local_address(&tcp).and_then(|local| {
        let tally = shared.table.load().listener_at(local)?.tally.clone();
        Client::admit(shared, &tcp, local, tally)
    });
    let Some(client) = client else { return };
    shared.workers.serve(tcp, |tcp| async move {
        // Boxed, so that a long connection does not carry the handshake's memory.
        match Box::pin(open(tcp, &client)).await {
            Some(Opened::Passed { near, far, flight }) => {
                splice::join(near, far).await;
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

async fn open(tcp: TcpStream, client: &Client) -> Option<Opened> {
    let whole_port = {
        let table = client.shared.table.load();
        table.listener_at(client.local)?.whole_port().map(|(name, route)| (name.clone(), route.clone()))
    };
    let Some((name, route)) = whole_port else { return open_tls(tcp, client).await };
    match streams::pass(&tcp, &[], client, name.as_str(), route).await {
        Passage::Open(far, flight) => Some(Opened::Passed { near: tcp, far, flight }),
        Passage::Failed | Passage::ClientLeft | Passage::Rerouted => None,
    }
}

async fn open_tls(mut tcp: TcpStream, client: &Client) -> Option<Opened> {
    let mut deadline = Instant::now() + client.shared.limits.handshake_timeout;
    let chosen = timeout_at(deadline, choose(&mut tcp, client)).await.unwrap_or_else(|_| Err(too_slow()));
    let (hello, name, mut host) =
        chosen.map_err(|failure| client.tally.record(&failure, Some(client.ip))).ok()??;
    loop {
        // What goes wrong in a handshake is counted on the shortest path.
        let route = host.routes.last()?.clone();
        match &host.termination {
            Some(Ok(termination)) if termination.certificate.key().is_some() => {
                let opened = timeout_at(deadline, terminate(tcp, hello, name, termination)).await;
                let opened = opened.unwrap_or_else(|_| Err(too_slow()));
                return opened.map_err(|failure| route.record(failure, client.ip)).ok();
            }
            Some(_) => {
                route.record(Cause::Misconfigured.because(host.errors().join("; ")), client.ip);
                break;
            }
            None => match streams::pass(&tcp, &hello.raw, client, &name, route.clone()).await {
                Passage::Open(far, flight) => return Some(Opened::Passed { near: tcp, far, flight }),
                Passage::Failed => break,
                Passage::ClientLeft => return None,
                Passage::Rerouted => {}
            },
        }
        let Some(current) = client.host(&name) else {
            route.record(Cause::NoBackend.because("the route has left the table"), client.ip);
            break;
        };
        (host, deadline) = (current, Instant::now() + client.shared.limits.handshake_timeout);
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
) -> Result<Option<(PeekedHello, String, Arc<VirtualHost>)>, Failure> {
    let Some(hello) = PeekedHello::read(tcp).await? else { return Ok(None) };
    let detail = match hello.name() {
        Some(name) => match client.host(&name) {
            Some(host) => return Ok(Some((hello, name, host))),
            None => format!("no route for {name}"),
        },
        None => "the client sent no server name".to_owned(),
    };
    let _ = tcp.write_all(&client_hello::UNRECOGNIZED_NAME).await;
    Err(Cause::UnknownName.because(detail))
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
