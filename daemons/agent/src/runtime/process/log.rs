//! A supervised process's log: two files that take turns, with one record a line.
//!
//! A record is `<Unix nanoseconds> <o|e><F|P> <text>`: stdout or stderr, a full line or a part of one.

use std::{
    fs::{self, File},
    io::Write,
};

use anyhow::{Context, Result, ensure};
use mcp_proto::v1::{LogLine, LogSource};

use super::folder::Folder;
use crate::runtime::{
    LOG_BYTES,
    tail::{
        Cursor,
        file::{FileTail, records},
    },
};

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

fn piece(record: &[u8]) -> Option<LogLine> {
    let (time, rest) = record.split_at(memchr::memchr(b' ', record)?);
    let unix_nanos = str::from_utf8(time).ok()?.parse().ok()?;
    let [b' ', source, part, b' ', text @ ..] = rest else { return None };
    let source = if *source == b'e' { LogSource::Stderr } else { LogSource::Stdout };
    Some(LogLine { unix_nanos, source: source.into(), text: text.to_vec(), continues: *part == b'P' })
}

pub fn tail(folder: &Folder, after: Cursor) -> Result<FileTail> {
    ensure!(folder.0.exists(), "the process has been removed");
    Ok(FileTail::open(
        folder.log(),
        Some(&folder.older_log()),
        |text| records(text).filter_map(piece).collect(),
        after,
    ))
}
