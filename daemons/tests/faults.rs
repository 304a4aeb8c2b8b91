//! Random operations while daemons are killed and links are cut. `$MCP_FAULT_SEED` and `$MCP_FAULT_ROUNDS`
//! make a longer run, or another.

use std::{collections::BTreeSet, time::Duration};

use mcp_testkit::{Background, Hosts, IMAGE, Signal, until};

use crate::{IDLE, hosts::container, masters::until_leader};

const SERVICES: [&str; 3] = ["a", "b", "c"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Absent,
    Present { version: u64, is_running: bool },
}

/// `None` if the operation would be refused.
fn after(verb: &str, round: u64, state: State) -> Option<State> {
    match (verb, state) {
        ("deploy", _) => Some(State::Present { version: round, is_running: true }),
        ("undeploy", _) => Some(State::Absent),
        (_, State::Present { version, .. }) => Some(State::Present { version, is_running: verb == "start" }),
        (_, State::Absent) => None,
    }
}

/// Every container of the service on any host, by podman's word.
fn containers(hosts: &Hosts, service: &str) -> Vec<State> {
    let mut found = Vec::new();
    for podman in hosts.all.values().map(|host| &host.podman) {
        for id in podman.containers(service) {
            let said = podman.run(&["inspect", "--format", "{{.State.Running}} {{.Config.Env}}", &id]).stdout;
            let version =
                said.split([' ', '[', ']']).find_map(|word| word.strip_prefix("VERSION=")?.parse().ok());
            found.extend(
                version.map(|version| State::Present { version, is_running: said.starts_with("true") }),
            );
        }
    }
    found
}

/// Waits until the hosts and the master agree on one of the `possible` states, with no operation under way,
/// and returns those that it may be.
fn settle(hosts: &Hosts, service: &str, possible: &BTreeSet<State>) -> BTreeSet<State> {
    let look = || {
        let rows = hosts.mcp(&["ps", "--json"]).json();
        let listed = rows
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["service"] == service)
            .map(|row| row["state"].to_string());
        // A busy service is refused as such before its component is looked for.
        let is_busy = hosts.mcp(&["start", &format!("{service}/none")]).stderr.contains("busy");
        (service, possible, containers(hosts, service), Vec::from_iter(listed), is_busy)
    };
    let agreeing = |found: &[State], listed: &[String]| {
        let agrees = |state: &&State| match (**state, found, listed) {
            (State::Absent, [], []) => true,
            (State::Present { is_running: true, .. }, [found], [listed]) => {
                found == *state && listed == "\"running\""
            }
            // A stopped service that was put back after a deploy gets its container when it is next started.
            (State::Present { is_running: false, .. }, [] | [_], [listed]) => {
                found.iter().all(|found| found == *state) && listed == "\"stopped\""
            }
            _ => false,
        };
        BTreeSet::from_iter(possible.iter().filter(agrees).copied())
    };
    let (_, _, found, listed, _) =
        until(look, |(_, _, found, listed, is_busy)| !is_busy && !agreeing(found, listed).is_empty());
    agreeing(&found, &listed)
}

#[test]
#[ignore = "needs root, podman and nftables"]
fn once_healed_what_runs_is_what_was_acknowledged() {
    try_faults(
        Hosts::start(),
        &["oak/mcp-master", "oak/mcp-agent", "elm/mcp-agent", "elm/mcp-proxy", "cut"],
        10,
    );
}

#[test]
#[ignore = "needs root, podman, nftables and etcd"]
fn the_same_holds_with_three_masters() {
    let faults =
        ["kill master", "kill etcd", "kill machine", "freeze machine", "cut machine", "elm/mcp-agent", "cut"];
    try_faults(Hosts::with_three_masters(), &faults, 5);
}

fn try_faults(mut hosts: Hosts, faults: &[&'static str], rounds: u64) {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (mut random, rounds) =
        (fastrand::Rng::with_seed(setting("MCP_FAULT_SEED", 1)), setting("MCP_FAULT_ROUNDS", rounds));
    let mut possible = SERVICES.map(|_| BTreeSet::from([State::Absent]));
    for round in 1..=rounds {
        // Mostly the leader.
        let victim = (!hosts.masters.is_empty()).then(|| {
            let (leader, any) = (until_leader(|it| hosts.mcp(it), 3), random.usize(..9));
            if any < 3 { any } else { hosts.masters.iter().position(|it| it.name == leader).unwrap() }
        });
        let operations = SERVICES.map(|service| {
            let verb = if round == 1 {
                "deploy"
            } else {
                random.choice(["deploy", "deploy", "stop", "start", "undeploy"]).unwrap()
            };
            hosts.define(service, &format!("{}env = ['VERSION={round}']", container(IMAGE, IDLE)));
            (verb, Background::start(&mut hosts.command(&[verb, service])))
        });
        // Not a wait for anything: it picks the phase of the operations that the fault falls in.
        std::thread::sleep(Duration::from_millis(random.u64(..1200)));
        let fault = *random.choice(faults).unwrap();
        match (fault, fault.split_once('/'), victim) {
            (_, Some((host, daemon)), _) => hosts.host(host).start(daemon),
            ("kill master", _, Some(master)) => hosts.masters[master].kill_master(),
            ("kill etcd", _, Some(master)) => hosts.masters[master].kill_etcd(),
            ("kill machine", _, Some(master)) => hosts.masters[master].kill(),
            ("freeze machine", _, Some(master)) => hosts.masters[master].signal(Signal::STOP),
            ("cut machine", _, Some(master)) => hosts.cut(&[hosts.masters[master].ip.clone()]),
            _ => hosts.cut(&hosts.all["elm"].addresses),
        }

        for ((verb, operation), possible) in operations.into_iter().zip(&mut possible) {
            let ran = operation.finish();
            println!(
                "round {round}, {fault}: {verb} exited with {:?} {}",
                ran.code,
                ran.stderr.lines().find(|it| it.starts_with("error")).unwrap_or("")
            );
            let done = Vec::from_iter(possible.iter().filter_map(|state| after(verb, round, *state)));
            // One that was acknowledged has happened. Any other may have, if its answer was lost or it was stored.
            if ran.code == Some(0) {
                possible.clear();
            }
            possible.extend(done);
        }
        hosts.heal();
        if round == rounds || random.bool() {
            hosts.until_healthy();
            for (service, possible) in SERVICES.iter().zip(&mut possible) {
                *possible = settle(&hosts, service, possible);
            }
        }
    }
}
