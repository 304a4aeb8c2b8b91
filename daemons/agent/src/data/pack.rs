//! Writing a data folder as tar.zst, to the agent.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    fs::{self, File, Metadata},
    io::{self, BufWriter, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aws_lc_rs::digest;
use jiff::Timestamp;
use mcp_proto::internal::{ArchiveEnd, ArchivePiece, ArchiveProgress, archive_piece::Piece};
use serde::{Deserialize, Serialize};
use tar::{EntryType, Header};

use super::{
    databases,
    exclude::Excludes,
    helper,
    layout::Layout,
    owners::Owner,
    walk::{self, Found, Then},
};

const PIECE_BYTES: usize = 256 << 10;
const REPORT_EVERY: Duration = Duration::from_millis(100);
/// The room for a name in a tar header.
const SHORT_NAME: usize = 100;

#[derive(Serialize, Deserialize)]
pub enum Manner {
    Verbatim,
    /// `may_tear`: the service runs, and has not been asked to prepare.
    Snapshot {
        exclude: Vec<String>,
        may_tear: bool,
    },
}

fn send(piece: Piece) -> io::Result<()> {
    helper::send(&ArchivePiece { piece: Some(piece) })
}

struct ToAgent(digest::Context);

impl Write for ToAgent {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.0.update(bytes);
        send(Piece::Data(bytes.to_vec())).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Meter {
    progress: ArchiveProgress,
    reported: Instant,
}

/// A file's contents, counted.
struct Metered<'a>(&'a File, &'a mut Meter);

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, meter) = (self.0.read(buffer)?, &mut *self.1);
        meter.progress.done += count as u64;
        if meter.reported.elapsed() >= REPORT_EVERY {
            meter.reported = Instant::now();
            send(Piece::Progress(meter.progress))?;
        }
        Ok(count)
    }
}

struct Packer<'a> {
    layout: &'a Layout,
    root: Owner,
    manner: Manner,
    excludes: Excludes,
    tar: tar::Builder<zstd::Encoder<'static, BufWriter<ToAgent>>>,
    meter: Meter,
    /// The first name of each file that has several, by device, inode and time of change.
    linked: HashMap<(u64, u64, i64), PathBuf>,
    /// One of each kind, so that they stay few.
    warnings: BTreeMap<&'static str, String>,
}

pub fn pack(layout: &Layout, manner: Manner) -> Result<()> {
    let top = &layout.contents;
    let metadata = fs::metadata(top).with_context(|| format!("cannot read {}", top.display()))?;
    let excludes = match &manner {
        Manner::Verbatim => Excludes::new(&[])?,
        Manner::Snapshot { exclude, .. } => Excludes::new(exclude)?,
    };
    let total = walk::measure(top, |found| !excludes.cover(found.path, found.metadata.is_dir()))?;
    let meter = Meter { progress: ArchiveProgress { done: 0, total }, reported: Instant::now() };
    send(Piece::Progress(meter.progress))?;

    let output = BufWriter::with_capacity(PIECE_BYTES, ToAgent(digest::Context::new(&digest::SHA256)));
    let mut compressor = zstd::Encoder::new(output, zstd::DEFAULT_COMPRESSION_LEVEL)?;
    compressor.include_checksum(true)?;
    let (tar, linked, warnings) = (tar::Builder::new(compressor), HashMap::new(), BTreeMap::new());
    let mut packer = Packer {
        layout,
        root: Owner::standing_for_root(layout.has_processes),
        manner,
        excludes,
        tar,
        meter,
        linked,
        warnings,
    };
    packer.add_bare(EntryType::Directory, Path::new("."), &metadata, b"")?;
    walk::walk(top, &mut |found| packer.add(found))?;

    let ToAgent(hash) =
        packer.tar.into_inner()?.finish()?.into_inner().map_err(|error| error.into_error())?;
    Ok(send(Piece::End(ArchiveEnd {
        sha256: helper::in_hex(hash),
        data_bytes: packer.meter.progress.done,
        warnings: packer.warnings.into_values().collect(),
    }))?)
}

impl Packer<'_> {
    fn warn(&mut self, kind: &'static str, warning: String) {
        self.warnings.entry(kind).or_insert(warning);
    }

    fn add(&mut self, found: &Found) -> Result<Then> {
        let Found { path, metadata, .. } = found;
        let kind = metadata.file_type();
        let is_excluded = self.excludes.cover(path, kind.is_dir());
        if kind.is_dir() {
            // An excluded folder is kept, empty: it may be a volume, or have an owner that matters.
            self.add_bare(EntryType::Directory, path, metadata, b"")?;
        } else if is_excluded || kind.is_socket() {
            return Ok(Then::PassOver);
        } else if kind.is_file() {
            self.add_file(found)?;
        } else if kind.is_symlink() {
            match rustix::fs::readlinkat(found.folder, found.name, Vec::new()) {
                Err(rustix::io::Errno::NOENT | rustix::io::Errno::INVAL) => {}
                target => self.add_bare(EntryType::Symlink, path, metadata, target?.as_bytes())?,
            }
        } else if kind.is_fifo() {
            self.add_bare(EntryType::Fifo, path, metadata, b"")?;
        } else {
            self.warn("device", format!("devices, such as {}, were left out", path.display()));
        }
        Ok(if is_excluded { Then::PassOver } else { Then::Enter })
    }

    fn add_file(&mut self, found: &Found) -> Result<()> {
        let Some(file) = walk::open_file(found.folder, found.name)? else { return Ok(()) };
        let (path, metadata) = (found.path, file.metadata()?);
        if let Manner::Snapshot { may_tear, .. } = self.manner {
            let database = databases::accompanied(found.name).map(|name| walk::open_file(found.folder, name));
            if database.transpose()?.flatten().is_some_and(|file| databases::is_sqlite(&file)) {
                return Ok(());
            }
            if databases::is_sqlite(&file) {
                return self.add_sqlite(found, &file, &metadata);
            }
            if let Some(kind) = may_tear.then(|| databases::fragile_kind(found.name, &file)).flatten() {
                let warning = format!(
                    "{} is part of a {kind} database, which a live copy may tear; \
                     set [snapshot] method to \"stop\", or to \"exec: CMD\" with a command that dumps it",
                    path.display()
                );
                self.warn(kind, warning);
            }
        }
        if metadata.nlink() > 1 {
            let identity = (metadata.dev(), metadata.ino(), metadata.ctime());
            let first = self.linked.entry(identity).or_insert_with(|| path.to_owned()).clone();
            if first != path {
                return self.add_bare(EntryType::Link, path, &metadata, first.as_os_str().as_bytes());
            }
        }
        self.add_contents(path, &metadata, &file)
    }

    fn add_sqlite(&mut self, found: &Found, file: &File, metadata: &Metadata) -> Result<()> {
        let staging = self.layout.staging()?;
        self.layout.check_room(metadata.len()).context("there is no room for a consistent copy")?;
        let copy = staging.path.join("sqlite");
        let Err(error) = databases::copy_sqlite(&self.layout.contents.join(found.path), &copy) else {
            return self.add_contents(found.path, metadata, &File::open(copy)?);
        };
        // A damaged or locked database is no reason to have no snapshot.
        let warning = format!(
            "SQLite could not copy {} ({error:#}), so its files were taken as they were, and may be torn; \
             try [snapshot] method = \"stop\"",
            found.path.display()
        );
        self.warn("sqlite", warning);
        self.add_contents(found.path, metadata, file)?;
        for ending in &databases::COMPANIONS[..2] {
            let name = OsString::from_iter([found.name, ending.as_ref()]);
            if let Some(companion) = walk::open_file(found.folder, &name)? {
                self.add_contents(&found.path.with_file_name(name), &companion.metadata()?, &companion)?;
            }
        }
        Ok(())
    }

    fn add_contents(&mut self, path: &Path, metadata: &Metadata, file: &File) -> Result<()> {
        let (length, before) = (file.metadata()?.len(), self.meter.progress.done);
        let header = self.header(EntryType::Regular, path, metadata, b"", length)?;
        // The header has promised a length, whatever becomes of the file.
        self.tar.append(&header, Metered(file, &mut self.meter).chain(io::repeat(0)).take(length))?;
        if self.meter.progress.done - before < length {
            self.warn("shrank", format!("{} shrank while it was read, and ends in zeros", path.display()));
        }
        Ok(())
    }

    fn add_bare(&mut self, kind: EntryType, path: &Path, metadata: &Metadata, target: &[u8]) -> Result<()> {
        let header = self.header(kind, path, metadata, target, 0)?;
        Ok(self.tar.append(&header, io::empty())?)
    }

    /// Writes ahead of it what does not fit. Names are set as bytes, since the tar crate would tidy them.
    fn header(
        &mut self,
        kind: EntryType,
        path: &Path,
        metadata: &Metadata,
        target: &[u8],
        length: u64,
    ) -> Result<Header> {
        let changed = Timestamp::try_from(metadata.modified()?).unwrap_or_default().as_nanosecond();
        let (seconds, nanos) = (changed.abs() / 1_000_000_000, changed.abs() % 1_000_000_000);
        if nanos != 0 || changed < 0 {
            let time = format!("{}{seconds}.{nanos:09}", if changed < 0 { "-" } else { "" });
            self.tar.append_pax_extensions([("mtime", time.as_bytes())])?;
        }
        let name = [path.as_os_str().as_bytes(), if kind.is_dir() { b"/" } else { b"" }].concat();
        for (kind, text) in [(EntryType::GNULongName, &name[..]), (EntryType::GNULongLink, target)] {
            if text.len() > SHORT_NAME {
                let mut long = plain_header(kind, b"././@LongLink", b"", text.len() as u64 + 1);
                long.set_cksum();
                self.tar.append(&long, text.chain(&[0][..]))?;
            }
        }
        // The agent made the data folder itself, and has to be able to write in it on any node.
        let root = if path == Path::new(".") { Owner::of_agent() } else { self.root };
        let (mut header, owner) = (plain_header(kind, &name, target, length), Owner::of(metadata, root));
        if path != Path::new(".") {
            owner.name_root(&mut header)?;
        }
        header.set_mode(metadata.mode() & 0o7777);
        header.set_uid(owner.user.into());
        header.set_gid(owner.group.into());
        header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
        header.set_cksum();
        Ok(header)
    }
}

pub fn plain_header(kind: EntryType, name: &[u8], target: &[u8], length: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(length);
    header.set_mode(0o700);
    header.set_uid(0);
    header.set_gid(0);
    let fields = header.as_old_mut();
    for (field, text) in [(&mut fields.name, name), (&mut fields.linkname, target)] {
        field.iter_mut().zip(text).for_each(|(layout, byte)| *layout = *byte);
    }
    header
}
