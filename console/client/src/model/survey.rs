//! The services folder, the master's records and what runs, side by side.

use std::collections::{BTreeMap, BTreeSet};

use mcp_definition::Definition;
use mcp_proto::{names::ServiceName, text::nearest, v1::StoredDefinition};

use super::fleet::{Component, Fleet, Placement, Service};
use crate::workspace::folder::Contents;

#[derive(Debug, Default)]
pub struct Survey {
    pub fleet: Fleet,
    /// Empty with no master.
    pub records: BTreeMap<ServiceName, StoredDefinition>,
    pub folder: Contents,
    pub has_master: bool,
}

/// All that is known of one name.
#[derive(Clone, Copy)]
pub struct Standing<'a> {
    pub name: &'a ServiceName,
    pub service: Option<&'a Service>,
    pub record: Option<&'a StoredDefinition>,
    /// Its file, if that is there and valid.
    pub definition: Option<&'a Definition>,
    pub has_file: bool,
}

mcp_proto::keywords! {
    /// A way in which a service is not what its file or the master says.
    pub enum DriftKind as "kind of drift" {
        Direct = "direct",
        Unrecorded = "unrecorded",
        RolledBack = "rolled_back",
        Definition = "definition",
        Secrets = "secrets",
        Active = "active",
        State = "state",
    }
}

impl Survey {
    pub fn names(&self) -> BTreeSet<&ServiceName> {
        self.fleet.services.keys().chain(self.records.keys()).chain(self.folder.definitions.keys()).collect()
    }

    pub fn standings(&self) -> impl Iterator<Item = Standing<'_>> {
        self.names().into_iter().map(|name| {
            let file = self.folder.definitions.get(name);
            Standing {
                name,
                service: self.fleet.services.get(name),
                record: self.records.get(name),
                definition: file.and_then(|file| file.as_ref().ok()),
                has_file: file.is_some(),
            }
        })
    }

    /// For a name that is not known, the one that was probably meant.
    pub fn meant(&self, typed: &ServiceName) -> Option<&str> {
        let names = self.names();
        nearest(typed.as_str(), names.iter().map(|name| name.as_str())).filter(|_| !names.contains(typed))
    }

    pub fn require(&self, name: &ServiceName) -> anyhow::Result<()> {
        let hint = self.meant(name).map_or("see `mcp list`".into(), |near| format!("did you mean {near:?}?"));
        anyhow::ensure!(self.names().contains(name), "there is no service \"{name}\"; {hint}");
        Ok(())
    }
}

impl<'a> Standing<'a> {
    /// Less those that are being removed.
    pub fn placements(&self) -> impl Iterator<Item = &'a Placement> {
        self.service.into_iter().flat_map(|it| &it.placements).filter(|placement| !placement.removing)
    }

    pub fn components(&self) -> impl Iterator<Item = &'a Component> {
        self.placements().flat_map(|placement| &placement.components)
    }

    pub fn is_deployed(&self) -> bool {
        self.placements().next().is_some()
    }

    /// Whether any of it is meant to run.
    pub fn is_active(&self) -> bool {
        self.components().any(|component| component.active)
    }

    pub fn is_unrecorded(&self) -> bool {
        self.service.is_some_and(Service::is_unrecorded)
    }

    pub fn has_drifted(&self) -> bool {
        self.service.is_some_and(|it| it.placements.iter().any(|placement| placement.drifted))
    }

    pub fn is_rolled_back(&self) -> bool {
        self.record.is_some_and(|record| record.rolled_back)
    }

    pub fn file_differs(&self) -> bool {
        self.service.zip(self.definition).is_some_and(|(it, file)| it.differs_from(&file.spec.digest()))
    }

    pub fn outdated_secrets(&self) -> Option<String> {
        let names = &self.record?.outdated_secrets;
        (!names.is_empty()).then(|| format!("secrets have changed: {}", names.join(", ")))
    }

    /// Each with a phrase that can follow the service's name and a colon.
    pub fn drift(&self) -> Vec<(DriftKind, String)> {
        let mut found = Vec::new();
        let mut note = |kind, holds: bool, text: &str| found.extend(holds.then(|| (kind, text.to_owned())));
        let (is_deployed, wanted) = (self.is_deployed(), self.definition.map(|file| file.active));
        note(DriftKind::Direct, self.has_drifted(), "changed with --direct, or since the master's backup");
        note(DriftKind::Unrecorded, self.is_unrecorded(), "the master has no record of it");
        note(DriftKind::RolledBack, is_deployed && self.is_rolled_back(), "rolled back");
        note(DriftKind::Definition, self.has_file && wanted.is_none(), "its file is invalid");
        note(DriftKind::Definition, is_deployed && self.file_differs(), "its file has changed");
        note(DriftKind::Active, wanted == Some(false) && self.is_active(), "its file says active = false");
        note(DriftKind::Active, wanted == Some(true) && !is_deployed, "active in its file, but not deployed");
        let is_stopped = is_deployed && !self.is_active();
        note(DriftKind::Active, wanted == Some(true) && is_stopped, "active in its file, but stopped");
        found.extend(self.outdated_secrets().filter(|_| is_deployed).map(|text| (DriftKind::Secrets, text)));
        for Placement { node, components, .. } in self.placements().filter(|placement| !placement.stale) {
            for Component { name, state, .. } in components.iter().filter(|it| !it.is_as_wanted()) {
                found.push((DriftKind::State, format!("{name} on {node} is {state}")));
            }
        }
        found
    }
}
