//! The parts of the Engine API's documents that we read and write.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use mcp_proto::{
    names::or_empty,
    size::Size,
    spec::{Device, Probe, RuntimeKind},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    api::Product,
    networks::{Attachment, is_user_defined},
};
use crate::runtime::{Exit, Instance, InstanceId, Launch, Owner, Phase};

pub const NETWORK: &str = "mcp.network";
pub const FLEET: &str = "mcp.fleet";
const NODE: &str = "mcp.node";
pub const SERVICE: &str = "mcp.service";
pub const COMPONENT: &str = "mcp.component";
pub const FINGERPRINT: &str = "mcp.fingerprint";

/// A short run may be recorded as ended before it is recorded as started.
const SKEW: Duration = Duration::from_secs(60);

pub type Labels = BTreeMap<String, String>;

impl Owner {
    pub(super) fn labels(&self) -> Labels {
        let fleet = self.fleet.as_ref().map_or("default", |fleet| fleet.as_str());
        Labels::from([(FLEET.into(), fleet.into()), (NODE.into(), self.node.to_string())])
    }

    pub(super) fn owns(&self, labels: &Labels) -> bool {
        self.labels().iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Identified {
    pub id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Container {
    id: String,
    name: String,
    image: String,
    state: State,
    config: Config,
    #[serde(default)]
    host_config: HostConfig,
    pub log_path: Option<PathBuf>,
}

/// A row of the list of containers.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Listed {
    pub id: String,
    pub names: Option<Vec<String>>,
    pub image: String,
    #[serde(rename = "ImageID")]
    pub image_id: String,
    pub state: String,
    pub labels: Option<Labels>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct HostConfig {
    memory: u64,
    dns: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct State {
    status: String,
    pid: u32,
    exit_code: i32,
    #[serde(rename = "OOMKilled")]
    oom_killed: bool,
    started_at: String,
    finished_at: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    labels: Option<Labels>,
    #[serde(default)]
    user: String,
}

/// Engines disagree on whether an image's id starts with its algorithm.
pub fn bare_id(id: &str) -> String {
    id.trim_start_matches("sha256:").to_owned()
}

impl Container {
    pub fn labels(&self) -> Labels {
        self.config.labels.clone().unwrap_or_default()
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn image_id(&self) -> String {
        bare_id(&self.image)
    }

    pub fn finished_at(&self) -> Option<Timestamp> {
        self.state.finished_at.parse().ok()
    }

    /// As its definition or its image has it.
    pub fn user(&self) -> &str {
        &self.config.user
    }

    pub fn pid(&self) -> u32 {
        self.state.pid
    }

    /// The first that it was given.
    pub fn name_server(&self) -> Option<IpAddr> {
        self.host_config.dns.as_ref()?.first()?.parse().ok()
    }

    /// For what the kernel knows and the engine missed.
    pub fn note_oom_kill(&mut self) {
        self.state.oom_killed = true;
    }

    fn exit(&self) -> Exit {
        let State { exit_code, oom_killed, started_at, .. } = &self.state;
        let earliest_end = started_at.parse().and_then(|start: Timestamp| start.checked_sub(SKEW)).ok();
        match *exit_code {
            Exit::KILLED if *oom_killed => {
                Exit::OutOfMemory { limit: Some(Size(self.host_config.memory)).filter(|it| it.0 > 0) }
            }
            // After a loss of power, podman gives an earlier run's status.
            0 if self.finished_at() < earliest_end => Exit::Unseen,
            status => Exit::of_status(status),
        }
    }

    pub fn phase(&self) -> Phase {
        match self.state.status.as_str() {
            "running" | "stopping" => {
                Phase::Running { since: self.state.started_at.parse().unwrap_or(Timestamp::UNIX_EPOCH) }
            }
            "paused" => Phase::Paused,
            "created" | "configured" | "initialized" => Phase::Created,
            _ => Phase::Exited(self.exit()),
        }
    }

    pub fn into_instance(self, mut labels: Labels) -> Option<Instance> {
        let (phase, image_id) = (self.phase(), self.image_id());
        Some(Instance {
            id: InstanceId(self.id),
            runtime: RuntimeKind::Container,
            name: self.name.trim_start_matches('/').to_owned(),
            component: labels.get(COMPONENT)?.parse().ok()?,
            fingerprint: labels.remove(FINGERPRINT).unwrap_or_default(),
            image_id,
            phase,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Event {
    pub action: String,
    pub actor: Actor,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Actor {
    #[serde(rename = "ID")]
    pub id: String,
    pub attributes: Labels,
}

pub fn labels(launch: &Launch, owner: &Owner, fingerprint: &str) -> Labels {
    let mut labels = owner.labels();
    labels.insert(SERVICE.into(), launch.service.to_string());
    labels.insert(COMPONENT.into(), launch.spec.name.to_string());
    labels.insert(FINGERPRINT.into(), fingerprint.into());
    labels
}

/// A replacement answers to its real name from the start. On a network that services share, a component's
/// own name could be another service's too.
fn endpoints(launch: &Launch, attachment: &Attachment, owner: &Owner) -> Value {
    let Some(network) = launch.spec.network.as_ref().filter(|it| is_user_defined(it)) else {
        return json!({});
    };
    let short = (*network == owner.network_name(&launch.service)).then(|| launch.spec.name.to_string());
    let mut endpoint = json!({ "Aliases": Vec::from_iter(short.into_iter().chain([launch.name.clone()])) });
    if let Some(address) = attachment.address {
        endpoint["IPAMConfig"] = json!({ "IPv4Address": address });
        // Its neighbours remember which hardware address goes with it.
        endpoint["MacAddress"] =
            format!("02:4d{}", address.octets().map(|byte| format!(":{byte:02x}")).concat()).into();
    }
    json!({ network: endpoint })
}

/// An old instance and its replacement both answer to the component's name. As the hostname it is in the
/// container's own /etc/hosts, so that a health check's command reaches the instance that it runs in.
fn hostname(launch: &Launch, owner: &Owner) -> String {
    let runs_a_command = launch.spec.health.as_ref().is_some_and(|it| matches!(it.probe, Probe::Exec(_)));
    let has_that_name = launch.spec.network.as_ref() == Some(&owner.network_name(&launch.service));
    or_empty((runs_a_command && has_that_name).then_some(&launch.spec.name))
}

fn log_config(most: Size, product: Product) -> Value {
    // In a burst, a smaller file could be replaced twice before the agent has opened it.
    let each_of = |files: u64| (most.0 / files).max(16 << 20).to_string();
    match product {
        Product::Podman { .. } => json!({ "Type": "json-file", "Config": { "max-size": each_of(1) } }),
        // Docker's json-file mangles what is not UTF-8, and each character that straddles a cut in a long line.
        Product::Docker => {
            json!({ "Type": "local", "Config": { "max-size": each_of(2), "max-file": "2", "compress": "false" } })
        }
    }
}

pub fn create_request(launch: &Launch, attachment: &Attachment, owner: &Owner, product: Product) -> Value {
    let spec = &launch.spec;
    let mut labels = labels(launch, owner, &launch.fingerprint);
    labels.extend(spec.network.clone().map(|network| (NETWORK.into(), network)));

    let mut bindings = BTreeMap::<String, Vec<Value>>::new();
    for port in &spec.ports {
        let binding = json!({ "HostIp": or_empty(port.address), "HostPort": port.host.to_string() });
        bindings.entry(format!("{}/{}", port.container, port.protocol)).or_default().push(binding);
    }
    let exposed: BTreeMap<_, _> = bindings.keys().map(|port| (port, json!({}))).collect();
    let is_covered = spec
        .volumes
        .iter()
        .any(|volume| ["/run/mcp", "/run/mcp/ca.pem"].iter().any(|it| volume.container == Path::new(it)));
    let root = launch
        .root_certificate
        .iter()
        .filter(|_| !is_covered)
        .map(|file| format!("{}:/run/mcp/ca.pem:ro,z", file.display()));
    let device = |it: &Device| json!({ "PathOnHost": it.host, "PathInContainer": it.container, "CgroupPermissions": it.permissions });
    json!({
        "Image": launch.image_id.clone().unwrap_or_else(|| or_empty(spec.image.as_ref())),
        "Entrypoint": (!spec.entrypoint.is_empty()).then_some(&spec.entrypoint),
        "Cmd": (!spec.cmd.is_empty()).then_some(&spec.cmd),
        "Env": spec.env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
        "User": or_empty(spec.user.as_ref()),
        "Hostname": hostname(launch, owner),
        "Labels": labels,
        "ExposedPorts": exposed,
        "StopTimeout": spec.stop_timeout.0.as_secs(),
        "StopSignal": or_empty(spec.stop_signal.as_ref()),
        "NetworkingConfig": { "EndpointsConfig": endpoints(launch, attachment, owner) },
        "HostConfig": {
            "Memory": spec.memory.map_or(0, |size| size.0),
            "CpuPeriod": spec.millicores.map_or(0, |_| 100_000),
            "CpuQuota": spec.millicores.map_or(0, |millicores| u64::from(millicores) * 100),
            "CapAdd": spec.cap_add,
            "Sysctls": spec.sysctls,
            "Devices": spec.devices.iter().map(device).collect::<Vec<_>>(),
            "Binds": spec.volumes.iter().map(ToString::to_string).chain(root).collect::<Vec<_>>(),
            "PortBindings": bindings,
            "ExtraHosts": Vec::from_iter(launch.loopback_names.iter().map(|name| format!("{name}:127.0.0.1"))),
            "Dns": attachment.name_servers,
            "NetworkMode": spec.network.as_deref().unwrap_or("bridge"),
            // The engine's own restarts have no back-off.
            "RestartPolicy": { "Name": "no" },
            "LogConfig": log_config(spec.log_max_size, product),
        },
    })
}
