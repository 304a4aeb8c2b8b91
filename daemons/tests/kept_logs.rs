//! A log outlasts the instances that wrote it.

use std::fs;

use mcp_testkit::{Engine, Fleet, on_each_engine, until, until_eq};

fn it_outlasts_every_change(fleet: &mut Fleet) {
    let version = |fleet: &Fleet, name: &str, node: &str| {
        fleet.deploy(
            "app",
            &format!("node = '{node}'\n{}", fleet.component("web", &format!("echo {name}; exec sleep 600"))),
        );
    };
    let logs = |fleet: &Fleet, options: &[&str]| {
        fleet.mcp(&[&["logs", "app"], options].concat()).ok().replace('\n', " ")
    };
    version(fleet, "one", "hub");
    fleet.mcp(&["restart", "app"]).ok();
    until_eq(|| logs(fleet, &[]), "one one ");
    let between = jiff::Timestamp::now().to_string();
    version(fleet, "two", "hub");
    fleet.mcp(&["rollback", "app"]).ok();
    fleet.kill("hub/agent");
    fleet.up();
    version(fleet, "moved", "worker");
    fleet.mcp(&["undeploy", "app"]).ok();

    until_eq(|| logs(fleet, &[]), "one one two one moved ");
    assert_eq!(logs(fleet, &["--revision", "2"]), "two ");
    assert_eq!(logs(fleet, &["--until", &between]), "one one ");
    assert_eq!(logs(fleet, &["--grep", "o.$|^t", "--exclude", "ne", "-n", "1"]), "two ");
    let dividers = fleet.mcp(&["logs", "app"]).stderr;
    for divider in ["web restarted", "(revision 2)", "moved from hub to worker"] {
        assert!(dividers.contains(divider), "{divider}: {dividers}");
    }
    assert!(!dividers.contains("from outside"), "{dividers}");
    assert!(fleet.mcp(&["logs", "app", "--grep", "("]).stderr.contains("unclosed group"));

    fleet.mcp(&["purge", "app", "--yes"]).ok();
    version(fleet, "another", "hub");
    until_eq(|| logs(fleet, &[]), "another ");
}

#[test]
fn a_processs_log_outlasts_every_change() {
    it_outlasts_every_change(&mut Fleet::of_processes());
}

on_each_engine!(a_containers_log_outlasts_every_change);
fn a_containers_log_outlasts_every_change(engine: &mut Engine) {
    it_outlasts_every_change(&mut Fleet::on(engine));
}

/// 40 MB, which is more than the engine or the process's file holds.
fn no_line_is_lost_at_a_rotation(fleet: &Fleet, data: &str, keys: &str) {
    let script = format!(
        "until [ -e {data}/go ]; do sleep 0.05; done; pad=$(printf %01000d 0); \
         for batch in $(seq 0 199); do seq ${{batch}}001 ${{batch}}200 | sed \"s/$/ $pad/\"; sleep 0.05; done; echo end; exec sleep 600"
    );
    fleet.deploy("app", &(fleet.component("web", &script) + keys));
    let follower = fleet.mcp_in_background(&["logs", "-f", "app"]);
    fs::write(fleet.dir().join("hub/data/app/go"), "").unwrap();
    until(|| fleet.mcp(&["logs", "app", "-n", "1"]).stdout.len(), |length| *length == "end\n".len());
    until_eq(|| follower.stdout().ends_with("end\n"), true);
    for read in [follower.stdout(), fleet.mcp(&["logs", "app", "-n", "50000"]).ok()] {
        let numbers =
            Vec::from_iter(read.lines().filter_map(|line| line.split(' ').next()?.parse::<u32>().ok()));
        let written = (0..200).flat_map(|batch| (1..=200).map(move |line| batch * 1000 + line));
        let wrong = numbers.iter().zip(written).find(|(read, written)| *read != written);
        assert_eq!((numbers.len(), wrong), (40_000, None));
    }
}

#[test]
fn a_process_loses_no_line_at_a_rotation() {
    no_line_is_lost_at_a_rotation(&Fleet::of_processes(), ".", "");
}

on_each_engine!(a_container_loses_no_line_at_a_rotation);
fn a_container_loses_no_line_at_a_rotation(engine: &mut Engine) {
    no_line_is_lost_at_a_rotation(
        &Fleet::on(engine),
        "/data",
        "volumes = ['.:/data']\nlog_max_size = '1MiB'",
    );
}

fn a_line_with_no_end_shows(fleet: &Fleet) {
    fleet.deploy("app", &fleet.component("web", "printf Waiting...; exec sleep 600"));
    let follower = fleet.mcp_in_background(&["logs", "-f", "app"]);
    until(|| follower.stdout(), |read| read.starts_with("Waiting..."));
}

#[test]
fn a_processs_line_with_no_end_shows() {
    a_line_with_no_end_shows(&Fleet::of_processes());
}

#[test]
#[ignore = "needs podman and root"]
fn a_line_with_no_end_shows_on_podman() {
    a_line_with_no_end_shows(&Fleet::on(&Engine::podman()));
}
