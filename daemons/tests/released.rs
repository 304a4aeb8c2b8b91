//! What each release left on disk, opened by today's daemons. `released/README.md` says how a set is made.

mod making;

use std::{
    env, fs,
    net::TcpListener,
    path::{Path, PathBuf},
};

use mcp_proto::internal::{GetStatusRequest, proxy_client::ProxyClient};
use mcp_testkit::{Background, Fleet, run, until, until_eq};
use serde_json::{Value, json};
use tonic::transport::Endpoint;

const NODES: [&str; 3] = ["hub", "worker", "edge"];

/// Keys of an answer that tell of the moment, and not of what is stored.
const PASSING: &[&str] = &[
    "services",
    "last_heartbeat",
    "certificate",
    "served",
    "failures",
    "last_failure",
    "error",
    "cert_serial",
    "cert_expires",
    "curl",
    "containers",
    "resources",
    "started_at",
    "status",
    "problem",
];

/// Below `folder`, and relative to it.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let below = entries.flat_map(|entry| match PathBuf::from(entry.file_name()) {
        name if entry.path().is_dir() => {
            Vec::from_iter(files_in(&entry.path()).iter().map(|it| name.join(it)))
        }
        name => vec![name],
    });
    below.collect()
}

fn put(file: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, bytes).unwrap();
}

/// Whether `now` has all that `then` had. It may have gained keys and rows.
fn holds(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(_), Value::Object(then)) => then.iter().all(|(key, then)| holds(&now[key], then)),
        (Value::Array(now), Value::Array(then)) => {
            then.iter().all(|then| now.iter().any(|now| holds(now, then)))
        }
        _ => now == then,
    }
}

fn answer(fleet: &Fleet, command: &str) -> Value {
    let ran = fleet.mcp(&Vec::from_iter(command.split(' ').chain(["--json"])));
    serde_json::from_str(&ran.stdout).unwrap_or_else(|_| ran.stderr.into())
}

fn until_answered(fleet: &Fleet, answers: &Value) {
    for (command, then) in answers.as_object().unwrap() {
        until(|| (command, then, answer(fleet, command)), |(_, then, now)| holds(now, then));
    }
}

/// What a node's proxy says that it serves. Null until it listens.
fn table_of(fleet: &Fleet, node: &str) -> Value {
    let socket = format!("unix://{}/{node}/state/proxy.sock", fleet.dir().display());
    let ask = async {
        let channel = Endpoint::from_shared(socket).ok()?.connect().await.ok()?;
        Some(ProxyClient::new(channel).get_status(GetStatusRequest {}).await.ok()?.into_inner())
    };
    let Some(status) = tokio::runtime::Runtime::new().unwrap().block_on(ask) else { return Value::Null };
    let routes = status.listeners.iter().flat_map(|listener| {
        listener.routes.iter().map(|route| {
            let serial = route.certificate.as_ref().map(|certificate| &certificate.serial);
            json!({
                "listener": listener.addr, "unbound": listener.error, "hostname": route.hostname, "mode": route.mode,
                "service": route.service, "backends": route.backends, "tls": route.backend_tls, "serial": serial,
            })
        })
    });
    json!({ "id": status.table_id, "routes": Vec::from_iter(routes), "errors": status.dns_error + &status.plain_error })
}

/// Each kind of daemon starts before the one that could give it again what it failed to read.
fn open(set: &Path) {
    let expected: Value = serde_json::from_slice(&fs::read(set.join("expected.json")).unwrap()).unwrap();
    let ip = |node: &str| expected["addresses"][node].as_str().unwrap();
    // The set's addresses are fixed, so two runs on one machine take turns.
    let _turn = until(|| TcpListener::bind((ip("hub"), 9999)), Result::is_ok);
    let mut fleet = making::prepare();
    let dir = fleet.dir();
    fleet.set_env("MCP_CONFIG", dir.join("mcp.toml"));
    files_in(set).iter().for_each(|file| put(&dir.join(file), fs::read(set.join(file)).unwrap()));
    let command = |program| {
        let mut command = fleet.command(program);
        command.current_dir(&dir);
        command
    };
    let serve = |program, node| {
        Background::start(command(program).args(["server", "-c", &format!("{node}/{program}.toml")]))
    };
    let provision = |options: &[&str]| {
        run(command("mcp-master").args(["provision", "-c", "master/mcp-master.toml"]).args(options)).ok()
    };

    let proxies = NODES.map(|node| serve("mcp-proxy", node));
    for node in NODES {
        until(|| table_of(&fleet, node), |table| holds(table, &expected["proxies"][node]));
    }

    provision(&[".", "--name", "ada", "--role", "admin"]);
    let agents = NODES.map(|node| {
        provision(&[node, "--host", ip(node), "--name", &format!("agent-{node}"), "--role", "agent"]);
        fs::create_dir_all(dir.join(node).join("data")).unwrap();
        serve("mcp-agent", node)
    });
    let notes = dir.join("worker/data/notes");
    until_answered(&fleet, &expected["agents"]);
    let read = |name: &str| fs::read_to_string(notes.join(name)).unwrap_or_default();
    until_eq(|| read("given"), "first value");
    drop((agents, proxies));

    fleet.summary = run(command("mcp").args(["local", "up", "--no-examples", "--json"])).json();
    // A node's version is that of the agent that runs now.
    let mut expected = expected;
    for node in expected["master"]["node list"].as_array_mut().unwrap() {
        node["version"] = mcp_proto::VERSION.into();
    }
    until_answered(&fleet, &expected["master"]);
    // Only a machine on the private network can be invited.
    for peer in expected["peers"].as_array().into_iter().flatten() {
        fleet.mcp(&["node", "invite", peer.as_str().unwrap()]).ok();
    }
    // The deploy that was under way is carried through.
    until_eq(|| answer(&fleet, "history late")[0]["revision"].clone(), 1);
    fleet.until_state("late", "main", "running");
    // Only the master has the secret's newer value.
    fleet.mcp(&["deploy", "notes"]).ok();
    until_eq(|| read("given"), "second value");

    fleet.mcp(&["snapshot", "restore", "notes", "--yes"]).ok();
    assert_eq!([read("pages/één.txt"), read("link")], ["kept", "kept"]);
    let database = rusqlite::Connection::open(notes.join("notes.db")).unwrap();
    assert_eq!(
        database.query_row("SELECT text FROM notes", [], |row| row.get::<_, String>(0)).unwrap(),
        "kept"
    );
}

#[test]
fn what_each_release_stored_is_opened_whole() {
    let sets = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("daemons/tests/released");
    let own = sets.join(mcp_proto::VERSION);
    // One is made on every run, so that the way to make one is known to work when a release needs it.
    let made = making::make();
    if env::var_os("MCP_RECORD").is_some() {
        let _ = fs::remove_dir_all(&own);
        made.iter().for_each(|(file, bytes)| put(&own.join(file), bytes));
    }
    assert!(
        own.is_dir(),
        "this release has no set; make it with `MCP_RECORD=1 cargo test --test daemons released`"
    );
    let folders = fs::read_dir(sets).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    folders.for_each(|set| open(&set));
}
