//! Upgrades, good and broken, of a fleet that has visitors.

use std::{fs, os::unix::fs::symlink, time::Duration};

use mcp_proto::files::write_atomically;
use mcp_testkit::{Background, Machine, Rig, Terminal, program, until, until_eq, until_within};

use super::{on, root_at, until_well};
use crate::load::{Load, serving, site};

/// A folder with the programs under test, of which one is a script instead.
pub fn build(rig: &Rig, replaced: &str, script: &str) -> String {
    let folder = tempfile::tempdir_in(rig.home()).unwrap().keep();
    for name in ["mcp", "mcp-console", "mcp-master", "mcp-agent", "mcp-proxy"] {
        symlink(program(name), folder.join(name)).unwrap();
    }
    fs::remove_file(folder.join(replaced)).unwrap();
    let script = format!(
        "#!/bin/sh\n[ \"$1\" != --version ] || exec echo {replaced} {}\n{script}\n",
        mcp_proto::VERSION
    );
    write_atomically(&folder.join(replaced), script, 0o755).unwrap();
    format!("--programs={}", folder.display())
}

/// Each node's, in the order elm, gate, oak.
fn builds(rig: &Rig) -> Vec<String> {
    rig.list(&["node", "list"]).iter().map(|node| node["build"].as_str().unwrap_or_default().into()).collect()
}

/// The master's machine comes first, so these get no further.
fn broken_builds_are_put_back(rig: &Rig, oak: &Machine) {
    let (before, history) = (builds(rig), rig.mcp(&["history", "site", "--json"]).ok());
    oak.sh("cp /usr/local/bin/mcp-master /opt/").ok();
    let ruins_its_database = "cd /var/lib/mcp-master; [ -e master.db.v4.bak ] || { /opt/mcp-master backup copy; \
        tar -xOf copy master.db >master.db.v4.bak; echo ruined >master.db; }; echo it is broken >&2; exit 1";
    // Its own machine is well, and no other gets through to it.
    let deaf = "[ \"$1\" != network ] || nft 'table inet deaf { chain input { type filter hook input priority 0; iifname mcp0 tcp dport 9555 drop; }; }'; \
        exec /opt/mcp-agent \"$@\"";
    oak.sh("cp /usr/local/bin/mcp-agent /opt/").ok();
    let ran = rig
        .mcp(&["upgrade", &build(rig, "mcp-agent", deaf)])
        .fails_with("oak did not come up, and was put back");
    assert!(ran.stderr.contains("the master does not hear from elm"), "{}", ran.stderr);
    oak.sh("nft delete table inet deaf").ok();
    until_eq(|| builds(rig), before.clone());
    for (replaced, script) in
        [("mcp-master", ruins_its_database), ("mcp-proxy", "echo it is broken >&2; exit 1")]
    {
        let ran = rig
            .mcp(&["upgrade", &build(rig, replaced, script)])
            .fails_with("oak did not come up, and was put back");
        assert!(
            ran.stderr.contains("it is broken") && ran.stderr.contains("No other machine"),
            "{}",
            ran.stderr
        );
        until_eq(|| builds(rig), before.clone());
        until_well(rig, oak);
        assert_eq!(rig.mcp(&["history", "site", "--json"]).ok(), history);
    }
    assert_eq!(oak.sh("cat /var/lib/mcp-master/master.db.put-back-*[0-9]").ok(), "ruined\n");
}

/// Returns with oak on trial with `build`, and no `mcp` to judge it.
fn kill_during_a_trial(rig: &Rig, oak: &Machine, build: &str) {
    let running = Background::start(rig.command(program("mcp")).args(["upgrade", build]));
    let trial = oak.path("/usr/local/lib/metacircular/previous/trial");
    until_within(
        Duration::from_secs(300),
        || (trial.exists(), running.stderr()),
        |(has_begun, _)| *has_begun,
    );
    drop(running);
    oak.sh("flock /run/mcp-step.lock true").ok();
    until_well(rig, oak);
}

pub fn under_load(rig: &Rig, oak: &Machine, elm: &Machine, gate: &Machine) {
    rig.deploy("site", &(on(elm) + &site("docker.io/library/busybox:1.37", "v1", &serving())));
    let load = Load::start(&rig.config_dir().join("mcp.ca.pem"), &format!("{}:443", gate.public_address()));
    let (page, old) = (load.next(1).remove(0), builds(rig));
    assert!(rig.mcp(&["upgrade"]).ok().contains("already"));
    broken_builds_are_put_back(rig, oak);

    let good = build(rig, "mcp-console", "exit 0");
    let invite = rig.mcp(&["user", "invite", "bob", "--json"]).json();
    rig.mcp(&["--fleet", "bobs", "login", "--ssh", &root_at(gate), invite["invite"].as_str().unwrap()]).ok();
    rig.mcp(&["--fleet", "bobs", "upgrade", &good]).fails_with("only an admin");
    rig.mcp(&["upgrade", &good, "--ssh", &format!("elm={}", root_at(gate))])
        .fails_with("is not this fleet's node elm");
    assert_eq!(rig.mcp(&["upgrade", &good, "--dry-run"]).ok().matches("would take").count(), 3);
    assert_eq!(builds(rig), old);

    kill_during_a_trial(rig, oak, &good);
    assert!(rig.mcp(&["upgrade", &good, "--dry-run"]).ok().starts_with("would check oak"));
    rig.mcp(&["upgrade"]).fails_with("another upgrade is trying build");
    oak.sh("/usr/local/lib/metacircular/previous/put-back").ok();
    until_eq(|| builds(rig), old.clone());

    // This agent starts on every machine, and on elm it never does its work.
    for machine in [elm, gate] {
        machine.sh("cp /usr/local/bin/mcp-agent /opt/").ok();
    }
    let lost = "[ \"$(uname -n) $1\" != 'elm server' ] || export MCP_BUILD=other; exec /opt/mcp-agent \"$@\"";
    rig.mcp(&["upgrade", &build(rig, "mcp-agent", lost)]).fails_with("elm did not come up, and was put back");
    until(|| builds(rig), |now| now.len() == 3 && now[..2] == old[..2] && now[2] != old[2]);
    let console = Terminal::start(&rig.command(program("mcp-console")), 120, 40);
    console.until_line(&["elm", "behind"]);

    kill_during_a_trial(rig, oak, &good);
    assert_eq!(rig.mcp(&["upgrade", &good]).ok(), "Upgraded oak, elm, gate.\n");
    console.until(|screen| screen.contains("gate") && !screen.contains("behind"));
    let new = builds(rig);
    assert!(new.iter().all(|build| *build == new[0] && *build != old[0]), "{new:?}");
    for machine in [oak, elm, gate] {
        let running = "for unit in mcp-agent mcp-proxy mcp-network; do readlink /proc/$(systemctl show -P MainPID $unit)/exe; done";
        assert_eq!(machine.sh(running).ok().matches(&new[0]).count(), 3);
    }
    assert_eq!(load.next(1)[0], page, "the container was started again");
    let failures = load.failures();
    assert!(failures.is_empty(), "{failures:#?}");
}
