//! `fleet`.

use anyhow::Result;
use mcp_client::workspace::{config::OperatorConfig, fleets};
use mcp_proto::names::FleetName;
use serde_json::{Value, json};

use crate::{
    Globals,
    arguments::Format,
    output::{self, or_dash},
};

#[derive(clap::Args)]
pub struct FleetCommand {
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List the fleets that you have logged in to
    #[command(after_help = "Example:\n  mcp fleet list")]
    List,
    /// Make one the fleet that commands and the console go to
    #[command(after_help = "Example:\n  mcp fleet use staging")]
    Use { name: FleetName },
}

pub fn run(globals: &Globals, FleetCommand { format, verb }: FleetCommand) -> Result<()> {
    if let Verb::Use { name } = verb {
        fleets::choose(&name)?;
        if globals.config.is_some() {
            output::note("warning: $MCP_CONFIG, $MCP_FLEET and their options come before this choice");
        }
        return format.print(json!({ "name": name }), format_args!("Commands now go to {name}."));
    }
    let current = OperatorConfig::locate(globals.config.as_deref()).ok().flatten();
    let rows = fleets::list().into_iter().map(|(name, file)| {
        let master = OperatorConfig::load(&file).map(|loaded| loaded.config.master).unwrap_or_default();
        (name, (master.address, master.ssh), current.as_ref() == Some(&file), file.display().to_string())
    });
    if format.json {
        let object = |(name, (address, ssh), is_current, file)| json!({ "name": name, "address": address, "ssh": ssh, "current": is_current, "config": file });
        return Ok(output::json(&rows.map(object).collect::<Value>())?);
    }
    let cells = rows.map(|(name, (address, ssh), is_current, file)| {
        let place = ssh.map_or(or_dash(address), |ssh| format!("through {ssh}"));
        [if is_current { "*" } else { "" }.into(), name.to_string(), place, file]
    });
    Ok(output::table(["", "NAME", "MASTER", "CONFIGURATION"], cells)?)
}
