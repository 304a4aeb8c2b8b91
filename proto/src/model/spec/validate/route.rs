//! The rules of a valid route.

use std::collections::{BTreeMap, BTreeSet};

use http::{HeaderName, HeaderValue};

use super::component::LONGEST_LIST;
use crate::{
    names::Hostname,
    spec::{FieldPath, Route, RouteMode, Rules, field::Checked},
    v1,
};

const LONGEST_HEADERS: usize = 16 * 1024;
/// These belong to a connection, and a wrong one would break every response.
const FRAMING: [&str; 8] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub fn route(wire: &v1::RouteSpec, at: &FieldPath) -> Checked<Route> {
    let optional_port = |key, number| (number != 0).then(|| at.key(key).port(number)).transpose();
    let route = Route {
        name: at.key("name").word(&wire.name, "_-")?,
        port: at.key("port").port(wire.port)?,
        mode: at.key("mode").parse(&wire.mode)?,
        hostname: at.key("hostname").optional(&wire.hostname)?,
        public: wire.public,
        container_port: optional_port("container_port", wire.container_port)?,
        backend_tls: wire.backend_tls,
        rules: rules(wire, at)?,
        public_port: optional_port("public_port", wire.public_port)?,
        proxy_protocol: wire.proxy_protocol,
    };
    match misuse(&route) {
        Some((key, message)) => Err(at.key(key).invalid(message)),
        None => Ok(route),
    }
}

fn rules(wire: &v1::RouteSpec, at: &FieldPath) -> Checked<Rules> {
    let lengths = [
        ("redirect_from", wire.redirect_from.len()),
        ("allow", wire.allow.len()),
        ("headers", wire.headers.len()),
    ];
    if let Some((key, _)) = lengths.into_iter().find(|(_, length)| *length > LONGEST_LIST) {
        return Err(at.key(key).invalid(format!("`{key}` has at most {LONGEST_LIST} entries")));
    }
    Ok(Rules {
        path: at.key("path").parse(&wire.path)?,
        strip_path: wire.strip_path,
        redirect_from: at.each("redirect_from", &wire.redirect_from)?,
        basic_auth: at.key("basic_auth").optional(&wire.basic_auth)?,
        forward_auth: at.key("forward_auth").optional(&wire.forward_auth)?,
        allow: at.each("allow", &wire.allow)?,
        rate_limit: at.key("rate_limit").optional(&wire.rate_limit)?,
        headers: headers(&wire.headers, at)?,
    })
}

fn headers(wire: &BTreeMap<String, String>, at: &FieldPath) -> Checked<BTreeMap<String, String>> {
    let (mut seen, mut bytes) = (BTreeSet::new(), 0);
    for (name, value) in wire {
        bytes += name.len() + value.len();
        let problem = match HeaderName::try_from(name) {
            Err(_) => format!("{name:?} is not a header's name"),
            Ok(name) if FRAMING.contains(&name.as_str()) || name.as_str().starts_with("mcp-") => {
                format!("{name} is the proxy's own to set; remove it")
            }
            Ok(_) if HeaderValue::try_from(value).is_err() => {
                format!("write the value of {name} on one line")
            }
            Ok(name) if !seen.insert(name.to_string()) => format!("{name} is set twice; remove one"),
            Ok(_) if bytes > LONGEST_HEADERS => "`headers` hold at most 16 KiB".into(),
            Ok(_) => continue,
        };
        return Err(at.key("headers").invalid(problem));
    }
    Ok(wire.clone())
}

/// A key that would have no effect, or that lacks another.
fn misuse(route: &Route) -> Option<(&'static str, String)> {
    let Route { mode, public, hostname, rules, .. } = route;
    let for_http = [
        ("backend_tls", route.backend_tls),
        ("path", !rules.path.is_root()),
        ("redirect_from", !rules.redirect_from.is_empty()),
        ("basic_auth", rules.basic_auth.is_some()),
        ("forward_auth", rules.forward_auth.is_some()),
        ("allow", !rules.allow.is_empty()),
        ("rate_limit", rules.rate_limit.is_some()),
        ("headers", !rules.headers.is_empty()),
    ];
    if let Some((key, _)) = for_http.into_iter().find(|(_, is_set)| *is_set && *mode != RouteMode::L7) {
        let carried = if *mode == RouteMode::L4 { "TLS" } else { "bytes" };
        return Some((key, format!("`{key}` is for mode = \"l7\"; {mode} passes {carried} through")));
    }
    let (is_whole, is_wildcard) =
        (mode.whole_port().is_some(), hostname.as_ref().is_some_and(Hostname::is_wildcard));
    let mistakes = [
        (
            "public",
            *public && !is_whole && hostname.is_none(),
            "a public route needs a `hostname`, such as \"wiki.example.net\"",
        ),
        (
            "hostname",
            is_whole && !public && hostname.is_some(),
            "a private tcp or udp route is reached by its service's name; remove `hostname`",
        ),
        ("strip_path", rules.strip_path && rules.path.is_root(), "`strip_path` needs a `path`"),
        (
            "redirect_from",
            !rules.redirect_from.is_empty() && (!public || is_wildcard),
            "`redirect_from` needs public = true, and a `hostname` that is no wildcard",
        ),
        (
            "public_port",
            route.public_port.is_some() && !(is_whole && *public),
            "`public_port` needs public = true, and mode = \"tcp\" or \"udp\"",
        ),
        (
            "proxy_protocol",
            route.proxy_protocol && !(*mode == RouteMode::Tcp && *public),
            "`proxy_protocol` needs public = true, and mode = \"tcp\"",
        ),
    ];
    mistakes.into_iter().find(|(_, is_made, _)| *is_made).map(|(key, _, message)| (key, message.into()))
}

/// Why one service can't have both. A route is also checked against itself.
pub fn clash(route: &Route, other: &Route) -> Option<&'static str> {
    let redirects =
        |from: &Route, to: &Route| to.own_name().is_some_and(|name| from.rules.redirect_from.contains(name));
    let both_redirect = route.hostname != other.hostname
        && route.rules.redirect_from.iter().any(|it| other.rules.redirect_from.contains(it));
    if redirects(route, other) || redirects(other, route) || both_redirect {
        return Some(
            "a name in `redirect_from` is also served, or leads somewhere else; remove one of the two",
        );
    }
    if std::ptr::eq(route, other) {
        return None;
    }
    let on_one_port = (route.port, route.mode.protocol()) == (other.port, other.mode.protocol());
    if route.mode.whole_port().or(other.mode.whole_port()).is_some() {
        let on_one_edge_port = route.edge_port().is_some() && route.edge_port() == other.edge_port();
        return (on_one_port || on_one_edge_port)
            .then_some("a tcp or udp route has its port to itself; change `port` or `public_port`");
    }
    let has_path = !route.rules.path.is_root() || !other.rules.path.is_root();
    let may_lead_to_one_server = route.hostname.is_some()
        || (route.container_port.is_some() && route.container_port == other.container_port);
    let meet = route.hostname == other.hostname
        && (on_one_port || (route.public && other.public) || (has_path && may_lead_to_one_server));
    // On two ports, a private client could ask one for the path that the other guards.
    (meet && !(on_one_port && route.can_share_with(other))).then_some(
        "another route answers to the same name; give one its own `hostname` or `port`, or a `path` if both are l7, on one `port` and equally public",
    )
}
