//! The programs behind the local fleet's example services.

use std::{
    convert::Infallible,
    env, fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use mcp_proto::tls;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::sleep,
};
use tokio_rustls::TlsConnector;

static SERVED: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Example {
    /// Serves a page on $PORT, and logs each request
    Web,
    /// Searches for primes, a little every second
    Primes,
    /// Logs the machine's load, and visits the public examples through the edge at $VISIT
    Load,
}

impl Example {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Web => web().await,
            Self::Primes => primes().await,
            Self::Load => load().await,
        }
    }
}

/// Whether a web server on this port of the loopback answers a request.
pub async fn answers(port: u16) -> bool {
    let ask = async {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
        stream.write_all(b"GET /health HTTP/1.0\r\n\r\n").await?;
        stream.read_u8().await
    };
    ask.await.is_ok()
}

async fn web() -> Result<()> {
    let port: u16 = env::var("PORT").context("$PORT is not set; give the component a route")?.parse()?;
    let host = env::var("HOST").unwrap_or_else(|_| "0.0.0.0".into());
    let listener =
        TcpListener::bind((&*host, port)).await.with_context(|| format!("cannot listen on {host}:{port}"))?;
    println!("INFO listening on {host}:{port}");
    tokio::spawn(async move {
        loop {
            answers(port).await;
            sleep(Duration::from_secs(3)).await;
        }
    });
    loop {
        let (stream, _) = listener.accept().await?;
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(page)));
    }
}

async fn page(mut request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    // With a body unread, hyper closes the connection unannounced, and a proxy's next request may be on it.
    while let Some(Ok(_)) = request.body_mut().frame().await {}
    let count = SERVED.fetch_add(1, Ordering::Relaxed) + 1;
    let client = request.headers().get("x-forwarded-for").and_then(|client| client.to_str().ok());
    let client = client.unwrap_or("this node");
    println!("INFO {} {} 200 from {client} (request {count})", request.method(), request.uri());
    let greeting = env::var("GREETING").unwrap_or_else(|_| "Hello from MCP".into());
    let mut response = Response::new(format!("{greeting}\nThis is request {count}, from {client}.\n").into());
    response
        .headers_mut()
        .insert("content-type", http::HeaderValue::from_static("text/plain; charset=utf-8"));
    Ok(response)
}

/// In waves, so that the graphs have a shape.
async fn keep_visiting(tls: TlsConnector, edge: String, hostname: &'static str) {
    let began = Instant::now();
    let visit = async || {
        let mut stream = tls.connect(hostname.try_into()?, TcpStream::connect(&edge).await?).await?;
        let path = fastrand::choice(["/", "/", "/about", "/feed.xml"]).unwrap_or("/");
        stream
            .write_all(
                format!("GET {path} HTTP/1.1\r\nhost: {hostname}\r\nconnection: close\r\n\r\n").as_bytes(),
            )
            .await?;
        anyhow::Ok(stream.read_to_end(&mut Vec::new()).await?)
    };
    loop {
        let rate = 1.5 + (began.elapsed().as_secs_f64() / 15.0).sin();
        let pause = if visit().await.is_ok() { 1.0 / rate } else { 3.0 };
        sleep(Duration::from_secs_f64(pause)).await;
    }
}

async fn primes() -> Result<()> {
    const STRIDE: u64 = 2000;
    for start in (1_000_000..).step_by(STRIDE as usize) {
        let began = Instant::now();
        let is_prime = |number: &u64| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
        let found: Vec<_> = (start..start + STRIDE).filter(is_prime).collect();
        let widest = found.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default();
        let (count, took) = (found.len(), began.elapsed().as_millis());
        println!("INFO {count} primes from {start}, widest gap {widest}, in {took} ms");
        sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

async fn load() -> Result<()> {
    if let (Ok(edge), Some(ca)) = (env::var("VISIT"), env::var_os("CA")) {
        let tls = TlsConnector::from(Arc::new(tls::web_client(tls::roots(Some(ca.as_ref()))?)?));
        for hostname in ["hello.example.test", "notes.example.test"] {
            tokio::spawn(keep_visiting(tls.clone(), edge.clone(), hostname));
        }
    }
    let cores = std::thread::available_parallelism()?.get();
    loop {
        let figures = fs::read_to_string("/proc/loadavg").context("cannot read /proc/loadavg")?;
        let load: f64 = figures.split(' ').next().unwrap_or_default().parse()?;
        let level = if load > cores as f64 { "WARN" } else { "INFO" };
        println!("{level} load average {load:.2} on {cores} cores");
        sleep(Duration::from_secs(2)).await;
    }
}
