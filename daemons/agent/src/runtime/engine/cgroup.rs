//! A container's control group, read from the kernel. Podman takes milliseconds of CPU to give the same figures.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use mcp_proto::pid::ProcessStat;

use crate::runtime::{InstanceId, Usage};

const ROOT: &str = "/sys/fs/cgroup";

#[derive(Debug, Clone, PartialEq)]
pub enum Cgroup {
    V1 { cpu: PathBuf, memory: PathBuf },
    V2(PathBuf),
}

fn number(file: PathBuf) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// From a file of `key value` lines.
pub fn counter(file: impl AsRef<Path>, key: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

/// Of the processes in a group and in those below it.
fn resident_bytes(group: &Path) -> u64 {
    let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    let own = members.lines().filter_map(|pid| ProcessStat::of(pid.parse().ok()?));
    let below = fs::read_dir(group).into_iter().flatten().flatten();
    let below = below.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    own.map(|stat| Usage::from(stat).memory_bytes).chain(below.map(|it| resident_bytes(&it.path()))).sum()
}

impl Cgroup {
    /// `None` if the process is not that container's, as when the engine's pids are of another namespace.
    pub fn of(pid: u32, container: &InstanceId) -> Option<Self> {
        Self::parse(&fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?, &container.0)
    }

    fn parse(memberships: &str, container: &str) -> Option<Self> {
        let under = |controller: &str| {
            memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                controllers.split(',').find(|it| *it == controller)?;
                // A container may have groups of its own below the one that has its limits.
                let is_its = |group: &&Path| {
                    group.file_name().is_some_and(|it| it.to_string_lossy().contains(container))
                };
                Some(Path::new(ROOT).join(controllers).join(Path::new(path).ancestors().find(is_its)?))
            })
        };
        let v1 = under("cpuacct").zip(under("memory")).map(|(cpu, memory)| Self::V1 { cpu, memory });
        v1.or_else(|| under("").map(Self::V2))
    }

    /// Memory leaves out the cache that the kernel would give up first, as the engines' own figures do.
    pub fn usage(&self) -> Option<Usage> {
        Some(match self {
            Self::V1 { cpu, memory } => Usage {
                cpu: Duration::from_nanos(number(cpu.join("cpuacct.usage"))?),
                memory_bytes: number(memory.join("memory.usage_in_bytes"))?
                    .saturating_sub(counter(memory.join("memory.stat"), "total_inactive_file")?),
            },
            Self::V2(group) => Usage {
                cpu: Duration::from_micros(counter(group.join("cpu.stat"), "usage_usec")?),
                memory_bytes: match number(group.join("memory.current")) {
                    Some(all) => all.saturating_sub(counter(group.join("memory.stat"), "inactive_file")?),
                    // The memory controller is not delegated to this user.
                    None => resident_bytes(group),
                },
            },
        })
    }

    pub fn oom_kills(&self) -> Option<u64> {
        match self {
            Self::V1 { memory, .. } => counter(memory.join("memory.oom_control"), "oom_kill"),
            Self::V2(group) => counter(group.join("memory.events"), "oom_kill"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_group_is_found_in_either_hierarchy_and_anothers_is_not() {
        let rootless =
            "0::/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-c0ffee.scope/container\n";
        let scope =
            "/sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-c0ffee.scope";
        assert_eq!(Cgroup::parse(rootless, "c0ffee"), Some(Cgroup::V2(scope.into())));
        assert_eq!(Cgroup::parse(rootless, "decade"), None);

        let hybrid = "5:memory:/docker/c0ffee\n3:cpu,cpuacct:/docker/c0ffee\n0::/docker/c0ffee\n";
        let (cpu, memory) =
            ("/sys/fs/cgroup/cpu,cpuacct/docker/c0ffee", "/sys/fs/cgroup/memory/docker/c0ffee");
        assert_eq!(
            Cgroup::parse(hybrid, "c0ffee"),
            Some(Cgroup::V1 { cpu: cpu.into(), memory: memory.into() })
        );
    }

    #[test]
    fn a_unified_groups_files_are_read_by_whole_keys() {
        let dir = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("cpu.stat", "usage_usec 2500000\nuser_usec 1\n"),
            ("memory.current", "9000\n"),
            ("memory.stat", "active_file 5\ninactive_file 1000\n"),
            ("memory.events", "max 40\noom 3\noom_group_kill 0\noom_kill 2\n"),
        ] {
            fs::write(dir.path().join(file), text).unwrap();
        }
        let group = Cgroup::V2(dir.path().into());
        assert_eq!(group.usage(), Some(Usage { cpu: Duration::from_millis(2500), memory_bytes: 8000 }));
        assert_eq!(group.oom_kills(), Some(2));
    }
}
