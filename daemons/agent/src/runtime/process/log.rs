//! A supervised process's log: two files that take turns, with one record a line.
//!
//! A record is `<Unix nanoseconds> <o|e><F|P> <text>`: stdout or stderr, a full line or a part of one.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use mcp_proto::{
    pid::ProcessId,
    v1::{LogLine, LogSource},
};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::{net::unix::pipe, time::timeout};

use super::folder::Folder;
use crate::runtime::{LOG_BYTES, LogStream};

const CHUNK: u64 = 64 << 10;
/// For when inotify can't be had, and to notice that the writer has ended.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

pub struct Writer {
    folder: Folder,
    file: File,
    size: u64,
}

impl Writer {
    pub fn open(folder: Folder) -> Result<Self> {
        let file =
            File::options().create(true).append(true).open(folder.log()).context("cannot open the log")?;
        Ok(Self { size: file.metadata()?.len(), file, folder })
    }

    pub fn append(&mut self, source: LogSource, output: &[u8]) -> Result<()> {
        if self.size > LOG_BYTES / 2 {
            fs::rename(self.folder.log(), self.folder.older_log())?;
            *self = Self::open(self.folder.clone())?;
        }
        let now = jiff::Timestamp::now().as_nanosecond();
        let source = if source == LogSource::Stderr { 'e' } else { 'o' };
        let mut records = Vec::with_capacity(output.len() * 2);
        for piece in output.split_inclusive(|byte| *byte == b'\n') {
            let whole = piece.strip_suffix(b"\n");
            write!(records, "{now} {source}{} ", if whole.is_some() { 'F' } else { 'P' })?;
            records.extend(whole.unwrap_or(piece));
            records.push(b'\n');
        }
        self.size += records.len() as u64;
        Ok(self.file.write_all(&records)?)
    }
}

fn parse(record: &[u8], since_nanos: i64) -> Option<LogLine> {
    let (time, rest) = record.split_at(record.iter().position(|byte| *byte == b' ')?);
    let unix_nanos = str::from_utf8(time).ok()?.parse().ok().filter(|nanos| *nanos >= since_nanos)?;
    let [b' ', source, part, b' ', text @ ..] = rest else { return None };
    let source = if *source == b'e' { LogSource::Stderr } else { LogSource::Stdout };
    Some(LogLine { unix_nanos, source: source.into(), text: text.to_vec(), continues: *part == b'P' })
}

struct Reader {
    folder: Folder,
    /// The one being read comes first.
    files: VecDeque<File>,
    unparsed: Vec<u8>,
    since_nanos: i64,
    /// The supervisor, for as long as it is followed.
    writer: Option<ProcessId>,
    changes: Option<pipe::Receiver>,
}

fn watch(folder: &Folder) -> io::Result<pipe::Receiver> {
    let changes = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC)?;
    inotify::add_watch(&changes, &folder.0, WatchFlags::MODIFY | WatchFlags::CREATE)?;
    pipe::Receiver::from_owned_fd_unchecked(changes)
}

/// The log from the second `since`. With a `writer`, it is followed until that process ends.
pub fn read(folder: Folder, since: i64, writer: Option<ProcessId>) -> Result<LogStream> {
    ensure!(folder.0.exists(), "the process has been removed");
    let reader = Reader {
        files: File::open(folder.older_log()).into_iter().collect(),
        changes: writer.as_ref().and_then(|_| watch(&folder).ok()),
        unparsed: Vec::new(),
        since_nanos: since.saturating_mul(1_000_000_000),
        writer,
        folder,
    };
    let next = async |mut reader: Reader| Ok(reader.next().await?.map(|lines| (lines, reader)));
    Ok(stream::try_unfold(reader, next).boxed())
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Vec<LogLine>>> {
        loop {
            let read = self.files.front().map(|file| file.take(CHUNK).read_to_end(&mut self.unparsed));
            if read.transpose()?.unwrap_or_default() > 0 {
                let whole = self.unparsed.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
                let records = self.unparsed[..whole].split(|byte| *byte == b'\n');
                let lines: Vec<_> = records.filter_map(|record| parse(record, self.since_nanos)).collect();
                self.unparsed.drain(..whole);
                if !lines.is_empty() {
                    return Ok(Some(lines));
                }
                tokio::task::yield_now().await;
            } else if self.files.len() > 1 {
                self.files.pop_front();
            } else if let Some(newer) = self.newer_file() {
                // The present one is read to its end once more first: it may have grown before its turn ended.
                self.files.push_back(newer);
            } else if self.writer.as_ref().is_some_and(ProcessId::is_alive) {
                self.wait().await;
            } else {
                return Ok(None);
            }
        }
    }

    fn newer_file(&self) -> Option<File> {
        let inode = |file: &File| file.metadata().ok().map(|metadata| metadata.ino());
        File::open(self.folder.log()).ok().filter(|file| self.files.front().and_then(inode) != inode(file))
    }

    async fn wait(&self) {
        let Some(changes) = &self.changes else { return tokio::time::sleep(LOOK_AGAIN).await };
        let _ = timeout(LOOK_AGAIN, changes.readable()).await;
        while changes.try_read(&mut [0; 4096]).is_ok_and(|length| length > 0) {}
    }
}
