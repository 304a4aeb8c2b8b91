//! Where public names lead.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use hickory_resolver::{
    Resolver,
    config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig},
    net::runtime::TokioRuntimeProvider,
};
use mcp_chassis::scope::Scope;
use mcp_proto::{
    ips::is_public,
    names::{Hostname, NodeName},
    v1::DnsCheck,
};
use tokio::time::timeout;

use crate::state::Master;

const PATIENCE: Duration = Duration::from_secs(3);

/// Names under `.test` are reserved, and in no public DNS. Only a resolver that was named is asked for one.
pub fn is_only_for_tests(master: &Master, hostname: &Hostname) -> bool {
    master.config.dns.resolver.is_none() && hostname.as_str().ends_with(".test")
}

async fn ask(server: SocketAddr, hostname: &Hostname) -> Result<BTreeSet<IpAddr>> {
    let mut name_server = NameServerConfig::udp_and_tcp(server.ip());
    name_server.connections.iter_mut().for_each(|connection| connection.port = server.port());
    let config = ResolverConfig::from_name_servers(vec![name_server]);
    let mut resolver = Resolver::builder_with_config(config, TokioRuntimeProvider::default());
    let options = resolver.options_mut();
    (options.ip_strategy, options.use_hosts_file) = (LookupIpStrategy::Ipv4AndIpv6, ResolveHosts::Never);
    options.timeout = PATIENCE / 3;
    match resolver.build()?.lookup_ip(format!("{hostname}.")).await {
        Ok(found) => Ok(found.iter().collect()),
        Err(error) if error.is_no_records_found() => Ok(BTreeSet::new()),
        Err(error) => Err(error).with_context(|| format!("no answer from {server}")),
    }
}

/// Empty if there is no such name.
pub async fn resolve(master: &Master, hostname: &Hostname) -> Result<BTreeSet<IpAddr>> {
    let hostname = &hostname.example();
    let look_up = async {
        match master.config.dns.resolver {
            Some(server) => ask(server, hostname).await,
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
    serving: &BTreeSet<NodeName>,
    resolved: &Result<BTreeSet<IpAddr>>,
) -> Option<(String, String)> {
    let edges: BTreeSet<IpAddr> = master.read(|fleet| {
        serving.iter().filter_map(|edge| fleet.nodes.get(edge)).flat_map(|it| it.public_addresses()).collect()
    });
    let edge = Vec::from_iter(serving.iter().map(NodeName::as_str)).join(" or ");
    // Its private addresses are the answer only for a fleet on a LAN.
    let public = BTreeSet::from_iter(edges.iter().copied().filter(is_public));
    let point = match listed(if public.is_empty() { &edges } else { &public }) {
        known if known.is_empty() => format!("point it at the public address of {edge}"),
        known => format!("point it at {edge} ({known})"),
    };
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

pub async fn check_all(master: &Master, scope: &Scope) -> Vec<DnsCheck> {
    let routes: BTreeSet<(Hostname, NodeName)> = master.read(|fleet| {
        let routes = fleet
            .nodes
            .iter()
            .flat_map(|(name, node)| fleet.route_views(node).into_iter().map(move |it| (it, name)));
        routes
            .filter(|(route, _)| route.public && scope.has(&route.service))
            .filter_map(|(route, edge)| Some((route.hostname.parse::<Hostname>().ok()?, edge.clone())))
            .filter(|(hostname, _)| !hostname.is_within(&fleet.policy.zone))
            .collect()
    });
    let check = async |(hostname, edge): &(Hostname, NodeName)| {
        let resolved = resolve(master, hostname).await;
        let serving =
            routes.iter().filter(|(name, _)| name == hostname).map(|(_, edge)| edge.clone()).collect();
        let problem =
            judge(master, hostname, &serving, &resolved).map(|(problem, fix)| format!("{problem}; {fix}"));
        DnsCheck {
            hostname: hostname.to_string(),
            edge_node: edge.to_string(),
            ok: problem.is_none(),
            addresses: resolved.iter().flatten().map(ToString::to_string).collect(),
            problem: problem.unwrap_or_default(),
        }
    };
    let mut checks = Vec::new();
    for some in Vec::from_iter(&routes).chunks(32) {
        checks.extend(join_all(some.iter().copied().map(check)).await);
    }
    checks
}
