//! Containers that were taken over as they ran. Labels can't be added to a container, so the agent's
//! records stand in for them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use mcp_chassis::database::lock;
use mcp_proto::{names::ServiceName, store::Adoption};

use super::{
    Engine,
    model::{self, Labels},
};

/// By container id.
pub type Adopted = BTreeMap<String, (ServiceName, Adoption)>;

impl Engine {
    pub(crate) fn set_adopted(&self, service: &ServiceName, containers: &BTreeMap<String, Adoption>) {
        let mut adopted = lock(&self.adopted);
        adopted.retain(|_, (owner, _)| owner != service);
        adopted.extend(containers.iter().map(|(id, it)| (id.clone(), (service.clone(), it.clone()))));
    }

    /// The container's own, and those that it would have if it had been created here.
    pub(super) fn labels_of(&self, id: &str, mut labels: Labels) -> Labels {
        if let Some((service, adoption)) = lock(&self.adopted).get(id) {
            labels.extend(self.owner.labels());
            labels.insert(model::SERVICE.into(), service.to_string());
            labels.insert(model::COMPONENT.into(), adoption.component.clone());
            labels.insert(model::FINGERPRINT.into(), adoption.fingerprint.clone());
        }
        labels
    }

    /// Returns its whole id and its image's, if it runs and is nobody's.
    pub(crate) async fn adoptable(&self, id: &str) -> Result<(String, String)> {
        ensure!(
            !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "{id:?} is not a container's id"
        );
        let container = self.container(id).await?.context("its container is gone")?;
        let labels = self.labels_of(container.id(), container.labels());
        ensure!(!labels.contains_key(model::SERVICE), "its container is managed by MCP already");
        ensure!(container.phase().is_alive(), "its container is not running");
        Ok((container.id().to_owned(), container.image_id()))
    }
}
