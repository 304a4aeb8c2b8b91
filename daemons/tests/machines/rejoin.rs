//! `node add` and `node remove --clean` on machines that are not new.

use mcp_testkit::{Debian, Rig, Uplink, Wiring};

use super::{root_at, until_well};

#[test]
#[ignore = "needs root and the test images"]
fn a_machine_with_a_past_takes_no_other_ones_place() {
    let rig = Rig::new(Wiring::Internet);
    let [oak, first, second] = [("oak", 1), ("first", 2), ("second", 3)]
        .map(|(name, number)| rig.server(name, number, Debian::Bookworm, Uplink::Direct));
    rig.mcp(&["up", &root_at(&oak), "--no-acme"]).ok();
    let add = |machine| rig.mcp(&["node", "add", &root_at(machine), "--name", "web", "--role", "edge"]);
    let clean =
        |machine| rig.mcp(&["node", "remove", "web", "--yes", &format!("--clean={}", root_at(machine))]);
    let left_on = "ls /usr/local/bin /etc/mcp /sys/class/net | grep -v '^/' | xargs";

    oak.sh(
        "nft 'table inet shut { chain input { type filter hook input priority 0; udp dport 51820 drop; }; }'",
    )
    .ok();
    add(&first).fails_with("can't reach the master");
    clean(&first).ok();
    first.until_prints(left_on, "eth0 lo");
    oak.sh("nft delete table inet shut").ok();

    add(&first).ok();
    rig.mcp(&["node", "remove", "web", "--yes"]).ok();
    add(&second).ok();
    add(&first).fails_with("it was the node web, and another machine is now");
    assert!(clean(&first).ok().contains("stays in the fleet"));
    first.until_prints(left_on, "eth0 lo");

    second.sh("rm /var/lib/mcp-network/key").ok();
    add(&second).ok();
    second.sh("timeout 20 bash -c ': </dev/tcp/10.213.0.1/9555'").ok();
    until_well(&rig, &oak);
    assert_eq!(rig.node("web")["status"], "healthy");
}
