//! Bytes that travel in pieces. The last piece gives their number, so that a cut-off stream is never taken
//! for a whole one.

use std::io;

use bytes::Bytes;
use futures_util::{Stream, stream::try_unfold};
use mcp_chassis::stream::Feed;
use tokio::io::{AsyncRead, AsyncReadExt};
use tonic::{Status, Streaming};

const PIECE: u64 = 256 << 10;

pub enum Piece {
    Data(Vec<u8>),
    End(u64),
}

/// Ends with an error unless everything arrived.
pub fn receive<T: Send + 'static>(
    messages: Streaming<T>,
    read: fn(T) -> Option<Piece>,
) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    try_unfold((messages, 0), move |(mut messages, count)| async move {
        match messages.message().await.ok().flatten().and_then(read) {
            Some(Piece::Data(data)) => {
                let count = count + data.len() as u64;
                Ok(Some((data.into(), (messages, count))))
            }
            Some(Piece::End(sent)) if sent == count => Ok(None),
            _ => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the transfer was cut off")),
        }
    })
}

pub async fn send<T>(
    mut source: impl AsyncRead + Unpin,
    feed: &Feed<T>,
    write: fn(Piece) -> T,
) -> Result<(), Status> {
    let mut count = 0;
    loop {
        let mut data = Vec::with_capacity(PIECE as usize);
        let read = (&mut source).take(PIECE).read_to_end(&mut data).await;
        match read.map_err(|error| Status::failed_precondition(format!("cannot read it all: {error}")))? {
            0 => return feed.send(write(Piece::End(count))).await,
            length => count += length as u64,
        }
        feed.send(write(Piece::Data(data))).await?;
    }
}
