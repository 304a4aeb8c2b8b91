//! Moving a service with its data, emptying a node, and purging.

use std::{
    fs,
    io::Write,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use mcp_testkit::{Fleet, Hosts, Signal, is_alive, signal, until, until_eq};

use crate::{
    IDLE,
    hosts::container,
    load::{Load, serving, site},
    visitor::{INTERNAL, curl_trusting, edge, public},
};

fn folder(fleet: &Fleet, node: &str, service: &str) -> PathBuf {
    PathBuf::from(fleet.node(node)["data_root"].as_str().unwrap()).join(service)
}

fn other(node: &str) -> &'static str {
    if node == "hub" { "worker" } else { "hub" }
}

#[test]
#[ignore = "needs root, podman, nftables, curl and sqlite3"]
fn a_database_that_is_written_to_all_the_time_moves_whole_and_its_name_follows() {
    const LEDGER: &str = "ledger.example.test";
    let hosts = Hosts::start();
    // Only the source has the image, so that must move too.
    hosts.all["elm"].podman.import_with("localhost/ledger:v1", "", &["/usr/bin/sqlite3"]);
    let sql = "/usr/bin/sqlite3 -cmd \".timeout 9000\" /data/db";
    let script = format!(
        "{sql} 'pragma journal_mode=wal; create table if not exists t(id integer primary key, who)'; mkdir -p /www/cgi-bin; \
         printf '#!/bin/sh\\necho; {sql} \"insert into t(who) values(1) returning id\"' >/www/cgi-bin/index.cgi; \
         chmod +x /www/cgi-bin/index.cgi; rm -f /www/index.html; httpd -p 80 -h /www; \
         (while :; do {sql} 'insert into t(who) values(0)'; sleep 0.05; done) & {IDLE}"
    );
    let ledger = format!(
        "{}volumes = ['db:/data']\n{}container_port = 80\n[snapshot]\nexclude = ['db/note']",
        container("localhost/ledger:v1", &script),
        public(LEDGER)
    );
    hosts.define("ledger", &ledger);
    hosts.mcp(&["deploy", "ledger"]).ok();
    let query =
        |text: &str| hosts.mcp(&["exec", "ledger", "--", "sh", "-c", &format!("{sql} '{text}'")]).ok();
    hosts.mcp(&["snapshot", "ledger"]).ok();
    hosts.mcp(&["snapshot", "restore", "ledger", "--yes"]).ok();
    assert_eq!(query("pragma integrity_check"), "ok\n");
    fs::write(hosts.all["elm"].dir.join("srv/ledger/db/note"), "excluded from snapshots").unwrap();

    let (root, is_over) = (hosts.home.path().join("mcp/mcp.ca.pem"), AtomicBool::new(false));
    let write = || curl_trusting(&root, "100.64.0.3:443", LEDGER, &[]).stdout.trim().parse::<u64>().ok();
    let mut acknowledged = vec![until(write, Option::is_some).unwrap()];
    let moved = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                acknowledged.extend(write());
            }
        });
        let moved = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            hosts.mcp(&["migrate", "ledger", "--to", "oak"])
        }));
        is_over.store(true, Ordering::Relaxed);
        moved.unwrap()
    });
    moved.ok();
    acknowledged.push(write().unwrap());

    let stored = query("select id from t where who = 1");
    assert!(acknowledged.is_sorted_by(|a, b| a < b), "an id was given twice: {acknowledged:?}");
    assert!(
        acknowledged.iter().all(|id| stored.lines().any(|it| it == id.to_string())),
        "{acknowledged:?} in {stored}"
    );
    assert_eq!(query("pragma integrity_check"), "ok\n");
    assert!(hosts.all["oak"].dir.join("srv/ledger/db/note").exists());
    assert_eq!(["elm", "oak"].map(|node| hosts.all[node].podman.containers("ledger").len()), [0, 1]);
    assert!(
        !hosts.all["elm"].dir.join("srv/ledger").exists()
            && hosts.all["elm"].dir.join("srv/.aside/ledger").exists()
    );

    hosts.define(
        "stray",
        &format!(
            "{}volumes = ['{}/srv/shared:/shared']",
            container(mcp_testkit::IMAGE, IDLE),
            hosts.all["elm"].dir.display()
        ),
    );
    hosts.mcp(&["deploy", "stray"]).ok();
    hosts.mcp(&["migrate", "stray", "--to", "oak"]).fails_with("srv/shared:/shared");
}

#[test]
fn killing_any_daemon_at_any_step_leaves_one_copy_with_all_its_data() {
    let mut fleet = Fleet::of_processes();
    let home = fleet.home().to_owned();
    let (pids, stop_gate, start_gate) = (home.join("pids"), home.join("may-stop"), home.join("may-start"));
    let script = format!(
        "trap 'touch {0}/stopping; until test -e {0}/may-stop; do sleep 0.05; done; exit' TERM; echo $$ >>{0}/pids; while :; do sleep 600 & wait; done",
        home.display()
    );
    let component = fleet.component("db", &script).replace("'1s'", "'60s'");
    for gate in [&stop_gate, &start_gate] {
        fs::write(gate, "").unwrap();
    }
    fleet.deploy("db", &format!("{component}health.exec = ['test', '-e', {start_gate:?}]\n{INTERNAL}"));
    let running = || {
        Vec::from_iter(
            fs::read_to_string(&pids)
                .unwrap()
                .lines()
                .map(|it| it.parse().unwrap())
                .filter(|pid| is_alive(*pid)),
        )
    };

    let mut ledger = String::new();
    for (step, victim) in ["check", "stop", "copy", "start", "publish"]
        .into_iter()
        .flat_map(|step| ["master", "source", "target"].map(|it| (step, it)))
    {
        let source = fleet.row("db", "db")["node"].as_str().unwrap().to_owned();
        let (target, round) = (other(&source), format!("{victim} killed at {step}\n"));
        ledger += &round;
        fs::write(folder(&fleet, &source, "db").join("ledger"), &ledger).unwrap();
        let _ = fs::remove_file(home.join("stopping"));

        // The move is made to wait at the step: by a gate, or by freezing the daemon that it needs next.
        let frozen = fleet.pid(&format!("{}/agent", if step == "publish" { "edge" } else { target }));
        match step {
            "check" | "publish" => signal(frozen, Signal::STOP),
            "stop" | "copy" => fs::remove_file(&stop_gate).unwrap(),
            _ => fs::remove_file(&start_gate).unwrap(),
        }
        let moving = fleet.mcp_in_background(&["migrate", "db", "--to", target]);
        let until_told =
            |text: &str| until(|| moving.stdout() + &moving.stderr(), |told| told.contains(text));
        match step {
            "check" => drop(until_told("node: ")),
            "stop" | "copy" => until_eq(|| home.join("stopping").exists(), true),
            "start" => drop(until_told("start db: ok")),
            _ => drop(until_told("migrate: ok")),
        }
        if step == "copy" {
            signal(frozen, Signal::STOP);
            fs::write(&stop_gate, "").unwrap();
            until_told("stop: ok");
        }
        fleet.kill(&match victim {
            "source" => format!("{source}/agent"),
            "target" => format!("{target}/agent"),
            master => master.into(),
        });
        if is_alive(frozen) {
            signal(frozen, Signal::CONT);
        }
        for gate in [&stop_gate, &start_gate] {
            fs::write(gate, "").unwrap();
        }
        fleet.up();

        let ended = moving.finish();
        let is_committed = ended.stdout.contains("migrate: ok");
        assert!(is_committed || (step != "publish" && victim != "master"), "{round}{ended:#?}");
        let now = if is_committed { target } else { &source };
        let listed = || {
            let rows = fleet.mcp(&["ps", "--json"]).json().as_array().unwrap().clone();
            (
                Vec::from_iter(rows.iter().map(|row| format!("{} {}", row["node"], row["state"]))),
                running().len(),
                folder(&fleet, other(now), "db").exists(),
            )
        };
        until_eq(listed, (vec![format!("\"{now}\" \"running\"")], 1, false));
        assert_eq!(
            fs::read_link(format!("/proc/{}/cwd", running()[0])).unwrap(),
            folder(&fleet, now, "db"),
            "{round}"
        );
        assert_eq!(fs::read_to_string(folder(&fleet, now, "db").join("ledger")).unwrap(), ledger);
        assert!(fleet.mcp(&["dns"]).ok().contains(fleet.node(now)["ip"].as_str().unwrap()), "{round}");
    }
}

/// `MCP_MOVE_MEBIBYTES` sets the size.
#[test]
fn a_folder_far_larger_than_the_daemons_memory_moves() {
    let mebibytes = std::env::var("MCP_MOVE_MEBIBYTES").map_or(160, |text| text.parse().unwrap());
    let fleet = Fleet::of_processes();
    fleet.deploy("big", &fleet.component("app", IDLE));
    let (mut file, mut block) =
        (fs::File::create(folder(&fleet, "hub", "big").join("noise")).unwrap(), vec![0; 1 << 20]);
    for seed in 0..mebibytes {
        fastrand::Rng::with_seed(seed).fill(&mut block);
        file.write_all(&block).unwrap();
    }
    let moving = fleet.mcp_in_background(&["migrate", "big", "--to", "worker"]);
    let mut peaks = std::collections::BTreeMap::<&str, u64>::new();
    while is_alive(moving.pid()) {
        for daemon in ["master", "hub/agent", "worker/agent"] {
            let peak = peaks.entry(daemon).or_default();
            *peak = private_kibibytes(fleet.pid(daemon)).max(*peak);
        }
        thread::sleep(std::time::Duration::from_millis(100));
    }
    moving.finish().ok();
    println!("peak KiB, workers included: {peaks:?}");
    assert!(peaks.values().all(|peak| (1..64 << 10).contains(peak)), "{peaks:?}");
    assert_eq!(fs::metadata(folder(&fleet, "worker", "big").join("noise")).unwrap().len(), mebibytes << 20);
}

/// Of a process and its children, less the program's own pages, which a debug build has many of.
fn private_kibibytes(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let own = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    own.unwrap_or(0)
        + children.split_whitespace().map(|child| private_kibibytes(child.parse().unwrap())).sum::<u64>()
}

#[test]
fn a_move_is_refused_with_its_reason_and_one_that_fails_leaves_the_service_where_it_was() {
    let fleet = Fleet::of_processes();
    let app =
        fleet.component("app", &format!("test -e poison && case $PWD in */worker/*) exit 9;; esac; {IDLE}"));
    fleet.deploy("app", &app);
    fleet.deploy("vital", &format!("tier = 'core'{app}"));
    fleet.deploy("pinned", &format!("node = 'hub'{app}"));
    let migrate = |words: &str| fleet.mcp(&Vec::from_iter(["migrate"].into_iter().chain(words.split(' '))));
    migrate("vital --to worker").fails_with("is a core service");
    migrate("pinned --to worker").fails_with("change the line node = \"hub\" to \"worker\"");
    migrate("app --to edge").fails_with("edge is an edge");
    migrate("app --to hub").fails_with("is on hub already");
    migrate("app --to wroker").fails_with("did you mean \"worker\"");

    let (here, there) = (folder(&fleet, "hub", "app"), folder(&fleet, "worker", "app"));
    let started = fleet.row("app", "app")["started_at"].clone();
    fs::create_dir_all(&there).unwrap();
    fs::write(there.join("theirs"), "").unwrap();
    migrate("app --to worker").fails_with("already has data");
    assert_eq!(fleet.row("app", "app")["started_at"], started);

    fs::write(here.join("poison"), "").unwrap();
    migrate("app --to worker --force").fails_with("exited with status 9");
    assert_eq!(fleet.until_state("app", "app", "running")["node"], "hub");
    fs::rename(here.join("poison"), here.join("ours")).unwrap();
    migrate("app --to worker").ok();
    migrate("app --to hub").ok();
    assert!(here.join("ours").exists() && !there.exists());
    let aside = fs::read_dir(folder(&fleet, "worker", ".aside/app")).unwrap();
    assert!(aside.flatten().any(|folder| folder.path().join("theirs").exists()));

    fs::write(folder(&fleet, "hub", "pinned").join("rows"), "").unwrap();
    fleet.define("pinned", &format!("node = 'worker'{app}"));
    assert!(
        fleet
            .mcp(&["plan", "pinned"])
            .ok()
            .contains("downtime: it is down while its data is copied from hub")
    );
    fleet.mcp(&["deploy", "pinned"]).ok();
    assert!(folder(&fleet, "worker", "pinned").join("rows").exists());
}

#[test]
fn with_its_node_dead_a_service_can_start_from_its_snapshot() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("app", IDLE));
    let rows = folder(&fleet, "hub", "app").join("rows");
    fs::write(&rows, "kept").unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    fs::write(&rows, "written since").unwrap();
    fleet.kill("hub/agent");
    until(|| fleet.mcp(&["node", "list"]).stdout, |listed| listed.contains("unhealthy"));
    fleet.mcp(&["migrate", "app", "--to", "worker"]).fails_with("s old: to start from that");
    fleet.mcp(&["migrate", "app", "--to", "worker", "--from-snapshot"]).ok();
    assert_eq!(fs::read_to_string(folder(&fleet, "worker", "app").join("rows")).unwrap(), "kept");

    fleet.up();
    until_eq(|| rows.exists(), false);
    let aside = fs::read_dir(folder(&fleet, "hub", ".aside/app")).unwrap().next().unwrap().unwrap().path();
    assert_eq!(fs::read_to_string(aside.join("rows")).unwrap(), "written since");
}

#[test]
fn a_drain_moves_what_it_can_keeps_new_services_away_and_can_be_run_again() {
    let mut fleet = Fleet::of_processes();
    let app = fleet.component("app", IDLE);
    for service in ["a", "b", "c"] {
        fleet.deploy(service, &app);
    }
    fleet.deploy("tied", &format!("node = 'hub'{app}"));
    fleet.mcp(&["stop", "c"]).ok();
    let drained = fleet.mcp(&["node", "drain", "hub"]).fails_with("1 of 3 could not be moved off hub");
    assert!(drained.stdout.contains("is pinned"), "{drained:#?}");
    let place = |fleet: &Fleet, service: &str| {
        format!("{} {}", fleet.row(service, "app")["node"], fleet.row(service, "app")["state"])
            .replace('"', "")
    };
    assert_eq!(
        ["a", "c", "tied"].map(|it| place(&fleet, it)),
        ["worker running", "worker stopped", "hub running"]
    );

    fleet.kill("master");
    fleet.kill("hub/agent");
    fleet.up();
    fleet.deploy("new", &app);
    assert_eq!(place(&fleet, "new"), "worker running");
    fleet.mcp(&["undeploy", "tied"]).ok();
    fleet.mcp(&["node", "drain", "hub"]).ok();
    fleet.mcp(&["node", "resume", "hub"]).ok();
    fleet.mcp(&["migrate", "--all", "--from", "worker", "--to", "hub"]).ok();
    assert!(["a", "b", "new"].iter().all(|it| place(&fleet, it) == "hub running"));
}

#[test]
fn purge_forgets_only_the_dead_and_deletes_data_only_when_told_to() {
    let fleet = Fleet::of_processes();
    for service in ["kept", "erased", "live"] {
        fleet.deploy(
            service,
            &format!("node = 'hub'{}", fleet.component("app", &format!("touch rows; {IDLE}"))),
        );
    }
    fleet.deploy("erased", &format!("node = 'worker'{}", fleet.component("app", IDLE)));
    for service in ["kept", "erased"] {
        fleet.mcp(&["undeploy", service]).ok();
    }
    fleet.mcp(&["purge", "live", "--data", "--yes"]).fails_with("undeploy it first");
    fleet.mcp(&["purge", "--data"]).fails_with("add --yes");
    assert!(
        fleet
            .mcp(&["purge", "--data", "--dry-run"])
            .ok()
            .contains("erased: would be forgotten; its data on hub, worker would be deleted")
    );
    assert!(folder(&fleet, "worker", "erased/rows").exists());

    fleet.mcp(&["purge", "erased", "--data", "--yes"]).ok();
    assert!(!folder(&fleet, "worker", "erased").exists() && !folder(&fleet, "hub", ".aside/erased").exists());
    assert_eq!(fleet.mcp(&["purge", "--yes"]).ok(), "kept: forgotten; its data stays on hub\n");
    assert!(folder(&fleet, "hub", "kept/rows").exists() && folder(&fleet, "hub", "live/rows").exists());
    fleet.mcp(&["history", "kept"]).fails_with("no service named");
    fleet.mcp(&["purge", "kept", "--data", "--yes"]).ok();
    assert!(!folder(&fleet, "hub", "kept").exists(), "its node remembers it");
    fleet.mcp(&["deploy", "kept"]).ok();
    assert_eq!(fleet.mcp(&["history", "kept", "--json"]).json()[0]["revision"], 1);

    fleet.mcp(&["--direct", "undeploy", "live", "-n", "hub"]).ok();
    fleet.mcp(&["--direct", "purge", "live", "-n", "hub", "--data", "--yes"]).ok();
    assert!(!folder(&fleet, "hub", "live").exists());
}

#[test]
#[ignore = "needs root and podman"]
fn a_move_copies_while_the_service_runs_and_fails_no_request() {
    let engine = mcp_testkit::Engine::podman();
    let fleet = Fleet::on(&engine);
    let web = site(
        mcp_testkit::IMAGE,
        "v1",
        &format!("(while :; do echo >> /data/ticks; sleep 0.1; done) & {}", serving()),
    );
    fleet.deploy("site", &web.replace("name = 'web'", "name = 'web'\nvolumes = ['.:/data']"));
    let source = fleet.row("site", "web")["node"].as_str().unwrap().to_owned();
    let [from, to] = [&source, other(&source)].map(|node| folder(&fleet, node, "site"));
    fs::write(from.join("large"), vec![7; 32 << 20]).unwrap();
    fs::File::create(from.join("holes")).unwrap().set_len(1 << 42).unwrap();
    xattr::set(from.join("large"), "user.colour", b"blue").unwrap();
    let load = Load::start(&fleet.dir().join("ca.pem"), edge(&fleet));
    load.expect("v1");

    let told = fleet.mcp(&["migrate", "site", "--to", other(&source)]).ok();
    assert!(told.find("precopy: ok").unwrap() < told.find("stop: ok").unwrap(), "{told}");
    load.expect("v1");
    let failures = load.failures();
    assert!(failures.is_empty(), "{failures:?}");
    assert!(fs::read(to.join("large")).unwrap() == vec![7; 32 << 20]);
    assert_eq!(xattr::get(to.join("large"), "user.colour").unwrap().unwrap(), b"blue");
    assert_eq!(to.join("holes").metadata().unwrap().len(), 1 << 42);
}
