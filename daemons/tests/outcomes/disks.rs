//! A disk that fills.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use mcp_testkit::{Fleet, run, until, until_eq};

use super::{copies, ending, folder, gated, mcp, read};
use crate::IDLE;

/// A small file system over a daemon's state, with that state copied into it.
struct SmallDisk(PathBuf);

impl SmallDisk {
    fn under(fleet: &mut Fleet, state: impl AsRef<Path>) -> Self {
        let folder = fleet.dir().join(state);
        mcp(fleet, "local down").ok();
        fleet.edit("hub/mcp-agent.toml", |config| config.replace("data_root", "min_free = '0'\ndata_root"));
        let script = r#"mv "$0" "$0.was"; mkdir "$0"; mount -t tmpfs -o size=4m,mode=700 tmpfs "$0"; cp -a "$0.was/." "$0""#;
        run(Command::new("sh").args(["-ec", script]).arg(&folder)).ok();
        let disk = Self(folder);
        fleet.up();
        disk
    }

    fn fill(&self) {
        assert!(fs::write(self.0.join("filler"), vec![1; 5 << 20]).is_err());
    }

    fn free(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn a_full_disk_refuses_changes_and_loses_nothing() {
    for (state, daemon, refusals) in [
        ("master/state", "master", ["cannot write the master's"; 2]),
        ("hub/state", "hub/agent", ["free some space", "the stop is stored"]),
    ] {
        let mut fleet = Fleet::of_processes();
        let disk = SmallDisk::under(&mut fleet, state);
        fleet.deploy("app", &fleet.component("web", IDLE));
        let before = fleet.row("app", "web");

        disk.fill();
        mcp(&fleet, "restart app").fails_with(refusals[0]);
        mcp(&fleet, "stop app").fails_with(refusals[1]);
        assert_eq!((fleet.row("app", "web"), mcp(&fleet, "logs app").ok()), (before, "ready\n".into()));

        disk.free();
        fleet.kill(daemon);
        fleet.up();
        fleet.until_state("app", "web", if daemon == "master" { "running" } else { "stopped" });
        mcp(&fleet, "undeploy app").ok();
        mcp(&fleet, "local down").ok();
    }
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn a_move_that_the_masters_disk_fills_under_is_put_back_and_says_why() {
    let mut fleet = Fleet::of_processes();
    let disk = SmallDisk::under(&mut fleet, "master/state");
    let (component, gate) = gated(&fleet);
    fleet.deploy("app", &component);
    fs::write(folder(&fleet, "hub").join("file"), "data").unwrap();
    fs::remove_file(&gate).unwrap();
    let moving = fleet.mcp_in_background(&["migrate", "app", "--to", "worker", "--json"]);
    until_eq(|| folder(&fleet, "worker").exists(), true);
    disk.fill();
    fs::write(&gate, "").unwrap();

    let moved = moving.finish();
    assert_eq!(ending(&moved), "failed unchanged");
    moved.fails_with("cannot write the master's");
    until_eq(|| copies(&fleet), ["hub running"]);

    disk.free();
    until(|| mcp(&fleet, "migrate app --to worker --force"), |moved| moved.code == Some(0));
    assert_eq!(read(folder(&fleet, "worker").join("file")), "data");
    mcp(&fleet, "local down").ok();
}
