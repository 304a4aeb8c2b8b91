//! `list` and `status`.

use mcp_testkit::{Engine, Fleet, IMAGE, on_each_engine, until, until_eq};
use serde_json::Value;

use crate::IDLE;

fn columns(rows: &Value, keys: &[&str]) -> Vec<String> {
    let row = |row: &Value| Vec::from_iter(keys.iter().map(|key| row[key].as_str().unwrap_or("-"))).join(" ");
    rows.as_array().unwrap().iter().map(row).collect()
}

#[test]
fn list_and_status_set_what_is_wanted_beside_what_is_seen() {
    let fleet = Fleet::of_processes();
    let on = |node| format!("node = '{node}'{}", fleet.component("web", IDLE));
    let route = "[[components.routes]]\nport = 8443\nhostname = 'wiki.example.test'\npublic = true";
    let listener = fleet.component("web", IDLE) + route;
    fleet.deploy("wiki", &format!("node = 'hub'\ncomment = 'notes'{listener}"));
    fleet.deploy("mail", &on("worker"));
    fleet.deploy(
        "weak",
        &format!(
            "node = 'hub'{}restart = 'no'",
            fleet.component("web", "until [ -e end ]; do sleep 0.05; done; exit 3")
        ),
    );
    std::fs::write(fleet.dir().join("hub/data/weak/end"), "").unwrap();
    fleet.define("new", &on("hub"));
    fleet.define("wiki", &on("hub"));
    fleet.mcp(&["--direct", "stop", "mail/web"]).ok();

    let keys = ["service", "node", "desired", "observed"];
    let wanted = [
        "mail worker stopped stopped",
        "new - running absent",
        "weak hub running failed",
        "wiki hub running running",
    ];
    until_eq(|| columns(&fleet.mcp(&["list", "--json"]).json(), &keys), wanted);
    assert_eq!(columns(&fleet.mcp(&["list", "--json", "--direct"]).json(), &keys), wanted);
    assert_eq!(
        columns(&fleet.mcp(&["list", "--json", "--direct", "-n", "worker"]).json(), &keys),
        wanted[..1]
    );

    let drift = ["mail direct", "mail active", "new active", "weak state", "wiki definition"];
    for options in [&["status", "--json"][..], &["status", "--json", "--direct"]] {
        let status = fleet.mcp(options).json();
        assert_eq!(columns(&status["drift"], &["service", "kind"]), drift);
        assert_eq!(columns(&status["edge_routes"], &["hostname", "edge_node"]), ["wiki.example.test edge"]);
    }
    let mail = fleet.mcp(&["status", "mail", "--json"]).json();
    let about = columns(&mail["events"], &["service"]);
    assert!(!about.is_empty() && about.iter().all(|service| service == "mail"), "{mail}");
    assert_eq!(
        (columns(&mail["components"], &keys), &mail["edge_routes"]),
        (vec![wanted[0].into()], &Value::Array(vec![]))
    );
    let text = fleet.mcp(&["status", "wiki"]).ok();
    for part in ["notes\n", "\nDrift\nwiki: its file has changed\n", "\nEdge routes\n", "\nRecent events\n"] {
        assert!(text.contains(part), "{text}");
    }

    fleet.kill("worker/agent");
    let ran = until(|| fleet.mcp(&["status"]), |ran| ran.stderr.contains("warning: worker is unreachable"));
    assert!(ran.ok().lines().any(|line| line.starts_with("mail") && line.contains("unreachable")));
    let ran = fleet.mcp(&["list", "--direct"]);
    assert!(ran.stderr.contains("warning: worker is unreachable") && ran.ok().contains("wiki"));
}

on_each_engine!(status_shows_a_container_that_is_nobodys_and_prune_leaves_it_running);
fn status_shows_a_container_that_is_nobodys_and_prune_leaves_it_running(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    fleet.deploy("wiki", &fleet.component("web", IDLE));
    engine.run(&["run", "--detach", "--name", "by-hand", IMAGE, "sh", "-c", IDLE]).ok();
    fleet.mcp(&["sync", "--prune", "--force", "--yes"]).ok();
    let orphans = |words: &[&str]| {
        columns(&fleet.mcp(&[&["status", "--json"], words].concat()).json()["orphans"], &["name", "state"])
    };
    until_eq(|| orphans(&[]), ["by-hand running"]);
    until_eq(|| orphans(&["--direct"]), ["by-hand running"]);
    assert_eq!(orphans(&["wiki"]), [""; 0]);
    until(|| fleet.mcp(&["status"]).ok(), |text| text.contains("\nOrphans\n") && text.contains("by-hand"));
}
