//! `mcp logs`, on both runtimes.

use std::{fs, io::Write};

use mcp_testkit::{Engine, Fleet, on_each_engine, until, until_eq};

use crate::IDLE;

fn numbers(range: std::ops::RangeInclusive<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

/// The data folder of `app`, as its component sees it, and the keys that make it so.
fn data_folder(fleet: &Fleet) -> (&'static str, &'static str) {
    if fleet.summary["runtime"] == "engine" { ("/data", "volumes = ['.:/data']\n") } else { (".", "") }
}

fn a_crashing_components_last_lines_all_arrive(fleet: &Fleet) {
    let (data, keys) = data_folder(fleet);
    let script = format!("echo 0; until [ -e {data}/go ]; do sleep 0.05; done; seq 1 50000; exit 3");
    fleet.deploy("app", &(fleet.component("web", &script) + keys + "restart = 'no'"));
    let follower = fleet.mcp_in_background(&["logs", "-f", "app"]);
    until_eq(|| follower.stdout(), "0\n");

    fs::write(fleet.dir().join("hub/data/app/go"), "").unwrap();
    until(|| follower.stderr(), |markers| markers.contains("web exited with status 3"));
    let read = follower.stdout();
    let wrong = read.lines().zip(0..).filter(|(line, number)| *line != number.to_string());
    assert_eq!((read.lines().count(), Vec::from_iter(wrong.take(5))), (50_001, Vec::new()));
    assert_eq!(fleet.mcp(&["logs", "app", "-n", "3"]).ok(), numbers(49_998..=50_000));
}

fn following_goes_on_through_every_kind_of_restart_with_no_line_twice(fleet: &mut Fleet) {
    let (data, keys) = data_folder(fleet);
    // It counts on from where its predecessor stopped, and a stop never falls between its two writes.
    let script = format!(
        "exec 2>/dev/null; trap 'stop=1' TERM; n=$(cat {data}/n 2>/dev/null); \
         while [ -z $stop ]; do n=$((n+1)); echo $n > {data}/n; echo $n; sleep 0.03; done"
    );
    let counter = fleet.component("web", &script).replace("'1s'", "'30s'") + keys;
    fleet.deploy("app", &counter);
    let follower = fleet.mcp_in_background(&["logs", "-f", "app"]);
    let last_written = fleet.dir().join("hub/data/app/n");
    let catches_up = || {
        let written =
            until(|| fs::read_to_string(&last_written).unwrap().trim().parse::<usize>(), Result::is_ok)
                .unwrap();
        until(|| follower.stdout().lines().count(), |read| *read > written + 5);
    };
    catches_up();
    fleet.mcp(&["restart", "app"]).ok();
    catches_up();
    fleet.deploy("app", &(counter + "env = ['NEW=1']"));
    catches_up();
    for daemon in ["hub/agent", "master"] {
        fleet.kill(daemon);
        fleet.up();
        catches_up();
    }

    let read = follower.stdout();
    assert_eq!(read, numbers(1..=read.lines().count().try_into().unwrap()));
    for marker in ["web restarted", "web replaced", "hub does not answer", "the master answers again"] {
        assert!(follower.stderr().contains(marker), "{marker}: {}", follower.stderr());
    }
}

#[test]
fn a_crashing_process_loses_no_line() {
    a_crashing_components_last_lines_all_arrive(&Fleet::of_processes());
}

on_each_engine!(a_crashing_container_loses_no_line);
fn a_crashing_container_loses_no_line(engine: &mut Engine) {
    a_crashing_components_last_lines_all_arrive(&Fleet::on(engine));
}

#[test]
fn a_process_is_followed_through_restarts() {
    following_goes_on_through_every_kind_of_restart_with_no_line_twice(&mut Fleet::of_processes());
}

on_each_engine!(a_container_is_followed_through_restarts);
fn a_container_is_followed_through_restarts(engine: &mut Engine) {
    following_goes_on_through_every_kind_of_restart_with_no_line_twice(&mut Fleet::on(engine));
}

#[test]
fn following_goes_with_a_service_to_its_new_node() {
    let fleet = Fleet::of_processes();
    let on =
        |node| format!("node = '{node}'\n{}", fleet.component("web", &format!("echo on {node}; {IDLE}")));
    fleet.deploy("app", &on("hub"));
    let follower = fleet.mcp_in_background(&["logs", "-f", "app"]);
    until_eq(|| follower.stdout(), "on hub\nready\n");

    fleet.deploy("app", &on("worker"));
    until_eq(|| follower.stdout(), "on hub\nready\non worker\nready\n");
    assert!(follower.stderr().contains("--- moved from hub to worker"));
}

#[test]
fn copies_are_merged_by_time_and_followed_as_they_come_go_and_are_lost() {
    let mut fleet = Fleet::of_processes();
    let home = fleet.home().to_owned();
    // Each copy prints what is put in its node's file.
    let script = format!(
        "node=${{PWD%/data/app}}; exec tail -n +1 -s 0.05 -F {}/${{node##*/}}.said 2>/dev/null",
        home.display()
    );
    let app = fleet.component("web", &script);
    let say = |node: &str, text: &str| {
        let file = fs::OpenOptions::new().create(true).append(true).open(home.join(format!("{node}.said")));
        writeln!(file.unwrap(), "{text}").unwrap();
    };
    fleet.deploy("app", &app);
    let follower = fleet.mcp_in_background(&["logs", "-f", "app", "--json"]);
    let mut expected = Vec::new();
    let mut hears = |node: &str, text: &str, name: &str| {
        if !node.is_empty() {
            say(node, text);
        }
        expected.push(format!("{name} {text}"));
        let heard = |line: &str| {
            let line: serde_json::Value = serde_json::from_str(line).ok()?;
            Some(format!("{} {}", line["component"].as_str()?, line["text"].as_str()?))
        };
        until_eq(|| Vec::from_iter(follower.stdout().lines().filter_map(heard)), expected.clone());
    };
    hears("hub", "one", "web");
    fleet.deploy("app", &format!("replicas = 2{app}"));
    hears("worker", "two", "web@worker");
    fleet.kill("master");
    fleet.up();
    hears("hub", "three", "web@hub");
    hears("worker", "four", "web@worker");

    let logs = |fleet: &Fleet, options: &[&str]| fleet.mcp(&[&["logs", "app"], options].concat());
    let last_two = "web@hub    | three\nweb@worker | four\n";
    assert_eq!(logs(&fleet, &[]).ok(), format!("web@hub    | one\nweb@worker | two\n{last_two}"));
    assert_eq!(logs(&fleet, &["-n", "2"]).ok(), last_two);
    assert_eq!(logs(&fleet, &["--node", "worker"]).ok(), "two\nfour\n");
    assert_eq!(logs(&fleet, &["--direct", "--node", "hub"]).ok(), "one\nthree\n");
    logs(&fleet, &["--node", "edge"]).fails_with("app has no copy on edge; it is on hub, worker");

    fleet.kill("worker/agent");
    say("worker", "six");
    hears("hub", "five", "web@hub");
    let partial = logs(&fleet, &["-n", "1"]);
    assert!(partial.stderr.contains("lines from worker are missing"), "{partial:#?}");
    assert_eq!(partial.ok(), "web@hub    | five\n");
    fleet.up();
    hears("", "six", "web@worker");
    fleet.deploy("app", &app);
    hears("hub", "seven", "web");
    fleet.kill("master");
    fleet.up();
    hears("hub", "eight", "web");
    for marker in ["a copy was added on worker", "worker answers again", "the copy on worker was removed"] {
        assert!(follower.stderr().contains(marker), "{marker}: {}", follower.stderr());
    }
}

#[test]
fn history_is_merged_by_time_and_a_huge_line_is_delivered_whole() {
    let fleet = Fleet::of_processes();
    let wait = |file| format!("until [ -e {file} ]; do sleep 0.05; done");
    let first = fleet.component("a", &format!("echo one; {}; echo three; exec sleep 600", wait("3")));
    let second = fleet.component("bb", &format!("{}; echo two >&2; exec sleep 600", wait("2")));
    fleet.deploy("app", &(first + &second));
    let logs = |options: &[&str]| fleet.mcp(&[&["logs", "app"], options].concat()).ok();
    for step in [2, 3] {
        until_eq(|| logs(&[]).lines().count(), step - 1);
        fs::write(fleet.dir().join(format!("hub/data/app/{step}")), "").unwrap();
    }
    until_eq(|| logs(&[]), "a  | one\nbb | two\na  | three\n");
    assert_eq!(logs(&["-n", "2"]), "bb | two\na  | three\n");
    assert_eq!(logs(&["--since", "1h", "-n", "0"]) + &logs(&["--since", "2999-01-01T00:00:00Z"]), "");
    assert!(logs(&["-t"]).split(' ').next().unwrap().parse::<jiff::Timestamp>().is_ok());

    fleet.deploy(
        "big",
        &fleet.component("web", &format!("head -c 10000000 /dev/zero | tr '\\0' x; echo; {IDLE}")),
    );
    let lengths = || fleet.mcp(&["logs", "big", "-n", "2"]).ok().lines().map(str::len).collect::<Vec<_>>();
    until_eq(lengths, [10_000_000, "ready".len()]);
}
