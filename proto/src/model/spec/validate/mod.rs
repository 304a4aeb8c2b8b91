//! The rules of a valid service. Each refusal says which field broke one.

mod component;
mod container;
mod route;

use std::sync::{Arc, LazyLock};

use component::{component, repeated};

use super::{
    FieldPath, InvalidField, LogRetention, OnFailure, PortMapping, Replicas, Route, ServiceSpec, Snapshot,
    Strategy, Tier, field::Checked,
};
use crate::{
    duration::Period,
    labels::{self, Labels},
    names::ComponentName,
    text::suggest,
    v1,
};

const MOST_COMPONENTS: usize = 64;
const MOST_LISTENERS: usize = 512;
const LONGEST_VERIFY: Period = Period::seconds(3600);
const MOST_REPLICAS: u32 = 100;
const LONGEST_COMMENT: usize = 1024;
/// Of all of a service's `files`, names included. With its definition, they must fit in one message.
pub const MOST_FILE_BYTES: usize = 1 << 20;

pub const TOO_MANY_FILES: &str =
    "a service's `files` hold at most 1 MiB; put larger ones in the image, or in a volume with `mcp push`";

static USUAL_SNAPSHOT: LazyLock<Arc<Snapshot>> = LazyLock::new(Arc::default);

/// Most definitions have none of a group's keys, and share one value of it.
fn shared<T: PartialEq>(value: T, usual: &Arc<T>) -> Arc<T> {
    if value == **usual { usual.clone() } else { value.into() }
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
        let mut spec = Self {
            name,
            tier: root.key("tier").parse(&wire.tier)?,
            node: root.key("node").optional(&wire.node)?,
            comment: wire.comment,
            replicas: if wire.all_nodes { Replicas::All } else { Replicas::Count(wire.replicas.max(1)) },
            require: required_labels(wire.require)?,
            failover: wire.failover,
            strategy: root.key("strategy").optional(&wire.strategy)?,
            on_failure: root.key("on_failure").parse(&wire.on_failure)?,
            verify: root.key("verify").optional(&wire.verify)?.filter(|it: &Period| !it.0.is_zero()),
            logs: LogRetention::read(wire.logs.unwrap_or_default(), &root.key("logs"))?,
            components: components
                .map(|(index, wire)| component(wire, &root.item("components", index)))
                .collect::<Checked<_>>()?,
            snapshot: shared(
                snapshot(wire.snapshot.unwrap_or_default(), &root.key("snapshot"))?,
                &USUAL_SNAPSHOT,
            ),
        };
        // A master holds thousands, mostly of one component in a list with room for four.
        spec.components.shrink_to_fit();
        check_clashes(&spec)?;
        check_copies(&spec)?;
        if spec.on_failure == OnFailure::Hold && spec.strategy == Some(Strategy::Rolling) {
            return Err(root.key("strategy").invalid("rolling runs the old code beside the new, which on_failure = \"hold\" is there to prevent; remove either"));
        }
        check_verify(&spec)?;
        check_references(&spec)?;
        check_file_bytes(&spec)?;
        Ok(spec)
    }
}

fn required_labels(mut wire: Labels) -> Checked<Labels> {
    for (index, (key, value)) in wire.iter_mut().enumerate() {
        let at = FieldPath::default().item("require", index);
        labels::check_label(key, value).map_err(|bad| at.invalid(bad.0))?;
        if key == labels::ARCH {
            *value = labels::architecture(value);
        }
    }
    Ok(wire)
}

fn snapshot(wire: v1::SnapshotConfig, at: &FieldPath) -> Checked<Snapshot> {
    let grpc_method = at.key("grpc_method").word(wire.grpc_method.trim_start_matches('/'), "._/")?;
    if grpc_method.as_ref().is_some_and(|name| name.split('/').filter(|part| !part.is_empty()).count() != 2) {
        return Err(at
            .key("grpc_method")
            .invalid("write the method's full name, like \"wiki.v1.Admin/Snapshot\""));
    }
    let max_pause: Option<Period> = at.key("max_pause").optional(&wire.max_pause)?;
    if max_pause.is_some_and(|it| it.0.is_zero() || it > Period::seconds(3600)) {
        return Err(at
            .key("max_pause")
            .invalid("write more than 0s and at most 1h; for no pause, use method = \"live\""));
    }
    Ok(Snapshot {
        max_pause,
        drill: at.key("drill").optional(&wire.drill)?.filter(|it: &Period| !it.0.is_zero()),
        not_before_deploy: wire.not_before_deploy,
        method: at.key("method").parse(&wire.method)?,
        component: at.key("component").optional(&wire.component)?,
        exclude: wire.excludes,
        grpc_method,
    })
}

fn check_verify(spec: &ServiceSpec) -> Checked<()> {
    let at = FieldPath::default().key("verify");
    match spec.verify {
        Some(_) if spec.on_failure == OnFailure::Hold => Err(at.invalid(
            "it would put the old code back, which on_failure = \"hold\" is there to prevent; remove either",
        )),
        Some(length) if length > LONGEST_VERIFY => Err(at.invalid(format!(
            "the service takes no other change meanwhile, so this is {LONGEST_VERIFY} at most"
        ))),
        _ => Ok(()),
    }
}

fn check_copies(spec: &ServiceSpec) -> Checked<()> {
    let refuse = |key, message: String| Err(FieldPath::default().key(key).invalid(message));
    let tie = spec.node.as_ref().map(|_| "`node`").or((spec.tier == Tier::Core).then_some("tier = \"core\""));
    match tie {
        _ if matches!(spec.replicas, Replicas::Count(count) if count > MOST_REPLICAS) => {
            refuse("replicas", format!("a service has at most {MOST_REPLICAS} replicas"))
        }
        Some(tie) if spec.replicas != Replicas::ONE => {
            refuse("replicas", format!("replicas run on distinct nodes, and {tie} names one; remove either"))
        }
        Some(tie) if spec.failover => {
            refuse("failover", format!("{tie} leaves it no node to fail over to; remove either"))
        }
        None if spec.failover && spec.replicas == Replicas::All => {
            refuse("failover", "on all nodes it has none to fail over to; remove `failover`".into())
        }
        None if spec.failover && spec.has_volumes() => refuse(
            "failover",
            "a copy on another node would start without its volumes' data; remove `failover` or `volumes`"
                .into(),
        ),
        _ => Ok(()),
    }
}

fn check_references(spec: &ServiceSpec) -> Checked<()> {
    let root = FieldPath::default();
    let known = |name: &ComponentName, at: FieldPath| {
        spec.component(name).map(drop).ok_or_else(|| {
            let all: Vec<_> = spec.components.iter().map(|part| part.name.as_str()).collect();
            let hint = suggest(name.as_str(), all.iter().copied(), &format!("there are: {}", all.join(", ")));
            at.invalid(format!("there is no component \"{name}\"; {hint}"))
        })
    };
    spec.snapshot.component.iter().try_for_each(|name| known(name, root.key("snapshot").key("component")))?;
    for (position, part) in spec.components.iter().enumerate() {
        for (index, name) in part.depends_on.iter().enumerate() {
            let at = root.item("components", position).item("depends_on", index);
            known(name, at.clone())?;
            if spec.scheduled().any(|(it, _)| it.name == *name) {
                return Err(
                    at.invalid(format!("{name} has a `schedule`, so nothing can wait for it; remove either"))
                );
            }
        }
    }

    // Whatever is left out of the order depends on another that is, so following those leads round a cycle.
    let order = spec.start_order();
    let stuck =
        || spec.components.iter().enumerate().filter(|(_, part)| order.iter().all(|it| it.name != part.name));
    let (mut trail, mut next) = (Vec::new(), stuck().next());
    while let Some((position, part)) = next {
        let start = trail.iter().position(|name| *name == part.name.as_str());
        trail.push(part.name.as_str());
        if let Some(start) = start {
            let message =
                format!("these wait for each other: {}; remove one dependency", trail[start..].join(" -> "));
            return Err(root.item("components", position).key("depends_on").invalid(message));
        }
        next = stuck().find(|(_, other)| part.depends_on.contains(&other.name));
    }
    Ok(())
}

fn check_file_bytes(spec: &ServiceSpec) -> Checked<()> {
    let mut bytes = 0;
    for (position, part) in spec.components.iter().enumerate() {
        let entries = part.files.values().flat_map(|mounted| &mounted.entries);
        bytes += entries.map(|(name, file)| name.len() + file.data.len()).sum::<usize>();
        if bytes > MOST_FILE_BYTES {
            return Err(FieldPath::default()
                .item("components", position)
                .key("files")
                .invalid(TOO_MANY_FILES));
        }
    }
    Ok(())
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
            if ports.len() > MOST_LISTENERS {
                return Err(component(position)
                    .item("ports", index)
                    .invalid(format!("a service has at most {MOST_LISTENERS} `ports`")));
            }
        }
        for (index, route) in part.routes.iter().enumerate() {
            if let Some(message) = routes.iter().chain([&route]).find_map(|other| route::clash(route, other))
            {
                return Err(component(position).item("routes", index).invalid(message));
            }
            routes.push(route);
            if routes.len() > MOST_LISTENERS {
                return Err(component(position)
                    .item("routes", index)
                    .invalid(format!("a service has at most {MOST_LISTENERS} `routes`")));
            }
        }
    }
    Ok(())
}
