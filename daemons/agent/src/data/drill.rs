//! Running a copy of a service on a restored folder, where it can reach nothing and nothing can reach it.
//!
//! Its containers share one network, which has only a loopback, and go by another node's name, so that nothing else
//! here takes them for the service's.

use std::{
    fs,
    io::ErrorKind,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mcp_proto::{
    files,
    internal::DrillResult,
    spec::{ComponentSpec, ExtraHost, NetworkName, RuntimeKind, Volume, digest},
};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Folder;
use crate::{
    host::engine_of,
    machine::mounts::MadeFolders,
    node::namespace::Inside,
    runtime::{InstanceId, Launch, Owner, Phase, Runtime, engine::Engine, tail::last_lines},
    service::{
        health::{Check, probe::Question},
        launch,
        redaction::without_secrets,
    },
    store::ServiceRecord,
};

/// Has a file for each service that may have a drill's containers.
pub const MARKERS: &str = "drills";
/// A database that can't use its files ends within this.
const MUST_STAY_UP: Duration = Duration::from_secs(3);
const ASK_EVERY: Duration = Duration::from_millis(250);

struct Drill<'a> {
    folder: &'a Folder,
    engine: Engine,
    record: ServiceRecord,
    restored: &'a Path,
    started: Vec<(ComponentSpec, InstanceId)>,
    last_lines: Vec<String>,
}

/// The engine would follow a link out of the restored folder.
fn without_links(top: &Path, within: &Path) -> Result<PathBuf> {
    for part in within.ancestors().map(|part| top.join(part)) {
        match part.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => ensure!(
                !found?.is_symlink(),
                "the snapshot has a link where the volume {} is",
                within.display()
            ),
        }
    }
    MadeFolders::default().ensure(&top.join(within)).map(|()| top.join(within))
}

impl Drill<'_> {
    /// What is outside the data folder can only be read, and a socket there is left out.
    fn volume(&self, mut volume: Volume) -> Result<Option<Volume>> {
        if let Ok(within) = volume.host.strip_prefix(&self.folder.layout.contents) {
            return Ok(Some(Volume { host: without_links(self.restored, within)?, ..volume }));
        }
        volume.options.retain(|option| !["rw", "ro", "U"].contains(&option.as_str()));
        volume.options.push("ro".into());
        Ok(Some(volume).filter(|it| it.host.is_dir() || it.host.is_file()))
    }

    fn plan(&self, spec: &ComponentSpec, names: &[NetworkName]) -> Result<Launch> {
        let mut launch = launch::plan(&self.folder.node.host, &self.record, spec)?;
        let volumes = std::mem::take(&mut launch.spec.volumes).into_iter().map(|volume| self.volume(volume));
        launch.spec.volumes = volumes.filter_map(Result::transpose).collect::<Result<_>>()?;
        (launch.spec.ports, launch.spec.devices, launch.spec.sysctls) = Default::default();
        (launch.name, launch.name_servers, launch.host_number) =
            (format!("{}.drill", launch.name), Vec::new(), None);
        launch.spec.network =
            Some(self.started.first().map_or("none".into(), |(_, first)| format!("container:{first}")));
        let on_loopback =
            |name: &NetworkName| ExtraHost { name: name.clone(), address: Some(Ipv4Addr::LOCALHOST.into()) };
        let container = Arc::make_mut(&mut launch.spec.container);
        container.extra_hosts = names.iter().filter(|_| self.started.is_empty()).map(on_loopback).collect();
        // With those it could leave its isolation.
        container.privileged = false;
        Ok(launch)
    }

    async fn check_running(&mut self) -> Result<()> {
        for (spec, id) in &self.started {
            let phase = self.engine.inspect(id).await?.map(|it| it.phase);
            if !phase.is_some_and(Phase::is_alive) {
                self.last_lines = last_lines(&self.engine, id, 10).await;
                bail!(
                    "{} {}",
                    spec.name,
                    if let Some(Phase::Exited(exit)) = phase { exit.to_string() } else { "is gone".into() }
                );
            }
        }
        Ok(())
    }

    async fn ask(&self, question: &Question, id: &InstanceId) -> Result<()> {
        if let Question::Exec(_) = question {
            return question.ask(&self.engine, id).await.map_err(anyhow::Error::msg);
        }
        let pid = self.engine.pid(id).await?.context("its network can't be reached from the agent")?;
        Inside::Ask { question: serde_json::to_string(question)? }.run(pid).await
    }

    async fn until_healthy(&mut self, spec: &ComponentSpec, id: &InstanceId) -> Result<()> {
        // From inside, it is asked at its own ports.
        let mut record = self.record.component(&spec.name).clone();
        record.ports.extend(
            spec.backends().into_iter().filter_map(|(key, it)| Some((key, it.container_port?.into()))),
        );
        let (check, began) = (Check::of(spec, &record), Instant::now());
        let (within, patience) = (check.start_within(), check.timeout());
        for question in check.questions() {
            let silent = |_| anyhow!("{question} gave no answer within {patience}");
            while let Err(why) =
                timeout(patience.0 + ASK_EVERY, self.ask(question, id)).await.map_err(silent).flatten()
            {
                self.check_running().await?;
                if began.elapsed() >= within.0 {
                    self.last_lines = last_lines(&self.engine, id, 10).await;
                    bail!("{} is not healthy after {within}: {why}", spec.name);
                }
                sleep(ASK_EVERY).await;
            }
        }
        Ok(())
    }

    async fn run(&mut self) -> Result<()> {
        let service = self.record.assignment.spec.clone().context("it is not deployed here")?;
        ensure!(
            !service.runtimes().contains(&RuntimeKind::Process),
            "a host process can't be isolated, so it can't be drilled"
        );
        let mut wanted = Vec::from_iter(service.start_order());
        wanted.retain(|spec| {
            spec.schedule.is_none()
                && !service.is_job(spec)
                && self.record.component(&spec.name).finished != Some(0)
        });
        ensure!(!wanted.is_empty(), "it has no component that stays up");
        let owner = &self.folder.node.host.owner;
        let names_of = |it: &&ComponentSpec| {
            let own = [it.name.to_string(), owner.instance_name(&service.name, &it.name)]
                .into_iter()
                .flat_map(|it| it.parse());
            Vec::from_iter(own.chain(it.container.hostname.clone()).chain(it.container.aliases.clone()))
        };
        let names = Vec::from_iter(wanted.iter().flat_map(names_of));
        for spec in wanted {
            let launch = self.plan(spec, &names)?;
            let id = self.engine.create(&launch, &launch.name).await?;
            self.engine.prepare_start(&id, &launch).await?;
            self.engine.start(&id).await.with_context(|| format!("cannot start {}", spec.name))?;
            self.started.push((spec.clone(), id.clone()));
            self.until_healthy(spec, &id).await?;
        }
        sleep(MUST_STAY_UP).await;
        self.check_running().await
    }
}

impl Folder {
    fn drill_engine(&self) -> Result<Engine> {
        let host = &self.node.host;
        let node = format!("drill-{}", digest(host.owner.node.as_str().as_bytes())).parse()?;
        Ok(engine_of(&host.config, &Owner { node, ..host.owner.clone() }))
    }

    fn drill_marker(&self) -> PathBuf {
        self.node.host.config.database.beside(MARKERS).join(self.name.as_str())
    }

    /// The container whose network the others share can only go last.
    pub(super) async fn clear_drill(&self) -> Result<()> {
        let engine = self.drill_engine()?;
        for instance in engine.list(&self.name).await? {
            let _ = engine.remove(&instance.id).await;
        }
        for instance in engine.list(&self.name).await? {
            engine.remove(&instance.id).await.context("cannot remove a drill's container")?;
        }
        let _ = fs::remove_file(self.drill_marker());
        Ok(())
    }

    pub(super) async fn drill(&self, restored: &Path, given_up: CancellationToken) -> Result<DrillResult> {
        let record = self.service().context("it is not deployed here")?.status().record.clone();
        self.clear_drill().await?;
        self.drill_marker().parent().map(files::create_private_dir).transpose()?;
        fs::write(self.drill_marker(), "")?;
        let mut drill = Drill {
            folder: self,
            engine: self.drill_engine()?,
            record,
            restored,
            started: Vec::new(),
            last_lines: Vec::new(),
        };
        let outcome = given_up.run_until_cancelled(drill.run()).await.context("the master gave up").flatten();
        self.clear_drill().await?;
        let redact = |text| without_secrets(text, &drill.record);
        Ok(DrillResult {
            healthy: drill.started.iter().map(|(spec, _)| spec.name.to_string()).collect(),
            error: outcome.err().map(|error| redact(format!("{error:#}"))).unwrap_or_default(),
            last_lines: drill.last_lines.iter().cloned().map(redact).collect(),
        })
    }
}
