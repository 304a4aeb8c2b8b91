//! A route's backends: whose turn it is, and reaching one at any of its addresses.

mod health;
mod in_flight;
mod link;
mod pool;
mod retry;
mod socket;
mod tls;
mod upstream;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

pub use in_flight::{InFlight, Roster};
pub use link::{Link, Protocol, Reserved, blame};
use mcp_proto::dial::Address;
pub use pool::{Pool, Reuse};
pub use retry::Retry;
pub use tls::BackendTls;
use tokio::{
    net::{TcpSocket, TcpStream, lookup_host},
    time::timeout,
};
pub use upstream::Upstream;

use crate::{
    failure::{Cause, Failure},
    tcp::tune,
};

pub struct Backends {
    pub all: Vec<Arc<Backend>>,
    turn: AtomicUsize,
}

impl Backends {
    /// Those that are also in `previous` keep their connections and their standing.
    pub fn parse(
        addresses: &[String],
        source: Option<IpAddr>,
        previous: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let backend = |text: &String| {
            let address: Address = text.parse()?;
            let known = previous.and_then(|previous| previous.all.iter().find(|old| old.address == address));
            let new = || Arc::new(Backend::new(address, source));
            anyhow::Ok(known.cloned().unwrap_or_else(new))
        };
        Ok(Self { all: addresses.iter().map(backend).collect::<Result<_, _>>()?, turn: AtomicUsize::new(0) })
    }

    pub fn are_several(&self) -> bool {
        self.all.len() > 1
    }

    pub fn close_idle(&self) {
        self.all.iter().for_each(|backend| backend.pool.close_idle());
    }
}

pub struct Backend {
    pub address: Address,
    /// The address to connect from, unless it is this machine's own.
    source: Option<IpAddr>,
    pub pool: Pool,
    traffic: in_flight::Traffic,
    health: health::Health,
}

impl Backend {
    fn new(address: Address, source: Option<IpAddr>) -> Self {
        Self {
            address,
            source,
            pool: Pool::default(),
            traffic: Default::default(),
            health: Default::default(),
        }
    }

    /// Connects within `limit` and runs `greet` within `to_greet`, at each address until that works.
    pub async fn dial<T, F>(
        &self,
        limit: Duration,
        to_greet: Duration,
        greet: impl Fn(TcpStream) -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let dialled =
            async { dial_any(self.resolve(limit).await?, self.source, limit, to_greet, greet).await };
        dialled.await.inspect(|_| self.heard()).map_err(|failure| failure.at(&self.address))
    }

    pub async fn resolve(&self, limit: Duration) -> Result<Vec<SocketAddr>, Failure> {
        match timeout(limit, lookup_host((self.address.host(), self.address.port))).await {
            Ok(Ok(addresses)) => Ok(addresses.collect()),
            Ok(Err(error)) => Err(Cause::Unresolved.because(error)),
            Err(_) => Err(Cause::Unresolved.because("the resolver did not answer")),
        }
    }
}

pub async fn dial_any<T, F>(
    addresses: Vec<SocketAddr>,
    source: Option<IpAddr>,
    limit: Duration,
    to_greet: Duration,
    greet: impl Fn(TcpStream) -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let mut worst: Option<Failure> = None;
    for address in addresses {
        let attempt = async {
            let connected = timeout(limit, connect(address, source)).await.map_err(|_| no_answer(limit))?;
            let tcp = connected.map_err(unreached)?;
            tune(&tcp);
            timeout(to_greet, greet(tcp)).await.map_err(|_| no_answer(to_greet))?
        };
        let failure = match attempt.await {
            Ok(greeted) => return Ok(greeted),
            Err(failure) => failure,
        };
        // Causes are ordered by how far the attempt got, and the furthest tells the most.
        worst = worst.filter(|worst| worst.cause >= failure.cause).or(Some(failure));
    }
    Err(worst.unwrap_or_else(|| Cause::Unresolved.because("the name has no address")))
}

async fn connect(address: SocketAddr, source: Option<IpAddr>) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if let Some(source) =
        source.filter(|it| it.is_ipv4() == address.is_ipv4() && address.ip() != Ipv4Addr::LOCALHOST)
    {
        socket.bind((source, 0).into())?;
    }
    socket.connect(address).await
}

fn no_answer(limit: Duration) -> Failure {
    Cause::ConnectTimeout.because(format_args!("no answer within {limit:?}"))
}

pub fn unreached(error: io::Error) -> Failure {
    let cause = match error.kind() {
        io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset => Cause::Refused,
        io::ErrorKind::TimedOut => Cause::ConnectTimeout,
        io::ErrorKind::HostUnreachable
        | io::ErrorKind::NetworkUnreachable
        | io::ErrorKind::NetworkDown
        | io::ErrorKind::PermissionDenied => Cause::Unroutable,
        _ => Cause::Internal,
    };
    cause.because(error)
}
