//! Opening an authenticated gRPC connection to a daemon.

use std::{
    error::Error,
    fmt, io,
    net::{IpAddr, SocketAddr},
    path::Path,
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, RootCertStore, pki_types::ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::{holder::Revocations, ssh::Tunnel};
use crate::{BadValue, files, names::NodeName};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Together these find a silent link within 8 s, so that the console can say so within 10.
pub const PING_INTERVAL: Duration = Duration::from_secs(3);
pub const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// The same two for a master that another can replace, which is given up sooner.
const QUICK_PINGS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(3)];

/// `host:port`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    host: ServerName<'static>,
    pub port: u16,
}

impl Address {
    pub fn host(&self) -> String {
        self.host.to_str().into_owned()
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host().parse().ok()
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().into(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let parse = || {
            let (host, port) = text.trim().rsplit_once(':')?;
            let host = host.trim_start_matches('[').trim_end_matches(']');
            Some(Self { host: host.to_owned().try_into().ok()?, port: port.parse().ok()? })
        };
        parse().ok_or_else(|| BadValue(format!("{text:?} is not an address; write it as host:port")))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip() {
            Some(ip) => SocketAddr::new(ip, self.port).fmt(f),
            None => write!(f, "{}:{}", self.host(), self.port),
        }
    }
}

crate::serde_as_text!(Address);

/// Where to listen: `ip:port`, or `:port` for every interface.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenAddress {
    /// `None`: every interface.
    pub ip: Option<IpAddr>,
    pub port: u16,
}

impl FromStr for ListenAddress {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let text = text.trim();
        let parsed = match text.rsplit_once(':') {
            Some(("", port)) => port.parse().ok().map(|port| (None, port)),
            Some(("localhost", port)) => port.parse().ok().map(|port| (Some([127, 0, 0, 1].into()), port)),
            _ => text.parse().ok().map(|address: SocketAddr| (Some(address.ip()), address.port())),
        };
        let (ip, port) = parsed.ok_or_else(|| {
            BadValue(format!(
                "{text:?} is not an address to listen on; write ip:port, or :port for every interface"
            ))
        })?;
        Ok(Self { ip: ip.filter(|ip: &IpAddr| !ip.is_unspecified()), port })
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip {
            Some(ip) => SocketAddr::new(ip, self.port).fmt(f),
            None => write!(f, ":{}", self.port),
        }
    }
}

crate::serde_as_text!(ListenAddress);

/// Puts a token on every call. It has no printable form.
#[derive(Clone)]
pub struct Bearer(Arc<dyn Fn() -> anyhow::Result<String> + Send + Sync>);

impl Bearer {
    pub fn minted_by(mint: impl Fn() -> anyhow::Result<String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(mint))
    }

    pub fn of(token: String) -> Self {
        Self::minted_by(move || Ok(token.clone()))
    }

    pub fn from_file(path: &Path) -> anyhow::Result<Self> {
        read_token(path).map(Self::of)
    }
}

pub fn read_token(path: &Path) -> anyhow::Result<String> {
    let token = files::read_text(path)?.trim().to_owned();
    let plausible = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(plausible, "{} should hold a token and nothing else", path.display());
    Ok(token)
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let token = (self.0)().map_err(|error| Status::unauthenticated(format!("{error:#}")))?;
        let mut header = AsciiMetadataValue::try_from(format!("Bearer {token}"))
            .map_err(|_| Status::unauthenticated("the token is not ASCII"))?;
        header.set_sensitive(true);
        request.metadata_mut().insert("authorization", header);
        Ok(request)
    }
}

pub type Connection = InterceptedService<Channel, Bearer>;

/// A daemon: where it may be, and who it must prove to be there.
pub struct Peer {
    addresses: Vec<Address>,
    /// The name in the certificates that the fleet makes for it. One made by hand has its first address's host.
    name: String,
    roots: Arc<RootCertStore>,
    revoked: Revocations,
    tunnel: Option<Tunnel>,
    pings: [Duration; 2],
}

impl Peer {
    pub const MASTER_NAME: &str = "master.mcp.invalid";

    pub fn name_of_node(node: &NodeName) -> String {
        format!("{node}.node.mcp.invalid")
    }

    /// No route may have such a name, since its certificate would pass for a daemon's.
    pub fn is_daemons_name(hostname: &str) -> bool {
        hostname.ends_with(".mcp.invalid")
    }

    pub fn master(addresses: Vec<Address>, roots: Arc<RootCertStore>) -> Self {
        let (name, pings) = (Self::MASTER_NAME.into(), [PING_INTERVAL, PING_TIMEOUT]);
        Self { addresses, name, roots, revoked: Revocations::new(), tunnel: None, pings }
    }

    pub fn node(
        node: &NodeName,
        addresses: Vec<Address>,
        roots: Arc<RootCertStore>,
        revoked: Revocations,
    ) -> Self {
        Self { name: Self::name_of_node(node), revoked, ..Self::master(addresses, roots) }
    }

    pub fn through(self, tunnel: Option<Tunnel>) -> Self {
        Self { tunnel, ..self }
    }

    pub fn among_several(self) -> Self {
        Self { pings: QUICK_PINGS, ..self }
    }

    /// To one of its addresses, for calls that have their tokens already.
    pub async fn channel(&self, address: &Address) -> anyhow::Result<Channel> {
        let first = self.addresses.first().unwrap_or(address);
        let names = vec![first.host.clone(), self.name.clone().try_into()?];
        let tls = crate::tls::control_client(self.roots.clone(), names, self.revoked.clone())?;
        dial(address, self.tunnel.clone(), tls, self.pings).await
    }

    /// Tries each address in turn, and returns the first that answers a real call. The connection stays
    /// with that address, so dial again when it fails.
    pub async fn dial(&self, bearer: Bearer) -> anyhow::Result<(Connection, Address)> {
        ensure!(!self.addresses.is_empty(), "it has no address");
        let mut failures = Vec::new();
        for address in &self.addresses {
            let attempt = async {
                let connection = InterceptedService::new(self.channel(address).await?, bearer.clone());
                // With nowhere else to go, the caller's own first call is the proof.
                if self.addresses.len() > 1 {
                    probe(connection.clone()).await.map_err(|status| anyhow!(describe(&status)))?;
                }
                anyhow::Ok(connection)
            };
            match in_time(self.tunnel.as_ref(), attempt).await.unwrap_or_else(|silent| Err(silent.into())) {
                Ok(connection) => return Ok((connection, address.clone())),
                Err(error) if self.addresses.len() == 1 => return Err(error),
                Err(error) => failures.push(format!("{address}: {error:#}")),
            }
        }
        Err(anyhow!(failures.join("; ")))
    }
}

/// Fails unless a call gets through. A refusal is an answer too.
pub async fn probe(connection: Connection) -> Result<(), Status> {
    let answer = HealthClient::new(connection).check(HealthCheckRequest::default()).await;
    answer.err().filter(is_link_failure).map_or(Ok(()), Err)
}

/// In order, and without repeats.
pub fn in_order<'a>(addresses: impl IntoIterator<Item = &'a Address>) -> Vec<Address> {
    let mut distinct = Vec::new();
    for address in addresses {
        if !distinct.contains(address) {
            distinct.push(address.clone());
        }
    }
    distinct
}

async fn in_time<T>(tunnel: Option<&Tunnel>, work: impl Future<Output = T>) -> io::Result<T> {
    let patience = tunnel.map_or(CONNECT_TIMEOUT, Tunnel::patience);
    let silent =
        |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {} s", patience.as_secs()));
    tokio::time::timeout(patience, work).await.map_err(silent)
}

async fn dial(
    address: &Address,
    tunnel: Option<Tunnel>,
    tls: Arc<ClientConfig>,
    [ping_interval, ping_timeout]: [Duration; 2],
) -> anyhow::Result<Channel> {
    let target = address.clone();
    let connector = tower::service_fn(move |_| {
        let (address, tunnel, tls) = (target.clone(), tunnel.clone(), TlsConnector::from(tls.clone()));
        async move {
            let greet = |stream| tls.connect(address.host.clone(), stream);
            let connect = async {
                if let Some(tunnel) = &tunnel {
                    return tunnel.open(&address, |stream| greet(Either::Right(stream))).await;
                }
                let tcp = TcpStream::connect((&*address.host.to_str(), address.port)).await?;
                tcp.set_nodelay(true)?;
                greet(Either::Left(tcp)).await
            };
            in_time(tunnel.as_ref(), connect).await?.map(TokioIo::new)
        }
    });
    // tonic would add TLS of its own to an https URI.
    Endpoint::from_shared(format!("http://{address}"))
        .context("the address does not fit in a URI")?
        .origin(format!("https://{address}").parse()?)
        .http2_keep_alive_interval(ping_interval)
        .keep_alive_timeout(ping_timeout)
        .connect_with_connector(connector)
        .await
        .map_err(|error| anyhow!(root_cause(&error)))
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    match causes.last().unwrap_or(error).to_string() {
        // rustls says this in three lines and a link.
        text if text.contains("close_notify") => "the other end went away".into(),
        text => text,
    }
}

/// Whether the call failed in transit, rather than being answered with an error.
pub fn is_link_failure(status: &Status) -> bool {
    status.source().is_some() || matches!(status.code(), Code::Unavailable | Code::Cancelled)
}

/// A status in words for people.
pub fn describe(status: &Status) -> String {
    match status.source() {
        Some(cause) => format!("the connection failed: {}", root_cause(cause)),
        None if status.message().is_empty() => status.code().description().to_owned(),
        None => status.message().to_owned(),
    }
}
