//! The repositories' upkeep, and their copies on the remote. No snapshot waits for the remote.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use anyhow::{Context, Result};
use mcp_proto::spec::digest;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::{
    config::Location,
    followers,
    model::{
        backup::{ACCESS_KEY, SECRET_KEY},
        fleet::Fleet,
    },
    operations::snapshots::note,
    state::Master,
    store::{
        backup,
        remote::{Credentials, Remote},
        snapshots::{OF_MASTER, blocking},
    },
};

const DAY: Duration = Duration::from_secs(86_400);
const LOOK_EVERY: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// Which takes 15 s.
const FAILURES_TO_ALERT: u32 = 5;

/// Before anything is scheduled by it.
pub async fn take_stock(master: &Master) {
    let remote = master.config.snapshots.remote.as_ref();
    let is_same_remote = remote.is_some_and(|location| master.snapshots.has_claimed(location));
    if master.term.is_some() {
        for name in followers::all_repositories(master).await.0 {
            // One that fails is tried again, and shown, by the copying to the followers.
            let _ = followers::gather(master, &name).await;
        }
    }
    for name in master
        .snapshots
        .names()
        .inspect_err(|error| warn!(%error, "cannot list the snapshots"))
        .unwrap_or_default()
    {
        note(master, &name, |it| it.entries.values_mut().for_each(|it| it.is_off_machine &= is_same_remote))
            .await;
    }
    master.observe(|fleet| fleet.has_taken_stock = true);
    if remote.is_none() && master.term.is_none() {
        declare_complete(master);
    }
}

/// Services that waited to learn whether they have snapshots can now be sent to their nodes.
pub(super) fn declare_complete(master: &Master) {
    if !master.read(|fleet| fleet.knows_all_snapshots) {
        master.observe(|fleet| fleet.knows_all_snapshots = true);
        master.resync_nodes();
    }
}

pub async fn keep_tidy(master: &Master) -> Infallible {
    let (store, mut due, mut all_at) = (&master.snapshots, BTreeSet::new(), Instant::now());
    loop {
        if all_at <= Instant::now() {
            all_at = Instant::now() + DAY;
            due.extend(store.names().unwrap_or_default());
        }
        due.append(&mut store.untidy.take());
        for name in std::mem::take(&mut due) {
            let tidy = async {
                if store.take_in_archives(&name).await? {
                    note(master, &name, |_| {}).await;
                }
                store.tidy(&name).await
            };
            match tidy.await {
                Ok(true) => {}
                Ok(false) => _ = due.insert(name),
                Err(error) => warn!(name, error = format!("{error:#}"), "cannot prune its snapshots"),
            }
        }
        let _ = timeout(if due.is_empty() { DAY } else { LOOK_EVERY / 12 }, store.untidy.added()).await;
    }
}

/// Differs when the master has something that a restore from its last backup would lack.
fn essence(fleet: &Fleet) -> String {
    let services = fleet
        .services
        .values()
        .map(|it| format!("{} {} {:?} {:?}", it.name, it.revision, it.data_nodes, it.placements.keys()));
    let secrets = fleet.secrets.values().map(|it| format!("{} {}", it.name, it.version));
    let members =
        fleet.identities.values().map(|it| format!("{} {:?} {:?}", it.name, it.joined_at, it.revoked_until));
    digest(String::from_iter(services.chain(secrets).chain(members)).as_bytes())
}

fn credentials(master: &Master) -> Result<Option<Credentials>> {
    let read = |name: &str| {
        let sealed = master.read(|fleet| fleet.secrets.get(name).cloned());
        sealed
            .map(|it| {
                anyhow::Ok(
                    String::from_utf8(master.vault.unseal(&it)?)?
                        .trim_matches(['\u{feff}', ' ', '\r', '\n'])
                        .to_owned(),
                )
            })
            .transpose()
    };
    Ok(read(ACCESS_KEY)?.zip(read(SECRET_KEY)?).map(|(key, secret)| Credentials::new(key, secret)))
}

struct Copier<'a> {
    master: &'a Master,
    location: &'a Location,
    due: BTreeSet<String>,
    /// When every repository on either side is next compared, and the master is backed up whether it has changed or not.
    all_at: Instant,
    backed_up: String,
}

impl Copier<'_> {
    async fn back_up_master(&mut self) -> Result<()> {
        let (master, essence) = (self.master, self.master.read(essence));
        if essence != self.backed_up {
            let (places, file) = (backup::places(&master.config), master.config_file.clone());
            let packed = blocking(move || backup::pack(places, &file)).await?;
            master.snapshots.keep_file(OF_MASTER, backup::FILE, packed).await?;
            master.snapshots.apply_retention(OF_MASTER).await?;
            self.backed_up = essence;
        }
        Ok(())
    }

    /// One repository's failure holds up no other.
    async fn round(&mut self) -> Result<()> {
        let (master, store, is_daily) = (self.master, &self.master.snapshots, self.all_at <= Instant::now());
        let mut outcome = self.back_up_master().await.context("cannot back the master up");
        self.due.append(&mut store.uncopied.take());
        if self.due.is_empty() && !is_daily {
            return outcome;
        }
        let remote = Remote::new(self.location, &master.config.snapshots, credentials(master)?)?;
        remote.claim(&store.key, store.has_claimed(self.location)).await?;
        store.note_claim(self.location)?;
        if is_daily {
            self.due.extend(remote.repositories().await?.into_iter().chain(store.names()?));
            self.all_at = Instant::now() + DAY;
        }
        // The master's name sorts before any that begins with a letter, so a service's data is seldom there without it.
        for name in self.due.clone() {
            let mirrored = async { store.forget_removals(&name, &remote.mirror(store, &name).await?) };
            let mirrored = mirrored.await.with_context(|| name.clone());
            note(master, &name, |_| {}).await;
            if mirrored.is_ok() {
                self.due.remove(&name);
            }
            outcome = outcome.and(mirrored);
        }
        outcome
    }
}

pub async fn keep_copying(master: &Master) -> Infallible {
    let Some(location) = &master.config.snapshots.remote else { return std::future::pending().await };
    let mut copier =
        Copier { master, location, due: BTreeSet::new(), all_at: Instant::now(), backed_up: String::new() };
    let (mut failures, mut backup_at) = (0, Instant::now() + DAY);
    loop {
        if backup_at <= Instant::now() {
            (backup_at, copier.backed_up) = (Instant::now() + DAY, String::new());
        }
        let Err(error) = copier.round().await else {
            failures = 0;
            declare_complete(master);
            master.observe(|fleet| fleet.remote_error = None);
            let _ = timeout(LOOK_EVERY, master.snapshots.uncopied.added()).await;
            continue;
        };
        let why = format!("the remote {location} is behind: {error:#}");
        warn!("{why}");
        failures += 1;
        if failures >= FAILURES_TO_ALERT {
            master.observe(|fleet| fleet.remote_error = Some(why));
        }
        // New credentials, or a new snapshot, are a reason to try at once.
        let secrets =
            |fleet: &Fleet| [ACCESS_KEY, SECRET_KEY].map(|name| fleet.secrets.get(name).map(|it| it.version));
        let before = master.read(secrets);
        tokio::select! {
            () = sleep(FIRST_RETRY.saturating_mul(2_u32.saturating_pow(failures - 1)).min(LONGEST_RETRY)) => {}
            () = master.wait_for(|fleet| (secrets(fleet) != before).then_some(())) => {}
            () = master.snapshots.uncopied.added(), if failures >= FAILURES_TO_ALERT => {}
        }
    }
}
