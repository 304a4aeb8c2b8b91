//! Storing a folder's entries as a tree, whole or not at all.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError, mpsc},
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustic_core::{
    BackupOptions, ParentOptions, ReadSource, ReadSourceEntry, RusticResult, repofile::SnapshotFile,
};

use crate::{Repository, TreeId, backend::FirstFailure, node::Node, plainly};

/// Each may hold a file open.
const QUEUE: usize = 64;

pub struct Entry {
    /// From the top, whose own is empty.
    pub path: PathBuf,
    pub node: Node,
    /// Of a file, unless it is known to be as the parent has it.
    pub contents: Option<Box<dyn Read + Send>>,
}

/// Takes entries in the order of their paths.
pub type Emit<'a> = &'a mut dyn FnMut(Entry) -> Result<()>;

#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Stored {
    pub tree: TreeId,
    pub data_bytes: u64,
    /// To the repository.
    pub added_bytes: u64,
}

/// Exactly as long as its node says, whatever becomes of the file.
struct Contents {
    path: PathBuf,
    reader: Option<io::Take<io::Chain<Box<dyn Read + Send>, io::Repeat>>>,
    failure: FirstFailure,
}

impl Read for Contents {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let reader = self.reader.as_mut().context("the earlier copy of it is gone");
        let read = self.failure.check().and(reader).and_then(|reader| Ok(reader.read(buffer)?));
        read.map_err(|error| {
            io::Error::other(
                self.failure.note(&error.context(format!("cannot read {}", self.path.display()))),
            )
        })
    }
}

type Item = RusticResult<ReadSourceEntry<Contents>>;

struct Source(Mutex<Option<mpsc::Receiver<Item>>>);

impl ReadSource for Source {
    type Open = Contents;
    type Iter = std::iter::Flatten<std::option::IntoIter<mpsc::Receiver<Item>>>;

    fn size(&self) -> RusticResult<Option<u64>> {
        Ok(None)
    }

    fn entries(&self) -> Self::Iter {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take().into_iter().flatten()
    }
}

impl Repository {
    /// A file is not read if `parent` has one of its path, size and times. The tree is no snapshot until it is committed.
    pub fn store(
        &self,
        parent: Option<TreeId>,
        produce: &mut dyn FnMut(Emit) -> Result<()>,
    ) -> Result<Stored> {
        let failure = FirstFailure::default();
        let repository = self.open_with(true, &failure)?.to_indexed_ids().map_err(plainly)?;
        let parents = Vec::from_iter(parent.map(|tree| SnapshotFile { tree, ..SnapshotFile::default() }));
        let parent = ParentOptions::default().force(parents.is_empty()).parents(vec!["latest".to_owned()]);
        let options = BackupOptions::default()
            .no_scan(true)
            .parent_opts(parent.group_by(rustic_core::SnapshotGroupCriterion::new()));
        repository.save_snapshots(parents).map_err(plainly)?;

        let (top, (sender, receiver)) = ([Path::new("/").join(&self.name)], mpsc::sync_channel(QUEUE));
        let (source, mut others, mut data_bytes) = (Source(Mutex::new(Some(receiver))), 0, 0);
        let (produced, archived) = thread::scope(|scope| {
            let archiving = scope.spawn(|| {
                let source = source;
                repository.archive(&options, &source, SnapshotFile::default(), &top)
            });
            let produced = produce(&mut |Entry { path, mut node, contents }| {
                failure.check()?;
                if path.as_os_str().is_empty() {
                    node.name.clone_from(&self.name);
                }
                (others, data_bytes) = (others + u64::from(!node.is_dir()), data_bytes + node.meta.size);
                let reader = contents.map(|it| it.chain(io::repeat(0)).take(node.meta.size));
                let (whole, open) =
                    (top[0].join(&path), Some(Contents { path, reader, failure: failure.clone() }));
                sender
                    .send(Ok(ReadSourceEntry { path: whole, node, open }))
                    .ok()
                    .context("storing has ended early")
            });
            drop(sender);
            (produced, archiving.join())
        });
        failure.check()?;
        let snapshot = archived.map_err(|_| anyhow!("storing has crashed"))?.map_err(plainly)?;
        produced?;
        let summary = snapshot.summary.unwrap_or_default();
        let counts = (summary.total_files_processed, summary.total_bytes_processed);
        ensure!(counts == (others, data_bytes), "only {} of {others} files were stored", counts.0);
        Ok(Stored { tree: snapshot.tree, data_bytes, added_bytes: summary.data_added_packed })
    }
}
