//! A process that does a daemon's work on files, from both sides. Messages pass on its standard input and output,
//! each after its length. It is never killed: when its pipes close, it clears up and ends.

use std::{
    io::{self, Read, Write},
    os::fd::AsFd,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use mcp_proto::internal::{ArchivePiece, ArchiveProgress, archive_piece::Piece};
use prost::{Message, bytes::Bytes};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, ChildStdin, ChildStdout, Command},
};

pub const PIECE_BYTES: usize = 256 << 10;
const REPORT_EVERY: Duration = Duration::from_millis(100);

fn framed(message: &impl Message) -> io::Result<Vec<u8>> {
    let mut frame = Vec::with_capacity(4 + message.encoded_len());
    frame.extend((message.encoded_len() as u32).to_be_bytes());
    message.encode(&mut frame)?;
    Ok(frame)
}

/// In the helper, to its daemon.
pub fn send(message: &impl Message) -> io::Result<()> {
    let mut daemon = io::stdout().lock();
    daemon.write_all(&framed(message)?)?;
    daemon.flush()
}

/// In the helper, from its daemon.
pub fn receive<T: Message + Default>() -> io::Result<T> {
    let (mut daemon, mut length) = (io::stdin().lock(), [0; 4]);
    daemon.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    daemon.read_exact(&mut body)?;
    Ok(T::decode(Bytes::from(body))?)
}

/// An archive on its way from a helper to its daemon, in pieces.
#[derive(Default)]
pub struct Pieces {
    unsent: Vec<u8>,
    checksum: crc32fast::Hasher,
}

impl Pieces {
    /// Returns the checksum of it all.
    pub fn finish(mut self) -> io::Result<u32> {
        self.flush().map(|()| self.checksum.finalize())
    }
}

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsent.len() == PIECE_BYTES {
            self.flush()?;
        }
        let room = PIECE_BYTES - self.unsent.len();
        self.unsent.reserve_exact(room);
        Write::write(&mut self.unsent, &bytes[..bytes.len().min(room)])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.checksum.update(&self.unsent);
        send_piece(Piece::Data(std::mem::take(&mut self.unsent).into()))
    }
}

pub fn send_piece(piece: Piece) -> io::Result<()> {
    send(&ArchivePiece { piece: Some(piece) })
}

/// Tells the daemon how far the work has got, now and then.
pub struct Meter {
    pub progress: ArchiveProgress,
    reported: Option<Instant>,
}

impl Meter {
    pub fn new(total: u64) -> Self {
        Self { progress: ArchiveProgress { done: 0, total }, reported: None }
    }

    pub fn add(&mut self, bytes: u64) -> io::Result<()> {
        self.progress.done += bytes;
        if self.reported.is_some_and(|then| then.elapsed() < REPORT_EVERY) {
            return Ok(());
        }
        self.reported = Some(Instant::now());
        send_piece(Piece::Progress(self.progress))
    }
}

/// A helper, as its daemon has it.
pub struct Helper {
    child: Child,
    input: ChildStdin,
    output: ChildStdout,
}

impl Helper {
    /// `program` is the name that it runs under.
    pub fn start(program: &str, arguments: impl IntoIterator<Item = String>) -> Result<Self> {
        // Still this program after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(program).args(arguments);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start the work on files")?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
        // With room for whole pieces, the two take turns less often. A pipe of the usual size works too.
        for pipe in [input.as_fd(), output.as_fd()] {
            let _ = rustix::pipe::fcntl_setpipe_size(pipe, 4 * PIECE_BYTES);
        }
        Ok(Self { child, input, output })
    }

    pub async fn send(&mut self, message: &impl Message) -> Result<()> {
        match self.input.write_all(&framed(message)?).await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.why_gone(error).await),
        }
    }

    pub async fn receive<T: Message + Default>(&mut self) -> Result<T> {
        let read = async {
            let mut body = vec![0; self.output.read_u32().await? as usize];
            self.output.read_exact(&mut body).await.map(|_| body)
        };
        match read.await {
            Ok(body) => Ok(T::decode(Bytes::from(body))?),
            Err(error) => Err(self.why_gone(error).await),
        }
    }

    /// Its last message, once it has ended.
    pub async fn answer<T: Message + Default>(mut self) -> Result<T> {
        let answer = self.receive().await?;
        self.finish().await.map(|()| answer)
    }

    pub async fn finish(mut self) -> Result<()> {
        drop(self.input);
        wait(&mut self.child).await
    }

    async fn why_gone(&mut self, broken: io::Error) -> anyhow::Error {
        wait(&mut self.child)
            .await
            .err()
            .unwrap_or_else(|| anyhow!(broken).context("the work on files ended early"))
    }
}

async fn wait(child: &mut Child) -> Result<()> {
    let mut said = Vec::new();
    if let Some(mut errors) = child.stderr.take() {
        errors.read_to_end(&mut said).await?;
    }
    let status = child.wait().await?;
    let said = String::from_utf8_lossy(&said);
    let said = said.trim().trim_start_matches("error: ");
    ensure!(status.success() || !said.is_empty(), "the work on files ended with {status}");
    ensure!(status.success(), "{said}");
    Ok(())
}
