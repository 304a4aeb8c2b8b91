//! `dns` and `dns check`.

use std::process::ExitCode;

use anyhow::Result;
use mcp_client::Client;
use mcp_proto::v1::{DnsCheck, DnsRecord};
use serde_json::{Value, json};

use crate::{arguments::Format, output};

#[derive(clap::Subcommand)]
pub enum DnsCommand {
    /// Look up each public name, and fail unless all lead to their edges
    #[command(after_help = "Example:\n  mcp dns check")]
    Check,
}

pub async fn list(client: &Client, format: Format) -> Result<()> {
    let records = client.dns_records().await?.records;
    if format.json {
        let object =
            |record: &DnsRecord| json!({ "name": record.name, "type": record.r#type, "value": record.value });
        return Ok(output::json(&records.iter().map(object).collect::<Value>())?);
    }
    Ok(output::table(
        ["NAME", "TYPE", "VALUE"],
        records.into_iter().map(|record| [record.name, record.r#type, record.value]),
    )?)
}

pub async fn check(client: &Client, format: Format) -> Result<ExitCode> {
    let checks = client.check_dns().await?;
    if format.json {
        let object = |check: &DnsCheck| {
            let DnsCheck { hostname, edge_node, ok, addresses, problem } = check;
            json!({ "hostname": hostname, "edge_node": edge_node, "ok": ok, "addresses": addresses, "problem": problem })
        };
        output::json(&checks.iter().map(object).collect::<Value>())?;
    } else {
        let cells = |check: &DnsCheck| {
            let result = if check.ok { "ok" } else { &check.problem };
            [
                check.hostname.clone(),
                check.edge_node.clone(),
                output::or_dash(Some(check.addresses.join(","))),
                result.to_owned(),
            ]
        };
        output::table(["HOSTNAME", "EDGE", "RESOLVES TO", "RESULT"], checks.iter().map(cells))?;
    }
    Ok(if checks.iter().all(|check| check.ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
