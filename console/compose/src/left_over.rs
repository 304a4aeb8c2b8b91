//! Naming every key that was not carried over, with what to do about it where there is something.

use mcp_proto::text::nearest;

use crate::{document::Key, notes::Weight};

/// Those that are read, for telling a slip in one.
const READ: &[&str] = &[
    "aliases",
    "build",
    "cap_add",
    "cap_drop",
    "command",
    "condition",
    "configs",
    "container_name",
    "depends_on",
    "deploy",
    "devices",
    "entrypoint",
    "env_file",
    "environment",
    "extends",
    "extra_hosts",
    "group_add",
    "healthcheck",
    "hostname",
    "image",
    "include",
    "interval",
    "networks",
    "pids_limit",
    "platform",
    "ports",
    "privileged",
    "read_only",
    "restart",
    "secrets",
    "security_opt",
    "services",
    "shm_size",
    "tmpfs",
    "ulimits",
    "volumes",
    "working_dir",
];

/// These say what would be so without them.
const DEFAULTS: [(&str, &str); 5] = [
    ("ipc", "private"),
    ("isolation", "default"),
    ("runtime", "runc"),
    ("stdin_open", "false"),
    ("tty", "false"),
];

/// `x-` keys are the file's own, and mean nothing to compose either.
pub fn name_all(below: &Key) {
    for (name, key) in below.left_over().into_iter().filter(|(name, _)| !name.starts_with("x-")) {
        if key.bare().is_some_and(|value| DEFAULTS.contains(&(name, value))) {
            continue;
        }
        let (weight, advice) =
            advice(name).map_or_else(|| (Weight::Blocking, slip(name)), |(weight, it)| (weight, it.into()));
        key.tell(weight, format!("not carried over{}{advice}", if advice.is_empty() { "" } else { "; " }));
    }
}

/// `None` for a key that the stack may well need.
fn advice(name: &str) -> Option<(Weight, &'static str)> {
    Some(match name {
        "version" | "expose" | "attach" | "develop" | "name" | "app_protocol" | "consistency"
        | "attachable" | "max-file" | "start_interval" | "cache_from" | "cache_to" | "update_config"
        | "rollback_config" | "compress" | "tag" => (Weight::Remark, "it is not needed"),
        "labels" | "label_file" | "annotations" => {
            (Weight::Change, "MCP reads no labels; for a proxy's, add a route")
        }
        "pull_policy" => (Weight::Change, "`mcp deploy --pull` pulls again"),
        "tty" | "stdin_open" => {
            (Weight::Change, "it has no terminal, so a bare shell ends at once; see `mcp run`")
        }
        "cpu_shares" | "cpuset" | "mem_reservation" | "mem_swappiness" | "memswap_limit"
        | "oom_kill_disable" | "oom_score_adj" | "blkio_config" | "delay" | "max_attempts" | "window"
        | "nocopy" | "mode" | "uid" | "gid" | "dns_opt" | "dns_search" | "domainname" | "ipam"
        | "enable_ipv6" | "priority" | "preferences" | "cpus" | "memory" | "tags" | "pull" | "no_cache"
        | "propagation" | "driver_opts" | "cpu_quota" | "cpu_period" | "cpu_count" | "cpu_percent"
        | "network" | "isolation" | "platforms" => (Weight::Change, ""),
        "dns" => (Weight::Change, "it uses the node's name servers; `extra_hosts` can add a name"),
        "volumes_from" => (Weight::Blocking, "name the same volume in both components"),
        "ipv4_address" | "ipv6_address" | "mac_address" => {
            (Weight::Blocking, "addresses change, so reach it by name")
        }
        "post_start" | "pre_stop" => (Weight::Blocking, "run it from the command, or as a job"),
        _ => return None,
    })
}

fn slip(name: &str) -> String {
    let near = nearest(name, READ.iter().copied())
        .filter(|near| *near != name && near.len().abs_diff(name.len()) < 3);
    near.map(|near| format!("did you mean {near:?}?")).unwrap_or_default()
}
