//! Host processes. Each runs under a small supervisor of its own, so that it outlives the agent and
//! still has a log and an exit status.

mod exec;
mod folder;
mod log;
mod supervisor;

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    env, fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use exec::Ending;
pub(crate) use exec::attach;
use folder::{Folder, Recipe, Run};
use jiff::Timestamp;
use mcp_proto::{
    files,
    names::ServiceName,
    pid::{ProcessId, ProcessStat},
    spec::RuntimeKind,
    text,
    v1::TerminalSize,
};
use rustix::process::Signal;
pub(crate) use supervisor::supervise;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    sync::broadcast,
    time::timeout,
};

use super::{
    Exit, Instance, InstanceId, Launch, Notice, Phase, Runtime, Usage,
    pidfd::ended,
    signals::Family,
    tail::{Cursor, LogTail},
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Only a process stuck in the kernel outlives SIGKILL by this long.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

pub struct Processes {
    root: PathBuf,
    /// The `mcp-agent` program.
    supervisor: PathBuf,
    changed: broadcast::Sender<ServiceName>,
}

fn children(folder: &Path) -> Result<Vec<String>> {
    match fs::read_dir(folder) {
        Ok(entries) => {
            Ok(entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", folder.display())),
    }
}

/// Only what any program expects is passed on: the rest of the agent's environment is its own.
fn environment(launch: &Launch) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::from_iter(launch.spec.env.clone());
    for name in ["PATH", "HOME", "USER", "LANG", "TZ"] {
        if let Ok(value) = env::var(name) {
            variables.entry(name.into()).or_insert(value);
        }
    }
    variables.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
    variables
}

fn recipe(launch: &Launch, name: &str) -> Recipe {
    Recipe {
        name: name.to_owned(),
        service: launch.service.clone(),
        component: launch.spec.name.clone(),
        fingerprint: launch.fingerprint.clone(),
        cmd: launch.spec.cmd.clone(),
        env: environment(launch),
        workdir: launch.data_folder.clone(),
        purpose: launch.purpose,
    }
}

/// Of a one-off whose agent died. While a group has members, no process gets its number.
fn end_leftovers(folder: &Folder) {
    let Ok(Some(Run { supervisor, leader, .. })) = folder.run() else { return };
    if supervisor == leader
        && leader.is_of_this_boot()
        && ProcessId::of(leader.pid).is_none_or(|it| it == leader)
    {
        supervisor::signal_group(leader.pid, Signal::KILL);
    }
}

impl Processes {
    pub fn new(root: PathBuf, supervisor: PathBuf) -> Self {
        Self { root, supervisor, changed: broadcast::channel(1024).0 }
    }

    fn folder(&self, id: &InstanceId) -> Folder {
        Folder(self.root.join(&id.0))
    }

    fn ids(&self, service: &str) -> Result<Vec<InstanceId>> {
        let names = children(&self.root.join(service))?;
        Ok(names.iter().map(|name| InstanceId(format!("{service}/{name}"))).collect())
    }

    fn report_end(&self, service: ServiceName, run: Run) {
        let changed = self.changed.clone();
        tokio::spawn(async move {
            ended(&run.supervisor).await;
            let _ = changed.send(service);
        });
    }
}

#[tonic::async_trait]
impl Runtime for Processes {
    async fn check(&self, launch: &Launch) -> Result<()> {
        let program = launch.spec.cmd.first().context("a process needs a `cmd`")?;
        let candidates: BTreeSet<PathBuf> = if program.contains('/') {
            [launch.data_folder.join(program)].into()
        } else {
            env::split_paths(&environment(launch)["PATH"]).map(|folder| folder.join(program)).collect()
        };
        let runs = |file: fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
        ensure!(
            candidates.iter().any(|path| path.metadata().is_ok_and(runs)),
            "the command {:?} is not an executable file on the node; check `cmd`",
            text::program(program)
        );
        Ok(())
    }

    async fn create(&self, launch: &Launch, name: &str) -> Result<InstanceId> {
        let id = InstanceId(format!("{}/{}.{:08x}", launch.service, launch.spec.name, fastrand::u32(..)));
        let folder = self.folder(&id);
        files::create_private_dir(&folder.0)?;
        folder.write_recipe(&recipe(launch, name))?;
        Ok(id)
    }

    async fn start(&self, id: &InstanceId) -> Result<()> {
        let folder = self.folder(id);
        if self.inspect(id).await?.context("the process's folder is gone")?.phase.is_alive() {
            return Ok(());
        }
        let mut supervisor = Command::new(&self.supervisor)
            .arg0("mcp-agent")
            .arg("supervise")
            .arg(&folder.0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start a supervisor")?;
        let said = BufReader::new(supervisor.stdout.take().context("no pipe")?).lines().next_line().await?;
        tokio::spawn(async move { supervisor.wait().await });
        match said.as_deref() {
            Some(supervisor::STARTED) => {}
            Some(error) => bail!("{error}"),
            None => bail!("the supervisor ended before it started the process"),
        }
        let (recipe, run) = folder.recipe()?.zip(folder.run()?).context("the process's folder is gone")?;
        self.report_end(recipe.service, run);
        Ok(())
    }

    async fn stop(&self, id: &InstanceId, patience: Duration) -> Result<()> {
        let folder = self.folder(id);
        let Some(run) = folder.run()?.filter(|run| run.supervisor.is_alive()) else { return Ok(()) };
        // Without the mark the group gets less time to end, which is no reason not to stop it.
        let _ = fs::write(folder.stop_mark(), "");
        for (signal, wait) in [(Signal::TERM, patience), (Signal::KILL, KILL_PATIENCE)] {
            supervisor::signal_group(run.leader.pid, signal);
            if timeout(wait, ended(&run.supervisor)).await.is_ok() {
                return Ok(());
            }
        }
        bail!("process {} does not end, even when killed", run.leader.pid)
    }

    async fn remove(&self, id: &InstanceId) -> Result<()> {
        self.stop(id, Duration::ZERO).await?;
        end_leftovers(&self.folder(id));
        let folder = self.folder(id).0;
        if folder.exists() {
            fs::remove_dir_all(&folder).with_context(|| format!("cannot remove {}", folder.display()))?;
        }
        // This succeeds only for the service's last instance.
        let _ = folder.parent().map(fs::remove_dir);
        Ok(())
    }

    async fn freeze(&self, id: &InstanceId) -> Result<()> {
        let Some(leader) = self.pid(id).await? else { return Ok(()) };
        Family::Group(leader).freeze().await
    }

    async fn is_frozen(&self, id: &InstanceId) -> Result<bool> {
        Ok(self.pid(id).await?.is_none_or(|leader| Family::Group(leader).is_frozen()))
    }

    async fn thaw(&self, id: &InstanceId) -> Result<()> {
        self.pid(id).await?.map_or(Ok(()), |leader| Family::Group(leader).thaw())
    }

    async fn pid(&self, id: &InstanceId) -> Result<Option<u32>> {
        Ok(self.folder(id).run()?.filter(|run| run.supervisor.is_alive()).map(|run| run.leader.pid))
    }

    async fn rename(&self, id: &InstanceId, name: &str) -> Result<()> {
        let folder = self.folder(id);
        let recipe = folder.recipe()?.context("the process's folder is gone")?;
        folder.write_recipe(&Recipe { name: name.to_owned(), ..recipe })
    }

    async fn inspect(&self, id: &InstanceId) -> Result<Option<Instance>> {
        let folder = self.folder(id);
        let Some(recipe) = folder.recipe()? else { return Ok(None) };
        let phase = match folder.run()? {
            None => Phase::Created,
            Some(run) if run.supervisor.is_alive() => Phase::Running { since: run.started_at },
            Some(run) => {
                // Left by a supervisor that was killed, it would run unlogged beside its replacement.
                if run.leader.is_alive() {
                    supervisor::signal_group(run.leader.pid, Signal::KILL);
                }
                Phase::Exited(
                    folder.run()?.and_then(|last| last.exit_code).map_or(Exit::Unseen, Exit::Status),
                )
            }
        };
        let Recipe { name, component, fingerprint, purpose, .. } = recipe;
        let ended_at = folder.run_changed_at().filter(|_| matches!(phase, Phase::Exited(Exit::Status(_))));
        let (id, runtime) = (id.clone(), RuntimeKind::Process);
        Ok(Some(Instance {
            id,
            runtime,
            name,
            component,
            fingerprint,
            image_id: String::new(),
            purpose,
            phase,
            ended_at,
        }))
    }

    async fn list(&self, service: &ServiceName) -> Result<Vec<Instance>> {
        let mut instances = Vec::new();
        for id in self.ids(service.as_str())? {
            instances.extend(self.inspect(&id).await?);
        }
        Ok(instances)
    }

    async fn usage(&self, ids: &[InstanceId]) -> BTreeMap<InstanceId, Usage> {
        let mut groups = BTreeMap::<u32, Usage>::new();
        let pids = children(Path::new("/proc")).into_iter().flatten().filter_map(|name| name.parse().ok());
        for stat in pids.filter_map(ProcessStat::of) {
            *groups.entry(stat.group).or_default() += Usage::from(stat);
        }
        let of_group = |id: &InstanceId| groups.get(&self.folder(id).run().ok()??.leader.pid).copied();
        ids.iter().filter_map(|id| Some((id.clone(), of_group(id)?))).collect()
    }

    async fn log(&self, id: &InstanceId, after: Cursor) -> Result<Box<dyn LogTail>> {
        Ok(Box::new(log::tail(&self.folder(id), after)?))
    }

    async fn exec(&self, id: &InstanceId, command: super::Command) -> Result<super::Session> {
        exec::start(
            &self.supervisor,
            &self.folder(id).recipe()?.context("the process's folder is gone")?,
            command,
            Ending::HangUp,
        )
        .map(|(session, _)| session)
    }

    async fn run(&self, launch: &Launch, terminal: Option<TerminalSize>) -> Result<super::Session> {
        let command = super::Command { cmd: launch.spec.cmd.clone(), terminal, term: None };
        let folder = self.folder(&self.create(launch, &launch.name).await?);
        let (session, leader) =
            exec::start(&self.supervisor, &recipe(launch, &launch.name), command, Ending::KillAll)?;
        // It has no supervisor. With this record a snapshot freezes it, and the next agent finds it.
        if let Some(leader) = leader.and_then(ProcessId::of) {
            let run =
                Run { supervisor: leader.clone(), leader, started_at: Timestamp::now(), exit_code: None };
            folder.write_run(&run)?;
            self.report_end(launch.service.clone(), run);
        }
        Ok(session)
    }

    async fn networks(&self) -> Result<Vec<ipnet::IpNet>> {
        Ok(Vec::new())
    }

    async fn watch(&self, notify: &(dyn Fn(Notice) + Sync)) -> Result<Infallible> {
        let mut changed = self.changed.subscribe();
        for service in children(&self.root)? {
            for id in self.ids(&service)? {
                if let Ok(Some(run)) = self.folder(&id).run() {
                    self.report_end(service.parse()?, run);
                }
            }
        }
        notify(Notice::Watching);
        loop {
            notify(changed.recv().await.map_or(Notice::Watching, Notice::Changed));
        }
    }
}
