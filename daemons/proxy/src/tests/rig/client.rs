//! Clients of the proxy.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, request};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    body::{Frame, Incoming},
    client::conn::{http1, http2},
    upgrade::Upgraded,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{ClientConfig, SupportedProtocolVersion};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    sync::mpsc,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};

use super::{Authority, Leaf, NAME, own_ip, serial_of, soon};

pub const H1: &str = "http/1.1";
pub const H2: &str = "h2";

pub type Payload = BoxBody<Bytes, Infallible>;

pub fn whole(bytes: impl Into<Bytes>) -> Payload {
    Full::new(bytes.into()).boxed()
}

/// A body that is written piece by piece, and ends when its sender is dropped.
pub fn piecemeal() -> (mpsc::Sender<Frame<Bytes>>, Payload) {
    let (sender, pieces) = mpsc::channel(1);
    (sender, StreamBody::new(ReceiverStream::new(pieces).map(Ok)).boxed())
}

pub fn piece(bytes: impl Into<Bytes>) -> Frame<Bytes> {
    Frame::data(bytes.into())
}

pub async fn next_piece(body: &mut Incoming) -> Bytes {
    soon(body.frame()).await.unwrap().unwrap().into_data().unwrap()
}

#[derive(Clone)]
pub struct Visitor {
    pub from: Ipv4Addr,
    pub to: SocketAddr,
    pub name: &'static str,
    pub certificate: Option<Leaf>,
    pub version: &'static SupportedProtocolVersion,
    root_pem: String,
}

impl Visitor {
    pub fn new(to: SocketAddr, ca: &Authority) -> Self {
        let (root_pem, version) = (ca.root_pem.clone(), &rustls::version::TLS13);
        Self { from: own_ip(), to, name: NAME, certificate: None, version, root_pem }
    }

    pub fn at(self, to: SocketAddr) -> Self {
        Self { to, ..self }
    }

    pub fn asking_for(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub fn showing(self, certificate: Leaf) -> Self {
        Self { certificate: Some(certificate), ..self }
    }

    pub fn config(&self, protocol: &str) -> Arc<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(mcp_proto::tls::provider())
            .with_protocol_versions(&[self.version])
            .unwrap()
            .with_root_certificates(crate::trust::roots(&self.root_pem).unwrap());
        let mut config = match self.certificate.as_ref().map(Leaf::der) {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.into()];
        config.into()
    }

    pub async fn tcp(&self) -> io::Result<TcpStream> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((self.from, 0).into())?;
        socket.set_nodelay(true)?;
        socket.connect(self.to).await
    }

    pub async fn tls(&self, protocol: &str) -> io::Result<TlsStream<TcpStream>> {
        let connector = TlsConnector::from(self.config(protocol));
        soon(connector.connect(self.name.try_into().unwrap(), self.tcp().await?)).await
    }

    pub async fn served_serial(&self) -> String {
        serial_of(&self.tls(H1).await.unwrap().get_ref().1.peer_certificates().unwrap()[0])
    }

    pub async fn http(&self, protocol: &str) -> Http {
        let stream = TokioIo::new(self.tls(protocol).await.unwrap());
        if protocol == H2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            let (sender, connection) = builder.max_header_list_size(1 << 20).handshake(stream).await.unwrap();
            tokio::spawn(connection);
            return Http::Two(sender, self.name);
        }
        let (sender, connection) = http1::handshake(stream).await.unwrap();
        tokio::spawn(connection.with_upgrades());
        Http::One(sender, self.name)
    }

    /// Sends bytes as they are, and gives all that comes back.
    pub async fn raw(&self, request: &str) -> String {
        converse(self.tls(H1).await.unwrap(), request).await
    }
}

pub async fn converse(mut stream: impl AsyncRead + AsyncWrite + Unpin, request: &str) -> String {
    stream.write_all(request.as_bytes()).await.unwrap();
    stream.flush().await.unwrap();
    read_until_closed(stream).await
}

/// However it is closed.
pub async fn read_until_closed(mut stream: impl AsyncRead + Unpin) -> String {
    let mut bytes = Vec::new();
    let _ = soon(stream.read_to_end(&mut bytes)).await;
    String::from_utf8_lossy(&bytes).into_owned()
}

pub async fn open_socket(visitor: &Visitor) -> TokioIo<Upgraded> {
    let mut http = visitor.http(H1).await;
    let request = http.request("GET", "/socket").header("sec-websocket-key", "key");
    let request = request.header("connection", "keep-alive, Upgrade").header("upgrade", "websocket");
    let response = http.send(request, whole("")).await;
    assert_eq!(response.status(), 101);
    let agreed = ["upgrade", "connection", "sec-websocket-accept"].map(|name| &response.headers()[name]);
    assert_eq!(agreed, ["websocket", "upgrade", "key"]);
    TokioIo::new(hyper::upgrade::on(response).await.unwrap())
}

pub async fn assert_echoes(socket: &mut TokioIo<Upgraded>) {
    let message = fastrand::u64(..);
    socket.write_u64(message).await.unwrap();
    assert_eq!(soon(socket.read_u64()).await.unwrap(), message);
}

/// One connection.
pub enum Http {
    One(http1::SendRequest<Payload>, &'static str),
    Two(http2::SendRequest<Payload>, &'static str),
}

#[derive(Debug)]
pub struct Page {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Page {
    pub async fn read(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        let text = String::from_utf8(soon(body.collect()).await.unwrap().to_bytes().into()).unwrap();
        Self { status: head.status.as_u16(), headers: head.headers, text }
    }

    /// The values that a reporting backend saw under `name`.
    pub fn saw(&self, name: &str) -> Vec<&str> {
        assert_eq!(self.status, 200, "{self:?}");
        self.text.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).collect()
    }

    /// Of a response that the proxy made.
    pub fn error(&self) -> (u16, &str) {
        assert!(!self.text.contains("127."), "{}", self.text);
        let header = self.headers["proxy-status"].to_str().unwrap();
        (self.status, header.strip_prefix("mcp-proxy; error=").unwrap())
    }
}

impl Http {
    pub fn to(&self, host: &str, path: &str) -> request::Builder {
        match self {
            Self::One(..) => Request::builder().uri(path).header("host", host),
            Self::Two(..) => Request::builder().uri(format!("https://{host}{path}")),
        }
    }

    pub fn request(&self, method: &str, path: &str) -> request::Builder {
        let (Self::One(_, name) | Self::Two(_, name)) = self;
        self.to(name, path).method(method)
    }

    pub async fn send(&mut self, request: request::Builder, body: Payload) -> Response<Incoming> {
        self.try_send(request, body).await.unwrap()
    }

    pub async fn try_send(
        &mut self,
        request: request::Builder,
        body: Payload,
    ) -> hyper::Result<Response<Incoming>> {
        let request = request.body(body).unwrap();
        match self {
            Self::One(sender, _) => {
                soon(sender.ready()).await.unwrap();
                soon(sender.send_request(request)).await
            }
            Self::Two(sender, _) => soon(sender.send_request(request)).await,
        }
    }

    pub async fn fetch(&mut self, request: request::Builder) -> Page {
        Page::read(self.send(request, whole("")).await).await
    }

    pub async fn get(&mut self, path: &str) -> Page {
        self.fetch(self.request("GET", path)).await
    }

    pub async fn post(&mut self, path: &str, body: Payload) -> Page {
        Page::read(self.send(self.request("POST", path), body).await).await
    }

    pub fn is_closed(&self) -> bool {
        match self {
            Self::One(sender, _) => sender.is_closed(),
            Self::Two(sender, _) => sender.is_closed(),
        }
    }
}
