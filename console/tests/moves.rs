//! Snapshots, moves and drains, by key.

use std::fs;

use mcp_testkit::Terminal;

use crate::driver::{IDLE, Operator, fleet_running, open};

#[track_caller]
fn choose_first(console: &mut Terminal, key: &str, entry: &[&str], title: &str) {
    console.press(key);
    console.until_line(entry);
    console.confirm("\r", title);
}

#[test]
fn data_is_restored_moved_by_force_drained_and_rescued_from_a_lost_node() {
    let fleet = fleet_running(IDLE);
    let file = |node: &str| fleet.dir().join(format!("{node}/data/app/file"));
    let is_on = |node: &str, text: &str| {
        assert_eq!(fleet.row("app", "main")["node"], node);
        assert_eq!(fs::read_to_string(file(node)).unwrap(), text);
    };
    fs::write(file("hub"), "kept").unwrap();
    let mut console = open(&fleet);
    console.select("app");
    console.confirm("iT", "Snapshot app?");
    console.until_line(&["ago", "4B", "from hub"]);
    fs::write(file("hub"), "spoilt").unwrap();
    choose_first(&mut console, "2R", &["▶2", "4B"], "Restore app?");
    console.until_line(&["restore app: done"]);
    is_on("hub", "kept");

    fs::write(file("hub"), "newer").unwrap();
    fs::create_dir_all(file("worker").parent().unwrap()).unwrap();
    fs::write(file("worker"), "in the way").unwrap();
    console.press("m");
    console.until_line(&["✕", "edge is an edge"]);
    console.press("\ry");
    console.confirm("", "worker already has data");
    console.until_line(&["migrate app to worker: done"]);
    is_on("worker", "newer");

    console.confirm(":drain worker\r", "Drain worker?");
    console.until_line(&["worker has no services"]);
    is_on("hub", "newer");
    console.until_line(&["○ worker", "drained"]);
    console.press("2m");
    console.until_line(&["✕", "worker is draining"]);
    console.confirm("n:resume worker\r", "Resume worker?");
    console.until_line(&["worker takes services again"]);

    fleet.kill("hub/agent");
    console.until_line(&["app", "unreachable"]);
    choose_first(&mut console, "2m", &["worker", "only from a snapshot"], "what was written since is lost");
    console.until_line(&["migrate app to worker"]);
    assert_eq!(fs::read_to_string(file("worker")).unwrap(), "kept");
}

#[test]
fn a_rewind_brings_back_a_revision_with_its_data_and_what_it_set_aside_is_deleted() {
    let fleet = fleet_running(IDLE);
    let root = fleet.dir().join("hub/data");
    fs::write(root.join("app/file"), "kept").unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    fleet.deploy("app", &fleet.component("main", &format!("echo spoilt > file; {IDLE}")));
    let mut console = open(&fleet);
    console.select("app");
    console.confirm(":rewind\r", "Rewind app?");
    console.until_line(&["rollback app: done"]);
    assert_eq!(fs::read_to_string(root.join("app/file")).unwrap(), "kept");
    fleet.until_state("app", "main", "running");

    choose_first(&mut console, ":aside\r", &["▶app", "hub", "7B"], "deleted for good");
    console.until_line(&["is deleted"]);
    assert_eq!(fs::read_dir(root.join(".aside/app")).unwrap().count(), 0);
}

#[test]
fn one_path_is_restored_and_a_snapshot_is_deleted() {
    let fleet = fleet_running(IDLE);
    let [old, new] = ["old letter", "new"].map(|name| fleet.dir().join("hub/data/app").join(name));
    fs::write(&old, "kept").unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    fs::remove_file(&old).and_then(|()| fs::write(&new, "stays")).unwrap();
    let mut console = open(&fleet);
    console.select("app");
    console.press("R");
    console.until_line(&["▶2", "4B"]);
    console.confirm("pold letter\r", "Only old letter in the data of app");
    console.until_line(&["restore app: done"]);
    assert_eq!([old, new].map(|file| fs::read_to_string(file).unwrap()), ["kept", "stays"]);

    console.press("R");
    console.until_line(&["▶2", "4B"]);
    console.confirm("d", "deleted for good");
    console.until_line(&["of app is deleted"]);
    assert_eq!(fleet.mcp(&["snapshot", "list", "--json"]).json(), serde_json::json!([]));
}
