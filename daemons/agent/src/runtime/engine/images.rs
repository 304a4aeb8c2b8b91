//! The engine's images.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use http::Method;
use mcp_proto::spec::ImageRef;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Engine, PULL_PATIENCE,
    api::{Call, found},
    model::bare_id,
};

#[derive(Debug, Clone, PartialEq)]
pub struct Image {
    /// Without its algorithm.
    pub id: String,
    /// Each is `repository@sha256:...`.
    pub repo_digests: Vec<String>,
    /// The paths that it declares with `VOLUME`.
    pub volumes: Vec<String>,
}

impl Engine {
    /// `name` is a reference or an id.
    pub(crate) async fn image(&self, name: &str) -> Result<Option<Image>> {
        let found: Option<Value> =
            found(self.api.call(Method::GET, &format!("/images/{name}/json"), &[]).json().await)?;
        Ok(found.map(|image| Image {
            id: bare_id(image["Id"].as_str().unwrap_or_default()),
            repo_digests: Vec::deserialize(&image["RepoDigests"]).unwrap_or_default(),
            volumes: image["Config"]["Volumes"]
                .as_object()
                .into_iter()
                .flat_map(|it| it.keys().cloned())
                .collect(),
        }))
    }

    /// Gets the image from its registry, whether or not the engine has it.
    pub(crate) async fn pull(&self, image: &ImageRef, progress: &(dyn Fn(String) + Sync)) -> Result<Image> {
        progress(image.to_string());
        let query = [("fromImage", image.repository()), ("tag", image.selector())];
        transfer(self.api.call(Method::POST, "/images/create", &query), progress).await.with_context(
            || {
                format!(
                    "cannot pull {image} (check its name and tag, and that the node can reach the registry)"
                )
            },
        )?;
        self.image(&image.to_string())
            .await?
            .with_context(|| format!("the engine pulled {image}, but does not have it"))
    }

    /// Makes an image of a root file system.
    pub(crate) async fn import(&self, image: &ImageRef, archive: Vec<u8>) -> Result<()> {
        // Podman 4.3 ignores a separate `tag`.
        let call =
            self.api.call(Method::POST, "/images/create", &[("fromSrc", "-"), ("repo", &image.to_string())]);
        transfer(call.with_tar(archive), &|_| {}).await
    }
}

/// A line of a pull or an import. A failure arrives as one of these, under status 200.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Transfer {
    id: String,
    error: String,
    progress_detail: Option<Progress>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Progress {
    current: i64,
    total: i64,
}

async fn transfer(call: Call<'_>, progress: &(dyn Fn(String) + Sync)) -> Result<()> {
    let mut lines = call.allowing(PULL_PATIENCE).json_lines::<Transfer>().await?;
    let mut layers = BTreeMap::new();
    let mut shown = String::new();
    while let Some(line) = lines.try_next().await? {
        ensure!(line.error.is_empty(), line.error);
        let Some(layer) = line.progress_detail.filter(|layer| layer.total > 0) else { continue };
        layers.insert(line.id, layer);
        let (done, total) =
            layers.values().fold((0, 0), |sum, layer| (sum.0 + layer.current, sum.1 + layer.total));
        let text = format!("{}% of {} MiB", done * 100 / total, (total >> 20) + 1);
        if text != shown {
            progress(text.clone());
            shown = text;
        }
    }
    Ok(())
}
