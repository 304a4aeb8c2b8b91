//! From one master to three and back, over SSH.

use std::time::Duration;

use mcp_testkit::{Debian, Machine, Rig, Uplink, Wiring, until, until_eq};
use serde_json::Value;

use super::{component, on, root_at, scan::open_ports, until_well, upgrade::build};
use crate::{IDLE, masters::until_leader};

/// All that must stay as it is.
fn whole(rig: &Rig) -> Vec<Value> {
    let listings =
        [&["history", "notes"][..], &["secret", "list"], &["snapshot", "list"], &["audit", "notes"]];
    let mut all = Vec::from_iter(listings.map(|it| rig.mcp(&[it, &["--json"]].concat()).json()));
    let row = until(|| rig.list(&["ps"]), |rows| rows.first().is_some_and(|row| row["state"] == "running"));
    all.push(row[0]["started_at"].clone());
    all
}

fn fill(rig: &Rig, home: &Machine) {
    rig.sh("echo hunter2 | mcp secret set password").ok();
    for version in ["1", "2"] {
        let keys =
            format!("volumes = ['data:/data']\nenv = ['V={version}']\nsecrets = {{ PASSWORD = 'password' }}");
        rig.deploy("notes", &(on(home) + &component("main", IDLE) + &keys));
    }
    rig.mcp(&["exec", "notes", "--", "sh", "-c", "echo kept >/data/note"]).ok();
    rig.mcp(&["snapshot", "notes"]).ok();
}

#[test]
#[ignore = "needs root and the test images"]
fn a_fleet_grows_to_three_masters_loses_its_first_machine_and_shrinks_to_another() {
    let rig = Rig::new(Wiring::Internet);
    let mut oak = rig.server("oak", 1, Debian::Bookworm, Uplink::Direct);
    let elm = rig.server("elm", 2, Debian::Bookworm, Uplink::Nat);
    let ash = rig.server("ash", 3, Debian::Trixie, Uplink::Direct);
    rig.mcp(&["up", &root_at(&oak), "--no-acme"]).ok();
    fill(&rig, &oak);
    let before = whole(&rig);

    let distant = || rig.mcp(&["master", "add", &root_at(&ash)]);
    rig.with_delay(&ash, &oak, Duration::from_millis(80), distant).fails_with("etcd needs 50 ms or less");
    assert_eq!(oak.sh("command -v etcd").stdout, "");

    let add = ["master", "add", &root_at(&elm), &root_at(&ash)];
    assert_eq!(rig.mcp(&add).ok(), "The masters are ash, elm, oak.\n");
    assert_eq!(whole(&rig), before);
    assert!(!rig.mcp(&add).stderr.contains("This will"));
    assert_eq!(open_ports(&ash), ["22/tcp", "51820/udp"]);
    // A node's certificates are from the fleet's authority, which etcd must not take.
    let health =
        "cd /var/lib/mcp-agent; curl -sSk -m 10 --cert tls.pem --key tls.key https://10.213.0.1:9557/health";
    let refused = ash.sh(health);
    assert!(refused.stdout.is_empty() && refused.stderr.contains("alert"), "{refused:#?}");
    rig.mcp(&["node", "remove", "elm", "--yes"]).fails_with("mcp master remove");
    let upgraded = rig.mcp(&["upgrade", &build(&rig, "mcp-console", "exit 0")]).ok();
    assert!(["Upgraded ", "oak", "elm", "ash"].iter().all(|it| upgraded.contains(it)), "{upgraded}");
    until_leader(|it| rig.mcp(it), 3);
    assert_eq!(whole(&rig), before);
    until(
        || rig.mcp(&["plan", "--lose", "oak"]).ok(),
        |plan| plan.contains("keep their quorum") && plan.contains("data to restore"),
    );

    until_eq(|| ash.sh("ls /var/lib/mcp-master/snapshots/notes/snapshots | wc -l").stdout, "1\n");
    oak.cut_power();
    assert_ne!(until_leader(|it| rig.mcp(it), 2), "oak");
    rig.sh("echo 1 | mcp secret set meanwhile; mcp secret remove meanwhile --yes").ok();
    assert_eq!(rig.mcp(&["snapshot", "list", "--json"]).json(), before[2]);
    oak.boot();
    until_leader(|it| rig.mcp(it), 3);
    until_well(&rig, &oak);
    let before = whole(&rig);

    let removed = rig.mcp(&["master", "remove", "oak", "--yes"]);
    assert!(removed.stderr.contains("two masters stop when either is lost"), "{removed:#?}");
    assert_eq!(oak.sh("ls /var/lib/mcp-master/keys; pgrep 'etcd|mcp-master'").stdout, "");
    assert_eq!(
        rig.mcp(&["master", "remove", "elm", "--yes"]).ok(),
        "elm is no longer a master. That leaves ash.\n"
    );
    assert_eq!(ash.sh("pgrep etcd").stdout, "");
    assert_eq!(whole(&rig), before);
    rig.mcp(&["exec", "notes", "--", "rm", "/data/note"]).ok();
    rig.mcp(&["snapshot", "restore", "notes", "--yes"]).ok();
    rig.mcp(&["deploy", "notes"]).ok();
    assert_eq!(
        rig.mcp(&["exec", "notes", "--", "sh", "-c", "cat /data/note; echo $PASSWORD"]).ok(),
        "kept\nhunter2\n"
    );
    oak.sh("mcp-agent doctor").ok();
}
