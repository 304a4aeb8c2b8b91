//! What a node's daemons must take in their stride.

use std::{fs, process::Command};

use mcp_testkit::{Fleet, Signal, is_alive, program, run, signal, until, until_eq};

use crate::{
    IDLE,
    members::{Joiner, last_word},
    visitor::ip,
};

#[test]
fn each_daemon_takes_all_the_open_files_that_it_may() {
    let mut fleet = Fleet::prepare();
    let mut shell = Command::new("sh");
    shell.envs(fleet.command("mcp").get_envs().filter_map(|(name, value)| Some((name, value?))));
    let up = "ulimit -Sn 256; exec \"$0\" local up --json --no-examples --runtime process";
    fleet.summary = run(shell.env_remove("MCP_CONFIG").args(["-c", up]).arg(program("mcp"))).json();
    for daemon in ["master", "hub/agent", "hub/proxy"] {
        let limits = fs::read_to_string(format!("/proc/{}/limits", fleet.pid(daemon))).unwrap();
        let files = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
        let [soft, hard] = [0, 1].map(|column| files.split_whitespace().nth(column).unwrap());
        assert_eq!(soft, hard, "{daemon}");
    }
}

#[test]
fn restarting_an_agent_is_no_error() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &format!("node = 'worker'\n{}", fleet.component("web", IDLE)));
    signal(fleet.pid("worker/agent"), Signal::TERM);
    until_eq(|| is_alive(fleet.pid("worker/agent")), false);
    fleet.up();
    until(|| fleet.mcp(&["restart", "app"]), |ran| ran.code == Some(0));
    let events = fleet.mcp(&["events", "--json"]).ok();
    let mut of_nodes = events.lines().filter(|event| !event.contains("\"operation\""));
    assert!(
        events.contains("\"severity\"") && !of_nodes.any(|event| event.contains("\"error\"")),
        "{events}"
    );
}

#[test]
fn a_failed_first_deploy_does_not_keep_the_service_from_moving_there_later() {
    let fleet = Fleet::of_processes();
    let on = |node: &str, script: &str| format!("node = '{node}'\n{}", fleet.component("web", script));
    fleet.define("app", &on("worker", "exit 1"));
    fleet.mcp(&["deploy", "app"]).fails_with("status 1");
    // As an earlier release, or a crash, would have left it.
    fs::create_dir_all(fleet.dir().join("worker/data/app/rows")).unwrap();

    fleet.deploy("app", &on("hub", &format!("echo kept >>note; {IDLE}")));
    fleet.deploy("app", &on("worker", &format!("echo kept >>note; {IDLE}")));
    until_eq(|| fs::read_to_string(fleet.dir().join("worker/data/app/note")).unwrap(), "kept\nkept\n");
}

#[test]
#[ignore = "needs faketime"]
fn a_fleet_works_again_within_moments_of_a_step_of_its_clocks() {
    let mut fleet = Fleet::prepare();
    let offset = fleet.home().join("offset");
    let step_to = |to: &str| mcp_proto::files::write_atomically(&offset, to, 0o644).unwrap();
    step_to("+0d");
    let library = run(Command::new("faketime").args(["-m", "now", "printenv", "LD_PRELOAD"])).ok();
    fleet.set_env("LD_PRELOAD", library.trim());
    fleet.set_env("FAKETIME_TIMESTAMP_FILE", &offset);
    fleet.set_env("FAKETIME_NO_CACHE", "1");
    fleet.set_env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    fleet.up_with(&["--no-examples", "--runtime", "process"]);

    // Members as a real fleet has them. The local fleet's own tokens are only renewed by `mcp local up`.
    let ash = Joiner::new(&fleet, "ash");
    ash.join(&last_word(fleet.mcp(&["node", "invite", "ash"])), &format!("{}0", ip(&fleet, "hub"))).ok();
    let _agent = ash.start("mcp-agent");
    let config = fleet.home().join("bob.toml");
    let as_bob = |arguments: &[&str]| fleet.mcp(&[&["-c", config.to_str().unwrap()], arguments].concat());
    as_bob(&["login", &last_word(fleet.mcp(&["user", "invite", "bob"]))]).ok();
    let works = || {
        // Each makes a new connection: to the master, and to the agent.
        for command in [&["node", "list"][..], &["--direct", "node", "list"]] {
            until(
                || as_bob(command),
                |ran| ran.stdout.lines().any(|line| line.contains("ash") && line.contains(" healthy")),
            );
        }
    };
    works();
    step_to("+120d");
    works();
}
