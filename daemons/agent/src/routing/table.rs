//! From the planned entries to the proxy's table, and from the proxy's status back to a report.

use std::collections::BTreeMap;

use ipnet::IpNet;
use mcp_proto::{
    dial::ListenAddress,
    files,
    internal::ProxyStatus,
    names::or_empty,
    spec,
    store::{BackendTls, Listener, PlainListener, ProxyRoute, ProxyTable, RouteRules, Zone, ZoneRecord},
    v1::{ProxyListenerInfo, ProxyRouteInfo, RouteView},
};
use prost::Message;
use tracing::warn;

use super::{
    certificates::{Certificates, Wanted},
    entry::{Credential, Entry, Onward, Origin},
    plan::{Site, Stored},
};

/// Spans a drain and a stop at their default of 10 s each, and a start.
const HOLD_SECONDS: u32 = 30;

/// The authorities that a backend's certificate may come from.
pub fn backend_roots(site: &Site, stored: &Stored) -> String {
    let own = site.config.edge.backend_ca.as_deref().map(files::read_text).transpose();
    let own = own.inspect_err(|error| warn!(error = format!("{error:#}"), "cannot use [edge] backend_ca"));
    format!(
        "{}\n{}",
        or_empty(stored.settings.as_ref().map(|it| &it.root_pem)),
        own.ok().flatten().unwrap_or_default()
    )
}

/// `None` if it can't be served: no certificate, no route.
fn route(entry: &Entry, certificates: &Certificates, trust: &BackendTls) -> Option<ProxyRoute> {
    let certificate = match &entry.credential {
        _ if !entry.problem.is_empty() => return None,
        // A refused connection is all that tells a client, or an edge, to try another copy.
        _ if entry.whole_port.is_some() && entry.backends.is_empty() && !entry.is_held => return None,
        Credential::None => None,
        Credential::Files(files) => Some(files.clone()),
        Credential::Managed(wanted) => Some(certificates.files(wanted)?),
    };
    let tls = |client_certificate| Some(BackendTls { client_certificate, ..trust.clone() });
    let mut rules = Some(entry.rules.clone()).filter(|rules| *rules != RouteRules::default());
    if let Some(tls) = rules.as_mut().and_then(|rules| rules.forward_auth.as_mut()?.tls.as_mut()) {
        *tls = BackendTls { system_roots: tls.system_roots, ..trust.clone() };
    }
    let is_plain = rules.is_none() && entry.path.is_root();
    Some(ProxyRoute {
        path: entry.path.to_string(),
        rules,
        verifier_paths: entry.verifier_paths.clone(),
        proxy_protocol: entry.proxy_protocol.clone(),
        hold_seconds: if entry.is_held { HOLD_SECONDS } else { 0 },
        hostname: entry.hostname.to_string(),
        mode: if is_plain { entry.mode().to_string() } else { ProxyRoute::WITH_RULES.into() },
        backends: entry.backends.clone(),
        certificate,
        backend_tls: match entry.onward {
            Onward::Plain => None,
            Onward::Tls => tls(None),
            Onward::TlsAsEdge => tls(Some(certificates.files(&Wanted::EdgeIdentity)?)),
        },
        service: or_empty(entry.service()),
    })
}

/// A name that can't be served yet must not fall to a wildcard's route, which lacks its rules. It gets 503.
fn placeholders<'a>(entries: &'a [Entry], routes: &[(&Entry, ProxyRoute)]) -> Vec<(&'a Entry, ProxyRoute)> {
    let wildcards = Vec::from_iter(routes.iter().filter(|(entry, _)| entry.hostname.is_wildcard()));
    let placeholder = |entry: &'a Entry| {
        let is_beside = |other: &Entry| other.listener == entry.listener && entry.whole_port.is_none();
        let (_, wildcard) =
            wildcards.iter().find(|(it, _)| is_beside(it) && it.hostname.covers(entry.hostname.as_str()))?;
        let is_served = routes
            .iter()
            .any(|(it, _)| is_beside(it) && (&it.hostname, &it.path) == (&entry.hostname, &entry.path));
        let route = ProxyRoute {
            hostname: entry.hostname.to_string(),
            path: entry.path.to_string(),
            mode: wildcard.mode.clone(),
            certificate: wildcard.certificate.clone(),
            service: or_empty(entry.service()),
            ..ProxyRoute::default()
        };
        (!is_served).then_some((entry, route))
    };
    entries.iter().filter_map(placeholder).collect()
}

fn listeners(site: &Site, stored: &Stored, entries: &[Entry], certificates: &Certificates) -> Vec<Listener> {
    let trust = BackendTls {
        roots_pem: backend_roots(site, stored),
        revoked_nodes: stored.revoked_nodes.clone(),
        ..BackendTls::default()
    };
    let mut routes: Vec<_> =
        entries.iter().filter_map(|entry| Some((entry, route(entry, certificates, &trust)?))).collect();
    routes.extend(placeholders(entries, &routes));
    let mut listeners = BTreeMap::<(ListenAddress, Option<spec::Protocol>), Listener>::new();
    for (entry, route) in &routes {
        let listener = listeners.entry((entry.listener, entry.whole_port)).or_default();
        listener.address = entry.socket();
        listener.routes.push(route.clone());
        if entry.whole_port.is_some() {
            continue;
        }
        if entry.is_public() {
            listener.trusted_proxies =
                site.config.edge.trusted_proxies.iter().map(ToString::to_string).collect();
        }
        if let (Origin::Service(_), Some(settings)) = (&entry.origin, &stored.settings) {
            listener.edge_ca_pem.clone_from(&settings.root_pem);
            listener.revoked_nodes.clone_from(&stored.revoked_nodes);
        }
    }
    // A listener on one address hides the one on every interface, so it takes over that one's names.
    for ((address, _), listener) in
        listeners.iter_mut().filter(|((address, whole), _)| address.ip.is_some() && whole.is_none())
    {
        let everywhere = ListenAddress { ip: None, port: address.port };
        for (_, route) in
            routes.iter().filter(|(entry, _)| entry.listener == everywhere && entry.whole_port.is_none())
        {
            let is_l4 = |it: &ProxyRoute| it.certificate.is_none();
            let hides = |own: &ProxyRoute| {
                own.hostname == route.hostname && (own.path == route.path || is_l4(own) || is_l4(route))
            };
            if !listener.routes.iter().any(hides) {
                listener.routes.push(route.clone());
            }
        }
    }
    listeners.into_values().collect()
}

fn zone(site: &Site, stored: &Stored, container_networks: &[IpNet]) -> Option<Zone> {
    let address = site.config.dns_listener(site.ip)?;
    let mut records = Vec::new();
    for content in stored.publications.values().map(|publication| &publication.content) {
        let addresses: Vec<_> = content.ready().map(ToString::to_string).collect();
        records.extend(
            content
                .names
                .iter()
                .map(|name| ZoneRecord { name: name.to_string(), addresses: addresses.clone() }),
        );
    }
    let zone = stored.zone();
    let of_node = |(node, ip): (_, &std::net::IpAddr)| ZoneRecord {
        name: zone.of_node(node).to_string(),
        addresses: vec![ip.to_string()],
    };
    records.extend(stored.node_addresses.iter().map(of_node));
    // Containers on the host's network, and rootless ones, ask from the node's own address.
    let own = address.ip.or(site.ip).map(IpNet::from);
    Some(Zone {
        address: address.to_string(),
        name: stored.settings.as_ref()?.zone.clone(),
        records,
        forward_for: container_networks.iter().chain(&own).map(ToString::to_string).collect(),
        upstreams: site.config.dns.upstreams.iter().map(ToString::to_string).collect(),
    })
}

pub fn build(
    site: &Site,
    stored: &Stored,
    entries: &[Entry],
    certificates: &Certificates,
    networks: &[IpNet],
) -> ProxyTable {
    let edge = &site.config.edge;
    let public: Vec<_> = entries
        .iter()
        .filter(|entry| entry.is_public() && entry.whole_port.is_none())
        .map(|entry| entry.hostname.to_string())
        .collect();
    let challenges = certificates.challenges();
    let plain = (!public.is_empty() || !challenges.is_empty()).then(|| PlainListener {
        address: edge.plain_listen.unwrap_or(ListenAddress { port: 80, ..edge.listen }).to_string(),
        hostnames: public,
        https_port: edge.listen.port.into(),
        challenges,
    });
    let mut table = ProxyTable {
        id: String::new(),
        listeners: listeners(site, stored, entries, certificates),
        plain,
        zone: zone(site, stored, networks),
    };
    table.id = spec::digest(&table.encode_to_vec());
    table
}

pub fn find<'a>(
    entry: &Entry,
    status: &'a ProxyStatus,
) -> Option<(&'a ProxyListenerInfo, &'a ProxyRouteInfo)> {
    let listener = status.listeners.iter().find(|listener| listener.addr == entry.socket())?;
    Some((
        listener,
        listener
            .routes
            .iter()
            .find(|route| route.hostname == entry.hostname.as_str() && route.path == entry.path.as_str())?,
    ))
}

/// Why the entry lacks a certificate that it needs.
pub fn missing_certificate(entry: &Entry, certificates: &Certificates) -> Option<String> {
    let missing = entry.certificates().find(|wanted| certificates.files(wanted).is_none())?;
    Some(certificates.failure(&missing).unwrap_or_else(|| "it is waiting for its certificate".into()))
}

pub fn view(entry: &Entry, status: Result<&ProxyStatus, &String>, certificates: &Certificates) -> RouteView {
    let served = status.ok().and_then(|status| find(entry, status)).filter(|_| entry.problem.is_empty());
    let missing = missing_certificate(entry, certificates);
    let is_sent = entry.whole_port.is_none() || entry.is_held || !entry.backends.is_empty();
    let is_unknown = is_sent && served.is_none_or(|(_, route)| route.mode == ProxyRoute::WITH_RULES);
    let errors = [
        Some(entry.problem.clone()),
        missing.clone(),
        status.err().cloned(),
        served.map(|(listener, _)| listener.error.clone()),
        is_unknown
            .then(|| "this node's proxy has not taken it; if that is of an older release, restart it".into()),
        served.map(|(_, route)| route.error.clone()),
    ];
    let renewal = entry
        .certificates()
        .chain(entry.component_certificate.clone())
        .find_map(|wanted| certificates.failure(&wanted))
        .filter(|_| missing.is_none());
    RouteView {
        path: entry.path.to_string(),
        redirect_to: entry.rules.redirect_to.clone(),
        in_maintenance: entry.rules.in_maintenance,
        hostname: entry.hostname.to_string(),
        service: or_empty(entry.service()),
        public: entry.is_public(),
        address: entry.address.to_string(),
        mode: entry.mode().to_string(),
        backends: entry.backends.clone(),
        certificate: served
            .filter(|(listener, _)| listener.error.is_empty())
            .and_then(|(_, it)| it.certificate.clone()),
        certificate_source: or_empty(entry.source()),
        error: errors.into_iter().flatten().find(|error| !error.is_empty()).unwrap_or_default(),
        renewal_error: renewal.unwrap_or_default(),
    }
}
