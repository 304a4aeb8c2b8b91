//! Each hop is broken in turn, and `mcp why` names it.

use std::{fs, process::Command};

use mcp_testkit::{Engine, Fleet, on_each_engine, run, until};
use serde_json::Value;

use crate::{
    IDLE,
    visitor::{Authority, INTERNAL, NameServer, ip, public, reconfigure, web},
};

/// Lets a deploy succeed although nothing answers on its port.
const UNCHECKED: &str = "[components.health]\nexec = ['true']\n";
const SHOP: &str = "shop.example.test";

/// Waits until this is the first broken hop, and returns what is said of it.
#[track_caller]
fn names(fleet: &Fleet, hop: &str) -> String {
    let verdict = format!("First broken hop: {hop}: ");
    let why = until(|| fleet.mcp(&["why", "shop"]), |why| why.stdout.contains(&verdict));
    assert_eq!(why.code, Some(1));
    why.stdout.split_once(&verdict).unwrap().1.to_owned()
}

#[track_caller]
fn is_whole(fleet: &Fleet) -> Value {
    until(|| fleet.mcp(&["why", "shop", "--json"]), |why| why.code == Some(0)).json()
}

fn published() -> Fleet {
    let fleet = Fleet::of_processes();
    fleet.deploy("shop", &format!("node = 'worker'\n{}{}", web("shop"), public(SHOP)));
    is_whole(&fleet);
    fleet
}

#[test]
fn a_whole_path_has_seven_hops_and_a_name_that_leads_elsewhere_breaks_the_first() {
    let (dns, mut fleet) = (NameServer::start(), published());
    dns.serve(&mut fleet);
    assert!(names(&fleet, "public DNS").contains("resolves nowhere"));
    dns.point(SHOP, &[ip(&fleet, "worker")]);
    assert!(names(&fleet, "public DNS").contains(&format!("point it at edge ({})", ip(&fleet, "edge"))));

    dns.point(SHOP, &[ip(&fleet, "edge")]);
    let whole = is_whole(&fleet);
    assert_eq!(whole["paths"][0]["title"], "https://shop.example.test:4443/ to shop/web");
    let hops = whole["paths"][0]["hops"].as_array().unwrap().iter();
    let hops: Vec<_> = hops
        .map(|hop| format!("{}: {}", hop["name"].as_str().unwrap(), hop["result"].as_str().unwrap()))
        .collect();
    let wanted = "public DNS: ok, edge certificate: warning, edge proxy: ok, overlay: ok, worker proxy: ok, \
                  container port: ok, container state: ok";
    assert_eq!(hops.join(", "), wanted);
}

#[test]
fn an_expired_certificate_is_named() {
    let mut fleet = published();
    let (authority, folder) = (Authority::new(&fleet.home().join("ca.pem")), fleet.home().join("certs"));
    authority.issue(&folder, SHOP, 2020);
    fleet.kill("edge/proxy");
    fs::remove_file(fleet.dir().join("edge/state/proxy-table.bin")).unwrap();
    reconfigure(&mut fleet, "edge/agent", |config| format!("{config}cert_dir = {folder:?}\n"));
    assert!(names(&fleet, "edge certificate").contains("expired"));

    authority.issue(&folder, SHOP, 2999);
    is_whole(&fleet);
}

#[test]
fn a_dead_proxy_is_named_on_either_node_and_a_dead_edge_agent_breaks_nothing() {
    let mut fleet = published();
    for (node, hop) in [("edge", "edge proxy"), ("worker", "worker proxy")] {
        fleet.kill(&format!("{node}/proxy"));
        assert!(names(&fleet, hop).contains(&format!("start mcp-proxy on {node}")));
        fleet.up();
        is_whole(&fleet);
    }
    fleet.kill("edge/agent");
    until(|| is_whole(&fleet).to_string(), |why| why.contains("takes connections, but"));
    fleet.kill("edge/proxy");
    names(&fleet, "edge proxy");
}

#[test]
fn a_worker_outside_the_overlay_is_named() {
    let mut fleet = published();
    reconfigure(&mut fleet, "edge/agent", |config| config.replace("overlay_networks", "# overlay_networks"));
    assert!(names(&fleet, "overlay").contains("outside [edge] overlay_networks (100.64.0.0/10"));
}

#[test]
#[ignore = "needs root, podman and iptables"]
fn a_firewall_between_the_nodes_is_named() {
    let _own_network = Engine::podman();
    let fleet = published();
    let rule = ["OUTPUT", "-p", "tcp", "-d", ip(&fleet, "worker"), "--dport", "8443", "-j", "DROP"];
    run(Command::new("iptables").arg("-A").args(rule)).ok();
    assert!(names(&fleet, "overlay").contains("firewalls"));
    run(Command::new("iptables").arg("-D").args(rule)).ok();
    is_whole(&fleet);
}

#[test]
fn a_component_that_is_stopped_or_does_not_listen_is_named() {
    let fleet = published();
    fleet.mcp(&["stop", "shop"]).ok();
    assert!(names(&fleet, "container state").contains("mcp start shop/web"));

    fleet.deploy("shop", &(fleet.component("web", IDLE) + &public(SHOP) + UNCHECKED));
    assert!(names(&fleet, "container port").contains("does not answer on $PORT"));

    fleet.deploy("shop", &(web("shop") + &INTERNAL.replace("l7", "l4")));
    assert!(names(&fleet, "container port").contains("set mode = \"l7\""));
}

on_each_engine!(a_container_that_listens_on_another_port_is_named);
fn a_container_that_listens_on_another_port_is_named(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let httpd = fleet.component("web", &format!("httpd -p 80 -h /www; {IDLE}")) + &public(SHOP);
    fleet.deploy("shop", &(httpd.clone() + UNCHECKED));
    assert!(names(&fleet, "container port").contains("set `container_port`"));
    fleet.deploy("shop", &(httpd + "container_port = 80"));
    is_whole(&fleet);
}
