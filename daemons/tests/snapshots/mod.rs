//! Snapshots and restores, and the agent's calls on data folders.

mod drills;
pub mod instant;
mod keeping;
mod kills;
mod methods;
pub mod remote;
mod restores;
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
    let file = fleet.home().join("newest.tar.zst");
    fleet.mcp(&["snapshot", "export", "app", "-f", file.to_str().unwrap()]).ok();
    file
}

/// Those of a repository that hold data, the largest first.
fn packs(repository: &Path) -> Vec<PathBuf> {
    let folders = fs::read_dir(repository.join("data")).unwrap().flatten();
    let mut packs =
        Vec::from_iter(folders.flat_map(|it| fs::read_dir(it.path()).unwrap().flatten()).map(|it| it.path()));
    packs.sort_by_key(|it| std::cmp::Reverse(it.metadata().map_or(0, |it| it.len())));
    packs
}

fn damage(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    bytes[40] ^= 1;
    fs::write(file, bytes).unwrap();
}

/// It can't be compressed.
fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn alerts(fleet: &Fleet) -> String {
    fleet.mcp(&["alerts"]).stdout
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
