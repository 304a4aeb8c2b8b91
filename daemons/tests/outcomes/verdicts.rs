//! A deploy is ok only if it works, and a refusal comes before any effect.

use std::fs;

use mcp_testkit::{Engine, Fleet, IMAGE, on_each_engine, until, until_eq};

use super::{copies, folder, mcp, read, version};
use crate::{
    IDLE,
    load::{SITE, serving, site},
    visitor::visit,
};

on_each_engine!(a_check_that_names_its_own_component_is_not_answered_by_the_old_version);
fn a_check_that_names_its_own_component_is_not_answered_by_the_old_version(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let check = "[components.health]\nexec = ['wget', '-qO-', 'http://web:80/']\nstart_within = '3s'";
    fleet.deploy("app", &(site(IMAGE, "v1", &serving()) + check));
    fleet.define("app", &(site(IMAGE, "v2", IDLE) + check));
    mcp(&fleet, "deploy app").fails_with("web is not healthy");
    assert!(visit(&fleet, SITE).contains("v1"));
    fleet.deploy("app", &(site(IMAGE, "v3", &serving()) + check));
    assert!(visit(&fleet, SITE).contains("v3"));
}

#[test]
fn a_command_that_has_run_to_its_end_is_not_run_again_by_a_move_or_a_drain() {
    let fleet = Fleet::of_processes();
    let runs = fleet.home().join("runs");
    let once = fleet.component("once", &format!("echo ran >>{}", runs.display())) + "restart = 'no'\n";
    fleet.deploy("app", &(once + &version(&fleet, "v1")));
    mcp(&fleet, "migrate app --to worker").ok();
    mcp(&fleet, "node drain worker").ok();
    mcp(&fleet, "stop app/web").ok();
    assert_eq!(
        (read(runs), copies(&fleet)),
        ("ran\n".into(), vec!["hub exited".to_owned(), "hub stopped".into()])
    );
}

#[test]
fn a_command_that_fails_soon_fails_its_deploy_and_one_that_fails_later_is_an_alert() {
    let fleet = Fleet::of_processes();
    fleet.define("app", &(fleet.component("once", "sleep 3; exit 7") + "restart = 'no'"));
    mcp(&fleet, "deploy app").fails_with("exited with status 7");
    fleet.deploy(
        "app",
        &(fleet.component("once", "until test -e fail; do sleep 0.1; done; exit 7") + "restart = 'no'"),
    );
    fs::write(folder(&fleet, "hub").join("fail"), "").unwrap();
    until(|| mcp(&fleet, "events app").ok(), |events| events.contains("app/once on hub has failed"));
}

on_each_engine!(a_port_that_the_proxy_has_is_refused_by_the_plan_and_nothing_is_stopped);
fn a_port_that_the_proxy_has_is_refused_by_the_plan_and_nothing_is_stopped(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let component = format!("node = 'hub'{}", fleet.component("web", &serving()));
    fleet.deploy(
        "app",
        &format!("{component}routes = [{{ port = 15432, mode = 'l4', container_port = 80 }}]"),
    );
    let before = fleet.row("app", "web")["started_at"].clone();
    fleet.define("app", &format!("{component}ports = ['15432:80']"));
    for verb in ["plan", "deploy"] {
        fleet.mcp(&[verb, "app"]).fails_with("first deploy with neither");
    }
    assert_eq!(fleet.row("app", "web")["started_at"], before);
}

#[tokio::test]
async fn a_drains_plan_names_what_will_be_refused() {
    use mcp_proto::v1::{DrainRequest, mcp_master_service_client::McpMasterServiceClient};
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &version(&fleet, "v1"));
    fleet.deploy("pinned", &format!("node = 'hub'\n{}", version(&fleet, "v1")));
    fleet.deploy("vital", &format!("tier = 'core'\n{}", version(&fleet, "v1")));
    let mut master = McpMasterServiceClient::new(fleet.dial("master", "token").await);
    let planned = master.plan_drain(DrainRequest { node: "hub".into(), ..Default::default() }).await;
    let moves = planned.unwrap().into_inner().moves;
    let fates = moves.iter().map(|it| (it.service.as_str(), it.node.as_str(), it.error.is_empty()));
    assert_eq!(Vec::from_iter(fates), [("app", "worker", true), ("pinned", "", false), ("vital", "", false)]);
    let drained = mcp(&fleet, "node drain hub");
    assert!(
        moves.iter().all(|it| format!("{}{}", drained.stdout, drained.stderr).contains(&it.error)),
        "{drained:#?}"
    );
    until_eq(|| copies(&fleet), ["worker running", "hub running", "hub running"]);
}

on_each_engine!(a_volume_that_names_a_missing_file_is_refused_until_the_file_is_pushed);
fn a_volume_that_names_a_missing_file_is_refused_until_the_file_is_pushed(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let component = fleet.component("web", &format!("cat /etc/app.conf; {IDLE}"));
    fleet.define("app", &format!("node = 'hub'{component}volumes = ['./app.conf:/etc/app.conf']"));
    mcp(&fleet, "deploy app").fails_with("looks like a file");
    assert!(!folder(&fleet, "hub").join("app.conf").exists());

    let file = fleet.home().join("app.conf");
    fs::write(&file, "setting\n").unwrap();
    fleet.mcp(&["push", file.to_str().unwrap(), "app"]).ok();
    mcp(&fleet, "deploy app").ok();
    assert_eq!(mcp(&fleet, "logs app").ok(), "setting\nready\n");
}

#[test]
fn a_restore_after_which_the_service_does_not_start_says_so() {
    let fleet = Fleet::of_processes();
    fleet.deploy("app", &fleet.component("web", &format!("test -e bad && exit 9; {IDLE}")));
    let bad = folder(&fleet, "hub").join("bad");
    fs::write(&bad, "data").unwrap();
    mcp(&fleet, "snapshot app").ok();
    fs::remove_file(&bad).unwrap();
    let restored = mcp(&fleet, "snapshot restore app --yes --json");
    assert_eq!(super::ending(&restored), "failed applied");
    restored.fails_with("exited with status 9");
}
