//! Certificates from an ACME authority, proved by HTTP-01 on the edge's plain listener or by DNS-01.

mod client;
mod dns;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
pub use client::RateLimited;
use client::{Client, explain, is_rate_limit};
use dns::{Proof, Updater};
use instant_acme::{
    Account, AuthorizationStatus, CertificateIdentifier, ChallengeType, Error, ExternalAccountKey,
    Identifier, NewAccount, NewOrder, Order, OrderStatus, RetryPolicy,
};
use jiff::Timestamp;
use mcp_chassis::database::lock;
use mcp_proto::{
    files,
    internal::{AcmeChallenge, authority_client::AuthorityClient},
    names::Hostname,
    publication::Publication,
    spec,
};

use super::{Router, certificates::Wanted};
use crate::{config::Acme, master};

const POLLING: RetryPolicy = RetryPolicy::new()
    .initial_delay(Duration::from_millis(100))
    .backoff(1.5)
    .timeout(Duration::from_secs(40));

impl Acme<'_> {
    /// Tells its accounts and certificates from another authority's.
    pub fn digest(&self) -> String {
        spec::digest(self.directory.to_string().as_bytes())
    }

    fn external_account(&self) -> Result<Option<ExternalAccountKey>> {
        let (kid, path) = match (self.eab_kid, self.eab_key_path) {
            (Some(kid), Some(path)) => (kid, path),
            (None, None) => return Ok(None),
            _ => bail!("[acme] needs both `eab_kid` and `eab_key_path`, or neither"),
        };
        let key = BASE64_URL_SAFE_NO_PAD.decode(files::read_text(path)?.trim().trim_end_matches('=')).ok();
        let key = key.with_context(|| {
            format!("{} must hold only the HMAC key, in base64url as the authority gives it", path.display())
        })?;
        Ok(Some(ExternalAccountKey::new(kid.into(), &key)))
    }

    /// So that a mistake shows when the agent starts, and not at a renewal.
    pub fn check(&self) -> Result<()> {
        self.external_account()?;
        self.dns.map(Updater::of).transpose().map(drop)
    }
}

impl Router {
    fn acme(&self) -> Result<Acme<'_>> {
        self.host.config.acme().context("no ACME directory is configured")
    }

    /// One for each authority, made on first use, which accepts that authority's terms of service.
    async fn account(&self, renew: bool) -> Result<Account> {
        let (acme, _one_at_a_time) = (self.acme()?, self.acme_account.lock().await);
        let file = self.certificates.folder.join(format!("acme-account-{}.json", acme.digest()));
        let builder = Account::builder_with_http(Client::trusting(acme.ca_cert)?);
        if file.exists() && !renew {
            let credentials = serde_json::from_str(&files::read_text(&file)?)
                .with_context(|| format!("{} is damaged", file.display()))?;
            return builder.from_credentials(credentials).await.map_err(explain);
        }
        let contact = acme.email.map(|email| format!("mailto:{email}"));
        let contact = Vec::from_iter(contact.as_deref());
        let request =
            NewAccount { contact: &contact, terms_of_service_agreed: true, only_return_existing: false };
        let (account, credentials) = match builder
            .create(&request, acme.directory.to_string(), acme.external_account()?.as_ref())
            .await
        {
            Err(error) if is_problem(&error, "externalAccountRequired") => {
                bail!("the authority wants an account of its own; set [acme] eab_kid and eab_key_path")
            }
            created => created.map_err(explain)?,
        };
        files::create_private_dir(&self.certificates.folder)?;
        files::write_atomically(&file, serde_json::to_vec(&credentials)?, files::PRIVATE)?;
        Ok(account)
    }

    fn held_identifier(&self, hostname: &Hostname) -> Option<CertificateIdentifier<'static>> {
        let leaf = self.certificates.leaf(&Wanted::Acme(hostname.clone()))?;
        CertificateIdentifier::try_from(&leaf).ok().map(CertificateIdentifier::into_owned)
    }

    /// By ARI: a moment in the window in which the authority wants it renewed, and when to ask again.
    pub(super) async fn renewal_advice(&self, hostname: &Hostname) -> Result<(Timestamp, Duration)> {
        let held = self.held_identifier(hostname).context("there is no certificate")?;
        let (info, again) = self.account(false).await?.renewal_info(&held).await.map_err(explain)?;
        let [start, end] =
            [info.suggested_window.start, info.suggested_window.end].map(|it| it.unix_timestamp());
        Ok((Timestamp::from_second(fastrand::i64(start..=end.max(start)))?, again))
    }

    async fn new_order(&self, hostname: &Hostname) -> Result<Order> {
        let (account, identifiers) = (self.account(false).await?, [Identifier::Dns(hostname.to_string())]);
        let request = NewOrder::new(&identifiers);
        // An order that names what it replaces is spared the rate limits, where the authority knows that one.
        if let Some(held) = self.held_identifier(hostname) {
            match account.new_order(&NewOrder::new(&identifiers).replaces(held)).await {
                Err(error) if !is_rate_limit(&error) => {}
                ordered => return ordered.map_err(explain),
            }
        }
        match account.new_order(&request).await {
            // The authority has been reinstalled.
            Err(error) if is_problem(&error, "accountDoesNotExist") => {
                self.account(true).await?.new_order(&request).await.map_err(explain)
            }
            ordered => ordered.map_err(explain),
        }
    }

    /// The authority may ask any address of the name.
    async fn share_challenge(&self, hostname: &Hostname, token: &str, answer: &str) -> Result<()> {
        let has_others = |publication: &Publication| publication.content.edges_of(hostname).len() > 1;
        if self.stored.lock().await.publications.values().any(has_others) {
            let challenge =
                AcmeChallenge { hostname: hostname.to_string(), token: token.into(), answer: answer.into() };
            let sharing = async {
                let mut authority = AuthorityClient::new(master::connect(&self.host.config).await?);
                anyhow::Ok(master::call(authority.share_challenge(challenge)).await?)
            };
            sharing.await.context("cannot tell the name's other edges of the challenge")?;
        }
        Ok(())
    }

    pub fn answer_for_another_edge(&self, challenge: AcmeChallenge) {
        self.certificates.keep_shared_challenge(challenge);
    }

    /// Returns the full chain, as PEM.
    pub(super) async fn order_by_acme(&self, hostname: &Hostname, signing_request: &[u8]) -> Result<String> {
        let by_dns = self.acme()?.dns.zip(self.host.config.acme_zone(hostname));
        let mut order = self.new_order(hostname).await?;
        let (mut offered, mut proofs) = (Vec::new(), Vec::new());
        let mut authorizations = order.authorizations();
        while let Some(authorization) = authorizations.next().await {
            let mut authorization = authorization.map_err(explain)?;
            if authorization.status == AuthorizationStatus::Valid {
                continue;
            }
            let (kind, name) = if by_dns.is_some() {
                (ChallengeType::Dns01, "DNS-01")
            } else {
                (ChallengeType::Http01, "HTTP-01")
            };
            let mut challenge =
                authorization.challenge(kind).with_context(|| format!("the authority offers no {name}"))?;
            let answer = challenge.key_authorization();
            if let Some((dns, zone)) = by_dns {
                proofs.push(Proof::present(Updater::of(dns)?, zone, hostname, answer.dns_value()).await?);
                tokio::time::sleep(dns.delay()).await;
            } else {
                offered.push(self.certificates.offer_challenge(&challenge.token, answer.as_str()));
                self.apply().await;
                let trouble = lock(&self.shown)
                    .status
                    .as_ref()
                    .map_or_else(Clone::clone, |status| status.plain_error.clone());
                ensure!(trouble.is_empty(), "the challenge can't be served ([edge] plain_listen): {trouble}");
                self.share_challenge(hostname, &challenge.token, answer.as_str()).await?;
            }
            challenge.set_ready().await.map_err(explain)?;
        }

        let failure = match order.poll_ready(&POLLING).await {
            Ok(OrderStatus::Ready) => {
                order.finalize_csr(signing_request).await.map_err(explain)?;
                return order.poll_certificate(&POLLING).await.map_err(explain);
            }
            Err(error) if is_rate_limit(&error) => return Err(explain(error)),
            other => other.err().map(|error| explain(error).to_string()),
        };
        let said = refusal(&mut order).await.or(failure).unwrap_or_default();
        match by_dns {
            Some(_) => bail!(
                "the authority did not find the proof in DNS; check [acme.dns], or raise its `delay`: {said}"
            ),
            None => bail!(
                "the authority could not confirm the name, which must lead to port 80 of this edge: {said}"
            ),
        }
    }
}

fn is_problem(error: &Error, kind: &str) -> bool {
    matches!(error, Error::Api(problem) if problem.r#type.as_deref().and_then(|it| it.rsplit(':').next()) == Some(kind))
}

async fn refusal(order: &mut Order) -> Option<String> {
    let mut authorizations = order.authorizations();
    let mut authorization = authorizations.next().await?.ok()?;
    authorization
        .refresh()
        .await
        .ok()?
        .challenges
        .iter()
        .find_map(|challenge| challenge.error.as_ref()?.detail.clone())
}
