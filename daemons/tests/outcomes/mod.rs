//! What MCP says has happened is what has happened.

mod behind;
mod disks;
mod interrupted;
mod records;
mod verdicts;

use std::{fs, path::PathBuf};

use mcp_testkit::{Fleet, Ran, run};
use serde_json::Value;

use crate::IDLE;

fn folder(fleet: &Fleet, node: &str) -> PathBuf {
    PathBuf::from(fleet.node(node)["data_root"].as_str().unwrap()).join("app")
}

fn read(file: PathBuf) -> String {
    fs::read_to_string(file).unwrap_or_default()
}

/// `words` are separated by spaces.
#[track_caller]
fn mcp(fleet: &Fleet, words: &str) -> Ran {
    fleet.mcp(&Vec::from_iter(words.split(' ')))
}

/// A component that logs its version.
fn version(fleet: &Fleet, version: &str) -> String {
    fleet.component("web", &format!("echo {version}; {IDLE}"))
}

/// A component that is healthy while the file "healthy" is in the fleet's home, which it is at first.
fn gated(fleet: &Fleet) -> (String, PathBuf) {
    let gate = fleet.home().join("healthy");
    fs::write(&gate, "").unwrap();
    (fleet.component("web", IDLE) + &format!("health.exec = ['test', '-e', {gate:?}]\n"), gate)
}

/// Each copy's node and state, by the agents' own word.
fn copies(fleet: &Fleet) -> Vec<String> {
    let rows = mcp(fleet, "--direct ps --json").json();
    let words = |row: &Value| format!("{} {}", row["node"].as_str().unwrap(), row["state"].as_str().unwrap());
    rows.as_array().unwrap().iter().map(words).collect()
}

/// The outcome and the effect in an operation's JSON.
#[track_caller]
fn ending(ran: &Ran) -> String {
    assert!(!ran.stdout.is_empty(), "{ran:#?}");
    let operation: Value = serde_json::from_str(&ran.stdout).unwrap();
    format!("{} {}", operation["outcome"].as_str().unwrap(), operation["effect"].as_str().unwrap())
}

fn master(fleet: &Fleet, arguments: &[&str]) -> Ran {
    let config = fleet.dir().join("master/mcp-master.toml");
    run(fleet.command("mcp-master").current_dir(fleet.home()).arg("-c").arg(config).args(arguments))
}
