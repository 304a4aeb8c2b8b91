//! A master among several: it holds a lease, keeps its copy of the state, and follows or leads.

mod front;
mod repositories;

use std::{convert::Infallible, pin::Pin, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, ensure};
use front::{Front, Role};
use mcp_chassis::{daemon, listeners::OwnAddresses, metrics, serve::Port, token::Epoch};
use mcp_proto::{heap, internal::Presence};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    access::identity,
    api, leader,
    seat::Seat,
    state::Master,
    store::{
        Retention,
        etcd::{self, Discord, Etcd, Lease, Replica, Term, layout::Control},
        keys, revoked,
        sqlite::Sqlite,
        vault::Vault,
    },
};

/// A watch may end unnoticed, and only a read shows that there is a quorum.
const LOOK_EVERY: Duration = Duration::from_millis(500);
const AGAIN_AFTER: Duration = Duration::from_millis(200);
/// For a master that has resigned, so that another wins.
const ABSTENTION: Duration = Duration::from_secs(10);

/// A new master is given secrets.key, which opens the rest.
pub async fn fetch_keys(etcd: &Etcd, folder: &std::path::Path) -> Result<()> {
    if !keys::awaits_the_rest(folder) {
        return Ok(());
    }
    let (vault, mut said) = (Vault::open(folder)?, String::new());
    loop {
        let why = match etcd.control().await.map(|control| control.origin) {
            Ok(Some(origin)) => {
                return keys::install(folder, keys::unseal(&vault, &origin.keys).ok_or(Discord::OtherFleet)?);
            }
            Ok(None) => "etcd has no state yet; start the master that has it".into(),
            Err(error) => format!("{error:#}"),
        };
        if std::mem::replace(&mut said, why) != said {
            warn!(why = said, "waiting for the fleet's keys");
        }
        sleep(AGAIN_AFTER).await;
    }
}

struct Candidate {
    seat: Seat,
    replica: Replica,
    front: Front,
    abstains_until: Instant,
}

pub async fn serve(seat: Seat, stop: Pin<&mut dyn Future<Output = ()>>) -> Result<()> {
    let (config, authority) = (seat.config.clone(), seat.authority.clone());
    ensure!(
        !seat.presence.address.is_empty(),
        "a master on etcd needs [master] addresses, where the others reach it"
    );
    let database = Arc::new(Sqlite::open(&config.database.path, Retention::of(&config))?);
    let (replica, front) = (Replica::new(database, config.keys_folder()).await?, Front::new(&seat)?);
    if !config.server.tls_cert.exists() {
        identity::certify_self(&config, &authority)?;
    }
    identity::renew_own(&config, &authority);
    let port = Port::open(&config.server)?;
    let own = OwnAddresses { named: config.addresses(), found: None };
    let mut candidate = Candidate { seat, replica, front: front.clone(), abstains_until: Instant::now() };
    tokio::select! {
        never = daemon::announce_ready(port.listening()) => match never {},
        outcome = port.serve(front, own) => outcome,
        never = heap::keep_trimmed() => match never {},
        never = identity::keep_own(&config, &authority) => match never {},
        outcome = candidate.run(stop) => outcome,
    }
}

/// For callers, who may have no token, so it names nothing.
fn why_stranded(error: &anyhow::Error) -> &'static str {
    match error.downcast_ref() {
        Some(etcd::Error::NoQuorum(_)) => "it is cut off from most of the masters, so there is no quorum",
        Some(etcd::Error::Unreachable(_)) => "it can't reach etcd, so it knows of no quorum",
        Some(etcd::Error::Refused(_)) | None => "its log says why",
    }
}

impl Candidate {
    /// One lease after another.
    async fn run(&mut self, mut stop: Pin<&mut dyn Future<Output = ()>>) -> Result<()> {
        let mut said = String::new();
        loop {
            // The certificates of a cluster that exists may have been renewed.
            let etcd = Etcd::of(&self.seat.config)?.ok_or_else(|| anyhow!("this master has left etcd"))?;
            let mut held = None;
            let session = async {
                let lease = held.insert(Arc::new(Lease::grant(&etcd).await?));
                said.clear();
                tokio::select! {
                    biased;
                    lost = lease.keep() => Err(lost),
                    ended = self.take_part(&etcd, lease) => ended,
                }
            };
            let ended = tokio::select! {
                Err(error) = session => Some(error),
                () = &mut stop => None,
            };
            self.front.take_up(Role::Waiting(ended.as_ref().map_or("it is stopping", why_stranded)));
            if let Some(lease) = held {
                lease.give_up().await;
            }
            let Some(error) = ended else { return Ok(()) };
            if error.is::<Discord>() {
                return Err(error);
            }
            if std::mem::replace(&mut said, format!("{error:#}")) != said {
                warn!(why = said, "neither leading nor following");
            }
            sleep(AGAIN_AFTER).await;
        }
    }

    async fn take_part(&mut self, etcd: &Etcd, lease: &Arc<Lease>) -> Result<Infallible> {
        let (changed, config) = (Notify::new(), self.seat.config.clone());
        let scrape = || async {
            let mut page = metrics::Page::new("mcp_master");
            page.gauge("leading", api::metrics::LEADING).add(&[], 0);
            page.add_own_expiry(&config.server);
            Ok(page)
        };
        let control = tokio::select! {
            never = etcd.watch(|| changed.notify_one()) => match never {},
            never = metrics::serve(&config.metrics, scrape) => match never {},
            elected = self.follow(etcd, lease, &changed) => elected?,
        };
        self.lead(etcd, lease, control).await
    }

    /// Returns once this master has been elected, and has every commit.
    async fn follow(&self, etcd: &Etcd, lease: &Lease, changed: &Notify) -> Result<Control> {
        let mut announced = None;
        loop {
            let control = match self.replica.look(etcd).await {
                // The lease ends if that lasts.
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(etcd::Error::NoQuorum(_) | etcd::Error::Unreachable(_))
                    ) =>
                {
                    sleep(AGAIN_AFTER / 4).await;
                    continue;
                }
                looked => looked?,
            };
            let is_elected = control.leader.as_ref().is_some_and(|leader| leader.lease == lease.id);
            self.front.take_up(match control.leader.as_ref().filter(|_| !is_elected) {
                Some(leader) => Role::Following(leader.presence.address.parse()?, epoch_of(&control)),
                None => Role::Waiting("the masters are choosing one"),
            });
            let caught_up = self.catch_up(etcd, &control).await;
            if is_elected {
                return caught_up.map(|()| control);
            }
            let problem = caught_up.err().map(|error| format!("{error:#}")).unwrap_or_default();
            let presence = Presence { problem, ..self.seat.presence.clone() };
            if let Some(other) = control.masters.get(presence.name.as_str()) {
                let address = &other.presence.address;
                ensure!(
                    *address == presence.address,
                    "the master at {address} has this one's name; set [master] name"
                );
            }
            if announced.as_ref() != Some(&presence) && etcd.announce(&presence, lease).await.is_ok() {
                announced = Some(presence.clone());
            }
            if control.leader.is_none()
                && presence.problem.is_empty()
                && self.abstains_until <= Instant::now()
                && etcd.campaign(&control, &presence, lease).await.is_ok()
            {
                continue;
            }
            let _ = timeout(LOOK_EVERY, changed.notified()).await;
        }
    }

    async fn catch_up(&self, etcd: &Etcd, control: &Control) -> Result<()> {
        if self.replica.catch_up(etcd, control).await? {
            let identities = self.replica.database.identities().await?;
            revoked::keep_copy(self.seat.config.keys_folder(), identities).await;
        }
        Ok(())
    }

    async fn lead(&mut self, etcd: &Etcd, lease: &Arc<Lease>, control: Control) -> Result<Infallible> {
        let (epoch, database) = (epoch_of(&control), self.replica.database.clone());
        let term = Arc::new(Term { etcd: etcd.clone(), epoch, lease: lease.clone(), database });
        let master = Master::open(&self.seat, term.clone(), Some(term)).await?;
        let _over = master.superseded.clone().drop_guard();
        let present = control.masters.into_iter().map(|(name, it)| (name, (it.presence, it.since)));
        master.observe(|fleet| fleet.change_masters().present = present.collect());
        self.front.take_up(Role::Leading(master.clone(), api::service(&master).await?));
        info!(term = epoch.term, "leading");
        tokio::select! {
            biased;
            () = master.superseded.cancelled() => {}
            never = leader::lead(&master) => match never {},
            never = api::metrics::keep(&master) => match never {},
        }
        if master.has_resigned() {
            self.abstains_until = Instant::now() + ABSTENTION;
        }
        Err(anyhow!("its term has ended"))
    }
}

fn epoch_of(control: &Control) -> Epoch {
    Epoch {
        lineage: control.origin.as_ref().map_or(0, |origin| origin.lineage),
        term: control.leader.as_ref().map_or(0, |leader| leader.since.unsigned_abs()),
    }
}
