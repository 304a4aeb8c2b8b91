//! Two machines at home, each behind its own NAT, and a rented edge.

use mcp_testkit::{Debian, Machine, Rig, Uplink, Wiring, until, until_eq};

use super::{component, link, on, root_at, until_well, upgrade};

/// Serves a page of many packets, on a port that the whole fleet has a name for.
fn deploy_pages(rig: &Rig, machine: &Machine) {
    let script = "seq 100000 >/tmp/index.html; exec httpd -f -p 80 -h /tmp";
    let route = "stop_signal = 'SIGKILL'\nroutes = [{ port = 7000, mode = 'tcp', container_port = 80 }]";
    let route = route.replace("7000", &format!("700{}", machine.public_address().octets()[3]));
    rig.deploy(&format!("at-{}", machine.name), &(on(machine) + &component("web", script) + &route));
}

fn until_they_reach_each_other(rig: &Rig) {
    for (from, to) in [("at-oak", "at-elm.svc.mcp.internal:7002"), ("at-elm", "at-oak.svc.mcp.internal:7001")]
    {
        let fetch = format!("timeout 10 wget -qO- http://{to}/ | wc -l");
        until_eq(|| rig.mcp(&["exec", from, "--", "sh", "-c", &fetch]).stdout, "100000\n");
    }
}

#[test]
#[ignore = "needs root and the test images"]
fn nodes_behind_two_nats_reach_each_other_and_upgrade_under_load() {
    let rig = Rig::new(Wiring::Internet);
    let oak = rig.server("oak", 1, Debian::Trixie, Uplink::Nat);
    let elm = rig.server("elm", 2, Debian::Bookworm, Uplink::Nat);
    let gate = rig.server("gate", 3, Debian::Bookworm, Uplink::Direct);
    rig.mcp(&["up", &root_at(&oak), "--no-acme"]).ok();
    rig.mcp(&["node", "add", &root_at(&gate), "--role", "edge"]).ok();
    rig.mcp(&["node", "add", &root_at(&elm), "--name", "gate"])
        .fails_with("another machine is the node gate");
    rig.mcp(&["node", "add", &root_at(&elm), "--engine", "docker"]).ok();
    rig.mcp(&["node", "invite", "fir"]).fails_with("mcp node add USER@HOST");

    deploy_pages(&rig, &oak);
    deploy_pages(&rig, &elm);
    until_they_reach_each_other(&rig);
    for (node, peer) in [("oak", "elm"), ("elm", "oak")] {
        until(|| link(&rig, node, peer), |it| it["relay"] == "gate" && it["last_handshake"].is_string());
    }
    assert!(elm.sh("mcp-agent doctor").ok().contains("oak: through gate, handshake "));
    rig.mcp(&["node", "remove", "gate", "--yes"]).fails_with("only through gate");

    upgrade::under_load(&rig, &oak, &elm, &gate);

    elm.renumber_router(102);
    until(
        || link(&rig, "gate", "elm")["endpoint"].to_string(),
        |endpoint| endpoint.contains("203.0.113.102:"),
    );
    until_they_reach_each_other(&rig);

    // Losing the interface, or the process behind it, mends itself.
    gate.sh("ip link delete mcp0").ok();
    until_they_reach_each_other(&rig);
    until_well(&rig, &elm);
}
