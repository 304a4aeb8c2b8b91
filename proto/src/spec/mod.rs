//! A service's specification, validated. It comes only from its wire form, so a definition file and an
//! RPC are held to the same rules.

mod image;
mod port;
mod route;
mod validate;
mod volume;

use std::collections::{BTreeMap, BTreeSet};

pub use image::ImageRef;
pub use port::{PortMapping, Protocol};
use prost::Message;
pub use route::{Backend, Route, RouteMode, ServedName};
use serde::Serialize;
pub use validate::{FieldPath, InvalidField, PathStep};
pub use volume::Volume;

use crate::{
    duration::Period,
    names::{ComponentName, NodeName, ServiceName, or_empty},
    v1,
};

const DEFAULT_STOP_TIMEOUT: Period = Period::seconds(10);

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
    pub components: Vec<ComponentSpec>,
    pub snapshot: Snapshot,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ComponentSpec {
    pub name: ComponentName,
    pub runtime: RuntimeKind,
    /// Present exactly when the runtime is the container engine.
    pub image: Option<ImageRef>,
    pub cmd: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub volumes: Vec<Volume>,
    pub ports: Vec<PortMapping>,
    pub network: Option<String>,
    pub user: Option<String>,
    pub restart: RestartPolicy,
    pub stop_timeout: Period,
    pub routes: Vec<Route>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Snapshot {
    pub method: String,
    pub exclude: Vec<String>,
}

impl ServiceSpec {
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

impl From<&ServiceSpec> for v1::ServiceSpec {
    fn from(spec: &ServiceSpec) -> Self {
        Self {
            name: spec.name.to_string(),
            active: true,
            components: spec.components.iter().map(Into::into).collect(),
            comment: spec.comment.clone(),
            tier: spec.tier.to_string(),
            node: or_empty(spec.node.as_ref()),
            snapshot: Some(v1::SnapshotConfig {
                method: spec.snapshot.method.clone(),
                excludes: spec.snapshot.exclude.clone(),
            }),
        }
    }
}

/// Digests of this form decide whether a container is replaced. A field added later must therefore
/// encode its default as nothing, or an upgrade would replace every container.
impl From<&ComponentSpec> for v1::ComponentSpec {
    fn from(spec: &ComponentSpec) -> Self {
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
        }
    }
}
