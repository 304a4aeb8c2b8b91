//! `migrate` and `purge`.

use std::process::ExitCode;

use anyhow::Result;

use crate::Globals;

#[derive(clap::Subcommand)]
pub enum Command {}

pub async fn run(_globals: &Globals, command: Command) -> Result<ExitCode> {
    match command {}
}
