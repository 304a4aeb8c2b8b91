//! Clients that keep a proxy busy. Each offers one cipher, so that no proxy gets to choose a cheaper one.

use std::{
    io::Read,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use mcp_proto::tls;
use rustls::{
    ClientConfig, ClientConnection, StreamOwned,
    client::Resumption,
    crypto::{CryptoProvider, aws_lc_rs},
};
use serde_json::Value;

use crate::{
    http1::{self, Certificate},
    process::output,
    sampling::joined,
    sandbox,
};

const CIPHER: &str = "TLS_AES_128_GCM_SHA256";
/// Requests that are under way at once.
const IN_FLIGHT: u32 = 64;
const STREAMS: u32 = 8;
const HANDSHAKERS: usize = 4;

#[derive(Clone, Copy)]
pub enum Client {
    Wrk,
    /// Unlike wrk, it can ask an address for any name.
    H2loadOnHttp1,
    H2load,
    /// A full handshake for each request.
    NewConnections,
}

/// Where a proxy listens, and what is asked of it.
pub struct Page {
    pub address: String,
    pub url: String,
}

impl Client {
    /// Returns how many requests were answered. It fails if any was not answered with success.
    pub fn load(self, page: &Page, length: Duration) -> Result<f64> {
        let answered = match self {
            Self::Wrk => wrk(page, length),
            Self::H2loadOnHttp1 => h2load(page, length, "http/1.1", 1),
            Self::H2load => h2load(page, length, "h2", STREAMS),
            Self::NewConnections => new_connections(page, length),
        }?;
        ensure!(answered > 0.0, "no request for {} was answered", page.url);
        Ok(answered)
    }
}

fn wrk(page: &Page, length: Duration) -> Result<f64> {
    let one_cipher = format!(
        "openssl_conf = init\n[init]\nssl_conf = ssl\n[ssl]\nsystem_default = tls\n\
         [tls]\nMinProtocol = TLSv1.3\nCiphersuites = {CIPHER}\n"
    );
    let said = output(
        Command::new("wrk")
            .args(["--threads=1", "--timeout=10s", &format!("--connections={IN_FLIGHT}")])
            .args([&format!("--duration={}s", length.as_secs()), &page.url])
            .env("OPENSSL_CONF", sandbox::write("openssl.cnf", one_cipher)?),
    )?;
    ensure!(!said.contains("Socket errors") && !said.contains("Non-2xx"), "requests failed:\n{said}");
    let count = said.lines().find_map(|line| line.split_once(" requests in ")?.0.trim().parse().ok());
    count.with_context(|| format!("wrk gave no count:\n{said}"))
}

fn h2load(page: &Page, length: Duration, protocol: &str, streams: u32) -> Result<f64> {
    let said = output(Command::new("h2load").args([
        &format!("--npn-list={protocol}"),
        &format!("--tls13-ciphers={CIPHER}"),
        &format!("--clients={}", IN_FLIGHT / streams),
        &format!("--max-concurrent-streams={streams}"),
        &format!("--duration={}", length.as_secs()),
        &format!("--connect-to={}", page.address),
        &page.url,
    ]))?;
    let signs =
        [&format!("Application protocol: {protocol}"), " 0 failed, 0 errored", " 0 3xx, 0 4xx, 0 5xx"];
    ensure!(signs.iter().all(|sign| said.contains(sign)), "requests failed:\n{said}");
    let count = said.split_once(" succeeded").and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok());
    count.with_context(|| format!("h2load gave no count:\n{said}"))
}

fn new_connections(page: &Page, length: Duration) -> Result<f64> {
    let provider = CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![aws_lc_rs::kx_group::X25519],
        ..aws_lc_rs::default_provider()
    };
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(tls::roots(Some(Certificate::CHAIN.as_ref()))?)
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    let (config, end) = (Arc::new(config), Instant::now() + length);
    let port = page.address.parse::<std::net::SocketAddr>()?.port();
    let visit_until_the_end = || {
        let mut visits = 0.0;
        while Instant::now() < end {
            let tls = ClientConnection::new(config.clone(), "localhost".try_into()?)?;
            let stream = StreamOwned::new(tls, http1::connect(port)?);
            http1::open(stream, "GET /", "", &Value::Null)?.read_to_end(&mut Vec::new())?;
            visits += 1.0;
        }
        Ok(visits)
    };
    thread::scope(|scope| {
        [(); HANDSHAKERS].map(|()| scope.spawn(visit_until_the_end)).into_iter().map(joined).sum()
    })
}
