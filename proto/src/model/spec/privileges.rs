//! The capabilities, devices and other privileges that a container may have.

use std::path::Path;

use super::ComponentSpec;
use crate::internal::Privileges;

/// Docker's defaults, and three that act only on the container's own processes or network.
const SAFE_CAPABILITIES: [&str; 17] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "IPC_LOCK",
    "KILL",
    "MKNOD",
    "NET_ADMIN",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
    "SYS_NICE",
];
/// These are safe only on a network that nothing else is on.
const ON_OWN_NETWORK: [&str; 2] = ["NET_ADMIN", "NET_RAW"];
const SAFE_DEVICES: [&str; 7] =
    ["/dev/dri", "/dev/full", "/dev/net/tun", "/dev/null", "/dev/random", "/dev/urandom", "/dev/zero"];

/// Whether every node allows it.
pub fn is_safe_capability(name: &str, shares_network: bool) -> bool {
    SAFE_CAPABILITIES.contains(&name) && !(shares_network && ON_OWN_NETWORK.contains(&name))
}

pub fn is_safe_device(path: &Path) -> bool {
    SAFE_DEVICES.iter().any(|safe| path.starts_with(safe))
}

impl Privileges {
    /// What the component asks for beyond these and the safe set, and how a node allows that. It follows a node's name.
    pub fn refusal(&self, spec: &ComponentSpec) -> Option<String> {
        if let Some(key) = spec.unconfined_by().filter(|_| !self.privileged) {
            return Some(format!("does not allow {key} (set the node's [agent] allow_privileged)"));
        }
        let shares_network = spec.network.as_deref().is_some_and(|network| network != "none");
        let has_capability = |name: &&String| {
            let is_it = |allowed: &String| {
                let allowed = allowed.trim().to_ascii_uppercase();
                [name.as_str(), "ALL"].contains(&allowed.trim_start_matches("CAP_"))
            };
            is_safe_capability(name, shares_network) || self.capabilities.iter().any(is_it)
        };
        let has_device =
            |path: &&Path| is_safe_device(path) || self.devices.iter().any(|it| path.starts_with(it));
        let capability = spec.cap_add.iter().find(|name| !has_capability(name));
        let device = spec.devices.iter().map(|device| device.host.as_path()).find(|path| !has_device(path));
        let (what, key) = match (capability, device) {
            (Some(name), _) => (format!("the capability {name}"), "allowed_capabilities"),
            (None, Some(path)) => (format!("the device {}", path.display()), "allowed_devices"),
            (None, None) => return None,
        };
        Some(format!("does not allow {what} (add it to the node's [agent] {key})"))
    }
}

impl ComponentSpec {
    /// What takes away some of the engine's confinement, if anything does.
    pub fn unconfined_by(&self) -> Option<String> {
        let option = self.container.security_opt.iter().find(|it| it.may_loosen());
        self.container.privileged.then(|| "`privileged`".into()).or(option.map(ToString::to_string))
    }
}

impl super::ServiceSpec {
    /// Whether a command in it can reach what its node can.
    pub fn shares_its_host(&self) -> bool {
        self.components.iter().any(|it| it.on_host_network() || it.unconfined_by().is_some())
    }
}
