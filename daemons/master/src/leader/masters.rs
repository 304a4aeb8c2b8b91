//! The leader's work on etcd: seeing who is there, promoting new members, folding the log, and copying snapshots.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    future::pending,
    time::Duration,
};

use anyhow::Result;
use mcp_proto::{names::NodeName, v1::Severity};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::backups::declare_complete;
use crate::{
    followers,
    model::{events, fleet::Fleet, masters::MasterRecord, records::Write},
    operations::snapshots::note,
    state::Master,
    store::etcd::{EtcdMember as Member, Term, member::master_of},
};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const COPY_AGAIN_AFTER: Duration = Duration::from_secs(5);

pub async fn keep(master: &Master) -> Infallible {
    let Some(term) = &master.term else { return pending().await };
    master.observe(|fleet| {
        let text = format!("the master {} leads", fleet.masters.own.name);
        fleet.note_event(events::event("master", Severity::Info, text));
    });
    tokio::select! {
        never = repeat("cannot see which masters are there", async || take_attendance(master, term).await) => never,
        never = repeat("cannot fold etcd's log", async || term.fold(&term.etcd.control().await?).await) => never,
        never = keep_sharing(master) => never,
    }
}

async fn repeat(complaint: &str, work: impl AsyncFn() -> Result<()>) -> Infallible {
    let mut has_complained = false;
    loop {
        let failure = work().await.err();
        if let Some(error) = failure.as_ref().filter(|_| !has_complained) {
            warn!(error = format!("{error:#}"), "{complaint}");
        }
        has_complained = failure.is_some();
        sleep(LOOK_EVERY).await;
    }
}

async fn take_attendance(master: &Master, term: &Term) -> Result<()> {
    let _turn = master.changing_masters.lock().await;
    let control = term.etcd.control().await?;
    if control.leader.as_ref().is_none_or(|leader| leader.lease != term.lease.id) {
        master.superseded.cancel();
        return Ok(());
    }
    let present =
        BTreeMap::from_iter(control.masters.into_iter().map(|(name, it)| (name, (it.presence, it.since))));
    if master.read(|fleet| fleet.masters.present != present) {
        master.observe(|fleet| fleet.change_masters().present = present);
    }
    let members = if term.etcd.is_own { term.etcd.client.members().await? } else { Vec::new() };
    let enrol = |fleet: &Fleet| {
        // A restored backup may lack one that is down.
        let of_member = |member: &Member| {
            let peer_url = member.peer_urls.first()?.clone();
            Some(MasterRecord {
                name: member.name.parse().ok()?,
                address: master_of(&peer_url)?.into(),
                peer_url,
            })
        };
        let present =
            fleet.masters.present.iter().filter(|_| !term.etcd.is_own).filter_map(|(name, (it, _))| {
                Some(MasterRecord {
                    name: name.clone(),
                    address: it.address.parse().ok()?,
                    peer_url: String::new(),
                })
            });
        let new = members.iter().filter_map(of_member).chain(present);
        Ok((
            (),
            new.filter(|it| fleet.masters.records.get(&it.name) != Some(it)).map(Write::Master).collect(),
        ))
    };
    master.commit(enrol).await?;
    let voters =
        members.iter().filter(|member| !member.is_learner).flat_map(|member| member.name.parse()).collect();
    if master.read(|fleet| fleet.masters.voters != voters) {
        master.observe(|fleet| fleet.change_masters().voters = voters);
    }
    for learner in members.iter().filter(|member| member.is_learner) {
        // It is refused until the learner has caught up.
        let _ = term.etcd.client.promote(learner.id).await;
    }
    Ok(())
}

/// A follower that has just come is compared in full, and otherwise only what has changed.
async fn keep_sharing(master: &Master) -> Infallible {
    let Some(sharing) = &master.snapshots.sharing else { return pending().await };
    let runs = |fleet: &Fleet| {
        let run = |(name, _): (NodeName, _)| Some((name.clone(), fleet.masters.present.get(&name)?.1));
        (BTreeMap::from_iter(fleet.masters.followers().into_iter().filter_map(run)), fleet.masters.others())
    };
    let (mut compared, mut due) = (None, BTreeSet::new());
    loop {
        let (now, mut lacking) = (master.read(runs), BTreeMap::new());
        if compared.as_ref() != Some(&now) {
            let is_same_run = |name: &NodeName| {
                compared
                    .as_ref()
                    .is_some_and(|(old, _): &(BTreeMap<_, _>, _)| old.get(name) == now.0.get(name))
            };
            master.observe(|fleet| fleet.change_masters().supplied.retain(is_same_run));
            let names;
            (names, lacking) = followers::all_repositories(master).await;
            due.extend(names);
            compared = Some(now.clone()).filter(|_| lacking.is_empty());
        }
        due.append(&mut sharing.due.take());
        for repository in std::mem::take(&mut due) {
            for (name, outcome) in followers::share(master, &repository).await {
                if let Err(error) = outcome {
                    lacking.insert(name, format!("{error:#}"));
                    due.insert(repository.clone());
                }
            }
            note(master, &repository, |_| {}).await;
        }
        let pause = if lacking.is_empty() { LOOK_EVERY } else { COPY_AGAIN_AFTER };
        let supplied = BTreeSet::from_iter(now.0.into_keys().filter(|name| !lacking.contains_key(name)));
        // Most of the masters have each snapshot, so any majority has them all.
        if master.config.snapshots.remote.is_none() && (supplied.len() + 1) * 2 > now.1 {
            declare_complete(master);
        }
        if master.read(|fleet| fleet.masters.lacking != lacking || fleet.masters.supplied != supplied) {
            master.observe(|fleet| {
                let masters = fleet.change_masters();
                (masters.lacking, masters.supplied) = (lacking, supplied);
            });
        }
        let _ = timeout(pause, sharing.due.added()).await;
    }
}
