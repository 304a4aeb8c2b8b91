//! What is stored: whose change it was, how much is kept, and what becomes of a record that is missing or bad.

use std::fs;

use mcp_testkit::{Fleet, until, until_eq};
use rusqlite::Connection;

use super::{copies, master, mcp, version};
use crate::visitor::reconfigure;

const MASTER_DATABASE: &str = "master/state/master.db";
const AGENT_DATABASE: &str = "hub/state/agent.db";

fn database(fleet: &Fleet, file: &str) -> Connection {
    Connection::open_with_flags(fleet.dir().join(file), rusqlite::OpenFlags::SQLITE_OPEN_READ_WRITE).unwrap()
}

fn count(fleet: &Fleet, file: &str, rows: &str) -> u32 {
    database(fleet, file).query_row(&format!("SELECT count(*) FROM {rows}"), [], |row| row.get(0)).unwrap()
}

#[test]
fn sync_does_not_undo_a_teammates_deploy_and_the_plan_names_them() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &version(&fleet, "v1"));
    let (config, file) = (fleet.home().join("bob.toml"), fleet.home().join("app.toml"));
    let bob = |arguments: &[&str]| fleet.mcp(&[&["-c", config.to_str().unwrap()], arguments].concat());
    let invite = mcp(&fleet, "user invite bob --role operator").ok();
    bob(&["login", invite.split_whitespace().last().unwrap()]).ok();
    fs::write(&file, format!("name = 'app'{}", version(&fleet, "v2"))).unwrap();
    bob(&["deploy", "app", "-f", file.to_str().unwrap()]).ok();

    let synced = mcp(&fleet, "sync");
    assert!(synced.stdout.contains("would undo revision 2") && synced.stdout.contains("bob"), "{synced:#?}");
    assert_eq!(mcp(&fleet, "logs app -n 2").ok(), "v2\nready\n");
    let plan: serde_json::Value = serde_json::from_str(&mcp(&fleet, "plan app --json").stdout).unwrap();
    assert_eq!(plan["undoes"][0]["author"], "bob", "{plan}");
    mcp(&fleet, "sync --force").ok();
    assert_eq!(mcp(&fleet, "logs app -n 2").ok(), "v1\nready\n");

    fleet.define("app", &version(&fleet, "v4"));
    mcp(&fleet, "sync").ok();
    assert_eq!(mcp(&fleet, "logs app -n 2").ok(), "v4\nready\n");
}

#[test]
fn an_edit_after_a_rollback_is_told_that_it_brings_back_what_was_rolled_back() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &version(&fleet, "good"));
    fleet.deploy("app", &version(&fleet, "bad"));
    mcp(&fleet, "rollback app").ok();
    fleet.define("app", &(version(&fleet, "bad") + "env = ['A=1']"));
    let plan: serde_json::Value = serde_json::from_str(&mcp(&fleet, "plan app --json").stdout).unwrap();
    assert_eq!(
        (&plan["undoes"][0]["revision"], &plan["undoes"][0]["rollback"]),
        (&3.into(), &true.into()),
        "{plan}"
    );
    mcp(&fleet, "sync");
    assert_eq!(mcp(&fleet, "logs app -n 2").ok(), "good\nready\n");
    let history = mcp(&fleet, "history app --json").json();
    assert_eq!([0, 1, 2].map(|row| history[row]["abandoned"] == true), [false, true, false]);
}

#[test]
fn a_master_that_lacks_a_key_makes_no_new_one() {
    let mut fleet = Fleet::of_processes();
    fleet.kill("master");
    let keys =
        fs::read_dir(fleet.dir().join("master/state/keys")).unwrap().map(|entry| entry.unwrap().path());
    let keys = Vec::from_iter(keys.filter(|path| path.extension().is_some_and(|it| it == "key")));
    assert!(keys.len() >= 4, "{keys:?}");
    for key in keys {
        let kept = fleet.home().join("kept");
        fs::rename(&key, &kept).unwrap();
        master(&fleet, &["server"]).fails_with(&format!("lacks {}", key.file_name().unwrap().display()));
        assert!(!key.exists());
        fs::rename(&kept, &key).unwrap();
    }
    fleet.up();
}

#[test]
fn a_stored_definition_that_is_no_longer_valid_holds_up_no_other_service() {
    let mut fleet = Fleet::of_processes();
    for name in ["app", "bad"] {
        fleet.deploy(name, &format!("node = 'hub'{}env = ['MARK_{name}=1']", version(&fleet, "v1")));
    }
    for (daemon, file, table, column) in
        [("master", MASTER_DATABASE, "specs", "spec"), ("hub/agent", AGENT_DATABASE, "records", "body")]
    {
        fleet.kill(daemon);
        let spoil = format!(
            "UPDATE {table} SET {column} = CAST(replace({column}, 'MARK_bad=1', '=MARK_bad1') AS BLOB) WHERE instr({column}, CAST('MARK_bad' AS BLOB))"
        );
        assert_eq!(database(&fleet, file).execute(&spoil, []), Ok(1));
    }
    fleet.up();
    mcp(&fleet, "restart app").ok();
    mcp(&fleet, "restart bad").fails_with("deploy a valid one");
    until(|| mcp(&fleet, "node list").stdout, |nodes| nodes.contains("degraded"));

    mcp(&fleet, "deploy bad").ok();
    assert_eq!(copies(&fleet), ["hub running"; 2]);
    until(|| mcp(&fleet, "node list").stdout, |nodes| !nodes.contains("degraded"));
}

#[test]
fn history_is_bounded_and_a_purge_leaves_no_row_anywhere() {
    let mut fleet = Fleet::of_processes();
    reconfigure(&mut fleet, "master", |config| config + "\n[history]\nrevisions = 3\noperations = 4\n");
    for number in 1..=8 {
        fleet.deploy("app", &version(&fleet, &format!("v{number}")));
    }
    mcp(&fleet, "migrate app --to worker").ok();
    assert_eq!(
        ["revisions", "specs", "operations"].map(|table| count(&fleet, MASTER_DATABASE, table)),
        [3, 3, 4]
    );
    mcp(&fleet, "rollback app --to 5").fails_with("no revision 5");
    mcp(&fleet, "rollback app --to 6").ok();

    mcp(&fleet, "undeploy app").ok();
    mcp(&fleet, "purge app --data --yes").ok();
    let tables = ["services", "revisions", "specs", "placements", "operations", "publications"];
    assert_eq!(tables.map(|table| count(&fleet, MASTER_DATABASE, table)), [0; 6]);
    for node in ["hub", "worker", "edge"] {
        until_eq(|| count(&fleet, &AGENT_DATABASE.replace("hub", node), "records WHERE name = 'app'"), 0);
    }
}
