//! Plans, rollbacks, secrets and sync, by key.

use std::fs;

use mcp_testkit::{Fleet, until_eq};

use crate::driver::{IDLE, Operator, open};

#[test]
fn a_plan_is_shown_again_when_it_has_changed_and_a_rollback_undoes_it() {
    let fleet = Fleet::of_processes();
    let (seen, gate) = (fleet.home().join("seen"), fleet.home().join("gate"));
    let script = format!("echo $WORD >{}; {IDLE}", seen.display());
    let app = |word: &str| format!("{}env = ['WORD={word}']\n", fleet.component("main", &script));
    let runs_with = |word: &str| until_eq(|| fs::read_to_string(&seen).unwrap(), format!("{word}\n"));
    fleet.deploy("app", &app("one"));
    let mut console = open(&fleet);
    console.select("app");
    console.press("d");
    console.until_line(&["No changes"]);
    fleet.define("app", &app("two"));
    console.press("nd");
    console.until_line(&["env.WORD", "one → two"]);
    console.until_line(&["runs on", "hub"]);

    fleet.define("app", &app("three"));
    console.press("y");
    console.until(|screen| screen.contains("The plan changed") && screen.contains("one → three"));
    assert_eq!(fleet.mcp(&["history", "app", "--json"]).json().as_array().unwrap().len(), 1);
    console.press("y");
    console.until_line(&["deploy app: done"]);
    runs_with("three");

    console.press("b");
    console.until_line(&["History of app"]);
    console.press("\r");
    console.until_line(&["env.WORD", "three → one"]);
    console.confirm("", "Roll back app to revision 1?");
    console.until_line(&["rollback app: done"]);
    console.until_line(&["app", "rolled back"]);
    runs_with("one");

    fleet.define("app", &format!("{}health.exec = ['test', '-e', {gate:?}]", app("never")));
    console.confirm("d", "Deploy app?");
    runs_with("never");
    console.until_line(&["app", "deploying", "health"]);
    console.confirm("X", "Cancel the deploy of app?");
    console.until_line(&["app", "running", "cancelled"]);
}

#[test]
fn a_secret_that_is_typed_in_reaches_its_service_by_sync_and_never_the_terminal() {
    let fleet = Fleet::of_processes();
    let seen = fleet.home().join("seen");
    let script = format!("echo $WORD >{}; {IDLE}", seen.display());
    fleet.define("app", &(fleet.component("main", &script) + "secrets.WORD = 'word'"));
    let mut console = open(&fleet);
    console.select("app");
    console.press("d");
    console.until_line(&["Cannot deploy app"]);
    console.press("n$");
    console.until_line(&["a new one"]);
    console.confirm("\rword\rs3cret\r", "Set the secret word?");
    console.until_line(&["word is set"]);
    console.confirm(":sync\r", "Sync 1 service?");
    console.until_line(&["sync: 1 of 1 done"]);
    assert_eq!(fs::read_to_string(&seen).unwrap(), "s3cret\n");
    assert!(!String::from_utf8_lossy(&console.bytes()).contains("s3cret"));

    console.press("$");
    console.until_line(&["▶word", "app"]);
    console.confirm("\rnewer\r", "Set the secret word?");
    console.until_line(&["app", "needs a deploy"]);
}
