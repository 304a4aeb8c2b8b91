//! What fills up, hangs or is killed on a real engine.

use std::{fs, process::Command, time::Duration};

use mcp_testkit::{
    Brand, Engine, Fleet, IMAGE, Signal, free_port, on_each_engine, run, signal, until, until_eq,
    until_within,
};

use crate::{IDLE, visitor::reconfigure};

fn on_hub(fleet: &Fleet, script: &str) -> String {
    format!("node = 'hub'\n{}", fleet.component("web", script))
}

fn listed(engine: &Engine, arguments: &[&str]) -> Vec<String> {
    let mut lines: Vec<_> = engine.run(arguments).ok().lines().map(String::from).collect();
    lines.sort();
    lines.dedup();
    lines
}

#[test]
#[ignore = "needs root and Docker"]
fn docker_runs_a_hundred_services_in_our_range_and_again_after_its_restart() {
    let mut docker = Engine::docker();
    // The machine's own network, which takes half of the range.
    run(Command::new("ip").args(["route", "add", "10.216.0.0/15", "dev", "lo"])).ok();
    let fleet = Fleet::on(&docker);
    for number in 0..100 {
        fleet.deploy(&format!("s{number}"), &on_hub(&fleet, IDLE));
    }
    let routes = run(Command::new("ip").args(["-4", "route"])).ok();
    let ours: Vec<_> = routes.lines().filter(|route| route.contains(" dev br-")).collect();
    assert_eq!(ours.len(), 100, "{routes}");
    assert!(
        ours.iter().all(|route| route.starts_with("10.218.") || route.starts_with("10.219.")),
        "{routes}"
    );

    docker.kill_service();
    fleet.until_state("s0", "web", "unknown");
    docker.start_service();
    let running = || {
        let rows = fleet.mcp(&["ps", "--json"]).json();
        rows.as_array().unwrap().iter().filter(|row| row["state"] == "running").count()
    };
    until_within(Duration::from_secs(300), running, |count| *count == 100);
    assert_eq!(listed(&docker, &["ps", "--quiet"]).len(), 100);
    fleet.deploy("one-more", &on_hub(&fleet, IDLE));
}

on_each_engine!(fifty_sent_images_leave_only_those_of_the_kept_revisions);
fn fifty_sent_images_leave_only_those_of_the_kept_revisions(engine: &mut Engine) {
    let (operator, mut fleet) = (engine.beside(), Fleet::on(engine));
    // A real node's default. A local fleet shares its engine, and prunes nothing.
    reconfigure(&mut fleet, "hub/agent", |config| {
        config.replace("[agent]\n", "[agent]\nkept_revisions = 5\n")
    });
    let source = fleet.home().join("source");
    fs::create_dir(&source).unwrap();
    let health = "health = { exec = ['true'], interval = '1s' }";
    let mut sent = Vec::new();
    for number in 0..50 {
        // Half have a tag of their own, and half take one from the image before.
        let image = format!("localhost/app:v{}", number / 2);
        fs::write(source.join("Dockerfile"), format!("FROM {IMAGE}\nVOLUME /cache\nENV NUMBER={number}\n"))
            .unwrap();
        let built =
            operator.run(&["build", "--quiet", "--layers=false", "--tag", &image, source.to_str().unwrap()]);
        sent.push(built.ok().trim().to_owned());
        fleet.define("app", &(on_hub(&fleet, IDLE).replace(IMAGE, &image) + health));
        let mut mcp = fleet.command("mcp");
        run(mcp.args(["deploy", "app"]).env_remove("CONTAINER_HOST").envs(operator.environment())).ok();
    }
    let left = || {
        let ids = listed(engine, &["images", "--all", "--quiet", "--no-trunc"]);
        Vec::from_iter((0..50).filter(|number| ids.contains(&format!("sha256:{}", sent[*number]))))
    };
    until_eq(left, Vec::from_iter(45..50));
    assert_eq!(listed(engine, &["volume", "ls", "--quiet"]).len(), 1);
    assert_eq!(engine.containers("app").len(), 1);
    fleet.mcp(&["rollback", "app"]).ok();

    fleet.mcp(&["undeploy", "app"]).ok();
    fleet.mcp(&["purge", "app", "--data", "--yes"]).ok();
    until_eq(left, [0; 0]);
    assert_eq!(listed(engine, &["volume", "ls", "--quiet"]), [""; 0]);
    assert!(engine.has("image", IMAGE), "an image that MCP did not bring is not its to remove");
    until_eq(|| engine.monitors(), 0);
}

on_each_engine!(a_hung_engine_is_reported_and_what_died_meanwhile_comes_back);
fn a_hung_engine_is_reported_and_what_died_meanwhile_comes_back(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    fleet.deploy("app", &on_hub(&fleet, IDLE));
    let pid = || engine.inspect("app", "web")["State"]["Pid"].as_u64().unwrap_or_default();
    let first = pid();

    signal(engine.service_pid(), Signal::STOP);
    signal(first.try_into().unwrap(), Signal::KILL);
    fleet.until_state("app", "web", "unknown");
    until(|| fleet.mcp(&["node", "list"]).stderr, |warnings| warnings.contains("hub is degraded"));
    until(
        || fleet.mcp(&["events"]).ok(),
        |events| events.lines().any(|it| it.contains("alert") && it.contains("hub")),
    );

    signal(engine.service_pid(), Signal::CONT);
    until(pid, |now| ![0, first].contains(now));
    fleet.until_state("app", "web", "running");
}

on_each_engine!(a_kill_for_memory_is_named_with_the_limit_and_another_kill_is_not);
fn a_kill_for_memory_is_named_with_the_limit_and_another_kill_is_not(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    let script = "until test -e /tmp/go; do sleep 0.1; done; exec tail /dev/zero";
    for service in ["greedy", "killed"] {
        fleet.deploy(service, &(on_hub(&fleet, script) + "restart = 'no'\nmemory = '32MiB'"));
    }
    fleet.mcp(&["exec", "greedy", "--", "touch", "/tmp/go"]);
    engine.run(&["kill", &engine.containers("killed")[0]]).ok();
    until(
        || fleet.row("greedy", "web").to_string(),
        |row| row.contains("out of memory") && row.contains("32MiB"),
    );
    until(|| fleet.row("killed", "web").to_string(), |row| row.contains("killed by signal 9"));
}

on_each_engine!(a_volume_at_a_path_that_the_image_lacks_is_the_users_whom_it_lacks_too);
fn a_volume_at_a_path_that_the_image_lacks_is_the_users_whom_it_lacks_too(engine: &mut Engine) {
    let fleet = Fleet::on(engine);
    fleet.deploy("app", &(on_hub(&fleet, IDLE) + "user = '1000:1001'\nvolumes = ['data:/var/lib/app']"));
    let script = "touch /var/lib/app/file && stat -c %u:%g /var/lib/app";
    assert_eq!(fleet.mcp(&["exec", "app", "--", "sh", "-c", script]).ok(), "1000:1001\n");
    // Docker reports the option by which SELinux would label it.
    let mounts = engine.inspect("app", "web")["Mounts"].clone();
    let volume = mounts.as_array().unwrap().iter().find(|it| it["Destination"] == "/var/lib/app").unwrap();
    assert!(engine.brand == Brand::Podman || volume["Mode"] == "z", "{volume}");
}

on_each_engine!(a_port_on_the_ipv6_loopback_answers_or_is_refused);
fn a_port_on_the_ipv6_loopback_answers_or_is_refused(engine: &mut Engine) {
    let (fleet, port) = (Fleet::on(engine), free_port());
    fleet.define(
        "app",
        &(on_hub(&fleet, &format!("httpd -p 80 -h /www; {IDLE}")) + &format!("ports = ['[::1]:{port}:80']")),
    );
    let deployed = fleet.mcp(&["deploy", "app"]);
    if engine.brand == Brand::Podman {
        deployed.fails_with("give an IPv4 address");
        return;
    }
    deployed.ok();
    let url = format!("http://[::1]:{port}/");
    until_eq(
        || run(Command::new("curl").args(["-s", "--noproxy", "*", "-m", "5", &url])).stdout,
        "page of v1",
    );
}
