//! The operator's own podman or Docker. Its command is used, not its socket: that brings the operator's
//! contexts, builders and registry logins, and podman needs no service for it.

use std::{
    collections::VecDeque,
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result};
use mcp_definition::ImageBuild;
use mcp_proto::{spec::ImageRef, v1::ImageInfo};
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::unix::pipe,
    process::{Child, Command},
};

const LAST_LINES: usize = 15;

pub struct LocalEngine {
    name: &'static str,
    program: PathBuf,
}

pub struct LocalImage {
    pub info: ImageInfo,
    pub origin: Origin,
}

#[derive(Debug, PartialEq)]
pub enum Origin {
    Built,
    Pulled,
    /// Docker's containerd store gives every image a digest. It was pulled if a registry has it by this name.
    Unknown(ImageRef),
}

impl LocalImage {
    /// `image` is what `image inspect` says of `name`.
    fn read(name: &ImageRef, image: &Value) -> Self {
        let text = |key| image[key].as_str().unwrap_or_default().to_owned();
        let list = |key| Vec::<String>::deserialize(&image[key]).unwrap_or_default();
        let info = ImageInfo {
            id: text("Id").trim_start_matches("sha256:").into(),
            architecture: text("Architecture"),
            size: image["Size"].as_u64().unwrap_or_default(),
            created_at: text("Created"),
            sent: true,
            ..ImageInfo::default()
        };
        // Podman files an image that was built under a short name below `localhost`.
        let own_name =
            format!("localhost/{}:{}", name.repository().trim_start_matches("localhost/"), name.selector());
        let digests = list("RepoDigests");
        let origin = match format!("{}@sha256:{}", name.repository(), info.id).parse() {
            _ if digests.is_empty() || list("RepoTags").contains(&own_name) => Origin::Built,
            Ok(by_digest) if digests.iter().any(|digest| digest.ends_with(&info.id)) => {
                Origin::Unknown(by_digest)
            }
            _ => Origin::Pulled,
        };
        Self { info, origin }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{command} failed: {cause}")]
pub struct CommandFailed {
    command: String,
    cause: String,
    /// What it printed before the cause.
    pub last_lines: Vec<String>,
}

fn option(name: &str, value: impl Into<OsString>) -> OsString {
    OsString::from_iter([format!("--{name}=").into(), value.into()])
}

impl LocalEngine {
    /// Podman, unless only Docker is installed or only `$DOCKER_HOST` is set.
    pub fn find() -> Option<Self> {
        let is_set = |variable| env::var_os(variable).is_some_and(|value| !value.is_empty());
        let names = if is_set("DOCKER_HOST") && !is_set("CONTAINER_HOST") {
            ["docker", "podman"]
        } else {
            ["podman", "docker"]
        };
        let folders = env::var_os("PATH")?;
        names.into_iter().find_map(|name| {
            let program = env::split_paths(&folders).map(|it| it.join(name)).find(|it| it.is_file())?;
            Some(Self { name, program })
        })
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(arguments).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// An engine that does not work has no images.
    pub async fn image(&self, name: &ImageRef) -> Option<LocalImage> {
        let output = self.command(&["image", "inspect", &name.to_string()]).output().await.ok()?;
        let found: Value = serde_json::from_slice(&output.stdout).ok()?;
        Some(LocalImage::read(name, found.get(0)?))
    }

    /// Gives each line of the command's output to `said`.
    async fn run(&self, verb: &str, arguments: Vec<OsString>, mut said: impl FnMut(&str)) -> Result<()> {
        let shown = format!("{} {verb}", self.name);
        let (reader, writer) = std::io::pipe()?;
        let spawned =
            self.command(&[verb]).args(arguments).stdout(writer.try_clone()?).stderr(writer).spawn();
        let mut child = spawned.with_context(|| format!("cannot run {shown}"))?;
        let mut lines = BufReader::new(pipe::Receiver::from_owned_fd(reader.into())?).split(b'\n');
        let mut last = VecDeque::new();
        while let Some(line) = lines.next_segment().await? {
            let line = String::from_utf8_lossy(&line).trim_end().to_owned();
            if !line.is_empty() {
                said(&line);
                last.drain(..last.len().saturating_sub(LAST_LINES));
                last.push_back(line);
            }
        }
        let status = child.wait().await?;
        if status.success() {
            return Ok(());
        }
        let cause =
            last.pop_back().map_or(status.to_string(), |line| line.trim_start_matches("Error: ").into());
        Err(CommandFailed { command: shown, cause, last_lines: last.into() }.into())
    }

    pub async fn build(
        &self,
        name: &ImageRef,
        source: &Path,
        how: &ImageBuild,
        said: impl FnMut(&str),
    ) -> Result<()> {
        let mut arguments =
            vec![option("tag", name.to_string()), option("file", source.join(&how.dockerfile))];
        arguments.extend(how.target.iter().map(|target| option("target", target)));
        arguments.extend(how.args.iter().map(|(name, value)| option("build-arg", format!("{name}={value}"))));
        arguments.push(std::path::absolute(source.join(&how.context))?.into());
        self.run("build", arguments, said).await
    }

    /// `None` only if the registry says that it has no such tag, or none for this account.
    pub async fn pull(&self, name: &ImageRef) -> Result<Option<LocalImage>> {
        match self.run("pull", vec![name.to_string().into()], |_| {}).await {
            Ok(()) => self.image(name).await.map(Some).context("it was pulled, and is not here"),
            Err(error) if is_absence(&error.to_string()) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn push(&self, name: &ImageRef, registry: &str, said: impl FnMut(&str)) -> Result<()> {
        self.run("push", vec![name.to_string().into()], said).await.map_err(|error| {
            let is_refusal = ["unauthorized", "authentication", "denied", "basic auth"]
                .iter()
                .any(|it| error.to_string().contains(it));
            if is_refusal {
                error
                    .context(format!("{registry} refused this machine; run `{} login {registry}`", self.name))
            } else {
                error
            }
        })
    }

    /// Its stdout is an archive of the image, with no names in it.
    pub fn save(&self, id: &str) -> Result<Child> {
        let saving = self.command(&["save", id]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        saving.with_context(|| format!("cannot run {} save", self.name))
    }
}

/// Both engines end with the same status for every failure, and pass on the registry's own words.
fn is_absence(said: &str) -> bool {
    ["manifest unknown", "access denied", "access to the resource is denied"]
        .iter()
        .any(|it| said.contains(it))
        || said.trim_end().ends_with(": not found") && !said.contains("no match for platform")
}

#[cfg(test)]
#[test]
fn only_the_registrys_own_word_means_that_a_tag_is_free() {
    for (said, wanted) in [
        ("reading manifest v1 in docker.io/me/app: manifest unknown", true),
        ("reading manifest v1 in docker.io/me/app: requested access to the resource is denied", true),
        ("pull access denied for me/app, repository does not exist or may require 'docker login'", true),
        ("failed to resolve reference \"docker.io/me/app:v1\": docker.io/me/app:v1: not found", true),
        ("no match for platform in manifest: not found", false),
        ("no matching manifest for linux/arm64 in the manifest list entries", false),
        ("toomanyrequests: You have reached your pull rate limit", false),
        ("dial tcp: i/o timeout", false),
    ] {
        assert_eq!(is_absence(said), wanted, "{said}");
    }
}

#[cfg(test)]
#[test]
fn an_image_counts_as_pulled_only_if_its_digest_proves_that() {
    let [id, other] = ["1", "2"].map(|digit| format!("sha256:{}", digit.repeat(64)));
    let origin = |tag: &str, digests: &[String]| {
        let inspected = serde_json::json!({ "Id": id, "RepoTags": [tag], "RepoDigests": digests });
        LocalImage::read(&"wiki:v1".parse().unwrap(), &inspected).origin
    };
    assert_eq!(origin("wiki:v1", &[]), Origin::Built);
    assert_eq!(origin("localhost/wiki:v1", &[format!("localhost/wiki@{other}")]), Origin::Built);
    assert_eq!(origin("wiki:v1", &[format!("wiki@{other}")]), Origin::Pulled);
    let by_manifest = format!("wiki@{id}");
    assert_eq!(
        origin("wiki:v1", std::slice::from_ref(&by_manifest)),
        Origin::Unknown(by_manifest.parse().unwrap())
    );
}
