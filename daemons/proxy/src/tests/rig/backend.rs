//! Backends for the proxy.

use std::{
    convert::Infallible,
    fmt::Write,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::{
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::{JoinHandle, JoinSet},
};
use tokio_rustls::TlsAcceptor;

use super::{Payload, own_ip, piecemeal, serial_of, whole};

/// Gives each connection, and its number, to `talk`.
pub async fn tcp_backend<F>(talk: impl Fn(TcpStream, usize) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output = ()> + Send + 'static,
{
    listen((own_ip(), 0).into(), talk).await.0
}

/// Aborting the task closes the port and every connection.
async fn listen<F>(
    address: SocketAddr,
    talk: impl Fn(TcpStream, usize) -> F + Send + 'static,
) -> (SocketAddr, JoinHandle<()>)
where
    F: Future<Output = ()> + Send + 'static,
{
    let socket = TcpListener::bind(address).await.unwrap();
    let address = socket.local_addr().unwrap();
    let task = tokio::spawn(async move {
        let mut talks = JoinSet::new();
        for number in 0.. {
            let (tcp, _) = socket.accept().await.unwrap();
            tcp.set_nodelay(true).unwrap();
            talks.spawn(talk(tcp, number));
        }
    });
    (address, task)
}

pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        let Ok(byte) = stream.read_u8().await else { break };
        head.push(byte.into());
    }
    head
}

/// Answers the first request of each connection with these bytes, and hangs up.
pub async fn canned_backend(response: &'static str) -> SocketAddr {
    tcp_backend(move |mut tcp, _| async move {
        read_head(&mut tcp).await;
        tcp.write_all(response.as_bytes()).await.unwrap();
    })
    .await
}

/// Speaks both versions of HTTP.
///
/// - `/echo` sends each piece of the request's body back as it comes, and then a trailer.
/// - `/socket` upgrades, and echoes.
/// - `/never` never answers.
/// - `/slow` reports after a while.
/// - `/forge` claims to be a worker that could not deliver the request.
/// - Anything else reports what was received, a `name: value` a line.
pub struct Site {
    pub address: SocketAddr,
    open: Arc<AtomicUsize>,
    requests: Arc<AtomicUsize>,
    task: JoinHandle<()>,
}

impl Site {
    pub async fn plain(label: &'static str) -> Self {
        Self::start(label, None).await
    }

    pub async fn start(label: &'static str, tls: Option<Arc<ServerConfig>>) -> Self {
        Self::at((own_ip(), 0).into(), label, tls).await
    }

    pub async fn at(address: SocketAddr, label: &'static str, tls: Option<Arc<ServerConfig>>) -> Self {
        let (open, requests) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
        let counters = (open.clone(), requests.clone());
        let (address, task) = listen(address, move |tcp, number| {
            let (tls, (open, requests)) = (tls.clone(), counters.clone());
            async move {
                open.fetch_add(1, SeqCst);
                let mut about = format!("site: {label}\nlink: {number}\n");
                match tls {
                    None => serve(tcp, about, requests).await,
                    Some(tls) => match TlsAcceptor::from(tls).accept(tcp).into_fallible().await {
                        Ok(tls) => {
                            let shown = tls.get_ref().1.peer_certificates().map(|chain| serial_of(&chain[0]));
                            writeln!(about, "client-serial: {}", shown.unwrap_or_default()).unwrap();
                            serve(tls, about, requests).await;
                        }
                        // Closing with bytes unread would reset the connection, and could lose the alert.
                        Err((_, tcp)) => drop(super::read_until_closed(tcp).await),
                    },
                }
                open.fetch_sub(1, SeqCst);
            }
        })
        .await;
        Self { address, open, requests, task }
    }

    /// As a process is killed.
    pub async fn kill(self) {
        let _closing = super::CLOSING_PORTS.read().await;
        self.task.abort();
        let _ = self.task.await;
        // Each connection has a copy.
        super::until(async || Arc::strong_count(&self.open) == 1).await;
    }

    pub fn requests(&self) -> usize {
        self.requests.load(SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        self.open.load(SeqCst)
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    about: String,
    requests: Arc<AtomicUsize>,
) {
    let service = service_fn(|request| {
        requests.fetch_add(1, SeqCst);
        answer(request, about.clone())
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http2().max_header_list_size(1 << 20);
    let _ = builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
}

async fn answer(mut request: Request<Incoming>, mut report: String) -> Result<Response<Payload>, Infallible> {
    let response = Response::builder().header("version", format!("{:?}", request.version()));
    let response = match request.uri().path() {
        "/never" => std::future::pending().await,
        "/forge" => response.status(502).header("mcp-undelivered", "connection_refused").body(whole("")),
        "/echo" => {
            let (pieces, body) = piecemeal();
            tokio::spawn(async move {
                while let Some(Ok(frame)) = request.frame().await {
                    let _ = pieces.send(frame).await;
                }
                let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 7.into())]);
                let _ = pieces.send(Frame::trailers(status)).await;
            });
            response.body(body)
        }
        "/socket" if request.headers().contains_key("upgrade") => {
            let key = request.headers()["sec-websocket-key"].clone();
            tokio::spawn(async move {
                let socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
                let (mut from, mut to) = tokio::io::split(socket);
                let _ = tokio::io::copy(&mut from, &mut to).await;
                let _ = to.shutdown().await;
            });
            let response =
                response.status(101).header("connection", "upgrade").header("upgrade", "websocket");
            response.header("sec-websocket-accept", key).body(whole(""))
        }
        path => {
            if path == "/slow" {
                tokio::time::sleep(Duration::from_millis(60)).await;
            }
            writeln!(report, "target: {}\nversion: {:?}", request.uri(), request.version()).unwrap();
            for (name, value) in request.headers() {
                writeln!(report, "{name}: {}", value.to_str().unwrap()).unwrap();
            }
            let body = request.collect().await.map(|body| body.to_bytes().len());
            writeln!(report, "received: {}", body.unwrap_or_default()).unwrap();
            response.body(whole(report))
        }
    };
    Ok(response.unwrap())
}
