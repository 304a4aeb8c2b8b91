//! The rules of a valid service. Each refusal says which field broke one.

use std::{collections::BTreeMap, fmt, str::FromStr};

use super::{
    ComponentSpec, DEFAULT_STOP_TIMEOUT, PortMapping, Route, RouteMode, RuntimeKind, ServiceSpec, Snapshot,
    Volume,
};
use crate::{BadValue, duration::Period, v1};

const MOST_COMPONENTS: usize = 64;
const LONGEST_COMMENT: usize = 1024;
const LONGEST_STOP: Period = Period::seconds(3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PathStep {
    Key(&'static str),
    Index(usize),
}

/// Where a value is in a spec, such as `components[0].image`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FieldPath(pub Vec<PathStep>);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {message}")]
pub struct InvalidField {
    pub path: FieldPath,
    pub message: String,
}

impl From<InvalidField> for tonic::Status {
    fn from(invalid: InvalidField) -> Self {
        Self::invalid_argument(invalid.to_string())
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(position, step)| match step {
            PathStep::Key(key) if position == 0 => f.write_str(key),
            PathStep::Key(key) => write!(f, ".{key}"),
            PathStep::Index(index) => write!(f, "[{index}]"),
        })
    }
}

type Checked<T> = Result<T, InvalidField>;

impl FieldPath {
    pub fn key(&self, key: &'static str) -> Self {
        Self([&self.0[..], &[PathStep::Key(key)]].concat())
    }

    pub fn item(&self, key: &'static str, index: usize) -> Self {
        Self([&self.0[..], &[PathStep::Key(key), PathStep::Index(index)]].concat())
    }

    pub fn invalid(self, message: impl Into<String>) -> InvalidField {
        InvalidField { path: self, message: message.into() }
    }

    fn parse<T: FromStr<Err = BadValue>>(self, text: &str) -> Checked<T> {
        text.parse().map_err(|BadValue(message)| self.invalid(message))
    }

    fn optional<T: FromStr<Err = BadValue>>(self, text: &str) -> Checked<Option<T>> {
        (!text.is_empty()).then(|| self.parse(text)).transpose()
    }

    fn each<T: FromStr<Err = BadValue>>(&self, key: &'static str, texts: &[String]) -> Checked<Vec<T>> {
        texts.iter().enumerate().map(|(index, text)| self.item(key, index).parse(text)).collect()
    }

    /// Letters, digits and the given punctuation, or nothing.
    fn word(self, text: &str, punctuation: &str) -> Checked<Option<String>> {
        let allowed = |character: char| character.is_ascii_alphanumeric() || punctuation.contains(character);
        if text.chars().all(allowed) && !text.starts_with(['-', '.']) {
            return Ok((!text.is_empty()).then(|| text.to_owned()));
        }
        Err(self
            .invalid(format!("{text:?} must start with a letter or digit, and may also hold {punctuation}")))
    }

    fn port(self, number: i32) -> Checked<u16> {
        u16::try_from(number).ok().filter(|port| *port != 0).ok_or_else(|| {
            self.invalid(match number {
                0 => "a route needs `port`, the proxy's listener, such as 8443".into(),
                _ => format!("{number} is not a port; use 1 to 65535"),
            })
        })
    }
}

impl TryFrom<v1::ServiceSpec> for ServiceSpec {
    type Error = InvalidField;

    fn try_from(wire: v1::ServiceSpec) -> Checked<Self> {
        let root = FieldPath::default();
        let name = root.key("name").parse(&wire.name)?;
        if wire.components.is_empty() {
            return Err(root.key("components").invalid("a service needs at least one [[components]] table"));
        }
        if wire.components.len() > MOST_COMPONENTS {
            let message = format!("a service has at most {MOST_COMPONENTS} components; split it");
            return Err(root.item("components", MOST_COMPONENTS).invalid(message));
        }
        if wire.comment.len() > LONGEST_COMMENT {
            return Err(root
                .key("comment")
                .invalid(format!("a comment has at most {LONGEST_COMMENT} bytes")));
        }
        let components = wire.components.into_iter().enumerate();
        let spec = Self {
            name,
            tier: root.key("tier").parse(&wire.tier)?,
            node: root.key("node").optional(&wire.node)?,
            comment: wire.comment,
            components: components
                .map(|(index, wire)| component(wire, &root.item("components", index)))
                .collect::<Checked<_>>()?,
            snapshot: snapshot(wire.snapshot.unwrap_or_default(), &root.key("snapshot"))?,
        };
        check_clashes(&spec)?;
        Ok(spec)
    }
}

fn snapshot(wire: v1::SnapshotConfig, at: &FieldPath) -> Checked<Snapshot> {
    let method = match wire.method.trim() {
        "" => "full",
        method @ ("full" | "stop" | "cli" | "grpc") => method,
        method if method.strip_prefix("exec:").is_some_and(|command| !command.trim().is_empty()) => method,
        other => {
            let message =
                format!("{other:?} is not a snapshot method; use full, stop, cli, grpc or exec: CMD");
            return Err(at.key("method").invalid(message));
        }
    };
    Ok(Snapshot { method: method.to_owned(), exclude: wire.excludes })
}

fn component(wire: v1::ComponentSpec, at: &FieldPath) -> Checked<ComponentSpec> {
    if let Some(index) = wire.cmd.iter().position(|argument| argument.contains('\0')) {
        return Err(at.item("cmd", index).invalid("an argument cannot hold a NUL character"));
    }
    let routes = wire.routes.iter().enumerate();
    let spec = ComponentSpec {
        name: at.key("name").parse(&wire.name)?,
        runtime: at.key("runtime").parse(&wire.runtime)?,
        image: at.key("image").optional(&wire.image)?,
        env: env(&wire.env, at)?,
        volumes: at.each("volumes", &wire.volumes)?,
        ports: at.each("ports", &wire.ports)?,
        network: at.key("network").word(&wire.network, "._-")?,
        user: at.key("user").word(&wire.user, ":._-")?,
        restart: at.key("restart").parse(&wire.restart)?,
        stop_timeout: at.key("stop_timeout").optional(&wire.stop_timeout)?.unwrap_or(DEFAULT_STOP_TIMEOUT),
        routes: routes.map(|(index, wire)| route(wire, &at.item("routes", index))).collect::<Checked<_>>()?,
        cmd: wire.cmd,
    };
    if spec.stop_timeout > LONGEST_STOP {
        return Err(at.key("stop_timeout").invalid(format!("a stop may wait at most {LONGEST_STOP}")));
    }
    if let Some(index) = repeated(&spec.volumes, |a: &Volume, b| a.container == b.container) {
        return Err(at.item("volumes", index).invalid("another volume is mounted at this container path"));
    }
    if let Some(index) =
        repeated(&spec.routes, |a: &Route, b| a.name.is_some() && a.variable() == b.variable())
    {
        return Err(at.item("routes", index).key("name").invalid("another route has this name; rename one"));
    }
    check_runtime(&spec, at)?;
    Ok(spec)
}

fn check_runtime(spec: &ComponentSpec, at: &FieldPath) -> Checked<()> {
    match spec.runtime {
        RuntimeKind::Container if spec.image.is_none() => {
            Err(at.key("image").invalid("a component needs an `image`, or runtime = \"process\" and a `cmd`"))
        }
        RuntimeKind::Container if spec.on_host_network() && !spec.ports.is_empty() => Err(at
            .key("ports")
            .invalid("on the host's network no port is mapped; remove `ports` or `network`")),
        RuntimeKind::Container => Ok(()),
        RuntimeKind::Process if spec.cmd.is_empty() => {
            Err(at.key("cmd").invalid("a process needs a `cmd`, such as [\"/usr/bin/app\", \"serve\"]"))
        }
        RuntimeKind::Process => {
            let container_keys = [
                ("image", spec.image.is_some()),
                ("volumes", !spec.volumes.is_empty()),
                ("ports", !spec.ports.is_empty()),
                ("network", spec.network.is_some()),
                ("user", spec.user.is_some()),
            ];
            container_keys.into_iter().find(|(_, set)| *set).map_or(Ok(()), |(key, _)| {
                Err(at.key(key).invalid(format!("`{key}` is for containers; remove it, or `runtime`")))
            })
        }
    }
}

fn env(entries: &[String], at: &FieldPath) -> Checked<BTreeMap<String, String>> {
    let mut variables = BTreeMap::new();
    for (index, entry) in entries.iter().enumerate() {
        // The value may be a secret, so it is never quoted back.
        let problem = match entry.split_once('=') {
            None => "write a variable as NAME=value".to_owned(),
            Some((name, _)) if name.is_empty() || name.contains(char::is_whitespace) => {
                format!("{name:?} is not a variable name; write NAME=value, with no space in the name")
            }
            Some(_) if entry.contains('\0') => "a variable cannot hold a NUL character".to_owned(),
            Some((name, value)) => match variables.insert(name.to_owned(), value.to_owned()) {
                Some(_) => format!("{name} is set twice; remove one"),
                None => continue,
            },
        };
        return Err(at.item("env", index).invalid(problem));
    }
    Ok(variables)
}

fn route(wire: &v1::RouteSpec, at: &FieldPath) -> Checked<Route> {
    let route = Route {
        name: at.key("name").word(&wire.name, "_-")?,
        port: at.key("port").port(wire.port)?,
        mode: at.key("mode").parse(&wire.mode)?,
        hostname: at.key("hostname").optional(&wire.hostname)?,
        public: wire.public,
        container_port: (wire.container_port != 0)
            .then(|| at.key("container_port").port(wire.container_port))
            .transpose()?,
        backend_tls: wire.backend_tls,
    };
    if route.public && route.hostname.is_none() {
        return Err(at
            .key("public")
            .invalid("a public route needs a `hostname`, such as \"wiki.example.net\""));
    }
    if route.backend_tls && route.mode == RouteMode::L4 {
        return Err(at
            .key("backend_tls")
            .invalid("`backend_tls` is for mode = \"l7\"; l4 passes TLS through"));
    }
    Ok(route)
}

/// The position of the first item that is the same as an earlier one.
fn repeated<T>(items: &[T], same: impl Fn(&T, &T) -> bool) -> Option<usize> {
    (0..items.len()).find(|&index| items[..index].iter().any(|earlier| same(earlier, &items[index])))
}

fn check_clashes(spec: &ServiceSpec) -> Checked<()> {
    let component = |index| FieldPath::default().item("components", index);
    if let Some(index) = repeated(&spec.components, |a, b| a.name == b.name) {
        return Err(component(index).key("name").invalid("another component has this name; rename one"));
    }
    let mut ports: Vec<&PortMapping> = Vec::new();
    let mut routes: Vec<&Route> = Vec::new();
    for (position, part) in spec.components.iter().enumerate() {
        for (index, port) in part.ports.iter().enumerate() {
            if ports.iter().any(|earlier| earlier.clashes_with(port)) {
                let message = format!("host port {} is published twice; change one", port.host);
                return Err(component(position).item("ports", index).invalid(message));
            }
            ports.push(port);
        }
        for (index, route) in part.routes.iter().enumerate() {
            let clashes = |earlier: &&Route| {
                earlier.hostname == route.hostname
                    && (earlier.port == route.port || (earlier.public && route.public))
            };
            if routes.iter().any(clashes) {
                let message = "another route answers to the same name; give one its own `hostname` or `port`";
                return Err(component(position).item("routes", index).invalid(message));
            }
            routes.push(route);
        }
    }
    Ok(())
}
