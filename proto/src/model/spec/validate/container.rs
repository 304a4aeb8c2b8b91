//! The rules of the keys that set up a container's surroundings.

use super::component::{at_least, capabilities, repeated};
use crate::{
    size::Size,
    spec::{ComponentSpec, Container, FieldPath, Ulimit, field::Checked},
    v1,
};

const LEAST_SHM: Size = Size(64 << 10);
/// The kernel's limit.
const LONGEST_HOSTNAME: usize = 64;

pub fn read(wire: &v1::ComponentSpec, at: &FieldPath) -> Checked<Container> {
    let folder = &wire.working_dir;
    if !folder.is_empty()
        && (!folder.starts_with('/') || folder.trim() != folder || folder.contains(char::is_control))
    {
        return Err(at.key("working_dir").invalid("write a whole path in the container, such as \"/app\""));
    }
    let group = |(index, name): (usize, &String)| {
        let at = at.item("group_add", index);
        // To podman this word means the groups of the agent's own account.
        let name = at.clone().word(name.trim(), "._-")?.filter(|it| it != "keep-groups");
        name.ok_or_else(|| at.invalid("write a group's name in the image, or its number"))
    };
    let mut ulimits: Vec<Ulimit> = at.each("ulimits", &wire.ulimits)?;
    if let Some(index) = repeated(&ulimits, |a, b| a.name == b.name) {
        return Err(at.item("ulimits", index).invalid("this limit is set twice; remove one"));
    }
    ulimits.sort_by_key(|it| it.name);
    Ok(Container {
        hostname: at.key("hostname").optional(&wire.hostname)?,
        aliases: at.each("aliases", &wire.aliases)?,
        extra_hosts: at.each("extra_hosts", &wire.extra_hosts)?,
        working_dir: Some(folder.clone()).filter(|it| !it.is_empty()),
        init: wire.init,
        shm_size: at_least(at.key("shm_size"), &wire.shm_size, LEAST_SHM)?,
        tmpfs: at.each("tmpfs", &wire.tmpfs)?,
        ulimits,
        pids_limit: Some(wire.pids_limit).filter(|it| *it > 0),
        read_only: wire.read_only,
        cap_drop: capabilities(&wire.cap_drop, at, "cap_drop")?,
        group_add: wire.group_add.iter().enumerate().map(group).collect::<Checked<_>>()?,
        security_opt: at.each("security_opt", &wire.security_opt)?,
        privileged: wire.privileged,
    })
}

/// Each key, and whether it is set.
pub fn keys(it: &Container) -> [(&'static str, bool); 14] {
    [
        ("hostname", it.hostname.is_some()),
        ("aliases", !it.aliases.is_empty()),
        ("extra_hosts", !it.extra_hosts.is_empty()),
        ("working_dir", it.working_dir.is_some()),
        ("init", it.init.is_some()),
        ("shm_size", it.shm_size.is_some()),
        ("tmpfs", !it.tmpfs.is_empty()),
        ("ulimits", !it.ulimits.is_empty()),
        ("pids_limit", it.pids_limit.is_some()),
        ("read_only", it.read_only),
        ("cap_drop", !it.cap_drop.is_empty()),
        ("group_add", !it.group_add.is_empty()),
        ("security_opt", !it.security_opt.is_empty()),
        ("privileged", it.privileged),
    ]
}

/// Refuses what an engine would ignore, or what two engines would take differently.
pub fn check(spec: &ComponentSpec, at: &FieldPath) -> Checked<()> {
    let Container { hostname, aliases, cap_drop, privileged, .. } = &*spec.container;
    if hostname.as_ref().is_some_and(|it| it.to_string().len() > LONGEST_HOSTNAME) {
        return Err(at
            .key("hostname")
            .invalid(format!("a hostname has at most {LONGEST_HOSTNAME} characters")));
    }
    if let Some(network @ ("host" | "bridge" | "none")) =
        spec.network.as_deref().filter(|_| !aliases.is_empty())
    {
        let message = format!("the network \"{network}\" has no names; remove `aliases` or `network`");
        return Err(at.key("aliases").invalid(message));
    }
    if *privileged && !cap_drop.is_empty() {
        return Err(at
            .key("cap_drop")
            .invalid("a `privileged` container has every capability; remove either"));
    }
    if let Some(index) = cap_drop.iter().position(|it| !is_capability(it)) {
        let message = format!("Linux has no capability {}; check its spelling", cap_drop[index]);
        return Err(at.item("cap_drop", index).invalid(message));
    }
    cap_drop.iter().position(|it| spec.cap_add.contains(it)).map_or(Ok(()), |index| {
        Err(at.item("cap_drop", index).invalid("this is in `cap_add` too; remove one"))
    })
}

fn is_capability(name: &str) -> bool {
    name == "ALL" || rustix::thread::CapabilitySet::from_name(name).is_some()
}
