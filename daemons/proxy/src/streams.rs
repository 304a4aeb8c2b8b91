//! Passing a connection's bytes through, for `l4` and `tcp` routes.

use std::{
    future::ready,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::{
    backend::{Backend, Backends, InFlight},
    client::Client,
    config::Limits,
    failure::{Cause, Failure},
    hold::{self, Hold},
    route::{Handling, Route},
};

pub enum Passage {
    Open(TcpStream, InFlight),
    /// It has been recorded.
    Failed,
    ClientLeft,
    /// The route has left the table, or is of another mode now.
    Rerouted,
}

/// Finds a backend, and gives it `read`: what has been taken from the client already.
pub async fn pass(
    near: &TcpStream,
    read: &[u8],
    client: &Client,
    name: &str,
    mut route: Arc<Route>,
) -> Passage {
    route.tally.served.fetch_add(1, Relaxed);
    let mut hold = Hold::default();
    loop {
        match &route.handling {
            Handling::Pass(..) if client.shared.pauses.covers(route.service()) => tokio::select! {
                () = client.shared.pauses.until_over(route.service()) => {}
                () = hold::until_closed(near), if !read.is_empty() => return Passage::ClientLeft,
            },
            Handling::Pass(backends, _) if backends.all.is_empty() => {
                // Without TLS, a client that has closed its side may still await an answer.
                let waited = tokio::select! {
                    biased;
                    waited = hold.wait(client, name, &route) => waited,
                    () = hold::until_closed(near), if !read.is_empty() => return Passage::ClientLeft,
                };
                if waited.map_err(|failure| route.record(failure, client.ip)).is_err() {
                    return Passage::Failed;
                }
            }
            Handling::Pass(backends, announcing) => {
                let Ok(from) = near.peer_addr() else { return Passage::ClientLeft };
                let line = announcing.as_ref().and_then(|it| it.line(from, client.local));
                match connect(line.as_ref().map_or(read, String::as_bytes), backends, &route, client).await {
                    Some((far, flight)) => return Passage::Open(far, flight),
                    None if client.is_routed_by(name, &route) => return Passage::Failed,
                    None => {}
                }
            }
            Handling::Refuse(error) => {
                route.record(Cause::Misconfigured.because(error), client.ip);
                return Passage::Failed;
            }
            Handling::Forward(..) => return Passage::Rerouted,
        }
        // The table has changed meanwhile.
        let Some(current) = client.current(name, &route) else { return Passage::Rerouted };
        route = current;
    }
}

/// The first backend that takes the greeting. Records each that does not.
async fn connect(
    greeting: &[u8],
    backends: &Backends,
    route: &Route,
    client: &Client,
) -> Option<(TcpStream, InFlight)> {
    let Limits { connect_timeout: limit, head_start, .. } = client.shared.limits;
    let mut turn = backends.turn(|failure| route.record(failure, client.ip));
    loop {
        let (backend, mut far) =
            turn.race(head_start, |backend| backend.dial(limit, limit, |far| ready(Ok(far)))).await?;
        match greet(backend, &mut far, greeting).await {
            Ok(flight) => return Some((far, flight)),
            Err(failure) => turn.pass_over(backend, failure.at(&backend.address)),
        }
    }
}

async fn greet(backend: &Arc<Backend>, far: &mut TcpStream, greeting: &[u8]) -> Result<InFlight, Failure> {
    let flight = backend.board()?;
    far.write_all(greeting).await.map_err(|error| Cause::Terminated.because(error))?;
    Ok(flight)
}
