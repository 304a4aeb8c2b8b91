//! A process that does a daemon's work on files, from both sides. Messages pass on its standard input and output,
//! each after its length. It is never killed: when its pipes close, it clears up and ends.

use std::{
    io::{self, Read, Write},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::digest;
use mcp_proto::internal::{ArchivePiece, ArchiveProgress, archive_piece::Piece};
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, ChildStdin, ChildStdout, Command},
};

pub const PIECE_BYTES: usize = 256 << 10;
const REPORT_EVERY: Duration = Duration::from_millis(100);

fn framed(message: &impl Message) -> Vec<u8> {
    [&(message.encoded_len() as u32).to_be_bytes()[..], &message.encode_to_vec()].concat()
}

/// In the helper, to its daemon.
pub fn send(message: &impl Message) -> io::Result<()> {
    let mut daemon = io::stdout().lock();
    daemon.write_all(&framed(message))?;
    daemon.flush()
}

/// In the helper, from its daemon.
pub fn receive<T: Message + Default>() -> io::Result<T> {
    let (mut daemon, mut length) = (io::stdin().lock(), [0; 4]);
    daemon.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    daemon.read_exact(&mut body)?;
    Ok(T::decode(&body[..])?)
}

pub fn in_hex(hash: digest::Context) -> String {
    hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// An archive on its way from a helper to its daemon, in pieces.
pub struct Pieces(digest::Context);

impl Default for Pieces {
    fn default() -> Self {
        Self(digest::Context::new(&digest::SHA256))
    }
}

impl Pieces {
    pub fn sha256(self) -> String {
        in_hex(self.0)
    }
}

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.0.update(bytes);
        send_piece(Piece::Data(bytes.to_vec())).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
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
        Ok(Self { child, input, output })
    }

    pub async fn send(&mut self, message: &impl Message) -> Result<()> {
        match self.input.write_all(&framed(message)).await {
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
            Ok(body) => Ok(T::decode(&body[..])?),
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
