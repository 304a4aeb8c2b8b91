//! Containers, through the Docker-compatible API that podman and Docker both serve.

mod adoption;
mod api;
mod batched_reads;
mod cgroup;
mod creation;
mod exec;
mod follow_log;
mod frames;
mod images;
mod log;
mod model;
mod networks;
mod one_off;
mod seeding;
mod subnets;
mod tracker;
mod ulimits;
pub mod unmanaged;
mod users;
mod watching;

use std::{
    collections::BTreeMap,
    convert::Infallible,
    net::IpAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
pub(crate) use api::usual_sockets;
use api::{Api, Call, found};
use http::Method;
pub(crate) use images::Image;
use mcp_chassis::database::lock;
use mcp_proto::{names::ServiceName, spec::Health, v1::TerminalSize};
use model::{COMPONENT, Container, Identified, NETWORK, SERVICE};
use serde_json::{Value, json};
pub(crate) use subnets::Pool;
use tokio::sync::Notify;
use tracker::Tracker;

use super::{
    Instance, InstanceId, Launch, Notice, Owner, Phase, Runtime, Usage,
    signals::Family,
    tail::{Cursor, LogTail},
};

/// A pull may be silent for long. Whoever asked for it sets the real limit.
const PULL_PATIENCE: Duration = Duration::from_secs(3600);

pub struct Engine {
    api: Arc<Api>,
    /// `None`: where podman and Docker keep registry credentials.
    auth_file: Option<PathBuf>,
    owner: Owner,
    pool: Pool,
    networking: tokio::sync::RwLock<()>,
    creating_network: tokio::sync::Mutex<()>,
    /// A bridge may have come or gone, or the namespace that holds them.
    pub(crate) rewired: Notify,
    adopted: Mutex<adoption::Adopted>,
    tracker: Tracker,
    image_checks: Mutex<BTreeMap<String, Option<Health>>>,
    podman_info: Mutex<Option<networks::PodmanInfo>>,
}

/// A running container that was told where to ask for names.
pub(crate) struct Resident {
    pub pid: u32,
    pub name_server: IpAddr,
}

impl Engine {
    /// With no socket, it looks in the usual places.
    pub fn new(socket: Option<PathBuf>, owner: Owner) -> Self {
        Self {
            api: Arc::new(Api::new(socket)),
            auth_file: None,
            owner,
            pool: Pool::default(),
            networking: tokio::sync::RwLock::default(),
            creating_network: tokio::sync::Mutex::default(),
            rewired: Notify::new(),
            adopted: Mutex::default(),
            tracker: Tracker::new(),
            image_checks: Mutex::default(),
            podman_info: Mutex::default(),
        }
    }

    pub(crate) fn with_settings(self, auth_file: Option<PathBuf>, pool: Pool) -> Self {
        Self { auth_file, pool, ..self }
    }

    fn on(&self, method: Method, id: &InstanceId, action: &str, query: &[(&str, &str)]) -> Call<'_> {
        self.api.call(method, &format!("/containers/{id}{action}"), query)
    }

    async fn container(&self, id_or_name: &str) -> Result<Option<Container>> {
        let path = format!("/containers/{id_or_name}/json");
        match found(self.api.call(Method::GET, &path, &[]).json().await) {
            // Podman fails if the process ends just as it reads its cgroup.
            Err(error) if error.is::<api::Refusal>() => {
                found(self.api.call(Method::GET, &path, &[]).json().await)
            }
            answer => answer,
        }
    }

    async fn labelled(&self, labels: model::Labels, also_stopped: bool) -> Result<Vec<InstanceId>> {
        let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let query =
            [("all", &*also_stopped.to_string()), ("filters", &json!({ "label": labels }).to_string())];
        let listed: Vec<Identified> = self.api.call(Method::GET, "/containers/json", &query).json().await?;
        Ok(listed.into_iter().map(|container| InstanceId(container.id)).collect())
    }

    /// Those of this node, other than adopted ones.
    pub(crate) async fn running(&self) -> Result<Vec<InstanceId>> {
        self.labelled(self.owner.labels(), false).await
    }

    /// `None` also if its process can't be seen from here.
    pub(crate) async fn resident(&self, id: &InstanceId) -> Result<Option<Resident>> {
        let is_adopted = lock(&self.adopted).contains_key(&id.0);
        let container = self.container(&id.0).await?.filter(|it| matches!(it.phase(), Phase::Running { .. }));
        let container = container.filter(|it| !is_adopted && cgroup::Cgroup::of(it.pid(), id).is_some());
        Ok(container.and_then(|it| Some(Resident { pid: it.pid(), name_server: it.name_server()? })))
    }

    async fn family(&self, id: &InstanceId) -> Result<Option<Family>> {
        Ok(self.pid(id).await?.and_then(Family::namespace_of))
    }

    async fn stats(&self, id: &InstanceId) -> Option<Usage> {
        let query = [("stream", "false"), ("one-shot", "true")];
        let stats: Value = self.on(Method::GET, id, "/stats", &query).json().await.ok()?;
        let figure = |path| stats.pointer(path).and_then(Value::as_u64);
        let cache = figure("/memory_stats/stats/inactive_file").unwrap_or_default();
        Some(Usage {
            cpu: Duration::from_nanos(figure("/cpu_stats/cpu_usage/total_usage")?),
            memory_bytes: figure("/memory_stats/usage")?.saturating_sub(cache),
        })
    }
}

/// Puts the cause and the fix in place of the engine's layers of wording, where we know them.
fn explain_start(error: anyhow::Error) -> anyhow::Error {
    let said = error.to_string();
    if said.contains("address already in use") || said.contains("port is already allocated") {
        let address = said
            .split(' ')
            .map(|word| word.trim_end_matches(':'))
            .find(|word| word.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()));
        let port = address
            .map_or("a published port".into(), |address| format!("port {}", address.trim_start_matches(':')));
        return anyhow!("{port} is already in use; free it, or change `ports`");
    }
    match said.split_once("exec: \"").and_then(|(_, rest)| rest.split_once("\": ")) {
        Some((program, cause)) => {
            let cause =
                if cause.contains("permission denied") { "is not executable" } else { "is not in the image" };
            anyhow!("the command {:?} {cause}; check `cmd`", mcp_proto::text::program(program))
        }
        None => error,
    }
}

#[tonic::async_trait]
impl Runtime for Engine {
    async fn check(&self, launch: &Launch) -> Result<()> {
        self.check_ports(launch).await?;
        let Some(holder) = self.container(&launch.name).await? else { return Ok(()) };
        let labels = self.labels_of(holder.id(), holder.labels());
        let label = |key| labels.get(key).map_or("", String::as_str);
        let name = &launch.name;
        ensure!(
            self.owner.owns(&labels),
            "the name {name} is taken by a container that MCP does not manage; remove or rename that container"
        );
        ensure!(
            label(SERVICE) == launch.service.as_str(),
            "the container name {name} is taken by {}/{}; rename the service or the component",
            label(SERVICE),
            label(COMPONENT)
        );
        Ok(())
    }

    async fn create(&self, launch: &Launch, name: &str) -> Result<InstanceId> {
        self.create_with(launch, name, Value::Null).await
    }

    async fn prepare_start(&self, id: &InstanceId, launch: &Launch) -> Result<()> {
        self.set_dropped_ulimits(id, &launch.spec.container.ulimits).await
    }

    async fn start(&self, id: &InstanceId) -> Result<()> {
        self.tracker.expect(id);
        let started = self.on(Method::POST, id, "/start", &[]).done().await;
        self.rewired.notify_one();
        started.map_err(explain_start)
    }

    async fn stop(&self, id: &InstanceId, patience: Duration) -> Result<()> {
        self.tracker.forget(id);
        let seconds = patience.as_millis().div_ceil(1000).to_string();
        let stop = async || {
            found(self.on(Method::POST, id, "/stop", &[("t", &seconds)]).allowing(patience).done().await)
        };
        match stop().await {
            // Podman won't stop a paused container.
            Err(_) if self.on(Method::POST, id, "/unpause", &[]).done().await.is_ok() => {
                stop().await.map(drop)
            }
            outcome => outcome.map(drop),
        }
    }

    async fn remove(&self, id: &InstanceId) -> Result<()> {
        // A forced removal would wait out the container's stop timeout.
        self.stop(id, Duration::ZERO).await?;
        let network = self.container(&id.0).await?.and_then(|container| container.labels().remove(NETWORK));
        // An unmapped VOLUME goes with its container, unless that was someone else's first.
        let with_volumes = (!lock(&self.adopted).contains_key(&id.0)).to_string();
        found(self.on(Method::DELETE, id, "", &[("force", "1"), ("v", &with_volumes)]).done().await)?;
        if let Some(network) = network {
            // One that stays is only untidy.
            let _ = self.drop_network(&network).await;
        }
        Ok(())
    }

    async fn freeze(&self, id: &InstanceId) -> Result<()> {
        let Err(refusal) = self.on(Method::POST, id, "/pause", &[]).done().await else { return Ok(()) };
        if self.is_frozen(id).await? {
            return Ok(());
        }
        // A rootless engine can pause nothing under the first version of control groups.
        self.family(id).await?.ok_or(refusal)?.freeze().await
    }

    async fn is_frozen(&self, id: &InstanceId) -> Result<bool> {
        let is_running =
            self.container(&id.0).await?.is_some_and(|it| matches!(it.phase(), Phase::Running { .. }));
        Ok(!is_running || self.family(id).await?.is_some_and(|family| family.is_frozen()))
    }

    async fn thaw(&self, id: &InstanceId) -> Result<()> {
        if self.container(&id.0).await?.is_some_and(|it| it.phase() == Phase::Paused) {
            return self.on(Method::POST, id, "/unpause", &[]).done().await;
        }
        self.family(id).await?.map_or(Ok(()), |family| family.thaw())
    }

    async fn pid(&self, id: &InstanceId) -> Result<Option<u32>> {
        // The engine's numbers may be those of another namespace, or another machine.
        let is_its = |pid: &u32| {
            std::fs::read_to_string(format!("/proc/{pid}/mountinfo")).is_ok_and(|it| it.contains(&id.0))
        };
        Ok(self.container(&id.0).await?.map(|it| it.pid()).filter(is_its))
    }

    async fn rename(&self, id: &InstanceId, name: &str) -> Result<()> {
        self.on(Method::POST, id, "/rename", &[("name", name)]).done().await
    }

    async fn inspect(&self, id: &InstanceId) -> Result<Option<Instance>> {
        let Some(mut container) = self.container(&id.0).await? else {
            self.tracker.forget(id);
            return Ok(None);
        };
        let Some(service) = self.service_of(container.id(), container.labels()) else { return Ok(None) };
        match container.phase() {
            Phase::Running { since } => self.tracker.follow(id, service, container.pid(), since),
            Phase::Exited(_) if self.tracker.conclude(id) => container.note_oom_kill(),
            Phase::Created | Phase::Paused | Phase::Exited(_) => {}
        }
        let labels = self.labels_of(container.id(), container.labels());
        Ok(container.into_instance(labels))
    }

    async fn list(&self, service: &ServiceName) -> Result<Vec<Instance>> {
        let mut labels = self.owner.labels();
        labels.insert(SERVICE.into(), service.to_string());
        let listed = self.labelled(labels, true).await?;
        let adopted = Vec::from_iter(
            lock(&self.adopted).iter().filter(|(_, (owner, _))| owner == service).map(|(id, _)| id.clone()),
        );
        let mut instances = Vec::new();
        for id in listed.into_iter().chain(adopted.into_iter().map(InstanceId)) {
            instances.extend(self.inspect(&id).await?);
        }
        Ok(instances)
    }

    async fn usage(&self, ids: &[InstanceId]) -> BTreeMap<InstanceId, Usage> {
        let mut usages = self.tracker.usage(ids);
        for id in ids {
            if !usages.contains_key(id) {
                usages.extend(self.stats(id).await.map(|usage| (id.clone(), usage)));
            }
        }
        usages
    }

    async fn log(&self, id: &InstanceId, after: Cursor) -> Result<Box<dyn LogTail>> {
        let container =
            self.container(&id.0).await?.ok_or_else(|| anyhow!("the container has been removed"))?;
        log::tail(&self.api, id, container.log_path, after).await
    }

    async fn exec(&self, id: &InstanceId, command: super::Command) -> Result<super::Session> {
        exec::start(&self.api, id, command).await
    }

    async fn run(&self, launch: &Launch, terminal: Option<TerminalSize>) -> Result<super::Session> {
        self.run_attached(launch, terminal).await
    }

    async fn networks(&self) -> Result<Vec<ipnet::IpNet>> {
        let networks = self.all_networks(self.api.ping().await?).await?.into_iter();
        // Other drivers share a network with machines that are not this node's containers.
        Ok(networks.filter(|it| it.is_bridge).flat_map(|it| it.subnets).map(|it| it.subnet).collect())
    }

    async fn watch(&self, notify: &(dyn Fn(Notice) + Sync)) -> Result<Infallible> {
        lock(&self.podman_info).take();
        self.keep_watch(notify).await
    }
}
