//! Copies off the machine: in a folder, and on rclone's S3 server.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::Path,
    process::Command,
};

use mcp_testkit::{Background, Fleet, free_port, run, until, until_eq};

use super::{alerts, configure, damage, deploy_app, names_in, noise, packs, shelf, snapshots, text};
use crate::{IDLE, visitor::Authority};

const RCLONE: &str = "/var/cache/mcp-test/rclone/bin/rclone";
pub const CREDENTIALS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "tester"), ("AWS_SECRET_ACCESS_KEY", "open/sesame+1")];

fn until_copied(fleet: &Fleet) {
    until(|| snapshots(fleet), |all| all.iter().all(|it| it["off_machine"] == true));
}

fn set_secret(fleet: &Fleet, name: &str, value: &str) {
    let file = fleet.home().join("value");
    fs::write(&file, value).unwrap();
    let set = fleet
        .command("mcp")
        .args(["secret", "set", name])
        .stdin(fs::File::open(file).unwrap())
        .output()
        .unwrap();
    assert!(set.status.success(), "{set:?}");
}

#[test]
fn a_remote_that_is_away_delays_nothing_and_later_mends_a_damaged_pack() {
    let mut fleet = Fleet::of_processes();
    let (folder, remote) = (deploy_app(&fleet, IDLE, ""), fleet.home().join("disk"));
    configure(&mut fleet, &format!("remote = {remote:?}"));
    fs::write(folder.join("file"), noise(1, 1 << 20)).unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    until(|| alerts(&fleet), |all| all.contains("remote-behind") && all.contains("no such folder"));
    assert_eq!(snapshots(&fleet)[0]["off_machine"], false);

    fs::create_dir(&remote).unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    until_copied(&fleet);
    until(|| alerts(&fleet), |all| !all.contains("remote-behind"));

    damage(&packs(&shelf(&fleet).join("app"))[0]);
    fs::write(folder.join("file"), "lost").unwrap();
    let restore = || fleet.mcp(&["snapshot", "restore", "app", "-y"]);
    restore().fails_with("the snapshot is damaged");
    until(restore, |ran| ran.code == Some(0));
    assert!(fs::read(folder.join("file")).unwrap() == noise(1, 1 << 20));

    fleet.mcp(&["snapshot", "remove", "app", snapshots(&fleet)[1]["id"].as_str().unwrap(), "-y"]).ok();
    until_eq(|| names_in(&remote.join("app/snapshots")).len(), 1);

    let cut = packs(&remote.join("app")).remove(0);
    let whole = fs::read(&cut).unwrap();
    fs::write(&cut, &whole[..100]).unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    until_eq(|| fs::read(&cut).unwrap() == whole, true);

    let unmounted = fleet.home().join("unmounted");
    until_copied(&fleet);
    fs::rename(&remote, &unmounted).and_then(|()| fs::create_dir(&remote)).unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    until(|| alerts(&fleet), |all| all.contains("mount its disk"));
    assert_eq!((names_in(&remote), &snapshots(&fleet)[0]["off_machine"]), (vec![], &false.into()));
    fs::rename(&unmounted, &remote).unwrap();
    configure(&mut fleet, "");
    until(|| snapshots(&fleet), |all| all.iter().all(|it| it["off_machine"] == false));

    let mut other = Fleet::of_processes();
    configure(&mut other, &format!("remote = {remote:?}"));
    until(|| alerts(&other), |all| all.contains("another fleet's snapshots"));
}

#[test]
fn a_master_whose_newest_backup_is_damaged_is_restored_from_the_one_before() {
    let mut fleet = Fleet::of_processes();
    let remote = fleet.home().join("disk");
    fs::create_dir(&remote).unwrap();
    deploy_app(&fleet, IDLE, "");
    configure(&mut fleet, &format!("remote = {remote:?}"));
    let back_up_with = |secret| {
        set_secret(&fleet, secret, "value");
        // The first may go out in a round that backed the master up before the secret was set.
        for _ in 0..2 {
            fleet.mcp(&["snapshot", "app"]).ok();
            until_copied(&fleet);
        }
        packs(&remote.join("_master"))
    };
    let (sound, all) = (back_up_with("older"), back_up_with("newer"));
    let key = fleet.home().join("key");
    fs::write(&key, fleet.mcp(&["snapshot", "key"]).ok()).unwrap();
    fleet.kill("master");
    all.iter().filter(|it| !sound.contains(it)).for_each(|it| damage(it));

    let mut restore = fleet.command("mcp-master");
    restore.arg("-c").arg(fleet.dir().join("master/mcp-master.toml")).args(["restore", "--remote"]);
    let restored = restore.arg(&remote).stdin(fs::File::open(key).unwrap()).output().unwrap();
    let said = String::from_utf8_lossy(&restored.stderr);
    assert!(restored.status.success() && said.contains("can't be read"), "{said}");
    fleet.up();
    let secrets = fleet.mcp(&["secret", "list"]).ok();
    assert!(secrets.contains("older") && !secrets.contains("newer"), "{secrets}");
}

/// It has the bucket "backups", and a certificate from "root.pem" in `home`.
pub fn serve_s3(home: &Path, name: &str, address: SocketAddr) -> Background {
    let [certificate, key] = Authority::new(&home.join("root.pem")).issue(home, name, 2100);
    fs::create_dir_all(home.join("buckets/backups")).unwrap();
    let (mut rclone, credentials) = (Command::new(RCLONE), CREDENTIALS.map(|it| it.1).join(","));
    rclone.args([
        "serve",
        "s3",
        "--config",
        "",
        "--auth-key",
        &credentials,
        "--cert",
        &certificate,
        "--key",
        &key,
    ]);
    let server = Background::start(rclone.arg(format!("--addr={address}")).arg(home.join("buckets")));
    until_eq(|| TcpStream::connect(address).is_ok(), true);
    server
}

#[test]
#[ignore = "needs restic and rclone"]
fn restic_reads_the_bucket_and_with_the_key_it_brings_back_a_fleet_that_lost_every_disk() {
    let (away, port) = (tempfile::tempdir().unwrap(), free_port());
    let (_server, root, endpoint) = (
        serve_s3(away.path(), "localhost", ([127, 0, 0, 1], port).into()),
        away.path().join("root.pem"),
        format!("https://localhost:{port}"),
    );
    let mut fleet = Fleet::of_processes();
    configure(
        &mut fleet,
        &format!("remote = 's3://backups/our fleet'\nendpoint = '{endpoint}'\nca_cert = {root:?}"),
    );
    set_secret(&fleet, "snapshots-access-key", CREDENTIALS[0].1);
    set_secret(&fleet, "snapshots-secret-key", &format!("{}\r\n", CREDENTIALS[1].1));
    set_secret(&fleet, "word", "swordfish");
    let script = format!("printf \"$WORD $(cat file)\" > ../app-saw; {IDLE}");
    let folder = deploy_app(&fleet, &script, "secrets = { WORD = 'word' }");
    fs::write(folder.join("large"), noise(1, 20 << 20)).unwrap();
    fleet.mcp(&["snapshot", "app"]).ok();
    until_copied(&fleet);
    let key = fleet.mcp(&["snapshot", "key"]).ok();

    let restic = |arguments: &[&str]| {
        let mut restic = Command::new("restic");
        restic
            .envs(CREDENTIALS)
            .env("RESTIC_PASSWORD", key.trim())
            .env("NO_PROXY", "localhost")
            .arg("--cacert")
            .arg(&root);
        run(restic
            .args(["--no-cache", "-r", &format!("s3:{endpoint}/backups/our fleet/app")])
            .args(arguments)
            .current_dir(away.path()))
        .ok()
    };
    assert!(restic(&["check", "--read-data"]).contains("no errors were found"));
    restic(&["restore", "latest", "--target", "out"]);
    assert!(fs::read(away.path().join("out/app/large")).unwrap() == noise(1, 20 << 20));

    let daemons = ["master", "hub/agent", "worker/agent", "edge/agent"];
    daemons.iter().for_each(|daemon| fleet.kill(daemon));
    fleet.mcp(&["local", "down"]).ok();
    for lost in ["master/state", "hub/state", "worker/state", "edge/state"] {
        fs::remove_dir_all(fleet.dir().join(lost)).unwrap();
    }
    fs::remove_dir_all(folder.parent().unwrap()).unwrap();
    let restore = |key: &str| {
        let mut sh = fleet.command("mcp-master");
        fs::write(away.path().join("key"), key).unwrap();
        sh.envs(CREDENTIALS).arg("-c").arg(fleet.dir().join("master/mcp-master.toml"));
        sh.args(["restore", "--remote", "s3://backups/our fleet", "--endpoint", &endpoint, "--ca-cert"])
            .arg(&root);
        sh.stdin(fs::File::open(away.path().join("key")).unwrap()).output().unwrap()
    };
    assert!(
        String::from_utf8_lossy(&restore(&"0".repeat(64)).stderr).contains("not its fleet's recovery key")
    );
    let restored = restore(&key.to_uppercase());
    assert!(restored.status.success(), "{restored:?}");
    fleet.up();
    until(|| snapshots(&fleet), |all| all.len() == 1);
    until(|| alerts(&fleet), |all| all.contains("hub has lost the data of app"));
    for change in ["start", "restart", "stop"] {
        fleet.mcp(&[change, "app"]).fails_with("`mcp snapshot restore app` brings it back");
    }
    assert!(fleet.mcp(&["plan", "app"]).stderr.contains("so it starts empty"));
    assert!(!folder.exists());
    fleet.mcp(&["snapshot", "restore", "app", "-y"]).ok();
    until_eq(|| alerts(&fleet).contains("data-missing"), false);
    until_eq(|| text(folder.parent().unwrap(), "app-saw"), "swordfish first");
}
