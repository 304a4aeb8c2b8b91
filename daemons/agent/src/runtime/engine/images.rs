//! The engine's images.

mod credentials;
mod failure;

use std::{collections::BTreeMap, io, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use failure::check_architecture;
use futures_util::{Stream, TryStreamExt};
use http::Method;
use mcp_chassis::database::lock;
use mcp_proto::{
    spec::{self, Health, ImageRef},
    v1::ImageInfo,
};
use serde::Deserialize;
use serde_json::Value;
use tokio::io::AsyncRead;

use super::{
    Engine, PULL_PATIENCE,
    api::{Call, Product, found},
    model::bare_id,
};

/// An image that came from an operator's machine also has a tag in this repository. There is one tag for
/// each name, so it moves on with the name and keeps no old image alive.
const SENT: &str = "localhost/mcp-sent";

/// An image's tags in this repository are its ids in other engines. Docker's containerd store numbers an image by
/// its manifest, and the others by its configuration.
const ALIAS: &str = "localhost/mcp-alias";

const MOST_REMEMBERED: usize = 256;

fn is_id(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn tags_in<'a>(repository: &'a str, tags: &'a [String]) -> impl Iterator<Item = &'a str> {
    tags.iter().filter_map(move |tag| tag.strip_prefix(repository)?.strip_prefix(':'))
}

/// Whether none of an image's tags looks like someone else's reason to keep it.
fn is_only_ours(tags: &[String]) -> bool {
    let marks = Vec::from_iter(tags_in(SENT, tags));
    // The engine may have put something before the name that was marked.
    let is_marked = |tag: &&String| {
        let names = ["", "localhost/", "docker.io/", "docker.io/library/"]
            .map(|added| [tag.strip_prefix(added).map(String::from), Some(format!("{added}{tag}"))]);
        names
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|it| it.parse())
            .any(|it| marks.contains(&&*mark_of(&it)))
    };
    let others = tags.iter().filter(|tag| !is_marked(tag)).filter_map(|tag| Some(tag.rsplit_once(':')?.0));
    others.filter(|repository| ![SENT, ALIAS].contains(repository)).count() <= usize::from(marks.is_empty())
}

fn mark_of(name: &ImageRef) -> String {
    spec::digest(format!("{}:{}", name.repository(), name.selector()).as_bytes())
}

/// From an image's or a container's `Healthcheck`.
pub(super) fn health_in(check: &Value) -> Option<Health> {
    let exec = Health::command_of(&Vec::deserialize(&check["Test"]).ok()?)?;
    let periods = ["Interval", "Timeout", "StartPeriod"]
        .map(|key| Duration::from_nanos(check[key].as_u64().unwrap_or(0)));
    Some(Health::of_engine(exec, periods, u32::deserialize(&check["Retries"]).unwrap_or_default()))
}

/// Its id is without the algorithm.
pub type Image = ImageInfo;

impl Engine {
    pub(super) async fn image_document(&self, name: &str) -> Result<Option<Value>> {
        // Podman fails, and not with "not found", on a bare id that it does not have.
        let path = format!("/images/{}{name}/json", if is_id(name) { "sha256:" } else { "" });
        found(self.api.call(Method::GET, &path, &[]).json().await)
    }

    /// `name` is a reference, or an id here or where the image came from.
    pub(crate) async fn image(&self, name: &str) -> Result<Option<Image>> {
        let document = match self.image_document(name).await? {
            None if is_id(name) => self.image_document(&format!("{ALIAS}:{name}")).await?,
            document => document,
        };
        let Some(image) = document else { return Ok(None) };
        let text = |key| image[key].as_str().unwrap_or_default().to_owned();
        let list = |key| Vec::<String>::deserialize(&image[key]).unwrap_or_default();
        let sent = tags_in(SENT, &list("RepoTags")).next().is_some();
        Ok(Some(Image {
            id: bare_id(&text("Id")),
            architecture: text("Architecture"),
            volumes: image["Config"]["Volumes"]
                .as_object()
                .into_iter()
                .flat_map(|it| it.keys().cloned())
                .collect(),
            // Podman makes up digests for an image that no registry has seen.
            repo_digests: if sent { Vec::new() } else { list("RepoDigests") },
            size: image["Size"].as_u64().unwrap_or_default(),
            created_at: text("Created"),
            sent,
            aliases: tags_in(ALIAS, &list("RepoTags")).map(Into::into).collect(),
        }))
    }

    /// The image's own HEALTHCHECK. It is remembered by id, under which it can't change.
    pub(crate) async fn image_health(&self, name: &str) -> Result<Option<Health>> {
        if let Some(known) = lock(&self.image_checks).get(name) {
            return Ok(known.clone());
        }
        let image = self.image_document(name).await?.unwrap_or_default();
        let Some(id) = image["Id"].as_str().map(bare_id) else { return Ok(None) };
        let health = match self.api.ping().await? {
            Product::Docker => health_in(&image["Config"]["Healthcheck"]),
            // Podman leaves it out of the answer that it gives in Docker's form.
            Product::Podman { .. } => {
                let path = format!("/v4.0.0/libpod/images/{id}/json");
                health_in(&self.api.call(Method::GET, &path, &[]).json::<Value>().await?["Healthcheck"])
            }
        };
        let mut known = lock(&self.image_checks);
        if known.len() == MOST_REMEMBERED {
            known.clear();
        }
        known.insert(id, health.clone());
        Ok(health)
    }

    /// Gets the image from its registry, whether or not the engine has it. One that has no registry stays
    /// as it is.
    pub(crate) async fn pull(&self, image: &ImageRef, progress: &(dyn Fn(String) + Sync)) -> Result<Image> {
        let name = image.to_string();
        let before = self.image(&name).await?;
        let registry = image.registry();
        // A public image that happens to have a sent one's short name must not take its place.
        if let Some(own) =
            before.as_ref().filter(|it| registry == Some("localhost") || (it.sent && registry.is_none()))
        {
            return Ok(own.clone());
        }

        progress(name.clone());
        let login = credentials::find(self.auth_file.as_deref(), image)?;
        let query = [("fromImage", image.repository()), ("tag", image.selector())];
        let call = self.api.call(Method::POST, "/images/create", &query);
        transfer(call.with_credentials(login.as_ref().map(|it| it.header.clone())), progress)
            .await
            .map_err(|error| failure::of_pull(image, login.as_ref().map(|it| &*it.file), &error))?;

        let pulled = self
            .image(&name)
            .await?
            .with_context(|| format!("the engine pulled {image}, but does not have it"))?;
        if let Err(error) = check_architecture(&name, &pulled) {
            // Engines take such an image, and give it the name.
            match before {
                Some(before) => self.name_image(&before.id, image).await?,
                None => self.forget_image(&name).await,
            }
            return Err(error);
        }
        if before.is_some_and(|before| before.sent) {
            self.forget_image(&format!("{SENT}:{}", mark_of(image))).await;
        }
        Ok(pulled)
    }

    /// Loads an archive that holds `expected`. The name moves only once the image is known to be usable.
    pub(crate) async fn load(
        &self,
        name: Option<&ImageRef>,
        expected: &Image,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<Image> {
        let shown = name.map_or_else(|| expected.id.clone(), ToString::to_string);
        check_architecture(&shown, expected)?;
        let call = self.api.call(Method::POST, "/images/load", &[("quiet", "1")]).with_tar_stream(archive);
        let said = transfer(call, &|_| {}).await.with_context(|| format!("cannot load {shown}"))?;

        // Two engines may not give one image the same id, so this one's word counts.
        let told = said.split_once("sha256:").and_then(|(_, rest)| rest.get(..64));
        let id = told.filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit())).unwrap_or(&expected.id);
        let loaded = self.image(id).await?.with_context(|| format!("the archive does not hold {shown}"))?;
        check_architecture(&shown, &loaded)?;
        for alias in expected.aliases.iter().chain([&expected.id]).filter(|it| is_id(it) && **it != loaded.id)
        {
            self.tag_image(&loaded.id, ALIAS, alias).await?;
        }
        let Some(name) = name else { return Ok(loaded) };
        if expected.sent {
            self.tag_image(&loaded.id, SENT, &mark_of(name)).await?;
        }
        self.name_image(&loaded.id, name).await?;
        Ok(Image { sent: expected.sent, ..loaded })
    }

    /// Returns false while a container uses it. One that someone else has named is left, and is theirs.
    pub(crate) async fn remove_image(&self, id: &str) -> Result<bool> {
        let Some(image) = self.image_document(id).await? else { return Ok(true) };
        if self.all_containers().await?.iter().any(|container| bare_id(&container.image_id) == id) {
            return Ok(false);
        }
        let tags = Vec::<String>::deserialize(&image["RepoTags"]).unwrap_or_default();
        if !is_only_ours(&tags) {
            return Ok(true);
        }
        // An engine removes no image that has several tags, unless forced, and then podman removes containers too.
        for tag in tags.iter().skip(1) {
            if self.image(tag).await?.is_some_and(|still| still.id == id) {
                self.forget_image(tag).await;
            }
        }
        found(self.api.call(Method::DELETE, &format!("/images/sha256:{id}"), &[]).done().await).map(|_| true)
    }

    /// An archive with no names in it.
    pub(crate) async fn save(&self, image: &Image) -> Result<impl AsyncRead + Send + Unpin + use<>> {
        let call = self.api.call(Method::GET, &format!("/images/{}/get", image.id), &[]);
        call.allowing(PULL_PATIENCE).reader().await
    }

    /// Makes an image of a root file system.
    pub(crate) async fn import(&self, image: &ImageRef, archive: Vec<u8>) -> Result<()> {
        let name = image.to_string();
        let call = match self.api.ping().await? {
            // Docker's way makes podman leave a copy of the archive in /var/tmp.
            Product::Podman { .. } => {
                self.api.call(Method::POST, "/v4.0.0/libpod/images/import", &[("reference", &name)])
            }
            Product::Docker => {
                self.api.call(Method::POST, "/images/create", &[("fromSrc", "-"), ("repo", &name)])
            }
        };
        transfer(call.with_tar(archive), &|_| {}).await.map(drop)
    }

    /// A digest is not a name that can be given.
    async fn name_image(&self, id: &str, name: &ImageRef) -> Result<()> {
        if name.selector().contains(':') {
            return Ok(());
        }
        self.tag_image(id, name.repository(), name.selector()).await
    }

    async fn tag_image(&self, id: &str, repository: &str, tag: &str) -> Result<()> {
        let query = [("repo", repository), ("tag", tag)];
        let tagged = self.api.call(Method::POST, &format!("/images/{id}/tag"), &query).done().await;
        tagged.with_context(|| format!("cannot name the image {repository}:{tag}"))
    }

    /// Takes away one name, and the image with its last. One that stays is only untidy.
    async fn forget_image(&self, name: &str) {
        let _ = self.api.call(Method::DELETE, &format!("/images/{name}"), &[]).done().await;
    }
}

/// A line of a pull, a load or an import. A failure arrives as one of these, under status 200.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Transfer {
    id: String,
    error: String,
    stream: String,
    progress_detail: Option<Progress>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Progress {
    current: i64,
    total: i64,
}

/// Returns the last thing that the engine said in words.
async fn transfer(call: Call<'_>, progress: &(dyn Fn(String) + Sync)) -> Result<String> {
    let mut lines = call.allowing(PULL_PATIENCE).json_lines::<Transfer>().await?;
    let mut layers = BTreeMap::new();
    let (mut shown, mut said) = (String::new(), String::new());
    while let Some(line) = lines.try_next().await? {
        ensure!(line.error.is_empty(), line.error);
        if !line.stream.is_empty() {
            said = line.stream;
        }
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
    Ok(said)
}
