//! One request's hold on an HTTP connection to a backend.

use std::{
    error::Error,
    io,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use mcp_chassis::database::lock;
use mcp_proto::text;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{Backend, BackendTls, InFlight, Reuse, socket::BackendSocket};
use crate::{
    config::Limits,
    failure::{Cause, Failure},
    protocol::{self, LARGEST_BUFFER, LARGEST_HEAD, MOST_FIELDS, MOST_STREAMS, STREAM_WINDOW},
    upload::Upload,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
}

/// Who is at the other end of a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Peer {
    Plain,
    /// A worker's proxy, which follows its own table with each request.
    Proxy,
    /// An application that speaks TLS, perhaps through an `l4` route. That route can't be drained while the
    /// connection is in use, so it takes requests only for a time.
    Secure {
        until: Instant,
    },
}

impl Peer {
    pub fn is_worn(self, now: Instant) -> bool {
        matches!(self, Self::Secure { until } if now >= until)
    }
}

type SendFailure = TrySendError<Request<Upload>>;

pub(super) enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(Multiplexed),
}

#[derive(Clone)]
pub(super) struct Multiplexed {
    pub sender: http2::SendRequest<Upload>,
    /// How many streams the backend takes at once. Each copy of the `Arc` but the pool's is one of them.
    pub capacity: Arc<AtomicUsize>,
}

pub struct Link {
    sender: Sender,
    peer: Peer,
    pub is_reused: bool,
    flight: InFlight,
    /// Where it goes after its request, in place of the pool.
    owner: Option<Arc<Reserved>>,
}

/// One client's own HTTP/1 connection, between its requests. NTLM and Negotiate sign in a connection and not a
/// request, so one that has carried either must serve nobody else.
#[derive(Default)]
pub struct Reserved(Mutex<Option<Idle>>);

type Idle = (Arc<Backend>, http1::SendRequest<Upload>, Peer);

impl Reserved {
    pub fn backend(&self) -> Option<Arc<Backend>> {
        lock(&self.0).as_ref().map(|(backend, ..)| backend.clone())
    }

    /// If it leads to this backend, and takes another request.
    pub async fn take(&self, backend: &Arc<Backend>) -> Option<Link> {
        let (_, mut sender, peer) = lock(&self.0).take().filter(|(to, ..)| Arc::ptr_eq(to, backend))?;
        sender.ready().await.ok()?;
        Some(Link {
            sender: Sender::Http1(sender),
            peer,
            is_reused: true,
            flight: backend.board().ok()?,
            owner: None,
        })
    }
}

impl Link {
    /// From the pool. `only` is `None` for either protocol.
    pub fn take(backend: &Arc<Backend>, only: Option<Protocol>, reuse: Reuse) -> Option<Self> {
        let (sender, peer) = backend.pool.take(only, reuse)?;
        Some(Self { sender, peer, is_reused: true, flight: backend.board().ok()?, owner: None })
    }

    /// `only` is `None` to let a TLS backend choose.
    pub async fn open(
        backend: &Arc<Backend>,
        tls: Option<&BackendTls>,
        only: Option<Protocol>,
        limits: &Limits,
    ) -> Result<Self, Failure> {
        let greet = |tcp| async move {
            let (started, peer) = match tls {
                Some(tls) => {
                    let stream = tls.connect(BackendSocket(tcp), only).await?;
                    let alpn = stream.get_ref().1.alpn_protocol();
                    let protocol = if protocol::is_http2(alpn) { Protocol::Http2 } else { Protocol::Http1 };
                    let secure = Peer::Secure { until: Instant::now() + limits.secure_reuse };
                    let peer = if protocol::is_between_proxies(alpn) { Peer::Proxy } else { secure };
                    (start(stream, protocol).await, peer)
                }
                None => (start(BackendSocket(tcp), only.unwrap_or(Protocol::Http1)).await, Peer::Plain),
            };
            Ok((started.map_err(|error| blame(&error))?, peer))
        };
        // A worker that holds an `l4` route lets the handshake wait.
        let to_greet = limits.connect_timeout + limits.hold_allowance;
        let (sender, peer) = backend.dial(limits.connect_timeout, to_greet, greet).await?;
        let flight = backend.board()?;
        if let Sender::Http2(connection) = &sender {
            backend.pool.share(connection, peer);
        }
        Ok(Self { sender, peer, is_reused: false, flight, owner: None })
    }

    pub fn leads_to_a_proxy(&self) -> bool {
        self.peer == Peer::Proxy
    }

    pub fn protocol(&self) -> Protocol {
        match self.sender {
            Sender::Http1(_) => Protocol::Http1,
            Sender::Http2(_) => Protocol::Http2,
        }
    }

    pub async fn send(&mut self, request: Request<Upload>) -> Result<Response<Incoming>, Box<SendFailure>> {
        match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request).await.map_err(Box::new),
            Sender::Http2(shared) => shared.sender.try_send_request(request).await.map_err(Box::new),
        }
    }

    pub fn reserve_for(&mut self, owner: &Arc<Reserved>) {
        self.owner = Some(owner.clone());
    }

    /// Offers the connection to the next request.
    pub fn release(self) {
        match (self.sender, self.owner) {
            (Sender::Http1(sender), Some(owner)) => {
                *lock(&owner.0) = Some((self.flight.0.clone(), sender, self.peer))
            }
            (Sender::Http1(sender), None) => self.flight.0.pool.put(sender, self.peer),
            (Sender::Http2(_), _) => {}
        }
    }

    /// Gives the connection no more requests. Those already on it go on.
    pub fn retire(&self) {
        if let Sender::Http2(connection) = &self.sender {
            self.flight.0.pool.forget(connection);
        }
    }
}

/// The connection's task ends when its senders and its streams are gone. Its errors reach the requests.
async fn start<T>(stream: T, protocol: Protocol) -> hyper::Result<Sender>
where
    T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let stream = TokioIo::new(stream);
    if protocol == Protocol::Http1 {
        let (sender, connection) = http1::Builder::new()
            .max_buf_size(LARGEST_BUFFER)
            .max_header_size(LARGEST_HEAD as usize)
            .max_headers(MOST_FIELDS)
            .preserve_header_case(true)
            .title_case_headers(true)
            .handshake(stream)
            .await?;
        tokio::spawn(connection.with_upgrades());
        return Ok(Sender::Http1(sender));
    }
    let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
        .max_header_list_size(LARGEST_HEAD)
        .initial_stream_window_size(STREAM_WINDOW)
        // Room for every stream's window, so that clients who stop reading hold up no other.
        .initial_connection_window_size(STREAM_WINDOW * MOST_STREAMS)
        .handshake(stream)
        .await?;
    let capacity = Arc::new(AtomicUsize::new(connection.current_max_send_streams()));
    let known = Arc::downgrade(&capacity);
    tokio::spawn(std::future::poll_fn(move |context| {
        if let Some(capacity) = known.upgrade() {
            capacity.store(connection.current_max_send_streams(), Relaxed);
        }
        Pin::new(&mut connection).poll(context)
    }));
    Ok(Sender::Http2(Multiplexed { sender, capacity }))
}

/// Why a connection to a backend, once made, did not work.
pub fn blame(error: &(dyn Error + 'static)) -> Failure {
    let detail = text::chain(error);
    let causes = || std::iter::successors(Some(error), |error| (*error).source());
    let io = causes().find_map(|cause| cause.downcast_ref::<io::Error>());
    let hyper = causes().find_map(|cause| cause.downcast_ref::<hyper::Error>());
    let cause = match io.and_then(|io| io.get_ref()?.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => Cause::BackendCertificate,
        Some(rustls::Error::AlertReceived(_)) => Cause::BackendAlert,
        Some(_) => Cause::BackendTls,
        // HTTP/2 keeps only the text of a TLS error.
        None if detail.contains("received fatal alert") => Cause::BackendAlert,
        None if io.is_some() => Cause::Terminated,
        None if hyper.is_some_and(|error| {
            error.is_incomplete_message() || error.is_canceled() || error.is_closed()
        }) =>
        {
            Cause::Terminated
        }
        None => Cause::BackendHttp,
    };
    cause.because(detail)
}
