//! From a component's spec to what a runtime is asked to create. Every start goes through here, so a
//! restart has all that the deploy had.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::Path,
};

use anyhow::Context;
use mcp_proto::{
    htpasswd,
    names::{SecretName, ServiceName},
    spec::{self, ComponentSpec, PortMapping, RuntimeKind, Volume},
    store::ComponentRecord,
};

use super::{decide::wanted::fingerprint, volumes};
use crate::{
    host::Host,
    machine::{
        self,
        mounts::MountRules,
        ports::{self, BACKEND_IP},
    },
    routing::mounted,
    runtime::{Launch, Purpose},
    store::ServiceRecord,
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
            (_, Some(port)) if is_running || ports::is_free(port) => port,
            _ => host.ports.pick(service)?,
        };
        Ok((key, port))
    };
    spec.backends().into_iter().map(assign).collect()
}

/// The proxy comes first. Others follow, so that outside names still resolve while it is down.
fn name_servers(host: &Host, spec: &ComponentSpec) -> Vec<IpAddr> {
    let Some(proxy) = host.resolver().filter(|_| spec.network.as_deref() != Some("none")) else {
        return Vec::new();
    };
    let upstreams = host.config.dns.upstreams.iter().filter(|it| it.port() == 53 && !it.ip().is_loopback());
    let mut others = Vec::from_iter(upstreams.map(SocketAddr::ip));
    if others.is_empty() {
        others = if spec.on_host_network() { machine::own_name_servers() } else { machine::name_servers() };
    }
    [proxy].into_iter().chain(others.into_iter().filter(|it| *it != proxy)).take(3).collect()
}

/// In what this returns, no address means every interface.
fn bindings(port: &PortMapping, record: &ComponentRecord) -> Vec<PortMapping> {
    let addresses = match (port.address, record.private_address.parse::<IpAddr>()) {
        (None, Ok(private)) => BTreeSet::from([Some(private), Some(BACKEND_IP.into())]),
        (address, _) => [address.filter(|address| !address.is_unspecified())].into(),
    };
    addresses.into_iter().map(|address| PortMapping { address, ..port.clone() }).collect()
}

/// Refuses what this node can't honour. It has no effect.
pub fn plan(host: &Host, holding: &ServiceRecord, spec: &ComponentSpec) -> anyhow::Result<Launch> {
    let (service, record) = (&holding.assignment.service, holding.component(&spec.name));
    host.runtime(spec.runtime)?;
    let rules = MountRules::of(&host.config);
    holding.assignment.spec.iter().try_for_each(|service| rules.check_apart(service))?;
    let mount = |volume: &Volume| {
        let mut mount = Volume { host: rules.resolve(service, &volume.host)?, ..volume.clone() };
        // Under SELinux a container may use only what is labelled for it. The operator's own folders are left as they are.
        let is_labelled = mount.options.iter().any(|option| option.eq_ignore_ascii_case("z"));
        if !is_labelled && mount.host.starts_with(rules.data_folder(service)) {
            mount.options.push("z".into());
        }
        Ok(mount)
    };
    let mut launch = Launch {
        service: service.clone(),
        name: host.owner.instance_name(service, &spec.name),
        fingerprint: fingerprint(spec, record),
        image_id: holding.pin(&spec.name).map(|pin| pin.id.clone()),
        host_number: u8::try_from(record.host_number)
            .ok()
            .filter(|number| *number != 0 && spec.network.is_none()),
        node_address: host.ip().ok().flatten(),
        purpose: Purpose::Service,
        data_folder: rules.data_folder(service),
        root_certificate: Some(host.root_certificate()).filter(|file| file.exists()),
        name_servers: name_servers(host, spec),
        spec: ComponentSpec {
            volumes: spec.volumes.iter().map(mount).collect::<anyhow::Result<_>>()?,
            ports: spec.ports.iter().flat_map(|port| bindings(port, record)).collect(),
            ..spec.clone()
        },
    };
    spec.devices.iter().try_for_each(|device| rules.check_device(&device.host))?;
    if spec.runtime == RuntimeKind::Container {
        launch.spec.network.get_or_insert_with(|| host.owner.network_name(service));
        launch.spec.volumes.extend(volumes::mounts(host, &launch));
    }
    for (variable, name) in &spec.secrets {
        launch.spec.env.insert(variable.clone(), secret_as_text(record, name)?);
    }
    for name in spec.routes.iter().filter_map(|route| route.rules.basic_auth.as_ref()) {
        htpasswd::parse(volumes::secret(record, name)?)
            .with_context(|| format!("the secret {name} can't be a `basic_auth`"))?;
    }
    give_certificate(host, &mut launch);
    let mut inject = |name: String, value: String| {
        launch.spec.env.entry(name).or_insert(value);
    };
    let mut published = Vec::new();
    for (key, backend) in spec.backends() {
        let port = record
            .ports
            .get(&key)
            .and_then(|port| u16::try_from(*port).ok())
            .context("a route has no port")?;
        backend.variables.into_iter().for_each(|name| inject(name, port.to_string()));
        if !spec.on_host_network() {
            let container = backend.container_port.unwrap_or(port);
            let address = Some(BACKEND_IP.into());
            published.push(PortMapping { address, host: port, container, protocol: backend.protocol });
        }
    }
    if spec.runtime == RuntimeKind::Process {
        rules.resolve(service, Path::new(""))?;
        inject("HOST".into(), BACKEND_IP.to_string());
    }
    launch.spec.ports.extend(published);

    Ok(launch)
}

/// For an instance that comes and goes beside the component's own, and so takes none of its ports or addresses.
pub fn plan_beside(
    host: &Host,
    holding: &ServiceRecord,
    spec: &ComponentSpec,
    purpose: Purpose,
) -> anyhow::Result<Launch> {
    let mut launch = Launch { purpose, host_number: None, ..plan(host, holding, spec)? };
    launch.spec.ports.clear();
    Ok(launch)
}

/// If it speaks TLS itself, and has nothing of its own in that place.
fn give_certificate(host: &Host, Launch { service, spec, .. }: &mut Launch) {
    let (folder, place) = (
        mounted::folder(&host.config.database.beside("certs"), service, &spec.name),
        Path::new(mounted::IN_CONTAINER),
    );
    let is_taken = spec
        .volumes
        .iter()
        .any(|it| it.container.starts_with(place) || Some(&*it.container) == place.parent());
    if is_taken || !spec.routes.iter().any(spec::Route::backend_speaks_tls) || !folder.exists() {
        return;
    }
    let seen = if spec.runtime == RuntimeKind::Container { place } else { &folder };
    for (name, variable) in mounted::FILES {
        spec.env.entry(variable.into()).or_insert(seen.join(name).display().to_string());
    }
    if spec.runtime == RuntimeKind::Container {
        spec.volumes.push(Volume {
            host: folder,
            container: place.into(),
            options: vec!["ro".into(), "z".into()],
        });
    }
}

/// Less the line end that `echo` or an editor leaves.
fn secret_as_text(record: &ComponentRecord, name: &SecretName) -> anyhow::Result<String> {
    let text = str::from_utf8(volumes::secret(record, name)?).ok().filter(|text| !text.contains('\0'));
    let text = text.with_context(|| {
        format!("the secret {name} is not text, so it can't be a variable; use `secret_files`")
    })?;
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text).to_owned())
}
