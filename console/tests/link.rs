//! Losing the master, and losing a node.

use mcp_testkit::{Signal, signal};

use crate::driver::{IDLE, Operator, fleet_running, open};

#[test]
fn a_silent_master_is_noticed_and_nothing_is_replayed_when_it_wakes() {
    let fleet = fleet_running(IDLE);
    let mut console = open(&fleet);
    console.until_line(&["main", "ready"]);
    signal(fleet.pid("master"), Signal::STOP);
    console.press("?");
    console.until_line(&["Help"]);
    console.press("?");
    console.until_line(&["link lost"]);
    console.until_line(&["Services", "s old"]);
    console.until_gone("following");
    console.press("sys");
    console.until_line(&["nothing was sent"]);

    signal(fleet.pid("master"), Signal::CONT);
    console.until_line(&["· live"]);
    console.until_line(&["app", "running"]);
    assert!(!fleet.mcp(&["events"]).ok().contains("stop"));
}

#[test]
fn a_service_on_a_dead_node_is_unreachable_with_its_age() {
    let mut fleet = fleet_running(IDLE);
    let console = open(&fleet);
    fleet.kill(&format!("{}/agent", fleet.row("app", "main")["node"].as_str().unwrap()));
    console.until_line(&["nodes 2/3"]);
    console.until_line(&["app", "unreachable", "seen", "s ago"]);
    fleet.up();
    console.until_line(&["app", "running"]);
}
