//! Limits for a container of a rootless podman, whose Docker API drops them without a word before version 5.5.
//!
//! Podman can make a container's process and hold it before its program runs. The agent owns the process's user
//! namespace, and so may set the limits then.

use anyhow::{Context, Result, ensure};
use http::Method;
use mcp_proto::spec::Ulimit;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::{Engine, api::Product};
use crate::runtime::InstanceId;

fn resource(name: &str) -> Option<Resource> {
    Some(match name {
        "core" => Resource::Core,
        "cpu" => Resource::Cpu,
        "data" => Resource::Data,
        "fsize" => Resource::Fsize,
        "locks" => Resource::Locks,
        "memlock" => Resource::Memlock,
        "msgqueue" => Resource::Msgqueue,
        "nice" => Resource::Nice,
        "nofile" => Resource::Nofile,
        "nproc" => Resource::Nproc,
        "rss" => Resource::Rss,
        "rtprio" => Resource::Rtprio,
        "rttime" => Resource::Rttime,
        "sigpending" => Resource::Sigpending,
        "stack" => Resource::Stack,
        _ => return None,
    })
}

/// As to `podman run`, no limit means the most that the account has.
fn set(pid: Pid, limit: &Ulimit) -> Result<()> {
    let resource = resource(limit.name).context("there is no such limit")?;
    let most = hard_limit(pid, resource)?;
    let [current, maximum] = [limit.soft, limit.hard].map(|value| u64::try_from(value).ok().or(most));
    if let Some((wanted, most)) = maximum.zip(most) {
        ensure!(
            wanted <= most,
            "rootless podman has at most {most}; ask for less, or raise it for the account's user@ unit"
        );
    }
    Ok(prlimit(Some(pid), resource, Rlimit { current, maximum }).map(drop)?)
}

/// From /proc, since `prlimit` here reads one only as it sets it.
fn hard_limit(pid: Pid, resource: Resource) -> Result<Option<u64>> {
    let limits = std::fs::read_to_string(format!("/proc/{pid}/limits"))?;
    // After its heading it has a line for each, in the order of their numbers, in columns of fixed width.
    let line = limits.lines().nth(1 + resource as usize).context("the kernel does not list it")?;
    Ok(line.get(47..).and_then(|rest| rest.split_whitespace().next()?.parse().ok()))
}

impl Engine {
    pub(super) async fn set_dropped_ulimits(&self, id: &InstanceId, limits: &[Ulimit]) -> Result<()> {
        let is_dropped = !limits.is_empty()
            && matches!(self.api.ping().await?, Product::Podman { version } if version < (5, 5))
            && self.is_rootless().await?;
        if !is_dropped {
            return Ok(());
        }
        let init = self.api.call(Method::POST, &format!("/v4.0.0/libpod/containers/{id}/init"), &[]);
        init.done().await.map_err(super::explain_start)?;
        let pid = self.container(&id.0).await?.and_then(|it| Pid::from_raw(it.pid().try_into().ok()?));
        let pid = pid.context("podman has made no process to set the ulimits of")?;
        limits
            .iter()
            .try_for_each(|limit| set(pid, limit).with_context(|| format!("cannot set the ulimit {limit}")))
    }
}
