//! A route's backends: whose turn it is, and reaching one at any of its addresses.

mod link;
mod pool;
mod tls;

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

pub use link::{Link, Protocol, blame};
use mcp_chassis::database::lock;
use mcp_proto::dial::Address;
pub use pool::Pool;
pub use tls::BackendTls;
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};

use crate::{
    connection::tune,
    failure::{Cause, Failure},
};

/// A backend that timed out loses its turn for this long, since each try costs a client the whole timeout.
const BENCHED_FOR: Duration = Duration::from_secs(10);

pub struct Backends {
    all: Vec<Arc<Backend>>,
    turn: AtomicUsize,
}

impl Backends {
    /// Those that are also in `previous` keep their connections.
    pub fn parse(addresses: &[String], previous: Option<&Self>) -> anyhow::Result<Self> {
        let backend = |text: &String| {
            let address: Address = text.parse()?;
            let known = previous.and_then(|previous| previous.all.iter().find(|old| old.address == address));
            let new = || Arc::new(Backend { address, pool: Arc::default(), timed_out_at: Mutex::default() });
            anyhow::Ok(known.cloned().unwrap_or_else(new))
        };
        Ok(Self { all: addresses.iter().map(backend).collect::<Result<_, _>>()?, turn: AtomicUsize::new(0) })
    }

    pub fn any(&self) -> Result<(), Failure> {
        if self.all.is_empty() {
            Err(Cause::NoBackend.because("nothing runs behind the route"))
        } else {
            Ok(())
        }
    }

    /// Every backend once, starting with the one whose turn it is.
    pub fn in_turn(&self) -> impl Iterator<Item = &Arc<Backend>> {
        let count = self.all.len();
        let next_turn = || self.turn.fetch_add(1, Relaxed) % count;
        let first = match count {
            0 | 1 => 0,
            _ => (0..count)
                .map(|_| next_turn())
                .find(|turn| !self.all[*turn].is_benched())
                .unwrap_or_else(next_turn),
        };
        let (before, after) = self.all.split_at(first);
        after.iter().chain(before)
    }

    pub fn close_idle(&self) {
        self.all.iter().for_each(|backend| backend.pool.close_idle());
    }
}

pub struct Backend {
    pub address: Address,
    pub pool: Arc<Pool>,
    timed_out_at: Mutex<Option<Instant>>,
}

impl Backend {
    fn is_benched(&self) -> bool {
        lock(&self.timed_out_at).is_some_and(|at| at.elapsed() < BENCHED_FOR)
    }

    /// Connects and runs `greet`, at each address until that works. Each has `limit` for both.
    pub async fn dial<T, F>(&self, limit: Duration, greet: impl Fn(TcpStream) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let dialled = async { dial_any(self.resolve(limit).await?, limit, greet).await }.await;
        let timed_out = dialled.as_ref().is_err_and(|failure| failure.cause == Cause::ConnectTimeout);
        *lock(&self.timed_out_at) = timed_out.then(Instant::now);
        dialled.map_err(|failure| failure.at(&self.address))
    }

    async fn resolve(&self, limit: Duration) -> Result<Vec<SocketAddr>, Failure> {
        match timeout(limit, lookup_host((self.address.host(), self.address.port))).await {
            Ok(Ok(addresses)) => Ok(addresses.collect()),
            Ok(Err(error)) => Err(Cause::Unresolved.because(error)),
            Err(_) => Err(Cause::Unresolved.because("the resolver did not answer")),
        }
    }
}

pub async fn dial_any<T, F>(
    addresses: Vec<SocketAddr>,
    limit: Duration,
    greet: impl Fn(TcpStream) -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let mut worst: Option<Failure> = None;
    for address in addresses {
        let attempt = async {
            let tcp = TcpStream::connect(address).await.map_err(unreached)?;
            tune(&tcp);
            greet(tcp).await
        };
        let failure = match timeout(limit, attempt).await {
            Ok(Ok(greeted)) => return Ok(greeted),
            Ok(Err(failure)) => failure,
            Err(_) => Cause::ConnectTimeout.because(format_args!("no answer within {limit:?}")),
        };
        // Causes are ordered by how far the attempt got, and the furthest tells the most.
        worst = worst.filter(|worst| worst.cause >= failure.cause).or(Some(failure));
    }
    Err(worst.unwrap_or_else(|| Cause::Unresolved.because("the name has no address")))
}

fn unreached(error: io::Error) -> Failure {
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
