//! From what an engine says of a container to the component that would recreate it. What comes from the
//! image or from the engine's defaults is left out.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use mcp_proto::{
    size::Size,
    v1::{ComponentSpec, HealthSpec},
};
use serde::Deserialize;
use serde_json::Value;

use crate::runtime::engine::images::health_in;

/// Podman sets these in every container.
const ENGINE_VARIABLES: [&str; 6] = [
    "container=podman",
    "TERM=xterm",
    "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME=/root",
    "HOME=/",
    "HOME=",
];

/// Podman gives a signal by number. These are the same on every architecture that it runs on.
const SIGNALS: [(&str, &str); 8] = [
    ("1", "HUP"),
    ("2", "INT"),
    ("3", "QUIT"),
    ("9", "KILL"),
    ("10", "USR1"),
    ("12", "USR2"),
    ("15", "TERM"),
    ("28", "WINCH"),
];

/// Settings that a definition has no key for, and the option of `run` that makes each.
const INEXPRESSIBLE: [(&str, &str); 13] = [
    ("/HostConfig/Dns", "--dns"),
    ("/HostConfig/DnsSearch", "--dns-search"),
    ("/HostConfig/AutoRemove", "--rm"),
    ("/HostConfig/Links", "--link"),
    ("/HostConfig/UsernsMode", "--userns"),
    ("/HostConfig/CpusetCpus", "--cpuset-cpus"),
    ("/HostConfig/CpuShares", "--cpu-shares"),
    ("/HostConfig/MemoryReservation", "--memory-reservation"),
    ("/HostConfig/DeviceRequests", "--gpus"),
    ("/HostConfig/RestartPolicy/MaximumRetryCount", "a limit on restarts"),
    ("/Config/Domainname", "--domainname"),
    ("/Config/Tty", "--tty"),
    ("/Config/OpenStdin", "--interactive"),
];

/// What is written here is not data.
const SCRATCH: [&str; 17] = [
    "/tmp",
    "/sbin/docker-init",
    "/usr/sbin/docker-init",
    "/run",
    "/dev",
    "/proc",
    "/sys",
    "/etc/hosts",
    "/etc/hostname",
    "/etc/resolv.conf",
    "/etc/mtab",
    "/etc/passwd",
    "/etc/group",
    "/var/tmp",
    "/var/run",
    "/var/cache",
    "/var/log",
];

pub struct DerivedSpec {
    pub container: Value,
    pub image: Value,
    /// In podman's own form. Null on Docker.
    pub native: Value,
    /// The files that differ from the image's.
    pub changes: Value,
    pub warnings: Vec<String>,
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn texts(value: &Value) -> Vec<String> {
    Vec::deserialize(value).unwrap_or_default()
}

pub(super) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub(super) fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

pub(super) fn positive(value: &Value) -> Option<u64> {
    value.as_u64().filter(|number| *number > 0)
}

fn is_set(value: &Value) -> bool {
    value == true
        || positive(value).is_some()
        || !text(value).is_empty()
        || items(value).count() + entries(value).count() > 0
}

fn signal(value: &Value) -> String {
    let given = value.as_u64().map_or_else(|| text(value).to_uppercase(), |number| number.to_string());
    match SIGNALS.iter().find(|(number, _)| *number == given) {
        Some((_, name)) => format!("SIG{name}"),
        None if given.is_empty() => "SIGTERM".into(),
        None if given.starts_with(char::is_numeric) => given,
        None => format!("SIG{}", given.trim_start_matches("SIG")),
    }
}

impl DerivedSpec {
    pub fn into_component(
        mut self,
        name: &str,
        check_mount: &dyn Fn(&Path) -> Result<()>,
    ) -> Result<(ComponentSpec, Vec<String>)> {
        let (volumes, network, ports) = (self.volumes(check_mount)?, self.network(), self.ports());
        let surroundings = self.surroundings(name, &network);
        self.warn_of_settings();
        self.warn_of_files();
        let (config, host, usual) =
            (&self.container["Config"], &self.container["HostConfig"], &self.image["Config"]);
        let unless_usual = |own: String, usual: String| if own == usual { String::new() } else { own };
        let (entrypoint, cmd) = self.command();
        let quota = positive(&host["CpuQuota"])
            .map(|quota| quota as f64 / positive(&host["CpuPeriod"]).unwrap_or(100_000) as f64);
        let mut sysctls: BTreeMap<String, String> =
            BTreeMap::deserialize(&host["Sysctls"]).unwrap_or_default();
        sysctls.extend(self.typed("--sysctl"));
        let log_size = self.typed("--log-opt").remove("max-size");
        let device = |device: &Value| {
            let parts = ["PathOnHost", "PathInContainer", "CgroupPermissions"].map(|key| text(&device[key]));
            parts.join(":").trim_end_matches(':').to_owned()
        };
        let spec = ComponentSpec {
            name: name.into(),
            image: text(&config["Image"]).trim_start_matches("sha256:").into(),
            user: unless_usual(text(&config["User"]).into(), text(&usual["User"]).into()),
            // Having none is the engine's default, and gives way to ours.
            restart: unless_usual(text(&host["RestartPolicy"]["Name"]).into(), "no".into()),
            env: self.env(),
            stop_timeout: positive(&config["StopTimeout"])
                .map(|seconds| format!("{seconds}s"))
                .unwrap_or_default(),
            stop_signal: match text(&config["StopSignal"]) {
                "" => String::new(),
                _ => unless_usual(signal(&config["StopSignal"]), signal(&usual["StopSignal"])),
            },
            memory: positive(&host["Memory"]).map(|bytes| Size(bytes).to_string()).unwrap_or_default(),
            log_max_size: log_size.unwrap_or_else(|| text(&host["LogConfig"]["Config"]["max-size"]).into()),
            cpus: positive(&host["NanoCpus"]).map(|nanos| nanos as f64 / 1e9).or(quota).unwrap_or_default(),
            health: self.health(),
            cap_add: if host["Privileged"] == true { Vec::new() } else { texts(&host["CapAdd"]) },
            devices: items(&host["Devices"]).map(device).collect(),
            ports: if network == "host" { Vec::new() } else { ports },
            entrypoint,
            cmd,
            sysctls,
            volumes,
            network,
            ..surroundings
        };
        Ok((spec, self.warnings))
    }

    /// The words of the `podman run` that made it, up to the container's own command.
    fn run_words(&self) -> Vec<String> {
        let mut words = texts(&self.native["Config"]["CreateCommand"]);
        let cmd = texts(&self.container["Config"]["Cmd"]);
        if words.ends_with(&cmd) {
            words.truncate(words.len() - cmd.len());
        }
        words
    }

    /// The `name=value` pairs that were given to an option which podman reports in no other way.
    pub(super) fn typed(&self, option: &str) -> BTreeMap<String, String> {
        let words = self.run_words();
        let apart = words.windows(2).filter(|pair| pair[0] == option).map(|pair| pair[1].as_str());
        let joined = words.iter().filter_map(|word| word.strip_prefix(option)?.strip_prefix('='));
        let pairs =
            apart.chain(joined).flat_map(|list| list.split(',')).filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// The entrypoint and the arguments.
    fn command(&self) -> (Vec<String>, Vec<String>) {
        let (config, usual) = (&self.container["Config"], &self.image["Config"]);
        let (mut entrypoint, cmd) = (texts(&config["Entrypoint"]), texts(&config["Cmd"]));
        // Podman splits an entrypoint's words at their spaces. What was really run has them whole.
        let run = [vec![text(&self.container["Path"]).to_owned()], texts(&self.container["Args"])].concat();
        if let Some(whole) =
            (1..=run.len()).map(|count| &run[..count]).find(|it| it.join(" ") == entrypoint.join(" "))
        {
            entrypoint = whole.to_vec();
        }
        if entrypoint == texts(&usual["Entrypoint"]) {
            (Vec::new(), if cmd == texts(&usual["Cmd"]) { Vec::new() } else { cmd })
        } else if entrypoint.iter().all(String::is_empty) {
            // A definition can replace an entrypoint, but not take it away.
            (cmd, Vec::new())
        } else {
            (entrypoint, cmd)
        }
    }

    fn env(&self) -> Vec<String> {
        let (config, usual) = (&self.container["Config"], texts(&self.image["Config"]["Env"]));
        let hostname = format!("HOSTNAME={}", text(&config["Hostname"]));
        let is_engines = |entry: &str| {
            let name = entry.split_inclusive('=').next().unwrap_or(entry);
            !self.native.is_null()
                && (entry == hostname || ENGINE_VARIABLES.contains(&entry))
                && !usual.iter().any(|it| it.starts_with(name))
        };
        let own = texts(&config["Env"]).into_iter();
        own.filter(|entry| entry.contains('=') && !usual.contains(entry) && !is_engines(entry)).collect()
    }

    fn health(&self) -> Option<HealthSpec> {
        let check = &self.container["Config"]["Healthcheck"];
        let own = health_in(check)
            .filter(|own| health_in(&self.image["Config"]["Healthcheck"]).as_ref() != Some(own));
        own.as_ref().map(Into::into)
    }

    fn ports(&mut self) -> Vec<String> {
        let mut ports = Vec::new();
        for (inside, bindings) in entries(&self.container["NetworkSettings"]["Ports"]) {
            if !inside.ends_with("/tcp") && !inside.ends_with("/udp") {
                self.warnings.push(format!("a definition cannot publish the port {inside}"));
                continue;
            }
            for binding in items(bindings) {
                let address = match text(&binding["HostIp"]) {
                    "" | "0.0.0.0" | "::" => String::new(),
                    address => format!("[{address}]:"),
                };
                ports.push(format!("{address}{}:{inside}", text(&binding["HostPort"])));
            }
        }
        ports.dedup();
        ports
    }

    fn network(&mut self) -> String {
        let mode = text(&self.container["HostConfig"]["NetworkMode"]);
        if ["host", "none"].contains(&mode) {
            return mode.into();
        }
        if mode.starts_with("container:") || mode.starts_with("ns:") {
            self.warnings
                .push("it shares a pod's or another container's network, which a definition cannot".into());
        }
        let networks = entries(&self.container["NetworkSettings"]["Networks"]);
        let mut own = networks
            .filter(|(name, _)| !["bridge", "podman", "pasta", "slirp4netns"].contains(&name.as_str()));
        let Some((first, _)) = own.next() else { return String::new() };
        self.warnings
            .extend(own.map(|(other, _)| format!("it is on the network {other} too; a component has one")));
        first.clone()
    }

    fn volumes(&mut self, check_mount: &dyn Fn(&Path) -> Result<()>) -> Result<Vec<String>> {
        let mut volumes = BTreeMap::new();
        for mount in items(&self.container["Mounts"]) {
            let (source, inside, name) =
                (text(&mount["Source"]), text(&mount["Destination"]), text(&mount["Name"]));
            match text(&mount["Type"]) {
                "bind" => check_mount(source.as_ref()).with_context(|| format!("its mount at {inside}"))?,
                "volume" => {
                    let is_anonymous = name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
                    if is_anonymous && fs::read_dir(source).is_ok_and(|mut files| files.next().is_none()) {
                        continue;
                    }
                    let would_lose = format!(
                        "recreating it would lose the data at {inside}, which is in the engine's volume {name}; copy \
                         that to the service's data folder and run the container with it mounted from there"
                    );
                    let vanishes = is_anonymous && self.container["HostConfig"]["AutoRemove"] == true;
                    ensure!(mount["Driver"] == "local" && !vanishes, would_lose);
                    if check_mount(source.as_ref()).is_err() {
                        bail!("{would_lose}, or add {source} to the node's [agent] allowed_mounts");
                    }
                    self.warnings.push(format!(
                        "{inside} is the engine's volume {name}, mounted by its path from now on; pruning volumes would delete it"
                    ));
                }
                "tmpfs" if self.container["HostConfig"]["Tmpfs"].get(inside).is_some() => continue,
                kind => {
                    self.warnings.push(format!("a definition cannot express its {kind} mount at {inside}"));
                    continue;
                }
            }
            let labels = text(&mount["Mode"]).split(',').filter(|option| ["z", "Z"].contains(option));
            let options =
                Vec::from_iter((mount["RW"] == false).then_some("ro").into_iter().chain(labels)).join(",");
            volumes.insert(inside, format!("{source}:{inside}:{options}").trim_end_matches(':').to_owned());
        }
        Ok(volumes.into_values().collect())
    }

    fn warn_of_settings(&mut self) {
        let (config, host, usual) =
            (&self.container["Config"], &self.container["HostConfig"], &self.image["Config"]);
        let is_shared = |key: &str| text(&host[key]) == "host" || text(&host[key]).starts_with("container:");
        let words = self.run_words();
        let was_typed = |option: &str| words.iter().any(|word| word.split('=').next() == Some(option));
        let judged = [
            (entries(&config["Labels"]).any(|(key, value)| usual["Labels"][key] != *value), "--label"),
            (is_shared("PidMode"), "--pid"),
            (is_shared("IpcMode"), "--ipc"),
            (is_set(&self.native["Config"]["Secrets"]) || was_typed("--secret"), "--secret"),
            (was_typed("--ip"), "--ip"),
        ];
        let listed =
            INEXPRESSIBLE.map(|(path, option)| (self.container.pointer(path).is_some_and(is_set), option));
        let lost =
            Vec::from_iter(judged.into_iter().chain(listed).filter(|(is_used, _)| *is_used).map(|it| it.1));
        if !lost.is_empty() {
            self.warnings.push(format!(
                "a definition cannot express {}, so a new container will differ",
                lost.join(", ")
            ));
        }
    }

    fn warn_of_files(&mut self) {
        let changed = Vec::from_iter(items(&self.changes).map(|change| Path::new(text(&change["Path"]))));
        let folders = BTreeSet::from_iter(changed.iter().filter_map(|path| path.parent()));
        let mounts = items(&self.container["Mounts"]).map(|mount| text(&mount["Destination"]));
        let tmpfs = entries(&self.container["HostConfig"]["Tmpfs"]).map(|(path, _)| path.as_str());
        let elsewhere = Vec::from_iter(mounts.chain(tmpfs).chain(SCRATCH));
        let mut written = changed.iter().filter(|path| {
            !folders.contains(**path)
                && !elsewhere.iter().any(|it| path.starts_with(it) || Path::new(it).starts_with(path))
        });
        if let Some(first) = written.next() {
            let more =
                Some(written.count()).filter(|count| *count > 0).map(|count| format!(" and {count} more"));
            self.warnings.push(format!(
                "it has changed {}{} outside any volume, which a new container will not have",
                first.display(),
                more.unwrap_or_default()
            ));
        }
    }
}
