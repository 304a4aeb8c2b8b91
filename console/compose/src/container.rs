//! The keys that set up a container's surroundings: its hosts, limits and confinement.

use anyhow::Result;
use mcp_proto::{
    size::Size,
    spec::{Container, Device, ExtraHost, SecurityOption, Tmpfs, Ulimit, is_safe_capability, is_safe_device},
};

use crate::{document::Key, limits};

/// What compose gives, where a definition gives more.
const USUAL_SHM_SIZE: Size = Size(64 << 20);
const NEEDS_CONSENT: &str = "the node must allow this: set allow_privileged under [agent]";

/// All but its names and `tmpfs`.
pub fn read(service: &Key, cap_add: &[String], has_check: bool) -> Result<Container> {
    let privileged = service.flag("privileged")? == Some(true);
    if privileged {
        service.require("privileged")?.warn(NEEDS_CONSENT);
    }
    // To Docker, what is added wins, and a privileged container drops nothing.
    let mut cap_drop =
        capabilities(service, "cap_drop")?.into_iter().map(|(name, _)| name).collect::<Vec<_>>();
    cap_drop.retain(|name| !privileged && !cap_add.contains(name));
    let shm_size = service.get("shm_size")?.map(limits::size).transpose()?.flatten();
    Ok(Container {
        extra_hosts: extra_hosts(service)?,
        working_dir: service.text_of("working_dir")?,
        init: service.flag("init")?.or(has_check.then_some(false)),
        shm_size: Some(shm_size.unwrap_or(USUAL_SHM_SIZE)),
        ulimits: ulimits(service)?,
        pids_limit: limits::limit(service, "pids_limit", "pids")?.map(pids).transpose()?.flatten(),
        read_only: service.flag("read_only")? == Some(true),
        cap_drop,
        group_add: groups(service)?,
        security_opt: security_options(service)?,
        privileged,
        ..Container::default()
    })
}

/// Lists that come from several files may have an item twice.
pub fn once_each<T: PartialEq>(items: Vec<T>) -> Vec<T> {
    items.into_iter().fold(Vec::new(), |mut kept, item| {
        kept.extend((!kept.contains(&item)).then_some(item));
        kept
    })
}

fn capabilities<'a>(service: &Key<'a>, name: &str) -> Result<Vec<(String, Key<'a>)>> {
    let mut all: Vec<(String, Key)> = Vec::new();
    for key in service.list(name)? {
        let name = key.text()?.trim().to_ascii_uppercase().trim_start_matches("CAP_").to_owned();
        all.extend(all.iter().all(|it| it.0 != name).then_some((name, key)));
    }
    Ok(all)
}

pub fn cap_add(service: &Key, shares_network: bool) -> Result<Vec<String>> {
    let added = capabilities(service, "cap_add")?;
    for (name, key) in added.iter().filter(|(name, _)| !is_safe_capability(name, shares_network)) {
        key.named(name).warn("the node must allow this: add it to allowed_capabilities under [agent]");
    }
    Ok(added.into_iter().map(|(name, _)| name).collect())
}

fn groups(service: &Key) -> Result<Vec<String>> {
    let mut groups = Vec::new();
    for key in service.list("group_add")? {
        match key.text()? {
            name if name.is_empty() => key.lose("it is empty"),
            name => groups.push(name),
        }
    }
    Ok(once_each(groups))
}

fn pids(key: Key) -> Result<Option<u32>> {
    Ok(u32::try_from(key.number()?).ok().filter(|count| *count > 0))
}

fn extra_hosts(service: &Key) -> Result<Vec<ExtraHost>> {
    let mut hosts = Vec::new();
    for layer in service.layers("extra_hosts")? {
        for (text, key) in layer.members()? {
            match (layer.is_map(), key.is_list()) {
                (false, _) => hosts.push(key.parse(&text)?),
                (true, is_list) => {
                    for address in if is_list { key.texts()? } else { vec![key.text()?] } {
                        hosts.push(key.parse(&format!("{text}={address}"))?);
                    }
                }
            }
        }
    }
    Ok(once_each(hosts))
}

fn ulimits(service: &Key) -> Result<Vec<Ulimit>> {
    let read = |(name, key): (&str, Key)| match key.is_map() {
        true => key.parse(&format!(
            "{name}={}:{}",
            key.require("soft")?.number()?,
            key.require("hard")?.number()?
        )),
        false => key.parse(&format!("{name}={}", key.number()?)),
    };
    service.get("ulimits")?.map(|all| all.entries()).transpose()?.into_iter().flatten().map(read).collect()
}

fn security_options(service: &Key) -> Result<Vec<SecurityOption>> {
    let mut options = Vec::new();
    for key in service.list("security_opt")? {
        let text = key.text()?;
        match text.parse::<SecurityOption>() {
            Ok(option) if option.may_loosen() => {
                key.warn(NEEDS_CONSENT);
                options.push(option);
            }
            Ok(option) => options.push(option),
            Err(_) if text.split(['=', ':']).eq(["no-new-privileges", "false"]) => {}
            Err(error) => key.lose(error),
        }
    }
    Ok(once_each(options))
}

/// Of the key `tmpfs`.
pub fn tmpfs(service: &Key) -> Result<Vec<Tmpfs>> {
    let mut all: Vec<Tmpfs> = Vec::new();
    for key in service.one_or_more("tmpfs")? {
        let text = key.text()?;
        let tmpfs: Tmpfs = text.parse().or_else(|error| {
            key.warn(format!("its options are not carried over: {error}"));
            key.parse(text.split(':').next().unwrap_or_default())
        })?;
        all.retain(|earlier| earlier.path != tmpfs.path);
        all.push(tmpfs);
    }
    Ok(all)
}

pub fn devices(service: &Key) -> Result<Vec<Device>> {
    let mut devices: Vec<(Device, Key)> = Vec::new();
    for key in service.list("devices")? {
        let parts = match key.is_map() {
            true => vec![
                Some(key.require("source")?.text()?),
                key.text_of("target")?,
                key.text_of("permissions")?,
            ],
            false => vec![Some(key.text()?)],
        };
        match Vec::from_iter(parts.into_iter().flatten()).join(":").parse::<Device>() {
            Ok(device) => {
                devices.retain(|(earlier, _)| earlier.container != device.container);
                devices.push((device, key));
            }
            Err(error) => key.lose(error),
        }
    }
    for (device, key) in devices.iter().filter(|(device, _)| !is_safe_device(&device.host)) {
        key.about(device.host.display())
            .warn("the node must allow this: add it to allowed_devices under [agent]");
    }
    Ok(devices.into_iter().map(|(device, _)| device).collect())
}
