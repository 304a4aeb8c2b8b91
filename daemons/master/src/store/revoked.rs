//! Copies beside the key that tokens are signed with, so that what is revoked or used stays so if the database is
//! lost or an older one is restored.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use mcp_chassis::trust::Revocations;
use mcp_proto::files;
use serde::de::DeserializeOwned;
use tracing::warn;

use crate::model::records::Identity;

const REVOKED: &str = "revoked.json";
const USED_INVITES: &str = "used-invites.json";

type Identities = BTreeMap<String, Identity>;

fn kept<T: DeserializeOwned + Default>(file: PathBuf) -> Result<T> {
    if !file.exists() {
        return Ok(T::default());
    }
    serde_json::from_str(&files::read_text(&file)?).with_context(|| format!("{} is damaged", file.display()))
}

pub fn revocations(identities: &Identities) -> Revocations {
    identities
        .values()
        .filter_map(|identity| Some((identity.name.clone(), identity.revoked_until?)))
        .collect()
}

/// Adds what the copies know.
pub fn recall(keys: &Path, identities: &mut Identities) -> Result<()> {
    for (name, mut used) in kept::<BTreeMap<String, Vec<String>>>(keys.join(USED_INVITES))? {
        let known = &mut identities.entry(name).or_insert_with_key(|name| Identity::named(name)).used_invites;
        used.retain(|id| !known.contains(id));
        known.extend(used);
    }
    for (name, until) in kept::<Revocations>(keys.join(REVOKED))? {
        let identity = identities.entry(name).or_insert_with_key(|name| Identity::named(name));
        identity.revoked_until = identity.revoked_until.max(Some(until));
        identity.node_key = identity.node_key.take().filter(|_| identity.is_member());
    }
    Ok(())
}

/// The copies only ever grow.
pub async fn keep_copy(keys: PathBuf, mut identities: Identities) {
    let write = move || {
        recall(&keys, &mut identities)?;
        let users = identities.values().filter(|identity| !identity.used_invites.is_empty());
        let used = BTreeMap::from_iter(users.map(|identity| (&identity.name, &identity.used_invites)));
        files::write_atomically(
            &keys.join(REVOKED),
            serde_json::to_vec(&revocations(&identities))?,
            files::PRIVATE,
        )?;
        files::write_atomically(&keys.join(USED_INVITES), serde_json::to_vec(&used)?, files::PRIVATE)
    };
    if let Err(error) = async { tokio::task::spawn_blocking(write).await? }.await {
        warn!(error = format!("{error:#}"), "cannot keep a copy of the revocations and used invites");
    }
}
