//! Deploys under load, and deploys that go wrong.

use std::fs;

use mcp_testkit::{Engine, Fleet, IMAGE, on_each_engine, until, until_eq};

use crate::{
    IDLE,
    load::{Load, serving, site},
    visitor::{edge, reconfigure},
};

fn load(fleet: &Fleet) -> Load {
    Load::start(&fleet.dir().join("ca.pem"), edge(fleet))
}

fn twenty_deploys_fail_no_request(strategy: &str) {
    let engine = Engine::podman();
    let fleet = Fleet::on(&engine);
    let script = serving().replace("exit 0", "echo bye; exit 0");
    let deploy = |version: &str| {
        fleet.deploy("site", &format!("strategy = '{strategy}'\n{}", site(IMAGE, version, &script)))
    };
    deploy("v0");
    let (load, follower) = (load(&fleet), fleet.mcp_in_background(&["logs", "-f", "site"]));
    until_eq(|| follower.stdout(), "ready\n");
    for version in (1..=20).map(|number| format!("v{number}")) {
        deploy(&version);
        // Nothing reaches the old container once the deploy has ended.
        load.expect(&version);
    }
    let handover = if strategy == "rolling" { "ready\nbye\n" } else { "bye\nready\n" };
    until_eq(|| follower.stdout(), "ready\n".to_owned() + &handover.repeat(20));
    fleet.mcp(&["restart", "site"]).ok();
    let failures = load.failures();
    assert!(failures.is_empty(), "{failures:#?}");
    assert_eq!(engine.containers("site").len(), 1);
    assert!(engine.inspect("site", "web")["Name"].as_str().unwrap().ends_with("-site-web"));
}

#[test]
#[ignore = "needs root and podman"]
fn twenty_rolling_deploys_under_load_fail_no_request() {
    twenty_deploys_fail_no_request("rolling");
}

#[test]
#[ignore = "needs root and podman"]
fn twenty_recreating_deploys_under_load_fail_no_request() {
    twenty_deploys_fail_no_request("recreate");
}

on_each_engine!(a_deploy_that_fails_says_why_and_leaves_the_old_version_serving);
fn a_deploy_that_fails_says_why_and_leaves_the_old_version_serving(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let worker = |version: &str| fleet.component("jobs", IDLE) + &format!("env = ['V={version}']\n");
    fleet.deploy("site", &(worker("1") + &site(IMAGE, "v1", &serving())));
    let (load, before) = (load(&fleet), engine.containers("site"));

    let sick = site(IMAGE, "v2", &serving()) + "[components.health]\nhttp = '/missing'\nstart_within = '1s'";
    let faults = [
        (site("localhost:1/box:typo", "v2", &serving()), "localhost:1/box:typo"),
        (
            site(IMAGE, "v2", "echo no database; exit 3"),
            "exited with status 3 while starting\n  | no database",
        ),
        (sick, "its HTTP check answered 404"),
    ];
    for strategy in ["rolling", "recreate"] {
        for (web, cause) in &faults {
            fleet.define("site", &format!("strategy = '{strategy}'\n{}{web}", worker("2")));
            fleet.mcp(&["deploy", "site"]).fails_with(cause);
            load.expect("v1");
            assert_eq!(engine.containers("site"), before, "the component that was fine is put back too");
        }
    }
    assert_eq!(fleet.row("site", "jobs")["state"], "running");
    assert_eq!(fleet.mcp(&["history", "site", "--json"]).json().as_array().unwrap().len(), 1);

    // With no check of its own, it must answer on its port. This one never will.
    fleet.define("site", &(worker("1") + &site(IMAGE, "v3", IDLE)));
    let stuck = fleet.mcp_in_background(&["deploy", "site"]);
    until(|| stuck.stderr(), |told| told.contains("start web: ok"));
    assert!(fleet.mcp(&["cancel", "site"]).ok().contains("it was cancelled"));
    stuck.finish().fails_with("it was cancelled");
    assert_eq!(engine.containers("site"), before);
    fleet.mcp(&["cancel", "site"]).fails_with("no operation under way");
    let failures = load.failures();
    assert!(failures.is_empty(), "{failures:#?}");
}

on_each_engine!(a_front_that_has_looked_its_backend_up_once_fails_no_request_while_that_is_replaced);
fn a_front_that_has_looked_its_backend_up_once_fails_no_request_while_that_is_replaced(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let front = "exec nc -ll -p 80 -e nc $(nslookup app. | awk '/^Address/ { at = $2 } END { print at }') 80";
    let stack = |version: &str, script: &str| {
        let app = fleet.component("app", script)
            + &format!("env = ['VERSION={version}']\nhealth = {{ tcp = true, port = 80 }}\n");
        app.replace("'1s'", "'10s'")
            + &site(IMAGE, "front", front).replace("env =", "depends_on = ['app']\nenv =")
    };
    fleet.deploy("site", &stack("v1", &serving()));
    let (load, started) = (load(&fleet), fleet.row("site", "web")["started_at"].clone());
    fleet.deploy("site", &stack("v2", &serving()));
    load.expect("v2");
    fleet.define("site", &stack("v3", "exit 1"));
    fleet.mcp(&["deploy", "site"]).fails_with("app exited with status 1");
    fleet.mcp(&["restart", "site/app"]).ok();
    load.expect("v2");
    let failures = load.failures();
    assert!(failures.is_empty(), "{failures:#?}");
    assert_eq!(fleet.row("site", "web")["started_at"], started);
}

#[test]
fn a_service_that_holds_never_runs_its_old_code_again() {
    let mut fleet = Fleet::of_processes();
    let runs = fleet.home().join("runs");
    let define = |fleet: &Fleet, version: &str, rest: &str| {
        let component = fleet.component("app", &format!("echo {version} >>{}; {rest}", runs.display()));
        fleet.define("app", &format!("node = 'worker'\non_failure = 'hold'\n{component}health.exec = ['test', '-e', '{version}.ok']"));
    };
    define(&fleet, "old", &format!("touch old.ok; {IDLE}"));
    fleet.mcp(&["deploy", "app"]).ok();
    define(&fleet, "broken", "exit 1");
    fleet.mcp(&["deploy", "app"]).fails_with("it is held as it is");
    assert_eq!(fleet.mcp(&["history", "app", "--json"]).json()[0]["revision"], 2);

    // Nor does an agent that dies half way put the old back, or call the deploy a success.
    define(&fleet, "slow", IDLE);
    let deploying = fleet.mcp_in_background(&["deploy", "app"]);
    until(|| fs::read_to_string(&runs).unwrap(), |runs| runs.contains("slow"));
    fleet.kill("worker/agent");
    fleet.up();
    assert_eq!(deploying.finish().code, Some(1));
    assert_eq!(fs::read_to_string(&runs).unwrap().matches("old").count(), 1);

    fleet.mcp(&["rollback", "app", "--to", "1"]).ok();
    assert!(fs::read_to_string(&runs).unwrap().ends_with("old\n"));
}

#[test]
fn a_component_that_is_not_restarted_by_policy_comes_back_if_the_agent_dies_while_replacing_it() {
    let mut fleet = Fleet::of_processes();
    let gate = fleet.home().join("gate");
    let app = |fleet: &Fleet, version: &str| {
        let keys = format!(
            "restart = 'no'\nenv = ['V={version}']\nhealth.exec = ['sh', '-c', 'test $V = 1 -o -e {}']",
            gate.display()
        );
        fleet.define("app", &format!("node = 'worker'{}{keys}", fleet.component("app", IDLE)));
    };
    app(&fleet, "1");
    fleet.mcp(&["deploy", "app"]).ok();
    app(&fleet, "2");
    let deploying = fleet.mcp_in_background(&["deploy", "app"]);
    until(|| deploying.stderr(), |told| told.contains("start app: ok"));
    fleet.kill("worker/agent");
    assert_eq!(deploying.finish().code, Some(1));
    fleet.up();
    fleet.until_state("app", "app", "running");
    assert_eq!(fleet.mcp(&["exec", "app", "--", "sh", "-c", "echo $V"]).ok(), "1\n");
}

#[test]
fn deploys_past_a_nodes_limit_wait_their_turn() {
    let mut fleet = Fleet::of_processes();
    reconfigure(&mut fleet, "worker/agent", |it| it.replace("[agent]", "[agent]\nmax_parallel_deploys = 1"));
    let gate = fleet.home().join("gate");
    for service in ["first", "second"] {
        fleet.define(
            service,
            &format!("node = 'worker'{}health.exec = ['test', '-e', {gate:?}]", fleet.component("app", IDLE)),
        );
    }
    let first = fleet.mcp_in_background(&["deploy", "first"]);
    until(|| first.stderr(), |told| told.contains("start app: ok"));
    let second = fleet.mcp_in_background(&["deploy", "second"]);
    until_eq(|| second.stderr().contains("queue"), true);
    assert!(!second.stderr().contains("start"));
    fs::write(&gate, "").unwrap();
    first.finish().ok();
    second.finish().ok();
}
