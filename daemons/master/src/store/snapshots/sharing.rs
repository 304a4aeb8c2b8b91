//! What several masters need of their repositories: a follower's side of the copying, and what the leader has yet to tell.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use mcp_backup::{
    Files, Kind,
    folder::{Folder, KINDS, Name},
};
use mcp_chassis::database::lock;
use mcp_proto::{files, internal::RepositoryListing, names::NodeName};
use tokio::sync::OwnedMutexGuard;

use super::{CATALOG, Changes, SnapshotStore, catalog::Catalog};

/// It lasts for one term.
#[derive(Default)]
pub struct Sharing {
    pub due: Changes,
    /// By repository, the masters whose copies have been taken in.
    turns: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<BTreeSet<NodeName>>>>>,
    /// By repository, the paths of the deleted files that no other master still has.
    pub(super) deleted_everywhere: Mutex<BTreeMap<String, BTreeSet<String>>>,
}

impl Sharing {
    pub async fn turn(&self, repository: &str) -> OwnedMutexGuard<BTreeSet<NodeName>> {
        let turn = lock(&self.turns).entry(repository.into()).or_default().clone();
        turn.lock_owned().await
    }
}

/// Whatever a listed file refers to is listed after it, and so is there too.
pub fn listing(folder: &Folder, name: String) -> Result<RepositoryListing> {
    let mut sizes = BTreeMap::new();
    for kind in KINDS.into_iter().rev() {
        sizes.extend(folder.list(kind)?.into_iter().map(|(id, size)| (Name(kind, id).path(), size.into())));
    }
    let removed = folder.removed()?.iter().map(Name::path).collect();
    Ok(RepositoryListing {
        name,
        sizes,
        removed,
        catalog: fs::read(folder.0.join(CATALOG)).unwrap_or_default(),
    })
}

/// Takes the leader's catalog and tombstones, for the day that this master leads.
pub fn settle(folder: &Folder, leaders: &RepositoryListing) -> Result<()> {
    for name in folder.removed()?.into_iter().filter(|name| !leaders.removed.contains(&name.path())) {
        folder.forget_removal(name)?;
    }
    leaders
        .removed
        .iter()
        .filter_map(|path| Name::parse(path))
        .try_for_each(|name| folder.note_removal(name))?;
    if fs::read(folder.0.join(CATALOG)).unwrap_or_default() == leaders.catalog {
        return Ok(());
    }
    files::write_atomically(&folder.0.join(CATALOG), &leaders.catalog, files::PRIVATE)
}

impl SnapshotStore {
    /// A snapshot that was removed while this master was away must not come back from here.
    pub async fn adopt_removals(&self, theirs: &RepositoryListing) -> Result<()> {
        let removed = theirs.removed.iter().filter(|path| !theirs.sizes.contains_key(*path));
        let snapshots = removed.filter_map(|path| Name::parse(path)).filter(|name| name.0 == Kind::Snapshot);
        let (snapshots, folder) = (Vec::from_iter(snapshots), self.folder(&theirs.name));
        let here = snapshots.iter().filter(|name| folder.path(**name).exists());
        self.forget(&theirs.name, &Vec::from_iter(here.map(|name| name.1.to_hex().to_string()))).await?;
        snapshots.into_iter().try_for_each(|name| folder.note_removal(name))
    }

    pub async fn adopt_catalog(&self, theirs: &RepositoryListing) -> Result<()> {
        let known: Catalog = serde_json::from_slice(&theirs.catalog).unwrap_or_default();
        self.update(&theirs.name, |catalog| catalog.learn(known)).await.map(drop)
    }

    /// Every other master has been told of these.
    pub fn note_deleted_everywhere(&self, repository: &str, names: &[Name]) -> Result<()> {
        if let Some(sharing) = &self.sharing {
            lock(&sharing.deleted_everywhere)
                .insert(repository.into(), names.iter().map(Name::path).collect());
        }
        match &self.policy.remote {
            None => self.forget_removals(repository, names),
            Some(_) if names.is_empty() => Ok(()),
            Some(_) => {
                self.uncopied.add(repository);
                Ok(())
            }
        }
    }
}
