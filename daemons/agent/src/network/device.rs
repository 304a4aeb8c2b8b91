//! The WireGuard interface. `wg` speaks to the kernel's and to wireguard-go's alike, and either outlasts this process.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use mcp_proto::peers::{INTERFACE, PublicKey};
use tokio::{process::Command, time::timeout};

use super::files::{KEY, NetworkSection};

const PATIENCE: Duration = Duration::from_secs(10);
/// Probes keep a NAT's mapping too. This does while no unit runs.
const KEEPALIVE_SECONDS: u8 = 25;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PeerState {
    pub endpoint: Option<SocketAddr>,
    /// Packets for these go to it, and packets from it may come from these.
    pub allowed: BTreeSet<Ipv4Addr>,
    pub last_handshake: Option<Timestamp>,
}

pub type Peers = BTreeMap<PublicKey, PeerState>;

pub async fn run(
    program: &str,
    arguments: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>,
) -> Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = timeout(PATIENCE, output).await.with_context(|| format!("{program} hangs"))?;
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// No argument in `line` has a space.
async fn run_line(line: &str) -> Result<String> {
    let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
    run(program, arguments.split_whitespace()).await
}

pub fn is_in_kernel() -> bool {
    !Path::new("/sys/class/net").join(INTERFACE).join("tun_flags").exists()
}

/// Makes the interface unless it works already, so that starting again drops no packet.
pub async fn bring_up(NetworkSection { range, address, port, mtu }: NetworkSection) -> Result<()> {
    if peers().await.is_err() {
        let _ = run_line(&format!("ip link delete {INTERFACE}")).await;
        if let Err(no_kernel) = run_line(&format!("ip link add {INTERFACE} type wireguard")).await {
            let started = run("wireguard-go", [INTERFACE]).await;
            started.with_context(|| {
                format!("the kernel has no WireGuard ({no_kernel}), and wireguard-go does not start")
            })?;
        }
    }
    run_line(&format!("wg set {INTERFACE} private-key {KEY}")).await?;
    // wireguard-go opens its socket anew whenever it is given a port.
    if run_line(&format!("wg show {INTERFACE} listen-port")).await?.trim() != port.to_string() {
        run_line(&format!("wg set {INTERFACE} listen-port {port}")).await?;
    }
    run_line(&format!("ip address replace {address}/{} dev {INTERFACE}", range.network().prefix_len()))
        .await?;
    run_line(&format!("ip address replace {}/32 dev {INTERFACE}", range.twin(address))).await?;
    run_line(&format!("ip link set {INTERFACE} mtu {mtu} up")).await?;
    let forwarding = format!("/proc/sys/net/ipv4/conf/{INTERFACE}/forwarding");
    std::fs::write(&forwarding, "1").with_context(|| format!("cannot write {forwarding}"))
}

pub async fn peers() -> Result<Peers> {
    Ok(read_dump(&run("wg", ["show", INTERFACE, "dump"]).await?))
}

/// The first line is of the interface itself.
fn read_dump(dump: &str) -> Peers {
    let peer = |line: &str| {
        let [key, _, endpoint, allowed, handshake, ..] = Vec::from_iter(line.split('\t'))[..] else {
            return None;
        };
        let state = PeerState {
            endpoint: endpoint.parse().ok(),
            allowed: allowed.split(',').filter_map(|it| it.strip_suffix("/32")?.parse().ok()).collect(),
            last_handshake: handshake
                .parse()
                .ok()
                .filter(|it| *it > 0)
                .and_then(|it| Timestamp::from_second(it).ok()),
        };
        Some((key.parse().ok()?, state))
    };
    dump.lines().skip(1).filter_map(peer).collect()
}

/// Changes only what differs.
pub async fn change(from: &Peers, to: &Peers) -> Result<()> {
    let mut changes = String::new();
    for key in from.keys().filter(|key| !to.contains_key(key)) {
        changes += &format!(" peer {key} remove");
    }
    for (key, wanted) in to.iter().filter(|(key, wanted)| from.get(key) != Some(wanted)) {
        let known = from.get(key).cloned().unwrap_or_default();
        changes += &format!(" peer {key} persistent-keepalive {KEEPALIVE_SECONDS}");
        if known.allowed != wanted.allowed {
            let allowed = Vec::from_iter(wanted.allowed.iter().map(|address| format!("{address}/32")));
            changes += &format!(" allowed-ips {}", allowed.join(","));
        }
        if let Some(endpoint) = wanted.endpoint.filter(|_| known.endpoint != wanted.endpoint) {
            changes += &format!(" endpoint {endpoint}");
        }
    }
    if !changes.is_empty() {
        run_line(&format!("wg set {INTERFACE}{changes}")).await?;
    }
    Ok(())
}
