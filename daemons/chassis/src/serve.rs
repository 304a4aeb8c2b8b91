//! Serving gRPC to the network: TLS 1.3 only, a token on every call, health and reflection.

use std::{
    convert::Infallible,
    io,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use anyhow::Context;
use mcp_proto::{
    dial::{PING_INTERVAL, PING_TIMEOUT},
    tls,
};
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::{
    net::TcpStream,
    sync::{Semaphore, mpsc},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{body::Body, service::Routes, transport::Server};
use tonic_reflection::server::Builder;
use tracing::{info, warn};

use crate::{
    config::ServerSection,
    database::lock,
    guard::{Guard, HiddenFrom},
    listeners::{Listeners, OwnAddresses},
    reflection::Reflection,
    trust::Trust,
};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const HANDSHAKES_AT_ONCE: usize = 256;
const LARGEST_HEADERS: u32 = 64 * 1024;
/// Four times HTTP/2's default, since each frame of a transfer costs a system call.
const LARGEST_FRAME: u32 = 64 * 1024;

/// Read again when its files change. A pair that is half replaced leaves the last good one serving.
#[derive(Debug)]
struct OwnCertificate {
    config: ServerSection,
    current: Mutex<([Option<SystemTime>; 2], Arc<CertifiedKey>)>,
}

fn modified(config: &ServerSection) -> [Option<SystemTime>; 2] {
    [&config.tls_cert, &config.tls_key].map(|file| file.metadata().and_then(|file| file.modified()).ok())
}

fn load(ServerSection { tls_cert, tls_key, .. }: &ServerSection) -> anyhow::Result<Arc<CertifiedKey>> {
    let pair =
        CertifiedKey::from_der(tls::read_certificates(tls_cert)?, tls::read_key(tls_key)?, &tls::provider());
    Ok(Arc::new(
        pair.with_context(|| format!("{} is not the key of {}", tls_key.display(), tls_cert.display()))?,
    ))
}

impl ResolvesServerCert for OwnCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (mut current, modified) = (lock(&self.current), modified(&self.config));
        if std::mem::replace(&mut current.0, modified) != modified {
            match load(&self.config) {
                Ok(pair) => current.1 = pair,
                Err(error) => warn!(error = format!("{error:#}"), "cannot use the new certificate"),
            }
        }
        Some(current.1.clone())
    }
}

/// The routes, with health and reflection, behind the guard. `public_service` is the name that health checks may
/// ask about.
pub async fn guarded(
    routes: Routes,
    public_service: &'static str,
    trust: Arc<Trust>,
    hidden_from: HiddenFrom,
) -> anyhow::Result<Guard<Routes>> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status(public_service, tonic_health::ServingStatus::Serving).await;
    let routes = routes
        .add_service(health)
        .add_service(Reflection::new(public_service, Builder::build_v1))
        .add_service(Reflection::new(public_service, Builder::build_v1alpha));
    Ok(Guard { inner: routes.prepare(), trust, hidden_from })
}

/// A bound port and its certificate. Opening it first makes a bad config fail before any work starts.
pub struct Port {
    listeners: Listeners,
    acceptor: TlsAcceptor,
}

impl Port {
    pub fn open(config: &ServerSection) -> anyhow::Result<Self> {
        let own =
            OwnCertificate { config: config.clone(), current: Mutex::new((modified(config), load(config)?)) };
        let mut tls = rustls::ServerConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(tls::CONTROL_VERSIONS)?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(own));
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let listeners = Listeners::open(config.grpc_addr)
            .with_context(|| format!("cannot listen on {} ([server] grpc_addr)", config.grpc_addr))?;
        info!(address = %config.grpc_addr, version = mcp_proto::VERSION, "listening");
        Ok(Self { listeners, acceptor: Arc::new(tls).into() })
    }

    /// Ends once [`Self::serve`] listens wherever clients are told to come.
    pub fn listening(&self) -> impl Future<Output = ()> + use<> {
        self.listeners.listening()
    }

    pub async fn serve<S>(self, api: S, own: OwnAddresses) -> anyhow::Result<()>
    where
        S: tower::Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
        S: Clone + Send + 'static,
        S::Future: Send,
    {
        let (sender, connections) = mpsc::channel(1);
        let serving = Server::builder()
            .http2_keepalive_interval(Some(PING_INTERVAL * 10))
            .http2_keepalive_timeout(Some(PING_TIMEOUT * 4))
            .max_frame_size(LARGEST_FRAME)
            .http2_max_header_list_size(LARGEST_HEADERS)
            .serve_with_incoming(api, ReceiverStream::new(connections));
        tokio::select! {
            outcome = serving => Ok(outcome?),
            outcome = self.accept(sender) => outcome,
            never = self.listeners.keep(own) => match never {},
        }
    }

    async fn accept(&self, ready: mpsc::Sender<io::Result<TlsStream<TcpStream>>>) -> anyhow::Result<()> {
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE));
        loop {
            let permit = handshakes.clone().acquire_owned().await?;
            let (tcp, peer) = match self.listeners.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    // Usually out of file descriptors, which passes as connections close.
                    warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(200)).await;
                    continue;
                }
            };
            let _ = tcp.set_nodelay(true);
            let (handshake, ready) = (timeout(HANDSHAKE_LIMIT, self.acceptor.accept(tcp)), ready.clone());
            tokio::spawn(async move {
                match handshake.await.map_err(io::Error::from).flatten() {
                    Ok(stream) => drop(ready.send(Ok(stream)).await),
                    Err(error) => info!(%peer, %error, "TLS handshake failed"),
                }
                drop(permit);
            });
        }
    }
}
