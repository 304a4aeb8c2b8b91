//! Setting and removing secrets.

use std::collections::BTreeSet;

use anyhow::Result;
use jiff::Timestamp;
use mcp_chassis::token::Caller;
use mcp_proto::{Refusal, names::SecretName, v1::SecretInfo};

use crate::{
    model::{
        events,
        fleet::Fleet,
        records::{SecretRecord, Write},
    },
    plan::confinement,
    state::Master,
};

/// Several must fit in one order.
const LARGEST: usize = 256 << 10;

/// Setting the value that it has already changes nothing.
pub async fn set(
    master: &Master,
    caller: &Caller,
    name: SecretName,
    value: Vec<u8>,
) -> Result<SecretInfo, Refusal> {
    if value.is_empty() || value.len() > LARGEST {
        return Err(Refusal::invalid(format!(
            "a secret has from 1 byte to 256 KiB, and this has {}",
            value.len()
        )));
    }
    let by = &caller.name;
    let decide = |fleet: &Fleet| {
        confinement::check_secret(fleet, caller, &name)?;
        let (before, now) = (fleet.secrets.get(&name), Timestamp::now());
        let is_behind = fleet.services.keys().any(|service| fleet.has_newer_secret(service, &name).is_some());
        if let Some(same) =
            before.filter(|it| !is_behind && master.vault.unseal(it).is_ok_and(|known| known == value))
        {
            return Ok((same.clone(), Vec::new()));
        }
        // By the clock, so that a secret that is removed and set again never repeats a version.
        let version = now.as_millisecond().unsigned_abs().max(before.map_or(0, |it| it.version + 1));
        let sealed = master.vault.seal(name.as_str(), value).map_err(Refusal::internal)?;
        let record =
            SecretRecord { name: name.clone(), version, sealed, updated_at: now, updated_by: by.to_owned() };
        Ok((
            record.clone(),
            vec![
                Write::Secret(record),
                events::recorded(by, format!("set the secret {name}"), Timestamp::now()),
            ],
        ))
    };
    let record = master.commit(decide).await?;
    Ok(master.read(|fleet| fleet.secret_info(&record)))
}

pub async fn remove(master: &Master, caller: &Caller, name: SecretName) -> Result<(), Refusal> {
    let by = &caller.name;
    let decide = |fleet: &Fleet| {
        confinement::check_secret(fleet, caller, &name)?;
        let secret = fleet
            .secrets
            .get(&name)
            .ok_or_else(|| Refusal::not_found(fleet.no_secret(&name, "see `mcp secret list`")))?;
        let mut users = BTreeSet::from_iter(fleet.secret_info(secret).services);
        let arriving = fleet.trials().flat_map(|(_, trial)| &trial.assignment.spec);
        users.extend(
            arriving.filter(|spec| spec.secret_names().contains(&name)).map(|spec| spec.name.to_string()),
        );
        if !users.is_empty() {
            let users = Vec::from_iter(users).join(", ");
            return Err(Refusal::unmet(format!("{name} is used by {users}; deploy without it first")));
        }
        Ok((
            (),
            vec![
                Write::SecretRemoved(name.clone()),
                events::recorded(by, format!("removed the secret {name}"), Timestamp::now()),
            ],
        ))
    };
    master.commit(decide).await
}

pub fn list(fleet: &Fleet, caller: &Caller) -> Vec<SecretInfo> {
    let describe = |secret| {
        let mut info = fleet.secret_info(secret);
        info.services.retain(|user| caller.scope.has(user));
        info.outdated_services.retain(|user| caller.scope.has(user));
        info
    };
    fleet
        .secrets
        .values()
        .filter(|it| confinement::may_use_secret(fleet, caller, &it.name))
        .map(describe)
        .collect()
}
