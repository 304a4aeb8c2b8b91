//! Containers, through the Docker-compatible API that podman and Docker both serve.

mod adoption;
mod api;
mod exec;
mod following;
mod frames;
mod gulps;
mod images;
mod model;
mod networks;
mod seeding;
pub mod strangers;

use std::{
    convert::Infallible,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
pub(crate) use api::usual_sockets;
use api::{Api, Call, found};
use futures_util::{StreamExt, TryStreamExt};
use http::Method;
pub(crate) use images::Image;
use mcp_chassis::database::lock;
use mcp_proto::names::ServiceName;
use model::{COMPONENT, Container, Event, Identified, NETWORK, SERVICE};
use serde_json::{Value, json};
use tokio::io::AsyncRead;
use tokio_util::codec::FramedRead;

use super::{Instance, InstanceId, Launch, LogStream, Notice, Owner, Runtime, Usage};

/// Events that change what a container is doing. Podman says `remove` where Docker says `destroy`.
const TELLING_EVENTS: [&str; 8] = ["start", "die", "died", "remove", "destroy", "pause", "unpause", "rename"];

/// A pull may be silent for long. Whoever asked for it sets the real limit.
const PULL_PATIENCE: Duration = Duration::from_secs(3600);

pub struct Engine {
    api: Arc<Api>,
    /// `None`: where podman and Docker keep registry credentials.
    auth_file: Option<PathBuf>,
    owner: Owner,
    networking: tokio::sync::RwLock<()>,
    adopted: Mutex<adoption::Adopted>,
}

impl Engine {
    /// With no socket, it looks in the usual places.
    pub fn new(socket: Option<PathBuf>, owner: Owner) -> Self {
        Self {
            api: Arc::new(Api::new(socket)),
            auth_file: None,
            owner,
            networking: tokio::sync::RwLock::default(),
            adopted: Mutex::default(),
        }
    }

    pub(crate) fn with_auth_file(self, auth_file: Option<PathBuf>) -> Self {
        Self { auth_file, ..self }
    }

    fn on(&self, method: Method, id: &InstanceId, action: &str, query: &[(&str, &str)]) -> Call<'_> {
        self.api.call(method, &format!("/containers/{id}{action}"), query)
    }

    async fn container(&self, id_or_name: &str) -> Result<Option<Container>> {
        found(self.api.call(Method::GET, &format!("/containers/{id_or_name}/json"), &[]).json().await)
    }

    /// The engine refuses if a container uses it, or if it has several tags.
    pub(crate) async fn remove_image(&self, id: &str) -> Result<()> {
        found(self.api.call(Method::DELETE, &format!("/images/sha256:{id}"), &[]).done().await).map(drop)
    }

    /// `None` for another engine.
    async fn podman_version(&self) -> Result<Option<Vec<u32>>> {
        let version: Value = self.api.call(Method::GET, "/version", &[]).json().await?;
        let numbers =
            version["Version"].as_str().unwrap_or_default().split('.').map_while(|it| it.parse().ok());
        Ok((version["Components"][0]["Name"] == "Podman Engine").then(|| numbers.collect()))
    }

    fn ask_for_logs(&self, id: &InstanceId, options: &[(&str, &str)]) -> Call<'_> {
        let query = [&[("stdout", "1"), ("stderr", "1"), ("timestamps", "1")], options].concat();
        self.on(Method::GET, id, "/logs", &query).allowing(PULL_PATIENCE)
    }
}

fn log_lines(reply: impl AsyncRead + Send + 'static) -> LogStream {
    FramedRead::with_capacity(reply, frames::Frames, 64 << 10).boxed()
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
            anyhow!("the command {program:?} {cause}; check `cmd`")
        }
        None => error,
    }
}

#[tonic::async_trait]
impl Runtime for Engine {
    async fn check(&self, launch: &Launch) -> Result<()> {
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
        let _networks_stay = self.networking.read().await;
        let network = launch.spec.network.as_deref().unwrap_or("bridge");
        self.ensure_network(network).await?;
        let (attachment, mut launch) = (self.attachment(network, launch).await?, launch.clone());
        // By its tag if that is right, so that the engine's own listing shows it.
        if let (Some(image), Some(id)) = (&launch.spec.image, &launch.image_id)
            && self.image(&image.to_string()).await?.is_some_and(|tagged| tagged.id == *id)
        {
            launch.image_id = None;
        }
        let call = self.api.call(Method::POST, "/containers/create", &[("name", name)]);
        let created: Identified =
            call.with_json(&model::create_request(&launch, &attachment, &self.owner)).json().await?;
        Ok(InstanceId(created.id))
    }

    async fn start(&self, id: &InstanceId) -> Result<()> {
        self.on(Method::POST, id, "/start", &[]).done().await.map_err(explain_start)
    }

    async fn stop(&self, id: &InstanceId, patience: Duration) -> Result<()> {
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
        found(self.on(Method::DELETE, id, "", &[("force", "1")]).done().await)?;
        if let Some(network) = network {
            // One that stays is only untidy.
            let _ = self.drop_network(&network).await;
        }
        Ok(())
    }

    async fn rename(&self, id: &InstanceId, name: &str) -> Result<()> {
        self.on(Method::POST, id, "/rename", &[("name", name)]).done().await
    }

    async fn inspect(&self, id: &InstanceId) -> Result<Option<Instance>> {
        Ok(self.container(&id.0).await?.and_then(|container| self.instance(container)))
    }

    async fn list(&self, service: &ServiceName) -> Result<Vec<Instance>> {
        let mut labels = self.owner.labels();
        labels.insert(SERVICE.into(), service.to_string());
        let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let query = [("all", "1"), ("filters", &json!({ "label": labels }).to_string())];
        let listed: Vec<Identified> = self.api.call(Method::GET, "/containers/json", &query).json().await?;
        let adopted = Vec::from_iter(
            lock(&self.adopted).iter().filter(|(_, (owner, _))| owner == service).map(|(id, _)| id.clone()),
        );
        let mut instances = Vec::new();
        for id in listed.into_iter().map(|container| container.id).chain(adopted) {
            instances.extend(self.inspect(&InstanceId(id)).await?);
        }
        Ok(instances)
    }

    async fn usage(&self, id: &InstanceId) -> Result<Usage> {
        let query = [("stream", "false"), ("one-shot", "true")];
        let stats: Value = self.on(Method::GET, id, "/stats", &query).json().await?;
        let figure = |path| stats.pointer(path).and_then(Value::as_u64);
        let cache = figure("/memory_stats/stats/inactive_file").unwrap_or_default();
        Ok(Usage {
            cpu: Duration::from_nanos(figure("/cpu_stats/cpu_usage/total_usage").context("no CPU figure")?),
            memory_bytes: figure("/memory_stats/usage").context("no memory figure")?.saturating_sub(cache),
        })
    }

    async fn logs(&self, id: &InstanceId, since: i64, follow: bool) -> Result<LogStream> {
        let run = if follow { following::Run::of(&self.api, id).await? } else { None };
        let call = self.ask_for_logs(
            id,
            &[("since", &since.max(0).to_string()), ("follow", &run.is_some().to_string())],
        );
        Ok(match run {
            Some(run) => run.guard(log_lines(call.reader_in_gulps().await?)),
            None => log_lines(call.reader().await?),
        })
    }

    /// Podman 4.3 garbles the text of a tail that crosses a partial line, so only its time is used.
    async fn tail_start(&self, id: &InstanceId, lines: u32) -> Result<i64> {
        let tail = (u64::from(lines) + 1).to_string();
        let reply = self.ask_for_logs(id, &[("tail", &tail)]).reader().await?;
        let first = log_lines(reply).try_next().await?.unwrap_or_default();
        Ok(first.first().map_or(0, |line| line.unix_nanos / 1_000_000_000))
    }

    async fn exec(&self, id: &InstanceId, command: super::Command) -> Result<super::Session> {
        exec::start(&self.api, id, command).await
    }

    async fn networks(&self) -> Result<Vec<ipnet::IpNet>> {
        let networks: Vec<Value> = self.api.call(Method::GET, "/networks", &[]).json().await?;
        // Other drivers share a network with machines that are not this node's containers.
        let bridges = networks.iter().filter(|network| network["Driver"] == "bridge");
        let ranges = bridges.filter_map(|network| network["IPAM"]["Config"].as_array()).flatten();
        Ok(ranges.filter_map(|range| range["Subnet"].as_str()?.parse().ok()).collect())
    }

    async fn watch(&self, notify: &(dyn Fn(Notice) + Sync)) -> Result<Infallible> {
        let query = [("filters", r#"{"type":["container"]}"#)];
        let mut events = self.api.call(Method::GET, "/events", &query).json_lines::<Event>().await?;
        notify(Notice::Watching);
        while let Some(Event { action, actor }) = events.try_next().await? {
            let labels = self.labels_of(&actor.id, actor.attributes);
            if TELLING_EVENTS.contains(&action.as_str())
                && self.owner.owns(&labels)
                && let Some(Ok(service)) = labels.get(SERVICE).map(|service| service.parse())
            {
                notify(Notice::Changed(service));
            }
        }
        bail!("the container engine hung up")
    }
}
