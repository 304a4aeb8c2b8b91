//! Making a container, so that one definition gives the same one on podman and on Docker.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, anyhow, ensure};
use http::Method;
use mcp_proto::{
    names::or_empty,
    size::Size,
    spec::{ComponentSpec, DEFAULT_SHM_SIZE, Device, Probe, Tmpfs, Ulimit},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Engine,
    api::Product,
    model::{self, Identified, NETWORK},
    networks::{Attachment, is_user_defined},
};
use crate::runtime::{InstanceId, Launch, Owner, Purpose};

/// Programs that reap orphans themselves. Some refuse to run unless they are the first process.
const INITS: [&str; 10] = [
    "catatonit",
    "docker-init",
    "dumb-init",
    "init",
    "my_init",
    "runit-init",
    "s6-init",
    "systemd",
    "tini",
    "tini-static",
];
const LOW_PORTS: &str = "net.ipv4.ip_unprivileged_port_start";

impl Engine {
    /// `amend` has the last word on the request.
    pub(super) async fn create_with(&self, launch: &Launch, name: &str, amend: Value) -> Result<InstanceId> {
        let _networks_stay = self.networking.read().await;
        let (attachment, mut launch) = (self.attach(launch).await?, launch.clone());
        let asked_for_init = launch.spec.container.init;
        let needs_init = asked_for_init.is_none() && self.would_keep_zombies(&launch).await?;
        // By its tag if that is right, so that the engine's own listing shows it.
        if let (Some(image), Some(id)) = (&launch.spec.image, &launch.image_id)
            && self.image(&image.to_string()).await?.is_some_and(|tagged| tagged.id == *id)
        {
            launch.image_id = None;
        }
        let product = self.api.ping().await?;
        // Podman refuses it by itself, and Docker would go on without the limit.
        if product == Product::Docker && launch.spec.container.pids_limit.is_some() {
            let info: Value = self.api.call(Method::GET, "/info", &[]).json().await?;
            ensure!(
                info["PidsLimit"] != false,
                "this node has no cgroup for `pids_limit`; enable its pids controller, or remove the key"
            );
        }
        let mut request = request(&launch, &attachment, &self.owner, product)?;
        amend.as_object().into_iter().flatten().for_each(|(key, value)| request[key] = value.clone());
        request["HostConfig"]["Init"] = asked_for_init.unwrap_or(needs_init).into();

        let create = async |request: &Value| {
            let call = self.api.call(Method::POST, "/containers/create", &[("name", name)]);
            call.with_json(request).json().await.map(|created: Identified| InstanceId(created.id))
        };
        match create(&request).await {
            Err(error) if lacks_init(&error) && needs_init => {
                request["HostConfig"]["Init"] = false.into();
                create(&request).await
            }
            Err(error) if lacks_init(&error) => {
                Err(anyhow!("podman has no program for `init`; install catatonit on the node"))
            }
            created => created,
        }
    }

    /// What a health check's command leaves behind passes to the first process, and few programs reap that.
    async fn would_keep_zombies(&self, launch: &Launch) -> Result<bool> {
        let spec = &launch.spec;
        let runs_commands = match &spec.health {
            Some(own) => matches!(own.probe, Probe::Exec(_)),
            None => spec.takes_image_health() && self.image_health(&image_of(launch)).await?.is_some(),
        };
        if !runs_commands {
            return Ok(false);
        }
        let image = self.image_document(&image_of(launch)).await?.unwrap_or_default();
        let usual = |key| Vec::<String>::deserialize(&image["Config"][key]).unwrap_or_default();
        let words = [spec.entrypoint.clone(), usual("Entrypoint"), spec.cmd.clone(), usual("Cmd")].concat();
        let is_init = |word: &String| INITS.contains(&word.rsplit('/').next().unwrap_or_default());
        // s6-overlay is often reached through a script, and its images set these variables.
        Ok(!words.iter().any(is_init) && !usual("Env").iter().any(|it| it.starts_with("S6_")))
    }
}

fn lacks_init(error: &anyhow::Error) -> bool {
    let said = error.to_string();
    said.contains("container-init binary") || said.contains("catatonit")
}

fn image_of(launch: &Launch) -> String {
    launch.image_id.clone().unwrap_or_else(|| or_empty(launch.spec.image.as_ref()))
}

/// It stays the same from one instance to the next, since some programs name their data after it. As it is in the
/// container's own /etc/hosts, a health check's command reaches the instance that it runs in, not the one replaced.
fn hostname(Launch { spec, purpose, .. }: &Launch) -> String {
    match (&spec.container.hostname, spec.network.as_deref()) {
        (_, Some(network)) if network.starts_with("container:") => String::new(),
        (None, Some("host")) => String::new(),
        // Docker gives a hostname out as a name on the network, and this instance serves nothing.
        _ if matches!(purpose, Purpose::OneOff(_)) => format!("{:.59}-run", spec.name.as_str()),
        (Some(own), _) => own.to_string(),
        (None, _) => spec.name.to_string(),
    }
}

/// A replacement answers to its real name from the start. On a network that services share, a component's
/// own name could be another service's too.
fn endpoints(launch: &Launch, attachment: &Attachment, owner: &Owner) -> Value {
    let (spec, container) = (&launch.spec, &launch.spec.container);
    let Some(network) = spec.network.as_ref().filter(|it| is_user_defined(it)) else { return json!({}) };
    let short = (*network == owner.network_name(&launch.service)).then(|| spec.name.to_string());
    let given =
        container.hostname.iter().chain(&container.aliases).map(|it| it.to_string().to_ascii_lowercase());
    let mut names = Vec::from_iter(short.into_iter().chain([launch.name.clone()]).chain(given));
    names.retain(|_| !matches!(launch.purpose, Purpose::OneOff(_)));
    names.sort();
    names.dedup();
    let mut endpoint = json!({ "Aliases": names });
    if let Some(address) = attachment.address {
        endpoint["IPAMConfig"] = json!({ "IPv4Address": address });
        // Its neighbours remember which hardware address goes with it.
        endpoint["MacAddress"] =
            format!("02:4d{}", address.octets().map(|byte| format!(":{byte:02x}")).concat()).into();
    }
    json!({ network: endpoint })
}

fn extra_hosts(launch: &Launch, attachment: &Attachment) -> Vec<String> {
    let hosts = launch.spec.container.extra_hosts.iter().cloned();
    Vec::from_iter(hosts.map(|mut host| {
        host.address = host.address.or(attachment.node_address);
        host.to_string()
    }))
}

/// Docker lets any user bind a low port in a container's own network, and images count on that.
fn sysctls(spec: &ComponentSpec, product: Product) -> BTreeMap<String, String> {
    let mut sysctls = spec.sysctls.clone();
    let has_own_network =
        spec.network.as_deref().is_none_or(|it| it != "host" && !it.starts_with("container:"));
    if has_own_network && product != Product::Docker {
        sysctls.entry(LOW_PORTS.into()).or_insert("0".into());
    }
    sysctls
}

/// Podman would fill it from the image, and let its files be run.
fn tmpfs_options(tmpfs: &Tmpfs, spec: &ComponentSpec, product: Product) -> Result<String> {
    let mut options = Vec::from_iter((!tmpfs.is_executable).then(|| "noexec".to_owned()));
    if product == Product::Docker {
        return Ok([options, tmpfs.options()].concat().join(","));
    }
    options.extend(Tmpfs { uid: None, gid: None, ..tmpfs.clone() }.options());
    options.push("notmpcopyup".into());
    if tmpfs.uid.unwrap_or(0) != 0 || tmpfs.gid.unwrap_or(0) != 0 {
        // It takes no owner, but with U it gives the mount to the container's user.
        let user = or_empty(spec.user.as_ref());
        let (uid, gid) = user.split_once(':').unwrap_or((&user, ""));
        let fits = |wanted: Option<u32>, id: &str| wanted.is_none_or(|it| it.to_string() == id);
        ensure!(
            fits(tmpfs.uid, uid) && fits(tmpfs.gid, gid),
            "podman gives the tmpfs {} to root or to the component's own user; set `user` to its uid:gid, or use mode=1777",
            tmpfs.path.display()
        );
        options.push("U".into());
    }
    Ok(options.join(","))
}

fn log_config(most: Size, product: Product) -> Value {
    // In a burst, a smaller file could be replaced twice before the agent has opened it.
    let each_of = |files: u64| (most.0 / files).max(16 << 20).to_string();
    match product {
        Product::Podman { .. } => json!({ "Type": "json-file", "Config": { "max-size": each_of(1) } }),
        // Docker's json-file mangles what is not UTF-8, and each character that straddles a cut in a long line.
        Product::Docker => {
            json!({ "Type": "local", "Config": { "max-size": each_of(2), "max-file": "2", "compress": "false" } })
        }
    }
}

fn binds(Launch { spec, root_certificate, .. }: &Launch) -> Vec<String> {
    let is_covered = spec
        .volumes
        .iter()
        .any(|volume| ["/run/mcp", "/run/mcp/ca.pem"].iter().any(|it| volume.container == Path::new(it)));
    let root = root_certificate.iter().filter(|_| !is_covered);
    let root = root.map(|file| format!("{}:/run/mcp/ca.pem:ro,z", file.display()));
    spec.volumes.iter().map(ToString::to_string).chain(root).collect()
}

fn request(launch: &Launch, attachment: &Attachment, owner: &Owner, product: Product) -> Result<Value> {
    let (spec, container) = (&launch.spec, &launch.spec.container);
    let mut labels = model::labels(launch, owner, launch.purpose);
    labels.extend(spec.network.clone().map(|network| (NETWORK.into(), network)));

    let mut bindings = BTreeMap::<String, Vec<Value>>::new();
    for port in &spec.ports {
        let binding = json!({ "HostIp": or_empty(port.address), "HostPort": port.host.to_string() });
        bindings.entry(format!("{}/{}", port.container, port.protocol)).or_default().push(binding);
    }
    let exposed: BTreeMap<_, _> = bindings.keys().map(|port| (port, json!({}))).collect();
    let device = |it: &Device| json!({ "PathOnHost": it.host, "PathInContainer": it.container, "CgroupPermissions": it.permissions });
    let limit = |it: &Ulimit| json!({ "Name": it.name, "Soft": it.soft, "Hard": it.hard });
    let tmpfs = container
        .tmpfs
        .iter()
        .map(|it| Ok((it.path.display().to_string(), tmpfs_options(it, spec, product)?)));
    let host = json!({
        "Memory": spec.memory.map_or(0, |size| size.0),
        "CpuPeriod": spec.millicores.map_or(0, |_| 100_000),
        "CpuQuota": spec.millicores.map_or(0, |millicores| u64::from(millicores) * 100),
        "PidsLimit": container.pids_limit,
        "ShmSize": container.shm_size.unwrap_or(DEFAULT_SHM_SIZE).0,
        "Ulimits": Vec::from_iter(container.ulimits.iter().map(limit)),
        "Privileged": container.privileged,
        "CapAdd": spec.cap_add,
        "CapDrop": container.cap_drop,
        "GroupAdd": container.group_add,
        "SecurityOpt": container.security_opt,
        "ReadonlyRootfs": container.read_only,
        "Sysctls": sysctls(spec, product),
        "Devices": spec.devices.iter().map(device).collect::<Vec<_>>(),
        "Binds": binds(launch),
        "Tmpfs": tmpfs.collect::<Result<BTreeMap<_, _>>>()?,
        "PortBindings": bindings,
        "ExtraHosts": extra_hosts(launch, attachment),
        "Dns": attachment.name_servers,
        "NetworkMode": spec.network.as_deref().unwrap_or("bridge"),
        // The engine's own restarts have no back-off.
        "RestartPolicy": { "Name": "no" },
        "LogConfig": log_config(spec.log_max_size, product),
    });
    Ok(json!({
        "Image": image_of(launch),
        "Entrypoint": (!spec.entrypoint.is_empty()).then_some(&spec.entrypoint),
        "Cmd": (!spec.cmd.is_empty()).then_some(&spec.cmd),
        "Env": spec.env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
        "User": or_empty(spec.user.as_ref()),
        "WorkingDir": or_empty(container.working_dir.as_ref()),
        "Hostname": hostname(launch),
        "Labels": labels,
        "ExposedPorts": exposed,
        "StopTimeout": spec.stop_timeout.0.as_secs(),
        "StopSignal": or_empty(spec.stop_signal.as_ref()),
        // The agent runs the image's check, and the engine would run it a second time.
        "Healthcheck": { "Test": ["NONE"] },
        "NetworkingConfig": { "EndpointsConfig": endpoints(launch, attachment, owner) },
        "HostConfig": host,
    }))
}
