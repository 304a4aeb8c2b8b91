//! The manual's way back when every machine is lost, the operator's too.

use std::fs;

use mcp_testkit::{Debian, Machine, Rig, Uplink, Wiring, until, until_eq};

use super::{PAGE, component, root_at, until_page, until_well};
use crate::{
    IDLE,
    snapshots::remote::{CREDENTIALS, serve_s3},
};

pub const STORE: &str = "s3.example.net";

/// A new machine, to which the store's name and certificate are as a public one's.
pub fn near_the_store(rig: &Rig, oak: Machine, root: &str) -> Machine {
    oak.write("/usr/local/share/ca-certificates/store.crt", root);
    oak.sh(&format!("update-ca-certificates; echo {} {STORE} >>/etc/hosts", rig.gateway())).ok();
    oak
}

fn until_off_the_machine(rig: &Rig) {
    until(|| rig.list(&["snapshot", "list", "wiki"]), |all| all.iter().any(|it| it["off_machine"] == true));
}

/// Returns the recovery key.
fn fill_and_lose(rig: &Rig, first: Machine) -> String {
    let [(_, access), (_, secret)] = CREDENTIALS;
    let remote = &rig.blocks("snapshots.md", "The remote", "toml")[0];
    first
        .sh(&format!("cat >>/etc/mcp/mcp-master.toml <<'END'\n{remote}END\nsystemctl restart mcp-master"))
        .ok();
    for (name, value) in
        [("snapshots-access-key", access), ("snapshots-secret-key", secret), ("word", "swordfish")]
    {
        rig.sh(&format!("echo {value} | mcp secret set {name}")).ok();
    }
    until_well(rig, &first);
    let keys = "user = '70:70'\nvolumes = ['data:/data']\nsecrets = { WORD = 'word' }";
    rig.deploy("wiki", &(component("web", IDLE) + keys));
    rig.mcp(&["exec", "wiki", "--", "sh", "-c", "echo first >/data/page"]).ok();
    rig.mcp(&["snapshot", "wiki"]).ok();
    until_off_the_machine(rig);
    let key = rig.mcp(&["snapshot", "key"]).ok();
    drop(first);
    fs::remove_dir_all(rig.config_dir()).unwrap();

    key
}

fn assert_all_comes_back(rig: &Rig, second: &Machine, restore_service: &str) {
    until_off_the_machine(rig);
    until(|| rig.mcp(&["alerts"]).stdout, |all| all.contains("oak has lost the data of wiki"));
    rig.run_blocks(&[restore_service.into()], &[]);

    let look = ["exec", "wiki", "--", "sh", "-c", "echo $WORD $(cat /data/page; stat -c %u /data/page)"];
    until_eq(|| rig.mcp(&look).stdout, "swordfish first 70\n");
    until_page(rig, second, "hello.example.net", PAGE);
    until(
        || rig.node("oak"),
        |node| node["status"] == "healthy" && node["problems"] == serde_json::json!([]),
    );
}

#[test]
#[ignore = "needs root, the test images and rclone"]
fn the_bucket_and_the_key_bring_back_a_fleet_with_its_secrets_and_data() {
    let (rig, away) = (Rig::new(Wiring::Overlay), tempfile::tempdir().unwrap());
    let _store = serve_s3(away.path(), STORE, (rig.gateway(), 443).into());
    let root = fs::read_to_string(away.path().join("root.pem")).unwrap();
    let [(_, access), (_, secret)] = CREDENTIALS;

    let first = near_the_store(&rig, rig.machine("oak", 1, Debian::Bookworm), &root);
    rig.set_up_by_hand(&[&first]);
    let key = fill_and_lose(&rig, first);

    let second = near_the_store(&rig, rig.machine("oak", 1, Debian::Bookworm), &root);
    let [restore_master, restore_service] = &rig.blocks("recovery.md", "Every machine is lost", "sh")[..]
    else {
        panic!("the manual has other steps")
    };
    let restore_master = restore_master
        .replacen('…', access, 1)
        .replacen('…', secret, 1)
        .replace("mcp-master restore", &format!("echo {} | mcp-master restore", key.trim()));
    let join = &rig.blocks("fleet.md", "The first machine", "sh")[1..3];
    rig.run_blocks(&[&[restore_master], join].concat(), &[&second]);
    assert_all_comes_back(&rig, &second, restore_service);
}

#[test]
#[ignore = "needs root, the test images and rclone"]
fn up_rebuilds_a_fleet_on_another_machine() {
    let (rig, away) = (Rig::new(Wiring::Internet), tempfile::tempdir().unwrap());
    let _store = serve_s3(away.path(), STORE, (rig.gateway(), 443).into());
    let root = fs::read_to_string(away.path().join("root.pem")).unwrap();
    let first = near_the_store(&rig, rig.server("oak", 1, Debian::Trixie, Uplink::Direct), &root);
    rig.mcp(&["up", &root_at(&first), "--no-acme", "--network", "172.29.8.0/24"]).ok();
    rig.deploy("hello", &rig.blocks("fleet.md", "Three commands", "toml")[0].replace("name = \"hello\"", ""));
    let key = fill_and_lose(&rig, first);

    let second = near_the_store(&rig, rig.server("rented", 9, Debian::Trixie, Uplink::Direct), &root);
    let [(_, access), (_, secret)] = CREDENTIALS;
    let up = |key: &str| {
        let remote = format!("--restore s3://backups/mcp --endpoint https://{STORE}");
        rig.sh(&format!(
            "echo {key} | AWS_ACCESS_KEY_ID={access} AWS_SECRET_ACCESS_KEY={secret} mcp up {} {remote}",
            root_at(&second)
        ))
    };
    up("mistyped").fails_with("recovery key");
    assert!(up(key.trim()).ok().starts_with("oak is up"));
    assert_all_comes_back(&rig, &second, "# On your machine\nmcp snapshot restore wiki --yes");
}
