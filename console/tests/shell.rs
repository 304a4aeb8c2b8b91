//! A shell in a component, from the console and from `mcp`.

use mcp_testkit::{Engine, Fleet, Terminal};

use crate::driver::{IDLE, Operator, fleet_running, open};

/// Works in the shell that `terminal` is 120 by 36 for, and leaves it with status 7.
fn work_and_leave(terminal: &mut Terminal) {
    terminal.until(|screen| screen.trim_end().ends_with(['#', '$']));
    let size_is =
        |size| format!("until [ \"$(stty size)\" = '{size}' ]; do sleep 0.1; done; echo is $(stty size)\r");
    terminal.press(&size_is("36 120"));
    terminal.until_line(&["is 36 120"]);
    terminal.resize(100, 30);
    terminal.press(&size_is("30 100"));
    terminal.until_line(&["is 30 100"]);
    terminal.press("exit 7\r");
}

fn use_a_shell_from_the_console(fleet: &Fleet) {
    let mut console = open(fleet);
    console.select("app");
    console.press("x");
    console.until_line(&["A shell in app"]);
    work_and_leave(&mut console);
    console.until_line(&["the shell in app ended with status 7"]);
    console.until(|screen| screen.lines().nth(1).is_some_and(|line| line.chars().count() == 100));
    console.press("q");
    assert_eq!(console.until_exit(), 0);
    console.assert_given_back();
}

#[test]
fn a_shell_gets_every_key_and_resize_and_its_status_is_shown() {
    use_a_shell_from_the_console(&fleet_running(IDLE));
}

#[test]
#[ignore = "needs podman and root"]
fn a_shell_in_a_container_does_too() {
    let podman = Engine::podman();
    let fleet = Fleet::on(&podman);
    fleet.deploy("app", &fleet.component("main", IDLE));
    use_a_shell_from_the_console(&fleet);
}

#[test]
fn mcp_exec_on_a_terminal_resizes_and_exits_as_its_command_did() {
    let fleet = fleet_running(IDLE);
    let mut terminal = Terminal::start(fleet.command("mcp").args(["exec", "app", "--", "sh"]), 120, 36);
    work_and_leave(&mut terminal);
    assert_eq!(terminal.until_exit(), 7);
    terminal.assert_given_back();
}

#[test]
fn a_key_of_the_users_own_gets_the_selection_and_any_mcp_command_can_be_run() {
    let fleet = fleet_running(IDLE);
    let seen = fleet.home().join("seen");
    let command = format!(r#"'echo "$MCP_SERVICE on $MCP_NODE" > {seen:?}'"#);
    fleet.edit("mcp.toml", |config| {
        format!("{config}\n[[console.commands]]\nname = 'note'\nkey = 'B'\nrun = {command}\n")
    });
    let mut console = open(&fleet);
    console.select("app");
    console.press(":mcp stop app\r");
    console.until_line(&["on local"]);
    console.press("y");
    console.until_line(&["stop: ok"]);
    console.until_line(&["Press Enter"]);
    console.press("\r");
    console.until_line(&["app", "stopped"]);
    console.press("B");
    mcp_testkit::until_eq(|| std::fs::read_to_string(&seen).unwrap_or_default(), "app on hub\n");
}
