//! `mcp push` and `mcp pull`.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Stdio,
};

use mcp_testkit::{Fleet, Ran, run, until, until_eq};
use rustix::fs::{CWD, FileType, Mode, RenameFlags, mknodat, renameat_with};

use crate::IDLE;

/// With `wiki` on `worker`, and its data folder.
fn wiki() -> (Fleet, PathBuf) {
    let fleet = Fleet::of_processes();
    fleet.deploy("wiki", &format!("node = 'worker'\n{}", fleet.component("web", IDLE)));
    let data = fleet.dir().join("worker/data/wiki");
    (fleet, data)
}

/// In the fleet's home folder.
#[track_caller]
fn mcp(fleet: &Fleet, arguments: &[&str]) -> Ran {
    run(fleet.command("mcp").current_dir(fleet.home()).args(arguments))
}

fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn names(folder: &Path) -> Vec<String> {
    let entries =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    std::collections::BTreeSet::from_iter(entries).into_iter().collect()
}

fn peak_memory(pid: u32) -> u64 {
    let status = text(format!("/proc/{pid}/status"));
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    kibibytes.unwrap().parse::<u64>().unwrap() << 10
}

#[test]
fn a_file_goes_there_and_back_with_its_bytes_and_mode_through_the_master_or_without_it() {
    let (fleet, data) = wiki();
    let here = |name: &str| fleet.home().join(name);
    let mut random = fastrand::Rng::with_seed(6);
    let contents = Vec::from_iter((0..700_000).map(|_| random.u8(..)));
    fs::write(here("é b.bin"), &contents).unwrap();
    fs::set_permissions(here("é b.bin"), Permissions::from_mode(0o4751)).unwrap();
    let assert_same = |path: PathBuf| {
        assert!(fs::read(&path).unwrap() == contents, "{path:?} differs");
        assert_eq!(path.metadata().unwrap().mode() & 0o7777, 0o751);
    };

    let pushed = mcp(&fleet, &["push", "é b.bin", "wiki", "a/b/", "--json"]).json();
    assert_eq!((&pushed[0]["node"], &pushed[0]["bytes"]), (&"worker".into(), &700_000.into()));
    assert_same(data.join("a/b/é b.bin"));
    fs::create_dir(here("back")).unwrap();
    mcp(&fleet, &["pull", "wiki", "a/b/é b.bin", "back"]).ok();
    assert_same(here("back/é b.bin"));
    mcp(&fleet, &["pull", "wiki", "a/b/é b.bin", "back"]).ok();
    for edited in [&contents[..9], &[&contents[..], b"more"].concat()] {
        fs::write(here("back/é b.bin"), edited).unwrap();
        mcp(&fleet, &["pull", "wiki", "a/b/é b.bin", "back"]).fails_with("add --yes");
        assert!(fs::read(here("back/é b.bin")).unwrap() == edited);
    }
    mcp(&fleet, &["pull", "wiki", "a/b/é b.bin", "back", "--yes"]).ok();
    assert_same(here("back/é b.bin"));
    let events =
        until(|| fleet.mcp(&["events", "wiki"]).ok(), |events| events.contains("ada asked to pull a/b/"));
    assert!(events.contains("ada asked to push a/b/é b.bin to wiki"), "{events}");

    let size = 128 << 20;
    File::create(here("large")).unwrap().set_len(size).unwrap();
    let daemons = ["master", "worker/agent"];
    let before = daemons.map(|daemon| peak_memory(fleet.pid(daemon)));
    mcp(&fleet, &["push", "large", "wiki"]).ok();
    mcp(&fleet, &["pull", "wiki", "large", "back/"]).ok();
    assert_eq!(here("back/large").metadata().unwrap().len(), size);
    for (daemon, before) in daemons.into_iter().zip(before) {
        let growth = peak_memory(fleet.pid(daemon)) - before;
        assert!(growth < size / 3, "{daemon} grew by {growth} bytes");
    }

    fs::write(here("empty"), "").unwrap();
    mcp(&fleet, &["push", "empty", "wiki", "large"]).ok();
    assert_eq!(mcp(&fleet, &["pull", "wiki", "large", "-"]).ok(), "");
    mcp(&fleet, &["push", "empty", "wikki"]).fails_with("did you mean \"wiki\"?");
    mcp(&fleet, &["push", "back", "wiki"]).fails_with("back is a folder");
    mcp(&fleet, &["push", "empty", "wiki", "a"]).fails_with("is a folder");
    mcp(&fleet, &["push", "empty", "wiki", "-n", "workr"]).fails_with("did you mean \"worker\"?");
    mcp(&fleet, &["pull", "wiki", "nothing", "é b.bin"]).fails_with("there is no");
    assert_same(data.join("a/b/é b.bin"));

    fleet.kill("master");
    mcp(&fleet, &["--direct", "push", "é b.bin", "wiki", "direct.bin"]).ok();
    mcp(&fleet, &["--direct", "pull", "wiki", "direct.bin", "-n", "worker"]).ok();
    assert_same(data.join("direct.bin"));
    assert_same(here("direct.bin"));
}

#[test]
fn a_transfer_that_is_cut_off_leaves_the_old_file_and_nothing_else() {
    let (mut fleet, data) = wiki();
    fs::create_dir(data.join("conf")).unwrap();
    fs::write(data.join("conf/app.yml"), "old").unwrap();
    for victim in ["client", "master"] {
        let mut push = fleet.command("mcp");
        push.args(["push", "-", "wiki", "conf/app.yml"]).stdin(Stdio::piped()).stderr(Stdio::null());
        let mut client = push.spawn().unwrap();
        client.stdin.as_ref().unwrap().write_all(&vec![b'x'; 1 << 20]).unwrap();
        until(|| names(&data.join("conf")), |names| names.len() == 2);
        if victim == "client" {
            client.kill().unwrap()
        } else {
            fleet.kill(victim)
        }
        until_eq(|| names(&data.join("conf")), ["app.yml"]);
        assert!(!client.wait().unwrap().success());
        assert_eq!(text(data.join("conf/app.yml")), "old");
    }

    fleet.up();
    let here = fleet.home().join("here");
    fs::create_dir(&here).unwrap();
    fs::write(here.join("endless"), "old").unwrap();
    File::create(data.join("endless")).unwrap().set_len(1 << 40).unwrap();
    let pull = fleet.mcp_in_background(&["pull", "wiki", "endless", here.to_str().unwrap(), "--yes"]);
    until(|| names(&here), |names| names.len() == 2);
    fleet.kill("worker/agent");
    pull.finish().fails_with("worker");
    assert_eq!((names(&here), text(here.join("endless"))), (vec!["endless".to_owned()], "old".to_owned()));
}

#[test]
fn no_path_or_link_leads_out_of_the_data_folder_even_one_swapped_in_meanwhile() {
    let (fleet, data) = wiki();
    let outside = fleet.dir().join("worker/data/other");
    for folder in [&outside, &data.join("real")] {
        fs::create_dir(folder).unwrap();
    }
    fs::write(outside.join("note"), "theirs").unwrap();
    fs::write(fleet.home().join("note"), "ours").unwrap();
    for (link, target) in [
        ("up", "../other".into()),
        ("whole", outside.clone()),
        ("file", outside.join("note")),
        ("in", "real/note".into()),
    ] {
        symlink(target, data.join(link)).unwrap();
    }
    for path in [
        "../other/note",
        "up/note",
        "up/new/note",
        "whole/note",
        "file",
        outside.join("note").to_str().unwrap(),
    ] {
        mcp(&fleet, &["push", "note", "wiki", path]).fails_with("outside the data folder");
        mcp(&fleet, &["pull", "wiki", path, "-"]).fails_with("outside the data folder");
    }
    mcp(&fleet, &["push", "note", "wiki", "in"]).ok();
    assert_eq!((data.join("in").is_symlink(), text(data.join("real/note"))), (true, "ours".into()));
    assert_eq!(mcp(&fleet, &["pull", "wiki", data.join("in").to_str().unwrap(), "-"]).ok(), "ours");

    mknodat(CWD, data.join("pipe"), FileType::Fifo, Mode::RUSR, 0).unwrap();
    mcp(&fleet, &["pull", "wiki", "pipe"]).fails_with("not a regular file");
    fleet.define("mcp-agent", &format!("node = 'worker'\n{}", fleet.component("web", IDLE)));
    mcp(&fleet, &["push", "note", "mcp-agent"]).fails_with("a daemon's own state");
    mcp(&fleet, &["pull", "mcp-agent", "agent.db"]).fails_with("a daemon's own state");

    let pulled = std::thread::scope(|scope| {
        let transfers = scope.spawn(|| {
            let there_and_back = |_| {
                mcp(&fleet, &["push", "note", "wiki", "real/note"]);
                mcp(&fleet, &["pull", "wiki", "real/note", "-"]).stdout
            };
            Vec::from_iter((0..10).map(there_and_back))
        });
        while !transfers.is_finished() {
            renameat_with(CWD, data.join("real"), CWD, data.join("up"), RenameFlags::EXCHANGE).unwrap();
            std::thread::yield_now();
        }
        transfers.join().unwrap()
    });
    assert!(pulled.iter().all(|text| ["", "ours"].contains(&text.as_str())), "{pulled:?}");
    assert_eq!((names(&outside), text(outside.join("note"))), (vec!["note".to_owned()], "theirs".to_owned()));
}

#[test]
fn a_push_reaches_every_replica_and_a_pull_names_one() {
    let fleet = Fleet::of_processes();
    fleet.deploy("wiki", &format!("replicas = 2\n{}", fleet.component("web", IDLE)));
    fs::write(fleet.home().join("note"), "for all").unwrap();
    mcp(&fleet, &["push", "note", "wiki"]).ok();
    fs::write(fleet.home().join("note"), "for one").unwrap();
    mcp(&fleet, &["push", "note", "wiki", "-n", "hub"]).ok();
    assert_eq!(text(fleet.dir().join("worker/data/wiki/note")), "for all");
    mcp(&fleet, &["pull", "wiki", "note", "-"]).fails_with("(hub, worker); name one with -n");
    assert_eq!(mcp(&fleet, &["pull", "wiki", "note", "-", "-n", "hub"]).ok(), "for one");
}
