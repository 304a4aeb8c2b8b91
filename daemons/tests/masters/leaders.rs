//! The leader's machine is lost in the middle of an operation, while a service has visitors.

use std::{
    thread,
    time::{Duration, Instant},
};

use mcp_testkit::{Background, Hosts, IMAGE, MasterHost, Signal, is_alive, until};
use rusqlite::{Connection, OptionalExtension};

use super::until_leader;
use crate::{
    IDLE,
    hosts::container,
    load::{Load, serving, site},
};

#[derive(Debug, Clone, Copy)]
enum Fault {
    Kill,
    Freeze,
    Cut,
}

fn leader(hosts: &Hosts) -> usize {
    let name = until_leader(|arguments| hosts.mcp(arguments), 3);
    hosts.masters.iter().position(|it| it.name == name).unwrap()
}

/// An old etcd that wakes may revoke every lease, so the lead can change again before all three are back.
fn heal(hosts: &mut Hosts) {
    hosts.heal();
    leader(hosts);
}

fn strike(hosts: &mut Hosts, master: usize, fault: Fault) {
    match fault {
        Fault::Kill => hosts.masters[master].kill(),
        Fault::Freeze => hosts.masters[master].signal(Signal::STOP),
        Fault::Cut => hosts.cut(&[hosts.masters[master].ip.clone()]),
    }
}

/// False if the client has ended before the master stored that step.
fn until_step(master: &MasterHost, client: &Background, step: usize) -> bool {
    let (database, mut seen) =
        (Connection::open(master.dir.join("master.db")).unwrap(), Vec::<Vec<u8>>::new());
    let query = "SELECT progress FROM operations WHERE running AND service = 'site'";
    while is_alive(client.pid()) {
        let progress = database.query_row(query, [], |row| row.get(0)).optional().unwrap();
        seen.extend(progress.filter(|it| seen.last() != Some(it)));
        if seen.len() > step {
            return true;
        }
        thread::sleep(Duration::from_millis(1));
    }
    false
}

/// Runs `begin` once for each stored step and, with `$MCP_EVERY_FAULT`, each fault. Otherwise the faults take turns.
fn at_each_step(
    hosts: &mut Hosts,
    begin: impl Fn(&Hosts, usize) -> Background,
    check: impl Fn(&Hosts, usize),
) -> usize {
    let (faults, each) = (
        [Fault::Kill, Fault::Freeze, Fault::Cut],
        if std::env::var_os("MCP_EVERY_FAULT").is_some() { 3 } else { 1 },
    );
    let count = |hosts: &Hosts| {
        let records = hosts.mcp(&["audit", "site", "--json"]).json();
        records.as_array().unwrap().len()
    };
    for round in 0.. {
        let (step, fault, leader, before) = (round / each, faults[round % 3], leader(hosts), count(hosts));
        let client = begin(hosts, round);
        let is_under_way = until_step(&hosts.masters[leader], &client, step);
        if is_under_way {
            strike(hosts, leader, fault);
            let struck = Instant::now();
            until(
                || hosts.mcp(&["node", "label", "elm", &format!("round={round}")]),
                |ran| ran.code == Some(0),
            );
            println!("{fault:?} at step {step}: a change was accepted after {:.1?}", struck.elapsed());
        }
        let ended = client.finish().json();
        assert_eq!([&ended["outcome"], &ended["effect"]], ["ok", "applied"], "{ended:#}");
        heal(hosts);
        assert_eq!(count(hosts), before + 1, "it was not made exactly once");
        check(hosts, round);
        if !is_under_way {
            return step;
        }
    }
    unreachable!()
}

fn visitors(hosts: &Hosts) -> Load {
    Load::start(&hosts.home.path().join("mcp/mcp.ca.pem"), &format!("{}:443", hosts.all["gate"].addresses[0]))
}

#[test]
#[ignore = "needs root, podman, nftables and etcd"]
fn a_deploy_outlives_its_leader_at_each_step_and_fails_no_request() {
    let mut hosts = Hosts::with_three_masters();
    let deploy = |hosts: &Hosts, version: &str| {
        hosts.define("site", &site(IMAGE, version, &serving()));
        Background::start(&mut hosts.command(&["deploy", "site", "--json"]))
    };
    deploy(&hosts, "first").finish().ok();
    let load = visitors(&hosts);
    let steps = at_each_step(
        &mut hosts,
        |hosts, round| deploy(hosts, &format!("v{round}")),
        |_, round| load.expect(&format!("v{round}")),
    );
    let failures = load.failures();
    assert!(steps >= 2 && failures.is_empty(), "{steps} {failures:#?}");
}

#[test]
#[ignore = "needs root, podman, nftables and etcd"]
fn a_move_outlives_its_leader_at_each_step_with_its_data_and_fails_no_request() {
    let mut hosts = Hosts::with_three_masters();
    let script = format!("echo start >>/data/starts; {}", serving());
    let definition =
        site(IMAGE, "v1", &script).replace("name = 'web'\n", "name = 'web'\nvolumes = ['data:/data']\n");
    hosts.define("site", &definition);
    hosts.mcp(&["deploy", "site"]).ok();
    let home = |hosts: &Hosts| hosts.mcp(&["ps", "--json"]).json()[0]["node"].as_str().unwrap().to_owned();
    let nodes = if home(&hosts) == "elm" { ["oak", "elm"] } else { ["elm", "oak"] };
    let load = visitors(&hosts);
    let migrate = |hosts: &Hosts, round: usize| {
        Background::start(&mut hosts.command(&["migrate", "site", "--to", nodes[round % 2], "--json"]))
    };
    let steps = at_each_step(&mut hosts, migrate, |hosts, round| {
        assert_eq!(home(hosts), nodes[round % 2]);
        assert_eq!(
            nodes.map(|node| hosts.all[node].podman.containers("site").len()).iter().sum::<usize>(),
            1
        );
        assert_eq!(hosts.mcp(&["exec", "site", "--", "cat", "/data/starts"]).ok().lines().count(), round + 2);
    });
    let failures = load.failures();
    assert!(steps >= 4 && failures.is_empty(), "{steps} {failures:#?}");
}

#[test]
#[ignore = "needs root, podman, nftables and etcd"]
fn a_leader_that_wakes_changes_nothing_and_a_minority_says_why_it_refuses() {
    let mut hosts = Hosts::with_three_masters();
    let define = |hosts: &Hosts, version: &str| {
        hosts.define("app", &format!("{}env = ['V={version}']", container(IMAGE, IDLE)))
    };
    let only_at = |hosts: &Hosts, master: usize, arguments: &[&str]| {
        let file = hosts.home.path().join("mcp/one.toml");
        let config = format!(
            "master = {{ address = '{}:9555', ca_cert = 'mcp.ca.pem' }}\nauth.token_path = 'mcp.token'",
            hosts.masters[master].ip
        );
        std::fs::write(&file, config).unwrap();
        let mut command = hosts.command(arguments);
        // With no memory of the others.
        Background::start(command.env("MCP_CONFIG", file).env("XDG_STATE_HOME", "/dev/null"))
    };
    define(&hosts, "old");
    hosts.mcp(&["deploy", "app"]).ok();

    // It is frozen with an order decided and stored, which its node has yet to take.
    let (old, node) =
        (leader(&hosts), hosts.mcp(&["ps", "--json"]).json()[0]["node"].as_str().unwrap().to_owned());
    hosts.cut(&hosts.all[&*node].addresses);
    let stopping = only_at(&hosts, old, &["stop", "app"]);
    until(|| hosts.mcp(&["start", "app/none"]).stderr, |said| said.contains("busy"));
    strike(&mut hosts, old, Fault::Freeze);
    drop(stopping);
    hosts.mend_links();
    define(&hosts, "new");
    until(|| hosts.mcp(&["deploy", "app"]), |ran| ran.code == Some(0));
    let state = |hosts: &Hosts| {
        let started = hosts.mcp(&["ps", "--json"]).json()[0]["started_at"].clone();
        (started, hosts.mcp(&["audit", "--json"]).json())
    };
    let lapses = |hosts: &Hosts| hosts.masters[old].log().matches("neither leading nor following").count();
    let (before, lapses_before) = (state(&hosts), lapses(&hosts));
    heal(&mut hosts);
    assert!(lapses(&hosts) > lapses_before, "{}", hosts.masters[old].log());
    assert_eq!(state(&hosts), before);
    assert_eq!(hosts.mcp(&["exec", "app", "--", "sh", "-c", "echo $V"]).ok(), "new\n");

    // The operator can still reach the master that is cut off from the other two.
    let lonely = leader(&hosts);
    let others = Vec::from_iter(
        hosts.masters.iter().map(|it| it.ip.clone()).filter(|it| *it != hosts.masters[lonely].ip),
    );
    hosts.cut_between(&hosts.masters[lonely].ip, &others);
    assert_ne!(until_leader(|arguments| hosts.mcp(arguments), 2), hosts.masters[lonely].name);
    only_at(&hosts, lonely, &["stop", "app"])
        .finish()
        .fails_with("cut off from most of the masters, so there is no quorum");
    heal(&mut hosts);
    assert_eq!(only_at(&hosts, lonely, &["ps", "--json"]).finish().json()[0]["state"], "running");
}
