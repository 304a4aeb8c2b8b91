//! Speaking HTTP to a client whose TLS has been terminated, until it leaves or falls idle.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{net::TcpStream, time::sleep};
use tokio_rustls::server::TlsStream;

use super::forward::{Session, forward};
use crate::{
    client::Client,
    failure::Cause,
    protocol::{self, LARGEST_BUFFER, LARGEST_HEAD, MOST_STREAMS, STREAM_WINDOW},
    trust::EdgeProof,
};

/// Room for the headers that an edge adds to a request that was just within the limit.
const EDGE_HEADERS: u32 = 4096;

/// How often in one idle timeout an HTTP/2 connection is looked at. No request pays for a timer.
const LOOKS: u32 = 4;

pub async fn serve_tls(
    tls: Box<TlsStream<TcpStream>>,
    client: Client,
    name: String,
    proof: Option<EdgeProof>,
) {
    let largest_head = LARGEST_HEAD + if proof.is_some() { EDGE_HEADERS } else { 0 };
    let alpn = tls.get_ref().1.alpn_protocol();
    let Some(session) = Session::new(client, name, proof, protocol::is_between_proxies(alpn)).map(Arc::new)
    else {
        return;
    };
    if protocol::is_http2(alpn) {
        return Box::pin(serve_http2(tls, session, largest_head)).await;
    }
    let service = service_fn(|request| {
        let session = session.clone();
        async move { Ok::<_, Infallible>(forward(&session, request).await) }
    });
    let connection = http1(&session.client, largest_head).serve_connection(TokioIo::new(tls), service);
    note_malformed(connection.with_upgrades().await, &session.client);
}

pub fn http1(client: &Client, largest_head: u32) -> http1::Builder {
    let mut builder = http1::Builder::new();
    // The timer starts when the last response ends, so it bounds idling and a trickled head alike.
    builder.timer(TokioTimer::new()).header_read_timeout(client.shared.limits.idle_timeout.0);
    builder.max_header_size(largest_head as usize).max_buf_size(LARGEST_BUFFER);
    builder
}

/// Other ends of a connection are ordinary, or were recorded where they happened.
pub fn note_malformed(ended: hyper::Result<()>, client: &Client) {
    if let Some(error) = ended.err().filter(hyper::Error::is_parse) {
        client.tally.record(&Cause::BadRequest.because(error), Some(client.ip));
    }
}

#[derive(Default)]
struct Activity {
    begun: AtomicU64,
    ended: AtomicU64,
}

/// Lives as long as one request and its response.
pub struct Busy(Arc<Activity>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Relaxed);
    }
}

async fn serve_http2(tls: Box<TlsStream<TcpStream>>, session: Arc<Session>, largest_head: u32) {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .max_header_list_size(largest_head)
        // Above what an edge sends, which may count a stream as ended a moment before this side does.
        .max_concurrent_streams(2 * MOST_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(4 * STREAM_WINDOW);
    if session.is_from_edge() {
        // Its streams belong to many clients. None may stall the rest, or end them by cancelling.
        builder
            .initial_connection_window_size(MOST_STREAMS * STREAM_WINDOW)
            .max_pending_accept_reset_streams(10 * MOST_STREAMS as usize);
    }
    let activity = Arc::new(Activity::default());
    let service = service_fn(|request| {
        activity.begun.fetch_add(1, Relaxed);
        let (session, busy) = (session.clone(), Busy(activity.clone()));
        async move {
            let mut response = forward(&session, request).await;
            response.body_mut().busy = Some(busy);
            Ok::<_, Infallible>(response)
        }
    });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(tls), service));
    let (mut ended_before, mut quiet_looks) = (0, 0);
    // A client that ignores the request to go has as long again.
    while quiet_looks < 2 * LOOKS {
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = sleep(session.client.shared.limits.idle_timeout.0 / LOOKS) => {}
        }
        quiet_looks = if activity.begun.load(Relaxed) == ended_before { quiet_looks + 1 } else { 0 };
        ended_before = activity.ended.load(Relaxed);
        if quiet_looks == LOOKS {
            connection.as_mut().graceful_shutdown();
        }
    }
}
