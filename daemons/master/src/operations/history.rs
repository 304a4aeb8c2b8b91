//! What is on record of each service: its definition, and its history.

use mcp_proto::{
    Refusal,
    names::{ServiceName, or_empty},
    v1,
};

use crate::{
    model::{fleet::Fleet, records::Revision, view},
    plan::{Intent, diff},
    state::Master,
};

/// More would not fit in a reply.
const LONGEST_HISTORY: u32 = 500;
/// How far back a plan looks for what it would undo.
const MOST_UNDONE: u32 = 20;

fn last_number(master: &Master, service: &ServiceName) -> Result<u64, Refusal> {
    master.read(|fleet| {
        fleet.services.get(service).map(|it| it.revision).ok_or_else(|| fleet.unknown_service(service))
    })
}

/// Zero is the last.
pub async fn get(master: &Master, service: &ServiceName, number: u64) -> Result<Revision, Refusal> {
    let last = last_number(master, service)?;
    let number = if number == 0 { last } else { number };
    let found = master.database().revisions(service, number.min(last), 1).await.map_err(Refusal::internal)?;
    found.into_iter().find(|it| it.number == number).ok_or_else(|| {
        Refusal::not_found(format!("{service} has no revision {number}; see `mcp history {service}`"))
    })
}

/// Zero is the one before the last.
pub async fn to_go_back_to(master: &Master, service: &ServiceName, number: u64) -> Result<Revision, Refusal> {
    match (number, last_number(master, service)?) {
        (0, 1) => Err(Refusal::unmet(format!(
            "{service} has had only one revision, so there is none to go back to"
        ))),
        (0, last) => get(master, service, last - 1).await,
        _ => get(master, service, number).await,
    }
}

pub async fn list(master: &Master, service: &ServiceName) -> Result<v1::History, Refusal> {
    let last = last_number(master, service)?;
    let revisions =
        master.database().revisions(service, last, LONGEST_HISTORY).await.map_err(Refusal::internal)?;
    let summary = |revision: &Revision| {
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
            author: revision.author.clone(),
            abandoned: revisions
                .iter()
                .any(|next| next.number == revision.number + 1 && next.restores.is_some()),
            created_at: view::time(revision.created_at),
            restores: revision.restores.unwrap_or_default(),
            current: revision.number == last,
            change: match revisions.iter().find(|it| it.number + 1 == revision.number) {
                Some(before) if before.spec == revision.spec => "another image with the same tag".into(),
                before => diff::in_brief(before.map(|it| &*it.spec), &revision.spec),
            },
        }
    };
    Ok(v1::History { revisions: revisions.iter().map(summary).collect() })
}

/// Newest first: the revisions since the caller last deployed from this file, and then the one before them. The
/// file may know nothing of those.
pub async fn by_others(master: &Master, intent: &Intent, caller: &str) -> Result<Vec<Revision>, Refusal> {
    let (service, origin) = (&intent.target.service, &intent.rollout.origin);
    let changed = |fleet: &Fleet| {
        fleet.services.get(service).filter(|it| Some(&it.spec) != intent.spec()).map(|it| it.revision)
    };
    let Some(last) = master.read(changed) else { return Ok(Vec::new()) };
    let mut revisions =
        master.database().revisions(service, last, MOST_UNDONE).await.map_err(Refusal::internal)?;
    let is_own = |it: &Revision| {
        it.restores.is_none()
            && it.author == caller
            && (it.origin == *origin || it.origin.is_empty() || origin.is_empty())
    };
    revisions.truncate(revisions.iter().position(is_own).map_or(usize::MAX, |own| own + 1));
    Ok(revisions)
}
