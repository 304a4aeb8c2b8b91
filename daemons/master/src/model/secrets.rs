//! Which secrets exist, and which services run with an earlier value of one.

use mcp_proto::{
    Refusal,
    names::SecretName,
    spec::ServiceSpec,
    text::suggest,
    v1::{ComponentInfo, SecretInfo},
};

use super::{
    fleet::Fleet,
    records::{SecretRecord, ServiceRecord},
    view,
};

impl Fleet {
    pub fn check_secrets(&self, spec: &ServiceSpec) -> Result<(), Refusal> {
        match spec.secret_names().into_iter().find(|name| !self.secrets.contains_key(*name)) {
            Some(name) => Err(Refusal::unmet(self.no_secret(name, &format!("run `mcp secret set {name}`")))),
            None => Ok(()),
        }
    }

    pub fn no_secret(&self, name: &SecretName, otherwise: &str) -> String {
        format!(
            "there is no secret \"{name}\"; {}",
            suggest(name.as_str(), self.secrets.keys().map(SecretName::as_str), otherwise)
        )
    }

    pub fn is_outdated(&self, name: &SecretName, component: &ComponentInfo) -> bool {
        let given = component.secret_versions.get(name.as_str());
        given.zip(self.secrets.get(name)).is_some_and(|(given, secret)| *given != secret.version)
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
