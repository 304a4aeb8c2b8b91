//! Whether the zone's names resolve inside a container. It is asked from a running one's network, with its own
//! resolv.conf, so that the image needs no tool for it.

use std::{
    convert::Infallible,
    fs,
    net::{IpAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RData, RecordType},
};
use mcp_proto::{
    spec::RuntimeKind,
    v1::{NodeCheck, NodeProblem},
};
use tokio::time::sleep;

use crate::{
    machine::{self, address},
    node::{Node, namespace::Inside},
    runtime::{InstanceId, engine::Engine},
};

const EVERY: Duration = Duration::from_secs(30);
const AGAIN_IF_WRONG: Duration = Duration::from_secs(5);
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// One container may have name servers of its own, as a VPN client does, so others are asked before it is a fault.
const MOST_TRIED: usize = 3;

/// The proxy's record has the serial 1. Another server may know a zone of the same name, and none of its services.
fn knows_zone(server: IpAddr, zone: &Name) -> Result<bool> {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(zone.clone(), RecordType::SOA));
    let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.set_read_timeout(Some(ANSWER_LIMIT))?;
    socket.connect((server, 53))?;
    socket.send(&query.to_vec()?)?;
    let mut reply = [0; 1232];
    let length = socket.recv(&mut reply)?;
    let answers = Message::from_vec(&reply[..length])?.answers;
    Ok(answers.iter().any(|record| matches!(&record.data, RData::SOA(soa) if soa.serial == 1)))
}

/// From inside the network of `pid`.
pub fn resolve_as(pid: u32, zone: &str) -> Result<()> {
    let settings =
        fs::read_to_string(format!("/proc/{pid}/root/etc/resolv.conf")).context("cannot read resolv.conf")?;
    let (servers, name) = (machine::servers_in(&settings), Name::from_ascii(format!("{zone}."))?);
    if servers.iter().take(3).any(|server| knows_zone(*server, &name).unwrap_or(false)) {
        return Ok(());
    }
    bail!("no answer from {}", Vec::from_iter(servers.iter().map(ToString::to_string)).join(" or "))
}

/// Pasta copies the address of the default route's interface into the containers' namespace, where it then
/// leads nowhere.
async fn is_hidden_by_pasta(engine: &Engine, resolver: IpAddr) -> bool {
    // An address for documentation, to which only the default route leads.
    let Ok(outside) = "192.0.2.1:9".parse() else { return false };
    address::route_to(&outside).await.is_ok_and(|(ip, _)| ip == resolver)
        && engine.podman_info().await.is_ok_and(|podman| podman.is_some_and(|it| it.uses_pasta))
}

/// Whether any container was there to ask.
pub async fn check(
    engine: &Engine,
    ids: &[InstanceId],
    zone: &str,
    resolver: IpAddr,
) -> Result<bool, NodeProblem> {
    let mut failures = Vec::new();
    for id in ids {
        if failures.len() == MOST_TRIED {
            break;
        }
        let Ok(Some(resident)) = engine.resident(id).await else { continue };
        match (Inside::Resolve { zone: zone.into() }).run(resident.pid).await {
            Ok(()) => return Ok(true),
            Err(error) => failures.push((resident.name_server, error)),
        }
    }
    let problem = |why: String, fix: String| {
        Err(NodeProblem::new(
            NodeCheck::Names,
            format!("names in {zone} do not resolve in containers ({why})"),
            fix,
        ))
    };
    match failures.pop() {
        _ if is_hidden_by_pasta(engine, resolver).await => problem(
            format!("podman's pasta hides {resolver} from them"),
            "run install-agent, which selects slirp4netns, and reboot".into(),
        ),
        None => Ok(false),
        Some((asked, _)) if asked != resolver => problem(
            format!("they ask {asked}, and this node is now {resolver}"),
            "undeploy and deploy its services".into(),
        ),
        Some((_, error)) => problem(
            format!("{error:#}"),
            format!(
                "check that mcp-proxy runs, and that the firewall lets containers reach port 53 of {resolver}"
            ),
        ),
    }
}

pub async fn keep(node: &Node) -> Infallible {
    let Ok(engine) = node.host.engine() else { return std::future::pending().await };
    let (mut has_failed, mut pause) = (false, AGAIN_IF_WRONG);
    loop {
        sleep(pause).await;
        let ids = node.services().into_iter().flat_map(|it| it.status().running(RuntimeKind::Container));
        let outcome = match node.host.resolver().filter(|_| node.has_engine()) {
            Some(resolver) => {
                check(engine, &Vec::from_iter(ids), node.router.zone().await.as_str(), resolver).await
            }
            None => Ok(false),
        };
        pause = if outcome == Ok(true) { EVERY } else { AGAIN_IF_WRONG };
        // One failure may be a container's that was just ending, or the proxy's as it restarts.
        let is_lasting = std::mem::replace(&mut has_failed, outcome.is_err());
        node.set_finding(NodeCheck::Names, outcome.err().filter(|_| is_lasting));
    }
}
