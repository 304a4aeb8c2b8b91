//! The timeline, and alerts on their way to a real command and a real web server.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
};

use mcp_proto::v1::{self, mcp_agent_service_client::McpAgentServiceClient};
use mcp_testkit::{Fleet, until, until_eq};
use serde_json::Value;

use crate::{
    IDLE,
    visitor::{INTERNAL, reconfigure, web},
};

/// Has the master append each alert to a file. Returns a reader of those of one kind, as `state subject`.
pub fn record_alerts(fleet: &mut Fleet, more_keys: &str) -> impl Fn(&str) -> Vec<String> + use<> {
    let file = fleet.home().join("alerts");
    // The text goes first, so that it is there for a test that has seen the alert.
    let command =
        format!(r#"['sh', '-c', 'printf "%s\n" "$MCP_ALERT_TEXT" >> "$0.text"; cat >> "$0"', {file:?}]"#);
    reconfigure(fleet, "master", |config| format!("{config}\n[alerts]\ncommand = {command}\n{more_keys}"));
    move |kind| {
        let text = fs::read_to_string(&file).unwrap_or_default();
        let alerts = text
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|alert| alert["kind"] == kind);
        alerts
            .map(|alert| {
                format!("{} {}", alert["state"].as_str().unwrap(), alert["subject"].as_str().unwrap())
            })
            .collect()
    }
}

fn timeline(fleet: &Fleet, arguments: &[&str]) -> Vec<String> {
    let events = fleet.mcp(&[&["events", "--json"], arguments].concat()).json();
    events.as_array().unwrap().iter().map(|event| event["text"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_timeline_says_who_did_what_and_is_followed_across_a_restart_of_the_master() {
    let mut fleet = Fleet::of_processes();
    let follower = fleet.mcp_in_background(&["events", "-f", "app"]);
    let crasher = fleet.component("web", "until rm crash 2>/dev/null; do sleep 0.05; done; exit 5");
    fleet.deploy("app", &crasher);
    fs::write(fleet.dir().join("hub/data/app/crash"), "").unwrap();
    until_eq(|| timeline(&fleet, &["app"]).len(), 3);
    fleet.kill("master");
    fleet.up();
    fleet.define("app", &fleet.component("web", "exit 1"));
    fleet.mcp(&["deploy", "app"]).fails_with("status 1");

    let wanted = [
        "deployed app on hub by ada",
        "app/web on hub is restarting: exited with status 5; pausing 1s",
        "app/web on hub was restarted",
        "deploy failed: app (cmd) on hub by ada: web exited with status 1 as soon as it started",
    ];
    assert_eq!(timeline(&fleet, &["app"]), wanted);
    assert_eq!(timeline(&fleet, &["--tail", "1"]), wanted[3..]);
    assert!(timeline(&fleet, &[]).contains(&"edge joined, with the role edge".into()));
    until_eq(
        || {
            follower
                .stdout()
                .lines()
                .map(|line| line.rsplit("  ").next().unwrap().to_owned())
                .collect::<Vec<_>>()
        },
        wanted,
    );
}

#[test]
fn a_crash_loop_alerts_and_its_text_reaches_the_command_as_data() {
    let mut fleet = Fleet::of_processes();
    let alerts = record_alerts(&mut fleet, "");
    // Its name will be in the alert, since it deletes itself and then can't be started again.
    let program = fleet.home().join("$(>pwned);`>pwned`");
    fs::copy("/bin/sh", &program).unwrap();
    let script = "until [ -e crash ]; do sleep 0.05; done; exit 1";
    fleet.deploy(
        "app",
        &format!("[[components]]\nname = 'web'\nruntime = 'process'\ncmd = [{program:?}, '-c', '{script}']"),
    );
    fs::remove_file(&program).unwrap();
    fs::write(fleet.dir().join("hub/data/app/crash"), "").unwrap();

    until_eq(|| alerts("crash-loop"), ["firing app/web"]);
    until(
        || fs::read_to_string(fleet.home().join("alerts.text")).unwrap_or_default(),
        |text| text.contains("$(>pwned);`>pwned`"),
    );
    assert!(!fleet.dir().join("master/pwned").exists());
    fleet.mcp(&["stop", "app"]).ok();
    until_eq(|| alerts("crash-loop"), ["firing app/web", "resolved app/web"]);
}

#[tokio::test]
async fn a_full_disk_drift_a_dead_proxy_and_a_lost_node_each_alert() {
    let mut fleet = Fleet::of_processes();
    let alerts = record_alerts(&mut fleet, "disk_percent = 0");
    until_eq(|| alerts("disk").len(), 3);

    fleet.deploy("app", &fleet.component("web", IDLE));
    let stop = v1::StopServiceRequest { name: "app".into(), ..Default::default() };
    McpAgentServiceClient::new(fleet.dial("hub", "token").await).stop_service(stop).await.unwrap();
    until_eq(|| alerts("drift"), ["firing app"]);
    fleet.mcp(&["deploy", "app"]).ok();
    until_eq(|| alerts("drift"), ["firing app", "resolved app"]);

    fleet.deploy("shop", &(web("shop") + INTERNAL));
    fleet.kill("worker/proxy");
    until_eq(|| alerts("node-degraded"), ["firing worker"]);
    fleet.kill("worker/agent");
    until_eq(|| alerts("node-down"), ["firing worker"]);
    fleet.up();
    until_eq(|| alerts("node-down"), ["firing worker", "resolved worker"]);
    until(|| timeline(&fleet, &[]), |events| events.contains(&"worker is healthy again".into()));
}

/// The head and the body of the next request, which is answered with `status`.
fn receive(server: &TcpListener, status: u16) -> (String, String) {
    let (stream, _) = until(|| server.accept(), Result::is_ok).unwrap();
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> =
        reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head
        .iter()
        .find_map(|line| line.strip_prefix("content-length: "))
        .map_or(0, |it| it.parse().unwrap());
    let mut body = String::new();
    reader.take(length).read_to_string(&mut body).unwrap();
    write!(&stream, "HTTP/1.1 {status} -\r\ncontent-length: 0\r\n\r\n").unwrap();
    (head.join("\n"), body)
}

#[test]
fn a_webhook_is_tried_again_and_the_ping_goes_on_while_the_master_lives() {
    let mut fleet = Fleet::of_processes();
    let [hook, ping] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let url = |server: &TcpListener| {
        server.set_nonblocking(true).unwrap();
        format!("http://{}/in", server.local_addr().unwrap())
    };
    let keys = format!(
        "\n[alerts]\ndisk_percent = 0\nwebhook = '{}'\nping_url = '{}'\nping_interval = '1s'",
        url(&hook),
        url(&ping)
    );
    reconfigure(&mut fleet, "master", |config| config + &keys);

    let (refused, taken) = (receive(&hook, 500), receive(&hook, 200));
    assert!(refused == taken && taken.0.starts_with("POST /in HTTP/1.1"), "{taken:?}");
    let alert: Value = serde_json::from_str(&taken.1).unwrap();
    assert_eq!([&alert["state"], &alert["kind"]], ["firing", "disk"]);
    for _twice in 0..2 {
        assert!(receive(&ping, 200).0.starts_with("GET /in HTTP/1.1"));
    }
}

/// Has the master page a server that the test answers for.
fn page_a_server(fleet: &mut Fleet, userinfo: &str, more_keys: &str) -> TcpListener {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let keys =
        format!("\n[alerts]\nwebhook = 'http://{userinfo}{}/in'\n{more_keys}", server.local_addr().unwrap());
    reconfigure(fleet, "master", |config| config + &keys);
    server
}

fn next_page(server: &TcpListener, status: u16) -> String {
    let page: Value = serde_json::from_str(&receive(server, status).1).unwrap();
    ["state", "kind", "subject"].map(|key| page[key].as_str().unwrap()).join(" ")
}

/// Pages arrive in order, so if a test page is the next, no other was waiting.
fn assert_nothing_more(fleet: &Fleet, server: &TcpListener) {
    let test = fleet.mcp_in_background(&["alerts", "test"]);
    assert!(next_page(server, 200).starts_with("firing test"));
    assert_eq!(test.finish().ok(), "webhook: ok\n");
}

#[test]
fn a_test_page_has_the_urls_credentials_and_says_whether_it_arrived() {
    let mut fleet = Fleet::of_processes();
    fleet.mcp(&["alerts", "test"]).fails_with("[alerts]");
    let server = page_a_server(&mut fleet, "ops:p%40ss@", "format = 'slack'");
    let test = fleet.mcp_in_background(&["alerts", "test"]);
    let (head, body) = receive(&server, 403);
    assert!(head.contains("authorization: Basic b3BzOnBAc3M=") && head.contains("user-agent: "), "{head}");
    assert!(
        serde_json::from_str::<Value>(&body).unwrap()["text"].as_str().unwrap().contains("test"),
        "{body}"
    );
    assert!(test.finish().fails_with("would not arrive").stdout.contains("403 Forbidden"));
}

#[test]
fn a_page_outlives_the_master_and_a_silence_holds_it_back() {
    let mut fleet = Fleet::of_processes();
    let server = page_a_server(&mut fleet, "", "");
    for service in ["app", "quiet"] {
        fleet.deploy(service, &fleet.component("web", IDLE));
    }
    fleet.mcp(&["alerts", "silence", "quite"]).fails_with("did you mean \"quiet\"?");
    fleet.mcp(&["alerts", "silence", "quiet", "--for", "2h"]).ok();
    fleet.mcp(&["--direct", "stop", "quiet"]).ok();
    let listed =
        until(|| fleet.mcp(&["alerts", "--json"]).json()[0].clone(), |alert| alert["subject"] == "quiet");
    assert!(
        listed["kind"] == "drift" && listed["since"].is_string() && listed["silenced_until"].is_string(),
        "{listed}"
    );

    fleet.mcp(&["--direct", "stop", "app"]).ok();
    assert_eq!(next_page(&server, 503), "firing drift app");
    until(|| timeline(&fleet, &[]).concat(), |events| events.contains("503"));
    fleet.kill("master");
    while server.accept().is_ok() {}
    fleet.up();
    assert_eq!(next_page(&server, 200), "firing drift app");
    assert_nothing_more(&fleet, &server);
    fleet.mcp(&["alerts", "silence", "quiet", "--end"]).ok();
    assert_eq!(next_page(&server, 200), "firing drift quiet");
    fleet.mcp(&["deploy", "app"]).ok();
    assert_eq!(next_page(&server, 200), "resolved drift app");
}

#[test]
fn one_agent_pages_once_when_the_master_is_silent() {
    let mut fleet = Fleet::of_processes();
    let server = page_a_server(&mut fleet, "", "master_down_after = '2s'");
    // Each agent is given its orders with the answer to a heartbeat.
    let beats = || {
        fleet
            .mcp(&["node", "list", "--json"])
            .json()
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["last_heartbeat"].clone())
            .collect()
    };
    for _twice in 0..2 {
        let before: Vec<Value> = beats();
        until(beats, |now: &Vec<Value>| now.iter().zip(&before).all(|(now, before)| now != before));
    }
    fleet.kill("master");
    assert_eq!(next_page(&server, 500), "firing master-down master");
    assert_eq!(next_page(&server, 200), "firing master-down master");
    fleet.up();
    assert_eq!(next_page(&server, 200), "resolved master-down master");
    assert_nothing_more(&fleet, &server);
}
