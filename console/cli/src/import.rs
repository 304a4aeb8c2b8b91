//! `import`.

use std::{env, path::PathBuf, process::ExitCode};

use anyhow::Result;
use mcp_proto::names::ServiceName;

use crate::{Globals, output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a definition made from a compose file, and name every key that it could not carry over
    #[command(after_help = "Example:\n  mcp import shop/compose.yaml > shop.toml")]
    Import {
        /// Its variables come from the environment, and from .env beside it
        compose_file: PathBuf,
        /// The service's name [default: the compose project's]
        #[arg(long)]
        name: Option<ServiceName>,
    },
}

pub async fn run(_globals: &Globals, Command::Import { compose_file, name }: Command) -> Result<ExitCode> {
    let shell =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let imported = mcp_compose::import(&compose_file, name, shell.collect())?;
    output::line(imported.definition)?;
    imported.notes.iter().for_each(|note| output::note(format_args!("note: {note}")));
    Ok(ExitCode::SUCCESS)
}
