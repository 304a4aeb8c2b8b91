//! Following a log file that its writer replaces with a new one whenever it is full.
//!
//! Each new file is opened as soon as it appears, so it can be read to its end however long ago it was replaced.

use std::{
    collections::VecDeque,
    ffi::OsStr,
    fs::File,
    io::{Read, Seek},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use mcp_chassis::database::lock;
use mcp_proto::{unix_nanos, v1::LogLine};
use tokio::{sync::Notify, time::sleep};

use super::{
    Cursor, GAP, LogTail, Skip,
    changes::{Listener, Watch},
};

const CHUNK: u64 = 256 << 10;
/// Replaced files take up the disk until they have been read.
const MOST_HELD_BYTES: u64 = 256 << 20;
const MOST_HELD_FILES: usize = 256;
const LOOK_WITHOUT_INOTIFY: Duration = Duration::from_millis(250);

/// Makes pieces of whole records, each of which ends in a line feed.
pub type Parser = fn(&[u8]) -> Vec<LogLine>;

struct Generation {
    file: Arc<File>,
    inode: u64,
    /// One before it was never opened, or was let go.
    follows_gap: bool,
    /// It was opened without waiting to be told of it, so that may still come.
    is_untold: bool,
}

struct Generations {
    path: PathBuf,
    /// The one being read comes first.
    files: Mutex<VecDeque<Generation>>,
    changed: Notify,
}

impl Generations {
    fn open(&self, path: &Path, is_told: bool) {
        let mut files = lock(&self.files);
        let Ok((inode, file)) =
            File::open(path).and_then(|file| Ok((file.metadata()?.ino(), Arc::new(file))))
        else {
            return;
        };
        match files.back_mut().filter(|last| last.inode == inode) {
            // Word of two files has led to one, so the other has come and gone.
            Some(last) if is_told => last.follows_gap |= !std::mem::take(&mut last.is_untold),
            Some(_) => {}
            None => files.push_back(Generation { file, inode, follows_gap: false, is_untold: !is_told }),
        }
        let bytes = |it: &Generation| it.file.metadata().map_or(0, |metadata| metadata.len());
        while files.len() > MOST_HELD_FILES
            || files.len() > 2 && files.iter().skip(1).map(bytes).sum::<u64>() > MOST_HELD_BYTES
        {
            files.remove(1);
            files[1].follows_gap = true;
        }
    }
}

impl Listener for Generations {
    fn changed(&self, new_file: Option<&OsStr>) {
        if new_file.is_some() && new_file == self.path.file_name() {
            self.open(&self.path, true);
        }
        self.changed.notify_one();
    }
}

pub struct FileTail {
    generations: Arc<Generations>,
    watch: Option<Watch>,
    parse: Parser,
    skip: Skip,
    unparsed: Vec<u8>,
}

impl FileTail {
    /// `older` is where its writer keeps the file before, if it does.
    pub fn open(path: PathBuf, older: Option<&Path>, parse: Parser, after: Cursor) -> Self {
        let generations = Arc::new(Generations { path, files: Mutex::default(), changed: Notify::new() });
        older.into_iter().for_each(|older| generations.open(older, false));
        let watch = generations.path.parent().and_then(|folder| Watch::on(folder, generations.clone()));
        generations.open(&generations.path, false);
        Self { generations, watch, parse, skip: Skip::to(after), unparsed: Vec::new() }
    }

    /// `None` at the end.
    fn read_some(&mut self) -> Result<Option<Vec<LogLine>>> {
        let gap = || Ok(Some(vec![LogLine::marker(unix_nanos(Timestamp::now()), GAP)]));
        let mut files = lock(&self.generations.files);
        // Looked at before the read, since a file may grow until it is replaced.
        let is_replaced = files.len() > 1;
        let Some(first) = files.front_mut() else { return Ok(None) };
        if std::mem::take(&mut first.follows_gap) {
            return gap();
        }
        let mut file = first.file.clone();
        drop(files);
        if (&*file).take(CHUNK).read_to_end(&mut self.unparsed)? > 0 {
            let whole = memchr::memrchr(b'\n', &self.unparsed).map_or(0, |last| last + 1);
            let mut lines = (self.parse)(&self.unparsed[..whole]);
            self.unparsed = self.unparsed[whole..].to_vec();
            self.skip.apply(&mut lines);
            return Ok(Some(lines));
        }
        if is_replaced {
            lock(&self.generations.files).pop_front();
            self.unparsed.clear();
            return Ok(Some(Vec::new()));
        }
        if file.stream_position()? > file.metadata()?.len() {
            file.rewind()?;
            self.unparsed.clear();
            return gap();
        }
        Ok(None)
    }

    async fn read_known_files(&mut self) -> Result<Vec<LogLine>> {
        loop {
            // A flood must leave the thread to others now and then.
            tokio::task::yield_now().await;
            match self.read_some()? {
                Some(lines) if lines.is_empty() => {}
                lines => return Ok(lines.unwrap_or_default()),
            }
        }
    }
}

#[tonic::async_trait]
impl LogTail for FileTail {
    async fn read(&mut self) -> Result<Vec<LogLine>> {
        let lines = self.read_known_files().await?;
        if !lines.is_empty() {
            return Ok(lines);
        }
        // Word of a new file may still be on its way.
        self.generations.open(&self.generations.path, false);
        self.read_known_files().await
    }

    async fn follow(&mut self) -> Result<Vec<LogLine>> {
        loop {
            let lines =
                if self.watch.is_some() { self.read_known_files().await? } else { self.read().await? };
            match &self.watch {
                _ if !lines.is_empty() => return Ok(lines),
                Some(_) => self.generations.changed.notified().await,
                None => sleep(LOOK_WITHOUT_INOTIFY).await,
            }
        }
    }
}

/// Without their line feeds.
pub fn records(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', text).map(move |end| &text[std::mem::replace(&mut start, end + 1)..end])
}
