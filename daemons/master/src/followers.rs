//! Copying the snapshots' repositories between the leader and the other masters, so that none is lost with one of them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use mcp_backup::folder::Name;
use mcp_chassis::token::Audience;
use mcp_proto::{
    dial::{Address, Peer},
    internal::RepositoryListing,
    names::NodeName,
};

use crate::{
    state::Master,
    store::{
        remote::{Remote, follower::Follower},
        snapshots::sharing,
    },
};

pub async fn connect(master: &Master, address: Address) -> Result<Follower> {
    let peer = Peer::master(vec![address], master.roots.clone()).among_several();
    Ok(Follower::new(peer.dial(master.bearer(Audience::Fleet)).await?.0))
}

/// Of this master and of each follower that answers.
pub async fn all_repositories(master: &Master) -> (BTreeSet<String>, BTreeMap<NodeName, String>) {
    let (mut names, mut failures) = (master.snapshots.names().unwrap_or_default(), BTreeMap::new());
    let ask = async |(name, address)| (name, async { connect(master, address).await?.names().await }.await);
    for (name, theirs) in join_all(master.read(|fleet| fleet.masters.followers()).into_iter().map(ask)).await
    {
        match theirs {
            Ok(theirs) => names.extend(theirs),
            Err(error) => drop(failures.insert(name, format!("{error:#}"))),
        }
    }
    (names, failures)
}

/// Takes in what the follower has and this master lacks, once in a term.
async fn take_in(master: &Master, follower: &Follower, repository: &str) -> Result<()> {
    let (store, theirs) = (&master.snapshots, follower.list(repository).await?);
    store.adopt_removals(&theirs).await?;
    if !theirs.sizes.is_empty() {
        Remote::Master(follower.clone().into()).fetch(store, repository).await?;
        store.adopt_catalog(&theirs).await?;
    }
    Ok(())
}

async fn gather_in_turn(
    master: &Master,
    repository: &str,
    met: &mut BTreeSet<NodeName>,
) -> Vec<(NodeName, anyhow::Error)> {
    let mut failures = Vec::new();
    for (name, address) in master.read(|fleet| fleet.masters.followers()) {
        if !met.contains(&name) {
            match async { take_in(master, &connect(master, address).await?, repository).await }.await {
                Ok(()) => drop(met.insert(name)),
                Err(error) => failures.push((name, error)),
            }
        }
    }
    failures
}

/// Before a repository is read or added to. A new leader may have been away when its newest snapshot was taken.
pub async fn gather(master: &Master, repository: &str) -> Result<()> {
    let Some(sharing) = &master.snapshots.sharing else { return Ok(()) };
    let failures = gather_in_turn(master, repository, &mut *sharing.turn(repository).await).await;
    failures.into_iter().next().map_or(Ok(()), |(name, error)| {
        Err(error.context(format!("the master {name} may have a newer snapshot of {repository}, and can't be asked; mend it, or stop it")))
    })
}

/// Returns the deleted files that the follower no longer has.
async fn send(master: &Master, address: Address, repository: &str) -> Result<Vec<Name>> {
    let (store, follower) = (&master.snapshots, connect(master, address).await?);
    let deleted = Remote::Master(follower.clone().into()).mirror(store, repository).await?;
    let ours = sharing::listing(&store.folder(repository), repository.into())?;
    let removed = deleted.iter().map(Name::path).collect();
    follower.settle(RepositoryListing { removed, sizes: Default::default(), ..ours }).await?;
    Ok(deleted)
}

/// Makes each follower's copy the same as this one. Returns, by follower, how that went.
pub async fn share(master: &Master, repository: &str) -> Vec<(NodeName, Result<()>)> {
    let Some(sharing) = &master.snapshots.sharing else { return Vec::new() };
    let mut met = sharing.turn(repository).await;
    let unmet = gather_in_turn(master, repository, &mut met).await;
    let (mut followers, others) = master.read(|fleet| (fleet.masters.followers(), fleet.masters.others()));
    followers.retain(|(name, _)| met.contains(name));
    let mut deleted = master.snapshots.folder(repository).removed().unwrap_or_default();
    let sent = join_all(followers.iter().map(|(_, address)| send(master, address.clone(), repository))).await;

    if sent.iter().flatten().count() == others {
        deleted.retain(|name| sent.iter().flatten().all(|theirs| theirs.contains(name)));
        // A tombstone that stays is only told again.
        let _ = master.snapshots.note_deleted_everywhere(repository, &deleted);
    }
    let outcomes = followers.into_iter().zip(sent).map(|((name, _), sent)| (name, sent.map(drop)));
    let all = outcomes.chain(unmet.into_iter().map(|(name, error)| (name, Err(error))));
    all.map(|(name, outcome)| (name, outcome.with_context(|| repository.to_owned()))).collect()
}

/// Shares it, and returns why no follower has all of it, unless one has.
pub async fn lack(master: &Master, repository: &str) -> Option<String> {
    let mut failures = Vec::new();
    for (name, outcome) in share(master, repository).await {
        failures.push(format!("{name}: {:#}", outcome.err()?));
    }
    Some(if failures.is_empty() { "no other master is up".into() } else { failures.join("; ") })
}

/// Before a new snapshot is acknowledged. Returns a warning if no other master has it.
pub async fn secure(master: &Master, repository: &str) -> Option<String> {
    let why = lack(master, repository).await.filter(|_| master.read(|fleet| fleet.masters.others()) > 0)?;
    Some(format!("only this master has it until another can take it ({why})"))
}
