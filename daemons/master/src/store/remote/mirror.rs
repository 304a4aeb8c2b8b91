//! Making a repository and its remote copy the same.
//!
//! Files arrive before those that refer to them, and go after them, so each side is whole at every moment. The remote
//! loses only what was deleted here on purpose. Whatever else is missing here is fetched, so a lost disk deletes nothing.

use std::{collections::BTreeSet, fs, io::Write};

use anyhow::{Context, Result};
use mcp_backup::{
    Kind,
    folder::{Folder, KINDS, Name},
};

use super::Remote;
use crate::store::snapshots::{FETCHING, SnapshotStore, blocking};

/// Those of `names` that `others` lacks, in the order in which they can be added.
fn lacking(names: &[Name], others: &[Name]) -> Vec<Name> {
    let others = BTreeSet::from_iter(others.iter().map(Name::path));
    let mut names = Vec::from_iter(names.iter().filter(|name| !others.contains(&name.path())).copied());
    names.sort_by_key(|name| KINDS.iter().position(|kind| *kind == name.0));
    names
}

/// Whatever a listed file refers to is listed after it, and so is there too.
fn local_files(folder: &Folder) -> Result<Vec<Name>> {
    Ok(KINDS.into_iter().rev().map(|kind| folder.names(kind)).collect::<Result<Vec<_>>>()?.concat())
}

impl Remote {
    async fn download(&self, repository: &str, name: Name, folder: &Folder) -> Result<()> {
        let (path, folder) = (format!("{repository}/{}", name.path()), folder.clone());
        let contents = self.get(&path).await?.with_context(|| format!("{path} has gone"))?;
        blocking(move || {
            let mut draft = folder.draft()?;
            draft.write_all(&contents)?;
            folder.keep(draft, name)
        })
        .await
        .with_context(|| format!("cannot fetch {path}"))
    }

    /// All of a repository, into an empty folder. Returns why each file that could not be had was left out.
    pub async fn fetch_all(&self, repository: &str, folder: &Folder) -> Result<Vec<anyhow::Error>> {
        let mut failures = Vec::new();
        for (name, _) in self.files_of(repository).await? {
            failures.extend(self.download(repository, name, folder).await.err());
        }
        Ok(failures)
    }

    async fn fetch_missing(&self, store: &SnapshotStore, repository: &str, there: &[Name]) -> Result<()> {
        let (folder, shared) = (store.folder(repository), store.share(repository).await?);
        let (mark, here, removed) = (folder.0.join(FETCHING), local_files(&folder)?, folder.removed()?);
        let mut missing = lacking(&lacking(there, &here), &removed);
        if missing.iter().any(|name| name.0 == Kind::Snapshot) {
            // A snapshot that only the remote has may need what was pruned here.
            removed
                .iter()
                .filter(|name| name.0 != Kind::Snapshot)
                .try_for_each(|name| folder.forget_removal(*name))?;
            missing = lacking(&lacking(there, &here), &folder.removed()?);
        }
        if missing.is_empty() && !mark.exists() {
            return Ok(());
        }
        fs::write(&mark, "").and_then(|()| shared.sync_all())?;
        for name in missing {
            store.check_room()?;
            self.download(repository, name, &folder).await?;
        }
        store.reindex(repository).await?;
        store.sharing.iter().for_each(|_| store.changed(repository));
        Ok(fs::remove_file(mark)?)
    }

    /// Only the half of [`Self::mirror`] that changes this side.
    pub async fn fetch(&self, store: &SnapshotStore, repository: &str) -> Result<()> {
        let there = Vec::from_iter(self.files_of(repository).await?.into_iter().map(|(name, _)| name));
        self.fetch_missing(store, repository, &there).await
    }

    /// Returns the files that were deleted here, and are now gone from there too.
    pub async fn mirror(&self, store: &SnapshotStore, repository: &str) -> Result<Vec<Name>> {
        let (folder, mut sized) = (store.folder(repository), self.files_of(repository).await?);
        // One of another length than ours is sent again.
        sized.retain(|(name, size)| {
            fs::metadata(folder.path(*name)).ok().zip(*size).is_none_or(|(ours, size)| ours.len() == size)
        });
        let there = Vec::from_iter(sized.into_iter().map(|(name, _)| name));
        // What can't be fetched must not keep new snapshots from going out.
        let fetched = self.fetch_missing(store, repository, &there).await;
        // In this order, so that what replaces a removed file is among those that are sent first.
        let (removed, here) = (folder.removed()?, local_files(&folder)?);
        for name in lacking(&here, &there) {
            let contents = match tokio::fs::read(folder.path(name)).await {
                // A prune has replaced it meanwhile, so the list is out of date.
                Err(_) if local_files(&folder)?.iter().all(|it| it.path() != name.path()) => {
                    return Box::pin(self.mirror(store, repository)).await;
                }
                read => read.with_context(|| format!("cannot read {}", name.path()))?,
            };
            if !name.fits(&contents) {
                return Err(store
                    .explain(repository, anyhow::anyhow!("{} is damaged", folder.path(name).display()))
                    .await);
            }
            self.put(&format!("{repository}/{}", name.path()), contents.into()).await?;
        }
        if !matches!(self, Self::Master(_)) {
            let copied = BTreeSet::from_iter(here.iter().map(|name| name.1.to_hex().to_string()));
            store
                .update(repository, |it| {
                    it.entries.iter_mut().for_each(|(key, entry)| entry.is_off_machine = copied.contains(key))
                })
                .await?;
        }
        fetched?;
        let still_there = BTreeSet::from_iter(there.iter().map(Name::path));
        let deleted = lacking(&removed, &here);
        for name in deleted.iter().rev().filter(|name| still_there.contains(&name.path())) {
            self.delete(&format!("{repository}/{}", name.path())).await?;
        }
        Ok(deleted)
    }
}
