//! Secrets: who gets them, and where they must never be.

use std::{fs, io::Write, path::Path, process::Stdio};

use mcp_testkit::Fleet;

use crate::IDLE;

pub fn set(fleet: &Fleet, name: &str, value: &str) -> String {
    let mut setting = fleet
        .command("mcp")
        .args(["secret", "set", name])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    setting.stdin.take().unwrap().write_all(value.as_bytes()).unwrap();
    let ended = setting.wait_with_output().unwrap();
    assert!(ended.status.success());
    String::from_utf8(ended.stdout).unwrap()
}

fn files_holding(folder: &Path, text: &str) -> Vec<String> {
    let found =
        mcp_testkit::run(std::process::Command::new("grep").args(["-rlaF", "-D", "skip", text]).arg(folder));
    found.stdout.lines().map(|file| file[folder.as_os_str().len() + 1..].to_owned()).collect()
}

#[test]
fn a_secret_reaches_only_its_users_node_which_needs_no_master_to_restart_it() {
    let mut fleet = Fleet::of_processes();
    let seen = fleet.home().join("seen");
    let app = |fleet: &Fleet, rest: &str| {
        let script = format!("printf %s \"$PASSWORD\" >{}; {rest}", seen.display());
        fleet.define(
            "app",
            &format!("node = 'worker'{}secrets.PASSWORD = 'db-password'", fleet.component("app", &script)),
        );
    };
    app(&fleet, IDLE);
    fleet.mcp(&["deploy", "app"]).fails_with("run `mcp secret set db-password`");
    set(&fleet, "db-password", "first-s3cret $x\n");
    fleet.mcp(&["deploy", "app"]).ok();
    assert_eq!(fs::read_to_string(&seen).unwrap(), "first-s3cret $x");
    assert!(!set(&fleet, "db-password", "first-s3cret $x\n").contains("earlier value"));

    assert!(set(&fleet, "db-password", "second-s3cret").contains("until `mcp deploy app`"));
    assert_eq!(fleet.mcp(&["secret", "list", "--json"]).json()[0]["outdated_services"][0], "app");
    assert!(
        fleet
            .mcp(&["plan", "app"])
            .ok()
            .contains("secret db-password: an earlier value -> its present value")
    );
    fleet.kill("master");
    fleet.kill("worker/agent");
    fleet.up();
    fleet.kill("master");
    fs::remove_file(&seen).unwrap();
    fleet.mcp(&["--direct", "restart", "app", "-n", "worker"]).ok();
    assert_eq!(fs::read_to_string(&seen).unwrap(), "first-s3cret $x");

    fleet.up();
    fleet.mcp(&["deploy", "app"]).ok();
    assert_eq!(fs::read_to_string(&seen).unwrap(), "second-s3cret");
    assert_eq!(
        fleet.mcp(&["secret", "list", "--json"]).json()[0]["outdated_services"],
        serde_json::json!([])
    );
    app(&fleet, "echo cannot log in with $PASSWORD; exit 1");
    fleet.mcp(&["deploy", "app"]).fails_with("cannot log in with [secret]");

    for command in [
        "plan app --json",
        "events --json",
        "service export app",
        "status app --json",
        "history app --json",
        "secret list --json",
        "ps --json",
    ] {
        let said = fleet.mcp(&Vec::from_iter(command.split(' '))).ok();
        assert!(!said.contains("s3cret"), "{command}: {said}");
    }
    // The service itself printed it into its journal.
    let mut holders = files_holding(&fleet.dir(), "s3cret");
    holders.retain(|file| !file.starts_with("worker/state/journals/app/"));
    assert!(
        !holders.is_empty()
            && holders.iter().all(|file| file.starts_with("worker/") && !file.ends_with(".log")),
        "{holders:?}"
    );

    fleet.mcp(&["secret", "remove", "db-password", "--yes"]).fails_with("is used by app");
    fleet.mcp(&["undeploy", "app"]).ok();
    fleet.mcp(&["secret", "remove", "db-password", "--yes"]).ok();
    assert_eq!(fleet.mcp(&["secret", "list", "--json"]).ok(), "[]\n");
}
