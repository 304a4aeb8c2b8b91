//! Each daemon's page for Prometheus.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use mcp_testkit::{Fleet, Signal, signal, until, until_eq};

use crate::{
    IDLE, secrets,
    visitor::{curl, edge, ip, public, visit, web},
};

fn ask(address: &str, request: &str) -> std::io::Result<String> {
    let (mut tcp, mut answer) = (TcpStream::connect(address)?, String::new());
    tcp.write_all(format!("{request} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes())?;
    tcp.read_to_string(&mut answer).map(|_| answer)
}

/// By name and labels.
fn scrape(address: &str) -> BTreeMap<String, f64> {
    let answer = until(|| ask(address, "GET /metrics"), Result::is_ok).unwrap();
    let (head, page) = answer.split_once("\r\n\r\n").unwrap();
    assert!(head.contains("200 OK") && head.contains("text/plain; version=0.0.4"), "{answer}");
    assert!(!page.contains("s3cret"), "{page}");
    let mut samples = BTreeMap::new();
    for (series, value) in
        page.lines().filter(|line| !line.starts_with('#')).flat_map(|it| it.rsplit_once(' '))
    {
        assert_eq!(
            samples.insert(series.to_owned(), value.parse().unwrap()),
            None,
            "{series} is there twice"
        );
    }
    samples
}

#[track_caller]
fn until_shown(address: &str, wanted: &[(&str, u32)]) {
    let shows = |page: &BTreeMap<_, _>, (series, value): &(&str, u32)| {
        page.get(&series.replace('\'', "\"")) == Some(&f64::from(*value))
    };
    let look = || {
        let page = scrape(address);
        (Vec::from_iter(wanted.iter().filter(|it| !shows(&page, it))), page)
    };
    until(look, |(missing, _)| missing.is_empty());
}

/// How far from now the one series that starts so lies.
fn days_until(address: &str, start: &str) -> i64 {
    let found = Vec::from_iter(scrape(address).into_iter().filter(|(series, _)| series.starts_with(start)));
    assert_eq!(found.len(), 1, "{start}: {found:?}");
    ((found[0].1 - jiff::Timestamp::now().as_second() as f64) / 86_400.0).round() as i64
}

#[test]
#[ignore = "needs curl"]
fn metrics_follow_the_fleet_and_its_traffic() {
    const SHOP: &str = "shop.example.test";
    let mut fleet = Fleet::of_processes();
    let [master, agent, proxy] = [("hub", 9556), ("worker", 9445), ("edge", 9446)]
        .map(|(node, port)| format!("{}:{port}", ip(&fleet, node)));
    for (daemon, file, address) in [
        ("master", "master/mcp-master.toml", &master),
        ("worker/agent", "worker/mcp-agent.toml", &agent),
        ("edge/proxy", "edge/mcp-proxy.toml", &proxy),
    ] {
        assert!(TcpStream::connect(address).is_err());
        fleet.edit(file, |config| format!("{config}\n[metrics]\nlisten = '{address}'\n"));
        fleet.kill(daemon);
    }
    // A port that is taken stops no daemon, and a client that says nothing holds up no other.
    let squatter = TcpListener::bind(&proxy).unwrap();
    fleet.up();
    drop(squatter);
    let _silent = TcpStream::connect(&master).unwrap();
    assert!(ask(&master, "POST /metrics").unwrap().contains("404 Not Found"));
    until_shown(&master, &[("mcp_master_operations_total{kind='deploy',outcome='failed'}", 0)]);

    secrets::set(&fleet, "key", "s3cret");
    fleet.deploy("shop", &format!("node = 'hub'\n{}{}", web("shop"), public(SHOP)));
    let script = format!("echo $$ >pid; {IDLE}");
    fleet.deploy("notes", &format!("node = 'worker'{}secrets.KEY = 'key'", fleet.component("main", &script)));
    fleet.define("broken", &fleet.component("main", "exit 3"));
    assert_eq!(fleet.mcp(&["deploy", "broken"]).code, Some(1));
    fleet.mcp(&["snapshot", "notes"]).ok();
    let pid = std::fs::read_to_string(fleet.dir().join("worker/data/notes/pid")).unwrap();
    signal(pid.trim().parse().unwrap(), Signal::TERM);
    until_shown(
        &agent,
        &[
            ("mcp_agent_component_state{service='notes',component='main',state='running'}", 1),
            ("mcp_agent_component_restarts_total{service='notes',component='main'}", 1),
            ("mcp_agent_runtime_up{runtime='process'}", 1),
            ("mcp_agent_runtime_up{runtime='container'}", 0),
        ],
    );
    until_shown(
        &master,
        &[
            ("mcp_master_nodes{state='healthy'}", 3),
            ("mcp_master_services{state='running'}", 2),
            ("mcp_master_components{state='running'}", 2),
            ("mcp_master_component_restarts_total{service='notes',component='main',node='worker'}", 1),
            ("mcp_master_operations_total{kind='deploy',outcome='ok'}", 2),
            ("mcp_master_operations_total{kind='deploy',outcome='failed'}", 1),
            ("mcp_master_operations_total{kind='snapshot',outcome='ok'}", 1),
            ("mcp_master_running_operations", 0),
        ],
    );
    assert_eq!(days_until(&master, "mcp_master_snapshot_timestamp_seconds{service=\"notes\""), 0);
    assert_eq!(days_until(&master, "mcp_master_certificate_expiry_timestamp_seconds{node=\"edge\""), 90);
    assert_eq!(days_until(&agent, "mcp_agent_tls_expiry_timestamp_seconds"), 90);
    assert_eq!(days_until(&proxy, "mcp_proxy_certificate_expiry_timestamp_seconds"), 90);
    fleet.kill("worker/agent");

    (0..3).for_each(|_| assert_eq!(visit(&fleet, SHOP), "shop"));
    curl(&fleet, edge(&fleet), SHOP, &["-H", "Host: s3cret.example.test"]);
    curl(&fleet, edge(&fleet), "s3cret.example.test", &[]);
    fleet.mcp(&["stop", "shop"]).ok();
    assert!(visit(&fleet, SHOP).contains("503"));
    let route = format!("listener='{}',hostname='{SHOP}',service='shop'", edge(&fleet));
    until_shown(
        &proxy,
        &[
            (&format!("mcp_proxy_requests_total{{{route},code='2xx'}}"), 3),
            (&format!("mcp_proxy_requests_total{{{route},code='4xx'}}"), 1),
            (&format!("mcp_proxy_requests_total{{{route},code='5xx'}}"), 1),
            (&format!("mcp_proxy_response_delay_seconds_bucket{{{route},le='+Inf'}}"), 5),
            (&format!("mcp_proxy_failures_total{{listener='{}',cause='unknown_name'}}", edge(&fleet)), 1),
            ("mcp_proxy_open_connections", 0),
        ],
    );
    let _visitor = TcpStream::connect(edge(&fleet)).unwrap();
    until_eq(|| scrape(&proxy)["mcp_proxy_open_connections"], 1.0);

    until_shown(
        &master,
        &[
            ("mcp_master_node_up{node='worker',role='worker'}", 0),
            ("mcp_master_services{state='unreachable'}", 1),
            ("mcp_master_services{state='stopped'}", 1),
            ("mcp_master_components{state='unreachable'}", 1),
            ("mcp_master_alert{kind='node-down',subject='worker'}", 1),
            ("mcp_master_operations_total{kind='deploy',outcome='ok'}", 2),
        ],
    );
}
