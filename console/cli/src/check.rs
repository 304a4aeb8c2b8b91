//! `check`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow};
use mcp_definition::Definition;
use mcp_proto::names::ServiceName;

use crate::{Globals, arguments::Format, output};

/// A bare name that is no file here stands for that service's file in the services folder.
fn load(globals: &Globals, typed: &Path) -> Result<(PathBuf, Definition)> {
    let service = typed.to_str().and_then(|it| it.parse::<ServiceName>().ok()).filter(|_| !typed.is_file());
    let file = match service {
        Some(service) => {
            let client = globals.client().ok().with_context(|| {
                format!(
                    "there is no file {service}, and no services folder; give a file, as in {service}.toml"
                )
            })?;
            client.folder().file(&service)
        }
        None => typed.to_owned(),
    };
    let definition = Definition::load(&file).map_err(|invalid| anyhow!("{invalid}"))?;
    Ok((file, definition))
}

fn warn_if_misnamed(file: &Path, name: &ServiceName) {
    if file.extension().is_some_and(|it| it == "toml")
        && file.file_stem().is_some_and(|it| it != name.as_str())
    {
        output::note(format_args!(
            "warning: {} has name = \"{name}\"; in the services folder it must be {name}.toml",
            file.display()
        ));
    }
}

/// One bad file never hides the others.
pub fn run(globals: &Globals, files: &[PathBuf], format: Format) -> Result<ExitCode> {
    let mut valid = Vec::new();
    for file in files {
        match load(globals, file) {
            Ok((file, definition)) => {
                definition
                    .warnings
                    .iter()
                    .for_each(|warning| output::note(format_args!("warning: {warning}")));
                if !format.json {
                    warn_if_misnamed(&file, &definition.spec.name);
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
