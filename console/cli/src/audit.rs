//! `audit`.

use anyhow::Result;
use jiff::Timestamp;
use mcp_client::{Client, actions::audit::AuditQuery};
use mcp_proto::{names::ServiceName, v1::AuditRecord};
use serde_json::{Value, json};

use crate::{
    arguments::{Format, parse_time},
    output::{self, or_dash, or_null},
};

#[derive(clap::Args)]
pub struct AuditArguments {
    /// Only what was done to this service
    service: Option<ServiceName>,
    /// Only what this user did
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Begin at a time (2026-03-01T12:00:00Z) or so long ago (7d)
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only the last N records
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    tail: Option<u32>,
    #[command(flatten)]
    format: Format,
}

fn object(record: &AuditRecord) -> Value {
    json!({
        "id": record.id,
        "time": record.time,
        "user": record.user,
        "service": or_null(&record.service),
        "node": or_null(&record.node),
        "direct": record.direct,
        "text": record.text,
    })
}

pub async fn run(client: &Client, arguments: AuditArguments) -> Result<()> {
    let AuditArguments { service, user, since, tail, format } = arguments;
    let records = client.audit(AuditQuery { service: service.clone(), user, since, tail }).await?;
    // A mistyped name must not pass for a service that nobody touched. One that is gone still has its records.
    if let Some(name) = service.as_ref().filter(|_| records.is_empty())
        && client
            .audit(AuditQuery { service: service.clone(), tail: Some(1), ..AuditQuery::default() })
            .await?
            .is_empty()
    {
        client.survey().await?.require(name)?;
    }
    if format.json {
        return Ok(output::json(&records.iter().map(object).collect::<Value>())?);
    }
    let row = |record: AuditRecord| {
        let time = or_dash(record.time.parse().ok().map(|time: Timestamp| format!("{time:.0}")));
        [time, record.user, or_dash(Some(record.service)), record.text]
    };
    Ok(output::table(["TIME", "USER", "SERVICE", "WHAT"], records.into_iter().map(row))?)
}
