//! A spec as a definition file that reads back to the same spec. Defaults are left out.

use std::{collections::BTreeMap, fmt::Display};

use mcp_proto::{
    spec::{
        ComponentSpec, Container, DEFAULT_LOG_SIZE, DEFAULT_STOP_TIMEOUT, Health, LogRetention, Probe,
        Replicas, Route, Schedule, ServiceSpec, Snapshot,
    },
    text::is_unprintable,
};

/// A longer list or table gets a line for each item.
const WIDTH: usize = 100;

/// A TOML string on one line, with nothing in it that a terminal would obey.
pub fn quoted(text: impl Display) -> String {
    let mut quoted = String::from('"');
    for character in text.to_string().chars() {
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            '\n' => quoted += "\\n",
            '\t' => quoted += "\\t",
            _ if is_unprintable(character) => quoted += &format!("\\u{:04X}", u32::from(character)),
            _ => quoted.push(character),
        }
    }
    quoted + "\""
}

fn key(name: &str) -> String {
    let is_bare =
        !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-".contains(&it));
    if is_bare { name.to_owned() } else { quoted(name) }
}

fn pairs(entries: &BTreeMap<String, impl Display>) -> Vec<String> {
    entries.iter().map(|(name, value)| format!("{} = {}", key(name), quoted(value))).collect()
}

fn unless<T: PartialEq>(value: T, default: T) -> Option<T> {
    (value != default).then_some(value)
}

#[derive(Default)]
struct Table {
    keys: String,
    /// Tables inside it, which must follow all its own keys.
    inner: String,
    /// Its place below `components`.
    within: &'static str,
}

impl Table {
    fn bare(&mut self, key: &str, value: Option<impl Display>) {
        self.keys.extend(value.map(|value| format!("{key} = {value}\n")));
    }

    fn text(&mut self, key: &str, value: Option<impl Display>) {
        self.bare(key, value.map(quoted));
    }

    fn list(&mut self, key: &str, items: &[impl Display]) {
        let items = Vec::from_iter(items.iter().map(quoted));
        let mut list = format!("[{}]", items.join(", "));
        if key.len() + list.len() > WIDTH {
            list = format!("[\n    {},\n]", items.join(",\n    "));
        }
        self.bare(key, (!items.is_empty()).then_some(list));
    }

    /// Only a component and its routes have these.
    fn map(&mut self, name: &str, entries: &BTreeMap<String, impl Display>) {
        let pairs = pairs(entries);
        let inline = format!("{{ {} }}", pairs.join(", "));
        if name.len() + inline.len() > WIDTH {
            self.inner += &format!("\n[components{}.{name}]\n{}\n", self.within, pairs.join("\n"));
        } else {
            self.bare(name, (!pairs.is_empty()).then_some(inline));
        }
    }

    fn nest(&mut self, header: &str, table: Self) {
        if !table.keys.is_empty() {
            self.inner += &format!("\n{header}\n{}{}", table.keys, table.inner);
        }
    }
}

// Each function takes its value apart whole, so that a new key can't be forgotten here.
pub fn to_toml(spec: &ServiceSpec, active: bool) -> String {
    let ServiceSpec {
        name,
        tier,
        node,
        comment,
        replicas,
        require,
        failover,
        strategy,
        on_failure,
        verify,
        logs,
        components,
        snapshot,
    } = spec;
    let mut table = Table::default();
    table.text("name", Some(name));
    table.text("comment", unless(comment.as_str(), ""));
    table.bare("active", unless(active, true));
    table.text("tier", unless(*tier, Default::default()));
    table.text("node", node.as_ref());
    match replicas {
        Replicas::All => table.text("replicas", Some(replicas)),
        Replicas::Count(count) => table.bare("replicas", unless(*count, 1)),
    }
    table.bare("require", (!require.is_empty()).then(|| format!("{{ {} }}", pairs(require).join(", "))));
    table.bare("failover", unless(*failover, false));
    table.text("strategy", *strategy);
    table.text("on_failure", unless(*on_failure, Default::default()));
    table.text("verify", *verify);
    components.iter().for_each(|component| table.nest("[[components]]", of_component(component)));
    table.nest("[snapshot]", of_snapshot(snapshot));
    table.nest("[logs]", of_logs(*logs));
    table.keys + &table.inner
}

fn of_logs(LogRetention { keep, max_size }: LogRetention) -> Table {
    let (mut table, usual) = (Table::default(), LogRetention::default());
    table.text("keep", unless(keep, usual.keep));
    table.text("max_size", unless(max_size, usual.max_size));
    table
}

fn of_component(component: &ComponentSpec) -> Table {
    let ComponentSpec {
        name,
        runtime,
        image,
        entrypoint,
        cmd,
        env,
        secrets,
        secret_files,
        files,
        volumes,
        ports,
        network,
        user,
        restart,
        stop_timeout,
        stop_signal,
        log_max_size,
        memory,
        millicores,
        cap_add,
        sysctls,
        devices,
        depends_on,
        health,
        image_health,
        schedule,
        container,
        routes,
    } = component;
    let mut table = Table::default();
    table.text("name", Some(name));
    table.text("runtime", unless(*runtime, Default::default()));
    table.text("image", image.as_ref());
    table.list("entrypoint", entrypoint);
    table.list("cmd", cmd);
    table.map("env", &env.clone().into_iter().collect());
    table.map("secrets", secrets);
    table.map("secret_files", secret_files);
    table.map("files", &files.iter().map(|(path, mounted)| (path.clone(), &mounted.source)).collect());
    table.list("volumes", volumes);
    table.list("ports", ports);
    table.text("network", network.as_ref());
    table.text("user", user.as_ref());
    table.text("restart", unless(*restart, Default::default()));
    table.text("stop_timeout", unless(*stop_timeout, DEFAULT_STOP_TIMEOUT));
    table.text("stop_signal", stop_signal.as_ref());
    table.text("log_max_size", unless(*log_max_size, DEFAULT_LOG_SIZE));
    table.text("memory", *memory);
    table.bare("cpus", millicores.map(|millicores| f64::from(millicores) / 1000.0));
    table.list("cap_add", cap_add);
    table.map("sysctls", sysctls);
    table.list("devices", devices);
    table.list("depends_on", depends_on);
    if let Some(Schedule { times, timezone, timeout }) = schedule.as_deref() {
        table.text("schedule", Some(times));
        table.text("timezone", timezone.as_ref());
        table.text("timeout", *timeout);
    }
    table.keys += &container_keys(container);
    table.bare("health", unless(*image_health, true));
    health.iter().for_each(|health| table.nest("[components.health]", of_health(health)));
    routes.iter().for_each(|route| table.nest("[[components.routes]]", of_route(route)));
    table
}

/// The lines of a component's table that say these.
pub fn container_keys(container: &Container) -> String {
    let Container {
        hostname,
        aliases,
        extra_hosts,
        working_dir,
        init,
        shm_size,
        tmpfs,
        ulimits,
        pids_limit,
        read_only,
        cap_drop,
        group_add,
        security_opt,
        privileged,
    } = container;
    let mut table = Table::default();
    table.text("hostname", hostname.as_ref());
    table.list("aliases", aliases);
    table.list("extra_hosts", extra_hosts);
    table.text("working_dir", working_dir.as_ref());
    table.bare("init", *init);
    table.text("shm_size", *shm_size);
    table.list("tmpfs", tmpfs);
    let limits = pairs(&ulimits.iter().map(|it| (it.name.to_owned(), it.value())).collect());
    table.bare("ulimits", (!limits.is_empty()).then(|| format!("{{ {} }}", limits.join(", "))));
    table.bare("pids_limit", *pids_limit);
    table.bare("read_only", unless(*read_only, false));
    table.list("cap_drop", cap_drop);
    table.list("group_add", group_add);
    table.list("security_opt", security_opt);
    table.bare("privileged", unless(*privileged, false));
    table.keys
}

fn of_health(Health { probe, port, interval, timeout, retries, start_within }: &Health) -> Table {
    let mut table = Table::default();
    match probe {
        Probe::Http(path) => table.text("http", Some(path)),
        Probe::Tcp => table.bare("tcp", Some(true)),
        Probe::Grpc => table.bare("grpc", Some(true)),
        Probe::Exec(command) => table.list("exec", command),
    }
    table.bare("port", *port);
    table.text("interval", unless(*interval, Health::INTERVAL));
    table.text("timeout", unless(*timeout, Health::TIMEOUT));
    table.bare("retries", unless(*retries, Health::RETRIES));
    table.text("start_within", unless(*start_within, Health::START_WITHIN));
    table
}

fn of_route(route: &Route) -> Table {
    let Route {
        name,
        port,
        mode,
        hostname,
        public,
        container_port,
        backend_tls,
        rules,
        public_port,
        proxy_protocol,
    } = route;
    let mcp_proto::spec::Rules {
        path,
        strip_path,
        redirect_from,
        basic_auth,
        forward_auth,
        allow,
        rate_limit,
        headers,
    } = rules;
    let mut table = Table { within: ".routes", ..Table::default() };
    table.text("name", name.as_ref());
    table.bare("port", Some(port));
    table.text("mode", unless(*mode, Default::default()));
    table.bare("container_port", *container_port);
    table.bare("backend_tls", unless(*backend_tls, false));
    table.text("hostname", hostname.as_ref());
    table.bare("public", unless(*public, false));
    table.bare("public_port", *public_port);
    table.bare("proxy_protocol", unless(*proxy_protocol, false));
    table.text("path", Some(path).filter(|path| !path.is_root()));
    table.bare("strip_path", unless(*strip_path, false));
    table.list("redirect_from", redirect_from);
    table.text("basic_auth", basic_auth.as_ref());
    table.text("forward_auth", forward_auth.as_ref());
    table.list("allow", allow);
    table.text("rate_limit", *rate_limit);
    table.map("headers", headers);
    table
}

fn of_snapshot(
    Snapshot { method, exclude, component, grpc_method, max_pause, drill, not_before_deploy }: &Snapshot,
) -> Table {
    let mut table = Table::default();
    table.text("method", unless(method.clone(), Default::default()));
    table.text("component", component.as_ref());
    table.text("grpc_method", grpc_method.as_ref());
    table.text("max_pause", *max_pause);
    table.text("drill", *drill);
    table.bare("before_deploy", not_before_deploy.then_some(false));
    table.list("exclude", exclude);
    table
}

#[cfg(test)]
#[test]
fn a_tidy_file_is_written_as_it_was_read() {
    let text = format!(
        r#"name = "wiki"
comment = "say \"hi\"\u001B"
active = false

[[components]]
name = "web"
image = "wiki:v1"
cmd = ["serve", "a\\b"]
cpus = 0.5
sysctls = {{ "net.core.somaxconn" = "1024" }}

[components.env]
LOG = "info"
LONG = "{}"

[components.health]
http = "/up"

[[components.routes]]
port = 8443
mode = "l7"
"#,
        "x".repeat(WIDTH)
    );
    let read = super::Definition::parse("wiki.toml".as_ref(), &text).unwrap();
    assert_eq!(to_toml(&read.spec, read.active), text);
}
