//! The console with less than everything: no master, or no right to change anything.

use mcp_testkit::Terminal;

use crate::driver::{IDLE, Operator, fleet_running, open, open_with};

#[test]
fn with_the_master_down_it_says_to_go_direct_and_then_runs_services_through_their_agents() {
    let fleet = fleet_running(IDLE);
    let stranded = open(&fleet);
    fleet.kill("master");
    stranded.until(|screen| screen.contains("--direct"));

    let mut console = Terminal::start(fleet.command("mcp-console").arg("--direct"), 120, 36);
    console.until_line(&["direct", "nodes 3/3"]);
    console.until_line(&["main", "ready"]);
    console.confirm("s", "Stop app");
    console.until_line(&["app", "stopped", "drifted"]);
    fleet.kill("worker/agent");
    console.until_line(&["direct", "nodes 2/3"]);
}

#[test]
fn a_viewer_can_only_look_and_is_put_out_when_revoked() {
    let fleet = fleet_running(IDLE);
    let (invite, config) =
        (fleet.mcp(&["user", "invite", "bob", "--role", "viewer"]).ok(), fleet.home().join("bob.toml"));
    fleet.mcp(&["login", &invite, "-c", config.to_str().unwrap()]).ok();
    let console = open_with(fleet.command("mcp-console").arg("-c").arg(config));
    console.until_line(&["bob (viewer)", "read-only"]);

    fleet.mcp(&["user", "revoke", "bob", "--yes"]).ok();
    console.until_line(&["has been revoked"]);
}
