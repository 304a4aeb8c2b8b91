//! Three hosts on an overlay, each in its own network namespace with its own podman.

use std::{process::Command, time::Instant};

use mcp_testkit::{Hosts, IMAGE, run, until, until_eq};

use crate::{
    IDLE,
    visitor::{INTERNAL, curl_trusting, public},
};

const SHOP: &str = "shop.example.test";

pub fn container(image: &str, script: &str) -> String {
    format!(
        "[[components]]\nname = 'web'\nimage = '{image}'\nstop_timeout = '1s'\ncmd = ['sh', '-c', {script:?}]\n"
    )
}

fn httpd(node: &str, route: &str) -> String {
    format!(
        "node = '{node}'\n{}{route}container_port = 80",
        container(IMAGE, &format!("httpd -p 80 -h /www; {IDLE}"))
    )
}

fn visit(hosts: &Hosts) -> String {
    curl_trusting(&hosts.home.path().join("mcp/mcp.ca.pem"), "100.64.0.3:443", SHOP, &[]).stdout
}

#[test]
#[ignore = "needs root, podman, nftables and curl"]
fn a_fleet_that_was_joined_by_invites_serves_the_public_and_its_own_containers() {
    let hosts = Hosts::start();
    hosts.all["oak"].podman.import_with("localhost/curl:v1", "", &["/usr/bin/curl"]);
    hosts.define("shop", &httpd("elm", &public(SHOP)));
    hosts.define("stock", &httpd("elm", INTERNAL));
    hosts.define("client", &format!("tier = 'core'\n{}", container("localhost/curl:v1", IDLE)));
    for service in ["shop", "stock", "client"] {
        hosts.mcp(&["deploy", service]).ok();
    }
    assert_eq!(visit(&hosts), "page of v1");
    assert_eq!(hosts.node("gate")["address"], "100.64.0.3:9444");
    assert!(hosts.mcp(&["why", "shop"]).ok().contains("gate reaches 100.64.0.2:8443"));

    let fetch = [
        "exec",
        "client",
        "--",
        "/usr/bin/curl",
        "-sS",
        "--cacert",
        "/run/mcp/ca.pem",
        "https://stock.svc.mcp.internal:8443/",
    ];
    assert_eq!(hosts.mcp(&fetch).ok(), "page of v1");

    let port = hosts.mcp(&["route", "list", "-n", "elm", "--json"]).json()[0]["backends"][0]
        .as_str()
        .unwrap()
        .replace("127.0.0.1", "100.64.0.2");
    assert_ne!(
        run(Command::new("curl").args(["--noproxy", "*", "-m", "2", &port])).code,
        Some(0),
        "a routed port is for its own node alone"
    );
}

#[test]
#[ignore = "needs root, podman, nftables and curl"]
fn a_lost_node_is_seen_and_comes_back_and_a_blocked_address_gives_way_to_the_fallback() {
    let mut hosts = Hosts::start();
    hosts.define("shop", &httpd("elm", &public(SHOP)));
    hosts.mcp(&["deploy", "shop"]).ok();
    let (running, elm) = (hosts.all["elm"].podman.containers("shop"), hosts.all["elm"].addresses.clone());
    // These are promises of the product, with room to spare, and not measurements of its speed.
    let is_unhealthy_within = |hosts: &Hosts, began: Instant, seconds| {
        until_eq(|| hosts.node("elm")["status"].clone(), "unhealthy");
        println!("unhealthy after {:?}", began.elapsed());
        assert!(began.elapsed().as_secs() < seconds, "{:?}", began.elapsed());
    };

    hosts.host("elm").kill("mcp-agent");
    is_unhealthy_within(&hosts, Instant::now(), 2);
    assert_eq!(visit(&hosts), "page of v1");
    hosts.host("elm").start("mcp-agent");
    hosts.until_healthy();

    hosts.cut(&elm);
    is_unhealthy_within(&hosts, Instant::now(), 25);
    let listed = hosts.mcp(&["ps"]);
    assert!(
        listed.stdout.contains("unreachable") && elm.iter().all(|address| listed.stderr.contains(address)),
        "{listed:?}"
    );
    hosts.heal();
    hosts.until_healthy();
    assert_eq!(hosts.all["elm"].podman.containers("shop"), running);

    hosts.cut(&[elm[0].clone(), hosts.all["oak"].addresses[0].clone()]);
    until_eq(|| hosts.node("elm")["address"].clone(), "100.65.0.2:9444");
    hosts.define("late", &format!("node = 'elm'\n{}", container(IMAGE, IDLE)));
    hosts.mcp(&["deploy", "late"]).ok();
    assert_eq!(hosts.all["elm"].podman.inspect("late", "web")["State"]["Running"], true);
    assert!(hosts.mcp(&["ps"]).stderr.contains("its fallback address, 100.65.0.1:9555"));
    let beat = hosts.node("elm")["last_heartbeat"].clone();
    until(|| hosts.node("elm"), |node| node["last_heartbeat"] != beat);
}
