//! The certificates that the agent obtains and renews: which it has, and when each is next due.
//!
//! Each is one file with its key and its full chain, so that it is replaced in a single step. Its key is
//! made on this node and never leaves it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_chassis::{database::lock, validity::Validity};
use mcp_proto::{
    files,
    holder::{self, Revocations},
    internal::AcmeChallenge,
    names::{ComponentName, Hostname, ServiceName},
    spec::{self, ComponentSpec, ServiceSpec},
    store::KeyFiles,
    tls,
};
use rustls::pki_types::CertificateDer;
use tokio::sync::Notify;

use super::{acme::RateLimited, mounted, slot::Slot};

/// Longer than an order may take.
const SHARED_FOR: Duration = Duration::from_secs(120);
const MOST_SHARED: usize = 1000;

/// After its end, an ACME certificate of a name that is not served is of no more use.
const KEPT_EXPIRED: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wanted {
    BuiltIn(Hostname),
    Acme(Hostname),
    /// The client certificate by which other nodes know this one for an edge.
    EdgeIdentity,
    /// For a component that speaks TLS itself, with its names.
    Component(ServiceName, ComponentName, BTreeSet<Hostname>),
}

impl Wanted {
    pub fn of_component(spec: &ServiceSpec, component: &ComponentSpec, zone: &Hostname) -> Option<Self> {
        let names = Some(spec.tls_names(component, zone)).filter(|names| !names.is_empty())?;
        Some(Self::Component(spec.name.clone(), component.name.clone(), names))
    }

    fn component(&self) -> Option<(&ServiceName, &ComponentName)> {
        if let Self::Component(service, component, _) = self { Some((service, component)) } else { None }
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn(hostname) => write!(f, "a certificate for {hostname} from the master"),
            Self::Acme(hostname) => write!(f, "a certificate for {hostname} by ACME"),
            Self::EdgeIdentity => f.write_str("the edge's own certificate from the master"),
            Self::Component(service, component, _) => {
                write!(f, "a certificate for {service}/{component} from the master")
            }
        }
    }
}

pub struct Certificates {
    pub folder: PathBuf,
    /// The digest of the configured ACME authority.
    authority: String,
    slots: Mutex<BTreeMap<Wanted, Slot>>,
    challenges: Mutex<BTreeMap<String, String>>,
    /// Other edges', by hostname and token, each with the time when it came.
    shared_challenges: Mutex<BTreeMap<String, (String, Instant)>>,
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
    pub fn open(folder: PathBuf, authority: String) -> Self {
        for file in fs::read_dir(folder.join("acme")).into_iter().flatten().flatten() {
            let end =
                Validity::read(&file.path()).ok().and_then(|held| held.until.checked_add(KEPT_EXPIRED).ok());
            if end.is_some_and(|end| end < Timestamp::now()) {
                let _ = fs::remove_file(file.path());
            }
        }
        Self {
            folder,
            authority,
            slots: Mutex::default(),
            challenges: Mutex::default(),
            shared_challenges: Mutex::default(),
            news: Notify::new(),
        }
    }

    fn path(&self, wanted: &Wanted) -> PathBuf {
        match wanted {
            Wanted::BuiltIn(hostname) => self.folder.join(format!("built-in/{hostname}.pem")),
            Wanted::Acme(hostname) => self.folder.join(format!("acme/{hostname}.pem")),
            Wanted::EdgeIdentity => self.folder.join("edge.pem"),
            Wanted::Component(service, component, names) => {
                let names =
                    spec::digest(Vec::from_iter(names.iter().map(Hostname::as_str)).join(" ").as_bytes());
                self.folder.join(format!("built-in/{service}_{component}_{names}.pem"))
            }
        }
    }

    /// The first line of an ACME certificate's file. Readers of PEM skip it.
    fn heading(&self) -> String {
        format!(
            "Authority: {}
",
            self.authority
        )
    }

    fn embargo_path(&self, wanted: &Wanted) -> PathBuf {
        self.path(wanted).with_extension(format!("{}.embargo", self.authority))
    }

    fn read_slot(&self, wanted: &Wanted) -> Slot {
        let mut slot = Slot { held: Validity::read(&self.path(wanted)).ok(), ..Slot::default() };
        if matches!(wanted, Wanted::Acme(_)) {
            slot.is_foreign =
                files::read_text(&self.path(wanted)).is_ok_and(|it| !it.starts_with(&self.heading()));
            slot.next_advice = slot.held.filter(|_| !slot.is_foreign).map(|held| held.from);
            let until = files::read_text(&self.embargo_path(wanted)).ok().and_then(|text| text.parse().ok());
            slot.embargo = until.filter(|until| *until > Timestamp::now());
            slot.failure = slot
                .embargo
                .map(|until| format!("cannot get {wanted}: {}", RateLimited { until, said: None }));
        }
        slot
    }

    pub fn with<T>(&self, wanted: &Wanted, change: impl FnOnce(&mut Slot) -> T) -> T {
        change(lock(&self.slots).entry(wanted.clone()).or_insert_with(|| self.read_slot(wanted)))
    }

    /// If it is from the configured authority.
    pub fn leaf(&self, wanted: &Wanted) -> Option<CertificateDer<'static>> {
        let chain = tls::read_certificates(&self.path(wanted)).ok();
        chain.filter(|_| !self.with(wanted, |slot| slot.is_foreign))?.into_iter().next()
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

    /// Deletes only what this run has wanted and wants no more, never a file that it merely finds. One by ACME
    /// stays for the name's next deploy, since authorities issue only a few a week.
    pub fn discard_unwanted(&self) {
        let is_idle =
            |slot: &Slot| !slot.is_wanted && slot.reservations == 0 && slot.obtaining.try_lock().is_ok();
        let mut slots = lock(&self.slots);
        for (wanted, _) in Vec::from_iter(slots.extract_if(.., |_, slot| is_idle(slot))) {
            if !matches!(wanted, Wanted::Acme(_)) {
                let _ = fs::remove_file(self.path(&wanted));
            }
            if let Some((service, component)) =
                wanted.component().filter(|it| slots.keys().all(|other| other.component() != Some(*it)))
            {
                mounted::clear(&mounted::folder(&self.folder, service, component));
            }
        }
    }

    /// Whether a deploy under way is giving the same component other names.
    pub fn is_being_replaced(&self, wanted: &Wanted) -> bool {
        lock(&self.slots).iter().any(|(other, slot)| {
            slot.reservations > 0 && other != wanted && other.component() == wanted.component()
        })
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
        self.with(wanted, |slot| !slot.is_foreign && slot.held.is_some_and(|held| now < held.until))
    }

    /// When each one that is wanted should next be obtained, or asked about.
    pub fn schedule(&self) -> BTreeMap<Wanted, Timestamp> {
        lock(&self.slots)
            .iter()
            .filter(|(_, slot)| slot.is_wanted)
            .map(|(key, slot)| (key.clone(), slot.due().min(slot.next_advice.unwrap_or(Timestamp::MAX))))
            .collect()
    }

    /// To be held while obtaining it, so that nobody orders it twice.
    pub async fn turn(&self, wanted: &Wanted) -> tokio::sync::OwnedMutexGuard<()> {
        self.with(wanted, |slot| slot.obtaining.clone()).lock_owned().await
    }

    /// Keeps a new key and chain, or else the failure, and sets when to try next.
    pub fn record(&self, wanted: &Wanted, obtained: Result<String>, now: Timestamp) -> Result<()> {
        let (path, is_by_acme) = (self.path(wanted), matches!(wanted, Wanted::Acme(_)));
        let embargo =
            obtained.as_ref().err().and_then(|error| Some(error.downcast_ref::<RateLimited>()?.until));
        // Unsaved, it only costs one more refusal after a restart.
        match embargo {
            Some(until) => {
                drop(files::write_atomically(&self.embargo_path(wanted), until.to_string(), files::PRIVATE))
            }
            None => drop(fs::remove_file(self.embargo_path(wanted))),
        }
        let stored = obtained.and_then(|pem| {
            let pem = if is_by_acme { self.heading() + &pem } else { pem };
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
            slot.embargo = embargo;
            if stored.is_ok() && is_by_acme {
                (slot.is_foreign, slot.advised) = (false, None);
                slot.postpone_advice(now, None);
            }
            slot.not_before = now.checked_add(slot.pause(wanted)).ok();
        });
        stored.map(drop)
    }

    pub fn offer_challenge(&self, token: &str, answer: &str) -> Challenge<'_> {
        lock(&self.challenges).insert(token.to_owned(), answer.to_owned());
        Challenge(self, token.to_owned())
    }

    pub fn keep_shared_challenge(&self, AcmeChallenge { hostname, token, answer }: AcmeChallenge) {
        let mut shared = lock(&self.shared_challenges);
        if shared.len() < MOST_SHARED {
            shared.insert(format!("{hostname}/{token}"), (answer, Instant::now()));
        }
    }

    pub fn challenges(&self) -> BTreeMap<String, String> {
        let mut shared = lock(&self.shared_challenges);
        shared.retain(|_, (_, since)| since.elapsed() < SHARED_FOR);
        shared
            .iter()
            .map(|(key, (answer, _))| (key.clone(), answer.clone()))
            .chain(lock(&self.challenges).clone())
            .collect()
    }
}
