//! What a node needs to do its job. The agent keeps checking these, and `doctor` checks them once.

pub mod names;

use std::{
    convert::Infallible,
    net::{IpAddr, UdpSocket},
    time::Duration,
};

use anyhow::Result;
use mcp_proto::{
    node::NodeRole,
    v1::{NodeCheck, NodeProblem, PeerPath},
};
use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    io::Errno,
    process::geteuid,
};
use tokio::time::sleep;

use super::Node;
use crate::{
    config::AgentConfig,
    machine::{self, address::is_private},
    network,
    runtime::engine::usual_sockets,
};

const DATA_ROOT_EVERY: Duration = Duration::from_secs(5);
const ADDRESS_EVERY: Duration = Duration::from_secs(15);
const NETWORK_EVERY: Duration = Duration::from_secs(2);
const AGAIN_IF_WRONG: Duration = Duration::from_secs(2);

fn user() -> String {
    std::env::var("USER").unwrap_or_else(|_| geteuid().as_raw().to_string())
}

pub fn engine_problem(config: &AgentConfig, why: impl std::fmt::Display) -> NodeProblem {
    let sockets = config.agent.engine_socket.clone().map_or_else(usual_sockets, |socket| vec![socket]);
    let socket =
        sockets.iter().find(|socket| socket.exists()).or(sockets.first()).cloned().unwrap_or_default();
    let restart = match (socket.ends_with("docker.sock"), socket.starts_with("/run/podman")) {
        (true, _) => "systemctl restart docker".into(),
        (false, true) => "systemctl restart podman.socket podman.service".into(),
        (false, false) => format!("systemctl --user -M {}@ restart podman.socket podman.service", user()),
    };
    NodeProblem::new(NodeCheck::Engine, why, format!("as root, run `{restart}`"))
}

pub fn proxy_problem(why: &str) -> NodeProblem {
    NodeProblem::new(NodeCheck::Proxy, why, "as root, run `systemctl restart mcp-proxy`")
}

/// It writes nothing, so that an idle disk may sleep.
pub fn data_root(config: &AgentConfig) -> Result<(), NodeProblem> {
    let root = &config.agent.data_root;
    // An edge holds no service unless one is pinned to it, and that deploy says what it lacks.
    let nearest =
        root.ancestors().find(|folder| folder.exists()).filter(|_| config.master.role != NodeRole::Edge);
    if let Some(folder) = nearest {
        // With the final dot, a file in the folder's place is an error too.
        accessat(CWD, folder.join("."), Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS).map_err(
            |error| {
                let what =
                    format!("cannot write in {}: {}", root.display(), std::io::Error::from(error).kind());
                let fix = match error {
                    Errno::ROFS => {
                        "mount it writable, and have it in ReadWritePaths= of mcp-agent.service".into()
                    }
                    _ => format!(
                        "let the user {} write there (install-agent does), or change [agent] data_root",
                        user()
                    ),
                };
                NodeProblem::new(NodeCheck::DataRoot, what, fix)
            },
        )?;
    }
    machine::check_room(config)
        .map_err(|error| NodeProblem::new(NodeCheck::DataRoot, error, "free some space"))
}

pub fn unknown_address(error: &anyhow::Error) -> NodeProblem {
    let what = format!("this node does not know its own address: {error:#}");
    NodeProblem::new(NodeCheck::Address, what, "bring the overlay up, or set [agent] address")
}

pub fn outside_overlay(ip: IpAddr) -> NodeProblem {
    NodeProblem::new(
        NodeCheck::Address,
        format!("this node's address, {ip}, is outside [edge] overlay_networks"),
        "set [agent] address to its address on the overlay, or add that network to [edge] overlay_networks on every node",
    )
}

/// Whether private routes and names can be served at `ip`, and only to the fleet.
pub fn address(config: &AgentConfig, ip: IpAddr) -> Result<(), NodeProblem> {
    if UdpSocket::bind((ip, 0)).is_err_and(|error| error.kind() == std::io::ErrorKind::AddrNotAvailable) {
        let what = format!("this node's address, {ip}, is on none of its interfaces");
        return Err(NodeProblem::new(
            NodeCheck::Address,
            what,
            "bring the overlay up, or set [agent] address",
        ));
    }
    if is_private(ip) || config.is_on_overlay(ip) { Ok(()) } else { Err(outside_overlay(ip)) }
}

async fn keep_data_root(node: &Node) -> Infallible {
    loop {
        // A network file system that hangs must not take a thread of the agent's with it.
        let host = node.host.clone();
        if let Ok(outcome) = tokio::task::spawn_blocking(move || data_root(&host.config)).await {
            node.set_finding(NodeCheck::DataRoot, outcome.err());
        }
        sleep(DATA_ROOT_EVERY).await;
    }
}

async fn keep_address(node: &Node) -> Infallible {
    let host = &node.host;
    loop {
        let refreshed = host.address.refresh(&host.config).await;
        let problem = match host.ip() {
            Ok(ip) => ip.and_then(|ip| address(&host.config, ip).err()),
            Err(error) => Some(unknown_address(&refreshed.err().unwrap_or(error))),
        };
        let pause = if problem.is_some() { AGAIN_IF_WRONG } else { ADDRESS_EVERY };
        node.set_finding(NodeCheck::Address, problem);
        sleep(pause).await;
    }
}

async fn keep_network(node: &Node) -> Infallible {
    let mut is_reachable = false;
    // A local fleet may run on a machine that is another fleet's node.
    while let Some(outcome) = network::files::report().filter(|_| node.host.owner.fleet.is_none()) {
        node.set_finding(NodeCheck::Network, outcome.clone().err());
        let report = outcome.unwrap_or_default();
        let has_path = report.links.iter().any(|link| link.path() != PeerPath::None);
        if !std::mem::replace(&mut is_reachable, has_path) && has_path {
            node.overlay_returned.notify_one();
        }
        node.network.send_if_modified(|known| std::mem::replace(known, report) != *known);
        sleep(NETWORK_EVERY).await;
    }
    std::future::pending().await
}

pub async fn keep(node: &Node) -> Infallible {
    tokio::join!(keep_data_root(node), keep_address(node), keep_network(node), names::keep(node)).0
}
