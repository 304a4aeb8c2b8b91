//! Several copies of a service: balanced, updated one at a time, and replaced when their node is lost.

use std::{collections::BTreeSet, fs, time::Instant};

use mcp_testkit::{Fleet, Hosts, IMAGE, Ran, until, until_eq};

use crate::{
    IDLE,
    load::{Load, serving, site},
    visitor::{INTERNAL, dig, ip, reconfigure, web},
};

fn nodes(listed: Ran, state: &str) -> Vec<String> {
    let rows = listed.json().as_array().unwrap().clone();
    rows.iter()
        .filter(|row| row["state"] == state)
        .map(|row| row["node"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
#[ignore = "needs root, podman and nftables"]
fn losing_a_replicas_container_or_node_fails_only_what_was_in_flight() {
    let hosts = Hosts::start();
    let deploy = |version: &str, strategy: &str| {
        hosts.define(
            "site",
            &format!("replicas = 2\nstrategy = '{strategy}'\n{}", site(IMAGE, version, &serving())),
        );
        hosts.mcp(&["deploy", "site"])
    };
    deploy("v1", "rolling").ok();
    let start = || Load::start(&hosts.home.path().join("mcp/mcp.ca.pem"), "100.64.0.3:443");
    let until_balanced = |load: &Load| until_eq(|| BTreeSet::from_iter(load.next(6)).len(), 2);
    let load = start();
    until_balanced(&load);
    deploy("v2", "recreate").ok();
    load.expect("v2");
    assert_eq!(load.failures().len(), 0);

    let (load, elm) = (start(), &hosts.all["elm"]);
    until_balanced(&load);
    elm.podman.run(&["kill", &elm.podman.containers("site")[0]]).ok();
    let killed = Instant::now();
    load.next(20);
    until_balanced(&load);
    assert!(load.failures().iter().all(|visit| visit.began < killed));

    let load = start();
    until_balanced(&load);
    hosts.cut(&elm.addresses);
    let cut = Instant::now();
    load.next(20);
    until_eq(|| hosts.node("elm")["status"].clone(), "unhealthy");
    // The copy that answers can still be changed, and the other catches up.
    deploy("v3", "rolling").fails_with("the deploy is stored");
    load.expect("v3");
    assert!(load.failures().iter().all(|visit| visit.began < cut));
    hosts.mend_links();
    until(
        || elm.podman.inspect("site", "web")["Config"]["Env"].to_string(),
        |env| env.contains("VERSION=v3"),
    );
}

#[test]
fn a_failed_update_of_one_replica_leaves_all_of_them_as_they_were() {
    let fleet = Fleet::of_processes();
    let app = |script: &str| format!("replicas = 2\nstrategy = 'recreate'{}", fleet.component("app", script));
    let version = |node: &str| {
        fs::read_to_string(format!("{}/app/version", fleet.node(node)["data_root"].as_str().unwrap()))
            .unwrap()
    };
    fleet.deploy("app", &app(&format!("echo old >version; {IDLE}")));
    let started = || fleet.mcp(&["ps", "--json"]).json()[1]["started_at"].clone();

    let untouched = started();
    fleet.define("app", &app("exit 1"));
    fleet.mcp(&["deploy", "app"]).fails_with("hub: app exited with status 1");
    assert_eq!(started(), untouched, "the second is not tried once the first has failed");

    fleet.define("app", &app(&format!("echo new >version; case $PWD in */worker/*) exit 1;; esac; {IDLE}")));
    let failed = fleet.mcp(&["deploy", "app"]).fails_with("worker: app exited with status 1");
    assert!(failed.stderr.contains("put back on hub: ok"), "{failed:#?}");
    assert_eq!([version("hub"), version("worker")], ["old\n", "old\n"]);
    assert_eq!(nodes(fleet.mcp(&["ps", "--json"]), "running"), ["hub", "worker"]);
    fleet.define("app", &app(IDLE).replace("replicas = 2", "replicas = 3"));
    fleet.mcp(&["deploy", "app"]).fails_with("too few nodes can take the 3 replicas of app: edge is an edge");
}

#[test]
#[ignore = "needs dig"]
fn every_replica_is_in_the_zone_until_it_is_scaled_away() {
    let fleet = Fleet::of_processes();
    let addresses =
        || BTreeSet::from_iter(dig(&fleet, "edge", &["app.svc.mcp.internal"]).lines().map(str::to_owned));
    fleet.deploy("app", &format!("replicas = 2\n{}{INTERNAL}", web("hello")));
    assert_eq!(addresses(), ["hub", "worker"].map(|node| ip(&fleet, node).to_owned()).into());
    fleet.deploy("app", &(web("hello") + INTERNAL));
    assert_eq!(addresses(), [ip(&fleet, "hub").to_owned()].into());
    assert_eq!(nodes(fleet.mcp(&["ps", "--json"]), "running"), ["hub"]);
}

#[test]
fn exec_reaches_the_copy_on_the_node_that_is_named() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &format!("replicas = 2\n{}", fleet.component("main", IDLE)));
    let exec = |node| fleet.mcp(&["exec", "app", "-n", node, "--", "pwd"]);
    for node in ["hub", "worker"] {
        assert!(exec(node).ok().contains(&format!("/{node}/data/")));
    }
    exec("edge").fails_with("app is not deployed on edge");
    exec("wroker").fails_with("did you mean \"worker\"");
}

#[test]
fn a_copy_whose_node_is_lost_is_replaced_and_the_stale_one_goes_when_it_returns() {
    let mut fleet = Fleet::of_processes();
    reconfigure(&mut fleet, "master", |config| config + "\n[timeouts]\nfailover = '1s'\n");
    let pids = fleet.home().join("pids");
    let script = format!("echo $$ >>{}; {IDLE}", pids.display());
    fleet.deploy("app", &format!("failover = true{}", fleet.component("app", &script)));
    fleet.deploy("tied", &format!("node = 'hub'{}", fleet.component("app", IDLE)));
    let alive = || {
        Vec::from_iter(
            fs::read_to_string(&pids).unwrap().lines().map(|pid| mcp_testkit::is_alive(pid.parse().unwrap())),
        )
    };

    fleet.kill("hub/agent");
    until(
        || fleet.mcp(&["events"]).ok(),
        |events| events.contains("replaced a lost copy of app hub → worker by mcp-master"),
    );
    assert_eq!((alive(), &fleet.row("tied", "app")["node"]), (vec![true, true], &"hub".into()));
    fleet.up();
    until_eq(alive, [false, true]);
    until_eq(|| nodes(fleet.mcp(&["ps", "--json"]), "running"), ["worker", "hub"]);
}
