//! From three machines that have only sshd to a public page, and what a stranger then sees.

use std::{fs, process::Command};

use mcp_testkit::{
    Background, Debian, Machine, Rig, Signal, Terminal, Uplink, Wiring, program, run, signal, until,
};

use super::{PAGE, link, on, root_at, scan::open_ports, until_well};
use crate::{
    acme::pebble::Pebble,
    visitor::{NameServer, curl_trusting},
};

const HELLO: &str = "hello.example.net";

/// Records what crosses the public network between the machines, which is all but the operator's own traffic.
fn capture(rig: &Rig) -> Background {
    let mut tcpdump = Command::new("tcpdump");
    tcpdump
        .args(["-Z", "root", "-nU", "--immediate-mode", "-i", "eth0", "-w"])
        .arg(rig.home().join("capture"));
    let capture = Background::start(tcpdump.arg(format!("ip and not host {}", rig.gateway())));
    until(|| capture.stderr(), |said| said.contains("listening on"));
    capture
}

fn assert_only_wireguard_crossed(rig: &Rig, capture: Background) {
    signal(capture.pid(), Signal::INT);
    capture.finish().ok();
    let file = rig.home().join("capture");
    let matching =
        |filter: &str| run(Command::new("tcpdump").args(["-Z", "root", "-nr"]).arg(&file).arg(filter)).ok();
    // Its four kinds of message, and the refusals of a machine that is starting.
    let wireguard = "udp port 51820 and udp[8] > 0 and udp[8] < 5 and udp[9:2] = 0";
    assert_eq!(matching(&format!("not ({wireguard}) and not (icmp and icmp[17] = 17)")), "");
    assert!(matching(&format!("{wireguard} and host 203.0.113.2 and host 203.0.113.3")).lines().count() > 10);
    let bytes = String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned();
    assert!(![HELLO, PAGE, "mcp.internal"].iter().any(|plain| bytes.contains(plain)));
}

fn add_from_the_console(rig: &Rig, machine: &Machine) {
    let mut console = Terminal::start(&rig.command(program("mcp-console")), 120, 40);
    console.until_line(&["oak", "master"]);
    console.press(":add-node\r");
    console.until_line(&["Add the machine:"]);
    console.press(&format!("{} --role edge\r", root_at(machine)));
    console.until_line(&["mcp node add"]);
    console.press("y");
    console.until_line(&["Go on?"]);
    console.press("y\r");
    console.until_line_within(std::time::Duration::from_secs(300), &["Press Enter"]);
    console.until_line(&["gate has joined as edge"]);
    console.press("\r");
    console.until_line(&["gate", "edge"]);
}

fn remove_and_clean(rig: &Rig, elm: &Machine, gate: &Machine) {
    elm.sh("echo kept >/srv/note").ok();
    rig.mcp(&["node", "remove", "elm", "--clean", "--yes"]).fails_with("hello");
    rig.mcp(&["node", "remove", "elm", "--force", "--yes", &format!("--clean={}", root_at(gate))])
        .fails_with("is not this fleet's node elm");
    rig.mcp(&["node", "remove", "elm", "--force", "--clean", "--yes"]).ok();
    until(
        || gate.sh("mcp-agent doctor").stdout,
        |said| said.contains("oak: direct") && !said.contains("elm"),
    );
    let left = "pgrep -l 'mcp-|httpd|wireguard' || true; ls /usr/local/bin /etc/mcp /sys/class/net /var/lib/mcp-agent | grep -v '^/'; cat /srv/note";
    until(
        || elm.sh(left).ok(),
        |left| left.split_whitespace().filter(|it| *it != "figures").eq(["eth0", "lo", "journals", "kept"]),
    );
    rig.mcp(&["node", "add", &root_at(elm)]).ok();
    rig.mcp(&["deploy", "hello"]).ok();
}

#[test]
#[ignore = "needs root, the test images, pebble and tcpdump"]
fn bare_servers_come_to_serve_public_https_with_nothing_else_open() {
    let rig = Rig::new(Wiring::Internet);
    let names = NameServer::start_at((rig.gateway(), 53).into());
    names.point(HELLO, &["203.0.113.3"]);
    let pebble = Pebble::new(rig.home(), &rig.gateway().to_string(), 80, 90 * 86_400, names);
    let mut oak = rig.server("oak", 1, Debian::Bookworm, Uplink::Direct);
    let mut elm = rig.server("elm", 2, Debian::Trixie, Uplink::Nat);
    let mut gate = rig.server("gate", 3, Debian::Trixie, Uplink::Direct);
    for machine in [&oak, &gate] {
        machine.write(
            "/usr/local/share/ca-certificates/pebble.crt",
            &fs::read_to_string(&pebble.tls_root).unwrap(),
        );
        machine.sh("update-ca-certificates").ok();
    }
    let capture = capture(&rig);

    let manual = rig.blocks("fleet.md", "Three commands", "sh");
    let up = manual[0].lines().find(|line| line.starts_with("mcp up")).unwrap().split(" #").next().unwrap();
    rig.sh(&format!("{up} --yes --acme-directory {}", pebble.directory())).ok();
    rig.mcp(&["node", "add", &root_at(&elm)]).ok();
    add_from_the_console(&rig, &gate);
    let hello = &rig.blocks("fleet.md", "Three commands", "toml")[0];
    rig.deploy("hello", &hello.replace("name = \"hello\"\n", &on(&elm)));
    let (root, edge) = (pebble.root(), format!("{}:443", gate.public_address()));
    let until_served = || until(|| curl_trusting(&root, &edge, HELLO, &[]), |ran| ran.stdout == PAGE);
    until_served();

    let why = rig.mcp(&["why", "hello"]).ok();
    assert!(why.contains("gate to elm: direct to 203.0.113.2:") && why.contains("handshake"), "{why}");
    pebble.names.point(HELLO, &["203.0.113.1"]);
    until(|| rig.mcp(&["why", "hello"]).stdout, |why| why.contains("point it at gate (203.0.113.3)"));
    pebble.names.point(HELLO, &["203.0.113.3"]);
    let mut ssh = rig.command("ssh");
    Terminal::start(ssh.args(["-t", &root_at(&oak), "mcp-console"]), 120, 40)
        .until_line(&["hello", "running"]);
    assert_eq!(open_ports(&oak), ["22/tcp", "51820/udp"]);
    assert_eq!(open_ports(&gate), ["22/tcp", "80/tcp", "443/tcp", "51820/udp"]);
    // A neighbour in the data centre can route the private range at a machine.
    rig.sh("ip route add 10.213.0.0/16 via 203.0.113.1; timeout 2 bash -c ': </dev/tcp/10.213.0.1/9555' || echo closed; ip route del 10.213.0.0/16")
        .ok()
        .strip_prefix("closed")
        .unwrap();

    for machine in [&mut elm, &mut gate, &mut oak] {
        machine.reboot();
        until_well(&rig, machine);
        until_served();
    }
    until(|| link(&rig, "elm", "oak"), |link| link["path"] == "direct");
    oak.sh("systemctl stop mcp-master").ok();
    assert_eq!(rig.list(&["--direct", "ps"])[0]["service"], "hello");
    for machine in [&oak, &elm, &gate] {
        machine.sh("systemctl disable --now mcp-agent").ok();
    }
    until_served();
    gate.reboot();
    until_served();
    assert_only_wireguard_crossed(&rig, capture);

    oak.sh("systemctl start mcp-master").ok();
    for machine in [&oak, &elm, &gate] {
        machine.sh("systemctl enable --now mcp-agent").ok();
        until_well(&rig, machine);
    }
    remove_and_clean(&rig, &elm, &gate);
    until_served();
}
