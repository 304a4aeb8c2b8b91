//! A route's rules, as its own node's proxy is to apply them. No I/O.

use std::{collections::BTreeSet, net::SocketAddr};

use mcp_proto::{
    names::or_empty,
    spec::{RouteMode, ServedName, ServiceSpec, VerifierUrl},
    store::{BackendTls, RouteRules, Verifier},
};

use super::{
    Routed,
    certificates::Wanted,
    entry::{Entry, Origin},
    plan::Stored,
};

fn verifier(url: &VerifierUrl, stored: &Stored) -> Verifier {
    let is_in_zone = url.hostname().is_some_and(|name| name.is_within(&stored.zone()));
    let known =
        stored.look_up(&url.host).into_iter().flatten().map(|ip| SocketAddr::new(*ip, url.port).to_string());
    Verifier {
        url: url.to_string(),
        backends: if is_in_zone { known.collect() } else { vec![format!("{}:{}", url.host, url.port)] },
        tls: url.is_https.then(|| BackendTls { system_roots: !is_in_zone, ..BackendTls::default() }),
    }
}

pub fn add(
    entry: Entry,
    stored: &Stored,
    spec: &ServiceSpec,
    routed: Option<&Routed>,
    served: &ServedName,
) -> Entry {
    let ServedName { component, route, .. } = served;
    let component_certificate =
        route.backend_speaks_tls().then(|| Wanted::of_component(spec, component, &stored.zone())).flatten();
    if route.mode != RouteMode::L7 {
        return Entry { component_certificate, ..entry };
    }
    let secret =
        |name: &str| Some(routed?.record.component(&component.name).secrets.get(name)?.value.clone());
    let rules = RouteRules {
        strip_path: route.rules.strip_path,
        redirect_to: String::new(),
        // Left out of the table, its path would fall to a shorter one's route, which may be open.
        htpasswd: route.rules.basic_auth.as_ref().map(|name| secret(name.as_str()).unwrap_or_default()),
        forward_auth: route.rules.forward_auth.as_ref().map(|url| verifier(url, stored)),
        allow: route.rules.allow.iter().map(ToString::to_string).collect(),
        rate_limit: or_empty(route.rules.rate_limit),
        headers: route.rules.headers.clone(),
        drop_identity: component.routes.iter().any(|route| route.rules.forward_auth.is_some()),
        in_maintenance: stored.publications.get(&spec.name).is_some_and(|it| it.content.is_in_maintenance),
    };
    Entry { path: route.rules.path.clone(), rules, component_certificate, ..entry }
}

/// A verifier learns what it is asked about from forwarded headers, which its own proxy would remove.
pub fn mark_verifiers(entries: &mut [Entry], stored: &Stored) {
    let urls = BTreeSet::from_iter(stored.publications.values().flat_map(|it| &it.content.verifiers));
    for entry in entries.iter_mut().filter(|entry| matches!(entry.origin, Origin::Service(_))) {
        let here =
            urls.iter().filter(|url| entry.hostname.covers(&url.host) && url.port == entry.listener.port);
        entry.verifier_paths = here.map(|url| url.path().to_owned()).collect();
    }
}
