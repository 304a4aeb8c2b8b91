//! The fleets that an operator has logged in to. Each has a folder of its own, with its token and its definitions.

use std::{fs, path::PathBuf};

use anyhow::{Result, anyhow};
use mcp_proto::{files, names::FleetName, text::suggest};

use super::config::{default_file, user_folders};
use crate::local::LocalFleet;

/// The one of `mcp.toml` itself.
const DEFAULT: &str = "default";
const LOCAL: &str = "local";

fn folder() -> Result<PathBuf> {
    Ok(user_folders()?.config_dir().join("fleets"))
}

/// Where its configuration is, or would be.
pub fn file_of(name: &FleetName) -> Result<PathBuf> {
    match name.as_str() {
        DEFAULT => default_file(),
        LOCAL => Ok(LocalFleet::at(None)?.config_file()),
        name => Ok(folder()?.join(name).join("mcp.toml")),
    }
}

/// Each with its configuration.
pub fn list() -> Vec<(FleetName, PathBuf)> {
    let entries = folder().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let names = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .chain([DEFAULT, LOCAL].map(String::from));
    let names = std::collections::BTreeSet::from_iter(names.filter_map(|name| name.parse().ok()));
    names
        .into_iter()
        .filter_map(|name| Some((file_of(&name).ok().filter(|file| file.exists())?, name)))
        .map(|(file, name)| (name, file))
        .collect()
}

pub fn existing(name: &FleetName) -> Result<PathBuf> {
    let all = list();
    all.iter().find(|(it, _)| it == name).map(|(_, file)| file.clone()).ok_or_else(|| {
        let login = format!("see `mcp fleet list`, or run `mcp login --fleet {name}`");
        anyhow!(
            "there is no fleet \"{name}\"; {}",
            suggest(name.as_str(), all.iter().map(|(it, _)| it.as_str()), &login)
        )
    })
}

/// The one that `mcp fleet use` chose, if it has.
pub fn chosen() -> Result<Option<FleetName>> {
    let file = folder()?.join(".current");
    file.exists().then(|| Ok(files::read_text(&file)?.trim().parse()?)).transpose()
}

pub fn choose(name: &FleetName) -> Result<()> {
    existing(name)?;
    files::write_atomically(&folder()?.join(".current"), format!("{name}\n"), files::PUBLIC)
}

/// `None` for the default fleet, whose name says nothing, and for a file that is no listed fleet's.
pub fn name_of(file: &std::path::Path) -> Option<FleetName> {
    list().into_iter().find(|(name, it)| it == file && name.as_str() != DEFAULT).map(|(name, _)| name)
}
