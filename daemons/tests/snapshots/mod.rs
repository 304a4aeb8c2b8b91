//! Snapshots and restores, and the agent's calls on data folders.

mod keeping;
mod kills;
mod methods;
mod wire;

use std::{
    fs,
    path::{Path, PathBuf},
};

use mcp_testkit::Fleet;
use serde_json::Value;

fn data_root(fleet: &Fleet, node: &str) -> PathBuf {
    fleet.node(node)["data_root"].as_str().unwrap().into()
}

/// Deploys "app" on the hub, with "file" in its data folder, which it returns. Keys may follow the component's.
fn deploy_app(fleet: &Fleet, script: &str, keys: &str) -> PathBuf {
    fleet.deploy("app", &format!("node = 'hub'\n{}{keys}", fleet.component("main", script)));
    let folder = data_root(fleet, "hub").join("app");
    fs::write(folder.join("file"), "first").unwrap();
    folder
}

/// Newest first.
fn snapshots(fleet: &Fleet) -> Vec<Value> {
    serde_json::from_value(fleet.mcp(&["snapshot", "list", "app", "--json"]).json()).unwrap()
}

fn shelf(fleet: &Fleet) -> PathBuf {
    fleet.dir().join("master/state/snapshots")
}

fn newest_archive(fleet: &Fleet) -> PathBuf {
    shelf(fleet).join(format!("app/{}.tar.zst", snapshots(fleet)[0]["id"].as_str().unwrap()))
}

/// Sorted. None if there is no such folder.
fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()));
    names.sort();
    names
}

fn text(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap_or_default()
}

/// Restarts the master with this as its `[snapshots]`, which other sections may follow.
fn configure(fleet: &mut Fleet, keys: &str) {
    fleet.edit("master/mcp-master.toml", |config| {
        format!("{}\n[snapshots]\n{keys}\n", config.split("\n[snapshots]").next().unwrap())
    });
    fleet.kill("master");
    fleet.up();
}
