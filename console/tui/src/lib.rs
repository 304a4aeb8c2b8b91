//! `mcp-console`: the full-screen console.
//!
//! Everything that happens is an [`event::Event`]. `update` applies it to the one `model` and answers with
//! effects, `view` draws the model, and neither does I/O. `runtime` and `terminal` do all of that.

mod commands;
mod diagnostics;
mod event;
mod keymap;
mod launch;
mod model;
mod runtime;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod update;
mod view;

use std::{path::PathBuf, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, error::ErrorKind, parser::ValueSource};
use mcp_proto::{heap, names::FleetName};

/// Watch and run an MCP fleet. Press ? inside for the keys.
#[derive(Parser)]
#[command(name = "mcp-console", version)]
struct Arguments {
    /// The operator's configuration [default: mcp/mcp.toml in the user's config folder]
    #[arg(short, long, value_name = "FILE", env = "MCP_CONFIG")]
    config: Option<PathBuf>,
    /// One of the fleets that `mcp fleet list` shows
    #[arg(long, value_name = "NAME", env = "MCP_FLEET")]
    fleet: Option<FleetName>,
    /// Use the local fleet. If it is not running, start it, and stop it again on quit
    #[arg(long)]
    local: bool,
    /// Go to the agents, not to the master. A change made so shows as drift
    #[arg(long)]
    direct: bool,
    /// Refuse every action that would change something
    #[arg(long)]
    readonly: bool,
    /// terminal, dark, light, high-contrast, colour-blind, mono, or one of your own
    #[arg(long, value_name = "NAME")]
    theme: Option<String>,
}

pub fn main() -> ExitCode {
    let matches = Arguments::command().get_matches();
    let mut arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let is_typed = |option| matches.value_source(option) == Some(ValueSource::CommandLine);
    if is_typed("config") && is_typed("fleet") {
        Arguments::command().error(ErrorKind::ArgumentConflict, "give --config or --fleet, not both").exit();
    }
    // What is typed comes before the environment.
    arguments.fleet.take_if(|_| !is_typed("fleet") && arguments.config.is_some());
    heap::use_one_arena();
    // One thread draws. The other reads the network, so that neither waits for the other.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).event_interval(8).enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(launch::run(arguments));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            launch::say(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
