//! `mcp why`: each hop of a request to a service, tested now.
//!
//! Every hop is tested by itself, from the nearest node, so that a broken one does not make those before
//! it look broken too.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use mcp_proto::{
    dial,
    internal::{ProbeRequest, ProbeResult, node_client::NodeClient},
    names::{ComponentName, Hostname, NodeName, ServiceName},
    spec::ServedName,
    v1::{ComponentState, Diagnosis, Hop, NextStep, NodeCheck, NodeProblem, Outcome, PeerPath, RequestPath},
};
use tokio::{net::TcpStream, time::timeout};
use tonic::Status;

use crate::{
    agents::{pool, public_dns},
    model::{fleet::Fleet, node::NodeState},
    state::Master,
};

const PROBE_PATIENCE: Duration = Duration::from_secs(12);
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);

struct Inquiry<'a> {
    master: &'a Master,
    service: &'a ServiceName,
    worker: &'a NodeName,
}

pub async fn diagnose(master: &Master, service: &ServiceName) -> Result<Diagnosis, Status> {
    pool::until_all_tried(master).await;
    let (worker, spec) = master.read(|fleet| {
        let placed = fleet.services.get(service).and_then(|record| record.deployed().next());
        placed
            .and_then(|(node, it)| Some((node.clone(), it.spec.clone()?)))
            .ok_or_else(|| fleet.unknown_service(service))
    })?;
    let inquiry = Inquiry { master, service, worker: &worker };
    let zone = master.config.zone();
    let mut served = spec.served_names(&zone);
    // A name that is only implied takes the same way as its route's own.
    served.retain(|it| it.route.own_name().is_none_or(|own| *own == it.hostname));
    served.sort_by_key(|it| !it.route.public);

    let mut paths = join_all(served.iter().map(|served| inquiry.paths(served))).await.concat();
    if master.read(|fleet| fleet.published(service).is_in_maintenance) {
        let hop = Hop::broken(
            "maintenance",
            "its HTTP routes answer with the maintenance page",
            format!("run `mcp maintenance {service} off`"),
        );
        paths.push(RequestPath { title: service.to_string(), hops: vec![hop] });
    }
    for component in spec.components.iter().filter(|component| component.routes.is_empty()) {
        let title = format!("{service}/{} (no route)", component.name);
        paths.push(RequestPath { title, hops: vec![inquiry.state(&component.name)] });
    }
    paths.extend(master.read(|fleet| {
        let placed = fleet
            .services
            .get(service)
            .into_iter()
            .flat_map(|it| it.deployed())
            .map(|(node, _)| node.clone());
        let edges = Vec::from_iter(fleet.published(service).edges().into_iter().cloned());
        let placed = Vec::from_iter(placed);
        let involved = BTreeSet::from_iter(placed.iter().chain(&edges));
        let findings = involved.iter().filter_map(|name| own_findings(fleet.nodes.get(*name)?));
        Vec::from_iter(private_network(fleet, &edges, &placed).into_iter().chain(findings))
    }));
    Ok(Diagnosis { paths })
}

/// The paths to the service's nodes from its edges or, if it has none, from every node.
fn private_network(fleet: &Fleet, edges: &[NodeName], placed: &[NodeName]) -> Option<RequestPath> {
    let (now, mut hops) = (jiff::Timestamp::now(), Vec::new());
    for from in fleet.nodes.values().filter(|it| edges.is_empty() || edges.contains(&it.record.name)) {
        for link in placed.iter().filter_map(|to| from.link_to(to.as_str())) {
            let (name, detail) =
                ("peer", format!("{} to {}: {}", from.record.name, link.peer, link.describe(now)));
            let advice = "see `mcp node peers`; both must reach one node's WireGuard port";
            hops.push(match link.path() {
                PeerPath::None => Hop::warning(name, detail, advice),
                PeerPath::Direct | PeerPath::Relayed => Hop::ok(name, detail),
            });
        }
    }
    (!hops.is_empty()).then(|| RequestPath { title: "the private network".into(), hops })
}

/// What the node has found wrong with itself, other than with its proxy, which is a hop of each route.
fn own_findings(node: &NodeState) -> Option<RequestPath> {
    let hop = |problem: &NodeProblem| {
        let (name, NodeProblem { what, fix, .. }) = (problem.check().to_string(), problem);
        match problem.check() {
            NodeCheck::Proxy => None,
            NodeCheck::Names | NodeCheck::Address => Some(Hop::broken(&name, what, fix)),
            NodeCheck::Engine
            | NodeCheck::DataRoot
            | NodeCheck::Isolation
            | NodeCheck::Records
            | NodeCheck::Network
            | NodeCheck::Unknown => Some(Hop::warning(&name, what, fix)),
        }
    };
    let hops = Vec::from_iter(node.ailments().iter().filter_map(hop));
    (!hops.is_empty()).then(|| RequestPath { title: format!("the node {}", node.record.name), hops })
}

impl Inquiry<'_> {
    /// One for each of its edges.
    async fn paths(&self, served: &ServedName<'_>) -> Vec<RequestPath> {
        let (published, route) = (self.master.read(|fleet| fleet.published(self.service)), served.route);
        let ports = published
            .public_ports
            .iter()
            .filter(|it| Some((it.protocol, it.public_port)) == route.edge_port());
        let edges = match route.own_name().filter(|_| route.public) {
            Some(hostname) => published.edges_of(hostname),
            None => ports.map(|port| port.edge.clone()).collect(),
        };
        if edges.is_empty() {
            return vec![self.path(served, None, &edges).await];
        }
        join_all(edges.iter().map(|edge| self.path(served, Some(edge), &edges))).await
    }

    async fn path(
        &self,
        served: &ServedName<'_>,
        edge: Option<&NodeName>,
        edges: &BTreeSet<NodeName>,
    ) -> RequestPath {
        let ServedName { hostname, component, route } = served;
        let request = ProbeRequest {
            service: self.service.to_string(),
            hostname: hostname.to_string(),
            port: route.port.into(),
            as_edge: false,
            path: route.rules.path.to_string(),
            protocol: mcp_proto::names::or_empty(route.mode.whole_port()),
        };
        // Read after the probe, which brings it up to date.
        let state = || self.state(&component.name);
        let target = format!("{}/{}", self.service, component.name);
        let at_worker = self.probe(self.worker, request.clone());
        if !route.public {
            let hops = [at_worker.await.hops, vec![state()]].concat();
            let rest = route
                .mode
                .whole_port()
                .map_or(route.rules.path.to_string(), |protocol| format!("/{protocol}"));
            return RequestPath { title: format!("{hostname}:{}{rest} to {target}", route.port), hops };
        }

        let url = self.master.read(|fleet| fleet.public_address(self.service, route));
        let by = edge.filter(|_| edges.len() > 1).map(|edge| format!(" through {edge}")).unwrap_or_default();
        let title = format!("{url}{by} to {target}");
        let Some(edge) = edge.cloned() else {
            let unpublished = Hop::broken(
                Hop::EDGE_PROXY,
                "no edge has been given the route",
                format!("run `mcp deploy {}`", self.service),
            )
            .then(NextStep::Deploy);
            return RequestPath {
                title,
                hops: [vec![unpublished], at_worker.await.hops, vec![state()]].concat(),
            };
        };
        let at_edge = self.probe(&edge, ProbeRequest { as_edge: true, ..request });
        let (dns, at_edge, mut at_worker) = tokio::join!(
            join_all(route.hostname.iter().map(|name| self.public_dns(name, edges))),
            at_edge,
            at_worker
        );
        if edge == *self.worker {
            replace(
                &mut at_worker.hops,
                Hop::ok(Hop::WORKER_PROXY, "not used: the edge runs the service itself"),
            );
        }
        let mut hops = [dns, at_edge.hops.clone(), at_worker.hops, vec![state()]].concat();
        self.cross_check(&mut hops, &at_edge, &edge);
        RequestPath { title, hops }
    }

    /// What only shows when the two nodes' findings are put side by side.
    fn cross_check(&self, hops: &mut [Hop], at_edge: &ProbeResult, edge: &NodeName) {
        let (worker, cause) = (self.worker, &at_edge.request_failure);
        let is_listening =
            hops.iter().any(|hop| hop.name == Hop::WORKER_PROXY && hop.outcome() == Outcome::Ok);
        let is_explained =
            hops.iter().any(|hop| hop.name != Hop::PUBLIC_DNS && hop.outcome() == Outcome::Failed);
        if at_edge.refused && is_listening {
            let detail = format!("{worker}'s proxy listens, and yet connections from {edge} are refused");
            replace(hops, Hop::broken(Hop::OVERLAY, detail, format!("check the firewall on {worker}")));
        } else if cause.starts_with("tls_") && !is_explained {
            let detail = format!("{edge} can't verify what answers on {worker} ({cause})");
            let advice = format!(
                "behind l4, the component must use $MCP_TLS_CERT, or a certificate from an authority in [edge] backend_ca on {edge}"
            );
            replace(hops, Hop::broken(Hop::CONTAINER_PORT, detail, advice));
        } else if !cause.is_empty() && !is_explained {
            let detail = format!("every hop answers by itself, and yet a whole request fails ({cause})");
            replace(
                hops,
                Hop::broken(
                    Hop::EDGE_PROXY,
                    detail,
                    format!("see `mcp route list -n {edge}` and the proxies' logs"),
                ),
            );
        }
    }

    async fn public_dns(&self, hostname: &Hostname, edges: &BTreeSet<NodeName>) -> Hop {
        let edge = Vec::from_iter(edges.iter().map(NodeName::as_str)).join(" and ");
        let resolved = public_dns::resolve(self.master, hostname).await;
        match public_dns::judge(self.master, hostname, edges, &resolved) {
            None => Hop::ok(Hop::PUBLIC_DNS, format!("{hostname} resolves to {edge}")),
            Some((problem, _)) if public_dns::is_only_for_tests(self.master, hostname) => Hop::warning(
                Hop::PUBLIC_DNS,
                problem,
                "names under .test are in no public DNS; `mcp edge list` shows how to open it",
            ),
            Some((problem, fix)) => Hop::broken(Hop::PUBLIC_DNS, problem, fix),
        }
    }

    async fn probe(&self, node: &NodeName, request: ProbeRequest) -> ProbeResult {
        let ask =
            async { NodeClient::new(pool::connection(self.master, node)?).probe(request.clone()).await };
        match timeout(PROBE_PATIENCE, ask)
            .await
            .unwrap_or_else(|_| Err(Status::unavailable("it does not answer")))
        {
            Ok(result) => {
                let mut result = result.into_inner();
                self.master.observe(|fleet| result.report.take().map(|report| fleet.report(node, report)));
                result
            }
            Err(status) => ProbeResult {
                hops: self.try_from_here(node, &request, &dial::describe(&status)).await,
                ..ProbeResult::default()
            },
        }
    }

    /// A proxy serves without its agent, so a silent agent alone breaks nothing. Its listener is tried from here.
    async fn try_from_here(&self, node: &NodeName, request: &ProbeRequest, why: &str) -> Vec<Hop> {
        let address = self.master.read(|fleet| {
            let routes = &fleet.nodes.get(node)?.routing.routes;
            let route =
                routes.iter().find(|it| it.hostname == request.hostname && it.public == request.as_edge);
            route.map(|route| route.address.clone())
        });
        let (name, advice) = (
            if request.as_edge { Hop::EDGE_PROXY } else { Hop::WORKER_PROXY },
            format!("check that {node} is up and runs mcp-agent"),
        );
        let proxy = match address {
            _ if !request.protocol.is_empty() => {
                Hop::warning(name, format!("it can't be tested: {why}"), advice)
            }
            None => Hop::broken(name, why, advice),
            Some(address) => match timeout(CONNECT_PATIENCE, TcpStream::connect(&address)).await {
                Ok(Ok(_)) => Hop::warning(name, format!("{address} takes connections, but {why}"), advice),
                _ => Hop::broken(
                    name,
                    format!("{address} takes no connection, and {why}"),
                    format!("{advice} and mcp-proxy"),
                ),
            },
        };
        let untested = |hop| Hop::untested(hop, format!("{node}'s agent does not answer"));
        match request.as_edge {
            true => vec![untested(Hop::EDGE_CERTIFICATE), proxy, untested(Hop::OVERLAY)],
            false => vec![proxy, untested(Hop::CONTAINER_PORT)],
        }
    }

    fn state(&self, name: &ComponentName) -> Hop {
        const HOP: &str = Hop::CONTAINER_STATE;
        let (service, worker) = (self.service, self.worker);
        let placements = self
            .master
            .read(|fleet| fleet.service_view(service))
            .into_iter()
            .flat_map(|view| view.placements);
        let fresh = placements.filter(|placement| placement.node == worker.as_str() && !placement.stale);
        let Some(component) =
            fresh.flat_map(|placement| placement.components).find(|it| it.name == name.as_str())
        else {
            return Hop::broken(
                HOP,
                format!("{worker} does not say what {name} is doing"),
                format!("check that {worker} is up and runs mcp-agent"),
            );
        };
        let (state, detail) = (component.state(), &component.detail);
        let said = format!(
            "{name}: {state} on {worker}{}",
            if detail.is_empty() { String::new() } else { format!(" ({detail})") }
        );
        let logs = format!("see `mcp logs {service}/{name}`");
        match state {
            ComponentState::Running if component.unstable => {
                Hop::warning(HOP, said, logs).then(NextStep::ReadLogs)
            }
            ComponentState::Waiting if !detail.is_empty() => {
                Hop::warning(HOP, said, logs).then(NextStep::ReadLogs)
            }
            ComponentState::Running | ComponentState::Waiting => Hop::ok(HOP, said),
            ComponentState::Exited if self.has_no_route(name) => Hop::ok(HOP, said),
            ComponentState::Stopped | ComponentState::Exited => {
                Hop::broken(HOP, said, format!("run `mcp start {service}/{name}`")).then(NextStep::Start)
            }
            ComponentState::Paused => {
                Hop::broken(HOP, said, format!("run `mcp restart {service}/{name}`")).then(NextStep::Restart)
            }
            ComponentState::Unknown => {
                Hop::broken(HOP, said, format!("check the container engine on {worker}"))
            }
            ComponentState::Starting
            | ComponentState::Restarting
            | ComponentState::Unhealthy
            | ComponentState::CrashLoop
            | ComponentState::Failed => Hop::broken(HOP, said, logs).then(NextStep::ReadLogs),
        }
    }

    fn has_no_route(&self, name: &ComponentName) -> bool {
        self.master.read(|fleet| {
            fleet
                .services
                .get(self.service)
                .and_then(|it| it.spec.component(name))
                .is_some_and(|it| it.routes.is_empty())
        })
    }
}

fn replace(hops: &mut [Hop], hop: Hop) {
    if let Some(known) = hops.iter_mut().find(|known| known.name == hop.name) {
        *known = hop;
    }
}
