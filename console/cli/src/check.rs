//! `check`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use mcp_proto::definition::Definition;

use crate::{arguments::Format, output};

/// One bad file never hides the others.
pub fn run(files: &[PathBuf], format: Format) -> Result<ExitCode> {
    let mut valid = Vec::new();
    for file in files {
        match Definition::load(file) {
            Ok(definition) => {
                definition
                    .warnings
                    .iter()
                    .for_each(|warning| output::note(format_args!("warning: {warning}")));
                if !format.json {
                    output::line(format_args!("{}: ok", file.display()))?;
                }
                valid.push(definition);
            }
            Err(invalid) => output::note(format_args!("error: {invalid}")),
        }
    }
    if format.json {
        output::json(&valid)?;
    }
    Ok(if valid.len() == files.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
