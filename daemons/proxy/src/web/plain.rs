//! Plain HTTP on an edge: ACME's challenges, and a redirect for everything else. It reaches no backend.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    future::ready,
};

use anyhow::Context;
use http::{HeaderValue, Request, Response, StatusCode, header::LOCATION};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use mcp_proto::{dial::ListenAddress, names::Hostname, store::PlainListener};
use tokio::net::TcpStream;

use super::{LARGEST_HEAD, authority, body::Download, reply, serve};
use crate::{
    connection::Client,
    failure::{Cause, Failure},
    table::{listen_address, rejected},
};

const CHALLENGES: &str = "/.well-known/acme-challenge/";

pub struct Plain {
    pub address: ListenAddress,
    hostnames: HashSet<Hostname>,
    /// Follows the hostname in a redirect.
    port_suffix: String,
    challenges: BTreeMap<String, String>,
}

impl Plain {
    pub fn parse(wire: PlainListener) -> anyhow::Result<Self> {
        let port_suffix = match u16::try_from(wire.https_port).context("https_port is not a port")? {
            0 | 443 => String::new(),
            port => format!(":{port}"),
        };
        let valid = |name: &String| name.parse().map_err(|bad| rejected(name, &anyhow::Error::new(bad))).ok();
        Ok(Self {
            address: listen_address(&wire.address)?,
            hostnames: wire.hostnames.iter().filter_map(valid).collect(),
            port_suffix,
            challenges: wire.challenges,
        })
    }

    fn answer(&self, request: &Request<Incoming>) -> Result<Response<Download>, Failure> {
        let token = request.uri().path().strip_prefix(CHALLENGES);
        if let Some(proof) = token.and_then(|token| self.challenges.get(token)) {
            return Ok(reply::text(StatusCode::OK, proof.clone(), request.method()));
        }
        let authority = authority::of(request)?;
        let host =
            authority.as_ref().map_or("", |authority| authority::split(authority).0).to_ascii_lowercase();
        if !self.hostnames.contains(host.as_str()) {
            return Err(Cause::UnknownName.because(format_args!("no redirect for {host}")));
        }
        let target = request.uri().path_and_query().map(|target| target.as_str());
        let target = target.filter(|target| target.starts_with('/')).unwrap_or("/");
        let location = HeaderValue::try_from(format!("https://{host}{}{target}", self.port_suffix))
            .map_err(|error| Cause::BadRequest.because(error))?;
        let mut response = reply::text(StatusCode::PERMANENT_REDIRECT, String::new(), request.method());
        response.headers_mut().insert(LOCATION, location);
        Ok(response)
    }
}

pub async fn serve_plain(tcp: TcpStream, client: Client) {
    let service = service_fn(|request| {
        let answer = match client.shared.table.load().plain.served() {
            Some(plain) => plain.answer(&request),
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
