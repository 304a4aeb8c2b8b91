//! The `dns` and `edge` steps of an operation.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_proto::{
    Refusal,
    internal::PublishRequest,
    names::{Hostname, NodeName, ServiceName},
    node::CertificateSource,
    publication::{Content, PublicPort, PublicRoute, Publication},
    spec::ServiceSpec,
    v1::{Outcome, RouteView, Step},
};
use tracing::warn;

use super::{mcns, resync::refresh};
use crate::{
    agents::{public_dns, publish::send},
    model::{fleet::Fleet, records::Write, routing::is_whole_port},
    state::Master,
};

pub(super) const NAMES_PATIENCE: Duration = Duration::from_secs(5);

/// Gathers what a step has to say. Its worst finding is its outcome.
#[derive(Default)]
struct Findings {
    results: Vec<String>,
    warnings: Vec<String>,
    failures: Vec<String>,
}

impl Findings {
    fn into_step(self, name: &str) -> Step {
        let results = self.results.join("; ");
        match (self.failures.is_empty(), self.warnings.is_empty()) {
            (false, _) => Step::new(name, None, Outcome::Failed, self.failures.join("; ")),
            (true, false) => Step::with_warning(name, results, self.warnings.join("; ")),
            (true, true) => Step::new(name, None, Outcome::Ok, results),
        }
    }
}

/// Brings the service's names and public routes into line with where it is now placed.
pub async fn run_steps(master: &Master, service: &ServiceName) {
    let record = |step| master.observe(|fleet| fleet.record_step(service, step));
    let (before, wanted) =
        master.read(|fleet| (fleet.published(service), fleet.wanted_content(service, &BTreeMap::new())));
    let wanted = match wanted {
        Ok(wanted)
            if wanted == Content::default() && !master.read(|fleet| may_be_published(fleet, service)) =>
        {
            return;
        }
        _ if master.read(|fleet| has_only_its_name(fleet, service, &before)) => {
            return publish_name(master, service).await;
        }
        Ok(wanted) => wanted,
        Err(refusal) => return record(Step::new("dns", None, Outcome::Failed, refusal.message)),
    };
    record(Step::new("dns", None, Outcome::Running, ""));

    let hostnames = Vec::from_iter(BTreeSet::from_iter(wanted.public_names().map(|(hostname, _)| hostname)));
    let resolved = join_all(hostnames.iter().map(|hostname| public_dns::resolve(master, hostname))).await;
    let decide = |fleet: &Fleet| {
        let mut edges = BTreeMap::new();
        for (hostname, addresses) in hostnames.iter().zip(&resolved) {
            let (addresses, present) =
                (addresses.as_ref().ok().cloned(), fleet.present_edges(service, hostname));
            edges.insert((*hostname).clone(), fleet.choose_edges(&addresses.unwrap_or_default(), present)?);
        }
        let publication =
            fleet.publication(service, fleet.wanted_content(service, &edges)?, Timestamp::now());
        Ok((publication.clone(), vec![Write::Publication(publication)]))
    };
    let publication = match master.commit_or_defer(decide, |_, writes, _| writes).await {
        Ok(publication) => publication,
        Err(refusal) => return record(Step::new("dns", None, Outcome::Failed, refusal.message)),
    };
    record(names(master, &publication, &before).await.into_step("dns"));

    if !publication.content.edges().is_empty() || !before.edges().is_empty() {
        record(Step::new("edge", None, Outcome::Running, ""));
        let mut findings = public_routes(master, &publication, &before).await;
        for (hostname, addresses) in hostnames.iter().zip(&resolved) {
            let judged =
                public_dns::judge(master, hostname, &publication.content.edges_of(hostname), addresses);
            let judged = judged.filter(|_| !public_dns::is_only_for_tests(master, hostname));
            findings.warnings.extend(judged.map(|(problem, fix)| format!("{problem}: {fix}")));
        }
        record(findings.into_step("edge"));
    }
}

/// Takes off the edges whatever would lead them to a route that is private in `spec`, before that version gets traffic.
/// Returns the edges that had some.
pub async fn withdraw(master: &Master, spec: &ServiceSpec) -> Result<BTreeSet<NodeName>, Refusal> {
    let withdrawn = |fleet: &Fleet| {
        let before = fleet.published(&spec.name);
        let content = Some(fleet.without_exposure(before.clone(), spec)).filter(|it| *it != before)?;
        Some((
            before.edges().into_iter().cloned().collect(),
            fleet.publication(&spec.name, content, Timestamp::now()),
        ))
    };
    if master.read(withdrawn).is_none() {
        return Ok(BTreeSet::new());
    }
    let decide = |fleet: &Fleet| {
        let (edges, publication) = withdrawn(fleet).unzip();
        Ok((edges.unwrap_or_default(), publication.map(Write::Publication).into_iter().collect()))
    };
    master.commit(decide).await
}

/// Fails unless each of the edges has the service's publication.
pub async fn confirm(
    master: &Master,
    service: &ServiceName,
    edges: &BTreeSet<NodeName>,
) -> Result<(), String> {
    let publications = master.read(|fleet| Vec::from_iter(fleet.publications.get(service).map(Into::into)));
    let request = PublishRequest { publications, ..PublishRequest::default() };
    for report in join_all(edges.iter().map(|edge| send(master, edge, request.clone(), NAMES_PATIENCE))).await
    {
        report?;
    }
    Ok(())
}

fn has_only_its_name(fleet: &Fleet, service: &ServiceName, published: &Content) -> bool {
    let mut reported = fleet.nodes.values().flat_map(|node| node.public_routes());
    fleet.services.get(service).is_some_and(|it| it.spec.routes().next().is_none())
        && published.edges().is_empty()
        && !reported.any(|route| route.service == service.as_str())
}

/// No route depends on it, so the operation does not wait for the nodes.
async fn publish_name(master: &Master, service: &ServiceName) {
    let outdated = |fleet: &Fleet| {
        let wanted = fleet
            .wanted_content(service, &BTreeMap::new())
            .ok()
            .filter(|it| *it != fleet.published(service))?;
        Some(fleet.publication(service, wanted, Timestamp::now()))
    };
    if let Err(refusal) = refresh(master, outdated).await {
        warn!(%service, error = refusal.message, "cannot publish");
    }
}

async fn names(master: &Master, publication: &Publication, before: &Content) -> Findings {
    let mut findings = Findings::default();
    let content = &publication.content;
    let request = PublishRequest { publications: vec![publication.into()], ..PublishRequest::default() };
    let nodes = master.read(|fleet| Vec::from_iter(fleet.nodes.keys().cloned()));
    let tell = async |node| match send(master, node, request.clone(), NAMES_PATIENCE).await {
        Ok(report) if report.dns_error.is_empty() || content.names.is_empty() => None,
        Ok(report) => Some(format!("{node} does not answer for the zone: {}", report.dns_error)),
        Err(why) => Some(format!("{why}, and is told when it answers")),
    };
    let (told, outside) = tokio::join!(
        join_all(nodes.iter().map(tell)),
        update_mcns(master, &publication.service, content, before)
    );

    let problems: Vec<_> = told.into_iter().flatten().collect();
    let is_nowhere = problems.len() == nodes.len() && master.config.mcns.is_none();
    if is_nowhere { &mut findings.failures } else { &mut findings.warnings }
        .extend(problems.into_iter().take(3));
    findings.failures.extend(outside.err().map(|error| format!("{error:#}")));
    let addresses: Vec<_> = content.addresses.iter().map(ToString::to_string).collect();
    findings.results.extend(content.names.iter().map(|name| format!("{name} is {}", addresses.join(", "))));
    findings
}

pub(super) async fn update_mcns(
    master: &Master,
    service: &ServiceName,
    content: &Content,
    before: &Content,
) -> anyhow::Result<()> {
    let Some(config) = &master.config.mcns else { return Ok(()) };
    let zone = master.config.zone();
    // The service's own name is always looked at, so that a repeated operation mends an earlier failure.
    let names: BTreeSet<Hostname> =
        content.names.iter().chain(&before.names).cloned().chain([zone.of_service(service)]).collect();
    for name in names.iter().filter(|name| name.is_within(&zone)) {
        let addresses = if content.names.contains(name) { &*content.addresses } else { &[] };
        mcns::set(config, &zone, name, addresses, &before.addresses).await?;
    }
    Ok(())
}

async fn public_routes(master: &Master, publication: &Publication, before: &Content) -> Findings {
    let mut findings = Findings::default();
    let Content { public_routes: routes, public_ports: ports, .. } = &publication.content;
    let edges = &publication.content.edges() | &before.edges();
    let request = PublishRequest {
        publications: vec![publication.into()],
        await_certificates: true,
        ..PublishRequest::default()
    };
    let patience = master.config.timeouts.edge_route.0;
    let reports = join_all(edges.iter().map(|edge| send(master, edge, request.clone(), patience))).await;
    for (edge, report) in edges.into_iter().zip(reports) {
        let report = match report {
            Ok(report) => report,
            Err(why) => {
                findings.failures.push(format!("{why}; the change is stored, and is made when it can be"));
                continue;
            }
        };
        let served =
            report.routes.iter().filter(|it| it.public && it.service == publication.service.as_str());
        for PublicPort { protocol, public_port: port, .. } in ports.iter().filter(|port| port.edge == *edge) {
            let is_it = |it: &&RouteView| {
                it.mode == protocol.as_str()
                    && it.address.parse().is_ok_and(|at: SocketAddr| at.port() == *port)
            };
            match served.clone().filter(is_it).map(|it| &it.error).max() {
                None => findings.failures.push(format!("{edge} has not taken port {port}/{protocol}")),
                Some(error) if !error.is_empty() => {
                    findings.failures.push(format!("port {port}/{protocol} on {edge}: {error}"))
                }
                Some(_) => findings.results.push(format!("port {port}/{protocol} is on {edge}")),
            }
        }
        for PublicRoute { hostname, path, redirect_to, .. } in
            routes.iter().filter(|route| route.edge == *edge)
        {
            let is_it = |it: &&RouteView| {
                it.hostname == hostname.as_str()
                    && it.path == path.as_str()
                    && !is_whole_port(it)
                    && it.redirect_to.is_empty() == redirect_to.is_none()
            };
            match served.clone().find(is_it) {
                None => {
                    findings.failures.push(format!("{edge} has not taken the route for {hostname}{path}"))
                }
                Some(route) if !route.error.is_empty() => {
                    findings.failures.push(format!("{hostname}{path} on {edge}: {}", route.error))
                }
                Some(route) => {
                    let url = hostname.https_url(report.public_port.try_into().ok())
                        + path.as_str().trim_start_matches('/');
                    findings.results.push(format!("{url} is on {edge}"));
                    // No public authority signs for a name under .test, so there is nothing to act on.
                    if route.certificate_source.parse() == Ok(CertificateSource::BuiltIn)
                        && !public_dns::is_only_for_tests(master, hostname)
                    {
                        findings.warnings.push(
                            "its certificate is from the built-in CA, which browsers won't trust".into(),
                        );
                    }
                }
            }
        }
    }
    findings.warnings.dedup();
    findings
}

/// By the master's record or, if that is lost, by any node's word.
fn may_be_published(fleet: &Fleet, service: &ServiceName) -> bool {
    let mut reported = fleet.nodes.values().flat_map(|node| node.public_routes());
    fleet.publications.get(service).is_some_and(|it| it.is_purged || it.content != Content::default())
        || reported.any(|route| route.service == service.as_str())
}
