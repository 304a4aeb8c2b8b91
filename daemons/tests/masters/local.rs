//! A local fleet with three masters.

use std::{fs, path::PathBuf, time::Duration};

use mcp_chassis::token::{Audience, Caller, Epoch, Issuer, Role};
use mcp_proto::{
    internal::{GetAssignmentRequest, node_client::NodeClient},
    v1::{
        AddMasterRequest, OperationKind, RemoveMasterRequest, SubmitOperationRequest,
        mcp_cluster_service_client::McpClusterServiceClient,
        mcp_master_service_client::McpMasterServiceClient,
    },
};
use mcp_testkit::{Fleet, Signal, Terminal, is_alive, run, signal, until, until_eq};
use serde_json::{Value, json};

use super::until_leader;
use crate::{IDLE, secrets};

fn start() -> Fleet {
    let mut fleet = Fleet::prepare();
    fleet.up_with(&["--no-examples", "--runtime", "process", "--masters", "3"]);
    fleet
}

fn leader(fleet: &Fleet, healthy: usize) -> String {
    until_leader(|arguments| fleet.mcp(arguments), healthy)
}

fn folder(fleet: &Fleet, master: &str) -> PathBuf {
    fleet.dir().join(if master == "hub" { "master".into() } else { format!("master-{master}") })
}

/// `which` are keys of its entry in the summary.
fn kill(fleet: &Fleet, master: &str, which: &[&str]) {
    let entry = fleet.summary["masters"].as_array().unwrap().iter().find(|it| it["name"] == master).unwrap();
    for pid in which.iter().map(|key| entry[key].as_u64().unwrap() as u32) {
        signal(pid, Signal::KILL);
        until_eq(|| is_alive(pid), false);
    }
}

fn others(master: &str) -> Vec<&'static str> {
    ["hub", "worker", "edge"].into_iter().filter(|it| *it != master).collect()
}

fn snapshot_ids(fleet: &Fleet) -> Vec<Value> {
    fleet
        .mcp(&["snapshot", "list", "--json"])
        .json()
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["id"].clone())
        .collect()
}

#[test]
#[ignore = "needs etcd"]
fn streams_carry_on_with_no_line_twice_and_the_header_names_the_new_leader() {
    let fleet = start();
    fleet.deploy(
        "count",
        &fleet.component("main", "n=0; while :; do n=$((n+1)); echo line $n; sleep 0.05; done"),
    );
    let old = leader(&fleet, 3);
    let mut console = Terminal::start(&fleet.command("mcp-console"), 120, 40);
    console.until_line(&[&format!("{old} leads")]);
    let (logs, events) = (
        fleet.mcp_in_background(&["logs", "count", "-f"]),
        fleet.mcp_in_background(&["events", "-f", "--json"]),
    );
    let numbers = || {
        Vec::from_iter(logs.stdout().lines().filter_map(|it| it.split_once("line ")?.1.parse::<u32>().ok()))
    };
    until(numbers, |seen| seen.len() > 3);

    kill(&fleet, &old, &["pid"]);
    let (new, before) = (leader(&fleet, 2), numbers().len());
    console.until_line(&[&format!("{new} leads"), "masters 2/3"]);
    console.press(":masters\r");
    console.until_line(&[&old, "down"]);
    let seen = until(numbers, |seen| seen.len() > before + 40);
    assert!(seen.windows(2).all(|pair| pair[1] == pair[0] + 1), "{seen:?}");
    let told = until(|| events.stdout(), |told| told.contains(&format!("alert: the master {old} is down")));
    assert_eq!(told.matches("deployed count").count(), 1);
    assert_eq!(told.matches(&format!("the master {new} leads")).count(), 1);

    let plan = fleet.mcp(&["plan", "--lose", &new, "--json"]).json();
    assert_eq!(
        [&plan["master"], &plan["masters_left"], &plan["keeps_quorum"]],
        [&json!(new), &json!(1), &json!(false)]
    );
    console.press("\x1b");
    console.until(|screen| !screen.contains("own etcd"));
    console.press(&format!(":lose {new}\r"));
    console.until_line(&["masters", "1 of 3 would be left, with no quorum"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd"]
async fn a_request_that_is_sent_again_is_made_once_and_an_agent_refuses_an_older_leader() {
    let mut fleet = start();
    fleet.deploy("app", &fleet.component("main", IDLE));
    let restart = async |fleet: &Fleet, request_id: &str| {
        let (kind, service) = (OperationKind::Restart.into(), "app".into());
        let request =
            SubmitOperationRequest { kind, service, request_id: request_id.into(), ..Default::default() };
        let answer =
            McpMasterServiceClient::new(fleet.dial("master", "token").await).submit_operation(request).await;
        answer.unwrap().into_inner().id
    };
    let first = restart(&fleet, "one").await;
    assert_eq!(restart(&fleet, "one").await, first);
    until(|| fleet.mcp(&["events"]).stdout, |told| told.contains("restarted app"));
    kill(&fleet, &leader(&fleet, 3), &["pid", "etcd_pid"]);
    leader(&fleet, 2);
    fleet.up();
    assert_eq!([restart(&fleet, "one").await, restart(&fleet, "two").await], [first, first + 1]);

    // The agent remembers it, with no master left to remind it.
    let database = rusqlite::Connection::open(fleet.dir().join("master/state/master.db")).unwrap();
    let lineage: i64 = database.query_row("SELECT lineage FROM standing", [], |row| row.get(0)).unwrap();
    ["hub", "worker", "edge"].into_iter().for_each(|master| kill(&fleet, master, &["pid"]));
    fleet.kill("hub/agent");
    let config = fleet.dir().join("hub/mcp-agent.toml");
    let agent = mcp_testkit::Background::start(fleet.command("mcp-agent").args(["server", "-c"]).arg(config));
    until(|| agent.stderr(), |log| log.contains("no contact with the master"));
    let key = rcgen::KeyPair::from_pem(
        &fs::read_to_string(fleet.dir().join("master/state/keys/token.key")).unwrap(),
    )
    .unwrap();
    let ask = async |term| {
        let caller = Caller {
            epoch: Some(Epoch { lineage: lineage as u64, term }),
            ..Caller::new("master", Role::Master)
        };
        let audience = Audience::Agent("hub".parse().unwrap());
        let token = Issuer::from_pkcs8(key.serialized_der()).unwrap().issue(
            &caller,
            &audience,
            Duration::from_secs(60),
        );
        let mut node = NodeClient::new(fleet.dial_with("hub", token.unwrap()).await);
        node.get_assignment(GetAssignmentRequest { service: "app".into() })
            .await
            .map(drop)
            .map_err(|it| it.message().to_owned())
    };
    assert!(ask(1).await.unwrap_err().contains("a newer leader"));
    assert_eq!(ask(u64::MAX).await, Ok(()));
}

#[test]
#[ignore = "needs etcd"]
fn a_master_that_was_away_leads_with_the_snapshots_that_were_taken_and_without_those_that_were_removed() {
    let mut fleet = start();
    fleet.deploy("app", &format!("node = 'hub'\n{}", fleet.component("main", IDLE)));
    let file = fleet.dir().join("hub/data/app/file");
    let snapshot = |fleet: &Fleet, text: &str| {
        fs::write(&file, text).unwrap();
        assert!(!fleet.mcp(&["snapshot", "app"]).ok().contains("warning"));
        snapshot_ids(fleet).remove(0)
    };
    let (removed, first) = (snapshot(&fleet, "secret"), leader(&fleet, 3));
    let [away, witness] = others(&first)[..] else { unreachable!() };
    kill(&fleet, away, &["pid"]);
    leader(&fleet, 2);
    let kept = snapshot(&fleet, "kept");
    fleet.mcp(&["snapshot", "remove", "app", removed.as_str().unwrap(), "--yes"]).ok();

    // The leader goes with its disk, and the one that was away wins while the witness is frozen.
    let pid =
        fleet.summary["masters"].as_array().unwrap().iter().find(|it| it["name"] == witness).unwrap()["pid"]
            .as_u64()
            .unwrap() as u32;
    signal(pid, Signal::STOP);
    kill(&fleet, &first, &["pid"]);
    fs::remove_dir_all(folder(&fleet, &first).join("state/snapshots")).unwrap();
    let config = folder(&fleet, away).join("mcp-master.toml");
    let back = mcp_testkit::Background::start(fleet.command("mcp-master").args(["server", "-c"]).arg(config));
    until(|| back.stderr(), |log| log.contains("INFO leading"));
    signal(pid, Signal::CONT);
    assert_eq!(leader(&fleet, 2), away);
    fs::write(&file, "later").unwrap();
    fleet.mcp(&["snapshot", "restore", "app", "--yes"]).ok();
    assert_eq!(fs::read_to_string(&file).unwrap(), "kept");
    until_eq(|| snapshot_ids(&fleet), [kept]);

    drop(back);
    fleet.up();
    for master in ["hub", "worker", "edge"] {
        let count = |kind| {
            fs::read_dir(folder(&fleet, master).join("state/snapshots/app").join(kind))
                .map_or(0, Iterator::count)
        };
        until_eq(|| [count("snapshots"), count("removed")], [1, 0]);
    }
}

#[test]
#[ignore = "needs etcd"]
fn a_backup_replaces_the_state_in_etcd_and_one_master_goes_on_from_a_lost_quorum() {
    let mut fleet = start();
    let names = |fleet: &Fleet| {
        let listed = until(|| fleet.mcp(&["secret", "list", "--json"]), |ran| ran.code == Some(0)).json();
        Vec::from_iter(listed.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()))
    };
    let command = |fleet: &Fleet, master: &str, arguments: &[&str]| {
        run(fleet
            .command("mcp-master")
            .args(arguments)
            .arg("-c")
            .arg(folder(fleet, master).join("mcp-master.toml")))
    };
    fleet.deploy("app", &fleet.component("main", IDLE));
    secrets::set(&fleet, "early", "1");
    let [follower, other] = others(&leader(&fleet, 3))[..] else { unreachable!() };
    let started = fleet.row("app", "main")["started_at"].clone();
    let backup = fleet.home().join("backup.tar").display().to_string();
    assert!(!command(&fleet, follower, &["backup", &backup]).stderr.contains("warning"));
    secrets::set(&fleet, "late", "2");
    kill(&fleet, other, &["pid"]);
    command(&fleet, other, &["alone"]).fails_with("the fleet has a quorum");
    kill(&fleet, other, &["etcd_pid"]);
    command(&fleet, other, &["alone"]).fails_with("has a leader");
    command(&fleet, other, &["restore", &backup]).ok();
    assert!(command(&fleet, other, &["backup", &backup]).stderr.contains("may lack the latest changes"));
    fleet.up();
    until_eq(|| names(&fleet), ["early"]);
    leader(&fleet, 3);
    until(|| fleet.mcp(&["master", "list"]).stdout, |listed| listed.matches("  all").count() == 3);

    secrets::set(&fleet, "last", "3");
    command(&fleet, "worker", &["backup", &backup]).ok();
    ["hub", "edge"].into_iter().for_each(|master| kill(&fleet, master, &["pid", "etcd_pid"]));
    until(
        || fleet.mcp(&["stop", "app"]).fails_with("cannot reach").stderr,
        |said| said.contains("there is no quorum"),
    );
    kill(&fleet, "worker", &["pid", "etcd_pid"]);
    assert!(command(&fleet, "worker", &["alone"]).stderr.contains("has the fleet's state as its own"));
    let config = folder(&fleet, "worker").join("mcp-master.toml");
    let _alone =
        mcp_testkit::Background::start(fleet.command("mcp-master").args(["server", "-c"]).arg(config));
    assert_eq!(names(&fleet), ["early", "last"]);
    assert_eq!(fleet.mcp(&["master", "list", "--json"]).json().as_array().unwrap().len(), 1);
    assert_eq!(fleet.until_state("app", "main", "running")["started_at"], started);
    fleet.mcp(&["restart", "app"]).ok();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd"]
async fn masters_that_never_came_can_be_removed_and_the_only_holder_of_a_snapshot_cannot() {
    let mut fleet = start();
    let first = leader(&fleet, 3);
    let mut cluster = McpClusterServiceClient::new(fleet.dial("master", "token").await);
    for (name, address) in
        [("ghost", "127.0.0.1:2"), ("phantom", "127.0.0.1:12"), ("spectre", "127.0.0.1:22")]
    {
        // etcd takes one learner at a time, and none just after it has started.
        let _ = cluster.add_master(AddMasterRequest { name: name.into(), address: address.into() }).await;
    }
    assert_eq!(fleet.mcp(&["master", "list"]).ok().matches("unhealthy").count(), 3);
    assert_eq!(fleet.mcp(&["plan", "--lose", "hub", "--json"]).json()["keeps_quorum"], true);
    for name in ["ghost", "phantom", "spectre"] {
        cluster.remove_master(RemoveMasterRequest { name: name.into() }).await.unwrap();
    }

    for master in others(&first) {
        kill(&fleet, master, &["pid"]);
        let file = folder(&fleet, master).join("mcp-master.toml");
        fs::write(&file, fs::read_to_string(&file).unwrap() + "[snapshots]\nmin_free = '999999GiB'\n")
            .unwrap();
    }
    fleet.up();
    fleet.deploy("app", &format!("node = '{first}'\n{}", fleet.component("main", IDLE)));
    fs::write(fleet.dir().join(&first).join("data/app/file"), "only here").unwrap();
    let taken = fleet.mcp(&["snapshot", "app"]);
    assert!((taken.stdout + &taken.stderr).contains("only this master has it"));
    until(|| fleet.mcp(&["plan", "--lose", &first]).ok(), |plan| plan.contains("on this machine alone"));
    fleet.mcp(&["master", "remove", &first, "--yes"]).fails_with("has every snapshot of app");
    assert_eq!(leader(&fleet, 3), first);
}
