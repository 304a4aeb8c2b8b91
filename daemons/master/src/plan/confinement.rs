//! What a user with rights on some services only may run, so that it reaches nothing of the others'.

use std::{collections::BTreeSet, path::Path};

use mcp_chassis::{
    scope::{HiddenNames, Scope},
    token::Caller,
};
use mcp_proto::{
    Refusal,
    internal::Privileges,
    names::{SecretName, ServiceName},
    spec::{ComponentSpec, Route, ServiceSpec, Strategy, VerifierUrl, Volume},
    v1::OperationKind,
};

use super::Intent;
use crate::model::{
    backup::{ACCESS_KEY, SECRET_KEY},
    fleet::Fleet,
    records::ServiceRecord,
};

fn refusal<T>(what: impl std::fmt::Display) -> Result<T, Refusal> {
    Err(Refusal::denied(format!("{what}, which needs rights on the whole fleet")))
}

/// The service's definition, and any other that a node runs.
fn specs(record: &ServiceRecord) -> impl Iterator<Item = &ServiceSpec> {
    record.placements.values().filter_map(|it| it.spec.as_deref()).chain([&*record.spec])
}

/// The services that use the secret, or are being deployed with it.
fn users<'a>(fleet: &'a Fleet, secret: &'a SecretName) -> impl Iterator<Item = &'a ServiceName> {
    let arriving = fleet.trials().filter_map(|(_, trial)| trial.assignment.spec.as_deref());
    let all = fleet.services.values().flat_map(specs).chain(arriving);
    all.filter(move |spec| spec.secret_names().contains(secret)).map(|spec| &spec.name)
}

/// One that only their services use, or that none uses and is new or of their own setting.
pub fn may_set_secret(fleet: &Fleet, caller: &Caller, name: &SecretName) -> bool {
    if caller.scope.is_whole() {
        return true;
    }
    match Vec::from_iter(users(fleet, name))[..] {
        _ if [ACCESS_KEY, SECRET_KEY].contains(&name.as_str()) => false,
        [] => fleet.secrets.get(name).is_none_or(|secret| secret.updated_by == caller.name),
        ref users => users.iter().all(|service| caller.scope.has(service.as_str())),
    }
}

pub fn may_use_secret(fleet: &Fleet, caller: &Caller, name: &SecretName) -> bool {
    may_set_secret(fleet, caller, name)
        || users(fleet, name).any(|service| caller.scope.has(service.as_str()))
}

pub fn check_secret(fleet: &Fleet, caller: &Caller, name: &SecretName) -> Result<(), Refusal> {
    if may_set_secret(fleet, caller, name) {
        Ok(())
    } else {
        refusal("that secret is not your services' alone")
    }
}

/// A command or a file in a host process, or on the host's network, reaches what the node can.
pub fn check_exec(fleet: &Fleet, scope: &Scope, service: &ServiceName) -> Result<(), Refusal> {
    let is_confined = match fleet.services.get(service) {
        Some(record) => !specs(record).any(ServiceSpec::shares_its_host),
        // Files may be pushed ahead of a first deploy.
        None => fleet.service_view(service).is_none(),
    };
    match scope.is_whole() || is_confined {
        true => Ok(()),
        false => {
            refusal(format_args!("{service} may run as a host process, privileged or on the host's network"))
        }
    }
}

/// What someone with rights on the whole fleet has given the service before, it may keep.
pub fn check(fleet: &Fleet, caller: &Caller, intent: &Intent) -> Result<(), Refusal> {
    let brings_definition = matches!(intent.kind, OperationKind::Deploy | OperationKind::Rollback);
    let Some(spec) = intent.spec().filter(|_| brings_definition && !caller.scope.is_whole()) else {
        return Ok(());
    };
    if spec.shares_its_host() {
        return refusal(format_args!(
            "{} has a host process, a privileged container or the host's network",
            spec.name
        ));
    }
    let record = fleet.services.get(&spec.name);
    let before = Vec::from_iter(record.into_iter().flat_map(specs).flat_map(|it| &it.components));
    let others = Vec::from_iter(fleet.services.values().filter(|it| !caller.scope.has(it.name.as_str())));
    for component in &spec.components {
        check_component(component, &before)?;
        let is_sent_for_another = |other: &&ServiceRecord| {
            let is_sent =
                |it: &ComponentSpec| other.images.get(it.name.as_str()).is_some_and(|pin| !pin.pulled);
            repository(component).is_some_and(|name| name.contains(other.name.as_str()))
                && other
                    .spec
                    .components
                    .iter()
                    .any(|it| is_sent(it) && repository(it) == repository(component))
        };
        if !before.iter().any(|it| repository(it) == repository(component))
            && others.iter().any(is_sent_for_another)
        {
            return refusal(format_args!("the image of {} is another service's own", component.name));
        }
    }
    if spec.secret_names().into_iter().any(|name| !may_use_secret(fleet, caller, name)) {
        return refusal("it has a secret that is not your services'");
    }
    check_volumes(spec, &before)?;
    let had = Vec::from_iter(before.iter().flat_map(|it| &it.routes));
    spec.routes().try_for_each(|(_, route)| check_route(fleet, &caller.scope, spec, route, &had, &others))
}

fn check_route(
    fleet: &Fleet,
    scope: &Scope,
    spec: &ServiceSpec,
    route: &Route,
    had: &[&Route],
    others: &[&ServiceRecord],
) -> Result<(), Refusal> {
    let zone = &fleet.policy.zone;
    for hostname in route.names() {
        let overlaps = |other: &&ServiceRecord| {
            other.spec.routes().flat_map(|(_, it)| it.names()).any(|it| it.overlaps(hostname))
        };
        let is_anothers = others.iter().any(overlaps)
            || (hostname.is_within(zone) && !hostname.is_within(&zone.of_service(&spec.name)));
        let is_granted =
            had.iter().any(|it| it.names().any(|it| it == hostname) && it.rules.path == route.rules.path);
        if is_anothers && !is_granted {
            return refusal(format_args!("{hostname}{} is not a name of {}", route.rules.path, spec.name));
        }
    }
    // The node's proxy would fetch it for them, from wherever the node can reach.
    let is_theirs = |url: &VerifierUrl| {
        url.is_https && scope.0.iter().any(|service| zone.of_service(service).as_str() == url.host)
    };
    let is_closed = |url: &&VerifierUrl| {
        !is_theirs(url) && had.iter().all(|it| it.rules.forward_auth.as_ref() != Some(url))
    };
    match route.rules.forward_auth.as_ref().filter(is_closed) {
        Some(_) => refusal("its `forward_auth` is not one of your services"),
        None => Ok(()),
    }
}

/// The last part of its name, which is the same in any registry.
fn repository(spec: &ComponentSpec) -> Option<String> {
    let image = spec.image.as_ref()?.to_string();
    Some(image.split('@').next()?.rsplit('/').next()?.split(':').next()?.to_owned())
}

fn check_component(spec: &ComponentSpec, before: &[&ComponentSpec]) -> Result<(), Refusal> {
    if spec.network.as_deref().is_some_and(|it| it != "none")
        && before.iter().all(|it| it.network != spec.network)
    {
        return refusal(format_args!("{} joins a network that is not its service's own", spec.name));
    }
    let had = Privileges {
        capabilities: before.iter().flat_map(|it| it.cap_add.clone()).collect(),
        privileged: false,
        devices: before.iter().flat_map(|it| &it.devices).map(|it| it.host.display().to_string()).collect(),
    };
    match had.refusal(spec) {
        Some(_) => refusal(format_args!("{} has a capability or a device beyond the safe set", spec.name)),
        None => Ok(()),
    }
}

/// A container that has one volume could swap a folder in it for a link, just as another is mounted from there.
fn check_volumes(spec: &ServiceSpec, before: &[&ComponentSpec]) -> Result<(), Refusal> {
    let (wanted, had) =
        (spec.components.iter().flat_map(|it| &it.volumes), before.iter().flat_map(|it| &it.volumes));
    let path = |volume: &Volume| Path::new("/").join(&volume.host);
    let all = BTreeSet::from_iter(wanted.clone().chain(had.clone()).map(path));
    let is_granted = |volume: &Volume| {
        had.clone().any(|it| it.host == volume.host && (volume.is_read_only() || !it.is_read_only()))
    };
    for volume in wanted.filter(|volume| !is_granted(volume)) {
        if volume.host.is_absolute() {
            return refusal(format_args!(
                "the volume {volume} is a whole path, and not one in the data folder"
            ));
        }
        if spec.strategy == Some(Strategy::Rolling) && had.clone().next().is_some() {
            return refusal(format_args!("the volume {volume} would be added while the old version runs"));
        }
        let own = path(volume);
        if all.iter().any(|other| *other != own && (own.starts_with(other) || other.starts_with(&own))) {
            return refusal(format_args!("the volume {volume} is inside another, or holds one"));
        }
    }
    Ok(())
}

/// Other services' and secrets' names, less any that is also a node's or one of the user's own components'.
pub fn hidden_from(fleet: &Fleet, scope: &Scope) -> HiddenNames {
    if scope.is_whole() {
        return HiddenNames::default();
    }
    let reported = fleet.nodes.values().flat_map(|node| node.reports.keys());
    let services = fleet.services.keys().chain(reported).map(ToString::to_string);
    let mut names = BTreeSet::from_iter(services.chain(fleet.secrets.keys().map(ToString::to_string)));
    for spec in scope.0.iter().filter_map(|name| fleet.services.get(name)).flat_map(specs) {
        spec.components.iter().for_each(|it| _ = names.remove(it.name.as_str()));
        spec.secret_names().iter().for_each(|it| _ = names.remove(it.as_str()));
    }
    names.retain(|name| !scope.has(name) && !fleet.nodes.contains_key(name.as_str()));
    HiddenNames(names)
}
