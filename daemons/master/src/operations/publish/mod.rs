//! The `dns` and `edge` steps of an operation, and keeping every node's copy of the names up to date.

pub mod mcns;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_chassis::stream::detached;
use mcp_proto::{
    dial,
    internal::{PublishRequest, RoutingReport, node_client::NodeClient},
    names::{Hostname, NodeName, ServiceName},
    node::CertificateSource,
    publication::{Content, Publication},
    store,
    v1::{Outcome, Step},
};
use tokio::time::timeout;
use tonic::Status;
use tracing::warn;

use crate::{
    agents::{pool, public_dns},
    model::{fleet::Fleet, records::Write},
    state::Master,
};

const NAMES_PATIENCE: Duration = Duration::from_secs(5);
const PER_MESSAGE: usize = 1000;

/// Gathers what a step has to say. Its worst finding is its outcome.
#[derive(Default)]
struct Findings {
    results: Vec<String>,
    warnings: Vec<String>,
    failures: Vec<String>,
}

impl Findings {
    fn into_step(self, name: &str) -> Step {
        match (self.failures.is_empty(), self.warnings.is_empty()) {
            (false, _) => Step::new(name, None, Outcome::Failed, self.failures.join("; ")),
            (true, false) => Step::new(
                name,
                None,
                Outcome::Warning,
                [self.results.join("; "), self.warnings.join("; ")]
                    .join(Step::BUT)
                    .trim_start_matches(Step::BUT),
            ),
            (true, true) => Step::new(name, None, Outcome::Ok, self.results.join("; ")),
        }
    }
}

async fn send(
    master: &Master,
    node: &NodeName,
    request: PublishRequest,
    patience: Duration,
) -> Result<RoutingReport, String> {
    let mut client =
        NodeClient::new(pool::connection(master, node).map_err(|status| status.message().to_owned())?)
            .max_decoding_message_size(pool::LARGEST_REPORT);
    let reply = timeout(patience, client.publish(request))
        .await
        .map_err(|_| format!("{node} did not answer in time"))?;
    let report = reply.map_err(|status| format!("{node}: {}", dial::describe(&status)))?.into_inner();
    master.observe(|fleet| fleet.reroute(node, report.clone()));
    Ok(report)
}

/// Brings the service's names and public routes into line with where it is now placed.
pub async fn run_steps(master: &Master, service: &ServiceName) {
    let record = |step| master.observe(|fleet| fleet.record_step(service, step));
    let (before, wanted) =
        master.read(|fleet| (fleet.published(service), fleet.wanted_content(service, &BTreeMap::new())));
    let wanted = match wanted {
        Ok(wanted)
            if wanted == Content::default() && !master.read(|fleet| fleet.may_be_published(service)) =>
        {
            return;
        }
        Ok(wanted) => wanted,
        Err(status) => return record(Step::new("dns", None, Outcome::Failed, status.message())),
    };
    record(Step::new("dns", None, Outcome::Running, ""));

    let hostnames = Vec::from_iter(wanted.public_routes.keys());
    let resolved = join_all(hostnames.iter().map(|hostname| public_dns::resolve(master, hostname))).await;
    let decide = |fleet: &Fleet| {
        let mut edges = BTreeMap::new();
        for ((hostname, present), addresses) in wanted.public_routes.iter().zip(&resolved) {
            let edge =
                fleet.choose_edge(addresses.as_ref().unwrap_or(&BTreeSet::new()), Some(&present.edge))?;
            edges.insert(hostname.clone(), edge);
        }
        let publication =
            fleet.publication(service, fleet.wanted_content(service, &edges)?, Timestamp::now());
        Ok((publication.clone(), vec![Write::Publication(publication)]))
    };
    let publication = match master.commit(decide).await {
        Ok(publication) => publication,
        Err(status) => return record(Step::new("dns", None, Outcome::Failed, status.message())),
    };
    record(names(master, &publication, &before).await.into_step("dns"));

    if !hostnames.is_empty() || !before.public_routes.is_empty() {
        record(Step::new("edge", None, Outcome::Running, ""));
        let mut findings = public_routes(master, &publication, &before).await;
        for ((hostname, route), addresses) in publication.content.public_routes.iter().zip(&resolved) {
            let judged = public_dns::judge(master, hostname, &route.edge, addresses);
            findings.warnings.extend(judged.map(|(problem, fix)| format!("{problem}: {fix}")));
        }
        record(findings.into_step("edge"));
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

async fn update_mcns(
    master: &Master,
    service: &ServiceName,
    content: &Content,
    before: &Content,
) -> anyhow::Result<()> {
    let Some(config) = &master.config.mcns else { return Ok(()) };
    let (zone, none) = (master.config.zone(), BTreeSet::new());
    // The service's own name is always looked at, so that a repeated operation mends an earlier failure.
    let names: BTreeSet<Hostname> =
        content.names.iter().chain(&before.names).cloned().chain([zone.of_service(service)]).collect();
    for name in names.iter().filter(|name| name.is_within(&zone)) {
        let addresses = if content.names.contains(name) { &content.addresses } else { &none };
        mcns::set(config, &zone, name, addresses, &before.addresses).await?;
    }
    Ok(())
}

async fn public_routes(master: &Master, publication: &Publication, before: &Content) -> Findings {
    let mut findings = Findings::default();
    let routes = &publication.content.public_routes;
    let edges: BTreeSet<_> =
        routes.values().chain(before.public_routes.values()).map(|route| &route.edge).collect();
    let request = PublishRequest {
        publications: vec![publication.into()],
        await_certificates: true,
        revocations: None,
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
        for hostname in routes.iter().filter(|(_, route)| route.edge == *edge).map(|(hostname, _)| hostname) {
            match report.routes.iter().find(|route| route.public && route.hostname == hostname.as_str()) {
                None => findings.failures.push(format!("{edge} has not taken the route for {hostname}")),
                Some(route) if !route.error.is_empty() => {
                    findings.failures.push(format!("{hostname} on {edge}: {}", route.error))
                }
                Some(route) => {
                    let url = hostname.https_url(report.public_port.try_into().ok());
                    findings.results.push(format!("{url} is on {edge}"));
                    if route.certificate_source.parse() == Ok(CertificateSource::BuiltIn) {
                        findings.warnings.push(
                            "its certificate is from the built-in CA, which browsers won't trust".into(),
                        );
                    }
                }
            }
        }
    }
    findings
}

/// Publishes again what a node's new address, a new zone or a crash has left out of date.
async fn refresh(master: &Master, node: &NodeName) -> Result<(), Status> {
    let outdated = |fleet: &Fleet| {
        let mut idle =
            fleet.nodes.get(node)?.placed.iter().filter(|service| fleet.running_operation(service).is_none());
        idle.find_map(|service| {
            let (before, wanted) =
                (fleet.published(service), fleet.wanted_content(service, &BTreeMap::new()).ok()?);
            (before != wanted).then(|| (fleet.publication(service, wanted, Timestamp::now()), before))
        })
    };
    let decide = |fleet: &Fleet| {
        let found = outdated(fleet);
        let writes = found.iter().map(|(publication, _)| Write::Publication(publication.clone())).collect();
        Ok((found, writes))
    };
    while let Some((publication, before)) = master.commit(decide).await? {
        pool::resync_all(master);
        if let Err(error) = update_mcns(master, &publication.service, &publication.content, &before).await {
            warn!(error = format!("{error:#}"), "MCNS is out of date");
        }
    }
    Ok(())
}

/// Sends the node every publication after the generation `sent`, and moves that on.
pub async fn catch_up(master: &Arc<Master>, node: &NodeName, sent: &mut u64) {
    let until = master.trust.revocations();
    if !until.is_empty() {
        let request =
            PublishRequest { revocations: Some(store::Revocations { until }), ..PublishRequest::default() };
        if let Err(why) = send(master, node, request, NAMES_PATIENCE).await {
            warn!(why, "cannot send revocations");
        }
    }
    let (owned, name) = (master.clone(), node.clone());
    if let Err(status) = detached(async move { refresh(&owned, &name).await }).await {
        warn!(error = status.message(), "cannot publish");
    }
    let (missed, newest) = master.read(|fleet| {
        let all = fleet.publications.values().take_while(|_| fleet.last_publication > *sent);
        let missed = all.filter(|publication| publication.generation > *sent);
        (missed.map(store::Publication::from).collect::<Vec<_>>(), fleet.last_publication)
    });
    for some in missed.chunks(PER_MESSAGE) {
        let request = PublishRequest { publications: some.to_vec(), ..PublishRequest::default() };
        if let Err(why) = send(master, node, request, NAMES_PATIENCE * 6).await {
            return warn!(why, "cannot send names");
        }
    }
    *sent = newest;
}

impl Fleet {
    /// By the master's record or, if that is lost, by any node's word.
    fn may_be_published(&self, service: &ServiceName) -> bool {
        let mut reported = self.nodes.values().flat_map(|node| node.public_routes());
        self.published(service) != Content::default()
            || reported.any(|route| route.service == service.as_str())
    }
}

pub async fn ask_for_report(master: &Master, node: &NodeName) {
    let _ = send(master, node, PublishRequest::default(), NAMES_PATIENCE).await;
}
