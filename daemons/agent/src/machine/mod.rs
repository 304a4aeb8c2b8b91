//! The machine's own figures.

pub mod address;
pub mod mounts;
pub mod ports;

use std::{collections::BTreeSet, net::IpAddr, path::PathBuf, sync::Mutex};

use ipnet::IpNet;
use mcp_chassis::database::lock;
use mcp_proto::v1::NodeResources;
use sysinfo::{Networks, System};

use crate::config::AgentConfig;

pub struct Machine {
    system: Mutex<System>,
    data_root: PathBuf,
}

/// Each address of each interface, with its prefix.
pub fn networks() -> Vec<IpNet> {
    let interfaces = Networks::new_with_refreshed_list().into_iter();
    let networks =
        interfaces.flat_map(|all| all.values().flat_map(|it| it.ip_networks().to_vec()).collect::<Vec<_>>());
    networks.flat_map(|network| IpNet::new(network.addr, network.prefix)).collect()
}

/// Those that another machine could use.
pub fn interface_addresses() -> Vec<IpAddr> {
    let is_link_local = |address: &IpAddr| matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
    let usable = networks()
        .into_iter()
        .map(|network| network.addr())
        .filter(|address| !address.is_loopback() && !is_link_local(address));
    usable.collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn servers_in(resolv_conf: &str) -> Vec<IpAddr> {
    let server = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    resolv_conf.lines().filter_map(server).collect()
}

fn servers_in_file(path: &str) -> Vec<IpAddr> {
    servers_in(&std::fs::read_to_string(path).unwrap_or_default())
}

/// Those that the machine's own programs ask.
pub fn own_name_servers() -> Vec<IpAddr> {
    servers_in_file("/etc/resolv.conf")
}

/// Those that a container can reach. Behind systemd-resolved's stub, they are the ones that it asks.
pub fn name_servers() -> Vec<IpAddr> {
    let reachable = |servers: Vec<IpAddr>| Vec::from_iter(servers.into_iter().filter(|it| !it.is_loopback()));
    let own = reachable(own_name_servers());
    if own.is_empty() { reachable(servers_in_file("/run/systemd/resolve/resolv.conf")) } else { own }
}

/// Fails if the data root's or the database's file system has less than `min_free` left.
pub fn check_room(config: &AgentConfig) -> anyhow::Result<()> {
    let least = config.agent.min_free;
    match shortage(config, least.0) {
        Some(shortage) => anyhow::bail!("{shortage}, less than [agent] min_free ({least})"),
        None => Ok(()),
    }
}

/// Before anything that runs is stopped: a start writes a little, and fails on a disk that is full.
pub fn check_room_to_start(config: &AgentConfig) -> anyhow::Result<()> {
    const LEAST: u64 = 1 << 20;
    match shortage(config, LEAST) {
        Some(shortage) => {
            anyhow::bail!("{shortage}, so what is stopped might not start again; free some space")
        }
        None => Ok(()),
    }
}

fn shortage(config: &AgentConfig, least: u64) -> Option<String> {
    for path in [&config.agent.data_root, &config.database.path] {
        let Some(disk) = path.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok()) else {
            continue;
        };
        let (free, path) = (disk.f_bavail * disk.f_frsize, path.display());
        if free < least {
            return Some(format!("the disk of {path} has {} MiB free", free >> 20));
        }
    }
    None
}

impl Machine {
    pub fn new(data_root: PathBuf) -> anyhow::Result<Self> {
        Ok(Self { system: Mutex::new(System::new()?), data_root })
    }

    /// CPU is averaged since the last call, or since boot on the first.
    pub fn resources(&self) -> NodeResources {
        let mut system = lock(&self.system);
        system.refresh_cpu_usage();
        system.refresh_memory();
        let figure = |value: u64| i64::try_from(value).unwrap_or(i64::MAX);
        // Zero means unknown on the wire, so a machine with nothing left reports the least that it can.
        let left = |value: u64| figure(value).max(1);
        let cpu_total = system.cpus().len() as u64 * 1000;
        let idle = (1.0 - f64::from(system.global_cpu_usage()) / 100.0).clamp(0.0, 1.0);
        let disk = self.data_root.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
        NodeResources {
            cpu_total_millicores: figure(cpu_total),
            cpu_free_millicores: left((cpu_total as f64 * idle) as u64),
            memory_total_bytes: figure(system.total_memory()),
            memory_free_bytes: left(system.available_memory()),
            // As df has it: blocks reserved for root count as neither used nor free.
            disk_total_bytes: disk.as_ref().map_or(0, |disk| {
                figure((disk.f_blocks.saturating_sub(disk.f_bfree) + disk.f_bavail) * disk.f_frsize)
            }),
            disk_free_bytes: disk.as_ref().map_or(0, |disk| left(disk.f_bavail * disk.f_frsize)),
        }
    }
}
