//! Copying one instance's output into its journal, with a marker wherever a run begins or ends.

use std::{
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use mcp_chassis::database::lock;
use mcp_proto::{names::ComponentName, unix_nanos, v1::LogLine};
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};
use tracing::debug;

use super::{
    journal::{Run, Writer},
    store::LogStore,
};
use crate::runtime::{InstanceId, Phase, Purpose, Runtime, tail::LogTail};

const RETRY: Duration = Duration::from_secs(1);

pub enum Command {
    Started(Timestamp),
    /// The agent has stopped it.
    Stopped,
    /// Its run may have begun or ended.
    Look,
    Removed,
    /// It is answered once what was there at the recorder's start has been read.
    Ping,
}

/// What a recorder and its owner both use.
#[derive(Default)]
pub struct Notes {
    /// `None`: the one that the journal has for it.
    pub revision: Option<u64>,
    pub is_being_stopped: bool,
    /// What to say when it has gone, once the agent has begun to remove it.
    pub farewell: Option<String>,
    pub run: Run,
}

pub struct Recorder {
    pub store: Arc<LogStore>,
    pub runtime: Arc<dyn Runtime>,
    pub component: ComponentName,
    pub id: InstanceId,
    pub notes: Arc<Mutex<Notes>>,
    pub writer: Writer,
    pub purpose: Purpose,
    /// Until its next start.
    pub follows_reboot: bool,
    pub tail: Option<Box<dyn LogTail>>,
}

impl Recorder {
    pub async fn run(mut self, mut commands: mpsc::Receiver<(Command, oneshot::Sender<()>)>) {
        let key = self.id.to_string();
        let known =
            self.store.with(&self.component, move |it| Ok(it.checkpoint.writers.get(&key).cloned())).await;
        match known.ok().flatten() {
            Some(known) => self.writer = known,
            None => self.follows_reboot = false,
        }
        while self.writer.run != Run::Removed {
            lock(&self.notes).run = self.writer.run;
            tokio::select! {
                command = commands.recv() => {
                    let Some((command, _done)) = command else { return };
                    if let Err(error) = self.obey(command).await {
                        debug!(instance = %self.id, error = format!("{error:#}"), "cannot read its log");
                    }
                    lock(&self.notes).run = self.writer.run;
                }
                lines = self.follow() => self.append(lines).await,
            }
        }
    }

    async fn tail(&mut self) -> Result<&mut Box<dyn LogTail>> {
        Ok(match &mut self.tail {
            Some(tail) => tail,
            none => none.insert(self.runtime.log(&self.id, self.writer.cursor).await?),
        })
    }

    async fn follow(&mut self) -> Vec<LogLine> {
        while self.writer.run == Run::Running {
            if let Ok(tail) = self.tail().await
                && let Ok(lines) = tail.follow().await
            {
                return lines;
            }
            self.tail = None;
            sleep(RETRY).await;
        }
        pending().await
    }

    /// What can't be stored is read from the runtime again, once there is room.
    async fn append(&mut self, lines: Vec<LogLine>) {
        self.writer.revision = lock(&self.notes).revision.unwrap_or(self.writer.revision);
        let mut writer = self.writer.clone();
        writer.cursor.pass(&lines);
        match self.store.append(&self.component, self.id.to_string(), writer.clone(), lines).await {
            Ok(()) => {
                self.writer = writer;
                self.store.note_failure(None);
            }
            Err(error) => {
                self.tail = None;
                self.store.note_failure(Some(format!("{error:#}")));
                sleep(RETRY).await;
            }
        }
    }

    /// A flood has no end, so it stops at a time.
    async fn drain(&mut self, until: Timestamp) -> Result<()> {
        loop {
            let lines = self.tail().await?.read().await?;
            let Some(last) = lines.last().map(|line| line.unix_nanos) else { return Ok(()) };
            self.append(lines).await;
            anyhow::ensure!(self.tail.is_some(), "it can't be stored");
            if last > unix_nanos(until) {
                return Ok(());
            }
        }
    }

    async fn others(&mut self) -> Vec<Writer> {
        let key = self.id.to_string();
        let writers = self.store.with(&self.component, |it| Ok(it.checkpoint.writers.clone())).await;
        writers.into_iter().flatten().filter(|(id, _)| *id != key).map(|(_, writer)| writer).collect()
    }

    async fn mark(&mut self, run: Run, time: Timestamp, text: Option<String>) {
        self.writer.run = run;
        self.append(Vec::from_iter(text.map(|text| LogLine::marker(unix_nanos(time), text)))).await;
    }

    async fn begin(&mut self, time: Timestamp) {
        if self.writer.run == Run::Running {
            return;
        }
        lock(&self.notes).is_being_stopped = false;
        let (before, new) =
            (self.others().await.into_iter().max_by_key(|it| it.run == Run::Running), &self.writer.version);
        let what = match before.map(|it| it.version) {
            _ if let Purpose::Run(number) = self.purpose => format!("run {number} began"),
            _ if std::mem::take(&mut self.follows_reboot) => "started after its node rebooted".into(),
            _ if self.writer.run == Run::Ended => "restarted".into(),
            Some(old) if old != *new => format!("replaced: {old} → {new}"),
            Some(_) => "replaced".into(),
            None => "started; its log on this node begins here".to_owned(),
        };
        let revision = lock(&self.notes).revision.unwrap_or(self.writer.revision);
        self.mark(Run::Running, time, Some(format!("{what} (revision {revision})"))).await;
    }

    async fn end(&mut self, how: String) -> Result<()> {
        self.drain(Timestamp::MAX).await?;
        if self.writer.run == Run::Running {
            let is_stopped = lock(&self.notes).is_being_stopped;
            // The end of one that has been replaced is no news.
            let is_news = !is_stopped || self.others().await.iter().all(|it| it.run != Run::Running);
            self.mark(
                Run::Ended,
                Timestamp::now(),
                is_news.then(|| if is_stopped { "stopped".into() } else { how }),
            )
            .await;
        }
        Ok(())
    }

    async fn remove(&mut self) {
        let how = lock(&self.notes).farewell.take().unwrap_or_else(|| "was removed from outside".into());
        // A file that is open can still be read.
        if self.tail.is_some() {
            let _ = self.drain(Timestamp::MAX).await;
        }
        let (others, revision) = (self.others().await, self.writer.revision);
        let text = match others.iter().filter(|it| it.run != Run::Removed).map(|it| it.revision).max() {
            _ if self.writer.run == Run::Unstarted => None,
            Some(other) => (other < revision).then(|| format!("revision {revision} was taken back")),
            None => Some(how).filter(|how| !how.is_empty()),
        };
        self.mark(Run::Removed, Timestamp::now(), text).await;
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Started(time) => self.begin(time).await,
            Command::Stopped => self.end(String::new()).await?,
            Command::Removed => self.remove().await,
            Command::Ping => {}
            Command::Look => match self.runtime.inspect(&self.id).await?.map(|instance| instance.phase) {
                None => self.remove().await,
                Some(Phase::Running { since }) => {
                    self.begin(since).await;
                    self.drain(Timestamp::now()).await?;
                }
                Some(Phase::Exited(exit)) => {
                    if self.writer.run == Run::Unstarted {
                        self.writer.run = Run::Running;
                    }
                    self.end(exit.to_string()).await?;
                }
                // An engine may forget at a reboot that it ever ran.
                Some(Phase::Created) if self.writer.run == Run::Running => {
                    self.end("ended unseen".into()).await?
                }
                Some(Phase::Created | Phase::Paused) => {}
            },
        }
        Ok(())
    }
}
