//! The parts of the Engine API's documents that we read, and the labels that we put in them.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};

use jiff::Timestamp;
use mcp_proto::{size::Size, spec::RuntimeKind};
use serde::Deserialize;
use serde_json::json;

use crate::runtime::{Exit, Instance, InstanceId, Launch, Owner, Phase, Purpose};

pub const NETWORK: &str = "mcp.network";
pub const FLEET: &str = "mcp.fleet";
const NODE: &str = "mcp.node";
pub const SERVICE: &str = "mcp.service";
pub const COMPONENT: &str = "mcp.component";
pub const FINGERPRINT: &str = "mcp.fingerprint";
const PURPOSE: &str = "mcp.purpose";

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
        let ended_at =
            self.finished_at().filter(|_| matches!(phase, Phase::Exited(exit) if exit != Exit::Unseen));
        Some(Instance {
            purpose: labels.get(PURPOSE).and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default(),
            ended_at,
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

pub fn labels(launch: &Launch, owner: &Owner, purpose: Purpose) -> Labels {
    let mut labels = owner.labels();
    labels.insert(SERVICE.into(), launch.service.to_string());
    labels.insert(COMPONENT.into(), launch.spec.name.to_string());
    // With none, no record takes it for its instance.
    let fingerprint = if purpose == Purpose::Seeding { "" } else { &launch.fingerprint };
    labels.insert(FINGERPRINT.into(), fingerprint.into());
    labels.insert(PURPOSE.into(), json!(purpose).to_string());
    labels
}
