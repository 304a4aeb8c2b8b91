//! Finding the leader among several masters. Each passes calls on to it, so any that answers one will do.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use anyhow::anyhow;
use futures_util::{StreamExt, stream::FuturesUnordered};
use rustls::RootCertStore;
use tokio::time::{Instant, sleep};
use tonic::{Status, metadata::MetadataMap};

use super::{
    dial::{self, Address, Bearer, Connection, Peer},
    ssh::Tunnel,
};
use crate::{BadValue, names::NodeName};

/// On each answer of a fleet that has, or has had, several masters.
pub const HEADER: &str = "mcp-masters";
const ELECTING: &str = "mcp-electing";

/// Twice what an election takes.
pub const ELECTION_PATIENCE: Duration = Duration::from_secs(8);
const HEAD_START: Duration = Duration::from_millis(100);
const HEAD_START_OVER_SSH: Duration = Duration::from_secs(1);

/// The leader first.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Masters(pub Vec<(NodeName, Address)>);

impl fmt::Display for Masters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &Vec::from_iter(self.0.iter().map(|(name, address)| format!("{name}={address}"))).join(" "),
        )
    }
}

impl FromStr for Masters {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let master = |word: &str| {
            let (name, address) = word.split_once('=').unwrap_or((word, ""));
            Ok((name.parse()?, address.parse()?))
        };
        text.split_whitespace().map(master).collect::<Result<_, _>>().map(Self)
    }
}

crate::serde_as_text!(Masters);

/// For a call that found no leader, when there may soon be one.
pub fn electing(why: impl Into<String>) -> Status {
    let mut status = Status::unavailable(why);
    status.metadata_mut().insert(ELECTING, tonic::metadata::MetadataValue::from_static("true"));
    status
}

struct Failure {
    why: String,
    is_answer: bool,
}

impl Masters {
    pub fn in_answer(metadata: &MetadataMap) -> Self {
        metadata.get(HEADER).and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or_default()
    }

    /// With no master known, the `configured` addresses are tried in turn. Otherwise all race.
    pub async fn dial(
        &self,
        configured: Vec<Address>,
        roots: Arc<RootCertStore>,
        tunnel: impl Fn(Option<&NodeName>) -> Option<Tunnel>,
        bearer: Bearer,
    ) -> anyhow::Result<(Connection, Address)> {
        if self.0.is_empty() {
            return Peer::master(configured, roots).through(tunnel(None)).dial(bearer).await;
        }
        let unnamed = configured.iter().filter(|address| self.0.iter().all(|(_, it)| it != *address));
        let named = self.0.iter().map(|(name, address)| (Some(name), address));
        let mut ways = Vec::from_iter(named.chain(unnamed.map(|address| (None, address))));
        let mut head_start = HEAD_START;
        if tunnel(None).is_some() {
            // The operator's usual machine is the one that may ask for a password.
            ways.sort_by_key(|(_, address)| configured.first() != Some(address));
            head_start = HEAD_START_OVER_SSH;
        }
        let deadline = Instant::now() + ELECTION_PATIENCE;
        let mut racers =
            FuturesUnordered::from_iter(ways.into_iter().zip(0..).map(|((name, address), place)| {
                let tunnel = tunnel(name).map(|it| if place == 0 { it } else { it.unattended() });
                let peer = Peer::master(vec![address.clone()], roots.clone()).through(tunnel).among_several();
                let bearer = bearer.clone();
                async move {
                    sleep(head_start * place).await;
                    let label = name.map_or(address.to_string(), ToString::to_string);
                    let reached = reach(&peer, bearer, deadline).await;
                    reached.map_err(|failure| Failure { why: format!("{label}: {}", failure.why), ..failure })
                }
            }));
        let mut failures = Vec::new();
        while let Some(outcome) = racers.next().await {
            match outcome {
                Ok(reached) => return Ok(reached),
                Err(failure) => failures.push(failure),
            }
        }
        failures.sort_by_key(|failure| !failure.is_answer);
        Err(anyhow!(Vec::from_iter(failures.into_iter().map(|it| it.why)).join("; ")))
    }
}

async fn reach(peer: &Peer, bearer: Bearer, deadline: Instant) -> Result<(Connection, Address), Failure> {
    let dialled = peer.dial(bearer).await;
    let (connection, address) =
        dialled.map_err(|error| Failure { why: format!("{error:#}"), is_answer: false })?;
    loop {
        match dial::probe(connection.clone()).await {
            Ok(()) => return Ok((connection, address)),
            Err(status) if status.metadata().contains_key(ELECTING) && Instant::now() < deadline => {
                sleep(HEAD_START).await;
            }
            Err(status) => {
                let is_answer = std::error::Error::source(&status).is_none();
                return Err(Failure { why: dial::describe(&status), is_answer });
            }
        }
    }
}
