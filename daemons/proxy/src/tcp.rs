//! Tuning a TCP connection, and joining two.

use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes},
    net::TcpStream,
};

/// A quiet tunnel or stream is never cut, so this is what finds a peer that has vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

/// For each direction of a tunnel: one full TLS record.
const TUNNEL_BUFFER: usize = 17 * 1024;

/// These fail only on a connection that is already dead, which its first read will say.
pub fn tune(tcp: &TcpStream) {
    let _ = tcp.set_nodelay(true);
    let _ = SockRef::from(tcp).set_tcp_keepalive(&KEEPALIVE);
}

/// Copies both ways until both have ended. The end of one is passed on as a half-close.
pub async fn tunnel(
    mut one: impl AsyncRead + AsyncWrite + Unpin,
    mut other: impl AsyncRead + AsyncWrite + Unpin,
) {
    // A reset is an ordinary way for either side to leave.
    let _ = copy_bidirectional_with_sizes(&mut one, &mut other, TUNNEL_BUFFER, TUNNEL_BUFFER).await;
}
