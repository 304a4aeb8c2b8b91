//! A master's lease, on which its presence and its lead both hang.

use std::{sync::Mutex, time::Duration};

use anyhow::{Result, anyhow};
use futures_util::{StreamExt, stream::FuturesUnordered};
use mcp_chassis::database::lock;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use super::{Error, Etcd};

/// The least that etcd grants with its default timers.
const LIFE: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_millis(400);

pub struct Lease {
    etcd: Etcd,
    pub id: i64,
    life: Duration,
    /// Counted from when a renewal was sent, so it comes before etcd's own.
    expiry: Mutex<Instant>,
}

impl Lease {
    pub async fn grant(etcd: &Etcd) -> Result<Self> {
        let (asked, granted) = (Instant::now(), etcd.client.grant_lease(LIFE).await?);
        let life = Duration::from_secs(granted.seconds.unsigned_abs());
        Ok(Self { etcd: etcd.clone(), id: granted.id, life, expiry: Mutex::new(asked + life) })
    }

    /// It needs no task to have run, so it is right at once in a process that was frozen.
    pub fn is_held(&self) -> bool {
        Instant::now() < *lock(&self.expiry)
    }

    /// Renews it, and ends with why it was lost. A renewal that hangs holds up no later one.
    pub async fn keep(&self) -> anyhow::Error {
        let (mut ticks, mut renewals) = (interval(RENEW_EVERY), FuturesUnordered::new());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut failure = Error::NoQuorum("the lease was not renewed in time".into());
        loop {
            let expiry = *lock(&self.expiry);
            tokio::select! {
                biased;
                () = sleep_until(expiry) => return failure.into(),
                Some((sent, renewed)) = renewals.next() => match renewed {
                    Ok(true) => *lock(&self.expiry) = expiry.max(sent + self.life),
                    Ok(false) => return anyhow!("its lease has expired"),
                    Err(error) => failure = error,
                },
                _ = ticks.tick() => {
                    if !renewals.is_empty() {
                        self.etcd.client.try_next_endpoint();
                    }
                    renewals.push(async { (Instant::now(), self.etcd.client.renew_lease(self.id).await) });
                }
            }
        }
    }

    /// So that the next leader need not wait for it to expire.
    pub async fn give_up(&self) {
        *lock(&self.expiry) = Instant::now();
        let _ = self.etcd.client.revoke_lease(self.id).await;
    }
}
