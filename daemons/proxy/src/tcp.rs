//! Tuning a TCP connection, closing one without loss, and joining two.

use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes},
    net::TcpStream,
    time::timeout,
};

/// A quiet tunnel or stream is never cut, so this is what finds a peer that has vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

/// For each direction of a tunnel: one full TLS record.
const TUNNEL_BUFFER: usize = 17 * 1024;

const MOST_UNSENT: u32 = 128 * 1024;

/// As nginx has them.
const LINGER_QUIET: Duration = Duration::from_secs(5);
const LONGEST_LINGER: Duration = Duration::from_secs(30);

/// These fail only on a connection that is already dead, which its first read will say.
pub fn tune(tcp: &TcpStream) {
    let _ = tcp.set_nodelay(true);
    let _ = SockRef::from(tcp).set_tcp_keepalive(&KEEPALIVE);
}

/// The kernel would take megabytes for a client that reads nothing, and keep them for ever.
pub fn limit_unsent(tcp: &TcpStream, send_timeout: Duration) {
    let _ = SockRef::from(tcp).set_tcp_notsent_lowat(MOST_UNSENT);
    // It also ends the keepalive's probing, which must have had its time.
    let _ =
        SockRef::from(tcp).set_tcp_user_timeout(Some(send_timeout.saturating_add(Duration::from_secs(120))));
}

/// Has closing discard what is unsent, which the kernel would otherwise keep for minutes.
pub fn abort(tcp: &TcpStream) {
    let _ = tcp.set_zero_linger();
}

/// Reads what the client is still sending. Closing with that unread would reset the connection, and the client
/// would never see its answer.
pub async fn linger(mut tcp: TcpStream) {
    let reading = async {
        let (_, mut discarded) = (tcp.shutdown().await, vec![0; TUNNEL_BUFFER]);
        while let Ok(Ok(1..)) = timeout(LINGER_QUIET, tcp.read(&mut discarded)).await {}
    };
    let _ = timeout(LONGEST_LINGER, reading).await;
}

/// Copies both ways until both have ended. The end of one is passed on as a half-close.
pub async fn tunnel(
    mut one: impl AsyncRead + AsyncWrite + Unpin,
    mut other: impl AsyncRead + AsyncWrite + Unpin,
) {
    // A reset is an ordinary way for either side to leave.
    let _ = copy_bidirectional_with_sizes(&mut one, &mut other, TUNNEL_BUFFER, TUNNEL_BUFFER).await;
}
