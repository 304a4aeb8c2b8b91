//! `sync`.

use std::fs;

use mcp_testkit::{Engine, Fleet, IMAGE, Ran, on_each_engine, until, until_eq};
use serde_json::Value;

use crate::IDLE;

/// Each service with its action, if it has one, and its result.
fn fates(ran: &Ran) -> String {
    let rows: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
    let words = |row: &Value| {
        Vec::from_iter(["service", "action", "result"].iter().flat_map(|key| row[key].as_str())).join(" ")
    };
    rows.iter().map(words).collect::<Vec<_>>().join(", ")
}

#[track_caller]
fn sync(fleet: &Fleet, options: &[&str]) -> String {
    let ran = fleet.mcp(&[&["sync", "--json"], options].concat());
    ran.clone().ok();
    fates(&ran)
}

fn saying(fleet: &Fleet, word: &str) -> String {
    fleet.component("web", &format!("echo {word}; {IDLE}"))
}

#[track_caller]
fn until_says(fleet: &Fleet, service: &str, word: &str) {
    until_eq(|| fleet.mcp(&["--direct", "logs", service, "-n", "2"]).stdout, format!("{word}\nready\n"));
}

#[test]
fn sync_changes_what_differs_and_touches_nothing_else() {
    let fleet = Fleet::of_processes();
    let v1 = saying(&fleet, "v1");
    ["a", "b", "c"].iter().for_each(|name| drop(fleet.define(name, &v1)));
    fleet.define("off", &format!("active = false{v1}"));
    assert_eq!(
        sync(&fleet, &["--dry-run"]),
        "a deploy planned, b deploy planned, c deploy planned, off unchanged"
    );
    assert_eq!(fleet.mcp(&["ps", "--json"]).ok(), "[]\n");
    assert_eq!(sync(&fleet, &[]), "a deploy ok, b deploy ok, c deploy ok, off unchanged");

    let (a, events) = (fleet.until_state("a", "web", "running"), || {
        fleet.mcp(&["events", "a"]).ok().lines().filter(|line| line.contains("operation")).count()
    });
    let operations = events();
    fleet.define("a", &format!("# only a comment\n{v1}"));
    fleet.define("b", &saying(&fleet, "v2"));
    fleet.define("c", &format!("active = false{v1}"));
    fleet.define("crash", &fleet.component("web", "echo no good; exit 3"));
    let ran = fleet.mcp(&["sync", "--json"]).fails_with("cannot sync crash");
    assert_eq!(fates(&ran), "a unchanged, b deploy ok, c stop ok, crash deploy failed, off unchanged");
    assert!(ran.stderr.contains("| no good"), "{ran:?}");
    until_says(&fleet, "b", "v2");
    fleet.until_state("c", "web", "stopped");
    assert_eq!((fleet.row("a", "web"), events(), fleet.row("off", "web")), (a, operations, Value::Null));

    assert!(sync(&fleet, &["--dry-run"]).contains("crash deploy planned"));
    fs::remove_file(fleet.dir().join("services/crash.toml")).unwrap();
    fleet.define("c", &v1);
    assert_eq!(sync(&fleet, &[]), "a unchanged, b unchanged, c start ok, off unchanged");
    fleet.until_state("c", "web", "running");
}

#[test]
fn sync_undoes_nobodys_last_word_unless_forced() {
    let fleet = Fleet::of_processes();
    let v1 = saying(&fleet, "v1");
    ["direct", "gone"].iter().for_each(|name| drop(fleet.define(name, &v1)));
    fleet.define("half", &(v1.clone() + &fleet.component("db", IDLE)));
    sync(&fleet, &[]);
    fleet.mcp(&["undeploy", "gone"]).ok();
    fleet.mcp(&["stop", "half/db"]).ok();
    fleet.define("direct", &saying(&fleet, "hotfix"));
    fleet.mcp(&["--direct", "deploy", "direct"]).ok();
    // As in a colleague's copy of the folder.
    ["direct", "gone"].iter().for_each(|name| drop(fleet.define(name, &v1)));

    until_eq(|| sync(&fleet, &["--dry-run"]), "direct skipped, gone skipped, half skipped");
    assert!(fleet.mcp(&["sync"]).ok().contains("it was undeployed; --force overrules that"));
    until_says(&fleet, "direct", "hotfix");
    assert_eq!(
        (fleet.row("gone", "web"), &fleet.row("half", "db")["state"]),
        (Value::Null, &"stopped".into())
    );

    assert_eq!(sync(&fleet, &["--force"]), "direct deploy ok, gone deploy ok, half start ok");
    until_says(&fleet, "direct", "v1");
    fleet.until_state("half", "db", "running");
    until_eq(|| sync(&fleet, &["--dry-run"]), "direct unchanged, gone unchanged, half unchanged");
}

#[test]
fn prune_removes_only_what_is_on_record_and_only_on_the_word_of_a_sound_folder() {
    let fleet = Fleet::of_processes();
    let (v1, folder) = (saying(&fleet, "v1"), fleet.dir().join("services"));
    let [kept, old] = ["kept", "old"].map(|name| fleet.define(name, &v1));
    sync(&fleet, &[]);
    let stranger = fleet.define("stranger", &v1);
    fleet.mcp(&["--direct", "deploy", "stranger", "-n", "hub"]).ok();
    fleet.until_state("stranger", "web", "running");
    fs::remove_file(stranger).unwrap();
    let refused = |why| drop(fleet.mcp(&["sync", "--prune", "--force", "--yes"]).fails_with(why));

    fs::rename(&old, folder.join("Old.TOML")).unwrap();
    refused("Old.TOML is not read");
    fs::remove_file(folder.join("Old.TOML")).unwrap();
    fs::write(&kept, "name = 'kept").unwrap();
    refused("nothing is pruned, since not all of");
    fs::remove_file(&kept).unwrap();
    refused("there is no definition in");
    fs::remove_dir_all(&folder).unwrap();
    refused("there is no definition in");

    // A mounted file is no definition.
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("settings.toml"), "colour = 'red'").unwrap();
    fleet.define(
        "off",
        "active = false\n[[components]]\nname = 'a'\nimage = 'a'\nfiles = { '/a' = 'settings.toml' }",
    );
    fleet.define("kept", &v1);
    assert_eq!(sync(&fleet, &[]), "kept unchanged, off unchanged, old skipped, stranger skipped");
    fleet.mcp(&["sync", "--prune"]).fails_with("this would undeploy old; add --yes");
    fleet.mcp(&["sync", "--prune", "--yes", "--direct"]).fails_with("master's records");
    let node = fleet.until_state("old", "web", "running")["node"].as_str().unwrap().to_owned();

    let fates = sync(&fleet, &["--prune", "--force", "--yes"]);
    assert_eq!(fates, "kept unchanged, off unchanged, old undeploy ok, stranger skipped");
    until_eq(|| fleet.row("old", "web"), Value::Null);
    assert!(fleet.dir().join(format!("{node}/data/old")).is_dir());
    assert_eq!(fleet.row("stranger", "web")["state"], "running");
}

#[test]
fn with_the_master_down_sync_goes_to_the_agents_and_makes_no_second_copy() {
    let fleet = Fleet::of_processes();
    let v1 = saying(&fleet, "v1");
    fleet.define("a", &v1);
    fleet.define("b", &v1);
    sync(&fleet, &[]);
    let [here, there] = if fleet.row("a", "web")["node"] == "hub" { ["a", "b"] } else { ["b", "a"] };
    fleet.kill("master");

    fleet.define(there, &saying(&fleet, "v2"));
    fleet.define("new", &v1);
    assert_eq!(sync(&fleet, &["--direct", "-n", "hub"]), format!("{here} unchanged, new deploy ok"));
    assert!(sync(&fleet, &["--direct"]).contains(&format!("{there} deploy ok")));
    until_says(&fleet, there, "v2");
    assert_eq!(sync(&fleet, &["--direct"]), "a unchanged, b unchanged, new unchanged");

    fleet.kill("worker/agent");
    assert!(sync(&fleet, &["--direct", "-n", "hub"]).contains(&format!("{there} skipped")));
    assert!(!fleet.dir().join(format!("hub/data/{there}")).exists());
}

#[test]
fn sync_queues_past_a_nodes_bound_keeps_a_rollback_and_hands_out_a_changed_secret() {
    let fleet = Fleet::of_processes();
    let set_secret = |value: &str| {
        let file = fleet.home().join("secret");
        fs::write(&file, value).unwrap();
        let mut command = fleet.command("mcp");
        command.args(["secret", "set", "word"]).stdin(fs::File::open(file).unwrap());
        assert!(command.output().unwrap().status.success());
    };
    set_secret("one");
    let gate = fleet.home().join("gate");
    let gated = |word, keys| {
        let health = format!("health = {{ exec = ['test', '-e', {gate:?}], interval = '100ms' }}");
        format!("node = 'hub'{}{health}\n{keys}", saying(&fleet, word))
    };
    ["a", "b", "c", "d"].iter().for_each(|name| drop(fleet.define(name, &gated("v1", ""))));
    fleet.define("e", &gated("$WORD", "secrets = { WORD = 'word' }"));
    let syncing = fleet.mcp_in_background(&["sync"]);
    until(|| syncing.stderr(), |said| said.contains(": queued\n"));
    fs::write(&gate, "").unwrap();
    assert_eq!(syncing.finish().ok().matches("  ok  ").count(), 5);

    fleet.deploy("a", &gated("v2", ""));
    fleet.mcp(&["rollback", "a"]).ok();
    set_secret("two");
    let drift = fleet.mcp(&["status"]).ok();
    assert!(
        drift.contains("a: rolled back\n") && drift.contains("e: secrets have changed: word\n"),
        "{drift}"
    );
    assert_eq!(sync(&fleet, &[]), "a skipped, b unchanged, c unchanged, d unchanged, e deploy ok");
    until_says(&fleet, "a", "v1");
    until_says(&fleet, "e", "two");
    assert_eq!(sync(&fleet, &["--force"]), "a deploy ok, b unchanged, c unchanged, d unchanged, e unchanged");
    until_says(&fleet, "a", "v2");
}

on_each_engine!(a_tag_that_has_moved_on_the_node_is_a_change);
fn a_tag_that_has_moved_on_the_node_is_a_change(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    fleet.deploy("wiki", &fleet.component("web", &format!("cat /www/index.html; echo; {IDLE}")));
    assert_eq!(sync(&fleet, &[]), "wiki unchanged");
    engine.import(IMAGE, "moved");
    assert_eq!(sync(&fleet, &[]), "wiki deploy ok");
    until_says(&fleet, "wiki", "moved");
    assert_eq!(sync(&fleet, &[]), "wiki unchanged");
}
