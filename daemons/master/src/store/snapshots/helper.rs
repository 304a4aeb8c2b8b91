//! Work inside a repository. A helper does it, so that the master's own memory stays small.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use mcp_backup::{Compression, Described, Id, Repository, Stored, TreeId, folder::Folder, keys::RecoveryKey};
use mcp_chassis::helper::{self, Helper, Meter, Pieces};
use mcp_proto::{
    internal::{ArchiveEnd, archive_piece::Piece},
    size::Size,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

#[derive(Serialize, Deserialize)]
pub enum Work {
    Create,
    Commit(Described, String),
    /// Answers with a description of each, or why there is none.
    Describe(Vec<Id>),
    /// Sends `ArchivePiece`s.
    Export {
        tree: TreeId,
        only: PathBuf,
        compression: Compression,
        data_bytes: u64,
    },
    /// Of a tar.zst. Answers with what it has stored, once it has read that back.
    Import(PathBuf),
    /// The same, of the bytes in the next message, as a file of this name.
    StoreFile(String),
    Prune,
    /// With `true`, it first sets damaged packs aside. Answers with how many those were.
    Reindex(bool),
}

/// It holds a key, so it is a message and no argument.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub folder: Folder,
    pub name: String,
    pub key: RecoveryKey,
    pub min_free: Size,
    pub work: Work,
}

pub fn check_room(dir: &Path, min_free: Size) -> Result<()> {
    let disk = dir
        .ancestors()
        .find_map(|folder| rustix::fs::statvfs(folder).ok())
        .context("cannot measure its disk")?;
    ensure!(
        disk.f_bavail * disk.f_frsize >= min_free.0,
        "the disk of {} has less than [snapshots] min_free ({min_free}) left; free some space, keep fewer snapshots, or exclude more",
        dir.display()
    );
    Ok(())
}

impl Job {
    pub async fn start(&self) -> Result<Helper> {
        let mut helper = Helper::start("mcp-master", ["repository".into()])?;
        helper.send(&serde_json::to_string(self)?).await.map(|()| helper)
    }
}

pub async fn answer<T: DeserializeOwned>(helper: Helper) -> Result<T> {
    Ok(serde_json::from_str(&helper.answer::<String>().await?)?)
}

fn reply(answer: impl Serialize) -> Result<()> {
    Ok(helper::send(&serde_json::to_string(&answer)?)?)
}

/// In the helper.
pub fn run() -> Result<()> {
    let Job { folder, name, key, min_free, work } = serde_json::from_str(&helper::receive::<String>()?)?;
    // Its own lock, since it may outlive a master that is killed.
    let lock = super::lock_file(&folder)?;
    if !matches!(work, Work::Prune) {
        lock.lock_shared()?;
    }
    let repository = Repository::new(folder.clone(), key.of_repository(&name), &name);
    match work {
        Work::Create => repository.create(&key).and_then(reply),
        Work::Commit(snapshot, tag) => repository.commit(snapshot, &tag).and_then(reply),
        Work::Describe(ids) => reply(Vec::from_iter(
            repository.describe(&ids)?.into_iter().map(|it| it.map_err(|error| format!("{error:#}"))),
        )),
        Work::Export { tree, only, compression, data_bytes } => {
            let (mut output, mut meter) = (Pieces::default(), Meter::new(data_bytes));
            repository.export(tree, &only, compression, &mut output, &mut |done| {
                Ok(meter.add(done - meter.progress.done)?)
            })?;
            Ok(helper::send_piece(Piece::End(ArchiveEnd {
                crc32: output.finish()?,
                data_bytes: meter.progress.done,
                ..ArchiveEnd::default()
            }))?)
        }
        Work::Import(archive) => {
            let stored: Stored = repository
                .import(&mut File::open(archive)?, &folder.0, &|| check_room(&folder.0, min_free))?;
            repository
                .export(stored.tree, Path::new(""), Compression::Anew, &mut io::sink(), &mut |_| Ok(()))?;
            reply(stored)
        }
        Work::StoreFile(name) => reply(repository.store_file(&name, &helper::receive::<Vec<u8>>()?)?),
        // What a remote has sent may be needed by a snapshot that it has yet to send.
        Work::Prune if lock.try_lock().is_err() || folder.0.join(super::FETCHING).exists() => reply(false),
        Work::Prune => reply(repository.prune().map(|()| true)?),
        Work::Reindex(checks) => {
            let damaged = if checks { folder.set_damaged_aside()? } else { 0 };
            reply(repository.reindex().map(|()| damaged)?)
        }
    }
}
