//! One machine that is all of a fleet, and what goes wrong on it.

use std::fs;

use mcp_testkit::{DEADLINE, Debian, Machine, Rig, Terminal, Wiring, program, until, until_eq, until_within};

use super::{PAGE, component, look_up, until_page, until_well};
use crate::{
    IDLE,
    isolation::{assert_apart, listener},
    load::{Load, serving, site},
    surroundings::{PIDS_LIMIT, assert_each_key_takes_effect},
    visitor::NameServer,
};

const HELLO: &str = "hello.example.net";

fn install(rig: &Rig, oak: &Machine, options: &str) {
    let printed = rig.set_up_by_hand_with(options, &[oak]);
    assert!(printed.ends_with(PAGE), "{printed}");
    until_well(rig, oak);
}

/// Waits until oak reports a problem with this check, and returns what is wrong and how to mend it.
#[track_caller]
fn until_problem(rig: &Rig, check: &str) -> [String; 2] {
    let node = until(|| rig.node("oak"), |node| node["problems"][0]["check"] == check);
    ["what", "fix"].map(|key| node["problems"][0][key].as_str().unwrap().to_owned())
}

fn a_data_root_that_is_closed_is_shown_everywhere(rig: &Rig, oak: &Machine) {
    oak.sh("chmod 755 /srv").ok();
    let [what, fix] = until_problem(rig, "data root");
    assert_eq!(what, "cannot write in /srv: permission denied");
    rig.define("late", &(component("web", IDLE) + "volumes = ['./data:/data']"));
    for command in [&["node", "list"][..], &["plan", "late"], &["why", "hello"], &["events"]] {
        let said = || Some(rig.mcp(command)).map(|ran| ran.stdout + &ran.stderr).unwrap();
        until(said, |said| said.contains(&what) && said.contains(&fix));
    }
    let mut console = Terminal::start(&rig.command(program("mcp-console")), 220, 50);
    console.until_line(&["oak", "degraded"]);
    console.press("1\r");
    console.until_line(&["to mend", "install-agent"]);
    assert_eq!(oak.sh("mcp-agent doctor").code, Some(1));

    oak.sh("/usr/share/metacircular/install-agent").ok();
    until_well(rig, oak);
    rig.mcp(&["deploy", "late"]).ok();
}

fn a_hung_engine_is_reported_with_a_fix_that_works(rig: &Rig, oak: &Machine, program: &str) {
    oak.sh(&format!("pkill -STOP --exact {program}")).ok();
    let [_, fix] = until_problem(rig, "engine");
    until(|| rig.list(&["ps"]), |rows| rows.iter().all(|row| row["state"] == "unknown"));
    oak.sh(fix.split('`').nth(1).unwrap()).ok();
    until_well(rig, oak);
    until(|| rig.list(&["ps"]), |rows| rows.iter().all(|row| row["state"] == "running"));
}

/// The database would end at once, and only on its own signal. What depends on it is slow, and one part never ends.
fn a_shutdown_keeps_to_each_components_order_signal_and_timeout(rig: &Rig, oak: &mut Machine) {
    let part = |name: &str, trap: &str, keys: &str| {
        let script = format!("{trap}; echo ready; while :; do sleep 600 & wait; done");
        component(name, &script) + "volumes = ['./log:/log']\n" + keys
    };
    let db = part("db", "trap 'echo db >>/log/ends; exit' USR1", "stop_signal = 'SIGUSR1'\n");
    let app = part("app", "trap 'sleep 2; echo app >>/log/ends; exit' TERM", "depends_on = ['db']\n");
    let deaf = part("deaf", "trap '(sleep 30; echo deaf >>/log/ends) &' TERM", "");
    rig.deploy("stack", &(db + &app.replace("'1s'", "'30s'") + &deaf));
    until_eq(|| rig.mcp(&["logs", "stack"]).ok().matches("ready").count(), 3);

    oak.shut_down();
    let ends = fs::read_to_string(oak.path("/srv/stack/log/ends")).unwrap();
    oak.boot();
    assert_eq!(ends, "app\ndb\n", "{}", oak.sh("journalctl --lines=1000 --output=short-precise").stdout);
    until(|| rig.list(&["ps"]), |rows| !rows.is_empty() && rows.iter().all(|row| row["state"] == "running"));
}

/// A container's loop is the clock, and counts past the period of every check of the node's.
fn an_idle_node_writes_nothing_to_the_journal(rig: &Rig, oak: &Machine) {
    let keys = "volumes = ['./data:/data']\nhealth = { tcp = true, interval = '1s' }\nports = ['127.0.0.1:9000:9000']";
    rig.deploy(
        "clock",
        &(component("web", "httpd -p 9000; while echo >>/data/ticks; do sleep 1; done") + keys),
    );
    let until_ticks =
        |count| until(|| fs::read(oak.path("/srv/clock/data/ticks")).unwrap().len(), |now| *now >= count);
    until_ticks(2);
    // Debian starts these for root, and they say so when they end for lack of work.
    oak.sh("systemctl stop podman.service netavark-dhcp-proxy.service");
    // Debian's timers, such as the backup of dpkg's database at midnight, write there too.
    oak.sh("systemctl stop '*.timer' $(systemctl show --property=Triggers --value '*.timer')").ok();
    oak.sh("journalctl --sync; journalctl --quiet --lines=1 --cursor-file=/run/cursor").ok();
    until_ticks(35);
    assert_eq!(oak.sh("journalctl --sync; journalctl --quiet --cursor-file=/run/cursor").ok(), "");
}

/// Podman's default would keep each check's two processes for five minutes.
fn health_checks_leave_no_processes(rig: &Rig, oak: &Machine) {
    let monitors = "pgrep --count --full '^/usr/bin/conmon .*--exec-attach' || true";
    rig.deploy("checked", &(component("web", IDLE) + "health = { exec = ['true'], interval = '1s' }"));
    assert_ne!(oak.sh(monitors).ok(), "0\n");
    rig.mcp(&["stop", "checked"]).ok();
    oak.until_prints(monitors, "0");
    rig.mcp(&["undeploy", "checked"]).ok();
}

fn container_keys_take_effect_and_privileged_with_consent(rig: &Rig, oak: &Machine) {
    assert_each_key_takes_effect(&|it| rig.mcp(it), |name, rest| rig.deploy(name, rest), component);
    // Whether a machine has the cgroup depends on the one that the tests run on.
    rig.define("app", &(component("web", IDLE) + "pids_limit = 40"));
    match rig.mcp(&["deploy", "app"]) {
        ran if ran.code == Some(0) => {
            assert_eq!(rig.mcp(&["exec", "app", "--", "sh", "-c", PIDS_LIMIT]).stdout, "40\n")
        }
        refused => drop(refused.fails_with("pids")),
    }
    let mount = ["exec", "app", "--", "mount", "-t", "tmpfs", "none", "/tmp"];
    rig.deploy("app", &component("web", IDLE));
    assert_ne!(rig.mcp(&mount).code, Some(0));
    rig.define("app", &(component("web", IDLE) + "privileged = true"));
    rig.mcp(&["deploy", "app"]).fails_with("allow_privileged");
    oak.sh(
        "sed -i '/^.agent.$/a allow_privileged = true' /etc/mcp/mcp-agent.toml; systemctl restart mcp-agent",
    )
    .ok();
    until(|| rig.mcp(&["deploy", "app"]), |ran| ran.code == Some(0));
    rig.mcp(&mount).ok();
    rig.mcp(&["undeploy", "app"]).ok();
}

fn one_rootless_machine(debian: Debian) {
    let rig = Rig::new(Wiring::Overlay);
    let mut oak = rig.machine("oak", 1, debian);
    install(&rig, &oak, "");
    let driver = "cd /; runuser -u mcp -- env XDG_RUNTIME_DIR=/run/user/$(id -u mcp) podman info -f {{.Store.GraphDriverName}}";
    assert_eq!(oak.sh(driver).ok(), "overlay\n");
    // In a sticky folder that others may write in, `fs.protected_regular` would refuse even root.
    assert_eq!(
        oak.sh("echo >>/etc/mcp/mcp-agent.toml; stat -c %a /etc/mcp /etc/mcp/node").ok(),
        "755\n755\n"
    );

    an_idle_node_writes_nothing_to_the_journal(&rig, &oak);
    health_checks_leave_no_processes(&rig, &oak);
    container_keys_take_effect_and_privileged_with_consent(&rig, &oak);
    a_data_root_that_is_closed_is_shown_everywhere(&rig, &oak);
    a_hung_engine_is_reported_with_a_fix_that_works(&rig, &oak, "podman");
    a_shutdown_keeps_to_each_components_order_signal_and_timeout(&rig, &mut oak);

    oak.cut_power();
    oak.boot();
    until_page(&rig, &oak, HELLO, PAGE);
    until_well(&rig, &oak);
}

#[test]
#[ignore = "needs root and the test images"]
fn rootless_on_debian_12() {
    one_rootless_machine(Debian::Bookworm);
}

#[test]
#[ignore = "needs root and the test images"]
fn rootless_on_debian_13() {
    one_rootless_machine(Debian::Trixie);
}

#[test]
#[ignore = "needs root and the test images"]
fn a_node_whose_containers_resolve_no_name_says_why() {
    let rig = Rig::new(Wiring::OneNic);
    let mut oak = rig.machine("oak", 1, Debian::Trixie);
    install(&rig, &oak, "");
    oak.sh("sed -i /slirp4netns/d ~mcp/.config/containers/containers.conf.d/50-mcp.conf").ok();
    oak.reboot();
    let [what, fix] = until_problem(&rig, "names");
    assert!(what.contains("pasta") && fix.contains("install-agent"), "{what}; {fix}");
    assert!(rig.mcp(&["why", "hello"]).stdout.contains(&what));

    oak.sh("/usr/share/metacircular/install-agent").ok();
    oak.reboot();
    until(
        || look_up(&rig, "hello", "hello.svc.mcp.internal"),
        |said| said.contains("Address: 192.168.1.1\n"),
    );
    until_well(&rig, &oak);
}

/// systemd-resolved's own address is on loopback, where containers can't reach it.
fn names_resolve_with_systemd_resolved(debian: Debian, options: &str) -> (Machine, Rig) {
    let rig = Rig::new(Wiring::Overlay);
    let outside = NameServer::start_at((rig.gateway(), 53).into());
    outside.point("outside.example.org", &["192.0.2.7"]);
    let oak = rig.machine("oak", 1, debian);
    oak.write("/etc/systemd/resolved.conf.d/upstream.conf", &format!("[Resolve]\nDNS={}\n", rig.gateway()));
    oak.sh("apt-get install -y systemd-resolved; systemctl start systemd-resolved; grep 127.0.0.53 /etc/resolv.conf").ok();
    install(&rig, &oak, options);

    // Its first act is a question, which must not come before the proxy knows its subnet.
    let first_act = format!("nslookup -type=a outside.example.org. >/tmp/first; {}", listener());
    rig.deploy("own", &component("web", &first_act));
    until(|| rig.mcp(&["exec", "own", "--", "cat", "/tmp/first"]).stdout, |said| said.contains("192.0.2.7"));
    rig.deploy("shared", &(component("web", IDLE) + "network = 'host'"));
    for service in ["own", "shared"] {
        let said = look_up(&rig, service, "hello.svc.mcp.internal");
        assert!(said.contains("Address: 100.64.0.1\n"), "{service}: {said}");
    }

    oak.sh("systemctl stop mcp-proxy").ok();
    until(|| look_up(&rig, "own", "outside.example.org"), |said| said.contains("192.0.2.7"));
    let [_, fix] = until_problem(&rig, "proxy");
    oak.sh(fix.split('`').nth(1).unwrap()).ok();
    until_well(&rig, &oak);
    (oak, rig)
}

#[test]
#[ignore = "needs root and the test images"]
fn rootless_with_systemd_resolved() {
    names_resolve_with_systemd_resolved(Debian::Trixie, "");
}

#[test]
#[ignore = "needs root and the test images"]
fn docker() {
    let (oak, rig) = &mut names_resolve_with_systemd_resolved(Debian::Trixie, "--engine docker");
    a_hung_engine_is_reported_with_a_fix_that_works(rig, oak, "dockerd");
    container_keys_take_effect_and_privileged_with_consent(rig, oak);

    // Docker cuts a line every 16 KiB, here in the middle of a character, and each release ends the pieces in its own way.
    let line = format!("x{}", "é".repeat(20_000));
    rig.deploy(
        "wordy",
        &component("web", &format!("printf x; yes é | head -n 20000 | tr -d '\\n'; echo; {IDLE}")),
    );
    until(|| rig.mcp(&["logs", "wordy"]).stdout, |log| *log == format!("{line}\nready\n"));
    a_shutdown_keeps_to_each_components_order_signal_and_timeout(rig, oak);
}

#[test]
#[ignore = "needs root and the test images"]
fn rootful_podman() {
    let (oak, rig) = &mut names_resolve_with_systemd_resolved(Debian::Trixie, "--engine rootful-podman");
    let script = format!("chmod 700 /data; test -e /data/row || echo first >/data/row; {}", listener());
    rig.deploy("closed", &(component("web", &script) + "user = '70:70'\nvolumes = ['data:/data']"));
    until_eq(|| rig.mcp(&["pull", "closed", "data/row", "-"]).stdout, "first\n");
    oak.sh("touch /srv/closed/roots").ok();
    rig.sh("mcp snapshot closed; echo second >row; mcp push row closed data/row").ok();
    assert_eq!(rig.mcp(&["exec", "closed", "--", "cat", "/data/row"]).ok(), "second\n");

    a_shutdown_keeps_to_each_components_order_signal_and_timeout(rig, oak);
    rig.mcp(&["snapshot", "restore", "closed", "--yes"]).ok();
    let look = ["exec", "closed", "--", "sh", "-c", "cat /data/row; stat -c %u:%g /data/row"];
    assert_eq!(rig.mcp(&look).ok(), "first\n70:70\n");
    assert_eq!(oak.sh("stat -c %U /srv/closed /srv/closed/roots").ok(), "mcp\nroot\n");
    assert_apart(|it| rig.mcp(it), &["own", "closed"]);
    a_hung_engine_is_reported_with_a_fix_that_works(rig, oak, "podman");
    oak.sh("nft delete table inet mcp").ok();
    until_within(2 * DEADLINE, || oak.sh("nft list table inet mcp"), |ran| ran.code == Some(0));
}

#[test]
#[ignore = "needs root and the test images"]
fn snapshots_of_a_busy_postgresql_are_sound_on_rootless_podman() {
    let rig = Rig::new(Wiring::OneNic);
    let oak = rig.machine("oak", 1, Debian::Bookworm);
    install(&rig, &oak, "");
    crate::stacks::make_postgres_image(&rig.engine);
    oak.sh("sed -i '/^allowed_domains/s/]/, \"example.test\"]/' /etc/mcp/mcp-master.toml; systemctl restart mcp-master").ok();
    until_well(&rig, &oak);
    let load = std::cell::OnceCell::new();
    let deploy = |service: &str, components: &str| {
        let web = if service == "bank" {
            site("docker.io/library/busybox:1.37", "v1", &serving())
        } else {
            String::new()
        };
        rig.deploy(service, &format!("{components}{web}"));
        let edge = format!("{}:443", oak.public_address());
        load.get_or_init(|| Load::start(&rig.config_dir().join("mcp.ca.pem"), &edge)).expect("v1");
    };
    crate::snapshots::instant::audit_snapshots_of_postgres(3, rig.home(), deploy, |it| rig.mcp(it));
    let failures = load.into_inner().unwrap().failures();
    assert!(failures.is_empty(), "{failures:?}");
}
