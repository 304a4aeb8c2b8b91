//! The benchmarks.

mod console;
mod flood;
mod history;
mod latency;
mod logs;
mod node;
mod orchestrator;
mod proxy;
mod scale;
mod snapshots;
mod stores;

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    peers::{
        API_SERVER, BUSYBOX, CADDY, DOCKER, ETCD, H2LOAD, K9S, NGINX, NOMAD, PODMAN, RESTIC, RUNC, Tool, WRK,
        ZSTD,
    },
    report::Report,
    sampling::Size,
};

#[derive(Clone, Copy, ValueEnum)]
pub enum Benchmark {
    /// The console on 5,000 services, against k9s on 5,000 pods
    Console,
    /// What an idle console writes to its terminal
    Idle,
    /// The console under 50,000 log lines a second
    Flood,
    /// A deploy to its first HTTP 200, against Nomad and the bare engine
    Deploy,
    /// A deploy with three masters on etcd, against one on SQLite, and the loss of the leader
    Stores,
    /// `mcp ps`, against `nomad job status`
    Ps,
    /// A killed container and a log line to the screen, against the engine's own delay
    Latency,
    /// The rate of `mcp logs -f`, against the engine's own
    Logs,
    /// A search of 1 GB of kept log, the timeline, and a quiet log beside a flood
    History,
    /// The idle master and agent, against Nomad's
    Memory,
    /// An idle node's CPU, with 100 containers on each engine and with 300 processes
    Node,
    /// The proxy's CPU for each request, against nginx and Caddy
    Proxy,
    /// 100 nodes and 5,000 services, against 10 and 500
    Scale,
    /// Snapshots, a restore and a move of 2 GiB, against restic
    Snapshots,
    /// The memory that snapshots of 20 GiB take. It needs 55 GiB in /var/tmp
    Bytes,
    /// The memory that snapshots of a million files take
    Files,
}

impl Benchmark {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn tools(self) -> &'static [Tool] {
        match self {
            Self::Console => &[K9S, API_SERVER, ETCD],
            Self::Idle | Self::Flood | Self::Scale | Self::Bytes | Self::Files => &[],
            Self::Snapshots => &[RESTIC],
            Self::Deploy | Self::Ps | Self::Memory => &[NOMAD, PODMAN, RUNC, BUSYBOX],
            Self::Latency | Self::Logs => &[PODMAN, RUNC, BUSYBOX],
            Self::Stores => &[ETCD, PODMAN, RUNC, BUSYBOX],
            Self::History => &[ZSTD],
            Self::Node => &[PODMAN, DOCKER, RUNC, BUSYBOX],
            Self::Proxy => &[NGINX, CADDY, WRK, H2LOAD],
        }
    }

    pub fn run(self, size: &Size, report: &mut Report) -> Result<()> {
        match self {
            Self::Console => console::against_k9s(size, report),
            Self::Idle => console::idle(size, report),
            Self::Flood => flood::run(size, report),
            Self::Deploy => orchestrator::deploy(size, report),
            Self::Stores => stores::run(size, report),
            Self::Ps => orchestrator::ps(size, report),
            Self::Latency => latency::run(size, report),
            Self::Logs => logs::run(size, report),
            Self::History => history::run(size, report),
            Self::Memory => orchestrator::memory(size, report),
            Self::Node => node::run(size, report),
            Self::Proxy => proxy::run(size, report),
            Self::Scale => scale::run(size, report),
            Self::Snapshots => snapshots::run(size, report),
            Self::Bytes => snapshots::helpers_on_bytes(size, report),
            Self::Files => snapshots::helpers_on_files(size, report),
        }
    }
}
