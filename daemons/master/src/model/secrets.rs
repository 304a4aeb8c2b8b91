//! Which secrets exist, and which services run with an earlier value of one.

use mcp_proto::{
    Refusal,
    names::{NodeName, SecretName, ServiceName},
    spec::ServiceSpec,
    text::suggest,
    v1::{ComponentInfo, SecretInfo},
};

use super::{
    fleet::Fleet,
    node::NodeState,
    records::{SecretRecord, ServiceRecord},
    view,
};
use crate::model::backup::{ACCESS_KEY, SECRET_KEY};

impl Fleet {
    pub fn check_secrets(&self, spec: &ServiceSpec) -> Result<(), Refusal> {
        for name in spec.secret_names() {
            let set = format!("run `mcp secret set {name}`");
            if [ACCESS_KEY, SECRET_KEY].contains(&name.as_str()) {
                return Err(Refusal::denied(format!(
                    "the secret {name} is the master's own; use another name"
                )));
            }
            if !self.secrets.contains_key(name) {
                return Err(Refusal::unmet(self.no_secret(name, &set)));
            }
            if let Some(node) = self.has_newer_secret(&spec.name, name) {
                return Err(Refusal::unmet(format!(
                    "{node} has a newer value of the secret {name} than the master's backup had; {set}"
                )));
            }
        }
        Ok(())
    }

    /// A node that runs the service with a value that was set after the master's backup.
    pub fn has_newer_secret(&self, service: &ServiceName, name: &SecretName) -> Option<&NodeName> {
        let ours = self.secrets.get(name)?.version;
        let is_ahead = |node: &&NodeState| {
            let mut components =
                node.reports.get(service).into_iter().flat_map(|it| &it.info).flat_map(|it| &it.components);
            components.any(|it| it.secret_versions.get(name.as_str()) > Some(&ours))
        };
        self.nodes_concerned(service).find(is_ahead).map(|node| &node.record.name)
    }

    pub fn no_secret(&self, name: &SecretName, otherwise: &str) -> String {
        format!(
            "there is no secret \"{name}\"; {}",
            suggest(name.as_str(), self.secrets.keys().map(SecretName::as_str), otherwise)
        )
    }

    pub fn is_outdated(&self, name: &SecretName, component: &ComponentInfo) -> bool {
        let given = component.secret_versions.get(name.as_str());
        given.zip(self.secrets.get(name)).is_some_and(|(given, secret)| *given < secret.version)
    }

    /// By what its nodes say that they run it with.
    pub fn outdated_secrets(&self, record: &ServiceRecord) -> Vec<String> {
        let reports = || {
            record
                .deployed()
                .filter_map(|(node, _)| self.nodes.get(node)?.reports.get(&record.name)?.info.as_ref())
        };
        let is_outdated = |name: &&SecretName| {
            reports().flat_map(|info| &info.components).any(|it| self.is_outdated(name, it))
        };
        record.spec.secret_names().into_iter().filter(is_outdated).map(ToString::to_string).collect()
    }

    pub fn secret_info(&self, secret: &SecretRecord) -> SecretInfo {
        let uses = |record: &&ServiceRecord| {
            record
                .deployed()
                .flat_map(|(_, it)| &it.spec)
                .any(|spec| spec.secret_names().contains(&secret.name))
        };
        let users = || self.services.values().filter(uses);
        let name = secret.name.to_string();
        SecretInfo {
            version: secret.version,
            updated_at: view::time(secret.updated_at),
            updated_by: secret.updated_by.clone(),
            services: users().map(|it| it.name.to_string()).collect(),
            outdated_services: users()
                .filter(|it| self.outdated_secrets(it).contains(&name))
                .map(|it| it.name.to_string())
                .collect(),
            name,
        }
    }
}
