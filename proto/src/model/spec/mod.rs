//! A service's specification, validated. It comes only from its wire form, so a definition file and an
//! RPC are held to the same rules.

mod container;
mod device;
mod field;
mod health;
mod image;
mod logs;
mod port;
mod privileges;
mod rollout;
mod route;
mod rules;
mod schedule;
mod snapshot;
mod validate;
mod volume;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use container::{Container, DEFAULT_SHM_SIZE, ExtraHost, NetworkName, SecurityOption, Tmpfs, Ulimit};
pub use device::Device;
pub use field::{FieldPath, InvalidField, PathStep};
pub use health::{Health, Probe};
pub use image::ImageRef;
use litemap::LiteMap;
pub use logs::LogRetention;
pub use port::{PortMapping, Protocol};
pub use privileges::{is_safe_capability, is_safe_device};
use prost::Message;
pub use rollout::{OnFailure, Replicas, Strategy};
pub use route::{Backend, Route, RouteMode, ServedName};
pub use rules::{PathPrefix, Rate, Rules, VerifierUrl};
pub use schedule::{Schedule, Times, Zone};
use serde::{Serialize, Serializer};
pub use snapshot::{Snapshot, SnapshotMethod};
pub use validate::{MOST_FILE_BYTES, TOO_MANY_FILES};
pub use volume::Volume;
pub use volume::is_named_as_a_file;

use crate::{
    duration::Period,
    labels::Labels,
    names::{ComponentName, NodeName, SecretName, ServiceName, or_empty},
    size::Size,
    v1,
};

pub const DEFAULT_STOP_TIMEOUT: Period = Period::seconds(10);
pub const LONGEST_STOP: Period = Period::seconds(3600);
pub const DEFAULT_LOG_SIZE: Size = Size(50 << 20);

crate::keywords! {
    pub enum Tier as "tier" { Worker = "worker", Core = "core" }
}

crate::keywords! {
    pub enum RestartPolicy as "restart policy" {
        UnlessStopped = "unless-stopped",
        Always = "always",
        OnFailure = "on-failure",
        No = "no",
    }
}

crate::keywords! {
    pub enum RuntimeKind as "runtime" { Container = "container", Process = "process" }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ServiceSpec {
    pub name: ServiceName,
    pub tier: Tier,
    pub node: Option<NodeName>,
    pub comment: String,
    pub replicas: Replicas,
    pub require: Labels,
    pub failover: bool,
    /// `None`: see [`Self::effective_strategy`].
    pub strategy: Option<Strategy>,
    pub on_failure: OnFailure,
    /// How long real traffic judges a deploy.
    pub verify: Option<Period>,
    pub logs: LogRetention,
    pub components: Vec<ComponentSpec>,
    #[serde(serialize_with = "unshared")]
    pub snapshot: Arc<Snapshot>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ComponentSpec {
    pub name: ComponentName,
    pub runtime: RuntimeKind,
    /// Present exactly when the runtime is the container engine.
    pub image: Option<ImageRef>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    #[serde(serialize_with = "table")]
    pub env: LiteMap<String, String>,
    /// By variable.
    pub secrets: BTreeMap<String, SecretName>,
    /// These two are by path in the container.
    pub secret_files: BTreeMap<String, SecretName>,
    #[serde(serialize_with = "sources")]
    pub files: BTreeMap<String, v1::MountedFiles>,
    pub volumes: Vec<Volume>,
    pub ports: Vec<PortMapping>,
    pub network: Option<String>,
    pub user: Option<String>,
    pub restart: RestartPolicy,
    pub stop_timeout: Period,
    pub stop_signal: Option<String>,
    pub log_max_size: Size,
    pub memory: Option<Size>,
    #[serde(rename = "cpus", serialize_with = "cores")]
    pub millicores: Option<u32>,
    pub cap_add: Vec<String>,
    pub sysctls: BTreeMap<String, String>,
    pub devices: Vec<Device>,
    pub depends_on: Vec<ComponentName>,
    pub health: Option<Box<Health>>,
    /// With no `health`, whether the image's own HEALTHCHECK is used.
    #[serde(skip_serializing_if = "Clone::clone")]
    pub image_health: bool,
    #[serde(flatten)]
    pub schedule: Option<Box<Schedule>>,
    #[serde(flatten, serialize_with = "unshared")]
    pub container: Arc<Container>,
    pub routes: Vec<Route>,
}

fn table<S: Serializer>(env: &LiteMap<String, String>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(env)
}

fn unshared<S: Serializer>(value: &Arc<impl Serialize>, to: S) -> Result<S::Ok, S::Error> {
    (**value).serialize(to)
}

fn sources<S: Serializer>(files: &BTreeMap<String, v1::MountedFiles>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(files.iter().map(|(path, mounted)| (path, &mounted.source)))
}

fn cores<S: Serializer>(millicores: &Option<u32>, to: S) -> Result<S::Ok, S::Error> {
    millicores.map(|millicores| f64::from(millicores) / 1000.0).serialize(to)
}

impl ServiceSpec {
    /// Stands in for a stored one that can't be read. With no component it is not valid, so no node takes it.
    pub fn placeholder(name: ServiceName) -> Self {
        Self {
            name,
            tier: Tier::default(),
            node: None,
            comment: String::new(),
            replicas: Replicas::ONE,
            require: Labels::new(),
            failover: false,
            strategy: None,
            on_failure: OnFailure::default(),
            verify: None,
            logs: LogRetention::default(),
            components: Vec::new(),
            snapshot: Arc::default(),
        }
    }

    pub fn component(&self, name: &ComponentName) -> Option<&ComponentSpec> {
        self.components.iter().find(|component| component.name == *name)
    }

    pub fn runtimes(&self) -> BTreeSet<RuntimeKind> {
        self.components.iter().map(|component| component.runtime).collect()
    }

    /// Whether it can leave files on its node. A process can: it runs in the data folder.
    pub fn keeps_data(&self) -> bool {
        self.components.iter().any(|part| part.runtime == RuntimeKind::Process || !part.volumes.is_empty())
    }

    pub fn has_volumes(&self) -> bool {
        self.components.iter().any(|part| !part.volumes.is_empty())
    }

    pub fn scheduled(&self) -> impl Iterator<Item = (&ComponentSpec, &Schedule)> {
        self.components.iter().filter_map(|it| Some((it, it.schedule.as_deref()?)))
    }

    pub fn secret_names(&self) -> BTreeSet<&SecretName> {
        self.components.iter().flat_map(ComponentSpec::secret_names).collect()
    }

    pub fn routes(&self) -> impl Iterator<Item = (&ComponentSpec, &Route)> {
        self.components.iter().flat_map(|part| part.routes.iter().map(move |route| (part, route)))
    }

    pub fn digest(&self) -> String {
        digest(&v1::ServiceSpec::from(self).encode_to_vec())
    }
}

impl ComponentSpec {
    pub fn version(&self) -> String {
        or_empty(self.image.as_ref().map(ImageRef::version))
    }

    pub fn secret_names(&self) -> impl Iterator<Item = &SecretName> {
        let of_routes = self.routes.iter().filter_map(|route| route.rules.basic_auth.as_ref());
        self.secrets.values().chain(self.secret_files.values()).chain(of_routes)
    }

    pub fn on_host_network(&self) -> bool {
        self.runtime == RuntimeKind::Process || self.network.as_deref() == Some("host")
    }
}

/// A short hash that names some bytes.
pub fn digest(bytes: &[u8]) -> String {
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    hash.as_ref().iter().take(12).map(|byte| format!("{byte:02x}")).collect()
}

fn texts(values: &[impl ToString]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}

fn named(secrets: &BTreeMap<String, SecretName>) -> BTreeMap<String, String> {
    secrets.iter().map(|(place, name)| (place.clone(), name.to_string())).collect()
}

fn unless<T: PartialEq + std::fmt::Display>(value: T, default: T) -> String {
    or_empty(Some(value).filter(|value| *value != default))
}

impl From<&ServiceSpec> for v1::ServiceSpec {
    fn from(spec: &ServiceSpec) -> Self {
        Self {
            name: spec.name.to_string(),
            active: true,
            components: spec.components.iter().map(Into::into).collect(),
            comment: spec.comment.clone(),
            tier: spec.tier.to_string(),
            node: or_empty(spec.node.as_ref()),
            snapshot: Some((&*spec.snapshot).into()),
            replicas: match spec.replicas {
                Replicas::ONE | Replicas::All => 0,
                Replicas::Count(count) => count,
            },
            all_nodes: spec.replicas == Replicas::All,
            require: spec.require.clone(),
            failover: spec.failover,
            strategy: or_empty(spec.strategy),
            on_failure: unless(spec.on_failure, OnFailure::default()),
            verify: or_empty(spec.verify),
            logs: spec.logs.to_wire(),
        }
    }
}

/// Digests of this form decide whether a container is replaced. A field added later must therefore
/// encode its default as nothing, or an upgrade would replace every container.
impl From<&ComponentSpec> for v1::ComponentSpec {
    fn from(spec: &ComponentSpec) -> Self {
        let (schedule, container) = (spec.schedule.as_deref(), &spec.container);
        Self {
            name: spec.name.to_string(),
            image: or_empty(spec.image.as_ref()),
            network: or_empty(spec.network.as_ref()),
            user: or_empty(spec.user.as_ref()),
            restart: spec.restart.to_string(),
            ports: texts(&spec.ports),
            volumes: texts(&spec.volumes),
            cmd: spec.cmd.clone(),
            routes: spec.routes.iter().map(Into::into).collect(),
            env: spec.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            runtime: spec.runtime.to_string(),
            stop_timeout: spec.stop_timeout.to_string(),
            stop_signal: or_empty(spec.stop_signal.as_ref()),
            entrypoint: spec.entrypoint.clone(),
            memory: or_empty(spec.memory),
            log_max_size: unless(spec.log_max_size, DEFAULT_LOG_SIZE),
            cpus: f64::from(spec.millicores.unwrap_or_default()) / 1000.0,
            health: spec.health.as_deref().map(Into::into),
            depends_on: texts(&spec.depends_on),
            secrets: named(&spec.secrets),
            secret_files: named(&spec.secret_files),
            files: spec.files.clone(),
            cap_add: spec.cap_add.clone(),
            sysctls: spec.sysctls.clone(),
            devices: texts(&spec.devices),
            schedule: or_empty(schedule.map(|it| &it.times)),
            timezone: or_empty(schedule.and_then(|it| it.timezone.as_ref())),
            timeout: or_empty(schedule.and_then(|it| it.timeout)),
            no_image_health: !spec.image_health,
            hostname: or_empty(container.hostname.as_ref()),
            aliases: texts(&container.aliases),
            shm_size: or_empty(container.shm_size),
            init: container.init,
            tmpfs: texts(&container.tmpfs),
            ulimits: texts(&container.ulimits),
            working_dir: or_empty(container.working_dir.as_ref()),
            cap_drop: container.cap_drop.clone(),
            read_only: container.read_only,
            extra_hosts: texts(&container.extra_hosts),
            security_opt: texts(&container.security_opt),
            group_add: container.group_add.clone(),
            pids_limit: container.pids_limit.unwrap_or_default(),
            privileged: container.privileged,
        }
    }
}
