//! Whose files these are. An archive has owners as the service sees them, so it means the same on every node: a
//! rootless engine's sub-ids count from 1, and to processes, 0 is the user that runs the agent.

use std::{
    env,
    fs::{self, Metadata},
    os::unix::fs::{MetadataExt, lchown},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use mcp_backup::node::Attributes;
use mcp_proto::spec::RuntimeKind;
use rustix::{
    process::{getegid, geteuid},
    thread::{CapabilitySet, capabilities},
};

use crate::{config::AgentConfig, runtime::engine::usual_sockets};

#[derive(Clone, Copy)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

impl Owner {
    pub fn of_agent() -> Self {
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

    /// Whom an archive's 0 stands for here. A rootful engine's containers see the machine's own ids, among them
    /// the agent's, which is often the 1000 that images use too.
    pub fn standing_for_root(has_processes: bool) -> Self {
        let may_chown = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::CHOWN));
        if may_chown && !has_processes { Self::ROOT } else { Self::of_agent() }
    }

    /// As an archive has it.
    pub fn of(file: &Metadata, root: Self) -> Self {
        Self { user: file.uid(), group: file.gid() }.replacing(root, Self::ROOT)
    }

    /// Whose an entry is on this machine. A 0 with no name is the agent: the data folder itself, and every 0 in a
    /// snapshot of release 0.1.0.
    pub fn on_disk(entry: &Attributes, root: Self, agent: Self) -> Self {
        let zero = |is_root| if is_root { root } else { agent };
        let zeros = Self { user: zero(entry.user_is_root).user, group: zero(entry.group_is_root).group };
        Self { user: entry.user, group: entry.group }.replacing(Self::ROOT, zeros)
    }

    pub fn give(self, path: &Path) -> Result<()> {
        let Self { user, group } = self;
        lchown(path, Some(user), Some(group)).with_context(|| {
            format!(
                "cannot give it to {user}:{group}, which takes an agent with CAP_CHOWN, or a running rootless \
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

#[cfg(test)]
#[test]
fn a_zero_is_root_only_where_it_has_that_name() {
    let read = |user: u32, is_named: bool| {
        let (user_is_root, group_is_root) = (is_named && user == 0, is_named);
        let entry = Attributes {
            permissions: 0,
            user,
            group: 0,
            user_is_root,
            group_is_root,
            modified: 0,
            xattrs: Vec::new(),
        };
        let owner = Owner::on_disk(&entry, Owner::ROOT, Owner { user: 1000, group: 1001 });
        (owner.user, owner.group)
    };
    assert_eq!([read(0, true), read(70, true), read(0, false)], [(0, 0), (70, 0), (1000, 1001)]);
}
