//! `aside list` and `aside remove`.

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use mcp_client::{Client, actions::snapshots::set_aside_at, format};
use mcp_proto::{
    names::{NodeName, ServiceName},
    v1::SetAside,
};
use serde_json::{Value, json};

use crate::{
    arguments::Format,
    members::Consent,
    output::{self, or_dash},
};

#[derive(clap::Subcommand)]
pub enum AsideCommand {
    /// List the data that restores and moves have set aside
    #[command(after_help = "Example:\n  mcp aside list")]
    List {
        /// Only this service's, on every node
        service: Option<ServiceName>,
        #[command(flatten)]
        format: Format,
    },
    /// Delete one such folder
    #[command(after_help = "Example:\n  mcp aside remove wiki 20260314T091500Z")]
    Remove {
        service: ServiceName,
        /// From `mcp aside list`
        name: String,
        /// If several nodes have one of that name
        #[arg(short, long)]
        node: Option<NodeName>,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        format: Format,
    },
}

fn object(it: &SetAside) -> Value {
    json!({ "service": it.service, "node": it.node, "name": it.name, "path": it.path, "bytes": it.bytes, "set_aside_at": set_aside_at(it) })
}

async fn folders(client: &Client, service: Option<&ServiceName>) -> Result<Vec<SetAside>> {
    let listed = client.set_aside(service).await?;
    listed.problems.iter().for_each(|why| output::note(format_args!("warning: some may be missing: {why}")));
    Ok(listed.folders)
}

pub async fn run(client: &Client, command: AsideCommand) -> Result<()> {
    match command {
        AsideCommand::List { service, format } => {
            let folders = folders(client, service.as_ref()).await?;
            if format.json {
                return Ok(output::json(&folders.iter().map(object).collect::<Value>())?);
            }
            let row = |it: &SetAside| {
                let age = or_dash(set_aside_at(it).map(|time| format::span(time, Timestamp::now())));
                [
                    it.service.clone(),
                    it.name.clone(),
                    it.node.clone(),
                    age,
                    format::bytes(it.bytes),
                    it.path.clone(),
                ]
            };
            Ok(output::table(["SERVICE", "NAME", "NODE", "AGE", "SIZE", "PATH"], folders.iter().map(row))?)
        }
        AsideCommand::Remove { service, name, node, consent, format } => {
            let mut named = folders(client, Some(&service)).await?;
            named.retain(|it| it.name == name && node.as_ref().is_none_or(|node| it.node == node.as_str()));
            if named.len() > 1 {
                bail!("several nodes have {name}; choose one with --node");
            }
            let folder = named.pop().with_context(|| {
                format!("{service} has nothing set aside as {name:?}; see `mcp aside list`")
            })?;
            consent.obtain(&format!("delete {} on {} for good", folder.path, folder.node))?;
            client.remove_set_aside(folder.clone()).await?;
            format.print(object(&folder), format!("Deleted {} on {}.", folder.path, folder.node))
        }
    }
}
