//! Joining two TCP connections. Short messages are copied, which is cheaper, and bulk passes through a pipe, so that
//! it never leaves the kernel.

use std::io;

use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, splice};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
};

/// One full TLS record. A read that fills it is taken for bulk.
const BUFFER: usize = 17 * 1024;

/// More than a pipe holds.
const ALL: usize = 1 << 20;

/// Until both directions have ended. The end of one is passed on as a half-close.
pub async fn join(mut one: TcpStream, mut other: TcpStream) {
    let ((from_one, to_one), (from_other, to_other)) = (one.split(), other.split());
    // A reset is an ordinary way for either side to leave.
    let _ = tokio::try_join!(pass(from_one, to_other), pass(from_other, to_one));
}

async fn pass(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        if buffer.len() == BUFFER {
            pass_waiting(from.as_ref(), to.as_ref()).await?;
        }
        buffer.clear();
    }
    to.shutdown().await
}

/// Until `from` has nothing more at hand, so that a quiet connection holds no pipe.
async fn pass_waiting(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    // With no file descriptor free, the caller goes on copying.
    let Ok((outlet, inlet)) = pipe_with(PipeFlags::CLOEXEC) else { return Ok(()) };
    loop {
        let mut held = match splice(from, None, &inlet, None, ALL, SpliceFlags::NONBLOCK) {
            Ok(0) | Err(rustix::io::Errno::AGAIN) => return Ok(()),
            taken => taken?,
        };
        while held > 0 {
            let give = || Ok(splice(&outlet, None, to, None, held, SpliceFlags::NONBLOCK)?);
            held -= to.async_io(Interest::WRITABLE, give).await?;
        }
    }
}
