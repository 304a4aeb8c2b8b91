//! Logs that belong to their services, and outlast every instance.

mod filter;
mod journal;
mod record;
mod recorder;
mod scan;
pub mod serve;
mod store;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use futures_util::future::join_all;
use journal::{Run, Writer};
use mcp_chassis::database::lock;
use mcp_proto::{
    files,
    names::{ComponentName, ServiceName, Target, or_empty},
    spec::LogRetention,
};
pub use recorder::Command;
use recorder::{Notes, Recorder};
use store::LogStore;
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tracing::warn;

use crate::{
    config::{AgentConfig, LOGS_FOLDER},
    runtime::{Instance, InstanceId, Phase, Purpose, Runtime},
};

const SWEEP_EVERY: Duration = Duration::from_secs(600);
/// How long an instance's stop, start or removal waits for its log to be read.
const PATIENCE: Duration = Duration::from_secs(20);

/// All of a node's.
pub struct Logs {
    folder: PathBuf,
    min_free: u64,
    follows_reboot: bool,
    services: Mutex<BTreeMap<ServiceName, Arc<ServiceLog>>>,
}

impl Logs {
    pub fn open(config: &AgentConfig) -> Self {
        let folder = config.database.beside(LOGS_FOLDER);
        let (file, boot) =
            (folder.join(".boot"), fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
        let follows_reboot = fs::read(&file).is_ok_and(|last| last != boot);
        let _ = files::create_private_dir(&folder).map(|()| fs::write(file, boot));
        Self { folder, min_free: config.agent.min_free.0, follows_reboot, services: Mutex::default() }
    }

    pub fn has(&self, target: &Target) -> bool {
        self.folder.join(target.service.as_str()).join(or_empty(target.component.as_ref())).exists()
    }

    pub fn of(&self, service: &ServiceName) -> Arc<ServiceLog> {
        let new = || {
            let store = Arc::new(LogStore::new(self.folder.join(service.as_str()), self.min_free));
            Arc::new(ServiceLog { store, recorders: Mutex::default(), follows_reboot: self.follows_reboot })
        };
        lock(&self.services).entry(service.clone()).or_insert_with(new).clone()
    }

    pub async fn keep(&self) -> Infallible {
        loop {
            sleep(SWEEP_EVERY).await;
            let entries = Vec::from_iter(fs::read_dir(&self.folder).into_iter().flatten().flatten());
            for service in entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
                sweep(self.of(&service).store.clone()).await;
            }
        }
    }
}

async fn sweep(store: Arc<LogStore>) {
    if let Err(error) = store.sweep().await {
        warn!(error = format!("{error:#}"), "cannot prune a log");
    }
}

/// A recorder ends when its instance is removed, or this is dropped.
struct Handle {
    commands: mpsc::Sender<(Command, oneshot::Sender<()>)>,
    notes: Arc<Mutex<Notes>>,
}

/// Whose output it is.
pub struct Source<'a> {
    pub runtime: &'a Arc<dyn Runtime>,
    pub component: &'a ComponentName,
    pub id: &'a InstanceId,
    pub revision: u64,
    pub version: String,
    pub purpose: Purpose,
}

pub struct ServiceLog {
    store: Arc<LogStore>,
    recorders: Mutex<BTreeMap<InstanceId, Handle>>,
    follows_reboot: bool,
}

impl ServiceLog {
    /// Unless it has a recorder already.
    pub fn record(&self, Source { runtime, component, id, revision, version, purpose }: Source) {
        let mut recorders = lock(&self.recorders);
        if recorders.contains_key(id) {
            return;
        }
        let ((commands, inbox), notes, mut writer) =
            (mpsc::channel(16), Arc::<Mutex<Notes>>::default(), Writer::default());
        (writer.revision, writer.version) = (revision, version);
        let recorder = Recorder {
            store: self.store.clone(),
            runtime: runtime.clone(),
            component: component.clone(),
            id: id.clone(),
            notes: notes.clone(),
            writer,
            purpose,
            follows_reboot: self.follows_reboot,
            tail: None,
        };
        tokio::spawn(recorder.run(inbox));
        recorders.insert(id.clone(), Handle { commands, notes });
    }

    fn note(&self, id: &InstanceId, change: impl FnOnce(&mut Notes)) {
        if let Some(handle) = lock(&self.recorders).get(id) {
            change(&mut lock(&handle.notes));
        }
    }

    /// An instance that a deploy leaves alone writes the new revision's lines from then on.
    pub fn set_revision(&self, id: &InstanceId, revision: u64) {
        self.note(id, |notes| notes.revision = Some(revision));
    }

    pub fn expect_stop(&self, id: &InstanceId) {
        self.note(id, |notes| notes.is_being_stopped = true);
    }

    /// `farewell` is for the log, if it was the component's last instance.
    pub fn expect_removal(&self, id: &InstanceId, farewell: String) {
        self.note(id, |notes| (notes.is_being_stopped, notes.farewell) = (true, Some(farewell)));
    }

    pub fn set_retention(&self, retention: LogRetention) {
        if self.store.set_retention(retention) {
            tokio::spawn(sweep(self.store.clone()));
        }
    }

    /// The command is sent at once. The future ends when it has been carried out.
    pub fn tell(&self, id: &InstanceId, command: Command) -> impl Future<Output = ()> + use<> {
        let (done, ended) = oneshot::channel();
        lock(&self.recorders)
            .get(id)
            .into_iter()
            .zip([(command, done)])
            .for_each(|(it, sent)| drop(it.commands.try_send(sent)));
        async { drop(timeout(PATIENCE, ended).await) }
    }

    /// Before a start or a removal: the last run's end is read, if it has not been.
    pub async fn conclude(&self, id: &InstanceId) {
        let mut is_over = true;
        self.note(id, |notes| is_over = notes.run == Run::Ended);
        if !is_over {
            self.tell(id, Command::Look).await;
        }
    }

    /// A listing may be out of date, so a recorder that it disagrees with looks for itself.
    pub fn compare(&self, listed: &[Instance]) {
        let mut recorders = lock(&self.recorders);
        recorders.retain(|_, handle| !handle.commands.is_closed());
        for (id, handle) in recorders.iter() {
            let (phase, run) =
                (listed.iter().find(|it| it.id == *id).map(|it| it.phase), lock(&handle.notes).run);
            let agrees = match phase {
                Some(Phase::Running { .. } | Phase::Paused) => run == Run::Running,
                Some(Phase::Exited(_)) => run == Run::Ended,
                Some(Phase::Created) => run != Run::Running,
                None => false,
            };
            if !agrees {
                let _ = handle.commands.try_send((Command::Look, oneshot::channel().0));
            }
        }
    }

    async fn catch_up(&self) {
        let ids = Vec::from_iter(lock(&self.recorders).keys().cloned());
        let _ = timeout(PATIENCE / 10, join_all(ids.iter().map(|id| self.tell(id, Command::Ping)))).await;
    }

    pub async fn erase(&self) -> Result<()> {
        self.catch_up().await;
        lock(&self.recorders).clear();
        self.store.erase().await
    }
}
