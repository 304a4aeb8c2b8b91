//! Restoring part of a folder, or somewhere else; archives from outside; and what is set aside.

use std::{fs, path::Path, process::Command};

use mcp_testkit::{Fleet, run, until};

use super::{data_root, deploy_app, names_in, snapshots, text};
use crate::IDLE;

#[test]
fn one_path_comes_back_alone_and_what_it_replaced_can_be_listed_and_removed() {
    let fleet = Fleet::of_processes();
    let folder = deploy_app(&fleet, IDLE, "");
    fs::create_dir_all(folder.join("mail/2026")).unwrap();
    fs::write(folder.join("mail/2026/letter"), "dear").unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    fs::remove_dir_all(folder.join("mail")).unwrap();
    fs::write(folder.join("file"), "second").unwrap();
    let restore = |path| fleet.mcp(&["snapshot", "restore", "app", "--path", path, "-y"]);

    restore("../x").fails_with("no `..`");
    restore("nothing").fails_with("nothing");
    restore("mail/2026/").ok();
    assert_eq!([text(&folder, "mail/2026/letter"), text(&folder, "file")], ["dear", "second"]);
    restore("./file").ok();
    assert_eq!(text(&folder, "file"), "first");

    let listed = fleet.mcp(&["aside", "list", "--json"]).json();
    let old = listed.as_array().unwrap().iter().find(|it| it["bytes"] == 6).unwrap();
    let (name, path) = (old["name"].as_str().unwrap(), Path::new(old["path"].as_str().unwrap()));
    assert_eq!(fs::read_to_string(path).unwrap(), "second");
    fleet.mcp(&["aside", "remove", "app", "../../app", "-y"]).fails_with("nothing set aside");
    fleet.mcp(&["aside", "remove", "app", name]).fails_with("add --yes");
    fleet.mcp(&["aside", "remove", "app", name, "-y"]).ok();
    assert!(!path.exists() && folder.join("file").exists());
}

#[test]
fn a_purged_service_is_restored_on_another_node_before_it_ever_starts() {
    let fleet = Fleet::of_processes();
    let component = fleet.component("main", &format!("cat file >> ../app-saw || exit 1; {IDLE}"));
    deploy_app(&fleet, IDLE, "");
    fleet.mcp(&["snapshot", "app"]).ok();
    fleet.mcp(&["snapshot", "restore", "app", "-n", "worker", "-y"]).fails_with("undeploy it first");
    fleet.mcp(&["undeploy", "app"]).ok();
    fleet.mcp(&["purge", "app", "--data", "-y"]).ok();

    fleet.define("app", &component);
    assert!(
        fleet.mcp(&["snapshot", "restore", "app", "-n", "worker", "-y"]).ok().contains("was not started")
    );
    assert!(fleet.row("app", "main")["state"] != "running");
    let moved = data_root(&fleet, "worker").join("app");
    fs::write(moved.join("file"), "spoilt").unwrap();
    fleet.mcp(&["snapshot", "restore", "app", "-n", "worker", "--path", "file", "-y"]).ok();
    fleet.mcp(&["deploy", "app"]).ok();
    assert_eq!(fleet.row("app", "main")["node"], "worker");
    until(|| text(&data_root(&fleet, "worker"), "app-saw"), |saw| saw == "first");
}

#[test]
fn an_archive_made_by_tar_is_imported_and_one_that_is_cut_or_reaches_outside_is_refused() {
    let fleet = Fleet::of_processes();
    let folder = deploy_app(
        &fleet,
        "test ! -e poison || exit 7; exec sleep 600",
        "health.exec = ['test', '!', '-e', 'poison']",
    );
    let archive = fleet.home().join("in.tar.zst");
    let import = |script: &str| {
        run(Command::new("sh").current_dir(fleet.home()).arg("-ec").arg(script)).ok();
        fleet.mcp(&["snapshot", "import", "app", "-f", archive.to_str().unwrap()])
    };
    import("mkdir -p in/sub; echo a > in/sub/a; echo z > in/z; tar -caf in.tar.zst -C in .").ok();
    import("truncate -s -9 in.tar.zst").fails_with("cannot import");
    import("echo words > in.tar.zst").fails_with("cannot import");
    import("cd in/sub; tar -Pcaf ../../in.tar.zst ../z").fails_with("leads outside");
    import("ln -s /tmp in/out; tar -caf in.tar.zst -C in out z --transform 's|^z|out/z|'")
        .fails_with("cannot import");
    assert_eq!(snapshots(&fleet).len(), 1);
    fleet.mcp(&["snapshot", "restore", "app", "-y"]).ok();
    assert_eq!((names_in(&folder), text(&folder, "sub/a")), (vec!["sub".into(), "z".into()], "a\n".into()));

    import("touch poison; tar -caf in.tar.zst poison").ok();
    fleet.mcp(&["snapshot", "restore", "app", "-y"]).fails_with("main");
}
