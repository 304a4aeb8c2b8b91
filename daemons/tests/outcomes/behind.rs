//! A master that knows less than its nodes, after `--direct` or a restored backup.

use std::fs;

use mcp_testkit::{Background, Fleet, until, until_eq};

use super::{copies, folder, gated, master, mcp, read, version};

/// Whatever else has died stays so.
fn master_alone(fleet: &Fleet) -> Background {
    let config = fleet.dir().join("master/mcp-master.toml");
    Background::start(fleet.command("mcp-master").args(["server", "-c"]).arg(config))
}

fn restore_master(fleet: &mut Fleet) {
    fleet.kill("master");
    master(fleet, &["restore", "backup.tar"]).ok();
    fleet.up();
}

#[test]
fn a_master_restored_from_before_a_move_finds_the_service_and_starts_no_second_copy() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &version(&fleet, "v1"));
    master(&fleet, &["backup", "backup.tar"]).ok();
    mcp(&fleet, "migrate app --to worker").ok();
    fs::write(folder(&fleet, "worker").join("file"), "newest").unwrap();

    for (words, state) in [("deploy app", "running"), ("snapshot app", "running"), ("stop app", "stopped")] {
        restore_master(&mut fleet);
        mcp(&fleet, words).ok();
        assert_eq!(copies(&fleet), [format!("worker {state}")], "{words}");
    }
    assert_eq!(mcp(&fleet, "snapshot list app --json").json()[0]["node"], "worker");
    assert_eq!(
        (read(folder(&fleet, "worker").join("file")), folder(&fleet, "hub").exists()),
        ("newest".into(), false)
    );

    // With the new node away, the old one still says where the service went.
    fleet.kill("master");
    master(&fleet, &["restore", "backup.tar"]).ok();
    fleet.kill("worker/agent");
    let _master = master_alone(&fleet);
    until_eq(|| mcp(&fleet, "ps").code, Some(0));
    mcp(&fleet, "deploy app").fails_with("worker");
    assert!(!folder(&fleet, "hub").exists());
}

#[test]
fn only_a_deploy_changes_the_version_that_a_node_was_given_behind_the_masters_back() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &version(&fleet, "v1"));
    master(&fleet, &["backup", "backup.tar"]).ok();
    let check = |fleet: &Fleet, wanted: &str| {
        for words in ["restart app", "stop app", "start app"] {
            mcp(fleet, words).ok();
            assert_eq!(mcp(fleet, "logs app -n 1 --grep ^v").ok().trim(), wanted, "after {words}");
        }
    };
    fleet.define("app", &version(&fleet, "v2"));
    mcp(&fleet, "--direct deploy app").ok();
    check(&fleet, "v2");

    fleet.deploy("app", &version(&fleet, "v3"));
    restore_master(&mut fleet);
    check(&fleet, "v3");
    fleet.define("app", &version(&fleet, "v1"));
    let plan = mcp(&fleet, "plan app").stdout;
    assert!(plan.contains("v3") && plan.contains("v1"), "{plan}");
}

#[test]
fn a_source_that_is_started_by_hand_during_a_move_keeps_the_service_and_its_new_writes() {
    let mut fleet = Fleet::of_processes();
    let (component, gate) = gated(&fleet);
    fleet.deploy("app", &component);
    for (writes, is_source_silent) in [("newer", false), ("newest", true)] {
        fs::remove_file(&gate).unwrap();
        let moving = fleet.mcp_in_background(&["migrate", "app", "--to", "worker"]);
        until(|| moving.stdout() + &moving.stderr(), |told| told.contains("start web: ok"));
        fleet
            .mcp(&["push", fleet.dir().join("ca.pem").to_str().unwrap(), "app"])
            .fails_with("busy with a migrate");
        fleet.kill("master");
        fs::write(&gate, "").unwrap();
        mcp(&fleet, "--direct start app -n hub").ok();
        fs::write(folder(&fleet, "hub").join("file"), writes).unwrap();
        let master = is_source_silent.then(|| {
            fleet.kill("hub/agent");
            master_alone(&fleet)
        });
        if master.is_none() {
            fleet.up();
        }
        moving.finish().fails_with("it stays ");
        drop(master);
        fleet.up();
        until_eq(|| copies(&fleet), ["hub running"]);
        assert_eq!(read(folder(&fleet, "hub").join("file")), writes);
    }
    mcp(&fleet, "migrate app --to worker").ok();
    assert_eq!(read(folder(&fleet, "worker").join("file")), "newest");
}

#[test]
fn a_restored_master_reverts_no_secret_and_starts_no_forgotten_service_empty() {
    let mut fleet = Fleet::of_processes();
    let set = |fleet: &Fleet, value: &str| {
        let file = fleet.home().join("value");
        fs::write(&file, value).unwrap();
        let script = format!("{:?} secret set pw <{file:?}", mcp_testkit::program("mcp"));
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &script]).env("MCP_CONFIG", fleet.dir().join("mcp.toml"));
        mcp_testkit::run(&mut shell).ok();
    };
    set(&fleet, "old");
    fleet.deploy("shop", &(version(&fleet, "$PW") + "secrets = { PW = 'pw' }"));
    master(&fleet, &["backup", "backup.tar"]).ok();
    set(&fleet, "new");
    mcp(&fleet, "deploy shop").ok();
    fleet.deploy("app", &version(&fleet, "v1"));
    for words in ["migrate app --to hub", "undeploy app"] {
        mcp(&fleet, words).ok();
    }
    restore_master(&mut fleet);

    for words in ["deploy shop", "migrate shop"] {
        mcp(&fleet, words).fails_with("a newer value of the secret pw");
    }
    assert_eq!(mcp(&fleet, "logs shop -n 2").ok(), "new\nready\n");
    set(&fleet, "old");
    mcp(&fleet, "deploy shop").ok();
    assert_eq!(mcp(&fleet, "logs shop -n 2").ok(), "old\nready\n");
    mcp(&fleet, "deploy app").fails_with("app last ran on hub");
}

#[test]
fn an_agent_that_has_lost_its_database_still_stops_what_it_is_told_to_remove() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", &format!("echo $$ >pid; {}", crate::IDLE)));
    let pid = read(folder(&fleet, "hub").join("pid")).trim().parse().unwrap();
    fleet.kill("hub/agent");
    mcp(&fleet, "undeploy app").fails_with("is stored");
    for ending in ["", "-wal", "-shm"] {
        let _ = fs::remove_file(fleet.dir().join(format!("hub/state/agent.db{ending}")));
    }
    fleet.up();
    until_eq(|| mcp_testkit::is_alive(pid), false);
}
