//! Keeping the zone's records in MCNS too, over its REST API.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Method, Request, header};
use mcp_chassis::web;
use mcp_proto::{files, names::Hostname, publication::record_type};
use serde::Deserialize;
use serde_json::json;

use crate::config::McnsSection;

const TTL: u32 = 300;

#[derive(Deserialize)]
struct Listing {
    records: Option<Vec<Record>>,
}

#[derive(Deserialize)]
struct Record {
    #[serde(rename = "ID")]
    id: u64,
    #[serde(rename = "Value")]
    value: String,
}

struct Session {
    client: web::WebClient,
    records_url: String,
    token: String,
}

impl Session {
    async fn call(&self, method: Method, suffix: &str, body: Bytes) -> Result<Bytes> {
        let request = Request::builder()
            .method(&method)
            .uri(format!("{}{suffix}", self.records_url))
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token))
            .header(header::CONTENT_TYPE, "application/json");
        let answer = web::send(&self.client, request.body(body)?).await?;
        let (status, reply) = (answer.status(), answer.into_body());
        ensure!(
            status.is_success(),
            "it answered {method} with {status}: {:.200}",
            String::from_utf8_lossy(&reply).trim()
        );
        Ok(reply)
    }

    /// Touches no record that is right already.
    async fn set(&self, name: &str, kind: &str, mut missing: BTreeSet<IpAddr>) -> Result<()> {
        let listing = self.call(Method::GET, &format!("?name={name}&type={kind}"), Bytes::new()).await?;
        let mut wrong = serde_json::from_slice::<Listing>(&listing)
            .context("its list is not as expected")?
            .records
            .unwrap_or_default();
        wrong.retain(|record| !record.value.parse().is_ok_and(|address| missing.remove(&address)));
        for address in missing {
            let body = json!({ "name": name, "type": kind, "value": address, "ttl": TTL }).to_string().into();
            match wrong.pop() {
                Some(record) => self.call(Method::PUT, &format!("/{}", record.id), body).await?,
                None => self.call(Method::POST, "", body).await?,
            };
        }
        for record in wrong {
            self.call(Method::DELETE, &format!("/{}", record.id), Bytes::new()).await?;
        }
        Ok(())
    }
}

/// Makes the records of `name`, which is in `zone`, equal `addresses`. `before` is what they were.
pub async fn set(
    config: &McnsSection,
    zone: &Hostname,
    name: &Hostname,
    addresses: &[IpAddr],
    before: &[IpAddr],
) -> Result<()> {
    let update = async {
        let (server, there) = (config.server_url.to_string(), config.zone.as_ref().unwrap_or(zone));
        let session = Session {
            client: web::client(config.ca_cert.as_deref())?,
            records_url: format!("{}/v1/zones/{there}/records", server.trim_end_matches('/')),
            token: files::read_text(&config.token_path)?.trim().to_owned(),
        };
        let label = name.as_str().strip_suffix(&format!(".{zone}")).unwrap_or("@");
        let kinds: BTreeSet<_> = addresses.iter().chain(before).map(record_type).chain(["A"]).collect();
        for kind in kinds {
            session
                .set(
                    label,
                    kind,
                    addresses.iter().copied().filter(|address| record_type(address) == kind).collect(),
                )
                .await?;
        }
        anyhow::Ok(())
    };
    update.await.with_context(|| format!("cannot update {name} in MCNS"))
}
