//! Requests are counted, listed and alerted on, and judge a deploy.

use mcp_testkit::{Engine, Fleet, Ran, until, until_eq};
use serde_json::Value;

use crate::{
    alerts::record_alerts,
    visitor::{curl, edge, public, visit, web},
};

const SHOP: &str = "shop.example.test";
const STAY: &str = "exec sleep 600";

fn cart(fleet: &Fleet) -> Ran {
    curl(fleet, edge(fleet), SHOP, &["--request-target", "/cgi-bin/cart"])
}

fn top(fleet: &Fleet, options: &[&str]) -> Value {
    fleet.mcp(&[&["top", "shop", "--json"], options].concat()).json()[0].take()
}

fn requests_in(history: &Value) -> f64 {
    let count = |sample: &Value| {
        sample["requests_per_second"].as_f64().unwrap() * sample["seconds"].as_f64().unwrap()
    };
    history["samples"].as_array().unwrap().iter().map(count).sum::<f64>().round()
}

#[test]
#[ignore = "needs curl"]
fn a_request_through_two_proxies_counts_once_and_the_count_outlasts_the_agent() {
    let mut fleet = Fleet::of_processes();
    fleet.deploy("shop", &format!("node = 'worker'\n{}{}", web("hello"), public(SHOP)));
    for _ in 0..7 {
        assert_eq!(visit(&fleet, SHOP), "hello");
    }
    let listed = || fleet.mcp(&["requests", "shop", "--json"]).ok();
    let request: Value =
        serde_json::from_str(until(listed, |it| it.lines().count() == 7).lines().next().unwrap()).unwrap();
    assert_eq!([&request["method"], &request["host"], &request["path"]], ["GET", SHOP, "/"]);
    assert_eq!(request["status"], 200);
    assert_eq!(fleet.mcp(&["requests", "shop", "--errors"]).ok(), "");
    until(|| top(&fleet, &[]), |now| now["error_share"] == 0.0 && now["memory_bytes"].as_u64() > Some(0));
    until_eq(|| requests_in(&top(&fleet, &["--since", "10m"])), 7.0);

    fleet.kill("edge/agent");
    fleet.up();
    assert_eq!(visit(&fleet, SHOP), "hello");
    until_eq(|| requests_in(&top(&fleet, &["--since", "10m"])), 8.0);
}

#[test]
#[ignore = "needs curl"]
fn what_a_stopped_service_refused_raises_no_alert_when_it_starts() {
    let fleet = Fleet::of_processes();
    fleet.deploy("shop", &(web("hello") + &public(SHOP)));
    fleet.mcp(&["stop", "shop"]).ok();
    (0..25).for_each(|_| assert!(visit(&fleet, SHOP).contains("503")));
    until(|| top(&fleet, &[]), |now| now["error_share"] == 1.0);
    fleet.mcp(&["start", "shop"]).ok();
    assert_eq!(visit(&fleet, SHOP), "hello");
    until(|| top(&fleet, &[]), |now| now["error_share"].as_f64() < Some(1.0));
    assert!(!fleet.mcp(&["ps"]).ok().contains("requests fail"));
}

#[test]
#[ignore = "needs podman and root"]
fn errors_alert_with_their_revision_but_a_handful_do_not() {
    let podman = Engine::podman();
    let mut fleet = Fleet::on(&podman);
    let alerts = record_alerts(&mut fleet, "");
    fleet.deploy("shop", &fleet.shop("good", 200, STAY, ""));
    fleet.deploy("shop", &fleet.shop("bad", 500, STAY, ""));
    for _ in 0..3 {
        assert!(cart(&fleet).stderr.contains("500"));
    }
    until(|| top(&fleet, &[]), |now| now["error_share"] == 1.0);
    assert!(!fleet.mcp(&["ps"]).ok().contains("requests fail") && alerts("error-rate").is_empty());

    let _shoppers = fleet.shoppers();
    until_eq(|| alerts("error-rate"), ["firing shop"]);
    assert!(std::fs::read_to_string(fleet.home().join("alerts.text")).unwrap().contains("since revision 2"));
    until(|| fleet.mcp(&["ps"]).ok(), |listed| listed.contains("requests fail"));
    assert!(
        fleet.mcp(&["requests", "shop", "--errors"]).ok().contains("GET shop.example.test/cgi-bin/cart\n")
    );
    fleet.mcp(&["rollback", "shop"]).ok();
    until_eq(|| alerts("error-rate"), ["firing shop", "resolved shop"]);
}

#[test]
#[ignore = "needs podman and root"]
fn verify_puts_back_a_bad_version_each_time_and_keeps_a_good_one_and_one_with_no_traffic() {
    let podman = Engine::podman();
    let fleet = Fleet::on(&podman);
    let deploy = |version, status, beside, length| {
        fleet.define("shop", &format!("verify = '{length}'\n{}", fleet.shop(version, status, beside, "")));
        fleet.mcp(&["deploy", "shop"])
    };
    let served = || cart(&fleet).stdout;
    deploy("first", 200, STAY, "1h").ok();
    assert!(deploy("unvisited", 200, STAY, "2s").ok().contains("no request to be judged by"));
    deploy("dying", 200, "sleep 6; exit 3", "40s").fails_with("it went down while it was being verified");

    let _shoppers = fleet.shoppers();
    for _ in 0..2 {
        deploy("bad", 500, STAY, "40s").fails_with("clearly worse");
        assert_eq!(served(), "unvisited");
    }
    assert!(deploy("better", 200, STAY, "3s").ok().contains("0% of "));
    assert_eq!(served(), "better");
}
