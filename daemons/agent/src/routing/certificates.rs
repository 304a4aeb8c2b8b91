//! The certificates that the agent obtains and renews: which it has, and when each is next due.
//!
//! Each is one file with its key and its full chain, so that it is replaced in a single step. Its key is
//! made on this node and never leaves it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_chassis::{database::lock, validity::Validity};
use mcp_proto::{
    files,
    holder::{self, Revocations},
    names::Hostname,
    store::KeyFiles,
    tls,
};
use tokio::sync::Notify;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wanted {
    BuiltIn(Hostname),
    Acme(Hostname),
    /// The client certificate by which other nodes know this one for an edge.
    EdgeIdentity,
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn(hostname) => write!(f, "a certificate for {hostname} from the master"),
            Self::Acme(hostname) => write!(f, "a certificate for {hostname} by ACME"),
            Self::EdgeIdentity => f.write_str("the edge's own certificate from the master"),
        }
    }
}

#[derive(Default)]
struct Slot {
    held: Option<Validity>,
    /// Of the last attempt to obtain it.
    failure: Option<String>,
    failures: u32,
    not_before: Option<Timestamp>,
    is_wanted: bool,
    reservations: u32,
    obtaining: Arc<tokio::sync::Mutex<()>>,
}

impl Slot {
    fn due(&self) -> Timestamp {
        let renewal = self.held.map(Validity::renewal);
        renewal.max(self.not_before).unwrap_or(Timestamp::MIN)
    }

    /// Public authorities allow about five failures an hour. A short-lived certificate can't wait that long.
    fn pause(&self, wanted: &Wanted) -> Duration {
        let (first, factor, longest) =
            if matches!(wanted, Wanted::Acme(_)) { (5, 4u32, 3600) } else { (1, 2, 60) };
        let pause =
            Duration::from_secs(first).saturating_mul(factor.saturating_pow(self.failures.saturating_sub(1)));
        let share_of_life = self.held.map_or(Duration::MAX, |held| held.life() / 20);
        pause.min(Duration::from_secs(longest)).min(share_of_life).max(Duration::from_secs(1))
    }
}

pub struct Certificates {
    pub folder: PathBuf,
    slots: Mutex<BTreeMap<Wanted, Slot>>,
    challenges: Mutex<BTreeMap<String, String>>,
    /// Something is wanted that was not before.
    pub news: Notify,
}

/// Keeps certificates that no table has yet.
pub struct Reservation<'a>(&'a Certificates, BTreeSet<Wanted>);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|wanted| self.0.with(wanted, |slot| slot.reservations -= 1));
    }
}

/// Offers an ACME answer for as long as it is kept.
pub struct Challenge<'a>(&'a Certificates, String);

impl Drop for Challenge<'_> {
    fn drop(&mut self) {
        lock(&self.0.challenges).remove(&self.1);
    }
}

/// The `<hostname>.pem` and `<hostname>.key` pairs in an operator's folder.
pub fn operators_files(folder: &Path) -> impl Iterator<Item = (Hostname, KeyFiles)> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|file| {
        let chain = file.path();
        let hostname = file.file_name().to_str()?.strip_suffix(".pem")?.parse().ok()?;
        let key_path = chain.with_extension("key").to_str()?.to_owned();
        Some((hostname, KeyFiles { chain_path: chain.to_str()?.to_owned(), key_path }))
    })
}

impl Certificates {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, slots: Mutex::default(), challenges: Mutex::default(), news: Notify::new() }
    }

    fn path(&self, wanted: &Wanted) -> PathBuf {
        match wanted {
            Wanted::BuiltIn(hostname) => self.folder.join(format!("built-in/{hostname}.pem")),
            Wanted::Acme(hostname) => self.folder.join(format!("acme/{hostname}.pem")),
            Wanted::EdgeIdentity => self.folder.join("edge.pem"),
        }
    }

    fn with<T>(&self, wanted: &Wanted, change: impl FnOnce(&mut Slot) -> T) -> T {
        let from_disk = || Slot { held: Validity::read(&self.path(wanted)).ok(), ..Slot::default() };
        change(lock(&self.slots).entry(wanted.clone()).or_insert_with(from_disk))
    }

    /// Replaces the set of those that the table needs.
    pub fn want(&self, wanted: impl Iterator<Item = Wanted>) {
        let wanted: BTreeSet<_> = wanted.collect();
        lock(&self.slots).iter_mut().for_each(|(key, slot)| slot.is_wanted &= wanted.contains(key));
        for key in &wanted {
            self.with(key, |slot| {
                let has_vanished = slot.held.take_if(|_| !self.path(key).exists()).is_some();
                if !std::mem::replace(&mut slot.is_wanted, true) || has_vanished {
                    self.news.notify_one();
                }
            });
        }
    }

    /// Deletes those from before this node joined again. The next [`Self::want`] finds them gone.
    pub fn renew_revoked(&self, revoked: &Revocations) {
        let built_in = fs::read_dir(self.folder.join("built-in"))
            .into_iter()
            .flatten()
            .flatten()
            .map(|file| file.path());
        for path in built_in.chain([self.path(&Wanted::EdgeIdentity)]) {
            if tls::read_certificates(&path)
                .is_ok_and(|chain| chain.first().is_some_and(|it| holder::is_revoked(it, revoked)))
            {
                let _ = fs::remove_file(path);
            }
        }
    }

    pub fn reserve(&self, wanted: BTreeSet<Wanted>) -> Reservation<'_> {
        wanted.iter().for_each(|wanted| self.with(wanted, |slot| slot.reservations += 1));
        Reservation(self, wanted)
    }

    /// Deletes only what this run has wanted and wants no more, never a file that it merely finds.
    pub fn discard_unwanted(&self) {
        let is_idle =
            |slot: &Slot| !slot.is_wanted && slot.reservations == 0 && slot.obtaining.try_lock().is_ok();
        for (wanted, _) in lock(&self.slots).extract_if(.., |_, slot| is_idle(slot)) {
            let _ = fs::remove_file(self.path(&wanted));
        }
    }

    /// `None` until it has been obtained.
    pub fn files(&self, wanted: &Wanted) -> Option<KeyFiles> {
        lock(&self.slots).get(wanted)?.held?;
        let path = self.path(wanted).to_str()?.to_owned();
        Some(KeyFiles { chain_path: path.clone(), key_path: path })
    }

    pub fn failure(&self, wanted: &Wanted) -> Option<String> {
        lock(&self.slots).get(wanted)?.failure.clone()
    }

    pub fn is_valid(&self, wanted: &Wanted, now: Timestamp) -> bool {
        self.with(wanted, |slot| slot.held.is_some_and(|held| now < held.until))
    }

    /// When each one that is wanted should next be obtained.
    pub fn schedule(&self) -> BTreeMap<Wanted, Timestamp> {
        lock(&self.slots)
            .iter()
            .filter(|(_, slot)| slot.is_wanted)
            .map(|(key, slot)| (key.clone(), slot.due()))
            .collect()
    }

    /// To be held while obtaining it, so that nobody orders it twice.
    pub async fn turn(&self, wanted: &Wanted) -> tokio::sync::OwnedMutexGuard<()> {
        self.with(wanted, |slot| slot.obtaining.clone()).lock_owned().await
    }

    /// Keeps a new key and chain, or else the failure, and sets when to try next.
    pub fn record(&self, wanted: &Wanted, obtained: Result<String>, now: Timestamp) -> Result<()> {
        let path = self.path(wanted);
        let stored = obtained.and_then(|pem| {
            path.parent().map(files::create_private_dir).transpose()?;
            files::write_atomically(&path, pem, files::PRIVATE)?;
            Validity::read(&path)
        });
        let stored = stored.with_context(|| format!("cannot get {wanted}"));
        self.with(wanted, |slot| {
            slot.failure = stored.as_ref().err().map(|error| format!("{error:#}"));
            // One that is due as soon as it is issued, by a clock that is wrong, counts as a failure for pacing.
            let is_fresh = |held: &Validity| held.renewal() > now;
            slot.failures = if stored.as_ref().is_ok_and(is_fresh) { 0 } else { slot.failures + 1 };
            slot.held = stored.as_ref().ok().copied().or(slot.held);
            slot.not_before = now.checked_add(slot.pause(wanted)).ok();
        });
        stored.map(drop)
    }

    pub fn offer_challenge(&self, token: &str, answer: &str) -> Challenge<'_> {
        lock(&self.challenges).insert(token.to_owned(), answer.to_owned());
        Challenge(self, token.to_owned())
    }

    pub fn challenges(&self) -> BTreeMap<String, String> {
        lock(&self.challenges).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn day(number: i64) -> Timestamp {
        Timestamp::from_second(number * 86_400).unwrap()
    }

    #[test]
    fn renewal_is_due_with_a_third_of_the_life_left_and_failures_back_off() {
        let mut slot = Slot { held: Some(Validity { from: day(0), until: day(90) }), ..Slot::default() };
        assert_eq!(slot.due(), day(60));
        let acme = Wanted::Acme("a.example".parse().unwrap());
        let pauses = [1, 2, 3, 5, 6, 99].map(|failures| {
            slot.failures = failures;
            slot.pause(&acme).as_secs()
        });
        assert_eq!(pauses, [5, 20, 80, 1280, 3600, 3600]);
    }
}
