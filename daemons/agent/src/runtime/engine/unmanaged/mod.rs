//! Containers that this agent does not manage.

pub mod derived_spec;
mod surroundings;

use std::path::Path;

use anyhow::{Context, Result};
use derived_spec::DerivedSpec;
use http::Method;
use mcp_proto::{
    spec::ImageRef,
    v1::{ComponentSpec, Orphan},
};
use serde_json::Value;

use super::{
    Engine,
    model::{FLEET, Listed, SERVICE, bare_id},
};

impl Engine {
    /// Every container that is not another node's or another fleet's.
    pub(crate) async fn unclaimed_containers(&self) -> Result<Vec<Orphan>> {
        let listed = self.all_containers().await?;
        let row = |container: Listed| {
            let mut labels = container.labels.unwrap_or_default();
            let is_ours = self.owner.owns(&labels);
            (is_ours || !labels.contains_key(FLEET)).then_some(())?;
            Some(Orphan {
                node: self.owner.node.to_string(),
                id: container.id,
                name: container.names?.first()?.trim_start_matches('/').to_owned(),
                image: container.image,
                state: container.state,
                service: labels.remove(SERVICE).filter(|_| is_ours).unwrap_or_default(),
            })
        };
        Ok(listed.into_iter().filter_map(row).collect())
    }

    /// A component that would recreate the container, and what it would not have. It fails if data would be
    /// left behind.
    pub(crate) async fn describe(
        &self,
        id: &str,
        component: &str,
        check_mount: &(dyn Fn(&Path) -> Result<()> + Sync),
    ) -> Result<(ComponentSpec, Vec<String>)> {
        let get = async |path: String| self.api.call(Method::GET, &path, &[]).json::<Value>().await;
        let container = get(format!("/containers/{id}/json")).await?;
        let image_id = bare_id(container["Image"].as_str().unwrap_or_default());
        let image = self.image_document(&image_id).await?.context("its image is gone")?;
        // Podman leaves some settings out of Docker's form. Docker has no such path.
        let native = get(format!("/v4.0.0/libpod/containers/{id}/json")).await.unwrap_or_default();
        let changes = get(format!("/containers/{id}/changes")).await.unwrap_or_default();

        let portrait = DerivedSpec { container, image, native, changes, warnings: Vec::new() };
        let (spec, mut warnings) = portrait.into_component(component, check_mount)?;
        let name: ImageRef = spec.image.parse()?;
        if self.image(&name.to_string()).await?.is_none_or(|now| now.id != image_id) {
            warnings.push(format!("{name} no longer names the image that it runs"));
        }
        Ok((spec, warnings))
    }
}
