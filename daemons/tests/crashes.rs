//! Daemons that die, or lose what they stored.

use std::{
    fs,
    time::{Duration, Instant},
};

use mcp_testkit::{Fleet, Signal, is_alive, signal, until, until_eq};
use serde_json::json;

use crate::IDLE;

/// Writes its process id into the data folder, and then idles.
fn traceable(fleet: &Fleet, tag: &str) -> String {
    fleet.component("web", &format!("echo $$ >> {tag}.pids; {IDLE}"))
}

/// The processes of `app` with this tag that are alive.
fn living(fleet: &Fleet, tag: &str) -> Vec<u32> {
    let pids = fs::read_to_string(fleet.dir().join(format!("hub/data/app/{tag}.pids"))).unwrap_or_default();
    pids.lines().map(|pid| pid.parse().unwrap()).filter(|pid| is_alive(*pid)).collect()
}

pub fn lose_database(fleet: &Fleet, database: &str) {
    for suffix in ["", "-wal", "-shm"] {
        let _ = fs::remove_file(fleet.dir().join(format!("{database}{suffix}")));
    }
}

#[test]
fn an_agent_restarts_a_process_with_no_master_and_keeps_it_through_its_own_death() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &traceable(&fleet, "v1"));
    let first = until(|| living(&fleet, "v1"), |pids| pids.len() == 1);

    fleet.kill("master");
    signal(first[0], Signal::KILL);
    let second = until(|| living(&fleet, "v1"), |pids| pids.len() == 1 && *pids != first);
    until(|| fleet.mcp(&["--direct", "ps", "--json"]).json(), |rows| rows[0]["restarts"] == 1);

    fleet.kill("hub/agent");
    fleet.up();
    assert_eq!(fleet.until_state("app", "web", "running")["restarts"], 1);
    assert_eq!(living(&fleet, "v1"), second);

    // The new agent did not start this process, and still hears of its end.
    signal(second[0], Signal::KILL);
    until(|| living(&fleet, "v1"), |pids| pids.len() == 1 && *pids != second);
}

#[test]
fn a_deploy_is_finished_though_its_client_master_or_agent_is_killed_half_way() {
    let mut fleet = Fleet::of_processes();
    // It holds up its own stop until the test lets it go, which keeps the next deploy half done.
    let slow = |tag: &str| {
        let stop = format!("touch {tag}.stopping; until [ -e {tag}.go ]; do sleep 0.05; done; exit");
        let script = format!("trap '{stop}' TERM; echo $$ >> {tag}.pids; while :; do sleep 600 & wait; done");
        fleet.component("web", &script).replace("'1s'", "'50s'")
    };
    let versions = ["v0", "v1", "v2"].map(slow);
    let data = fleet.dir().join("hub/data/app");
    fleet.deploy("app", &versions[0]);

    for (old, victim) in ["client", "master", "hub/agent"].into_iter().enumerate() {
        let (before, after) = (format!("v{old}"), format!("v{}", old + 1));
        until_eq(|| living(&fleet, &before).len(), 1);
        fleet.define("app", &versions.get(old + 1).cloned().unwrap_or_else(|| traceable(&fleet, "v3")));
        let deploy = fleet.mcp_in_background(&["deploy", "app"]);
        until_eq(|| data.join(format!("{before}.stopping")).exists(), true);
        fleet.mcp(&["stop", "app"]).fails_with("busy with a deploy by ada");

        let deploy = (victim != "client").then_some(deploy);
        if deploy.is_some() {
            fleet.kill(victim);
            fleet.up();
        }
        fs::write(data.join(format!("{before}.go")), "").unwrap();
        deploy.map(|deploy| deploy.finish().ok());
        until_eq(|| [&before, &after].map(|tag| living(&fleet, tag).len()), [0, 1]);
        until(|| fleet.mcp(&["start", "app"]), |start| start.code == Some(0));
    }
}

#[test]
fn an_undeploy_with_the_node_down_is_carried_out_when_it_returns() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &traceable(&fleet, "v1"));
    fleet.kill("hub/agent");
    fleet.until_state("app", "web", "unreachable");
    fleet.mcp(&["undeploy", "app"]).fails_with("the undeploy is stored");
    assert_eq!(living(&fleet, "v1").len(), 1);

    fleet.kill("master");
    fleet.up();
    until_eq(|| living(&fleet, "v1").len(), 0);
    until_eq(|| fleet.mcp(&["ps", "--json"]).json(), json!([]));
}

#[test]
fn a_master_that_lost_its_database_finds_its_nodes_and_removes_nothing() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &traceable(&fleet, "v1"));
    let before = until(|| living(&fleet, "v1"), |pids| pids.len() == 1);
    fleet.kill("master");
    lose_database(&fleet, "master/state/master.db");
    fleet.up();

    fleet.until_state("app", "web", "running");
    fleet.mcp(&["undeploy", "app"]).fails_with("the master has no record of app");
    fleet.mcp(&["deploy", "app"]).ok();
    assert_eq!(living(&fleet, "v1"), before);
}

#[test]
fn an_agent_that_lost_its_database_is_told_again_and_keeps_what_runs() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &traceable(&fleet, "v1"));
    let before = until(|| living(&fleet, "v1"), |pids| pids.len() == 1);
    fleet.kill("hub/agent");
    lose_database(&fleet, "hub/state/agent.db");
    fleet.up();
    fleet.until_state("app", "web", "running");
    assert_eq!(living(&fleet, "v1"), before);
}

#[test]
fn sigterm_ends_a_daemon_without_waiting_for_its_streams_or_timers() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &traceable(&fleet, "v1"));
    let follower = fleet.mcp_in_background(&["logs", "-f", "app"]);
    until_eq(|| follower.stdout(), "ready\n");

    // The hub has open streams, the master has a client, and the worker is then asleep between retries.
    for daemon in ["hub/agent", "master", "worker/agent"] {
        let asked = Instant::now();
        signal(fleet.pid(daemon), Signal::TERM);
        until_eq(|| is_alive(fleet.pid(daemon)), false);
        assert!(asked.elapsed() < Duration::from_secs(2), "{daemon} took {:?}", asked.elapsed());
    }
    assert_eq!(living(&fleet, "v1").len(), 1);
}
