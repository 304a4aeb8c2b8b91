//! Snapshots on the master's disk: `<dir>/<service>/<id>.tar.zst`, and `<id>.json` beside it.
//!
//! The folder is the only record, so snapshots outlive the database and can be copied to another master. A
//! snapshot exists once both files do: the archive gets its name last, and is deleted first.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest;
use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::TimeZone};
use mcp_proto::{files, names::ServiceName, size::Size, v1::SnapshotInfo};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::{io::AsyncReadExt, task::spawn_blocking};
use tracing::warn;

use crate::config::MasterConfig;

const FORMAT: u32 = 1;
const ID: &str = "%Y%m%dT%H%M%SZ";
const ARCHIVE: &str = "tar.zst";
const LABEL: &str = "json";
const PARTIAL: &str = ".partial-";
const PIECE_BYTES: usize = 256 << 10;

/// `<id>.json`. It may only gain keys.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Label {
    format: u32,
    created_at: Timestamp,
    node: String,
    method: String,
    revision: u64,
    archive_bytes: u64,
    data_bytes: u64,
    sha256: String,
    warnings: Vec<String>,
}

fn time_of(id: &str) -> Option<Timestamp> {
    TimeZone::UTC.to_timestamp(DateTime::strptime(ID, id).ok()?).ok()
}

/// It sorts after `newest` even within one second, or when the clock has gone back.
fn next_id(taken: Timestamp, newest: Option<&str>) -> String {
    let least = newest.and_then(time_of).and_then(|it| it.checked_add(SignedDuration::from_secs(1)).ok());
    least.map_or(taken, |least| least.max(taken)).strftime(ID).to_string()
}

fn in_hex(hash: digest::Context) -> String {
    hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Sorted.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        entries => entries.with_context(|| format!("cannot read {}", folder.display()))?,
    };
    let mut names = Vec::from_iter(entries.flatten().filter_map(|it| it.file_name().into_string().ok()));
    names.sort();
    Ok(names)
}

#[derive(Clone)]
pub struct SnapshotStore {
    dir: PathBuf,
    retain: usize,
    min_free: Size,
}

impl SnapshotStore {
    pub fn of(config: &MasterConfig) -> Self {
        let section = &config.snapshots;
        let dir = section.dir.clone().unwrap_or_else(|| config.database.beside("snapshots"));
        Self { dir, retain: section.retain.get(), min_free: section.min_free }
    }

    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        spawn_blocking(move || work(&store)).await?
    }

    fn file(&self, service: &str, id: &str, ending: &str) -> PathBuf {
        self.dir.join(service).join(format!("{id}.{ending}"))
    }

    fn services(&self) -> Result<Vec<String>> {
        Ok(Vec::from_iter(names_in(&self.dir)?.into_iter().filter(|it| it.parse::<ServiceName>().is_ok())))
    }

    fn describe(&self, service: &str, id: &str) -> Result<SnapshotInfo> {
        let label: Label = serde_json::from_str(&files::read_text(&self.file(service, id, LABEL))?)?;
        ensure!(label.format == FORMAT, "its format is {}, and this release reads {FORMAT}", label.format);
        let Label { node, method, revision, archive_bytes, data_bytes, sha256, warnings, .. } = label;
        let (service, id, created_at) =
            (service.into(), id.into(), crate::model::view::time(label.created_at));
        Ok(SnapshotInfo {
            service,
            id,
            created_at,
            node,
            method,
            revision,
            archive_bytes,
            data_bytes,
            sha256,
            warnings,
        })
    }

    /// Newest first. One that can't be read hides no other, and is never deleted.
    fn snapshots_of(&self, service: &str) -> Result<Vec<SnapshotInfo>> {
        let names = names_in(&self.dir.join(service))?;
        let ids = names.iter().rev().filter_map(|name| name.strip_suffix(ARCHIVE)?.strip_suffix('.'));
        let readable = ids.filter(|id| time_of(id).is_some()).filter_map(|id| {
            let complain =
                |error: &_| warn!(service, id, error = format!("{error:#}"), "unreadable snapshot");
            self.describe(service, id).inspect_err(complain).ok()
        });
        Ok(readable.collect())
    }

    /// By service, and then newest first.
    pub async fn list(&self, only: Option<&ServiceName>) -> Result<Vec<SnapshotInfo>> {
        let only = only.map(|service| vec![service.to_string()]);
        self.off_thread(|store| {
            let services = only.map_or_else(|| store.services(), Ok)?;
            Ok(services.iter().map(|it| store.snapshots_of(it)).collect::<Result<Vec<_>>>()?.concat())
        })
        .await
    }

    pub async fn prune(&self, service: &ServiceName) -> Result<()> {
        let service = service.to_string();
        self.off_thread(move |store| {
            for old in store.snapshots_of(&service)?.iter().skip(store.retain) {
                for file in [ARCHIVE, LABEL].map(|ending| store.file(&service, &old.id, ending)) {
                    fs::remove_file(&file).with_context(|| format!("cannot delete {}", file.display()))?;
                }
            }
            Ok(())
        })
        .await
    }

    /// Deletes the drafts of a master that was killed. A draft in use is locked.
    pub async fn clear_drafts(&self) -> Result<()> {
        self.off_thread(|store| {
            for name in names_in(&store.dir)?.iter().filter(|name| name.starts_with(PARTIAL)) {
                let draft = store.dir.join(name);
                if File::open(&draft).is_ok_and(|file| file.try_lock().is_ok()) {
                    fs::remove_file(&draft).with_context(|| format!("cannot delete {}", draft.display()))?;
                }
            }
            Ok(())
        })
        .await
    }

    fn check_room(&self, bytes: usize) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.dir)?;
        ensure!(
            disk.f_bavail * disk.f_frsize >= self.min_free.0.saturating_add(bytes as u64),
            "the disk of {} would have less than [snapshots] min_free ({}) left; \
             free some space, lower [snapshots] retain, or exclude more",
            self.dir.display(),
            self.min_free
        );
        Ok(())
    }

    pub async fn draft(&self) -> Result<Draft> {
        self.off_thread(|store| {
            files::create_private_dir(&store.dir)?;
            store.check_room(0)?;
            let file =
                NamedTempFile::with_prefix_in(PARTIAL, &store.dir).context("cannot store a snapshot")?;
            file.as_file().lock()?;
            Ok(Draft { store: store.clone(), file, hash: digest::Context::new(&digest::SHA256) })
        })
        .await
    }

    pub async fn open(&self, snapshot: &SnapshotInfo) -> Result<Reader> {
        let path = self.file(&snapshot.service, &snapshot.id, ARCHIVE);
        let file =
            tokio::fs::File::open(&path).await.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Reader { file, path })
    }

    pub async fn verify(&self, snapshot: &SnapshotInfo) -> Result<()> {
        let (mut reader, mut hash) = (self.open(snapshot).await?, digest::Context::new(&digest::SHA256));
        while let Some(data) = reader.next().await? {
            hash.update(&data);
        }
        ensure!(
            in_hex(hash) == snapshot.sha256,
            "{} does not match its checksum, so nothing was changed; choose another from `mcp snapshot list`",
            reader.path.display()
        );
        Ok(())
    }
}

pub struct Reader {
    file: tokio::fs::File,
    path: PathBuf,
}

impl Reader {
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let mut data = Vec::with_capacity(PIECE_BYTES);
        let read = self.file.read_buf(&mut data).await;
        Ok((read.with_context(|| format!("cannot read {}", self.path.display()))? > 0).then_some(data))
    }
}

/// An archive that is arriving. Dropped, it leaves nothing.
pub struct Draft {
    store: SnapshotStore,
    file: NamedTempFile,
    hash: digest::Context,
}

impl Draft {
    pub async fn append(mut self, data: Vec<u8>) -> Result<Self> {
        spawn_blocking(move || {
            self.store.check_room(data.len())?;
            self.hash.update(&data);
            self.file.write_all(&data).context("cannot store the snapshot")?;
            Ok(self)
        })
        .await?
    }

    /// Returns `info` with its id and size.
    pub async fn keep(self, info: SnapshotInfo) -> Result<SnapshotInfo> {
        let Self { store, file, hash } = self;
        ensure!(in_hex(hash) == info.sha256, "the archive was damaged on its way from {}", info.node);
        let SnapshotInfo { service, node, method, revision, data_bytes, sha256, warnings, .. } = info;
        let (created_at, archive_bytes) = (info.created_at.parse()?, file.as_file().metadata()?.len());
        let label = Label {
            format: FORMAT,
            created_at,
            node,
            method,
            revision,
            archive_bytes,
            data_bytes,
            sha256,
            warnings,
        };
        let keep = move |store: &SnapshotStore| {
            let folder = store.dir.join(&service);
            files::create_private_dir(&folder)?;
            let id = next_id(created_at, store.snapshots_of(&service)?.first().map(|newest| &*newest.id));
            file.as_file().sync_all()?;
            let text = serde_json::to_string_pretty(&label)? + "\n";
            files::write_atomically(&store.file(&service, &id, LABEL), text, files::PRIVATE)?;
            file.persist(store.file(&service, &id, ARCHIVE))?;
            [&folder, &store.dir].iter().try_for_each(|folder| File::open(folder)?.sync_all())?;
            store.describe(&service, &id)
        };
        store.off_thread(keep).await.context("cannot store the snapshot")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_rise_whatever_the_clock_does() {
        let now = "2026-03-14T09:15:00.7Z".parse().unwrap();
        assert_eq!(next_id(now, Some("20260313T000000Z")), "20260314T091500Z");
        assert_eq!(next_id(now, Some("20260314T091500Z")), "20260314T091501Z");
        assert_eq!(next_id(now, Some("20270101T000059Z")), "20270101T000100Z");
    }

    #[tokio::test]
    async fn a_label_of_the_first_format_is_read_and_a_bad_one_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let store = SnapshotStore { dir: dir.path().into(), retain: 1, min_free: Size(0) };
        let first = r#"{"format": 1, "created_at": "2026-03-14T09:15:00Z", "node": "oak", "method": "full",
            "revision": 3, "archive_bytes": 20, "data_bytes": 50, "sha256": "ab", "warnings": [], "later": 1}"#;
        fs::create_dir(dir.path().join("wiki")).unwrap();
        let days = [(11, "{"), (12, r#"{"format": 2}"#), (13, first), (14, first)];
        for (day, label) in days {
            for ending in [ARCHIVE, LABEL] {
                fs::write(store.file("wiki", &format!("202603{day}T091500Z"), ending), label).unwrap();
            }
        }
        store.prune(&"wiki".parse().unwrap()).await.unwrap();
        let [kept] = &store.list(None).await.unwrap()[..] else { panic!("one should be left") };
        assert_eq!(
            (&*kept.id, &*kept.node, kept.revision, kept.data_bytes),
            ("20260314T091500Z", "oak", 3, 50)
        );
        assert_eq!(names_in(&dir.path().join("wiki")).unwrap().len(), 6);
    }
}
