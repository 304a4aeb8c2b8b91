//! Where public names lead.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use hickory_proto::{
    op::{Message, Query, ResponseCode},
    rr::{Name, RecordType},
};
use mcp_proto::{
    names::{Hostname, NodeName},
    v1::DnsCheck,
};
use tokio::{net::UdpSocket, time::timeout};

use crate::state::Master;

const PATIENCE: Duration = Duration::from_secs(3);

/// Names under `.test` are reserved, and in no public DNS. Only a resolver that was named is asked for one.
pub fn is_only_for_tests(master: &Master, hostname: &Hostname) -> bool {
    master.config.dns.resolver.is_none() && hostname.as_str().ends_with(".test")
}

async fn ask(server: SocketAddr, hostname: &Hostname, kind: RecordType) -> Result<Vec<IpAddr>> {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(Name::from_ascii(format!("{hostname}."))?, kind));
    let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await?;
    socket.connect(server).await?;
    socket.send(&query.to_vec()?).await?;
    let mut datagram = Vec::with_capacity(4096);
    socket.recv_buf(&mut datagram).await.with_context(|| format!("no answer from {server}"))?;
    let reply = Message::from_vec(&datagram)?;
    let code = reply.metadata.response_code;
    ensure!(reply.metadata.id == query.metadata.id, "{server} answered another question");
    ensure!(matches!(code, ResponseCode::NoError | ResponseCode::NXDomain), "{server} said: {code}");
    Ok(reply.answers.iter().filter_map(|record| record.data.ip_addr()).collect())
}

/// Empty if there is no such name.
pub async fn resolve(master: &Master, hostname: &Hostname) -> Result<BTreeSet<IpAddr>> {
    let look_up = async {
        match master.config.dns.resolver {
            Some(server) => {
                let (v4, v6) = tokio::join!(
                    ask(server, hostname, RecordType::A),
                    ask(server, hostname, RecordType::AAAA)
                );
                Ok(v4?.into_iter().chain(v6.unwrap_or_default()).collect())
            }
            None if is_only_for_tests(master, hostname) => Ok(BTreeSet::new()),
            // The system's resolver does not say plainly whether a name is missing or it is itself broken.
            None => {
                let found = tokio::net::lookup_host((hostname.as_str(), 0)).await;
                Ok(found.into_iter().flatten().map(|address| address.ip()).collect())
            }
        }
    };
    timeout(PATIENCE, look_up).await.context("the resolver does not answer")?
}

fn listed(addresses: &BTreeSet<IpAddr>) -> String {
    addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// What is wrong with where the name leads, and the fix. Every address counts: clients use them all.
pub fn judge(
    master: &Master,
    hostname: &Hostname,
    edge: &NodeName,
    resolved: &Result<BTreeSet<IpAddr>>,
) -> Option<(String, String)> {
    let edges =
        master.read(|fleet| fleet.nodes.get(edge).map(|node| node.public_addresses())).unwrap_or_default();
    let point = format!("point it at {edge} ({})", listed(&edges));
    match resolved {
        Err(error) => {
            Some((format!("cannot look up {hostname}: {error:#}"), "check the master's resolver".into()))
        }
        Ok(found) if found.is_empty() => Some((format!("{hostname} resolves nowhere"), point)),
        Ok(found) if found.is_subset(&edges) => None,
        Ok(found) => Some((
            format!("{hostname} resolves to {}, which is not {edge}", listed(&(found - &edges))),
            format!("{point} or, behind NAT, add that address to its [edge] public_addresses"),
        )),
    }
}

pub async fn check_all(master: &Master) -> Vec<DnsCheck> {
    let routes: Vec<(Hostname, NodeName)> = master.read(|fleet| {
        let routes = fleet
            .nodes
            .iter()
            .flat_map(|(name, node)| fleet.route_views(node).into_iter().map(move |it| (it, name)));
        routes
            .filter(|(route, _)| route.public)
            .filter_map(|(route, edge)| Some((route.hostname.parse().ok()?, edge.clone())))
            .collect()
    });
    let check = async |(hostname, edge): &(Hostname, NodeName)| {
        let resolved = resolve(master, hostname).await;
        let problem =
            judge(master, hostname, edge, &resolved).map(|(problem, fix)| format!("{problem}; {fix}"));
        DnsCheck {
            hostname: hostname.to_string(),
            edge_node: edge.to_string(),
            ok: problem.is_none(),
            addresses: resolved.iter().flatten().map(ToString::to_string).collect(),
            problem: problem.unwrap_or_default(),
        }
    };
    let mut checks = Vec::new();
    for some in routes.chunks(32) {
        checks.extend(join_all(some.iter().map(check)).await);
    }
    checks
}
