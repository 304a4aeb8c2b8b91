//! A daemon that is killed in the middle of a snapshot or a restore.

use std::fs::{self, File};

use mcp_testkit::{Engine, Fleet, Signal, is_alive, on_each_engine, signal, until, until_eq};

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

    let (take, restore) = (&["snapshot", "app"][..], &["snapshot", "restore", "app", "-y"][..]);
    let at_the_stop = [(take, "master"), (take, "hub/agent"), (restore, "hub/agent")].map(|it| (it, true));
    let while_storing = [(take, "master"), (take, "hub/agent")].map(|it| (it, false));
    for ((command, daemon), is_at_the_stop) in at_the_stop.into_iter().chain(while_storing) {
        until_state("running");
        if is_at_the_stop {
            fs::write(root.join("linger"), "").unwrap();
        } else {
            // Reading this takes longer than any test.
            File::create(folder.join("endless")).unwrap().set_len(1 << 40).unwrap();
        }
        let client = fleet.mcp_in_background(command);
        if is_at_the_stop {
            until_state("stopping");
        } else {
            until(|| helper_of(fleet.pid("hub/agent")), Option::is_some);
        }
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

/// The helper that reads the folder, which is the agent's child.
fn helper_of(agent: u32) -> Option<u32> {
    let threads = fs::read_dir(format!("/proc/{agent}/task")).unwrap().flatten();
    let children = String::from_iter(threads.map(|it| text(&it.path(), "children")));
    let is_it = |pid: &&str| text(format!("/proc/{pid}").as_ref(), "cmdline").contains("Snapshot");
    children.split_whitespace().find(is_it)?.parse().ok()
}

fn a_kill_during_the_freeze_thaws_the_service(mut fleet: Fleet, keys: &str) {
    let script = "cd /data 2>/dev/null; while :; do echo >> ticks; touch large; sleep 0.05; done";
    let folder = deploy_app(&fleet, script, keys);
    fleet.mcp(&["snapshot", "app"]).ok();
    let marker = fleet.dir().join("hub/state/frozen");
    for daemon in ["hub/agent", "master"] {
        // Copying this keeps it frozen for long enough to be caught.
        fs::write(folder.join("large"), vec![1; 256 << 20]).unwrap();
        let client = fleet.mcp_in_background(&["snapshot", "app"]);
        let helper = until(|| helper_of(fleet.pid("hub/agent")), Option::is_some).unwrap();
        // It is let on a step at a time, so that it can't pass through the freeze unseen.
        let step = || {
            signal(helper, Signal::CONT);
            signal(helper, Signal::STOP);
            text(&marker, "app")
        };
        until(step, |frozen| !frozen.is_empty());
        let ticks = || text(&folder, "ticks").len();
        let mut seen = Vec::new();
        let frozen_at = until(
            || {
                seen.push(ticks());
                seen.iter().rev().take(20).copied().collect::<Vec<_>>()
            },
            |last| last.len() == 20 && last[0] == last[19],
        )[0];

        fleet.kill(daemon);
        until(ticks, |now| *now > frozen_at + 2);
        if is_alive(helper) {
            signal(helper, Signal::CONT);
        }
        fleet.up();
        client.finish().fails_with("cannot ");
        assert_eq!(snapshots(&fleet).len(), 1);
        fleet.until_state("app", "main", "running");
    }
    fleet.mcp(&["snapshot", "restore", "app", "-y"]).ok();
    assert_eq!(text(&folder, "file"), "first");
}

#[test]
fn a_frozen_process_is_thawed_whoever_is_killed() {
    a_kill_during_the_freeze_thaws_the_service(Fleet::of_processes(), "");
}

on_each_engine!(a_frozen_container_is_thawed_whoever_is_killed);
fn a_frozen_container_is_thawed_whoever_is_killed(engine: &mut Engine) {
    a_kill_during_the_freeze_thaws_the_service(Fleet::on(engine), "volumes = ['.:/data']");
}
