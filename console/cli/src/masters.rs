//! `master`, and `plan --lose`.

use anyhow::Result;
use jiff::Timestamp;
use mcp_client::{Client, actions::masters::consequences};
use mcp_proto::{
    names::NodeName,
    v1::{Fate, MasterInfo, Outcome, ServiceLoss},
};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    machines::{add_master, remove_master},
    members::Consent,
    output::{self, or_dash, or_null},
};

#[derive(clap::Args)]
pub struct MasterCommand {
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    verb: MasterVerb,
}

#[derive(clap::Subcommand)]
enum MasterVerb {
    /// List the masters, and which of them leads
    #[command(after_help = "Example:\n  mcp master list")]
    List,
    /// Make machines masters too, over SSH, so that the fleet can lose any one. Safe to run again
    #[command(after_help = "Example:\n  mcp master add root@203.0.113.2 root@203.0.113.3")]
    Add(add_master::Arguments),
    /// Take a master out. Its machine stays a node, and the last master goes back to SQLite
    #[command(after_help = "Example:\n  mcp master remove elm")]
    Remove {
        name: NodeName,
        #[command(flatten)]
        consent: Consent,
    },
}

pub fn objects(masters: &[MasterInfo]) -> Value {
    let object = |MasterInfo {
                      name,
                      address,
                      is_leader,
                      status,
                      problem,
                      version,
                      node,
                      has_snapshots,
                      ..
                  }: &MasterInfo| {
        json!({
            "name": name, "address": or_null(address), "is_leader": is_leader, "status": status,
            "problem": or_null(problem), "version": or_null(version), "node": or_null(node), "has_snapshots": has_snapshots,
        })
    };
    masters.iter().map(object).collect()
}

async fn list(client: &Client, format: Format) -> Result<()> {
    let masters = client.masters().await?.masters;
    if format.json {
        return Ok(output::json(&objects(&masters))?);
    }
    let row = |it: MasterInfo| {
        let snapshots = if it.has_snapshots { "all" } else { "not all" };
        let role = if it.is_leader { "leader" } else { "follower" };
        [
            it.name,
            or_dash(Some(it.address)),
            role.into(),
            it.status,
            or_dash(Some(it.version)),
            snapshots.into(),
            it.problem,
        ]
    };
    Ok(output::table(
        ["NAME", "ADDRESS", "ROLE", "STATUS", "VERSION", "SNAPSHOTS", "PROBLEM"],
        masters.into_iter().map(row),
    )?)
}

pub async fn run(client: &Client, MasterCommand { format, verb }: MasterCommand) -> Result<()> {
    match verb {
        MasterVerb::List => list(client, format).await,
        MasterVerb::Add(arguments) => add_master::run(client, arguments, format).await,
        MasterVerb::Remove { name, consent } => remove_master::run(client, &name, &consent, format).await,
    }
}

fn service_object(loss: &ServiceLoss) -> Value {
    let fate = match loss.fate() {
        Fate::Dark => "dark",
        Fate::FailsOver => "fails-over",
        Fate::Survives => "survives",
    };
    json!({
        "service": loss.service, "fate": fate, "to": or_null(&loss.to), "why": or_null(&loss.why),
        "other_nodes": loss.other_nodes, "keeps_data": loss.keeps_data,
        "snapshot_at": or_null(&loss.snapshot_at), "snapshot_lost": loss.snapshot_lost,
    })
}

pub async fn plan_loss(client: &Client, node: &NodeName, format: Format) -> Result<()> {
    let plan = client.plan_loss(node).await?;
    if format.json {
        return Ok(output::json(&json!({
            "node": plan.node, "services": plan.services.iter().map(service_object).collect::<Value>(),
            "dark_names": plan.dark_names, "impaired_names": plan.impaired_names, "cut_links": plan.cut_links,
            "master": or_null(&plan.master), "masters": plan.masters, "masters_left": plan.masters_left,
            "keeps_quorum": plan.keeps_quorum, "failover_seconds": plan.failover_seconds,
        }))?);
    }
    let all = consequences(&plan, client.fleet().await?.master_time(Timestamp::now()));
    let width = all.iter().map(|it| it.subject.len()).max().unwrap_or(0);
    output::line(format_args!("If {node} were lost now:"))?;
    for it in all {
        let word = match it.outcome {
            Outcome::Failed => "broken ",
            Outcome::Warning => "warning",
            _ => "ok     ",
        };
        output::verdict("  ", word, format_args!("  {:width$}  {}", it.subject, it.text))?;
    }
    Ok(())
}
