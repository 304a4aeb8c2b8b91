//! Making a service stand still for a moment, so that it ends whoever dies.
//!
//! What is frozen is written in a marker. A guard process shares the marker's lock, and thaws what is still
//! there once the agent has gone or the time is up. The next agent does the same for a guard that was killed.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::{join_all, try_join_all};
use mcp_proto::{duration::Period, files, internal::HoldRequest, names::NodeName, spec::RuntimeKind};
use serde::{Deserialize, Serialize};
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};
use tracing::warn;

use super::Service;
use crate::{
    config::AgentConfig,
    runtime::{Instance, InstanceId, Owner, Runtime, engine::Engine, process::Processes},
};

const MARKERS: &str = "frozen";
/// Beyond the longest pause, for an agent that lives to do the thawing.
const GRACE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(500);
const MOST_TRIES: usize = 600;

#[derive(Serialize, Deserialize)]
struct Marker {
    node: NodeName,
    engine_socket: Option<PathBuf>,
    processes_folder: PathBuf,
    instances: Vec<(RuntimeKind, String)>,
}

/// Thaws a service if its agent does not.
#[derive(clap::Args)]
pub struct Guard {
    marker: PathBuf,
    seconds: u64,
}

impl Guard {
    /// It takes the marker's lock with it, and keeps that until it ends.
    fn start(self, locked: &File) -> Result<Child> {
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("mcp-agent")
            .arg("thaw")
            .arg(&self.marker)
            .arg(self.seconds.to_string())
            .process_group(0);
        command.stdin(Stdio::piped()).stdout(locked.try_clone()?).stderr(Stdio::null());
        command.spawn().context("cannot start the guard of a freeze")
    }

    pub fn run(self) -> Result<()> {
        let (sender, agent_has_left) = std::sync::mpsc::channel();
        std::thread::spawn(move || sender.send(std::io::copy(&mut std::io::stdin(), &mut std::io::sink())));
        let _ = agent_has_left.recv_timeout(Duration::from_secs(self.seconds));
        if let Ok(marker) = serde_json::from_slice::<Marker>(&fs::read(&self.marker)?) {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(marker.thaw());
        }
        Ok(fs::write(&self.marker, "")?)
    }
}

impl Marker {
    /// Twice, since the engine may have been asked for a pause that it had yet to make.
    async fn thaw(self) {
        let engine = Engine::new(self.engine_socket, Owner { fleet: None, node: self.node });
        let processes = Processes::new(self.processes_folder, PathBuf::new());
        let thaw = async |(kind, id): &(RuntimeKind, String)| {
            let runtime: &dyn Runtime = if *kind == RuntimeKind::Process { &processes } else { &engine };
            runtime.thaw(&InstanceId::from(id.clone())).await
        };
        let mut successes = 0;
        for _ in 0..MOST_TRIES {
            successes +=
                usize::from(join_all(self.instances.iter().map(thaw)).await.iter().all(Result::is_ok));
            if successes == 2 {
                return;
            }
            sleep(RETRY).await;
        }
    }
}

pub fn thaw_leftovers(config: &AgentConfig) {
    for marker in
        fs::read_dir(config.database.beside(MARKERS)).into_iter().flatten().flatten().map(|it| it.path())
    {
        let is_left = |file: &File| file.metadata().is_ok_and(|it| it.len() > 0) && file.try_lock().is_ok();
        if let Some(Err(error)) =
            File::open(&marker).ok().filter(is_left).map(|it| Guard { marker, seconds: 0 }.start(&it))
        {
            warn!(error = format!("{error:#}"), "cannot thaw a service");
        }
    }
}

/// Waits for the guard of an earlier freeze, which would otherwise end this one.
async fn lock(marker: &Path) -> Result<File> {
    marker.parent().map(files::create_private_dir).transpose()?;
    let file = File::options().create(true).append(true).open(marker)?;
    while file.try_lock().is_err() {
        sleep(RETRY / 10).await;
    }
    Ok(file.set_len(0).map(|()| file)?)
}

impl Service {
    /// Each with its runtime.
    pub async fn live_instances(&self) -> Result<Vec<(&dyn Runtime, Instance)>> {
        let (kinds, mut alive) = (self.status().record.runtimes.clone(), Vec::new());
        for kind in kinds {
            let runtime = &**self.shared.host.runtime(kind)?;
            let instances = runtime.list(&self.name).await?.into_iter();
            alive.extend(instances.filter(|it| it.phase.is_alive()).map(|it| (runtime, it)));
        }
        Ok(alive)
    }

    /// Nothing of the service runs, starts or is judged during `work`, and its requests wait. Returns how long it was
    /// frozen, unless nothing ran.
    pub async fn while_frozen(
        &self,
        longest: Period,
        work: impl Future<Output = Result<()>>,
    ) -> Result<Option<Duration>> {
        let config = &self.shared.host.config;
        let _stillness = self.motion.write().await;
        let alive = self.live_instances().await?;
        if alive.is_empty() {
            return work.await.map(|()| None);
        }
        let marker = config.database.beside(MARKERS).join(self.name.as_str());
        let mut locked = lock(&marker).await.context("cannot note the freeze")?;
        let noted = serde_json::to_vec(&Marker {
            node: config.agent.node_name.clone(),
            engine_socket: config.agent.engine_socket.clone(),
            processes_folder: config.database.beside("processes"),
            instances: alive.iter().map(|(_, it)| (it.runtime, it.id.to_string())).collect(),
        })?;
        locked.write_all(&noted).context("cannot note the freeze")?;
        let seconds = (longest.0 + GRACE).as_secs();
        let _guard = Guard { marker, seconds }.start(&locked)?;
        // With no proxy there are no requests.
        let hold = HoldRequest { service: self.name.to_string(), seconds: seconds as u32 };
        let _holding = self.shared.router.proxy.hold_requests(hold).await;

        let frozen = async {
            try_join_all(alive.iter().map(|(runtime, it)| runtime.freeze(&it.id)))
                .await
                .context("cannot freeze it")?;
            work.await?;
            let stayed = try_join_all(alive.iter().map(|(runtime, it)| runtime.is_frozen(&it.id))).await?;
            ensure!(stayed.iter().all(|it| *it), "something else let it run while it was frozen; try again");
            Ok(())
        };
        let (began, late) = (tokio::time::Instant::now(), |_| {
            anyhow!(
                "what had changed could not be read within its [snapshot] max_pause of {longest}; raise that, or `exclude` \
                 its busiest files and have an `exec:` method dump them"
            )
        });
        let outcome = timeout(longest.0, frozen).await.map_err(late).flatten();
        let thawed =
            Result::<()>::from_iter(join_all(alive.iter().map(|(runtime, it)| runtime.thaw(&it.id))).await);
        outcome.and(thawed.context("cannot thaw it, which is tried again"))?;
        Ok(locked.set_len(0).map(|()| Some(began.elapsed()))?)
    }
}
