//! Secrets: sealed at rest, and opened only to go to a node that runs a service which uses them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::{Context, Result};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use mcp_chassis::stream::internal;
use mcp_proto::{
    files,
    names::SecretName,
    spec::ServiceSpec,
    store::Secret,
    text::suggest,
    v1::{ComponentInfo, SecretInfo},
};
use tonic::Status;

use super::membership::recorded;
use crate::{
    model::{
        fleet::Fleet,
        records::{SecretRecord, ServiceRecord, Write},
        view,
    },
    state::Master,
    store::keys::SECRETS_KEY,
};

/// Several must fit in one order.
const LARGEST: usize = 256 << 10;
/// The first byte of a sealed value, for AES-256-GCM under the one key. The nonce and the ciphertext follow.
const FORMAT: u8 = 1;

pub struct Vault(RandomizedNonceKey);

impl Vault {
    pub fn open(keys: &Path) -> Result<Self> {
        let file = keys.join(SECRETS_KEY);
        let key = BASE64_STANDARD.decode(files::read_text(&file)?.trim()).unwrap_or_default();
        let key = RandomizedNonceKey::new(&AES_256_GCM, &key).ok();
        key.map(Self).with_context(|| format!("{} is damaged; restore it from a backup", file.display()))
    }

    /// The name is sealed in, so that one secret's value can't be put in another's row.
    fn seal(&self, name: &SecretName, mut value: Vec<u8>) -> Result<Vec<u8>> {
        let nonce = self.0.seal_in_place_append_tag(Aad::from(name.as_str()), &mut value)?;
        Ok([&[FORMAT], &nonce.as_ref()[..], &value].concat())
    }

    fn unseal(&self, record: &SecretRecord) -> Result<Vec<u8>> {
        let open = || {
            let (nonce, sealed) = record.sealed.strip_prefix(&[FORMAT])?.split_first_chunk::<NONCE_LEN>()?;
            let mut value = sealed.to_vec();
            Some(
                self.0
                    .open_in_place(Nonce::from(nonce), Aad::from(record.name.as_str()), &mut value)
                    .ok()?
                    .to_vec(),
            )
        };
        open().with_context(|| format!("the secret {} was sealed with another {SECRETS_KEY}; restore that file, or set the secret again", record.name))
    }
}

impl Fleet {
    pub fn check_secrets(&self, spec: &ServiceSpec) -> Result<(), Status> {
        match spec.secret_names().into_iter().find(|name| !self.secrets.contains_key(*name)) {
            Some(name) => Err(Status::failed_precondition(
                self.no_secret(name, &format!("run `mcp secret set {name}`")),
            )),
            None => Ok(()),
        }
    }

    fn no_secret(&self, name: &SecretName, otherwise: &str) -> String {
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

/// The present values of those that the spec uses.
pub fn for_order(master: &Master, spec: Option<&ServiceSpec>) -> Result<BTreeMap<String, Secret>> {
    let names: BTreeSet<_> = spec.map(ServiceSpec::secret_names).unwrap_or_default();
    let records = master
        .read(|fleet| Vec::from_iter(names.iter().filter_map(|name| fleet.secrets.get(*name)).cloned()));
    let open = |record: SecretRecord| {
        Ok((
            record.name.to_string(),
            Secret { version: record.version, value: master.vault.unseal(&record)? },
        ))
    };
    records.into_iter().map(open).collect()
}

/// Setting the value that it has already changes nothing.
pub async fn set(master: &Master, by: &str, name: SecretName, value: Vec<u8>) -> Result<SecretInfo, Status> {
    if value.is_empty() || value.len() > LARGEST {
        return Err(Status::invalid_argument(format!(
            "a secret has from 1 byte to 256 KiB, and this has {}",
            value.len()
        )));
    }
    let decide = |fleet: &Fleet| {
        let (before, now) = (fleet.secrets.get(&name), Timestamp::now());
        if let Some(same) = before.filter(|it| master.vault.unseal(it).is_ok_and(|known| known == value)) {
            return Ok((same.clone(), Vec::new()));
        }
        // By the clock, so that a secret that is removed and set again never repeats a version.
        let version = now.as_millisecond().unsigned_abs().max(before.map_or(0, |it| it.version + 1));
        let sealed = master.vault.seal(&name, value).map_err(internal)?;
        let record =
            SecretRecord { name: name.clone(), version, sealed, updated_at: now, updated_by: by.to_owned() };
        Ok((record.clone(), vec![Write::Secret(record), recorded(by, format!("set the secret {name}"))]))
    };
    let record = master.commit(decide).await?;
    Ok(master.read(|fleet| fleet.secret_info(&record)))
}

pub async fn remove(master: &Master, by: &str, name: SecretName) -> Result<(), Status> {
    let decide = |fleet: &Fleet| {
        let secret = fleet
            .secrets
            .get(&name)
            .ok_or_else(|| Status::not_found(fleet.no_secret(&name, "see `mcp secret list`")))?;
        let mut users = BTreeSet::from_iter(fleet.secret_info(secret).services);
        let arriving = fleet
            .running_operations()
            .flat_map(|it| it.rollout.trials())
            .flat_map(|(_, trial)| &trial.assignment.spec);
        users.extend(
            arriving.filter(|spec| spec.secret_names().contains(&name)).map(|spec| spec.name.to_string()),
        );
        if !users.is_empty() {
            let users = Vec::from_iter(users).join(", ");
            return Err(Status::failed_precondition(format!(
                "{name} is used by {users}; deploy without it first"
            )));
        }
        Ok(((), vec![Write::SecretRemoved(name.clone()), recorded(by, format!("removed the secret {name}"))]))
    };
    master.commit(decide).await
}
