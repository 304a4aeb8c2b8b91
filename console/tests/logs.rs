//! The log pane, under restarts, floods and huge lines.

use std::fs;

use mcp_testkit::{Fleet, Terminal, until};

use crate::driver::{fleet_running, open, wait_for};

/// The numbers that follow `word` in the text.
fn numbers_after(word: &str, text: &str) -> Vec<u64> {
    text.split(word).skip(1).filter_map(|rest| rest.split_whitespace().next()?.parse().ok()).collect()
}

#[test]
fn numbered_lines_go_on_across_a_restart_a_redeploy_and_a_dead_master_with_none_twice() {
    let mut fleet = Fleet::of_processes();
    let gate = fleet.home().join("gate");
    // Each run writes the next three numbers. The third run adds a fourth when it is told to.
    let script = format!(
        "n=$(cat count 2>/dev/null || echo 0); echo $((n + 3)) > count; for i in 1 2 3; do echo number $((n + i)); done; \
         {}; echo number 10; exec sleep 600",
        wait_for(&gate)
    );
    let component = fleet.component("main", &script);
    fleet.deploy("app", &component);
    let mut console = open(&fleet);
    console.press("l");
    console.until_line(&["number 3"]);
    fleet.mcp(&["restart", "app"]).ok();
    console.until_line(&["number 6"]);
    fleet.deploy("app", &(component + "env = ['EDITION=2']"));
    console.until_line(&["number 9"]);
    fleet.kill("master");
    console.until_line(&["link lost"]);
    fs::write(gate, "").unwrap();
    fleet.up();

    let screen = console.until(|screen| screen.contains("number 10") && screen.contains("following"));
    assert_eq!(numbers_after("number ", &screen), Vec::from_iter(1..=10), "{screen}");
    assert!(
        screen.matches("─ main ").count() >= 2 && screen.contains("─ the master does not answer"),
        "{screen}"
    );
}

#[test]
fn a_line_of_ten_megabytes_is_cut_and_hides_no_later_line() {
    let fleet =
        fleet_running("head -c 10000000 /dev/zero | tr '\\0' x; echo; echo afterwards; exec sleep 600");
    let mut console = open(&fleet);
    console.until_line(&["[cut: 9.5M more]", "xxxx"]);
    console.until_line(&["afterwards"]);
    console.press("lw");
    console.until(|screen| screen.contains("wrapped") && screen.contains("afterwards"));
}

fn heap_kilobytes(console: &Terminal) -> u64 {
    numbers_after("RssAnon:", &fs::read_to_string(format!("/proc/{}/status", console.pid())).unwrap())[0]
}

#[test]
fn a_flood_neither_grows_memory_nor_freezes_keys_whether_followed_or_paused() {
    // Steps of 16 MB, so that each wait has a deadline of its own. Kept, the lines would take 128 MB.
    const STEP: u64 = 4000;
    let fleet = Fleet::of_processes();
    let gate = fleet.home().join("gate");
    let script = format!(
        "pad=$(printf %04000d 0); n=0; while {}; do rm {}; seq -f \"line %g $pad\" $((n + 1)) $((n + {STEP})); \
         n=$((n + {STEP})); done",
        wait_for(&gate),
        gate.display()
    );
    fleet.deploy("app", &fleet.component("main", &script));
    let mut console = open(&fleet);
    console.press("l");
    console.until_line(&["following"]);
    for step in 1..=8 {
        fs::write(&gate, "").unwrap();
        console.press("?");
        console.until_line(&["Help"]);
        console.press("?");
        let sign = if step <= 4 {
            format!("line {} ", step * STEP)
        } else {
            format!("paused, {} new", (step - 4) * STEP)
        };
        console.until_line(&[&sign]);
        if step == 4 {
            console.press("k");
            console.until_line(&["paused, 0 new"]);
        }
    }
    assert!(heap_kilobytes(&console) < 56 << 10, "{} KiB", heap_kilobytes(&console));
    console.press("f");
    console.until_line(&[&format!("line {} ", 8 * STEP)]);
}

#[test]
fn lines_are_saved_to_a_file_and_copied_through_the_terminal() {
    let fleet = fleet_running("echo abc; exec sleep 600");
    let mut console = open(&fleet);
    console.until_line(&["main", "abc"]);
    console.press("lc\x13");
    console.until_line(&["saved to"]);
    let saved = fs::read_dir(fleet.home().join("mcp/saved")).unwrap().next().unwrap().unwrap().path();
    assert!(fs::read_to_string(saved).unwrap().ends_with("main | abc\n"));
    until(|| String::from_utf8_lossy(&console.bytes()).contains("\x1b]52;c;YWJj"), |is_copied| *is_copied);
}
