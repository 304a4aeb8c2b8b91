//! The rules of a valid component.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, LazyLock},
};

use litemap::LiteMap;

use super::{container, route::route, shared};
use crate::{
    duration::Period,
    names::SecretName,
    size::Size,
    spec::LONGEST_STOP,
    spec::{
        ComponentSpec, Container, DEFAULT_LOG_SIZE, DEFAULT_STOP_TIMEOUT, FieldPath, Health, InvalidField,
        Probe, RestartPolicy, Route, RuntimeKind, Schedule, Volume, field::Checked,
    },
    v1,
};

static PLAIN: LazyLock<Arc<Container>> = LazyLock::new(Arc::default);

/// Of the lists whose items are checked against each other.
pub const LONGEST_LIST: usize = 256;
/// Engines refuse less.
const LEAST_MEMORY: Size = Size(6 << 20);
const LEAST_LOG: Size = Size(64 << 10);

pub fn component(wire: v1::ComponentSpec, at: &FieldPath) -> Checked<ComponentSpec> {
    let lists = [
        ("volumes", wire.volumes.len()),
        ("ports", wire.ports.len()),
        ("routes", wire.routes.len()),
        ("files", wire.files.len()),
        ("secret_files", wire.secret_files.len()),
        ("depends_on", wire.depends_on.len()),
        ("aliases", wire.aliases.len()),
        ("tmpfs", wire.tmpfs.len()),
        ("ulimits", wire.ulimits.len()),
        ("cap_drop", wire.cap_drop.len()),
    ];
    if let Some((key, _)) = lists.into_iter().find(|(_, length)| *length > LONGEST_LIST) {
        return Err(at
            .item(key, LONGEST_LIST)
            .invalid(format!("a component has at most {LONGEST_LIST} `{key}`")));
    }
    check_arguments(&wire.cmd, at, "cmd")?;
    check_arguments(&wire.entrypoint, at, "entrypoint")?;
    let routes = wire.routes.iter().enumerate();
    let spec = ComponentSpec {
        container: shared(container::read(&wire, at)?, &PLAIN),
        schedule: schedule(&wire, at)?,
        image_health: !wire.no_image_health || wire.health.is_some(),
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
        stop_signal: at.key("stop_signal").word(&wire.stop_signal.trim().to_ascii_uppercase(), "+")?,
        log_max_size: at_least(at.key("log_max_size"), &wire.log_max_size, LEAST_LOG)?
            .unwrap_or(DEFAULT_LOG_SIZE),
        memory: at_least(at.key("memory"), &wire.memory, LEAST_MEMORY)?,
        millicores: millicores(wire.cpus, at.key("cpus"))?,
        health: wire.health.map(|wire| health(wire, &at.key("health"))).transpose()?.map(Box::new),
        depends_on: at.each("depends_on", &wire.depends_on)?,
        secrets: secrets(wire.secrets, at, "secrets")?,
        secret_files: secrets(wire.secret_files, at, "secret_files")?,
        cap_add: capabilities(&wire.cap_add, at, "cap_add")?,
        devices: at.each("devices", &wire.devices)?,
        files: wire.files,
        sysctls: wire.sysctls,
        entrypoint: wire.entrypoint,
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
    for (index, name) in spec.secrets.keys().enumerate() {
        if name.is_empty() || name.contains(|it: char| it == '=' || it.is_whitespace() || it.is_control()) {
            return Err(at.item("secrets", index).invalid(format!("{name:?} is not a variable name")));
        }
        if spec.env.contains_key(name) {
            return Err(at.item("secrets", index).invalid(format!("{name} is set in `env` too; remove one")));
        }
    }
    for (index, (name, value)) in spec.sysctls.iter().enumerate() {
        if at.item("sysctls", index).word(name, "._-/")?.is_none() || value.contains(char::is_control) {
            return Err(at
                .item("sysctls", index)
                .invalid("write a sysctl like \"net.core.somaxconn\" = \"1024\""));
        }
    }
    let has_target = spec.checked_route().is_some() || spec.checked_port().is_some();
    if !has_target && spec.health.as_ref().is_some_and(|health| !matches!(health.probe, Probe::Exec(_))) {
        return Err(at
            .key("health")
            .invalid("with no route and no published port, the check needs a `port`"));
    }
    check_mounts(&spec, at)?;
    check_runtime(&spec, at)?;
    check_scheduled(&spec, at)?;
    container::check(&spec, at)?;
    Ok(spec)
}

fn schedule(wire: &v1::ComponentSpec, at: &FieldPath) -> Checked<Option<Box<Schedule>>> {
    let Some(times) = at.key("schedule").optional(&wire.schedule)? else {
        let stray = [("timezone", &wire.timezone), ("timeout", &wire.timeout)]
            .into_iter()
            .find(|it| !it.1.is_empty());
        return stray.map_or(Ok(None), |(key, _)| {
            Err(at
                .key(key)
                .invalid(format!("`{key}` is for a component with a `schedule`; add one, or remove this")))
        });
    };
    let timeout: Option<Period> = at.key("timeout").optional(&wire.timeout)?;
    if timeout.is_some_and(|it| it < Period::seconds(1)) {
        return Err(at.key("timeout").invalid("write 1s or more; for no limit, remove `timeout`"));
    }
    Ok(Some(Box::new(Schedule { times, timezone: at.key("timezone").optional(&wire.timezone)?, timeout })))
}

fn check_scheduled(spec: &ComponentSpec, at: &FieldPath) -> Checked<()> {
    let of_servers = [
        ("routes", !spec.routes.is_empty()),
        ("ports", !spec.ports.is_empty()),
        ("health", spec.health.is_some()),
        ("restart", matches!(spec.restart, RestartPolicy::Always | RestartPolicy::OnFailure)),
    ];
    of_servers.into_iter().find(|(_, is_set)| *is_set && spec.schedule.is_some()).map_or(
        Ok(()),
        |(key, _)| {
            Err(at
                .key(key)
                .invalid(format!("`{key}` is for a component that stays up; remove it, or `schedule`")))
        },
    )
}

fn check_arguments(arguments: &[String], at: &FieldPath, key: &'static str) -> Checked<()> {
    arguments
        .iter()
        .position(|argument| argument.contains('\0'))
        .map_or(Ok(()), |index| Err(at.item(key, index).invalid("an argument cannot hold a NUL character")))
}

pub fn at_least(at: FieldPath, text: &str, least: Size) -> Checked<Option<Size>> {
    match at.clone().optional::<Size>(text)? {
        Some(size) if size < least => {
            Err(at.invalid(format!("{size} is too little; write {least} or more, like \"256MiB\"")))
        }
        size => Ok(size),
    }
}

fn millicores(cpus: f64, at: FieldPath) -> Checked<Option<u32>> {
    if cpus != 0.0 && !(0.01..=4096.0).contains(&cpus) {
        return Err(at.invalid(format!("{cpus} is not a number of cores; use 0.01 or more, such as 0.5")));
    }
    Ok(Some((cpus * 1000.0).round() as u32).filter(|millicores| *millicores > 0))
}

fn secrets(
    wire: BTreeMap<String, String>,
    at: &FieldPath,
    key: &'static str,
) -> Checked<BTreeMap<String, SecretName>> {
    let entries = wire.into_iter().enumerate();
    entries.map(|(index, (place, name))| Ok((place, at.item(key, index).parse(&name)?))).collect()
}

pub fn capabilities(wire: &[String], at: &FieldPath, key: &'static str) -> Checked<Vec<String>> {
    let capability = |(index, text): (usize, &String)| {
        let (at, upper) = (at.item(key, index), text.trim().to_ascii_uppercase());
        let name = at.clone().word(upper.trim_start_matches("CAP_"), "_")?;
        name.ok_or_else(|| at.invalid("name a capability, such as \"NET_ADMIN\""))
    };
    wire.iter().enumerate().map(capability).collect()
}

impl TryFrom<v1::HealthSpec> for Health {
    type Error = InvalidField;

    fn try_from(wire: v1::HealthSpec) -> Checked<Self> {
        health(wire, &FieldPath::default())
    }
}

fn health(wire: v1::HealthSpec, at: &FieldPath) -> Checked<Health> {
    check_arguments(&wire.exec, at, "exec")?;
    let is_path = wire.http.starts_with('/') && wire.http.bytes().all(|it| it.is_ascii_graphic());
    if !wire.http.is_empty() && !is_path {
        return Err(at.key("http").invalid("`http` takes a path with no space in it, such as \"/health\""));
    }
    let probes = [
        (!wire.http.is_empty()).then_some(Probe::Http(wire.http)),
        wire.tcp.then_some(Probe::Tcp),
        wire.grpc.then_some(Probe::Grpc),
        (!wire.exec.is_empty()).then_some(Probe::Exec(wire.exec)),
    ];
    let Ok([probe]) = <[Probe; 1]>::try_from(Vec::from_iter(probes.into_iter().flatten())) else {
        let message =
            "a health check has exactly one of http = \"/path\", tcp = true, grpc = true and exec = [...]";
        return Err(at.clone().invalid(message));
    };
    if wire.port != 0 && matches!(probe, Probe::Exec(_)) {
        return Err(at.key("port").invalid("an `exec` check asks no port; remove `port`"));
    }
    let period = |key, text: &str, default| match at.key(key).optional::<Period>(text)? {
        Some(period) if period.0.as_millis() < 10 => Err(at.key(key).invalid("this must be 10ms or longer")),
        period => Ok(period.unwrap_or(default)),
    };
    Ok(Health {
        probe,
        port: (wire.port != 0).then(|| at.key("port").port(wire.port)).transpose()?,
        interval: period("interval", &wire.interval, Health::INTERVAL)?,
        timeout: period("timeout", &wire.timeout, Health::TIMEOUT)?,
        retries: if wire.retries == 0 { Health::RETRIES } else { wire.retries },
        start_within: period("start_within", &wire.start_within, Health::START_WITHIN)?,
    })
}

/// Has no empty part, `.` or `..`, so that it stays below whatever it is joined to.
fn is_plain(relative: &str) -> bool {
    relative.split('/').all(|part| !["", ".", ".."].contains(&part)) && !relative.contains(char::is_control)
}

fn check_mounts(spec: &ComponentSpec, at: &FieldPath) -> Checked<()> {
    let files = spec.files.keys().enumerate().map(|(index, path)| (at.item("files", index), path));
    let secrets =
        spec.secret_files.keys().enumerate().map(|(index, path)| (at.item("secret_files", index), path));
    let mut taken: Vec<&Path> = spec.volumes.iter().map(|volume| &*volume.container).collect();
    for (index, tmpfs) in spec.container.tmpfs.iter().enumerate() {
        if taken.contains(&&*tmpfs.path) {
            return Err(at.item("tmpfs", index).invalid("something else is mounted at this container path"));
        }
        taken.push(&tmpfs.path);
    }
    for (at, path) in files.chain(secrets) {
        if path.contains(':') || !path.strip_prefix('/').is_some_and(|it| is_plain(it.trim_end_matches('/')))
        {
            return Err(at.invalid(format!(
                "{path:?} must be a whole path in the container, such as \"/etc/app.yml\""
            )));
        }
        if taken.contains(&Path::new(path)) {
            return Err(at.invalid("something else is mounted at this container path"));
        }
        taken.push(Path::new(path));
    }
    for (index, mounted) in spec.files.values().enumerate() {
        let is_one_file = mounted.entries.keys().eq([""]);
        if let Some(name) = mounted.entries.keys().find(|name| !is_one_file && !is_plain(name)) {
            return Err(at.item("files", index).invalid(format!("{name:?} is not a path inside the folder")));
        }
    }
    Ok(())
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
                ("entrypoint", !spec.entrypoint.is_empty()),
                ("files", !spec.files.is_empty()),
                ("secret_files", !spec.secret_files.is_empty()),
                ("stop_signal", spec.stop_signal.is_some()),
                ("log_max_size", spec.log_max_size != DEFAULT_LOG_SIZE),
                ("memory", spec.memory.is_some()),
                ("cpus", spec.millicores.is_some()),
                ("cap_add", !spec.cap_add.is_empty()),
                ("sysctls", !spec.sysctls.is_empty()),
                ("devices", !spec.devices.is_empty()),
            ];
            container_keys.into_iter().chain(container::keys(&spec.container)).find(|(_, set)| *set).map_or(
                Ok(()),
                |(key, _)| {
                    Err(at.key(key).invalid(format!("`{key}` is for containers; remove it, or `runtime`")))
                },
            )
        }
    }
}

fn env(entries: &[String], at: &FieldPath) -> Checked<LiteMap<String, String>> {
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
    // A copy has no spare room.
    Ok(LiteMap::from_iter(variables).clone())
}

/// The position of the first item that is the same as an earlier one.
pub fn repeated<T>(items: &[T], same: impl Fn(&T, &T) -> bool) -> Option<usize> {
    (0..items.len()).find(|&index| items[..index].iter().any(|earlier| same(earlier, &items[index])))
}
