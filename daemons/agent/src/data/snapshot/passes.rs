//! The helper's passes over a data folder. It stores what is at rest while the service runs, and needs a pause only
//! to copy the rest.

use std::{
    collections::HashSet,
    fs::{self, File, Metadata},
    io::{self, Read},
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use mcp_backup::{
    Emit, Entry, Repository, Stored, TreeId,
    keys::RepositoryKey,
    node::{self, Node},
};
use mcp_chassis::{
    database::lock,
    helper::{self, Meter},
};
use mcp_proto::{
    internal::{ArchiveEnd, SnapshotOrder, archive_piece::Piece},
    spec::SnapshotMethod,
};

use super::{capture::Capture, databases, repository::OnMaster};
use crate::data::{
    entries::Entries,
    layout::Layout,
    stamps::{Unsettled, stamp},
    walk::Found,
};

/// A pass that takes longer and stores more leaves much changed behind it, so another follows.
const QUICK: Duration = Duration::from_secs(5);
const LITTLE_BYTES: u64 = 16 << 20;
const MOST_EARLY_PASSES: usize = 3;

/// A file's contents, counted. One that is not read counts when it is dropped.
struct Metered {
    file: File,
    left: u64,
    path: PathBuf,
    meter: Arc<Mutex<Meter>>,
    shrunk: Arc<OnceLock<PathBuf>>,
}

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        if count == 0 && self.left > 0 && !buffer.is_empty() {
            self.shrunk.get_or_init(|| self.path.clone());
        }
        self.left = self.left.saturating_sub(count as u64);
        lock(&self.meter).add(count as u64).map(|()| count)
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        let _ = lock(&self.meter).add(self.left);
    }
}

/// Gives the file to store for one that was found, if any, and may change its node.
type Choose<'a> = &'a mut dyn FnMut(&Found, &mut Node, File, &Metadata) -> Result<Option<File>>;

struct Passes<'a> {
    layout: &'a Layout,
    entries: Entries,
    repository: Repository,
    pids: &'a [Option<u32>],
    meter: Arc<Mutex<Meter>>,
    /// The first file that ended early.
    shrunk: Arc<OnceLock<PathBuf>>,
}

impl Passes<'_> {
    fn emit(&self, emit: Emit, path: PathBuf, node: Node, file: Option<File>) -> Result<()> {
        let (left, meter, shrunk) = (node.meta.size, self.meter.clone(), self.shrunk.clone());
        if file.is_none() {
            lock(&meter).add(left)?;
        }
        let contents =
            file.map(|file| Box::new(Metered { file, left, path: path.clone(), meter, shrunk }) as _);
        emit(Entry { path, node, contents })
    }

    fn walk(&self, parent: Option<TreeId>, choose: Choose) -> Result<Stored> {
        lock(&self.meter).progress.done = 0;
        self.repository.store(parent, &mut |emit| {
            self.emit(emit, PathBuf::new(), self.entries.top()?, None)?;
            self.entries.visit(&mut |found| {
                if !found.metadata.is_file() {
                    return self
                        .entries
                        .node(found)?
                        .map_or(Ok(()), |node| self.emit(emit, found.path.into(), node, None));
                }
                let Some((mut node, file, metadata)) = self.entries.open(found)? else { return Ok(()) };
                choose(found, &mut node, file, &metadata)?
                    .map_or(Ok(()), |file| self.emit(emit, found.path.into(), node, Some(file)))
            })
        })
    }

    fn at_one_instant(&self, mut parent: Option<TreeId>) -> Result<Stored> {
        let (mut read, mut added_bytes) = (HashSet::new(), 0);
        for _ in 0..MOST_EARLY_PASSES {
            let (began, unsettled) = (Instant::now(), Unsettled::now(self.pids));
            read.clear();
            let early = self.walk(parent, &mut |found, _, file, metadata| {
                let is_at_rest = !unsettled.has(metadata);
                read.extend(is_at_rest.then(|| stamp(found.path, metadata)));
                Ok(is_at_rest.then_some(file))
            })?;
            (parent, added_bytes) = (Some(early.tree), added_bytes + early.added_bytes);
            if began.elapsed() < QUICK || early.added_bytes < LITTLE_BYTES {
                break;
            }
        }

        helper::send_piece(Piece::Pause(true))?;
        helper::receive::<()>()?;
        let unsettled = Unsettled::now(self.pids);
        let stored = match Capture::take(self.layout, &self.entries, &read, &unsettled) {
            Ok(capture) => {
                helper::send_piece(Piece::Pause(false))?;
                *lock(&self.meter) = Meter::new(capture.bytes);
                self.repository.store(parent, &mut |emit| {
                    capture.replay(&mut |path, node, file| self.emit(emit, path, node, file))
                })?
            }
            // With no room for copies, the files themselves are read, and the pause lasts until they are stored.
            Err(_) => {
                let stored = self.walk(parent, &mut |_, node, file, metadata| {
                    if unsettled.has(metadata) {
                        node::distrust(node);
                    }
                    Ok(Some(file))
                })?;
                helper::send_piece(Piece::Pause(false)).map(|()| stored)?
            }
        };
        Ok(Stored { added_bytes: added_bytes + stored.added_bytes, ..stored })
    }

    /// Each file as of its own moment, and each SQLite database as of one transaction.
    fn live(&self, parent: Option<TreeId>) -> Result<Stored> {
        let (unsettled, mut copied) = (Unsettled::now(self.pids), HashSet::new());
        let stored = self.walk(parent, &mut |found, node, file, metadata| {
            let path = found.path.display();
            if databases::accompanied(found.name).is_some_and(|name| copied.contains(&found.path.with_file_name(name))) {
                return Ok(None);
            }
            if let Some(kind) = databases::fragile_kind(found.name, &file).filter(|_| !self.pids.is_empty()) {
                let warning = format!("{path} is part of a {kind} database, which a live copy may tear; leave [snapshot] method at its default");
                self.entries.warn(kind, warning);
            }
            if !databases::is_sqlite(&file) {
                if unsettled.has(metadata) { node::distrust(node); }
                return Ok(Some(file));
            }
            node::distrust(node);
            let staging = self.layout.staging()?;
            self.layout.check_room(metadata.len()).context("there is no room for a consistent copy")?;
            let copy = staging.path.join("sqlite");
            // A damaged or locked database is no reason to have no snapshot.
            if let Err(error) = databases::copy_sqlite(&self.layout.contents.join(found.path), &copy) {
                let warning = format!("SQLite could not copy {path} ({error:#}), so its files were taken as they were, and may be torn");
                self.entries.warn("sqlite", warning);
                return Ok(Some(file));
            }
            copied.insert(found.path.to_owned());
            node.meta.size = fs::metadata(&copy)?.len();
            Ok(Some(File::open(copy)?))
        })?;
        if let Some(path) = self.shrunk.get() {
            self.entries
                .warn("shrank", format!("{} shrank while it was read, and ends in zeros", path.display()));
        }
        Ok(stored)
    }
}

/// `pids` are as [`Unsettled`] wants them.
pub fn take(layout: &Layout, order: SnapshotOrder, pids: &[Option<u32>]) -> Result<()> {
    let (config, parent) = (order.config.unwrap_or_default(), order.parent_tree.parse().ok());
    let entries = Entries::of(layout, &config.excludes)?;
    let passes = Passes {
        meter: Arc::new(Meter::new(entries.measure()?).into()),
        repository: Repository::new(OnMaster::default(), RepositoryKey(order.key), &order.service),
        shrunk: Arc::default(),
        layout,
        entries,
        pids,
    };
    let Stored { tree, data_bytes, added_bytes } = match config.method.parse()? {
        SnapshotMethod::Live => passes.live(parent)?,
        _ => passes.at_one_instant(parent)?,
    };
    let (tree, warnings) = (tree.to_hex().to_string(), passes.entries.take_warnings());
    Ok(helper::send_piece(Piece::End(ArchiveEnd { tree, data_bytes, added_bytes, warnings, crc32: 0 }))?)
}
