//! This node's share of `mcp why`: its hops of a request, each tested now and by itself.

pub mod probe;
mod whole_port;

use std::{collections::BTreeSet, sync::Arc};

use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_chassis::database::lock;
use mcp_proto::{
    internal::{ProbeRequest, ProbeResult, ProxyStatus},
    names::{ComponentName, Hostname, NodeName, ServiceName},
    node::CertificateSource,
    spec::{Protocol, RouteMode, RuntimeKind, ServedName},
    tls,
    v1::Hop,
};
use probe::{Manner, Reply, probe};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tonic::Status;

use super::{
    Router,
    entry::{Entry, Origin},
    table,
};
use crate::{machine::ports::BACKEND_IP, store::ServiceRecord};

/// The service on this node, and those of its components that run.
pub struct Running {
    pub record: ServiceRecord,
    pub components: BTreeSet<ComponentName>,
}

/// What one probe has to go on.
struct Scene<'a> {
    router: &'a Router,
    node: &'a NodeName,
    service: ServiceName,
    hostname: Hostname,
    /// One that the route serves.
    path: String,
    status: Result<ProxyStatus, String>,
    /// What the proxy trusts in a backend.
    roots: Arc<RootCertStore>,
}

impl Router {
    pub async fn probe(
        &self,
        request: ProbeRequest,
        running: Option<Running>,
    ) -> Result<ProbeResult, Status> {
        let site = self.site().map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        let (roots_pem, zone) = {
            let stored = self.stored.lock().await;
            (table::backend_roots(&site, &stored), stored.zone())
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(roots_pem.as_bytes()).flatten());
        let scene = Scene {
            router: self,
            node: &self.host.owner.node,
            service: request.service.parse()?,
            hostname: request.hostname.parse()?,
            path: format!("{}/", request.path),
            status: self.proxy.status().await.map_err(|error| format!("{error:#}")),
            roots: Arc::new(roots),
        };
        let whole_port = request.protocol.parse::<Protocol>().ok().filter(|_| !request.protocol.is_empty());
        let is_it = |entry: &&Entry| {
            let port = match entry.origin {
                Origin::Edge { backend_port, .. } => backend_port,
                Origin::Service(_) | Origin::Manual => entry.listener.port,
            };
            let is_named = entry.hostname == scene.hostname && entry.path.as_str() == request.path;
            entry.is_public() == request.as_edge
                && (entry.service(), entry.whole_port) == (Some(&scene.service), whole_port)
                && (u32::from(port) == request.port || request.as_edge && whole_port.is_none())
                && (is_named || whole_port.is_some())
        };
        let entry = lock(&self.shown).entries.iter().find(is_it).cloned();
        if request.as_edge {
            return Ok(if whole_port.is_some() {
                scene.edge_port(entry).await
            } else {
                scene.as_edge(entry).await
            });
        }

        let spec = running.as_ref().and_then(|it| it.record.assignment.spec.as_ref());
        let mut served = spec.into_iter().flat_map(|spec| spec.served_names(&zone));
        let served = served.find(|it| {
            it.hostname == scene.hostname
                && (u32::from(it.route.port), it.route.rules.path.as_str(), it.route.mode.whole_port())
                    == (request.port, &request.path, whole_port)
        });
        let port = served.as_ref().zip(running.as_ref()).and_then(|(served, running)| {
            let name = running.components.get(&served.component.name)?;
            running.record.component(name).ports.get(&served.route.backend_key()).copied()
        });
        let container = async {
            match served.as_ref().zip(port) {
                Some((served, port)) if whole_port.is_some() => scene.container_socket(served, port).await,
                Some((served, port)) => scene.container_port(served, port).await,
                None => Hop::untested(Hop::CONTAINER_PORT, "the component is not running"),
            }
        };
        let (proxy, container) = tokio::join!(scene.worker_proxy(entry), container);
        Ok(ProbeResult { hops: vec![proxy, container], ..ProbeResult::default() })
    }
}

impl Scene<'_> {
    fn no_route(&self, hop: &str) -> Hop {
        let detail = format!("{} has no route for {}", self.node, self.hostname);
        Hop::broken(hop, detail, format!("run `mcp deploy {}`", self.service))
    }

    /// What the proxy itself says is wrong, before anything is asked of its listener.
    fn proxy_trouble(&self, hop: &str, entry: &Entry) -> Option<Hop> {
        let status = match &self.status {
            Ok(status) => status,
            Err(why) => {
                return Some(Hop::broken(hop, why.clone(), format!("start mcp-proxy on {}", self.node)));
            }
        };
        let (listener, _) = table::find(entry, status).filter(|(listener, _)| !listener.error.is_empty())?;
        let advice = format!("free that port on {}, or let mcp-proxy bind it", self.node);
        Some(Hop::broken(hop, listener.error.clone(), advice))
    }

    fn listener_failure(&self, hop: &str, entry: &Entry, reply: &Reply) -> Hop {
        let why = match reply {
            Reply::Refused => "the connection is refused",
            Reply::Unreachable(why) | Reply::NoHandshake(why) | Reply::BadCertificate(why) => why,
            Reply::Untrusted => "its certificate is not from this fleet's authority",
            Reply::Open | Reply::Silent | Reply::HungUp | Reply::Answered { .. } => "it drops the request",
        };
        Hop::broken(
            hop,
            format!("{}: {why}", entry.address),
            format!("read mcp-proxy's log on {}, and restart it", self.node),
        )
    }

    async fn as_edge(&self, entry: Option<Entry>) -> ProbeResult {
        let Some(entry) = entry else {
            let untested = |hop| Hop::untested(hop, "there is no route");
            let hops =
                vec![untested(Hop::EDGE_CERTIFICATE), self.no_route(Hop::EDGE_PROXY), untested(Hop::OVERLAY)];
            return ProbeResult { hops, ..ProbeResult::default() };
        };
        // Any client's roots will do here, and not only those that the proxy trusts in a backend.
        let mut roots = tls::roots(None).unwrap_or_else(|_| RootCertStore::empty());
        roots.extend(self.roots.roots.iter().cloned());
        let (address, roots) = (entry.address.to_string(), Arc::new(roots));
        let request =
            probe(&address, Manner { hostname: &self.hostname, roots: Some(&roots), path: Some(&self.path) });
        let (reply, (overlay, refused)) = tokio::join!(request, self.overlay(&entry));

        let certificate = self.edge_certificate(&entry, &reply);
        let is_routed = self.status.as_ref().is_ok_and(|status| table::find(&entry, status).is_some());
        let proxy = self.proxy_trouble(Hop::EDGE_PROXY, &entry).unwrap_or_else(|| match &reply {
            _ if !is_routed => Hop::untested(Hop::EDGE_PROXY, "it runs, and the route is held back"),
            Reply::Answered { status, .. } => {
                Hop::ok(Hop::EDGE_PROXY, format!("{} answers on {address} with {status}", self.node))
            }
            Reply::Untrusted | Reply::BadCertificate(_) | Reply::Silent => {
                Hop::ok(Hop::EDGE_PROXY, format!("{} answers on {address}", self.node))
            }
            failure => self.listener_failure(Hop::EDGE_PROXY, &entry, failure),
        });
        let request_failure = match reply {
            // Its `allow` list may well leave this node out.
            Reply::Answered { proxy_error: Some(cause), .. } if cause != "http_request_denied" => cause,
            _ => String::new(),
        };
        ProbeResult { hops: vec![certificate, proxy, overlay], refused, request_failure, report: None }
    }

    fn edge_certificate(&self, entry: &Entry, reply: &Reply) -> Hop {
        const HOP: &str = Hop::EDGE_CERTIFICATE;
        let (hostname, node, source) = (&self.hostname, self.node, entry.source().unwrap_or_default());
        let advice = match source {
            CertificateSource::File => {
                format!("put a valid full chain and its key in [edge] cert_dir on {node}")
            }
            CertificateSource::Acme if self.router.host.config.acme_zone(hostname).is_some() => {
                format!("check [acme.dns] on {node}, then deploy again")
            }
            CertificateSource::Acme => {
                format!("let the ACME authority reach {hostname} on port 80, then deploy again")
            }
            CertificateSource::BuiltIn => format!("let {node} reach the master, then deploy again"),
        };
        if let Some(why) = table::missing_certificate(entry, &self.router.certificates) {
            return Hop::broken(HOP, why, advice);
        }
        let view = table::view(entry, self.status.as_ref(), &self.router.certificates);
        let flaw = self
            .status
            .as_ref()
            .ok()
            .and_then(|status| table::find(entry, status))
            .map(|(_, route)| &route.error);
        let flaw = flaw.filter(|flaw| !flaw.is_empty());
        let Some(expires) = view.certificate.and_then(|served| served.not_after.parse::<Timestamp>().ok())
        else {
            return flaw
                .map_or(Hop::untested(HOP, "it is not being served"), |flaw| Hop::broken(HOP, flaw, advice));
        };
        let left = expires.duration_since(Timestamp::now());
        let summary = format!("{source}, valid until {expires:.0} ({} days)", left.as_hours() / 24);
        match (reply, flaw) {
            _ if left.is_negative() => Hop::broken(
                HOP,
                format!("it expired at {expires:.0}. {}", view.renewal_error).trim_end(),
                advice,
            ),
            (Reply::BadCertificate(flaw), _) | (Reply::Untrusted, Some(flaw)) => {
                Hop::broken(HOP, flaw, advice)
            }
            (_, Some(flaw)) => Hop::warning(HOP, format!("{summary}; {flaw}"), advice),
            _ if !view.renewal_error.is_empty() => {
                Hop::warning(HOP, format!("{summary}; {}", view.renewal_error), advice)
            }
            _ if source == CertificateSource::BuiltIn => Hop::warning(
                HOP,
                summary,
                format!("browsers don't trust the fleet's own authority; set [acme] on {node}"),
            ),
            (Reply::Untrusted, None) => Hop::warning(
                HOP,
                summary,
                format!("its authority is not one that {node} trusts, so clients may not"),
            ),
            _ => Hop::ok(HOP, summary),
        }
    }

    /// Also returns whether the worker's machine refused the connection.
    async fn overlay(&self, entry: &Entry) -> (Hop, bool) {
        const HOP: &str = Hop::OVERLAY;
        if !entry.problem.is_empty() {
            let advice = format!("add the overlay's network to [edge] overlay_networks on {}", self.node);
            return (Hop::broken(HOP, &entry.problem, advice), false);
        }
        let is_here = |service| {
            lock(&self.router.services).get(service).is_some_and(|it| {
                it.record
                    .assignment
                    .spec
                    .as_ref()
                    .is_some_and(|spec| spec.replicas == mcp_proto::spec::Replicas::ONE)
            })
        };
        if matches!(&entry.origin, Origin::Edge { service: Some(service), .. } if is_here(service)) {
            return (Hop::ok(HOP, "not crossed: the edge runs the service itself"), false);
        }
        if entry.whole_port == Some(Protocol::Udp) {
            return (Hop::untested(HOP, whole_port::NO_HANDSHAKE), false);
        }
        let manner = Manner { hostname: &self.hostname, roots: None, path: None };
        let replies = join_all(entry.backends.iter().map(|backend| probe(backend, manner))).await;
        for (backend, reply) in entry.backends.iter().zip(&replies) {
            if let Reply::Unreachable(why) = reply {
                let advice = "check the overlay and the firewalls between the two nodes";
                return (
                    Hop::broken(HOP, format!("{} can't reach {backend}: {why}", self.node), advice),
                    false,
                );
            }
        }
        let refused = replies.iter().any(|reply| matches!(reply, Reply::Refused));
        (Hop::ok(HOP, format!("{} reaches {}", self.node, entry.backends.join(", "))), refused)
    }

    async fn worker_proxy(&self, entry: Option<Entry>) -> Hop {
        const HOP: &str = Hop::WORKER_PROXY;
        let Some(entry) = entry else { return self.no_route(HOP) };
        if let Some(trouble) = self.proxy_trouble(HOP, &entry) {
            return trouble;
        }
        let error = table::view(&entry, self.status.as_ref(), &self.router.certificates).error;
        if !error.is_empty() {
            return Hop::broken(HOP, error, format!("mend that, then run `mcp deploy {}`", self.service));
        }
        if let Some(hop) = self.unasked_socket(HOP, &entry) {
            return hop;
        }
        let roots =
            Some(&self.roots).filter(|_| entry.source().is_some_and(|it| it != CertificateSource::Acme));
        match probe(&entry.address.to_string(), Manner { hostname: &self.hostname, roots, path: None }).await
        {
            Reply::Open => {
                Hop::ok(HOP, format!("{} answers on {} ({})", self.node, entry.address, entry.mode()))
            }
            failure => self.listener_failure(HOP, &entry, &failure),
        }
    }

    async fn container_port(&self, served: &ServedName<'_>, port: u32) -> Hop {
        const HOP: &str = Hop::CONTAINER_PORT;
        let ServedName { component, route, .. } = served;
        let (name, is_l7) = (&component.name, route.mode == RouteMode::L7);
        let own_port = route.container_port.map_or(format!("$PORT ({port})"), |own| format!("port {own}"));
        let roots = Some(&self.roots).filter(|_| !is_l7 || route.backend_tls);
        // Behind l4 only an edge verifies the component. Other clients have their own ideas of whom to trust.
        let is_verified = is_l7 || route.public;
        let trust = "have it use $MCP_TLS_CERT and $MCP_TLS_KEY, or a certificate from an authority in [edge] backend_ca";
        match probe(
            &format!("{BACKEND_IP}:{port}"),
            Manner {
                hostname: &self.hostname,
                roots,
                path: is_l7.then_some(if route.rules.strip_path { "/" } else { &self.path }),
            },
        )
        .await
        {
            Reply::Answered { status, .. } if status.starts_with("HTTP 5") => Hop::warning(
                HOP,
                format!("{name} answers on {own_port} with {status}"),
                format!("see `mcp logs {}`", self.service),
            ),
            Reply::Answered { status, .. } => {
                Hop::ok(HOP, format!("{name} answers on {own_port} with {status}"))
            }
            Reply::Untrusted if is_l7 => {
                Hop::broken(HOP, format!("{name}'s certificate is from an unknown authority"), trust)
            }
            Reply::BadCertificate(flaw) if is_verified => {
                Hop::broken(HOP, format!("{name}'s certificate: {flaw}"), trust)
            }
            Reply::Open | Reply::Untrusted | Reply::BadCertificate(_) => {
                Hop::ok(HOP, format!("{name} speaks TLS on {own_port}"))
            }
            Reply::NoHandshake(why) => {
                let advice = "for plain HTTP, set mode = \"l7\" and no `backend_tls`; for any other protocol, as a database's, mode = \"tcp\"";
                Hop::broken(HOP, format!("{name} does not speak TLS on {own_port}: {why}"), advice)
            }
            Reply::Silent => {
                let detail =
                    format!("{name} takes a connection on {own_port}, and does not answer within 2 s");
                Hop::broken(
                    HOP,
                    detail,
                    format!("see `mcp logs {0}`, or run `mcp restart {0}`", self.service),
                )
            }
            Reply::Refused | Reply::Unreachable(_) | Reply::HungUp => {
                let address = if component.runtime == RuntimeKind::Process { "$HOST" } else { "0.0.0.0" };
                let advice = format!(
                    "have it listen on {address} at that port, or set `container_port` to the one it uses"
                );
                Hop::broken(HOP, format!("{name} does not answer on {own_port}"), advice)
            }
        }
    }
}
