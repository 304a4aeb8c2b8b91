//! From a component's spec to what a runtime is asked to create. Every start goes through here, so a
//! restart has all that the deploy had.

use std::{collections::BTreeMap, path::Path};

use anyhow::Context;
use mcp_proto::{
    names::ServiceName,
    spec::{self, ComponentSpec, PortMapping, Protocol, RuntimeKind, Volume},
    v1,
};
use prost::Message;

use crate::{
    host::{self, BACKEND_IP, Host},
    machine,
    mounts::{MadeFolders, MountRules},
    runtime::Launch,
};

/// The host port of each backend, by `Route::backend_key`.
pub type Ports = BTreeMap<String, u32>;

/// Gives each of the component's backends a port, keeping those in `had` where it can.
pub fn assign_ports(
    host: &Host,
    service: &ServiceName,
    spec: &ComponentSpec,
    had: &Ports,
    is_running: bool,
) -> anyhow::Result<Ports> {
    let assign = |(key, backend): (String, spec::Backend)| {
        let kept = had.get(&key).copied().filter(|port| Some(*port) != backend.container_port.map(u32::from));
        let port = match (backend.container_port, kept) {
            (Some(own), _) if spec.on_host_network() => own.into(),
            (_, Some(port)) if is_running || host::is_free(port) => port,
            _ => host.pick_port(service)?,
        };
        Ok((key, port))
    };
    spec.backends().into_iter().map(assign).collect()
}

/// Differs exactly when an instance must be replaced to match the spec.
pub fn fingerprint(spec: &ComponentSpec, ports: &Ports) -> String {
    let mut shape = v1::ComponentSpec::from(spec);
    shape.routes.clear();
    shape.restart.clear();
    shape.stop_timeout.clear();
    for (key, backend) in spec.backends() {
        let port = ports.get(&key).copied().unwrap_or_default();
        shape.ports.push(format!("{key}={port}={}", backend.variables.join(",")));
    }
    spec::digest(&shape.encode_to_vec())
}

/// Refuses what this node can't honour. It has no effect.
pub fn plan(
    host: &Host,
    service: &ServiceName,
    spec: &ComponentSpec,
    ports: &Ports,
) -> anyhow::Result<Launch> {
    host.runtime(spec.runtime)?;
    let rules = MountRules::of(&host.config);
    let mount =
        |volume: &Volume| Ok(Volume { host: rules.resolve(service, &volume.host)?, ..volume.clone() });
    let mut launch = Launch {
        service: service.clone(),
        name: host.owner.instance_name(service, &spec.name),
        fingerprint: fingerprint(spec, ports),
        data_folder: rules.data_folder(service),
        root_certificate: Some(host.root_certificate()).filter(|file| file.exists()),
        // The machine's own come after the proxy, so that other names still resolve while it is down.
        name_servers: match host
            .resolver()
            .filter(|_| !matches!(spec.network.as_deref(), Some("host" | "none")))
        {
            Some(proxy) => [proxy].into_iter().chain(machine::name_servers()).take(3).collect(),
            None => Vec::new(),
        },
        spec: ComponentSpec {
            volumes: spec.volumes.iter().map(mount).collect::<anyhow::Result<_>>()?,
            ..spec.clone()
        },
    };
    let mut inject = |name: String, value: String| {
        launch.spec.env.entry(name).or_insert(value);
    };
    let mut published = Vec::new();
    for (key, backend) in spec.backends() {
        let port =
            ports.get(&key).and_then(|port| u16::try_from(*port).ok()).context("a route has no port")?;
        backend.variables.into_iter().for_each(|name| inject(name, port.to_string()));
        if !spec.on_host_network() {
            let container = backend.container_port.unwrap_or(port);
            let address = Some(BACKEND_IP.into());
            published.push(PortMapping { address, host: port, container, protocol: Protocol::Tcp });
        }
    }
    if spec.runtime == RuntimeKind::Process {
        rules.resolve(service, Path::new(""))?;
        inject("HOST".into(), BACKEND_IP.to_string());
    }
    launch.spec.ports.extend(published);

    Ok(launch)
}

pub fn make_folders(launch: &Launch, made: &mut MadeFolders) -> anyhow::Result<()> {
    made.ensure(&launch.data_folder)?;
    launch.spec.volumes.iter().try_for_each(|volume| made.ensure(&volume.host))
}
