//! Certificates from an ACME authority, proved by HTTP-01 on the edge's plain listener.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use instant_acme::{
    Account, AuthorizationStatus, BodyWrapper, ChallengeType, Identifier, NewAccount, NewOrder, Order,
    OrderStatus, RetryPolicy,
};
use mcp_chassis::{database::lock, web};
use mcp_proto::{files, names::Hostname, spec, text};

use super::Router;
use crate::config::Acme;

const POLLING: RetryPolicy = RetryPolicy::new()
    .initial_delay(Duration::from_millis(100))
    .backoff(1.5)
    .timeout(Duration::from_secs(40));

fn explain(error: instant_acme::Error) -> anyhow::Error {
    anyhow!(text::chain(&error))
}

impl Router {
    /// One for each authority, made on first use, which accepts that authority's terms of service.
    async fn account(&self, acme: &Acme<'_>, renew: bool) -> Result<Account> {
        let _one_at_a_time = self.acme_account.lock().await;
        let directory = acme.directory.to_string();
        let file = self
            .certificates
            .folder
            .join(format!("acme-account-{}.json", spec::digest(directory.as_bytes())));
        let builder = Account::builder_with_http(Box::new(web::client::<BodyWrapper<Bytes>>(acme.ca_cert)?));
        if file.exists() && !renew {
            let credentials = serde_json::from_str(&files::read_text(&file)?)
                .with_context(|| format!("{} is damaged", file.display()))?;
            return builder.from_credentials(credentials).await.map_err(explain);
        }
        let contact = acme.email.map(|email| format!("mailto:{email}"));
        let contact = Vec::from_iter(contact.as_deref());
        let request =
            NewAccount { contact: &contact, terms_of_service_agreed: true, only_return_existing: false };
        let (account, credentials) = builder.create(&request, directory, None).await.map_err(explain)?;
        files::create_private_dir(&self.certificates.folder)?;
        files::write_atomically(&file, serde_json::to_vec(&credentials)?, files::PRIVATE)?;
        Ok(account)
    }

    async fn new_order(&self, hostname: &Hostname) -> Result<Order> {
        let acme = self.host.config.acme().context("no ACME directory is configured")?;
        let identifiers = [Identifier::Dns(hostname.to_string())];
        let request = NewOrder::new(&identifiers);
        match self.account(&acme, false).await?.new_order(&request).await {
            // The authority has been reinstalled.
            Err(instant_acme::Error::Api(problem))
                if problem.r#type.as_deref().is_some_and(|kind| kind.ends_with(":accountDoesNotExist")) =>
            {
                self.account(&acme, true).await?.new_order(&request).await.map_err(explain)
            }
            ordered => ordered.map_err(explain),
        }
    }

    /// Returns the full chain, as PEM.
    pub(super) async fn order_by_acme(&self, hostname: &Hostname, signing_request: &[u8]) -> Result<String> {
        let mut order = self.new_order(hostname).await?;
        let mut offered = Vec::new();
        let mut authorizations = order.authorizations();
        while let Some(authorization) = authorizations.next().await {
            let mut authorization = authorization.map_err(explain)?;
            if authorization.status == AuthorizationStatus::Valid {
                continue;
            }
            let mut challenge =
                authorization.challenge(ChallengeType::Http01).context("the authority offers no HTTP-01")?;
            offered.push(
                self.certificates.offer_challenge(&challenge.token, challenge.key_authorization().as_str()),
            );
            self.apply().await;
            let trouble = lock(&self.shown)
                .status
                .as_ref()
                .map_or_else(Clone::clone, |status| status.plain_error.clone());
            ensure!(trouble.is_empty(), "the challenge can't be served ([edge] plain_listen): {trouble}");
            challenge.set_ready().await.map_err(explain)?;
        }

        let status = order.poll_ready(&POLLING).await;
        if !matches!(status, Ok(OrderStatus::Ready)) {
            let said = refusal(&mut order)
                .await
                .or(status.err().map(|error| text::chain(&error)))
                .unwrap_or_default();
            bail!(
                "the authority could not confirm the name, which must lead to port 80 of this edge: {said}"
            );
        }
        order.finalize_csr(signing_request).await.map_err(explain)?;
        order.poll_certificate(&POLLING).await.map_err(explain)
    }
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
