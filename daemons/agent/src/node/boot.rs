//! Bringing services back in the order of `[[boot.sequence]]`, when the agent or its engine starts.

use std::{convert::Infallible, time::Duration};

use mcp_proto::v1::ComponentState;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Node;
use crate::{
    config::{BootHealth, BootStage},
    machine::ports::BACKEND_IP,
    service::{ServiceStatus, health::is_listening},
};

const LOOK_AGAIN: Duration = Duration::from_millis(100);

async fn is_up(snapshot: ServiceStatus, health: BootHealth) -> bool {
    let specs = snapshot.record.assignment.spec.iter().flat_map(|spec| &spec.components);
    for (spec, seen) in specs.filter_map(|spec| Some((spec, snapshot.components.get(&spec.name)?))) {
        match seen.info.state() {
            ComponentState::Stopped
            | ComponentState::Exited
            | ComponentState::Failed
            | ComponentState::Waiting => continue,
            ComponentState::Running => {}
            _ => return false,
        }
        let routed =
            snapshot.record.components.get(&spec.name).into_iter().flat_map(|record| record.ports.values());
        let routed = routed.map(|port| format!("{BACKEND_IP}:{port}"));
        let published = spec.ports.iter().filter(|port| port.protocol == mcp_proto::spec::Protocol::Tcp);
        let published = published.map(|port| {
            std::net::SocketAddr::new(port.address.unwrap_or(BACKEND_IP.into()), port.host).to_string()
        });
        for address in routed.chain(published).filter(|_| health != BootHealth::Running).collect::<Vec<_>>() {
            if !is_listening(&address).await {
                return false;
            }
        }
    }
    true
}

async fn until_up(node: &Node, stage: &BootStage, index: usize) {
    for service in
        node.services().iter().filter(|service| node.host.config.boot.stage_of(&service.name) == index)
    {
        loop {
            let snapshot = service.status().clone();
            if is_up(snapshot, stage.health).await {
                break;
            }
            sleep(LOOK_AGAIN).await;
        }
    }
}

pub async fn keep(node: &Node) -> Infallible {
    let host = &node.host;
    loop {
        let run = async {
            for (index, stage) in host.config.boot.sequence.iter().enumerate() {
                match timeout(stage.timeout.0, until_up(node, stage, index)).await {
                    Ok(()) => info!(stage = stage.name, "up"),
                    Err(_) => warn!(stage = stage.name, "not up within its timeout; going on"),
                }
                node.shared.boot_stage.send_replace(index + 1);
                node.services().iter().for_each(|service| service.look_again());
            }
            std::future::pending().await
        };
        tokio::select! {
            never = run => return never,
            () = node.engine_returned.notified() => drop(node.shared.boot_stage.send_replace(0)),
        }
    }
}
