//! Asking a component once.

use std::{fmt, io, time::Duration};

use futures_util::TryStreamExt;
use http::Method;
use hyper_util::rt::TokioIo;
use mcp_proto::v1::exec_output::Output;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::tls;
use crate::{
    routing::request,
    runtime::{Command, InstanceId, Runtime},
};

/// How soon an engine's forwarder hangs up when nothing is behind it.
const HANG_UP: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Endpoint {
    pub address: String,
    pub hostname: String,
    pub tls: bool,
}

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Question {
    Listens(Endpoint),
    /// Anything at all comes back for a request.
    Answers(Endpoint),
    Http(Endpoint, String),
    Grpc(Endpoint),
    Exec(Vec<String>),
}

/// With neither the path nor the command, which viewers may not read.
impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listens(_) | Self::Answers(_) => f.write_str("its port"),
            Self::Http(..) => f.write_str("its HTTP check"),
            Self::Grpc(_) => f.write_str("its gRPC health service"),
            Self::Exec(_) => f.write_str("its check's command"),
        }
    }
}

/// An engine's own forwarder takes any connection, and closes it at once if nothing is behind it.
pub async fn is_listening(address: &str) -> bool {
    let Ok(mut stream) = TcpStream::connect(address).await else { return false };
    !matches!(timeout(HANG_UP, stream.read(&mut [0])).await, Ok(Ok(0) | Err(_)))
}

impl Question {
    pub async fn ask(&self, runtime: &dyn Runtime, instance: &InstanceId) -> Result<(), String> {
        let Self::Exec(cmd) = self else { return self.ask_port().await };
        let ran = run(runtime, instance, cmd).await;
        let trouble = ran.unwrap_or_else(|_| Some("could not be run; is its program there?".into()));
        trouble.map_or(Ok(()), |trouble| Err(format!("{self} {trouble}")))
    }

    /// For any but a command.
    pub async fn ask_port(&self) -> Result<(), String> {
        let trouble = match self {
            Self::Listens(at) => Ok((!is_listening(&at.address).await).then(|| NOT_LISTENING.to_owned())),
            Self::Answers(at) if at.tls => at.connect(&["h2", "http/1.1"]).await.map(|_| None),
            Self::Answers(at) => at.get("/").await.map(|_| None),
            Self::Http(at, path) => at.get(path).await.map(|status| match status {
                Some(200..400) => None,
                Some(status) => Some(format!("answered {status}")),
                None => Some("was answered with something other than HTTP/1".into()),
            }),
            Self::Grpc(at) => at.check_grpc().await,
            Self::Exec(_) => Err(io::ErrorKind::Unsupported.into()),
        };
        let trouble = trouble.unwrap_or_else(|error| {
            use io::ErrorKind::{ConnectionRefused, ConnectionReset, UnexpectedEof};
            Some(match error.kind() {
                ConnectionRefused | ConnectionReset | UnexpectedEof => NOT_LISTENING.into(),
                _ => format!("failed: {error}"),
            })
        });
        trouble.map_or(Ok(()), |trouble| Err(format!("{self} {trouble}")))
    }
}

const NOT_LISTENING: &str = "has nothing listening (check `container_port`, or that it listens on $PORT)";

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

impl Endpoint {
    async fn connect(&self, protocols: &[&str]) -> io::Result<Box<dyn Duplex>> {
        let tcp = TcpStream::connect(&self.address).await?;
        if !self.tls {
            return Ok(Box::new(tcp));
        }
        let name = ServerName::try_from(self.hostname.clone()).map_err(io::Error::other)?;
        Ok(Box::new(tls::connector(protocols)?.connect(name, tcp).await?))
    }

    /// The status, if the answer is HTTP/1.
    async fn get(&self, path: &str) -> io::Result<Option<u16>> {
        let stream = self.connect(&["http/1.1"]).await?;
        let head = request::ask(stream, Method::GET, (&self.hostname, path), "mcp-health").await?;
        Ok(head.map(|head| head.status.as_u16()))
    }

    async fn check_grpc(&self) -> io::Result<Option<String>> {
        let mut stream = Some(self.connect(&["h2"]).await?);
        let once = tower::service_fn(move |_| {
            std::future::ready(
                stream.take().map(TokioIo::new).ok_or(io::Error::from(io::ErrorKind::UnexpectedEof)),
            )
        });
        let channel =
            tonic::transport::Endpoint::from_static("http://localhost").connect_with_connector_lazy(once);
        Ok(match HealthClient::new(channel).check(HealthCheckRequest::default()).await {
            Ok(reply) if reply.get_ref().status() == ServingStatus::Serving => None,
            Ok(reply) => Some(format!("answered {}", reply.get_ref().status().as_str_name())),
            Err(status) => Some(format!("failed: {}", mcp_proto::dial::describe(&status))),
        })
    }
}

/// What the command prints is left out: it may be a secret, and this goes to the timeline.
async fn run(runtime: &dyn Runtime, instance: &InstanceId, cmd: &[String]) -> anyhow::Result<Option<String>> {
    let mut session =
        runtime.exec(instance, Command { cmd: cmd.to_vec(), terminal: None, term: None }).await?;
    let _ = session.input.shutdown().await;
    while let Some(output) = session.output.try_next().await? {
        if let Output::ExitCode(code) = output {
            return Ok((code != 0).then(|| format!("exited with status {code}")));
        }
    }
    anyhow::bail!("it ended with no status")
}

#[cfg(test)]
#[tokio::test]
async fn a_port_that_hangs_up_at_once_is_not_listening() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    assert!(!tokio::join!(is_listening(&address), async { drop(listener.accept().await) }).0);
    assert!(is_listening(&address).await);
}
