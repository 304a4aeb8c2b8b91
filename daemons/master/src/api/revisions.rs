//! What is on record of each service: its definition, and its history.

use mcp_chassis::stream::internal;
use mcp_proto::{
    names::{ServiceName, or_empty},
    v1,
};
use tonic::Status;

use crate::{
    model::{
        fleet::Fleet,
        records::{Revision, ServiceRecord},
        view,
    },
    state::Master,
};

/// More would not fit in a reply.
const LONGEST_HISTORY: u32 = 500;

impl Fleet {
    pub fn stored_definitions(&self) -> Vec<v1::StoredDefinition> {
        let stored = |record: &ServiceRecord| v1::StoredDefinition {
            service: record.name.to_string(),
            revision: record.revision,
            spec_digest: record.spec.digest(),
            deployed: record.deployed().next().is_some(),
            rolled_back: record.is_rolled_back,
            data_nodes: record.data_nodes.iter().map(ToString::to_string).collect(),
            outdated_secrets: self.outdated_secrets(record),
        };
        self.services.values().map(stored).collect()
    }
}

fn last_number(master: &Master, service: &ServiceName) -> Result<u64, Status> {
    master.read(|fleet| {
        fleet.services.get(service).map(|it| it.revision).ok_or_else(|| fleet.unknown_service(service))
    })
}

/// Zero is the last.
pub async fn get(master: &Master, service: &ServiceName, number: u64) -> Result<Revision, Status> {
    let last = last_number(master, service)?;
    let number = if number == 0 { last } else { number };
    let found =
        master.store.revisions(service, number.min(last), 1, |revision| revision).await.map_err(internal)?;
    found.into_iter().find(|it| it.number == number).ok_or_else(|| {
        Status::not_found(format!("{service} has no revision {number}; see `mcp history {service}`"))
    })
}

/// Zero is the one before the last.
pub async fn to_go_back_to(master: &Master, service: &ServiceName, number: u64) -> Result<Revision, Status> {
    match (number, last_number(master, service)?) {
        (0, 1) => Err(Status::failed_precondition(format!(
            "{service} has had only one revision, so there is none to go back to"
        ))),
        (0, last) => get(master, service, last - 1).await,
        _ => get(master, service, number).await,
    }
}

pub async fn history(master: &Master, service: &ServiceName) -> Result<v1::History, Status> {
    let last = last_number(master, service)?;
    let summary = move |revision: Revision| {
        let images = revision.spec.components.iter().filter_map(|component| {
            let pin = revision.images.get(component.name.as_str());
            Some(v1::RevisionImage {
                component: component.name.to_string(),
                image: component.image.as_ref()?.to_string(),
                id: or_empty(pin.map(|pin| format!("sha256:{}", pin.id))),
                digest: or_empty(pin.and_then(|pin| Some(pin.digest.split_once('@')?.1))),
            })
        });
        v1::Revision {
            number: revision.number,
            images: images.collect(),
            author: revision.author,
            created_at: view::time(revision.created_at),
            restores: revision.restores.unwrap_or_default(),
            current: revision.number == last,
        }
    };
    Ok(v1::History {
        revisions: master.store.revisions(service, last, LONGEST_HISTORY, summary).await.map_err(internal)?,
    })
}
