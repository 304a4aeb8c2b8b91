//! Services on real engines, each step checked against the engine itself.

use std::{fs, net::TcpListener, process::Command};

use mcp_testkit::{Brand, Engine, Fleet, IMAGE, free_port, on_each_engine, run, until, until_eq};
use serde_json::{Value, json};

use crate::IDLE;

fn run_of(engine: &Engine, service: &str, component: &str) -> (Value, Value) {
    let container = engine.inspect(service, component);
    assert_eq!(container["State"]["Running"], true, "{container}");
    (container["Id"].clone(), container["State"]["StartedAt"].clone())
}

fn fetch(port: u16, path: &str) -> String {
    run(Command::new("curl").args([
        "-sS",
        "--noproxy",
        "*",
        "-m",
        "5",
        &format!("http://127.0.0.1:{port}{path}"),
    ]))
    .stdout
}

on_each_engine!(every_way_back_up_keeps_the_ports_variables_and_volumes_of_the_deploy);
fn every_way_back_up_keeps_the_ports_variables_and_volumes_of_the_deploy(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let port = free_port();
    let script = "echo $WORD $PORT >> /data/starts; httpd -p 80 -h /data; ".to_owned() + IDLE;
    let keys = format!(
        "env = ['WORD=hi']\nvolumes = ['./state:/data']\nports = ['127.0.0.1:{port}:80']\nroutes = [{{ port = 8443 }}]"
    );
    fleet.deploy("web", &(fleet.component("app", &script) + &keys));
    let line =
        until(|| fetch(port, "/starts"), |text| text.starts_with("hi ") && text.len() == "hi 12345\n".len());
    let id = || engine.containers("web").remove(0);

    fleet.mcp(&["restart", "web"]).ok();
    until_eq(|| fetch(port, "/starts"), line.repeat(2));

    fleet.mcp(&["stop", "web"]).ok();
    assert_eq!(engine.inspect("web", "app")["State"]["Running"], false);
    fleet.mcp(&["start", "web"]).ok();
    until_eq(|| fetch(port, "/starts"), line.repeat(3));

    engine.run(&["kill", &id()]).ok();
    until_eq(|| fetch(port, "/starts"), line.repeat(4));

    let removed = id();
    engine.remove(&removed);
    until_eq(|| fetch(port, "/starts"), line.repeat(5));
    assert_ne!(id(), removed);
    until_eq(|| fleet.row("web", "app")["restarts"].clone(), 2);

    fleet.mcp(&["undeploy", "web"]).ok();
    assert_eq!(engine.containers("web"), [""; 0]);
    assert_eq!(fs::read_to_string(fleet.dir().join("hub/data/web/state/starts")).unwrap(), line.repeat(5));
}

on_each_engine!(containers_outlive_master_and_agent_and_are_neither_recreated_nor_forgotten);
fn containers_outlive_master_and_agent_and_are_neither_recreated_nor_forgotten(engine: &mut Engine) {
    let mut fleet = Fleet::on(engine);
    fleet.deploy("app", &(fleet.component("web", IDLE) + &fleet.component("idle", IDLE)));
    fleet.mcp(&["stop", "app/idle"]).ok();
    let (before, listed) = (run_of(engine, "app", "web"), fleet.mcp(&["ps", "--json"]).json());

    for daemons in [&["master"][..], &["hub/agent"], &["master", "hub/agent"]] {
        daemons.iter().for_each(|daemon| fleet.kill(daemon));
        assert_eq!(run_of(engine, "app", "web"), before);
        fleet.up();
        until_eq(|| fleet.mcp(&["ps", "--json"]).json(), listed.clone());
        assert_eq!(run_of(engine, "app", "web"), before);
        assert_eq!(engine.inspect("app", "idle")["State"]["Running"], false);
    }
}

on_each_engine!(a_deploy_that_cannot_work_says_why_and_leaves_nothing);
fn a_deploy_that_cannot_work_says_why_and_leaves_nothing(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let good = fleet.component("first", IDLE) + "volumes = ['db:/db']\nnetwork = 'inner'\n";
    let second = |keys: &str| format!("[[components]]\nname = 'second'\n{keys}");
    for (bad, cause) in [
        (second("image = '127.0.0.1:1/absent:v1'"), "cannot pull 127.0.0.1:1/absent:v1".to_owned()),
        (
            second(&format!("image = '{IMAGE}'\ncmd = ['nope']")),
            "the command \"nope\" is not in the image".into(),
        ),
        (
            fleet.component("second", "echo no config >&2; exit 7"),
            "status 7 as soon as it started\n  | no config".into(),
        ),
        (
            fleet.component("second", IDLE) + &format!("ports = ['127.0.0.1:{port}:80']"),
            format!("{port} is already in use"),
        ),
        (fleet.component("second", IDLE) + "volumes = ['/etc:/host']", "allowed_mounts".into()),
    ] {
        fleet.define("app", &(good.clone() + &bad));
        fleet.mcp(&["deploy", "app"]).fails_with(&cause);
        assert_eq!(engine.containers("app"), [""; 0]);
        assert_eq!(fleet.mcp(&["ps", "--json"]).json(), json!([]));
        assert!(!fleet.dir().join("hub/data/app").exists());
        assert!(!engine.has("network", "inner"));
    }
}

on_each_engine!(a_redeploy_replaces_only_what_changed_and_a_failed_one_restores_it);
fn a_redeploy_replaces_only_what_changed_and_a_failed_one_restores_it(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let definition =
        |web: &str| fleet.component("web", web) + &fleet.component("db", IDLE) + "volumes = ['db:/db']";
    fleet.deploy("app", &definition(IDLE));
    let (web, db) = (run_of(engine, "app", "web"), run_of(engine, "app", "db"));
    let name = engine.inspect("app", "web")["Name"].clone();

    fleet.deploy("app", &definition(IDLE));
    assert_eq!(run_of(engine, "app", "web"), web);

    fleet.define("app", &definition("exit 1"));
    fleet.mcp(&["deploy", "app"]).fails_with("restore web: ok");
    assert_eq!((run_of(engine, "app", "web").0, engine.containers("app").len()), (web.0.clone(), 2));

    engine.run(&["pause", web.0.as_str().unwrap()]).ok();
    fleet.mcp(&["start", "app"]).ok();
    assert_eq!(fleet.row("app", "web")["state"], "running");

    // The tag moves. That replaces the component with no volume, and not the database.
    engine.import(IMAGE, "page of v2");
    fleet.deploy("app", &definition(IDLE));
    assert_ne!(run_of(engine, "app", "web").0, web.0);
    assert_eq!((&engine.inspect("app", "web")["Name"], engine.containers("app").len()), (&name, 2));
    assert_eq!(run_of(engine, "app", "db"), db);
}

on_each_engine!(a_name_that_is_taken_is_refused_and_its_holder_left_alone);
fn a_name_that_is_taken_is_refused_and_its_holder_left_alone(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let on_hub = |component| format!("node = 'hub'\n{}", fleet.component(component, IDLE));
    fleet.deploy("a-b", &on_hub("c"));
    let holder = run_of(engine, "a-b", "c");
    fleet.define("a", &on_hub("b-c"));
    fleet.mcp(&["deploy", "a"]).fails_with("is taken by a-b/c");
    assert_eq!(run_of(engine, "a-b", "c"), holder);

    let foreign = engine.inspect("a-b", "c")["Name"].as_str().unwrap().replace("a-b-c", "x-y");
    engine.run(&["create", "--name", &foreign, IMAGE, "true"]).ok();
    fleet.define("x", &on_hub("y"));
    fleet.mcp(&["deploy", "x"]).fails_with("a container that MCP does not manage");
    assert!(engine.has("container", &foreign));
}

on_each_engine!(while_the_engine_is_silent_nothing_is_called_running);
fn while_the_engine_is_silent_nothing_is_called_running(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    fleet.deploy("app", &fleet.component("web", IDLE));
    let before = run_of(engine, "app", "web");

    engine.kill_service();
    fleet.until_state("app", "web", "unknown");
    until(|| fleet.mcp(&["node", "list"]).stderr, |warnings| warnings.contains("hub is degraded"));
    engine.start_service();
    fleet.until_state("app", "web", "running");
    let after = run_of(engine, "app", "web");
    // Docker stops its containers when it stops.
    assert_eq!((after.0, after.1 == before.1), (before.0, engine.brand == Brand::Podman));
}

#[test]
#[ignore = "needs root and podman"]
fn the_local_fleet_starts_podman_itself_and_runs_its_examples_as_containers() {
    let engine = Engine::podman();
    let mut fleet = Fleet::prepare();
    fleet.set_env("CONTAINER_HOST", "");
    engine.environment().into_iter().for_each(|(name, file)| fleet.set_env(name, file));
    fleet.up_with(&[]);
    assert_eq!(fleet.summary["runtime"], "engine");
    run_of(&engine, "hello", "web");
    until(|| fleet.mcp(&["logs", "primes"]).ok(), |log| log.contains("primes from 1000000"));

    fleet.mcp(&["local", "down"]).ok();
    assert_eq!(engine.run(&["ps", "--all", "--quiet"]).ok(), "");
    fleet.up();
    fleet.until_state("hello", "web", "running");
}
