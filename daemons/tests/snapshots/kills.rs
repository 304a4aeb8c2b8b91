//! A daemon that is killed in the middle of a snapshot or a restore.

use std::fs::{self, File};

use mcp_testkit::{Fleet, until, until_eq};

use super::{configure, data_root, deploy_app, names_in, shelf, snapshots, text};

/// While "../linger" exists, it is slow to stop.
const SCRIPT: &str = "trap 'printf stopping > ../state; while [ -e ../linger ]; do sleep 0.05; done; exit 0' TERM; \
    printf running > ../state; while :; do sleep 600 & wait; done";

#[test]
fn the_service_ends_up_running_on_whole_data_and_nothing_is_left_over() {
    let mut fleet = Fleet::of_processes();
    let root = data_root(&fleet, "hub");
    let folder = deploy_app(&fleet, SCRIPT, "[snapshot]\nmethod = 'stop'");
    fleet.edit("services/app.toml", |definition| definition.replace("'1s'", "'50s'"));
    fleet.mcp(&["deploy", "app"]).ok();
    let until_state = |state: &str| until_eq(|| text(&root, "state"), state);
    until_state("running");
    fleet.mcp(&["snapshot", "app"]).ok();
    fs::write(folder.join("file"), "second").unwrap();

    // Reading this takes longer than any test.
    File::create(folder.join("endless")).unwrap().set_len(1 << 40).unwrap();
    for (command, daemon) in [("take", "master"), ("take", "hub/agent"), ("restore", "hub/agent")] {
        until_state("running");
        let client = if command == "take" {
            fleet.mcp_in_background(&["snapshot", "app"])
        } else {
            fs::write(root.join("linger"), "").unwrap();
            fleet.mcp_in_background(&["snapshot", "restore", "app", "-y"])
        };
        until_state("stopping");
        until(|| client.stdout(), |told| command == "restore" || told.contains("stop: ok"));
        fleet.kill(daemon);
        let _ = fs::remove_file(root.join("linger"));
        if daemon == "master" {
            until_state("running");
        }
        fleet.up();
        client.finish().fails_with("cannot ");
        until_state("running");
        assert_eq!((text(&folder, "file"), snapshots(&fleet).len()), ("second".into(), 1));
        until_eq(|| [names_in(&shelf(&fleet)), names_in(&root.join(".work"))].concat(), ["app"]);
    }

    configure(&mut fleet, "[timeouts]\nsnapshot = '500ms'");
    fleet.mcp(&["snapshot", "app"]).fails_with("raise [timeouts] snapshot");
    until_state("running");
    until_eq(|| names_in(&shelf(&fleet)), ["app"]);
}
