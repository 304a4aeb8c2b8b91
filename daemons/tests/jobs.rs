//! Scheduled runs and one-offs, on real engines and real clocks.

use std::{fs, time::Duration};

use mcp_testkit::{Engine, Fleet, Signal, Terminal, on_each_engine, signal, until, until_eq, until_within};
use serde_json::{Value, json};

use crate::{IDLE, alerts::record_alerts};

/// Cron's shortest step, and the usual deadline.
const NEXT_MINUTE: Duration = Duration::from_secs(120);
/// It comes once in four years, so only a test starts it.
const SELDOM: &str = "schedule = '0 0 29 2 *'\n";

fn job(fleet: &Fleet) -> Value {
    fleet.mcp(&["jobs", "--json"]).json()[0].take()
}

fn runs(fleet: &Fleet, key: &str) -> Vec<Value> {
    job(fleet)["runs"].as_array().into_iter().flatten().map(|run| run[key].clone()).collect()
}

#[test]
#[ignore = "needs root and podman"]
fn a_run_happens_with_the_master_dead_and_its_failure_is_shown_when_it_returns() {
    let engine = Engine::podman();
    let mut fleet = Fleet::on(&engine);
    let alerts = record_alerts(&mut fleet, "");
    let script = "test -e /data/armed || exit 0; echo no space >&2; touch /data/failed; exit 3";
    fleet.deploy(
        "app",
        &(fleet.component("sweep", script) + "schedule = '* * * * *'\nvolumes = ['./data:/data']"),
    );
    let (data, before) = (fleet.dir().join("hub/data/app/data"), job(&fleet));
    assert_eq!(
        [&before["service"], &before["component"], &before["schedule"]],
        ["app", "sweep", "* * * * *"]
    );
    assert!(before["next_run"].as_str().unwrap().ends_with(":00Z"), "{before}");

    fleet.kill("master");
    fs::create_dir_all(&data).unwrap();
    fs::write(data.join("armed"), "").unwrap();
    until_within(NEXT_MINUTE, || data.join("failed").exists(), |has_run| *has_run);
    until_eq(|| engine.containers("app").len(), 0);
    fleet.up();
    until_eq(|| alerts("job-failed"), ["firing app/sweep"]);
    let failed =
        job(&fleet)["runs"].as_array().unwrap().iter().find(|run| run["exit_code"] == 3).unwrap().clone();
    assert!(failed["started_at"].as_str() <= failed["finished_at"].as_str(), "{failed}");
    assert!(fleet.mcp(&["jobs"]).ok().contains("exited with status 3"));
    assert_eq!(fleet.mcp(&["logs", "app", "--run", &failed["number"].to_string()]).ok(), "no space\n");

    fs::remove_file(data.join("armed")).unwrap();
    until(|| fleet.mcp(&["run", "app"]), |ran| ran.code == Some(0));
    until_eq(|| alerts("job-failed"), ["firing app/sweep", "resolved app/sweep"]);
}

#[test]
fn of_several_copies_one_runs_it_and_a_move_waits_for_a_run_and_repeats_none() {
    let fleet = Fleet::of_processes();
    let (tally, gate) = (fleet.home().join("tally"), fleet.home().join("gate"));
    let script = format!("echo $PWD | tee -a {tally:?}; until test -e {gate:?}; do sleep 0.1; done");
    let lines = || fs::read_to_string(&tally).unwrap_or_default().lines().count();
    let app = fleet.component("web", IDLE) + &fleet.component("sweep", &script) + "schedule = '* * * * *'";
    fleet.deploy("app", &format!("replicas = 2\n{app}"));
    until_within(NEXT_MINUTE, || runs(&fleet, "outcome"), |runs| *runs == ["running"]);
    fleet.mcp(&["run", "app/sweep"]).fails_with("run 1 is under way");
    fs::write(&gate, "").unwrap();
    until(|| runs(&fleet, "exit_code"), |codes| codes[0] == 0);

    fleet.deploy("app", &app);
    until(|| job(&fleet), |job| job["next_run"].is_string());
    fs::remove_file(&gate).unwrap();
    let _asked = fleet.mcp_in_background(&["run", "app/sweep"]);
    until(|| runs(&fleet, "outcome"), |runs| runs.last().unwrap() == "running");
    let to = if job(&fleet)["node"] == "hub" { "worker" } else { "hub" };
    let begin_move = || {
        let moving = fleet.mcp_in_background(&["migrate", "app", "--to", to]);
        until(|| fleet.mcp(&["list", "--json"]).json()[0]["operation"].clone(), Value::is_string);
        moving
    };
    let cancelled = begin_move();
    fleet.mcp(&["cancel", "app"]).ok();
    assert_ne!(cancelled.finish().code, Some(0));
    assert!(job(&fleet)["next_run"].is_string());
    let moving = begin_move();
    assert_eq!(runs(&fleet, "outcome").last().unwrap(), "running");
    fs::write(&gate, "").unwrap();
    moving.finish().ok();
    until(|| job(&fleet), |job| job["node"] == to && job["next_run"].is_string());
    until(
        || (runs(&fleet, "exit_code"), lines()),
        |(codes, lines)| codes.len() == *lines && codes.iter().all(|it| it == 0),
    );
    assert!(fleet.mcp(&["logs", "app/sweep", "--run", "1"]).ok().ends_with("/data/app\n"));
    let due = Vec::from_iter(runs(&fleet, "due_at").into_iter().filter(Value::is_string));
    assert!(due.windows(2).all(|pair| pair[0].as_str() < pair[1].as_str()), "{due:?}");
}

on_each_engine!(a_run_outlasts_a_deploy_and_its_agent_and_ends_at_its_timeout);
fn a_run_outlasts_a_deploy_and_its_agent_and_ends_at_its_timeout(engine: &mut Engine) {
    let mut fleet = Fleet::on(engine);
    let sweep = |fleet: &Fleet, word: &str, keys: &str| {
        let script = format!("echo {word}; until rm /data/gate 2>/dev/null; do sleep 0.1; done; echo done");
        fleet.deploy(
            "app",
            &format!("{}{SELDOM}volumes = ['./data:/data']\n{keys}", fleet.component("sweep", &script)),
        );
    };
    sweep(&fleet, "old", "");
    assert_eq!((engine.containers("app").len(), &fleet.row("app", "sweep")["state"]), (0, &json!("waiting")));
    let asked = fleet.mcp_in_background(&["run", "app"]);
    until_eq(|| asked.stdout(), "old\n");
    sweep(&fleet, "new", "");
    fleet.kill("hub/agent");
    assert_ne!(asked.finish().code, Some(0));
    fs::write(fleet.dir().join("hub/data/app/data/gate"), "").unwrap();
    until_eq(|| engine.inspect("app", "sweep")["State"]["Running"].clone(), false);
    fleet.up();
    until_eq(|| runs(&fleet, "exit_code"), [0]);

    sweep(&fleet, "new", "timeout = '2s'");
    assert_eq!(fleet.mcp(&["run", "app"]).stdout, "new\n");
    until_eq(|| runs(&fleet, "error"), [Value::Null, json!("took over its timeout of 2s")]);
    assert_eq!(fleet.mcp(&["logs", "app", "--run", "1"]).ok(), "old\ndone\n");
    assert_eq!(engine.containers("app"), [""; 0]);
}

fn a_one_off_has_its_components_setting_and_ends_with_its_status(fleet: &Fleet, keys: &str) {
    let value = fleet.home().join("value");
    fs::write(&value, "s3cret").unwrap();
    mcp_testkit::run(
        fleet
            .command("/bin/sh")
            .args(["-c", "\"$0\" secret set key < \"$1\""])
            .arg(mcp_testkit::program("mcp"))
            .arg(value),
    )
    .ok();
    let web = fleet.component("web", IDLE) + "env = { WORD = 'hi' }\nsecrets = { KEY = 'key' }\n" + keys;
    fleet.deploy("app", &(web + &fleet.component("db", IDLE)));
    let run = |script: &str| fleet.mcp(&["run", "app/web", "--", "sh", "-c", script]);
    let ran = run("echo $WORD $KEY | tee mark; echo oops >&2; exit 7");
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (Some(7), "hi s3cret\n", "oops\n"));
    assert_eq!(fleet.mcp(&["exec", "app/web", "--", "cat", "mark"]).ok(), "hi s3cret\n");
    assert_ne!(fleet.mcp(&["run", "app/web", "--", "no-such-program"]).code, Some(0));
    fleet.mcp(&["run", "app", "--", "true"]).fails_with("app/db, app/web");

    fleet.mcp(&["stop", "app/web"]).ok();
    assert_eq!(run("cat mark").ok(), "hi s3cret\n");
    let piped = "head -c 3000000 /dev/zero | \"$0\" run app/web -- wc -c";
    assert_eq!(
        mcp_testkit::run(fleet.command("/bin/sh").args(["-c", piped]).arg(mcp_testkit::program("mcp")))
            .ok()
            .trim(),
        "3000000"
    );
    let mut terminal = Terminal::start(fleet.command("mcp").args(["run", "app/web", "--", "sh"]), 91, 23);
    terminal.press("stty size; exit 3\r");
    terminal.until_line(&["23 91"]);
    assert_eq!(terminal.until_exit(), 3);
    assert_eq!(fleet.row("app", "web")["state"], "stopped");
    assert!(fleet.mcp(&["audit"]).ok().contains("ran wc in a one-off instance of app/web"));
}

#[test]
fn a_one_off_runs_as_a_process_and_leaves_nothing_whoever_dies() {
    let mut fleet = Fleet::of_processes();
    a_one_off_has_its_components_setting_and_ends_with_its_status(&fleet, "");
    for victim in ["command", "client", "hub/agent"] {
        let script = format!("sleep 600 & echo $!; {}", if victim == "command" { "exit 3" } else { "wait" });
        let client = fleet.mcp_in_background(&["run", "app/web", "--", "sh", "-c", &script]);
        let child = until(|| client.stdout(), |said| said.ends_with('\n')).trim().parse().unwrap();
        match victim {
            "command" => assert_eq!(client.finish().code, Some(3)),
            "client" => signal(client.pid(), Signal::KILL),
            agent => {
                fleet.kill(agent);
                fleet.up();
            }
        }
        until_eq(|| mcp_testkit::is_alive(child), false);
    }
}

on_each_engine!(a_one_off_runs_in_a_container_and_leaves_nothing_whoever_dies);
fn a_one_off_runs_in_a_container_and_leaves_nothing_whoever_dies(engine: &mut Engine) {
    let mut fleet = Fleet::on(engine);
    a_one_off_has_its_components_setting_and_ends_with_its_status(
        &fleet,
        "volumes = ['data:/data']\nworking_dir = '/data'",
    );
    let pinged = fleet.mcp(&["run", "app/web", "--", "ping", "-c1", "db"]);
    assert!(pinged.stdout.contains("PING db ("), "{pinged:#?}");
    let usual = engine.containers("app");
    assert_eq!(usual.len(), 2);
    for victim in ["client", "master", "hub/agent"] {
        let client = fleet.mcp_in_background(&["run", "app/web", "--", "sh", "-c", IDLE]);
        until_eq(|| client.stdout(), "ready\n");
        if victim == "client" {
            signal(client.pid(), Signal::KILL);
        } else {
            fleet.kill(victim);
            fleet.up();
        }
        assert_ne!(client.finish().code, Some(0));
        until_eq(|| engine.containers("app"), usual.clone());
        fleet.until_state("app", "db", "running");
    }
}
