//! An outage, and the morning after it, on real podman.

use std::time::Duration;

use mcp_testkit::{Engine, Fleet, until};

use crate::driver::{ESCAPE, Operator, open};

const LIMIT: &str = "memory = '32MiB'";

#[test]
#[ignore = "needs podman and root"]
fn a_version_that_fails_its_users_is_seen_at_once_and_can_be_studied_after_its_rollback() {
    let podman = Engine::podman();
    let mut fleet = Fleet::on(&podman);
    fleet.deploy("shop", &fleet.shop("good", 200, "exec sleep 600", LIMIT));
    let _shoppers = fleet.shoppers();
    let mut console = open(&fleet);
    console.until_line(&["● shop", "running", "0%"]);

    let leak =
        "until [ -e /tmp/go ]; do sleep 0.1; done; rm /tmp/go; echo caching everything; exec tail /dev/zero";
    fleet.deploy("shop", &fleet.shop("bad", 500, leak, LIMIT));
    console.until_line_within(Duration::from_secs(30), &["✕ shop", "failing"]);
    console.until_line_within(Duration::from_secs(5), &["live", "alerts 1"]);
    console.press("H");
    console.until_line(&["500 GET /cgi-bin/cart", "ago"]);
    assert!(!console.text().contains("token="));
    console.press(ESCAPE);
    console.until_gone("Requests to");
    fleet.mcp(&["exec", "shop", "--", "touch", "/tmp/go"]);
    until(|| fleet.mcp(&["events", "shop"]).ok(), |events| events.contains("out of memory"));

    console.press("b");
    console.until_line(&["History of shop"]);
    console.confirm("\r", "Roll back shop");
    console.until_line(&["● shop", "running"]);
    drop(console);
    fleet.kill("hub/agent");
    fleet.up();

    let mut console = open(&fleet);
    console.press("5/memory\r");
    console.until_line(&["▶", "out of memory"]);
    console.press("\r");
    console.until_line(&["web caching everything"]);
    console.until_line(&["web bad answers 500"]);
    console.until_line(&["errors", "█", "%"]);
    console.until_line(&["memory", "32M/32M"]);
}
