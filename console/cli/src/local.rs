//! `local up` and `local down`.

use anyhow::Result;
use mcp_client::{
    Client,
    actions::routes::shell_word,
    local::{LocalFleet, UpOptions},
    workspace::config::OperatorConfig,
};
use serde_json::json;

use crate::{arguments::LocalCommand, output};

pub async fn run(command: LocalCommand) -> Result<()> {
    match command {
        LocalCommand::Up { dir, runtime, no_examples, masters, format } => {
            let local = LocalFleet::at(dir.as_deref())?;
            let summary =
                local.up(UpOptions { runtime, no_examples, masters }, &|news| output::note(news)).await?;
            if format.json {
                return Ok(output::json(&summary)?);
            }
            output::line(format_args!("The local fleet is up, in {}", local.dir.display()))?;
            if OperatorConfig::locate(None).ok().flatten().as_ref() != Some(&summary.config) {
                output::line(format_args!(
                    "  use it:   export MCP_CONFIG={}",
                    shell_word(&summary.config.to_string_lossy())
                ))?;
            }
            output::line("  watch it: mcp-console")?;
            output::line(format_args!("  define:   {}", summary.services_dir.join("NAME.toml").display()))?;
            let client = Client::new(OperatorConfig::load(&summary.config)?.config);
            if let Some(route) = client.fleet().await?.public_routes().first() {
                output::line(format_args!("  open it:  {}", route.curl_command(client.config())))?;
            }
        }
        LocalCommand::Down { dir, format } => {
            let local = LocalFleet::at(dir.as_deref())?;
            local.down().await?;
            let dir = local.dir.to_string_lossy();
            format.print(
                json!({ "dir": dir }),
                format_args!("The local fleet is down. Its state is kept in {dir}"),
            )?;
        }
    }
    Ok(())
}
