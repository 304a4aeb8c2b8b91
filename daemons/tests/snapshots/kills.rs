//! A daemon that is killed in the middle of a snapshot or a restore.

use std::{
    fs::{self, File},
    process::Command,
    time::Instant,
};

use mcp_testkit::{DEADLINE, Engine, Fleet, Signal, is_alive, on_each_engine, run, signal, until, until_eq};

use super::{configure, data_root, deploy_app, names_in, noise, packs, shelf, snapshots, text};
use crate::IDLE;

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

    fs::remove_file(folder.join("endless")).unwrap();
    configure(&mut fleet, "[timeouts]\nsnapshot = '500ms'");
    fs::write(root.join("linger"), "").unwrap();
    fleet.mcp(&["snapshot", "app"]).fails_with("raise [timeouts] snapshot");
    fs::remove_file(root.join("linger")).unwrap();
    until_state("running");
    until_eq(|| names_in(&shelf(&fleet)), ["app"]);
}

#[test]
fn a_snapshot_that_makes_progress_outlasts_the_time_limit() {
    let mut fleet = Fleet::of_processes();
    let folder = deploy_app(&fleet, IDLE, "[snapshot]\nmethod = 'live'");
    fleet.mcp(&["snapshot", "app"]).ok();
    configure(&mut fleet, "[timeouts]\nsnapshot = '4s'");
    let endless = File::create(folder.join("endless")).unwrap();
    endless.set_len(1 << 40).unwrap();
    let client = fleet.mcp_in_background(&["snapshot", "app"]);
    // It tells of its progress every ten seconds.
    until(|| client.stderr(), |said| said.contains("archive: ") || said.contains("error"));
    fleet.mcp(&["cancel", "app"]).ok();
    client.finish().fails_with("cancel");
}

#[test]
#[ignore = "needs restic"]
fn a_kill_as_each_file_appears_or_goes_leaves_the_service_running_and_every_snapshot_whole() {
    let mut fleet = Fleet::of_processes();
    configure(&mut fleet, "retain = 2\nkeep_daily = 0\nkeep_weekly = 0\nkeep_monthly = 0");
    let hook = "[snapshot]\nmethod = 'exec: date +%N > ../hooked'";
    let folder = deploy_app(&fleet, "while :; do echo >> ../ticks; sleep 0.05; done", hook);
    let (root, repository) = (data_root(&fleet, "hub"), shelf(&fleet).join("app"));
    fs::write(folder.join("file"), noise(0, 1 << 20)).unwrap();
    (0..2).for_each(|_| drop(fleet.mcp(&["snapshot", "app"]).ok()));

    let (take, restore) = (&["snapshot", "app"][..], &["snapshot", "restore", "app", "-y"][..]);
    let steps: [(_, &dyn Fn() -> Vec<String>); 7] = [
        (take, &|| vec![text(&root, "hooked")]),
        (take, &|| vec![packs(&repository).len().to_string()]),
        (take, &|| names_in(&repository.join("index"))),
        (take, &|| names_in(&repository.join("snapshots"))),
        (take, &|| vec![text(&repository, "catalog.json")]),
        (restore, &|| names_in(&root.join(".work"))),
        (restore, &|| names_in(&root.join(".aside/app"))),
    ];
    let kills = steps.iter().flat_map(|step| ["master", "hub/agent"].map(|daemon| (step, daemon)));
    for (round, ((command, sign), daemon)) in (1..).zip(kills) {
        fs::write(folder.join("file"), noise(round, 1 << 20)).unwrap();
        let (newest, before) = (snapshots(&fleet)[0]["id"].clone(), sign());
        let (client, deadline) = (fleet.mcp_in_background(command), Instant::now() + DEADLINE);
        // Without a pause, since the next step follows at once.
        while sign() == before {
            assert!(Instant::now() < deadline, "round {round}: {}", client.stderr());
        }
        fleet.kill(daemon);
        fleet.up();
        client.finish();
        until(|| fleet.mcp(&["plan", "app"]), |plan| !plan.stderr.contains("error"));
        let ticks = text(&root, "ticks").len();
        until(|| text(&root, "ticks").len(), |now| *now > ticks + 2);
        until_eq(|| names_in(&root.join(".work")).len(), 0);

        let (all, contents) = (snapshots(&fleet), fs::read(folder.join("file")).unwrap());
        assert!(all.iter().any(|it| it["id"] == newest), "round {round}: {all:?}");
        assert!((0..=round).any(|seed| contents == noise(seed, 1 << 20)), "round {round}");
        for id in all.iter().take(2).map(|it| it["id"].as_str().unwrap()) {
            fleet
                .mcp(&["snapshot", "export", "app", id, "-f", fleet.home().join("out").to_str().unwrap()])
                .ok();
        }
    }
    let key = fleet.mcp(&["snapshot", "key"]).ok();
    let mut restic = Command::new("restic");
    restic.env("RESTIC_PASSWORD", key.trim()).args(["check", "--read-data", "--no-cache", "--no-lock", "-r"]);
    restic.arg(&repository);
    // The master may be pruning.
    until(|| run(&mut restic), |ran| ran.code == Some(0));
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
