//! Definition files: TOML in, a validated spec out, and every mistake shown at its line.

mod mounted;
#[cfg(test)]
mod properties;
mod reader;
#[cfg(test)]
mod tests;
pub mod writer;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

pub use mcp_proto::Diagnostic;
use reader::{Entry, Mistake, Table};
use serde::Serialize;
use toml::de::DeTable;

use mcp_proto::{
    spec::{FieldPath, InvalidField, RouteMode, ServiceSpec},
    v1,
};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Definition {
    #[serde(flatten)]
    pub spec: ServiceSpec,
    pub active: bool,
    /// The source folder, under the build workspace.
    pub path: PathBuf,
    pub build: Build,
    /// Likely slips that do not make it invalid.
    #[serde(skip)]
    pub warnings: Vec<Diagnostic>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Build {
    /// By the image's repository name.
    pub images: BTreeMap<String, ImageBuild>,
}

/// Its paths start at the service's source folder.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ImageBuild {
    pub dockerfile: PathBuf,
    pub context: PathBuf,
    pub target: Option<String>,
    pub args: BTreeMap<String, String>,
}

impl Definition {
    pub fn load(file: &Path) -> Result<Self, Diagnostic> {
        let text =
            mcp_proto::files::read_text(file).map_err(|error| Diagnostic::unlocated(format!("{error:#}")))?;
        Self::parse(file, &text)
    }

    /// `file` is named in messages, and `files` are read from beside it.
    pub fn parse(file: &Path, text: &str) -> Result<Self, Diagnostic> {
        let document = DeTable::parse(text).map_err(|error| Diagnostic::syntax(file, text, &error))?;
        let locate = |invalid: InvalidField| {
            Diagnostic::new(file, text, reader::span_of(document.get_ref(), &invalid.path), &invalid.message)
        };
        let (mut wire, path, build) = read_service(Table::new(document.get_ref(), text))
            .map_err(|mistake| Diagnostic::new(file, text, Some(mistake.span), &mistake.message))?;
        mounted::read_all(&mut wire, file.parent().unwrap_or(file)).map_err(locate)?;
        let active = wire.active;
        let spec = ServiceSpec::try_from(wire).map_err(locate)?;
        let warnings = likely_slips(&spec).into_iter().map(locate).collect();
        let path = if path.is_empty() { spec.name.to_string() } else { path };
        Ok(Self { spec, active, path: path.into(), build, warnings })
    }
}

fn read_service(mut table: Table) -> Result<(v1::ServiceSpec, String, Build), Mistake> {
    let all_nodes = table.is_word("replicas", "all")?;
    let spec = v1::ServiceSpec {
        name: table.text("name")?,
        active: table.flag("active")?.unwrap_or(true),
        comment: table.text("comment")?,
        tier: table.text("tier")?,
        node: table.text("node")?,
        replicas: if all_nodes { 0 } else { table.count("replicas")? },
        all_nodes,
        require: table.map("require")?,
        failover: table.flag("failover")?.unwrap_or_default(),
        strategy: table.text("strategy")?,
        on_failure: table.text("on_failure")?,
        verify: table.text("verify")?,
        logs: table.table("logs")?.map(read_logs).transpose()?,
        components: table.tables("components")?.into_iter().map(read_component).collect::<Result<_, _>>()?,
        snapshot: table.table("snapshot")?.map(read_snapshot).transpose()?,
    };
    let path = table.text("path")?;
    let build = table.table("build")?.map(read_build).transpose()?.unwrap_or_default();
    table.finish((spec, path, build))
}

fn read_logs(mut table: Table) -> Result<v1::LogRetention, Mistake> {
    let logs = v1::LogRetention { keep: table.text("keep")?, max_size: table.text("max_size")? };
    table.finish(logs)
}

fn read_build(mut table: Table) -> Result<Build, Mistake> {
    // Older files have this key. It has no effect.
    table.flag("uses_mcdsl")?;
    let images = table.table("images")?.map(Table::texts_or_tables).transpose()?.unwrap_or_default();
    let images = images.into_iter().map(|(name, entry)| Ok((name, read_image_build(entry)?)));
    table.finish(Build { images: images.collect::<Result<_, _>>()? })
}

fn read_image_build(entry: Entry) -> Result<ImageBuild, Mistake> {
    let (dockerfile, context, target, args) = match entry {
        Entry::Text(dockerfile) => (dockerfile, String::new(), String::new(), BTreeMap::new()),
        Entry::Table(mut table) => {
            let keys = (
                table.text("dockerfile")?,
                table.text("context")?,
                table.text("target")?,
                table.map("args")?,
            );
            table.finish(keys)?
        }
    };
    Ok(ImageBuild {
        dockerfile: if dockerfile.is_empty() {
            Path::new(&context).join("Dockerfile")
        } else {
            dockerfile.into()
        },
        context: if context.is_empty() { ".".into() } else { context.into() },
        target: Some(target).filter(|target| !target.is_empty()),
        args,
    })
}

fn read_snapshot(mut table: Table) -> Result<v1::SnapshotConfig, Mistake> {
    let method = table.text("method")?;
    let excludes = [table.texts("exclude")?, table.texts("excludes")?].concat();
    let (component, grpc_method) = (table.text("component")?, table.text("grpc_method")?);
    let (max_pause, drill) = (table.text("max_pause")?, table.text("drill")?);
    let not_before_deploy = table.flag("before_deploy")? == Some(false);
    table.finish(v1::SnapshotConfig {
        method,
        excludes,
        component,
        grpc_method,
        max_pause,
        drill,
        not_before_deploy,
    })
}

fn read_component(mut table: Table) -> Result<v1::ComponentSpec, Mistake> {
    let no_image_health = table.is_false("health");
    let component = v1::ComponentSpec {
        name: table.text("name")?,
        runtime: table.text("runtime")?,
        image: table.text("image")?,
        cmd: table.texts("cmd")?,
        env: table.assignments("env")?,
        volumes: table.texts("volumes")?,
        ports: table.texts("ports")?,
        network: table.text("network")?,
        user: table.text("user")?,
        restart: table.text("restart")?,
        stop_timeout: table.text("stop_timeout")?,
        stop_signal: table.text("stop_signal")?,
        entrypoint: table.texts("entrypoint")?,
        memory: table.text("memory")?,
        cpus: table.number("cpus")?,
        log_max_size: table.text("log_max_size")?,
        depends_on: table.texts("depends_on")?,
        secrets: table.map("secrets")?,
        secret_files: table.map("secret_files")?,
        files: table
            .map("files")?
            .into_iter()
            .map(|(path, source)| (path, v1::MountedFiles { source, ..Default::default() }))
            .collect(),
        cap_add: table.texts("cap_add")?,
        sysctls: table.map("sysctls")?,
        devices: table.texts("devices")?,
        health: if no_image_health { None } else { table.table("health")?.map(read_health).transpose()? },
        no_image_health,
        schedule: table.filled("schedule")?,
        timezone: table.text("timezone")?,
        timeout: table.text("timeout")?,
        hostname: table.text("hostname")?,
        aliases: table.texts("aliases")?,
        extra_hosts: table.settings("extra_hosts")?,
        working_dir: table.text("working_dir")?,
        init: table.flag("init")?,
        shm_size: table.text("shm_size")?,
        tmpfs: table.texts("tmpfs")?,
        ulimits: join_limits(table.settings("ulimits")?),
        pids_limit: table.count("pids_limit")?,
        read_only: table.flag("read_only")?.unwrap_or_default(),
        cap_drop: table.texts("cap_drop")?,
        group_add: table.texts("group_add")?,
        security_opt: table.texts("security_opt")?,
        privileged: table.flag("privileged")?.unwrap_or_default(),
        routes: table.tables("routes")?.into_iter().map(read_route).collect::<Result<_, _>>()?,
    };
    table.finish(component)
}

/// Makes one limit of `nofile = { soft = 1, hard = 2 }`. Half of such a pair is left to be refused.
fn join_limits(mut limits: Vec<String>) -> Vec<String> {
    for index in (1..limits.len()).rev() {
        if let Some((name, soft)) = limits[index].split_once(".soft=")
            && let Some(hard) = limits[index - 1].strip_prefix(&format!("{name}.hard="))
        {
            limits[index - 1] = format!("{name}={soft}:{hard}");
            limits.remove(index);
        }
    }
    limits
}

fn read_health(mut table: Table) -> Result<v1::HealthSpec, Mistake> {
    let health = v1::HealthSpec {
        http: table.text("http")?,
        tcp: table.flag("tcp")?.unwrap_or_default(),
        grpc: table.flag("grpc")?.unwrap_or_default(),
        exec: table.texts("exec")?,
        port: table.port("port")?,
        interval: table.text("interval")?,
        timeout: table.text("timeout")?,
        retries: table.count("retries")?,
        start_within: table.text("start_within")?,
    };
    table.finish(health)
}

fn read_route(mut table: Table) -> Result<v1::RouteSpec, Mistake> {
    let route = v1::RouteSpec {
        name: table.text("name")?,
        port: table.port("port")?,
        mode: table.text("mode")?,
        hostname: table.text("hostname")?,
        public: table.flag("public")?.unwrap_or_default(),
        container_port: table.port("container_port")?,
        backend_tls: table.flag("backend_tls")?.unwrap_or_default(),
        path: table.text("path")?,
        strip_path: table.flag("strip_path")?.unwrap_or_default(),
        redirect_from: table.texts("redirect_from")?,
        basic_auth: table.text("basic_auth")?,
        forward_auth: table.text("forward_auth")?,
        allow: table.texts("allow")?,
        rate_limit: table.text("rate_limit")?,
        headers: table.map("headers")?,
        public_port: table.port("public_port")?,
        proxy_protocol: table.flag("proxy_protocol")?.unwrap_or_default(),
    };
    table.finish(route)
}

fn likely_slips(spec: &ServiceSpec) -> Vec<InvalidField> {
    /// Ports on which stock images speak plain HTTP.
    const PLAIN_HTTP: [u16; 4] = [80, 3000, 8000, 8080];

    let mut slips = Vec::new();
    for (position, component) in spec.components.iter().enumerate() {
        for (index, route) in component.routes.iter().enumerate() {
            let at = FieldPath::default().item("components", position).item("routes", index);
            let passes_tls = route.mode == RouteMode::L4;
            if (route.port == 80 && route.mode.whole_port().is_none())
                || (passes_tls && PLAIN_HTTP.contains(&route.port))
            {
                slips.push(at.key("port").invalid(format!(
                    "`port` is the proxy's TLS listener; for a component that speaks HTTP on {0}, write \
                     port = 8443, mode = \"l7\" and container_port = {0}",
                    route.port
                )));
            } else if passes_tls && route.container_port.is_some_and(|port| PLAIN_HTTP.contains(&port)) {
                let message =
                    "l4 passes TLS through to the component; if it speaks plain HTTP, set mode = \"l7\"";
                slips.push(at.key("container_port").invalid(message));
            }
        }
    }
    slips
}
