//! The audit log.

use std::fs;

use mcp_testkit::{Fleet, until, until_eq};

use super::{User, mcp};
use crate::{IDLE, visitor::reconfigure};

fn texts(fleet: &Fleet, filter: &str) -> Vec<String> {
    let records = mcp(fleet, format!("audit --json {filter}").trim()).json();
    records.as_array().unwrap().iter().map(|record| record["text"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn no_record_is_pushed_out_or_dropped() {
    let mut fleet = Fleet::of_processes();
    reconfigure(&mut fleet, "master", |config| config + "\n[events]\nretain = 3\n");
    fleet.deploy("app", &fleet.component("web", IDLE));
    let bob = User::invited(&fleet, "bob");
    let arguments = ["-c", bob.config.to_str().unwrap(), "exec", "app", "--", "true"];
    Vec::from_iter((0..20).map(|_| fleet.mcp_in_background(&arguments)))
        .into_iter()
        .for_each(|it| drop(it.finish().ok()));
    fleet.deploy("loop", &fleet.component("web", "until [ -e crash ]; do sleep 0.05; done; exit 1"));
    fs::write(fleet.dir().join("worker/data/loop/crash"), "").unwrap();
    until(|| mcp(&fleet, "events").ok(), |events| !events.contains("by ada"));
    fleet.kill("master");
    fleet.up();

    assert_eq!(texts(&fleet, "app --user bob").len(), 20);
    assert!(texts(&fleet, "app --user ada").contains(&"deployed app on hub by ada".into()));
    assert!(texts(&fleet, "--user ada").iter().any(|text| text.contains("invited the user bob")));
    assert_eq!(texts(&fleet, "--tail 2").len(), 2);
    assert_eq!(texts(&fleet, "--since 2999-01-01T00:00:00Z"), [""; 0]);
    mcp(&fleet, "audit apq").fails_with("\"app\"");
    mcp(&fleet, "undeploy app").ok();
    mcp(&fleet, "purge app --data --yes").ok();
    assert_eq!(texts(&fleet, "app --user bob").len(), 20);
}

#[test]
fn what_is_done_directly_while_the_master_is_down_is_recorded_once() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", IDLE));
    let bob = User::invited(&fleet, "bob");
    bob.mcp(&fleet, "ps").ok();
    fleet.kill("master");
    for words in ["--direct exec app -- true", "--direct stop app", "--direct start app"] {
        bob.mcp(&fleet, words).ok();
    }
    fleet.kill("hub/agent");
    fleet.up();
    until_eq(
        || texts(&fleet, "app --user bob").iter().filter(|text| text.ends_with("directly on hub")).count(),
        3,
    );
    assert_eq!(texts(&fleet, "app --user bob").len(), 3, "{:#?}", texts(&fleet, "app"));
}
