//! `import`.

use std::{io, path::PathBuf, process::ExitCode};

use anyhow::Result;
use mcp_proto::names::ServiceName;

use crate::{Globals, output};

/// Columns and rows, for notes that go to no terminal.
const USUAL_SCREEN: (usize, usize) = (160, 24);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a definition made from a compose file, and name every key that it could not carry over
    #[command(after_help = "Example:\n  mcp import shop/compose.yaml > shop.toml")]
    Import {
        /// Or its folder. Each further file is laid over those before it. Variables come from the environment, and
        /// from .env beside the first
        #[arg(value_name = "COMPOSE_FILE", required = true)]
        files: Vec<PathBuf>,
        /// Print every note in full, and not just a screen of them
        #[arg(long)]
        all_notes: bool,
        /// The service's name [default: the compose project's]
        #[arg(long)]
        name: Option<ServiceName>,
    },
}

pub async fn run(
    _globals: &Globals,
    Command::Import { files, name, all_notes }: Command,
) -> Result<ExitCode> {
    let imported = mcp_compose::import(&files, name, mcp_compose::environment())?;
    output::line(imported.definition)?;
    let screen = rustix::termios::tcgetwinsize(io::stderr()).ok().filter(|size| size.ws_col > 0);
    let (columns, rows) = screen.map_or(USUAL_SCREEN, |size| (size.ws_col.into(), size.ws_row.into()));
    let notes = if all_notes { imported.notes.in_full() } else { imported.notes.summary(columns, rows) };
    notes.lines().for_each(output::note);
    Ok(ExitCode::SUCCESS)
}
