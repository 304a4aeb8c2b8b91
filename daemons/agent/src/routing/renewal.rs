//! Obtaining certificates: at once for a deploy, and in the background when they are due.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use mcp_chassis::{clock::sleep_unless_stepped, tls_key};
use mcp_proto::{
    internal::{IssueCertificateRequest, authority_client::AuthorityClient},
    names::{Hostname, or_empty},
};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use tokio::time::timeout;
use tracing::{info, warn};

use super::{Router, certificates::Wanted};
use crate::master;

const ATTEMPT_LIMIT: Duration = Duration::from_secs(90);
const ADVICE_LIMIT: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 8;
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

impl Router {
    pub(super) async fn keep_certificates(&self) -> Infallible {
        let (mut attempts, mut busy) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            let mut pause = LONGEST_SLEEP;
            for (wanted, due) in self.certificates.schedule() {
                match Duration::try_from(due.duration_since(Timestamp::now())) {
                    Ok(wait) => pause = pause.min(wait),
                    Err(_) if busy.len() < AT_ONCE && busy.insert(wanted.clone()) => {
                        attempts.push(self.renew(wanted))
                    }
                    Err(_) => {}
                }
            }
            tokio::select! {
                Some(done) = attempts.next() => drop(busy.remove(&done)),
                () = self.certificates.news.notified() => {}
                () = sleep_unless_stepped(pause) => {}
            }
        }
    }

    async fn renew(&self, wanted: Wanted) -> Wanted {
        let turn = self.certificates.turn(&wanted).await;
        self.ask_advice(&wanted).await;
        // A deploy may have got it while this waited for its turn.
        if self.certificates.with(&wanted, |slot| slot.is_wanted && slot.due() <= Timestamp::now()) {
            let _ = self.obtain(&wanted).await;
        }
        drop(turn);
        self.apply().await;
        wanted
    }

    /// This is how an authority that must revoke a certificate has it renewed first. Many give no advice.
    async fn ask_advice(&self, wanted: &Wanted) {
        let is_due =
            self.certificates.with(wanted, |slot| slot.next_advice.is_some_and(|at| at <= Timestamp::now()));
        let (Wanted::Acme(hostname), true) = (wanted, is_due) else { return };
        let advice = timeout(ADVICE_LIMIT, self.renewal_advice(hostname)).await.ok().and_then(Result::ok);
        self.certificates.with(wanted, |slot| {
            slot.advised = advice.map(|(moment, _)| moment).or(slot.advised);
            slot.postpone_advice(Timestamp::now(), advice.map(|(_, again)| again));
        });
    }

    pub(super) async fn obtain_if_missing(&self, wanted: &Wanted) -> Result<()> {
        let _turn = self.certificates.turn(wanted).await;
        let now = Timestamp::now();
        match self.certificates.with(wanted, |slot| slot.failure.clone().filter(|_| slot.embargo > Some(now)))
        {
            _ if self.certificates.is_valid(wanted, now) => Ok(()),
            Some(refusal) => bail!(refusal),
            None => self.obtain(wanted).await,
        }
    }

    async fn obtain(&self, wanted: &Wanted) -> Result<()> {
        let attempt = async {
            let key = tls_key::generate()?;
            let chain = match wanted {
                Wanted::Acme(hostname) => {
                    self.order_by_acme(hostname, &signing_request(&key, [hostname])?).await?
                }
                Wanted::BuiltIn(hostname) => self.ask_master(&key, &[hostname]).await?,
                Wanted::EdgeIdentity => self.ask_master(&key, &[]).await?,
                Wanted::Component(_, _, names) => self.ask_master(&key, &Vec::from_iter(names)).await?,
            };
            Ok(key.serialize_pem() + &chain)
        };
        let delay = self.host.config.acme().and_then(|acme| Some(acme.dns?.delay())).unwrap_or_default();
        let obtained = timeout(ATTEMPT_LIMIT.saturating_add(delay), attempt)
            .await
            .context("the authority does not answer")
            .flatten();
        let recorded = self.certificates.record(wanted, obtained, Timestamp::now());
        match &recorded {
            Ok(()) => info!("got {wanted}"),
            Err(error) => warn!("{error:#}"),
        }
        recorded
    }

    async fn ask_master(&self, key: &KeyPair, names: &[&Hostname]) -> Result<String> {
        let config = &self.host.config;
        ensure!(
            config.master.address.is_some(),
            "this agent has none; put the certificate in [edge] cert_dir"
        );
        let request = IssueCertificateRequest {
            hostname: or_empty(names.first()),
            more_hostnames: names.iter().skip(1).map(ToString::to_string).collect(),
            signing_request: signing_request(key, names.iter().copied())?,
        };
        let mut authority = AuthorityClient::new(master::connect(config).await?);
        Ok(master::call(authority.issue_certificate(request)).await?.chain_pem)
    }
}

fn signing_request<'a>(key: &KeyPair, names: impl IntoIterator<Item = &'a Hostname>) -> Result<Vec<u8>> {
    let mut parameters = CertificateParams::new(Vec::from_iter(names.into_iter().map(ToString::to_string)))?;
    parameters.distinguished_name = DistinguishedName::new();
    Ok(parameters.serialize_request(key)?.der().to_vec())
}
