//! Changing services by key.

use std::fs;

use mcp_testkit::Fleet;

use crate::driver::{ESCAPE, IDLE, Operator, fleet_running, open, open_with, wait_for};

#[test]
fn rows_that_churn_before_and_during_a_dialog_do_not_change_its_target() {
    let fleet = Fleet::of_processes();
    let deploy = |service| fleet.deploy(service, &fleet.component("main", IDLE));
    deploy("middle");
    deploy("next");
    let mut console = open(&fleet);
    console.select("middle");
    deploy("before");
    console.until_line(&["before", "running"]);
    console.press("s");
    console.until_line(&["Stop middle?"]);
    deploy("during");
    fleet.mcp(&["undeploy", "before"]).ok();
    fs::remove_file(fleet.dir().join("services/before.toml")).unwrap();
    console.until(|screen| screen.contains("during") && !screen.contains("before"));
    console.press("y");

    console.until_line(&["▶", "middle", "stopped"]);
    assert_eq!(["during", "next"].map(|service| fleet.row(service, "main")["state"].clone()), ["running"; 2]);
}

#[test]
fn one_component_is_stopped_and_its_sibling_is_not() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &(fleet.component("db", IDLE) + &fleet.component("web", IDLE)));
    let mut console = open(&fleet);
    console.confirm("\x1b[Cjjs", "Stop app/web?");
    console.until_line(&["app", "partial", "1/2"]);
    assert_eq!(
        ["db", "web"].map(|component| fleet.row("app", component)["state"].clone()),
        ["running", "stopped"]
    );
}

#[test]
fn a_failed_deploy_stays_with_its_cause_and_last_lines_until_dismissed() {
    let fleet = Fleet::of_processes();
    fleet.define("app", &fleet.component("main", "echo no database here; exit 3"));
    let mut console = open(&fleet);
    console.select("app");
    console.confirm("d", "Deploy app?");
    console.until_line(&["deploy app failed"]);
    console.press("1z");
    console.until(|screen| !screen.contains("2 Services") && screen.contains("│ no database here"));
    console.until_line(&["main exited with status 3"]);
    console.press(ESCAPE);
    console.until_gone("deploy app failed");
}

#[test]
fn a_component_that_keeps_ending_shows_how_and_raises_an_alert() {
    let fleet = Fleet::of_processes();
    let gate = fleet.home().join("gate");
    fleet.deploy("app", &fleet.component("main", &format!("{}; exit 7", wait_for(&gate))));
    let mut console = open(&fleet);
    console.until_line(&["app", "running"]);
    fs::write(gate, "").unwrap();
    console.until_line(&["app", "crash-loop", "0/1", "status 7"]);
    console.until_line(&["alerts 1"]);
    console.press("5");
    console.until_line(&["Events", "1 alert"]);
}

#[test]
fn pasted_keys_and_a_read_only_console_change_nothing() {
    let fleet = fleet_running(IDLE);
    let mut console = open(&fleet);
    console.press("\x1b[200~sy\rq\x1b[201~?");
    console.until_line(&["Help"]);
    let mut viewer = open_with(fleet.command("mcp-console").arg("--readonly"));
    viewer.press("sys");
    viewer.until_line(&["this console is read-only"]);
    for mut terminal in [console, viewer] {
        terminal.press("q");
        assert_eq!(terminal.until_exit(), 0);
    }
    assert_eq!(fleet.row("app", "main")["state"], "running");
}

#[test]
fn the_configuration_rebinds_keys_adds_themes_and_has_its_mistakes_shown() {
    let fleet = fleet_running(IDLE);
    fleet.edit("mcp.toml", |text| text + "theme = 'mine'\ntitel = 'x'\n[console.keys]\nstop = 'ctrl-k'\n");
    fs::create_dir(fleet.home().join("mcp/themes")).unwrap();
    fs::write(fleet.home().join("mcp/themes/mine.toml"), "badge = '201'").unwrap();
    let mut console = open(&fleet);
    console.until(|screen| screen.contains("check the configuration") && screen.contains("console.titel"));
    assert_eq!(format!("{:?}", console.screen().cell(0, 1).unwrap().fgcolor()), "Idx(201)");
    console.until_line(&["ctrl-k stop"]);
    console.confirm("\x0b", "Stop app?");
    fleet.until_state("app", "main", "stopped");
}
