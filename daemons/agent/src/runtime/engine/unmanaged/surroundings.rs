//! The names, limits and confinement that were chosen for a container, as a component's keys.

use std::{fmt::Display, str::FromStr};

use mcp_proto::{
    size::Size,
    spec::{ExtraHost, NetworkName, SecurityOption, Tmpfs, Ulimit},
    v1::ComponentSpec,
};
use serde_json::Value;

use super::derived_spec::{DerivedSpec, entries, items, positive, text, texts};

/// Docker's and podman's.
const USUAL_SHM_SIZES: [u64; 2] = [64 << 20, 65_536_000];
const PODMANS_PIDS_LIMIT: u64 = 2048;
/// Podman adds these to what was typed.
const MOUNT_DEFAULTS: [&str; 3] = ["rprivate", "tmpcopyup", "notmpcopyup"];

impl DerivedSpec {
    /// Those that a definition can hold, with a warning for each of the others.
    fn expressible<T: FromStr + Display>(&mut self, option: &str, values: Vec<String>) -> Vec<String> {
        let (good, bad): (Vec<_>, _) = values.into_iter().partition(|value| value.parse::<T>().is_ok());
        self.warnings.extend(
            bad.iter().map(|value: &String| format!("a definition cannot express {option} {value:.60}")),
        );
        good
    }

    pub(super) fn surroundings(&mut self, component: &str, network: &str) -> ComponentSpec {
        let (container, is_podman) = (self.container.clone(), !self.native.is_null());
        let (config, host) = (&container["Config"], &container["HostConfig"]);
        let is_given = |name: &String| {
            name != component
                && !text(&container["Id"]).starts_with(name)
                && !text(&container["Name"]).ends_with(name)
        };
        let hostname = Some(text(&config["Hostname"]).to_owned())
            .filter(|name| name != component && !text(&container["Id"]).starts_with(name))
            .filter(|_| host["NetworkMode"] != "host" && host["UTSMode"] != "host");
        let mut aliases = texts(&container["NetworkSettings"]["Networks"][network]["Aliases"]);
        aliases.retain(|alias| is_given(alias) && Some(alias) != hostname.as_ref());

        let tmpfs = entries(&host["Tmpfs"]).map(|(path, options)| {
            let chosen = text(options).split(',').filter(|option| !MOUNT_DEFAULTS.contains(option));
            format!("{path}:{}{}", if is_podman { "exec," } else { "" }, Vec::from_iter(chosen).join(","))
        });
        // Podman lists its own defaults among them.
        let ulimits = match is_podman {
            true => self.typed("--ulimit").iter().map(|(name, value)| format!("{name}={value}")).collect(),
            false => items(&host["Ulimits"])
                .map(|it| format!("{}={}:{}", text(&it["Name"]), it["Soft"], it["Hard"]))
                .collect(),
        };
        let folder = |config: &Value| text(&config["WorkingDir"]).trim_end_matches('/').to_owned();
        let working_dir =
            (folder(config) != folder(&self.image["Config"])).then(|| text(&config["WorkingDir"]).into());
        let privileged = host["Privileged"] == true;
        let confining = |key: &str| if privileged { Vec::new() } else { texts(&host[key]) };
        let shm_size = positive(&host["ShmSize"]).filter(|size| !USUAL_SHM_SIZES.contains(size));
        let pids_limit =
            positive(&host["PidsLimit"]).filter(|limit| !is_podman || *limit != PODMANS_PIDS_LIMIT);
        ComponentSpec {
            hostname: self.expressible::<NetworkName>("--hostname", Vec::from_iter(hostname)).concat(),
            aliases: self.expressible::<NetworkName>("--network-alias", aliases),
            extra_hosts: self.expressible::<ExtraHost>("--add-host", texts(&host["ExtraHosts"])),
            tmpfs: self.expressible::<Tmpfs>("--tmpfs", tmpfs.collect()),
            ulimits: self.expressible::<Ulimit>("--ulimit", ulimits),
            security_opt: self.expressible::<SecurityOption>("--security-opt", confining("SecurityOpt")),
            working_dir: working_dir.unwrap_or_default(),
            init: (host["Init"] == true).then_some(true),
            shm_size: shm_size.map(|bytes| Size(bytes).to_string()).unwrap_or_default(),
            pids_limit: pids_limit.and_then(|it| it.try_into().ok()).unwrap_or_default(),
            read_only: host["ReadonlyRootfs"] == true,
            cap_drop: confining("CapDrop"),
            group_add: texts(&host["GroupAdd"]),
            no_image_health: config["Healthcheck"]["Test"][0] == "NONE",
            privileged,
            ..ComponentSpec::default()
        }
    }
}
