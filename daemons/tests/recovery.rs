//! Working without the master, and coming back from a reboot or a backup.

use std::{fs, path::Path};

use mcp_testkit::{Background, Engine, Fleet, Signal, on_each_engine, run, signal, until, until_eq};
use serde_json::json;

use crate::{IDLE, visitor::reconfigure};

fn start_agent(fleet: &Fleet, node: &str) -> Background {
    Background::start(
        fleet.command("mcp-agent").args(["server", "-c"]).arg(fleet.dir().join(node).join("mcp-agent.toml")),
    )
}

#[test]
fn with_the_master_down_the_nodes_that_it_last_listed_are_reached_directly() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", IDLE));
    fleet.kill("master");
    fleet.kill("edge/agent");
    fleet.mcp(&["ps"]).fails_with("add --direct");

    let direct = |fleet: &Fleet, arguments: &[&str]| fleet.mcp(&[&["--direct"], arguments].concat());
    let listed = direct(&fleet, &["ps"]);
    assert!(listed.stdout.contains("running") && listed.stderr.contains("edge is unreachable"), "{listed:?}");
    assert_eq!(direct(&fleet, &["logs", "app"]).ok(), "ready\n");
    assert_eq!(direct(&fleet, &["exec", "app", "--", "echo", "hi"]).ok(), "hi\n");
    direct(&fleet, &["events"]).fails_with("only the master");
    fleet.define("new", &fleet.component("web", IDLE));
    direct(&fleet, &["deploy", "new"]).fails_with("name one with -n NODE");
    assert!(direct(&fleet, &["deploy", "new", "-n", "worker"]).ok().starts_with("node: worker\ndeploy: ok"));
    direct(&fleet, &["stop", "app"]).ok();

    fleet.up();
    assert_eq!(
        [&fleet.row("app", "web")["state"], &fleet.row("new", "web")["state"]],
        ["stopped", "running"]
    );
    direct(&fleet, &["start", "app"]).ok();
    until(
        || fleet.mcp(&["events", "app"]).ok(),
        |events| events.contains("start of app by ada, directly on hub"),
    );

    let alone = format!(
        "[auth]\ntoken_path = 'token'\n[mcias]\nca_cert = 'ca.pem'\n[[nodes]]\nname = 'worker'\naddress = {}",
        fleet.node("worker")["address"]
    );
    fleet.edit("mcp.toml", |_| alone);
    fleet.mcp(&["undeploy", "new"]).ok();
    assert_eq!(fleet.mcp(&["ps", "--json"]).json(), json!([]));
}

#[test]
fn listings_do_not_wait_for_a_node_that_hangs() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", IDLE));
    signal(fleet.pid("hub/agent"), Signal::STOP);
    // Had it asked the node, it could have answered only once the node was given up for lost.
    assert_eq!(fleet.row("app", "web")["state"], "running");
    fleet.until_state("app", "web", "unreachable");
    signal(fleet.pid("hub/agent"), Signal::CONT);
    fleet.until_state("app", "web", "running");
}

#[test]
fn a_restarted_master_restarts_nothing_and_raises_no_alarm() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", IDLE));
    let (row, events) = (fleet.row("app", "web"), fleet.mcp(&["events"]).ok());
    fleet.kill("master");
    fleet.up();
    let beat = || fleet.mcp(&["node", "list", "--json"]).json()[1]["last_heartbeat"].clone();
    let first = beat();
    until(beat, |next| *next != first);
    assert_eq!((fleet.row("app", "web"), fleet.mcp(&["events"]).ok()), (row, events));
}

on_each_engine!(after_the_engine_loses_its_database_services_come_back_in_order_with_no_master);
fn after_the_engine_loses_its_database_services_come_back_in_order_with_no_master(engine: &mut Engine) {
    let mut fleet = Fleet::on(engine);
    let sequence = "\n[[boot.sequence]]\nname = 'first'\nservices = ['db']\nhealth = 'tcp'\n\
                    [[boot.sequence]]\nname = 'never'\nservices = ['deaf']\nhealth = 'tcp'\ntimeout = '1s'\n";
    reconfigure(&mut fleet, "hub/agent", |config| config + sequence);
    let order = fleet.dir().join("hub/data/shared/order");
    for (name, script) in
        [("app", ""), ("deaf", ""), ("db", "sleep 1; echo listening >> /shared/order; httpd -p $PORT;")]
    {
        let component = fleet.component("web", &format!("echo {name} >> /shared/order; {script} {IDLE}"));
        let shared = order.parent().unwrap().display();
        fleet.deploy(name, &format!("node = 'hub'\n{component}network = 'host'\nvolumes = ['{shared}:/shared']\nroutes = [{{ port = 8443 }}]"));
    }
    until(|| fs::read_to_string(&order).unwrap(), |order| order.contains("listening"));
    fleet.kill("master");

    let mut agent = None;
    for is_reboot in [false, true] {
        if is_reboot {
            fleet.kill("hub/agent");
        }
        engine.lose_database();
        fs::remove_file(&order).unwrap();
        engine.start_service();
        agent = is_reboot.then(|| start_agent(&fleet, "hub"));
        until_eq(|| fs::read_to_string(&order).unwrap_or_default(), "db\nlistening\ndeaf\napp\n");
    }
    drop(agent);
}

#[test]
fn a_backup_of_a_running_master_brings_it_back_on_an_empty_machine_and_reverts_nothing() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", &format!("echo v1; {IDLE}")));
    let (backup, config) = (fleet.home().join("backup.tar"), fleet.dir().join("master/mcp-master.toml"));
    let master = |fleet: &Fleet, verb: &str, file: &Path| {
        run(fleet.command("mcp-master").args([verb, "-c"]).arg(&config).arg(file))
    };
    master(&fleet, "backup", &backup).ok();
    master(&fleet, "restore", &backup).fails_with("stop it first");
    fleet.deploy("app", &fleet.component("web", &format!("echo v2; {IDLE}")));
    let root = fs::read(fleet.dir().join("ca.pem")).unwrap();

    fleet.kill("master");
    fs::remove_dir_all(fleet.dir().join("master")).unwrap();
    let cut = fleet.home().join("cut.tar");
    fs::write(&cut, &fs::read(&backup).unwrap()[..9000]).unwrap();
    master(&fleet, "restore", &cut).fails_with("cut short");
    let mut damaged = fs::read(&backup).unwrap();
    let key = damaged.windows(11).position(|text| text == b"PRIVATE KEY").unwrap();
    damaged[key + 40] ^= 1;
    fs::write(&cut, damaged).unwrap();
    master(&fleet, "restore", &cut).fails_with("it is damaged");
    assert!(!config.exists());
    master(&fleet, "restore", &backup).ok();
    fleet.up();

    assert_eq!(fs::read(fleet.dir().join("ca.pem")).unwrap(), root);
    assert_eq!(fleet.mcp(&["logs", "app", "-n", "2"]).ok(), "v2\nready\n");
    until(
        || fleet.mcp(&["events", "app"]).ok(),
        |events| events.matches("deployed ").count() == 1 && events.contains("behind the master's back"),
    );
    fleet.mcp(&["deploy", "app"]).ok();
}

#[test]
fn below_min_free_only_a_deploy_is_refused() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", IDLE));
    reconfigure(&mut fleet, "hub/agent", |config| {
        config.replace("data_root", "min_free = '1000TiB'\ndata_root")
    });
    fleet.mcp(&["deploy", "app"]).fails_with("less than [agent] min_free");
    assert_eq!(fleet.mcp(&["logs", "app"]).ok(), "ready\n");
    for verb in ["stop", "start", "undeploy"] {
        fleet.mcp(&[verb, "app"]).ok();
    }
}
