//! `[store] etcd`, and a fleet of one master.

use std::fs;

use mcp_testkit::{Background, Etcd, Fleet, run, until};
use serde_json::json;

use super::until_leader;
use crate::{IDLE, secrets};

#[test]
#[ignore = "needs etcd"]
fn a_fleet_moves_into_a_cluster_that_exists_gains_a_master_and_moves_out_again() {
    let (etcd, mut fleet) = (Etcd::start(), Fleet::of_processes());
    fleet.deploy("app", &fleet.component("main", IDLE));
    secrets::set(&fleet, "password", "hunter2-hunter2");
    let kept = |fleet: &Fleet| {
        ["history app", "secret list"]
            .map(|it| fleet.mcp(&Vec::from_iter(it.split(' ').chain(["--json"]))).json())
    };
    let (before, file) = (kept(&fleet), "master/mcp-master.toml");
    let (original, store) = (
        fs::read_to_string(fleet.dir().join(file)).unwrap(),
        format!("[store]\netcd = ['{}']\n", etcd.url()),
    );
    fleet.kill("master");
    fleet.edit(file, |text| format!("{text}[master]\nname = 'one'\n{store}"));
    fleet.up();
    assert_eq!(kept(&fleet), before);
    let stored = etcd.ctl(&["get", "--prefix", "/mcp/"]).ok();
    assert!(stored.contains("token.key") && !stored.contains("PRIVATE KEY") && !stored.contains("hunter2"));

    let (second, address) = (fleet.home().join("second"), fleet.node("worker")["ip"].as_str().unwrap());
    fs::create_dir_all(second.join("state/keys")).unwrap();
    let config = original.replace(fleet.node("hub")["ip"].as_str().unwrap(), address);
    fs::write(
        second.join("mcp-master.toml"),
        format!("{config}[master]\nname = 'two'\n[events]\nretain = 99\n{store}"),
    )
    .unwrap();
    let master = |verb| {
        let mut command = fleet.command("mcp-master");
        command.args([verb, "-c"]).arg(second.join("mcp-master.toml"));
        command
    };
    fs::write(second.join("state/keys/secrets.key"), "A".repeat(43) + "=").unwrap();
    run(&mut master("server")).fails_with("another fleet's state");
    fs::copy(fleet.dir().join("master/state/keys/secrets.key"), second.join("state/keys/secrets.key"))
        .unwrap();
    let two = Background::start(&mut master("server"));
    assert_eq!(until_leader(|it| fleet.mcp(it), 2), "one");
    assert!(
        fleet
            .mcp(&["master", "list"])
            .ok()
            .contains("its configuration differs from the leader's in [events]")
    );
    fleet.mcp(&["master", "remove", "two", "--yes"]).fails_with("stop it first");
    fleet.kill("master");
    assert_eq!(until_leader(|it| fleet.mcp(it), 1), "two");
    assert_eq!(kept(&fleet), before);
    fleet.mcp(&["restart", "app"]).ok();
    drop(two);

    let (backup, config) = (fleet.home().join("backup.tar"), second.join("mcp-master.toml"));
    run(fleet.command("mcp-master").arg("backup").arg(&backup).arg("-c").arg(&config)).ok();
    run(fleet.command("mcp-master").arg("restore").arg(&backup).arg("-c").arg(&config))
        .fails_with("--replace-etcd");

    fleet.edit(file, |_| original);
    fleet.mcp(&["local", "up"]).fails_with("is a copy of a state in etcd");
    fleet.edit(file, |text| format!("{text}[master]\nname = 'one'\n{store}"));
    let alone = || run(fleet.command("mcp-master").args(["alone", "-c"]).arg(fleet.dir().join(file)));
    until(alone, |ran| ran.code == Some(0));
    fleet.edit(file, |text| text.replace(&store, ""));
    fleet.up();
    assert!(fleet.mcp(&["audit"]).ok().contains("restarted app"));
    fleet.mcp(&["stop", "app"]).ok();
}

#[test]
fn a_single_master_is_listed_and_its_loss_is_foreseen() {
    let fleet = Fleet::of_processes();
    let component = fleet.component("main", IDLE);
    fleet.deploy("db", &format!("node = 'hub'\n{component}"));
    fleet.deploy("web", &format!("failover = true\n{component}"));
    fs::write(fleet.dir().join("hub/data/db/file"), "x").unwrap();
    fleet.mcp(&["snapshot", "db"]).ok();
    let listed = &fleet.mcp(&["master", "list", "--json"]).json()[0];
    assert_eq!(
        [&listed["name"], &listed["is_leader"], &listed["status"]],
        [&json!("hub"), &json!(true), &json!("healthy")]
    );
    fleet.mcp(&["master", "remove", "hub", "--yes"]).fails_with("the only master");

    let of_hub = fleet.mcp(&["plan", "--lose", "hub"]).ok();
    assert!(
        of_hub.contains("it has the only master") && of_hub.contains("on this machine alone"),
        "{of_hub}"
    );
    assert!(
        fleet.mcp(&["plan", "--lose", "worker"]).ok().contains("is dark for 3m, and then fails over to hub")
    );
    fleet.mcp(&["plan", "--lose", "wroker"]).fails_with("worker");
    fleet.mcp(&["local", "up", "--masters", "3"]).fails_with("was made with --masters 1");
}
