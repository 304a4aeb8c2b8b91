//! Puts a fleet through everything that leaves a record, and collects what its daemons wrote.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use mcp_chassis::database::image_of;
use mcp_proto::{
    peers::PublicKey,
    v1::{AddPeerRequest, mcp_master_service_client::McpMasterServiceClient},
};
use mcp_testkit::{Fleet, Signal, program, run, signal, until, until_eq};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::{NODES, PASSING, answer, files_in, put, table_of};
use crate::{
    IDLE, secrets,
    visitor::{Authority, ip, public},
};

const ASKED_OF_AGENTS: [&str; 7] = [
    "--direct service show notes",
    "--direct service show shop",
    "--direct list",
    "--direct dns",
    "--direct edge list",
    "--direct route list -n worker",
    "--direct route list -n hub",
];
const ASKED_OF_THE_MASTER: [&str; 12] = [
    "node list",
    "user list",
    "secret list",
    "list",
    "service show notes",
    "service show shop",
    "history notes",
    "history gone",
    "snapshot list",
    "events --tail 1000",
    "dns",
    "edge list",
];
const PEER: &str = "fir";
const AGENT_RECORDS: [&str; 9] = [
    "counter",
    "edge route",
    "key",
    "node addresses",
    "publication",
    "revocations",
    "route",
    "service",
    "settings",
];

/// Its definitions find `mcp-agent` on the path, and so name no folder.
pub fn prepare() -> Fleet {
    let (mut fleet, path) = (Fleet::prepare(), env::var_os("PATH").unwrap());
    let folders = [program("mcp-agent").with_file_name("")].into_iter().chain(env::split_paths(&path));
    fleet.set_env("PATH", env::join_paths(folders).unwrap());
    fleet
}

fn mcp(fleet: &Fleet, command: &str) -> String {
    fleet.mcp(&Vec::from_iter(command.split(' '))).ok()
}

fn add_services(fleet: &Fleet) {
    secrets::set(fleet, "key", "first value");
    let main = fleet.component("main", &format!("printf %s \"$KEY\" >given; {IDLE}"));
    let notes = |comment| format!("node = 'worker'\ncomment = '{comment}'{main}secrets.KEY = 'key'");
    fleet.deploy("notes", &notes("café"));
    fleet.deploy("notes", &notes("a mistake"));
    mcp(fleet, "rollback notes");
    secrets::set(fleet, "key", "second value");

    let data = fleet.dir().join("worker/data/notes");
    put(&data.join("pages/één.txt"), "kept");
    symlink("pages/één.txt", data.join("link")).unwrap();
    let database = Connection::open(data.join("notes.db")).unwrap();
    database.execute_batch("CREATE TABLE notes (text); INSERT INTO notes VALUES ('kept')").unwrap();
    mcp(fleet, "snapshot notes");

    let web = "[[components]]\nname = 'web'\nruntime = 'process'\ncmd = ['mcp-agent', 'example', 'web']\n";
    let spare = fleet.component("spare", IDLE);
    fleet.deploy("shop", &format!("tier = 'core'\n{web}{}{spare}", public("shop.example.test")));
    mcp(fleet, "stop shop/spare");
    fleet.deploy("gone", &fleet.component("main", IDLE));
    mcp(fleet, "undeploy gone");
    fs::remove_dir_all(fleet.dir().join("services")).unwrap();
    fs::create_dir(fleet.dir().join("services")).unwrap();
}

fn add_routes_and_people(fleet: &Fleet) {
    let (folder, worker) = (fleet.dir().join("worker/own"), ip(fleet, "worker"));
    fs::create_dir(&folder).unwrap();
    let [chain, key] = Authority::new(&folder.join("root.pem")).issue(&folder, "old.example.test", 2999);
    let add = format!("route add -n worker {worker}:9443");
    mcp(fleet, &format!("{add} old.example.test {worker}:9000 --mode l7 --tls-cert {chain} --tls-key {key}"));
    mcp(fleet, &format!("{add} passed.lan {worker}:9001"));
    mcp(fleet, &format!("edge setup old.example.test --backend-hostname {worker} --backend-port 9443"));

    let invite = mcp(fleet, "user invite bob --role viewer");
    Fleet::prepare().mcp(&["login", invite.split_whitespace().last().unwrap()]).ok();
    mcp(fleet, "user invite eve");
    mcp(fleet, "user revoke eve --yes");
    NODES.iter().for_each(|node| drop(mcp(fleet, &format!("node add {node} {}:9444", ip(fleet, node)))));
}

fn add_peer(fleet: &Fleet, node: &str) {
    let request = AddPeerRequest {
        node: node.into(),
        role: "worker".into(),
        public_key: PublicKey([7; 32]).to_string(),
        given_endpoints: vec!["fir.example.test:51820".into()],
        found_endpoints: vec!["192.0.2.7:51820".into()],
    };
    let add =
        async { McpMasterServiceClient::new(fleet.dial("master", "token").await).add_peer(request).await };
    tokio::runtime::Runtime::new().unwrap().block_on(add).unwrap();
}

fn lasting(value: Value) -> Value {
    match value {
        Value::Object(all) => {
            let kept = all.into_iter().filter(|(key, _)| !PASSING.contains(&&**key));
            kept.map(|(key, value)| (key, lasting(value))).collect()
        }
        Value::Array(all) => all.into_iter().map(lasting).collect(),
        plain => plain,
    }
}

fn answers(fleet: &Fleet, commands: &[&str]) -> Value {
    let ask = |command: &&str| {
        let answer = lasting(answer(fleet, command));
        assert!(answer.is_object() || answer.get(0).is_some(), "{command}: {answer}");
        (command.to_string(), answer)
    };
    commands.iter().map(ask).collect()
}

fn column(database: &Path, query: &str) -> Vec<String> {
    let database = Connection::open(database).unwrap();
    let mut query = database.prepare(query).unwrap();
    query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

/// Credentials that expire are left out, and so are logs and what belongs to a running process.
fn is_kept(file: &Path) -> bool {
    let is_in = |folder| file.iter().any(|part| part == folder);
    let name = file.file_name().unwrap().to_str().unwrap();
    ["keys", "snapshots", "certs", "own"].into_iter().any(is_in)
        || ["fleet.json", "proxy-table.bin", "master.db", "agent.db"].contains(&name)
        || (name.starts_with("mcp") && name.ends_with(".toml"))
}

/// Puts the working folder in place of the fleet's. It is padded to the same length, so that every message
/// and page stays as its daemon laid it out.
fn relocate(mut bytes: Vec<u8>, dir: &Path) -> Vec<u8> {
    let dir = dir.to_str().unwrap();
    let neutral = format!("{:/<1$}", "/proc/self/cwd", dir.len());
    while let Some(at) = bytes.windows(dir.len()).position(|window| window == dir.as_bytes()) {
        bytes[at..at + dir.len()].copy_from_slice(neutral.as_bytes());
    }
    bytes
}

/// The files of a set, by their places in a local fleet's folder.
pub fn make() -> BTreeMap<PathBuf, Vec<u8>> {
    let mut fleet = prepare();
    fleet.up_with(&["--no-examples", "--runtime", "process"]);
    // However old the set's snapshot is when it is opened, it must stay the newest.
    let settings = "\n[snapshots]\ninterval = '0s'\n\n[network]\nrange = '10.213.0.0/16'\n";
    // As a fleet that has had several masters, which records them.
    fleet.kill("master");
    fleet.edit("master/mcp-master.toml", |config| config + settings + "\n[master]\nname = 'hub'\n");
    run(fleet.command("mcp-master").args(["alone", "-c"]).arg(fleet.dir().join("master/mcp-master.toml")))
        .ok();
    fleet.up();
    add_peer(&fleet, PEER);
    add_services(&fleet);
    add_routes_and_people(&fleet);

    let (dir, master) = (fleet.dir(), fleet.dir().join("master/state/master.db"));
    let kinds = |node| column(&dir.join(node).join("state/agent.db"), "SELECT kind FROM records");
    until_eq(|| Vec::from_iter(BTreeSet::from_iter(NODES.map(kinds).concat())), AGENT_RECORDS);
    for table in column(&master, "SELECT name FROM sqlite_schema WHERE type = 'table'") {
        assert_ne!(
            column(&master, &format!("SELECT '' FROM {table}")).len(),
            0,
            "nothing here fills {table}"
        );
    }
    let mut expected = json!({
        "addresses": Value::from_iter(NODES.map(|node| (node, ip(&fleet, node)))),
        "peers": [PEER],
        "agents": answers(&fleet, &ASKED_OF_AGENTS),
        "master": answers(&fleet, &ASKED_OF_THE_MASTER),
    });

    // A frozen agent keeps a deploy under way.
    signal(fleet.pid("edge/agent"), Signal::STOP);
    fleet.define("late", &format!("node = 'edge'{}", fleet.component("main", IDLE)));
    let _deploying = fleet.mcp_in_background(&["deploy", "late"]);
    until(|| column(&master, "SELECT service FROM operations WHERE running"), |running| running == &["late"]);
    ["master", "hub/agent", "worker/agent", "edge/agent"].iter().for_each(|daemon| fleet.kill(daemon));
    expected["proxies"] = Value::from_iter(NODES.map(|node| (node, table_of(&fleet, node))));

    let read = |file: PathBuf| {
        let is_database = file.extension().is_some_and(|ending| ending == "db");
        let bytes = if is_database {
            image_of(&dir.join(&file)).unwrap()
        } else {
            fs::read(dir.join(&file)).unwrap()
        };
        (file, bytes)
    };
    let files = files_in(&dir).into_iter().filter(|file| is_kept(file)).map(read);
    let files = files.chain([("expected.json".into(), format!("{expected:#}\n").into_bytes())]);
    files.map(|(file, bytes)| (file, relocate(bytes, &dir))).collect()
}
