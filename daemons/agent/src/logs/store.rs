//! One service's journals, within its limits of size and age.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use mcp_chassis::database::lock;
use mcp_proto::{files, names::ComponentName, spec::LogRetention, v1::LogLine};
use tokio::{sync::watch, task::spawn_blocking};

use super::journal::{Journal, Writer};

const LARGEST_CHUNK: u64 = 4 << 20;
const SMALLEST_CHUNK: u64 = 16 << 10;
/// Logs stop growing this far short of `min_free`, so that they are never why a deploy is refused.
const HEADROOM: u64 = 32 << 20;
const RETENTION_FILE: &str = ".retention";

pub struct LogStore {
    folder: PathBuf,
    min_free: u64,
    retention: Mutex<LogRetention>,
    /// `None` until they are first needed. Locked only on blocking threads.
    journals: Mutex<Option<Journals>>,
    /// Why the last write failed, if it did.
    failure: Mutex<Option<String>>,
    pub grown: watch::Sender<()>,
}

type Journals = BTreeMap<ComponentName, Journal>;

impl LogStore {
    pub fn new(folder: PathBuf, min_free: u64) -> Self {
        let stored = files::read_text(&folder.join(RETENTION_FILE))
            .ok()
            .and_then(|text| serde_json::from_str(&text).ok());
        let retention = Mutex::new(stored.unwrap_or_default());
        Self {
            folder,
            min_free,
            retention,
            journals: Mutex::default(),
            failure: Mutex::default(),
            grown: watch::Sender::new(()),
        }
    }

    pub fn retention(&self) -> LogRetention {
        *lock(&self.retention)
    }

    pub fn keep_nanos(&self) -> i64 {
        self.retention().keep.0.as_nanos().try_into().unwrap_or(i64::MAX)
    }

    /// Returns whether that is a change.
    pub fn set_retention(&self, retention: LogRetention) -> bool {
        std::mem::replace(&mut *lock(&self.retention), retention) != retention
    }

    pub fn failure(&self) -> Option<String> {
        lock(&self.failure).clone()
    }

    pub fn note_failure(&self, failure: Option<String>) {
        if let (None, Some(error)) = (std::mem::replace(&mut *lock(&self.failure), failure.clone()), failure)
        {
            tracing::warn!(folder = %self.folder.display(), error, "cannot keep a log; will keep trying");
        }
    }

    /// Those that have a log.
    pub fn components(&self) -> Vec<ComponentName> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    async fn with_all<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &mut Journals) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        let work = move || {
            let journals = &mut *lock(&store.journals);
            if journals.is_none() {
                let open = |name: ComponentName| {
                    Ok((name.clone(), Journal::open(store.folder.join(name.as_str()))?))
                };
                *journals = Some(store.components().into_iter().map(open).collect::<Result<_>>()?);
            }
            work(&store, journals.get_or_insert_default())
        };
        spawn_blocking(work).await?
    }

    fn journal<'a>(&self, journals: &'a mut Journals, component: &ComponentName) -> Result<&'a mut Journal> {
        Ok(match journals.entry(component.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Journal::open(self.folder.join(component.as_str()))?),
        })
    }

    pub async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        component: &ComponentName,
        work: impl FnOnce(&mut Journal) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let component = component.clone();
        self.with_all(move |store, journals| work(store.journal(journals, &component)?)).await
    }

    pub async fn append(
        self: &Arc<Self>,
        component: &ComponentName,
        instance: String,
        writer: Writer,
        lines: Vec<LogLine>,
    ) -> Result<()> {
        let component = component.clone();
        self.with_all(move |store, journals| {
            let chunk_bytes = store.chunk_bytes(journals);
            if store.journal(journals, &component)?.is_full(chunk_bytes) {
                let before = journals.values().map(Journal::sealed_bytes).sum();
                let sealed = store.journal(journals, &component)?.seal();
                store.trim(journals, before);
                sealed?;
            }
            store.journal(journals, &component)?.append(&instance, &writer, &lines)
        })
        .await?;
        self.grown.send_replace(());
        Ok(())
    }

    fn chunk_bytes(&self, journals: &Journals) -> u64 {
        (self.retention().max_size.0 / 8 / journals.len().max(1) as u64).clamp(SMALLEST_CHUNK, LARGEST_CHUNK)
    }

    /// The largest gives way, so that one component's flood erases no other's lines. On a disk that is nearly
    /// full, the sealed chunks take no more than they did `before`.
    fn trim(&self, journals: &mut Journals, before: u64) {
        let for_open = journals.values().map(|it| it.open.bytes.max(2 * self.chunk_bytes(journals))).sum();
        let mut most = self.retention().max_size.0.saturating_sub(for_open);
        if rustix::fs::statvfs(&self.folder)
            .is_ok_and(|disk| disk.f_bavail * disk.f_frsize < self.min_free + HEADROOM)
        {
            most = most.min(before.max(LARGEST_CHUNK));
        }
        while journals.values().map(Journal::sealed_bytes).sum::<u64>() > most {
            journals
                .values_mut()
                .max_by_key(|it| it.sealed_bytes())
                .into_iter()
                .for_each(Journal::drop_oldest);
        }
    }

    /// Applies the limits, and stores them for when the service is no longer deployed.
    pub async fn sweep(self: &Arc<Self>) -> Result<()> {
        self.with_all(|store, journals| {
            for journal in journals.values_mut() {
                journal.expire(store.keep_nanos())?;
            }
            for (name, _) in journals.extract_if(.., |_, journal| journal.is_spent()) {
                let _ = fs::remove_dir_all(store.folder.join(name.as_str()));
            }
            store.trim(journals, u64::MAX);
            let (file, retention) = (store.folder.join(RETENTION_FILE), store.retention());
            if retention == LogRetention::default() {
                let _ = (fs::remove_file(file), fs::remove_dir(&store.folder));
                return Ok(());
            }
            files::create_private_dir(&store.folder)?;
            files::write_atomically(&file, serde_json::to_vec(&retention)?, files::PRIVATE)
        })
        .await
    }

    pub async fn erase(self: &Arc<Self>) -> Result<()> {
        self.with_all(|store, journals| {
            journals.clear();
            store.set_retention(LogRetention::default());
            if store.folder.exists() {
                fs::remove_dir_all(&store.folder)?;
            }
            Ok(())
        })
        .await
    }
}
