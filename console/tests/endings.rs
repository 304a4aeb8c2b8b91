//! However the console ends, it leaves no process behind and the terminal as it was.

use std::fs;

use mcp_testkit::{Fleet, Signal, Terminal, is_alive, signal, until_eq};

use crate::driver::{
    IDLE, Operator, beside, fleet_running, number_in, open, open_with, until_folder_is_read,
};

/// `script` holds the console's terminal, so killing it is a real hang-up. The shell leads the session
/// and ignores SIGHUP, so none reaches the console.
fn open_out_of_reach_of_sighup(fleet: &Fleet) -> Terminal {
    let line = r#"trap '' HUP; "$CONSOLE"; echo $? > "$HOME/status""#;
    open_with(beside(fleet, "script", &["-qc", line, "/dev/null"]).env("SHELL", "/bin/sh"))
}

#[test]
fn quitting_and_every_ending_signal_give_the_terminal_back() {
    let fleet = Fleet::of_processes();
    let keys = ["q", "\x03", "/half typed\x03"].map(Ok);
    for ending in keys.into_iter().chain([Signal::TERM, Signal::INT, Signal::HUP].map(Err)) {
        let mut console = open(&fleet);
        assert!(!console.is_cooked());
        match ending {
            Ok(keys) => console.press(keys),
            Err(ending) => signal(console.pid(), ending),
        }
        assert_eq!(console.until_exit(), 0);
        console.assert_given_back();
    }
}

#[test]
fn a_hang_up_ends_it() {
    let fleet = Fleet::of_processes();
    let line = r#"echo $$ > "$HOME/pid"; exec "$CONSOLE""#;
    let holder = open_with(beside(&fleet, "script", &["-qc", line, "/dev/null"]).env("SHELL", "/bin/sh"));
    let console = number_in(&fleet.home().join("pid"));
    signal(holder.pid(), Signal::KILL);
    until_eq(|| is_alive(console), false);
}

#[test]
fn a_hang_up_ends_it_even_if_no_signal_comes() {
    let fleet = Fleet::of_processes();
    let mut holder = open_out_of_reach_of_sighup(&fleet);
    holder.press("\x1b[200~half a paste");
    signal(holder.pid(), Signal::KILL);
    assert_eq!(number_in(&fleet.home().join("status")), 0);
}

#[test]
fn a_hang_up_ends_it_while_an_editor_has_the_terminal() {
    let mut fleet = fleet_running(IDLE);
    let editor = fleet.home().join("editor");
    fs::write(&editor, r#"echo editing; while [ -e "$0" ]; do sleep 0.1; done"#).unwrap();
    fleet.set_env("VISUAL", format!("sh {}", editor.display()));
    let mut holder = open_out_of_reach_of_sighup(&fleet);
    until_folder_is_read(&holder, &fleet);
    holder.press("e");
    holder.until_line(&["editing"]);
    signal(holder.pid(), Signal::KILL);
    assert_eq!(number_in(&fleet.home().join("status")), 0);
}

#[test]
fn it_suspends_to_the_shell_and_comes_back() {
    let fleet = Fleet::of_processes();
    let line = r#"set -m; "$CONSOLE"; echo suspended; read -r _; fg"#;
    let mut shell = open_with(&beside(&fleet, "sh", &["-c", line]));
    shell.press("\x1a");
    shell.until_line(&["suspended"]);
    shell.assert_given_back();
    shell.press("\r");
    shell.until_line(&["live", "nodes 3/3"]);
    shell.press("q");
    assert_eq!(shell.until_exit(), 0);
}

#[test]
fn without_a_terminal_it_says_so() {
    let fleet = Fleet::prepare();
    mcp_testkit::run(&mut fleet.command("mcp-console")).fails_with("needs a terminal");
}
