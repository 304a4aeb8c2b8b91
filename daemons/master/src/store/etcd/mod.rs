//! The store on etcd.
//!
//! etcd holds the rows of the master's database, and each master keeps a copy in its own SQLite, which answers reads. A
//! commit is one entry of a log, so any number of rows change at once. The leader later folds old entries into the rows.

mod client;
pub mod layout;
mod lease;
pub mod member;
mod replica;
mod term;

#[allow(clippy::all, clippy::allow_attributes_without_reason, reason = "generated")]
mod wire {
    tonic::include_proto!("etcdserverpb");
}

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use client::Client;
pub use client::Error;
use layout::{Control, LEADER};
pub use lease::Lease;
use mcp_proto::{files, internal::Presence};
use member::Member;
use prost::Message;
pub use replica::{Discord, Replica};
pub use term::Term;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};
pub use wire::Member as EtcdMember;
use wire::{Compare, Op, Span};

use crate::config::{MasterConfig, StoreSection};

const WATCH_AGAIN: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Etcd {
    pub client: Client,
    /// It ends in a slash.
    prefix: String,
    /// Its members are the masters' own.
    pub is_own: bool,
}

impl Etcd {
    /// `None`: the master is on SQLite.
    pub fn of(config: &MasterConfig) -> Result<Option<Self>> {
        let prefix = format!("{}/", config.store.prefix.trim_end_matches('/'));
        let (client, is_own) = match Member::load(config)? {
            Some(member) => (Client::new(&[member.client_url()], Some(member.client_tls(config)?))?, true),
            None if config.store.etcd.is_empty() => return Ok(None),
            None => (outside_client(&config.store)?, false),
        };
        Ok(Some(Self { client, prefix, is_own }))
    }

    /// Calls `changed` whenever [`Self::control`] may have changed.
    pub async fn watch(&self, changed: impl Fn()) -> Infallible {
        loop {
            let _ = self.client.watch(Span::below(&self.control_key("")), &changed).await;
            tokio::time::sleep(WATCH_AGAIN).await;
        }
    }

    pub async fn announce(&self, presence: &Presence, lease: &Lease) -> Result<()> {
        let put = Op::leased(self.presence_key(&presence.name), presence.encode_to_vec(), lease.id);
        Ok(self.client.txn(&[], &[put]).await.map(drop)?)
    }

    /// The next [`Self::control`] shows who has won.
    pub async fn campaign(&self, seen: &Control, presence: &Presence, lease: &Lease) -> Result<()> {
        let conditions = [
            Compare::created_at(self.control_key(LEADER), 0),
            Compare::changed_at(self.control_key(layout::ORIGIN), seen.origin_revision),
        ];
        let put = Op::leased(self.control_key(LEADER), presence.encode_to_vec(), lease.id);
        Ok(self.client.txn(&conditions, &[put]).await.map(drop)?)
    }
}

fn outside_client(section: &StoreSection) -> Result<Client> {
    let mut tls = None;
    if let Some(file) = &section.ca_cert {
        let mut config =
            ClientTlsConfig::new().ca_certificate(Certificate::from_pem(files::read_text(file)?));
        if let Some((chain, key)) = section.tls_cert.as_ref().zip(section.tls_key.as_ref()) {
            config = config.identity(Identity::from_pem(files::read_text(chain)?, files::read_text(key)?));
        }
        tls = Some(config);
    }
    Client::new(&Vec::from_iter(section.etcd.iter().map(ToString::to_string)), tls)
}
