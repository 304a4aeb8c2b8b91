//! The way to an ACME authority. Its library drops `Retry-After` from a refusal, so that is read here.

use std::{path::Path, pin::Pin, time::Duration};

use bytes::Bytes;
use http::{Request, StatusCode, header::RETRY_AFTER};
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient, Problem};
use jiff::Timestamp;
use mcp_chassis::{
    paging::retry_after,
    web::{self, WebClient},
};
use mcp_proto::text;

/// Let's Encrypt's longest limit spans a week.
const LONGEST_WAIT: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, thiserror::Error)]
#[error("the authority asks to wait until {until:.0}{}", said.as_ref().map(|it| format!(": {it}")).unwrap_or_default())]
pub struct RateLimited {
    pub until: Timestamp,
    pub said: Option<String>,
}

pub struct Client(WebClient<BodyWrapper<Bytes>>);

impl Client {
    pub fn trusting(ca_cert: Option<&Path>) -> anyhow::Result<Box<Self>> {
        Ok(Box::new(Self(web::client(ca_cert)?)))
    }
}

impl HttpClient for Client {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let answer = HttpClient::request(&self.0, request);
        Box::pin(async move {
            let (mut response, now) = (answer.await?, Timestamp::now());
            let is_refusal = [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE]
                .contains(&response.parts.status);
            let header = response.parts.headers.get(RETRY_AFTER).filter(|_| is_refusal);
            let wait = header.and_then(|it| retry_after(it.to_str().ok()?, now));
            let Some(until) = wait.and_then(|wait| now.checked_add(wait.min(LONGEST_WAIT)).ok()) else {
                return Ok(response);
            };
            let body = response.body.into_bytes().await.unwrap_or_default();
            let said = serde_json::from_slice::<Problem>(&body).ok().and_then(|problem| problem.detail);
            Err(Error::Other(Box::new(RateLimited { until, said })))
        })
    }
}

pub fn is_rate_limit(error: &Error) -> bool {
    matches!(error, Error::Other(other) if other.is::<RateLimited>())
}

pub fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::Other(other) => match other.downcast::<RateLimited>() {
            Ok(limited) => (*limited).into(),
            Err(other) => anyhow::anyhow!(text::chain(&*other)),
        },
        error => anyhow::anyhow!(text::chain(&error)),
    }
}
