//! The console starting, and stopping, the local fleet.

use mcp_testkit::{Engine, Fleet, Signal, Terminal, is_alive, signal, until_eq};

use crate::driver::{Operator, beside, open_with};

fn open_local(fleet: &Fleet) -> Terminal {
    open_with(fleet.command("mcp-console").arg("--local"))
}

/// The processes whose command line names something in the fleet's folder.
fn daemons(fleet: &Fleet) -> usize {
    let dir = fleet.dir().display().to_string();
    let command_line = |entry: std::fs::DirEntry| std::fs::read_to_string(entry.path().join("cmdline")).ok();
    std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(command_line)
        .filter(|it| it.contains(&dir))
        .count()
}

fn watch_the_examples_and_quit(fleet: &Fleet, runtime: &str) {
    let mut console = open_local(fleet);
    console.until_line(&["services run as", runtime]);
    for node in [["hub", "master"], ["worker", "worker"], ["edge", "edge"]] {
        console.until_line(&[node[0], node[1], "%"]);
    }
    for age in [" 2s ", " 3s "] {
        console.until_line(&["hub", "master", age]);
    }
    console.until_line(&["notes", "not deployed"]);
    console.select("hello");
    console.until_line(&["web", "GET /health 200"]);
    console.press("q");
    assert_eq!(console.until_exit(), 0);
    until_eq(|| daemons(fleet), 0);
}

#[test]
fn with_no_engine_it_shows_three_nodes_and_logs_and_stops_the_fleet_on_quit() {
    watch_the_examples_and_quit(&Fleet::prepare(), "host processes");
}

#[test]
#[ignore = "needs podman and root"]
fn with_podman_the_examples_are_containers() {
    let podman = Engine::podman();
    let mut fleet = Fleet::prepare();
    fleet.set_env("CONTAINER_HOST", format!("unix://{}", podman.socket().display()));
    watch_the_examples_and_quit(&fleet, "containers");
    assert_eq!(podman.run(&["ps", "--quiet"]).ok(), "");

    podman.run(&["rmi", &format!("localhost/mcp-example:v{}", mcp_proto::VERSION)]).ok();
    fleet.up_with(&[]);
    assert_eq!(fleet.row("hello", "web")["state"], "running");
}

#[test]
fn a_fleet_that_was_running_is_left_running() {
    let fleet = Fleet::of_processes();
    let mut console = open_local(&fleet);
    console.press("q");
    assert_eq!(console.until_exit(), 0);
    assert!(is_alive(fleet.pid("master")));
}

#[test]
fn with_no_configuration_it_offers_the_local_fleet_and_stops_it_on_sigterm() {
    let fleet = Fleet::prepare();
    let offered = |answer| {
        let mut console = Terminal::start(&fleet.command("mcp-console"), 120, 36);
        console.until_line(&["Start the local fleet?"]);
        console.press(answer);
        console
    };
    assert_eq!(offered("n\r").until_exit(), 1);
    assert_eq!(daemons(&fleet), 0);

    let mut console = offered("\r");
    console.until_line(&["live", "nodes 3/3"]);
    signal(console.pid(), Signal::TERM);
    assert_eq!(console.until_exit(), 0);
    until_eq(|| daemons(&fleet), 0);
}

#[test]
fn a_hang_up_stops_the_fleet_that_it_started() {
    let fleet = Fleet::prepare();
    let line = r#""$CONSOLE" --local; exit"#;
    let holder = open_with(beside(&fleet, "script", &["-qc", line, "/dev/null"]).env("SHELL", "/bin/sh"));
    signal(holder.pid(), Signal::KILL);
    until_eq(|| daemons(&fleet), 0);
}
