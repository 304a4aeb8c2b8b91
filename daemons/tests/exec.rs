//! `mcp exec`, on both runtimes.

use std::process::Command;

use mcp_testkit::{Engine, Fleet, Terminal, on_each_engine, program, run, until, until_eq};

use crate::IDLE;

fn a_command_has_its_streams_its_status_and_the_components_variables(fleet: &Fleet) {
    fleet.deploy(
        "app",
        &(fleet.component("web", IDLE) + "env = ['WORD=hi']\n" + &fleet.component("db", IDLE)),
    );
    let ran =
        fleet.mcp(&["exec", "app/web", "--", "sh", "-c", "echo $WORD \"$0\"; echo oops >&2; exit 7", "a; b"]);
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (Some(7), "hi a; b\n", "oops\n"));

    let mut piped = Command::new("sh");
    piped.args(["-c", "head -c 3000000 /dev/zero | \"$0\" exec app/db -- wc -c"]).arg(program("mcp"));
    piped.env("MCP_CONFIG", fleet.dir().join("mcp.toml"));
    assert_eq!(run(&mut piped).ok().trim(), "3000000");

    assert_ne!(fleet.mcp(&["exec", "app/web", "--", "no-such-program"]).code, Some(0));
    fleet.mcp(&["exec", "app", "--", "true"]).fails_with("name one component: app/db, app/web");
    fleet.mcp(&["stop", "app/db"]).ok();
    fleet.mcp(&["exec", "app/db", "--", "true"]).fails_with("app/db is not running");
    until(|| fleet.mcp(&["events", "app"]).ok(), |events| events.contains("ada ran wc in app/db"));
}

fn a_shell_follows_the_terminals_size_and_ends_with_its_client(fleet: &Fleet) {
    let open = || Terminal::start(fleet.command("mcp").args(["exec", "app/web"]), 91, 23);
    let mut terminal = open();
    terminal.press("while :; do stty size; sleep 0.1; done\r");
    terminal.until_line(&["23 91"]);
    terminal.resize(120, 31);
    terminal.until_line(&["31 120"]);
    terminal.press("\x03");
    until(|| (terminal.press("exit 3\r"), mcp_testkit::is_alive(terminal.pid())), |((), alive)| !alive);
    assert_eq!(terminal.until_exit(), 3);
    assert!(terminal.is_cooked());

    let mut terminal = open();
    terminal.press("echo pid=$$.\r");
    let screen = terminal.until(|screen| screen.lines().any(|line| line.starts_with("pid=")));
    let pid = screen.lines().find_map(|line| line.strip_prefix("pid=")).unwrap().trim_end_matches('.');
    let is_there = || {
        fleet
            .mcp(&["exec", "app/web", "--", "grep", "-q", "State:.[RS]", &format!("/proc/{pid}/status")])
            .code
            == Some(0)
    };
    assert!(is_there());
    drop(terminal);
    until_eq(is_there, false);
}

fn check(fleet: &Fleet) {
    a_command_has_its_streams_its_status_and_the_components_variables(fleet);
    a_shell_follows_the_terminals_size_and_ends_with_its_client(fleet);
}

#[test]
fn commands_and_shells_run_beside_a_process() {
    check(&Fleet::of_processes());
}

on_each_engine!(commands_and_shells_run_in_a_container);
fn commands_and_shells_run_in_a_container(engine: &mut Engine) {
    check(&Fleet::on(engine));
}
