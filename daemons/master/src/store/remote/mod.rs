//! Where the repositories are copied to: a bucket, a folder, or another master. It has one of each, laid out as restic has them.

pub mod follower;
mod mirror;
mod s3;

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mcp_backup::{folder, keys::RecoveryKey};
use mcp_proto::files;
pub use rusty_s3::Credentials;

use super::snapshots::{SnapshotStore, blocking};
use crate::{
    config::{Location, SnapshotsSection},
    model::backup::{ACCESS_KEY, SECRET_KEY},
};

/// At its top, with the fingerprint of the recovery key.
const MARK: &str = "mcp-fleet.txt";

pub enum Remote {
    Folder(PathBuf),
    Bucket(Box<s3::Bucket>),
    Master(Box<follower::Follower>),
}

fn files_below(top: &Path, within: &Path, paths: &mut Vec<(String, Option<u64>)>) -> Result<()> {
    for entry in folder::entries(&top.join(within))? {
        let path = within.join(entry.file_name());
        match entry.file_type()?.is_dir() {
            true => files_below(top, &path, paths)?,
            false => paths.push((path.to_string_lossy().into(), Some(entry.metadata()?.len()))),
        }
    }
    Ok(())
}

impl Remote {
    /// With no `credentials`, those of the environment are used.
    pub fn new(
        location: &Location,
        section: &SnapshotsSection,
        credentials: Option<Credentials>,
    ) -> Result<Self> {
        let (name, prefix) = match location {
            Location::Folder(path) => return Ok(Self::Folder(path.clone())),
            Location::Bucket { name, prefix } => (name, prefix),
        };
        let credentials = credentials.or_else(Credentials::from_env).with_context(|| {
            format!("it has no credentials; set the secrets {ACCESS_KEY} and {SECRET_KEY}, or $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY")
        })?;
        let SnapshotsSection { endpoint, region, ca_cert, .. } = section;
        Ok(Self::Bucket(
            s3::Bucket::new(name, prefix, endpoint.as_ref(), region, ca_cert.as_deref(), credentials)?.into(),
        ))
    }

    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        match self {
            Self::Bucket(bucket) => bucket.get(path).await,
            Self::Master(master) => master.get(path).await.map(Some),
            Self::Folder(top) => match tokio::fs::read(top.join(path)).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                read => Ok(Some(read.with_context(|| format!("cannot read {path}"))?.into())),
            },
        }
    }

    async fn put(&self, path: &str, contents: Bytes) -> Result<()> {
        let (top, path) = match self {
            Self::Bucket(bucket) => return bucket.put(path, contents).await,
            Self::Master(master) => return master.put(path, contents).await,
            Self::Folder(top) => (top.clone(), top.join(path)),
        };
        blocking(move || {
            // It may be on a disk that is not mounted.
            ensure!(top.is_dir(), "there is no such folder; make it, or mount it");
            path.parent().map(folder::make).transpose()?;
            files::write_atomically(&path, contents, files::PRIVATE)
        })
        .await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        match self {
            Self::Bucket(bucket) => bucket.delete(path).await,
            Self::Master(master) => master.delete(path).await,
            Self::Folder(top) => Ok(tokio::fs::remove_file(top.join(path)).await?),
        }
    }

    /// Each with its size.
    async fn files_of(&self, repository: &str) -> Result<Vec<(folder::Name, Option<u64>)>> {
        let paths = match self {
            Self::Bucket(bucket) => bucket.list(Some(repository)).await?,
            Self::Master(master) => master
                .list(repository)
                .await?
                .sizes
                .into_iter()
                .map(|(path, size)| (path, Some(size)))
                .collect(),
            Self::Folder(top) => {
                let (top, mut paths) = (top.join(repository), Vec::new());
                blocking(move || files_below(&top, Path::new(""), &mut paths).map(|()| paths)).await?
            }
        };
        Ok(paths.iter().filter_map(|(path, size)| Some((folder::Name::parse(path)?, *size))).collect())
    }

    pub async fn repositories(&self) -> Result<Vec<String>> {
        let mut names = match self {
            Self::Master(master) => master.names().await?,
            Self::Bucket(bucket) => {
                Vec::from_iter(bucket.list(None).await?.into_iter().map(|(name, _)| name))
            }
            Self::Folder(top) => {
                let top = top.clone();
                blocking(move || {
                    Ok(fs::read_dir(top)?
                        .flatten()
                        .filter_map(|it| it.file_name().into_string().ok())
                        .collect())
                })
                .await?
            }
        };
        names.retain(|name| SnapshotStore::is_name(name));
        Ok(names)
    }

    /// `None` if no fleet has used it.
    pub async fn is_of(&self, key: &RecoveryKey) -> Result<Option<bool>> {
        let mark = self.get(MARK).await?.filter(|mark| !mark.is_empty());
        Ok(mark.map(|mark| mark.trim_ascii() == key.fingerprint().as_bytes()))
    }

    /// Two fleets' files in one repository would ruin it.
    pub async fn claim(&self, key: &RecoveryKey, was_ours: bool) -> Result<()> {
        let Some(is_ours) = self.is_of(key).await? else {
            // A mount point without its disk is an empty folder on this machine.
            ensure!(
                !(was_ours && matches!(self, Self::Folder(_)) && self.get(MARK).await?.is_none()),
                "what was copied there is gone; mount its disk or, to fill it anew, make an empty file {MARK} in it"
            );
            return self.put(MARK, (key.fingerprint() + "\n").into()).await;
        };
        ensure!(
            is_ours,
            "it holds another fleet's snapshots; give this fleet a prefix or a folder of its own"
        );
        Ok(())
    }
}
