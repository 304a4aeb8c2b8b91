//! Speaking HTTP to a client whose TLS has been terminated, until it leaves or falls idle.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::{HeaderValue, Request, header::CONNECTION};
use hyper::{
    body::{Body, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{net::TcpStream, time::sleep};
use tokio_rustls::server::TlsStream;

use super::{forward::forward, hop, session::Session};
use crate::{
    client::Client,
    download::{Activity, Busy},
    failure::Cause,
    protocol::{self, LARGEST_BUFFER, LARGEST_HEAD, MOST_FIELDS, MOST_STREAMS, STREAM_WINDOW},
    tcp,
    trust::EdgeProof,
};

/// Room for the headers that an edge adds to a request that was just within the limit.
const EDGE_HEADERS: u32 = 4096;

/// How often in one idle timeout an HTTP/2 connection is looked at. No request pays for a timer.
const LOOKS: u32 = 4;

pub async fn serve_tls(
    mut tls: Box<TlsStream<TcpStream>>,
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
    let _stay = session.client.shared.departure.stay();
    if !session.is_from_edge() {
        tcp::limit_unsent(tls.get_ref().0, session.client.shared.limits.send_timeout.0);
    }
    match protocol::is_http2(alpn) {
        true => {
            if Box::pin(serve_http2(&mut tls, session.clone(), largest_head)).await == End::Cut {
                tcp::abort(tls.get_ref().0);
            }
        }
        false => serve_http1(tls, &session, largest_head).await,
    }
}

async fn serve_http1(tls: Box<TlsStream<TcpStream>>, session: &Arc<Session>, largest_head: u32) {
    let (client, has_uploaded) = (&session.client, AtomicBool::new(false));
    let service = service_fn(|request: Request<Incoming>| {
        has_uploaded.store(!request.body().is_end_stream(), Relaxed);
        let session = session.clone();
        async move {
            let mut response = forward(&session, request).await;
            if session.client.shared.departure.has_begun() && !response.status().is_informational() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response.map(|download| session.watch(download)))
        }
    });
    let mut connection =
        http1(client, largest_head).serve_connection(TokioIo::new(tls), service).with_upgrades();
    let (mut closing, mut is_closing) = (pin!(client.shared.departure.until_notice_ends()), false);
    let mut cut = pin!(session.on_cut.notified());
    let ended = loop {
        tokio::select! {
            biased;
            ended = &mut connection => break Some(ended),
            () = &mut cut => break None,
            () = &mut closing, if !is_closing => {
                is_closing = true;
                Pin::new(&mut connection).graceful_shutdown();
            }
        }
    };
    let Some(tcp) = connection.into_parts().map(|parts| parts.io.into_inner().into_inner().0) else { return };
    let Some(ended) = ended.filter(|_| !cut.as_mut().enable()) else { return tcp::abort(&tcp) };
    let may_be_sending = has_uploaded.load(Relaxed) || ended.as_ref().is_err_and(hyper::Error::is_parse);
    note_malformed(ended, client);
    if may_be_sending {
        Box::pin(tcp::linger(tcp)).await;
    }
}

pub fn http1(client: &Client, largest_head: u32) -> http1::Builder {
    let mut builder = http1::Builder::new();
    // The timer starts when the last response ends, so it bounds idling and a trickled head alike.
    builder.timer(TokioTimer::new()).header_read_timeout(client.shared.limits.idle_timeout.0);
    builder.max_header_size(largest_head as usize).max_headers(MOST_FIELDS).max_buf_size(LARGEST_BUFFER);
    // Some programs know a header only as it is usually written.
    builder.preserve_header_case(true).title_case_headers(true);
    builder
}

/// Other ends of a connection are ordinary, or were recorded where they happened.
pub fn note_malformed(ended: hyper::Result<()>, client: &Client) {
    if let Some(error) = ended.err().filter(hyper::Error::is_parse) {
        client.tally.record(&Cause::BadRequest.because(error), Some(client.ip));
    }
}

#[derive(PartialEq)]
enum End {
    Closed,
    Cut,
}

async fn serve_http2(tls: &mut TlsStream<TcpStream>, session: Arc<Session>, largest_head: u32) -> End {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .max_header_list_size(largest_head)
        .max_send_buf_size(LARGEST_BUFFER)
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
        // Boxed, since it is large and would be copied several times on its way into its task.
        Box::pin(async move {
            let mut response = forward(&session, request).await;
            response.body_mut().busy = Some(busy);
            if session.is_between_proxies && session.client.shared.departure.has_begun() {
                hop::mark_last(&mut response);
            }
            Ok::<_, Infallible>(response.map(|download| session.watch(download)))
        })
    });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(tls), service));
    let (mut ended_before, mut quiet_looks) = (0, 0);
    let (mut closing, mut is_closing) = (pin!(session.client.shared.departure.until_notice_ends()), false);
    // A client that ignores the request to go has as long again.
    while quiet_looks < 2 * LOOKS {
        tokio::select! {
            biased;
            _ = &mut connection => return End::Closed,
            // Its other streams may be well.
            () = session.on_cut.notified() => match activity.begun.load(Relaxed) == activity.ended.load(Relaxed) {
                true => return End::Cut,
                false => continue,
            },
            () = &mut closing, if !is_closing => {
                is_closing = true;
                connection.as_mut().graceful_shutdown();
                continue;
            }
            () = sleep(session.client.shared.limits.idle_timeout.0 / LOOKS) => {}
        }
        quiet_looks = if activity.begun.load(Relaxed) == ended_before { quiet_looks + 1 } else { 0 };
        ended_before = activity.ended.load(Relaxed);
        if quiet_looks == LOOKS {
            connection.as_mut().graceful_shutdown();
        }
    }
    End::Closed
}
