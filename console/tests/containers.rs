//! The console against real podman, which has the last word on what happened.

use std::fs;

use mcp_testkit::{Engine, Fleet, until, until_eq};

use crate::driver::{Operator, open};

const GREETER: &str = "echo run $(cat /proc/sys/kernel/random/uuid) begins; exec sleep 600";

#[test]
#[ignore = "needs podman and root"]
fn a_definition_is_deployed_watched_restarted_and_stopped_by_key() {
    let podman = Engine::podman();
    let fleet = Fleet::on(&podman);
    let state = || podman.inspect("wiki", "web")["State"].clone();
    let mut console = open(&fleet);
    let motd = fleet.home().join("motd");
    fs::write(&motd, "hello\n").unwrap();
    fleet.define("wiki", &format!("{}files.'/etc/motd' = {motd:?}", fleet.component("web", GREETER)));
    console.until_line(&["wiki", "not deployed"]);
    assert!(podman.containers("wiki").is_empty());

    console.confirm("d", "Deploy wiki?");
    console.until_line(&["wiki", "running", "1/1", "v1"]);
    let first = state();
    assert_eq!(first["Running"], true);
    let logged =
        until(|| podman.run(&["logs", &podman.containers("wiki")[0]]).ok(), |log| log.ends_with('\n'));
    console.until_line(&["web", logged.trim()]);

    console.confirm("r", "Restart wiki?");
    until(state, |now| now["Running"] == true && now["StartedAt"] != first["StartedAt"]);
    console.until(|screen| screen.matches("web run ").count() == 2);
    console.until_line(&["wiki", "running", "1/1"]);

    console.confirm("s", "Stop wiki?");
    console.until_line(&["wiki", "stopped", "0/1"]);
    assert_ne!(state()["Running"], true);

    console.confirm("S", "Start wiki?");
    console.until_line(&["wiki", "running", "1/1"]);
    assert_eq!(state()["Running"], true);

    fs::write(motd, "goodbye\n").unwrap();
    console.until_line(&["wiki", "changed since"]);
    console.press("d");
    console.until_line(&["+ 1: goodbye"]);
    console.confirm("nU", "Undeploy wiki?");
    console.until_line(&["wiki", "not deployed"]);
    until_eq(|| podman.containers("wiki").len(), 0);
}

#[test]
#[ignore = "needs podman and root"]
fn a_container_killed_or_removed_behind_the_agents_back_shows_and_comes_back() {
    let podman = Engine::podman();
    let fleet = Fleet::on(&podman);
    let ways: [(&str, &[&str]); 2] = [("killed", &["kill"]), ("removed", &["rm", "--force", "--time=0"])];
    for (service, _) in ways {
        fleet.deploy(service, &fleet.component("web", GREETER));
    }
    let mut console = open(&fleet);
    for (service, command) in ways {
        console.select(service);
        console.until_line(&["web run "]);
        podman.run(&[command, &[&podman.containers(service)[0]]].concat()).ok();
        // The state may pass between two frames. The count, the marker and the event last.
        let has_one_restart =
            |line: &str| line.contains(service) && line.contains("running") && line.contains(" 1 ");
        console
            .until(|screen| screen.lines().any(has_one_restart) && screen.matches("web run ").count() == 2);
        console.until_line(&["─── web "]);
        console.press("5");
        console.until_line(&[&format!("{service}/web"), "is restarting"]);
        assert_eq!(podman.inspect(service, "web")["State"]["Running"], true);
    }
}
