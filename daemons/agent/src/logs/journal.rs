//! One component's kept log: numbered chunks, of which the last is open and the others are compressed.
//!
//! Every write ends with a checkpoint of how far each instance has been read. What follows the last checkpoint is
//! cut off at the next start, and read from the runtime again, so a crash neither loses nor repeats a line.
//! Everything here blocks.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use jiff::Timestamp;
use mcp_proto::{
    files, unix_nanos,
    v1::{LogLine, LogSource},
};
use serde::{Deserialize, Serialize};

use super::record::{self, CHECKPOINT, Record};
use crate::runtime::tail::{Cursor, file::records};

const SECOND: i64 = 1_000_000_000;
const DISK_BLOCK: u64 = 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Run {
    #[default]
    Unstarted,
    Running,
    Ended,
    Removed,
}

/// What the journal has been told of one instance.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Writer {
    pub cursor: Cursor,
    pub run: Run,
    pub revision: u64,
    pub version: String,
    /// Whether it is in the middle of a line on stdout, and on stderr.
    unfinished: [bool; 2],
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Tells its cursors from those of any other journal.
    pub id: u64,
    last_nanos: i64,
    /// By instance.
    pub writers: BTreeMap<String, Writer>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Chunk {
    pub number: u64,
    pub earliest: i64,
    pub latest: i64,
    /// Of its file.
    pub bytes: u64,
    pub is_open: bool,
}

impl Chunk {
    fn empty(number: u64) -> Self {
        Self { number, earliest: i64::MAX, latest: 0, bytes: 0, is_open: true }
    }

    fn note(&mut self, nanos: i64) {
        (self.earliest, self.latest) = (self.earliest.min(nanos), self.latest.max(nanos));
    }

    fn path(&self, folder: &Path) -> PathBuf {
        let Self { number, earliest, latest, is_open, .. } = self;
        folder.join(if *is_open {
            format!("{number:010}.log")
        } else {
            format!("{number:010}-{earliest}-{latest}.zst")
        })
    }

    fn of_file(entry: fs::DirEntry) -> Option<Self> {
        let (name, bytes) = (entry.file_name().into_string().ok()?, entry.metadata().ok()?.len());
        if let Some(number) = name.strip_suffix(".log") {
            return Some(Self::empty(number.parse().ok()?));
        }
        let [number, earliest, latest] =
            Vec::from_iter(name.strip_suffix(".zst")?.split('-')).try_into().ok()?;
        Some(Self {
            number: number.parse().ok()?,
            earliest: earliest.parse().ok()?,
            latest: latest.parse().ok()?,
            bytes,
            is_open: false,
        })
    }
}

pub struct Journal {
    folder: PathBuf,
    pub sealed: VecDeque<Chunk>,
    pub open: Chunk,
    pub checkpoint: Checkpoint,
}

/// A chunk's file, which can be read after the journal has moved on.
pub struct Opened(pub Chunk, File);

impl Opened {
    /// Its records, less the first `offset` bytes.
    pub fn text_from(self, offset: u64) -> Result<Vec<u8>> {
        let Self(chunk, mut file) = self;
        let mut text = Vec::with_capacity(chunk.bytes.saturating_sub(offset) as usize);
        if chunk.is_open {
            file.seek(SeekFrom::Start(offset))?;
            file.take(chunk.bytes.saturating_sub(offset)).read_to_end(&mut text)?;
        } else {
            file.read_to_end(&mut text)?;
            text = zstd::bulk::decompress(&text, uncompressed_size(&text)?)?;
            text.drain(..text.len().min(offset as usize));
        }
        Ok(text)
    }
}

fn uncompressed_size(frame: &[u8]) -> Result<usize> {
    let size = zstd::zstd_safe::get_frame_content_size(frame).ok().flatten().filter(|size| *size < 64 << 20);
    size.map(|size| size as usize).ok_or_else(|| anyhow::anyhow!("it is not a chunk of a log"))
}

impl Journal {
    pub fn open(folder: PathBuf) -> Result<Self> {
        let listed = if folder.exists() { Some(fs::read_dir(&folder)?) } else { None };
        let mut chunks = Vec::from_iter(listed.into_iter().flatten().flatten().filter_map(Chunk::of_file));
        chunks.sort_by_key(|chunk| (chunk.number, chunk.is_open));
        let checkpoint = Checkpoint { id: fastrand::u64(..), ..Checkpoint::default() };
        let mut journal = Self { folder, sealed: VecDeque::new(), open: Chunk::empty(0), checkpoint };
        let last = chunks.last().copied();
        for chunk in chunks {
            if !chunk.is_open {
                journal.sealed.push_back(chunk);
                journal.open = Chunk::empty(chunk.number + 1);
                continue;
            }
            journal.recover(chunk)?;
            if Some(chunk) != last {
                journal.compress(journal.open)?;
            }
        }
        Ok(journal)
    }

    fn recover(&mut self, chunk: Chunk) -> Result<()> {
        let (path, mut end, mut last) = (chunk.path(&self.folder), 0, None);
        let text = fs::read(&path)?;
        self.open = chunk;
        for line in records(&text) {
            end += line.len() as u64 + 1;
            match Record::parse(line) {
                Some(record) if record.kind == CHECKPOINT => {
                    (self.open.bytes, last) = (end, Some(record.text))
                }
                Some(record) => self.open.note(record.nanos()),
                None => {}
            }
        }
        if let Some(checkpoint) = last.and_then(|text| serde_json::from_slice(text).ok()) {
            self.checkpoint = checkpoint;
        }
        Ok(File::options().write(true).open(path)?.set_len(self.open.bytes)?)
    }

    /// If it fails, nothing has changed.
    pub fn append(&mut self, instance: &str, writer: &Writer, lines: &[LogLine]) -> Result<()> {
        let (mut checkpoint, mut open, mut text) = (self.checkpoint.clone(), self.open, Vec::new());
        let mut unfinished = checkpoint.writers.remove(instance).map_or([false; 2], |it| it.unfinished);
        let mut write = |nanos: i64, source, continues, line: &[u8]| {
            // No two have one time, so a reader can ask for exactly those before a line.
            let last = &mut checkpoint.last_nanos;
            *last = if (*last - SECOND..=*last).contains(&nanos) { *last + 1 } else { nanos };
            open.note(*last);
            record::write(&mut text, *last, record::kind_of(source), continues, writer.revision, line);
        };
        for line in lines {
            // A line ends where another instance's begins, or at a marker.
            for (stream, source) in [LogSource::Stdout, LogSource::Stderr].into_iter().enumerate() {
                let mut others = checkpoint
                    .writers
                    .values_mut()
                    .filter(|_| [source, LogSource::Marker].contains(&line.source()));
                let is_own_cut =
                    line.source() == LogSource::Marker && std::mem::take(&mut unfinished[stream]);
                if others.any(|other| std::mem::take(&mut other.unfinished[stream])) || is_own_cut {
                    write(line.unix_nanos, source, false, b"");
                }
                if line.source() == source {
                    unfinished[stream] = line.continues;
                }
            }
            write(line.unix_nanos, line.source(), line.continues, &line.text);
        }
        // The last to be removed is remembered, to say what replaces it.
        checkpoint.writers.retain(|_, other| other.run != Run::Removed);
        checkpoint.writers.insert(instance.into(), Writer { unfinished, ..writer.clone() });
        write_checkpoint(&mut text, &checkpoint)?;

        if open.bytes == 0 {
            files::create_private_dir(&self.folder)?;
        }
        let file = File::options().create(true).truncate(false).write(true).open(open.path(&self.folder))?;
        file.write_all_at(&text, open.bytes).inspect_err(|_| drop(file.set_len(open.bytes)))?;
        (self.open, self.checkpoint) = (Chunk { bytes: open.bytes + text.len() as u64, ..open }, checkpoint);
        Ok(())
    }

    /// A line is split between chunks only if it is very long.
    pub fn is_full(&self, chunk_bytes: u64) -> bool {
        let is_mid_line = self.checkpoint.writers.values().any(|it| it.unfinished.contains(&true));
        self.open.bytes >= if is_mid_line { 2 * chunk_bytes } else { chunk_bytes }
    }

    pub fn seal(&mut self) -> Result<()> {
        let (full, mut next, mut text) = (self.open, Chunk::empty(self.open.number + 1), Vec::new());
        write_checkpoint(&mut text, &self.checkpoint)?;
        files::write_atomically(&next.path(&self.folder), &text, files::PRIVATE)?;
        // Left there, it would be taken for the later of the two.
        self.compress(full).inspect_err(|_| drop(fs::remove_file(next.path(&self.folder))))?;
        next.bytes = text.len() as u64;
        self.open = next;
        Ok(())
    }

    fn compress(&mut self, chunk: Chunk) -> Result<()> {
        let packed = zstd::bulk::compress(&fs::read(chunk.path(&self.folder))?, 1)?;
        let sealed = Chunk { bytes: packed.len() as u64, is_open: false, ..chunk };
        files::write_atomically(&sealed.path(&self.folder), packed, files::PRIVATE)?;
        self.sealed.retain(|it| it.number != chunk.number);
        self.sealed.push_back(sealed);
        Ok(fs::remove_file(chunk.path(&self.folder))?)
    }

    pub fn sealed_bytes(&self) -> u64 {
        self.sealed.iter().map(|chunk| chunk.bytes.next_multiple_of(DISK_BLOCK)).sum()
    }

    pub fn drop_oldest(&mut self) {
        self.sealed.pop_front().into_iter().for_each(|chunk| drop(fs::remove_file(chunk.path(&self.folder))));
    }

    /// The open chunk is sealed well before its first line is too old, so that it can be dropped in time.
    pub fn expire(&mut self, keep_nanos: i64) -> Result<()> {
        let now = unix_nanos(Timestamp::now());
        if self.open.earliest < now - keep_nanos / 8 {
            self.seal()?;
        }
        while self.sealed.front().is_some_and(|chunk| chunk.latest < now - keep_nanos) {
            self.drop_oldest();
        }
        Ok(())
    }

    /// It has no line, and nothing is left that could write one.
    pub fn is_spent(&self) -> bool {
        self.sealed.is_empty()
            && self.open.latest == 0
            && self.checkpoint.writers.values().all(|it| it.run == Run::Removed)
    }

    pub fn chunks(&self) -> impl DoubleEndedIterator<Item = Chunk> {
        self.sealed.iter().copied().chain([self.open])
    }

    pub fn open_chunk(&self, chunk: Chunk) -> Result<Opened> {
        Ok(Opened(chunk, File::open(chunk.path(&self.folder))?))
    }
}

fn write_checkpoint(text: &mut Vec<u8>, checkpoint: &Checkpoint) -> Result<()> {
    record::write(text, 0, CHECKPOINT, false, 0, &serde_json::to_vec(checkpoint)?);
    Ok(())
}
