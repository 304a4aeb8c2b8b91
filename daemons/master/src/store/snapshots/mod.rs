//! Snapshots on the master's disk: a repository in restic's format for each service, in `<dir>/<service>`.
//!
//! The repository is the only record, so snapshots outlive the database. A snapshot exists once its file in
//! `snapshots/` does. `catalog.json` spares opening the repository, and is made again if it is lost.

mod archives;
pub mod catalog;
pub mod helper;
pub mod sharing;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use anyhow::{Context, Result};
use archives::Archive;
use catalog::{Catalog, Entry, Label, next_id};
use helper::{Job, Work, answer};
use jiff::Timestamp;
use mcp_backup::{
    Compression, Described, Files, Id, Kind, Stored, TreeId,
    folder::{self, Folder, Name},
    keys::RecoveryKey,
};
use mcp_chassis::{
    database::lock,
    helper::{Helper, PIECE_BYTES},
};
use mcp_proto::{
    files,
    internal::{ArchiveEnd, ArchivePiece, archive_piece::Piece},
    names::ServiceName,
    v1::SnapshotInfo,
};
use serde::de::DeserializeOwned;
use sharing::Sharing;
use tokio::{io::AsyncReadExt, sync::Notify, task::spawn_blocking, time::sleep};
use tracing::warn;

use crate::config::{Location, MasterConfig, SnapshotsSection};

/// The repository of the master's own backups. No service can have this name.
pub const OF_MASTER: &str = "_master";
const CATALOG: &str = "catalog.json";
/// Names the remote that was last reached.
const CLAIMED: &str = "remote.txt";
/// A file that is there from the first download from a remote until the last.
pub const FETCHING: &str = "fetching";

/// Pruning has it alone, and whatever reads or adds to the repository shares it.
fn lock_file(folder: &Folder) -> Result<File> {
    let opened = folder::make(&folder.0).and_then(|()| File::open(&folder.0));
    opened.with_context(|| format!("cannot open {}", folder.0.display()))
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    spawn_blocking(work).await?
}

pub fn names_in(dir: &Path) -> Result<BTreeSet<String>> {
    let names = folder::entries(dir)?.into_iter().filter_map(|it| it.file_name().into_string().ok());
    Ok(names.filter(|name| SnapshotStore::is_name(name)).collect())
}

pub struct SnapshotStore {
    dir: PathBuf,
    policy: SnapshotsSection,
    pub key: RecoveryKey,
    /// Held while a catalog is changed.
    cataloguing: tokio::sync::Mutex<()>,
    /// The repositories that have changed since their upkeep, and since they were copied to the remote.
    pub untidy: Changes,
    pub uncopied: Changes,
    /// `None`: there can be no other master.
    pub sharing: Option<Sharing>,
}

#[derive(Default)]
pub struct Changes(Mutex<BTreeSet<String>>, Notify);

impl Changes {
    pub fn add(&self, name: &str) {
        lock(&self.0).insert(name.into());
        self.1.notify_one();
    }

    pub fn take(&self) -> BTreeSet<String> {
        std::mem::take(&mut lock(&self.0))
    }

    pub async fn added(&self) {
        self.1.notified().await
    }
}

/// A snapshot as tar.zst.
pub enum Export {
    Helper(Box<Helper>),
    Archive { file: tokio::fs::File, end: ArchiveEnd },
}

impl Export {
    /// Data and progress, and last the end.
    pub async fn next(&mut self) -> Result<Piece> {
        match self {
            Self::Helper(helper) => helper.receive::<ArchivePiece>().await?.piece.context("an empty piece"),
            Self::Archive { file, end } => {
                let mut data = Vec::with_capacity(PIECE_BYTES);
                Ok(if file.read_buf(&mut data).await? > 0 {
                    Piece::Data(data.into())
                } else {
                    Piece::End(end.clone())
                })
            }
        }
    }
}

impl SnapshotStore {
    pub fn new(config: &MasterConfig, key: RecoveryKey, sharing: Option<Sharing>) -> Self {
        let (policy, [untidy, uncopied]) = (config.snapshots.clone(), Default::default());
        Self {
            dir: config.snapshots_folder(),
            policy,
            key,
            cataloguing: Default::default(),
            untidy,
            uncopied,
            sharing,
        }
    }

    pub fn folder(&self, name: &str) -> Folder {
        Folder(self.dir.join(name))
    }

    pub fn is_name(name: &str) -> bool {
        name == OF_MASTER || name.parse::<ServiceName>().is_ok()
    }

    pub fn names(&self) -> Result<BTreeSet<String>> {
        names_in(&self.dir)
    }

    pub fn has_claimed(&self, remote: &Location) -> bool {
        std::fs::read_to_string(self.dir.join(CLAIMED)).is_ok_and(|it| it == remote.to_string())
    }

    pub fn note_claim(&self, remote: &Location) -> Result<()> {
        if self.has_claimed(remote) {
            return Ok(());
        }
        files::create_private_dir(&self.dir)?;
        files::write_atomically(&self.dir.join(CLAIMED), remote.to_string(), files::PRIVATE)
    }

    pub fn check_room(&self) -> Result<()> {
        helper::check_room(&self.dir, self.policy.min_free)
    }

    async fn start(&self, name: &str, work: Work) -> Result<Helper> {
        Job {
            folder: self.folder(name),
            name: name.into(),
            key: self.key.clone(),
            min_free: self.policy.min_free,
            work,
        }
        .start()
        .await
    }

    async fn run<T: DeserializeOwned>(&self, name: &str, work: Work) -> Result<T> {
        answer(self.start(name, work).await?).await
    }

    /// Nothing is pruned for as long as this is kept.
    pub async fn share(&self, name: &str) -> Result<File> {
        let file = lock_file(&self.folder(name))?;
        while file.try_lock_shared().is_err() {
            sleep(Duration::from_millis(50)).await;
        }
        Ok(file)
    }

    /// As [`Self::share`], and the repository is made if need be. Whatever is added and not committed is pruned later.
    pub async fn begin_adding(&self, name: &str) -> Result<File> {
        self.check_room()?;
        let (shared, folder) = (self.share(name).await?, self.folder(name));
        if folder.list(Kind::Key)?.is_empty() || folder.list(Kind::Config)?.is_empty() {
            self.run::<()>(name, Work::Create).await?;
        }
        self.update(name, |catalog| catalog.has_garbage = true).await?;
        Ok(shared)
    }

    async fn take_stock(&self, name: &str, catalog: &mut Catalog) -> Result<()> {
        let ids = Vec::from_iter(self.folder(name).list(Kind::Snapshot)?.into_iter().map(|(id, _)| id));
        let key = |id: &Id| id.to_hex().to_string();
        catalog.entries.retain(|known, _| ids.iter().any(|id| key(id) == *known));
        let unknown = Vec::from_iter(ids.into_iter().filter(|id| !catalog.entries.contains_key(&key(id))));
        if unknown.is_empty() {
            return Ok(());
        }
        let mut new = BTreeMap::new();
        for (id, described) in unknown
            .iter()
            .zip(self.run::<Vec<Result<Described, String>>>(name, Work::Describe(unknown.clone())).await?)
        {
            let Ok(Described { tree, unix_millis, host, description }) =
                described.inspect_err(|why| warn!(name, why, "unreadable snapshot"))
            else {
                continue;
            };
            // One that restic itself has put there has no label.
            let created_at = Timestamp::from_millisecond(unix_millis).unwrap_or_default();
            let label = serde_json::from_str(&description).unwrap_or_else(|_| Label {
                id: next_id(created_at, None),
                created_at,
                node: host,
                ..Label::default()
            });
            new.insert(key(id), Entry { label, tree, shrank_to: None, is_off_machine: false });
        }
        catalog.add(new);
        Ok(())
    }

    /// Brings the catalog up to date with the repository first.
    pub async fn update(&self, name: &str, change: impl FnOnce(&mut Catalog)) -> Result<Catalog> {
        let (_turn, folder) = (self.cataloguing.lock().await, self.folder(name).0);
        let read = std::fs::read(folder.join(CATALOG)).unwrap_or_default();
        let before: Catalog = serde_json::from_slice(&read).unwrap_or_default();
        let mut catalog = before.clone();
        self.take_stock(name, &mut catalog)
            .await
            .with_context(|| format!("cannot read {}", folder.display()))?;
        change(&mut catalog);
        if catalog != before {
            self.sharing.iter().for_each(|sharing| sharing.due.add(name));
            let text = serde_json::to_vec(&catalog)?;
            let write = move || {
                files::create_private_dir(&folder)
                    .and_then(|()| files::write_atomically(&folder.join(CATALOG), text, files::PRIVATE))
            };
            // A full disk must not hide the snapshots.
            if let Err(error) = blocking(write).await {
                warn!(name, error = format!("{error:#}"), "cannot write a catalog");
            }
        }
        Ok(catalog)
    }

    pub async fn catalog(&self, name: &str) -> Result<Catalog> {
        self.update(name, |_| {}).await
    }

    /// Newest first.
    pub async fn list(&self, name: &str) -> Result<Vec<SnapshotInfo>> {
        // In this order, so that one that is being taken in is seen at least once.
        let (archives, catalog) = (Archive::all_in(&self.folder(name))?, self.catalog(name).await?);
        let info = |(key, it): (&String, &Entry)| SnapshotInfo {
            kept: it.shrank_to.is_some(),
            off_machine: it.is_off_machine,
            ..it.label.info(name, key)
        };
        let mut all = Vec::from_iter(
            catalog.entries.iter().map(info).chain(archives.iter().map(|it| it.label.info(name, &it.sha256))),
        );
        all.sort_by(|one, other| other.id.cmp(&one.id));
        all.dedup_by(|one, other| one.id == other.id);
        Ok(all)
    }

    pub async fn newest_tree(&self, name: &str) -> Result<Option<TreeId>> {
        Ok(self.catalog(name).await?.newest_first().first().map(|(_, entry)| entry.tree))
    }

    /// Makes a snapshot of what was stored. A label with no id is given one.
    pub async fn commit(&self, name: &str, stored: Stored, mut label: Label) -> Result<SnapshotInfo> {
        if label.id.is_empty() {
            label.id = next_id(label.created_at, self.list(name).await?.first().map(|newest| &*newest.id));
        }
        if label.sha256.is_none() {
            (label.data_bytes, label.archive_bytes) = (stored.data_bytes, stored.added_bytes);
        }
        let (unix_millis, host, description) =
            (label.created_at.as_millisecond(), label.node.clone(), serde_json::to_string(&label)?);
        self.run::<()>(
            name,
            Work::Commit(Described { tree: stored.tree, unix_millis, host, description }, label.id.clone()),
        )
        .await?;
        self.changed(name);
        self.list(name).await?.into_iter().find(|it| it.id == label.id).context("it is not in the repository")
    }

    pub fn changed(&self, name: &str) {
        self.untidy.add(name);
        self.to_copy(name);
    }

    fn to_copy(&self, name: &str) {
        self.uncopied.add(name);
        self.sharing.iter().for_each(|sharing| sharing.due.add(name));
    }

    /// The remote no longer has these files. Their tombstones stay until no other master has them either.
    pub fn forget_removals(&self, repository: &str, names: &[Name]) -> Result<()> {
        let is_told = |name: &&Name| {
            let has_told = |it: &Sharing| {
                lock(&it.deleted_everywhere).get(repository).is_some_and(|all| all.contains(&name.path()))
            };
            self.sharing.as_ref().is_none_or(has_told)
        };
        for name in names.iter().filter(is_told) {
            self.folder(repository).forget_removal(*name)?;
            // The other masters have copies of the tombstone.
            self.sharing.iter().for_each(|sharing| sharing.due.add(repository));
        }
        Ok(())
    }

    pub async fn import(&self, name: &str, archive: &Path, label: Label) -> Result<SnapshotInfo> {
        let _shared = self.begin_adding(name).await?;
        self.commit(name, self.run(name, Work::Import(archive.into())).await?, label).await
    }

    pub async fn keep_file(&self, name: &str, file: &str, contents: Vec<u8>) -> Result<SnapshotInfo> {
        let (_shared, mut helper) =
            (self.begin_adding(name).await?, self.start(name, Work::StoreFile(file.into())).await?);
        helper.send(&contents).await?;
        self.commit(name, answer(helper).await?, Label { created_at: Timestamp::now(), ..Label::default() })
            .await
    }

    /// Returns whether there were any. An archive goes only once its snapshot has been read back from the repository.
    pub async fn take_in_archives(&self, name: &str) -> Result<bool> {
        let archives = Archive::all_in(&self.folder(name))?;
        for archive in &archives {
            let take_in = async {
                if self.catalog(name).await?.entries.values().all(|it| it.label.id != archive.label.id) {
                    let to_check = archive.clone();
                    blocking(move || to_check.verify()).await?;
                    self.import(name, &archive.path, archive.label.clone()).await?;
                }
                archive.delete()
            };
            if let Err(error) = take_in.await {
                warn!(path = %archive.path.display(), error = format!("{error:#}"), "cannot take a snapshot into its repository");
            }
        }
        Ok(!archives.is_empty())
    }

    /// With an empty `only`, all of it.
    pub async fn export(
        &self,
        snapshot: &SnapshotInfo,
        only: &Path,
        compression: Compression,
    ) -> Result<Export> {
        let SnapshotInfo { service, id, data_bytes, .. } = snapshot;
        if let Some(archive) =
            Archive::all_in(&self.folder(service))?.into_iter().find(|it| it.label.id == *id)
            && let Ok(file) = tokio::fs::File::open(&archive.path).await
        {
            let path = archive.path.clone();
            match blocking(move || archive.verify()).await {
                Ok(crc32) => {
                    let end = ArchiveEnd { crc32, data_bytes: *data_bytes, ..ArchiveEnd::default() };
                    return Ok(Export::Archive { file, end });
                }
                Err(error) if path.exists() => return Err(error),
                // The repository has just taken it in.
                Err(_) => {}
            }
        }
        let catalog = self.catalog(service).await?;
        let tree = catalog
            .entries
            .values()
            .find(|it| it.label.id == *id)
            .context("the snapshot has been removed")?
            .tree;
        Ok(Export::Helper(
            self.start(
                service,
                Work::Export { tree, only: only.into(), compression, data_bytes: *data_bytes },
            )
            .await?
            .into(),
        ))
    }

    /// After a snapshot could not be read. Without its damaged packs, the next snapshot stores their contents again,
    /// and the remote is asked for them.
    pub async fn explain(&self, name: &str, error: anyhow::Error) -> anyhow::Error {
        match self.run(name, Work::Reindex(true)).await {
            Ok(0_usize) | Err(_) => error,
            Ok(damaged) => {
                self.changed(name);
                let folder = self.folder(name).0.join("damaged");
                error.context(format!(
                    "the snapshot is damaged: {damaged} of its repository's files did not match their checksums, and are now in {}. \
                     If a remote has them, try again in a moment; else choose another snapshot",
                    folder.display()
                ))
            }
        }
    }

    pub async fn reindex(&self, name: &str) -> Result<()> {
        self.run::<usize>(name, Work::Reindex(false)).await.map(drop)
    }

    async fn forget(&self, name: &str, keys: &[String]) -> Result<()> {
        if !keys.is_empty() {
            self.update(name, |catalog| catalog.has_garbage = true).await?;
            for key in keys {
                self.folder(name).remove(Kind::Snapshot, &key.parse().ok().context("it is not an id")?)?;
            }
            self.changed(name);
        }
        Ok(())
    }

    pub async fn remove(&self, snapshot: &SnapshotInfo) -> Result<()> {
        let (name, mut entries) = (&snapshot.service, self.catalog(&snapshot.service).await?.entries);
        Archive::all_in(&self.folder(name))?
            .iter()
            .filter(|it| it.label.id == snapshot.id)
            .try_for_each(Archive::delete)?;
        entries.retain(|_, entry| entry.label.id == snapshot.id);
        self.forget(name, &Vec::from_iter(entries.into_keys())).await
    }

    pub async fn apply_retention(&self, name: &str) -> Result<()> {
        self.forget(name, &self.catalog(name).await?.expired(&self.policy)).await
    }

    /// Frees the room of what no snapshot needs. Returns false if the repository is in use.
    pub async fn tidy(&self, name: &str) -> Result<bool> {
        let folder = self.folder(name);
        folder.clear_drafts()?;
        let mut had_garbage = false;
        self.update(name, |catalog| had_garbage = std::mem::take(&mut catalog.has_garbage)).await?;
        if had_garbage && !folder.list(Kind::Config)?.is_empty() {
            let pruned = self.run(name, Work::Prune).await;
            if !matches!(pruned, Ok(true)) {
                self.update(name, |catalog| catalog.has_garbage = true).await?;
                return pruned;
            }
            self.to_copy(name);
        }
        if self.policy.remote.is_none() {
            self.forget_removals(name, &folder.removed()?)?;
        }
        Ok(true)
    }
}
