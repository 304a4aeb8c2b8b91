//! Health checks of each kind, at a deploy and afterwards.

use std::fs;

use mcp_testkit::{Engine, Fleet, IMAGE, on_each_engine, until, until_eq};
use tonic_health::ServingStatus;

use crate::{
    IDLE,
    load::{SITE, serving, site},
    visitor::visit,
};

on_each_engine!(a_component_that_turns_unhealthy_is_shown_alerted_on_and_restarted);
fn a_component_that_turns_unhealthy_is_shown_alerted_on_and_restarted(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let script = format!("test -e /sick || echo ok >/www/health; {}", serving());
    let check =
        "[components.health]\nhttp = '/health'\ninterval = '100ms'\nretries = 2\nstart_within = '2s'\n";
    fleet.deploy("site", &(site(IMAGE, "v1", &script) + check));
    let container = engine.containers("site").remove(0);
    engine.run(&["exec", &container, "sh", "-c", "touch /sick; rm /www/health"]);

    fleet.until_state("site", "web", "unhealthy");
    assert!(!visit(&fleet, SITE).starts_with("v1"));
    let events = || fleet.mcp(&["events"]).ok();
    until(events, |events| {
        events.contains("alert: site/web on hub is unhealthy")
            && events.contains("its HTTP check answered 404")
    });
    // Each restart that does not mend it is followed by a longer pause.
    until(|| fleet.mcp(&["ps", "--json"]).ok(), |listed| listed.contains("pausing 2s"));

    until_eq(
        || engine.run(&["exec", &container, "sh", "-c", "rm -f /sick; echo ok >/www/health"]).code,
        Some(0),
    );
    fleet.until_state("site", "web", "running");
    until(|| visit(&fleet, SITE), |page| page.starts_with("v1"));
    until(events, |events| events.contains("resolved: site/web"));
}

on_each_engine!(a_port_that_no_route_leads_to_can_be_checked);
fn a_port_that_no_route_leads_to_can_be_checked(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let db = |port: u16| {
        fleet.component("db", &serving())
            + &format!("health = {{ tcp = true, port = {port}, start_within = '2s' }}")
    };
    fleet.define("db", &db(5432));
    fleet.mcp(&["deploy", "db"]).fails_with("its port has nothing listening");
    fleet.deploy("db", &db(80));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grpc_check_asks_the_standard_health_service() {
    let fleet = Fleet::of_processes();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, (reporter, service)) =
        (listener.local_addr().unwrap().port(), tonic_health::server::health_reporter());
    // A process is on the host's network, so the test can answer on its port.
    tokio::spawn(
        tonic::transport::Server::builder()
            .serve_with_incoming(service, tonic::transport::server::TcpIncoming::from(listener)),
    );
    reporter.set_service_status("", ServingStatus::NotServing).await;
    fleet.define(
        "api",
        &(fleet.component("api", IDLE)
            + &format!("health = {{ grpc = true, port = {port}, start_within = '1s' }}")),
    );
    fleet.mcp(&["deploy", "api"]).fails_with("answered NOT_SERVING");
    reporter.set_service_status("", ServingStatus::Serving).await;
    fleet.mcp(&["deploy", "api"]).ok();
}

#[test]
fn a_new_check_on_an_unchanged_component_must_pass_too() {
    let fleet = Fleet::of_processes();
    let checked = |program: &str| {
        fleet.component("app", IDLE) + &format!("health = {{ exec = ['{program}'], start_within = '1s' }}")
    };
    fleet.deploy("app", &checked("true"));
    let started = fleet.row("app", "app")["started_at"].clone();
    fleet.define("app", &checked("false"));
    fleet.mcp(&["deploy", "app"]).fails_with("its check's command exited with status 1");
    let row = fleet.row("app", "app");
    assert_eq!((&row["state"], &row["started_at"]), (&"running".into(), &started));
}

#[test]
fn components_start_after_what_they_depend_on_and_stop_before_it_after_a_reboot_too() {
    let mut fleet = Fleet::of_processes();
    let diary = fleet.home().join("diary");
    let part = |name: &str, keys: &str| {
        let diary = diary.display();
        let script = format!(
            "trap 'echo -{name} >>{diary}; rm {name}; exit' TERM; echo +{name} >>{diary}; touch {name}; while :; do sleep 600 & wait; done"
        );
        let script = if name == "db" { format!("sleep 1; {script}") } else { script };
        fleet.component(name, &script) + &format!("health.exec = ['test', '-e', '{name}']\n{keys}\n")
    };
    let job = fleet.component("schema", &format!("sleep 0.5; echo schema >>{}", diary.display()))
        + "restart = 'no'\ndepends_on = ['db']\n";
    fleet.deploy("app", &(part("web", "depends_on = ['schema', 'db']") + &job + &part("db", "")));
    let take = || {
        let written = fs::read_to_string(&diary).unwrap();
        fs::write(&diary, "").unwrap();
        written.replace('\n', " ")
    };
    assert_eq!(take(), "+db schema +web ");
    fleet.mcp(&["restart", "app"]).ok();
    assert_eq!(take(), "-web -db +db schema +web ");

    fleet.mcp(&["local", "down"]).ok();
    take();
    fleet.up();
    until(|| fleet.row("app", "web"), |row| row["state"] == "running");
    assert_eq!(take(), "+db +web ");
    fleet.mcp(&["stop", "app"]).ok();
    assert_eq!(take(), "-web -db ");
}
