//! Reading a reply that comes in very many small writes.
//!
//! Podman writes each log line by itself. A reader that is woken for every one slows podman down by a third, so
//! this one rests after each read, with its socket out of the event loop, and then takes all that has come.

use std::{io, os::unix::net::UnixStream as RestingSocket, time::Duration};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::stream;
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::{Instant, sleep_until},
};
use tokio_util::io::StreamReader;

/// In effect until the timer's next millisecond. The socket holds some 250 writes, which can take podman under two.
const REST: Duration = Duration::from_micros(50);
const GULP: usize = 64 << 10;
const LONGEST_HEAD: u64 = 16 << 10;

async fn gulp(
    (socket, rested_at): (RestingSocket, Instant),
) -> io::Result<Option<(Bytes, (RestingSocket, Instant))>> {
    if Instant::now() < rested_at {
        sleep_until(rested_at).await;
    }
    let (mut socket, mut bytes) = (UnixStream::from_std(socket)?, Vec::with_capacity(GULP));
    let rest = match socket.read_buf(&mut bytes).await? {
        0 => return Ok(None),
        GULP.. => Duration::ZERO,
        _ => REST,
    };
    Ok(Some((bytes.into(), (socket.into_std()?, Instant::now() + rest))))
}

/// The body of a GET. HTTP/1.0 has no chunks, so that is the rest of the connection, and a reply that was cut
/// short looks like one that ended.
pub async fn get(mut socket: UnixStream, uri: &str) -> Result<impl AsyncBufRead + Send + Unpin + use<>> {
    socket.write_all(format!("GET {uri} HTTP/1.0\r\nHost: engine\r\n\r\n").as_bytes()).await?;
    let mut reply =
        StreamReader::new(Box::pin(stream::try_unfold((socket.into_std()?, Instant::now()), gulp)));
    let (mut head, mut start) = (String::new(), (&mut reply).take(LONGEST_HEAD));
    while !head.ends_with("\r\n\r\n") {
        ensure!(start.read_line(&mut head).await? > 0, "the container engine hung up");
    }
    let status = head.lines().next().unwrap_or_default();
    ensure!(status.split(' ').nth(1) == Some("200"), "the container engine said: {status}");
    Ok(reply)
}

#[cfg(test)]
#[tokio::test]
async fn the_body_comes_whole_and_a_refusal_is_an_error() {
    let read = async |reply: String| {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        tokio::spawn(async move {
            theirs.read_buf(&mut Vec::with_capacity(1024)).await.unwrap();
            for piece in reply.as_bytes().chunks(7) {
                let _ = theirs.write_all(piece).await;
            }
        });
        let mut body = String::new();
        get(ours, "/logs").await?.read_to_string(&mut body).await?;
        anyhow::Ok(body)
    };
    let body = "line\r\n\r\n".repeat(2000);
    assert_eq!(read(format!("HTTP/1.0 200 OK\r\nServer: x\r\n\r\n{body}")).await.unwrap(), body);
    assert!(read("HTTP/1.0 404 Not Found\r\n\r\n".into()).await.unwrap_err().to_string().contains("404"));
}
