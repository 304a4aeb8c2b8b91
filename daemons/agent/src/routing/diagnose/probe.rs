//! Trying a port the way a client would, and saying how far that got.

use std::{io, sync::Arc, time::Duration};

use http::Method;
use mcp_proto::{names::Hostname, tls};
use rustls::{RootCertStore, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use crate::routing::request;

/// For each stage. A healthy one takes milliseconds, and an operator is waiting.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum Reply {
    /// The machine is there, and nothing listens.
    Refused,
    Unreachable(String),
    /// The certificate is from an authority that this node does not know.
    Untrusted,
    BadCertificate(String),
    NoHandshake(String),
    /// As far as was asked.
    Open,
    Silent,
    HungUp,
    Answered {
        status: String,
        proxy_error: Option<String>,
    },
}

#[derive(Clone, Copy)]
pub struct Manner<'a> {
    pub hostname: &'a Hostname,
    /// `None`: no TLS.
    pub roots: Option<&'a Arc<RootCertStore>>,
    /// `None`: no HTTP.
    pub path: Option<&'a str>,
}

pub async fn probe(address: &str, manner: Manner<'_>) -> Reply {
    let tcp = match timeout(PATIENCE, TcpStream::connect(address)).await {
        Ok(Ok(tcp)) => tcp,
        Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => return Reply::Refused,
        Ok(Err(error)) => return Reply::Unreachable(error.kind().to_string()),
        Err(_) => return Reply::Unreachable("no answer within 2 s".into()),
    };
    let Some(roots) = manner.roots else { return ask(tcp, manner).await };
    let handshake = async {
        let config = tls::web_client(RootCertStore::clone(roots)).map_err(io::Error::other)?;
        let name = ServerName::try_from(manner.hostname.example().to_string()).map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(config)).connect(name, tcp).await
    };
    match timeout(PATIENCE, handshake).await {
        Ok(Ok(stream)) => ask(stream, manner).await,
        Ok(Err(error)) => match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
                Reply::Untrusted
            }
            Some(rustls::Error::InvalidCertificate(flaw)) => Reply::BadCertificate(flaw.to_string()),
            _ => Reply::NoHandshake(error.to_string()),
        },
        Err(_) => Reply::NoHandshake("no answer within 2 s".into()),
    }
}

async fn ask(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, manner: Manner<'_>) -> Reply {
    let Some(path) = manner.path else { return Reply::Open };
    match timeout(
        PATIENCE,
        request::ask(stream, Method::HEAD, (manner.hostname.example().as_str(), path), "mcp-why"),
    )
    .await
    {
        Err(_) => Reply::Silent,
        Ok(Err(_)) => Reply::HungUp,
        Ok(Ok(None)) => Reply::Answered { status: "something other than HTTP/1".into(), proxy_error: None },
        Ok(Ok(Some(head))) => {
            let mut hops = head.headers.get_all("proxy-status").iter().filter_map(|it| it.to_str().ok());
            let proxy_error =
                hops.find_map(|it| Some(it.split_once("mcp-proxy; error=")?.1.trim().to_owned()));
            Reply::Answered { status: format!("HTTP {}", head.status.as_u16()), proxy_error }
        }
    }
}
