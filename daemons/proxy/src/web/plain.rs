//! Plain HTTP on an edge: ACME's challenges, and a redirect for everything else. It reaches no backend.

use std::{convert::Infallible, future::ready};

use http::{HeaderValue, Request, Response, StatusCode, header::LOCATION};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::{authority, reply, serve};
use crate::{
    client::Client,
    download::Download,
    failure::{Cause, Failure},
    listener::wildcard_for,
    protocol::LARGEST_HEAD,
    table::Plain,
};

const CHALLENGES: &str = "/.well-known/acme-challenge/";

fn answer(plain: &Plain, request: &Request<Incoming>) -> Result<Response<Download>, Failure> {
    let authority = authority::of(request)?;
    let host = authority.as_ref().map_or("", |authority| authority::split(authority).0).to_ascii_lowercase();
    let token = request.uri().path().strip_prefix(CHALLENGES);
    let proof =
        |token: &str| plain.challenges.get(token).or(plain.challenges.get(&format!("{host}/{token}")));
    if let Some(proof) = token.and_then(proof) {
        return Ok(reply::text(StatusCode::OK, proof.clone(), request.method()));
    }
    if !plain.hostnames.contains(host.as_str())
        && wildcard_for(&host).is_none_or(|it| !plain.hostnames.contains(&*it))
    {
        return Err(Cause::UnknownName.because(format_args!("no redirect for {host}")));
    }
    let target = request.uri().path_and_query().map(|target| target.as_str());
    let target = target.filter(|target| target.starts_with('/')).unwrap_or("/");
    let location = HeaderValue::try_from(format!("https://{host}{}{target}", plain.port_suffix))
        .map_err(|error| Cause::BadRequest.because(error))?;
    let mut response = reply::text(StatusCode::PERMANENT_REDIRECT, String::new(), request.method());
    response.headers_mut().insert(LOCATION, location);
    Ok(response)
}

pub async fn serve_plain(tcp: TcpStream, client: Client) {
    let service = service_fn(|request| {
        let answer = match client.shared.table.load().plain.served() {
            Some(plain) => answer(plain, &request),
            None => Err(Cause::UnknownName.because("plain HTTP is no longer served")),
        };
        ready(Ok::<_, Infallible>(answer.unwrap_or_else(|failure| {
            let cause = failure.cause;
            client.tally.record(&failure.at("plain HTTP"), Some(client.ip));
            reply::failed(cause, request.method())
        })))
    });
    let connection = serve::http1(&client, LARGEST_HEAD).serve_connection(TokioIo::new(tcp), service);
    serve::note_malformed(connection.await, &client);
}
