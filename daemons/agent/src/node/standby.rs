//! Paging when the master is silent. The master ranks a few agents for this, and the first that lives does it.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use futures_util::future::join_all;
use jiff::Timestamp;
use mcp_chassis::{database::lock, paging};
use mcp_proto::{
    dial::{self, Bearer, Peer},
    duration::Period,
    store::{Page, Standby, StandbyPeer},
    tls,
    v1::Alert,
};
use prost::Message;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::{host::Host, master};

const NAME: &str = "master";
const LOOK_EVERY: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Watchdog {
    host: Arc<Host>,
    orders: Mutex<Standby>,
    last_heard: Mutex<Instant>,
}

impl Watchdog {
    pub async fn open(host: Arc<Host>) -> Result<Self> {
        let orders = host.store.all::<Standby>().await?.remove(NAME).unwrap_or_default();
        Ok(Self { host, orders: orders.into(), last_heard: Instant::now().into() })
    }

    /// The master has answered a heartbeat with these orders, or none.
    pub async fn heard(&self, encoded: &[u8]) -> Result<()> {
        *lock(&self.last_heard) = Instant::now();
        let orders = Standby::decode(encoded)?;
        if std::mem::replace(&mut *lock(&self.orders), orders.clone()) != orders {
            self.host.store.put(NAME, &orders).await?;
        }
        Ok(())
    }

    /// A refusal is an answer too, as a node that was removed gets.
    async fn master_answers(&self) -> bool {
        let ask = async {
            let connection = master::connect(&self.host.config).await.ok()?;
            dial::probe(connection).await.ok()
        };
        matches!(timeout(PATIENCE * 2, ask).await, Ok(Some(())))
    }

    /// A handshake shows that, and needs no credential.
    async fn peer_answers(&self, StandbyPeer { node, addresses }: &StandbyPeer) -> bool {
        let dial = async {
            let addresses = addresses.iter().map(|address| address.parse()).collect::<Result<_, _>>()?;
            let roots = tls::roots(self.host.config.master.ca_cert.as_deref())?.into();
            Peer::node(&node.parse()?, addresses, roots, Default::default())
                .dial(Bearer::of("none".into()))
                .await
        };
        dial.await.is_ok()
    }

    /// The page that is due, given the one that has been sent.
    async fn due(&self, orders: &Standby, sent: Option<&Page>) -> Option<Page> {
        let (after, heard) = (Duration::from_secs(orders.after_seconds.into()), *lock(&self.last_heard));
        if let Some(sent) = sent {
            return self.master_answers().await.then(|| Page { resolved: true, ..sent.clone() });
        }
        let now = Timestamp::now();
        if heard.elapsed() < after || now.as_second() < orders.silenced_until {
            return None;
        }
        if self.master_answers().await {
            *lock(&self.last_heard) = Instant::now();
            return None;
        }
        // One that is ahead and was alive all this while has paged, so its later death must not page again.
        if join_all(orders.ahead.iter().map(|peer| self.peer_answers(peer))).await.contains(&true) {
            if heard.elapsed() > after * 2 + PATIENCE * 4 {
                lock(&self.orders).webhook = None;
            }
            return None;
        }
        let (node, silence) = (self.host.owner.node.to_string(), heard.elapsed());
        let text = format!("the master has not answered {node} for {}", Period::seconds(silence.as_secs()));
        let since = format!("{:.3}", now.checked_sub(silence).unwrap_or(now));
        Some(Page { alert: Some(Alert { text, since, node, ..Alert::master_down() }), ..Page::default() })
    }

    pub async fn keep(&self) -> Infallible {
        let mut sent = self.host.store.all::<Page>().await.ok().and_then(|mut pages| pages.remove(NAME));
        loop {
            sleep(LOOK_EVERY).await;
            let orders = lock(&self.orders).clone();
            let Some(webhook) = &orders.webhook else { continue };
            let Some(page) = self.due(&orders, sent.as_ref()).await else { continue };
            for failures in 1.. {
                let Err(failure) = paging::post(webhook, &page).await else { break };
                warn!(why = failure.why, "cannot deliver a page; will keep trying");
                sleep(failure.pause(failures)).await;
                if lock(&self.orders).webhook != orders.webhook || failure.is_refused && failures > 3 {
                    break;
                }
            }
            sent = Some(page).filter(|page| !page.resolved);
            if let Err(error) = self.host.store.write([(NAME.to_owned(), sent.as_ref())]).await {
                warn!(error = format!("{error:#}"), "cannot store that a page was sent");
            }
        }
    }
}
