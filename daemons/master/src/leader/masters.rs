//! The leader's work on etcd: seeing who is there, promoting new members, folding the log, and copying snapshots.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    future::pending,
    time::Duration,
};

use anyhow::Result;
use futures_util::future::join_all;
use mcp_proto::{names::NodeName, v1::Severity};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::{
    followers,
    model::{events, fleet::Fleet, masters::MasterRecord, records::Write},
    operations::snapshots::note,
    state::Master,
    store::etcd::{Term, member::peer_url},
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
    let enrol = |fleet: &Fleet| {
        let mut writes = Vec::new();
        for (name, (presence, _)) in &fleet.masters.present {
            let own_etcd = presence.address.parse().ok().filter(|_| term.etcd.is_own);
            let peer_url = own_etcd.map(peer_url).unwrap_or_default();
            let record = MasterRecord { name: name.clone(), address: presence.address.parse()?, peer_url };
            writes
                .extend((fleet.masters.records.get(name) != Some(&record)).then_some(Write::Master(record)));
        }
        Ok(((), writes))
    };
    master.commit(enrol).await?;
    if term.etcd.is_own && master.read(|fleet| fleet.masters.followers().len() < fleet.masters.others()) {
        for learner in term.etcd.client.members().await?.iter().filter(|member| member.is_learner) {
            // It is refused until the learner has caught up.
            let _ = term.etcd.client.promote(learner.id).await;
        }
    }
    Ok(())
}

/// Of this master and of each follower that answers.
pub async fn all_repositories(master: &Master) -> (BTreeSet<String>, BTreeMap<NodeName, String>) {
    let (mut names, mut failures) = (master.snapshots.names().unwrap_or_default(), BTreeMap::new());
    let ask = async |(name, address)| {
        (name, async { followers::connect(master, address).await?.names().await }.await)
    };
    for (name, theirs) in join_all(master.read(|fleet| fleet.masters.followers()).into_iter().map(ask)).await
    {
        match theirs {
            Ok(theirs) => names.extend(theirs),
            Err(error) => drop(failures.insert(name, format!("{error:#}"))),
        }
    }
    (names, failures)
}

/// A follower that has just come is compared in full, and otherwise only what has changed.
async fn keep_sharing(master: &Master) -> Infallible {
    let Some(sharing) = &master.snapshots.sharing else { return pending().await };
    let runs = |fleet: &Fleet| {
        let since = |(name, _)| fleet.masters.present.get(&name).map(|(_, since)| *since);
        (Vec::from_iter(fleet.masters.followers().into_iter().map(since)), fleet.masters.others())
    };
    let (mut compared, mut due) = (None, BTreeSet::new());
    loop {
        let (now, mut lacking) = (master.read(runs), BTreeMap::new());
        if compared.as_ref() != Some(&now) {
            let names;
            (names, lacking) = all_repositories(master).await;
            due.extend(names);
            compared = Some(now).filter(|_| lacking.is_empty());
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
        if master.read(|fleet| fleet.masters.lacking != lacking) {
            master.observe(|fleet| fleet.change_masters().lacking = lacking);
        }
        let _ = timeout(pause, sharing.due.added()).await;
    }
}
