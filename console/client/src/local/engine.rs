//! Finding a container engine that really works here, and starting podman's API service if need be.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};
use mcp_proto::files;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::{
    RuntimeChoice, Say,
    daemon::{self, Daemon},
    examples,
};

/// The longest path that a unix socket can be bound to.
const LONGEST_SOCKET_PATH: usize = 107;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Engine {
    pub socket: PathBuf,
    pub service: Service,
}

/// Who serves the engine's API.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    Outside,
    OwnPodman,
    /// With settings for machines on which podman's defaults fail.
    OwnModestPodman,
}

pub fn service(dir: &Path) -> Daemon {
    Daemon::new(dir.join("engine"), "podman")
}

/// Where root may not raise limits and cgroups are in hybrid mode, podman's defaults can't start a container.
fn modest_settings() -> String {
    let limit = |resource, wanted: u64| getrlimit(resource).maximum.map_or(wanted, |hard| hard.min(wanted));
    let (files, processes) = (limit(Resource::Nofile, 65_536), limit(Resource::Nproc, 4096));
    let runtime = if daemon::on_path("runc").is_some() { "runtime = \"runc\"\n" } else { "" };
    format!(
        "[containers]\ndefault_ulimits = [\"nofile={files}:{files}\", \"nproc={processes}:{processes}\"]\n\n\
         [engine]\n{runtime}cgroup_manager = \"cgroupfs\"\nevents_logger = \"file\"\n"
    )
}

async fn start_podman(dir: &Path, how: Service) -> Result<PathBuf> {
    let daemon = service(dir);
    let socket = daemon.folder.join("api.sock");
    files::create_private_dir(&daemon.folder)?;
    let _ = std::fs::remove_file(&socket);

    // The address is a URI, so only a short and plain path can be given as it is.
    let is_plain =
        |path: &&str| path.len() <= LONGEST_SOCKET_PATH && crate::actions::routes::shell_word(path) == **path;
    let address = socket.to_str().filter(is_plain).unwrap_or("/proc/self/cwd/api.sock");
    let mut command = Command::new(daemon::on_path("podman").context("podman is not installed")?);
    command.args(["system", "service", "--time=0", &format!("unix://{address}")]).current_dir(&daemon.folder);
    // Even empty, this turns podman into a client of another.
    command.env_remove("CONTAINER_HOST");
    if how == Service::OwnModestPodman {
        let settings = daemon.folder.join("containers.conf");
        files::write_atomically(&settings, modest_settings(), files::PUBLIC)?;
        command.env("CONTAINERS_CONF", settings);
    }
    daemon.start(&mut command)?;
    daemon::until(&[daemon], async || Ok(socket.metadata().map(drop)?)).await?;
    Ok(socket)
}

/// Returns the socket of an engine that has just run a container.
async fn probe(socket: Option<&Path>) -> Result<PathBuf> {
    let mut command = tokio::process::Command::new(daemon::program("mcp-agent")?);
    daemon::run(command.args(["local", "probe", &examples::image()]).args(socket)).await.map(Into::into)
}

async fn find(dir: &Path) -> Result<Engine> {
    let named = ["CONTAINER_HOST", "DOCKER_HOST"].into_iter().find_map(|variable| {
        env::var(variable).ok().filter(|value| !value.is_empty()).map(|value| (variable, value))
    });
    if let Some((variable, value)) = named {
        let socket =
            value.strip_prefix("unix://").with_context(|| format!("${variable} is not a unix:// socket"))?;
        let socket = probe(Some(socket.as_ref())).await.with_context(|| format!("${variable} ({value})"))?;
        return Ok(Engine { socket, service: Service::Outside });
    }
    // The user's own podman comes first: a socket in one of the usual places may be root's.
    let mut failure = "podman is not installed".to_owned();
    for how in [Service::OwnPodman, Service::OwnModestPodman] {
        if daemon::on_path("podman").is_none() {
            break;
        }
        match async { probe(Some(&start_podman(dir, how).await?)).await }.await {
            Ok(socket) => return Ok(Engine { socket, service: how }),
            Err(error) => failure = format!("podman cannot run a container here ({error:#})"),
        }
        daemon::stop_all([service(dir)]).await;
    }
    match probe(None).await {
        Ok(socket) => Ok(Engine { socket, service: Service::Outside }),
        Err(error) => bail!("{failure}, and {error:#}"),
    }
}

/// The engine, or why there is none.
pub async fn choose(dir: &Path, choice: RuntimeChoice, say: Say<'_>) -> Result<Result<Engine, String>> {
    if choice == RuntimeChoice::Process {
        return Ok(Err("--runtime process was given".into()));
    }
    say("looking for a container engine that works here");
    match find(dir).await {
        Err(error) if choice == RuntimeChoice::Engine => {
            Err(error.context("there is no usable container engine"))
        }
        found => Ok(found.map_err(|error| format!("{error:#}"))),
    }
}

/// Starts the fleet's own podman service again, if it has one and that is not running.
pub async fn revive(dir: &Path, engine: Option<&Engine>) -> Result<()> {
    match engine {
        Some(engine) if engine.service != Service::Outside && service(dir).process().is_none() => {
            start_podman(dir, engine.service).await.map(drop)
        }
        _ => Ok(()),
    }
}
