//! Odd terminals, odd sizes and odd text.

use mcp_testkit::{Fleet, Terminal, until};

use crate::driver::{IDLE, Operator, beside, fleet_running, open, open_with};

const HOSTILE_LOG: &str =
    r"printf 'redrawn\r\033[35mpurple\033[0m \033]0;owned\007 \033[5J ab\tc\000d\377 end\n'; exec sleep 600";
const HOSTILE_COMMENT: &str = "comment = \"\\u001b]0;owned\\u0007 \\u001b[5J\"\n";

fn written(terminal: &Terminal) -> String {
    String::from_utf8(terminal.bytes()).unwrap()
}

#[track_caller]
fn assert_nothing_was_obeyed(terminal: &Terminal) {
    for order in ["\x1b]0;", "\x07", "\x1b[5J", "a\rb", "\t", "\0"] {
        assert!(!written(terminal).contains(order), "{order:?} reached the terminal");
    }
}

#[track_caller]
fn assert_shows_the_hostile_log(terminal: &Terminal) {
    let screen = terminal.until_line(&["purple ^[]0;owned^G ^[[5J ab    c^@d", " end"]);
    assert!(!screen.contains("redrawn"));
    let (row, line) = screen.lines().enumerate().find(|(_, line)| line.contains("purple")).unwrap();
    let column = line.split("purple").next().unwrap().chars().count();
    let colour =
        terminal.screen().cell(row.try_into().unwrap(), column.try_into().unwrap()).unwrap().fgcolor();
    assert_eq!(format!("{colour:?}"), "Idx(5)");
    assert!(written(terminal).contains('\u{fffd}'));
    assert_nothing_was_obeyed(terminal);
}

#[test]
fn control_sequences_in_logs_comments_and_errors_are_text_and_colours_are_kept() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &(HOSTILE_COMMENT.to_owned() + &fleet.component("main", HOSTILE_LOG)));
    fleet.define("broken", &fleet.component("main", &HOSTILE_LOG.replace("exec sleep 600", "exit 1")));
    let mut console = open(&fleet);
    console.select("app");
    console.until_line(&["app", "running", "^[]0;owned^G"]);
    assert_shows_the_hostile_log(&console);
    console.select("broken");
    console.confirm("d", "Deploy broken?");
    console.until(|screen| screen.contains("deploy broken failed") && screen.contains("│ purple ^[]0;owned"));
    assert_nothing_was_obeyed(&console);

    assert_shows_the_hostile_log(&Terminal::start(fleet.command("mcp").args(["logs", "app"]), 120, 36));
    for arguments in [&["ps"][..], &["deploy", "broken"]] {
        let mut terminal = Terminal::start(fleet.command("mcp").args(arguments), 160, 36);
        terminal.until_line(&["^[]0;owned^G"]);
        terminal.until_exit();
        assert_nothing_was_obeyed(&terminal);
    }
}

#[test]
fn wide_and_combining_characters_at_a_cut_leave_the_borders_whole() {
    let fleet = Fleet::of_processes();
    let awkward = "日本語👨‍👩‍👧e\u{301}❤️👍🏽🇯🇵".repeat(12);
    let script = format!("for pad in '' a aa aaa aaaa; do echo \"$pad{awkward}\"; done; exec sleep 600");
    fleet.deploy("app", &format!("comment = '{awkward}'\n{}", fleet.component("main", &script)));
    let mut console = open(&fleet);
    for (width, keys, sign) in
        [(80, "", "aaaa日"), (81, "", "aaaa日"), (82, "s", "Stop app?"), (83, "n4w", "wrapped")]
    {
        console.resize(width, 24);
        console.press(keys);
        console.until_line(&[sign]);
        let edge = |column| {
            let screen = console.screen();
            String::from_iter((1..23).map(|row| screen.cell(row, column).unwrap().contents()))
        };
        let is_whole = |edge: &String| edge.chars().filter(|it| "│╭╮╰╯".contains(*it)).count() == 22;
        until(|| [edge(0), edge(width - 1)], |edges| edges.iter().all(is_whole));
    }
}

#[test]
fn every_view_survives_any_resize() {
    let fleet = fleet_running(IDLE);
    let mut console = open(&fleet);
    let views = [
        ("", "", "4 Logs"),
        ("?", "?", "Help"),
        ("s", "n", "Stop app?"),
        ("i", "2", "Service app"),
        ("\r", "2", "app · last"),
        ("H", "2", "Requests to app"),
        (":", "\r", "tab completes"),
    ];
    for (enter, leave, sign) in views {
        console.press(enter);
        console.until_line(&[sign]);
        for (columns, rows) in
            [(0, 0), (2, 2), (0, 9), (9, 0), (300, 3), (3, 90), (40, 12), (250, 70), (120, 36)]
        {
            let repaints = || console.bytes().windows(4).filter(|bytes| bytes == b"\x1b[2J").count();
            let before = repaints();
            console.resize(columns, rows);
            until(repaints, |now| *now > before);
        }
        console.until_line(&[sign]);
        console.press(leave);
    }
    console.press("q");
    assert_eq!(console.until_exit(), 0);
}

/// Every parameter of every colour or style sequence that was written.
fn style_codes(terminal: &Terminal) -> Vec<u8> {
    let written = written(terminal);
    let styles = written.split("\x1b[").filter_map(|it| Some(it.split_once('m')?.0));
    let styles = styles.filter(|it| it.bytes().all(|byte| byte.is_ascii_digit() || byte == b';'));
    styles.flat_map(|it| it.split(';')).map(|code| code.parse().unwrap()).collect()
}

#[test]
fn a_modest_terminal_gets_only_what_it_can_show() {
    let fleet = fleet_running(IDLE);
    let open_in = |name, value| {
        let console = open_with(fleet.command("mcp-console").args(["--theme", "dark"]).env(name, value));
        console.until_line(&["app", "running"]);
        console.until_line(&["q quit"]);
        console
    };
    let colourless = style_codes(&open_in("NO_COLOR", "1"));
    assert!(colourless.iter().all(|code| *code < 30) && colourless.contains(&7));
    let sixteen = style_codes(&open_in("TERM", "unheard-of"));
    assert!(!sixteen.contains(&38) && !sixteen.contains(&48) && sixteen.iter().any(|code| *code > 30));

    let ascii = open_in("LANG", "C");
    ascii.until_line(&["|>* app"]);
    assert!(
        ascii.bytes().is_ascii() && !ascii.text().replace("? help", "").contains('?'),
        "{}",
        ascii.text()
    );
}

#[test]
#[ignore = "needs tmux"]
fn it_works_inside_tmux() {
    let fleet = fleet_running(IDLE);
    let socket = fleet.home().join("tmux").display().to_string();
    let session =
        ["-S", &socket, "-f", "/dev/null", "new-session", "\"$CONSOLE\"", ";", "set", "destroy-unattached"];
    let mut tmux = open_with(beside(&fleet, "tmux", &session).env("SHELL", "/bin/sh"));
    tmux.until_line(&["▶● app", "running"]);
    tmux.confirm("s", "Stop app?");
    tmux.until_line(&["▶○ app", "stopped"]);
    tmux.press("q");
    assert_eq!(tmux.until_exit(), 0);
}
