//! Operations, end to end, on the process runtime.

use std::fs;

use mcp_testkit::{Fleet, until, until_eq};
use serde_json::json;

use crate::IDLE;

#[test]
fn deploying_one_component_leaves_the_other_running_as_it_was() {
    let fleet = Fleet::of_processes();
    let both = |tag| ["web", "db"].map(|name| fleet.component(name, &format!("echo {tag}; {IDLE}"))).concat();
    assert!(fleet.deploy("app", &both("v1")).starts_with("node: hub\ndeploy: ok\n"));
    let db = fleet.row("app", "db");

    fleet.define("app", &both("v2"));
    fleet.mcp(&["deploy", "app/web"]).ok();
    until_eq(|| fleet.mcp(&["logs", "app/web"]).ok(), "v1\nready\nv2\nready\n");
    assert_eq!(fleet.mcp(&["logs", "app/db"]).ok(), "v1\nready\n");
    assert_eq!(fleet.row("app", "db"), db);

    fleet.mcp(&["restart", "app/web"]).ok();
    fleet.mcp(&["stop", "app/web"]).ok();
    assert_eq!((&fleet.row("app", "web")["state"], fleet.row("app", "db")), (&json!("stopped"), db));
}

#[test]
fn deploys_made_at_once_spread_out_and_then_each_stays_with_its_data() {
    let fleet = Fleet::of_processes();
    let names = ["a", "b", "c", "d"];
    let writer = fleet.component("web", &format!("echo start >> starts; {IDLE}"));
    let deploys = names.map(|name| {
        fleet.define(name, &writer);
        fleet.mcp_in_background(&["deploy", name])
    });
    deploys.into_iter().for_each(|deploy| drop(deploy.finish().ok()));
    let on =
        |node| names.into_iter().filter(|name| fleet.row(name, "web")["node"] == node).collect::<Vec<_>>();
    let (on_hub, on_worker) = (on("hub"), on("worker"));
    assert_eq!((on_hub.len(), on_worker.len()), (2, 2));

    // From here on the hub is the emptier node.
    on_hub.iter().for_each(|name| drop(fleet.mcp(&["undeploy", name]).ok()));
    let service = on_worker[0];
    assert!(fleet.deploy(service, &(writer.clone() + "env = ['NEW=1']")).starts_with("node: worker\n"));
    fleet.mcp(&["undeploy", service]).ok();
    assert!(fleet.mcp(&["deploy", service]).ok().starts_with("node: worker\n"));
    let starts = fleet.dir().join(format!("worker/data/{service}/starts"));
    until_eq(|| fs::read_to_string(&starts).unwrap(), "start\n".repeat(3));
}

#[test]
fn a_stop_changes_one_line_of_the_definition_and_only_if_it_happened() {
    let fleet = Fleet::of_processes();
    let file = fleet
        .define("app", &format!("# why it is here\nactive = true # keep\n{}", fleet.component("web", IDLE)));
    let original = fs::read_to_string(&file).unwrap();
    let text = || fs::read_to_string(&file).unwrap();
    fleet.mcp(&["deploy", "app"]).ok();

    fleet.mcp(&["stop", "app"]).ok();
    assert_eq!(text(), original.replace("active = true", "active = false"));
    fleet.mcp(&["start", "app"]).ok();
    assert_eq!(text(), original);
    fleet.mcp(&["stop", "app/web"]).ok();
    assert_eq!(text(), original);

    fleet.kill("hub/agent");
    fleet.until_state("app", "web", "unreachable");
    fleet.mcp(&["stop", "app"]).fails_with("hub is unreachable");
    assert_eq!(text(), original);
}

#[test]
fn an_unknown_name_or_a_bad_definition_gets_one_message_and_changes_nothing() {
    let fleet = Fleet::of_processes();
    fleet.deploy("wiki", &fleet.component("web", IDLE));
    let before = fleet.mcp(&["ps", "--json"]).json();
    for verb in ["stop", "start", "restart", "logs", "deploy"] {
        fleet
            .mcp(&[verb, "wikki"])
            .fails_with("no service named \"wikki\" is deployed; did you mean \"wiki\"?");
        fleet.mcp(&[verb, "wiki/wbe"]).fails_with("wiki has no component \"wbe\"; did you mean \"web\"?");
    }
    fleet.mcp(&["undeploy", "other"]).fails_with("see `mcp ps`");
    assert_eq!(fleet.mcp(&["stop", "Not_A_Name"]).code, Some(2));

    let process = "[[components]]\nname = 'web'\nruntime = 'process'\n";
    for (definition, cause) in [
        (format!("{process}cmd = ['no-such-program']"), "\"no-such-program\" is not an executable file"),
        (format!("{process}cmd = ['true']"), "set restart = \"on-failure\""),
        (format!("{process}cdm = ['true']"), "bad.toml:5:1"),
        (format!("node = 'wroker'\n{process}cmd = ['true']"), "did you mean \"worker\"?"),
        ("[[components]]\nname = 'web'\nimage = 'nginx'".into(), "hub can't run a container"),
    ] {
        fleet.define("bad", &definition);
        fleet.mcp(&["deploy", "bad"]).fails_with(cause);
        assert!(!fleet.dir().join("worker/data/bad").exists());
    }
    assert_eq!(fleet.mcp(&["ps", "--json"]).json(), before);
}

#[test]
fn a_crash_loop_is_named_and_its_restarts_are_ever_further_apart() {
    let fleet = Fleet::of_processes();
    fleet.deploy(
        "app",
        &fleet.component("web", "date +%s%N >> starts; until [ -e crash ]; do sleep 0.05; done; exit 9"),
    );
    let data = fleet.dir().join("hub/data/app");
    fs::write(data.join("crash"), "").unwrap();

    let row = fleet.until_state("app", "web", "crash-loop");
    assert!(row["detail"].as_str().unwrap().starts_with("exited with status 9"), "{row}");
    let starts: Vec<u64> =
        fs::read_to_string(data.join("starts")).unwrap().lines().map(|it| it.parse().unwrap()).collect();
    // Load can only lengthen a pause, so these lower bounds always hold.
    assert!(starts[1] - starts[0] >= 1_000_000_000 && starts[2] - starts[1] >= 2_000_000_000, "{starts:?}");

    fleet.mcp(&["stop", "app"]).ok();
    assert_eq!(fleet.row("app", "web")["state"], "stopped");
}

#[test]
fn an_active_service_that_has_ended_is_not_called_running() {
    let mut fleet = Fleet::of_processes();
    let job = fleet.component("job", "echo ran >> runs") + "restart = 'on-failure'\n";
    let web = fleet.component("web", "until [ -e crash ]; do sleep 0.05; done; exit 4") + "restart = 'no'\n";
    fleet.deploy("app", &(job + &web));
    let data = fleet.dir().join("hub/data/app");
    fs::write(data.join("crash"), "").unwrap();
    fleet.until_state("app", "job", "exited");
    assert_eq!(fleet.until_state("app", "web", "failed")["started_at"], json!(null));

    fleet.mcp(&["local", "down"]).ok();
    fleet.up();
    fleet.until_state("app", "job", "exited");
    assert_eq!(fs::read_to_string(data.join("runs")).unwrap(), "ran\n");
    fleet.mcp(&["start", "app/job"]).ok();
    until(|| fs::read_to_string(data.join("runs")).unwrap(), |runs| runs == "ran\nran\n");
}

#[test]
fn a_deploy_with_no_file_uses_the_stored_revision() {
    let fleet = Fleet::of_processes();
    let file = fleet.define("app", &fleet.component("web", IDLE));
    let elsewhere = fleet.home().join("elsewhere.toml");
    fs::rename(file, &elsewhere).unwrap();
    fleet
        .mcp(&["deploy", "other", "-f", elsewhere.to_str().unwrap()])
        .fails_with("has name = \"app\", not \"other\"");
    fleet.mcp(&["deploy", "app", "-f", elsewhere.to_str().unwrap()]).ok();
    fleet.mcp(&["undeploy", "app"]).ok();
    assert_eq!(fleet.row("app", "web"), json!(null));
    fleet.mcp(&["deploy", "app"]).ok();
    assert_eq!(fleet.row("app", "web")["state"], "running");
}
