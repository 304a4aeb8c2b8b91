//! One repository: making it, its snapshots, and its upkeep.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use rustic_core::{
    ConfigOptions, KeyOptions, LimitOption, OpenStatus, PruneOptions, RepairIndexOptions, RepositoryBackends,
    RepositoryOptions,
    jiff::tz::TimeZone,
    repofile::{SnapshotFile, SnapshotId},
};
use serde::{Deserialize, Serialize};

use crate::{
    Files, Id, Kind, TreeId,
    backend::{Backend, FirstFailure},
    keys::{RecoveryKey, RepositoryKey},
    node, plainly,
};

/// A quarter of restic's own, since a database changes a little in many places.
const CHUNK: u64 = 256 << 10;
/// Several are in memory at once, and each is one request to a remote.
const PACK: u64 = 16 << 20;
const TREE_PACK: u64 = 4 << 20;

pub struct Repository {
    pub(crate) files: Arc<dyn Files>,
    pub(crate) key: RepositoryKey,
    /// Of the one folder at the top of each snapshot.
    pub(crate) name: String,
}

#[derive(Serialize, Deserialize)]
pub struct Described {
    pub tree: TreeId,
    pub unix_millis: i64,
    pub host: String,
    /// Whatever the writer kept with it.
    pub description: String,
}

impl Repository {
    pub fn new(files: impl Files, key: RepositoryKey, name: &str) -> Self {
        Self { files: Arc::new(files), key, name: name.into() }
    }

    fn locate(&self, is_drafting: bool, failure: FirstFailure) -> Result<rustic_core::Repository<()>> {
        let drafts = is_drafting.then(|| Mutex::new(BTreeMap::new()));
        let backends =
            RepositoryBackends::new(Arc::new(Backend { files: self.files.clone(), drafts, failure }), None);
        rustic_core::Repository::new(&RepositoryOptions::default().no_cache(true), &backends).map_err(plainly)
    }

    pub(crate) fn open_with(
        &self,
        is_drafting: bool,
        failure: &FirstFailure,
    ) -> Result<rustic_core::Repository<OpenStatus>> {
        let opened = self.locate(is_drafting, failure.clone())?.open(&self.key.credentials()?);
        failure.check()?;
        opened.map_err(plainly).context("its repository is damaged, or was made with another fleet's key")
    }

    pub(crate) fn open(&self) -> Result<rustic_core::Repository<OpenStatus>> {
        self.open_with(false, &FirstFailure::default())
    }

    /// Does what has yet to be done of that.
    pub fn create(&self, password: &RecoveryKey) -> Result<()> {
        if self.files.list(Kind::Config)?.is_empty() {
            let mut config = ConfigOptions::default();
            (config.set_chunk_min_size, config.set_chunk_size, config.set_chunk_max_size) =
                (Some(size(CHUNK / 2)?), Some(size(CHUNK)?), Some(size(CHUNK * 8)?));
            (config.set_datapack_size, config.set_treepack_size) =
                (Some(size(PACK)?), Some(size(TREE_PACK)?));
            (config.set_datapack_growfactor, config.set_treepack_growfactor) = (Some(0), Some(0));
            let located = self.locate(false, FirstFailure::default())?;
            located.init(&self.key.credentials()?, &KeyOptions::default(), &config).map_err(plainly)?;
        }
        if self.files.list(Kind::Key)?.is_empty() {
            self.open()?.add_key(&password.to_string(), &KeyOptions::default()).map_err(plainly)?;
        }
        Ok(())
    }

    /// Makes a snapshot of a tree that has been stored.
    pub fn commit(
        &self,
        Described { tree, unix_millis, host, description }: Described,
        tag: &str,
    ) -> Result<()> {
        let repository = self.open()?.to_indexed_ids().map_err(plainly)?;
        repository.get_tree(&tree).map_err(plainly).context("what was to be kept has not all arrived")?;
        let snapshot = SnapshotFile {
            time: node::time(i128::from(unix_millis) * 1_000_000).to_zoned(TimeZone::UTC),
            tree,
            hostname: host,
            paths: format!("/{}", self.name).parse()?,
            tags: tag.parse()?,
            description: Some(description),
            ..SnapshotFile::default()
        };
        repository.save_snapshots(vec![snapshot]).map_err(plainly)
    }

    /// One that can't be read hides no other.
    pub fn describe(&self, ids: &[Id]) -> Result<Vec<Result<Described>>> {
        let repository = self.open()?;
        let describe = |id: &Id| {
            let SnapshotFile { tree, time, hostname, description, .. } =
                repository.get_file(&SnapshotId::from(*id)).map_err(plainly)?;
            let unix_millis = time.timestamp().as_millisecond();
            Ok(Described { tree, unix_millis, host: hostname, description: description.unwrap_or_default() })
        };
        Ok(ids.iter().map(describe).collect())
    }

    /// Deletes what no snapshot needs. Nothing else may use the repository meanwhile.
    pub fn prune(&self) -> Result<()> {
        let repository = self.open()?;
        let options = PruneOptions::default()
            .instant_delete(true)
            .fast_repack(true)
            .max_repack(LimitOption::Percentage(25));
        repository.prune(&options, repository.prune_plan(&options).map_err(plainly)?).map_err(plainly)
    }

    /// Makes the index say what the packs hold, after some have come or gone.
    pub fn reindex(&self) -> Result<()> {
        self.open()?.repair_index(&RepairIndexOptions::default(), false).map_err(plainly)
    }
}

/// rustic does not export the type of its sizes.
fn size<T: std::str::FromStr>(bytes: u64) -> Result<T> {
    bytes.to_string().parse().ok().context("it is not a size")
}
