//! Cancels, crashes and freezes in the middle of an operation.

use std::fs;

use mcp_testkit::{Background, Fleet, Signal, is_alive, signal, until, until_eq};

use super::{copies, ending, folder, gated, mcp, read};
use crate::visitor::{INTERNAL, public, visit, web};

fn until_told(client: &Background, text: &str) {
    until(|| client.stdout() + &client.stderr(), |told| told.contains(text));
}

#[test]
fn a_restore_that_has_begun_to_swap_is_not_cancelled_and_outlives_its_master() {
    let mut fleet = Fleet::of_processes();
    let (home, file) = (fleet.home().to_owned(), folder(&fleet, "hub").join("file"));
    let script = format!(
        "trap 'touch {0}/stopping; while test -e {0}/linger; do sleep 0.05; done; exit' TERM; while :; do sleep 600 & wait; done",
        home.display()
    );
    fleet.deploy("app", &fleet.component("web", &script).replace("'1s'", "'60s'"));
    fs::write(&file, "old").unwrap();
    mcp(&fleet, "snapshot app").ok();

    for kills_master in [false, true] {
        fs::write(&file, "new").unwrap();
        fs::write(home.join("linger"), "").unwrap();
        let restoring = fleet.mcp_in_background(&["snapshot", "restore", "app", "--yes", "--json"]);
        until_eq(|| fs::remove_file(home.join("stopping")).is_ok(), true);
        mcp(&fleet, "cancel app").fails_with("past the point where it could be put back");
        if kills_master {
            signal(fleet.pid("master"), Signal::STOP);
        }
        fs::remove_file(home.join("linger")).unwrap();
        until_eq(|| read(file.clone()), "old");
        if kills_master {
            fleet.kill("master");
            fleet.up();
        }
        assert_eq!(ending(&restoring.finish()), "ok applied");
        until_eq(|| copies(&fleet), ["hub running"]);
    }
}

#[test]
fn a_restore_that_is_cancelled_in_time_changes_nothing() {
    let fleet = Fleet::of_processes();
    let file = folder(&fleet, "hub").join("file");
    fleet.deploy("app", &gated(&fleet).0);
    fs::write(&file, "old").unwrap();
    mcp(&fleet, "snapshot app").ok();
    fs::write(&file, "new").unwrap();
    let started = fleet.row("app", "web")["started_at"].clone();

    signal(fleet.pid("hub/agent"), Signal::STOP);
    let restoring = fleet.mcp_in_background(&["snapshot", "restore", "app", "--yes", "--json"]);
    let cancelling = until(|| fleet.mcp(&["restart", "app/none"]).stderr, |told| told.contains("busy"));
    let cancel = fleet.mcp_in_background(&["cancel", "app"]);
    until_told(&restoring, "cancel");
    signal(fleet.pid("hub/agent"), Signal::CONT);
    assert_eq!(ending(&restoring.finish()), "failed unchanged", "{cancelling}");
    cancel.finish().ok();
    assert_eq!((read(file), fleet.row("app", "web")["started_at"].clone()), ("new".into(), started));
}

/// It is replaced while it serves. Each start adds its process id to the file that is named for its version.
fn rolling(fleet: &Fleet, version: &str) -> String {
    let (home, agent) = (fleet.home().display(), mcp_testkit::program("mcp-agent"));
    let script = format!("echo $$ >>{home}/{version}; exec {agent:?} example web");
    format!(
        "strategy = 'rolling'\n{}env = ['GREETING={version}']\nhealth = {{ exec = ['test', '!', '-e', '{home}/{version}.sick'], start_within = '5m' }}\n{}",
        fleet.component("web", &script),
        public("app.example.test")
    )
}

fn starts(fleet: &Fleet, version: &str) -> Vec<u32> {
    read(fleet.home().join(version)).lines().map(|pid| pid.parse().unwrap()).collect()
}

/// Deploys v1, and begins to deploy v2, which is not healthy until "v2.sick" is removed.
fn stuck_deploy(fleet: &Fleet) -> Background {
    fleet.deploy("app", &rolling(fleet, "v1"));
    fs::write(fleet.home().join("v2.sick"), "").unwrap();
    fleet.define("app", &rolling(fleet, "v2"));
    let deploying = fleet.mcp_in_background(&["deploy", "app", "--json"]);
    until_eq(|| starts(fleet, "v2").len(), 1);
    deploying
}

#[test]
fn the_serving_version_is_restarted_while_its_replacement_fails_its_check() {
    let fleet = Fleet::of_processes();
    let deploying = stuck_deploy(&fleet);
    signal(starts(&fleet, "v1")[0], Signal::KILL);
    until_eq(|| (starts(&fleet, "v1").len(), fleet.row("app", "web")["restarts"].as_u64()), (2, Some(1)));
    until(|| visit(&fleet, "app.example.test"), |page| page.contains("v1"));
    assert!(is_alive(deploying.pid()));
    mcp(&fleet, "cancel app").ok();
    assert_eq!(ending(&deploying.finish()), "failed unchanged");
    assert_eq!(starts(&fleet, "v1").len(), 2);
}

#[test]
fn an_agent_that_thaws_after_its_deploy_has_failed_never_stops_the_old_version() {
    let fleet = Fleet::of_processes();
    let deploying = stuck_deploy(&fleet);
    signal(fleet.pid("hub/agent"), Signal::STOP);
    fs::remove_file(fleet.home().join("v2.sick")).unwrap();
    assert_eq!(ending(&deploying.finish()), "failed unchanged");
    signal(fleet.pid("hub/agent"), Signal::CONT);

    until_eq(|| is_alive(starts(&fleet, "v2")[0]), false);
    fleet.until_state("app", "web", "running");
    // It is queued behind whatever the node was still owed.
    mcp(&fleet, "start app").ok();
    assert!(matches!(starts(&fleet, "v1")[..], [only] if is_alive(only)));
    assert!(visit(&fleet, "app.example.test").contains("v1"));
}

#[test]
fn a_deploy_whose_proxy_dies_says_which_version_is_live() {
    let fleet = Fleet::of_processes();
    let deploying = stuck_deploy(&fleet);
    fleet.kill("hub/proxy");
    fs::remove_file(fleet.home().join("v2.sick")).unwrap();
    assert_eq!(ending(&deploying.finish()), "failed applied");
    assert_eq!(mcp(&fleet, "history app --json").json()[0]["revision"], 2);

    fleet.define("app", &(web("v3") + INTERNAL));
    let told = mcp(&fleet, "deploy app");
    let revision = mcp(&fleet, "history app --json").json()[0]["revision"].clone();
    assert_eq!(told.stderr.contains("cannot deploy"), revision == 2, "{told:#?}");
}

#[test]
fn a_drain_outlives_its_client_and_its_master() {
    let mut fleet = Fleet::of_processes();
    let (component, gate) = gated(&fleet);
    for name in ["app", "blog"] {
        fleet.deploy(name, &component);
        mcp(&fleet, &format!("migrate {name} --to worker"));
    }
    fs::remove_file(&gate).unwrap();
    let draining = fleet.mcp_in_background(&["node", "drain", "worker"]);
    until_eq(|| folder(&fleet, "hub").exists(), true);
    drop(draining);
    fleet.kill("master");
    fs::write(&gate, "").unwrap();
    fleet.up();
    until_eq(|| copies(&fleet), ["hub running", "hub running"]);
}
