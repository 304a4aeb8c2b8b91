//! A service's record as a target: which instances fulfil it, and what it becomes under a new assignment.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
};

use mcp_proto::{
    assignment::Assignment,
    names::ComponentName,
    spec::{self, ComponentSpec, ServiceSpec},
    store::{ComponentRecord, ImagePins, Secret},
};
use prost::Message;

use crate::{
    runtime::{Instance, Purpose},
    store::ServiceRecord,
};

/// A record, with the fingerprint of each of its components.
#[derive(Clone)]
pub struct Wanted {
    record: ServiceRecord,
    pub(super) fingerprints: BTreeMap<ComponentName, String>,
}

impl Deref for Wanted {
    type Target = ServiceRecord;

    fn deref(&self) -> &ServiceRecord {
        &self.record
    }
}

impl Wanted {
    pub fn new(record: ServiceRecord) -> Self {
        let specs = record.assignment.spec.iter().flat_map(|spec| &spec.components);
        let fingerprints =
            specs.map(|spec| (spec.name.clone(), fingerprint(spec, record.component(&spec.name)))).collect();
        Self { record, fingerprints }
    }

    pub fn record(&self) -> &ServiceRecord {
        &self.record
    }

    /// For a change that no fingerprint depends on. False if it changed nothing.
    pub(super) fn note(&mut self, change: impl FnOnce(&mut ServiceRecord)) -> bool {
        let before = self.record.clone();
        change(&mut self.record);
        self.record != before
    }

    /// The one among `instances` that is what the record asks for.
    pub fn serving<'a>(&self, component: &ComponentName, instances: &'a [Instance]) -> Option<&'a Instance> {
        let fingerprint = self.fingerprints.get(component)?;
        instances
            .iter()
            .filter(|instance| instance.component == *component && instance.fingerprint == *fingerprint)
            .filter(|instance| instance.purpose == Purpose::Service)
            .filter(|instance| self.pin(component).is_none_or(|pin| pin.id == instance.image_id))
            .max_by_key(|instance| (instance.phase.is_alive(), &instance.id))
    }

    /// Whether `next` needs another instance of the component than this record does.
    pub fn is_replaced_in(&self, next: &Self, component: &ComponentName, instances: &[Instance]) -> bool {
        let version = |it: &Self| {
            (it.fingerprints.get(component).cloned(), it.pin(component).map(|pin| pin.id.clone()))
        };
        match self.serving(component, instances) {
            Some(serving) => next.serving(component, instances) != Some(serving),
            None => version(self) != version(next),
        }
    }
}

/// Differs exactly when an instance must be replaced to match the spec.
pub fn fingerprint(spec: &ComponentSpec, record: &ComponentRecord) -> String {
    let mut shape = spec.shape();
    shape.env.extend(record.secrets.iter().map(|(name, secret)| format!("{name} {}", secret.version)));
    shape.ports.extend(Some(record.private_address.clone()).filter(|address| !address.is_empty()));
    for (key, backend) in spec.backends() {
        let port = record.ports.get(&key).copied().unwrap_or_default();
        shape.ports.push(format!("{key}={port}={}", backend.variables.join(",")));
    }
    spec::digest(&shape.encode_to_vec())
}

/// Whether what runs of the component may go on running until `next` takes over.
pub fn overlaps(before: &ServiceRecord, next: &ServiceRecord, component: &ComponentName) -> bool {
    let Some((old, service)) = before.spec_of(component).zip(next.assignment.spec.as_ref()) else {
        return false;
    };
    service.overlaps(old, next.spec_of(component).unwrap_or(old))
}

/// An address that none of the service's components has or had just now. They are given from the top, since an
/// engine picks from the bottom. A component with no neighbour needs none.
pub fn free_host_number(service: &ServiceSpec, holdings: [&ServiceRecord; 2]) -> u32 {
    let is_free = |number: &u32| {
        holdings.iter().flat_map(|it| it.components.values()).all(|it| it.host_number != *number)
    };
    (2..255).rev().find(is_free).filter(|_| service.components.len() > 1).unwrap_or_default()
}

/// What to hold once `assignment` is accepted. Each component keeps the ports and the secrets that it had, and
/// is given any other secret from `offered`.
pub fn successor(
    before: &ServiceRecord,
    assignment: Assignment,
    offered: &BTreeMap<String, Secret>,
) -> ServiceRecord {
    let mut next =
        ServiceRecord { assignment, failure: String::new(), components: BTreeMap::new(), ..before.clone() };
    let Some(service) = next.assignment.spec.clone() else { return next };
    for spec in &service.components {
        let had = before.component(&spec.name);
        let secrets = spec.secret_names().filter_map(|name| {
            let others = before.components.values().map(|record| &record.secrets);
            let mut sources = [&had.secrets, offered].into_iter().chain(others);
            Some((name.to_string(), sources.find_map(|secrets| secrets.get(name.as_str()))?.clone()))
        });
        let host_number = Some(had.host_number)
            .filter(|number| *number != 0)
            .unwrap_or_else(|| free_host_number(&service, [before, &next]));
        let kept =
            if before.spec_of(&spec.name) == Some(spec) { had.clone() } else { ComponentRecord::default() };
        let record =
            ComponentRecord { ports: had.ports.clone(), host_number, secrets: secrets.collect(), ..kept };
        next.components.insert(spec.name.clone(), record);
        next.runtimes.insert(spec.runtime);
    }
    next
}

/// Gives the component the values that came with the order.
pub fn renew_secrets(
    record: &mut ServiceRecord,
    component: &ComponentName,
    offered: &BTreeMap<String, Secret>,
) {
    for (name, secret) in record.components.get_mut(component).into_iter().flat_map(|it| &mut it.secrets) {
        offered.get(name).into_iter().for_each(|offered| secret.clone_from(offered));
    }
}

/// Adds what the record runs to its history, and returns the ids that fall out of the last `kept`.
pub(super) fn age_images(record: &mut ServiceRecord, kept: Option<usize>) -> BTreeSet<String> {
    let current = ImagePins { by_component: (*record.assignment.images).clone().into_iter().collect() };
    record.used_images.retain(|earlier| *earlier != current);
    record.used_images.push(current);
    let aged = record.used_images.drain(..record.used_images.len().saturating_sub(kept.unwrap_or(1)));
    aged.filter(|_| kept.is_some())
        .flat_map(|pins| pins.by_component.into_values())
        .map(|pin| pin.id)
        .collect()
}

/// What others depend on comes last, and what the record does not have comes first.
pub(super) fn sort_for_stopping(record: &ServiceRecord, instances: &mut [Instance]) {
    let order = record.assignment.spec.as_ref().map(|spec| spec.start_order()).unwrap_or_default();
    instances.sort_by_key(|instance| order.iter().rev().position(|spec| spec.name == instance.component));
}
