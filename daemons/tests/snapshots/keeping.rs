//! What a snapshot holds, and how the master keeps it.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::Write,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, UNIX_EPOCH},
};

use mcp_testkit::{Engine, Fleet, on_each_engine, run, until, until_eq};
use rusqlite::Connection;
use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::{
    alerts, configure, damage, data_root, deploy_app, names_in, newest_archive, noise, packs, shelf,
    snapshots, text,
};
use crate::IDLE;

/// All that should survive of each file in `top`.
fn likeness(top: &Path) -> BTreeMap<PathBuf, String> {
    let (mut all, mut pending) = (BTreeMap::new(), vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        let it = path.symlink_metadata().unwrap();
        if it.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        }
        let contents = it.is_file().then(|| mcp_proto::spec::digest(&fs::read(&path).unwrap()));
        let facts = (
            it.uid(),
            it.gid(),
            it.nlink(),
            it.modified().unwrap(),
            path.read_link().ok(),
            contents,
            xattr::get(&path, "user.colour").ok().flatten(),
        );
        all.insert(path.strip_prefix(top).unwrap().to_owned(), format!("{:o} {facts:?}", it.mode()));
    }
    all
}

fn add_awkward_files(folder: &Path) {
    let long = folder.join("long ".repeat(40));
    fs::create_dir(&long).unwrap();
    fs::write(long.join(OsStr::from_bytes(b"line\nbreak \xff")), "odd").unwrap();
    fs::set_permissions(&long, Permissions::from_mode(0o2750)).unwrap();
    fs::hard_link(folder.join("file"), long.join("again")).unwrap();
    symlink("/nowhere/.//at-all/", folder.join("dangling")).unwrap();
    symlink("../".repeat(50), folder.join("up")).unwrap();
    mknodat(CWD, folder.join("pipe"), FileType::Fifo, Mode::RUSR, 0).unwrap();
    fs::write(folder.join("notes-wal"), "no database's").unwrap();
    xattr::set(folder.join("notes-wal"), "user.colour", b"\xff\0\nblue").unwrap();
    let holes = File::create(folder.join("holes")).unwrap();
    holes.set_len(1 << 20).unwrap();
    holes.set_modified(UNIX_EPOCH - Duration::from_millis(1500)).unwrap();
}

#[test]
fn a_restore_brings_back_every_file_as_it_was_and_a_damaged_snapshot_changes_nothing() {
    let fleet = Fleet::of_processes();
    fleet.deploy("empty", &fleet.component("main", IDLE));
    fleet.mcp(&["snapshot", "empty"]).fails_with("nothing to keep");
    fleet.mcp(&["snapshot", "empty", "restore", "empty"]).stderr.find("comes last").unwrap();
    let script = format!("cat file >> ../app-saw; {IDLE}");
    let folder = deploy_app(&fleet, &script, "[snapshot]\nexclude = ['cache/', '*.tmp']");
    fleet.mcp(&["snapshot", "ap"]).fails_with("did you mean");
    fleet.mcp(&["snapshot", "restore", "app", "-y"]).fails_with("has no snapshot");
    add_awkward_files(&folder);
    fs::create_dir(folder.join("cache")).unwrap();
    for excluded in ["cache/page", "a.tmp"] {
        fs::write(folder.join(excluded), "x").unwrap();
    }
    let mut wanted = likeness(&folder);
    wanted.retain(|path, _| !path.ends_with("page") && !path.ends_with("a.tmp"));

    let told = fleet.mcp(&["snapshot", "app"]).ok();
    let first = snapshots(&fleet)[0]["id"].as_str().unwrap().to_owned();
    assert!(told.contains(&format!("snapshot: ok: {first}")), "{told}");
    fs::write(folder.join("file"), noise(1, 1 << 20)).unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    fs::write(folder.join("file"), "third").unwrap();
    let present = likeness(&folder);
    damage(&packs(&shelf(&fleet).join("app"))[0]);
    fleet.mcp(&["snapshot", "restore", "app", "-y"]).fails_with("the snapshot is damaged");
    fleet.mcp(&["snapshot", "restore", "app", "../x", "-y"]).fails_with("has no snapshot");
    fleet.mcp(&["snapshot", "restore", "app", &first]).fails_with("add --yes");
    assert_eq!(likeness(&folder), present);

    let told = fleet.mcp(&["snapshot", "restore", "app", &first, "-y"]).ok();
    assert_eq!(likeness(&folder), wanted);
    assert_eq!(folder.join("holes").metadata().unwrap().blocks(), 0);
    let aside = told.lines().find_map(|line| line.split_once("the old data is in ")).unwrap().1;
    assert_eq!(likeness(aside.as_ref()), present);
    until_eq(|| text(&data_root(&fleet, "hub"), "app-saw"), "first");

    fleet.mcp(&["undeploy", "app"]).ok();
    fs::remove_dir_all(&folder).unwrap();
    fleet.mcp(&["snapshot", "restore", "app", &first, "-y"]).ok();
    assert_eq!(likeness(&folder), wanted);
}

#[test]
fn the_schedule_keeps_the_newest_few_and_a_full_disk_costs_none_of_them() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("empty", &fleet.component("main", IDLE));
    deploy_app(&fleet, IDLE, "");
    configure(
        &mut fleet,
        "interval = '500ms'\nretain = 2\nkeep_daily = 0\nkeep_weekly = 0\nkeep_monthly = 0\nmin_free = '0'",
    );
    let first = until(|| snapshots(&fleet), |all| !all.is_empty()).remove(0);
    until(|| snapshots(&fleet), |all| all.len() == 2 && !all.contains(&first));
    let events = fleet.mcp(&["events"]).ok();
    assert!(events.contains("schedule") && !events.contains("failed"), "{events}");

    configure(&mut fleet, "interval = '0s'\nretain = 1\nmin_free = '1000TiB'");
    let kept = snapshots(&fleet);
    fleet.mcp(&["snapshot", "app"]).fails_with("[snapshots] min_free");
    assert!(kept.len() >= 2 && snapshots(&fleet) == kept);
    until_eq(|| names_in(&shelf(&fleet)), ["app"]);
}

#[test]
fn the_daemons_memory_does_not_grow_with_the_folder() {
    let fleet = Fleet::of_processes();
    let folder = deploy_app(&fleet, IDLE, "");
    let mut file = File::create(folder.join("large")).unwrap();
    (0..16).for_each(|seed| file.write_all(&noise(seed, 8 << 20)).unwrap());
    let in_kib = |field: &str| {
        ["master", "hub/agent"].map(|daemon| {
            let status = fs::read_to_string(format!("/proc/{}/status", fleet.pid(daemon))).unwrap();
            let peak = status.split_once(field).unwrap().1.split_whitespace().next().unwrap();
            peak.parse::<u64>().unwrap()
        })
    };
    let (before, idle) = (in_kib("VmHWM:"), in_kib("RssAnon:"));
    fleet.mcp(&["snapshot", "app"]).ok();
    fleet.mcp(&["snapshot", "restore", "app", "-y"]).ok();
    assert!(snapshots(&fleet)[0]["archive_bytes"].as_u64() > Some(120 << 20));
    let after = in_kib("VmHWM:");
    assert!(
        after.iter().zip(before).all(|(after, before)| *after < before + (40 << 10)),
        "{before:?} {after:?}"
    );
    until(
        || (idle, in_kib("RssAnon:")),
        |(_, now)| now.iter().zip(idle).all(|(now, idle)| *now < idle + 2048),
    );

    File::options().append(true).open(folder.join("large")).unwrap().write_all(b"more").unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    assert!(
        snapshots(&fleet)[0]["archive_bytes"].as_u64() < Some(10 << 20),
        "only what changed is stored again"
    );
}

/// The number of rows, after checking that the database is whole and holds no half of a transaction.
fn rows(database: &Path) -> i64 {
    let database = Connection::open(database).unwrap();
    let ask = "SELECT (SELECT * FROM pragma_integrity_check), count(*), sum(amount) FROM entries";
    let (verdict, rows, sum): (String, _, i64) = database.query_row(ask, [], |row| row.try_into()).unwrap();
    assert_eq!((&*verdict, sum), ("ok", 0));
    rows
}

on_each_engine!(a_container_that_never_stops_writing_to_sqlite_is_snapshotted_and_restored_whole);
fn a_container_that_never_stops_writing_to_sqlite_is_snapshotted_and_restored_whole(engine: &mut Engine) {
    engine.import_with("localhost/sql:v1", "", &["/usr/bin/sqlite3"]);
    let fleet = Fleet::on(engine);
    let folder = data_root(&fleet, "hub").join("app/db");
    fs::create_dir_all(&folder).unwrap();
    std::os::unix::fs::chown(&folder, Some(1234), Some(567)).unwrap();
    let script = "cd /db; trap 'exit 0' TERM; for mode in wal delete; do { \
        echo \"PRAGMA busy_timeout = 9000; PRAGMA journal_mode = $mode; PRAGMA synchronous = off; \
            CREATE TABLE IF NOT EXISTS entries (amount, padding); \
            CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(text); INSERT INTO words VALUES ('a needle');\"; \
        while usleep 2000; do echo \"BEGIN; INSERT INTO entries VALUES (1, randomblob(3000)); \
            INSERT INTO entries VALUES (-1, randomblob(3000)); COMMIT; SELECT 'done';\"; done; \
        } | /usr/bin/sqlite3 $mode.db > $mode.acks & done; wait";
    let component = fleet.component("main", script).replace(mcp_testkit::IMAGE, "localhost/sql:v1");
    fleet.deploy(
        "app",
        &format!(
            "node = 'hub'\n{component}user = '1234:567'\nvolumes = ['./db:/db']\n[snapshot]\nmethod = 'live'"
        ),
    );
    let acknowledged = |mode| text(&folder, &format!("{mode}.acks")).matches("done").count() as i64;
    let until_busy =
        || ["wal", "delete"].map(|mode| (mode, until(|| acknowledged(mode), |count| *count > 50)));

    for _ in 0..3 {
        let before = until_busy();
        let said = fleet.mcp(&["snapshot", "app"]);
        assert!(said.code == Some(0) && !said.stderr.contains("warning"), "{said:?}");
        let copy = tempfile::tempdir().unwrap();
        run(Command::new("tar").arg("-C").arg(copy.path()).arg("-xf").arg(newest_archive(&fleet))).ok();
        assert_eq!(names_in(&copy.path().join("db")), ["delete.acks", "delete.db", "wal.acks", "wal.db"]);
        for (mode, count) in before {
            let database = copy.path().join(format!("db/{mode}.db"));
            assert!(rows(&database) >= 2 * count);
            // The agent's own SQLite has no FTS5.
            let found = run(Command::new("sqlite3").arg(database).arg("SELECT * FROM words('needle')")).ok();
            assert_eq!(found.trim(), "a needle");
        }
    }

    fs::write(folder.join("later"), "").unwrap();
    fleet.mcp(&["snapshot", "restore", "app", "-y"]).ok();
    fleet.mcp(&["exec", "app", "--", "sh", "-c", "test ! -e /db/later && test -O /db/wal.db -a -G /db"]).ok();
    let size = || folder.join("delete.db").metadata().unwrap().len();
    let restored = size();
    until(size, |size| *size > restored);
    fleet.mcp(&["stop", "app"]).ok();
    assert!(rows(&folder.join("wal.db")) > 100 && rows(&folder.join("delete.db")) > 100);
}

#[test]
fn the_snapshot_before_a_wipe_outlives_retention_with_an_alert() {
    let mut fleet = Fleet::of_processes();
    let folder = deploy_app(&fleet, IDLE, "");
    configure(&mut fleet, "retain = 1\nkeep_daily = 0\nkeep_weekly = 0\nkeep_monthly = 0");
    fs::write(folder.join("file"), noise(1, 50_000)).unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    let good = snapshots(&fleet)[0]["id"].as_str().unwrap().to_owned();
    fs::write(folder.join("file"), "").unwrap();
    (0..3).for_each(|_| drop(fleet.mcp(&["snapshot", "app"]).ok()));
    assert_eq!(Vec::from_iter(snapshots(&fleet).iter().map(|it| it["kept"] == true)), [false, true]);
    until(|| alerts(&fleet), |all| all.contains("data-shrank") && all.contains(&good));

    fleet.mcp(&["snapshot", "restore", "app", &good, "-y"]).ok();
    assert!(fs::read(folder.join("file")).unwrap() == noise(1, 50_000));
    fleet.mcp(&["snapshot", "remove", "app", &good, "-y"]).ok();
    until(|| alerts(&fleet), |all| !all.contains("data-shrank"));
    assert_eq!(snapshots(&fleet).len(), 1);
}

#[test]
fn a_folder_that_is_emptied_fails_its_scheduled_snapshot_with_an_alert() {
    let mut fleet = Fleet::of_processes();
    let folder = deploy_app(&fleet, IDLE, "");
    fleet.mcp(&["snapshot", "app"]).ok();
    fs::remove_file(folder.join("file")).unwrap();
    configure(&mut fleet, "interval = '1s'");
    until(|| alerts(&fleet), |all| all.contains("snapshot-failed") && all.contains("there once was"));
    assert_eq!(snapshots(&fleet).len(), 1);
}
