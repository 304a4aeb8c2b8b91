//! Whose files these are. An archive has owners as containers see them: 0 is the user that runs the agent,
//! and a rootless engine's sub-ids count from 1. So it means the same on every node.

use std::{
    env,
    fs::{self, File, Metadata},
    io,
    os::{
        fd::AsRawFd,
        unix::{
            fs::{MetadataExt, lchown},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use mcp_proto::spec::RuntimeKind;
use rustix::process::{getegid, geteuid};

use crate::{config::AgentConfig, runtime::engine::usual_sockets};

#[derive(Clone, Copy)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

impl Owner {
    fn of_agent() -> Self {
        let user = geteuid().as_raw();
        Self { user, group: if user == 0 { 0 } else { getegid().as_raw() } }
    }

    fn replacing(self, from: Self, to: Self) -> Self {
        Self {
            user: if self.user == from.user { to.user } else { self.user },
            group: if self.group == from.group { to.group } else { self.group },
        }
    }

    const ROOT: Self = Self { user: 0, group: 0 };

    pub fn of(file: &Metadata) -> Self {
        Self { user: file.uid(), group: file.gid() }.replacing(Self::of_agent(), Self::ROOT)
    }

    pub fn give(self, path: &Path) -> Result<()> {
        let Self { user, group } = self.replacing(Self::ROOT, Self::of_agent());
        lchown(path, Some(user), Some(group)).with_context(|| {
            format!(
                "cannot give it to {user}:{group}, which takes an agent that is root, or a running rootless \
                 engine with enough ids in /etc/subuid and /etc/subgid"
            )
        })
    }
}

/// A process in the user namespace of this node's engine, if that is rootless and the agent's own.
pub async fn engine_namespace(config: &AgentConfig) -> Option<i32> {
    let user = geteuid().as_raw();
    if user == 0 || !config.allows(RuntimeKind::Container) {
        return None;
    }
    let configured = config.agent.engine_socket.clone();
    let socket = configured.or_else(|| usual_sockets().into_iter().find(|socket| socket.exists()));
    // With none, podman's service is down, and its namespace may well be there still.
    let socket = socket.unwrap_or_default();
    if fs::metadata(&socket).is_ok_and(|socket| socket.uid() != user) {
        return None;
    }

    let connection = mcp_chassis::sockets::connect_unix(&socket).await.ok();
    let listener = connection.and_then(|connection| connection.peer_cred().ok()?.pid());
    // Where systemd listens for podman, the namespace is found by the process that holds it open.
    let runtime_dir =
        env::var_os("XDG_RUNTIME_DIR").map_or(format!("/run/user/{user}").into(), PathBuf::from);
    let holder = fs::read_to_string(runtime_dir.join("libpod/tmp/pause.pid")).ok();
    let holder = holder.and_then(|pid| pid.trim().parse().ok());

    listener.into_iter().chain(holder).find(|pid| {
        let map = fs::read_to_string(format!("/proc/{pid}/uid_map")).unwrap_or_default();
        map.split_whitespace().take(2).eq(["0", &user.to_string()])
    })
}

/// Becomes this program again, as root in the user namespace of `pid`. Unlike `podman unshare`, joining
/// needs no setuid helper and writes nothing, so it works within the agent's sandbox.
pub fn run_again_beside(pid: i32, arguments: &[&str]) -> Result<()> {
    // A duplicate stays open across an exec.
    let program = rustix::io::dup(File::open("/proc/self/exe")?)?;
    let error: io::Error = Command::new("nsenter")
        .args([&format!("--user=/proc/{pid}/ns/user"), "--preserve-credentials", "--"])
        .arg(format!("/proc/self/fd/{}", program.as_raw_fd()))
        .args(arguments)
        .exec();
    Err(error).context("cannot run nsenter, which a rootless engine's files need; install util-linux")
}
