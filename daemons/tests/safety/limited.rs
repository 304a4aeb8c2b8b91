//! A user with rights on some services only.

use std::fs;

use mcp_testkit::{Engine, Fleet, until};

use super::{User, assert_lacks, mcp};
use crate::{IDLE, secrets, visitor::public};

#[test]
#[ignore = "needs root and podman"]
fn a_limited_user_works_on_their_service_and_learns_and_changes_nothing_of_another() {
    let engine = Engine::podman();
    let fleet = Fleet::on(&engine);
    let web = |keys: &str| {
        format!("node = 'hub'\n{}{keys}\n", fleet.component("web", &format!("httpd -p 8000 -h /www; {IDLE}")))
    };
    let route = |hostname: &str| public(hostname) + "container_port = 8000";
    secrets::set(&fleet, "payroll-key", "hush");
    let keys = format!(
        "secrets = {{ KEY = 'payroll-key' }}\nvolumes = ['./db:/db']\nports = ['7001:8000']\n{}",
        route("pay.example.test")
    );
    fleet.deploy("payroll", &web(&keys));
    mcp(&fleet, "exec payroll -- touch /db/rows").ok();
    mcp(&fleet, "snapshot payroll").ok();
    fleet.define("payroll-failing", &fleet.component("web", "exit 1"));
    mcp(&fleet, "deploy payroll-failing").fails_with("status 1");
    mcp(&fleet, "--direct restart payroll").ok();
    until(|| mcp(&fleet, "audit payroll").ok(), |log| log.contains("directly"));
    mcp(&fleet, "alerts silence payroll").ok();

    mcp(&fleet, "user invite bob --role admin --service wiki").fails_with("only a viewer or an operator");
    let bob = User::invited(&fleet, "bob --service wiki");
    assert_eq!(mcp(&fleet, "user list --json").json()[0]["services"], serde_json::json!(["wiki"]));
    let (note, own) = (
        fleet.home().join("note"),
        format!(
            "volumes = ['./data:/data']\nsecrets = {{ KEY = 'wiki-key' }}\n{}",
            route("wiki.example.test")
        ),
    );
    fs::write(&note, "hello").unwrap();
    let note = note.display();
    bob.define("wiki", &web(&own));
    assert!(bob.set_secret(&fleet, "wiki-key") && !bob.set_secret(&fleet, "payroll-key"));
    let allowed = format!(
        "plan wiki,deploy wiki,status,logs wiki,why wiki,exec wiki -- true,restart wiki,push {note} wiki data/note,\
         pull wiki data/note -,snapshot wiki,snapshot restore wiki --yes,service show wiki,sync --dry-run,alerts silence wiki,\
         --direct logs wiki,--direct restart wiki,--direct exec wiki -- true,deploy wiki"
    );
    allowed.split(',').for_each(|words| drop(bob.mcp(&fleet, words).ok()));
    let seen = bob.reads(&fleet, &["wiki"]);
    assert!(seen.contains("deployed wiki on hub by bob") && seen.contains("wiki.example.test"), "{seen}");
    assert_lacks(&seen, "pay");

    let before = mcp(&fleet, "audit payroll").ok();
    bob.define("payroll", &web(""));
    let refused = format!(
        "deploy S,plan S,stop S,restart S,undeploy S,logs S,requests S,top S --since 1h,events S,audit S,why S,history S,rollback S,exec S -- true,service show S,\
         snapshot S,snapshot list S,snapshot restore S --yes,pull S db/rows -,push {note} S db/note,purge S --data --yes,migrate S --to worker,cancel S,\
         forward S 0:8000,maintenance S on,alerts silence S,--direct logs S -n 1 --node hub,--direct stop S -n hub,--direct exec S -n hub -- true,--direct deploy S -n hub,\
         --direct undeploy S -n hub,secret remove S-key --yes,node drain hub,alerts silence,alerts test,user list"
    );
    for words in refused.split(',').map(|words| words.replace('S', "payroll")) {
        let ran = bob.mcp(&fleet, &words);
        assert!(ran.code == Some(1) && !ran.stdout.contains("ready"), "{words}: {ran:?}");
    }
    assert_eq!(mcp(&fleet, "audit payroll").ok(), before);
    fs::remove_file(bob.config.with_file_name("services/payroll.toml")).unwrap();

    let folder = fleet.dir().join("hub/data/payroll");
    bob.mcp(&fleet, &format!("exec wiki -- ln -s {} /data/link", folder.display())).ok();
    assert_ne!(bob.mcp(&fleet, "pull wiki data/link/db/rows -").code, Some(0));
    assert_ne!(bob.mcp(&fleet, &format!("push {note} wiki data/link/db/note")).code, Some(0));
    let network = engine.inspect("payroll", "web")["NetworkSettings"]["Networks"]
        .as_object()
        .unwrap()
        .keys()
        .next()
        .cloned()
        .unwrap();
    for (keys, cause) in [
        ("secrets = { KEY = 'payroll-key' }".into(), "secret"),
        (format!("volumes = ['{}:/x']", folder.display()), "whole path"),
        ("volumes = ['../payroll:/x']".into(), ".."),
        ("volumes = ['./data/link:/x']".into(), "inside another"),
        ("network = 'host'".into(), "host's network"),
        (format!("network = '{network}'"), "network"),
        ("cap_add = ['SYS_ADMIN']".into(), "capability"),
        ("ports = ['7001:8000']".into(), "7001"),
        (route("pay.example.test"), "pay.example.test"),
        (route("pay.example.test") + "\npath = '/login'", "pay.example.test/login is not a name of wiki"),
        (route("*.example.test"), "is not a name of wiki"),
        (route("wiki.example.test") + "\nbasic_auth = 'payroll-key'", "secret"),
        (
            route("wiki.example.test") + "\nforward_auth = 'http://127.0.0.1:7001/'",
            "not one of your services",
        ),
        (route("payroll.svc.mcp.internal").replace("public = true", ""), "belongs to the service (hidden)"),
    ] {
        bob.define("wiki", &web(&keys));
        let refusal = bob.mcp(&fleet, "deploy wiki").fails_with(cause);
        assert!(keys.contains("payroll") || !format!("{refusal:?}").contains("payroll"), "{refusal:?}");
        bob.mcp(&fleet, "--direct deploy wiki -n hub").fails_with("");
    }
    bob.define("wiki", "[[components]]\nname = 'web'\nruntime = 'process'\ncmd = ['true']");
    bob.mcp(&fleet, "deploy wiki").fails_with("host process");
    assert_eq!(fs::read_dir(folder.join("db")).unwrap().count(), 1);
    assert_eq!(fleet.row("payroll", "web")["state"], "running");
}
